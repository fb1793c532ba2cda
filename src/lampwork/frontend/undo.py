"""Puts back what calls of a model change, so that it can be run for a report and left as it was."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lampwork.drawing import default_generators

_MOST_OBJECTS = 200_000  # past this many, what a model refers to is data, not its state
_NOT_STATE = frozenset({"lampwork", "torch", "numpy", *sys.stdlib_module_names})


class Snapshot:
    """Of the containers and attributes that the roots lead to, of gradients, and of the random generators."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        self._contents: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.modules: list[torch.nn.Module] = []
        seen: dict[int, object] = {id(sys.modules): None}
        pending = collections.deque([*roots, *default_generators()])
        while pending and len(seen) < _MOST_OBJECTS:
            if id(thing := pending.popleft()) not in seen:
                seen[id(thing)] = thing
                pending += self._take(thing)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient
        with torch.inference_mode():
            # Through `.data`, so that a graph which awaits its backward pass sees no further write.
            for tensor, contents in reversed(self._contents):
                tensor.data.copy_(contents)

    @contextlib.contextmanager
    def finding_writes(self) -> Iterator[None]:
        """Copies each older tensor that is written inside, so that no other needs copying. Nothing compiles there."""
        # Dynamo would give up for good on a function that it met under a dispatch mode.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
        with eager, _Writes(self._keep):
            yield

    def _keep(self, tensor: torch.Tensor) -> None:
        # An alias, as the tensor itself may yet be resized or pointed elsewhere.
        self._contents.append((tensor.detach(), tensor.detach().clone()))

    def _take(self, thing: Any) -> Iterable[object]:
        """Notes how to restore the object, and gives those that it holds."""
        if isinstance(thing, torch.Tensor):
            if thing.is_leaf or thing.retains_grad:
                self._gradients.append((thing, thing.grad))
            if _storage(thing) is not None:
                self._undo.append(functools.partial(_point_back, thing, thing.detach()))
            return ()
        if isinstance(thing, torch.Generator):
            self._undo.append(functools.partial(thing.set_state, thing.get_state()))
            return ()
        if isinstance(thing, dict | list | set | collections.deque):
            base: Any = next(c for c in _CONTAINERS if isinstance(thing, c))
            self._undo.append(functools.partial(_refill, thing, base, held := _items(thing, base)))
            return held
        if isinstance(thing, tuple):
            return thing
        if isinstance(thing, types.CellType):
            with contextlib.suppress(ValueError):  # if it is empty
                self._undo.append(functools.partial(setattr, thing, "cell_contents", thing.cell_contents))
                return (thing.cell_contents,)
        if isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        if isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, torch.nn.Module):
            self.modules.append(thing)
        if isinstance(thing, types.FunctionType):
            if not _is_users(thing.__globals__.get("__name__")):
                return (thing.__dict__.get("__wrapped__"),)
            named = {name: thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__}
            self._undo.append(functools.partial(thing.__globals__.update, named))
            return *(thing.__closure__ or ()), *named.values(), thing.__dict__
        holds_state = isinstance(thing, torch.nn.Module | torch.optim.Optimizer | types.SimpleNamespace)
        if holds_state or (_is_users(type(thing).__module__) and not isinstance(thing, type | types.ModuleType)):
            with contextlib.suppress(TypeError):  # if it has only slots
                return (vars(thing),)
        return ()


_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _NOT_STATE


def _items(container: Any, base: Any) -> list[Any]:
    """By the built-in type's own methods, which run none of a subclass's code."""
    if issubclass(base, dict):
        return [part for pair in base.items(container) for part in pair]
    return list(base.__iter__(container))


def _refill(container: Any, base: Any, held: list[Any]) -> None:
    now = _items(container, base)
    if len(now) == len(held) and all(map(operator.is_, now, held)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(held[::2], held[1::2]):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, held)


def _point_back(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Undoes `tensor.data = other`, and operators such as `unsqueeze_` that change only the layout."""
    if (_storage(tensor), tensor.shape) != (_storage(alias), alias.shape):
        tensor.data = alias


def _storage(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if is_plain and not tensor.is_nested else None


class _Writes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, keep: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._keep = keep
        self._fresh: set[int | None] = set()  # the storages made inside
        self._kept: set[object] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or entering the mode would import Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _written(op, args, kwargs):
            storage = _storage(tensor)
            place = id(tensor) if storage is None else (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            if (storage is None or storage not in self._fresh) and place not in self._kept:
                self._kept.add(place)
                self._keep(tensor)
        results = op(*args, **kwargs)
        self._fresh |= _storages(results) - _storages((args, kwargs))
        return results


def _storages(values: Any) -> set[int | None]:
    return {_storage(leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if (schema := getattr(op, "_schema", None)) is None or torch.Tag.inplace_view in op.tags:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    # Batch and instance norm update their running statistics without declaring it.
    names = [a.name for a in schema.arguments if (a.alias_info and a.alias_info.is_write) or "running_" in a.name]
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, torch.Tensor)]
