"""Where in a photo a direction of the feature space is seen."""

from dataclasses import dataclass

from torch import Tensor

from mcbm.maths import ridge


@dataclass(frozen=True)
class Saliency:
    """Carries feature directions over to the channels of the backbone's feature map.

    The correspondence is fitted by ridge regression, so it also works for a class token. Where
    the features are the map's average, as in a ResNet, it is close to the identity.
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

    def heat(self, maps: Tensor, direction: Tensor) -> Tensor:
        return heat(maps, self.centre, direction @ self.lift)


def heat(maps: Tensor, centre: Tensor, direction: Tensor) -> Tensor:
    """Return (N, H, W) between 0 and 1, for maps (N, H, W, channels). A quarter is lit at most."""
    cells = (maps.float() - centre.float()) @ direction.float()
    ordered = cells.flatten(1).sort().values
    cells = (cells - ordered[:, (3 * ordered.shape[1] - 1) // 4, None, None].relu()).relu()
    return cells / cells.amax((1, 2), keepdim=True).clamp_min(1e-12)
