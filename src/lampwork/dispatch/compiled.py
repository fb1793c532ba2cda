"""The callable that `lampwork.compile` returns for a function."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin

from lampwork.building.request import Request
from lampwork.capture.interpreter import attributes
from lampwork.capture.interpreter.machine import Interpreter
from lampwork.capture.interpreter.models import model
from lampwork.dispatch.capturing import NESTED_MODELS
from lampwork.dispatch.dispatcher import Dispatcher
from lampwork.dispatch.forwarding import class_forward_of as class_forward_of  # stored pickles name it here
from lampwork.dispatch.forwarding import signed_as

alive: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


class CompiledFunction:
    """Calls like the function it wraps. A copy or an unpickled one compiles afresh, from the disk cache."""

    # Slots keep our state out of `__dict__`, which `functools.wraps` copies to other wrappers.
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_function")

    def __init__(self, function: Callable[..., Any], request: Request, like: object = None) -> None:
        self._function = function
        like = like or signed_as(function)
        self._dispatcher = Dispatcher(function, request, like)
        functools.update_wrapper(self, like, updated=())  # type: ignore[arg-type]
        alive.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return self._dispatcher.call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._function, types.FunctionType | CompiledFunction)
        return types.MethodType(self, instance) if binds else self

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads it, for the name and line of a module's `forward`."""
        code: types.CodeType = vars(self)["__wrapped__"].__code__
        return code

    def __repr__(self) -> str:
        return f"<lampwork.compile of {self._function!r}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        twin = memo[id(self)] = object.__new__(CompiledFunction)
        CompiledFunction.__init__(twin, copy.deepcopy(self._function, memo), self._dispatcher.request)
        return twin

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), home) is self:
            return name  # used as a decorator, so the name no longer leads to the function inside
        function = self._function
        # By name, a method would come back as this very object, when that has replaced it on its instance.
        parts = (function.__func__, function.__self__) if isinstance(function, types.MethodType) else (function,)
        return object.__new__, (CompiledFunction,), (parts, self._dispatcher.request)

    def __setstate__(self, state: tuple[tuple[Any, ...], Request]) -> None:
        parts, request = state
        CompiledFunction.__init__(self, types.MethodType(*parts) if len(parts) == 2 else parts[0], request)


@model(CompiledFunction.__call__, table=NESTED_MODELS)
def _inline(vm: Interpreter, method: Any, compiled: CompiledFunction, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function that is called in another's capture becomes part of that one's program."""
    return vm.tail_call(attributes.get(vm, compiled, "_function"), args, kwargs)


@model(LazyModuleMixin._infer_parameters, table=NESTED_MODELS)
def _initialise(vm: Interpreter, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    vm.give_up("it initialises a lazy module", may_pass=True)
    return method(*args, **kwargs)
