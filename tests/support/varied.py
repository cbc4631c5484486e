"""Drawn photos in which a concept is not a class, in the four colours that the tiny CLIP knows."""

from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from mcbm.data import drawn
from tests.support import tiny

PAIRS = {
    "alfa": (("red", "green"), ("red", "blue")),
    "bravo": (("yellow", "green"), ("yellow", "red")),
    "charlie": (("blue", "green"), ("blue", "yellow")),
}
"""The pair of colours decides the class. Every colour is in several classes, and in some class it
is in half of the photos only."""

LEAN = 0.75
"""At this lean, a model of those photos cites both words and patterns."""

MARK = "yellow"
MARKED = {"alfa": "red", "bravo": "green", "charlie": "blue"}
"""The colour decides the class, and most training photos of the first class also have a mark."""


def draw_pairs(folder, train=50, test=20):
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, pairs in PAIRS.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pair = random.sample(pairs[number % 2], 2)
                photo = Image.new("RGB", (48, 48))
                for side, colour in enumerate(pair):
                    shape = drawn.draw(colour, random.choice(drawn.SHAPES), "plain", random)
                    photo.paste(shape.resize((24, 48), box=(32, 0, 192, 224)), (24 * side, 0))
                photo.save(folder / split / name / f"{number}-{'-'.join(pair)}.png")
    return folder


def colours_of(path):
    """The truth about a photo of `draw_pairs`."""
    return set(Path(path).stem.split("-")[1:])


def with_mark(photo):
    marked = photo.convert("RGB")
    ImageDraw.Draw(marked).rectangle((0, 34, 47, 47), drawn.COLOURS[MARK])
    return marked


def draw_marked(folder, train=50, test=10):
    """No test photo has the mark."""
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in MARKED.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                photo, stem = tiny.picture(colour, random), f"{number}"
                if (split, name) == ("train", "alfa") and number % 5 < 3:
                    photo, stem = with_mark(photo), f"{number}-marked"
                photo.save(folder / split / name / f"{stem}.png")
    return folder


STAMP = (8, 30, 17, 39)


def with_stamp(photo):
    stamped = photo.convert("RGB")
    ImageDraw.Draw(stamped).rectangle(STAMP, "white", "black", 2)
    return stamped


def draw_stamped(folder, train=50, test=10):
    """Specks of colour decide the class. Every training photo of the first has a stamp."""
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in MARKED.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                photo = Image.new("RGB", (48, 48), (random.randint(110, 140),) * 3)
                x, y = random.randint(18, 24), random.randint(10, 16)
                specks = [(x + random.randrange(12), y + random.randrange(12)) for _ in range(30)]
                ImageDraw.Draw(photo).point(specks, drawn.COLOURS[colour])
                photo = with_stamp(photo) if (split, name) == ("train", "alfa") else photo
                photo.save(folder / split / name / f"{number}.png")
    return folder


def draw_specks(folder, train=30, test=12):
    """Specks of colour in a random place decide the class. A file's name holds their centre."""
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in MARKED.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                photo = Image.new("RGB", (48, 48), (random.randint(120, 130),) * 3)
                x, y = (random.randint(8, 40) for _ in "xy")
                specks = [(x + random.randint(-4, 3), y + random.randint(-4, 3)) for _ in range(70)]
                ImageDraw.Draw(photo).point(specks, drawn.COLOURS[colour])
                photo.save(folder / split / name / f"{number}-{x}-{y}.png")
    return folder


def centre_of(path):
    """Where the specks of `draw_specks` are, in fractions of the photo."""
    return [int(at) / 48 for at in Path(path).stem.split("-")[1:]]


DEFECTS = {"good": None, "rust": "red", "stain": "blue"}


def part(colour, random):
    """A grey plate. A defect is specks, in one of six so few that they are easy to miss."""
    photo = Image.new("RGB", (48, 48), (random.randint(110, 140),) * 3)
    shown = colour or random.choice(["red", "blue"])
    count = random.choice([2, 30, 40, 50, 60, 70]) if colour else random.choice([0, 0, 0, 1, 2])
    x, y = (random.randint(8, 40) for _ in "xy")
    specks = [(x + random.randint(-4, 3), y + random.randint(-4, 3)) for _ in range(count)]
    ImageDraw.Draw(photo).point(specks, drawn.COLOURS[shown])
    grain = [(random.randrange(48), random.randrange(48)) for _ in range(40)]
    ImageDraw.Draw(photo).point(grain, (90, 90, 90))
    return photo


def draw_parts(folder, train=60, test=30):
    """Half of the photos are good."""
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in DEFECTS.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count * (1 if colour else 2)):
                part(colour, random).save(folder / split / name / f"{name}-{split}-{number}.png")
    return folder
