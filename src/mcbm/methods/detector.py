"""VLG-CBM's labels (Srivastava et al., 2024): boxes from Grounding DINO, and crops to them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from mcbm.backbones import hub
from mcbm.data.photos import Photos
from mcbm.runtime.errors import McbmError
from mcbm.store.cache import VectorCache
from mcbm.store.records import key

BOXES = 4
"""Kept per photo and concept."""
_SHARD = 64


class Prompt(NamedTuple):
    tokens: list[int]
    spans: list[slice]
    """Where each concept's tokens are."""


class Detector:
    def __init__(self, model: str, device: torch.device) -> None:
        self.model = model
        self.net = hub.pretrained("GroundingDinoForObjectDetection", model).to(device)
        processor = hub.pretrained("AutoProcessor", model)
        self.tokenizer, self.images = processor.tokenizer, processor.image_processor
        self.identity = key([key(tensor) for tensor in self.net.state_dict().values()])

    def prompts(self, concepts: Sequence[str], prefix: str | None = None) -> Iterator[Prompt]:
        """Pack the concepts, each closed by a full stop, into prompts that fit the token limit."""
        tokenizer, limit = self.tokenizer, self.net.config.max_text_len

        def encode(text: str) -> list[int]:
            # Inside a phrase, these would end it.
            plain = text.lower().translate(str.maketrans(".?[]", "    "))
            return tokenizer.encode(plain, add_special_tokens=False) or [tokenizer.unk_token_id]

        stop = tokenizer.convert_tokens_to_ids(".")
        start = [tokenizer.cls_token_id, *([*encode(prefix), stop] if prefix else [])]
        tokens = list(start)
        spans: list[slice] = []
        for concept in concepts:
            concept_tokens = encode(concept)
            if len(start) + len(concept_tokens) + 2 > limit:
                raise McbmError(
                    f"The concept {concept!r} is too long for {self.model}. Shorten it."
                )
            if len(tokens) + len(concept_tokens) + 2 > limit:
                yield Prompt([*tokens, tokenizer.sep_token_id], spans)
                tokens, spans = list(start), []
            spans.append(slice(len(tokens), len(tokens) + len(concept_tokens)))
            tokens += [*concept_tokens, stop]
        if spans:
            yield Prompt([*tokens, tokenizer.sep_token_id], spans)

    def detect(
        self, photos: Photos, concepts: Sequence[str], prefix: str | None = None
    ) -> Iterator[Tensor]:
        """Yield per photo (concepts, BOXES, 5): score, left, top, right, bottom; all 0 to 1."""
        prompts = list(self.prompts(concepts, prefix))
        cache = VectorCache(self.identity, key([p.tokens for p in prompts]))

        def boxes(part: Photos, rows: list[int]) -> Tensor:
            photo = part.open(rows[0])
            return torch.cat([self._boxes(photo, prompt) for prompt in prompts])

        for start in range(0, len(photos), _SHARD):
            part = photos.take(range(len(photos))[start : start + _SHARD])
            out = torch.zeros(len(part), len(concepts), BOXES, 5)
            yield from cache.fill(part.digests, out, partial(boxes, part), 1) if prompts else out

    @torch.inference_mode()
    def _boxes(self, image: Image.Image, prompt: Prompt) -> Tensor:
        side, device = self.images.size["shortest_edge"], self.net.device
        pixels = self.images(image.resize((side, side)), return_tensors="pt").pixel_values
        tokens = torch.tensor([prompt.tokens], device=device)
        output = self.net(pixel_values=pixels.to(device), input_ids=tokens)
        # A box's score for a concept is the geometric mean over the concept's tokens.
        logs = torch.nn.functional.logsigmoid(output.logits[0])
        scores, best = torch.stack([logs[:, span].mean(1).exp() for span in prompt.spans]).topk(
            BOXES
        )
        corners = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        return torch.cat([scores[..., None], corners[best]], dim=2).cpu()


def crop_to_a_box(
    image: Image.Image, boxes: Tensor, threshold: float, random: torch.Generator
) -> tuple[Image.Image, Tensor]:
    """Crop to one box of one detected concept. Present are the concepts with much the same box."""
    detected = boxes[..., 0] > threshold
    if not detected.any():
        return image, detected.any(1)
    concept = int(torch.multinomial(detected.any(1).float(), 1, generator=random))
    box = boxes[concept, int(torch.multinomial(detected[concept].float(), 1, generator=random)), 1:]
    overlap = box_iou(box[None], boxes[..., 1:].flatten(0, 1)).view_as(detected)
    present = (detected & (overlap > 0.5)).any(1)
    present[concept] = True
    left, top, right, bottom = (box * torch.tensor(image.size * 2)).int().tolist()
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1))), present
