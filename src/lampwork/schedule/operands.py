"""How a product would read its operands and write its results, which decides both its orientation and its blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, estimate, stride_along
from lampwork.ir.loops import (
    Apply,
    Attend,
    Element,
    Expr,
    Factor,
    Product,
    Statement,
)
from lampwork.ir.tile_shape import PAIRED_STEPS, TileShape
from lampwork.schedule.accesses import CONTIGUOUS, TRANSPOSED, Access, accesses_in, accesses_of
from lampwork.schedule.groups import typical
from lampwork.schedule.machine import CACHE_LINE, Machine
from lampwork.schedule.pairs import is_bfloat16, lies_along, stored_bfloat16

MOST_PANELS = 16  # in a block
_MOST_THIN_ROWS = 8
_FEWEST_PAIRED_TOKENS = 32


def memory_accesses(statements: Sequence[Statement]) -> list[Access]:
    return [access for statement in statements for access in accesses_of(statement)]


def finishing_costs(core: Product, epilogue: list[Access]) -> tuple[float, float]:
    """Of the statements' accesses with vectors along the columns, and along the rows after transposing the sums."""
    flips = core.right.dtype is DType.float32 and estimate(core.left.rows.extent) >= 8
    along_rows = TRANSPOSED + vector_cost(epilogue, core.left.rows) if flips else math.inf
    return vector_cost(epilogue, core.columns), along_rows


def streaming_axis(core: Product, machine: Machine) -> Axis | None:
    """The axis along which the right operand lies, if the left has too few rows to repay packing it."""
    rows, right = core.left.rows.extent, core.right
    if not isinstance(rows, int) or rows > _MOST_THIN_ROWS or core.depth != (core.left.depth,):
        return None
    stored = right.operands[0] if isinstance(right, Apply) and right.name == "cast" else right
    if not isinstance(stored, Element) or stored.buffer.strides is None:
        return None
    long_axes = [axis for axis in (*core.depth, core.columns) if typical(axis.extent) >= machine.lanes(right.dtype)]
    return next((axis for axis in long_axes if stride_along(stored.offset, axis) == 1), None)


def vector_cost(accesses: list[Access], axis: Axis) -> int:
    """A buffer that has no layout yet is taken to get the one that suits."""
    return sum(CONTIGUOUS if access.element.buffer.strides is None else access.cost(axis) for access in accesses)


def copy_direction(factor: Factor, depth: int, machine: Machine) -> Axis | None:
    """The axis along which to copy each tile of the factor, or None if it can be read in place."""
    value = factor.value
    if machine.tile.in_pairs and (stored := stored_bfloat16(value)):
        if stored.buffer.strides is None or lies_along(stored, factor.depth, factor.rows):
            return None
    elif isinstance(value, Element):
        if value.buffer.strides is None:
            return None
        row_stride, depth_stride = (stride_along(value.offset, axis) for axis in (factor.rows, factor.depth))
        if row_stride is not None and depth_stride is not None:
            step = abs(estimate(depth_stride)) * value.dtype.size
            # Each step of a strided tile takes a line, and a stride of many lines reaches only some of the cache.
            lines_apart = step // CACHE_LINE if step % CACHE_LINE == 0 else 1
            crowding = min(lines_apart & -lines_apart, 64) or 1
            stays_near = depth * CACHE_LINE * crowding <= machine.l1_bytes and depth * step <= machine.l2_bytes
            if step < CACHE_LINE or stays_near:
                return None
    accesses = list(accesses_in(value))
    return min((factor.depth, factor.rows), key=lambda axis: vector_cost(accesses, axis))


def matrix_tile_for(core: Product | Attend, machine: Machine) -> TileShape | None:
    if isinstance(core, Attend):
        operands: Sequence[Expr] = (core.query, core.key.value, core.value.value)
        tokens = min(typical(core.columns.extent), typical(core.key.rows.extent))
        suits = core.op.may_round_weights and tokens >= _FEWEST_PAIRED_TOKENS
    else:
        operands, suits = core.operands, typical(core.left.depth.extent) >= PAIRED_STEPS // 2
    return machine.matrix_tile if suits and all(map(is_bfloat16, operands)) else None
