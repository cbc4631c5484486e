"""The adaptive mode against the fixed protocol, with people's labels answering for the LLM.

The data set's folder must hold them as human_attributes.csv, or as CUB's own attribute files.
"""

import torch

from mcbm import maths
from mcbm.annotators import adaptive, labelling
from mcbm.concepts.detectors import Labelled, learn_detectors
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import find_latents
from mcbm.config import Settings
from mcbm.features.place import PHOTO
from mcbm.methods.study import Study
from mcbm.recipe import RECIPE
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.prepare import prepare

GRID = 25


def run(cub, work, split="test"):
    table = cub / "human_attributes.csv"
    settings = Settings(
        annotator=f"table:{table if table.exists() else cub}", device="cpu", grounding="off"
    )
    with prepare(cub, settings, folder := Folder(work / "adaptive")) as prepared:
        features, box, annotators = prepared.features, prepared.black_box, prepared.annotators
        seen, rows = features.seen, getattr(features.dataset, split)
        study = Study(features, box, annotators, settings, Stages(folder.path))
        task = study.task(features, find_latents(seen, box, settings, study.cached)[1], [])
        people = study.roles.labeller
        named = people.propose(task).candidates
        planned, tests = labelling.plan(task, named, people)
        groups = [candidate.name for candidate in named]
        human = people.labels[rows][:, [people.concepts.index(name) for name in groups]] == 1

        def score(answers, for_testing):
            layer = learn_detectors(
                seen, Labelled([PHOTO], Labels.of(answers, len(groups)), RECIPE.paper.for_answers)
            )
            asked = [*(rows for _, rows, _ in answers), *(q.rows for q in for_testing)]
            return {
                "auc": float(torch.nanmean(maths.auc(layer(features.vectors[rows]), human))),
                "calls": adaptive.count_calls(asked, GRID),
            }

        replies = enumerate(zip(planned, people.answer(planned), strict=True))
        fixed = score([(k, question.rows, reply) for k, (question, reply) in replies], tests)
        most, tests = adaptive.allot(planned, tests, GRID)
        chosen = score(
            adaptive.ask_adaptively(people, planned, most, seen, GRID, 100),
            tests,
        )
    share = chosen["calls"] / fixed["calls"]
    return {"concepts": len(groups), "fixed": fixed, "adaptive": chosen, "share_of_calls": share}
