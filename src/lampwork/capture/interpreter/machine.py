"""The interpreter's core: the instruction loop, exceptions, and the choice of how to make each call."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from lampwork.capture.interpreter import (
    attributes,
    builtin_models,
    cached_calls,
    containers,
    frame_models,
    generators,
    library_models,
    loops,
    printing,
    resuming,
)
from lampwork.capture.interpreter.cuts import Suspension
from lampwork.capture.interpreter.domain import Domain
from lampwork.capture.interpreter.frames import NULL, Code, Frame, bind_arguments
from lampwork.capture.interpreter.headroom import MEASURED_EVERY
from lampwork.capture.interpreter.instructions import HANDLERS, RERAISING, continue_loop
from lampwork.capture.interpreter.models import MODELS
from lampwork.capture.interpreter.resuming import Saved
from lampwork.capture.interpreter.segment_state import SegmentState
from lampwork.capture.interpreter.sources import MISSING
from lampwork.capture.interpreter.tracebacks import caller_at, place_of
from lampwork.runtime.interrupts import is_interrupt

_FUNCTION = vars(types.FunctionType)
_METHOD = vars(types.MethodType)
_C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_EASILY_BUILT = frozenset([tuple, list, dict, types.MethodType, types.FunctionType])
MOST_WORK = 30_000  # in one segment, beyond which compiling it would be a long stall
_NO_KEYWORDS: dict[str, Any] = {}
_REGISTERING_MODELS = (attributes, builtin_models, cached_calls, containers, library_models, printing)


class Interpreter(SegmentState):
    """Runs one segment."""

    _steps_owed = 0  # before a segment that wants to stop may
    open_calls = logged = 0  # as a frame has, for what is called before there is one

    def __init__(self, domain: Domain | None = None, codes: dict[int, Code] | None = None) -> None:
        """The captures of one callable share `codes`, which hold its resume points and the sites of its cuts."""
        super().__init__(domain)
        self._models = {**MODELS, **self.domain.models}
        self._codes = {} if codes is None else codes

    def watch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...] = ()) -> Any:
        """Makes the call, and gives its result or raises its exception. `names` are for the positional arguments."""
        try:
            args, kwargs = self.accesses.begin(function, args, kwargs, names)
            return self._as_segment(self.tail_call, function, args, kwargs)
        finally:
            self.finish()

    def watch_again(self, saved: Saved) -> Any:
        """Goes on with a call, from its saved frames."""
        try:
            return self._from_saved(resuming.Unread.rooted(saved, *self.accesses.begin_again()), None)
        finally:
            self.finish()

    def finish(self) -> None:
        if self.watching or self.cut_because:
            library_models.record_context_changes(self)
        self.watching = False
        generators.save_all(self)
        if self._headroom is not None:
            self._headroom.give_back()
        self.trails.restore_all()

    def release(self, clean: Callable[[Any], Any], result: Any) -> Any:
        """Lets go of the call's objects, once guards and effects have been written. Gives the result or saved frames.

        `clean` takes the domain's stand-ins out of a value.
        """
        states = [state for state in self.generators.values() if state.saved is not None]
        suspended = [resuming.without_placeholders([state.saved])[0] for state in states]  # type: ignore[list-item]
        results = resuming.without_placeholders(self.suspension.frames) if self.suspension else [result]
        suspended, results = clean((suspended, results))
        for state, saved in zip(states, suspended):
            state.saved = saved
        for table in (self.accesses, self.generators, self.context_values):
            table.clear()
        self.suspension = self._saved_caller = self._asked_for_handled = self.started_at = None
        return results[-1]

    def _as_segment(self, run: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = run(*arguments)
        except Suspension as suspension:
            self.suspension = suspension.with_traceback(None)
            self.suspension.__context__ = None
            self._learn()
            return suspension.frames[-1]
        self._learn()
        if type(result) is types.GeneratorType and (state := generators.state_of(result)) is not None:
            generators.note_worth_serving(self, state.frame)  # it is the compiled function itself
        return result

    def _from_saved(self, saved: Any, thrown: BaseException | None, *, is_resumable: bool = True) -> Any:
        self._saved_caller = saved
        del saved
        return self._as_segment(self._return_through_saved_frames, [thrown], is_resumable)

    def _return_through_saved_frames(self, errors: list[Any], is_resumable: bool) -> Any:
        """`errors` holds what is to be raised in the next, if anything. A local would make a cycle of its traceback."""
        frame = self._open_saved_caller()
        self.started_at = (frame, frame.next) if self.watching else None
        while True:
            if state := frame.generator:
                generators.take_over(self, state, frame)
            try:
                value = self.run(frame, errors.pop(), is_resumable=is_resumable)
                errors.append(None)
            except Suspension:
                raise
            except BaseException as error:
                value, frame.suspended = None, False
                errors.append(generators.as_leaving_generator(error) if state else error)
            if state:
                generators.stop_running(self, frame)
            if self.watching and not frame.suspended:
                self.note_drops(*[local for local in frame.locals if local is not value])
            if not self.has_saved_caller():
                if errors[0] is None:
                    return value
                raise errors.pop()
            frame = self._open_saved_caller()
            is_resumable, self._steps_owed = True, 0
            if errors[0] is None and state:
                continue_loop(frame, MISSING if state.frame is None else value)
            elif errors[0] is None:
                frame.stack.append(value)
            del value

    # Calls

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] = _NO_KEYWORDS) -> Any:
        """A cut inside this call takes in all of the instruction that makes it."""
        counter: Any = self.frame or self
        counter.open_calls += 1
        try:
            return self.tail_call(function, args, kwargs)
        finally:
            counter.open_calls -= 1
            counter.logged = -1

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] = _NO_KEYWORDS) -> Any:
        """For a call instruction, or a model that returns what this gives and has nothing to clean up."""
        kind = type(function)
        if not self.watching:
            if id(function) in frame_models.NEEDING_THE_FRAME:
                return MODELS[id(function)](self, function, *args, **kwargs)
            return self.call_natively(function, args, kwargs)
        if kind is types.MethodType:
            return self.tail_call(*self._unbind_method(function, args), kwargs)
        model = self._models.get(id(function))
        if model is None and kind is types.FunctionType:
            return self._call_python(function, args, kwargs)
        if model := model or self.domain.model_for(function) or builtin_models.family_model(self, function):
            if self.domain.strangers and self.domain.would_look_at_a_stranger(function, (*args, *kwargs.values())):
                return self.opaque(function, *args, **kwargs)
            result = model(self, function, *args, **kwargs)
            is_easily_built = type(result) in self.atom_types or type(result) in _EASILY_BUILT
            return result if is_easily_built else self.note_maker(result)
        if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            owner = self.accesses.read_slot(function, vars(kind)["__self__"])
            self.accesses.read_slot(function, vars(kind)["__qualname__"])
            if (descriptor := descriptor_of(function, owner)) is not None:
                return self.tail_call(descriptor, (owner, *args), kwargs)
        elif kind not in _C_DESCRIPTORS and (method := self.lookup(kind, "__call__")) is not MISSING:
            if type(method) in attributes.UNBOUND_KINDS:
                return self.tail_call(method, (function, *args), kwargs)
            return self.tail_call(attributes.bind(self, method, function, kind), args, kwargs)
        return self.opaque(function, *args, **kwargs)

    def call_special(self, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls something that was found on the owner's class."""
        if type(method) in attributes.UNBOUND_KINDS:
            return self.call(method, (owner, *args), kwargs)
        return self.call(attributes.bind(self, method, owner, type(owner)), args, kwargs)

    def opaque(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a call that we can't see into."""
        if self.watching:
            is_call_slot = type(function) is types.WrapperDescriptorType and function.__name__ == "__call__"
            callee = args[0] if is_call_slot else function
            name = getattr(callee, "__qualname__", None) or getattr(callee, "__name__", None) or type(callee).__name__
            self.cut(f"it calls {name}, which the capture can't see into")
        return self.call_natively(function, args, kwargs)

    def call_natively(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.frame is None:
            return function(*args, **kwargs)
        caller, handled = caller_at(place_of(self.frame)), self.handled_exception()
        if handled is None:
            return caller(function, args, kwargs)
        # The callee may ask what is being handled, or raise it again.
        self.trails.restore(handled)
        traceback, context = handled.__traceback__, handled.__context__
        try:
            raise handled
        except BaseException:
            handled.__traceback__, handled.__context__ = traceback, context
            return caller(function, args, kwargs)

    def callback(self, function: Any) -> Callable[..., Any]:
        """A function for C code to call, which comes back through the interpreter."""

        def call(*args: Any) -> Any:
            self.note_change()  # the C code has got this far
            return self.call(function, args)

        return call

    def _unbind_method(self, method: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        if (old := self.accesses.olds.get(id(method))) is not None:
            self.accesses.read_slot(method, _METHOD["__func__"])
            self.accesses.read_slot(method, _METHOD["__self__"])
            if old.source.parent is None:
                old.source.children[-1].label = "self"
        return method.__func__, (method.__self__, *args)

    def _call_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        accesses = self.accesses
        if id(function) not in accesses.olds and id(function) not in accesses.fresh:
            return self.opaque(function, *args, **kwargs)
        raw = accesses.read_slot(function, _FUNCTION["__code__"])
        if (code := self._codes.get(id(raw))) is None:
            code = self._codes[id(raw)] = Code(raw, HANDLERS)
        obstacle = code.obstacle or self.domain.obstacle(function)
        if obstacle and (model := self.domain.model_for(function)):
            return model(self, function, *args, **kwargs)
        assert self._headroom is not None
        if obstacle or self._depth >= self._headroom.deepest:
            self.cut(f"{function.__qualname__} {obstacle or 'is called too deep in the stack'}")
            return self.call_natively(function, args, kwargs)

        def keyword_default(name: str) -> Any:
            value = accesses.read_key(accesses.read_slot(function, _FUNCTION["__kwdefaults__"]) or {}, name)
            return NULL if value is MISSING else value

        values = bind_arguments(
            code, args, kwargs, lambda: accesses.read_slot(function, _FUNCTION["__defaults__"]), keyword_default
        )
        if values is None:
            return function(*args, **kwargs)  # raises CPython's own TypeError
        if raw.co_freevars:
            values[-len(raw.co_freevars) :] = accesses.read_slot(function, _FUNCTION["__closure__"])
        frame = Frame(code, accesses.read_slot(function, _FUNCTION["__globals__"]), function.__builtins__, values)
        if (scope := accesses.olds.get(id(frame.globals))) is not None:
            scope.source.label = "globals()"
        if self.cuts_by_choice:
            loops.note_step(self)
        if code.is_generator:
            return generators.start(self, frame, function)
        return self.run(frame, is_resumable=True)

    # The loop

    def run(self, frame: Frame, thrown: BaseException | None = None, *, is_resumable: bool = False) -> Any:
        """Runs a frame until it returns or yields. `thrown` is raised in it first."""
        parent = self.frame
        is_direct = (parent.is_resumable and not parent.open_calls) if parent else self.may_cut and not self.open_calls
        frame.is_resumable, frame.work_on_entry = is_resumable and is_direct, len(self.domain.work)
        frame.parent, self.frame = parent, frame
        self._depth += 1
        steps, stack = frame.code.steps, frame.stack
        try:
            if self._headroom is not None and not self._depth % MEASURED_EVERY:
                self._headroom.allow_for(self._depth, goes_on=True)
            if thrown is not None and not self._unwind(frame, thrown, is_reraised=False):
                raise thrown
            handler, argument = None, 0
            while True:
                try:
                    if frame.has_unread_stack and not frame.is_resumable:
                        resuming.read_stack(self, frame)
                    while True:
                        if frame.is_resumable:
                            self._before_instruction(frame)
                        frame.at = frame.next
                        handler, argument, frame.next = steps[frame.at]
                        if handler(self, frame, argument):
                            return stack.pop()
                except Suspension:
                    raise
                except BaseException as error:
                    # Its traceback shows where it came from only until we first take that apart.
                    if self.watching and not self.trails.has_met(error) and is_interrupt(error):
                        self.give_up_for_now(f"{type(error).__name__} interrupted it")
                    is_reraised = handler in RERAISING and not (argument and handler is RERAISING[0])
                    if not self._unwind(frame, error, is_reraised=is_reraised):
                        raise
        finally:
            self._depth -= 1
            self.frame, frame.parent, frame.operands = parent, None, []
            self.note_change()

    def _before_instruction(self, frame: Frame) -> None:
        if frame.has_fixed_a_size:
            self._look_at_what_was_made(frame)
        if not self.watching:
            frame.operands = []
            if self._steps_owed:
                self._steps_owed -= 1
            elif self._wants_to_stop and self.domain.can_cut():
                self._suspend(is_before_real_step=False)
        else:
            frame.operands = frame.stack.copy()  # which may drop a generator, and so run its code
            frame.at, frame.logged = frame.next, len(self.accesses.effects) + len(self.domain.work)
            if frame.at in frame.code.marks and (reason := frame.code.marks[frame.at].get(self._site_of(frame).use)):
                self.cut(reason)
            elif self.has_dropped and self.domain.can_cut():
                self.end_segment(
                    "it drops an object that has a finaliser or a weak reference", is_before_real_step=False
                )
            elif self.cuts_by_choice and len(self.domain.work) > MOST_WORK and self.domain.can_cut():
                self.end_segment(f"its graph has reached {MOST_WORK} nodes", is_before_real_step=False)
        if frame.has_unread_stack:
            self._read_stack(frame)

    def _unwind(self, frame: Frame, error: BaseException, *, is_reraised: bool) -> bool:
        """Moves the frame to its handler for the current instruction, if it has one."""
        # No guard could tell a later call whether to follow the handler of one of these.
        if isinstance(error, RecursionError | MemoryError) or not isinstance(error, Exception | GeneratorExit):
            self.give_up_for_now(f"{type(error).__name__} was raised")
        frame.keywords = ()
        if self.watching:
            self.note_maker(error)
        self.has_slipped(error)
        if not is_reraised and error.__context__ is None:
            _set_context(error, self.handled_exception())
        self.trails.extend(error, frame, is_reraised=is_reraised)
        entry = frame.code.exception_handler(frame.at)
        if self._to_mark is not None and frame.is_resumable and not is_reraised:
            self._follow_error(frame, error, has_handler=entry is not None)
        if entry is None:
            return False
        del frame.stack[entry.depth :]
        frame.stack += [frame.at, error] if entry.lasti else [error]
        frame.next = entry.target // 2
        return True


def _set_context(error: BaseException, handled: BaseException | None) -> None:
    link = handled
    while link is not None and link is not error:
        link = link.__context__
    if link is None:  # or else the chain would be a cycle
        error.__context__ = handled


def descriptor_of(method: Any, owner: Any) -> Any:
    """The C method that a built-in bound method came from. A subclass may have overridden its name since."""
    is_class = issubclass(type(owner), type)
    for base in (owner.__mro__ if is_class else ()) + type(owner).__mro__:
        found: Any = vars(base).get(method.__name__)
        if type(found) is types.ClassMethodDescriptorType:
            if is_class and issubclass(owner, base) and found.__get__(None, owner) == method:
                return found
        elif type(found) in _C_DESCRIPTORS and base in type(owner).__mro__ and found.__get__(owner) == method:
            return found
    return None
