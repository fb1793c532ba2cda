"""Takes a call on from its saved frames, for real: nothing is guarded, and the functions that it calls run as usual."""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from typing import Any

from lampwork.capture.interpreter import frame_models
from lampwork.capture.interpreter.accesses import NO_LOG
from lampwork.capture.interpreter.frames import NULL
from lampwork.capture.interpreter.machine import Interpreter
from lampwork.capture.interpreter.resuming import HANDLED, POINT, ResumePoint, Saved, point_of, restore
from lampwork.capture.interpreter.tracebacks import Trails, caller_at, place_of

_CALL, _CALL_KW, _STORE_ITEM = dis.opmap["CALL"], dis.opmap.get("CALL_KW"), dis.opmap["STORE_SUBSCR"]


class Returned:
    """In place of saved frames, when the call has ended."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Unwatched(Interpreter):
    """It has none of the tables that take a watching interpreter so long to make."""

    watching = False
    accesses, domain, atom_types, lookup = NO_LOG, NO_LOG.domain, NO_LOG.atom_types, NO_LOG.lookup
    number_types = frozenset()

    def __init__(self) -> None:
        self.trails, self.generators = Trails(), {}

    def go_on(self, saved: Saved, thrown: BaseException | None = None, *, steps: int | None) -> Saved | Returned:
        """Stops after so many instructions, or else when the innermost frame has ended."""
        self.may_cut = self._wants_to_stop = True
        self._steps_owed = steps or 0
        try:
            value = self._from_saved(saved, thrown, is_resumable=steps is not None)
        finally:
            del saved, thrown
            self.finish()
        return Returned(value) if self.suspension is None else self.suspension.frames[-1]


def throw_into(saved: Saved, error: BaseException) -> Saved | Returned:
    """Gives the frames at the error's handler, or raises it."""
    return Unwatched().go_on(saved, error, steps=0)


def finish_frame(saved: Saved) -> Saved | Returned:
    return Unwatched().go_on(saved, steps=None)


def make_for_real(saved: Saved) -> Saved | Returned:
    """Runs the instruction before which a segment ended."""
    point = saved[POINT]
    if point.real_call is None:
        point.real_call = _plain_call(point, saved) or _plain_store(point, saved) or False
    if point.real_call and saved[HANDLED] is None:
        try:
            after = point.real_call(saved)
        except BaseException as raised:
            errors = [raised]
        else:
            return after or Unwatched().go_on(saved, steps=1)
        return throw_into(saved, errors.pop())  # outside the clause, whose exception would be another's context
    return Unwatched().go_on(saved, steps=1)


def _plain_call(point: ResumePoint, saved: Saved) -> Callable[[Saved], Saved | None] | None:
    """Most cuts are at calls, which need no frame to be opened."""
    opcode = point.code.opcodes[point.next]
    if opcode not in (_CALL, _CALL_KW):
        return None
    frame, _ = restore(saved)
    frame.at = frame.next
    _, count, frame.next = frame.code.steps[frame.at]
    names = frame.stack.pop() if opcode == _CALL_KW else frame.keywords
    frame.keywords = ()
    after, caller = (point_of(frame),), caller_at(place_of(frame))
    end = len(saved) - (opcode == _CALL_KW)
    start, split = end - count - 2, end - len(names)
    needing_the_frame = frame_models.NEEDING_THE_FRAME

    def call(saved: Saved) -> Saved | None:
        function, args = saved[start], saved[start + 1 : split]
        if function is NULL:
            function, args = args[0], args[1:]
        elif args[0] is NULL:
            args = args[1:]
        if id(function) in needing_the_frame:
            return None
        return after + saved[1:start] + (caller(function, args, dict(zip(names, saved[split:end])) if names else {}),)

    return call


def _plain_store(point: ResumePoint, saved: Saved) -> Callable[[Saved], Saved] | None:
    """`out[t] = h` may be a cut in each lap of a loop."""
    if point.code.opcodes[point.next] != _STORE_ITEM:
        return None
    frame, _ = restore(saved)
    frame.at, frame.next = frame.next, frame.code.steps[frame.next][2]
    after, caller = (point_of(frame),), caller_at(place_of(frame))

    def store(saved: Saved) -> Saved:
        caller(operator.setitem, (saved[-2], saved[-1], saved[-3]), {})
        return after + saved[1:-3]

    return store
