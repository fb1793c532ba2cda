"""Lampwork compiles PyTorch programs. Each name is imported on first use, so `import lampwork` doesn't load torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lampwork.errors import CompilerError, GraphBreakError, LampworkError, LampworkWarning, MissError, SettingsError

if TYPE_CHECKING:
    from lampwork.frontend.api import compile, reset, versions
    from lampwork.frontend.backend import create_backend
    from lampwork.frontend.precompile import Example, precompile

_HOMES = {
    "Example": "lampwork.frontend.precompile",
    "compile": "lampwork.frontend.api",
    "create_backend": "lampwork.frontend.backend",
    "precompile": "lampwork.frontend.precompile",
    "reset": "lampwork.frontend.api",
    "versions": "lampwork.frontend.api",
}

__all__ = [
    "CompilerError",
    "Example",
    "GraphBreakError",
    "LampworkError",
    "LampworkWarning",
    "MissError",
    "SettingsError",
    "compile",
    "create_backend",
    "precompile",
    "reset",
    "versions",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lampwork' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
