"""A version's forward and backward passes: what each runs, and how long that took."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lampwork.ir.index import Index, Variable, estimate, substitute
from lampwork.report import work
from lampwork.report.units import Unit, Units, units_of

if TYPE_CHECKING:
    from lampwork.building.version import Built, Version
    from lampwork.program.compiled import CompiledGraph
    from lampwork.report.watching import Timing

FORWARD, BACKWARD = "forward", "backward"
Calls = Sequence[Sequence["Timing"]]  # for each timed call, the programs that it ran


@dataclass(slots=True)
class Part:
    """One program of a pass."""

    program: CompiledGraph
    units: Units
    sizes: dict[Variable, Index] = field(default_factory=dict)  # of the timed call
    steps: list[float] = field(default_factory=list)  # the seconds of each, if it was timed

    def measure(self, size: Index) -> int:
        return estimate(substitute(size, self.sizes))


@dataclass(slots=True)
class Pass:
    name: str
    graph: Any  # whole, and in normal form
    parts: list[Part]  # none if it hasn't been compiled, or not by us

    @property
    def units(self) -> list[Unit]:
        return [unit for part in self.parts for unit in part.units.all]

    @property
    def seconds(self) -> float:
        return sum(sum(part.steps) for part in self.parts)


def forward_pass(version: Version, calls: Calls = ()) -> Pass | None:
    parts = [_part(built, calls) for built in version.built if not built.is_backward]
    return None if version.forward_graph is None else Pass(FORWARD, version.forward_graph, parts)


def backward_pass(version: Version, calls: Calls = ()) -> Pass | None:
    """There is a backward graph for each choice of the results that a loss uses. This is the one that ran last."""
    ran = {id(timing.program) for call in calls for timing in call}
    stages = [built for built in version.built if built.is_backward]
    graph = next((built.whole for built in stages if id(built.program.program) in ran), version.backward_graph)
    timed = [built for built in stages if id(built.program.program) in ran]
    parts = [_part(built, calls) for built in timed or [built for built in stages if built.whole is graph]]
    return None if graph is None else Pass(BACKWARD, graph, parts)


def _part(built: Built, calls: Calls) -> Part:
    program = built.program
    part = Part(program, units_of(program.partition(), program.blocks))
    # A call may run a program many times, as Dynamo's pieces are when a loop holds the break.
    runs = [own for call in calls if (own := [timing for timing in call if timing.program is program.program])]
    if runs:
        for number, sizes in runs[-1][-1].sizes.items():
            part.sizes.update(zip(part.units.symbols[number], sizes))
        part.steps = _typical([[timing.steps for timing in call] for call in runs])
        # A block is skipped where a selection is empty.
        blocks = {n for call in runs for timing in call for n in timing.kernels}
        ran = {n: [[timing.kernels[n] for timing in call if n in timing.kernels] for call in runs] for n in blocks}
        kernels = {n: _typical([call for call in ran[n] if call]) for n in blocks}
        counts = collections.Counter(unit.step for unit in part.units.all)
        for unit in part.units.all:
            if unit.position is not None:
                unit.seconds = kernels[unit.step][unit.position] if unit.step in kernels else 0.0
            elif counts[unit.step] == 1:
                unit.seconds = part.steps[unit.step]
    repeats = len(runs[-1]) if runs else 1
    for unit in part.units.all:
        unit.laps = math.prod(part.measure(loop.trips) for loop in unit.loops)
        if unit.launch is not None and not any(loop.span for loop in unit.loops):  # whose sizes only the data gives
            launches, kernels_launched = repeats * unit.laps, [each.kernel for each in unit.launch.parts]
            unit.flops = launches * sum(work.flops_of(kernel, part.measure) for kernel in kernels_launched)
            unit.bytes = launches * sum(work.bytes_of(kernel, part.measure) for kernel in kernels_launched)
    return part


def _typical(calls: list[list[list[float]]]) -> list[float]:
    """For each column, the median over calls of its sum over a call's runs."""
    return [statistics.median(column) for column in zip(*[map(sum, zip(*runs)) for runs in calls])]
