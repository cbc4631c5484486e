"""Any number of small drawn photos in 200 classes, with a small backbone and annotator for them."""

from itertools import combinations
from random import Random

import torch
import transformers
from PIL import Image, ImageDraw

from mcbm.features.cells import COLOURS
from tests.support import tiny

CLASSES = Random(0).sample(list(combinations(COLOURS, 3)), 200)
SIDE = 32


def picture(colours, random):
    """Three dots tell the class. One in twenty has a wrong colour, so some photos are hard."""
    photo = Image.new("RGB", (SIDE, SIDE), (60, 200, 200))
    for colour, corner in zip(colours, random.sample(range(4), 3), strict=True):
        colour = random.choice(list(COLOURS)) if random.random() < 0.05 else colour
        centre = [SIDE // 2 * half + random.randint(7, 9) for half in divmod(corner, 2)]
        shade = tuple(value + random.randint(-12, 12) for value in COLOURS[colour][0])
        ImageDraw.Draw(photo).circle(centre, random.uniform(5.5, 7.5), shade)
    return photo


def draw_set(folder, count, classes=200):
    random = Random(0)
    for label, colours in enumerate([] if folder.exists() else CLASSES[:classes]):
        (class_folder := folder / f"class {label}").mkdir(parents=True)
        for number in range(count // classes):
            picture(colours, random).save(class_folder / f"{number}.png", compress_level=1)
    return folder


def save_backbone(folder):
    """Train a one-block ConvNeXt to tell which colours a photo has."""
    torch.manual_seed(0)
    size = {"num_stages": 1, "hidden_sizes": [64], "depths": [1], "patch_size": 8}
    net = transformers.ConvNextModel(
        transformers.ConvNextConfig(**size, layer_scale_init_value=1.0)
    )
    processor = transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE})
    random, labels = Random(1), CLASSES * 20
    pixels = processor(
        [picture(colours, random) for colours in labels], return_tensors="pt"
    ).pixel_values
    has = torch.tensor([[float(colour in colours) for colour in COLOURS] for colours in labels])
    head = torch.nn.Linear(64, len(COLOURS))
    optimiser = torch.optim.Adam([*net.parameters(), *head.parameters()], 3e-3)
    for rows in torch.randint(len(labels), (1000, 32)):
        optimiser.zero_grad()
        logits = head(net(pixels[rows]).pooler_output)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, has[rows]).backward()
        optimiser.step()
    for part in (net, processor):
        part.save_pretrained(folder)


def settings(folder):
    """Save the models unless they are there, and return the settings that name them."""
    if not folder.exists():
        save_backbone(folder / "backbone")
        tiny.save_clip(folder / "clip")
        (folder / "phrases.txt").write_text("\n".join(f"{colour} colour" for colour in COLOURS))
    return {
        "backbone": str(folder / "backbone"),
        "annotator": f"siglip:{folder / 'clip'}",
        "vocabulary": folder / "phrases.txt",
        "device": "cpu",
    }
