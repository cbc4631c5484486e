"""What people's labels say of a model's names: those of `concepts check`, and of a fit's table."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.evidence import by_people
from mcbm.data.dataset import Dataset
from mcbm.evaluation.check import PeoplesLabels, held_out
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.admit import beats_shuffled
from mcbm.model.concept import Concept
from mcbm.model.heads import concept_values
from mcbm.runtime.names import fold
from mcbm.store import migrate, records
from mcbm.store.run import Folder


def peoples_labels(run: Folder, concept_set: ConceptSet) -> PeoplesLabels | None:
    file = concept_set.people or migrate.check_outside_log(run.path)
    return records.load(run.path / file, PeoplesLabels) if file else None


def with_evidence(
    concept_set: ConceptSet, features: FeatureSet, people: PeoplesLabels
) -> ConceptSet:
    """Score each concept against the attribute of its name."""
    concepts, dataset = list(concept_set.concepts), features.dataset
    labels, named = people.of(dataset), people.named(concepts)
    values = concept_values(concept_set.layer.take(list(named)), features.vectors)
    for column, (k, attribute) in zip(values.T, named.items(), strict=True):
        evidence = by_people(*held_out(column, labels[:, attribute], dataset), True)
        if evidence.auc is not None:
            admitted = concepts[k].admitted or _follows(column, labels[:, attribute], dataset)
            evidence = replace(evidence, confirmed=concepts[k].confirmed or None)
            concepts[k] = replace(concepts[k], evidence=evidence, admitted=admitted)
    return replace(concept_set, concepts=concepts)


def _follows(values: Tensor, labels: Tensor, dataset: Dataset) -> bool:
    """Say whether a concept follows the labels of held-out photos better than shuffled ones."""
    rows = dataset.n_train + (labels[dataset.n_train :] >= 0).nonzero()[:, 0]
    rows = rows[maths.sample_rows(len(rows), maths.CHUNK)]
    return bool(beats_shuffled(values[rows, None].expand_as, labels[rows, None].float()))


def labels_of_test_photos(
    concepts: list[Concept],
    dataset: Dataset,
    people: PeoplesLabels | None,
    table: ConceptSet | None,
) -> Tensor:
    """Return (test photos, K): 1, 0, or -1 if not known. `table` is a fit that a table labelled."""
    test = dataset.test
    labels = torch.full((test.stop - test.start, len(concepts)), -1, dtype=torch.int8)
    if table:
        columns, answers = (
            {fold(c.name): c.column for c in table.concepts},
            table.held_out.answers(),
        )
        for k, concept in enumerate(concepts):
            if (column := columns.get(fold(concept.name))) is not None and column < len(answers):
                _, rows, present = answers[column]
                labels[rows - test.start, k] = present.to(labels)
    if people:
        given = people.of(dataset)[test]
        for k, attribute in people.named(concepts).items():
            labels[:, k] = given[:, attribute].where(given[:, attribute] >= 0, labels[:, k])
    return labels
