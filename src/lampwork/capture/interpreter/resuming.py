"""Frames as data, so that a call can stop in one segment and go on in another.

A saved frame is a plain tuple: its resume point, the saved frame that called it, the exception being handled, its
generator, its locals and its stack. A segment's guards and effects then treat it as they treat any other tuple. Only
the frames that a segment returns to are opened, and only the locals that it loads are read: the rest pass through.
"""

from __future__ import annotations

import dis
import gc
import types
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from lampwork.capture.interpreter import sources as s
from lampwork.capture.interpreter.frames import NULL, Code, Frame
from lampwork.capture.interpreter.sources import Permanent, Source

if TYPE_CHECKING:
    from lampwork.capture.interpreter.segment_state import SegmentState

Saved: TypeAlias = tuple[Any, ...]
POINT, CALLER, HANDLED, GENERATOR, LOCALS = range(5)
_MOVING = (dis.opmap["STORE_FAST"], dis.opmap["POP_TOP"])


class ResumePoint(Permanent):
    """The position of one frame. It is the same object wherever that frame was called from."""

    def __init__(self, frame: Frame) -> None:
        self.code: Code = frame.code
        self.at, self.next, self.keywords = frame.at, frame.next, frame.keywords
        self.after_delegation, self.is_suspended = frame.after_delegation, frame.suspended
        self.globals, self.builtins = frame.globals, frame.builtins
        self.live = frame.code.flow.live(frame.at, frame.next)
        self.versions: Any = None  # for whoever serves the calls that come here
        self.real_call: Any = None  # see `unwatched.make_for_real`

    def place(self) -> str:
        return f"{self.code.code.co_filename}:{self.code.line(self.at)}"

    def __repr__(self) -> str:
        return f"<in {self.code.code.co_name} at {self.place()}>"


def point_of(frame: Frame) -> ResumePoint:
    key = frame.at, frame.next, frame.keywords, frame.after_delegation, frame.suspended, id(frame.globals)
    point: ResumePoint | None = frame.code.points.get(key)
    return point or frame.code.points.setdefault(key, ResumePoint(frame))


class Unread:
    """An entry of a saved frame that the segment has not looked at, so that no guard speaks of it."""

    __slots__ = ("_sources", "index", "is_open", "label", "parent", "value")

    def __init__(self, parent: Unread | None, index: int, value: Any, label: str | None = None) -> None:
        self.parent, self.index, self.value, self.label = parent, index, value, label
        self.is_open = False  # see `open_sequences`
        self._sources: dict[bool, Source] = {}

    @staticmethod
    def rooted(value: Any, as_argument: Source, as_state: Source) -> Unread:
        root = Unread(None, 0, value)
        root._sources = {True: as_argument, False: as_state}
        return root

    def source(self, is_argument: bool = True) -> Source:
        """Tensors, numbers and containers count as a segment's arguments, and what other objects hold as its state."""
        if is_argument not in self._sources:
            assert self.parent is not None
            source = self._sources[is_argument] = Source(self.parent.source(is_argument), s.ITEM, self.index)
            source.label = self.label
        return self._sources[is_argument]

    @property
    def is_best_unread(self) -> bool:
        """Unlike a list, a tuple or a range is guarded whole as soon as it is read."""
        return self.is_open and type(self.value) in (tuple, range)

    def expect(self) -> None:
        self.source().tests.append((s.IDENTICAL, self.value))


_NEVER_DROPPED = (Unread, types.GeneratorType)


def read(vm: SegmentState, unread: Unread, *, is_changing: bool = False) -> Any:
    value, accesses = unread.value, vm.accesses
    if not vm.watching:
        return value
    if value is NULL:
        unread.expect()
        return value
    is_data = vm.domain.is_leaf(value) or type(value) in vm.atom_types or s.container_base(value) is not None
    given = accesses.meet_carried(value, unread.source(is_data), is_changing=is_changing)
    if unread.is_open and (old := accesses.olds.get(id(value))) is not None:
        old.is_open = True
    return given


def local(vm: SegmentState, frame: Frame, at: int) -> Any:
    if type(value := frame.locals[at]) is Unread:
        value = frame.locals[at] = read(vm, value)
    return value


def restore(saved: Saved | Unread) -> tuple[Frame, Any]:
    """The frame, and its saved caller. Given an `Unread`, it guards the position and leaves the entries unread."""
    entries: Any = saved.value if type(saved) is Unread else saved
    point: ResumePoint = entries[POINT]
    names = point.code.local_names
    if type(saved) is Unread:
        labels = ["the resume point", "the caller", "the exception being handled", "the generator", *names]
        labels += ["a value in progress"] * (len(entries) - len(labels))
        entries = [Unread(saved, at, value, label) for at, (value, label) in enumerate(zip(entries, labels))]
        entries[POINT].expect()
    stack_at = LOCALS + len(names)
    frame = Frame(point.code, point.globals, point.builtins, list(entries[LOCALS:stack_at]))
    frame.stack += entries[stack_at:]
    frame.at, frame.next, frame.keywords = point.at, point.next, point.keywords
    frame.after_delegation, frame.suspended = point.after_delegation, point.is_suspended
    frame.handled, frame.generator = entries[HANDLED], entries[GENERATOR]
    return frame, entries[CALLER]


def open_frame(vm: SegmentState, saved: Saved | Unread) -> tuple[Frame, Any]:
    frame, caller = restore(saved)
    if type(saved) is Unread:
        frame.has_unread_stack = True
        frame.handled = read(vm, frame.handled)  # type: ignore[arg-type]
        frame.generator = read(vm, frame.generator) if frame.code.is_generator else None
        scope = vm.accesses.pin(frame.globals).source
        scope.label = "globals()"
    return frame, caller


def read_stack(vm: SegmentState, frame: Frame, *, spares_open_ones: bool = False) -> None:
    """Its top is most often what an opaque call gave, which may differ each time."""
    frame.has_unread_stack, top = False, len(frame.stack) - 1
    is_only_moved = frame.code.opcodes[frame.next] in _MOVING
    for at, unread in enumerate(frame.stack):
        if type(unread) is not Unread:
            continue
        if spares_open_ones and unread.is_best_unread and vm.watching:
            frame.has_unread_stack = True
        elif at < top or not is_only_moved or type(unread.value) is types.GeneratorType:
            is_changing = at == top and type(unread.value) in (float, str)
            frame.stack[at] = read(vm, unread, is_changing=is_changing)


def unwrap_stack(frame: Frame) -> None:
    """For when nothing is guarded any more."""
    frame.stack[:] = [value.value if type(value) is Unread else value for value in frame.stack]
    frame.has_unread_stack = False


def save(vm: SegmentState, frame: Frame, caller: Any, handled: Any, operands: Sequence[Any] = ()) -> Saved:
    """What the segment made and nothing will read is left out, or every intermediate tensor would be a result.

    That doesn't go for what keeps `operands` alive, as the opaque call may take their address or a weak reference.
    """
    point, olds = point_of(frame), vm.accesses.olds

    def is_needed(at: int, value: Any) -> bool:
        if point.live >> at & 1 or id(value) in olds or type(value) in _NEVER_DROPPED:
            return True
        held = held_by(vm, value) if operands else ()
        return any(part is operand or vm.domain.are_aliases(part, operand) for part in held for operand in operands)

    values = frame.locals
    if vm.cut_because is not None:  # or else no effect will have to build them
        values = [value if is_needed(at, value) else NULL for at, value in enumerate(values)]
    return (point, caller, handled, frame.generator, *values, *frame.stack)


def is_handling_an_error(saved: Saved) -> bool:
    return saved[HANDLED] is not None or issubclass(type(saved[-1]), BaseException)


def held_by(vm: SegmentState, value: Any) -> list[Any]:
    """The value, if it is fresh, and the fresh objects in it."""
    found, pending = {}, [value]
    while pending:
        value = pending.pop()
        if id(value) in found or id(value) in vm.accesses.olds or type(value) in vm.atom_types:
            continue
        if id(value) in vm.accesses.fresh or type(value) in (list, tuple, dict, types.CellType):
            found[id(value)] = value
            pending += gc.get_referents(value)
        elif vm.domain.is_leaf(value):
            found[id(value)] = value
    return list(found.values())


def is_dropped_noticeably(vm: SegmentState, value: Any) -> bool:
    """The saved frames keep what they held to the end of the segment, which finalisers and weak references can tell."""
    if is_unread := type(value) is Unread:
        value = value.value
    elif id(value) not in vm.accesses.olds:
        return False
    if type(value) is types.GeneratorType:
        return value.gi_frame is not None
    is_watched = weakref.getweakrefcount(value) and not callable(value)  # classes, functions and modules last
    return bool(is_watched or hasattr(type(value), "__del__")) and (is_unread or not _is_in_a_module(vm, value))


def _is_in_a_module(vm: SegmentState, value: Any) -> bool:
    """Whether a callable instance still holds it, as a recurrent layer does the weights that it refers to weakly."""
    olds = {id(old.source): old for old in vm.accesses.olds.values()}
    source = vm.accesses.olds[id(value)].source
    while (holder := olds.get(id(source.parent))) is not None:
        if holder.written or holder.before is not None or issubclass(type(holder.value), weakref.ref):
            break
        if any(type(vars(cls).get("__call__")) is types.FunctionType for cls in type(holder.value).__mro__):
            return True
        source = holder.source
    return False


def without_placeholders(chain: Sequence[Saved]) -> list[Saved]:
    """Saved frames, of which each called the next, with their own values in place of the `Unread` ones."""
    settled: list[Saved] = []
    for saved in chain:
        entries = [entry.value if type(entry) is Unread else entry for entry in saved]
        if settled:
            entries[CALLER] = settled[-1]
        settled.append(tuple(entries))
    return settled
