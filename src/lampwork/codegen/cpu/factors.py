"""Calls register tiles on rows of a factor, copying the rows first if they cannot be read in place."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lampwork.codegen.cpu import elements, last_columns, memory
from lampwork.codegen.cpu.expressions import evaluate
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.matrix_unit import pair_up
from lampwork.codegen.cpu.points import Point
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.tile import TILE_PARAMETERS, Tile
from lampwork.codegen.cpu.transpose import transpose
from lampwork.codegen.cpu.values import I64, VOID, Register
from lampwork.codegen.cpu.walks import stretch
from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, Index, stride_along
from lampwork.ir.loops import Element, Factor
from lampwork.schedule.pairs import stored_bfloat16

# A tile of all the rows wastes less than a fiftieth of the work on a factor this tall.
_TALL = 256


@dataclass(frozen=True, slots=True)
class Ahead:
    """What a tile prefetches of each row, if `wanted`. See `TILE_PARAMETERS`."""

    wanted: Register
    start: Register
    step: Register


@dataclass(frozen=True, slots=True)
class Patch:
    """A few rows of other memory, which a tile prefetches a little of with each step. See `TILE_PARAMETERS`."""

    start: Register
    step: Register
    row_stride: Register


@dataclass(frozen=True, slots=True)
class Panel:
    """One of those along `columns`, packed."""

    frame: Frame
    dtype: DType
    start: Register
    depth: Register
    columns: Axis
    number: Register
    meets_dense_rows: bool

    @property
    def remaining(self) -> Register:
        """The columns from its first on."""
        size, width = self.frame.size(self.columns.extent), self.frame.b.target.panel_width(self.dtype)
        return size if size.known is not None and size.known <= width else size - self.number * width

    @property
    def dotted(self) -> Register:
        """How many of its columns are dot products."""
        if not self._may_dot:
            return self.frame.b.constant(0)
        return last_columns.dotted(self.dtype, self.remaining, self.depth)

    @property
    def _may_dot(self) -> bool:
        target = self.frame.b.target
        overhangs = self.columns.extent % target.lanes(self.dtype) != 0
        return self.meets_dense_rows and overhangs and not target.tile.in_pairs

    @property
    def widths(self) -> list[int]:
        """In vectors, of the tiles that it may need."""
        b, columns = self.frame.b, self.columns.extent
        lanes, wide = b.target.lanes(self.dtype), b.target.tile_vectors
        if not isinstance(columns, int):
            return [*range(1, wide + 1)]
        last = columns % (wide * lanes)
        dotted = last_columns.dotted(self.dtype, b.constant(last), self.depth).known if self._may_dot else 0
        widths = {-(-(last - int(count)) // lanes) for count in ((0, last % lanes) if dotted is None else (dotted,))}
        return sorted((widths | {wide * (columns >= wide * lanes)}) - {0})

    def prepare(self) -> None:
        """Once it is packed, and before the first tile."""
        b, dotted = self.frame.b, self.dotted
        first = b.offset(self.start, elements.register_type(self.dtype), self.remaining - dotted)
        last_columns.turn(self.dtype, first, dotted, self.depth)


@dataclass(frozen=True, slots=True)
class Rows:
    """Some rows of a factor, over a stretch of its depth. Strides are in elements."""

    point: Point
    factor: Factor
    start: Register
    row_stride: Index
    depth_stride: Index
    count: Register
    depth: Register

    @property
    def _stored_as(self) -> DType:
        return DType.bfloat16 if self.point.b.target.tile.in_pairs else self.factor.value.dtype

    def tile(self, first: Register) -> Rows:
        """As many of the rows from `first` on as one register tile takes."""
        b, scalar = self.point.b, elements.storage_type(self._stored_as)
        start = b.offset(self.start, scalar, first * self.point.frame.size(self.row_stride))
        return replace(self, start=start, count=b.lesser(self.count - first, b.target.tile_rows))

    def multiply(
        self, panel: Panel, sums: Register, sums_stride: Register, resume: Register, ahead: Ahead | Patch | None = None
    ) -> None:
        b, size, dtype = self.point.b, self.point.frame.size, self.factor.value.dtype
        row_stride, depth_stride = (size(n * self._stored_as.size) for n in (self.row_stride, self.depth_stride))
        results = sums_stride * dtype.size, self.count, resume
        prefetching = (ahead.start, ahead.step) if ahead else (b.constant(0), b.constant(0))
        if isinstance(ahead, Patch):
            depth_stride = ahead.row_stride
            prefetching = b.pure(I64, f"ptrtoint {ahead.start} to i64", ahead.start), ahead.step
        lanes, dotted = b.target.lanes(dtype), panel.dotted
        vectors = b.ceil_div(panel.remaining - dotted, lanes)
        if widths := panel.widths:
            function = self._tile(widths[0], ahead)
            for width in widths[1:]:
                function = b.select(vectors >= width, self._tile(width, ahead), function)
            with b.when(vectors > 0, hoists=True):
                operands = self.start, row_stride, panel.start, self.depth
                b.call(function, VOID, *operands, sums, *results, depth_stride, *prefetching)
        first, its_sums = (
            b.offset(start, elements.register_type(dtype), vectors * lanes) for start in (panel.start, sums)
        )
        last_columns.multiply(dtype, first, dotted, self.start, row_stride, self.depth, its_sums, *results)

    def _tile(self, vectors: int, ahead: Ahead | Patch | None) -> Register:
        """Each variant takes time to compile, so only the tile that does most of the work has them all."""
        b, rows = self.point.b, self.factor.rows.extent
        most, wide = b.target.tile_rows, b.target.tile_vectors

        def named(height: int, reading: str) -> Register:
            tile = Tile(self.factor.value.dtype, height, vectors, wide, reading)
            return b.function(tile.name, VOID, [*TILE_PARAMETERS.values()])

        if b.target.tile.in_pairs:
            return named(most, "pairs")
        reading = "strided" if self.depth_stride != 1 else "dense" if ahead is None else "prefetching"
        reading = "streaming" if isinstance(ahead, Patch) else reading
        *lower, tallest = _heights(rows, most) if isinstance(rows, int) or vectors == wide else [most]
        chosen = named(tallest, reading)
        if isinstance(ahead, Ahead) and reading == "prefetching" and vectors == wide:
            chosen = b.select(ahead.wanted, chosen, named(tallest, "dense"))
        for height in reversed(lower):
            chosen = b.select(self.count <= height, named(height, reading.replace("prefetching", "dense")), chosen)
        return chosen


def is_dense(factor: Factor) -> bool:
    """Whether tiles find its steps side by side."""
    if factor.copy is not None:
        return factor.copy_along == factor.depth
    return isinstance(factor.value, Element) and stride_along(factor.value.offset, factor.depth) == 1


def _heights(rows: Index, most: int) -> list[int]:
    """The heights of tile that a factor needs, lowest first."""
    if not isinstance(rows, int):
        return [2, 4, most]
    last = -(-(rows % most) // 2) * 2 or most
    return [last] if rows <= most else [most] if last == most or rows >= _TALL else [last, most]


def copy_width(target: Target, dtype: DType) -> int:
    return max(target.lanes(dtype), 8)


def rows_of(
    point: Point, factor: Factor, first_row: Register, count: Register, first_step: Register, depth: Register
) -> Rows:
    b = point.b
    if factor.copy is None:
        stored = stored_bfloat16(factor.value) if b.target.tile.in_pairs else factor.value
        assert isinstance(stored, Element)
        start = memory.address(point.at(factor.rows, first_row).at(factor.depth, first_step), stored)
        row_stride, depth_stride = (stride_along(stored.offset, axis) for axis in (factor.rows, factor.depth))
        assert row_stride is not None and depth_stride is not None
        return Rows(point, factor, start, row_stride, depth_stride, count, depth)

    start, (room, pitch), dtype = point.frame.pointers[factor.copy], factor.copy.shape, factor.copy.dtype
    scalar, size = elements.storage_type(dtype), point.frame.size
    rows, steps = (factor.rows, first_row, count), (factor.depth, first_step, depth)
    (line, first_line, lines), (along, first, length) = (
        (rows, steps) if factor.copy_along == factor.depth else (steps, rows)
    )
    width = copy_width(b.target, dtype) if along == factor.depth or b.target.tile.in_pairs else 8
    aligned = along == factor.depth and factor.depth_block % width == 0
    with b.loop(lines) as number:
        destination, at_line = b.offset(start, scalar, number * size(pitch)), point.at(line, first_line + number)
        for vector, offset in stretch(at_line, along, first, length, width, aligned=aligned):
            value = b.splat(evaluate(vector, factor.value), vector.width)
            b.store(b.offset(destination, scalar, offset), elements.to_storage(value, dtype))
    if along == factor.depth:
        return Rows(point, factor, start, pitch, 1, count, depth)
    if not b.target.tile.in_pairs:
        return Rows(point, factor, start, 1, pitch, count, depth)
    # The matrix unit reads only along the depth. The pairs take half the room, and their transpose the other half.
    pair_up(start, depth, size(pitch))
    turned = b.offset(start, scalar, size(room // 2 * pitch))
    transpose(start, size(pitch), turned, size(room // 2), b.ceil_div(depth, 2), count)
    return Rows(point, factor, turned, room, 1, count, depth)
