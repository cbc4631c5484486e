"""What a fit would send to language models, and what that would cost."""

import math
from dataclasses import replace
from typing import Any

import torch

from mcbm.annotators.asker import estimate_tokens
from mcbm.annotators.chat import ChatAnnotator
from mcbm.annotators.money import price_of
from mcbm.annotators.prompts import Request
from mcbm.annotators.protocol import Annotator, Question
from mcbm.annotators.registry import parse
from mcbm.baselines import concept_sets
from mcbm.concepts import adaptive
from mcbm.pipeline import baselines
from mcbm.pipeline.mechanistic import Mechanistic
from mcbm.pipeline.workspace import Workspace

_UNNAMED = "a name of about this length"
_JUDGED_PHOTOS = 25


def plan(work: Workspace) -> dict[str, Any]:
    """Count the requests that have no stored answer. Until latents are named, none is merged."""
    settings = work.settings
    concepts, wanted = _mechanistic(work) if settings.method == "mcbm" else _baseline(work)
    total: dict[str, Any] = dict.fromkeys(("calls", "input_tokens", "output_tokens", "usd"), 0)
    for text, requests in wanted:
        annotator = work.shared.annotators(text)
        if not isinstance(annotator, ChatAnnotator):
            continue
        new = [request for request in requests if annotator.asker.stored(request) is None]
        tokens = [estimate_tokens(request, settings.llm) for request in new]
        sent, received = (sum(pair[side] for pair in tokens) for side in (0, 1))
        kind, model = parse(text)
        price = price_of(model, settings.llm)
        total["calls"] += len(new)
        total["input_tokens"] += sent
        total["output_tokens"] += received
        if kind == "openai":
            total["usd"] += price.of(sent, received) if price else math.nan
    usd = None if math.isnan(total["usd"]) else total["usd"]
    return {"concepts": concepts, **total, "usd": usd, "spent": work.shared.annotators.usage()}


def _requests(annotator: Annotator, questions: list[Question]) -> list[Request]:
    if not isinstance(annotator, ChatAnnotator):
        return []
    return [request for question in questions for request in annotator.labelling_requests(question)]


def _mechanistic(work: Workspace) -> tuple[int, list[tuple[str, list[Request]]]]:
    settings, method = work.settings, Mechanistic(work)
    wanted = []
    if isinstance(method.namer, ChatAnnotator):
        naming = [method.namer.naming_request(latent) for latent in method.examples]
        wanted.append((settings.namer or settings.annotator, naming))
        groups = {f"{_UNNAMED} {j}": [j] for j in range(len(naming))}
        if method.is_named():
            groups, wanted = method.groups, []
    else:
        groups = method.groups
    if isinstance(method.labeller, ChatAnnotator):
        train, test = method.questions(groups)
        if settings.questions.adaptive:  # Which photos is not known yet, only how many at most.
            most, test = adaptive.allot(train, test, method.labeller.side**2)
            rows = torch.arange(len(work.view.train))[:most]
            train = [replace(question, rows=rows) for question in train]
        wanted.append((settings.annotator, _requests(method.labeller, [*train, *test])))
    if settings.judge:
        rows = work.dataset.labels.argsort()[:_JUDGED_PHOTOS]
        questions = [Question(name, rows, rows[:0]) for name in groups]
        wanted.append(
            (settings.judge, _requests(work.shared.annotators(settings.judge), questions))
        )
    return len(groups), wanted


def _baseline(work: Workspace) -> tuple[int, list[tuple[str, list[Request]]]]:
    settings, method, dataset = work.settings, baselines.for_method(work), work.dataset
    labeller = work.shared.annotators(settings.annotator)
    labels = isinstance(method, baselines.Grounded) and not settings.baseline.detector
    writing = concept_sets.requests(dataset.classes, settings.domain) if method.writer else []
    if method.writer and not all(map(method.writer.asker.stored, writing)):
        # The concepts are not known yet, so take every answer to be as long as was asked for.
        count, rows = concept_sets.LIST_LENGTH * len(writing), torch.arange(len(dataset.labels))
        passes = count // len(dataset.classes) if settings.method == "vlg" else count
        questions = [Question(f"{_UNNAMED} {k}", rows, rows[:0]) for k in range(passes * labels)]
        asking = (settings.annotator, _requests(labeller, questions))
        return count, [(settings.baseline.concepts_from or "", writing), asking]
    if labels and isinstance(method, baselines.Grounded):
        return len(method.asked[0]), [(settings.annotator, _requests(labeller, method.questions()))]
    return len(method.concept_set()), []
