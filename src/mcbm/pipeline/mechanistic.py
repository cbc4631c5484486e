"""M-CBM, as in the paper's figure 1: discover, name, annotate, and learn the concept layer."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.chat import ChatAnnotator
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.annotators.protocol import Annotator, Examples, Question
from mcbm.annotators.registry import describe, parse
from mcbm.annotators.sentences import embed_names
from mcbm.annotators.table import TableAnnotator
from mcbm.annotators.vocabulary import random_words
from mcbm.bottleneck.layer import Layer, calibrated
from mcbm.bottleneck.parts import Concept, Evidence
from mcbm.concepts import adaptive, labels, naming, sampling
from mcbm.concepts.draft import Draft, Exemplars
from mcbm.concepts.evidence import HeldOut, gather_evidence
from mcbm.concepts.examples import naming_examples
from mcbm.concepts.labels import Labels
from mcbm.data.text import fold
from mcbm.discovery.codes import Codes
from mcbm.discovery.tuning import MOST_TRIALS, Discovery, discover
from mcbm.errors import McbmError, some
from mcbm.pipeline.workspace import Workspace
from mcbm.store.records import key

_EXEMPLARS = 5


@dataclass(frozen=True)
class Named:
    groups: naming.Groups
    unanswered: dict[str, int]


@dataclass(frozen=True)
class Annotated:
    labels: Labels
    unanswered: dict[str, int]


def take_unanswered(annotator: Annotator) -> dict[str, int]:
    """Return the questions that were given up since the last call, by fault."""
    if not isinstance(annotator, ChatAnnotator):
        return {}
    counts, annotator.asker.unanswered = +annotator.asker.unanswered, Counter()
    return dict(counts)


class Mechanistic:
    """Each stage is computed when first needed, and stored under a hash of what it depends on."""

    def __init__(self, work: Workspace) -> None:
        self.work, self.settings, self.dataset = work, work.settings, work.dataset
        self.labeller = work.shared.annotators(self.settings.annotator)
        self.namer = work.shared.annotators(self.settings.namer or self.settings.annotator)
        embedding = (a for a in (self.labeller, self.namer) if isinstance(a, EmbeddingAnnotator))
        self.checker = next(embedding, None)

    def draft(self) -> Draft:
        draft = (
            self._by_embedding()
            if isinstance(self.labeller, EmbeddingAnnotator)
            else self._by_call()
        )
        controls = draft.controls
        if self.settings.controls:
            controls = controls | {
                "random_projection": self._random_projection(len(draft.concepts))
            }
        return replace(
            draft,
            discovery=self.discovery,
            lens=self.work.lens,
            exemplars=self.exemplars(),
            controls=controls,
            unanswered=dict(Counter(draft.unanswered) + Counter(self.named.unanswered)),
        )

    # 1. Concept extraction

    @cached_property
    def discovery(self) -> Discovery:
        work, settings, seen = self.work, self.settings, self.dataset.seen
        black_box = work.shared.black_box

        def compute() -> Discovery:
            with progress.bar("Training sparse autoencoders", MOST_TRIALS) as advance:
                found = discover(
                    work.view.features[seen],
                    self.dataset.labels[seen],
                    self.dataset.n_train,
                    black_box,
                    settings.sae,
                    settings.seed,
                    work.device,
                    advance,
                )
                advance(MOST_TRIALS - len(found.trials))
            return found

        found = work.stage(
            "discovery", (black_box, settings.sae, settings.seed), Discovery, compute
        )
        wanted = torch.arange(len(found.sae.bias))[: settings.max_concepts]
        return replace(found, sae=found.sae.take(wanted))

    @cached_property
    def codes(self) -> Codes:
        return Codes.of(self.discovery.sae, self.work.view.features, self.work.device)

    # 2. Concept naming

    @cached_property
    def examples(self) -> list[Examples]:
        def heat(rows: Tensor, latent: int) -> Tensor | None:
            return lens.heat(maps(rows), self.discovery.sae.decoder[latent]) if lens else None

        features, lens, seed = self.work.view.features, self.work.lens, self.settings.seed
        examples = naming_examples(self.codes, features, self.dataset.train, seed, heat)
        # Only a language model looks at saliency.
        shown = [e.top for e in examples] if isinstance(self.namer, ChatAnnotator) else []
        maps = self.work.maps_of(shown)
        return examples

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.codes, self.examples, self.dataset.seen, self.settings.seed)

    @cached_property
    def named(self) -> Named:
        settings, namer, sae = self.settings, self.namer, self.discovery.sae
        forbidden = self.work.class_names
        # People's own concepts are refused only if they are a class name and nothing else.
        is_forbidden = forbidden.is_class if isinstance(namer, TableAnnotator) else forbidden

        def compute() -> Named:
            progress.say(f"Naming {len(sae.bias)} latents.")
            checker = None if isinstance(namer, TableAnnotator) else self.checker
            groups = naming.name_latents(namer, checker, self.held_out, sae.decoder, is_forbidden)
            if isinstance(namer, ChatAnnotator) and len(groups) > 1:
                vectors, threshold = embed_names(
                    list(groups), settings.domain, settings.llm, namer.asker
                )
                groups = naming.merge_alike(groups, vectors, threshold)
            lost = take_unanswered(namer)
            if not groups and not isinstance(namer, TableAnnotator):
                raise McbmError(
                    f"No latent got a name ({some(lost) or 'nothing fits'}). Try another --namer; "
                    "if replies are cut off, raise --llm.max-tokens."
                )
            return Named(groups, lost)

        return self.work.stage("names", self._naming_inputs, Named, compute)

    @property
    def _naming_inputs(self) -> object:
        settings, checker = self.settings, self.checker and self.checker.identity
        merging = (settings.llm.embedder, settings.llm.merge_threshold)
        sae, classes = self.discovery.sae, self.dataset.classes
        return sae, self.namer.identity, checker, merging, classes, settings.seed

    def is_named(self) -> bool:
        return self.work.shared.folder.has_stage("names", (self.work.view.key, self._naming_inputs))

    @cached_property
    def groups(self) -> naming.Groups:
        groups = self.named.groups
        if self.settings.random_words:
            words = random_words(len(groups), self.settings.seed)
            return dict(zip(words, groups.values(), strict=True))
        if isinstance(self.labeller, TableAnnotator):  # Whatever people labelled is a concept.
            latents = {fold(name): members for name, members in groups.items()}
            wanted = (n for n in self.labeller.concepts if not self.work.class_names.is_class(n))
            return {name: latents.get(fold(name), []) for name in wanted}
        return groups

    @cached_property
    def units(self) -> Codes:
        return self.codes.grouped(list(self.groups.values()), self.dataset.train)

    @cached_property
    def _concepts_key(self) -> str:
        return key(self.discovery.sae, self.groups, self.settings.seed)

    def concepts(self) -> list[Concept]:
        settings, groups = self.settings, self.groups
        judge = self.work.shared.annotators(settings.judge) if settings.judge else self.checker
        evidence: dict[str, Evidence] = {}
        if judge is not None and not settings.random_words:
            models = {parse(text)[1] for text in (settings.annotator, settings.namer) if text}
            independent = settings.judge is not None and parse(settings.judge)[1] not in models
            checked = {name: latents for name, latents in groups.items() if latents}
            evidence = self.work.stage(
                "evidence",
                (self._concepts_key, judge.identity, independent),
                dict[str, Evidence],
                lambda: gather_evidence(judge, independent, checked, self.held_out),
            )
        return [Concept(name, groups[name], evidence.get(name), k) for k, name in enumerate(groups)]

    def exemplars(self) -> list[Exemplars]:
        def compute() -> list[Exemplars]:
            lens, decoder = self.work.lens, self.discovery.sae.decoder
            tops = [
                self.units.active(k, self.dataset.train)[0][:_EXEMPLARS]
                for k in range(len(self.groups))
            ]
            maps = self.work.maps_of(tops)
            return [
                Exemplars(
                    rows.tolist(), lens.heat(maps(rows), decoder[latents].sum(0)) if lens else None
                )
                for rows, latents in zip(tops, self.groups.values(), strict=True)
            ]

        return self.work.stage("exemplars", self._concepts_key, list[Exemplars], compute)

    # 3. Annotation, and 4. the concept layer

    def _by_embedding(self) -> Draft:
        """An image-text model labels every photo, so the controls come free as well."""
        work, settings, labeller = self.work, self.settings, self.labeller
        assert isinstance(labeller, EmbeddingAnnotator)
        count, embeddings = len(self.groups), labeller.embeddings

        def learn(kind: str, scorer: labels.Scorer, lean: float) -> Layer:
            def compute() -> Layer:
                progress.say(f"Fitting the concept layer: {kind.replace('_', ' ')}.")
                graded = labels.graded_targets(
                    scorer, embeddings, self.dataset.n_train, self.units, lean
                )
                ternary = labels.ternary_targets(scorer, embeddings)
                return work.fit_layer(graded, labels.GRADED_RIDGE, ternary)

            inputs = (self._concepts_key, scorer, lean, settings.layer_passes, work.replicate)
            return work.stage("layer", inputs, Layer, compute)

        # Random words go without the latents, as the paper's go without reference photos.
        if settings.random_words:
            scorer, lean = labeller.random_scorer(count, settings.seed), 0.0
        else:
            scorer, lean = labeller.scorer(list(self.groups)), settings.lean
        layer, controls = learn("named_concepts", scorer, lean), {}
        if settings.controls and not settings.random_words:
            order = torch.randperm(count, generator=maths.generator(settings.seed))
            others = order.roll(1)[order.argsort()]  # Nobody keeps their own name.
            controls = {
                "random_words": learn(
                    "random_words", labeller.random_scorer(count, settings.seed), 0.0
                ),
                "shuffled_names": learn("shuffled_names", scorer.take(others), lean),
            }
        held_out = Labels.sampled(labels.ternary_targets(scorer, embeddings), self.dataset.test)
        return Draft(
            self.concepts(),
            layer,
            describe(settings.annotator),
            held_out,
            scorer,
            controls=controls,
        )

    def questions(self, groups: naming.Groups) -> tuple[list[Question], list[Question]]:
        """Return what a per-call annotator is asked, about training and about test photos."""
        settings, asking = self.settings, self.settings.questions
        names = list(groups)
        if settings.random_words:
            subject = self.work.shared.annotators.vocabulary.subject.rpartition(" ")[2]
            names, asking = [f"{subject} {word}" for word in names], replace(asking, references=0)
        if isinstance(self.labeller, ChatAnnotator):
            asking = replace(asking, grid=self.labeller.side)
        units = self.codes.grouped(list(groups.values()), self.dataset.train)
        features = self.work.view.features
        return sampling.plan_questions(names, units, features, self.dataset, asking, settings.seed)

    def _annotate(self) -> Annotated:
        labeller, view, settings = self.labeller, self.work.view, self.settings
        answers = []
        if isinstance(labeller, TableAnnotator):
            rows = torch.arange(len(self.dataset.photos))
            asked = [Question(name, rows, rows[:0]) for name in self.groups]
            columns = list(range(len(asked)))
        else:
            train, test = self.questions(self.groups)
            if settings.questions.adaptive:
                batch = labeller.side**2 if isinstance(labeller, ChatAnnotator) else 1
                most, test = adaptive.allot(train, test, batch)
                answers = adaptive.ask_adaptively(
                    labeller, train, most, view.train, view.whitener, batch, settings.layer_passes
                )
                train = []
            asked, columns = [*train, *test], [*range(len(train)), *range(len(test))]
        replies = labeller.answer(asked)
        answers += [(k, q.rows, reply) for k, q, reply in zip(columns, asked, replies, strict=True)]
        return Annotated(Labels.of(answers, len(self.groups)), take_unanswered(labeller))

    def _by_call(self) -> Draft:
        work, settings, dataset = self.work, self.settings, self.dataset
        test = (dataset.photos.digests[dataset.test], dataset.labels[dataset.test])
        inputs = (self._concepts_key, self.labeller.identity, settings.questions, test)
        annotated = work.stage("labels", inputs, Annotated, self._annotate)
        known = annotated.labels.within(dataset.train)
        learnable = known.learnable()
        if not learnable.any():
            raise McbmError(
                f"{describe(settings.annotator)} labelled no concept as both present and absent "
                f"on training photos ({some(annotated.unanswered) or 'no faults'}), so there is "
                "nothing to learn. A small model may need --questions.grid 1."
            )
        if unusable := [name for name, ok in zip(self.groups, learnable, strict=True) if not ok]:
            progress.warn(
                f"Concepts never labelled both present and absent are dropped: {some(unusable)}."
            )
        layer = work.stage(
            "layer",
            (known, settings.layer_passes, work.replicate),
            Layer,
            lambda: work.fit_layer(known, labels.HARD_RIDGE),
        )
        return Draft(
            [concept for concept, ok in zip(self.concepts(), learnable, strict=True) if ok],
            layer.take(learnable),
            describe(settings.annotator),
            annotated.labels.within(dataset.test),
            unanswered=annotated.unanswered,
        )

    def _random_projection(self, count: int) -> Layer:
        train = self.work.view.train
        weight = torch.randn(count, train.shape[1], generator=maths.generator(self.settings.seed))
        return calibrated(weight, torch.zeros(count), train, Labels.of([], count))
