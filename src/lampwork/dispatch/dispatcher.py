"""Serves a call with a version, or with a chain of them where it is cut."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from lampwork.building.request import Request
from lampwork.capture import tensor_guards
from lampwork.capture.interpreter.resuming import CALLER, POINT, Saved
from lampwork.capture.interpreter.unwatched import Returned, make_for_real, throw_into
from lampwork.dispatch.capturing import Again, Made, Outcome, Suspended
from lampwork.dispatch.idling import IdleStreak
from lampwork.dispatch.misses import Misses
from lampwork.dispatch.native import NativeVersion
from lampwork.dispatch.segments import Segment
from lampwork.dispatch.stance import current_stance
from lampwork.dispatch.stopping import Stopped
from lampwork.dispatch.table import VersionTable

_NO_KEYWORDS: dict[str, Any] = {}
_DEPTH_CHECKED_EVERY = 256  # cuts


class Dispatcher(Misses):
    def __init__(self, function: Callable[..., Any], request: Request, signed: object) -> None:
        super().__init__(function, request, signed)
        self.examples: list[Any] = []  # those given to precompile, which save may need again

    @property
    def table(self) -> VersionTable:
        return self.entry.table

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (stance := current_stance()) is not None and not self.is_precompiling:
            if stance.stance == "force_eager":
                return self.function(*args, **kwargs)
            if stance.backend is not None and not tensor_guards.is_intercepted():
                return self.through_dynamo("the stance forces a back end", self.request.dynamic, args, kwargs)
        table, stops = self.entry.table, None
        for native in table.few or table.candidates(args, kwargs):
            found = native.check(self.function, args, kwargs)
            if found is not None:
                result = native.run(*found)
                if type(result) is not Stopped:
                    if stops:
                        self.set_back(stops)
                    if native.cut is None:
                        return result
                    result = [result]
                    del found
                    return self._follow(result, native.ends_before_real_step, native, {})
                stops = [*(stops or ()), (native, result)]
                if result.label is None:
                    break
        made: Made = {}
        outcome = self.miss(self.entry, table, stops or [], (self.function, args, kwargs), made)
        if type(outcome) is Suspended:
            return self._follow(outcome.box, outcome.is_before_real_step, None, made)
        return outcome.value if type(outcome) is Returned else self.call(args, kwargs)

    def resume(self, box: list[Saved]) -> Any:
        return self._follow(box, False, None, {})

    def _follow(self, box: list[Saved], is_before_real_step: bool, last: NativeVersion | None, made: Made) -> Any:
        """Takes a call from its first cut to its end. Nobody else holds the frames, so their values go as in eager."""
        saved: Any = box.pop()
        count, streak = 0, None
        while type(saved) is not Returned:
            started = perf_counter()
            if is_before_real_step and type(saved := make_for_real(saved)) is Returned:
                break
            segment: Segment = saved[POINT].versions or self.segment_at(saved[POINT])
            table, stops, result = segment.table, None, None
            # Layers that differ each have a version here, and come in the same order in every call.
            likeliest = last and last.successor
            try:
                if not (count := count + 1) % _DEPTH_CHECKED_EVERY:
                    _check_depth(saved)
                for native in (likeliest, *segment.in_order) if likeliest else segment.in_order:
                    if stops and native is stops[0][0]:
                        continue
                    if (found := native.check(saved, saved, _NO_KEYWORDS)) is not None:
                        if last is not None:
                            last.successor = native
                            spent, usual = perf_counter() - started, last.record.cut_seconds
                            last.record.cut_seconds = usual + (spent - usual) / 2 if usual else spent
                        result, found = native.run(*found), None
                        if type(result) is not Stopped:
                            break
                        stops = [*(stops or ()), (native, result)]
                        if result.label is None:
                            break
                else:
                    result = _NOT_SERVED
            except BaseException as error:
                box.append(error)  # type: ignore[arg-type]
            if box:  # so that `finally` clauses run, and modes are restored
                saved, is_before_real_step, last = throw_into(saved, box.pop()), False, None  # type: ignore[arg-type]
            elif type(result) is not Stopped:
                if native.cut is None:
                    return result
                saved, is_before_real_step, last, result = result, native.ends_before_real_step, native, None
                if native.idle_loops is None:
                    streak = None
                elif native.idle_loops and (loop := (streak := streak or IdleStreak()).add(native.idle_loops)):
                    self.leave_to_cpython(loop)
            else:
                outcome: Outcome = self.miss(segment, table, stops or [], (saved, saved, _NO_KEYWORDS), made)
                is_before_real_step, last = type(outcome) is Suspended and outcome.is_before_real_step, None
                if type(outcome) is not Again:
                    saved = outcome.box.pop() if type(outcome) is Suspended else outcome
        return saved.value

    def serves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return any(native.check(self.function, args, kwargs) for native in self.table.versions)


_NOT_SERVED = Stopped(None)


def _check_depth(saved: Saved) -> None:
    """Saved frames lie on the heap, where a recursion that never ends would meet no limit."""
    for _ in range(sys.getrecursionlimit()):
        if (saved := saved[CALLER]) is None:
            return
    raise RecursionError("maximum recursion depth exceeded")
