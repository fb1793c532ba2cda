"""Interpreted generators. Each is a real generator that resumes a frame, so C code can iterate over it too."""

from __future__ import annotations

import dis
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import attributes
from lampwork.capture.interpreter.frames import Frame
from lampwork.capture.interpreter.sources import MISSING

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter

_PUSH_EXC_INFO = dis.opmap["PUSH_EXC_INFO"]


def start(vm: Interpreter, frame: Frame) -> Generator[Any, Any, Any]:
    generator: Any = _drive(vm, frame)
    generator.__name__, generator.__qualname__ = frame.function.__name__, frame.function.__qualname__
    return generator


def finish_delegation(frame: Frame, value: Any) -> None:
    """Ends a `yield from`, whose iterator is on top of the stack."""
    assert frame.after_delegation is not None
    if sys.version_info < (3, 12):  # later versions drop it with END_SEND
        frame.stack.pop()
    frame.stack.append(value)
    frame.next, frame.after_delegation = frame.after_delegation, None


def _drive(vm: Interpreter, frame: Frame) -> Generator[Any, Any, Any]:
    has_handlers = _PUSH_EXC_INFO in frame.code.code.co_code[::2]
    # One-element lists pass values on without a local of ours keeping them alive.
    produced = [vm.run(frame)]
    while frame.suspended:
        if has_handlers:
            vm.open_generators.add(id(frame))
        thrown = None
        try:
            frame.stack.append((yield produced.pop()))
        except BaseException as error:
            thrown = error
        vm.open_generators.discard(id(frame))
        frame.suspended = False
        produced.append(vm.run(frame) if thrown is None else _throw(vm, frame, thrown))
    return produced.pop()


def _throw(vm: Interpreter, frame: Frame, error: BaseException) -> Any:
    """Raises in a suspended frame, first offering the exception to the iterator of a running `yield from`."""
    if frame.after_delegation is not None:
        closing = isinstance(error, GeneratorExit)
        method = attributes.find(vm, frame.stack[-1], "close" if closing else "throw")
        returned = MISSING
        try:
            if method is not MISSING:
                value = vm.call(method, () if closing else (error,))
                if not closing:
                    frame.suspended = True
                    return value
        except StopIteration as stop:
            returned = stop.value
        except BaseException as raised:
            error = raised
        if returned is not MISSING:
            finish_delegation(frame, returned)
            return vm.run(frame)
        frame.after_delegation = None
    frame.stack.append(None)
    return vm.run(frame, error)
