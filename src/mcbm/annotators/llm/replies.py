"""Finding the answer in a language model's reply, however it is wrapped."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mcbm.data.tables import truth
from mcbm.data.text import MAX_NAME_LENGTH
from mcbm.runtime.names import tidy

MOST_NAMES = 5
_REFUSAL = re.compile(r"\b(sorry|cannot|can['\u2019]?t|unable|as an ai)\b", re.IGNORECASE)
_FENCED = re.compile(r"```(?:\w*[ \t]*\n|json\b)?(.*?)(?:```|$)", re.DOTALL)
_ANSWER_KEYS = ("names", "name", "answers", "answer", "concept", "feature", "label", "part")
_MARKED = re.compile(r'\*\*(.+?)\*\*|"(.+?)"|\u201c(.+?)\u201d|`(.+?)`|(?<!\w)\'(.+?)\'(?!\w)')
_LEAD_IN = re.compile(
    r"(the|this|these|that|it|they|there|all|each|my|i)\b[^,.]*?"
    r"(\b(is|are|be|shows?|see|responds to|call it)|'s)\s+((an?|the)\s+)?",
    re.IGNORECASE,
)
_SENTENCE = re.compile(
    r"(?<!that )(?<!which )\b(is|are|was|were|be|has|have|shows?|seems?|appears?|responds)\b"
    r"|\b(i|it|they|because)\b(?!-)|[.!?]\s+\w\w+\s|^(sure|certainly|okay|ok|of course)\b",
    re.IGNORECASE,
)


class BadReplyError(ValueError):
    """A reply that does not answer the question. Its text is the kind of fault."""


def _bare(reply: str) -> str:
    """Drop the model's thoughts, and all that lies outside a code fence."""
    reply = reply.rpartition("</think>")[2]
    return ("\n".join(_FENCED.findall(reply)).strip() or reply).strip()


def _json_values(reply: str) -> Iterator[Any]:
    at = 0
    while start := re.compile(r"[\[{]").search(reply, at):
        try:
            value, at = json.JSONDecoder().raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            return
        yield value


def _unwrapped(value: Any) -> Any:
    while isinstance(value, dict):
        keys = [k for k in _ANSWER_KEYS if k in value] or [*value][: len(value) == 1]
        if not keys:
            break
        value = value[keys[0]]
    return value


def json_in(reply: str) -> Any:
    """Return the JSON in a reply, without the objects around it; None if it has none."""
    values = list(_json_values(reply))
    keyed = [value for value in values if any(f'"{k}":' in json.dumps(value) for k in _ANSWER_KEYS)]
    answers = list(map(_unwrapped, keyed or values))
    if any(answer != answers[0] for answer in answers):
        raise BadReplyError("malformed")
    return answers[0] if answers else None


def _phrase(text: str) -> str:
    """Return what a sentence gives as the name, or the text's first line."""
    lines = [line for line in text.splitlines() if line.strip()] or [""]
    line = next((line for line in lines if not line.rstrip("* ").endswith(":")), "")
    line = re.sub(r"^\s*([-*#>]+|\d[.)])\s+", "", line)
    line = re.split(r":\**\s+", line)[-1]
    if not _SENTENCE.search(line):
        return line
    if re.search(r"\b(not|no|or)\b|n['\u2019]t", line):
        raise BadReplyError("malformed")
    if len(marked := _MARKED.findall(line)) == 1:
        return "".join(marked[0])
    lead_in = _LEAD_IN.match(line)
    if not lead_in or _SENTENCE.search(rest := line[lead_in.end() :]):
        raise BadReplyError("malformed")
    return rest


def read_name(reply: str) -> str:
    inside = json_in(reply := _bare(reply))
    inside = _unwrapped(inside[0]) if isinstance(inside, list) and len(inside) == 1 else inside
    text = inside if isinstance(inside, str) else reply
    if _REFUSAL.search(text.partition("\n")[0]):
        raise BadReplyError("refused")
    name = tidy("".join(filter(str.isprintable, _phrase(text)))).strip("\"'`*.!\u201c\u201d ")
    wrapped = re.search(r'[{}`]|^\[|\["', name)
    if not re.search(r"[^\W\d]", name) or wrapped or len(name) > MAX_NAME_LENGTH:
        raise BadReplyError("malformed")
    return name[0].lower() + name[1:] if name[1:].islower() else name


def read_names(reply: str) -> list[str]:
    """Return the names in a reply: JSON, or the single plain name that a small model gives."""
    names = json_in(_bare(reply))
    if not isinstance(names, list):
        return [read_name(reply)]
    names = list(map(_unwrapped, names))
    if not all(isinstance(name, str) for name in names):
        raise BadReplyError("malformed")
    return [read_name(name) for name in names[:MOST_NAMES] if name.strip()]


def read_answers(reply: str, count: int) -> list[bool]:
    reply = _bare(reply)
    values = json_in(reply)
    if values is None and _REFUSAL.search(reply):
        raise BadReplyError("refused")
    if isinstance(values, dict):
        values = [values.get(str(number + 1)) for number in range(len(values))]
    elif count == 1 and not isinstance(values, list):
        values = re.findall(r"\w+", reply if values is None else str(values))[:1]
    if not isinstance(values, list):
        raise BadReplyError("malformed")
    answers = [answer for value in values if (answer := truth(str(value))) is not None]
    if len(answers) != len(values) or not values:
        raise BadReplyError("malformed")
    if len(answers) != count:
        raise BadReplyError("wrong count")
    return answers
