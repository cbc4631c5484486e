"""The training photos that show a grounded concept best: their maps, and patches of them."""

import torch

from mcbm import maths
from mcbm.concepts.concept_set import Exemplars
from mcbm.data.pictures import data_url
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import PooledCells, patch_around
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.maps import cell_maps, lit, peaks
from mcbm.store.stages import stage

_PHOTOS, _PATCHES, _PIXELS = 5, 4, 96


@stage("exemplars")
def top_photos(seen: FeatureSet, layer: Layer) -> list[Exemplars]:
    train, exemplars = seen.train, []
    used = seen.dataset.used[:, None]
    tops = maths.top_rows(lambda r: layer(train[r]).where(used[r], -torch.inf), len(train), _PHOTOS)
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
def cut_patches(seen: FeatureSet, layer: Layer, exemplars: list[Exemplars]) -> list[dict[str, str]]:
    """Show each concept where it is present, by the photos' digests.

    That is the square around its map's peak, or without a map the whole photo.
    """
    photos, view = seen.dataset.photos, seen.extractor().backbone.spec.preprocess
    border, patches = ConceptLayer(layer).border, []
    for k, shown in enumerate(exemplars):
        rows = shown.rows[:_PATCHES]
        pictures = list(map(photos.open, rows))
        if shown.heat is not None:
            boxes = patch_around(peaks(shown.heat[:_PATCHES]).nan_to_num(0.5)).tolist()
            pictures = [
                view.part(*pair, (_PIXELS,) * 2) for pair in zip(pictures, boxes, strict=True)
            ]
        present = layer.take([k])(seen.vectors[rows])[:, 0] > border[k]
        found = zip(rows, pictures, present, strict=True)
        patches.append({photos.digests[r]: data_url(p, _PIXELS) for r, p, has in found if has})
    return patches
