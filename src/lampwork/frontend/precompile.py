"""Builds versions from examples, before any real call."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lampwork.capture.recording import companions, positional_names
from lampwork.errors import SettingsError
from lampwork.frontend import api
from lampwork.frontend.dispatcher import Dispatcher
from lampwork.frontend.request import Ranges
from lampwork.settings import unknown

# One call may only set something up, and one more may find that Dynamo must take over.
_MOST_CALLS = 3


class Example:
    """The arguments of one call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def precompile(model: Any, *examples: Any, **arguments: Any) -> Any:
    """Like `compile`, but the versions for the examples, and for the ranges in `dynamic`, are built before it returns.

    An example is a tuple of positional arguments, a mapping of keyword arguments, or an `Example`. The versions serve
    calls in the grad mode that is on now. Buffers, gradients, the examples and the random state stay as they were.
    """
    if not examples:
        raise SettingsError("precompile needs at least one example, such as precompile(model, (x,))")
    calls = [_as_example(example) for example in examples]
    compiled = api.compile(model, **arguments)
    if (function := api.compiled_function(compiled)) is None:  # compiling is disabled
        return compiled
    dispatcher = function._dispatcher
    dispatcher.is_precompiling = True
    try:
        with torch.random.fork_rng(devices=_gpus()), _restoring_buffers(model, dispatcher):
            for example in calls:
                for variant in _variants(example, dispatcher.request.ranges, positional_names(dispatcher.signed)):
                    _prepare(compiled, dispatcher, variant)
    finally:
        dispatcher.is_precompiling = False
    for record in dispatcher.records:
        record.calls = 0
    return compiled


def _as_example(given: Any) -> Example:
    if isinstance(given, Example):
        return given
    if isinstance(given, Mapping):
        return Example(**given)
    if isinstance(given, tuple):
        return Example(*given)
    raise SettingsError(
        f"an example must be a tuple of arguments, a mapping of keyword arguments or a lampwork.Example, not a "
        f"{type(given).__name__}. For one argument, write (x,)."
    )


def _prepare(compiled: Any, dispatcher: Dispatcher, example: Example) -> None:
    for _ in range(_MOST_CALLS):
        args, kwargs = _copied(example)
        if dispatcher.serves(args, kwargs):
            return
        before = sum(record.calls for record in dispatcher.records)
        compiled(*args, **kwargs)
        if sum(record.calls for record in dispatcher.records) > before:
            return


def _copied(example: Example) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given = (example.args, example.kwargs)
    leaves = tree_leaves(given)
    # Models are shared, and `deepcopy` refuses a tensor that autograd computed.
    known: dict[int, Any] = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.nn.Module)}
    known |= {id(leaf): leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_leaf}
    return copy.deepcopy(given, known)


def _variants(example: Example, ranges: Ranges, names: tuple[str, ...]) -> Iterator[Example]:
    """The example, then at a typical size within the ranges, then at each of their corners.

    Size 1 has a version of its own, and the model's own conditions on sizes may call for others.
    """
    yield example
    given = dict(zip(names, example.args)) | example.kwargs
    # Dimensions with the same number, range and size in the example, such as those of ids and their mask, move as one.
    axes: dict[tuple[int, tuple[int, int], int], list[str]] = {}
    for name, dims in ranges.items():
        if name not in given:
            raise unknown("argument in dynamic", name, given or ["(the example has no named arguments)"])
        tensor = given[name]
        for dim, bounds in dims.items():
            if not isinstance(tensor, torch.Tensor) or not -tensor.dim() <= dim < tensor.dim() or not tensor.numel():
                raise SettingsError(f"dynamic names dimension {dim} of {name}, which the example doesn't have")
            axes.setdefault((dim % tensor.dim(), bounds, tensor.size(dim)), []).extend(companions(name, given, ranges))
    typical = [[1] * (low == 1) + [max(math.isqrt(low * high), min(2, high))] for _, (low, high), _ in axes]
    corners = [sorted({low, min(max(low, 2), high), high}) for _, (low, high), _ in axes]
    for sizes in itertools.chain(itertools.product(*typical), itertools.product(*corners)) if axes else ():
        resized = dict(given)
        for ((dim, _, old), members), size in zip(axes.items(), sizes):
            for name in set(members):
                resized[name] = resized[name].index_select(dim, torch.arange(size, device=resized[name].device) % old)
        args = [resized[names[at]] if at < len(names) else value for at, value in enumerate(example.args)]
        yield Example(*args, **{name: resized[name] for name in example.kwargs})


def _gpus() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []


@contextlib.contextmanager
def _restoring_buffers(model: Any, dispatcher: Dispatcher) -> Iterator[None]:
    """Puts back a module's buffers, and any other old tensor that a capture saw being written."""
    module = getattr(model, "__self__", model)
    owners = module.modules() if isinstance(module, torch.nn.Module) else ()
    buffers = [(owner._buffers, name, tensor) for owner in owners for name, tensor in owner._buffers.items()]
    dispatcher.backups = backups = [(tensor, tensor.clone()) for _, _, tensor in buffers if tensor is not None]
    try:
        yield
    finally:
        dispatcher.backups = None
        for table, name, tensor in buffers:
            table[name] = tensor
        with torch.inference_mode():
            for tensor, contents in reversed(backups):
                if not torch.equal(tensor, contents):
                    tensor.copy_(contents)
