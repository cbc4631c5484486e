"""What all stages of a fit share: the photos, the backbone, its features and the black box."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mcbm import maths, progress
from mcbm.annotators.registry import Annotators, parse
from mcbm.annotators.vocabulary import Vocabulary, load_vocabulary
from mcbm.backbones.black_box import BlackBox, fit_probe, select_outputs
from mcbm.backbones.devices import pick_device
from mcbm.backbones.extract import Extractor
from mcbm.backbones.loading import load_backbone
from mcbm.backbones.own_head import check_above_chance, head_order, own_black_box
from mcbm.bottleneck.layer import Layer, Targets, calibrated, fit_logits
from mcbm.concepts.class_names import ClassNames
from mcbm.config import Settings
from mcbm.data.dataset import Dataset, load_dataset
from mcbm.discovery.saliency import Lens
from mcbm.store.records import key
from mcbm.store.run import Folder

T = TypeVar("T")

_EARLY_CHECK = 1024  # photos on which a large set's own head is tried before all are embedded
_LENS_PHOTOS = 1024


class View:
    """A data set as one backbone sees it."""

    def __init__(self, extract: Extractor, dataset: Dataset, exact_test: bool = True) -> None:
        self.extract, self.dataset = extract, dataset
        # Test photos get the precision of `predict`, so that the metrics are the shipped model's.
        self.ids = extract.ids(dataset.photos, dataset.test.start if exact_test else None)

    @cached_property
    def features(self) -> Tensor:
        return self.extract(self.dataset.photos, exact_from=self.ids.border)

    @property
    def train(self) -> Tensor:
        return self.features[self.dataset.train]

    @cached_property
    def key(self) -> str:
        """Stands for the training and validation photos' features and labels."""
        return seen_key(self.ids.first, self.dataset)

    @cached_property
    def whitener(self) -> maths.Whitener:
        return maths.Whitener(self.train, self.extract.backbone.device)


def seen_key(encoder: str, dataset: Dataset) -> str:
    seen = dataset.seen
    return key(encoder, dataset.photos.digests[seen], dataset.labels[seen], dataset.n_train)


@dataclass
class Shared:
    """The part of a workspace that no method, seed or sparsity changes."""

    folder: Folder
    view: View
    black_box: BlackBox
    black_box_test: Tensor
    """Its predictions for the test photos."""
    annotators: Annotators


@dataclass(frozen=True)
class Workspace:
    settings: Settings
    shared: Shared
    replicate: int | None = None
    """In a comparison, the seed that picks which 90% of the training photos are learned from."""

    @property
    def view(self) -> View:
        return self.shared.view

    @property
    def dataset(self) -> Dataset:
        return self.view.dataset

    @property
    def device(self) -> torch.device:
        return self.view.extract.backbone.device

    @cached_property
    def class_names(self) -> ClassNames:
        visual = [phrase.text for phrase in self.shared.annotators.vocabulary.phrases]
        return ClassNames(self.dataset.classes, visual)

    @cached_property
    def keep(self) -> Tensor | None:
        return kept_rows(self.dataset.n_train, self.replicate)

    def stage(self, name: str, inputs: object, kind: type[T], compute: Callable[[], T]) -> T:
        return self.shared.folder.stage(name, (self.view.key, inputs), kind, compute)

    def fit_layer(self, targets: Targets, ridge: float, labels: Targets | None = None) -> Layer:
        """Fit a concept layer to `targets`, and read what its values mean from `labels`."""
        keep, train = self.keep, self.view.train

        def kept(rows: slice) -> Tensor:
            return (
                targets(rows) if keep is None else targets(rows).where(keep[rows, None], torch.nan)
            )

        linear = fit_logits(train, kept, self.view.whitener, ridge, self.settings.layer_passes)
        return calibrated(*linear, train, labels or targets)

    def maps(self, rows: Tensor) -> Tensor:
        return self.view.extract(self.dataset.photos.take(rows.tolist()), "maps")

    def maps_of(self, sets: list[Tensor]) -> Callable[[Tensor], Tensor]:
        """Fetch the feature maps of many sets of rows at once, and return the look-up."""
        rows = torch.cat([*sets, torch.zeros(0, dtype=torch.long)]).unique()
        maps = self.maps(rows) if self.lens else rows
        return lambda wanted: maps[torch.searchsorted(rows, wanted.contiguous())]

    @cached_property
    def lens(self) -> Lens | None:
        if "maps" not in self.view.extract.backbone.shapes:
            return None
        rows = maths.sample_rows(self.dataset.n_train, _LENS_PHOTOS)

        def fit() -> Lens:
            return Lens.fit(
                self.view.features[rows], self.maps(rows).mean((1, 2), dtype=torch.float32)
            )

        return self.stage("lens", None, Lens, fit)


def kept_rows(n_train: int, replicate: int | None) -> Tensor | None:
    if replicate is None:
        return None
    return torch.randperm(n_train, generator=maths.generator(replicate)) >= n_train // 10


def vocabulary_for(settings: Settings) -> Vocabulary:
    vocabulary = load_vocabulary(settings.domain, settings.vocabulary)
    plain = [phrase for phrase in vocabulary.phrases if phrase.kind != "expert"]
    return vocabulary if settings.judge else replace(vocabulary, phrases=plain)


@contextmanager
def open_workspace(
    data: str | Path,
    settings: Settings,
    folder: Folder,
    module: nn.Module | None = None,
    will_send: bool = True,
) -> Iterator[Workspace]:
    """Check all that can be checked, cheapest first; then embed the photos."""
    folder.check_writable()
    roles = [text for text in (settings.annotator, settings.namer, settings.judge) if text]
    for text in roles:
        parse(text)
    vocabulary, device = vocabulary_for(settings), pick_device(settings.device)
    dataset = load_dataset(data, settings, settings.seed)
    backbone = load_backbone(settings, device, module)
    order = None if settings.probe else head_order(backbone, dataset.classes, settings.classes)
    with folder.writing():
        steps = backbone.spec.preprocess
        annotators = Annotators(
            settings, settings, dataset, vocabulary, steps, folder.path, will_send
        )
        for text in roles:
            annotators(text)
        extract = Extractor(backbone, settings, "the backbone")
        extract.keep_maps_if_small(len(dataset.photos))
        view = View(extract, dataset)
        black_box = _black_box(view, order, settings, folder)
        photos, test = dataset.photos, dataset.test
        if black_box.outputs is None:
            on_test = black_box.predict(view.features[test])
        else:
            on_test = black_box.predict_outputs(extract(photos, "outputs", view.ids.border)[test])
        yield Workspace(settings, Shared(folder, view, black_box, on_test, annotators))


def _black_box(view: View, order: list[int] | None, settings: Settings, folder: Folder) -> BlackBox:
    dataset, extract = view.dataset, view.extract
    head = extract.backbone.head
    own = own_black_box(head, order) if head and order else None
    if order is not None:
        large = dataset.n_train > 4 * _EARLY_CHECK
        rows = maths.sample_rows(dataset.n_train, _EARLY_CHECK if large else dataset.n_train)
        photos = dataset.photos.take(rows.tolist())
        features = extract(photos) if large else view.train
        if own:
            predicted = own.predict(features)
        else:
            predicted = select_outputs(extract(photos, "outputs"), order).argmax(1)
        check_above_chance(predicted, dataset.labels[rows])
    if own:
        return own

    def fit() -> BlackBox:
        features, labels = view.features[dataset.seen], dataset.labels[dataset.seen]
        progress.say("Fitting a linear probe to the features.")
        balance = maths.is_imbalanced(labels)
        return fit_probe(features, labels, view.whitener, dataset.n_train, balance, passes)

    passes = settings.layer_passes
    probe = folder.stage("probe", (view.key, passes), BlackBox, fit)
    return replace(probe, own_head=order is not None, outputs=order)
