"""The `mcbm` command: parsing and printing only. Nothing here imports torch until it must."""

import atexit
import ctypes
import gc
import io
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import CycloptsError

from mcbm.cli import building, cache, editing, inspecting, shipping, using, workbench  # noqa: F401  (the commands)
from mcbm.cli.app import app
from mcbm.runtime.errors import McbmError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is ours. Importing torch makes objects that never die.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    editing.opened.clear()
    try:
        status = app(
            arguments, exit_on_error=False, print_error=False, result_action="return_value"
        )
        print(end="", flush=True)  # A closed stdout must show now, while it can still be reported.
        return status or 0
    except CycloptsError as error:
        plain = re.sub(r"(?s)\d+ validation errors? for .*?\n +(.*?) \[type=.*", r"\1.", str(error))
        return _fail(error, f"{plain} See --help.", 2)
    except McbmError as error:
        return _fail(error, str(error), 1)
    except BrokenPipeError as error:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail(error, None, 141)
    except OSError as error:
        return _fail(
            error, f"{error}. Check the disk's free space and the permissions, and run it again.", 1
        )
    except KeyboardInterrupt as error:
        return _fail(
            error, "Interrupted. The same command goes on from the last finished step.", 130
        )


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the system, and then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 256 << 20)


def _fail(error: BaseException, message: str | None, status: int) -> int:
    """Print the message, and whether the command's edits were made."""
    lines = [message and f"error: {message}", *getattr(error, "__notes__", ())]
    with suppress(McbmError):
        lines += [run._untold() for run in editing.opened]
    print(*filter(None, lines), sep="\n", end="\n" * any(lines), file=sys.stderr)
    return status
