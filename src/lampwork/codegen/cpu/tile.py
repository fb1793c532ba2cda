"""The register tile: the inner loop of every matrix product, convolution and attention.

It is a function of its own, shared by all kernels, so that its long unrolled body is compiled once:

    sums[r, :] (+)= sum(rows[r, k] * panel[k, :] for k in range(depth))
"""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.codegen.cpu import elements
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.values import BOOL, I8, I64, POINTER, Cell, Register
from lampwork.ir.dtypes import DType

UNROLL = 4
TILE_PREFIX = "lampwork_tile_"

# Strides are in bytes. Rows past `row_count` repeat the last one, so the sums have room for a whole tile.
# While it works on step k of a row, a prefetching tile asks for the byte `ahead + k // UNROLL * ahead_step` of it.
# A streaming one asks for the address `ahead + k // UNROLL * ahead_step + k % UNROLL * depth_stride` instead.
TILE_PARAMETERS = {
    "rows": POINTER,
    "row_stride": I64,
    "panel": POINTER,
    "depth": I64,
    "sums": POINTER,
    "sums_stride": I64,
    "row_count": I64,
    "resume": BOOL,
    "depth_stride": I64,
    "ahead": I64,
    "ahead_step": I64,
}


@dataclass(frozen=True, slots=True)
class Tile:
    dtype: DType
    rows: int
    vectors: int
    panel_vectors: int
    reading: str  # "strided", "dense" along the depth, dense and "prefetching" or "streaming", or in "pairs"

    @property
    def name(self) -> str:
        return f"{TILE_PREFIX}{self.dtype.name}_{self.rows}_{self.vectors}_{self.panel_vectors}_{self.reading}"

    @staticmethod
    def named(name: str) -> Tile:
        dtype, rows, vectors, panel_vectors, reading = name.removeprefix(TILE_PREFIX).split("_")
        return Tile(DType[dtype], int(rows), int(vectors), int(panel_vectors), reading)


def emit_tile(tile: Tile, target: Target) -> Builder:
    b = Builder(target, tile.name, list(TILE_PARAMETERS.values()))
    left, row_stride, panel, depth, sums, sums_stride, row_count, resume, depth_stride, ahead, ahead_step = b.parameters
    scalar, lanes = elements.register_type(tile.dtype), target.lanes(tile.dtype)
    vector, panel_width = scalar.times(lanes), tile.panel_vectors * lanes
    streamed_stride = depth_stride
    if tile.reading != "strided":
        depth_stride = b.constant(tile.dtype.size)

    rows = [b.offset(left, I8, row_stride * b.lesser(row_count - 1, row) if row else 0) for row in range(tile.rows)]
    places = [(row, column) for row in range(tile.rows) for column in range(tile.vectors)]
    totals = {place: Cell(b.constant(0.0, vector)) for place in places}

    def sum_at(row: int, column: int) -> Register:
        return b.offset(b.offset(sums, I8, sums_stride * row), scalar, column * lanes)

    def step(along_row: Register, panel_row: Register) -> None:
        right = [b.load(b.offset(panel_row, scalar, column * lanes), vector) for column in range(tile.vectors)]
        for row, start in enumerate(rows):
            broadcast = b.splat(b.load(b.offset(start, I8, along_row), scalar), lanes)
            for column, loaded in enumerate(right):
                totals[row, column].value = b.fma(broadcast, loaded, totals[row, column].value)

    cells = list(totals.values())
    with b.when(resume, carry=cells):
        for place, total in totals.items():
            total.value = b.load(sum_at(*place), vector)

    # All the rows share one register for the step along them, and one for the prefetch. Every instruction counts
    # where two threads share a core, so that step counts up to zero, and is a dense tile's only counter.
    unrolled, wanted, panel_row = depth - depth % UNROLL, Cell(ahead), Cell(panel)
    along_row = Cell(0 - unrolled * depth_stride)
    rows = [b.opaque(b.offset(start, I8, unrolled * depth_stride)) for start in rows]
    if tile.reading == "streaming":
        wanted = Cell(b.pure(POINTER, f"inttoptr {ahead} to ptr", ahead))
    else:
        wanted.value = wanted.value + along_row.value
    counters = [along_row, Cell(0 - unrolled)] if tile.reading == "strided" else [along_row]  # a stride may be 0
    with b.repeat(unrolled > 0, carry=[*cells, *counters, wanted, panel_row]) as again:
        for number in range(UNROLL):
            if tile.reading == "prefetching":
                for start in rows[number::UNROLL]:
                    b.prefetch(b.offset(start, I8, wanted.value))
            if tile.reading == "streaming":
                b.prefetch(b.offset(wanted.value, I8, streamed_stride * number))
            right = b.offset(panel_row.value, scalar, number * panel_width)
            if tile.reading == "strided":
                step(along_row.value, right)
                along_row.value = b.opaque(along_row.value + depth_stride)
            else:
                step(along_row.value + depth_stride * number, right)
        counters[-1].value = b.opaque(counters[-1].value + UNROLL * (1 if tile.reading == "strided" else depth_stride))
        if tile.reading == "prefetching":
            wanted.value = b.opaque(wanted.value + ahead_step)
        if tile.reading == "streaming":
            wanted.value = b.opaque(b.offset(wanted.value, I8, ahead_step))
        panel_row.value = b.opaque(b.offset(panel_row.value, scalar, UNROLL * panel_width))
        again.value = counters[-1].value.differs(0)
    with b.loop(depth, start=unrolled, carry=[*cells, along_row]) as k:
        step(along_row.value, b.offset(panel, scalar, k * panel_width))
        along_row.value = b.opaque(along_row.value + depth_stride)

    for place, total in totals.items():
        b.store(sum_at(*place), total.value)
    return b
