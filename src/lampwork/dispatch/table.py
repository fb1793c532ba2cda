"""The native versions of one callable, arranged so that finding one takes no longer when there are many."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lampwork.dispatch.native import NativeVersion

_EXACT = (int, bool, str, type(None))
_CONTAINERS = (dict, list, tuple)
_FEW = 2  # trying this many is no slower than working out the key
_MOST_ELEMENTS = 16


class _Inner(tuple[Any, ...]):
    """The shapes in a container. Only a hint, as a call may have read none of those tensors."""


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What a static version's guards fix of its arguments, as far as that can be had cheaply."""
    return tuple(
        [
            value.shape if type(value) is torch.Tensor and not value.is_nested else _part_of_key(value)
            for value in (*args, *kwargs.values())
        ]
    )


def _part_of_key(value: Any) -> Any:
    cls = type(value)
    if cls in _CONTAINERS and len(value) <= _MOST_ELEMENTS:
        elements = value.values() if cls is dict else value
        return _Inner([item.shape for item in elements if type(item) is torch.Tensor and not item.is_nested])
    return cls in _EXACT and value


class VersionTable:
    """Never changed once made, as other threads may be reading it."""

    def __init__(self, versions: Iterable[NativeVersion] = ()) -> None:
        self.versions = tuple(versions)  # newest first
        symbolic = [version for version in self.versions if version.record.dynamic]
        static: dict[Any, list[NativeVersion]] = {}
        for version in self.versions:
            if not version.record.dynamic:
                static.setdefault(version.key, []).append(version)
        hinted = [version for key, group in static.items() if _Inner in map(type, key) for version in group]
        self._others = _in_order([], symbolic, hinted)
        self._by_key = {key: _in_order(group, symbolic, hinted) for key, group in static.items()}
        every_static = [version for group in static.values() for version in group]
        self.few = _in_order(every_static, symbolic) if len(self.versions) <= _FEW else ()

    def candidates(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[NativeVersion, ...]:
        """The versions that might serve a call, in the order in which to try them."""
        return self._by_key.get(key_of(args, kwargs), self._others)

    def nearest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NativeVersion:
        """The newest of the versions whose arguments were most like these. Its failed guard says the most."""
        key = key_of(args, kwargs)

        def likeness(version: NativeVersion) -> tuple[bool, int]:
            return len(version.key) == len(key), sum(old == new for old, new in zip(version.key, key))

        return max(self.versions, key=likeness)


def _in_order(
    static: list[NativeVersion], symbolic: list[NativeVersion], others: Iterable[NativeVersion] = ()
) -> tuple[NativeVersion, ...]:
    """A static version is the fastest, but isn't worth building for a call that a symbolic one can serve."""
    versions = dict.fromkeys([*(version for version in static if version.is_built), *symbolic, *static, *others])
    return tuple(sorted(versions, key=lambda version: version.setback))
