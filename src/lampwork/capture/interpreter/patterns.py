"""The tests of a `match` statement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import attributes
from lampwork.capture.interpreter.sources import MISSING

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter

_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22  # type flags


def is_sequence(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _SEQUENCE)


def is_mapping(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _MAPPING)


def match_keys(vm: Interpreter, subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    get, absent, values = attributes.get(vm, subject, "get"), object(), []
    for key in keys:
        values.append(vm.call(get, (key, absent)))
        if values[-1] is absent:
            return None
    return tuple(values)


def match_class(vm: Interpreter, count: int, subject: Any, cls: Any, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not vm.call(isinstance, (subject, cls)):
        return None
    positional = attributes.find(vm, cls, "__match_args__") if count else ()
    values = []
    if positional is MISSING and cls.__flags__ & _MATCHES_ITSELF and count == 1:
        values, positional = [subject], ()
    elif positional is MISSING or len(positional) < count:
        allowed = int(bool(cls.__flags__ & _MATCHES_ITSELF)) if positional is MISSING else len(positional)
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({count} given)")
    for name in (*positional[:count], *names):
        values.append(attributes.find(vm, subject, name))
        if values[-1] is MISSING:
            return None
    return tuple(values)
