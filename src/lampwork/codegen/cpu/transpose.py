"""Transposes a block of float32, for operands and results that lie across the axis that a tile wants vectors along."""

from __future__ import annotations

from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.values import F32, I64, POINTER, VOID, Value

TRANSPOSE = "lampwork_transpose"


def transpose(
    source: Value, source_stride: Value, result: Value, result_stride: Value, rows: Value, columns: Value
) -> None:
    """`result[c, r] = source[r, c]`, with strides in elements."""
    source.builder.call(TRANSPOSE, VOID, source, source_stride, result, result_stride, rows, columns)


def emit_transpose(target: Target) -> Builder:
    b = Builder(target, TRANSPOSE, [POINTER, I64, POINTER, I64, I64, I64])
    source, source_stride, result, result_stride, rows, columns = b.parameters

    def read(row: Value, column: Value, lanes: int) -> Value:
        return b.load(b.offset(b.offset(source, F32, row * source_stride), F32, column), F32.times(lanes))

    def write(row: Value, column: Value, value: Value) -> None:
        b.store(b.offset(b.offset(result, F32, column * result_stride), F32, row), value)

    def in_halves(first: Value, second: Value, picks: list[int]) -> Value:
        """The same shuffle in each group of four lanes, which is the kind that every processor does cheaply."""
        return b.shuffle(first, second, [half + pick for half in (0, 4) for pick in picks])

    whole_rows, whole_columns = rows - rows % 8, columns - columns % 4
    with b.loop(whole_rows, step=8) as row, b.loop(whole_columns, step=4) as column:
        r0, r1, r2, r3 = (b.shuffle(read(row + n, column, 4), read(row + n + 4, column, 4), range(8)) for n in range(4))
        for pair, picks in enumerate(([0, 8, 1, 9], [2, 10, 3, 11])):
            upper, lower = in_halves(r0, r1, picks), in_halves(r2, r3, picks)
            write(row, column + 2 * pair, in_halves(upper, lower, [0, 1, 8, 9]))
            write(row, column + 2 * pair + 1, in_halves(upper, lower, [2, 3, 10, 11]))
    first_row = b.select(whole_columns < columns, 0, whole_rows)
    with (
        b.loop(rows, start=first_row) as row,
        b.loop(columns, start=b.select(row < whole_rows, whole_columns, 0)) as column,
    ):
        write(row, column, read(row, column, 1))
    return b
