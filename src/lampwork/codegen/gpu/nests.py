"""Where the GPU leaves the CPU's scheduler: after fusion, and before anything that depends on a CPU's vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace

from lampwork.codegen.gpu.siblings import merge_siblings
from lampwork.ir.graph import Graph
from lampwork.ir.index import Axis
from lampwork.ir.loops import Apply, Buffer, Element, Home, Loops, Stage, Statement
from lampwork.ir.origin import Origin
from lampwork.schedule.dependencies import Dependencies
from lampwork.schedule.groups import Gate, Group
from lampwork.schedule.layout import lay_out, loop_order
from lampwork.schedule.nests import into_stages
from lampwork.schedule.scheduler import schedule_with


@dataclass(frozen=True, slots=True)
class Nest:
    """A group whose axes are in the order of its memory, outermost first, and whose buffers all have layouts."""

    outer: tuple[Axis, ...]
    stages: tuple[Stage, ...]
    kept: frozenset[Buffer]  # of the buffers that it writes, those that must reach memory
    origins: tuple[Origin, ...]
    updates: frozenset[Buffer] = frozenset()  # those that it changes in place

    @property
    def statements(self) -> list[Statement]:
        return [statement for stage in self.stages for statement in stage.statements]


class _ForGpu:
    def in_order(self, dependencies: Dependencies, copies: list[Group]) -> list[Group]:
        return _narrowing_scans(
            merge_siblings(dependencies.in_order(), dependencies.needs) + merge_siblings(copies, {})
        )

    def finish(self, group: Group, shared: set[Buffer]) -> Nest:
        return _arrange(group, shared)


def schedule(graph: Graph) -> list[Nest | Gate]:
    return schedule_with(graph, _ForGpu())


def _narrowing_scans(groups: list[Group]) -> list[Group]:
    """A scan whose one user only converts it stores the converted values. A float32 sum runs in float64."""
    scans = {group.written()[0]: group for group in groups if group.statements[0].kind == "scan"}
    reads = Counter(element.buffer for group in groups for element in group.loaded())
    remaining = []
    for group in groups:
        match group.statements:
            case [Statement(Element() as target, Apply("cast", (Element(buffer, subscripts),)), (), "assign")] if (
                buffer in scans
                and reads[buffer] == 1
                and buffer.home is Home.ARENA
                and target.buffer.home is not Home.INPUT
                and (target.buffer.shape, target.subscripts) == (buffer.shape, subscripts)
            ):
                [scan] = scans[buffer].statements
                scans[buffer].statements = [replace(scan, target=Element(target.buffer, scan.stored.subscripts))]
            case _:
                remaining.append(group)
    return remaining


def _arrange(group: Group, shared: Container[Buffer]) -> Nest:
    kept = frozenset(buffer for buffer in group.written() if buffer in shared or buffer.home is not Home.ARENA)
    [first, *_] = group.statements
    if first.kind == "scatter":
        # Atomics make every update independent. Only the outer axes are known to move the target steadily.
        scatter = Stage(Loops(()), (Statement(first.target, first.value, (), first.kind, first.combiner),))
        return Nest(loop_order(first.inner + group.outer, group), (scatter,), kept, tuple(group.origins))

    outer, stages = loop_order(group.outer, group), into_stages(group.statements)
    orders = {stage.loops.axes: loop_order(outer + stage.loops.axes, group) for stage in stages}
    for stage in stages:
        for statement in stage.statements:
            if statement.stored.buffer.strides is None:
                loops = outer if statement.kind == "reduce" else orders[statement.inner]
                lay_out(statement.stored, loops, (), tiled=False)
    ordered = [
        Stage(Loops(tuple([axis for axis in orders[stage.loops.axes] if axis not in outer])), stage.statements)
        for stage in stages
    ]
    return Nest(outer, tuple(ordered), kept, tuple(group.origins), group.updates)
