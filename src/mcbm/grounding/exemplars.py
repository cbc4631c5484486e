"""The training photos that show a grounded concept best: their maps, and patches of them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.concepts.concept_set import Exemplars
from mcbm.data.pictures import data_url
from mcbm.discovery.regions import masks_of
from mcbm.discovery.saliency import Saliency
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import RegionPool
from mcbm.model.layer import ConceptLayer, Layer, directions_of
from mcbm.model.maps import lit, region_maps
from mcbm.runtime.maps import peak
from mcbm.store.stages import stage

_PHOTOS, _PATCHES = 5, 4
_PATCH_SHARE, _PATCH_PIXELS = 0.4, 96  # of the short side of the model's crop


@stage("exemplars", version=1)
def top_photos(seen: FeatureSet, layer: Layer, saliency: Saliency | None) -> list[Exemplars]:
    assert seen.regions is not None
    module, pool, train = ConceptLayer(layer), RegionPool(seen.regions), seen.train
    tops = maths.top_rows(lambda rows: module(train[rows]), len(train), _PHOTOS)
    fetched = tops.unique()
    cells, directions, exemplars = seen.cells(fetched), directions_of(layer, train), []
    maps = seen.maps(fetched) if layer.weight.any() else cells
    for k, rows in enumerate(tops):
        detector, heat = ConceptLayer(layer.take([k])), None
        rows_at = torch.searchsorted(fetched, rows.contiguous())
        if detector.probes:
            heat = region_maps(detector, pool, cells[rows_at])[:, 0]
        elif saliency:
            heat = saliency.heat(maps[rows_at], directions[k])
        exemplars.append(Exemplars(rows.tolist(), None if heat is None else lit(heat)))
    return exemplars


@stage("patches", version=1)
def cut_patches(seen: FeatureSet, exemplars: list[Exemplars]) -> list[dict[str, str]]:
    """Return the squares around the peaks of each concept's maps, by their photos' digests."""
    photos, view = seen.dataset.photos, seen.extractor().backbone.spec.preprocess

    def patch(row: int, heat: Tensor | None) -> str:
        photo = photos.open(row)
        left, top, right, bottom = np.multiply(view.box(photo.size), photo.size * 2)
        x, y = (heat is not None and peak(heat.float().numpy())) or (0.5, 0.5)
        side = max(_PATCH_SHARE * min(right - left, bottom - top), 1)
        x = min(max(left + x * (right - left) - side / 2, 0), photo.width - side)
        y = min(max(top + y * (bottom - top) - side / 2, 0), photo.height - side)
        return data_url(photo.crop((x, y, x + side, y + side)), _PATCH_PIXELS)

    return [
        {
            photos.digests[row]: patch(row, None if shown.heat is None else shown.heat[number])
            for number, row in enumerate(shown.rows[:_PATCHES])
        }
        for shown in exemplars
    ]


@stage("places", version=1)
def place_patterns(seen: FeatureSet, exemplars: list[Exemplars]) -> list[int]:
    """Return the region that best covers the top of each pattern's maps."""
    assert seen.regions is not None
    if not exemplars:
        return []
    fetched, places = torch.tensor([row for shown in exemplars for row in shown.rows]).unique(), []
    all_masks = masks_of(seen.regions, seen.cells(fetched))
    for shown in exemplars:
        assert shown.heat is not None
        masks = all_masks[torch.searchsorted(fetched, torch.tensor(shown.rows))]
        top = functional.interpolate(shown.heat[:, None], masks.shape[2:], mode="bilinear") ** 4
        cover = (masks * top).sum((2, 3)) / (masks.sum((2, 3)) + 1).sqrt()
        places.append(int(cover.sum(0).argmax()))
    return places
