"""Learning a concept that a user adds, from a phrase or from example photos."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from mcbm import maths, options
from mcbm.annotators.clip import Clip
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.annotators.registry import parse
from mcbm.annotators.vocabulary import load_vocabulary
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.extract import Extractor
from mcbm.bottleneck.layer import Targets, calibrated, fit_logits
from mcbm.bottleneck.parts import Concept
from mcbm.concepts import labels
from mcbm.concepts.draft import Draft
from mcbm.concepts.editing import Edit
from mcbm.concepts.labels import Labels
from mcbm.config import SIGLIP, Compute, Settings
from mcbm.data.photos import Photos, check_photos
from mcbm.pipeline.saved import Fitted
from mcbm.store.run import Folder

EXAMPLES = "examples"
_COUNTER_EXAMPLES = 2000


def image_text_model(settings: Settings) -> str:
    """Return the run's own image-text model, or the default one: an edit never pays for labels."""
    kind, model = parse(settings.annotator)
    return model if kind == "siglip" else SIGLIP


@dataclass(frozen=True)
class Adder:
    folder: Folder
    fitted: Fitted
    features: Tensor
    backbone: Callable[[], Backbone]
    device: str

    def __call__(self, edit: Edit) -> Draft:
        fitted = self.fitted
        settings = options.resolve(Settings, fitted.settings)
        compute = Compute(device=self.device, precision=settings.precision)
        model = image_text_model(settings)

        def learn() -> Draft:
            if edit.examples:
                return self._from_examples(edit, compute)
            return self._from_phrase(edit.new or "", Clip(model, compute), settings.domain)

        inputs = (edit, fitted.features, fitted.dataset.photos.digests, model, settings.domain)
        return self.folder.stage("added", inputs, Draft, learn)

    def _from_phrase(self, phrase: str, clip: Clip, domain: str | None) -> Draft:
        dataset = self.fitted.dataset
        annotator = EmbeddingAnnotator(
            clip, dataset.photos, dataset.n_train, load_vocabulary(domain)
        )
        scorer, embeddings = annotator.scorer([phrase]), annotator.embeddings
        ternary = labels.ternary_targets(scorer, embeddings)
        graded = labels.graded_targets(scorer, embeddings, dataset.n_train)
        draft = self._learn(
            phrase, self.features[dataset.train], graded, ternary, labels.GRADED_RIDGE
        )
        return replace(draft, held_out=Labels.sampled(ternary, dataset.test), scorer=scorer)

    def _from_examples(self, edit: Edit, compute: Compute) -> Draft:
        """The examples are present; random training photos stand for absent."""
        dataset = self.fitted.dataset
        digests = check_photos([Path(self.folder.path, EXAMPLES, name) for name in edit.examples])
        photos = Photos(list(map(str, digests)), list(digests.values()))
        present = Extractor(self.backbone(), compute, "the backbone")(photos)
        rows = maths.sample_rows(dataset.n_train, _COUNTER_EXAMPLES).tolist()
        absent = self.features[[r for r in rows if dataset.photos.digests[r] not in photos.digests]]
        flags = (torch.arange(len(present) + len(absent)) < len(present)).float()[:, None]
        features = torch.cat([present, absent])
        ridge = (
            labels.HARD_RIDGE * len(features) / (2 * len(present))
        )  # The examples set the doubt.
        return self._learn(edit.new or "", features, lambda r: flags[r], lambda r: flags[r], ridge)

    def _learn(
        self, name: str, features: Tensor, targets: Targets, known: Targets, ridge: float
    ) -> Draft:
        whitener = maths.Whitener(features, torch.device("cpu"))
        weight, bias = fit_logits(features, targets, whitener, ridge, Settings.layer_passes)
        rectify = self.fitted.draft.layer.floor is not None
        layer = calibrated(weight, bias, features, known, rectify)
        layer = layer.standardised(self.features[self.fitted.dataset.train])
        return Draft([Concept(name)], layer, "", Labels.of([], 1))
