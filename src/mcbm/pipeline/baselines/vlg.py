"""VLG-CBM's stages."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.annotators.protocol import Question
from mcbm.annotators.registry import describe
from mcbm.annotators.vocabulary import random_words
from mcbm.baselines import concept_sets, grounding
from mcbm.bottleneck.layer import Layer, Targets, calibrated, fit_logits
from mcbm.bottleneck.parts import Concept
from mcbm.concepts.draft import Draft
from mcbm.concepts.labels import Labels
from mcbm.data.text import fold
from mcbm.pipeline.baselines.method import Method
from mcbm.pipeline.mechanistic import take_unanswered

_RIDGES = (0.03, 0.3, 3.0)


class Grounded(Method):
    """VLG-CBM. With `vlg`, a concept is asked only of its own classes' photos."""

    @cached_property
    def asked(self) -> tuple[list[str], Tensor]:
        """The concepts, and (classes, concepts) flags for which class is asked about which."""
        settings, dataset, names = self.settings, self.dataset, self.concept_set()
        mask = torch.ones(len(dataset.classes), len(names), dtype=torch.bool)
        if settings.method == "vlg":
            train = dataset.train
            lists = self.given_lists or concept_sets.best_matching(
                names,
                self.clip.scorer(names),
                self.clip.embeddings[train],
                dataset.labels[train],
                settings.baseline.per_class,
            )
            folded = [fold(name) for name in names]
            mask = torch.tensor(
                [[n in own for n in folded] for own in (set(map(fold, o)) for o in lists)]
            )
            names = [name for name, used in zip(names, mask.any(0), strict=True) if used]
            mask = mask[:, mask.any(0)]
        return random_words(len(names), settings.seed) if settings.random_words else names, mask

    def questions(self) -> list[Question]:
        (names, mask), dataset = self.asked, self.dataset
        order = torch.randperm(len(dataset.labels), generator=maths.generator(self.settings.seed))
        splits = (order[order < dataset.n_train], order[order >= dataset.test.start])
        return [
            Question(name, rows[mask[dataset.labels[rows], k]], rows[:0])
            for rows in splits
            for k, name in enumerate(names)
        ]

    def drafts(self) -> Iterator[Draft]:
        work, settings, dataset = self.work, self.settings, self.dataset
        (names, mask), labeller = self.asked, self.annotators(settings.annotator)
        by, scorer, crops, unanswered = describe(settings.annotator), None, None, {}
        if settings.baseline.detector:
            by = f"detector:{settings.baseline.detector}"
            seen, crops = self._detect(grounding.Detector(settings.baseline.detector, work.device))
        elif isinstance(labeller, EmbeddingAnnotator):
            scorer = (
                labeller.random_scorer(len(names), settings.seed)
                if settings.random_words
                else labeller.scorer(names)
            )
            own = scorer

            def seen(rows: slice) -> Tensor:
                return (own(labeller.embeddings[rows]) > own.threshold).float()
        else:
            questions = self.questions()
            replies = zip(questions, labeller.answer(questions), strict=True)
            answers = ((i % len(names), q.rows, reply) for i, (q, reply) in enumerate(replies))
            seen, unanswered = Labels.of(answers, len(names)), take_unanswered(labeller)

        def labels(rows: slice) -> Tensor:
            return seen(rows).where(mask[dataset.labels[rows]], 0)  # Not asked means absent.

        found = torch.stack([labels(r).nansum(0) for r in maths.chunks(dataset.n_train)]).any(0)
        concepts = [Concept(name, column=k) for k, name in enumerate(names) if found[k]]
        held_out = Labels.sampled(labels, dataset.test)
        sample = labels(slice(0, min(dataset.n_train, maths.CHUNK)))
        for ridge in _RIDGES:
            inputs = (by, names, mask, sample, crops, ridge, work.replicate, settings.layer_passes)
            layer = work.stage("layer", inputs, Layer, partial(self._layer, labels, crops, ridge))
            yield Draft(concepts, layer.take(found), by, held_out, scorer, unanswered=unanswered)

    def _layer(self, labels: Targets, crops: tuple[Tensor, Tensor] | None, ridge: float) -> Layer:
        if crops is None:
            return self.work.fit_layer(labels, ridge)
        train = self.view.train
        targets = torch.cat([labels(self.dataset.train), crops[1]])
        features, passes = torch.cat([train, crops[0]]), self.settings.layer_passes
        linear = fit_logits(features, lambda rows: targets[rows], self.view.whitener, ridge, passes)
        return calibrated(*linear, train, labels)

    def _detect(self, detector: grounding.Detector) -> tuple[Targets, tuple[Tensor, Tensor] | None]:
        """Return the labels of all photos, and the features and labels of the crops."""
        (names, mask), dataset, options = self.asked, self.dataset, self.settings.baseline
        present = torch.zeros(len(dataset.labels), len(names), dtype=torch.bool)
        random, backbone = maths.generator(self.settings.seed), self.view.extract.fast
        crop_features, crop_labels = [], []
        with progress.bar("Detecting concepts", len(present)) as advance:
            for label, name in enumerate(dataset.classes):
                rows, own = (
                    (dataset.labels == label).nonzero()[:, 0].tolist(),
                    mask[label].nonzero()[:, 0],
                )
                prefix = fold(name) if self.settings.method == "vlg" else None
                boxes = detector.detect(dataset.photos.take(rows), [names[k] for k in own], prefix)
                for row, found in zip(rows, boxes, strict=True):
                    present[row, own] = found[:, 0, 0] > options.threshold
                    if (
                        row < dataset.n_train
                        and torch.rand((), generator=random) < options.crop_share
                    ):
                        crop, inside = grounding.crop_to_a_box(
                            dataset.photos.open(row), found, options.threshold, random
                        )
                        encoded = backbone.encode_crops(backbone.spec.preprocess.stack([crop]))
                        crop_features.append(encoded["features"][0].float().cpu())
                        crop_labels.append(
                            torch.zeros(len(names)).index_put_((own,), inside.float())
                        )
                    advance(1)
        crops = (torch.stack(crop_features), torch.stack(crop_labels)) if crop_labels else None
        return lambda rows: present[rows].float(), crops
