"""The phrases that an image-text model chooses names from."""

import dataclasses
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import resources
from itertools import chain, islice, permutations
from pathlib import Path
from random import Random
from typing import Literal

import pydantic

from mcbm.data.text import MAX_NAME_LENGTH, read_text
from mcbm.errors import some
from mcbm.features.cells import COLOURS
from mcbm.fields import added
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold, tidy

Kind = Literal["plain", "look", "detail", "scene", "expert"]

RANDOM_WORDS = 200
MAX_PHRASES = 100_000
_DOMAINS = ("dermoscopy", "birds", "plants", "animals")
_COLOURS = ("black", "white", "grey", "brown", "yellow", "orange", "red", "pink", "blue", "green")
_SAME_COLOUR = {"gray": "grey", "silver": "grey", "golden": "yellow", "ginger": "rufous"}
_SAME_COLOUR |= dict.fromkeys(("cream", "tan", "beige"), "buff")
ANYTHING = ("", "colour", "color", "shape")
"""Things that name no part: "red colour" may be said of any region."""
_FOLDER = resources.files("mcbm.words") / "vocabularies"


@dataclass(frozen=True)
class Phrase:
    word: str
    thing: str = ""
    siblings: tuple[str, ...] = ()
    """The words, this one included, that could stand before `thing`."""
    kind: Kind = "plain"
    members: tuple[str, ...] = added(())
    """If it names a family: the other phrases, which each imply it."""
    field: str = added("")
    """If given, it is said only of photos that show one of this field's subjects."""

    @property
    def text(self) -> str:
        return f"{self.word} {self.thing}".strip()

    @property
    def colour(self) -> str | None:
        """The colour that its word names, if pixels can be counted for it."""
        word = _SAME_COLOUR.get(self.word.lower(), self.word.lower())
        return word if word in COLOURS else None


@dataclass(frozen=True)
class Vocabulary:
    phrases: list[Phrase]
    subject: str = "something"
    """What a photo shows, as in "a photo of a bird with ..."."""
    surface: str = ""
    caution: str = ""
    parts: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """Where each part lies on a sketch of the subject: x to the right, y down."""
    wider: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """Names for several parts together."""
    whole: str = ""
    """The name for all of the subject but its details."""
    field: str = added("")
    for_grounding: tuple[Phrase, ...] = added(())
    """What a grounded fit chooses from, if that is not `phrases`."""

    @property
    def has_sketch(self) -> bool:
        return bool(self.parts or self.whole)

    @property
    def grounded(self) -> list[Phrase]:
        return list(self.for_grounding or self.phrases)

    @property
    def texts(self) -> list[str]:
        return [phrase.text for phrase in self.phrases]

    def lookup(self, names: Iterable[str]) -> list[Phrase]:
        """Return the phrase for each name; one from elsewhere is contrasted as well as can be."""
        known = {fold(phrase.text): phrase for phrase in self.phrases}
        return [known.get(fold(name)) or _free_phrase(name) for name in names]

    def phrase_for(self, name: str) -> Phrase:
        """Return the phrase that a grounded fit scores for exactly this name."""
        (phrase,) = replace(self, phrases=self.grounded).lookup([name])
        return replace(phrase, field="") if phrase.text == name else _free_phrase(name)


@dataclass(frozen=True)
class _Group:
    words: tuple[str, ...] = ()
    things: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()
    kind: Kind = "plain"
    families: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    field: str = ""

    @property
    def size(self) -> int:
        return len(self.words) * max(len(self.things), 1) + len(self.phrases) + len(self.families)


@dataclass(frozen=True)
class _File:
    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    group: tuple[_Group, ...]
    matches: tuple[str, ...] = ()
    subject: str = ""
    surface: str = ""
    caution: str = ""
    common: bool = True
    parts: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    wider: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    whole: str = ""
    field: str = ""


@dataclass(frozen=True)
class General:
    """The general vocabulary. Its words are also the rivals of any other phrase."""

    group: tuple[_Group, ...]
    subjects: dict[str, tuple[str, ...]]
    """By field."""
    unknown: tuple[str, ...]
    """The subjects of no field."""

    @cached_property
    def phrases(self) -> list[Phrase]:
        return _expand(self.group)

    @cached_property
    def families(self) -> dict[str, tuple[str, ...]]:
        return {p.text: (p.text, *p.members) for p in self.phrases if p.members}

    @cached_property
    def words(self) -> list[str]:
        return list(dict.fromkeys(chain(*self.families.values())))

    @cached_property
    def fields(self) -> dict[str, set[str]]:
        by_field = {name: set(subjects) for name, subjects in self.subjects.items()}
        return by_field | {"everyday": set(chain(*by_field.values())) - by_field["drawings"]}


@cache
def general() -> General:
    text = (_FOLDER / "families.toml").read_text("utf-8")
    return pydantic.TypeAdapter(General).validate_python(tomllib.loads(text))


def load_vocabulary(domain: str | None, file: Path | None = None) -> Vocabulary:
    """Return the user's file, or the built-in vocabulary that fits the domain."""
    words = set(re.findall(r"\w+", fold(domain or "")))
    words |= {word.removesuffix("s") for word in words}
    fitting = (known for known in map(_built_in, _DOMAINS) if words.intersection(known.matches))
    base = next(fitting, _built_in("general"))
    subject = base.subject or domain or "something"
    wider: list[Phrase] = []
    if file is None:
        groups = base.group + (_built_in("common").group if base.common else ())
        phrases = _expand(groups, base.field)
        if base.common and not base.parts:
            own_words = _expand(base.group, base.field) if base.matches else []
            wider = list({p.text: p for p in [*own_words, *general().phrases]}.values())
    elif file.suffix.lower() == ".toml":
        parsed = _parse(read_text(file, 2**24), file)
        if (count := sum(group.size for group in parsed.group)) > MAX_PHRASES:
            raise _too_many(file, count)
        phrases, subject = _expand(parsed.group, parsed.field), parsed.subject or subject
        base = replace(
            parsed, surface=parsed.surface or base.surface, caution=parsed.caution or base.caution
        )
    else:
        lines, base = _plain_lines(file), replace(base, field="")
        if len(lines) > MAX_PHRASES:
            raise _too_many(file, len(lines))
        phrases = Vocabulary(_expand(base.group)).lookup(lines)
        phrases = [
            phrase if phrase.text == line and phrase.kind != "expert" else _free_phrase(line)
            for phrase, line in zip(phrases, lines, strict=True)
        ]
    unique = {fold(phrase.text): phrase for phrase in reversed(phrases)}
    if not unique:
        raise McbmError(f"{file} has 0 phrases. Give it 1 to {MAX_PHRASES:,}.")
    if long := [text for text in unique if len(text) > MAX_NAME_LENGTH]:
        raise McbmError(
            f"{file} has a phrase of over {MAX_NAME_LENGTH} characters ({long[0][:40]}...). "
            "Put one short phrase on each line."
        )
    if unknown := [part for part in chain(*base.wider.values()) if part not in base.parts]:
        raise McbmError(f"In {file}, [wider] names {unknown[0]!r}, which is not in [parts].")
    if unknown := sorted({p.field for p in phrases} - {"", *general().fields}):
        raise McbmError(f"In {file}, field is {unknown[0]!r}. Use {some(general().fields, 20)}.")
    rest = base.surface, base.caution, base.parts, base.wider, base.whole, base.field
    return Vocabulary(list(unique.values())[::-1], subject, *rest, tuple(wider))


def _too_many(file: Path, count: int) -> McbmError:
    return McbmError(f"{file} has {count:,} phrases, over the limit of {MAX_PHRASES:,}.")


def random_words(count: int, seed: int) -> list[str]:
    """Return names that mean nothing here: single words, and pairs once those run out."""
    words = (_FOLDER / "random_words.txt").read_text("utf-8").split()
    Random(seed).shuffle(words)
    pairs = [" ".join(pair) for pair in permutations(words, 2)] if count > len(words) else []
    Random(seed).shuffle(pairs)
    return list(islice(chain(words, pairs), count))


def bare(text: str) -> str:
    return re.sub(r"^(an?|the) ", "", fold(text))


def family(phrase: Phrase) -> tuple[str, ...]:
    """Return the phrases that count as this one: its own family, or a general one of its name."""
    if phrase.members:
        return phrase.text, *phrase.members
    name, known = bare(phrase.text), general().families
    forms = (name, f"{name}s", name.removesuffix("s"))
    return next((known[form] for form in forms if form in known), (phrase.text,))


def kinds_of(thing: str, phrases: Iterable[Phrase]) -> list[str]:
    """Return the texts, such as "ruffled petals", that name a kind of this thing."""
    return [text for phrase in phrases for text in family(phrase) if text.endswith(f" {thing}")]


def decoys(text: str) -> list[str]:
    """Return wrong phrases with the same noun, such as "knitted tail" for "forked tail".

    A noun alone needs none, since it has had to beat thousands of others. But a wrong phrase that
    ends in a right noun wins wherever that noun is.
    """
    words = (_FOLDER / "decoy_words.txt").read_text("utf-8").split()
    *qualifiers, noun = bare(text).split()
    return [decoy for word in words if qualifiers and (decoy := f"{word} {noun}") != text]


def _built_in(name: str) -> _File:
    return _parse((_FOLDER / f"{name}.toml").read_text("utf-8"), name)


def _parse(text: str, origin: object) -> _File:
    try:
        return pydantic.TypeAdapter(_File).validate_python(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise McbmError(f"The vocabulary {origin} is not valid TOML: {error}.") from None
    except pydantic.ValidationError as error:
        fault = error.errors()[-1]
        known = [*_File.__annotations__, *_Group.__annotations__]
        hint = nearest(str(fault["loc"][-1]), known) if "unexpected" in fault["type"] else ""
        where = ".".join(map(str, fault["loc"]))
        raise McbmError(f"The vocabulary {origin}, at {where}: {fault['msg']}.{hint}") from None


def _plain_lines(file: Path) -> list[str]:
    if file.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise McbmError(f"The vocabulary {file} must be text with a phrase on each line, or TOML.")
    # A spreadsheet pads a single column with separators, and quotes phrases with commas.
    lines = (tidy(line).strip(",; ") for line in read_text(file, 2**24).splitlines())
    lines = (re.sub(r'^"([^"]*)"$', r"\1", line).strip() for line in lines)
    return [line for line in lines if line and not line.startswith("#")]


def _expand(groups: Iterable[_Group], field: str = "") -> list[Phrase]:
    phrases = []
    for group in groups:
        words, whole = tuple(map(tidy, group.words)), tuple(map(tidy, group.phrases))
        expanded = [Phrase(w, tidy(thing), words) for thing in group.things or ("",) for w in words]
        expanded += [Phrase(text, "", whole) for text in whole]
        expanded += [Phrase(tidy(name), members=others) for name, others in group.families.items()]
        phrases += [replace(p, kind=group.kind, field=group.field or field) for p in expanded]
    return phrases


def _free_phrase(text: str) -> Phrase:
    """Contrast "<colour> <thing>" with the other colours, and the rest with no phrase at all."""
    word, _, thing = text.partition(" ")
    colour = word.lower().replace("gray", "grey")
    if colour not in _COLOURS or " " in thing:
        return Phrase(text)
    return Phrase(word, thing, tuple(word if c == colour else c for c in _COLOURS), "look")
