"""The server's routes. Each calls the run, and does nothing else."""

import json
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, Response

from mcbm.report import scripts
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.database import StorageError
from mcbm.workbench.guard import UPLOAD_PATH
from mcbm.workbench.requests import Answer, CardQuery, LessonQuery, MapQuery, Order, PhotoQuery
from mcbm.workbench.run import OpenRun

_ASSETS = Path(__file__).parent / "assets"
_KEPT = {"Cache-Control": "private, max-age=86400"}  # A photo's address holds its hash.


def _json(content: Any, status: int = 200) -> Response:
    """Escapes all but ASCII, since a file's name need not be valid Unicode."""
    return Response(json.dumps(content, allow_nan=False), status, media_type="application/json")


def routes(run: OpenRun) -> FastAPI:
    app = FastAPI(openapi_url=None)
    modules = scripts.modules() | scripts.modules("workbench", _ASSETS)
    styles = [scripts.ASSETS / "report.css", _ASSETS / "workbench.css"]

    @app.exception_handler(McbmError)
    def refused(_: Request, error: McbmError) -> Response:
        return _json({"error": str(error)}, 400)

    @app.exception_handler(StorageError)
    def not_stored(_: Request, error: StorageError) -> Response:
        return _json({"error": str(error)}, 503)  # The page keeps its answers, and tries again.

    @app.exception_handler(OSError)
    def failed(_: Request, error: OSError) -> Response:
        return _json({"error": f"{brief(error)}. Check the disk and the permissions."}, 500)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> Response:
        faults = (f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return _json({"error": f"The request is malformed ({'; '.join(faults)})."}, 422)

    @app.get("/")
    def page() -> Response:
        return HTMLResponse(
            scripts.html_page(modules, "workbench/main.js", styles, lambda n, _: f"./scripts/{n}")
        )

    @app.get("/scripts/{name:path}")
    def script(name: str) -> Response:
        if name not in modules:
            return _json({"error": "There is no such script."}, 404)
        return FileResponse(modules[name], media_type="text/javascript")

    @app.get("/photos/{photo}")
    def picture(
        photo: int, large: bool = False, box: Annotated[list[float] | None, Query()] = None
    ) -> Response:
        content = run.picture(photo, large, box or [])
        return Response(content, media_type="image/jpeg", headers=_KEPT)

    @app.get("/report.html")
    def report() -> Response:
        run.catch_up()
        return Response(run.report_file().read_bytes(), media_type="text/html")

    @app.get("/model.onnx")
    def exported() -> Response:
        run.catch_up()
        if not run.exported().is_file():
            raise McbmError("The model has changed since it was exported. Export it again.")
        return FileResponse(run.exported(), filename="model.onnx")

    @app.get("/api/status")
    def status() -> Response:
        return _json(run.status())

    @app.get("/api/run")
    def summary() -> Response:
        return _json(run.summary())

    @app.get("/api/checked")
    def only_checked() -> Response:
        return _json(run.only_checked())

    @app.post("/api/photos")
    def photos(query: PhotoQuery) -> Response:
        return _json(run.photos(query))

    @app.get("/api/photos/{photo}")
    def one_photo(photo: int) -> Response:
        return _json(run.photo(photo))

    @app.post("/api/maps")
    def maps(query: MapQuery) -> Response:
        return _json(run.maps(query))

    @app.post(UPLOAD_PATH)
    def explain(
        file: Annotated[bytes, Body(media_type="application/octet-stream")] = b"",
    ) -> Response:
        return _json(run.explain(file))

    @app.post("/api/card")
    def card(query: CardQuery) -> Response:
        return _json(run.card(query))

    @app.post("/api/lineup")
    def lineup(query: CardQuery) -> Response:
        return _json(run.patches(query))

    @app.post("/api/questions")
    def questions(query: LessonQuery) -> Response:
        return _json(run.questions(query))

    @app.post("/api/lesson")
    def lesson(query: LessonQuery) -> Response:
        return _json(run.lesson(query))

    @app.post("/api/answers")
    def answer(given: Answer) -> Response:
        run.answer(given)
        return _json({})

    @app.post("/api/jobs")
    def submit(order: Order) -> Response:
        return _json({"id": run.submit(order)})

    return app
