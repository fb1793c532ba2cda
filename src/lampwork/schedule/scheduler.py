"""The scheduler's steps, in order."""

from __future__ import annotations

from collections import deque

from lampwork.ir.graph import Graph
from lampwork.ir.loops import Buffer
from lampwork.schedule.fusion import fuse
from lampwork.schedule.groups import Gate, Group
from lampwork.schedule.in_place import write_in_place
from lampwork.schedule.kernels import Launch, finish
from lampwork.schedule.layout import wishes_by_buffer
from lampwork.schedule.machine import Machine
from lampwork.schedule.orientation import orient
from lampwork.schedule.statements import write_statements


def schedule(graph: Graph, machine: Machine, blocked_for: Machine | None = None) -> list[Launch | Gate]:
    """`blocked_for` has other cache sizes, which then decide the block sizes and nothing else."""
    work = write_statements(graph, machine)
    dependencies = fuse(work.groups)
    copies = write_in_place(work, dependencies)
    groups = dependencies.in_order() + copies
    for group in groups:
        orient(group, machine)
    wishes = wishes_by_buffer(groups)
    shared = shared_buffers(groups) | {gate.holds for gate in work.gates}

    steps: list[Launch | Gate] = []
    gates, computed = deque(work.gates), set[Buffer]()
    for group in groups:
        steps.append(finish(group, shared, wishes, machine, blocked_for or machine))
        computed.update(group.written())
        # Each gate comes as early as it can, so that a wrong guess about a branch costs little.
        while gates and gates[0].holds in computed:
            steps.append(gates.popleft())
    return steps


def shared_buffers(groups: list[Group]) -> set[Buffer]:
    """Those that more than one group touches."""
    owner: dict[Buffer, Group] = {}
    touches = [(b, group) for group in groups for b in (*group.written(), *[e.buffer for e in group.loaded()])]
    return {buffer for buffer, group in touches if owner.setdefault(buffer, group) is not group}
