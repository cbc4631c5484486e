"""Who may talk to the server, and how much they may send."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_PATH = "/api/explain"
_MOST_UPLOADED, _MOST_SENT = 32 * 2**20, 2**20  # bytes of a photo, and of any other request
_COOKIE = "mcbm"
_HOSTS = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Lets in requests with the token, or with the cookie that the token sets.

    `launch` is a second token that works once. It opens the browser, whose command line other
    users of the machine can read.

    Browsers send a host's cookies to all of its ports. So the page lives under a secret path, and
    the cookie goes only with requests for that path.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.token, self.launch, self._secret = (secrets.token_urlsafe(32) for _ in range(3))
        self._tokens = {self.token, self.launch}
        self._path = f"/{secrets.token_urlsafe(12)}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        local = _is_local(request)
        by_token = local and self._has_token(request)
        inside = local and scope["path"].startswith(self._path) and self._has_cookie(request)
        if not (by_token or inside):
            text = "Open the address that `mcbm workbench` printed, with its token."
            return await PlainTextResponse(text, 403, _HEADERS)(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if by_token:
                    cookie = (
                        f"{_COOKIE}={self._secret}; HttpOnly; SameSite=Strict; Path={self._path}"
                    )
                    headers.append("Set-Cookie", cookie)
            await send(message)

        if by_token:
            return await RedirectResponse(self._path, 303)(scope, receive, send_with_headers)
        scope = {**scope, "path": scope["path"].removeprefix(self._path[:-1])}
        await (_too_large(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _has_token(self, request: Request) -> bool:
        given = request.query_params.get("token", "")
        known = any(_same(given, token) for token in self._tokens)
        if known and given == self.launch:
            self._tokens.remove(given)
        return known

    def _has_cookie(self, request: Request) -> bool:
        """Check the cookie, and that the request is not from a page on another port."""
        own_page = request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        return own_page and _same(request.cookies.get(_COOKIE, ""), self._secret)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_local(request: Request) -> bool:
    """Say whether the host and origin are local. Any port will do, since a tunnel has its own."""
    host = request.headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    return name in _HOSTS and request.headers.get("origin", f"http://{host}") == f"http://{host}"


def _too_large(request: Request) -> Response | None:
    """Refuse a long request by its stated length, beyond which the HTTP server does not read."""
    if "transfer-encoding" in request.headers:
        return JSONResponse({"error": "A request must state its length."}, 411)
    most = _MOST_UPLOADED if request.scope["path"] == UPLOAD_PATH else _MOST_SENT
    if int(request.headers.get("content-length", 0)) > most:
        return JSONResponse({"error": f"That is over the limit of {most // 2**20} MB."}, 413)
    return None
