"""An image-text model's labels for whole photos, from which the paper's concepts learn."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from mcbm import maths
from mcbm.concepts.detectors import Labelled
from mcbm.concepts.latents import Groups, Looks
from mcbm.features.place import PHOTO
from mcbm.model.layer import Targets
from mcbm.recipe import RECIPE
from mcbm.words.embedder import Embedder, Scorer


@dataclass(frozen=True)
class Ternary:
    """An image-text model's verdicts on the training photos, computed batch by batch."""

    embedder: Embedder
    scorer: Scorer

    def __call__(self, rows: slice) -> Tensor:
        return self.scorer.labels(self.embedder.embeddings[rows])


@dataclass(frozen=True)
class Graded:
    """Soft labels: the name's score, leaning toward the activation of its own latents.

    The latents play the part of the paper's reference photos, and say which kind of "black
    wings" is meant. No class label is involved. The labels are computed batch by batch.
    """

    embedder: Embedder
    scorer: Scorer
    lean: float = 0
    latents: tuple[Looks, Groups] | None = None

    @cached_property
    def _mixed(self) -> Targets:
        assert self.latents is not None
        (looks, groups), embeddings = self.latents, self.embedder.embeddings
        codes, n_train = looks.grouped(groups), self.embedder.n_train
        mean, spread = maths.moments(codes.dense, n_train)

        def mixed(rows: slice) -> Tensor:
            activation = (codes.dense(rows) - mean) / spread.clamp_min(1e-9)
            return self.scorer(embeddings[rows]).lerp(
                activation, RECIPE.paper.latent_share * self.lean
            )

        scale = maths.moments(mixed, n_train)[1].clamp_min(1e-9)
        return lambda rows: mixed(rows) / scale - 0.7

    def __call__(self, rows: slice) -> Tensor:
        scores = self._mixed(rows) if self.lean else self.scorer(self.embedder.embeddings[rows])
        return (RECIPE.paper.slope * scores).sigmoid()


def scored_photos(graded: Graded) -> Labelled:
    return Labelled(
        [PHOTO], graded, RECIPE.paper.for_scores, known=Ternary(graded.embedder, graded.scorer)
    )
