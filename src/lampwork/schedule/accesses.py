"""What it costs to touch memory with vectors along a given axis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, Index, Variable, ceil_div, stride_along, substitute, variables
from lampwork.ir.loops import Apply, Element, Expr, Guard, Lookup, Statement, indices_in

# Roughly, in cycles for a vector of eight.
CONTIGUOUS, EVERY_OTHER, TRANSPOSED, GATHERED, SCATTERED = 1, 3, 4, 8, 10


@dataclass(frozen=True, slots=True)
class Access:
    element: Element
    stores: bool = False
    indirect: frozenset[Variable] = frozenset()  # the axes that move it through a lookup

    def cost(self, axis: Axis, offset: Index | None = None) -> int:
        """With the buffer's own layout, or with the one that gives `offset`."""
        stride = None if axis in self.indirect else lane_stride(self.element.offset if offset is None else offset, axis)
        if stride == 0 or stride == 1:
            return CONTIGUOUS if stride else 0
        return SCATTERED if self.stores else EVERY_OTHER if stride == 2 else GATHERED


def accesses_in(expr: Expr, lookups: dict[Variable, frozenset[Variable]] | None = None) -> Iterator[Access]:
    if isinstance(expr, Element):
        if not lookups:
            yield Access(expr)
            return
        moved_by = [lookups.get(variable, frozenset()) for index in expr.subscripts for variable in variables(index)]
        yield Access(expr, indirect=frozenset().union(*moved_by))
    elif isinstance(expr, Apply):
        for operand in expr.operands:
            yield from accesses_in(operand, lookups)
    elif isinstance(expr, Guard):
        yield from accesses_in(expr.inside, lookups)
        yield from accesses_in(expr.outside, lookups)
    elif isinstance(expr, Lookup):
        lookups = lookups or {}
        yield from accesses_in(expr.position, lookups)
        direct = frozenset().union(*map(variables, indices_in(expr.position)))
        moved = direct.union(*[lookups.get(variable, frozenset()) for variable in direct])
        yield from accesses_in(expr.body, {**lookups, expr.axis: moved})


def accesses_of(statement: Statement) -> list[Access]:
    *positions, target = accesses_in(statement.target)
    return [*accesses_in(statement.value), *positions, Access(target.element, True, target.indirect)]


def transposing_stride(expr: Expr, vector: Axis, along: Axis) -> Index | None:
    """The stride along `vector` of a float32 buffer that lies `along` another axis, and so can be transposed whole."""
    if not isinstance(expr, Element) or expr.dtype is not DType.float32 or expr.buffer.strides is None:
        return None
    stride = stride_along(expr.offset, vector)
    return stride if stride not in (0, 1) and stride_along(expr.offset, along) == 1 else None


@lru_cache(maxsize=4096)
def lane_stride(offset: Index, axis: Axis) -> Index | None:
    """The distance between neighbouring lanes, which can be fixed even where that between vectors is not."""
    stride = stride_along(offset, axis)
    if stride is None and axis.extent % 16 == 0:
        lane = Axis("lane", 16)
        return stride_along(substitute(offset, {axis: Axis("vector", ceil_div(axis.extent, 16)) * 16 + lane}), lane)
    return stride
