"""A vision-language model that runs in this process."""

import threading
from functools import cached_property
from typing import Any

import torch

from mcbm.annotators.llm.client import RejectedError
from mcbm.annotators.llm.prompts import Picture, Request
from mcbm.backbones import hub
from mcbm.backbones.devices import has_fast_bfloat16
from mcbm.runtime.errors import McbmError
from mcbm.store.answers import Answer


class LocalModel:
    """Replies with text; to a request whose `read` is `float`, with the log-odds of "yes"."""

    host = "this machine"

    def __init__(self, model: str, device: torch.device) -> None:
        self.model, self.device = model, device
        self.stopping = threading.Event()
        if "vision_config" not in hub.fetch(model, lambda: hub.read_config(model)):
            raise McbmError(f"{model} cannot see pictures. It must be a model with vision.")

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        dtype = "bfloat16" if has_fast_bfloat16(self.device) else "float32"
        processor = hub.pretrained("AutoProcessor", self.model)
        net = hub.pretrained("AutoModelForImageTextToText", self.model, dtype=dtype)
        if getattr(processor.image_processor, "do_image_splitting", False):
            processor.image_processor.do_image_splitting = False  # 17 tiles of a small photo
        return net.to(self.device), processor

    @torch.inference_mode()
    def complete(self, request: Request) -> Answer:
        net, processor = self._loaded
        content = [
            {"type": "image", "image": part.draw()}
            if isinstance(part, Picture)
            else {"type": "text", "text": self._plain(part)}
            for part in request.parts
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self.device, net.dtype)
        if request.read is float:
            logits = net(**inputs, logits_to_keep=1).logits[0, -1].float()
            yes, no = (logits[self._spellings(word)].logsumexp(0) for word in ("yes", "no"))
            return Answer(repr(float(yes - no)))
        longest = request.reply_tokens + 20
        with hub.quiet_transformers():
            tokens = net.generate(**inputs, max_new_tokens=longest, do_sample=False)
        reply = tokens[0, inputs["input_ids"].shape[1] :]
        text = processor.decode(reply, skip_special_tokens=True)
        return Answer(text, "cut off" if len(reply) == longest else "")

    def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]:
        raise RejectedError(f"{model} needs a server.")

    def _plain(self, text: str) -> str:
        """Keep a user's "<image>" from being read as the model's own token."""
        for token in self._loaded[1].tokenizer.get_added_vocab():
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def _spellings(self, word: str) -> list[int]:
        forms = (word, word.title(), f" {word}", f" {word.title()}")
        tokens = (self._loaded[1].tokenizer.encode(f, add_special_tokens=False) for f in forms)
        return sorted({ids[0] for ids in tokens if len(ids) == 1})
