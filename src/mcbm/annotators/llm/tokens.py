"""How many tokens a request will take: the likely number for estimates, the most for budgets."""

import re

from mcbm.annotators.llm.prompts import Request
from mcbm.config import LlmSettings
from mcbm.store.answers import Answer

# For a 5x5 grid, by OpenAI's rules as listed in December 2026.
_PER_PICTURE = {
    "gpt-4.1": 765,
    "gpt-4.1-mini": 1985,
    "gpt-4.1-nano": 3014,
    "gpt-4o": 765,
    "gpt-4o-mini": 25_501,
    "gpt-5": 630,
    "gpt-5.1": 630,
}
MOST_PER_PICTURE = 50_000
"""No known model takes more: gpt-4o-mini takes 48,169 for a wide picture."""
_OTHER_SHAPE = 2  # A picture of another shape can need up to twice the tiles.
_MARGIN = 1.2


def text_tokens(request: Request) -> int:
    return (len(request.text) + len(str(request.schema or ""))) // 4 + 8


class TokenCounter:
    """Starts from what is listed or given for the model, and learns from the use it reports."""

    def __init__(self, model: str, settings: LlmSettings) -> None:
        listed = _PER_PICTURE.get(re.sub(r".*/|-\d{4}-\d\d-\d\d$", "", model))
        given = settings.image_tokens != LlmSettings.image_tokens
        self._per_picture = listed if listed and not given else settings.image_tokens
        self._known = given or listed is not None
        self._reasons = settings.reasoning_effort not in (None, "none")
        self.longest_reply = settings.max_tokens
        """Some servers do not count hidden reasoning against the limit, but bill it."""
        self._measured: dict[tuple[int, float], int] = {}
        """The most that the pictures of a request took, by their number and total area."""

    def learn(self, request: Request, answer: Answer) -> None:
        if answer.output_tokens > self.longest_reply:
            self.longest_reply = 2 * answer.output_tokens
        if request.pictures and (taken := answer.input_tokens - text_tokens(request)) > 0:
            shape = request.pictures, request.area
            self._measured = self._measured | {shape: max(taken, self._measured.get(shape, 0))}

    def is_guess(self, request: Request) -> bool:
        known = self._known or (request.pictures, request.area) in self._measured
        return self._reasons or (request.pictures > 0 and not known)

    def likely(self, request: Request) -> int:
        usual = request.pictures * self._per_picture
        return text_tokens(request) + self._measured.get((request.pictures, request.area), usual)

    def unmeasured(self, request: Request) -> bool:
        return request.pictures > 0 and not (self._known or self._measured)

    def most(self, request: Request) -> float:
        """Bound the input tokens. Pictures' tokens grow no faster than their number or area."""
        count, area = request.pictures, request.area
        bounds = [
            taken
            * (
                1
                if (n, measured_area) == (count, area)
                else _OTHER_SHAPE * max(count / n, area / measured_area)
            )
            for (n, measured_area), taken in self._measured.items()
        ]
        if not bounds and self._known:
            bounds = [_OTHER_SHAPE * count * self._per_picture]
        pictures = max(min([*bounds, count * MOST_PER_PICTURE]), count * self._per_picture)
        return _MARGIN * (text_tokens(request) + pictures)
