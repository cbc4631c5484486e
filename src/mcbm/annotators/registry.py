"""From "siglip", "openai:MODEL", "hf:MODEL" or "table:FILE" to an annotator."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mcbm import progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.clip import Clip
from mcbm.annotators.embedding.vocabulary import Vocabulary
from mcbm.annotators.llm.budget import Budget, Price, price_of
from mcbm.annotators.llm.chat import ChatAnnotator, LogitAnnotator
from mcbm.annotators.llm.client import Client
from mcbm.annotators.llm.local import LocalModel
from mcbm.annotators.roles import Annotator, Judge, Labeller, Namer
from mcbm.annotators.table import TableAnnotator
from mcbm.backbones.devices import pick_device
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import SIGLIP, AnnotatorSettings, Compute, Settings
from mcbm.data.dataset import Dataset
from mcbm.runtime.errors import McbmError, nearest
from mcbm.store.answers import AnswerStore

ANSWERS_FILE = "answers.sqlite"
_KINDS = ("siglip", "openai", "hf", "table")


def parse(text: str) -> tuple[str, str]:
    """Return the kind of annotator, and its model or file."""
    kind, _, argument = text.partition(":")
    if kind not in _KINDS:
        raise McbmError(
            f"Unknown annotator {text!r}.{nearest(kind, _KINDS)} Give siglip, siglip:MODEL, "
            "openai:MODEL, hf:MODEL or table:FILE."
        )
    if not argument and kind != "siglip":
        raise McbmError(f"The annotator {kind} needs a model or file after it: {kind}:NAME.")
    return kind, argument or SIGLIP


def describe(text: str) -> str:
    return ":".join(parse(text))


class Roles(NamedTuple):
    namer: Namer
    labeller: Labeller
    checker: EmbeddingAnnotator | None
    """Tries names out for free, if the labeller or the namer can."""
    judge: Judge | None
    independent: bool
    """Whether the judge is another model than the namer and the labeller."""


class Annotators:
    """Builds each annotator of a run once. They share one store of answers and one budget."""

    def __init__(
        self,
        settings: AnnotatorSettings,
        compute: Compute,
        dataset: Dataset,
        vocabulary: Vocabulary,
        view: Preprocess,
        folder: Path,
        will_send: bool = True,
        unpicked: Collection[str] = (),
    ) -> None:
        """The `unpicked` remote models give their stored answers, and are sent nothing."""
        self._unpicked = unpicked
        self.settings, self.compute, self.dataset = settings, compute, dataset
        self.vocabulary, self.view, self.will_send = vocabulary, view, will_send
        self._answers = folder / ANSWERS_FILE
        self._built: dict[tuple[str, str], Annotator] = {}
        self._clients: dict[tuple[str, str], Client] = {}

    def __call__(self, text: str) -> Annotator:
        kind, argument = parse(text)
        if (kind, argument) not in self._built:
            self._built[kind, argument] = self._build(kind, argument)
        return self._built[kind, argument]

    def roles(self, settings: Settings) -> Roles:
        labeller, namer = self(settings.annotator), self(settings.namer or settings.annotator)
        checker = next((a for a in (labeller, namer) if isinstance(a, EmbeddingAnnotator)), None)
        if settings.judge is None:
            judge = labeller if labeller.concepts is not None else checker
            return Roles(namer, labeller, checker, judge, False)
        models = {parse(text)[1] for text in (settings.annotator, settings.namer) if text}
        independent = parse(settings.judge)[1] not in models
        return Roles(namer, labeller, checker, self(settings.judge), independent)

    def embedder(self, text: str) -> EmbeddingAnnotator:
        """Return this annotator if it is an image-text model, and else the default one."""
        annotator = self(text)
        return annotator if isinstance(annotator, EmbeddingAnnotator) else self.embedder("siglip")

    def writer(self, text: str | None) -> Client | None:
        """Return the language model that `text` names, if it names one."""
        if not text or not text.startswith(("openai:", "hf:")):
            return None
        self(text)
        return self._clients[parse(text)]

    def usage(self) -> dict[str, float] | None:
        return self._budget.store.totals() if self._answers.exists() else None

    @cached_property
    def _budget(self) -> Budget:
        store = AnswerStore(self._answers)
        if not self.will_send:  # An estimate goes on from the names that the last round found.
            store.round = max(0, store.round - 1)
        return Budget(store, self.settings.budget)

    def _build(self, kind: str, argument: str) -> Annotator:
        settings, photos = self.settings, self.dataset.photos
        if kind == "siglip":
            clip = Clip(argument, self.compute, photos)
            return EmbeddingAnnotator(clip, self.dataset, self.vocabulary)
        if kind == "table":
            return TableAnnotator(Path(argument).expanduser(), self.dataset)
        if kind == "hf":
            model = LocalModel(argument, pick_device(self.compute.device))
            once = replace(settings.llm, concurrency=1, attempts=1)  # Greedy replies repeat.
            client = self._clients[kind, argument] = Client(model, self._budget, Price(0, 0), once)
            return LogitAnnotator(client, photos, self.view, settings.domain)

        from mcbm.annotators.llm.server import Server

        picked = f"{kind}:{argument}" not in self._unpicked
        server = Server(argument, settings.base_url, settings.llm, picked)
        price = price_of(argument, settings.llm)
        if price is None:
            cure = "Give --llm.input-price and --llm.output-price, in USD per million tokens."
            if settings.budget is not None:
                raise McbmError(f"--budget needs the price of {argument}. {cure}")
            progress.warn(f"The price of {argument} is unknown, so only tokens are counted. {cure}")
        if self.will_send and picked:
            server.check_key()
        client = self._clients[kind, argument] = Client(server, self._budget, price, settings.llm)
        return ChatAnnotator(client, photos, self.view, settings.domain, settings.questions.grid)
