"""What the baselines share: concepts that an image-text model labels, and the choice of setting."""

from collections.abc import Iterable

from torch import Tensor

from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.labels import Labels, ternary_targets
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Concept
from mcbm.model.heads import HeadTask, learn_heads
from mcbm.model.layer import calibrated
from mcbm.runtime.errors import McbmError
from mcbm.store.stages import Stages


def scored(
    features: FeatureSet,
    embedder: EmbeddingAnnotator,
    words: dict[str, str],
    linear: tuple[Tensor, Tensor],
    rectify: bool = False,
) -> ConceptSet:
    """Finish a layer. `words` gives each concept's name, and the phrase that labels it."""
    scorer = embedder.scorer(list(words.values()))
    labels = ternary_targets(scorer, embedder.embeddings)
    layer = calibrated(*linear, features.train, labels, rectify)
    concepts = [Concept(name, column=k) for k, name in enumerate(words)]
    held_out = Labels.of_test_photos(scorer, embedder.clip, features.dataset)
    return ConceptSet(concepts, layer, f"siglip:{embedder.clip.model}", held_out, scorer)


def best_on_validation(
    options: Iterable[ConceptSet],
    seen: FeatureSet,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
) -> ConceptSet:
    def accuracy(option: ConceptSet) -> float:
        (head,) = learn_heads(
            HeadTask(seen, option.layer, settings.head, keep), [settings.ncc], cached
        )
        return head.validation_accuracy

    if not (usable := [option for option in options if option.concepts]):
        raise McbmError(f"No concept of {settings.method} is left after its filters. Give others.")
    return max(usable, key=accuracy)
