"""The kinds of edit. Each says what it does to a fit's concepts, and refers to them by id."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Literal, Protocol, Self

import numpy as np
import pydantic

from mcbm import maths
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import Answers, ConceptSet, numbering
from mcbm.concepts.corrections import EXCLUDED, Correction, corrected
from mcbm.concepts.learner import Learner
from mcbm.concepts.mark import Mark
from mcbm.concepts.spots import Spot
from mcbm.data.dataset import Dataset
from mcbm.data.known import ClassSamples, class_samples
from mcbm.data.text import MAX_NAME_LENGTH
from mcbm.editing import combining, review
from mcbm.editing.lineup import Patch
from mcbm.editing.rules import with_rule
from mcbm.editing.taught import lesson_state, teach, without_concepts
from mcbm.errors import counted, some
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import Regions
from mcbm.fields import added
from mcbm.model.concept import Concept, Ref, Review, joined_with, region_title
from mcbm.model.target import Target
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold, spelled_as, tidy
from mcbm.store.records import key


class Context(Protocol):
    """What edits need beside the concepts."""

    features: FeatureSet
    learning: FeatureSet
    learner: Learner

    @property
    def view(self) -> Preprocess:
        """How the backbone crops a photo."""

    def learn(self, concept_set: ConceptSet, name: str, examples: list[str]) -> ConceptSet:
        """Return one new concept."""

    def without(self, concept_set: ConceptSet, mark: Mark) -> ConceptSet:
        """Make all concepts indifferent to a mark."""

    def cleaned(self, concept_set: ConceptSet, concept: Ref) -> ConceptSet:
        """Make a new concept indifferent to the marks that were removed before."""

    def checked(self, concept_set: ConceptSet, file: str) -> ConceptSet:
        """Take people's labels, from a file of the run, as the evidence for names."""


def _not_excluded(concept_set: ConceptSet, context: Context) -> maths.Rows:
    """Return the fit's training rows, without those that an edit has excluded since."""
    data = context.learning.dataset
    used = data.used[data.train]
    used = used & corrected(context.features.dataset, concept_set.corrections).used[data.train]
    return maths.Picked(context.learning.train, used.nonzero()[:, 0])


class _Edit:
    @property
    def refs(self) -> Sequence[Ref]:
        """The concepts that it acts on."""
        return ()

    @property
    def new_name(self) -> str | None:
        """The name that it gives to a concept."""
        return None

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        """Say whether applying it has made any difference."""
        return True

    def anchored(self, dataset: Dataset) -> Self:
        """Note some photos of each class that it names, before it goes into the log."""
        return self

    def in_terms_of(self, dataset: Dataset) -> Self:
        """Return it with the names that its classes, and the digests that its photos, have now."""
        return self


@dataclass(frozen=True)
class _OfOne(_Edit):
    concept: Ref

    @property
    def refs(self) -> Sequence[Ref]:
        return (self.concept,)


@dataclass(frozen=True)
class _OfSeveral(_Edit):
    concepts: list[Ref]

    @property
    def refs(self) -> Sequence[Ref]:
        return self.concepts

    @property
    def _listed(self) -> str:
        return some((repr(ref.name) for ref in self.concepts), 10)

    def _those_in(self, concept_set: ConceptSet) -> list[int]:
        """Return the places of this edit's concepts. A later fit may have only some of them."""
        places = [ref.find(concept_set.concepts) for ref in self.concepts]
        return [k for k in places if k is not None] or [
            self.concepts[0].place(concept_set.concepts)
        ]


@dataclass(frozen=True)
class Rename(_OfOne):
    new: str
    action: Literal["rename"] = "rename"

    def __str__(self) -> str:
        return f"rename {self.concept.name!r} as {self.new!r}"

    @property
    def new_name(self) -> str:
        return self.new

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.concepts[self.concept.place(before.concepts)].name != self.new

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        concepts, k = list(concept_set.concepts), self.concept.place(concept_set.concepts)
        check_name(self.new, concepts[:k] + concepts[k + 1 :], context.features.dataset.classes)
        concepts[k] = concepts[k].renamed(self.new, concepts[k].id in concept_set.taught)
        return replace(concept_set, concepts=concepts)


@dataclass(frozen=True)
class Drop(_OfSeveral):
    erase: bool = False
    every_pattern: bool = False
    """Whether it dropped all patterns, and so also drops those of a later fit."""
    action: Literal["drop"] = "drop"

    def __str__(self) -> str:
        return f"drop {self._listed}{' and erase' * self.erase}"

    @classmethod
    def of(cls, concepts: Sequence[Concept], refs: list[Ref], erase: bool = False) -> "Drop":
        patterns = {concept.id for concept in concepts if concept.is_pattern}
        return cls(refs, erase, bool(patterns) and patterns <= {ref.id for ref in refs})

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        ids = {ref.id for ref in self.concepts}
        gone = [k for k, c in enumerate(concept_set.concepts) if c.is_pattern or c.id in ids]
        rest = without_concepts(
            concept_set, gone if self.every_pattern else self._those_in(concept_set)
        )
        if not self.erase:
            return rest
        dropped = concept_set.layer.take([ref.place(concept_set.concepts) for ref in self.concepts])
        train, data = context.learning.learned, context.learning.dataset
        labels = data.labels[data.train][data.used[data.train]]
        return replace(rest, layer=combining.erased(rest.layer, dropped, train, labels))


@dataclass(frozen=True)
class Keep(_OfSeveral):
    action: Literal["keep"] = "keep"

    def __str__(self) -> str:
        return f"keep only {self._listed}"

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        return without_concepts(
            concept_set, {*range(len(concept_set.concepts))} - {*self._those_in(concept_set)}
        )


@dataclass(frozen=True)
class Merge(_OfSeveral):
    new: str | None = None
    action: Literal["merge"] = "merge"

    def __str__(self) -> str:
        return f"merge {self._listed}" + f" as {self.new!r}" * bool(self.new)

    @property
    def new_name(self) -> str | None:
        return self.new

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        chosen = list(dict.fromkeys(ref.place(concept_set.concepts) for ref in self.concepts))
        if self.new is not None:
            rest = [concept for k, concept in enumerate(concept_set.concepts) if k not in chosen]
            check_name(self.new, rest, context.features.dataset.classes)
        return combining.merged(concept_set, chosen, self.new, _not_excluded(concept_set, context))


@dataclass(frozen=True)
class Add(_OfOne):
    examples: list[str] = field(default_factory=list)
    """The files that define it, in the run's own folder of examples. Else its name does."""
    action: Literal["add"] = "add"

    def __str__(self) -> str:
        return f"add {self.concept.name!r}"

    @property
    def new_name(self) -> str:
        return self.concept.name

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        check_name(self.concept.name, concept_set.concepts, context.features.dataset.classes)
        added = context.learn(concept_set, self.concept.name, self.examples)
        concept_set = combining.joined(
            concept_set, added, self.concept.id, context.learning.learned
        )
        return context.cleaned(concept_set, Ref.to(concept_set.concepts[-1]))


@dataclass(frozen=True)
class Teach(_OfOne):
    answers: Answers
    paths: dict[str, str] = field(default_factory=dict, compare=False)
    """Where each photo was."""
    page: str = ""
    """Answers that follow each other on one page of the workbench are one edit."""
    joined: dict[str, str] = field(default_factory=dict, compare=False)
    """If it is several lessons: as `pages`."""
    points: dict[str, Spot] = field(default_factory=dict)
    """For the yeses that have a place."""
    action: Literal["teach"] = "teach"

    def __str__(self) -> str:
        return f"teach {self.concept.name!r} with {counted(len(self.answers), 'answer')}"

    @property
    def new_name(self) -> str:
        return self.concept.name

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        """Say whether an answer is new. A workbench page always counts, since it may still grow."""
        k, taught = lesson_state(before, self.concept)
        known = self.answers.items() <= taught.answers.items()
        return (
            bool(self.page)
            or k is None
            or not (known and self.points.items() <= taught.points.items())
        )

    def then(self, later: "Teach") -> "Teach":
        earlier = {d: answer for d, answer in self.answers.items() if d not in later.answers}
        new = {
            d: page
            for d, page in later.pages.items()
            if (d, later.answers[d]) not in self.answers.items()
        }
        pages = {digest: page for digest, page in self.pages.items() if digest not in new} | new
        answers, paths = earlier | later.answers, self.paths | later.paths
        points = {d: spot for d, spot in (self.points | later.points).items() if answers[d]}
        return replace(self, answers=answers, paths=paths, joined=pages, points=points)

    @property
    def pages(self) -> dict[str, str]:
        """By photo: the page or the call that it was answered in."""
        return self.joined or dict.fromkeys(self.answers, self.page or key(self.answers))

    def in_terms_of(self, dataset: Dataset) -> Self:
        answers = {dataset.now(digest): answer for digest, answer in self.answers.items()}
        pages = {dataset.now(digest): page for digest, page in self.pages.items()}
        points = {dataset.now(digest): spot for digest, spot in self.points.items()}
        return replace(self, answers=answers, joined=pages, points=points)

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        lesson = self.answers, self.pages, self.points
        concept_set = teach(concept_set, self.concept, *lesson, context.learner)
        return context.cleaned(concept_set, self.concept)


@dataclass(frozen=True)
class ConfirmName(_OfOne):
    new: str
    patches: list[Patch]
    encoder: str
    """Of the features by which the patches were chosen."""
    action: Literal["confirm-name"] = "confirm-name"

    def __str__(self) -> str:
        return f"review {self.concept.name!r} as {self.new!r}"

    @classmethod
    def of(
        cls, concept: Ref, name: str, lineup: list[Patch], ticked: Collection[str], encoder: str
    ) -> "ConfirmName":
        if unknown := set(ticked) - {patch.id for patch in lineup}:
            raise McbmError(
                f"The line-up of {concept.name!r} has no patch {some(sorted(unknown), 3)}. If the "
                "concept has changed, or was checked since, ask for its line-up again."
            )
        return cls(
            concept, tidy(name), [replace(p, ticked=p.id in ticked) for p in lineup], encoder
        )

    def tally(self, concept_set: ConceptSet, context: Context) -> Review:
        k, patches = self.concept.place(concept_set.concepts), self.patches
        if self.encoder != context.features.ids.encoder:
            layer = concept_set.layer.take([k])
            patches = review.as_it_fires(patches, layer, context.learning, context.view)
        return review.tallied(concept_set.concepts[k].review, self.new, patches)

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        check_name(self.new, [], context.features.dataset.classes)
        k = self.concept.place(concept_set.concepts)
        if any(c.is_pattern and fold(c.name) == fold(self.new) for c in concept_set.concepts):
            raise McbmError(f"{self.new!r} says nothing of what is seen. Give a name that does.")
        tally = self.tally(concept_set, context)
        return review.named(concept_set, k, tally, _not_excluded(concept_set, context))


@dataclass(frozen=True)
class Skip(_OfOne):
    action: Literal["skip"] = "skip"

    def __str__(self) -> str:
        return f"cannot tell what {self.concept.name!r} shows"

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.concepts != after.concepts

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        concepts, k = list(concept_set.concepts), self.concept.place(concept_set.concepts)
        concepts[k] = replace(concepts[k], review=concepts[k].review or Review())
        return replace(concept_set, concepts=concepts)


@dataclass(frozen=True)
class Reject(_OfOne):
    spots: list[Spot]
    """Where it fired. They outlast the concept, so any later fit is kept off them too."""
    share: float
    """Of the training photos, in which it was present."""
    action: Literal["reject"] = "reject"

    def __str__(self) -> str:
        return f"reject {self.concept.name!r} as no real feature"

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        look = self.spots, self.share, context.learning, context.view
        gone = {
            self.concept.find(concept_set.concepts),
            *review.sharing_the_look(concept_set, *look),
        }
        return without_concepts(concept_set, [k for k in gone if k is not None])


@dataclass(frozen=True)
class Rule(_OfOne):
    label: str
    rule: str
    classes: ClassSamples = field(default_factory=dict, compare=False)
    action: Literal["rule"] = "rule"

    def anchored(self, dataset: Dataset) -> Self:
        label = spelled_as(self.label, dataset.classes)
        return replace(self, label=label, classes=class_samples(dataset.label_of, [label]))

    def in_terms_of(self, dataset: Dataset) -> Self:
        label = dataset.class_now(self.label, self.classes.get(self.label, ()))
        return replace(self, label=label or self.label)

    def __str__(self) -> str:
        return f"rule {self.concept.name!r} and {self.label!r}: {self.rule}"

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.concepts != after.concepts

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        k = self.concept.place(concept_set.concepts)
        return with_rule(concept_set, k, self.label, self.rule, context.features.dataset)


@dataclass(frozen=True)
class NameRegion(_Edit):
    region: int
    new: str
    numbering: str
    """Of the regions that the number belongs to."""
    action: Literal["name-region"] = "name-region"
    whole: bool = added(False)
    """Whether it also names the regions that are joined with it."""

    def __str__(self) -> str:
        return f"name-region {self.region + 1} as {self.new!r}"

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.region_names != after.region_names

    @classmethod
    def of(cls, regions: Regions | None, id: int, name: str) -> "NameRegion":
        return cls(id - 1, tidy(name), numbering(regions))

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        names = concept_set.region_names
        if self.numbering != numbering(concept_set.regions):
            raise McbmError("Its number is that of another fit's regions.")
        if not 0 <= self.region < len(names):
            known = f"They run from 1 to {len(names)}." if names else "The run is not grounded."
            raise McbmError(f"There is no region {self.region + 1}. {known}")
        if len(self.new) > MAX_NAME_LENGTH:
            raise McbmError(f"A region's name must have at most {MAX_NAME_LENGTH} characters.")
        regions = joined_with(names, self.region) if self.whole else [self.region]
        return reduce(self._named, regions, concept_set)

    def _named(self, concept_set: ConceptSet, region: int) -> ConceptSet:
        names, concepts = list(concept_set.region_names), list(concept_set.concepts)
        names[region] = self.new or None
        title = region_title(names, region)
        in_region = [k for k, c in enumerate(concepts) if c.region == region and c.look]
        taken = {fold(concept.name) for k, concept in enumerate(concepts) if k not in in_region}
        for k in in_region:
            old = concepts[k]
            options = (f"{old.look} {title}{f', {n}' * (n > 1)}" for n in itertools.count(1))
            taken.add(fold(name := next(text for text in options if fold(text) not in taken)))
            concepts[k] = old.called(name, old.id in concept_set.taught)
        return replace(concept_set, concepts=concepts, region_names=names)


@dataclass(frozen=True)
class Remove(_Edit):
    mark: Mark
    action: Literal["remove"] = "remove"

    def __str__(self) -> str:
        x, y = np.median([np.reshape(place.box, (2, 2)).mean(0) for place in self.mark.places], 0)
        return f"remove a shortcut of {self.mark.label!r}, {x:.0%} across and {y:.0%} down"

    def in_terms_of(self, dataset: Dataset) -> Self:
        return replace(self, mark=self.mark.in_terms_of(dataset))

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        if self.mark in concept_set.removed:
            raise McbmError("That shortcut is removed already.")
        return context.without(concept_set, self.mark)


@dataclass(frozen=True)
class Correct(_Edit):
    photos: list[Correction]
    action: Literal["relabel", "exclude", "include", "confirm"]
    """A label that is confirmed stays as it is, and is no longer doubted."""
    classes: ClassSamples = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        if self.action == "exclude":  # Their names must be shown nowhere.
            return f"exclude {counted(len(self.photos), 'photo')}"
        named = (photo.name + f" as {photo.label!r}" * bool(photo.label) for photo in self.photos)
        return f"{self.action} {some(named, 3)}"

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        if self.action == "confirm":
            return not set(self.photos) <= set(before.corrections)
        old, new = (corrected(dataset, state.corrections) for state in (before, after))
        return not (old.labels.equal(new.labels) and old.excluded == new.excluded)

    def anchored(self, dataset: Dataset) -> Self:
        labels = (photo.label for photo in self.photos)
        return replace(self, classes=class_samples(dataset.label_of, labels))

    def in_terms_of(self, dataset: Dataset) -> Self:
        """A photo whose true class is no longer there is left out, and not learned as another."""
        now = {name: dataset.class_now(name, digests) for name, digests in self.classes.items()}
        hidden, photos = dataset.hidden, []
        for photo in self.photos:
            digest, label = dataset.now(photo.digest), now.get(photo.label or "", photo.label)
            photos.append(Correction(digest, EXCLUDED if digest in hidden else photo.name, label))
        return replace(self, photos=photos)

    def onto(self, earlier: list[Correction]) -> list[Correction]:
        if self.action != "include":
            return [*earlier, *self.photos]
        back = {photo.digest for photo in self.photos}
        return [old for old in earlier if old.label is not None or old.digest not in back]

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        corrected(context.features.dataset, corrections := self.onto(concept_set.corrections))
        return replace(concept_set, corrections=corrections)


@dataclass(frozen=True)
class Check(_Edit):
    file: str
    """In the run. It holds the table's labels."""
    table: str
    """The table's own name."""
    action: Literal["check"] = "check"

    def __str__(self) -> str:
        return f"check against {self.table!r}"

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.people != after.people

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        return context.checked(concept_set, self.file)


@dataclass(frozen=True)
class Aim(_Edit):
    target: Target
    classes: ClassSamples = field(default_factory=dict, compare=False)
    action: Literal["target"] = "target"

    def __str__(self) -> str:
        return f"target {self.target}" if self.target else "clear the target"

    def _spelled(self, now: Callable[[str], str]) -> Self:
        recall = {now(label): share for label, share in self.target.recall.items()}
        return replace(self, target=replace(self.target, recall=recall))

    def anchored(self, dataset: Dataset) -> Self:
        new = self._spelled(lambda label: spelled_as(label, dataset.classes))
        return replace(new, classes=class_samples(dataset.label_of, new.target.recall))

    def in_terms_of(self, dataset: Dataset) -> Self:
        return self._spelled(lambda c: dataset.class_now(c, self.classes.get(c, ())) or c)

    def changes(self, before: ConceptSet, after: ConceptSet, dataset: Dataset) -> bool:
        return before.target != after.target

    def apply(self, concept_set: ConceptSet, context: Context) -> ConceptSet:
        self.target.check(context.features.dataset.classes)
        return replace(concept_set, target=self.target or None)


Edit = (
    Rename
    | Drop
    | Keep
    | Merge
    | Add
    | Teach
    | Rule
    | NameRegion
    | Remove
    | Correct
    | Check
    | ConfirmName
    | Skip
    | Reject
    | Aim
)
NO_CHANGE = "It changes nothing, so it is not recorded."
BY_ACTION = pydantic.Discriminator("action")


@dataclass(frozen=True)
class Step:
    """An edit in a model's history."""

    id: str
    edit: Annotated[Edit, BY_ACTION]
    date: str = field(default="", compare=False)
    """The day on which it was made, if that is known."""


def is_dropped(concept: Ref, steps: Sequence[Step], fitted: Collection[str]) -> bool:
    """Say whether edits have taken a concept away. `fitted` has the ids before any edit."""
    exists, dropped = concept.id in fitted, False
    for edit in (step.edit for step in steps):
        named = [ref.id == concept.id for ref in edit.refs]
        if isinstance(edit, Teach | Add) and any(named):
            exists, dropped = True, False
        elif isinstance(edit, Keep):
            dropped |= exists and not any(named)
        elif isinstance(edit, Drop | Reject | Merge):
            dropped |= any(named[isinstance(edit, Merge) :])
    return dropped
