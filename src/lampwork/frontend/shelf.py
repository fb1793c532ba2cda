"""The native versions of one callable, arranged so that finding one takes no longer when there are many."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lampwork.frontend.native import NativeVersion

_EXACT = (int, bool, str, type(None))
_FEW = 2  # trying this many is no slower than working out the key


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What a static version's guards fix of its arguments, as far as that can be had cheaply."""
    return tuple(
        [
            value.shape if type(value) is torch.Tensor and not value.is_nested else type(value) in _EXACT and value
            for value in (*args, *kwargs.values())
        ]
    )


class Shelf:
    """Never changed once made, as other threads may be reading it."""

    def __init__(self, versions: Iterable[NativeVersion] = ()) -> None:
        self.versions = tuple(versions)  # newest first
        self._symbolic = tuple(version for version in self.versions if version.record.dynamic)
        static = [version for version in self.versions if not version.record.dynamic]
        self._by_key = {key: (*[v for v in static if v.key == key], *self._symbolic) for key in {v.key for v in static}}
        self.few = (*static, *self._symbolic) if len(self.versions) <= _FEW else ()

    def candidates(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[NativeVersion, ...]:
        """The versions that might serve a call, static ones first."""
        return self._by_key.get(key_of(args, kwargs), self._symbolic)
