"""The register tile for AVX-512's dot products of bfloat16 pairs. Its operands lie as the matrix unit's do."""

from __future__ import annotations

from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.tile import TILE_PARAMETERS, UNROLL, Tile
from lampwork.codegen.cpu.values import F32, I8, I16, I32, Cell, Register, Type
from lampwork.ir.tile_shape import PAIRED_STEPS

_LANES = 16
_SUMS, _PAIRS = F32.times(_LANES), Type("bfloat", 2 * _LANES)


def emit_paired_tile(tile: Tile, target: Target) -> Builder:
    """It prefetches as `emit_matrix_tile` does."""
    b = Builder(target, tile.name, list(TILE_PARAMETERS.values()))
    left, row_stride, panel, depth, sums, sums_stride, row_count, resume, _, ahead, rows_ahead = b.parameters
    rows = [b.offset(left, I8, row_stride * b.lesser(row_count - 1, row)) for row in range(tile.rows)]
    places = [(row, column) for row in range(tile.rows) for column in range(tile.vectors)]
    totals = {place: Cell(b.constant(0.0, _SUMS)) for place in places}
    cells = [*totals.values()]

    def sum_at(row: int, column: int) -> Register:
        return b.offset(b.offset(sums, I8, sums_stride * row), F32, column * _LANES)

    def as_pairs(words: Register) -> Register:
        return b.pure(_PAIRS, f"bitcast {words} to {_PAIRS}", words)

    def step(k: Register, offset: int, stored: Type) -> None:
        start = b.offset(
            b.offset(panel, I16, k * (tile.panel_vectors * _LANES)), I16, offset * tile.panel_vectors * _LANES
        )
        right = [b.load(b.offset(start, I32, column * _LANES), I32.times(_LANES)) for column in range(tile.vectors)]
        for row, first in enumerate(rows):
            pair = b.load(b.offset(b.offset(first, I16, k), I16, offset), stored).to(I32, signed=False)
            for column, loaded in enumerate(right):
                operands = totals[row, column].value, as_pairs(loaded), as_pairs(b.splat(pair, _LANES))
                totals[row, column].value = b.call("llvm.x86.avx512bf16.dpbf16ps.512", _SUMS, *operands)

    with b.when(resume, carry=cells):
        for place, total in totals.items():
            total.value = b.load(sum_at(*place), _SUMS)
    unrolled = depth - depth % (2 * UNROLL)
    with b.loop(unrolled, step=2 * UNROLL, carry=cells) as k:
        with b.when((k % PAIRED_STEPS).equals(0)), b.loop(rows_ahead) as row:
            b.prefetch(b.offset(b.offset(left, I16, k), I8, ahead + row * row_stride))
        for offset in range(0, 2 * UNROLL, 2):
            step(k, offset, I32)
    with b.loop(depth - 1, start=unrolled, step=2, carry=cells) as k:
        step(k, 0, I32)
    with b.when((depth % 2).differs(0), carry=cells):
        step(depth - 1, 0, I16)  # what follows the row may be unmapped, or infinite
    for place, total in totals.items():
        b.store(sum_at(*place), total.value)
    return b
