"""The front end's files."""

from __future__ import annotations

import importlib.util
from pathlib import Path

STATIC = Path(__file__).parent / "static"


def static_files() -> dict[str, Path]:
    """Our modules and style sheet, by their path under `static/`."""
    paths = sorted(path for path in STATIC.rglob("*") if path.suffix in (".js", ".css"))
    return {path.relative_to(STATIC).as_posix(): path for path in paths}


def plotly_bundle() -> Path:
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("The charts need the `plotly` package. Run `pip install plotly`.")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"
