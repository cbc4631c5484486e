"""From "siglip", "openai:MODEL", "hf:MODEL" or "table:FILE" to an annotator."""

from collections.abc import Callable, Collection
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mcbm import progress
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.llm.budget import Budget, Price, price_of
from mcbm.annotators.llm.chat import ChatAnnotator, LogitAnnotator
from mcbm.annotators.llm.client import Client
from mcbm.annotators.llm.local import LocalModel
from mcbm.annotators.siglip import SiglipAnnotator
from mcbm.annotators.table import TableAnnotator
from mcbm.annotators.wordless import Wordless
from mcbm.backbones.devices import pick_device
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import SIGLIP, AnnotatorSettings, Compute, Settings
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos, Veiled
from mcbm.runtime.errors import McbmError, nearest
from mcbm.store.answers import ANSWERS_FILE, AnswerStore
from mcbm.words.clip import Clip
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import Vocabulary


def parse(text: str) -> tuple[str, str]:
    """Return the kind of annotator, and its model or file."""
    kind, _, argument = text.partition(":")
    if kind not in KINDS:
        raise McbmError(
            f"Unknown annotator {text!r}.{nearest(kind, KINDS)} Give siglip, siglip:MODEL, "
            "openai:MODEL, hf:MODEL or table:FILE."
        )
    if not argument and kind != "siglip":
        raise McbmError(f"The annotator {kind} needs a model or file after it: {kind}:NAME.")
    return kind, argument or SIGLIP


def describe(text: str) -> str:
    return ":".join(parse(text))


class Roles(NamedTuple):
    namer: Annotator
    labeller: Annotator
    judge: Annotator | None
    independent: bool
    """Whether the judge is another model than the namer and the labeller."""

    @property
    def checker(self) -> Embedder | None:
        return self.labeller.embedder or self.namer.embedder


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
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        """The `unpicked` remote models give their stored answers, and are sent nothing.

        No remote model is sent the photos with the `hidden` digests.
        """
        self.unpicked, self.hidden = unpicked, hidden
        self.settings, self.compute, self.dataset = settings, compute, dataset
        self.vocabulary, self.view, self.will_send = vocabulary, view, will_send
        self._answers = folder / ANSWERS_FILE
        self._built: dict[tuple[str, str], Annotator] = {}

    def __call__(self, text: str) -> Annotator:
        kind, argument = parse(text)
        if (kind, argument) not in self._built:
            self._built[kind, argument] = KINDS[kind](self, argument)
        return self._built[kind, argument]

    def go_without_words(self, text: str) -> None:
        """Let this annotator name nothing. Its model is not loaded, or is given up."""
        self._built[parse(text)] = Wordless()

    def roles(self, settings: Settings) -> Roles:
        labeller, namer = self(settings.annotator), self(settings.namer or settings.annotator)
        if settings.judge is None:  # Checking is free for a table, and for an image-text model.
            free = [labeller] if labeller.concepts else [a for a in (labeller, namer) if a.embedder]
            return Roles(namer, labeller, next(iter(free), None), False)
        models = {parse(text)[1] for text in (settings.annotator, settings.namer) if text}
        return Roles(namer, labeller, self(settings.judge), parse(settings.judge)[1] not in models)

    def embedder(self, text: str) -> Embedder:
        """Return this annotator's image-text model if it has one, and else the default one."""
        return self(text).embedder or self.embedder("siglip")

    def writer(self, text: str | None) -> Client | None:
        """Return the language model that `text` names, if it names one."""
        named = self(text) if text and text.partition(":")[0] in KINDS else None
        return named.client if isinstance(named, ChatAnnotator) else None

    def usage(self) -> dict[str, float] | None:
        return self.budget.store.totals() if self._answers.exists() else None

    @cached_property
    def budget(self) -> Budget:
        store = AnswerStore(self._answers)
        if not self.will_send:  # An estimate goes on from the names that the last round found.
            store.round = max(0, store.round - 1)
        return Budget(store, self.settings.budget, dry=not self.will_send)


def _siglip(run: Annotators, model: str) -> Annotator:
    clip = Clip(model, run.compute, run.dataset.photos)
    return SiglipAnnotator(Embedder(clip, run.dataset, run.vocabulary))


def _local(run: Annotators, model: str) -> Annotator:
    once = replace(run.settings.llm, concurrency=1, attempts=1)  # Greedy replies repeat.
    local = LocalModel(model, pick_device(run.compute.device))
    client = Client(local, run.budget, Price(0, 0), once)
    return LogitAnnotator(client, run.dataset.photos, run.view, run.settings.domain)


def _hosted(run: Annotators, model: str) -> Annotator:
    from mcbm.annotators.llm.server import Server

    settings, picked = run.settings, f"openai:{model}" not in run.unpicked
    server = Server(model, settings.base_url, settings.llm, picked)
    if (price := price_of(model, settings.llm)) is None:
        cure = "Give --llm.input-price and --llm.output-price, in USD per million tokens."
        if settings.budget is not None:
            raise McbmError(f"--budget needs the price of {model}. {cure}")
        progress.warn(f"The price of {model} is unknown, so only tokens are counted. {cure}")
    if run.will_send and picked:
        server.check_key()
    client, grid = Client(server, run.budget, price, settings.llm), settings.questions.grid
    plain = {field.name: getattr(run.dataset.photos, field.name) for field in fields(Photos)}
    photos = Veiled(**plain, hidden=run.hidden)
    return ChatAnnotator(client, photos, run.view, settings.domain, grid)


KINDS: dict[str, Callable[[Annotators, str], Annotator]] = {
    "siglip": _siglip,
    "openai": _hosted,
    "hf": _local,
    "table": lambda run, file: TableAnnotator(Path(file).expanduser(), run.dataset),
}
