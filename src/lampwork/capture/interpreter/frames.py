"""Decoded code, and the state of one running function."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from lampwork.capture.interpreter.flow import Flow
from lampwork.capture.interpreter.sources import Permanent


class _Null(Permanent):
    def __repr__(self) -> str:
        return "NULL"


NULL: Any = _Null()  # CPython's empty stack slot and unbound local

ITERATOR_SLOTS = 2 if sys.version_info >= (3, 15) else 1  # the second is for an index, which we leave NULL

Handler = Callable[[Any, "Frame", int], Any]

_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_INTRINSIC = dis.opmap.get("CALL_INTRINSIC_1")
_PLAIN_INTRINSICS = (3, 5, 6)  # StopIteration in a generator, unary plus, list to tuple
# These need the caller to have a real frame.
_FRAME_GLOBALS = frozenset(["exec", "breakpoint"])


def _cache_words() -> list[int]:
    sizes: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
    return list(sizes) if isinstance(sizes, list) else [sizes.get(name, 0) for name in dis.opname]


CACHE_WORDS = _cache_words()


class Code:
    """A code object's instructions, indexed by their offset in words. `obstacle` says why it can't be interpreted."""

    def __init__(self, code: types.CodeType, handlers: Mapping[int, Handler]) -> None:
        self.code, self.names, self.constants = code, code.co_names, code.co_consts
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        self.local_names = code.co_varnames + cells + code.co_freevars
        self.obstacle: str | None = None
        if code.co_flags & _COROUTINE:
            self.obstacle = "is a coroutine"
        elif "set_trace" in self.names:
            self.obstacle = "starts a debugger"
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.opcodes = bytearray(len(code.co_code) // 2)
        self.steps = self._decode(handlers)
        self.marks: dict[int, dict[Any, str]] = {}  # see `Site`: by offset and use, why a cut must fall there
        self.points: dict[Any, Any] = {}  # its resume points
        self.loops: dict[int, Any] = {}  # by their heads, the kinds of those that aren't unrolled
        self.unrollable: set[int] = set()  # the heads of the loops whose laps the domain has found to differ
        self.trip_counts: dict[int, int] = {}  # by offset, the length of the first range that was made there
        self.gathering: set[int] = set()  # the places of the lists that its loops with one body append to
        self.body_laps: dict[int, int] = {}  # by its head, how many laps a body holds while its loop is short
        # See `open_sequences`: by site, the first length that was made; and where open ones have been seen.
        self.lengths: dict[Any, int] = {}
        self.open_locals: set[int] = set()
        self.open_operands: set[tuple[int, int]] = set()  # the next instruction's offset, and a place on the stack
        self._lines: dict[int, int] = {}
        self._handlers: list[Any] | None = None

    def _decode(self, handlers: Mapping[int, Handler]) -> list[Any]:
        raw = self.code.co_code
        steps: list[Any] = [None] * (len(raw) // 2)
        start = at = extension = 0
        while at < len(steps):
            opcode, argument = raw[2 * at], raw[2 * at + 1] | extension
            following = at + 1 + CACHE_WORDS[opcode]
            if opcode == dis.EXTENDED_ARG:
                extension, at = argument << 8, following
                continue
            if opcode not in handlers:
                self.obstacle = f"uses the instruction {dis.opname[opcode]}"
            elif opcode == _INTRINSIC and argument not in _PLAIN_INTRINSICS:
                self.obstacle = "declares type parameters or aliases"
            elif opcode == _LOAD_GLOBAL and self.names[argument >> 1] in _FRAME_GLOBALS:
                self.obstacle = f"uses {self.names[argument >> 1]}()"
            steps[start], self.opcodes[start] = (handlers.get(opcode), argument, following), opcode
            start = at = following
            extension = 0
        return steps

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.code, self.local_names)

    def line(self, at: int) -> int:
        if at not in self._lines:
            lines = (line for start, end, line in self.code.co_lines() if start <= 2 * at < end and line is not None)
            self._lines[at] = next(lines, self.code.co_firstlineno)
        return self._lines[at]

    def exception_handler(self, at: int) -> Any:
        """The entry of the exception table that covers an instruction, or None."""
        if self._handlers is None:
            self._handlers = dis._parse_exception_table(self.code)  # type: ignore[attr-defined]
        return next((entry for entry in self._handlers if entry.start <= 2 * at < entry.end), None)


class Frame:
    __slots__ = (
        "after_delegation", "at", "builtins", "code", "generator", "globals", "handled", "has_fixed_a_size",
        "has_unread_stack", "is_resumable", "keywords", "laps", "locals", "logged", "next", "open_calls", "operands",
        "parent", "stack", "suspended", "work_on_entry",
    )  # fmt: skip

    def __init__(self, code: Code, scope: dict[str, Any], builtins: dict[str, Any], local_values: list[Any]) -> None:
        self.code, self.globals, self.builtins, self.locals = code, scope, builtins, local_values
        self.stack: list[Any] = []
        self.at = self.next = 0
        self.parent: Frame | None = None
        self.keywords: tuple[str, ...] = ()  # the names for the next CALL, before Python 3.13
        self.handled: BaseException | None = None  # the exception whose handler is running
        self.suspended = False  # stopped at a yield
        self.after_delegation: int | None = None  # where to go when the running `yield from` ends
        self.generator: Any = None  # its state, while it runs as one
        # A frame can be saved if the results of all that are running go straight to their callers' stacks.
        self.is_resumable = self.has_unread_stack = False
        self.has_fixed_a_size = False  # in the running instruction
        self.open_calls = 0  # that the running instruction has made, and whose results it will work on
        self.operands: list[Any] = []  # the stack before the running instruction
        self.logged = -1  # how many effects and operators there were then; negative once it can't be started again
        self.work_on_entry = 0
        self.laps: dict[int, Any] | None = None  # by the head of each loop that has gone round

    @property
    def line(self) -> int:
        return self.code.line(self.at)


def bind_arguments(
    code: Code,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    defaults: Callable[[], tuple[Any, ...] | None],
    keyword_default: Callable[[str], Any],
) -> list[Any] | None:
    """A new frame's locals, or None if the arguments don't fit. Defaults are read only if they are needed."""
    raw, names = code.code, code.local_names
    positional = raw.co_argcount
    named = extra_at = positional + raw.co_kwonlyargcount
    values = list(args[:positional])
    given = len(values)
    values += [NULL] * (len(names) - given)
    if raw.co_flags & inspect.CO_VARARGS:
        values[named] = args[positional:]
        extra_at += 1
    elif len(args) > positional:
        return None
    extra: dict[str, Any] | None = None
    if raw.co_flags & inspect.CO_VARKEYWORDS:
        extra = values[extra_at] = {}
    for name, value in kwargs.items():
        if name in names[raw.co_posonlyargcount : named]:
            if values[at := names.index(name)] is not NULL:
                return None
            values[at] = value
        elif extra is None:
            return None
        else:
            extra[name] = value
    for at in range(given, named):
        if values[at] is NULL:
            if at >= positional:
                values[at] = keyword_default(names[at])
            elif positional - at <= len(trailing := defaults() or ()):
                values[at] = trailing[at - positional]
            if values[at] is NULL:
                return None
    return values
