"""What the pipeline asks of an annotator. Photos are row numbers of the data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor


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


class Annotator(Protocol):
    @property
    def identity(self) -> object:
        """Everything that decides its answers, for the keys of stages."""

    def propose(
        self, latents: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        """Return names for each latent, best first; none if it cannot be named."""

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        """Return, per question and photo, the probability of "present"; NaN if not known."""
