"""Settings from presets, TOML files and keywords, checked."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from mcbm.config import Settings
from mcbm.data.text import read_text
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold

T = TypeVar("T")


def _paper(backbone: str | None, domain: str, width: int, rate: float, penalty: float) -> dict:
    sae = {"width": width, "learning_rate": rate, "penalty": penalty}
    sae |= {"epochs": 1000, "patience": 50, "normalise": False, "focus": 0}
    return {"backbone": backbone, "domain": domain, "sae": sae, "grounding": "off"}


# Table 3 of the paper. Its ISIC backbone is a ResNet-50 trained by the authors: add --weights.
PRESETS = {
    "paper-cub": _paper("pytorchcv:resnet18_cub", "bird species", 512, 1e-4, 2e-3),
    "paper-isic": _paper("torchvision:resnet50", "skin lesions", 512, 1e-4, 5e-4),
    "paper-imagenet": _paper("torchvision:resnet50", "everyday objects", 8192, 1e-3, 1e-3),
}


def resolve(
    kind: type[T],
    given: Mapping[str, Any],
    config: str | Path | None = None,
    preset: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> T:
    """Build settings. What is given outranks the file, then the preset, then `defaults`."""
    values: dict[str, Any] = {}
    for source in (defaults or {}, asked_for(kind, given, config, preset)):
        _merge(values, source, kind)
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        raise McbmError(
            f"The setting {name} cannot be {first['input']!r}: {first['msg']}."
        ) from None


def asked_for(
    kind: type, given: Mapping[str, Any], config: str | Path | None, preset: str | None
) -> dict[str, Any]:
    from_file = _read_toml(Path(config)) if config else {}
    in_file = from_file.pop("preset", None)
    preset = preset or in_file
    if preset is not None and preset not in list(PRESETS):
        raise McbmError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    values: dict[str, Any] = {}
    for source in (PRESETS[preset] if preset else {}, from_file, given):
        _merge(values, source, kind)
    return values


@dataclasses.dataclass(frozen=True)
class Inherited:
    """The settings that a fit takes from its run, since the command does not give them."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    unpicked: frozenset[str] = frozenset()
    """The remote models among them. A file's word is not enough to send photos anywhere."""

    @classmethod
    def of(cls, kept: Mapping[str, Any], asked: Mapping[str, Any], module: bool) -> "Inherited":
        """Another backbone, or a named remote model, comes without the old one's settings."""
        left_out = {"device", "ray", "code"}
        left_out |= {name for name, value in asked.items() if not isinstance(value, dict)}
        if module or ("backbone" in asked and asked["backbone"] != kept.get("backbone")):
            left_out |= {"backbone", "weights", "layer", "preprocess", "classes", "probe"}
        if _remote(asked):
            left_out |= {"base_url", "llm"}
        usual = as_json(Settings())
        values = {
            n: stored for n, stored in kept.items() if n not in left_out and stored != usual.get(n)
        }
        return cls(values, frozenset(_remote(values) - _remote(asked)))


def _remote(values: Mapping[str, Any]) -> set[str]:
    inner = (
        text for value in values.values() if isinstance(value, dict) for text in value.values()
    )
    return {
        text_list
        for text_list in (*values.values(), *inner)
        if str(text_list).startswith("openai:")
    }


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit=2**20))
    except tomllib.TOMLDecodeError as error:
        raise McbmError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, and a path with "
            "backslashes needs 'single' ones."
        ) from None


def _merge(values: dict[str, Any], source: Mapping[str, Any], kind: Any, prefix: str = "") -> None:
    fields = {field.name: field.type for field in dataclasses.fields(kind)}
    for spelling, value in source.items():
        name = fold(spelling.replace("-", " ")).replace(" ", "_")
        if name not in fields:
            known = [prefix + item for item in _names(kind)]
            raise McbmError(
                f"Unknown setting {prefix + spelling!r}.{nearest(prefix + name, known)}"
            )
        if dataclasses.is_dataclass(fields[name]) and isinstance(value, Mapping):
            _merge(values.setdefault(name, {}), value, fields[name], f"{prefix}{name}.")
        else:
            values[name] = value


def _names(kind: Any) -> list[str]:
    names = []
    for field in dataclasses.fields(kind):
        inner = _names(field.type) if dataclasses.is_dataclass(field.type) else []
        names += [field.name, *(f"{field.name}.{name}" for name in inner)]
    return names


def as_json(settings: object) -> dict[str, Any]:
    return pydantic.TypeAdapter(type(settings)).dump_python(settings, mode="json")
