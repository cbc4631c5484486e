"""Users' text files, and the comparison of the names in them."""

from pathlib import Path

import webencodings

from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import tidy

MAX_TEXT_BYTES = 512 * 2**20
MAX_NAME_LENGTH = 200


def check_size(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    if not path.is_file():
        raise McbmError(f"The file {path} does not exist. Check the path.")
    if path.stat().st_size > limit:
        raise McbmError(f"{path} is over the limit of {limit >> 20} MB for a file of its kind.")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, or UTF-16 with a byte order mark."""
    check_size(path, limit)
    try:
        return str(webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise McbmError(
            f"{path} is not UTF-8 text (line {line}). Save it as UTF-8; in Excel, as 'CSV UTF-8'."
        ) from None


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> list[str]:
    """Return the lines that are not blank, tidied."""
    return [text for line in read_text(path, limit).splitlines() if (text := tidy(line))]
