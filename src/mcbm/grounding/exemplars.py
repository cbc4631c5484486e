"""The training photos that show a grounded concept best: their maps, and patches of them."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.mark import Mark
from mcbm.data.pictures import data_url
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import PooledCells, patch_around
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.maps import cell_maps, lit, peaks
from mcbm.store.stages import stage

_PHOTOS, _PATCHES, _PIXELS = 5, 4, 144


@stage("exemplars")
def top_photos(seen: FeatureSet, layer: Layer, count: int = _PHOTOS) -> list[Exemplars]:
    train, exemplars = seen.train, []
    used = seen.dataset.used[:, None]
    tops = maths.top_rows(lambda r: layer(train[r]).where(used[r], -torch.inf), len(train), count)
    fetched = tops[sorted(layer.probed)].unique()
    cells = seen.cells(fetched) if layer.probes else fetched
    for k, rows in enumerate(tops):
        detector, heat = ConceptLayer(layer.take([k])), None
        if detector.probes:
            shown = cells[torch.searchsorted(fetched, rows.contiguous())]
            heat = lit(cell_maps(detector, PooledCells(seen.pool, shown))[:, 0])
        exemplars.append(Exemplars(rows.tolist(), heat))
    return exemplars


@stage("patches")
def cut_patches(
    seen: FeatureSet, layer: Layer, exemplars: list[Exemplars], marks: Sequence[Mark] = ()
) -> list[dict[str, str]]:
    """Show each concept where it is present and no removed mark is, by the photos' digests.

    That is the square around its map's peak, or without a map the whole photo.
    """
    data, view = seen.dataset, seen.extractor().backbone.spec.preprocess
    border, patches = ConceptLayer(layer).border, []

    def cut(shown: Exemplars, present: Tensor) -> Iterator[tuple[str, str]]:
        for n in present.nonzero()[:, 0].tolist():
            picture, box = data.photos.open(row := shown.rows[n]), [0.0, 0.0, 1.0, 1.0]
            if shown.heat is not None:
                inner = patch_around(peaks(shown.heat[n, None]).nan_to_num(0.5))[0]
                start, end = torch.tensor(view.box(picture.size)).view(2, 2)
                box = (start + inner.view(2, 2) * (end - start)).flatten().tolist()
                picture = view.part(picture, inner.tolist(), (_PIXELS,) * 2)
            digest, label = data.photos.digests[row], data.classes[data.labels[row]]
            if not any(mark.may_show(digest, label, box) for mark in marks):
                yield digest, data_url(picture, _PIXELS)

    for k, shown in enumerate(exemplars):
        present = layer.take([k])(seen.vectors[shown.rows])[:, 0] > border[k]
        patches.append(dict(islice(cut(shown, present & data.used[shown.rows]), _PATCHES)))
    return patches
