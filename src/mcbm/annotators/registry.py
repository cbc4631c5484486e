"""From "siglip", "openai:MODEL", "hf:MODEL" or "table:FILE" to an annotator."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mcbm import progress
from mcbm.annotators.asker import Asker
from mcbm.annotators.chat import ChatAnnotator, LogitAnnotator
from mcbm.annotators.clip import Clip
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.annotators.local import LocalModel
from mcbm.annotators.money import Purse, price_of
from mcbm.annotators.protocol import Annotator
from mcbm.annotators.table import TableAnnotator
from mcbm.annotators.vocabulary import Vocabulary
from mcbm.backbones.devices import pick_device
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import SIGLIP, AnnotatorSettings, Compute
from mcbm.data.dataset import Dataset
from mcbm.errors import McbmError, nearest
from mcbm.store.answers import AnswerStore

_KINDS = ("siglip", "clip", "openai", "hf", "table")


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
    return "siglip" if kind == "clip" else kind, argument or SIGLIP


def describe(text: str) -> str:
    return ":".join(parse(text))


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
    ) -> None:
        self.settings, self.compute, self.dataset = settings, compute, dataset
        self.vocabulary, self.view, self.will_send = vocabulary, view, will_send
        self._answers = folder / "answers.sqlite"
        self._built: dict[tuple[str, str], Annotator] = {}

    def __call__(self, text: str) -> Annotator:
        kind, argument = parse(text)
        if (kind, argument) not in self._built:
            self._built[kind, argument] = self._build(kind, argument)
        return self._built[kind, argument]

    def embedding(self, text: str) -> EmbeddingAnnotator:
        """Return this annotator if it is an image-text model, and else the default one."""
        annotator = self(text if parse(text)[0] == "siglip" else "siglip")
        assert isinstance(annotator, EmbeddingAnnotator)
        return annotator

    def usage(self) -> dict[str, float] | None:
        return self._purse.store.totals() if self._answers.exists() else None

    @cached_property
    def _purse(self) -> Purse:
        return Purse(AnswerStore(self._answers), self.settings.budget)

    def _build(self, kind: str, argument: str) -> Annotator:
        settings, photos, n_train = self.settings, self.dataset.photos, self.dataset.n_train
        if kind == "siglip":
            return EmbeddingAnnotator(
                Clip(argument, self.compute), photos, n_train, self.vocabulary
            )
        if kind == "table":
            return TableAnnotator(Path(argument).expanduser(), photos, n_train)
        if kind == "hf":
            model = LocalModel(argument, pick_device(self.compute.device))
            once = replace(settings.llm, concurrency=1, attempts=1)  # Greedy replies repeat.
            asker = Asker(model, self._purse, None, once)
            return LogitAnnotator(asker, photos, self.view, settings.domain)

        from mcbm.annotators.server import Server

        server = Server(argument, settings.base_url, settings.llm)
        price = price_of(argument, settings.llm)
        if price is None:
            cure = "Give --llm.input-price and --llm.output-price, in USD per million tokens."
            if settings.budget is not None:
                raise McbmError(f"--budget needs the price of {argument}. {cure}")
            progress.warn(f"The price of {argument} is unknown, so only tokens are counted. {cure}")
        if self.will_send:
            server.check_key()
        asker = Asker(server, self._purse, price, settings.llm)
        return ChatAnnotator(asker, photos, self.view, settings.domain, settings.questions.grid)
