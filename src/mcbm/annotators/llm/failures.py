"""What a server's error means. Servers agree on little more than the status."""

import re
from typing import Literal

Failure = Literal["key", "quota", "pace", "outage", "filtered", "cut off", "blind", "rejected"]

_FILTER_CODES = re.compile(
    r"content_(policy|filter)|responsibleai|moderation|data_?inspection|prohibited_content"
    r"|image_safety|flagged|'refusal'"
)
_FILTER_WORDS = re.compile(
    r"safety (system|filter|setting|reason)|content (management |filtering )?policy"
    r"|inappropriate content|unsafe content"
)
_QUOTA_CODES = re.compile(r"quota|credit|spend_limit|usage_limit")
_OUTPUT_LIMIT = re.compile(r"output limit was reached|max_tokens_exceeded")
_PICTURES = re.compile(r"\b(images?|image_url|vision|multi-?modal)\b")
_LACKING = re.compile(r"support|missing|not a|does not|unknown variant")


def classify(status: int | None, codes: str, text: str) -> Failure:
    """`codes` are the error's type and code, and `text` is all of it. No status is no reply."""
    text = text.lower()
    if status is not None and 400 <= status < 500 and status not in (401, 402, 429):
        # In a 403, words about a policy mean that the whole account is blocked.
        if _FILTER_CODES.search(text) or (status != 403 and _FILTER_WORDS.search(text)):
            return "filtered"
        if _OUTPUT_LIMIT.search(text):
            return "cut off"
    if status in (401, 403):
        return "key"
    if status == 402 or _QUOTA_CODES.search(codes):
        return "quota"
    if status == 429:
        return "pace"
    if status is None or status > 500 or status in (408, 409):
        return "outage"
    # llama.cpp and Ollama answer 500 when a model has no vision.
    if _PICTURES.search(text) and _LACKING.search(text):
        return "blind"
    return "outage" if status == 500 else "rejected"
