"""The HTML page around the views. The scripts are ES modules that an import map ties together."""

import base64
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

ASSETS = Path(__file__).parent / "assets"
_LIBRARIES = {"preact": "preact.js", "preact/hooks": "preact-hooks.js", "htm": "htm.js"}


def modules(prefix: str = "report", folder: Path = ASSETS) -> dict[str, Path]:
    """Return the libraries and a folder's scripts, by the names under which they are imported."""
    libraries = {name: ASSETS / "vendor" / file for name, file in _LIBRARIES.items()}
    return libraries | {f"{prefix}/{path.name}": path for path in sorted(folder.glob("*.js"))}


def embedded(name: str, path: Path) -> str:
    return f"data:text/javascript;base64,{base64.b64encode(path.read_bytes()).decode()}"


def html_page(
    scripts: dict[str, Path],
    main: str,
    styles: list[Path],
    address: Callable[[str, Path], str] = embedded,
    data: dict[str, Any] | None = None,
) -> str:
    """Return a page that starts the module `main`. One that has its `data` can send nothing."""
    imports = json.dumps({"imports": {name: address(name, path) for name, path in scripts.items()}})
    start = f"import {json.dumps(main)};"
    source = "data:" if data else "'self'"
    policy = (
        f"default-src 'none'; script-src {source} {_hash(imports)} {_hash(start)}; "
        f"img-src data: {source}; connect-src {source}; "
        "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    )
    return template("page.html").render(
        policy=policy,
        style="\n".join(path.read_text(encoding="utf-8") for path in styles),
        licences=[path.read_text(encoding="utf-8") for path in sorted(ASSETS.glob("*/*.LICENSE"))],
        imports=imports,
        start=start,
        data=data and _as_script(data),
    )


def static_page(name: str, **data: Any) -> str:
    """Return a page that has the report's look, and no script."""
    return template(name).render(style=(ASSETS / "report.css").read_text("utf-8"), **data)


def template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    return pages.get_template(name)


def _as_script(data: dict[str, Any]) -> str:
    return jinja2.utils.htmlsafe_json_dumps(data, separators=(",", ":"), allow_nan=False)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
