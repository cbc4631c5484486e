"""What stands in for the image-text model in a fit without words."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mcbm.annotators.annotator import Annotator
from mcbm.annotators.respondent import Proposal, Question
from mcbm.annotators.task import Task
from mcbm.concepts.examples import Examples
from mcbm.concepts.names import Proposed


class Wordless(Annotator):
    """Has no name for anything."""

    cache_key = "no words"

    def propose(self, task: Task) -> Proposed:
        return Proposed([], {}, False)

    def suggest(
        self, looks: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        return [[] for _ in looks]

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        return [torch.full(question.rows.shape, torch.nan) for question in questions]

    def has_words_for(self, rows: Tensor, classes: Tensor) -> bool:
        return False
