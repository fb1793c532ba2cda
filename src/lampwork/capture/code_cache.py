"""Keeps the bytecode of long generated functions. A model's guards have the same text for every shape and process."""

from __future__ import annotations

import hashlib
import importlib.util
import marshal
import types

from lampwork.runtime.cache import DiskCache

_WORTH_KEEPING = 10_000  # characters, which take Python about 4 ms


def compiled_code(text: str, file: str, mode: str) -> types.CodeType:
    if len(text) < _WORTH_KEEPING:
        return compile(text, file, mode)
    cache = DiskCache.default()
    key = hashlib.sha256(importlib.util.MAGIC_NUMBER + f"{file} {mode} {text}".encode()).hexdigest()[:40]
    if (entry := cache.get(key)) is None:
        cache.put(key, entry := marshal.dumps(compile(text, file, mode)))
    code: types.CodeType = marshal.loads(entry)
    return code
