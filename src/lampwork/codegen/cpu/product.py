"""Matrix products and convolutions.

for each block of columns, and range of rows, that is this thread's:
    for each block of the depth:
        pack the right operand's block into panels
        for each band of rows, of each product that shares that operand:
            for each tile of its rows, and each panel:
                run the register tile
            if that was the last of the depth: run the kernel's statements on the band's sums

With few rows, packing would be much of the work. Each panel is then packed alone, in the first-level cache, and meets
all the rows there.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace

from lampwork.codegen.cpu import elements, memory
from lampwork.codegen.cpu.epilogue import finish_flipped, finish_rows, written_and_read
from lampwork.codegen.cpu.factors import Ahead, Panel, Rows, is_dense, rows_of
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.next_block import NextBlock
from lampwork.codegen.cpu.packing import Block
from lampwork.codegen.cpu.tasks import PACKING, PACKING_FROM_MEMORY, Grid, Task, tasks
from lampwork.codegen.cpu.tile import UNROLL
from lampwork.codegen.cpu.values import Cell, Register
from lampwork.ir.index import ceil_div
from lampwork.ir.loops import Blocking, Product
from lampwork.schedule.machine import CACHE_LINE

_PAGE = 4096
_FETCHING_PANELS, _WIDE_PANEL = 3, 64


def emit_product(frame: Frame, core: Product, blocking: Blocking) -> None:
    _Product(frame, core, blocking).emit()


class _Product:
    def __init__(self, frame: Frame, core: Product, blocking: Blocking) -> None:
        self._frame, self._b, self._size, self._core, self._blocking = frame, frame.b, frame.size, core, blocking
        self._dtype = core.right.dtype
        self._scalar = elements.register_type(self._dtype)
        self._width, self._tile_rows = frame.b.target.panel_width(self._dtype), frame.b.target.tile_rows
        self._sums_stride = frame.size(blocking.panels * self._width)

    def emit(self) -> None:
        b, size, core, blocking = self._b, self._size, self._core, self._blocking
        steps, deepest = size(core.depth[0].extent), size(blocking.depth)
        if core.left.copy is None and not blocking.streams_right:
            # Where a symbolic size turns out to be one panel, that can have the room of them all.
            deepest = b.select(size(core.columns.extent) <= self._width, deepest * size(blocking.panels), deepest)
        keeps_sums = steps > (0 if blocking.packs_singly else deepest)  # from one block or panel to the next
        with self._tasks(keeps_sums) as task, b.loop(b.ceil_div(b.greater(steps, 1), deepest)) as number:
            block = Block(core, blocking, task, (number * deepest, b.lesser((number + 1) * deepest, steps)))
            if blocking.packs_singly:
                self._run_panels(block)
            else:
                self._run_siblings(block, keeps_sums)

    def _run_siblings(self, block: Block, keeps_sums: Register) -> None:
        b, task = self._b, block.task
        block.pack()
        self._panel(block, task.panels[1] - task.panels[0] - 1).prepare()
        before = Cell(b.constant(0))  # the tiles of earlier siblings
        with b.loop(self._frame.kernel.siblings, carry=[before]) as sibling:
            frame = self._frame if sibling.known == 0 else self._frame.of_sibling(sibling)
            first, end = (tile - before.value for tile in task.tiles)
            point = replace(task.point, frame=frame, values=task.point.values | frame.sizes)
            own = Task(point, task.panels, (first if sibling.known == 0 else b.greater(first, 0), end))
            _Product(frame, self._core, self._blocking)._run_bands(own, block, first * self._tile_rows, keeps_sums)
            before.value = before.value + self._tiles(frame)

    def _run_panels(self, block: Block) -> None:
        b, core, task, (first_step, end_step) = self._b, self._core, block.task, block.steps
        assert self._frame.kernel.siblings == 1
        top, following = task.tiles[0] * self._tile_rows, NextBlock(block)
        count = b.lesser(task.tiles[1] * self._tile_rows, self._size(core.left.rows.extent)) - top
        rows = rows_of(task.point, core.left, top, count, first_step, block.depth)
        with b.loop(task.panels[1], start=task.panels[0], carry=[following.calls_made]) as number:
            single = replace(block, task=replace(task, panels=(number, number + 1)))
            single.pack()
            panel = self._panel(single, b.constant(0))
            panel.prepare()
            with b.loop(count, step=self._tile_rows, carry=[following.calls_made]) as row:
                tile = rows.tile(row)
                place = b.offset(self._sums(row), self._scalar, (number - task.panels[0]) * self._width)
                tile.multiply(panel, place, self._sums_stride, first_step > 0, following.share_of(tile))
        with b.when(end_step >= self._size(core.depth[0].extent)), b.loop(count, step=self._blocking.band) as row:
            self._finish(task, (top + row, b.lesser(count - row, self._blocking.band)), self._sums(row))

    def _tiles(self, frame: Frame) -> Register:
        return self._b.ceil_div(frame.size(self._core.left.rows.extent), self._tile_rows)

    def _tasks(self, keeps_sums: Register) -> AbstractContextManager[Task]:
        b, frame, core, blocking = self._b, self._frame, self._core, self._blocking
        tiles = sum([self._tiles(frame.of_sibling(n)) for n in range(1, frame.kernel.siblings)], self._tiles(frame))
        vectors = self._size(ceil_div(core.columns.extent, b.target.lanes(self._dtype)))
        packing = PACKING_FROM_MEMORY if blocking.streams_right else PACKING
        most_rows = b.select(keeps_sums, self._size(blocking.rows), 1 << 40)
        grid = Grid(tiles, vectors, b.target.tile_vectors, packing)
        return tasks(frame, core.batch, grid, most_panels=self._size(blocking.panels), most_rows=most_rows)

    def _run_bands(self, task: Task, block: Block, first_kept: Register, keeps_sums: Register) -> None:
        """`first_kept` is the row whose partial sums would come first in scratch."""
        b, core, blocking, (first_step, end_step) = self._b, self._core, self._blocking, block.steps
        panels, is_last = task.panels[1] - task.panels[0], end_step >= self._size(core.depth[0].extent)
        top, bottom = task.tiles[0] * self._tile_rows, task.tiles[1] * self._tile_rows
        bottom = b.lesser(bottom, self._size(core.left.rows.extent))
        following = NextBlock(block) if blocking.streams_right else None
        counters = [following.calls_made] if following else []
        with b.loop(bottom, start=top, step=blocking.band, carry=counters) as first_row:
            count = b.lesser(bottom - first_row, blocking.band)
            band = rows_of(task.point, core.left, first_row, count, first_step * block.taps, block.depth)
            kept = b.select(keeps_sums, first_row - first_kept, 0)
            with b.loop(count if blocking.band > self._tile_rows else 1, step=self._tile_rows, carry=counters) as row:
                tile, sums = band.tile(row), self._sums(row + kept)
                with b.loop(panels, carry=counters) as panel:
                    if blocking.prefetches_results:
                        with b.when(is_last, hoists=True):
                            self._prefetch_results(task, first_row + row, panel)
                    place = b.offset(sums, self._scalar, panel * self._width)
                    ahead = following.share_of(tile) if following else self._ahead(tile, panel, panels)
                    tile.multiply(self._panel(block, panel), place, self._sums_stride, first_step > 0, ahead)
            with b.when(is_last):
                self._finish(task, (first_row, count), self._sums(kept))

    def _panel(self, block: Block, number: Register) -> Panel:
        core, start, first = self._core, block.panel(number), block.task.panels[0]
        return Panel(self._frame, self._dtype, start, block.depth, core.columns, first + number, is_dense(core.left))

    def _sums(self, row: Register) -> Register:
        return self._b.offset(self._frame.pointers[self._blocking.sums], self._scalar, row * self._sums_stride)

    def _ahead(self, left: Rows, number: Register, panels: Register) -> Ahead | None:
        b, factor = self._b, left.factor
        is_large = self._size(factor.rows.extent * factor.depth.extent * self._dtype.size) > b.target.l1_bytes
        if is_large.known == 0 or factor.copy is not None:
            return None
        if b.target.tile.in_pairs:
            # The unit is quick, so every panel must fetch some of the next rows for the fetching to keep up.
            top, bottom = (n * self._tile_rows // panels for n in (number, number + 1))
            return Ahead(top < bottom, (top + self._tile_rows) * self._size(left.row_stride * 2), bottom - top)
        # A few panels each fetch a share of the next tile of rows. One would wait for memory, and all would
        # spend instructions on it. A wide one takes long enough by itself.
        next_tile = self._size(left.row_stride * self._tile_rows * self._dtype.size)
        fetching = b.lesser(panels, _FETCHING_PANELS) if self._width < _WIDE_PANEL else b.constant(1)
        share = b.ceil_div(left.depth * self._dtype.size, fetching)
        # The processor follows rows that span pages by itself, if only one panel reads them.
        is_followed = fetching.equals(1) & (share >= _PAGE)
        start = b.select(is_followed, 4 * CACHE_LINE, next_tile + number * share)
        return Ahead(is_large & (number < fetching), start, b.ceil_div(UNROLL * self._dtype.size, fetching))

    def _prefetch_results(self, task: Task, first_row: Register, number: Register) -> None:
        """Asks for what the statements will touch, so that it arrives while the tile runs."""
        b, core = self._b, self._core
        if self._blocking.flipped is not None:
            # They lie along the rows, so each column needs a line. Tiles that share one take turns at the columns.
            turns = max(CACHE_LINE // self._dtype.size // self._tile_rows, 1)
            left, point = (task.panels[0] + number) * self._width, task.point.at(core.left.rows, first_row)
            with b.loop(left + self._width, start=left + first_row // self._tile_rows % turns, step=turns) as column:
                for element in written_and_read(self._frame.kernel, core.columns, core.left.rows):
                    memory.prefetch(point.at(core.columns, column), element)
            return
        point = task.point.at(core.columns, (task.panels[0] + number) * self._width)
        if touched := written_and_read(self._frame.kernel, core.left.rows, core.columns):
            with self._b.loop(self._tile_rows) as row:
                for element in touched:
                    memory.prefetch(point.at(core.left.rows, first_row + row), element, self._width)

    def _finish(self, task: Task, rows: tuple[Register, Register], sums: Register) -> None:
        if (flipped := self._blocking.flipped) is None:
            finish_rows(task.point, self._core, rows, task.panels, sums, self._sums_stride)
        else:
            finish_flipped(task.point, self._core, rows, task.panels, sums, self._sums_stride, flipped)
