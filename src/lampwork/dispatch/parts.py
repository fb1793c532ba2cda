"""Compiles what is reached through a compiled module without its `forward`: its methods and its submodules.

A method that takes tensors and runs straight through is compiled whole. A *driver*, such as `generate`, loops or calls
the module itself, so it runs in Python, and each submodule that it calls is compiled. Submodules stay the very objects
that the original has.
"""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lampwork import _torch
from lampwork.building.request import Request
from lampwork.capture.interpreter import attributes
from lampwork.capture.interpreter.machine import Interpreter
from lampwork.capture.interpreter.models import model
from lampwork.dispatch.capturing import NESTED_MODELS
from lampwork.dispatch.compiled import CompiledFunction
from lampwork.dispatch.generation import loops_of
from lampwork.dispatch.method_code import Usage, is_called_at_once, is_pytorchs, usage_of
from lampwork.runtime import forks

_DETOUR = _torch.MODULE_CALL_OVERRIDE
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_routing = forks.new_lock()


class Parts:
    """The compiled methods and submodules of one stand-in."""

    def __init__(self, module: torch.nn.Module, request: Request) -> None:
        self.module = module
        # What was demanded of `forward` wasn't demanded of these, and the ranges name its arguments.
        settings = request.settings  # the same object shares its frozen weights
        if settings.require_full_compilation:
            settings = dataclasses.replace(settings, require_full_compilation=False)
        self._request = dataclasses.replace(request, settings=settings, fullgraph=False, ranges={})
        self.may_compile = request.settings.on_miss in ("compile", "background")
        self.compiled: dict[tuple[Any, int], CompiledFunction] = {}  # by function, and the id of its module

    def whole(self, function: Any) -> CompiledFunction:
        if (known := self.compiled.get(key := (function, id(self.module)))) is None:
            made = CompiledFunction(types.MethodType(function, self.module), self._request)
            known = self.compiled.setdefault(key, made)
        return known

    def submodule(self, module: torch.nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        if type(module).__call__ is torch.nn.Module.__call__:
            call = _call_with_hooks  # the two are the same, so they share their versions
        if (known := self.compiled.get((call, id(module)))) is None:
            if next(module.parameters(), None) is None and next(module.buffers(), None) is None:
                return types.MethodType(call, module)  # as likely as not a single operator
            made = CompiledFunction(types.MethodType(call, module), self._request, like=module.forward)
            present = set(map(id, self.module.modules()))
            self.compiled = {key: kept for key, kept in [*self.compiled.items()] if key[1] in present}
            known = self.compiled.setdefault((call, id(module)), made)
        return known


def _call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self(*args, **kwargs)


def _call_with_hooks(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def methods_of(base: type) -> dict[str, Any]:
    """The members that a stand-in's class has in place of the user's methods."""
    names = {name for cls in base.__mro__ if not is_pytorchs(cls) for name in vars(cls)}
    names = {name for name in names if type(name) is str and name[:2] != "__" and not hasattr(torch.nn.Module, name)}
    lacks_forward = _member(base, "forward") is torch.nn.Module.forward
    if lacks_forward and _member(base, "__call__") is not torch.nn.Module.__call__:
        names.add("__call__")  # which some losses define in its place
    methods = {name: Method(base, name) for name in names if type(_member(base, name)) is types.FunctionType}
    return {**methods, **loops_of(base)}


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


class Method:
    """Looks the method up afresh each time, so that one replaced on the user's class is followed."""

    def __init__(self, base: type, name: str) -> None:
        self.base, self.name = base, name
        self._known: tuple[Any, Any] = None, None  # the user's function, and ours for it

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return getattr(self.base, self.name)
        if torch.compiler.is_dynamo_compiling():
            return getattr(instance._lampwork_original, self.name)
        function = _member(type(instance._lampwork_original), self.name)
        if type(function) is not types.FunctionType:
            return getattr(instance._lampwork_original, self.name)
        if vars(function).get("_torchdynamo_disable"):
            return types.MethodType(function, instance)
        theirs, ours = self._known
        if theirs is not function:
            self._known = _, ours = function, _compiling(function, self.name)
        return types.MethodType(ours, instance)


def _compiling(function: Any, name: str) -> Callable[..., Any]:
    usages: dict[type, Usage] = {}

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        parts: Parts | None = getattr(self, "_lampwork_parts", None)
        if parts is None or not parts.may_compile or torch.compiler.is_dynamo_compiling():
            return function(self, *args, **kwargs)
        module = parts.module
        usage = usages.get(type(module)) or usages.setdefault(type(module), usage_of(type(module), name))
        if name == "__call__" or (_runs_straight_through(usage, module) and _has_tensor((*args, *kwargs.values()))):
            result = parts.whole(function)(*args, **kwargs)
            return self if result is module else result
        if usage.passes_self or not usage.names.isdisjoint(module._modules):
            return _drive(parts, function, (self, *args), kwargs)
        return function(self, *args, **kwargs)

    method.__dict__.update(vars(function), __wrapped__=function)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(method, attribute, getattr(function, attribute))
    return method


def _runs_straight_through(usage: Usage, module: torch.nn.Module) -> bool:
    if usage.passes_self or "forward" in usage.names or "__call__" in usage.names:
        return False
    if usage.names.isdisjoint([*module._modules, *module._parameters, *module._buffers]):
        return False
    return all(any(isinstance(module._modules.get(name), _CONTAINERS) for name in loop) for loop in usage.loops)


def _has_tensor(values: Iterable[Any], depth: int = 2) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            return True
        is_nest = depth and isinstance(value, list | tuple | dict)
        if is_nest and _has_tensor(value.values() if isinstance(value, dict) else value, depth - 1):
            return True
    return False


# Drivers


class _Detour:
    """While any driver runs, each submodule's calls come here, by the hook that `Module.compile` uses."""

    __slots__ = ("module", "users")

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parts = None if torch.compiler.is_dynamo_compiling() else _driving()
        if parts is None or id(self.module) not in parts[1]:
            return self.module._call_impl(*args, **kwargs)
        return parts[0].submodule(self.module, _call_with_hooks)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # in a copy, as if it weren't there


def _drive(parts: Parts, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (outer := _driving()) is not None and outer[0] is parts:
        return function(*args, **kwargs)
    detours: dict[int, _Detour] = {}
    try:
        with _routing:
            for module in parts.module.modules():
                if module is not parts.module and not hasattr(type(module), "_lampwork_parts"):
                    found = vars(module).setdefault(_DETOUR, _Detour(module))
                    if type(found) is _Detour:
                        detours[id(module)], found.users = found, found.users + 1
        return _run_driver((parts, detours), function, args, kwargs)
    finally:
        with _routing:
            for detour in detours.values():
                detour.users -= 1
                if not detour.users and vars(detour.module).get(_DETOUR) is detour:
                    del detour.module.__dict__[_DETOUR]


def _run_driver(driving: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _driving() -> tuple[Parts, dict[int, _Detour]] | None:
    """The driver that this code belongs to. What a compiled function leaves to PyTorch belongs to none."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _run_driver.__code__:
        if _leaves_the_rest_to_pytorch(frame):
            return None
        frame = frame.f_back
    return None if frame is None else frame.f_locals["driving"]


# Submodules that are called on the spot


def as_reached(stand_in: Any, value: Any) -> Any:
    """What a stand-in's `__getattr__` gives: the value itself, unless it is a submodule that is about to be called."""
    if not isinstance(value, torch.nn.Module) or torch.compiler.is_dynamo_compiling():
        return value
    caller, parts = sys._getframe(1).f_back, stand_in._lampwork_parts
    is_taken = hasattr(type(value), "_lampwork_parts") or _DETOUR in vars(value)
    if caller is None or is_taken or not parts.may_compile or not is_called_at_once(caller.f_code, caller.f_lasti):
        return value
    return value if _is_within_compiled_call(caller) else parts.submodule(value, _call)


def _is_within_compiled_call(frame: types.FrameType | None) -> bool:
    while frame is not None and not _leaves_the_rest_to_pytorch(frame):
        frame = frame.f_back
    return frame is not None


def _leaves_the_rest_to_pytorch(frame: types.FrameType) -> bool:
    return frame.f_code is CompiledFunction.__call__.__code__ or frame.f_globals.get("__name__") == _torch.DISABLER


# Within a capture all of this is one program, so none of it is looked at.

model(as_reached, table=NESTED_MODELS)(lambda vm, _, stand_in, value, /: value)


@model(torch.nn.Module._wrapped_call_impl, table=NESTED_MODELS)
def _call_module(vm: Interpreter, method: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.tail_call(attributes.get(vm, module, "_call_impl"), args, kwargs)


@model(Method.__get__, table=NESTED_MODELS)
def _bind_method(vm: Interpreter, getter: Any, method: Method, instance: Any, owner: Any = None, /) -> Any:
    vm.accesses.pin(method)
    return attributes.bind(vm, vm.lookup(method.base, method.name), instance, method.base)
