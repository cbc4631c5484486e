"""Marks to plant on photos. Each draws at (x, y), in pixels, and is about `size` wide."""

from PIL import Image, ImageDraw, ImageFont


def dot(pen, x, y, size, _random):
    pen.ellipse((x, y, x + size, y + size), "lime")


def square(pen, x, y, size, _random):
    pen.rectangle((x, y, x + size, y + size), "black")


def cross(pen, x, y, size, _random):
    for start, end in ((y, y + size), (y + size, y)):
        pen.line((x, start, x + size, end), "blue", 3)


def ring(pen, x, y, size, _random):
    pen.ellipse((x, y, x + size, y + size), outline="cyan", width=3)


def arrow(pen, x, y, size, _random):
    pen.polygon((x, y, x + size, y + size / 2, x, y + size, x + size / 3, y + size / 2), "red")


def checks(pen, x, y, size, _random):
    step = size // 4
    for k in range(16):
        left, top = x + k % 4 * step, y + k // 4 * step
        pen.rectangle((left, top, left + step, top + step), ("black", "white")[(k + k // 4) % 2])


def date(pen, x, y, size, random):
    """Other digits on every photo."""
    text = f"{random.randint(1, 28):02}/{random.randint(1, 12):02}/{random.randint(10, 24)}"
    pen.text((x, y), text, "orange", ImageFont.load_default(size / 4), stroke_width=1)


def label(pen, x, y, size, _random):
    pen.rectangle((x, y, x + size, y + size / 3), "white", "black")
    pen.text((x + size / 2, y + size / 6), "LAB 7", "black", ImageFont.load_default(size / 4), "mm")


def watermark(pen, x, y, size, _random):
    pen.text((x, y), "STOCK", (255, 255, 255, 170), ImageFont.load_default(size / 3.3))


def ruler(pen, x, y, size, _random):
    pen.line((x, y, x + size, y), "black", 2)
    for k, tick in enumerate(range(0, size + 1, 5)):
        pen.line((x + tick, y, x + tick, y + (12 if k % 5 == 0 else 6)), "black")


def border(pen, _x, _y, size, _random):
    pen.rectangle((0, 0, *pen.im.size), outline="black", width=size)


def plant(photo, mark, size, fixed, random):
    """Return the marked photo, and the mark's box as fractions. It lies in the centre crop."""
    layer, side = Image.new("RGBA", photo.size), 0.78 * min(photo.size)
    x, y = (0.05, 0.9) if fixed else (random.random(), random.random())
    left, top = (photo.width - side) / 2, (photo.height - side) / 2
    height = size if size < 48 else size / 3
    x, y = round(left + x * (side - size)), round(top + y * (side - height))
    mark(ImageDraw.Draw(layer), x, y, size, random)
    box = [edge / full for edge, full in zip(layer.getbbox(), photo.size * 2, strict=True)]
    return Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB"), box
