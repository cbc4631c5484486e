"""DN-CBM's stages."""

from collections.abc import Iterator
from functools import cached_property

from torch import Tensor

from mcbm.baselines import discover_then_name
from mcbm.concepts.draft import Draft
from mcbm.data.images import find_images
from mcbm.data.photos import Photos, check_photos
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Recipe, Sae, train_sae
from mcbm.discovery.tuning import first_width
from mcbm.errors import McbmError
from mcbm.pipeline.baselines.method import Method
from mcbm.pipeline.workspace import View

_DN_PENALTIES = (0.4, 0.2, 0.1)


class DiscoverThenName(Method):
    @cached_property
    def view(self) -> View:
        return View(self.clip.clip.extract, self.dataset, exact_test=False)

    def _sae_features(self) -> Tensor:
        folder = self.settings.baseline.sae_data
        if folder is None:
            return self.view.train
        digests = check_photos(list(find_images(folder)) if folder.is_dir() else [])
        if len(digests) < 10:
            raise McbmError(f"{folder} has too few photos to train an SAE on. Check the path.")
        return self.view.extract(Photos(list(map(str, digests)), list(digests.values())))

    def drafts(self) -> Iterator[Draft]:
        work, given, view = self.work, self.settings.sae, self.view
        words, features = self.concept_set(), self._sae_features()
        texts = self.clip.clip.texts(words)
        width = (
            given.width
            or first_width(features.shape[1], len(features), len(self.dataset.classes)) * 2
        )
        seed = self.settings.seed + (work.replicate or 0)
        for penalty in [given.penalty] if given.penalty else _DN_PENALTIES:
            recipe = Recipe(
                width, penalty, given.learning_rate, given.epochs, given.patience, seed=seed
            )

            def train(recipe: Recipe = recipe) -> Sae:
                return train_sae(features, view.features[self.dataset.val], recipe, work.device)

            sae = work.stage(
                "dn-sae", (view.key, features[:: 1 + len(features) // 4096], recipe), Sae, train
            )
            sae = sae.take(Codes.of(sae, view.train, work.device).totals(self.dataset.train)[0] > 0)
            if named := discover_then_name.nearest_words(sae, words, texts):
                bias = sae.bias - sae.encoder @ sae.centre
                yield self.scored_draft(
                    discover_then_name.numbered(named), named, sae.encoder, bias, True
                )
