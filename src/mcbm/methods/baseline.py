"""What the baselines share: concepts that an image-text model labels, and the choice of setting."""

from collections.abc import Iterable

from torch import Tensor

from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.graded import Ternary
from mcbm.concepts.labels import Labels
from mcbm.features.feature_set import FeatureSet
from mcbm.methods.study import Study
from mcbm.model.concept import Concept
from mcbm.model.heads import HeadTask, learn_heads
from mcbm.model.layer import calibrated
from mcbm.runtime.errors import McbmError
from mcbm.words.embedder import Embedder


def scored(
    features: FeatureSet,
    embedder: Embedder,
    words: dict[str, str],
    linear: tuple[Tensor, Tensor],
    rectify: bool = False,
) -> ConceptSet:
    """Finish a layer. `words` gives each concept's name, and the phrase that labels it."""
    scorer = embedder.scorer(list(words.values()))
    labels = Ternary(embedder, scorer)
    layer = calibrated(*linear, features.train, labels, rectify)
    concepts = [Concept(name, column=k) for k, name in enumerate(words)]
    held_out = Labels.of_test_photos(scorer, embedder.clip, features.dataset)
    return ConceptSet(concepts, layer, f"siglip:{embedder.clip.model}", held_out, scorer)


def best_on_validation(options: Iterable[ConceptSet], seen: FeatureSet, study: Study) -> ConceptSet:
    settings = study.settings

    def accuracy(option: ConceptSet) -> float:
        task = HeadTask(seen, option.layer, settings.head, study.keep)
        return learn_heads(task, [settings.ncc], study.cached)[0].validation_accuracy

    if not (usable := [option for option in options if option.concepts]):
        raise McbmError(f"No concept of {settings.method} is left after its filters. Give others.")
    return max(usable, key=accuracy)
