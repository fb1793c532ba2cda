"""The segments and versions of one callable, and what is known of why it has no others."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from lampwork import logs
from lampwork.building.request import Request
from lampwork.building.version import Version
from lampwork.capture.interpreter.resuming import ResumePoint
from lampwork.capture.origins import is_library_file
from lampwork.dispatch.native import NativeVersion
from lampwork.dispatch.segments import Segment
from lampwork.dispatch.stance import on_miss_by_stance
from lampwork.errors import LampworkWarning
from lampwork.runtime.costs import Costs

Call: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]  # as guards take it: a resumed one has its frames twice


class Holdings:
    def __init__(self, function: Callable[..., Any], request: Request, signed: object) -> None:
        self.function, self.request, self.signed = function, request, signed
        self.is_precompiling = False
        self.reset()

    def reset(self) -> None:
        self.records: list[Version] = []
        self.costs = Costs()  # without the time that is in `records`
        self.entry = Segment(None)
        self.segments = [self.entry]
        self._marks: list[str] = []  # why each of the cuts that a lost capture taught
        self._has_warned = False
        self._for_dynamo: dict[bool, tuple[str, bool | None]] = {}  # by grad mode, why, and with what `dynamic`
        if self.request.is_for_another_compiler and (self.request.dynamic or self.request.ranges):
            reason = "another back end needs Dynamo's symbols for dynamic sizes"
            self._for_dynamo = dict.fromkeys((False, True), (reason, True))

    def segment_at(self, point: ResumePoint) -> Segment:
        self.segments.append(segment := Segment(point))
        point.versions = segment
        return segment

    def obstacles(self) -> list[str]:
        """Why some calls aren't one program."""
        cuts = [str(native.cut) for native in self.entry.table.versions if native.cut is not None]
        return [*cuts, *self._marks, *self.entry.obstacles.values(), *(why for why, _ in self._for_dynamo.values())]

    def _leave_to_pytorch(self, segment: Segment, kind_of_call: Any, reason: str) -> None:
        logs.graph_breaks.info(
            "%s: what no version serves %s runs in PyTorch, as %s", self._name(), self._place(segment), reason
        )
        segment.obstacles[kind_of_call] = reason

    def _drop(self, segment: Segment, native: NativeVersion) -> None:
        self._replace_table(segment, [other for other in segment.table.versions if other is not native])
        self.records.remove(native.record)
        self.costs.stalled += native.record.compile_seconds * native.record.has_stalled_calls

    def _drop_each(self, segment: Segment, is_useless: Callable[[NativeVersion], bool]) -> None:
        for native in filter(is_useless, segment.removable()):
            self._drop(segment, native)

    def _replace_table(self, segment: Segment, versions: list[NativeVersion]) -> None:
        replaced = segment.table.versions
        segment.holds(versions)
        for other in self.segments if segment.point is not None else ():
            for native in other.table.versions:
                if native.successor in replaced:
                    native.successor = None

    def _on_miss(self) -> str:
        return "compile" if self.is_precompiling else on_miss_by_stance() or self.request.settings.on_miss

    def _name(self) -> str:
        return getattr(self.signed, "__qualname__", type(self.signed).__name__)

    def _place(self, segment: Segment) -> str:
        if segment.point is not None:
            return f"at {segment.point.place()}"
        code = getattr(self.signed, "__code__", None) or getattr(
            getattr(self.signed, "forward", None), "__code__", None
        )
        return f"in {code.co_filename}:{code.co_firstlineno}" if code else "at its start"

    def _nearest(self, segment: Segment, call: Call) -> NativeVersion:
        return segment.table.nearest(*call[1:]) if segment.point is None else segment.table.versions[0]

    def _explain(self, segment: Segment, call: Call) -> str:
        if not segment.table.versions:
            return "first call" if segment.point is None else f"resumes at {segment.point.place()}"
        return self._nearest(segment, call).explain(*call) or "the state that the call reads changed"

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, LampworkWarning, stacklevel=_level_of_user())


def _level_of_user() -> int:
    """As `warnings.warn` counts, from the caller of this."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level
