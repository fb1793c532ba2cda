"""Small tools for writing statements."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.graph import Shape
from lampwork.ir.index import Axis, Index, never_negative
from lampwork.ir.loops import Expr, Guard


def named_axes(prefix: str, shape: Sequence[Index]) -> tuple[Axis, ...]:
    return tuple([Axis(f"{prefix}{dim}", size) for dim, size in enumerate(shape)])


def moving(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple([axis for axis in axes if axis.extent != 1])


def at(axes: Sequence[Axis]) -> Shape:
    """The axes as subscripts."""
    return tuple([0 if axis.extent == 1 else axis for axis in axes])


def guarded(conditions: Shape, inside: Expr, outside: Expr) -> Expr:
    """A guard, without the conditions that the ranges of the axes decide."""
    if any(never_negative(-1 - condition) for condition in conditions):
        return outside
    undecided = tuple([condition for condition in conditions if not never_negative(condition)])
    return Guard(undecided, inside, outside, outside.dtype) if undecided else inside
