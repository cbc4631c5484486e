"""Photos of clutter, whose class is a small drawn mark in a random place."""

from random import Random

from PIL import Image, ImageDraw

SIDE, MARK = 224, 26


def _ring(pen, x, y):
    pen.circle((x, y), MARK / 2, outline="cyan", width=4)


def _cross(pen, x, y):
    for slope in (1, -1):
        ends = [(x + end * MARK / 2, y + end * slope * MARK / 2) for end in (1, -1)]
        pen.line(ends, "red", 4)


def _checks(pen, x, y):
    step = MARK / 4
    for k in range(16):
        left, top = x + (k % 4 - 2) * step, y + (k // 4 - 2) * step
        pen.rectangle((left, top, left + step, top + step), ("black", "white")[(k + k // 4) % 2])


def _arrow(pen, x, y):
    reach = MARK / 2
    corners = [(-reach, -reach), (reach, 0), (-reach, reach), (-reach / 3, 0)]
    pen.polygon([(x + across, y + down) for across, down in corners], "yellow", "black")


MARKS = {"alfa": _ring, "bravo": _cross, "charlie": _checks, "delta": _arrow}


def _clutter(random):
    def shade():
        return tuple(random.randint(40, 215) for _ in "rgb")

    photo = Image.new("RGB", (SIDE, SIDE), shade())
    pen = ImageDraw.Draw(photo)
    for _ in range(30):
        x, y = (random.randint(-20, SIDE) for _ in "xy")
        box = (x, y, x + random.randint(10, 70), y + random.randint(10, 70))
        random.choice((pen.ellipse, pen.rectangle, pen.line))(box, shade(), width=3)
    return photo


def draw_set(folder, train=60, test=25):
    """A file's name holds its mark's centre, in pixels."""
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, mark in MARKS.items():
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                photo, (x, y) = _clutter(random), (random.randint(32, SIDE - 32) for _ in "xy")
                mark(ImageDraw.Draw(photo), x, y)
                photo.save(folder / split / name / f"{number}-{x}-{y}.png")
    return folder


def on_the_mark(model, folder):
    """Return how often the top reason's peak, on test photos, is in the square of their mark."""
    hits = []
    for path in sorted(folder.glob("test/*/*")):
        reasons = (c for c in model.explain(path).contributions if min(c.contribution, c.value) > 0)
        peak = next((reason.peak for reason in reasons), None) or (-1, -1)
        centre = map(int, path.stem.split("-")[1:])
        hits.append(max(abs(SIDE * at - x) for at, x in zip(peak, centre, strict=True)) <= MARK / 2)
    return sum(hits) / len(hits)
