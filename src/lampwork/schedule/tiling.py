"""Fits matrix products and attention to the registers and caches.

A register tile broadcasts single elements of its left operand, which can therefore be read where it lies, and loads
whole vectors of its right operand, which is first packed into panels. Since a product can be transposed, either
operand can take either part: `nn.Linear` and convolution weights go on the left, and are never copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, Index, dense_strides, estimate, flatten, product, round_up, stride_along, unflatten
from lampwork.ir.loops import (
    Apply,
    Attend,
    AttentionBlocking,
    Blocking,
    Buffer,
    Core,
    Depthwise,
    DepthwiseBlocking,
    Element,
    Expr,
    Factor,
    Guard,
    Home,
    Product,
    Statement,
    Streaming,
    Winograd,
    WinogradBlocking,
    elements_in,
    substituting,
    walk,
)
from lampwork.ir.tile_shape import PAIRED_STEPS, TileShape
from lampwork.schedule.accesses import CONTIGUOUS, TRANSPOSED, Access, accesses_in, accesses_of, transposing_stride
from lampwork.schedule.groups import Group, typical
from lampwork.schedule.machine import CACHE_LINE, Machine
from lampwork.schedule.pairs import is_bfloat16, lies_along, stored_bfloat16, stride_of_pairs
from lampwork.schedule.subscripts import moving

_PANELS_PER_ROW_TILE = 4  # enough work on a tile of the left operand to hide fetching the next one
_MOST_PANELS = 16
_FEW_ROWS = 256
_FEWEST_PAIRED_TOKENS = 32
_FEWEST_WIDENED_PANELS = 6
_MOST_PARTIAL_SUMS_BYTES = 1 << 20
_BAND_ROWS = 48  # whole tiles and whole cache lines
_FEWEST_SKIPPABLE_KEYS = 96
_MOST_THIN_ROWS = 8
_ROWS_FOR_EACH_READ_TWICE = 16


def orient(group: Group, machine: Machine) -> None:
    """Transposes the group's product if that is cheaper, given the layouts known so far."""
    if isinstance(group.core, Product):
        epilogue = _memory_accesses(group.statements)
        group.core = min((group.core, _transposed(group.core)), key=lambda core: _cycles(core, epilogue, machine))


def _memory_accesses(statements: Sequence[Statement]) -> list[Access]:
    return [access for statement in statements for access in accesses_of(statement)]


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
    if _streaming_axis(core, machine) is not None:
        return vectors * depth * max(1, rows / 2)
    machine = machine.using(_matrix_tile(core, machine))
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
    if (along := _copy_direction(core.left, depth, machine)) is not None:
        passes = -(-columns // (_MOST_PANELS * machine.panel_width(core.right.dtype)))
        copying = passes * rows * depth / lanes * (4 + 2 * _reading_cost(core.left.value, along))
    return multiplying + packing + copying + rows * vectors * min(_finishing_costs(core, epilogue))


def _finishing_costs(core: Product, epilogue: list[Access]) -> tuple[float, float]:
    """Of the statements' accesses with vectors along the columns, and along the rows after transposing the sums."""
    flips = core.right.dtype is DType.float32 and estimate(core.left.rows.extent) >= 8
    along_rows = TRANSPOSED + _vector_cost(epilogue, core.left.rows) if flips else math.inf
    return _vector_cost(epilogue, core.columns), along_rows


def _is_dense(factor: Factor) -> bool:
    laid_out = [element for element in elements_in(factor.value) if element.buffer.strides is not None]
    return all(stride_along(element.offset, factor.depth) in (0, 1) for element in laid_out)


def _streaming_axis(core: Product, machine: Machine) -> Axis | None:
    """The axis along which the right operand lies, if the left has too few rows to repay packing it."""
    rows, right = core.left.rows.extent, core.right
    if not isinstance(rows, int) or rows > _MOST_THIN_ROWS or core.depth != (core.left.depth,):
        return None
    stored = right.operands[0] if isinstance(right, Apply) and right.name == "cast" else right
    if not isinstance(stored, Element) or stored.buffer.strides is None:
        return None
    long_axes = [axis for axis in (*core.depth, core.columns) if typical(axis.extent) >= machine.lanes(right.dtype)]
    return next((axis for axis in long_axes if stride_along(stored.offset, axis) == 1), None)


def _reading_cost(operand: Expr, axis: Axis) -> int:
    guards = sum(len(part.conditions) for part in walk(operand) if isinstance(part, Guard))
    return guards // 2 + _vector_cost(list(accesses_in(operand)), axis)


def _vector_cost(accesses: list[Access], axis: Axis) -> int:
    """A buffer that has no layout yet is taken to get the one that suits."""
    return sum(CONTIGUOUS if access.element.buffer.strides is None else access.cost(axis) for access in accesses)


def _copy_direction(factor: Factor, depth: int, machine: Machine) -> Axis | None:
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
    return min((factor.depth, factor.rows), key=lambda axis: _vector_cost(accesses, axis))


def special_tile(core: Core, machine: Machine) -> TileShape | None:
    """None if the machine's usual one suits the core."""
    if isinstance(core, Depthwise) or (isinstance(core, Product) and _streaming_axis(core, machine) is not None):
        return None
    if not isinstance(core, Winograd) and (tile := _matrix_tile(core, machine)):
        return tile
    columns = core.squares if isinstance(core, Winograd) else core.columns.extent
    # A symbolic size's last panel is whole or half, so it takes several to make up for the waste.
    least = machine.panel_width(core.operands[0].dtype) * (1 if isinstance(columns, int) else _FEWEST_WIDENED_PANELS)
    return machine.wide_tile if estimate(columns) > least + 2 else None  # one or two more are dot products


def _matrix_tile(core: Product | Attend, machine: Machine) -> TileShape | None:
    if isinstance(core, Attend):
        operands: Sequence[Expr] = (core.query, core.key.value, core.value.value)
        tokens = min(typical(core.columns.extent), typical(core.key.rows.extent))
        suits = core.op.may_round_weights and tokens >= _FEWEST_PAIRED_TOKENS
    else:
        operands, suits = core.operands, typical(core.left.depth.extent) >= PAIRED_STEPS // 2
    return machine.matrix_tile if suits and all(map(is_bfloat16, operands)) else None


def block(core: Core, epilogue: Sequence[Statement], machine: Machine) -> Core:
    """Adds block sizes and scratch buffers to a core whose operands have their layouts."""
    if isinstance(core, Winograd):
        return _block_winograd(core, machine)
    if isinstance(core, Depthwise):
        return _block_depthwise(core, machine)
    return _block_product(core, epilogue, machine) if isinstance(core, Product) else _block_attention(core, machine)


def vector_width(core: Core, machine: Machine) -> int:
    dtype = core.operands[0].dtype
    if not isinstance(core, Depthwise):
        return machine.panel_width(dtype)
    lanes = max(machine.vector_bytes, 32) // max(dtype.size, 4)
    return min(lanes, 8) if _at_most(core.x.extent, 9) <= 8 else lanes


def _block_product(core: Product, epilogue: Sequence[Statement], machine: Machine) -> Product:
    dtype = core.right.dtype
    width = machine.panel_width(dtype)
    panel_row_bytes = width * dtype.size
    steps, taps = core.depth[0].extent, product([axis.extent for axis in core.depth[1:]])
    all_panels = -(-_at_most(core.columns.extent, 1 << 30) // width)

    if (along := _streaming_axis(core, machine)) is not None:
        rows = estimate(core.left.rows.extent)
        panels = min(all_panels, machine.l1_bytes // 2 // (rows * panel_row_bytes))
        # The spare elements keep rows from starting in the same set of the cache.
        packed = _scratch((rows, round_up(steps, CACHE_LINE) + 16 if along == core.depth[0] else 0), dtype)
        return replace(core, blocking=Streaming(along, panels, packed, _scratch((rows, panels * width), dtype)))

    # The packed block stays in the second-level cache while the left operand streams past it.
    # It takes half, so that those rows and the results don't push it out; or more, if it is then the only block.
    budget = machine.l2_bytes * 3 // 4
    if all_panels * typical(steps * taps) * panel_row_bytes > budget:
        budget = machine.l2_bytes // 2
    copies = _copy_direction(core.left, estimate(core.left.depth.extent), machine) is not None
    deepest = budget // (min(all_panels, _MOST_PANELS if copies else _PANELS_PER_ROW_TILE) * panel_row_bytes)
    if streams := _streams(core.right, core, machine):
        # Long runs of each row, and room for the block being prefetched. With many rows, fetching matters less.
        few_rows = estimate(core.left.rows.extent) <= _FEW_ROWS
        budget, deepest = machine.l2_bytes // 2, machine.l1_bytes // (4 if few_rows else 2) // CACHE_LINE
    multiple = 1 if taps != 1 else PAIRED_STEPS if machine.tile.in_pairs else 16
    depth = _even_block(steps, max(1, deepest // estimate(taps)), multiple=multiple)
    panels = max(1, min(all_panels, _MOST_PANELS, budget // (depth * estimate(taps) * panel_row_bytes)))

    tall = -(-_BAND_ROWS // machine.tile_rows) * machine.tile_rows
    left = _placed(core.left, depth * taps, machine, estimate(depth * taps), tall)
    straight, flipping = _finishing_costs(core, _memory_accesses(epilogue))
    flipped = _scratch((panels * width, tall), dtype) if flipping < straight else None
    rows = band = tall if flipped or left.copy_along == left.rows else machine.tile_rows
    if _at_most(steps, depth + 1) > depth:
        # Partial sums wait in scratch from one block of the depth to the next.
        most = _at_most(left.rows.extent, _MOST_PARTIAL_SUMS_BYTES // (panels * panel_row_bytes))
        rows *= -(-most // rows)
    # The spare row keeps panels from starting in the same set of the cache.
    spare = 1 + _padding_steps(machine)
    packed, sums = _scratch((panels, depth * taps + spare, width), dtype), _scratch((rows, panels * width), dtype)
    is_large = typical(product([axis.extent for axis in core.axes])) * dtype.size > machine.l1_bytes
    blocking = Blocking(depth, panels, rows, band, packed, sums, flipped, streams, is_large and not flipped)
    return replace(core, left=left, blocking=blocking)


def _streams(operand: Expr, core: Product, machine: Machine) -> bool:
    """Whether the right operand is a large input, read along its rows."""
    accesses = list(accesses_in(operand))
    if len(accesses) != 1 or len(core.depth) != 1:
        return False
    element = accesses[0].element
    size = estimate(core.columns.extent * core.depth[0].extent) * element.dtype.size
    along_rows = stride_along(element.offset, core.columns) == 1
    return element.buffer.home is Home.INPUT and along_rows and size > machine.l2_bytes


def _block_winograd(core: Winograd, machine: Machine) -> Winograd:
    dtype, height = DType.float32, machine.tile_rows
    width = machine.panel_width(dtype)
    # The transformed image stays in the second-level cache. Each block of it transforms the weights again.
    panel_rows = machine.l2_bytes * 5 // 8 // (16 * width * dtype.size)
    all_panels = -(-_at_most(core.squares, 1 << 30) // width)
    in_first_level = machine.l1_bytes // (16 * height * dtype.size)  # a tile of transformed weights
    deepest = min(in_first_level, panel_rows // min(all_panels, _PANELS_PER_ROW_TILE))
    channels = _even_block(core.channel.extent, max(deepest, 8), multiple=8)
    panels = max(1, min(all_panels, panel_rows // channels, 2 * _PANELS_PER_ROW_TILE))
    rows = height
    if core.channel.extent != channels:
        rows *= -(-_at_most(core.weight.rows.extent, _MOST_PARTIAL_SUMS_BYTES // (16 * panels * width)) // height)
    packed = _scratch((16, panels, channels + 1, width), dtype)
    weights, sums = _scratch((16, height, channels + 8), dtype), _scratch((16, height, panels * width), dtype)
    results = _scratch((rows, 2, (2 * panels + 1) * width), dtype)  # a last vector may read past its row
    return replace(core, blocking=WinogradBlocking(channels, panels, rows, packed, weights, sums, results))


def _block_depthwise(core: Depthwise, machine: Machine) -> Depthwise:
    # A band stays in the first-level cache from one strip to the next, but the rows around it are read twice.
    row_bytes = typical(core.x.extent) * (1 + math.prod(core.stride)) * core.image.dtype.size
    read_twice = (estimate(core.taps[1].extent) - 1) * core.dilation[0]
    most = max(machine.l1_bytes // 2 // row_bytes, _ROWS_FOR_EACH_READ_TWICE * read_twice, 1)
    all_bytes = row_bytes * typical(product([axis.extent for axis in (*core.batch, core.y)]))
    prefetches = bool(core.batch) and all_bytes > machine.l1_bytes
    return replace(core, blocking=DepthwiseBlocking(_even_block(core.y.extent, most, 1), prefetches))


def _block_attention(core: Attend, machine: Machine) -> Attend:
    dtype = core.query.dtype
    width, spare_rows = machine.panel_width(dtype), machine.tile_rows
    keys = _even_block(core.key.rows.extent, machine.l1_bytes // 2 // CACHE_LINE, multiple=machine.tile_rows)
    may_be_long = _at_most(core.key.rows.extent, _FEWEST_SKIPPABLE_KEYS) == _FEWEST_SKIPPABLE_KEYS
    skips_hidden = core.bias is not None and may_be_long and abs(core.op.scale) <= 16
    batch, offsets = moving(core.batch), [element.offset for element in elements_in(core.key.value)]
    if estimate(core.key.rows.extent) < _FEWEST_SKIPPABLE_KEYS:
        # Short rows of neighbouring sequences share lines and pages.
        batch = tuple(sorted(batch, key=lambda axis: -sum(estimate(stride_along(x, axis) or 0) for x in offsets)))
    blocking = AttentionBlocking(
        batch,
        keys,
        skips_hidden,
        packed=_scratch((core.key.depth.extent + _padding_steps(machine), width), dtype),
        scores=_scratch((keys + spare_rows, width), dtype),
        sums=_scratch((core.value.rows.extent + spare_rows, width), dtype),
    )
    # A tile is used on one panel only, so a copy never pays unless the operand must be converted.
    key, value = (
        _placed(core.key, core.key.depth.extent, machine, 0, spare_rows),
        _placed(core.value, keys, machine, 0, spare_rows),
    )
    return replace(core, key=key, value=value, blocking=blocking)


def _placed(factor: Factor, depth: Index, machine: Machine, reused_depth: int, band: int) -> Factor:
    """`reused_depth` is how much of each row must stay in the first-level cache from one panel to the next."""
    along = _copy_direction(factor, reused_depth, machine)
    if along is None:
        return factor
    if along == factor.depth:
        dtype = DType.bfloat16 if machine.tile.in_pairs else factor.value.dtype
        copy = _scratch((band, depth + max(16, CACHE_LINE // dtype.size)), dtype)
    else:
        steps = round_up(depth, PAIRED_STEPS) if machine.tile.in_pairs else depth
        copy = _scratch((steps, round_up(band, 8)), factor.value.dtype)
    return replace(factor, copy=copy, copy_along=along, depth_block=depth)


def _padding_steps(machine: Machine) -> int:
    """Room in a panel for the zeros that follow its pairs."""
    return PAIRED_STEPS // 2 if machine.tile.in_pairs else 0


def _even_block(extent: Index, most: int, multiple: int) -> int:
    """A block size of about `most` at most, which leaves no small remainder."""
    if not isinstance(extent, int):
        return max(most // multiple, 1) * multiple
    if extent <= most:
        return extent
    blocks = -(-extent // most)
    return -(-extent // (blocks * multiple)) * multiple


def _at_most(size: Index, limit: int) -> int:
    return min(size, limit) if isinstance(size, int) else limit


def _scratch(shape: tuple[Index, ...], dtype: DType) -> Buffer:
    return Buffer(shape, dtype, Home.SCRATCH, dense_strides(shape))
