"""The scheduler's steps, in order."""

from __future__ import annotations

from collections import deque
from typing import Protocol, TypeVar

from lampwork.ir.graph import Graph, Shape
from lampwork.ir.loops import Buffer
from lampwork.passes import optimise
from lampwork.schedule.dependencies import Dependencies
from lampwork.schedule.expansions import fuse_expansions
from lampwork.schedule.fusion import fuse
from lampwork.schedule.general_kernels import generalise
from lampwork.schedule.groups import Gate, Group
from lampwork.schedule.in_place import write_in_place
from lampwork.schedule.kernels import Launch, finish
from lampwork.schedule.layout import lay_out, lay_out_for_scatter, loop_order, wishes_by_buffer
from lampwork.schedule.machine import Machine
from lampwork.schedule.offsets import share_kernels
from lampwork.schedule.orientation import orient
from lampwork.schedule.repeats import LoopEdge, LoopGroup, enclosed
from lampwork.schedule.routines import RoutineGroup
from lampwork.schedule.siblings import join_siblings
from lampwork.schedule.statements import write_statements

Kernel = TypeVar("Kernel")
Kernel_co = TypeVar("Kernel_co", covariant=True)


class Arranger(Protocol[Kernel_co]):
    """The steps that differ between a CPU and a GPU."""

    def in_order(self, dependencies: Dependencies, copies: list[Group]) -> list[Group]:
        """The fused groups, and then those that only copy to inputs."""

    def finish(self, group: Group, shared: set[Buffer]) -> Kernel_co: ...


def schedule_with(
    graph: Graph, arranger: Arranger[Kernel], machine: Machine | None = None, facts: Shape = ()
) -> list[Kernel | Gate]:
    work = write_statements(graph, machine, facts)
    dependencies = fuse(work.groups)
    groups = arranger.in_order(dependencies, write_in_place(work, dependencies))
    shared = shared_buffers(groups) | {gate.holds for gate in work.gates}

    steps: list[Kernel | Gate] = []
    gates, computed = deque(work.gates), set[Buffer]()
    for group in groups:
        steps.append(arranger.finish(group, shared))
        computed.update(group.written())
        # Each gate comes as early as it can, so that a wrong guess about a branch costs little.
        while gates and gates[0].holds in computed:
            steps.append(gates.popleft())
    return steps


def schedule(graph: Graph, machine: Machine, blocked_for: Machine | None = None) -> list[Launch | Gate | LoopEdge]:
    """For a CPU. `blocked_for` has other cache sizes, which then decide the block sizes and nothing else."""
    steps = schedule_with(graph, _ForCpu(machine, blocked_for or machine), machine)
    if blocked_for is None:  # otherwise block sizes are being compared, by the names of their kernels
        general = [generalise(step) if isinstance(step, Launch) else step for step in steps]
        steps = join_siblings(general)
    return _with_loops(share_kernels(steps), machine, blocked_for or machine)


def _with_loops(
    steps: list[Launch | LoopGroup | Gate], machine: Machine, blocked_for: Machine, facts: Shape = ()
) -> list[Launch | Gate | LoopEdge]:
    """Schedules each loop's body, now that its operands have their layouts."""
    flat: list[Launch | Gate | LoopEdge] = []
    for step in steps:
        if isinstance(step, LoopGroup):
            known = (*facts, *step.loop.facts)
            body = schedule_with(optimise(step.body()), _ForLoopBody(machine, blocked_for), machine, known)
            inner = _with_loops(body, machine, blocked_for, known)
            flat += enclosed(step, [part for part in inner if not isinstance(part, Gate)])
        else:
            flat.append(step)
    return flat


class _ForCpu:
    def __init__(self, machine: Machine, blocked_for: Machine) -> None:
        self._machine, self._blocked_for = machine, blocked_for

    def in_order(self, dependencies: Dependencies, copies: list[Group]) -> list[Group]:
        fuse_expansions(dependencies, copies, self._machine)
        groups = dependencies.in_order() + copies
        for group in groups:
            orient(group, self._machine)
        self._wishes = wishes_by_buffer(groups)
        self._first_updates = {buffer: group for group in reversed(groups) for buffer in group.updates}
        return groups

    def finish(self, group: Group, shared: set[Buffer]) -> Launch | LoopGroup:
        if isinstance(group, LoopGroup):
            return group
        if isinstance(group, RoutineGroup):
            return group.launch()
        for buffer in group.written() if not group.loaded() else ():
            if buffer.strides is None and buffer in self._first_updates and buffer not in self._wishes:
                lay_out_for_scatter(buffer, self._first_updates[buffer])
        return finish(group, shared, self._wishes, self._machine, self._blocked_for)


class _ForLoopBody(_ForCpu):
    """What a loop carries has its layout already, so a product follows the kernel that reads its result."""

    def in_order(self, dependencies: Dependencies, copies: list[Group]) -> list[Group]:
        for group in dependencies.in_order():
            for element in group.loaded() if group.outer and not group.core and not group.has_rows else ():
                writer = dependencies.writer.get(element.buffer)
                if element.buffer.strides is None and writer and writer.core:
                    lay_out(element, loop_order(group.outer, group), (), tiled=True)
        return super().in_order(dependencies, copies)


def shared_buffers(groups: list[Group]) -> set[Buffer]:
    """Those that more than one group touches."""
    owner: dict[Buffer, Group] = {}
    touches = [(b, group) for group in groups for b in (*group.written(), *[e.buffer for e in group.loaded()])]
    return {buffer for buffer, group in touches if owner.setdefault(buffer, group) is not group}
