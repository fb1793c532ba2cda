"""Watches a call that no version serves, and makes a version of what it saw."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeAlias

import torch

from lampwork import logs
from lampwork.building.programs import report_internal_error
from lampwork.building.training import is_inspected, watching_within_budget
from lampwork.building.version import Version
from lampwork.capture.domain import as_written
from lampwork.capture.interpreter.cuts import Unproved
from lampwork.capture.interpreter.frames import Code
from lampwork.capture.interpreter.generators import GeneratorServer
from lampwork.capture.interpreter.models import Model
from lampwork.capture.interpreter.resuming import Saved
from lampwork.capture.interpreter.unwatched import Returned
from lampwork.capture.recording import Capture, Recording
from lampwork.capture.symbolic.history import CaptureOptions
from lampwork.dispatch import policy
from lampwork.dispatch.foresight import sizes_will_change
from lampwork.dispatch.holdings import Call, Holdings
from lampwork.dispatch.native import NativeVersion
from lampwork.dispatch.segments import Segment
from lampwork.dispatch.table import key_of
from lampwork.errors import CheckFailed, GraphBreakError
from lampwork.runtime import background, forks
from lampwork.runtime.collector import collecting_rarely

NESTED_MODELS: dict[int, Model] = {}
STATIC_FIRST = 2  # calls that make versions, before what differs between those becomes symbolic
_STATIC_IN_A_CALL = 8  # at a resume point, where layers of several sizes take turns
FOR_HOT_SIZES = "these sizes are frequent enough for a static version"


class Suspended(NamedTuple):
    box: list[Saved]  # to be emptied, so that only one variable holds the frames
    is_before_real_step: bool


class Again:
    """The table has changed, so it is worth another look."""


Outcome: TypeAlias = Returned | Suspended | Again
Made: TypeAlias = dict[Segment, list[NativeVersion]]  # by the call that is running


class Capturing(Holdings):
    backups: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # see `CaptureOptions.backups`

    def reset(self) -> None:
        super().reset()
        self.captures = 0
        self.generator_server = GeneratorServer(self.resume)
        self._codes: dict[int, Code] = {}
        self._carried: dict[Any, list[int]] = {}  # see `CaptureOptions.carried`
        self._second_chances = 2
        self._latest_key: tuple[Any, ...] = ()  # of the arguments of a call that didn't wait for a version

    def resume(self, box: list[Saved]) -> Any:
        """Serves the rest of a call."""
        raise NotImplementedError

    def _options(self, segment: Segment, made: Made) -> CaptureOptions:
        request, is_resumed = self.request, segment.point is not None
        recent = len(made.get(segment, ()))
        sizes_have_changed = is_resumed and any(native.record.dynamic for native in self.entry.table.versions)
        # In the background, each static version takes many calls' time.
        static_first = 1 if sizes_have_changed or background.is_in_job() else STATIC_FIRST
        has_had_its_static_versions = segment.rounds - bool(recent) >= static_first or recent >= _STATIC_IN_A_CALL
        is_foreseen = request.dynamic is None and not request.ranges and sizes_will_change.get()
        follows_sizes = is_foreseen or request.dynamic
        if follows_sizes is None:
            follows_sizes = (has_had_its_static_versions and not self.is_precompiling) or (
                is_resumed and bool(request.ranges)
            )
        if not made:
            self._carried = {}
        return CaptureOptions(
            segment.history,
            allows_symbols=not request.is_for_another_compiler,
            follows_numbers=follows_sizes or segment.evictions > 0 or is_resumed or segment.unused() >= STATIC_FIRST,
            follows_sizes=follows_sizes,
            follows_state=self.is_precompiling and request.dynamic is not False,
            frees_arguments=bool(request.dynamic) or is_foreseen,
            follows_data=not request.is_for_another_compiler,
            marked=request.ranges,
            carried=self._carried,
            runs_loops=request.runs_loops,
            freezes=request.settings.freeze,
            backups=self.backups,
        )

    def _capture(
        self,
        segment: Segment,
        reason: str,
        options: CaptureOptions,
        held: ExitStack,
        call: Call,
        made: Made,
        kind: type[Capture] = Capture,
    ) -> Outcome:
        started, grad_mode, result = time.perf_counter(), torch.is_grad_enabled(), None
        function, args, kwargs = call
        key = key_of(args, kwargs) if segment.point is None else ()
        kind_of_call = segment.kind_of_call(args, kwargs)
        self.captures += 1
        held.enter_context(collecting_rarely())
        held.enter_context(forks.postponed(2))  # for its imports; the user's code may be waiting for the fork
        # On giving up it lets go of all this, as unseen code may run for long, or wait for a thread that must capture.
        capture = kind(NESTED_MODELS, held.close, options, self._codes)
        if not self.request.fullgraph:
            has_versions = bool(segment.table.versions)
            capture.allow_cuts(
                is_patient=self._second_chances > 0,
                by_choice=not self.is_precompiling,
                seeks_suspects=has_versions,
                server=self.generator_server,
            )
        try:
            with watching_within_budget(self.request):
                result = capture.watch_again(args) if segment.point else capture.watch(function, self.signed, *call[1:])
            try:
                found = capture.conclude(result)
            except Exception as error:
                report_internal_error(error, "capture", fatal=self.request.fullgraph)
                found = Unproved(f"the capture failed with {type(error).__name__}", "", 0, False)
            inputs = capture.inputs
        finally:
            result = capture.release(result)
        if isinstance(found, Unproved):
            self.costs.stalled += time.perf_counter() - started
            self._note_lost(segment, found, kind_of_call, has_learnt=capture.has_learnt)
        elif found.gradients is not None and self.request.backend is not None:
            self._for_dynamo[grad_mode] = "another back end makes its own backward pass", self.request.dynamic
            if segment.point is not None:  # the next call must miss at its entry
                self._drop_each(self.entry, lambda native: native.cut is not None)
        else:
            seconds = time.perf_counter() - started
            record = Version(reason, "native", found.is_symbolic, compile_seconds=seconds, shapes=found.shapes)
            self._add(segment, found, record, key, inputs, call, made)
        return Suspended([result], capture.is_before_real_step) if capture.is_suspended else Returned(result)

    def _add(
        self,
        segment: Segment,
        recording: Recording,
        record: Version,
        key: tuple[Any, ...],
        inputs: list[Any],
        call: Call,
        made: Made,
    ) -> None:
        request = self.request
        record.resumes_at = segment.point.place() if segment.point else ""
        native = NativeVersion(recording, request, record, key)
        if native.cut is not None:
            logs.graph_breaks.info("%s is cut, as %s", self._name(), native.cut)
        native.is_precompiled = self.is_precompiling
        record.builds_in_background = self._on_miss() == "background"
        record.has_stalled_calls = not background.is_in_job()
        chose_symbols = request.dynamic is None and not request.ranges and segment.rounds >= STATIC_FIRST
        native.looks_for_hot_sizes = record.dynamic and chose_symbols and request.settings.on_miss == "compile"
        # A part of a call is built when it is next needed, which is in the modes that it started in.
        if segment.point is None and native.cut is None and not recording.changes_modes:
            is_wanted_now = (
                self.is_precompiling or record.reason is FOR_HOT_SIZES or request.settings.require_full_compilation
            )
            is_wanted_now |= is_inspected(request.settings)
            is_wanted_now |= record.dynamic and sizes_will_change.get()
            has_moved_on = background.is_in_job() and not record.dynamic and key != self._latest_key
            is_doubtful = has_moved_on or segment.unused() >= policy.MOST_UNUSED - 1
            # A call that changed what it read, by counting or by setting something up, may never be seen again.
            # One that needs gradients is built by its next call, when eager's saved tensors have been freed.
            if is_wanted_now or not (is_doubtful or native.needs_gradients or native.check(*call) is None):
                with suppress(CheckFailed):
                    native.build(inputs)
        if segment not in self.segments:  # `reset` came in between
            return
        (recent := made.setdefault(segment, [])).append(native)
        segment.rounds += len(recent) == 1
        segment.kinds = max(segment.kinds, len(recent))
        self._replace_table(segment, [native, *segment.table.versions])
        self.records.append(record)

    def _note_lost(self, segment: Segment, unproved: Unproved, kind_of_call: Any, *, has_learnt: bool) -> None:
        reason = as_written(str(unproved))
        if has_learnt:
            logs.graph_breaks.info("%s will be cut from its next call on, as %s", self._name(), reason)
            self._marks.append(reason)
        elif unproved.may_pass and self._second_chances:
            self._second_chances -= 1
            logs.graph_breaks.info("a call ran in PyTorch, as %s; the next will be watched again", reason)
        elif self.request.fullgraph:
            raise GraphBreakError(
                f"fullgraph=True, but this call can't be one graph: {reason}. "
                "Move that code out of the compiled function, or drop fullgraph=True."
            )
        else:
            self._leave_to_pytorch(segment, kind_of_call, reason)
