"""Fits matrix products, convolutions and attention to the registers and caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Index, dense_strides, estimate, product, round_up, stride_along
from lampwork.ir.loops import (
    Attend,
    AttentionBlocking,
    Blocking,
    Buffer,
    Core,
    Depthwise,
    DepthwiseBlocking,
    Expansion,
    Expr,
    Factor,
    Home,
    IntegerProduct,
    Product,
    Statement,
    Streaming,
    Winograd,
    WinogradBlocking,
    elements_in,
)
from lampwork.ir.tile_shape import PAIRED_COLUMNS, PAIRED_STEPS, TileShape
from lampwork.schedule.accesses import accesses_in
from lampwork.schedule.groups import typical
from lampwork.schedule.machine import CACHE_LINE, Machine
from lampwork.schedule.operands import (
    MOST_PANELS,
    copy_direction,
    finishing_costs,
    matrix_tile_for,
    memory_accesses,
    streaming_axis,
)
from lampwork.schedule.subscripts import moving

_PANELS_PER_ROW_TILE = 4  # enough work on a tile of the left operand to hide fetching the next one
_FEW_ROWS = 256
_FEWEST_WIDENED_PANELS = 6
_MOST_PARTIAL_SUMS_BYTES = 1 << 20
_BAND_ROWS = 48  # whole tiles and whole cache lines
_FEWEST_SKIPPABLE_KEYS = 96
_ROWS_FOR_EACH_READ_TWICE = 16


def special_tile(core: Product | Attend | Winograd | Depthwise, machine: Machine) -> TileShape | None:
    """None if the machine's usual one suits the core."""
    assert not isinstance(core, IntegerProduct)  # `integers.py` chooses its tile and blocks
    if isinstance(core, Depthwise):
        return machine.wide_tile if core.expansion else None
    if isinstance(core, Product) and streaming_axis(core, machine) is not None:
        return None
    if not isinstance(core, Winograd) and (tile := matrix_tile_for(core, machine)):
        return tile
    columns = core.squares if isinstance(core, Winograd) else core.columns.extent
    # A symbolic size's last panel is whole or half, so it takes several to make up for the waste.
    least = machine.panel_width(core.operands[0].dtype) * (1 if isinstance(columns, int) else _FEWEST_WIDENED_PANELS)
    return machine.wide_tile if estimate(columns) > least + 2 else None  # one or two more are dot products


def block(core: Product | Attend | Winograd | Depthwise, epilogue: Sequence[Statement], machine: Machine) -> Core:
    """Adds block sizes and scratch buffers to a core whose operands have their layouts."""
    assert not isinstance(core, IntegerProduct)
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

    if (along := streaming_axis(core, machine)) is not None:
        rows = estimate(core.left.rows.extent)
        panels = machine.l1_bytes // 2 // (rows * panel_row_bytes)
        packed = _scratch((rows, streamed_row(steps) if along == core.depth[0] else 0), dtype)
        return replace(core, blocking=Streaming(along, panels, packed, _scratch((rows, panels * width), dtype)))

    # The packed block stays in the second-level cache while the left operand streams past it.
    # It takes half, so that those rows and the results don't push it out; or more, if it is then the only block.
    budget = machine.l2_bytes * 3 // 4
    if all_panels * typical(steps * taps) * panel_row_bytes > budget:
        budget = machine.l2_bytes // 2
    copies = copy_direction(core.left, estimate(core.left.depth.extent), machine) is not None
    deepest = budget // (min(all_panels, MOST_PANELS if copies else _PANELS_PER_ROW_TILE) * panel_row_bytes)
    if streams := _streams(core.right, core, machine):
        # Long runs of each row, and room for the block being prefetched. With many rows, fetching matters less.
        few_rows = estimate(core.left.rows.extent) <= _FEW_ROWS
        budget, deepest = machine.l2_bytes // 2, machine.l1_bytes // (4 if few_rows else 2) // CACHE_LINE
    # A narrow panel alone would take a single line from each page.
    is_wide = panel_row_bytes >= 4 * CACHE_LINE and not machine.tile.in_pairs
    singly = streams and is_wide and not copies and estimate(core.left.rows.extent) <= _FEW_ROWS
    if singly:
        budget, deepest = machine.l2_bytes // 4, min(deepest, machine.l1_bytes // 2 // panel_row_bytes)
    multiple = 1 if taps != 1 else PAIRED_STEPS if machine.tile.in_pairs else 16
    depth = _even_block(steps, max(1, deepest // estimate(taps)), multiple=multiple)
    panels = max(1, min(all_panels, MOST_PANELS, budget // (depth * estimate(taps) * panel_row_bytes)))

    tall = -(-_BAND_ROWS // machine.tile_rows) * machine.tile_rows
    left = _placed(core.left, depth * taps, machine, estimate(depth * taps), tall)
    straight, flipping = finishing_costs(core, memory_accesses(epilogue))
    flipped = _scratch((panels * width, tall), dtype) if flipping < straight else None
    rows = band = tall if flipped or left.copy_along == left.rows else machine.tile_rows
    if singly or _at_most(steps, depth + 1) > depth:
        # Partial sums wait in scratch from one block of the depth to the next.
        most = _at_most(left.rows.extent, _MOST_PARTIAL_SUMS_BYTES // (panels * panel_row_bytes))
        rows *= -(-most // rows)
    # The spare row keeps panels from starting in the same set of the cache.
    spare = 1 + _padding_steps(machine)
    packed = _scratch((1 if singly else panels, depth * taps + spare, width), dtype)
    sums = _scratch((rows, panels * width), dtype)
    is_large = typical(product([axis.extent for axis in core.axes])) * dtype.size > machine.l1_bytes
    blocking = Blocking(depth, panels, rows, band, packed, sums, flipped, streams, is_large, singly)
    return replace(core, left=left, blocking=blocking)


def streamed_row(steps: Index) -> Index:
    """Of a thin product's left operand. The spare elements keep rows from starting in the same set of the cache."""
    return round_up(steps, CACHE_LINE) + 16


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
    packed = _scratch((2, 16, panels, channels + 1, width), dtype)  # transformed, and plain for masked filters
    weights, sums = _scratch((16, height, channels + 8), dtype), _scratch((16, height, panels * width), dtype)
    # Two rows of results, then how much cancelled in each. A last vector may read past its row.
    results = _scratch((rows, 4, (2 * panels + 1) * width), dtype)
    return replace(core, blocking=WinogradBlocking(channels, panels, rows, packed, weights, sums, results))


def expanded_band(core: Depthwise, machine: Machine) -> int | None:
    """Its rows of results. None if the pixels that it is made from would not stay in the cache."""
    rows = _expanded_rows(core, machine)
    assert core.expansion is not None
    source_bytes = _band_pixels(core, rows) * estimate(core.expansion.weight.depth.extent) * core.image.dtype.size
    return rows if source_bytes <= machine.l2_bytes // 2 else None


def _expanded_rows(core: Depthwise, machine: Machine) -> int:
    # A tile of planes stays in the first-level cache, unless too many rows would then be made twice.
    assert core.expansion is not None
    row_bytes = machine.tile_rows * core.stride[0] * core.expansion.size[1] * core.image.dtype.size
    made_twice = estimate(core.taps[1].extent) - core.stride[0]
    most = max(machine.l1_bytes // 2 // row_bytes, _ROWS_FOR_EACH_READ_TWICE * made_twice // core.stride[0], 1)
    return _even_block(core.y.extent, most, 1)


def _band_pixels(core: Depthwise, rows: int) -> int:
    assert core.expansion is not None
    height, width = core.expansion.size
    return min((rows - 1) * core.stride[0] + estimate(core.taps[1].extent), height) * width


def _block_expanded(core: Depthwise, expansion: Expansion, machine: Machine) -> Depthwise:
    dtype, rows = core.image.dtype, _expanded_rows(core, machine)
    width = machine.panel_width(dtype)
    panels = -(-_band_pixels(core, rows) // width)
    packed = _scratch((panels, expansion.weight.depth.extent + 1, width), dtype)
    # Vectors reach a little past a band's ends, so a spare plane comes first and last.
    reach = (core.stride[0] + 1) * expansion.size[1] + estimate(core.column.extent)
    pitch = max(panels, -(-reach // width)) * width
    sums = _scratch((machine.tile_rows + 2, pitch + CACHE_LINE // dtype.size), dtype)
    return replace(core, blocking=DepthwiseBlocking(rows, True, packed, sums))


def _block_depthwise(core: Depthwise, machine: Machine) -> Depthwise:
    if core.expansion:
        return _block_expanded(core, core.expansion, machine)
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
        scores=_scratch((keys + max(spare_rows, _padding_steps(machine)), width), dtype),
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
    along = copy_direction(factor, reused_depth, machine)
    if along is None:
        return factor
    if along == factor.depth:
        dtype = DType.bfloat16 if machine.tile.in_pairs else factor.value.dtype
        copy = _scratch((band, depth + max(16, CACHE_LINE // dtype.size)), dtype)
    else:
        shape = (round_up(depth, PAIRED_STEPS), round_up(band, PAIRED_COLUMNS))
        copy = _scratch(shape if machine.tile.in_pairs else (depth, round_up(band, 8)), factor.value.dtype)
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
