"""Where in a photo a direction of the feature space is seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm.maths import ridge

_SHARED = 0.25  # the mean cosine between a photo's features and its average cell


@dataclass(frozen=True)
class Estimates:
    """Maps for concepts that read the whole photo. They show what goes with a concept."""

    directions: Tensor
    """(concepts, channels)"""
    centre: Tensor
    """The average cell."""


@dataclass(frozen=True)
class Saliency:
    """Carries feature directions over to the channels of the backbone's feature map.

    Features and cells often share their channels, as a map's average or a class token does. Else
    the correspondence is fitted by ridge regression, which also lights what merely goes with a
    direction, such as its usual background.
    """

    lift: Tensor
    """(features, channels)"""
    centre: Tensor
    """The average cell."""

    @classmethod
    def fit(cls, features: Tensor, mean_maps: Tensor) -> "Saliency":
        centre = mean_maps.mean(0)
        x = features - features.mean(0)
        penalty = 1e-3 * float(x.square().sum(0).mean()) + 1e-12
        return cls(ridge(x, mean_maps - centre, penalty).weight, centre)

    @classmethod
    def of(cls, features: Tensor, mean_maps: Tensor) -> "Saliency":
        """Take the channels as they are if they vary together, and else `fit`."""
        centre = mean_maps.mean(0)
        if features.shape == mean_maps.shape:
            cosines = torch.cosine_similarity(features - features.mean(0), mean_maps - centre)
            if cosines.mean() > _SHARED:
                return cls(torch.eye(len(centre)), centre)
        return cls.fit(features, mean_maps)

    def estimates(self, directions: Tensor) -> Estimates:
        return Estimates(directions @ self.lift, self.centre)

    def heat(self, maps: Tensor, direction: Tensor) -> Tensor:
        return heat(maps, self.centre, direction @ self.lift)


def heat(maps: Tensor, centre: Tensor, direction: Tensor) -> Tensor:
    """Return (N, H, W) between 0 and 1, for maps (N, H, W, channels). A quarter is lit at most.

    It takes one direction for N photos, or N directions for one photo.
    """
    cells = (maps.float() - centre.float()) @ direction.float().view(-1, len(centre)).T
    cells = cells.permute(0, 3, 1, 2).flatten(0, 1)
    ordered = cells.flatten(1).sort().values
    cells = (cells - ordered[:, (3 * ordered.shape[1] - 1) // 4, None, None].relu()).relu()
    return cells / cells.amax((1, 2), keepdim=True).clamp_min(1e-12)
