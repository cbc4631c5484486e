"""One state of a run, ready to be browsed. It never changes, so threads can share it."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcbm import options
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import Settings
from mcbm.editing.rules import under_rules
from mcbm.evaluation.metrics import decide
from mcbm.features.place import Place
from mcbm.grounding.costs import beside_normal
from mcbm.model.concept import find_concept, joined_with
from mcbm.model.heads import HeadTask, concept_values
from mcbm.report.content import ReportContent
from mcbm.report.maps import Maps
from mcbm.report.summary import by_interest, describe_photos, summarise
from mcbm.runtime.errors import McbmError
from mcbm.workbench.requests import MapQuery, PhotoQuery
from mcbm.workflows.saved import Fitted, Saved

_IN_SIGHT = 0.5


class Snapshot:
    """Content without features gives a snapshot without predictions, rankings or maps."""

    def __init__(
        self, version: str, saved: Saved, fitted: Fitted, content: ReportContent, view: Preprocess
    ) -> None:
        self.version, self.saved, self.fitted, self.content = version, saved, fitted, content
        self.dataset, self.features, parts = content.dataset, content.features, content.parts
        self.summary = summarise(content, view) | {"version": version}
        labels, test = self.dataset.labels, self.dataset.test
        self._values = concept_values(parts.layer, self.features.vectors) if self.features else None
        self._maps = Maps(parts, self.features) if self.features else None
        self._predicted = labels if self._values is None else decide(parts.head(), self._values)[1]
        self._disputed = torch.zeros(len(labels), dtype=torch.bool)
        self._disputed[test] = self._predicted[test] != content.black_box
        self._order = by_interest(self._predicted != labels, self._disputed)
        self.view = view

    @cached_property
    def only_checked(self) -> dict[str, Any] | None:
        """Return the confirmed and taught concepts, and the validation accuracy with only them."""
        parts, data = self.content.parts, self.dataset
        kept = [
            k for k, c in enumerate(parts.concepts) if c.confirmed or c.name in self.saved.answers
        ]
        if self.features is None or not 0 < len(kept) < len(parts.concepts):
            return None
        seen = replace(self.features, dataset=data).seen
        layer = beside_normal(parts.layer, parts.concepts, seen)
        ruled = replace(self.fitted.draft, concepts=parts.concepts, layer=layer)
        settings = options.resolve(Settings, self.fitted.settings).head
        task = HeadTask(seen, under_rules(ruled, parts.classes).take(kept), settings, None)
        head = task.fitter.fit(parts.level)
        figures = {"now": parts.head().validation_accuracy, "after": head.validation_accuracy}
        return figures | {"names": [parts.concepts[k].name for k in kept]}

    def has(self, row: int) -> bool:
        return 0 <= row < len(self.dataset.labels)

    @cached_property
    def row_of(self) -> dict[str, int]:
        """By digest. Of identical photos it has the last, so a test photo if there is one."""
        return {digest: row for row, digest in enumerate(self.dataset.photos.digests)}

    def describe(self, rows: list[int]) -> list[dict[str, Any]]:
        values, digests = self._values, self.dataset.photos.digests
        photos = describe_photos(self.content, rows, None if values is None else values[rows])
        return [photo | {"digest": digests[photo["id"]]} for photo in photos]

    def photo(self, row: int) -> dict[str, Any] | None:
        if not self.has(row):
            return None
        names, values = (concept.name for concept in self.content.parts.concepts), None
        if self._values is not None:
            values = list(zip(names, self._values[row].tolist(), strict=True))
        return self.describe([row])[0] | {"values": values}

    def photos(self, query: PhotoQuery) -> dict[str, Any]:
        if query.ids is None:
            rows = self._ranked(self._order[self._matching(query)[self._order]], query)
        else:
            rows = torch.tensor(list(filter(self.has, query.ids)), dtype=torch.long)
        page = rows[query.start : query.start + query.count].tolist()
        return {"total": len(rows), "photos": self.describe(page)}

    def maps(self, query: MapQuery) -> dict[int, list[str | None]]:
        rows = list(dict.fromkeys(filter(self.has, query.ids)))
        if self._maps is None:
            return {}
        if query.region is not None:
            masks = self._maps.of_region(rows, self._regions(query.region))
            return {row: [mask] for row, mask in masks.items()}
        known = {concept.name: k for k, concept in enumerate(self.content.parts.concepts)}
        wanted = [known[name] for name in query.concepts if name in known]
        return {
            row: [by_concept.get(known.get(name, -1)) for name in query.concepts]
            for row, by_concept in self._maps.of_concepts(dict.fromkeys(rows, wanted)).items()
        }

    def _matching(self, query: PhotoQuery) -> Tensor:
        labels, right = self.dataset.labels, self._predicted == self.dataset.labels
        kept = torch.zeros_like(right)
        kept[getattr(self.dataset, query.split) if query.split else slice(None)] = True
        kept &= self.dataset.used != (query.show == "excluded")
        kept &= {"mistakes": ~right, "correct": right, "disputed": self._disputed}.get(
            query.show, True
        )
        for classes, wanted in ((labels, query.label), (self._predicted, query.predicted)):
            kept &= wanted is None or classes == wanted
        if query.region is not None:
            regions, rows = self._regions(query.region), torch.arange(len(kept))
            kept &= bool(self.features) and self._visibility(rows, regions) > _IN_SIGHT
        return kept

    def _visibility(self, rows: Tensor, regions: list[int]) -> Tensor:
        assert self.features is not None
        return self.features.visibility(rows, list(map(Place.of, regions))).amax(1)

    def _ranked(self, rows: Tensor, query: PhotoQuery) -> Tensor:
        if query.concept is not None:
            k = find_concept(self.content.parts.concepts, query.concept)
            if self._values is None:
                return rows[:0]
            rows = rows[self._values[rows, k].argsort(descending=not query.lowest, stable=True)]
        if wanted := _folded(query.text):
            ranks = self._search(wanted)[rows]
            rows = rows[ranks.argsort(stable=True)[: int(ranks.isfinite().sum())]]
        return rows

    def _search(self, wanted: str) -> Tensor:
        """Rank every photo: by its class, then its file's name, then the predicted class."""

        stem = re.sub(r"(?<=...)(ies|ves|es|s|y|fe|f|e)$", "", wanted)  # as in search.js

        def distances(texts: list[str]) -> Tensor:
            return torch.tensor([(text != wanted) if stem in text else torch.inf for text in texts])

        classes = distances([_folded(name) for name in self.dataset.classes]).float()
        ranks = (
            classes[self.dataset.labels],
            distances(self._names) + 2,
            classes[self._predicted] + 4,
        )
        return torch.stack(ranks).amin(0)

    @cached_property
    def _names(self) -> list[str]:
        return [_folded("/".join(Path(path).parts[-2:])) for path in self.dataset.photos.paths]

    def _regions(self, number: int) -> list[int]:
        if not 0 < number <= len(self.content.parts.region_names):
            raise McbmError(f"There is no region {number}.")
        return joined_with(self.content.parts.region_names, number - 1)


def _folded(text: str) -> str:
    return text.replace("_", " ").strip().lower()
