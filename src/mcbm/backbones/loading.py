"""Loading a backbone from any source, and keeping one in a folder."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from mcbm import progress
from mcbm.backbones import agreement, doubts, formats, hub, zoo
from mcbm.backbones.backbone import Backbone, Head, Reference, Spec
from mcbm.backbones.checkpoints import read_weights
from mcbm.backbones.copying import copied
from mcbm.backbones.purpose import Purpose, as_earlier, is_cut, tapped, whole_if_long
from mcbm.backbones.weights import apply_weights
from mcbm.config import BackboneSettings, PreprocessOverrides
from mcbm.runtime.errors import McbmError
from mcbm.store import records
from mcbm.store.files import cache_folder, caching_in

SPEC_FILE = "backbone.safetensors"
_WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class _Saved:
    spec: Spec
    checksums: dict[str, str]
    new_head: Head | None
    reference: Reference | None = None
    """Without it, the backbone's outputs are not checked."""
    splits: dict[str, str] = field(default_factory=dict)


def load_backbone(
    settings: BackboneSettings,
    device: torch.device,
    module: nn.Module | None = None,
    known: Iterable[Reference] = (),
    purpose: Purpose | None = None,
) -> Backbone:
    """Load `settings.backbone`, or a copy of the user's `module` in its place.

    If it computes what is `known`, or what the cache has on record, it keeps that identity.
    """
    purpose = purpose or Purpose()
    stored = module is None and Path(settings.backbone, SPEC_FILE).exists()
    with doubts.refused(purpose.needs_head):
        (net, spec, transform), new_head = _build(settings, module)
    net = net.float().to(device).eval()
    steps = spec.preprocess.overridden(settings.preprocess)
    steps = replace(steps, bit_depth=purpose.bit_depth)
    spec = replace(spec, preprocess=steps, reading=purpose.reading)
    if new_head is None:  # A fine-tuned head reads the features that it was trained on.
        with doubts.refused(purpose.needs_head and not stored):
            spec = tapped(net, spec, settings.layer or spec.taps.layer, purpose.classes, device)
    if purpose.photos and not stored:
        as_built = Backbone(net, spec, new_head)
        agreement.check_repeatable(as_built, purpose.photos)
        if transform and settings.preprocess == PreprocessOverrides():
            agreement.check_same(as_built, transform, purpose.photos)
    free = settings.preprocess.resize is None
    trained_so = new_head is not None or bool(stored and purpose.earlier and purpose.earlier.paid)
    if free and not trained_so:
        spec = whole_if_long(spec, purpose)
    if purpose.best_steps and not trained_so:
        spec = replace(spec, preprocess=purpose.best_steps(Backbone(net, spec)))
    spec = as_earlier(net, spec, purpose)
    if free and is_cut(spec.preprocess, purpose):
        progress.warn(
            "This backbone keeps the centre crop that it was fine-tuned or paid for with, which "
            "cuts over half off many of these photos. To see all of them, pass "
            "--preprocess.resize 0."
        )
    backbone = Backbone(net, spec, new_head)
    backbone.splits = saved_splits(Path(settings.backbone)) if stored else {}
    folder = cache_folder("references", backbone.fingerprint)
    earlier = [*known, *records.load_all(folder.glob("[!.]*"), Reference)]
    if match := next(filter(backbone.matches, earlier), None):
        backbone.reference = match
    else:
        with caching_in(folder):
            records.save(folder / f"{backbone.identity}.safetensors", backbone.reference)
    return backbone


def _build(settings: BackboneSettings, module: nn.Module | None) -> tuple[zoo.Built, Head | None]:
    state = read_weights(settings.weights) if settings.weights else None
    if module is not None:
        formats.refuse_object(module)
        built, new_head = zoo.user_net(copied(module)), None
    elif Path(settings.backbone, SPEC_FILE).exists():
        saved = open_backbone(Path(settings.backbone), settings.code)
        same_features = settings.layer in (None, saved.spec.taps.layer)
        built = zoo.Built(saved.net, saved.spec)
        new_head = saved.new_head if same_features else None
    elif settings.backbone.lower().endswith(".onnx"):
        from mcbm.backbones import onnx_net

        built = zoo.Built(*onnx_net.build(Path(settings.backbone), settings.preprocess))
        new_head = None
    else:
        return zoo.build(settings.backbone, state), None
    if state is not None:
        apply_weights(built.net, state, settings.weights)
    return built, new_head


def saved_references(run: Path) -> list[Reference]:
    saved = records.load_all(run.glob(f"backbone-*/{SPEC_FILE}"), _Saved)
    return [record.reference for record in saved if record.reference]


def saved_spec(folder: Path) -> Spec | None:
    return next((saved.spec for saved in records.load_all([folder / SPEC_FILE], _Saved)), None)


def saved_splits(folder: Path) -> dict[str, str]:
    return next((saved.splits for saved in records.load_all([folder / SPEC_FILE], _Saved)), {})


def save_backbone(backbone: Backbone, folder: Path) -> None:
    """Write all that `open_backbone` needs, so that nothing depends on a download."""
    folder.mkdir(parents=True, exist_ok=True)
    net: Any = backbone.net
    try:
        if backbone.spec.library == "transformers":
            with hub.quiet_transformers():
                net.save_pretrained(folder)
            files = [folder / "config.json", *folder.glob("model*.safetensors")]
        else:
            state = {k: v.cpu().contiguous().clone() for k, v in net.state_dict().items()}
            safetensors.torch.save_file(state, folder / _WEIGHTS_FILE)
            files = [folder / _WEIGHTS_FILE]
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(f"{folder}: {error}") from error
    checksums = {file.name: _checksum(file) for file in files}
    saved = _Saved(backbone.spec, checksums, backbone.new_head, backbone.reference, backbone.splits)
    records.save(folder / SPEC_FILE, saved)


def check_backbone(folder: Path) -> _Saved:
    saved = records.load(folder / SPEC_FILE, _Saved)
    for name, checksum in saved.checksums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise records.DamagedError(folder / name, "it is missing or changed")
    return saved


def open_backbone(folder: Path, user_net: nn.Module | str | None = None) -> Backbone:
    """Open a saved backbone. If its architecture is a user's code, `user_net` must supply that."""
    saved = check_backbone(folder)
    backbone = Backbone(_rebuild(folder, saved.spec, user_net), saved.spec, saved.new_head)
    backbone.splits = saved.splits
    if saved.reference is None:
        return backbone
    try:
        same = backbone.matches(saved.reference)
    except Exception:  # Changed code may raise anything.
        same = False
    if not same:
        raise McbmError(
            f"The backbone {saved.spec.architecture} no longer computes what it did when {folder} "
            "was saved, so its code has changed. Use the earlier code or library, or fit again."
        )
    backbone.reference = saved.reference
    return backbone


def _rebuild(folder: Path, spec: Spec, user_net: nn.Module | str | None) -> nn.Module:
    if spec.library == "transformers":
        return hub.fetch(str(folder), lambda: hub.transformers_net(str(folder)))
    if spec.library == "onnx":
        from mcbm.backbones.onnx_net import OnnxNet

        return OnnxNet(read_weights(folder / _WEIGHTS_FILE))
    if spec.library not in ("factory", "module"):
        net = zoo.rebuild(spec)
    elif user_net is None:
        flag = spec.architecture if spec.library == "factory" else "package.module:factory"
        raise McbmError(
            f"This model's backbone is custom code ({spec.architecture}), which is never run "
            f"unasked. If you trust it, pass --backbone {flag} (to `fit` and `finetune`, as "
            "--code), or in Python backbone=your_module."
        )
    else:
        net = zoo.call_factory(user_net) if isinstance(user_net, str) else copied(user_net)
    apply_weights(net.float().cpu(), read_weights(folder / _WEIGHTS_FILE), folder)
    return net


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
