"""Finds the tensors that a call in PyTorch writes to."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lampwork import _torch
from lampwork._torch import TorchDispatchMode, tree_leaves
from lampwork.capture.schemas import traits_of

_changing_stance = threading.RLock()  # it is the whole process's, so two threads would put back each other's


@contextlib.contextmanager
def before_writes(notify: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Gives each older tensor that is about to be written. Nothing compiles inside."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # which would give up for good on a function met under a dispatch mode
            stack.enter_context(_changing_stance)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        autocasts = stack.enter_context(_Autocasts())
        stack.enter_context(_Writes(notify, autocasts))
        yield


def storage_of(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _torch.has_storage(tensor)
    return tensor.untyped_storage()._cdata if is_plain and not (tensor.is_nested or tensor.is_meta) else None


class _Autocasts(TorchFunctionMode):
    """Notes where autocast is on, which a dispatch mode can no longer see.

    It also keeps PyTorch's transformer layers from their fused operators, whose parts need autocast.
    """

    devices: Sequence[str] = ()

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.devices = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
        return function(*args, **kwargs or {})


class _Writes(TorchDispatchMode):
    supports_higher_order_operators = True
    is_lampwork_trial = True

    def __init__(self, notify: Callable[[torch.Tensor], None], autocasts: _Autocasts) -> None:
        super().__init__()
        self._notify, self._autocasts = notify, autocasts
        self._fresh: set[int | None] = set()  # the storages made inside

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or entering the mode would import Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _written(op, args, kwargs):
            if (storage := storage_of(tensor)) is None or storage not in self._fresh:
                self._notify(tensor)
        # PyTorch has turned autocast off for the parts of an operator that comes whole.
        is_whole = self._autocasts.devices and isinstance(op, _torch.OpOverload) and _has_parts(op)
        devices = [kind for kind in self._autocasts.devices if is_whole and not _torch.has_autocast_rule(op, kind)]
        try:
            for kind in devices:
                torch.set_autocast_enabled(kind, True)
            results = op(*args, **kwargs)
        finally:
            for kind in devices:
                torch.set_autocast_enabled(kind, False)
        self._fresh |= _storages(results) - _storages((args, kwargs))
        return results


def _has_parts(op: Any) -> bool:
    return op.namespace not in ("aten", "prims") or traits_of(op).is_composite


def _storages(values: Any) -> set[int | None]:
    return {storage_of(leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if (schema := getattr(op, "_schema", None)) is None or torch.Tag.inplace_view in op.tags:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    # Batch and instance norm update their running statistics without declaring it.
    names = [a.name for a in schema.arguments if (a.alias_info and a.alias_info.is_write) or "running_" in a.name]
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, torch.Tensor)]
