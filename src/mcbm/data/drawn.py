"""The demo's pictures: shapes whose classes are combinations of known concepts."""

import math
from itertools import product
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from mcbm.store.files import atomic

COLOURS = {
    "red": (215, 40, 40),
    "green": (40, 160, 70),
    "blue": (40, 90, 215),
    "yellow": (240, 200, 30),
}
SHAPES = ("round", "square", "triangular")
PATTERNS = ("checked", "striped", "dotted")
PLANTED = (*COLOURS, *SHAPES, *PATTERNS)
_NAMES = (
    *("alfa", "bravo", "charlie", "delta", "echo", "foxtrot"),
    *("golf", "hotel", "india", "juliett", "kilo", "lima"),
)
CLASSES = dict(
    zip(
        [
            (colour, other)
            for colour in COLOURS
            for other in (PATTERNS if colour == "yellow" else SHAPES)
        ],
        _NAMES,
        strict=True,
    )
)
"""A colour and a shape make a class; for yellow, the pattern does. The third attribute varies.

The names say nothing, so that no concept is refused for being one.
"""

_SIDE = 448  # drawn large, then halved to smooth the edges


def draw(colour: str, shape: str, pattern: str, random: Random) -> Image.Image:
    """Draw one shape. An unknown pattern, such as "plain", leaves it in one colour."""
    shade = tuple(min(255, max(0, value + random.randint(-20, 20))) for value in COLOURS[colour])
    fill = Image.new("RGB", (_SIDE, _SIDE), shade)
    pen, step = ImageDraw.Draw(fill), random.randint(30, 44)
    for y in range(0, _SIDE, step):
        if pattern == "striped":
            pen.line((0, y, _SIDE, y), "white", step // 3)
        for x in range(y // step % 2 * step, _SIDE * (pattern == "checked"), 2 * step):
            pen.rectangle((x, y, x + step, y + step), "white")
        for x in range(0, _SIDE * (pattern == "dotted"), step):
            pen.circle((x + y // step % 2 * step // 2, y), step // 5, "white")
    fill = fill.rotate(random.uniform(0, 180), fillcolor=shade)

    mask = Image.new("L", fill.size)
    centre = tuple(_SIDE / 2 + random.uniform(-25, 25) for _ in "xy")
    radius, turn = random.uniform(120, 150), random.uniform(-12, 12)
    if shape == "round":
        ImageDraw.Draw(mask).circle(centre, radius, 255)
    else:
        corners = 4 if shape == "square" else 3
        ImageDraw.Draw(mask).regular_polygon((centre, radius * math.sqrt(1.5)), corners, turn, 255)
    background = Image.new("RGB", fill.size, (random.randint(195, 235),) * 3)
    return Image.composite(fill, background, mask).reduce(2)


def class_of(colour: str, shape: str, pattern: str) -> str:
    return CLASSES.get((colour, shape)) or CLASSES[colour, pattern]


def draw_set(folder: Path, each: int = 6, seed: int = 0) -> None:
    """Draw every combination `each` times, one of them for the test. A file's name is its truth."""
    random = Random(seed)
    with atomic(folder) as partial:
        for look, number in product(product(COLOURS, SHAPES, PATTERNS), range(each)):
            class_folder = partial / ("train" if number else "test") / class_of(*look)
            class_folder.mkdir(parents=True, exist_ok=True)
            draw(*look, random).save(class_folder / f"{'-'.join(look)}-{number}.png")
