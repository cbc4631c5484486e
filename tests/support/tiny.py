"""Tiny photos, a tiny backbone, and a tiny CLIP that really has learned four colours."""

import re
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from mcbm.data import drawn
from mcbm.store.answers import ANSWERS_FILE, Answer, AnswerStore

CLASSES = dict(zip(("alfa", "bravo", "charlie", "delta"), drawn.COLOURS, strict=True))
PHRASES = [f"{colour} {thing}" for colour in drawn.COLOURS for thing in ("paint", "patch")]
NASTY = "</script><b>$x$ & <img src=x onerror=alert(1)>"


def picture(colour, random):
    shape, pattern = random.choice(drawn.SHAPES), random.choice(("plain", "striped", "dotted"))
    return drawn.draw(colour, shape, pattern, random).resize((48, 48))


def draw_photos(folder, train=30, test=8):
    random = Random(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in CLASSES.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                picture(colour, random).save(folder / split / name / f"{name}-{split}{number}.png")
    return folder


def network(outputs=None):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 5, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *([nn.Linear(24, outputs)] if outputs else []))


def save_backbone(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1])
    config.layer_type = "basic"
    net, random = transformers.ResNetModel(config).train(), Random(2)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    images = [picture(colour, random) for colour in [*drawn.COLOURS] * 12]
    pixels = processor(images, return_tensors="pt").pixel_values
    for _ in range(30):  # The weights stay random, but batch normalisation settles.
        net(pixels)
    for part in (net, processor):
        part.save_pretrained(folder)
    return folder


def tokenizer(words):
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    inner = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def save_clip(folder):
    from mcbm.words.vocabulary import random_words

    torch.manual_seed(0)
    words = tokenizer(
        re.findall(r"\w+", " ".join(["paint patch", *drawn.COLOURS, *random_words(200, 0)]))
    )
    size = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = {"vocab_size": 300, "max_position_embeddings": 16, "eos_token_id": 3, "bos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config=size | text,
        vision_config=size | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    model, random = transformers.CLIPModel(config), Random(1)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    colours = list(drawn.COLOURS)
    pixels = processor([picture(c, random) for c in colours * 24], return_tensors="pt").pixel_values
    forms = ("{}", "{} object", "a photo of a {} object.", "a photo of something with {} paint.")
    forms += ("a photo of something with {} patch.",)
    tokens = words([f.format(c) for f in forms for c in colours], padding=True, return_tensors="pt")
    same = torch.arange(len(pixels))[:, None] % 4 == torch.arange(4 * len(forms)) % 4
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=150)
    for _ in range(150):
        logits = model(tokens.input_ids, pixels, tokens.attention_mask).logits_per_image
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, same / len(forms)).backward()
        optimiser.step()
        schedule.step()
    for part in (model, words, processor):
        part.save_pretrained(folder)
    return folder


def pay_for_an_answer(run):
    AnswerStore(run / ANSWERS_FILE).put("a request", Answer("yes", usd=0.01))
