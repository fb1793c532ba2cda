"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 multiplications for a square of four results, in place of 36.

for each block of squares, and range of filters, that is this thread's:
    for each block of the channels:
        transform each square's 4x4 patch of the image, into 16 sets of panels
        for each tile of filters:
            transform their weights, into 16 sets of rows
            run the register tile on each of the 16, and each panel
            transform the 16 sums back, and add them to the results
            if that was the last of the channels: run the kernel's statements on the results

The transforms only add, subtract and halve, and a result depends on no pixel outside its window, so the error is like
that of a direct sum. But they turn infinities into NaN, so a result that is not finite is summed again directly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from lampwork.codegen.cpu import memory
from lampwork.codegen.cpu.epilogue import run_epilogue
from lampwork.codegen.cpu.expressions import evaluate
from lampwork.codegen.cpu.factors import Rows
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.points import Point
from lampwork.codegen.cpu.tasks import Task, tasks
from lampwork.codegen.cpu.transpose import four_columns
from lampwork.codegen.cpu.values import BOOL, F32, I8, I32, Cell, Value
from lampwork.codegen.cpu.walks import stretch
from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, ceil_div, never_negative
from lampwork.ir.loops import Buffer, Winograd, elements_in
from lampwork.schedule.machine import CACHE_LINE

Grid: TypeAlias = Sequence[Sequence[Value]]

_CHANNELS_TOGETHER = 4  # which share their masks, and are few enough for the processor to follow their rows


def emit_winograd(frame: Frame, core: Winograd) -> None:
    _Winograd(frame, core).emit()


def _of_pixels(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a - c, b + c, c - b, b - d]


def _of_taps(a: Value, b: Value, c: Value) -> list[Value]:
    return [a, a + c + b, a + c - b, c]


def _of_sums(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a.builder.fma(b + c, 0.5, a), a.builder.fma(b - c, 0.5, -d)]


def _down(transform: Callable[..., list[Value]], grid: Grid) -> Grid:
    """Transforms each column."""
    return list(zip(*[transform(*column) for column in zip(*grid)]))


@dataclass(frozen=True, slots=True)
class _Strip:
    """The part of one row of squares that is within a block. Squares are counted from the block's first."""

    point: Point  # at its sample
    top: Value  # the first of its two rows of results
    origin: Value  # of the row, which may come before the block
    first: Value
    end: Value


class _Winograd:
    def __init__(self, frame: Frame, core: Winograd) -> None:
        assert core.blocking is not None
        self._frame, self._b, self._size = frame, frame.b, frame.size
        self._core, self._blocking = core, core.blocking
        self._lanes, self._width = frame.b.target.lanes(DType.float32), frame.b.target.panel_width(DType.float32)
        self._in_one_block = never_negative(core.blocking.channels - core.channel.extent)
        self._order = memory.woven_order(self._lanes)  # the square in each lane

    def emit(self) -> None:
        b, core, blocking, height = self._b, self._core, self._blocking, self._b.target.tile_rows
        filters, channels = self._size(core.weight.rows.extent), self._size(core.channel.extent)
        panels, most_rows = ceil_div(core.squares, self._width), None if self._in_one_block else blocking.rows
        with (
            tasks(
                self._frame, (), core.weight.rows.extent, panels, most_panels=blocking.panels, most_rows=most_rows
            ) as task,
            b.loop(channels, step=blocking.channels) as first,
        ):
            depth = b.lesser(channels - first, blocking.channels)
            self._transform_image(task, first, depth)
            with b.loop(task.tiles[1], start=task.tiles[0]) as tile:
                count = b.lesser(filters - tile * height, height)
                kept = b.constant(0) if self._in_one_block else (tile - task.tiles[0]) * height
                with b.loop(count) as row:
                    self._transform_weights(task.point.at(core.weight.rows, tile * height + row), row, first, depth)
                self._multiply(task, tile, count, first, depth)
                with b.loop(count) as row:
                    self._transform_sums(task, row, kept + row, first > 0)
                with b.when(first + depth >= channels), self._strips(task) as strip, b.loop(count) as row:
                    self._finish(strip, tile * height + row, kept + row)

    def _place(self, buffer: Buffer, *subscripts: int | Value) -> Value:
        assert buffer.strides is not None
        pointer = self._frame.pointers[buffer]
        terms = [self._size(stride) * subscript for stride, subscript in zip(buffer.strides, subscripts)]
        for term in sorted(terms, key=lambda term: (term.known is not None, term.depth)):
            pointer = self._b.offset(pointer, F32, term)
        return pointer

    @contextmanager
    def _strips(self, task: Task) -> Iterator[_Strip]:
        b, core = self._b, self._core
        across, down = (b.greater(self._size(ceil_div(axis.extent, 2)), 1) for axis in (core.x, core.y))
        first = task.panels[0] * self._width
        end = b.lesser(task.panels[1] * self._width, self._size(core.squares))
        with b.loop(b.ceil_div(end, across), start=first // across) as row:
            origin, point = row * across - first, task.point.at(core.sample, row // down)
            yield _Strip(point, row % down * 2, origin, b.greater(origin, 0), b.lesser(origin + across, end - first))

    def _pixels(self, point: Point, row: Value, column: Value, lanes: int) -> Value:
        """Of the padded image, from a column that may be as far to its left as the margin."""
        core = self._core
        counter = Axis("column.first", core.column.extent - lanes + 1)
        vector = point.at(core.row, row).vector(core.column, counter, column + core.MARGIN, 1, lanes)
        return self._b.splat(evaluate(vector, core.image), lanes)

    def _prefetch_pixels(self, point: Point, row: Value, column: Value) -> None:
        core = self._core
        for element in elements_in(core.image):
            memory.prefetch(point.at(core.row, row).at(core.column, column + core.MARGIN), element)

    def _transform_image(self, task: Task, first: Value, depth: Value) -> None:
        b, lanes = self._b, self._lanes
        with (
            b.loop(depth, step=_CHANNELS_TOGETHER) as group,
            self._strips(task) as strip,
            b.loop(strip.end, start=strip.first - strip.first % lanes, step=lanes) as square,
            b.loop(group + _CHANNELS_TOGETHER, start=group) as channel,
        ):
            point, left = strip.point.at(self._core.channel, first + channel), square - strip.origin
            pairs = [[self._pixels(point, strip.top + y, 2 * left + x, 2 * lanes) for x in (0, 2)] for y in range(4)]
            for y in range(4):
                later = strip.point.at(self._core.channel, first + channel + _CHANNELS_TOGETHER)
                self._prefetch_pixels(later, strip.top + y, 2 * left + 2)
            # A vector may begin with the last squares of the strip before, which are there already.
            earlier = (b.constants(self._order, I32) - b.greater(-left, 0).to(I32)) >> 31
            for y, row in enumerate(_down(_of_pixels, pairs)):
                apart = [b.shuffle(pair, pair, [2 * n + odd for n in self._order]) for pair in row for odd in (0, 1)]
                for x, value in enumerate(_of_pixels(*apart)):
                    panel, lane = square // self._width, square % self._width
                    place = self._place(self._blocking.packed, 4 * y + x, panel, channel, lane)
                    # LLVM would turn a select into a masked store, which some processors take dozens of cycles for.
                    new, old = value.bits_as(I32), b.load(place, I32.times(lanes))
                    b.store(place, new ^ ((new ^ old) & earlier))

    def _weights(self, point: Point, channel: Value, tap: int | Value, lanes: int) -> Value:
        """Some weights in the order in which they lie."""
        core, depth = self._core, self._core.weight.depth
        step = self._size(core.channel.extent) * tap + channel if core.channels_last else channel * 9 + tap
        if lanes == 1:
            return evaluate(point.at(depth, step), core.weight.value)
        vector = point.vector(depth, Axis("tap.first", depth.extent - lanes + 1), step, 1, lanes)
        return self._b.splat(evaluate(vector, core.weight.value), lanes)

    def _transform_weights(self, point: Point, row: Value, first: Value, depth: Value) -> None:
        b = self._b
        with b.loop(depth, step=8) as channel:
            if self._core.channels_last:
                taps = [self._weights(point, first + channel, tap, 8) for tap in range(9)]
            else:
                low, high, last = (
                    four_columns([self._weights(point, first + channel, 9 * n + tap, 4) for n in range(8)])
                    for tap in (0, 4, 5)
                )
                taps = [*low, *high, last[3]]
            for y, sums in enumerate(_down(_of_taps, [taps[:3], taps[3:6], taps[6:]])):
                for x, value in enumerate(_of_taps(*sums)):
                    b.store(self._place(self._blocking.weights, 4 * y + x, row, channel), value)

    def _multiply(self, task: Task, tile: Value, count: Value, first: Value, depth: Value) -> None:
        b, blocking, (first_panel, end_panel) = self._b, self._blocking, task.panels
        columns = Axis("square", self._core.squares)
        with b.loop(16) as plane:
            self._prefetch_weights(task.point, (tile + 1) * b.target.tile_rows, first, plane)
            start = self._place(blocking.weights, plane)
            rows = Rows(task.point, self._core.weight, start, blocking.weights.shape[2], 1, count, depth)
            with b.loop(end_panel - first_panel) as panel:
                rows.multiply(
                    self._place(blocking.packed, plane, panel),
                    self._place(blocking.sums, plane, 0, panel * self._width),
                    blocking.panels * self._width,
                    resume=b.constant(False, BOOL),
                    columns=columns,
                    panel_number=first_panel + panel,
                )

    def _prefetch_weights(self, point: Point, first_filter: Value, first: Value, part: Value) -> None:
        """Asks for a sixteenth of the next tile's."""
        b, weight = self._b, self._core.weight
        if self._core.channels_last:
            return
        [element] = elements_in(weight.value)
        share = -(-9 * self._blocking.channels * element.dtype.size // 16)
        for row in range(b.target.tile_rows):
            start = memory.address(point.at(weight.rows, first_filter + row).at(weight.depth, first * 9), element)
            for offset in range(0, share, CACHE_LINE):
                b.prefetch(b.offset(b.offset(start, I8, part * share), I8, offset))

    def _transform_sums(self, task: Task, row: Value, kept: Value, resume: Value) -> None:
        b, lanes, blocking = self._b, self._lanes, self._blocking
        woven = [self._order.index(n // 2) + n % 2 * lanes for n in range(2 * lanes)]
        with b.loop((task.panels[1] - task.panels[0]) * self._width, step=lanes) as square:
            sums = [b.load(self._place(blocking.sums, plane, row, square), F32.times(lanes)) for plane in range(16)]
            for y, halfway in enumerate(_down(_of_sums, [sums[n : n + 4] for n in range(0, 16, 4)])):
                even, odd = _of_sums(*halfway)
                place, value = self._place(blocking.results, kept, y, 2 * square), b.shuffle(even, odd, woven)
                b.store(place, value + b.select(resume, b.load(place, value.type), 0.0))

    def _finish(self, strip: _Strip, filter_: Value, kept: Value) -> None:
        b, core = self._b, self._core
        left = 2 * (strip.first - strip.origin)
        length = b.lesser(2 * (strip.end - strip.first), self._size(core.x.extent) - left)
        with b.loop(b.lesser(self._size(core.y.extent) - strip.top, 2)) as y:
            point = strip.point.at(core.weight.rows, filter_).at(core.y, strip.top + y)
            results = self._place(self._blocking.results, kept, y, 2 * strip.first)
            for vector, offset in stretch(point, core.x, left, length, self._lanes):
                result = Cell(b.load(b.offset(results, F32, offset), F32.times(self._lanes)))
                unsure = (result.value - result.value).differs(0.0)
                with b.when(b.any_lane(unsure if vector.tail is None else unsure & vector.tail), carry=[result]):
                    result.value = b.select(unsure, self._direct(point, strip.top + y, left + offset), result.value)
                run_epilogue(vector, result.value)

    def _direct(self, point: Point, y: Value, x: Value) -> Value:
        b, core = self._b, self._core
        total = Cell(b.constant(0.0, F32.times(self._lanes)))
        with b.loop(9, carry=[total]) as tap, b.loop(self._size(core.channel.extent), carry=[total]) as channel:
            pixels = self._pixels(point.at(core.channel, channel), y + tap // 3, x + tap % 3, self._lanes)
            total.value = b.fma(pixels, self._weights(point, channel, tap, 1), total.value)
        return total.value
