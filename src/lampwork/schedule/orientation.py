"""Chooses which operand of a product goes on the left.

A register tile broadcasts single elements of its left operand, which can therefore be read where it lies, and loads
whole vectors of its right operand, which is first packed into panels. Since a product can be transposed, either
operand can take either part: `nn.Linear` and convolution weights go on the left, and are never copied.
"""

from __future__ import annotations

from lampwork.ir.index import Axis, dense_strides, flatten, stride_along, unflatten
from lampwork.ir.loops import (
    Expr,
    Factor,
    Guard,
    Product,
    elements_in,
    substituting,
    walk,
)
from lampwork.schedule.accesses import TRANSPOSED, Access, accesses_in, transposing_stride
from lampwork.schedule.groups import Group, typical
from lampwork.schedule.machine import Machine
from lampwork.schedule.operands import (
    MOST_PANELS,
    copy_direction,
    finishing_costs,
    matrix_tile_for,
    memory_accesses,
    streaming_axis,
    vector_cost,
)
from lampwork.schedule.pairs import stride_of_pairs


def orient(group: Group, machine: Machine) -> None:
    """Transposes the group's product if that is cheaper, given the layouts known so far."""
    if isinstance(group.core, Product):
        epilogue = memory_accesses(group.statements)
        group.core = min((group.core, _transposed(group.core)), key=lambda core: _cycles(core, epilogue, machine))


def _transposed(core: Product) -> Product:
    step, extents = core.left.depth, tuple([axis.extent for axis in core.depth])
    left, right = core.right, core.left.value
    if core.depth != (step,):
        left = substituting(dict(zip(core.depth, unflatten(step, extents))))(left)
        right = substituting({step: flatten(core.depth, dense_strides(extents))})(right)
    return Product(core.batch, core.left.rows, core.depth, Factor(left, core.columns, step), right)


def _cycles(core: Product, epilogue: list[Access], machine: Machine) -> float:
    lanes = machine.lanes(core.right.dtype)
    rows, columns, depth = (typical(axis.extent) for axis in (core.left.rows, core.columns, core.left.depth))
    vectors = -(-columns // lanes)
    if streaming_axis(core, machine) is not None:
        return vectors * depth * max(1, rows / 2)
    machine = machine.using(matrix_tile_for(core, machine))
    # Two multiply-adds start each cycle, and fewer than eight accumulators cannot keep them busy.
    accumulators = min(rows, machine.tile_rows) * min(vectors, machine.tile_vectors)
    multiplying = rows * vectors * depth / 2 * max(1, 8 / accumulators)
    transposes = transposing_stride(core.right, core.columns, core.depth[0]) is not None
    if machine.tile.in_pairs:
        multiplying = -(-rows // machine.tile_rows) * vectors * depth * 2
        transposes = stride_of_pairs(core) is not None
    elif not _is_dense(core.left):
        multiplying *= 1.15  # a line for each step, which nothing prefetches
    reading = TRANSPOSED if transposes else _reading_cost(core.right, core.columns)
    packing = 2 * vectors * depth * (1 + reading)
    copying = 0.0
    if (along := copy_direction(core.left, depth, machine)) is not None:
        passes = -(-columns // (MOST_PANELS * machine.panel_width(core.right.dtype)))
        copying = passes * rows * depth / lanes * (4 + 2 * _reading_cost(core.left.value, along))
    return multiplying + packing + copying + rows * vectors * min(finishing_costs(core, epilogue))


def _is_dense(factor: Factor) -> bool:
    laid_out = [element for element in elements_in(factor.value) if element.buffer.strides is not None]
    return all(stride_along(element.offset, factor.depth) in (0, 1) for element in laid_out)


def _reading_cost(operand: Expr, axis: Axis) -> int:
    guards = sum(len(part.conditions) for part in walk(operand) if isinstance(part, Guard))
    return guards // 2 + vector_cost(list(accesses_in(operand)), axis)
