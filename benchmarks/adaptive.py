"""The adaptive mode against the fixed protocol, with people's labels answering for the LLM.

The data set's folder must hold them as human_attributes.csv, or as CUB's own attribute files.
"""

import torch

from mcbm import maths
from mcbm.concepts import adaptive, learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.labels import HARD_RIDGE, Labels
from mcbm.concepts.latents import Latents, discover
from mcbm.concepts.naming import name_latents
from mcbm.config import Settings
from mcbm.store.run import Folder
from mcbm.workflows.prepare import prepare

GRID = 25


def run(cub, work, split="test"):
    table = cub / "human_attributes.csv"
    settings = Settings(
        annotator=f"table:{table if table.exists() else cub}", device="cpu", grounding="off"
    )
    with prepare(cub, settings, Folder(work / "adaptive")) as (features, box, _, annotators):
        seen, rows = features.seen, getattr(features.dataset, split)
        people, sae = annotators(settings.annotator), discover(seen, box, settings.sae, 0).sae
        classes = ClassNames(seen.dataset.classes)
        groups = name_latents(Latents(seen, 0, sae, None), people, None, classes).groups
        latents = Latents(features, 0, sae, None)
        planned, tests = learning.plan_questions(latents, groups, people, settings.questions)
        human = people.labels[rows][:, [people.concepts.index(name) for name in groups]] == 1

        def score(answers, for_testing):
            layer = learning.fit_layer(seen, Labels.of(answers, len(groups)), HARD_RIDGE, 100, None)
            asked = [*(rows for _, rows, _ in answers), *(q.rows for q in for_testing)]
            return {
                "auc": float(torch.nanmean(maths.auc(layer(features.vectors[rows]), human))),
                "calls": adaptive.count_calls(asked, GRID),
            }

        replies = enumerate(zip(planned, people.answer(planned), strict=True))
        fixed = score([(k, question.rows, reply) for k, (question, reply) in replies], tests)
        most, tests = adaptive.allot(planned, tests, GRID)
        chosen = score(
            adaptive.ask_adaptively(people, planned, most, seen.train, seen.whitener, GRID, 100),
            tests,
        )
    share = chosen["calls"] / fixed["calls"]
    return {"concepts": len(groups), "fixed": fixed, "adaptive": chosen, "share_of_calls": share}
