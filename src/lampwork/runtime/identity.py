"""Which compiler this is. Plans and machine code are only ever used by the one that made them."""

from __future__ import annotations

import hashlib
import os
from functools import cache

# Everything between a tensor graph and its machine code, and what calls that.
_COMPILER_SOURCES = ("ir", "passes", "schedule", "codegen/cpu", "runtime")


@cache
def compiler_digest(*more_sources: str) -> str:
    root, state = os.path.dirname(os.path.dirname(__file__)), hashlib.sha256()
    sources = (*_COMPILER_SOURCES, *more_sources)
    folders = (walked for source in sources for walked in os.walk(os.path.join(root, source)))
    paths = [os.path.join(folder, name) for folder, _, names in folders for name in names if name.endswith(".py")]
    for path in sorted([*paths, os.path.join(root, "blocks.py")]):
        with open(path, "rb") as file:
            state.update(file.read())
    return state.hexdigest()[:40]
