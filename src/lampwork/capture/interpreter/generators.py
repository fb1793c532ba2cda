"""Interpreted generators. Each is a real generator that resumes a frame, so C code can iterate over it too.

Between segments the frame is saved. Real code that advances the generator then makes a call of its own, from there.
"""

from __future__ import annotations

import dis
import sys
import types
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import attributes, resuming
from lampwork.capture.interpreter import sources as s
from lampwork.capture.interpreter.accesses import Effect
from lampwork.capture.interpreter.cuts import Suspension
from lampwork.capture.interpreter.frames import ITERATOR_SLOTS, Code, Frame
from lampwork.capture.interpreter.resuming import Saved, Unread
from lampwork.capture.interpreter.sources import MISSING, Source

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter
    from lampwork.capture.interpreter.segment_state import SegmentState

_PUSH_EXC_INFO, _RETURN_GENERATOR = dis.opmap["PUSH_EXC_INFO"], dis.opmap["RETURN_GENERATOR"]


class GeneratorServer(s.Permanent):
    """Serves one callable's generators with versions, where real code advances them."""

    def __init__(self, resume: Callable[[list[Saved]], Any]) -> None:
        self.resume = weakref.WeakMethod(resume)
        self.codes: set[Code] = set()  # the others are only Python, which is cheaper to run than to capture


class GeneratorState:
    """It has ended if it has neither a frame nor a saved one, and isn't running."""

    __slots__ = ("__weakref__", "frame", "is_driven_by_c", "is_running", "native", "saved", "server", "vm")

    def __init__(self, server: GeneratorServer | None) -> None:
        self.server = server
        self.frame: Frame | None = None  # while `vm` has it open
        self.vm: Interpreter | None = None
        self.saved: Saved | None = None
        self.is_running = self.is_driven_by_c = False
        self.native: Any = None  # the real generator that has taken its place in a long loop


_SAVED, _IS_RUNNING, _NATIVE = (vars(GeneratorState)[name] for name in ("saved", "is_running", "native"))


def start(vm: Interpreter, frame: Frame, function: Any) -> Generator[Any, Any, Any]:
    while ITERATOR_SLOTS > 1 and frame.code.opcodes[frame.next] != _RETURN_GENERATOR:
        handler, argument, frame.next = frame.code.steps[frame.next]
        handler(vm, frame, argument)  # a generator expression takes its iterator before it is made
    state = vm.accesses.note_fresh(GeneratorState(vm.generator_server))
    take_over(vm, state, frame)
    return shell_of(state, function.__name__, function.__qualname__)


def shell_of(state: GeneratorState, name: str, qualified_name: str) -> Generator[Any, Any, Any]:
    generator: Any = _drive(state)
    generator.__name__, generator.__qualname__ = name, qualified_name
    next(generator)
    return generator


def state_of(generator: Any) -> GeneratorState | None:
    """None for a generator that isn't ours, or that C code has run to its end."""
    if generator.gi_code is not _drive.__code__ or generator.gi_frame is None:
        return None
    return generator.gi_frame.f_locals["state"]


_STATE = s.helper_step(state_of, "{0}")


def _drive(state: GeneratorState) -> Generator[Any, Any, Any]:
    # One-element lists pass values on without a local of ours keeping them alive.
    passed: list[Any] = [None]
    while True:
        thrown = None
        try:
            passed.append((yield passed.pop()))
        except BaseException as error:
            passed, thrown = [None], error
        passed.append(_resume_for_c(state, passed.pop(), thrown))
        if state.native is not None:
            return (yield from state.native)
        if state.frame is None and state.saved is None:
            return passed.pop()


def _resume_for_c(state: GeneratorState, sent: Any, thrown: BaseException | None) -> Any:
    if state.is_running:
        if isinstance(thrown, GeneratorExit):  # the call that was running it has been dropped
            raise thrown
        raise ValueError("generator already executing")
    if state.vm is not None:
        return resume(state.vm, state, sent, thrown)
    if state.saved is None or (isinstance(thrown, GeneratorExit) and not _has_work_on_closing(state.saved[0])):
        state.saved = None
        if thrown is not None:
            raise thrown
        return None
    if thrown is None and (serve := _server_of(state, sent)) is not None:
        return serve([_as_running(state, sent)])
    from lampwork.capture.interpreter.unwatched import Unwatched

    vm = Unwatched()
    take_over(vm, state, resuming.restore(state.saved)[0])
    try:
        return resume(vm, state, sent, thrown)
    finally:
        vm.finish()


def _server_of(state: GeneratorState, sent: Any) -> Callable[[list[Saved]], Any] | None:
    assert state.saved is not None
    point = state.saved[resuming.POINT]
    is_served = state.server is not None and point.code in state.server.codes and (point.is_suspended or sent is None)
    return state.server.resume() if is_served else None  # type: ignore[union-attr]


def _as_running(state: GeneratorState, sent: Any) -> Saved:
    assert state.saved is not None
    frame, _ = resuming.restore(state.saved)
    frame.stack += [sent] * frame.suspended
    frame.suspended, state.is_running, state.saved = False, True, None
    return (resuming.point_of(frame), None, frame.handled, state, *frame.locals, *frame.stack)


def note_worth_serving(vm: SegmentState, frame: Frame | None) -> None:
    if vm.generator_server is not None and frame is not None and frame.code.is_generator:
        vm.generator_server.codes.add(frame.code)


def _has_work_on_closing(position: Frame | resuming.ResumePoint) -> bool:
    return position.after_delegation is not None or _PUSH_EXC_INFO in position.code.opcodes


def take_over(vm: Interpreter, state: GeneratorState, frame: Frame | None) -> None:
    state.vm, state.frame, state.saved = vm, frame, None
    vm.generators[id(state)] = state


def opened(vm: Interpreter, generator: Any) -> GeneratorState | None:
    """The state of a generator that this segment can run, with its frame."""
    accesses = vm.accesses
    state: GeneratorState | None = accesses.read_step(generator, _STATE, state_of(generator))
    if state is None or state.vm is vm:
        return state
    old = accesses.olds.get(id(state))
    if (
        old is None
        or state.vm is not None
        or accesses.read_slot(state, _IS_RUNNING)
        or accesses.read_slot(state, _NATIVE)
    ):
        return None
    source = Source(old.source, s.SLOT, _SAVED)
    saved = Unread.rooted(state.saved, source, source)
    if state.saved is None:
        saved.expect()
    take_over(vm, state, state.saved and resuming.open_frame(vm, saved)[0])  # type: ignore[arg-type]
    return state


def closes_unseen(vm: Interpreter, value: Any) -> bool:
    """Whether dropping an old generator may run its code, which would otherwise wait for the segment's end."""
    if type(value) is not types.GeneratorType or id(value) not in vm.accesses.olds:
        return False
    state = opened(vm, value)
    return state is None or (state.frame is not None and _has_work_on_closing(state.frame))


def resume(
    vm: Interpreter, state: GeneratorState, sent: Any, thrown: BaseException | None, *, is_resumable: bool = False
) -> Any:
    """What it yields or, if it then has no frame, returns."""
    if (frame := state.frame) is None:
        if thrown is not None:
            raise thrown
        return None
    is_started, frame.suspended = frame.suspended, False
    if not is_started and sent is not None:
        raise TypeError("can't send non-None value to a just-started generator")
    if thrown is None and is_started:
        frame.stack.append(sent)
    del sent
    state.is_running, state.is_driven_by_c, frame.generator = True, not is_resumable, state
    try:
        if thrown is None:
            value = vm.run(frame, is_resumable=is_resumable)
        elif is_started:
            value = _throw(vm, frame, thrown)
        else:
            raise thrown
    except Suspension:
        raise
    except BaseException:
        frame.suspended = False
        stop_running(vm, frame)
        raise
    stop_running(vm, frame)
    return value


def stop_running(vm: Interpreter, frame: Frame) -> None:
    state, frame.generator = frame.generator, None
    if len(vm.domain.work) > frame.work_on_entry:
        note_worth_serving(vm, frame)
    state.is_running = state.is_driven_by_c = False
    if not frame.suspended:
        state.frame = None
        if id(state) not in vm.accesses.olds:
            del vm.generators[id(state)]
            state.vm = None


def save_all(vm: Interpreter) -> None:
    """At the end of a segment."""
    # An effect could otherwise drop a generator, and so close it, before another has said that it has ended.
    shells = [old.value for old in vm.accesses.olds.values() if _STATE in old.read] if vm.generators else []
    vm.accesses.effects += [Effect(id, (shell,)) for shell in shells]
    for state in vm.generators.values():
        frame, state.frame, state.vm = state.frame, None, None
        if frame is not None and not state.is_running:
            state.saved = resuming.save(vm, frame, None, frame.handled)
        for slot, value in ((_SAVED, state.saved), (_IS_RUNNING, state.is_running)):
            vm.accesses.write(state, slot, value, Effect(slot.__set__, (state, value), (id(state), slot)))


def finish_delegation(frame: Frame, value: Any) -> None:
    """Ends a `yield from`, whose iterator is on top of the stack."""
    assert frame.after_delegation is not None
    if sys.version_info < (3, 12):  # later versions drop it with END_SEND
        frame.stack.pop()
    frame.stack.append(value)
    frame.next, frame.after_delegation = frame.after_delegation, None


def _throw(vm: Interpreter, frame: Frame, error: BaseException) -> Any:
    """Raises in a suspended frame, first offering the exception to the iterator of a running `yield from`."""
    if frame.after_delegation is not None:
        resuming.read_stack(vm, frame)
        closing = isinstance(error, GeneratorExit)
        method = attributes.find(vm, frame.stack[-ITERATOR_SLOTS], "close" if closing else "throw")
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


def as_leaving_generator(error: BaseException) -> BaseException:
    """What CPython raises in place of an exception that leaves a generator's frame."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("generator raised StopIteration")
    replacement.__cause__ = replacement.__context__ = error
    return replacement
