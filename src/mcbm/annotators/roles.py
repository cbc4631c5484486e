"""The three roles of an annotator. Photos are row numbers of the data set."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from mcbm import maths

if TYPE_CHECKING:
    from mcbm.annotators.embedding.annotator import EmbeddingAnnotator

_JUDGED = (12, 13)  # active and inactive photos: one grid


@dataclass(frozen=True)
class Examples:
    """One latent, as it is shown to be named."""

    top: Tensor
    """The photos on which it fires most."""
    random: Tensor
    nearest: Tensor
    """Like `random`, photos on which it does not fire; but these are most like `top`."""
    active: Tensor
    """All training photos on which it fires, strongest first."""
    heat: Callable[[], Tensor | None] = lambda: None
    """Returns the saliency maps of `top`."""
    rejected: list[str] = field(default_factory=list)
    """Names that were tried and did not fit."""


class Proposal(NamedTuple):
    name: str
    fit: float = 1.0
    """Comparable among one latent's proposals."""


@dataclass(frozen=True)
class Question:
    """Which of these photos show the concept?"""

    concept: str
    rows: Tensor
    references: Tensor
    """Photos that show what is meant; may be empty."""


class Sample(NamedTuple):
    """Photos on which a concept's latents fire, and photos on which they do not."""

    active: Tensor
    inactive: Tensor

    @property
    def rows(self) -> Tensor:
        return torch.cat([self.active, self.inactive])

    def aucs(self, scores: Tensor) -> list[float]:
        """Return the ROC-AUC of each column of scores for `rows`; none if they are too few."""
        known = scores[:, 0].isfinite()
        flags = (torch.arange(len(scores)) < len(self.active))[known]
        if min(int(flags.sum()), int((~flags).sum())) < 2:
            return []
        return maths.auc(scores[known], flags[:, None]).tolist()


@dataclass(frozen=True)
class Cost:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    """NaN if a price is not known."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class _Role(Protocol):
    embedder: "EmbeddingAnnotator | None" = None
    """Set if it can score any phrase on every photo, for free."""
    concepts: list[str] | None = None
    """Set if it knows these concepts and no others, as a table does."""

    @property
    def cache_key(self) -> object:
        """Everything that decides its answers, beside the photos."""

    def take_unanswered(self) -> dict[str, int]:
        """Return how many questions were given up since the last call, by fault."""
        return {}


class Namer(_Role, Protocol):
    generative: bool = False
    """Whether it looks at pictures and writes names, so that asking again can give new ones."""

    def propose(
        self, latents: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        """Return names for each latent, best first; none if it cannot be named."""

    def embed_names(self, names: list[str]) -> tuple[Tensor, float] | None:
        """If two of its names can mean the same: unit vectors, and the cosine at which they do."""
        return None

    def naming_cost(self, latents: Sequence[Examples]) -> Cost:
        return Cost()


class Labeller(_Role, Protocol):
    side: int | None = None
    """Photos per side of a grid, if it is shown grids."""

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        """Return, per question and photo, the probability of "present"; NaN if not known."""

    def labelling_cost(self, questions: Sequence[Question]) -> Cost:
        """Count only what has no stored answer."""
        return Cost()


class Judge(Labeller, Protocol):
    def judge(
        self, names: Sequence[str], samples: Sequence[Sample], shown: Sequence[list[Examples]]
    ) -> list[list[float]]:
        """Return the ROC-AUC with which each name picks out its sample's active photos.

        A second figure may follow: that of the random word that best fits the `shown` photos.
        """
        samples = [Sample(s.active[: _JUDGED[0]], s.inactive[: _JUDGED[1]]) for s in samples]
        orders = [
            torch.randperm(len(s.rows), generator=maths.generator(k)) for k, s in enumerate(samples)
        ]
        asked = zip(names, samples, orders, strict=True)
        answers = self.answer(
            [Question(name, s.rows[order], order[:0]) for name, s, order in asked]
        )
        replies = zip(samples, answers, orders, strict=True)
        return [sample.aucs(answer[order.argsort(), None]) for sample, answer, order in replies]


class Annotator(Namer, Judge, Protocol):
    """Every annotator can play every role."""
