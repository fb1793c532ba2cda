"""Sums of a table's rows, for each run of a list: the bags of `embedding_bag`."""

from __future__ import annotations

from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.values import F32, F64, I64, Cell, Register
from lampwork.ir.dtypes import DType
from lampwork.ir.loops import Routine
from lampwork.schedule.machine import CACHE_LINE

_MOST_VECTORS = 8  # of sums, which stay in registers on every target
_VECTORS_FOR_ANY_WIDTH = 4
_ENTRIES_AHEAD = 32  # rows lie anywhere, so the processor's own prefetcher can't find them


def emit_row_sums(frame: Frame, routine: Routine) -> None:
    b, buffers = frame.b, frame.kernel.arguments
    table, positions, bounds, *weights, result = (frame.pointers[buffer] for buffer in buffers)
    rows, width, entries, runs = map(frame.size, routine.numbers)
    element = F64 if buffers[0].dtype is DType.float64 else F32
    lanes = b.target.lanes(buffers[0].dtype)
    vector = element.times(lanes)

    def item(items: Register, at: Register) -> Register:
        return b.load(b.offset(items, I64, at), I64)

    def sum_strip(run: Register, column: Register, masks: list[Register | None]) -> None:
        start, stop = b.greater(item(bounds, run), 0), b.lesser(item(bounds, run + 1), entries)
        sums, strip = [Cell(b.constant(0.0, vector)) for _ in masks], b.offset(table, element, column)
        with b.loop(stop, start=start, carry=sums) as entry:
            later = b.offset(strip, element, item(positions, b.lesser(entry + _ENTRIES_AHEAD, entries - 1)) * width)
            for at in range(0, len(masks) * lanes, CACHE_LINE * 8 // element.bits):
                b.prefetch(b.offset(later, element, at))
            position = item(positions, entry)
            with b.when(b.compare("ult", position, rows), carry=sums):
                row = b.offset(strip, element, position * width)
                factors = [b.splat(b.load(b.offset(each, element, entry), element), lanes) for each in weights]
                for at, (total, mask) in enumerate(zip(sums, masks)):
                    part = b.load(b.offset(row, element, at * lanes), vector, mask=mask)
                    total.value = b.fma(part, factors[0], total.value) if factors else total.value + part
        for at, (total, mask) in enumerate(zip(sums, masks)):
            b.store(b.offset(result, element, run * width + column + at * lanes), total.value, mask=mask)

    def lanes_before_end(column: Register) -> Register:
        return b.constants(range(lanes), I64) < b.splat(width - column, lanes)

    first, end = frame.share(runs)
    with b.loop(end, start=first) as run:
        if not isinstance(known := routine.numbers[1], int):
            with b.loop(width, step=_VECTORS_FOR_ANY_WIDTH * lanes) as column:
                sum_strip(run, column, [lanes_before_end(column + at * lanes) for at in range(_VECTORS_FOR_ANY_WIDTH)])
            return
        rest = known % (_MOST_VECTORS * lanes)
        if known > rest:
            with b.loop(known - rest, step=_MOST_VECTORS * lanes) as column:
                sum_strip(run, column, [None] * _MOST_VECTORS)
        if rest:
            last = [lanes_before_end(b.constant(known - rest % lanes))] if rest % lanes else []
            sum_strip(run, b.constant(known - rest), [*[None] * (rest // lanes), *last])
