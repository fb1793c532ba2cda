"""A scheduled graph as plain data: which functions to call on what, and how much memory they need."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lampwork.codegen.cpu import launcher
from lampwork.ir.encoding import decode_index, encode_index
from lampwork.ir.index import Index, Symbol, Variable, round_up, substitute, symbols
from lampwork.ir.loops import Buffer, Home
from lampwork.schedule import memory
from lampwork.schedule.groups import Gate
from lampwork.schedule.kernels import Launch
from lampwork.schedule.machine import CACHE_LINE

# In operations on single elements. Less is done before other threads could hear of it.
_WORK_WORTH_SHARING = 1 << 15

_ZERO_WORD, _ARENA_WORD, _FIRST_TENSOR_WORD = range(3)
_ZERO_NUMBER, _FIRST_SLOT_NUMBER = 2, 3  # after the launcher's own two


class Step(NamedTuple):
    """A row of the launcher's table."""

    function: str | None
    flags: int
    arguments: Sequence[int]
    label: int | None = None  # of a gate


class Sizing(NamedTuple):
    """A plan at given values of its symbols."""

    numbers: list[int]
    shared_bytes: int
    bytes_per_thread: int
    work: int


@dataclass(frozen=True, slots=True)
class Plan:
    """A call passes the address of each input in `inputs`, then of each output in `outputs`, both by position."""

    steps: Sequence[Step]
    inputs: Sequence[int]
    outputs: Sequence[int]
    symbols: Sequence[Symbol]
    slots: Sequence[Sequence[Index]]  # the sizes in bytes of the buffers that share each
    scratch: Sequence[Index]
    work: Index

    @property
    def kernels(self) -> list[str]:
        return [step.function for step in self.steps if step.function is not None]

    def sizing(self, sizes: Sequence[int]) -> Sizing:
        values: dict[Variable, Index] = dict(zip(self.symbols, sizes, strict=True))

        def largest(options: Sequence[Index]) -> int:
            return max([_value(round_up(substitute(size, values), CACHE_LINE), {}) for size in options] + [CACHE_LINE])

        offsets, end = [], launcher.ARENA_HEADER_BYTES
        for slot in self.slots:
            offsets.append(end)
            end += largest(slot)
        # A page apart, so that the prefetcher does not take one thread's lines for another.
        scratch = _value(round_up(largest(self.scratch), 4096), {}) if any(self.scratch) else 0
        return Sizing([end, scratch, 0, *offsets, *sizes], end, scratch, _value(self.work, values))

    def encode(self) -> bytes:
        slots = [[encode_index(size) for size in slot] for slot in self.slots]
        formulas = [[encode_index(index) for index in indices] for indices in (self.symbols, self.scratch, [self.work])]
        return json.dumps([self.steps, self.inputs, self.outputs, slots, formulas]).encode()

    @staticmethod
    def decode(data: bytes) -> Plan:
        steps, inputs, outputs, slots, formulas = json.loads(data)
        sizes, scratch, [work] = ([decode_index(index) for index in indices] for indices in formulas)
        slots = [[decode_index(size) for size in slot] for slot in slots]
        return Plan([Step(*step) for step in steps], inputs, outputs, symbols(sizes), slots, scratch, work)


def _value(index: Index, values: Mapping[Variable, Index]) -> int:
    value = substitute(index, values)
    assert isinstance(value, int), f"{value} has no value"
    return value


def make_plan(scheduled: Sequence[Launch | Gate], names: Sequence[str | None]) -> Plan:
    """`names` has the name of each launch's function, and None for each gate."""
    touches = [_touch(step) for step in scheduled]
    slot_of = memory.assign_slots(touches)
    slots: list[dict[Index, None]] = [{} for _ in set(slot_of.values())]
    for buffer, slot in slot_of.items():
        slots[slot][memory.bytes_of(buffer)] = None

    launches = [step for step in scheduled if isinstance(step, Launch)]
    scratch = list(dict.fromkeys(memory.scratch_offsets(launch.kernel)[-1] for launch in launches))
    work = sum([launch.work for launch in launches if not _runs_alone(launch)])
    sizes = symbols([size for launch in launches for size in launch.kernel.sizes])

    used = {(buffer.home, buffer.position) for touch in touches for buffer in touch.buffers}
    inputs, outputs = (sorted(position for h, position in used if h is home) for home in (Home.INPUT, Home.OUTPUT))
    tensors = [(Home.INPUT, position) for position in inputs] + [(Home.OUTPUT, position) for position in outputs]
    word_of = {tensor: word for word, tensor in enumerate(tensors, start=_FIRST_TENSOR_WORD)}

    def locate(buffer: Buffer) -> tuple[int, int]:
        if buffer.home is Home.ARENA:
            return _ARENA_WORD, _FIRST_SLOT_NUMBER + slot_of[buffer]
        return word_of[buffer.home, buffer.position], _ZERO_NUMBER

    steps = []
    for step, name, touch, barrier in zip(scheduled, names, touches, memory.find_barriers(touches, slot_of)):
        arguments = [word for buffer in touch.buffers for word in locate(buffer)]
        for size in step.kernel.sizes if isinstance(step, Launch) else ():
            arguments += _ZERO_WORD, _FIRST_SLOT_NUMBER + len(slots) + sizes.index(size)
        flags = launcher.AFTER_BARRIER * barrier + launcher.ALONE * touch.alone
        steps.append(Step(name, flags, arguments, step.label if isinstance(step, Gate) else None))
    return Plan(steps, inputs, outputs, sizes, [list(slot) for slot in slots], scratch, work)


def _touch(step: Launch | Gate) -> memory.Touch:
    if isinstance(step, Gate):
        return memory.Touch([step.holds], frozenset(), alone=False)
    return memory.Touch(step.buffers, step.written, _runs_alone(step))


def _runs_alone(launch: Launch) -> bool:
    return isinstance(launch.work, int) and launch.work < _WORK_WORTH_SHARING
