"""The logs that `LAMPWORK_LOGS` switches on. Each is the standard logger `lampwork.<name>`, at level INFO."""

from __future__ import annotations

import logging
import os
import warnings

from lampwork.errors import LampworkWarning
from lampwork.settings import unknown

NAMES = ("recompiles", "graph_breaks", "graph", "kernels")
_SHARED_WITH_TORCH = ("recompiles", "graph_breaks")

recompiles = logging.getLogger("lampwork.recompiles")
graph_breaks = logging.getLogger("lampwork.graph_breaks")


def configure() -> None:
    """Sends the logs that the environment asks for to standard error. Calling it again changes nothing."""
    wanted = _listed("LAMPWORK_LOGS") + [name for name in _listed("TORCH_LOGS") if name in _SHARED_WITH_TORCH]
    for name in wanted:
        if name not in NAMES:
            warnings.warn(f"LAMPWORK_LOGS: {unknown('log', name, NAMES)}", LampworkWarning, stacklevel=2)
            continue
        logger = logging.getLogger(f"lampwork.{name}")
        if not logger.handlers:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False


def _listed(variable: str) -> list[str]:
    return [name.strip().lstrip("+") for name in os.environ.get(variable, "").split(",") if name.strip()]
