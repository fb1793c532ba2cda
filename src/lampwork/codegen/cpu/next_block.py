"""Prefetches the next block of a right operand that comes from main memory, while tiles work on this one."""

from __future__ import annotations

from lampwork.codegen.cpu import memory
from lampwork.codegen.cpu.factors import Patch, Rows
from lampwork.codegen.cpu.packing import Block
from lampwork.codegen.cpu.tile import UNROLL
from lampwork.codegen.cpu.values import I8, Cell, Register
from lampwork.ir.index import stride_along
from lampwork.ir.loops import elements_in
from lampwork.schedule.machine import CACHE_LINE


class NextBlock:
    """Each call of a tile takes its share. Loops around those calls must carry `calls_made`."""

    def __init__(self, block: Block) -> None:
        task, self._block = block.task, block
        self._b, self._size = task.point.b, task.point.frame.size
        self.calls_made = Cell(self._b.constant(0))
        self._calls = self._b.greater((task.panels[1] - task.panels[0]) * (task.tiles[1] - task.tiles[0]), 1)

    def share_of(self, tile: Rows) -> Patch | None:
        """A burst of prefetches stalls, so a tile spreads a few rows over its steps if it can. The rest go now."""
        b, depth = self._b, self._size(self._block.blocking.depth)
        call = self.calls_made.value
        self.calls_made.value = call + 1
        if tile.depth_stride != 1 or b.target.tile.in_pairs:
            rows = b.ceil_div(depth, self._calls)
            self._prefetch_rows(call * rows, b.lesser((call + 1) * rows, depth))
            return None
        groups = b.ceil_div(depth, UNROLL)
        if_few = UNROLL * b.ceil_div(groups, self._calls)  # rows for each call
        pieces = b.greater(self._calls // groups, 1)  # calls for each group of rows
        first = b.lesser(call // pieces * if_few, (groups - 1) * UNROLL)
        self._prefetch_rows(first + UNROLL, b.lesser(first + if_few, depth))
        turns = b.greater(self._block.depth // UNROLL, 1)
        step = b.ceil_div(self._row_bytes + CACHE_LINE, pieces * turns)
        core = self._block.core
        [element] = elements_in(core.right)
        row_stride = self._size((stride_along(element.offset, core.depth[0]) or 0) * element.dtype.size)
        return Patch(b.offset(self._row(first), I8, call % pieces * turns * step), step, row_stride)

    @property
    def _row_bytes(self) -> Register:
        right, (first, end) = self._block.core.right, self._block.task.panels
        [element] = elements_in(right)
        return (end - first) * (self._b.target.panel_width(right.dtype) * element.dtype.size)

    def _row(self, number: Register) -> Register:
        """After the last block of the depth comes the first of the next columns."""
        b, core, task, end_step = self._b, self._block.core, self._block.task, self._block.steps[1]
        [element] = elements_in(core.right)
        wraps = end_step >= self._size(core.depth[0].extent)
        column = b.select(wraps, task.panels[1], task.panels[0]) * b.target.panel_width(core.right.dtype)
        point = task.point.at(core.depth[0], b.select(wraps, 0, end_step) + number).at(core.columns, column)
        return memory.address(point, element)

    def _prefetch_rows(self, first: Register, end: Register) -> None:
        b = self._b
        with b.loop(end, start=first) as number:
            row = self._row(number)
            with b.loop(self._row_bytes + 1, step=CACHE_LINE) as offset:
                b.prefetch(b.offset(row, I8, offset))
