"""Carries out what `policy` decides for a miss, which is most often to capture another version."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from lampwork import logs
from lampwork.capture import tensor_guards
from lampwork.capture.interpreter import SUPPORTED, loops
from lampwork.capture.interpreter.cuts import KEEPS_CHANGING, Site
from lampwork.capture.interpreter.resuming import Saved, is_handling_an_error
from lampwork.capture.interpreter.unwatched import Returned, finish_frame, throw_into
from lampwork.capture.symbolic.history import CaptureOptions
from lampwork.capture.trace import Inexpressible, Underivable
from lampwork.dispatch import policy, under_checkpoints
from lampwork.dispatch.capturing import FOR_HOT_SIZES, STATIC_FIRST, Again, Capturing, Made, Outcome, Suspended
from lampwork.dispatch.forwarding import callee_of
from lampwork.dispatch.holdings import Call
from lampwork.dispatch.native import HOT, NativeVersion
from lampwork.dispatch.policy import Action
from lampwork.dispatch.segments import Segment
from lampwork.dispatch.stance import on_miss_by_stance
from lampwork.dispatch.stopping import Stopped
from lampwork.dispatch.table import VersionTable, key_of
from lampwork.errors import CompilerError, MissError, SettingsError
from lampwork.runtime import background, forks

if TYPE_CHECKING:
    from lampwork.dynamo.route import DynamoRoute

_COMPILING = ("compile", "background")
_IN_BACKGROUND = "a version was being made in the background"
# Libraries keep their state in globals while `is_compiling()`, so one thread captures at a time. A thread that has
# waited this long may hold a lock that the capture needs, so it runs its call in PyTorch.
_PATIENCE_SECONDS = 60
_capturing = forks.new_lock()

Stops: TypeAlias = list[tuple[NativeVersion, Stopped]]


class Misses(Capturing):
    def reset(self) -> None:
        super().reset()
        self.dynamo: dict[bool | None, DynamoRoute] = {}  # by the `dynamic` that it was given
        self.must_set_up = False  # precompile undid a first call that only PyTorch can make
        self._regions: under_checkpoints.Regions | None = None
        self._rehearsal: background.Job[None] | None = None
        self._unrehearsable: set[bool] = set()  # the grad modes in which a call must be watched as it is made

    def miss(self, segment: Segment, tried: VersionTable, stops: Stops, call: Call, made: Made) -> Outcome:
        """`stops` are the versions whose guards held, but whose programs stopped."""
        if stops and (stop := stops[-1])[1].label is None:
            if stop[1] is HOT:
                return self._promote(segment, stop[0], call, made)
            if stop[0].obstacle is not None:
                return self._withdraw(segment, stop[0], stop[0].obstacle, call)
            if stop[0].record.builds_in_background and not stop[0].record.built:
                return self._in_pytorch(segment, call, _IN_BACKGROUND)
            return self._in_pytorch(segment, call, "an operator raised, and only PyTorch gives its error")
        if self.must_set_up and not self.is_precompiling:
            outcome = self._in_pytorch(segment, call, "it sets the model up")
            self.must_set_up = False
            return outcome
        if segment.point is None and under_checkpoints.is_in_region():
            self._regions = self._regions or under_checkpoints.Regions(self.function, self._sibling)
            if self._regions.is_left_to_checkpoint():
                return self._in_pytorch(segment, call, "it has effects that the checkpoint around it repeats")
            return Returned(self._regions.call(*call[1:]))
        facts = self._facts(segment, stops, call, made)
        action = policy.decide(facts)
        if action not in (Action.PYTORCH, Action.REFUSE, Action.DYNAMO):
            is_patient, lock = self._on_miss() != "background", _capturing
            if not is_patient and (meanwhile := self._without_waiting(segment, tried, stops, call)):
                return meanwhile
            if lock.acquire(timeout=_PATIENCE_SECONDS if is_patient else 0):
                with ExitStack() as held:
                    held.callback(lock.release)
                    for native in segment.table.versions:
                        if native.is_spoiled:
                            self._drop(segment, native)
                    if segment.table is not tried:
                        return Again()
                    if reason := self._make_room(segment, facts, stops, call, made):
                        return self._capture(segment, reason, self._options(segment, made), held, call, made)
        elif action is Action.DYNAMO:
            reason = f"recompile_limit ({facts.limit}) was reached with another back end"
            route = self._for_dynamo.setdefault(torch.is_grad_enabled(), (reason, True))
            return Returned(self.through_dynamo(*route, *call[1:]))
        elif action is Action.REFUSE:
            return self._refuse(segment, _failed_check(stops), call)
        elif segment.pause:
            segment.pause -= 1
        return self._in_pytorch(segment, call, self._why_not_compiled(segment, call))

    def set_back(self, stops: Stops) -> None:
        """Another version has served after these stopped. Those that have now wasted two runs in a row go last."""
        stale = [native for native, _ in stops if native.calls_at_last_stop == native.record.calls]
        for native, _ in stops:
            native.calls_at_last_stop = native.record.calls
        if stale and (lock := _capturing).acquire(blocking=False):
            with ExitStack() as held:
                held.callback(lock.release)
                versions = self.entry.table.versions
                last = 1 + max([native.setback for native in versions], default=0)
                for native in stale:
                    native.setback = last
                self.entry.holds(versions)

    def _sibling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A dispatcher whose versions are listed with these."""
        sibling: Any = type(self)(function, self.request, self.signed)
        sibling.records, sibling.costs = self.records, self.costs
        return sibling.call

    def _without_waiting(self, segment: Segment, tried: VersionTable, stops: Stops, call: Call) -> Outcome | None:
        """Makes the call in PyTorch, and then has a job watch it again. None if it must be watched now."""
        from lampwork.building.deferred import in_these_modes
        from lampwork.capture.rehearsal import snapshot

        if segment is not self.entry:
            return None
        self._latest_key = key_of(*call[1:])
        if (job := self._rehearsal) is not None:
            if not job.is_done():
                return self._in_pytorch(segment, call, _IN_BACKGROUND)
            self._rehearsal = None
            with suppress(background.Abandoned):
                job.result()
        # Versions that never serve may have been guarded on something of the job's thread.
        if torch.is_grad_enabled() in self._unrehearsable or segment.unused() > STATIC_FIRST:
            return None
        again = functools.partial(self._rehearse, segment, tried, stops, (call[0], *snapshot(call[1:])))
        outcome = self._in_pytorch(segment, call, _IN_BACKGROUND)
        self._rehearsal = self._rehearsal or background.Job(in_these_modes(again))
        return outcome

    def _rehearse(self, segment: Segment, tried: VersionTable, stops: Stops, call: Call) -> None:
        from lampwork.capture.rehearsal import CalledOff, Rehearsal

        lock, grad_mode = _capturing, torch.is_grad_enabled()
        if not lock.acquire(timeout=1):  # its holder may be waiting for this job
            return
        with ExitStack() as held:
            held.callback(lock.release)
            if segment is not self.entry or segment.table is not tried:
                return
            try:
                if reason := self._make_room(segment, self._facts(segment, stops, call, {}), stops, call, {}):
                    self._capture(segment, reason, self._options(segment, {}), held, call, {}, Rehearsal)
            except (CompilerError, SettingsError):
                raise
            except (CalledOff, Exception) as error:
                logs.recompiles.info("%s will be watched in its caller's thread, as %s", self._name(), error)
                self._unrehearsable.add(grad_mode)

    def _facts(self, segment: Segment, stops: Stops, call: Call, made: Made) -> policy.Miss:
        request, removable, recent = self.request, segment.removable(), made.get(segment, [])
        is_entry = segment is self.entry
        needs_dynamo = is_entry and torch.is_grad_enabled() in self._for_dynamo
        return policy.Miss(
            request.settings.recompile_limit,
            may_compile=self._on_miss() in _COMPILING,
            is_precompiling=self.is_precompiling,
            needs_pytorch=tensor_guards.is_intercepted()
            or (not needs_dynamo and self._obstacle(segment, call) is not None),
            needs_dynamo=needs_dynamo,
            may_use_dynamo=is_entry and request.is_for_another_compiler and request.dynamic is not False,
            pause=segment.pause,
            versions=len(removable),
            kinds=segment.kinds,
            unused=sum(not native.record.calls and native not in recent for native in removable),
            made_in_this_call=len(recent),
            wasted=segment.wasted,
            has_failed_check=bool(stops),
            has_volatile_check=any(stop.label in native.volatile_checks for native, stop in stops),
        )

    def _obstacle(self, segment: Segment, call: Call) -> str | None:
        if not SUPPORTED:
            self._warn_once("Lampwork doesn't know this version of Python, so the call runs in PyTorch.")
            return "Lampwork doesn't know this version of Python"
        if tensor_guards.has_function_mode():
            return "a torch function mode is on"
        if under_checkpoints.is_in_region():
            # A checkpoint around the call needs two runs of it to save the same, and a watched run saves as eager does.
            return "it is inside a checkpoint"
        return segment.obstacles.get(segment.kind_of_call(*call[1:]))

    def _why_not_compiled(self, segment: Segment, call: Call) -> str:
        is_watched = tensor_guards.is_intercepted()
        why = "a dispatch mode, transform or tracer is watching it" if is_watched else self._obstacle(segment, call)
        why = why or ("versions kept going unused" if segment.pauses else "another thread was capturing")
        if why not in self.costs.uncompiled:
            logs.graph_breaks.info("%s: a call runs in PyTorch, as %s", self._name(), why)
        return why

    def _make_room(self, segment: Segment, facts: policy.Miss, stops: Stops, call: Call, made: Made) -> str | None:
        """Gives the reason for another version, or None if there is to be none."""
        reason = _failed_check(stops) or self._explain(segment, call)
        if segment.table.versions:
            logs.recompiles.info("%s: %s", self._name(), reason)
        suspect = self._suspect(segment, stops) if policy.is_churning(facts) else None
        action = policy.decide(dataclasses.replace(facts, has_suspect=suspect is not None))
        if action is Action.CUT:
            assert suspect is not None
            if not loops.give_one_body(suspect.code, suspect.at):
                suspect.mark(KEEPS_CHANGING)
            self._drop_each(segment, lambda native: suspect in native.check_sites or not native.record.calls)
            made.pop(segment, None)
        elif action is Action.EVICT:
            logs.recompiles.info("%s: recompile_limit was reached, so the least used version is dropped", self._name())
            self._drop(segment, idlest := segment.idlest())
            segment.wasted += not idlest.record.calls
            segment.evictions += 1
            if segment.evictions == 2 * facts.limit:
                self._warn_once(
                    f"{self._name()} keeps being compiled again, as its calls need more than recompile_limit "
                    f"({facts.limit}) versions. This time {reason}. Raise the limit, or allow dynamic sizes."
                )
        elif action is Action.BACK_OFF:
            segment.pause, segment.pauses = policy.pause_after(segment.pauses), segment.pauses + 1
            segment.wasted = facts.limit - 1  # so each pause ends in one more try
            # Each would run as far as its failed check on every call, before PyTorch's turn.
            self._drop_each(segment, lambda native: bool(native.checks) and not native.record.calls)
            self._warn_once(
                f"{self._name()} keeps being compiled again, and more than recompile_limit ({facts.limit}) versions "
                f"have gone unused, so calls that need another now run in PyTorch. This time, {self._place(segment)}, "
                f"{reason}. Keep that the same from call to call, pass it as a tensor, allow dynamic sizes, or raise "
                "the limit."
            )
            return None
        return reason

    def _suspect(self, segment: Segment, stops: Stops) -> Site | None:
        if self.request.fullgraph or not segment.table.versions:
            return None
        if stops:
            sites = [stops[0][0].check_sites[stops[0][1].label]]  # type: ignore[index]
        else:  # the first at which each of the last few versions fixed another value
            fixed = [native.fixed for native in segment.table.versions[: policy.MOST_UNUSED - 1]]
            sites = [site for site in fixed[0] if len({each.get(site) for each in fixed} - {None}) == len(fixed) > 1]
        return next((site for site in sites if site and not (site.is_marked() or site.at in site.code.loops)), None)

    def _in_pytorch(self, segment: Segment, call: Call, why: str) -> Outcome:
        """From a resume point, only as far as the end of the function that it lies in."""
        function, args, kwargs = call
        if not tensor_guards.is_in_trial():
            self.costs.uncompiled[why] += 1
        return Returned(function(*args, **kwargs)) if segment.point is None else _outcome(finish_frame(args))

    def _promote(self, segment: Segment, symbolic: NativeVersion, call: Call, made: Made) -> Outcome:
        """Makes a static version, if that takes no waiting and no other's place."""
        has_room = len(segment.table.versions) < self.request.settings.recompile_limit * segment.kinds
        if has_room and segment.kind_of_call(*call[1:]) not in segment.obstacles:
            lock = _capturing
            with ExitStack() as held:
                if self._on_miss() == "compile" and lock.acquire(blocking=False):
                    held.callback(lock.release)
                    logs.recompiles.info("%s: %s", self._name(), FOR_HOT_SIZES)
                    static = CaptureOptions(
                        allows_symbols=False, runs_loops=self.request.runs_loops, freezes=self.request.settings.freeze
                    )
                    return self._capture(segment, FOR_HOT_SIZES, static, held, call, made)
        else:
            symbolic.looks_for_hot_sizes = False
        return Again()

    def _withdraw(self, segment: Segment, native: NativeVersion, obstacle: Inexpressible, call: Call) -> Outcome:
        with _capturing:
            if native in segment.table.versions:
                self._drop(segment, native)
                known = segment.history.underivable
                if isinstance(obstacle, Underivable) and obstacle.place not in known:
                    known[obstacle.place] = str(obstacle)  # the next capture learns to cut there
                else:
                    self._leave_to_pytorch(segment, segment.kind_of_call(*call[1:]), str(obstacle))
        return Again()

    def leave_to_cpython(self, loop: loops.Loop) -> None:
        if self.is_precompiling or self._on_miss() not in _COMPILING:
            return
        with _capturing:
            loop.leave_to_cpython()
            for segment in self.segments:
                self._drop_each(segment, lambda native: loop in (native.idle_loops or ()))

    def _refuse(self, segment: Segment, reason: str | None, call: Call) -> Outcome:
        # The clauses that an error passes through have no versions, and another error would only hide it.
        is_error = self._on_miss() == "error" and not (segment.point and is_handling_an_error(call[1]))
        if is_error or logs.recompiles.isEnabledFor(logging.INFO):
            reason = reason or (self._explain(segment, call) if segment.table.versions else "there is none")
            if is_error:
                advice = (
                    "The stance is 'fail_on_recompile'."
                    if on_miss_by_stance()
                    else "Give lampwork.precompile an example or a range that covers it, in the same grad mode, or "
                    'choose on_miss="eager".'
                )
                where = f" from {segment.point.place()} on" if segment.point else ""
                message = f"no version of {self._name()} serves this call{where}: {reason}. {advice}"
                if segment.point is None:
                    raise MissError(message)
                return _outcome(throw_into(call[1], MissError(message)))
            logs.recompiles.info("%s: a call runs in PyTorch, as no version serves it: %s", self._name(), reason)
        return self._in_pytorch(segment, call, "no version served, and on_miss or the stance forbids compiling")

    def through_dynamo(self, reason: str, dynamic: bool | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only ever for another back end."""
        if (route := self.dynamo.get(dynamic)) is None:
            if self._on_miss() not in _COMPILING:
                return self._refuse(self.entry, reason, (self.function, args, kwargs)).value  # type: ignore[union-attr]
            from lampwork.dynamo.route import DynamoRoute

            callee = functools.partial(callee_of, self.function)
            route = self.dynamo.setdefault(
                dynamic, DynamoRoute(self.function, callee, self.request, dynamic, self.records)
            )
        return route.call(reason, "compile" if self._on_miss() in _COMPILING else self._on_miss(), args, kwargs)


def _outcome(state: Saved | Returned) -> Outcome:
    return state if isinstance(state, Returned) else Suspended([state], is_before_real_step=False)


def _failed_check(stops: Stops) -> str | None:
    return f"{stops[0][0].checks[stops[0][1].label]}, and isn't now" if stops else None  # type: ignore[index]
