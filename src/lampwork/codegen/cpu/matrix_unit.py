"""The register tile of a processor with a matrix unit, Intel's AMX: 32 x 32 float32 sums of bfloat16 products.

The unit loads 16 rows of the left operand at any stride, so weights are still read where they lie. It wants the right
operand in pairs: each 32-bit lane holds a column's values for two steps of the depth. A panel is packed as for any
other tile, and then paired up in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.tile import TILE_PARAMETERS, Tile
from lampwork.codegen.cpu.values import F32, I8, I16, I32, I64, POINTER, VOID, Register
from lampwork.ir.tile_shape import PAIRED_COLUMNS, PAIRED_STEPS

SHAPE_REGISTERS, PAIR_UP = "lampwork_shape_registers", "lampwork_pair_up"

_SIDE, _ROW_BYTES = 16, 64  # of a register
_LEFT, _RIGHT = 4, 6  # the first of each operand's two registers; the sums have 0 to 3


@contextmanager
def claimed(b: Builder) -> Iterator[None]:
    """Other libraries shape the registers as they need, and idle ones would be saved at each context switch."""
    _shape_registers(b.constant(2 * _SIDE))
    yield
    _shape_registers(b.constant(0))


def _shape_registers(rows: Register) -> None:
    rows.builder.call(SHAPE_REGISTERS, VOID, rows)


def instruct(b: Builder, instruction: str, *operands: int | Register) -> None:
    """A plain number names one of the unit's registers."""
    b.call(f"llvm.x86.{instruction}", VOID, *[b.constant(x, I8) if isinstance(x, int) else x for x in operands])


def emit_shape_registers(target: Target) -> Builder:
    """For a tile of so many rows. None releases the registers."""
    b = Builder(target, SHAPE_REGISTERS, [I64])
    [rows] = b.parameters
    with b.when(rows.equals(0)):
        b.call("llvm.x86.tilerelease", VOID)
    with b.when(rows > 0):
        configuration = b.stack(64)
        # The palette; from byte 16 the bytes in each register's rows, and from byte 48 how many rows it has.
        b.store(configuration, b.constants([1] + [0] * 7 + [_ROW_BYTES] * 8 + [0] * 16, I16))
        upper, lower, whole = b.lesser(rows, _SIDE), b.greater(rows - _SIDE, 1), b.constant(_SIDE)
        for register, count in enumerate([upper, upper, lower, lower, upper, lower, whole, whole]):
            b.store(b.offset(configuration, I8, 48 + register), count.to(I8))
        b.call("llvm.x86.ldtilecfg", VOID, configuration)
    return b


def emit_matrix_tile(tile: Tile, target: Target) -> Builder:
    """At each step it prefetches that step of `ahead_step` rows, from `ahead` bytes past its own first row."""
    b = Builder(target, tile.name, list(TILE_PARAMETERS.values()))
    left, row_stride, panel, depth, sums, sums_stride, row_count, resume, _, ahead, rows_ahead = b.parameters
    panel_stride, columns = b.constant(tile.panel_vectors * _ROW_BYTES), range(tile.vectors)
    places = {
        2 * half + column: b.offset(sums, I8, sums_stride * (half * _SIDE) + column * _ROW_BYTES)
        for half in (0, 1)
        for column in columns
    }

    do = partial(instruct, b)

    def step(rows: Register, stride: Register, k: Register) -> None:
        for half, start in enumerate([rows, b.offset(rows, I8, b.select(row_count > _SIDE, stride * _SIDE, 0))]):
            do("tileloadd64", _LEFT + half, start, stride)
            for column in columns:
                if half == 0:
                    pairs = b.offset(panel, I8, k // 2 * panel_stride + column * _ROW_BYTES)
                    do("tileloaddt164", _RIGHT + column, pairs, panel_stride)  # so as not to push the rows out
                do("tdpbf16ps", 2 * half + column, _LEFT + half, _RIGHT + column)

    with b.when(row_count < tile.rows):
        _shape_registers(row_count)
    with b.when(resume):
        for register, place in places.items():
            do("tileloadd64", register, place, sums_stride)
    with b.when(~resume):
        for register in places:
            do("tilezero", register)

    whole = depth - depth % PAIRED_STEPS
    with b.loop(whole, step=PAIRED_STEPS) as k:
        step(rows := b.offset(left, I16, k), row_stride, k)
        with b.loop(rows_ahead) as row:
            b.prefetch(b.offset(rows, I8, ahead + row * row_stride))
    with b.when(whole < depth):
        # What follows the rows may be unmapped, or infinite, which the panel's zeros would turn into NaN.
        ends, is_within = (
            b.stack(tile.rows * _ROW_BYTES),
            b.constants(range(PAIRED_STEPS), I32) < (depth - whole).to(I32),
        )
        with b.loop(row_count) as row:
            end = b.load(b.offset(left, I8, row * row_stride + whole * 2), I16.times(PAIRED_STEPS), mask=is_within)
            b.store(b.offset(ends, I8, row * _ROW_BYTES), end)
        step(ends, b.constant(_ROW_BYTES), whole)

    for register, place in places.items():
        do("tilestored64", register, place, sums_stride)
    with b.when(row_count < tile.rows):
        _shape_registers(b.constant(tile.rows))
    return b


def pair_up(start: Register, steps: Register, width: Register) -> None:
    """Turns rows of float32 that hold bfloat16 values into half as many rows of pairs, and pads those with zeros."""
    start.builder.call(PAIR_UP, VOID, start, steps, width)


def emit_pair_up(target: Target) -> Builder:
    b = Builder(target, PAIR_UP, [POINTER, I64, I64])
    start, steps, width = b.parameters
    words = I32.times(PAIRED_COLUMNS)
    with b.loop(steps, step=2) as step, b.loop(width, step=words.lanes) as column:
        even, odd = (b.load(b.offset(start, F32, (step + n) * width + column), words) for n in (0, 1))
        pairs = b.binary("lshr", even, 16) | b.select(step + 1 < steps, odd & 0xFFFF0000, 0)
        b.store(b.offset(start, F32, step // 2 * width + column), pairs)
    pad_pairs(start, steps, width)
    return b


def pad_pairs(start: Register, steps: Register, width: Register) -> None:
    b = start.builder
    end = b.ceil_div(steps, PAIRED_STEPS) * (PAIRED_STEPS // 2)
    with b.loop(end * width, start=b.ceil_div(steps, 2) * width, step=_SIDE) as word:
        b.store(b.offset(start, F32, word), b.constant(0, I32.times(_SIDE)))


SUPPORT = {SHAPE_REGISTERS: emit_shape_registers, PAIR_UP: emit_pair_up}
