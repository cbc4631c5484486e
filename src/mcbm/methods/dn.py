"""DN-CBM (Rao et al., 2024): an SAE on an image-text model, named by the nearest words."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torch.nn import functional

from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.photos import Photos
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae, Training, train_sae
from mcbm.discovery.tuning import first_width
from mcbm.features.feature_set import FeatureSet
from mcbm.methods import candidates
from mcbm.methods.baseline import best_on_validation, scored
from mcbm.methods.study import Study
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images
from mcbm.store.stages import stage

_PENALTIES = (0.4, 0.2, 0.1)

estimate = candidates.estimate


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    dataset, annotators, settings = study.features.dataset, study.annotators, study.settings
    given, embedder = settings.sae, annotators.embedder(settings.annotator)
    features = FeatureSet.of(embedder.clip.extract, dataset)  # It is the backbone too.
    words = candidates.candidates(annotators, dataset.classes, settings)
    texts, photos, options = embedder.clip.texts(words), _sae_photos(settings.baseline.sae_data), []
    shape = features.train.shape[1], len(photos or features.train)
    width = given.width or 2 * first_width(*shape, len(dataset.classes))
    for penalty in [given.penalty] if given.penalty else _PENALTIES:
        schedule = given.learning_rate, given.epochs, given.patience
        training = Training(width, penalty, *schedule, seed=settings.seed + (study.replicate or 0))
        sae = study.cached(_train)(features.seen, photos, training)
        sae = sae.take(Codes.of(sae, features.train, features.device).totals(dataset.train)[0] > 0)
        nearest = (functional.normalize(sae.decoder) @ texts.T).argmax(1)
        if named := [words[k] for k in nearest.tolist()]:
            linear = sae.encoder, sae.bias - sae.encoder @ sae.centre
            names = dict(zip(numbered(named), named, strict=True))
            options.append(scored(features, embedder, names, linear, rectify=True))
    return features, best_on_validation(options, features.seen, study)


def _sae_photos(folder: Path | None) -> Photos | None:
    if folder is None:
        return None
    if len(photos := Photos.of(list(find_images(folder)) if folder.is_dir() else [])) < 10:
        raise McbmError(f"{folder} has too few photos to train an SAE on. Check the path.")
    return photos


@stage("dn-sae")
def _train(seen: FeatureSet, photos: Photos | None, training: Training) -> Sae:
    features, _, n_train = seen.pooled_in_use()
    train = seen.extractor()(photos) if photos else features[:n_train]
    return train_sae(train, features[n_train:], training, seen.device)


def numbered(names: Sequence[str]) -> list[str]:
    """Make names unique. The method itself lets many latents share a word."""
    seen: Counter[str] = Counter()
    unique, taken = [], set(names)
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name} ({seen[name]})" in taken:
            seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return unique
