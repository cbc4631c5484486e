"""Concepts that are chosen before the photos are seen: a list for each class."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import pydantic
from torch import Tensor

from mcbm import maths
from mcbm.annotators.llm.client import Client
from mcbm.annotators.llm.prompts import Request, quoted
from mcbm.annotators.llm.replies import BadReplyError, json_in
from mcbm.annotators.registry import Annotators
from mcbm.annotators.respondent import Cost
from mcbm.concepts.class_names import ClassNames
from mcbm.config import Settings
from mcbm.data.text import MAX_NAME_LENGTH, read_text
from mcbm.methods.study import Study
from mcbm.runtime.errors import McbmError, brief, nearest
from mcbm.runtime.names import fold, tidy
from mcbm.words.embedder import Scorer

ClassLists = list[list[str]]
"""One list of concepts per class, in the data set's order."""

LIST_LENGTH = 8
_QUESTIONS = (
    "the visual features that best tell it apart",
    "the things that are usually seen around it",
    "the broader categories that it belongs to",
)


def given_lists(
    annotators: Annotators, classes: Sequence[str], settings: Settings
) -> ClassLists | None:
    source = settings.baseline.concepts_from
    if writer := annotators.writer(source):
        return generate(writer, classes, settings.domain)
    return read_file(Path(source), classes) if source else None


def candidates(annotators: Annotators, classes: Sequence[str], settings: Settings) -> list[str]:
    """Return the given concepts; else the labeller's own; else the vocabulary."""
    lists, phrases = given_lists(annotators, classes, settings), annotators.vocabulary.texts
    default = annotators(settings.annotator).concepts or phrases
    names = {fold(n): n for names in ([default] if lists is None else lists) for n in names if n}
    holds_class = ClassNames(classes, phrases)
    if not (allowed := sorted(name for name in names.values() if not holds_class(name))):
        raise McbmError("The concept set is empty, or holds only class names. Give another.")
    return allowed


def estimate(study: Study) -> tuple[int, Cost]:
    """Until the lists are written, each is taken to be as long as was asked for."""
    annotators, settings, classes = study.annotators, study.settings, study.features.dataset.classes
    writer = annotators.writer(settings.baseline.concepts_from)
    writing = requests(classes, settings.domain)
    if writer and (cost := writer.cost(writing)).calls:
        return LIST_LENGTH * len(writing), cost
    return len(candidates(annotators, classes, settings)), Cost()


def requests(classes: Sequence[str], domain: str | None) -> list[Request]:
    """Return LF-CBM's three questions for every class."""
    about = f" from the domain {quoted(domain)}" if domain else ""
    spoken = (tidy(re.sub(r"^\d+\.(?=\D)|_", " ", name)) for name in classes)
    return [
        Request(
            [
                f"An image classifier knows the class {quoted(name)}{about}. List up to "
                f"{LIST_LENGTH} of {question}, a few words each. Put each on its own line, "
                'after "- ".'
            ],
            read_list,
            reply_tokens=60,
        )
        for name in spoken
        for question in _QUESTIONS
    ]


def read_list(reply: str) -> list[str]:
    inside = json_in(reply)
    items = (
        inside
        if isinstance(inside, list)
        else re.findall(r"(?m)^\s*(?:[-*\u2022]|\d+[.)])\s+(.+)$", reply)
    )
    names = [tidy(str(item)).strip('*."').lower() for item in items]
    names = [name for name in names if 0 < len(name) <= MAX_NAME_LENGTH]
    if not names:
        raise BadReplyError("malformed")
    return names


def generate(client: Client, classes: Sequence[str], domain: str | None) -> ClassLists:
    replies = client.ask(requests(classes, domain), "Asking for concepts")
    per_class = (replies[part] for part in maths.chunks(len(replies), len(_QUESTIONS)))
    return [[name for reply in replies for name in reply or []] for replies in per_class]


def read_file(path: Path, classes: Sequence[str]) -> ClassLists:
    try:
        given = pydantic.TypeAdapter(dict[str, list[str]]).validate_python(
            json.loads(read_text(path))
        )
    except ValueError as error:
        raise McbmError(
            f"{path} must be JSON that maps each class to a list of concepts: {brief(error)} "
            "A plain list of phrases goes in --vocabulary."
        ) from None
    lists = {fold(name): [tidy(concept) for concept in names] for name, names in given.items()}
    if lacking := [name for name in classes if fold(name) not in lists]:
        raise McbmError(f"{path} has no list for {lacking[0]!r}.{nearest(lacking[0], given)}")
    return [lists[fold(name)] for name in classes]


def best_matching(
    names: Sequence[str], scorer: Scorer, embeddings: Tensor, labels: Tensor, length: int
) -> ClassLists:
    """Give each class the phrases that its training photos score highest for."""
    best = scorer(maths.class_means(embeddings, labels)).topk(min(length, len(names))).indices
    return [[names[k] for k in row] for row in best.tolist()]
