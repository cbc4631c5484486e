"""Running Python in a network namespace that has loopback alone.

Ray's start-up can ask cloud metadata addresses, so tests and benchmarks start it nowhere else.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

MISSING = "Ray is started only in a network namespace, and `unshare -rn` cannot make one here"
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


def is_inside():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_available():
    try:
        return run("-c", "pass").returncode == 0
    except FileNotFoundError:
        return False


def run(*arguments):
    """Run Python with these arguments in a new namespace, from the repository's root."""
    command = ["unshare", "-rn", sys.executable, "-m", __name__, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


if __name__ == "__main__":
    if not is_inside():
        sys.exit("The namespace has another interface than loopback.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
