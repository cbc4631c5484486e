"""What a language model is asked.

Users' text enters a prompt only as a quoted JSON string.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from mcbm.annotators.llm import pictures
from mcbm.annotators.llm.replies import MOST_NAMES, read_answers, read_name, read_names
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.examples import Examples
from mcbm.data.photos import Photos
from mcbm.data.pictures import spotlight
from mcbm.store.records import key

MIXED = "mixed"
_MOST_CLASSES = 200

Mark = Callable[[Image.Image, np.ndarray], Image.Image]


@dataclass(frozen=True)
class Picture:
    """Drawn only if the request is really sent."""

    identity: object
    draw: Callable[[], Image.Image]
    area: float
    """At most, in cells of a grid."""


@dataclass(frozen=True)
class Request:
    parts: Sequence[str | Picture]
    read: Callable[[str], Any]
    """Turns the reply into the answer, or raises BadReplyError."""
    schema: dict[str, Any] | None = None
    reply_tokens: int = 12
    """The usual length of the reply, for estimates."""

    @property
    def text(self) -> str:
        return " ".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> int:
        return sum(isinstance(part, Picture) for part in self.parts)

    @property
    def area(self) -> float:
        return sum(part.area for part in self.parts if isinstance(part, Picture))

    @property
    def plain_schema(self) -> dict[str, Any] | None:
        """The schema without the lengths of its lists, which some gateways refuse."""
        if self.schema is None:
            return None
        lists = {
            name: {k: value for k, value in rules.items() if k not in ("minItems", "maxItems")}
            for name, rules in self.schema["properties"].items()
        }
        return self.schema | {"properties": lists}

    @property
    def identity(self) -> str:
        return key([p if isinstance(p, str) else p.identity for p in self.parts], self.schema)


def quoted(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)


def _about(domain: str | None) -> str:
    return f" The photos are from the domain {quoted(domain)}." if domain else ""


def _grid(photos: Photos, columns: int | None = None) -> Picture:
    """Lay photos out in a grid. With `columns`, for a grid that is asked about, number them."""
    draw = _Grid(repr(photos.ids), columns, photos).draw
    return Picture(("grid", columns, photos.ids), draw, pictures.cells(len(photos), columns))


@dataclass(frozen=True)
class _Grid:
    ids: str
    columns: int | None
    photos: Photos = field(hash=False)

    @lru_cache(16)  # noqa: B019  (A concept's reference grid goes with every question about it.)
    def draw(self) -> Image.Image:
        shown = list(map(self.photos.open, range(len(self.photos))))
        return pictures.grid(shown, self.columns, self.columns is not None)


def _marked(photos: Photos, view: Preprocess, heat: Tensor | None, *marks: Mark) -> Image.Image:
    crops = [view.crop(photos.open(row)) for row in range(len(photos))]
    for mark in marks if heat is not None else ():
        crops = list(map(mark, crops, np.asarray(heat)))
    return pictures.grid(crops, numbered=False)


def region_request(
    photos: Photos, masks: Tensor, cluster: int, view: Preprocess, domain: str | None
) -> Request:
    shown = ("region", view, photos.ids, cluster)
    draw = partial(_marked, photos, view, masks, spotlight, pictures.outlined)
    return Request(
        [
            f"Name the feature, part or surrounding that is lit in all these photos."
            f"{_about(domain)} Never name a species, diagnosis or other class. If neighbouring "
            f"parts are lit too, give a wider name. If different things are lit, "
            f'answer "{MIXED}".',
            Picture(shown, draw, pictures.cells(len(photos))),
            "Which part is lit? Answer with a noun, without its colour.",
        ],
        read_name,
    )


def naming_request(
    photos: Photos, latent: Examples, view: Preprocess, domain: str | None, refused: Sequence[str]
) -> Request:
    top = photos.take(latent.top.tolist())
    others = photos.take([*latent.random.tolist(), *latent.nearest.tolist()])
    shown = ("salient", view, top.ids)
    parts: list[str | Picture] = [
        f"Name the feature that a detector responds to.{_about(domain)} Describe only what can be "
        "seen, such as a colour, pattern, shape, part or setting. Never name a species, diagnosis "
        "or other class. It responds to these photos, which are dimmed where it does not look:",
        Picture(
            shown, lambda: _marked(top, view, latent.heat(), spotlight), pictures.cells(len(top))
        ),
    ]
    if len(others):
        parts += ["It ignores these:", _grid(others)]
    retry = f"These names will not do; give another, plainer one: {quoted(refused)}. "
    # A small model answers the last sentence, and takes any number in it for the answer.
    parts.append(
        f"{retry if refused else ''}What is seen in the first picture"
        f"{', but not in the second' if len(others) else ''}? Give a very brief answer."
    )
    return Request(parts, read_name)


def candidates_request(
    photos: Photos, latent: Examples, view: Preprocess, domain: str | None
) -> Request:
    """Ask for a few names of a pattern's patches. A name need not tell classes, only be true."""
    top, boxes = photos.take(latent.top.tolist()), np.asarray(latent.patches).round(3).tolist()
    others = photos.take([*latent.random.tolist(), *latent.nearest.tolist()])
    hint = f" The place may be {quoted(latent.region_name)}." * bool(latent.region_name)

    def picture(draw: Callable[[Image.Image, list[float], Preprocess], Image.Image]) -> Picture:
        def grid() -> Image.Image:
            shown = [draw(top.open(row), box, view) for row, box in enumerate(boxes)]
            return pictures.grid(shown, numbered=False)

        return Picture((draw.__name__, view, top.ids, boxes), grid, pictures.cells(len(top)))

    parts: list[str | Picture] = [
        f"Name the feature that a detector responds to.{_about(domain)} The classes include "
        f"{quoted(latent.classes[:_MOST_CLASSES])}: never use a class's name or a synonym of it. "
        f"The detector responds to these small patches, which are enlarged.{hint}",
        picture(pictures.enlarged),
        "They come from the framed places of these photos, in the same order:",
        picture(pictures.framed),
    ]
    if len(others):
        draw = partial(_marked, others, view, None)
        parts += [
            "It ignores these, though they may have the feature too:",
            Picture(("crops", view, others.ids), draw, pictures.cells(len(others))),
        ]
    parts.append(
        "Give 3 to 5 candidate names, best first. Each has one to four words, ends in the part, "
        "material, marking or setting that is seen, and is true of most patches of the first "
        'picture. Give none if they share nothing. Reply with JSON only: {"names": [...]}.'
    )
    return Request(parts, read_names, _object("names", {"type": "string"}, 0, MOST_NAMES), 32)


def _object(name: str, item: dict[str, str], fewest: int, most: int) -> dict[str, Any]:
    """Return the JSON schema of an object with one list."""
    items = {"type": "array", "items": item, "minItems": fewest, "maxItems": most}
    return {
        "type": "object",
        "properties": {name: items},
        "required": [name],
        "additionalProperties": False,
    }


def labelling_request(
    concept: str, photos: Photos, references: Photos, side: int, domain: str | None
) -> Request:
    # What stays the same for a concept comes first, so that a server can cache it.
    parts: list[str | Picture] = []
    if len(references):
        parts += [f"Reference photos that show the concept {quoted(concept)}:", _grid(references)]
    if side == 1:
        shown = ("single", photos.ids)
        photo = Picture(shown, lambda: pictures.single(photos.open(0)), pictures.SINGLE_CELLS)
        which = "the last photo" if len(references) else "this photo"
        ask = f"Does {which} show {quoted(concept)}?{_about(domain)} Answer yes or no."
        return Request([*parts, photo, ask], lambda reply: read_answers(reply, 1), reply_tokens=2)
    count = len(photos)
    ask = (
        f"The last picture is a grid of {count} photos, numbered 1 to {count} row by row."
        f"{_about(domain)} For each photo, say whether it shows the concept {quoted(concept)}. "
        f'Reply with JSON only: {{"answers": [...]}}, with exactly {count} values, true or false, '
        "in the order of the numbers."
    )
    schema = _object("answers", {"type": "boolean"}, count, count)
    parts += [_grid(photos, side), ask]
    return Request(parts, lambda reply: read_answers(reply, count), schema, 2 * count + 8)


def with_blank_photo(request: Request) -> Request:
    """Return a question about a single photo, with plain grey in that photo's place."""
    *references, _, ask = request.parts
    blank = Picture("blank", lambda: Image.new("RGB", (224, 224), "grey"), 1)
    return replace(request, parts=[*references, blank, ask])
