"""Where in a photo a direction of the feature space is seen."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lens:
    """Carries feature directions over to the channels of the backbone's feature map.

    Where the features are the map's average, as in a ResNet, this is the identity, and `heat` is
    the paper's weighted average of feature maps. A class token or a hidden layer lives in
    another space, so the correspondence is fitted by regression.
    """

    lift: Tensor
    """(features, channels)"""
    centre: Tensor
    """The average cell."""

    @classmethod
    def fit(cls, features: Tensor, mean_maps: Tensor) -> "Lens":
        centre = mean_maps.mean(0)
        x, y = (features - features.mean(0)).double(), (mean_maps - centre).double()
        gram = x.T @ x
        gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-12)
        return cls(torch.linalg.solve(gram, x.T @ y).float(), centre)

    def heat(self, maps: Tensor, direction: Tensor) -> Tensor:
        """Return (N, H, W) between 0 and 1, for maps (N, H, W, channels)."""
        heat = ((maps.float() - self.centre) @ (direction @ self.lift)).relu()
        return heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-12)
