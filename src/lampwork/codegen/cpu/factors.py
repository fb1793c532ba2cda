"""Calls register tiles on rows of a factor, copying the rows first if they cannot be read in place."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.codegen.cpu import elements, memory
from lampwork.codegen.cpu.expressions import evaluate
from lampwork.codegen.cpu.points import Point
from lampwork.codegen.cpu.tile import TILE_PARAMETERS, Tile
from lampwork.codegen.cpu.values import POINTER, VOID, Value
from lampwork.ir.index import Axis, Index, ceil_div, stride_along
from lampwork.ir.loops import Element, Factor

# A tile of all the rows wastes less than a fiftieth of the work on a factor this tall.
_TALL = 256


@dataclass(frozen=True, slots=True)
class RowTile:
    """Up to `tile_rows` rows of a factor, over a stretch of its depth. Strides are in elements."""

    point: Point
    factor: Factor
    start: Value
    row_stride: Index
    depth_stride: Index
    count: Value
    depth: Value

    def multiply(
        self,
        panel: Value,
        sums: Value,
        sums_stride: int,
        *,
        resume: Value,
        columns: Axis,
        panel_number: Value,
        ahead: tuple[Value, Value] | None = None,
    ) -> None:
        """Multiplies by a panel, which is the given one of those along `columns`."""
        b, size, dtype = self.point.b, self.point.frame.size, self.factor.value.dtype
        reading = "strided" if self.depth_stride != 1 else "dense" if ahead is None else "prefetching"

        def tile(vectors: int) -> Value:
            """The smallest tile that holds the rows."""
            heights = _heights(self.factor.rows.extent, b.target.tile_rows)
            functions = [
                b.function(Tile(dtype, height, vectors, reading).name, VOID, [*TILE_PARAMETERS.values()])
                for height in heights
            ]
            chosen = functions[-1]
            for height, function in reversed([*zip(heights[:-1], functions)]):
                chosen = b.select(self.count <= height, function, chosen)
            return chosen

        lanes, wide = b.target.lanes(dtype), b.target.tile_vectors
        narrow = ceil_div(columns.extent, lanes) % wide
        narrow = (narrow or wide) if isinstance(narrow, int) else wide // 2
        if isinstance(columns.extent, int) and columns.extent <= wide * lanes:
            function = tile(narrow)
        else:
            remaining = size(columns.extent) - panel_number * (wide * lanes)
            function = b.select(remaining <= narrow * lanes, tile(narrow), tile(wide))
        assert function.type == POINTER
        strides = [size(stride * dtype.size) for stride in (self.row_stride, sums_stride, self.depth_stride)]
        prefetching = ahead or (b.constant(0), b.constant(0))
        b.call(
            function,
            VOID,
            self.start,
            strides[0],
            panel,
            self.depth,
            sums,
            strides[1],
            self.count,
            resume,
            strides[2],
            *prefetching,
        )


def _heights(rows: Index, most: int) -> list[int]:
    """The heights of tile that a factor needs, lowest first."""
    if not isinstance(rows, int):
        return [2, 4, most]
    last = -(-(rows % most) // 2) * 2 or most
    return [last] if rows <= most else [most] if last == most or rows >= _TALL else [last, most]


def row_tile(point: Point, factor: Factor, first_row: Value, count: Value, first_step: Value, depth: Value) -> RowTile:
    if factor.copy is None:
        assert isinstance(factor.value, Element)
        start = memory.address(point.at(factor.rows, first_row).at(factor.depth, first_step), factor.value)
        row_stride, depth_stride = (stride_along(factor.value.offset, axis) for axis in (factor.rows, factor.depth))
        assert row_stride is not None and depth_stride is not None
        return RowTile(point, factor, start, row_stride, depth_stride, count, depth)

    b, start, pitch = point.b, point.frame.pointers[factor.copy], factor.copy.shape[1]
    scalar = elements.register_type(factor.value.dtype)
    rows, steps = (factor.rows, first_row, count), (factor.depth, first_step, depth)
    (line, first_line, lines), (along, first, length) = (
        (rows, steps) if factor.copy_along == factor.depth else (steps, rows)
    )
    width = 8

    def copy(at_line: Point, destination: Value, offset: Value, live: Value | None) -> None:
        vector = at_line.vector(along, Axis(along.name + ".first", along.extent), first + offset, 1, width, live)
        b.store(b.offset(destination, scalar, offset), b.splat(evaluate(vector, factor.value), width))

    with b.loop(lines) as number:
        at_line, destination = (
            point.at(line, first_line + number),
            b.offset(start, scalar, number * point.frame.size(pitch)),
        )
        whole = length - length % width if along == factor.depth else b.constant(0)
        if along == factor.depth:
            with b.loop(whole, step=width) as offset:
                copy(at_line, destination, offset, None)
        with b.when(whole < length):
            copy(at_line, destination, whole, length - whole)
    row_stride, depth_stride = (pitch, 1) if along == factor.depth else (1, pitch)
    return RowTile(point, factor, start, row_stride, depth_stride, count, depth)
