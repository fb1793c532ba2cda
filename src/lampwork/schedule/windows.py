"""Finds the part of a tensor that an overlay changes, so that a write to a slice can cost the slice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lampwork.ir import graph as ir
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import (
    Axis,
    Index,
    Remainder,
    Variable,
    binaries,
    maximum,
    minimum,
    never_negative,
    substitute,
    variables,
)
from lampwork.passes.views import read_through


@dataclass(frozen=True, slots=True)
class Window:
    """A box that lies within a tensor, whatever values the symbols take."""

    starts: Shape
    shape: Shape
    steps: Shape

    def at(self, point: Shape) -> Shape:
        return tuple([start + at * step for start, at, step in zip(self.starts, point, self.steps)])


def window_of(node: ir.Node, facts: Shape = ()) -> Window | None:
    """Outside it, an overlay equals its background. None if that leaves all of it. `facts` are never negative."""

    def holds(index: Index) -> bool:
        return any(never_negative(index - fact) for fact in (0, *facts))

    if not isinstance(node.op, ir.Overlay):
        return None
    conditions = _conditions(node, node.args[1], axes_of(node.shape), [])
    spans = [_span(axis, size, conditions, holds) for axis, size in zip(axes_of(node.shape), node.shape)]
    window = Window(*zip(*spans)) if spans else None
    return None if window is None or window.shape == node.shape else window


def _conditions(node: ir.Node, background: ir.Node, point: Shape, known: list[Index]) -> list[Index]:
    """`out[a:b, t] = x` lays `x` over `out[a:b]` and that over `out`, so the inner overlay's conditions count too."""
    assert isinstance(node.op, ir.Overlay)
    known = known + [*read_through(node.op.conditions, node.shape, point)]
    patch, point = node.args[0], read_through(node.op.subscripts, node.shape, point)
    if isinstance(view := patch.op, ir.View):
        patch, point = patch.args[0], read_through(view.subscripts, patch.shape, point)
    if not isinstance(patch.op, ir.Overlay):
        return known
    under = patch.args[1]
    if not isinstance(under.op, ir.View) or under.args[0] is not background:
        return known
    axes = axes_of(background.shape)
    ends = {axis: _ends(axis, known) for axis in axes if isinstance(axis, Axis)}
    fixed: dict[Variable, Index] = {axis: first for axis, (first, last) in ends.items() if first == last}
    seen = read_through(under.op.subscripts, under.shape, point)
    is_same_place = all(substitute(at, fixed) == substitute(axis, fixed) for at, axis in zip(seen, axes))
    return _conditions(patch, background, point, known) if is_same_place else known


def _ends(axis: Axis, conditions: list[Index]) -> tuple[Index, Index]:
    """The first and last values that the conditions allow, which may be out of the axis's range."""
    first: Index = 0
    last = axis.extent - 1
    has_first = has_last = False
    for condition in conditions:
        if _is_size(bound := axis - condition):
            first, has_first = bound if not has_first or never_negative(bound - first) else first, True
        elif _is_size(bound := axis + condition):
            last, has_last = bound if not has_last or never_negative(last - bound) else last, True
    return first, last


def _is_size(index: Index) -> bool:
    return not any(isinstance(variable, Axis) for variable in variables(index))


def _span(
    axis: Index, size: Index, conditions: list[Index], holds: Callable[[Index], bool]
) -> tuple[Index, Index, Index]:
    if not isinstance(axis, Axis):
        return 0, size, 1
    first, last = _ends(axis, conditions)
    if (first, last) == (0, size - 1):
        return 0, size, 1
    is_never_empty = never_negative(last - first)
    if is_never_empty and holds(first) and holds(size - 1 - last):
        divisors = [atom.right for condition in conditions for atom in binaries(condition) if type(atom) is Remainder]
        steps = [step for step in divisors if type(step) is int and step > 0 and -((axis - first) % step) in conditions]
        step = max(steps, default=1)
        return first, (last - first) // step + 1, step
    # Only guards know that a symbolic position is in range. Moved into range, the window still holds all that changes.
    length = last - first + 1 if is_never_empty else maximum(last - first + 1, 1)
    length = length if length == 1 and never_negative(size - 1) else minimum(length, size)
    return (0 if first == 0 else maximum(minimum(first, size - length), 0)), length, 1
