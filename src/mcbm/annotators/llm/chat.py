"""The paper's annotator: a multimodal language model that is shown photos and asked."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from mcbm.annotators.annotator import Annotator
from mcbm.annotators.llm import prompts, sentences
from mcbm.annotators.llm.client import Client
from mcbm.annotators.respondent import Cost, Proposal, Question
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.examples import Examples
from mcbm.data.photos import Photos
from mcbm.discovery.regions import typical_photos
from mcbm.grounding.regions import RegionExamples
from mcbm.maths import chunks
from mcbm.runtime.names import fold
from mcbm.store.records import key

_NAME_TRIES = 3
_REGION_PHOTOS = 9


class ChatAnnotator(Annotator):
    side: int

    def __init__(
        self, client: Client, photos: Photos, view: Preprocess, domain: str | None, side: int
    ) -> None:
        self.client, self.photos, self.view, self.domain = client, photos, view, domain
        self.side = side

    @property
    def cache_key(self) -> object:
        llm = self.client.settings
        retries = (self.client.backend.host, llm.attempts, llm.max_tokens)
        merging = (llm.embedder, llm.merge_threshold)
        identity = (self.client.identity, retries, merging, self.domain, self.view, self.side)
        # A new round makes the stages ask again what a server's fault left unanswered.
        return key(*identity, *filter(None, [self.client.budget.store.round]))

    def take_unanswered(self) -> dict[str, int]:
        counts, self.client.unanswered = +self.client.unanswered, Counter()
        return dict(counts)

    def embed_names(self, names: list[str]) -> tuple[Tensor, float]:
        return sentences.embed_names(names, self.domain, self.client.settings, self.client)

    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]:
        requests, named = {}, defaultdict(list)
        for cluster, masks in enumerate(shown.masks.unbind(1)):
            if len(order := typical_photos(masks, _REGION_PHOTOS)) > 1:
                photos = self.photos.take(shown.rows[order].tolist())
                requests[cluster] = prompts.region_request(
                    photos, masks[order], cluster, self.view, self.domain
                )
        replies = self.client.ask(list(requests.values()), "Naming regions")
        for cluster, name in zip(requests, replies, strict=True):
            if name and prompts.MIXED not in fold(name):
                named[fold(name).removeprefix("the ")].append(cluster)
        return dict(named)

    def cost(self, questions: Sequence[Question]) -> Cost:
        return self.client.cost(r for q in questions for r in self.labelling_requests(q))

    def naming_request(self, latent: Examples, refused: Sequence[str] = ()) -> prompts.Request:
        if latent.patches is not None:
            return prompts.candidates_request(self.photos, latent, self.view, self.domain)
        tried = [*latent.rejected, *refused]
        return prompts.naming_request(self.photos, latent, self.view, self.domain, tried)

    def labelling_requests(self, question: Question) -> list[prompts.Request]:
        references = self.photos.take(question.references.tolist())
        batches = (question.rows[part] for part in chunks(len(question.rows), self.side**2))
        return [
            prompts.labelling_request(
                question.concept,
                self.photos.take(rows.tolist()),
                references,
                self.side,
                self.domain,
            )
            for rows in batches
        ]

    def suggest(
        self, looks: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        proposals: list[list[Proposal]] = [[] for _ in looks]
        refused: dict[int, list[str]] = {n: [] for n, shown in enumerate(looks) if len(shown.top)}
        for _ in range(_NAME_TRIES):
            requests = [self.naming_request(looks[n], names) for n, names in refused.items()]
            replies = zip(refused.items(), self.client.ask(requests, "Naming latents"), strict=True)
            refused = {}
            for (number, earlier), name in replies:
                if isinstance(name, list):
                    proposals[number] = [Proposal(text) for text in name if not forbidden(text)]
                elif name is not None and forbidden(name):
                    refused[number] = [*earlier, name]
                elif name is not None:
                    proposals[number] = [Proposal(name)]
        self.client.unanswered.update(["class name"] * len(refused))
        return proposals

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        requests = [request for q in questions for request in self.labelling_requests(q)]
        replies = iter(self.client.ask(requests, "Labelling photos"))
        answers = [torch.full((len(question.rows),), torch.nan) for question in questions]
        for answer in answers:
            for part in chunks(len(answer), self.side**2):
                if (reply := next(replies)) is not None:
                    answer[part] = torch.as_tensor(reply, dtype=torch.float32)
        return answers


class LogitAnnotator(ChatAnnotator):
    """For a local model, asked about single photos, whose log-odds of "yes" are read.

    A small model leans to "yes", above all beside reference photos. So a photo shows a concept if
    "yes" is likelier than "no", and also likelier than for a blank picture in the photo's place.
    """

    def __init__(
        self, client: Client, photos: Photos, view: Preprocess, domain: str | None
    ) -> None:
        super().__init__(client, photos, view, domain, side=1)

    @property
    def cache_key(self) -> object:
        return key(super().cache_key, "against a blank picture")

    def labelling_requests(self, question: Question) -> list[prompts.Request]:
        requests = super().labelling_requests(question)
        if self.side > 1:
            return requests
        blank = map(prompts.with_blank_photo, requests[:1])
        return [replace(request, read=float) for request in (*blank, *requests)]

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        if self.side > 1:
            return super().answer(questions)
        requests = [self.labelling_requests(question) for question in questions]
        replies = iter(self.client.ask([*chain(*requests)], "Labelling photos"))
        odds = [torch.tensor([next(replies) for _ in request]) for request in requests]
        return [(log_odds[1:] - log_odds[:1].clamp_min(0)).sigmoid() for log_odds in odds]
