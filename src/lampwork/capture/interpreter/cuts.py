"""Where a call is cut. A cut falls before one instruction, which is then made for real, outside any program.

If the interpreter sees the need before the instruction has changed anything, the segment ends there. Otherwise the
segment is lost, and the instruction's *site* is marked, so that the next capture stops in time.
"""

from __future__ import annotations

import dis
import os
import sys
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from lampwork.capture.interpreter.frames import NULL, Code, Frame
from lampwork.capture.interpreter.resuming import Saved, Unread

KEEPS_CHANGING = "what it gives keeps changing, and Python depends on it"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CALLING = {dis.opmap[name]: name for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") if name in dis.opmap}
_PASSING_ON = dis.opmap["CALL_FUNCTION_EX"]
_NAMED = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_TYPE_NAME = vars(type)["__qualname__"]


@dataclass(frozen=True, slots=True)
class Unproved:
    """Why a call proved nothing, or no more."""

    reason: str
    file: str
    line: int
    may_pass: bool  # the cause is of a kind that happens only in a first call

    def __str__(self) -> str:
        return f"{self.reason}, at {self.file}:{self.line}" if self.file else self.reason


class Suspension(BaseException):
    """Ends a segment, by unwinding the real frames of the interpreter. No handler of the user's sees it."""

    def __init__(self, frames: list[Saved], *, is_before_real_step: bool) -> None:
        self.frames = frames  # those that the segment ran in, outermost first
        self.is_before_real_step = is_before_real_step


class Site(NamedTuple):
    """An instruction. A library's serves many purposes, so what it calls and who called it count too."""

    code: Code
    at: int
    use: Any

    def mark(self, reason: str) -> bool:
        """False if that is nothing new."""
        reasons = self.code.marks.setdefault(self.at, {})
        is_new = self.use not in reasons
        reasons.setdefault(self.use, reason)
        return is_new

    def place(self) -> tuple[str, int]:
        return self.code.code.co_filename, self.code.line(self.at)

    def is_marked(self) -> bool:
        return self.use in self.code.marks.get(self.at, ())


def site_of(frame: Frame, user: Frame | None) -> Site:
    """`user` is the innermost frame of the user's that it runs under."""
    caller = (id(user.code), user.at) if user is not None and user is not frame else None
    callee = callee_of(frame)
    return Site(frame.code, frame.at, (None if callee is NULL else name_of(callee), caller))


def callee_of(frame: Frame) -> Any:
    """Of the call that a resumable frame is making, or else NULL."""
    if (kind := _CALLING.get(frame.code.opcodes[frame.at])) is None:
        return NULL
    argument = frame.code.steps[frame.at][1]
    if kind == "CALL_FUNCTION_EX":
        argument = 2 if sys.version_info >= (3, 14) or argument & 1 else 1
    depth = argument + 2 + (kind == "CALL_KW")
    if len(frame.operands) < depth:
        return NULL
    first, second = frame.operands[-depth], frame.operands[1 - depth]
    first, second = (value.value if type(value) is Unread else value for value in (first, second))
    return second if first is NULL else first


def name_of(callee: Any) -> str:
    if type(callee) is types.MethodType:
        callee = callee.__func__
    if type(callee) in _NAMED:
        return str(callee.__qualname__)
    return str(_TYPE_NAME.__get__(callee if issubclass(type(callee), type) else type(callee)))


def is_bystander(frame: Frame, domain_package: str) -> bool:
    """Whether a frame is a library's that has nothing to do with the domain, and doesn't just pass a call on.

    One cut around the whole of `random.randint` or a progress bar is cheaper than one at each C function inside.
    """
    raw = frame.code.code
    file = raw.co_filename
    if not (file.startswith((_STANDARD_LIBRARY, "<frozen ")) or f"-packages{os.sep}" in file):
        return False
    if str(frame.globals.get("__name__")).partition(".")[0] in (domain_package, "contextlib", "functools"):
        return False
    homes = (value.__name__ for value in frame.globals.values() if type(value) is types.ModuleType)
    if any(home.partition(".")[0] == domain_package for home in homes):
        return False
    return file.startswith(_STANDARD_LIBRARY) or _PASSING_ON not in frame.code.opcodes
