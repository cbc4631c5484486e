"""The training photos that show a grounded concept best, with its maps."""

import torch

from mcbm import maths
from mcbm.concepts.concept_set import Exemplars
from mcbm.discovery.saliency import Saliency
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import RegionPool
from mcbm.model.layer import ConceptLayer, Layer, patterns
from mcbm.model.maps import lit, region_maps
from mcbm.store.stages import stage

_PHOTOS = 5


@stage("exemplars", version=1)
def top_photos(seen: FeatureSet, layer: Layer, saliency: Saliency | None) -> list[Exemplars]:
    assert seen.regions is not None
    module, pool, train = ConceptLayer(layer), RegionPool(seen.regions), seen.train
    tops = maths.top_rows(lambda rows: module(train[rows]), len(train), _PHOTOS)
    fetched = tops.unique()
    cells, directions, exemplars = seen.cells(fetched), patterns(layer, train), []
    for k, rows in enumerate(tops):
        own, heat = ConceptLayer(layer.take([k])), None
        if own.probes:
            heat = region_maps(own, pool, cells[torch.searchsorted(fetched, rows.contiguous())])[
                :, 0
            ]
        elif saliency:
            heat = saliency.heat(seen.maps(rows), directions[k])
        exemplars.append(Exemplars(rows.tolist(), None if heat is None else lit(heat)))
    return exemplars
