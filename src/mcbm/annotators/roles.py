"""The three roles of an annotator. Photos are row numbers of the data set."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from mcbm.backbones.preprocess import Preprocess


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
    patches: Tensor | None = None
    """Of a pattern: where it is in each of `top`, as boxes (N, 4) in fractions of the crop.
    Several short names are then wanted, or none, and not the paper's one description."""
    region_name: str | None = None
    """Of the region that the pattern lies in."""
    classes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RegionExamples:
    """Clusters of cells, as they are shown to be named."""

    rows: Tensor
    masks: Tensor
    """(rows, clusters, H, W)"""
    view: Preprocess
    """The crop that the masks lie over."""
    on_subject: int
    """How many of the first clusters lie on the photos' subject."""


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


class _Role(Protocol):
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

    def has_words_for(self, rows: Tensor, classes: Tensor) -> bool:
        """Say whether it can name what these photos, of these classes, show."""
        return True

    def embed_names(self, names: list[str]) -> tuple[Tensor, float] | None:
        """Return unit vectors and the cosine at which two names merge, or None to merge none."""
        return None

    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]:
        """Return the clusters of each name. One that cannot be named is left out."""
        return {}

    def region_naming_cost(self, shown: RegionExamples) -> Cost:
        return Cost()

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
    """Checks names: it is asked like a labeller, but never shown reference photos."""


class Annotator(Namer, Judge, Protocol):
    """Every annotator can play every role."""
