"""`mcbm workbench`"""

import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from mcbm.cli.app import Device, Flag, OwnCode, app

Port = Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))]


@app.command(sort_key=2)
def workbench(
    run: Path,
    /,
    *,
    port: Port = None,
    no_browser: Flag = False,
    backbone: OwnCode = None,
    device: Device = "auto",
) -> None:
    """See what a model has learned, and correct it, in the browser. Ctrl-C stops the server.

    Args:
        run: The run folder.
        port: The port on 127.0.0.1. Default: 8741, or any free one if that is taken.
        no_browser: Only print the address, as on a remote machine.
    """
    from mcbm.workbench.server import Server

    with suppress(KeyboardInterrupt), Server(run, port, backbone, device) as server:
        print(server.address, flush=True)
        print("Open this address, and keep it to yourself. Ctrl-C stops it.", file=sys.stderr)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[server.launch], daemon=True).start()
        server.serve()
