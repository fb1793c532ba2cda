"""The module that `lampwork.compile` returns for a module.

It is an instance of a subclass of the original's class, and shares the original's `__dict__`. So the two have the
same parameters, submodules, hooks and flags for good, and differ only in `forward`.
"""

from __future__ import annotations

import copy
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lampwork.frontend.compiled import CompiledFunction
from lampwork.frontend.request import Request

_ORIGINAL, _COMPILED, _FORWARD = _SLOTS = ("_lampwork_original", "_lampwork_compiled", "_lampwork_forward")
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def stand_in_for(module: torch.nn.Module, request: Request) -> torch.nn.Module:
    module = getattr(module, _ORIGINAL) if compiled_forward(module) else module
    stand_in: torch.nn.Module = object.__new__(_stand_in_class(type(module)))
    compiled = CompiledFunction(types.MethodType(forward_of, module), request, like=module.forward)
    for name, value in {
        "__dict__": module.__dict__,
        _ORIGINAL: module,
        _COMPILED: compiled,
        _FORWARD: compiled,
    }.items():
        object.__setattr__(stand_in, name, value)
    return stand_in


def compiled_forward(module: object) -> CompiledFunction | None:
    """A stand-in's compiled `forward`, whatever has been wrapped around it since. None for any other object."""
    return getattr(module, _COMPILED, None) if hasattr(type(module), _COMPILED) else None


def forward_of(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Looked up on each call, so that a `forward` replaced on the original is followed.
    return self.forward(*args, **kwargs)


class _Forward:
    """Keeps the stand-in's `forward` in a slot, since in the shared `__dict__` it would be the original's too."""

    def __init__(self, base: type[torch.nn.Module]) -> None:
        self.base = base

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.base.forward if instance is None else object.__getattribute__(instance, _FORWARD)

    def __set__(self, instance: object, forward: Callable[..., Any]) -> None:
        object.__setattr__(instance, _FORWARD, forward)

    def __delete__(self, instance: object) -> None:
        object.__setattr__(instance, _FORWARD, getattr(instance, _COMPILED))


def _stand_in_class(base: type[torch.nn.Module]) -> type:
    def parts(self: Any) -> tuple[torch.nn.Module, Request]:
        return getattr(self, _ORIGINAL), getattr(self, _COMPILED)._dispatcher.request

    def deep_copy(self: Any, memo: dict[int, Any]) -> torch.nn.Module:
        original, request = parts(self)
        return stand_in_for(copy.deepcopy(original, memo), request)

    def shallow_copy(self: Any) -> torch.nn.Module:
        original, request = parts(self)
        return stand_in_for(copy.copy(original), request)

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # `type(self)(...)` in the module's own methods, as in slicing a Sequential, means its class, not ours.
        return base(*args, **kwargs)

    members = {
        "__slots__": _SLOTS,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__new__": new,
        "__copy__": shallow_copy,
        "__deepcopy__": deep_copy,
        "__reduce_ex__": lambda self, protocol: (stand_in_for, parts(self)),
        "forward": _Forward(base),
    }
    if (known := _classes.get(id(base))) is None:
        known = _classes[id(base)] = types.new_class(
            base.__name__, (base,), exec_body=lambda body: body.update(members)
        )
    return known
