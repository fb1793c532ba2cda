"""Operators whose result aliases their input. Each is index arithmetic, and its shape is in its spec."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import Index, maximum, minimum, never_negative
from lampwork.lowering.registry import RULES, VIEW_RULES, Call, lowers
from lampwork.lowering.value import Value, replaced


@lowers("alias detach lift_fresh", view=True)
def alias(call: Call, x: Value) -> Value:
    return x


@lowers("view.default _unsafe_view _reshape_alias squeeze unsqueeze", view=True)
def reshape(call: Call, x: Value, *ignored: Any) -> Value:
    return x.reshape(call.shape)


@lowers("expand", view=True)
def expand(call: Call, x: Value, size: Shape, *, implicit: bool = False) -> Value:
    return x.expand(call.shape)


@lowers("permute", view=True)
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.dim(dim) for dim in dims])


@lowers("t transpose", view=True)
def transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    return x.transpose(x.dim(first), x.dim(second)) if x.ndim else x


def from_the_front(position: Index, size: Index) -> Index:
    """Reads a negative position as counted from the end."""
    if never_negative(position):
        return position
    is_negative = 1 if never_negative(-1 - position) else minimum(maximum(-position, 0), 1)
    return position + size * is_negative


def slice_start(start: Index | None, size: Index) -> Index:
    return 0 if start is None else minimum(maximum(from_the_front(start, size), 0), size)


@lowers("slice.Tensor", view=True)
def slice_along(call: Call, x: Value, dim: int, start: Index | None, end: Index | None, step: Index) -> Value:
    dim = x.dim(dim)
    return x.slice(dim, slice_start(start, x.shape[dim]), call.shape[dim], step)


@lowers("select.int", view=True)
def select(call: Call, x: Value, dim: int, position: Index) -> Value:
    dim = x.dim(dim)
    return x.select(dim, from_the_front(position, x.shape[dim]))


@lowers("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes", view=True)
def split(call: Call, x: Value, sizes: Any, dim: int) -> list[Value]:
    dim, parts = x.dim(dim), []
    start: Index = 0
    for position in range(len(call.specs)):
        size = call.spec(position).shape[dim]
        parts.append(x.slice(dim, start, size))
        start = start + size
    return parts


@lowers("unbind.int", view=True)
def unbind(call: Call, x: Value, dim: int) -> list[Value | None]:
    return [x.select(x.dim(dim), position) if position in call.wanted else None for position in range(len(call.specs))]


@lowers("diagonal.default", view=True)
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    *others, along = axes_of(call.shape)
    crossing = {x.dim(first): along + maximum(-offset, 0), x.dim(second): along + maximum(offset, 0)}
    return x.view(call.shape, [crossing[dim] if dim in crossing else others.pop(0) for dim in range(x.ndim)])


@lowers("unfold", view=True)
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.ndim:
        return x.expand(call.shape)
    *axes, within = axes_of(call.shape)
    return x.view(call.shape, replaced(axes, x.dim(dim), axes[x.dim(dim)] * step + within))


def _register_copying_forms() -> None:
    """`permute_copy` and its like give the same values in a new tensor."""
    for name, rule in list(RULES.items()):
        if rule in VIEW_RULES:
            packet, dot, overload = name.partition(".")
            lowers(f"{packet}_copy{dot}{overload}")(functools.partial(rule))


_register_copying_forms()
