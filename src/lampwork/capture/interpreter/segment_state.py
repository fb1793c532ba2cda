"""What one segment of a call has seen, where it ends, and how its frames are saved for the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

from lampwork.capture.interpreter import cuts, generators, loops, open_sequences, resuming
from lampwork.capture.interpreter.accesses import AccessLog, Old
from lampwork.capture.interpreter.cuts import Site, Suspension, Unproved, site_of
from lampwork.capture.interpreter.domain import Domain
from lampwork.capture.interpreter.frames import Frame
from lampwork.capture.interpreter.headroom import Headroom
from lampwork.capture.interpreter.open_sequences import OPEN
from lampwork.capture.interpreter.resuming import Saved
from lampwork.capture.interpreter.sources import IDENTICAL, TYPE
from lampwork.capture.interpreter.tracebacks import Trails, is_our_slip
from lampwork.runtime.interrupts import is_interrupt

_MOST_GATHERED = 8


class SegmentState:
    """A call, or the rest of one, as far as its end or the next cut. It runs no instruction itself."""

    watching = True
    may_cut = False
    cuts_by_choice = False  # even where it needn't, so that a long loop has one body
    is_patient = True  # it doesn't cut for what may be a first call's work
    unproved: Unproved | None = None
    cut_because: Unproved | None = None
    suspension: Suspension | None = None  # if the segment didn't reach the end of the call
    has_learnt = False  # the next capture will cut where this one couldn't
    has_deferred = False
    generator_server: generators.GeneratorServer | None = None
    started_at: tuple[Frame, int] | None = None  # if it resumed a call
    idle_steps = work_when_idle = 0  # see `loops.note_step`
    slip: BaseException | None = None  # an error of our own, which the user's code may have caught
    frame: Frame | None = None
    has_dropped = False  # a value from an earlier segment, whose end something may be waiting for
    _saved_caller: Any = None  # of the outermost running frame
    _asked_for_handled: Any = None
    _to_mark: Site | None = None
    _error_behind_cut = 0  # its id
    _wants_to_stop = False  # at the first instruction from which the call could be resumed
    _depth = 0
    _headroom: Headroom | None = None

    def __init__(self, domain: Domain | None = None) -> None:
        self.domain = domain or Domain()
        self.accesses = AccessLog(self.domain, self.give_up, self.note_change)
        self.atom_types = self.accesses.atom_types
        self.number_types = self.domain.number_types
        self.lookup = self.accesses.lookup
        self.generators: dict[int, generators.GeneratorState] = {}  # those whose frames this segment has
        self.context_values: dict[Any, Any] = {}  # each context variable that was touched, with its value before
        self.trails = Trails()
        self.makers: dict[tuple[int, type], Site] = {}  # of the objects that it may prove impossible to build again
        self.lapped: set[loops.Loop] = set()  # those that went round, and could be left to CPython
        self.fixed: dict[Site, int] = {}  # see `note_what_is_fixed`
        self.measured: set[Site] = set()  # see `open_sequences.has_another_length`
        self.accesses.cut_if_open = self._cut_if_open
        self._headroom = Headroom()

    def frames(self) -> Iterator[Frame]:
        """The running frames, innermost first."""
        frame = self.frame
        while frame is not None:
            yield frame
            frame = frame.parent

    def user_frame(self) -> Frame | None:
        return next((f for f in self.frames() if not self.domain.is_library(f.code.code.co_filename)), self.frame)

    def handled_exception(self) -> BaseException | None:
        handled = next((frame.handled for frame in self.frames() if frame.handled is not None), None)
        return self._handled_by_saved_frames() if handled is None else handled

    # Cutting

    def cut(self, reason: str) -> None:
        """For what is about to be done unseen. Ends the segment before the running instruction, or else gives up."""
        frame = self.frame
        is_in_time = self.watching and frame is not None and frame.logged == self._logged() and self.domain.can_cut()
        if is_in_time and frame is not None and self._cutting_frame() is frame:
            frame.stack, frame.next = frame.operands, frame.at
            if reason in (OPEN, cuts.KEEPS_CHANGING):
                open_sequences.note_result(self, frame)
            self.end_segment(reason, is_before_real_step=True)
        self.give_up(reason)

    def can_cut_again(self) -> bool:
        """Whether the call has been cut already, and the running instruction can be too without need."""
        is_resumable = self.started_at is not None and self.frame is not None and self.frame.is_resumable
        return is_resumable and self.watching and self.cuts_by_choice and self.domain.can_cut()

    def end_segment(self, reason: str, *, is_before_real_step: bool) -> NoReturn:
        self.watching, self.cut_because = False, self._explained(reason)
        self._suspend(is_before_real_step=is_before_real_step)

    def give_up(self, reason: str, *, may_pass: bool = False, outside: Frame | None = None) -> None:
        """The segment proves nothing. The functions that it calls run as usual, until another segment can start.

        From the next call on, a cut falls before the running instruction, or before the one that `outside` runs under.
        """
        if not self.watching:
            return
        frame = None if may_pass and self.is_patient else self._cutting_frame(outside)
        for running in self.frames() if outside is None else ():
            if not cuts.is_bystander(running, self.domain.package):
                generators.note_worth_serving(self, running)
        self._to_mark = (self.domain.scope_site() or self._site_of(frame)) if frame else None
        self._stop_watching(self._explained(reason, may_pass), frame, has_learnt=False)

    def give_up_on(self, error: BaseException, reason: str) -> None:
        """For an error that is on its way to the user. An interrupt says nothing about later calls."""
        if is_interrupt(error):
            self.give_up_for_now(f"{type(error).__name__} interrupted it")
        else:
            self.give_up(reason)

    def give_up_for_now(self, reason: str) -> None:
        """For what no line of the user's is to blame for."""
        self.is_patient = True
        self.give_up(reason, may_pass=True)

    def has_slipped(self, error: BaseException) -> bool:
        """Gives up if the error is a fault of ours that would pass for a missing attribute."""
        if not is_our_slip(error):
            return False
        self.slip = error
        self.give_up_for_now("the capture failed")
        return True

    def start_over(self, reason: str, frame: Frame | None = None) -> None:
        """Drops the segment, for another to start in that frame or the running one."""
        self._stop_watching(self._explained(reason), frame or self.frame, has_learnt=True)

    def _stop_watching(self, unproved: Unproved, frame: Frame | None, *, has_learnt: bool) -> None:
        self.watching, self.unproved, self.has_learnt = False, unproved, has_learnt
        if self.frame is not None and self.frame.has_unread_stack:
            resuming.unwrap_stack(self.frame)
        if frame is not None:
            self._wants_to_stop = True
            for inner in itertools.takewhile(lambda other: other is not frame, self.frames()):
                inner.is_resumable = False
        assert self._headroom is not None
        self._headroom.allow_for(self._depth, goes_on=False)
        self.domain.stop()

    def is_about_to_stop(self, frame: Frame) -> bool:
        is_native = frame.code.loops.get(frame.next) is loops.Kind.NATIVE
        return frame.is_resumable and self._wants_to_stop and self.domain.can_cut() and not is_native

    def note_what_is_fixed(self) -> None:
        """From now on `fixed` has, for each instruction, a hash of the values that the guards fix on its account."""

        def note(value: Any) -> None:
            if (site := self.site()) is not None:
                self.fixed[site] = hash((self.fixed.get(site), value if type(value) in (int, str) else repr(value)))

        self.accesses.note_fixed = note

    def _explained(self, reason: str, may_pass: bool = False) -> Unproved:
        frame = self.user_frame()
        return Unproved(reason, *((frame.code.code.co_filename, frame.line) if frame else ("", 0)), may_pass)

    def _cutting_frame(self, outside: Frame | None = None) -> Frame | None:
        """The one whose running instruction is to be made for real."""
        frame = outside.parent if outside else self.frame
        while frame is not None and not frame.is_resumable:
            frame = frame.parent
        while frame is not None and frame.parent is not None and frame.work_on_entry == len(self.domain.work):
            if not cuts.is_bystander(frame, self.domain.package):
                break
            frame = frame.parent
        return frame

    def site(self) -> Site | None:
        """Where a cut would have to fall for what is being done now to be done for real."""
        frame = self.frame
        while frame is not None and not frame.is_resumable:
            frame = frame.parent
        return self._site_of(frame) if frame else None

    def _site_of(self, frame: Frame) -> Site:
        user: Frame | None = frame
        while user is not None and self.domain.is_library(user.code.code.co_filename):
            user = user.parent
        return site_of(frame, user)

    def _learn(self) -> None:
        """Not before the segment has ended well: one call with a bad argument says nothing about the next."""
        if self._to_mark is not None and self.unproved is not None:
            self.has_learnt = self._to_mark.mark(self.unproved.reason)

    def _follow_error(self, frame: Frame, error: BaseException, *, has_handler: bool) -> None:
        """For one from the instruction that we gave up in. The call that it is caught from has to run for real."""
        if self._wants_to_stop:
            self._wants_to_stop, self._error_behind_cut = False, id(error)
        if self._error_behind_cut == id(error) and has_handler and frame.operands:
            self._to_mark = self._site_of(frame)

    def note_maker(self, value: Any) -> Any:
        if self.may_cut and (key := (id(value), type(value))) not in self.makers and (site := self.site()):
            self.makers[key] = site
        return value

    # Sequences whose length changes

    def note_fixed_size(self) -> None:
        if self.cuts_by_choice and (frame := self.user_frame()) is not None and frame.is_resumable:
            frame.has_fixed_a_size = True

    def _look_at_what_was_made(self, frame: Frame) -> None:
        frame.has_fixed_a_size = False
        if not self.watching or not self.domain.can_cut():
            return
        if open_sequences.has_another_length(self, frame, site := self._site_of(frame)) and site.mark(OPEN):
            open_sequences.note_result(self, frame)
            self.start_over(OPEN)

    def _read_stack(self, frame: Frame) -> None:
        """An open tuple or range stays unread until an instruction may need it. That one is cut, if it can be."""
        resuming.read_stack(self, frame, spares_open_ones=True)
        frame.operands = frame.stack.copy()
        if frame.has_unread_stack and not (self.watching and open_sequences.passes_by(frame)):
            if self.watching and self.domain.can_cut() and not open_sequences.may_call_python(frame):
                self.cut(OPEN)
            resuming.read_stack(self, frame)
            frame.operands = frame.stack.copy()

    def _cut_if_open(self, values: Any) -> None:
        """Just before all of a container, or all that an iterator has left, would be guarded."""
        if type(values) is tuple or not self.can_cut_again():
            return
        if (old := self.accesses.olds.get(id(values))) is None or old.is_read_whole:
            return
        if old.is_open or (type(values) is list and self._is_grown_by_a_loop(old)):
            self.cut(OPEN)

    def _is_grown_by_a_loop(self, old: Old) -> bool:
        return self.started_at is not None and old.source.place() in self.started_at[0].code.gathering

    def has_gathered(self, values: list[Any]) -> bool:
        """Whether a list holds what earlier laps of a loop gave, each of which would be one more input."""
        if self.started_at is None or (old := self.accesses.olds.get(id(values))) is None:
            return False
        frame, head = self.started_at
        if self._is_grown_by_a_loop(old):
            return True
        return len(values) > (_MOST_GATHERED if head in frame.code.loops else loops.MOST_LAPS * 4)

    def note_drops(self, *values: Any) -> None:
        self.has_dropped |= any(resuming.is_dropped_noticeably(self, value) for value in values)

    def note_change(self) -> None:
        """The running instruction can't be started again."""
        if self.frame is not None:
            self.frame.logged = -1

    def _logged(self) -> int:
        return len(self.accesses.effects) + len(self.domain.work)

    def blame(self, culprit: Any, reason: str) -> Site | None:
        """Has the instruction that made an object made for real from now on."""
        site = self.makers.get((id(culprit), type(culprit)))
        self.has_learnt = site is not None and site.mark(reason)
        return site

    # Saved frames

    def _suspend(self, *, is_before_real_step: bool) -> NoReturn:
        chain: list[Saved] = []
        caller, handled = self._saved_caller, self._handled_by_saved_frames()
        assert self.frame is not None
        operands = resuming.held_by(self, self.frame.stack) if is_before_real_step else ()
        for frame in reversed(list(self.frames())):
            handled = handled if frame.handled is None else frame.handled
            if frame is not self.frame:
                frame.keywords = ()
            if self.cuts_by_choice:
                is_stepping = frame is self.frame and is_before_real_step
                open_sequences.note_carried(self, frame, frame.code.steps[frame.at][2] if is_stepping else frame.next)
            chain.append(caller := resuming.save(self, frame, caller, handled, operands))
        raise Suspension(chain, is_before_real_step=is_before_real_step)

    def _open_saved_caller(self) -> Frame:
        frame, self._saved_caller = resuming.open_frame(self, self._saved_caller)
        if frame.has_unread_stack and self.cuts_by_choice and not frame.code.is_generator:
            open_sequences.recall(frame)
        return frame

    def has_saved_caller(self) -> bool:
        if type(caller := self._saved_caller) is not resuming.Unread:
            return caller is not None
        if not caller.source().tests:
            caller.source().tests.append((IDENTICAL, None) if caller.value is None else (TYPE, tuple))
        return caller.value is not None

    def saved_frames(self) -> Iterator[Frame]:
        """Copies of those that no segment has open, innermost first, which nothing guards."""
        saved = getattr(self._saved_caller, "value", self._saved_caller)
        while saved is not None:
            frame, saved = resuming.restore(saved)
            yield frame

    def _handled_by_saved_frames(self) -> Any:
        if not self.has_saved_caller():
            return None
        if type(caller := self._saved_caller) is not resuming.Unread:
            return caller[resuming.HANDLED]
        handled = caller.value[resuming.HANDLED]
        if caller is not self._asked_for_handled:
            self._asked_for_handled = caller
            self.accesses.meet(handled, resuming.Unread(caller, resuming.HANDLED, handled).source())
        return handled
