"""A version made by our own capture: its guards, its program, and the generated function around that."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork import _torch
from lampwork.building import other_compilers, training
from lampwork.building.programs import build_program
from lampwork.building.request import Request
from lampwork.building.uncounted import hiding_writes
from lampwork.building.version import Cut, Provenance, Version
from lampwork.capture.domain import as_written
from lampwork.capture.function_modes import shielded
from lampwork.capture.recording import Recording
from lampwork.capture.trace import Inexpressible
from lampwork.dispatch.stopping import Program, Stopped, repeatable, stopped_by
from lampwork.errors import CheckFailed
from lampwork.graph.normal_form import NormalForm
from lampwork.ir.origin import Origin
from lampwork.runtime import forks
from lampwork.runtime.collector import collecting_rarely
from lampwork.runtime.interrupts import is_interrupt

HOT = Stopped(None)  # a symbolic version has served these very sizes so often that they deserve a static one
_HOT_CALLS, _HOT_SHARE, _MOST_COUNTED = 64, 0.25, 1024


class NativeVersion:
    def __init__(self, recording: Recording, request: Request, record: Version, key: tuple[Any, ...]) -> None:
        self.key = key  # of the arguments that a static version serves
        self.is_precompiled = False
        self.looks_for_hot_sizes = False
        self._calls_by_sizes: dict[Any, int] = {}
        self.record, self.check, self.explain = record, recording.check, recording.explain
        self.outline, self.graph, self.checks = recording.outline, recording.graph, recording.checks
        end = recording.cut
        self.cut = record.cut = Cut(as_written(end.reason), end.file, end.line) if end else None
        self.ends_before_real_step, self.check_sites = recording.ends_before_real_step, recording.check_sites
        self.volatile_checks, self.fixed = recording.volatile_checks, recording.fixed
        self.idle_loops = recording.idle_loops
        self.successor: NativeVersion | None = None  # the version that last went on from its cut
        ends = ((self.cut.reason, Origin(self.cut.file, self.cut.line)),) if self.cut else ()
        record.provenance = Provenance(recording.graph, recording.input_names, recording.list_guards, graph_breaks=ends)
        self.calls_at_last_eviction = 0
        self.calls_at_last_stop = -1
        self.setback = 0  # versions are tried in the order of this
        self.needs_gradients = recording.gradients is not None
        self.obstacle: Inexpressible | None = None  # why it turned out, when built, that it can serve no call
        self.is_spoiled = False  # by an interrupt while it was being built
        self._recording: Recording | None = recording
        self._request = request
        self.run: Callable[[list[Any], list[Any]], Any] = self._build_and_run

    @property
    def is_built(self) -> bool:
        return self._recording is None

    def _build_and_run(self, inputs: list[Any], kept: list[Any]) -> Any:
        try:
            with collecting_rarely(), forks.postponed():
                self.build(inputs)
        except CheckFailed as error:
            return Stopped(error.label)
        except BaseException as error:
            if is_interrupt(error):  # the compiler rewrites the graph in place, so it can't start again
                self.is_spoiled, self.check = True, lambda *call: None
            raise
        return Stopped(None) if self.obstacle else self.run(inputs, kept)

    def build(self, inputs: Sequence[torch.Tensor]) -> None:
        with _torch.without_torch_function() if _torch.has_function_mode() else contextlib.nullcontext():
            self._build(inputs)

    def _build(self, inputs: Sequence[torch.Tensor]) -> None:
        if (recording := self._recording) is None:
            return
        started = time.perf_counter()
        if self.needs_gradients:
            try:
                program = training.compile_recording(self._request, recording, inputs, self.record, _compiled)
            except Inexpressible as error:
                self.obstacle, self._recording = _without_frames(error), None
                return
        else:
            program = _in_recorded_modes(self._compile(recording, inputs), recording)
        program = repeatable(program, recording, inputs)
        if not self.needs_gradients:  # otherwise autograd must see the inputs themselves, and only the kernels don't
            program = hiding_writes(program, recording.graph.graph, recording.uncounted)
        if recording.has_function_mode:
            program = shielded(program)
        stopped = functools.partial(stopped_by, fullgraph=self._request.fullgraph)
        name = recording.replay.constants.name
        lines = [
            *[f"if {name(self._is_hot)}(K[-2]): return {name(HOT)}"] * self.looks_for_hot_sizes,
            f"try: outputs = {name(program)}(*L)",
            f"except Exception as error: return {name(stopped)}(error)",
            f"{name(self.record)}.calls += 1",
            *recording.replay_lines,
        ]
        self.run = recording.replay.constants.define("\n ".join(["def replay(L, K):", *lines]), "replay")
        self._recording = None
        self.record.compile_seconds += time.perf_counter() - started

    def _is_hot(self, sizes: tuple[Any, ...]) -> bool:
        counts = self._calls_by_sizes
        if len(counts) >= _MOST_COUNTED:
            counts.clear()
        count = counts[sizes] = counts.get(sizes, 0) + 1
        if count < _HOT_CALLS or count < _HOT_SHARE * sum(counts.values()) or not self.looks_for_hot_sizes:
            return False
        counts[sizes] = 0
        return True

    def _compile(self, recording: Recording, inputs: Sequence[torch.Tensor]) -> Program:
        request, graph = self._request, recording.graph
        if request.backend is not None:
            return other_compilers.compile_recording(request, recording, inputs)
        if _is_empty(graph):
            return lambda *inputs: ()
        weights = {position: inputs[position] for position in recording.frozen} if request.settings.freeze else None
        program = build_program(
            graph, request.settings, self.record, check_inputs=False, fullgraph=request.fullgraph, weights=weights
        )
        return program or graph.to_module()


def _compiled(function: Callable[..., Any], request: Request) -> Callable[..., Any]:
    from lampwork.dispatch.compiled import CompiledFunction

    return CompiledFunction(function, request)


def _without_frames(error: Inexpressible) -> Inexpressible:
    """They would keep the call's tensors alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _is_empty(graph: NormalForm) -> bool:
    return all(node.op == "placeholder" or (node.op == "output" and not node.args[0]) for node in graph.graph.nodes)


def _in_recorded_modes(program: Program, recording: Recording) -> Program:
    modes: list[Callable[[], Any]] = []
    if recording.needs_inference_mode:
        modes.append(torch.inference_mode)
    if recording.needs_no_grad:
        modes.append(torch.no_grad)
    if _torch.is_any_autocast_enabled():
        modes.append(_torch.without_autocast)  # the graph already holds the casts
    if not modes:
        return program

    def run(*inputs: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            return program(*inputs)

    return run
