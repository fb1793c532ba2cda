"""A loop among the groups of a program, and then among its steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lampwork.ir import graph as ir
from lampwork.ir.index import Index, dense_strides, estimate
from lampwork.ir.loops import Buffer, Element, Home
from lampwork.passes.rewriting import rewrite
from lampwork.schedule.groups import Group
from lampwork.schedule.kernels import Launch


@dataclass(eq=False, slots=True)
class LoopGroup(Group):
    """It has no statements, as its body is scheduled apart. It `updates` the buffers that it carries."""

    loop: ir.Loop = field(kw_only=True)
    operands: Sequence[Buffer] = field(kw_only=True)

    def loaded(self) -> list[Element]:
        return [Element(buffer, (0,) * len(buffer.shape)) for buffer in self.operands]

    def written(self) -> list[Buffer]:
        return [buffer for buffer in self.operands if buffer in self.updates]

    def body(self) -> ir.Graph:
        """With each input laid out as its operand is."""

        def laid_out(node: ir.Node) -> ir.Node:
            if not isinstance(node.op, ir.Input):
                return node
            strides = self.operands[node.op.position].strides
            assert strides is not None
            return replace(node, op=ir.Input(node.op.position, strides))

        body = rewrite(self.loop.body, laid_out)
        inputs = {node.op.position: node for node in body.nodes if isinstance(node.op, ir.Input)}
        body.writes = [ir.Write(inputs[at], write.value) for at, write in zip(self.loop.carried, body.writes)]
        return body


@dataclass(frozen=True, slots=True)
class LoopEdge:
    """The start or the end of a loop. The steps between the two are its body."""

    loop: ir.Loop
    buffers: tuple[Buffer, ...]  # for its operands
    is_start: bool


def enclosed(group: LoopGroup, body: Sequence[Launch | LoopEdge]) -> list[Launch | LoopEdge]:
    """The steps of the whole loop, on the buffers of the program around it."""

    def outer(buffer: Buffer) -> Buffer:
        return group.operands[buffer.position] if buffer.home is Home.INPUT else buffer

    steps: list[Launch | LoopEdge] = [LoopEdge(group.loop, tuple(group.operands), True)]
    for step in body:
        if isinstance(step, Launch):
            written, origins = (
                frozenset(map(outer, step.written)),
                tuple(dict.fromkeys([*step.origins, *group.origins])),
            )
            step = replace(step, written=written, origins=origins)
        steps.append(replace(step, buffers=tuple(map(outer, step.buffers))))
    return [*steps, LoopEdge(group.loop, tuple(group.operands), False)]


def loops_around(steps: Sequence[object], at: int) -> list[ir.Loop]:
    loops: list[ir.Loop] = []
    for edge in steps[:at]:
        if isinstance(edge, LoopEdge):
            loops = [*loops, edge.loop] if edge.is_start else loops[:-1]
    return loops


def dense_like(shape: ir.Shape, strides: ir.Shape) -> ir.Shape:
    """Strides without gaps or overlaps, in the order of the given ones."""
    order = sorted(range(len(shape)), key=lambda dim: -estimate(strides[dim]))
    dense: dict[int, Index] = dict(zip(order, dense_strides([shape[dim] for dim in order])))
    return tuple([dense[dim] for dim in range(len(shape))])
