"""The workbench's server, on 127.0.0.1."""

import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import uvicorn

from mcbm.runtime.errors import McbmError
from mcbm.workbench.guard import Guard
from mcbm.workbench.routes import routes
from mcbm.workbench.run import OpenRun

_HOST, _USUAL_PORT = "127.0.0.1", 8741


class Server:
    """Listens from the start, and answers during `serve`. Use it in a `with` block."""

    def __init__(
        self, run: Path, port: int | None = None, backbone: str | None = None, device: str = "auto"
    ) -> None:
        with ExitStack() as stack:
            self._socket = stack.enter_context(_listen(port))
            opened = stack.enter_context(OpenRun(run, backbone=backbone, device=device).working())
            self._open = stack.pop_all()
        port = self._socket.getsockname()[1]
        guard = Guard(routes(opened))
        self.address, self.launch = (
            f"http://{_HOST}:{port}/?token={token}" for token in (guard.token, guard.launch)
        )
        config = uvicorn.Config(
            guard,
            log_level="warning",
            access_log=False,  # It would hold the token.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(McbmError):
            return _listen(_USUAL_PORT)
    try:
        listening = socket.create_server((_HOST, port or 0))
    except OSError as error:
        raise McbmError(f"Port {port} cannot be used: {error.strerror}. Give another.") from error
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
