"""Which Triton there is, found without importing it: only workers and the interpreter need to."""

from __future__ import annotations

import importlib.util
import os
import re
from functools import cache
from pathlib import Path

_OLDEST = (3, 6)


@cache
def triton_version() -> str | None:
    try:
        spec = importlib.util.find_spec("triton")
        text = Path(spec.origin).read_text() if spec and spec.origin else ""
    except (ImportError, OSError, ValueError):
        return None
    found = re.search(r"""^__version__\s*=\s*["'](\d+\.\d+[^"']*)""", text, re.MULTILINE)
    return found[1] if found else None


def triton_problem() -> str | None:
    needed = ".".join(map(str, _OLDEST))
    if (version := triton_version()) is None:
        return f"Triton is not installed (install Lampwork's gpu extra, or triton>={needed})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return f"Triton {version} is older than {needed}"
    return None


def interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
