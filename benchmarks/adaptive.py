"""The adaptive mode against the fixed protocol, with people's labels answering for the LLM.

The data set's folder must hold them as human_attributes.csv, or as CUB's own attribute files.
"""

import torch

from mcbm import maths
from mcbm.concepts import adaptive
from mcbm.concepts.labels import HARD_RIDGE, Labels
from mcbm.config import Settings
from mcbm.pipeline.mechanistic import Mechanistic
from mcbm.pipeline.workspace import open_workspace
from mcbm.store.run import Folder

GRID = 25


def run(cub, work, split="test"):
    table = cub / "human_attributes.csv"
    settings = Settings(annotator=f"table:{table if table.exists() else cub}", device="cpu")
    with open_workspace(cub, settings, Folder(work / "adaptive")) as space:
        method, view, rows = Mechanistic(space), space.view, getattr(space.dataset, split)
        people, groups = method.labeller, method.named.groups
        planned, tests = method.questions(groups)
        human = people.labels[rows][:, [people.concepts.index(name) for name in groups]] == 1

        def score(answers, for_testing):
            layer = space.fit_layer(Labels.of(answers, len(groups)), HARD_RIDGE)
            asked = [*(rows for _, rows, _ in answers), *(q.rows for q in for_testing)]
            return {
                "auc": float(torch.nanmean(maths.auc(layer(view.features[rows]), human))),
                "calls": adaptive.count_calls(asked, GRID),
            }

        replies = enumerate(zip(planned, people.answer(planned), strict=True))
        fixed = score([(k, question.rows, reply) for k, (question, reply) in replies], tests)
        most, tests = adaptive.allot(planned, tests, GRID)
        chosen = score(
            adaptive.ask_adaptively(people, planned, most, view.train, view.whitener, GRID, 100),
            tests,
        )
    share = chosen["calls"] / fixed["calls"]
    return {"concepts": len(groups), "fixed": fixed, "adaptive": chosen, "share_of_calls": share}
