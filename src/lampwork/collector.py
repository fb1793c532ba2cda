"""Keeps Python's cycle collector from walking the whole heap while we import, capture or compile.

Those make some hundred thousand objects, which sets off a full collection. With transformers loaded that takes 0.4 s,
as long as all the rest of a start from the cache, and finds next to nothing.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 1_000_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """The setting is the process's, so if scopes overlap, or someone else sets it meanwhile, the first one decides."""
    before = gc.get_threshold()
    if not 0 < before[0] < _YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(before[0])
