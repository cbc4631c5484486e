"""The questions that an annotator answers. Photos are row numbers of the data set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

from torch import Tensor

from mcbm.annotators.task import Task
from mcbm.concepts.examples import Examples
from mcbm.grounding.regions import RegionExamples
from mcbm.words.embedder import Embedder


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


@dataclass(frozen=True)
class Cost:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    """NaN if a price is not known."""
    guessed_calls: int = 0
    """Those whose tokens for pictures or for reasoning are not known."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass
class Unasked(Exception):
    """Ends a dry run where a language model would be asked."""

    cost: Cost
    concepts: int = 0
    unnamed: Task | None = None
    """If names were wanted: their labels are still to come."""
    judging: bool = False


class Respondent(ABC):
    """What a kind of annotator supplies: a `cache_key`, names and answers. The rest is optional."""

    concepts: list[str] | None = None
    """Set if it knows these concepts and no others, as a table does."""
    embedder: Embedder | None = None
    """Set if it can score any phrase on any photo for free."""
    side: int | None = None
    """Photos per side of a grid, if it is shown grids."""

    @property
    @abstractmethod
    def cache_key(self) -> object:
        """Everything that decides its answers, beside the photos."""

    @abstractmethod
    def suggest(
        self, looks: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        """Return names for each look, best first; none if it cannot be named."""

    @abstractmethod
    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        """Return, per question and photo, the probability of "present"; NaN if not known."""

    def take_unanswered(self) -> dict[str, int]:
        """Return how many questions were given up since the last call, by fault."""
        return {}

    def has_words_for(self, rows: Tensor, classes: Tensor) -> bool:
        """Say whether it can name what these photos, of these classes, show."""
        return True

    def embed_names(self, names: list[str]) -> tuple[Tensor, float] | None:
        """Return unit vectors and the cosine at which two names merge, or None to merge none."""
        return None

    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]:
        """Return the clusters of each name. One that cannot be named is left out."""
        return {}
