"""Loops that are not unrolled: long ones and those of changing length get one body, and pure Python goes to CPython.

A loop with one body ends a segment at its head, where the next segment starts with the loop's own state as input.
"""

from __future__ import annotations

import dis
import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from lampwork.capture.interpreter import iterators, lookahead, native_frames
from lampwork.capture.interpreter.frames import ITERATOR_SLOTS, Code, Frame
from lampwork.capture.interpreter.iterators import Counter

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter

MOST_LAPS, _LITTLE_WORK = 256, 1024  # a loop is long once it has exceeded both
_BODY_WORK, _MOST_UNROLLED = 96, 32  # a body holds enough laps for the cost of its cut not to matter
MOST_IDLE_STEPS = 10_000  # laps and calls in a row in which the domain records nothing
_MOST_UNWATCHED_LAPS = 64
_FOR_ITER, _GET_ITER = dis.opmap["FOR_ITER"], dis.opmap["GET_ITER"]
_PURE = "it runs a long stretch of Python that has no tensor operation"


class Kind(enum.Enum):
    ONE_BODY = "its loop is long, or changes in length, and so has one body"
    NATIVE = _PURE


class Loop(NamedTuple):
    code: Code
    head: int

    def leave_to_cpython(self) -> None:
        self.code.loops[self.head] = Kind.NATIVE


@dataclass(slots=True)
class Laps:
    """Of one loop in one frame, in this segment."""

    work: int  # the domain's, after the first lap
    count: int = 0
    planned: int = 0


def end_lap(vm: Interpreter, frame: Frame) -> bool:
    """After a jump back to a loop's head. True if the frame has then returned."""
    head, work = frame.next, len(vm.domain.work)
    if frame.laps is None:
        frame.laps = {}
    laps = frame.laps.get(head) or frame.laps.setdefault(head, Laps(work))
    laps.count += 1
    kind = frame.code.loops.get(head)
    if vm.watching and vm.cuts_by_choice:
        if frame.is_resumable and vm.domain.can_cut():
            kind = kind or _kind_of(vm, frame, laps, work)
            if kind is not Kind.NATIVE and not frame.code.is_generator:
                vm.lapped.add(Loop(frame.code, head))
            if kind is Kind.NATIVE:
                vm.cut(_PURE)
            elif kind is Kind.ONE_BODY and vm.watching and not _goes_on(vm, frame, laps, work):
                frame.at = head
                frame.code.gathering |= _places_of_grown_lists(vm)
                vm.end_segment(kind.value, is_before_real_step=False)
        if vm.watching:
            note_step(vm)
    if vm.watching or vm.is_about_to_stop(frame):
        return False
    return (kind is Kind.NATIVE or laps.count > _MOST_UNWATCHED_LAPS) and native_frames.leave(frame)


def _places_of_grown_lists(vm: Interpreter) -> set[int]:
    changed = [old for old in vm.accesses.olds.values() if type(old.value) is list and old.before is not None]
    return {old.source.place() for old in changed if len(old.value) > len(old.before)}


def _kind_of(vm: Interpreter, frame: Frame, laps: Laps, work: int) -> Kind | None:
    iterator = iterator_of(frame)
    if type(iterator) is Counter and vm.domain.roller.is_rolling(iterator):
        return None
    old = vm.accesses.olds.get(id(iterator))
    if (type(iterator) is Counter and iterator.is_open_ended) or (old is not None and old.is_open):
        frame.code.loops[frame.next] = Kind.ONE_BODY
    elif laps.count > MOST_LAPS and work - laps.work > _LITTLE_WORK:
        frame.code.loops[frame.next] = Kind.ONE_BODY
        vm.start_over(Kind.ONE_BODY.value)  # or all these laps would be compiled
    return frame.code.loops.get(frame.next)


def iterator_of(frame: Frame) -> Any:
    """Of the loop whose head the frame is at. None for a `while`."""
    return frame.stack[-ITERATOR_SLOTS] if frame.code.opcodes[frame.next] == _FOR_ITER else None


def _goes_on(vm: Interpreter, frame: Frame, laps: Laps, work: int) -> bool:
    """A body is one lap or a fixed number of them, so that the last few laps need no version for each count."""
    if laps.count == 1 and vm.started_at == (frame, frame.next) and work:
        laps.planned = _laps_in_body(vm, frame, min(_BODY_WORK // work, _MOST_UNROLLED))
    return laps.count < laps.planned


def _laps_in_body(vm: Interpreter, frame: Frame, most: int) -> int:
    """Unless the loop gets long, no more than it had when first seen, so that all its versions are made early."""
    iterator = iterator_of(frame)
    if frame.next not in frame.code.body_laps:
        frame.code.body_laps[frame.next] = 1 + _like_laps_left(vm, iterator)
    usual = min(most, frame.code.body_laps[frame.next])
    if usual < most and iterators.has_more(vm, iterator, MOST_LAPS):
        return most
    return usual if usual > 1 and iterators.has_more(vm, iterator, usual - 1) else 1


def _like_laps_left(vm: Interpreter, iterator: Any) -> int:
    """None count if the elements may differ, as a body of several would then need a version for each combination."""

    def form(element: Any) -> Any:
        return [*map(form, element)] if type(element) is tuple else vm.domain.form_of(element)

    if type(iterator) is Counter:
        return iterator.laps_left()
    count = min(iterators.elements_left(iterator) or 0, _MOST_UNROLLED)
    forms = [*map(form, iterators.upcoming(iterator, count) or ())] if count else []
    return len(forms) if len(forms) > 2 and all(other == forms[0] for other in forms) else 0


def give_one_body(code: Any, at: int) -> bool:
    """For the loop whose iterator the instruction makes or advances, if any. True if it then needs no other cut."""
    head = code.steps[at][2] if code.opcodes[at] == _GET_ITER else at
    if code.opcodes[head] == _FOR_ITER:
        code.loops.setdefault(head, Kind.ONE_BODY)
    return head == at and head in code.loops


def note_step(vm: Interpreter) -> None:
    """Counts a lap or a call, and leaves the interpreter if too many in a row have been pure Python."""
    if (work := len(vm.domain.work)) != vm.work_when_idle:
        vm.work_when_idle, vm.idle_steps = work, 0
    vm.idle_steps += 1
    if vm.idle_steps < MOST_IDLE_STEPS:
        return
    frames = list(vm.frames())[::-1]
    for depth, frame in enumerate(frames):
        heads = [head for head, laps in (frame.laps or {}).items() if laps.work == work and laps.count > 1]
        heads = [head for head in heads if head <= frame.at <= frame.code.flow.end_of_loop(head)]
        is_recursive = frame.work_on_entry == work and any(other.code is frame.code for other in frames[depth + 1 :])
        if heads and frame.is_resumable and not frame.code.is_generator:
            frame.code.loops[min(heads)] = Kind.NATIVE
            vm.start_over(_PURE, frame)
            return
        if heads or is_recursive:
            vm.give_up(_PURE, outside=frame)
            return
    vm.idle_steps = 0


def counter_for(vm: Interpreter, args: tuple[Any, ...]) -> Counter | None:
    """In place of a range that is only iterated over: the next segment can follow its numbers as symbols."""
    if not 1 <= len(args) <= 3 or not all(
        type(arg) in (int, *vm.number_types) and isinstance(arg, int) for arg in args
    ):
        return None
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    if not (is_iterated(vm) or (_is_reversed(vm) and type(step) is int and abs(step) == 1)):
        return None
    return None if (step := vm.domain.fix(step)) == 0 else new_counter(vm, start, stop, step)


def is_iterated(vm: Interpreter) -> bool:
    """Whether the result of the call that is being made goes straight to a loop that could use a counter."""
    return (frame := _calling_frame(vm)) is not None and frame.code.opcodes[frame.next] == _GET_ITER


def _is_reversed(vm: Interpreter) -> bool:
    """Likewise, by way of `reversed`."""
    if (frame := _calling_frame(vm)) is None or (after := lookahead.after_passing_to(reversed, frame)) is None:
        return False
    return frame.code.opcodes[after] == _GET_ITER


def _calling_frame(vm: Interpreter) -> Frame | None:
    frame = vm.frame
    return frame if frame and not frame.open_calls and (_can_cut(vm, frame) or vm.domain.rolls_loops) else None


def _can_cut(vm: Interpreter, frame: Frame) -> bool:
    return vm.cuts_by_choice and frame.is_resumable


def new_counter(vm: Interpreter, start: int, stop: int, step: int, pattern: Any = None) -> Counter:
    frame = vm.frame
    assert frame is not None
    count = (int(stop) - int(start)) // step
    has_changed = frame.code.trip_counts.setdefault(frame.at, count) != count
    is_open_ended = has_changed and _can_cut(vm, frame) and (type(start) is not int or type(stop) is not int)
    counter: Counter = vm.accesses.note_fresh(Counter(start, stop, step, is_open_ended, pattern))
    if not vm.domain.rolls_loops:
        unroll(vm, counter)
    return counter


def unroll(vm: Interpreter, counter: Counter) -> None:
    """Fixes its length, unless its loop is to be cut."""
    if not counter.is_open_ended:
        counter.at, counter.stop = vm.domain.fix((counter.at, counter.stop))


def reverse(vm: Interpreter, counter: Counter) -> Counter:
    back = -counter.step
    counter.at, counter.stop = (vm.domain.compute(int.__add__, end, back) for end in (counter.stop, counter.at))
    counter.step = back
    return counter


def counter_over(vm: Interpreter, pattern: Any) -> Counter | None:
    """In place of an iterator over the domain's sequences, if they are of one length and it wants them counted."""
    sequences = [part for part in pattern if part is not None] if type(pattern) is tuple else [pattern]
    lengths = [vm.domain.roller.counted_length(sequence) for sequence in sequences]
    if not lengths or any(length is None for length in lengths):
        return None
    if not all(vm.domain.compute(int.__eq__, lengths[0], length) for length in lengths[1:]):
        return None
    return new_counter(vm, 0, lengths[0], 1, pattern)
