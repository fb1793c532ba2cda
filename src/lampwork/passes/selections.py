"""Which elements of a dimension are read: the arithmetic behind moving slices back through a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lampwork.ir.graph import Node
from lampwork.ir.index import Axis, Index, estimate, product, stride_along, variables

# Leaving out less than an eighth is not worth the offsets and the odd sizes.
_MOST_EIGHTHS_KEPT = 7


class Step(NamedTuple):
    """Moves by `stride` times each number below `extent`, or times each of `positions`, clamped below it."""

    extent: Index
    stride: Index
    positions: Node | None = None

    @property
    def count(self) -> Index:  # type: ignore[override]
        return self.extent if self.positions is None else product(self.positions.shape)


@dataclass(frozen=True, slots=True)
class Selection:
    """The subscripts that nested steps reach from `start`, in that order."""

    start: Index
    steps: tuple[Step, ...]

    @property
    def count(self) -> Index:
        return product([step.count for step in self.steps])


class Lookup(NamedTuple):
    """What an axis stands for, if data gives its value: the element of `positions` that comes `ordinal`th."""

    positions: Node
    ordinal: Index


Demand: TypeAlias = "tuple[Selection | None, ...]"  # for each dimension; None is all of it


def selected_by(subscript: Index, size: Index, lookups: Mapping[Axis, Lookup]) -> tuple[Selection, Index] | None:
    """What a subscript reaches, and its own place among those. None if that is most of the dimension, or irregular."""
    strides: dict[Axis, Index] = {}
    for axis in sorted([v for v in variables(subscript) if isinstance(v, Axis)], key=lambda axis: axis.key):
        stride = stride_along(subscript, axis)
        if stride is None or any(isinstance(variable, Axis) for variable in variables(stride)):
            return None
        strides[axis] = stride
    steps: list[Step] = []
    place: Index = 0
    for axis in sorted(strides, key=lambda axis: -abs(estimate(strides[axis]))):
        positions, ordinal = lookups.get(axis, (None, axis))
        step = Step(axis.extent, strides[axis], positions)
        place = place * step.count + ordinal
        # Equal selections must look equal, however their readers split the dimension.
        if steps and not (positions or steps[-1].positions) and steps[-1].stride == step.extent * step.stride:
            step = Step(steps.pop().extent * step.extent, step.stride)
        steps.append(step)
    selection = Selection(subscript - sum([axis * stride for axis, stride in strides.items()]), tuple(steps))
    return (selection, place) if is_worth_selecting(selection.count, size) else None


def is_worth_selecting(count: Index, size: Index) -> bool:
    return 8 * estimate(count) <= _MOST_EIGHTHS_KEPT * estimate(size)
