"""The start of every fit: the photos, the backbone's features, the black box and the annotators."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mcbm import maths, progress
from mcbm.annotators.registry import Annotators, parse
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox, decide, fit_probe
from mcbm.backbones.devices import pick_device
from mcbm.backbones.own_head import check_order, explain_probe, head_order, own_black_box
from mcbm.concepts.corrections import Correction, corrected
from mcbm.concepts.labels import labelled_test_rows
from mcbm.config import LEVELS, Settings
from mcbm.data.dataset import Dataset
from mcbm.data.given import kept_in
from mcbm.data.layouts import Data
from mcbm.data.sampling import glimpse, training_sample
from mcbm.features.extract import Extractor, FeatureIds
from mcbm.features.feature_set import FeatureSet
from mcbm.features.precision import try_int8
from mcbm.grounding.colours import scored_rows
from mcbm.grounding.gate import blurred_count
from mcbm.grounding.windows import square_count
from mcbm.methods.grounded import find_regions
from mcbm.methods.pinned import Asked, Pinned
from mcbm.model.heads import FITTING_HEADS
from mcbm.options import Inherited
from mcbm.runtime.errors import McbmError
from mcbm.store import records
from mcbm.store.answers import ANSWERS_FILE
from mcbm.store.run import Folder
from mcbm.store.stages import Stages, stage
from mcbm.words.embedder import Embedder
from mcbm.words.subjects import is_foreign
from mcbm.words.vocabulary import Vocabulary, load_vocabulary
from mcbm.workflows.inputs import load_inputs
from mcbm.workflows.refit import Earlier, seen_key
from mcbm.workflows.saved import PINNED_FILE

_OTHER_STAGES = 0.25  # a guess at their time, as a share of the encoders'
_FIRST_LOOK = 32  # photos
_EARLY_CHECK = 1024  # photos on which a large set's own head is tried before all are embedded


class Prepared(NamedTuple):
    features: FeatureSet
    """With the user's `corrections`."""
    black_box: BlackBox
    black_box_test: Tensor
    """Its predictions for the test photos."""
    annotators: Annotators
    listed: Dataset
    """The photos with the labels that they came with."""
    corrections: list[Correction]
    asked: Asked
    pinned: Pinned
    earlier: Earlier
    as_paid_for: tuple[FeatureSet, BlackBox] | None
    """As they were when the paid questions were chosen, if they have changed since."""


def vocabulary_for(settings: Settings) -> Vocabulary:
    vocabulary = load_vocabulary(settings.domain, settings.vocabulary)
    plain = [phrase for phrase in vocabulary.phrases if phrase.kind != "expert"]
    return vocabulary if settings.judge else replace(vocabulary, phrases=plain)


def is_grounded(backbone: Backbone, settings: Settings) -> bool:
    possible = settings.method == "mcbm" and "maps" in backbone.shapes
    if settings.grounding == "on" and not possible:
        raise McbmError(
            "--grounding on needs --method mcbm, and a backbone with a spatial feature map. Use "
            "another backbone, or --grounding off."
        )
    return possible and settings.grounding != "off"


def _check_words(settings: Settings, local: bool) -> None:
    names = settings.vocabulary or settings.random_words or not local
    if not settings.words and (names or settings.method != "mcbm" or settings.grounding == "off"):
        raise McbmError(
            "--no-words leaves the decisions to the default method's patterns. It does not go with "
            "another --method or annotator, --grounding off, --vocabulary or --random-words. For "
            "those, pass --words."
        )


def _no_word_fits(annotators: Annotators, settings: Settings) -> bool:
    """Look at a few photos, before any more is spent on the image-text model."""
    if settings.vocabulary or settings.random_words or settings.namer or settings.judge:
        return False
    clip, data = annotators.embedder(settings.annotator).clip, annotators.dataset

    def look_foreign(count: int) -> bool:
        rows = training_sample(data, count)
        embeddings = clip.photos(data.photos.take(rows.tolist()))
        return is_foreign(clip, embeddings, data.labels[rows], annotators.vocabulary)

    clip.extract.fast = clip.extract.rounded  # So few photos are not worth an export.
    counts = sorted({_FIRST_LOOK, max(_FIRST_LOOK, 2 * len(data.classes))})
    foreign = all(map(look_foreign, counts))
    clip.extract.round_as(clip.extract.rounded)
    return foreign


@contextmanager
def prepare(
    data: Data,
    settings: Settings,
    folder: Folder,
    module: nn.Module | None = None,
    will_send: bool = True,
    test: Data = None,
    inherited: Inherited | None = None,
) -> Iterator[Prepared]:
    """Check all that can be checked, cheapest first; then lock the folder and embed the photos.

    Unless it `will_send`, this is a dry run, which writes nothing to the folder.
    """
    folder.check_writable()
    inherited = inherited or Inherited()
    roles = [text for text in (settings.annotator, settings.namer, settings.judge) if text]
    # Beside a language model less is rounded: a changed score could mean new paid questions.
    local = {parse(text)[0] for text in roles} == {"siglip"}
    _check_words(settings, local)
    vocabulary, device = vocabulary_for(settings), pick_device(settings.device)
    dataset, backbone = load_inputs(data, settings, folder, device, module, test, inherited.values)
    dataset = dataset.with_normal(settings.normal)
    order = None if settings.probe else head_order(backbone, dataset.classes, settings.classes)
    if order is None and not settings.probe:
        explain_probe(backbone, dataset.classes)
    grounded = is_grounded(backbone, settings)
    with _opened(folder, will_send) as answers, progress.forecasting():
        listed = kept_in(folder.path, dataset) if will_send else dataset
        earlier, steps = Earlier(folder), backbone.spec.preprocess
        corrections, paid = earlier.corrections(listed), earlier.asked(listed)
        dataset = corrected(listed, corrections)
        shown = corrected(listed, paid.corrections) if paid and not local else dataset
        pinned, cached = (
            earlier.pinned(shown, paid, backbone, settings, grounded),
            Stages(folder.path, dry=not will_send),
        )
        for reason in pinned.reasons:
            progress.say(f"Keeping {reason}.")
        sending = answers, will_send, inherited.unpicked, dataset.hidden
        annotators = Annotators(settings, settings, shown, vocabulary, steps, *sending)
        if not settings.words or (local and grounded and _no_word_fits(annotators, settings)):
            for text in roles:
                annotators.go_without_words(text)
        for embedder in filter(None, (annotators(text).embedder for text in roles)):
            if not local:
                embedder.clip.encode_all_phrases()
            if grounded:
                embedder.clip.extract.keep_cells()
        extract = Extractor(backbone, settings, "the backbone")
        extract.keep_maps_if_small(len(dataset.photos))
        cells_fit = not grounded or extract.keep_cells(len(dataset.photos))
        if local:
            _plan_local_fit(extract, annotators(settings.annotator).embedder, dataset, settings)
        if local and not cells_fit:
            _pool_in_the_same_pass(extract, dataset, annotators, settings, cached, pinned)
        own_head = own_black_box(backbone.head, order) if backbone.head and order else None
        if order is not None:
            _check_own_head(extract, dataset, own_head, order, settings.classes is not None)

        def black_box_of(features: FeatureSet) -> BlackBox:
            return own_head or replace(
                cached(learn_probe)(features.seen, settings.layer_passes),
                own_head=order is not None,
                outputs=order,
            )

        features = FeatureSet.of(extract, dataset)
        black_box, then = black_box_of(features), replace(features, dataset=shown)
        if paid and not local:
            then = _as_cached(then, paid.features)
        changed = bool(paid) and then.cache_key != features.cache_key
        asked = paid or Asked(corrections, features.ids, seen_key(listed), listed.classes)
        if will_send and not local:  # Answers may be paid for by a fit that then stops.
            records.save(folder.path / PINNED_FILE, Pinned(pinned.known | listed.known, asked))
        yield Prepared(
            features,
            black_box,
            predict_test(black_box, features),
            annotators,
            listed,
            corrections,
            asked,
            pinned,
            earlier,
            (then, black_box_of(then)) if changed else None,
        )


@contextmanager
def _opened(folder: Folder, will_send: bool) -> Iterator[Path]:
    """Lock the run, and yield the folder of its answers. A dry run gets a copy of them."""
    if will_send:
        with folder.writing():
            yield folder.path
        return
    with tempfile.TemporaryDirectory() as spare:
        if (answers := folder.path / ANSWERS_FILE).exists():
            shutil.copy(answers, spare)
        yield Path(spare)


def _as_cached(features: FeatureSet, ids: FeatureIds) -> FeatureSet:
    """Take the same backbone's features in another precision, if the cache still has them."""
    ids = replace(ids, regions=None, region_width=0)
    same_backbone = ids.then and ids.then[0] == features.ids.encoder
    vectors = ids.read(features.dataset.photos) if same_backbone else None
    return features if vectors is None else replace(features, vectors=vectors, ids=ids)


def _plan_local_fit(
    extract: Extractor, embedder: Embedder | None, dataset: Dataset, settings: Settings
) -> None:
    """Choose the annotator's precision, and say how long the fit will take."""
    photos, grounded = dataset.photos, is_grounded(extract.backbone, settings)
    seconds = extract.expect(photos, along=blurred_count(dataset) * grounded)
    if embedder:
        if settings.method == "mcbm":  # The baselines are compared in float32 or bfloat16.
            try_int8(embedder.clip.extract, dataset)
        rows = torch.cat([torch.arange(dataset.seen.stop), labelled_test_rows(dataset)])
        if grounded:
            sketched = torch.cat([scored_rows(dataset), labelled_test_rows(dataset)])
            rows = sketched if embedder.vocabulary.has_sketch else glimpse(dataset)
        squares = square_count(dataset) * grounded
        seconds += embedder.clip.extract.expect(photos.take(rows.tolist()), along=squares)
    progress.expect(FITTING_HEADS, len(LEVELS), _OTHER_STAGES * seconds / len(LEVELS))
    if left := progress.time_left():
        progress.say(f"The fit has {left}.")


def _pool_in_the_same_pass(
    extract: Extractor,
    dataset: Dataset,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    pinned: Pinned,
) -> None:
    """Find the regions first, on samples. That needs no features of the other photos."""
    ids, device = extract.ids, extract.backbone.device
    early = FeatureSet(dataset, torch.empty(len(dataset.photos), 0), ids, device, lambda: extract)
    namer = annotators.roles(settings).namer
    extract.pool_along(find_regions(early.seen, namer, settings.seed, cached, pinned).regions)


def predict_test(black_box: BlackBox, features: FeatureSet) -> Tensor:
    if black_box.outputs is None:
        return black_box.predict(features.pooled[features.dataset.test])
    outputs = features.extractor()(features.dataset.photos, "outputs")
    return black_box.predict_outputs(outputs[features.dataset.test])


def _check_own_head(
    extract: Extractor, dataset: Dataset, own_head: BlackBox | None, order: list[int], stated: bool
) -> None:
    large = dataset.n_train > 4 * _EARLY_CHECK
    rows = maths.sample_rows(dataset.n_train, _EARLY_CHECK if large else dataset.n_train)
    photos = dataset.photos.take(rows.tolist())
    features = extract(photos)  # This caches the outputs too.
    predicted = (
        own_head.predict(features) if own_head else decide(extract(photos, "outputs"), order)
    )
    check_order(predicted, dataset.labels[rows], dataset.classes, stated)


@stage("probe")
def learn_probe(seen: FeatureSet, passes: int) -> BlackBox:
    progress.say("Fitting a linear probe to the features.")
    features, labels, n_train = seen.pooled_in_use()
    whitener = maths.Whitener(features[:n_train], seen.device)
    return fit_probe(features, labels, whitener, n_train, maths.is_imbalanced(labels), passes)
