"""A version made by our own capture: its guards, its program, and the generated function around that."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lampwork import logs
from lampwork.capture.overlap import written_input_overlaps
from lampwork.capture.recording import Recording
from lampwork.capture.trace import Graph, Unsupported
from lampwork.collector import collecting_rarely
from lampwork.errors import CheckFailed, CompilerError
from lampwork.frontend import foreign, training
from lampwork.frontend.building import build_program
from lampwork.frontend.request import Request
from lampwork.frontend.version import Provenance, Version
from lampwork.runtime.native import FreedStorage

Program = Callable[..., Sequence[Any]]


@dataclass(frozen=True, slots=True)
class Stopped:
    """What `run` gives in place of a result, when the program stopped before it changed anything."""

    label: int | None  # of the check that failed; None if only PyTorch can say what should happen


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
        record.provenance = Provenance(recording.graph, recording.input_names, recording.list_guards)
        self.pins_values = not all(" was True at " in check or " was False at " in check for check in self.checks)
        self.calls_at_last_eviction = 0
        self.needs_gradients = recording.tracked_outputs is not None
        self.obstacle: str | None = None  # why it turned out, when built, that it can serve no call
        self._recording: Recording | None = recording
        self._request = request
        self.run: Callable[[list[Any], list[Any]], Any] = self._build_and_run

    @property
    def is_built(self) -> bool:
        return self._recording is None

    def _build_and_run(self, inputs: list[Any], kept: list[Any]) -> Any:
        try:
            with collecting_rarely():
                self.build(inputs)
        except CheckFailed as error:
            return Stopped(error.label)
        return Stopped(None) if self.obstacle else self.run(inputs, kept)

    def build(self, inputs: Sequence[torch.Tensor]) -> None:
        if (recording := self._recording) is None:
            return
        started = time.perf_counter()
        if self.needs_gradients:
            try:
                program = training.compile_recording(self._request, recording, inputs, self.record)
            except Unsupported as error:
                self.obstacle, self._recording = str(error), None
                return
        else:
            program = _in_recorded_modes(self._compile(recording, inputs), recording)
        program = training.hiding_statistics(program, recording.graph)
        if recording.written:
            program = _refusing_overlap(program, recording.written)
        name = recording.replay.constants.name
        lines = [
            *[f"if {name(self._is_hot)}(K[-2]): return {name(HOT)}"] * self.looks_for_hot_sizes,
            f"try: outputs = {name(program)}(*L)",
            f"except Exception as error: return {name(_stopped)}(error)",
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
            return foreign.compile_recording(request, recording, inputs)
        if _is_empty(graph):
            return lambda *inputs: ()
        weights = {position: inputs[position] for position in recording.frozen} if request.settings.freeze else None
        program = build_program(
            graph, request.settings, self.record, check_inputs=False, fullgraph=request.fullgraph, weights=weights
        )
        return program or foreign.keeping_random_state(graph.to_module(), recording)


def _is_empty(graph: Graph) -> bool:
    return all(node.op == "placeholder" or (node.op == "output" and not node.args[0]) for node in graph.graph.nodes)


def _stopped(error: Exception) -> Stopped:
    if isinstance(error, CheckFailed):
        return Stopped(error.label)
    if isinstance(error, FreedStorage | CompilerError):
        raise error
    # An operator that runs in PyTorch raised. The user's code may have effects before it, or a handler around it.
    logs.graph_breaks.info("a call runs in PyTorch, as its program raised %r", error)
    return Stopped(None)


def _in_recorded_modes(program: Program, recording: Recording) -> Program:
    modes: list[Callable[[], Any]] = []
    if recording.needs_inference_mode:
        modes.append(torch.inference_mode)
    if recording.needs_no_grad:
        modes.append(torch.no_grad)
    if torch._C._is_any_autocast_enabled():
        modes.append(torch._C._DisableAutocast)  # the graph already holds the casts
    if not modes:
        return program

    def run(*inputs: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            return program(*inputs)

    return run


def _refusing_overlap(program: Program, written: frozenset[int]) -> Program:
    def run(*inputs: Any) -> Sequence[Any]:
        if written_input_overlaps(inputs, written):
            logs.graph_breaks.info("a call runs in PyTorch, as it writes to an input that overlaps another")
            raise CheckFailed(None)
        return program(*inputs)

    return run
