"""Arranges a group's statements into loops: which share a loop, which axes merge, and which is the vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, estimate, stride_along
from lampwork.ir.loops import Buffer, Home, Loops, Stage, Statement, arithmetic_cost, indices_in, substituting
from lampwork.schedule.accesses import CONTIGUOUS, EVERY_OTHER, accesses_of
from lampwork.schedule.coordinates import ordinal
from lampwork.schedule.groups import typical, volume
from lampwork.schedule.machine import Machine

_LINE = 16  # elements of float32
_SAME_SETS = 2048  # bytes; rows this far apart share one or two sets of a first-level cache
_FEW_STREAMS = 4  # read and written, they fit a set of eight ways
_ACROSS_LANES = 12  # cycles to combine the lanes of an accumulator


def into_stages(statements: Sequence[Statement]) -> list[Stage]:
    """Puts each statement in the first stage with its inner axes by which all that it reads is ready."""
    stages: list[list[Statement]] = []
    written: dict[Buffer, tuple[int, Statement]] = {}
    for statement in statements:
        earliest = 0
        for element in statement.loaded:
            if element.buffer in written:
                number, writer = written[element.buffer]
                at_once = writer.kind == "assign" and ordinal(element) == ordinal(writer.stored)
                earliest = max(earliest, number if at_once else number + 1)
        fitting = (n for n in range(earliest, len(stages)) if stages[n][0].inner == statement.inner)
        if (number := next(fitting, len(stages))) == len(stages):
            stages.append([])
        stages[number].append(statement)
        written[statement.stored.buffer] = number, statement
    return [Stage(Loops(stage[0].inner), tuple(stage)) for stage in stages]


def merge_axes(outer: tuple[Axis, ...], stages: list[Stage]) -> tuple[tuple[Axis, ...], list[Stage]]:
    """Joins neighbouring loops that step through every buffer as one. Subscripts must be offsets by now."""
    outer, statements = _merged(outer, [statement for stage in stages for statement in stage.statements])
    remaining, merged = iter(statements), []
    for stage in stages:
        inner, own = _merged(stage.loops.axes, [next(remaining) for _ in stage.statements])
        merged.append(Stage(Loops(inner), tuple([replace(statement, inner=inner) for statement in own])))
    return outer, merged


def _merged(axes: tuple[Axis, ...], statements: list[Statement]) -> tuple[tuple[Axis, ...], list[Statement]]:
    for position in reversed(range(len(axes) - 1)):
        high, low = axes[position : position + 2]
        indices = {index for s in statements for expr in (s.target, s.value) for index in indices_in(expr)}
        strides = [(stride_along(index, high), stride_along(index, low)) for index in indices]
        if all(short is not None and long == short * low.extent for long, short in strides):
            joined = Axis(low.name, high.extent * low.extent)
            change = substituting({high: 0, low: joined})
            axes, statements = (
                (*axes[:position], joined, *axes[position + 2 :]),
                [s.rewritten(change) for s in statements],
            )
    return axes, statements


def vectorise(outer: tuple[Axis, ...], stages: list[Stage], machine: Machine) -> tuple[Loops, list[Stage]]:
    """Runs vectors along one outer axis, or along an inner axis of each stage, whichever is cheaper."""
    lanes = max(machine.lanes(DType.float32), 8)
    statements = [statement for stage in stages for statement in stage.statements]
    points = estimate(volume(outer))

    def along_outer(axis: Axis) -> float:
        return points * sum(_cycles(stage, axis, lanes) for stage in stages)

    inner_choices = [_best_inner_axis(stage, lanes) for stage in stages]
    along_inner = points * sum(_cycles(stage, axis, lanes) for stage, axis in zip(stages, inner_choices))
    best = min(reversed(outer), key=along_outer, default=None)
    if best is not None and along_outer(best) <= along_inner:
        if (across := _axis_across(outer, best, stages)) is not None:
            return _in_squares(outer, best, across, stages[0])
        width = _width(best, statements, lanes)
        if interleaved := _axes_between_lanes(outer, best, stages):
            others = tuple([axis for axis in outer if axis not in interleaved])
            return _loops(others, best, width), [Stage(Loops(interleaved), stages[0].statements)]
        return _loops(outer, best, _FEW_STREAMS if _lanes_collide(best, stages) else width), stages

    vectorised = []
    for stage, axis in zip(stages, inner_choices):
        if axis is not None:
            stage = Stage(_loops(stage.loops.axes, axis, _width(axis, stage.statements, lanes)), stage.statements)
        vectorised.append(stage)
    return Loops(outer), vectorised


def _axes_between_lanes(outer: tuple[Axis, ...], vector: Axis, stages: list[Stage]) -> tuple[Axis, ...]:
    """Short axes that a pointwise kernel's memory has inside the vector's, as pairs and colours do.

    Outside the vector, each of their steps would be another pass over the same lines.
    """
    within = outer[outer.index(vector) + 1 :]
    is_pointwise = len(stages) == 1 and not stages[0].loops.axes
    return within if is_pointwise and isinstance(size := volume(within), int) and size < _LINE else ()


def _lanes_collide(vector: Axis, stages: list[Stage]) -> bool:
    """Whether each lane walks along a row of its own, and all those rows fall in the same sets of the cache."""
    walking = [a for stage in stages if stage.loops.axes for s in stage.statements for a in accesses_of(s)]
    strides = [
        stride * access.element.dtype.size
        for access in walking
        if access.element.buffer.home is Home.ARENA
        and isinstance(stride := stride_along(access.element.offset, vector), int)
    ]
    return typical(vector.extent) > _FEW_STREAMS and any(stride and stride % _SAME_SETS == 0 for stride in strides)


def _axis_across(outer: tuple[Axis, ...], vector: Axis, stages: list[Stage]) -> Axis | None:
    """In a pointwise kernel that transposes, the axis along which its gathered buffers lie."""
    if len(stages) > 1 or stages[0].loops.axes or estimate(vector.extent) < _LINE:
        return None
    gathered = [a for s in stages[0].statements for a in accesses_of(s) if a.cost(vector) > EVERY_OTHER]
    long_axes = [axis for axis in outer if axis != vector and estimate(axis.extent) >= _LINE]
    return next((axis for axis in long_axes if any(access.cost(axis) == CONTIGUOUS for access in gathered)), None)


def _in_squares(outer: tuple[Axis, ...], vector: Axis, across: Axis, stage: Stage) -> tuple[Loops, list[Stage]]:
    """Runs the other axis inside the vector, so that both sides use each cache line whole while they have it."""
    blocks, inner, statements = [], across, stage.statements
    if across.extent != 4 * _LINE and across.extent % (4 * _LINE) == 0:
        blocks, inner = [Axis(across.name + "b", across.extent // (4 * _LINE))], Axis(across.name, 4 * _LINE)
        statements = tuple([s.rewritten(substituting({across: blocks[0] * inner.extent + inner})) for s in statements])
    others = [axis for axis in outer if axis not in (vector, across)]
    return Loops((*others, *blocks, vector), _LINE), [Stage(Loops((inner,)), statements)]


def _best_inner_axis(stage: Stage, lanes: int) -> Axis | None:
    if any(statement.kind in ("scan", "scatter") for statement in stage.statements):
        return None  # their inner steps happen in order
    return min((*reversed(stage.loops.axes), None), key=lambda axis: _cycles(stage, axis, lanes))


def _cycles(stage: Stage, axis: Axis | None, lanes: int) -> float:
    """For one point of the outer axes."""
    inner = axis in stage.loops.axes
    step = overhead = 0
    for statement in stage.statements:
        step += 1 + arithmetic_cost(statement.value)
        for access in accesses_of(statement):
            home = access.element.buffer.home
            if home is Home.REGISTER or (access.stores and statement.kind == "reduce"):
                continue
            # Under an outer vector, each element of a scratch buffer is a whole vector.
            step += CONTIGUOUS if axis is None or (home is Home.SCRATCH and not inner) else access.cost(axis)
        if statement.kind == "reduce":
            last = accesses_of(statement)[-1]
            stored = axis is not None and not inner and last.element.buffer.home is not Home.REGISTER
            overhead += last.cost(axis) if axis and stored else _ACROSS_LANES * inner
    extent = 1 if axis is None else typical(axis.extent)
    busy_lanes = max(extent, 1) / max(-(-extent // lanes), 1)
    steps = typical(stage.loops.volume) * step
    return steps / busy_lanes + overhead if inner else (steps + overhead) / busy_lanes


def _width(axis: Axis, statements: Sequence[Statement], lanes: int) -> int:
    """Several registers to a vector give the processor independent chains of instructions to overlap."""
    if isinstance(axis.extent, int) and axis.extent < lanes:
        return 1 << (axis.extent - 1).bit_length()
    cost = sum(arithmetic_cost(statement.value) for statement in statements)
    in_memory = [
        a for s in statements for a in accesses_of(s) if a.element.buffer.home not in (Home.REGISTER, Home.SCRATCH)
    ]
    if cost > 160 or any(access.cost(axis) > EVERY_OTHER for access in in_memory):
        return lanes
    extent = typical(axis.extent)
    # A light sum, and a window over scratch, wait on their chains of additions; a sum down columns, on memory.
    sums = any(statement.kind == "reduce" for statement in statements) and cost <= 8
    down_columns = sums and len(statements) == 1 and axis not in statements[0].inner and len(in_memory) <= 3
    in_scratch = cost <= 64 and all(access.cost(axis) == 0 for access in in_memory)
    for registers in (8, 4, 2) if down_columns else (4, 2) if sums or in_scratch else (2,):
        width = registers * lanes
        if extent >= 8 * width or (isinstance(axis.extent, int) and extent % width == 0):
            return width
    return lanes


def _loops(axes: tuple[Axis, ...], vector: Axis, width: int) -> Loops:
    return Loops((*[axis for axis in axes if axis != vector], vector), width)
