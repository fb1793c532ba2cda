"""A sequence is *open* if its length changes from call to call, as the pieces of `x.split(4)` do.

No guard may fix that length. So the instruction that makes one is a cut, as is each that needs all of one, and a loop
over one has one body. What such a cut gives is open in its turn. Being open decides only where cuts fall, so a wrong
guess costs a cut and no more.
"""

from __future__ import annotations

import dis
import types
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import cuts, iterators, lookahead
from lampwork.capture.interpreter.frames import NULL, Frame
from lampwork.capture.interpreter.resuming import Unread

if TYPE_CHECKING:
    from lampwork.capture.interpreter.segment_state import SegmentState

OPEN = "it makes or reads a sequence whose length keeps changing"
_TOP = -1
_MOVING = (*lookahead.ONLY_PUSHING, "KW_NAMES", "PRECALL", "STORE_FAST")
_PASSING_BY = frozenset(code for name, code in dis.opmap.items() if name.startswith(_MOVING))
_RETURN = dis.opmap["RETURN_VALUE"]
_WRITTEN_IN_C = (types.BuiltinFunctionType, types.MethodDescriptorType)


def has_another_length(vm: SegmentState, frame: Frame, site: cuts.Site) -> bool:
    """After an instruction that fixed a size. Whether it gave a sequence, and one of another length than before."""
    made: Any = next((value for value in reversed(frame.stack) if value is not NULL), None)
    length = len(made) if type(made) in (list, tuple) else iterators.elements_left(made)
    if length is None or any(made is operand for operand in frame.operands):
        return False
    if site in vm.measured:  # a later layer may have a length of its own
        return False
    vm.measured.add(site)
    return frame.code.lengths.setdefault((site.at, site.use), length) != length


def note_result(vm: SegmentState, frame: Frame) -> None:
    """What the running instruction gives is open."""
    caller = frame.code.opcodes[frame.at] == _RETURN and (frame.parent or next(vm.saved_frames(), None))
    code, following = (caller.code, caller.next) if caller else (frame.code, frame.code.steps[frame.at][2])
    code.open_operands.add((following, _TOP))


def note_carried(vm: SegmentState, frame: Frame, resumes_at: int) -> None:
    """For a frame that is being saved."""

    def is_open(value: Any) -> bool:
        known = value if type(value) is Unread else vm.accesses.olds.get(id(value))
        return known is not None and known.is_open

    frame.code.open_locals.update([slot for slot, value in enumerate(frame.locals) if is_open(value)])
    frame.code.open_operands.update([(resumes_at, at) for at, value in enumerate(frame.stack) if is_open(value)])


def recall(frame: Frame) -> None:
    """For a frame that has just been opened, and whose entries are unread."""
    code, stack = frame.code, frame.stack
    found = [frame.locals[slot] for slot in code.open_locals]
    found += [unread for at, unread in enumerate(stack) if (frame.next, at) in code.open_operands]
    if (frame.next, _TOP) in code.open_operands:
        found += [unread for unread in stack if unread.value is not NULL][-1:]
    for unread in found:
        unread.is_open = type(unread.value) in (list, tuple) or iterators.elements_left(unread.value) is not None


def passes_by(frame: Frame) -> bool:
    """Whether the next instruction can run while an unread sequence is on the stack."""
    return frame.code.opcodes[frame.at] in _PASSING_BY


def may_call_python(frame: Frame) -> bool:
    """A cut there would leave all that the callee does to PyTorch."""
    callee = cuts.callee_of(frame)
    is_built_in = type(callee) in _WRITTEN_IN_C or (type(callee) is type and callee.__module__ == "builtins")
    return callee is not NULL and not is_built_in
