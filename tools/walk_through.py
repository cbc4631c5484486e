"""Run the manual's walk-throughs, and write their real output and pictures into them.

python -m tools.walk_through docs/ship.md
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(sh|python)\n(.*?)```\n(\n```text\n.*?```\n)?", re.DOTALL)
"""Commands or code, and the output if the page shows it."""
_COMMANDS = f"""set -e
mcbm() {{ '{sys.executable}' -m mcbm "$@"; }}
mcbm-runtime() {{ '{sys.executable}' -m mcbm.runtime "$@"; }}
"""


def run_block(language, code, folder):
    """Return what it prints. A workbench is stopped once it has given its address."""
    if code.startswith("mcbm workbench"):
        call = [sys.executable, "-m", *code.split(), "--no-browser", "--port=0"]
        with subprocess.Popen(call, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            address = server.stdout.readline()
            server.terminate()
        assert address.startswith("http://127.0.0.1:"), address
        return ""
    call = ["bash", "-c", _COMMANDS + code] if language == "sh" else [sys.executable, "-c", code]
    environment = os.environ | {"COLUMNS": "100"}
    done = subprocess.run(call, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
    return done.stdout.replace(f"{folder.resolve()}{os.sep}", "")


def run_page(page, folder):
    """Run its blocks in order, in `folder`. Return the page with the output that they gave."""

    def with_output(block):
        language, code, shown = block.groups()
        output = run_block(language, code, folder)
        return f"```{language}\n{code}```\n" + f"\n```text\n{output.rstrip()}\n```\n" * bool(shown)

    return BLOCK.sub(with_output, page.read_text())


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(os.environ.get("MCBM_WORK", temporary), page.stem)
            folder.mkdir(parents=True)
            page.write_text(text := run_page(page, folder))
            for name in re.findall(r"\]\(pictures/(.+?)\)", text):
                if (folder / name).exists():
                    shutil.copy(folder / name, page.parent / "pictures" / name)
