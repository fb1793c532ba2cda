"""Work that isn't loops over elements: a routine is called on whole buffers, and nothing fuses with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, Index, estimate, never_negative, product, stride_along, substitute, symbols
from lampwork.ir.loops import Buffer, Element, Expr, Home, Kernel, Loops, Routine
from lampwork.schedule.groups import Group, typical
from lampwork.schedule.kernels import Launch

# A library's matrix unit works on tiles of 32, and a call of it costs microseconds and the fusion of what follows.
_LEAST_LIBRARY_SIDE, _LEAST_LIBRARY_WORK = 32, 1 << 22
_LARGEST_INT = (1 << 31) - 1


@dataclass(eq=False, slots=True)
class RoutineGroup(Group):
    """It has no statements. The routine is given the operands, then the result, then the scratch."""

    routine: Routine = field(kw_only=True)
    operands: Sequence[Buffer] = field(kw_only=True)
    result: Buffer = field(kw_only=True)
    work: Index = field(kw_only=True)
    scratch: Sequence[Buffer] = field(kw_only=True, default=())

    def loaded(self) -> list[Element]:
        return [Element(buffer, (0,) * len(buffer.shape)) for buffer in self.operands]

    def written(self) -> list[Buffer]:
        return [self.result]

    def launch(self) -> Launch:
        buffers = (*self.operands, self.result)
        arguments = [Buffer((b.span,), b.dtype, Home.ARENA, (1,), at) for at, b in enumerate(buffers)]
        sizes = symbols([*self.routine.numbers, *[buffer.span for buffer in (*buffers, *self.scratch)]])
        kernel = Kernel(tuple(arguments), tuple(sizes), tuple(self.scratch), Loops(()), (), routine=self.routine)
        return Launch(kernel, buffers, frozenset([self.result]), self.work, tuple(self.origins))


def ordering(op: ir.Order, source: Buffer, result: Buffer) -> RoutineGroup:
    """Both buffers are row-major."""
    rows, length, count = product(source.shape[:-1]), source.shape[-1], result.shape[-1]
    numbers = rows, length, count, int(op.descending), -1 if op.stable_from is None else op.stable_from
    pairs = Buffer(((4 if op.method == "sort" else 2) * length,), DType.int64, Home.SCRATCH, (1,), 2)
    work = rows * (8 * length + 16 * count * max(estimate(count), 2).bit_length())
    return RoutineGroup(
        (),
        [],
        sealed=True,
        routine=Routine(op.method, numbers),
        operands=[source],
        result=result,
        work=work,
        scratch=[pairs],
    )


def row_sums(operands: Sequence[Buffer], result: Buffer) -> RoutineGroup:
    """All buffers are row-major."""
    (rows, width), [entries], runs = operands[0].shape, operands[1].shape, result.shape[0]
    routine, work = Routine("row_sums", (rows, width, entries, runs)), (entries + runs) * (width + 16) * 4
    return RoutineGroup((), [], sealed=True, routine=routine, operands=operands, result=result, work=work)


def suits_a_library(node: ir.Node) -> bool:
    sides = [*node.shape[-2:], node.args[0].shape[-1]]
    sizes = [*map(typical, sides)]
    is_large = min(sizes) >= _LEAST_LIBRARY_SIDE and sizes[0] * sizes[1] * sizes[2] >= _LEAST_LIBRARY_WORK
    return node.dtype is DType.float32 and product(node.shape[:-2]) == 1 and is_large and max(sizes) <= _LARGEST_INT


def library_product(
    node: ir.Node, read: Callable[[ir.Node, ir.Shape], Expr], dense: Callable[[ir.Node], Buffer], result: Buffer
) -> RoutineGroup:
    """An operand is read where it lies if that is by rows or by columns, and is otherwise made `dense`."""
    operands, numbers = [], [*node.shape[-2:], node.args[0].shape[-1]]
    for operand in node.args:
        rows, columns = Axis("row", operand.shape[-2]), Axis("column", operand.shape[-1])
        point: ir.Shape = (*[0] * (len(operand.shape) - 2), rows, columns)
        if not isinstance(element := read(operand, point), Element) or not (place := _place(element, rows, columns)):
            element, place = Element(dense(operand), point), (0, 0, columns.extent)
        operands.append(element.buffer)
        numbers += place
    routine = Routine("sgemm", tuple(numbers))
    return RoutineGroup(
        (), [], sealed=True, routine=routine, operands=operands, result=result, work=product(numbers[:3])
    )


def _place(element: Element, rows: Axis, columns: Axis) -> tuple[Index, int, Index] | None:
    """Where the matrix starts, whether it is transposed, and its leading dimension."""
    for is_transposed, (major, minor) in enumerate(
        [(rows, columns), (columns, rows)] if element.buffer.strides else ()
    ):
        leading = stride_along(element.offset, major)
        if stride_along(element.offset, minor) == 1 and leading is not None and estimate(leading) <= _LARGEST_INT:
            start = substitute(element.offset, {rows: 0, columns: 0})
            if element.offset == start + leading * major + minor and never_negative(leading - minor.extent):
                return start, is_transposed, leading
    return None
