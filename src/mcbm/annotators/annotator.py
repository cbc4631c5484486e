"""The four things that a method asks of an annotator: `propose`, `score`, `judge` and `cost`."""

from collections.abc import Sequence

from mcbm.annotators import judging, labelling, naming
from mcbm.annotators.respondent import Cost, Question, Respondent, Unasked
from mcbm.annotators.task import Task
from mcbm.concepts.labels import Labels
from mcbm.concepts.names import Candidate, Proposed, Scores
from mcbm.model.concept import Evidence
from mcbm.model.layer import Layer


class Annotator(Respondent):
    """Builds them from `suggest` and `answer`. A kind that has a better way overrides them."""

    def propose(self, task: Task) -> Proposed:
        """Return names for the task's looks."""
        try:
            return (naming.name_patterns if task.grounded else naming.name_latents)(task, self)
        except Unasked as stop:
            raise Unasked(stop.cost, task.looks.codes.units, task) from None

    def score(self, task: Task, candidates: list[Candidate]) -> Scores:
        """Label each look's best name on training and test photos. Grounded ones face admission."""
        if not (candidates := labelling.best_names(task, candidates)):
            return Scores([], Labels.of([], 0))
        if task.dry and (cost := self.cost(labelling.most_asked(task, candidates, self))).calls:
            raise Unasked(cost, len(candidates))
        return labelling.scores_of(task, candidates, labelling.ask(task, candidates, self))

    def judge(self, task: Task, layer: Layer, named: list[Candidate]) -> Sequence[Evidence | None]:
        """Say how well each detector agrees with its name."""
        try:
            return judging.ask(task, layer, named, self)
        except Unasked as stop:
            raise Unasked(stop.cost, len(named), judging=True) from None

    def cost(self, questions: Sequence[Question]) -> Cost:
        """Count what these questions would cost, without those that have a stored answer."""
        return Cost()
