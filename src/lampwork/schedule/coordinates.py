"""Reads subscripts backwards: from an element to the point of a loop nest that touches it."""

from __future__ import annotations

from functools import lru_cache

from lampwork.ir.graph import Shape
from lampwork.ir.index import (
    Axis,
    Index,
    Variable,
    dense_strides,
    flatten,
    never_negative,
    product,
    stride_along,
    unflatten,
)
from lampwork.ir.loops import Element, Guard, Statement, walk


def ordinal(element: Element) -> Index:
    """The element's place in its buffer in row-major order, whatever the layout."""
    return _ordinal(element.subscripts, element.buffer.shape)


@lru_cache(maxsize=4096)
def _ordinal(subscripts: Shape, shape: Shape) -> Index:
    return flatten(subscripts, dense_strides(shape))


def covering_axes(element: Element, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    """Those of the axes that, nested in the returned order, count through the whole buffer once; if there are such."""
    return _covering_axes(ordinal(element), element.buffer.shape, axes)


@lru_cache(maxsize=4096)
def _covering_axes(place: Index, shape: Shape, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    by_stride = {stride_along(place, axis): axis for axis in axes}
    nest: list[Axis] = []
    covered: Index = 1
    while (axis := by_stride.pop(covered, None)) is not None:
        nest.insert(0, axis)
        place = place - axis * covered
        covered = covered * axis.extent
    return tuple(nest) if place == 0 and covered == product(shape) else None


def point_touching(nest: tuple[Axis, ...], covering: Element, element: Element) -> dict[Variable, Index]:
    """The values of the axes in `nest` at which an access that covers a buffer reaches one of its elements."""
    by_dimension: dict[Variable, Index] = {
        axis: subscript
        for axis, size, subscript in zip(covering.subscripts, element.buffer.shape, element.subscripts)
        if isinstance(axis, Axis) and axis.extent == size
    }
    if by_dimension.keys() == set(nest):
        return by_dimension  # the same, without asking the simplifier to see through its own divisions
    return dict(zip(nest, unflatten(ordinal(element), tuple([axis.extent for axis in nest]))))


def always_in_range(read: Element, reader: Statement) -> Element:
    """The same element of a covering read, with subscripts that are in range even where a guard skips the read.

    The last of a concatenation's rows is read as `x[8, j - 24]`. Its ordinal is `j`, yet it means nothing below 24.
    """
    if not any(isinstance(part, Guard) for part in walk(reader.value)):
        return read
    shape = read.buffer.shape
    sides = [side for at, size in zip(read.subscripts, shape) for side in (at, size - 1 - at)]
    return read if all(map(never_negative, sides)) else Element(read.buffer, unflatten(ordinal(read), shape))


def stored_axes(statement: Statement) -> tuple[Axis, ...]:
    """The inner axes along which a statement stores."""
    return () if statement.kind == "reduce" else statement.inner


def place_in_row(element: Element, writer: Statement, outer: tuple[Axis, ...]) -> Shape | None:
    """The inner point at which `writer` stores the element, if it does so at the present point of the outer axes."""
    inner = stored_axes(writer)
    if ordinal(element) == ordinal(writer.stored):
        return inner
    nest = covering_axes(writer.stored, outer + inner)
    if nest is None or len(nest) != len(outer + inner):
        return None
    point = point_touching(nest, writer.stored, element)
    return tuple([point[axis] for axis in inner]) if all(point[axis] == axis for axis in outer) else None
