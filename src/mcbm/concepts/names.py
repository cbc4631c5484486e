"""A name on its way to a concept: as it is proposed, and as it is scored."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from mcbm.concepts.detectors import Labelled
from mcbm.concepts.labels import Labels
from mcbm.features.place import Place
from mcbm.words.embedder import Scorer
from mcbm.words.vocabulary import Phrase


@dataclass(frozen=True)
class Candidate:
    phrase: Phrase
    places: list[Place]
    """Those that it is read in. An empty list leaves that to its labels."""
    latents: list[int] = field(default_factory=list)
    """Those that proposed it."""
    leads: list[int] = field(default_factory=list)
    """Those whose best name it is."""
    given: bool = False
    """A person asked for it, so it becomes a concept even if its name is not admitted."""

    @property
    def name(self) -> str:
        return self.phrase.text


@dataclass(frozen=True)
class Proposed:
    candidates: list[Candidate]
    unanswered: dict[str, int] = field(default_factory=dict)
    knows_the_field: bool = True
    offered: list[str] = field(default_factory=list)
    """The phrases that it chose from, if it had a list."""


@dataclass(frozen=True)
class Scored:
    """A grounded name, with its chances on some training photos."""

    candidate: Candidate
    reads: list[Place]
    rows: Tensor
    chances: Tensor
    ridge: float
    """The strength of the penalty that suits these labels."""
    everywhere: bool
    """Whether the rows are a fair sample of every class."""
    classes: Tensor | None = None
    """Flags those that it may be cited for, if not all."""
    in_windows: Tensor | None = None
    """If it reads the windows: its chance in each, for the first of the rows."""
    admitted: bool = False


@dataclass(frozen=True)
class Scores:
    """The labels of the names that can be learned."""

    candidates: list[Candidate]
    held_out: Labels
    """On test photos. Only evaluation reads them."""
    placed: list[Scored] = field(default_factory=list)
    """If the looks are grounded."""
    whole: Labelled | None = None
    """If they are not."""
    scorer: Scorer | None = None
    """Labels other whole photos in the same way, if that is free."""
    unanswered: dict[str, int] = field(default_factory=dict)
    learned: dict[str, float] = field(default_factory=dict)
    """As in `ConceptSet`."""

    @classmethod
    def admitted(cls, names: list[Scored], passed: list[bool], held_out: Labels) -> "Scores":
        """Keep the names that have passed admission, and those that a person gave."""
        kept = [k for k, name in enumerate(names) if passed[k] or name.candidate.given]
        placed = [replace(names[k], admitted=passed[k]) for k in kept]
        return cls([name.candidate for name in placed], held_out.take(kept), placed)
