"""A simulated review and simulated clicks, on drawn marks and on birds' marked parts.

All answers are about training photos.
"""

import csv
import math
import shutil
from pathlib import Path
from random import Random
from statistics import mean, median

from PIL import Image, ImageDraw

import mcbm
from benchmarks.birds import grounded_run
from benchmarks.timing import timed
from mcbm.runtime.maps import peak_in_photo
from tests.support import clutter
from tests.support.browser import serving

REVIEWED, CLICKS, TRIALS = 12, 8, 5
NAMES = {"alfa": "a ring", "bravo": "a cross", "charlie": "checks", "delta": "an arrow"}
NEAR_A_PART = 0.11  # of the photo's short side


def mark_in(patch):
    """Return the name of the mark whose centre the patch holds, if any."""
    path, (left, top, right, bottom) = Path(patch["image"]), patch["box"]
    x, y = (int(number) / clutter.SIDE for number in path.stem.split("-")[1:3])
    return NAMES[path.parent.name] if left < x < right and top < y < bottom else None


def reviewed(out, copy, tick):
    """Name each card by the mark that most of its patches show, or else reject it.

    Return the confirmed share, and the accuracy that was lost.
    """
    run = mcbm.Run(shutil.copytree(out, copy), device="cpu")
    before = run.evaluate()
    with run.batch():
        gone = []
        for card in (card for card in run.review(REVIEWED) if card["name"] not in gone):
            marks = list(map(mark_in, card["patches"]))
            if (name := max(marks, key=marks.count)) and 2 * marks.count(name) > len(marks):
                ticked = [p["id"] for p in run.lineup(card["name"]) if tick(p, name)]
                run.confirm_name(card["name"], name, ticked)
            else:
                gone += run.reject(card["name"])["removed"]
    after = run.evaluate()
    shutil.rmtree(copy)
    return after["confirmed_share"], before["accuracy"] - after["accuracy"]


def scratched(folder):
    """Draw clutter with a scratch in half of the photos, whatever their class."""
    random, places = Random(1), {}
    for path in sorted(clutter.draw_set(folder).glob("*/*/*"))[::2]:
        photo, turn = Image.open(path), random.uniform(0, math.pi)
        x, y = (random.randint(40, clutter.SIDE - 40) for _ in "xy")
        steps = [(t, 3 * (-1) ** (t // 4)) for t in range(-16, 17, 4)]
        cos, sin = math.cos(turn), math.sin(turn)
        line = [(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in steps]
        ImageDraw.Draw(photo).line(line, "white", 2)
        photo.save(path)
        places[path] = x / clutter.SIDE, y / clutter.SIDE
    return places


def pointed(out, copy, places, without, reach, seed):
    """Teach by clicks, and return how often the peak is on the thing in test photos."""
    run, random = mcbm.Run(shutil.copytree(out, copy), device="cpu"), Random(seed)
    split = {Path(row["image"]): row["split"] for row in run.table()}
    crop = mcbm.load(copy).explain

    def in_sight(path):
        left, top, right, bottom = crop(path).box
        return left < places[path][0] < right and top < places[path][1] < bottom

    yes, no = ([p for p in side if split.get(p) == "train"] for side in (places, without))
    yes = list(filter(in_sight, random.sample(yes, 2 * CLICKS)))[:CLICKS]
    with run.batch():
        no = random.sample(no, min(CLICKS, len(no)))
        run.teach("the thing", absent=no, points={path: places[path] for path in yes})
    tested = [path for path in places if split.get(path) == "test"]
    model, hits = mcbm.load(copy), []
    for path in random.sample(tested, min(len(tested), 60)):
        size, peak = Image.open(path).size, peak_of(model, path, "the thing")
        apart = math.hypot(*((a - b) * s for a, b, s in zip(peak, places[path], size, strict=True)))
        hits.append(apart <= reach * min(size))
    shutil.rmtree(copy)
    return mean(hits)


def peak_of(model, path, name):
    """A concept that is absent has no peak, which counts as a miss."""
    (why, trace), k = model._explained(path), model.concepts.index(name)
    seen = model._seen(trace)
    heat = model._explainer().map_of(seen, k, seen["concepts"][k])
    return peak_in_photo(heat, why.box) or (-9, -9)


def calibration_error(out, copy, places):
    """Teach by 60 answers without points, and bin the probabilities of the test photos."""
    run = mcbm.Run(shutil.copytree(out, copy), device="cpu")
    with run.batch():
        for _ in range(4):
            page = set(run.ask("the thing"))
            run.teach("the thing", sorted(page & set(places)), sorted(page - set(places)))
    (facts,) = (c for c in mcbm.load(copy)._explainer().concepts if c.name == "the thing")
    tested, gaps = [row for row in run.table() if row["split"] == "test"], [0.0] * 10
    for row in tested:
        chance = facts.probability(row["concepts"]["the thing"])
        gaps[min(int(10 * chance), 9)] += chance - (Path(row["image"]) in places)
    shutil.rmtree(copy)
    return sum(map(abs, gaps)) / len(tested)


def waits(out, copy):
    """Return the time of a card and of a click, as shares of one refit."""
    with serving(shutil.copytree(out, copy)) as client:
        concepts = sorted(client.call("run")["concepts"], key=lambda c: -c["support"])[:5]
        photos = client.call("photos", split="train", count=5)["photos"]
        refit = timed(lambda: client.order("rename", names=[concepts[0]["name"]], new="it"))[0]
        cards = [timed(lambda c=c: client.call("card", concept_id=c["id"]))[0] for c in concepts]
        click = {"concept": "new", "present": True, "page": "1", "point": [0.5, 0.5]}
        clicks = [
            timed(lambda p=p: client.call("answers", **click, digest=p["digest"]))[0]
            for p in photos
        ]
    shutil.rmtree(copy)
    return {"card": median(cards) / refit, "click": median(clicks) / refit}


def on_birds(cub, out, copy, part):
    with (cub / "part_locations.csv").open() as table:
        rows = list(csv.DictReader(table))
    places = {cub / r["image"]: (float(r["x"]), float(r["y"])) for r in rows if r["part"] == part}
    without = sorted({cub / row["image"] for row in rows} - set(places))
    return mean(pointed(out, copy, places, without, NEAR_A_PART, seed) for seed in range(3))


def on_clutter(work):
    out, copy, photos = work / "scratched-run", work / "copy", work / "scratched"
    places = scratched(photos)
    mcbm.fit(photos, out=out, controls=False, device="cpu")
    without, coin = sorted(set(photos.glob("*/*/*")) - set(places)), Random(0)
    share, lost = reviewed(out, copy, lambda patch, name: mark_in(patch) == name)
    flipped = [reviewed(out, copy, lambda *_: coin.random() < 0.5)[0] for _ in range(TRIALS)]
    reach = 18 / clutter.SIDE  # The scratch is 36 pixels long.
    return {
        "confirmed_share": share,
        "accuracy_lost": lost,
        "confirmed_by_coin": mean(flipped),
        "scratch": mean(pointed(out, copy, places, without, reach, seed) for seed in range(3)),
        "calibration_error": calibration_error(out, copy, places),
        "waits": waits(out, copy),
    }


def run(cub, work):
    birds = grounded_run(cub, work)
    parts = {
        part: on_birds(cub.absolute(), birds, work / "copy", part) for part in ("beak", "tail")
    }
    return on_clutter(work) | parts
