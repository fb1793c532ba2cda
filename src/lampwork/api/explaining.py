"""`lampwork.explain`: makes a call a few times, watched and timed, and leaves no mark of it."""

from __future__ import annotations

import copy
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.autograd.graph import GradientEdge

from lampwork import _torch
from lampwork._torch import tree_leaves
from lampwork.api import compiling as api
from lampwork.api.trials.snapshot import Snapshot
from lampwork.building.version import GraphBreak, Version
from lampwork.capture.recording import positional_names
from lampwork.dynamo import backend
from lampwork.errors import LampworkError
from lampwork.report.explanation import Report
from lampwork.report.findings import Findings, account_of
from lampwork.report.limits import machine_limits
from lampwork.report.watching import Timing, timing_programs
from lampwork.report.wording import clipped, type_of
from lampwork.runtime.costs import Race
from lampwork.settings import disabled_by_environment

# One call is watched, one or two more may find that Dynamo must take over, and the next compiles.
_MOST_WARM_UPS = 5
_MOST_TIMED, _TIMING_SECONDS = 25, 0.5
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class _Sample:
    forward: float
    backward: float
    timings: list[Timing]


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles and times `model(*args, **kwargs)`, and its backward pass if it has one. Print the result, or save it.

    A model that is compiled already is explained with its settings and all its versions; given no arguments, it isn't
    run. The model, its gradients, the arguments and the random state are left as they were.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"lampwork.explain takes a module, a function or a bound method, not {model!r}")
    function = api.compiled_function(model)
    is_compiled = function is not None or _through_torch_compile(model) is not None
    compiled = model if is_compiled else api.compile(model)
    inner = inspect.unwrap(model if function is None else function._function, stop=inspect.ismethod)
    findings = Findings(_title(model, args, kwargs), [], is_evaluating=getattr(model, "training", True) is False)

    samples: list[_Sample] = []
    race = None
    counts = {version: version.calls for version in api.records_of(compiled)}
    if args or kwargs or not (counts or (is_compiled and _needs_arguments(model))) or not _takes_arguments(model):
        known_breaks = len(_graph_breaks())
        try:
            trials = _Calls(compiled, Snapshot([model, inner, args, kwargs]), args, kwargs)
            samples = trials.sample()
            passes, race = trials.race(_uncompiled(model), bool(samples[0].backward))
        finally:
            for version in api.records_of(compiled):
                version.calls = counts.get(version, 0)
        findings.other_breaks = _graph_breaks()[known_breaks:]
        # Clocks between kernels slow a call, and so does an eager call before it, which empties the caches.
        forward, backward = (statistics.median(times) for times in zip(*[(s.forward, s.backward) for s in samples]))
        findings.forward_seconds, findings.backward_seconds = min(passes, (forward, backward), key=sum)

    calls = [sample.timings for sample in samples]
    for number, version in enumerate(api.records_of(compiled), 1):
        findings.accounts.append(account_of(number, copy.copy(version), calls))
    findings.costs = api.costs_of(compiled)
    if samples:
        findings.costs.shares, findings.costs.race = findings.shares(), race
    if function is not None:  # for `versions` to show
        own = function._dispatcher.costs
        own.shares, own.race = findings.costs.shares, findings.costs.race
    if any(timing.kernels for call in calls for timing in call):
        findings.limits = machine_limits()
    if disabled_by_environment():
        findings.notes.append("LAMPWORK_DISABLE is set. Unset it to compile.")
    elif not samples and not counts:
        findings.notes.append("Nothing has been compiled. Give explain the arguments of a call to see why.")
    elif samples and not any(calls):
        findings.notes.append("None of Lampwork's programs ran.")
    return Report(findings)


class _Calls:
    def __init__(self, compiled: Any, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._compiled, self._snapshot, self._args, self._kwargs = compiled, snapshot, args, kwargs

    def sample(self) -> list[_Sample]:
        if any(module.has_uninitialized_params() for module in self._snapshot.lazy_modules):
            raise LampworkError("explain would initialise this model's lazy modules. Call the model once first.")
        try:
            with self._snapshot.finding_writes():
                self._compiled(*self._args, **self._kwargs)
        finally:
            self._snapshot.restore()
        # Each call starts from the same state, so one that has built nothing and ran a program is the steady one.
        for _ in range(_MOST_WARM_UPS):
            before = self._progress()
            sample = self._call()
            if sample.timings and self._progress() == before:
                break
        return list(_repeated(self._call))

    def race(self, eager: Callable[..., Any], has_backward: bool) -> tuple[tuple[float, float], Race]:
        """In turns, and without the clocks between kernels, which slow a call. Also gives our two passes apart."""

        def seconds(function: Callable[..., Any]) -> tuple[float, float]:
            return self._time(function, lambda: has_backward)

        seconds(eager)  # PyTorch too is slow at first
        turns = _repeated(lambda: (*seconds(self._compiled), sum(seconds(eager))))
        forward, backward, eagers = map(statistics.median, zip(*turns))
        return (forward, backward), Race(forward + backward, eagers)

    def _progress(self) -> list[tuple[Version, int]]:
        return [(version, len(version.built)) for version in api.records_of(self._compiled)]

    def _call(self) -> _Sample:
        with timing_programs() as timings:
            # The backward pass of a call that ran in PyTorch would show nothing.
            return _Sample(*self._time(self._compiled, lambda: bool(timings)), timings)

    def _time(self, function: Callable[..., Any], goes_backward: Callable[[], bool]) -> tuple[float, float]:
        first_node = _torch.next_sequence_number()
        try:
            started = _now()
            results = function(*self._args, **self._kwargs)
            return _now() - started, _differentiate(results, first_node) if goes_backward() else 0.0
        finally:
            self._snapshot.restore()


def _repeated(trial: Callable[[], Result]) -> Iterator[Result]:
    deadline = time.perf_counter() + _TIMING_SECONDS
    for _ in range(_MOST_TIMED):
        yield trial()
        if time.perf_counter() > deadline:
            return


def _uncompiled(model: Any) -> Callable[..., Any]:
    if (function := api.compiled_function(model)) is not None:
        return function._function
    if _through_torch_compile(model) is None:
        return model
    return torch.compiler.set_stance("force_eager")(lambda *args, **kwargs: model(*args, **kwargs))


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _differentiate(results: Any, first_node: int) -> float:
    """Runs the backward pass, from the loss if there is one and otherwise from every result, and gives its seconds.

    It accumulates no gradient, and stops at what autograd had recorded before the call.
    """
    leaves = tree_leaves(results)
    tracked = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None]
    tracked = [tensor for tensor in tracked if tensor.grad_fn._sequence_nr() >= first_node]  # type: ignore[union-attr]
    losses = [tensor for tensor in tracked if tensor.dim() == 0]
    outputs = losses if len(losses) == 1 else tracked
    ends: dict[GradientEdge, None] = {}
    pending, seen = [tensor.grad_fn for tensor in outputs], set()
    while pending:
        for node, number in pending.pop().next_functions:  # type: ignore[union-attr]
            if node is not None and (hasattr(node, "variable") or node._sequence_nr() < first_node):
                ends[GradientEdge(node, number)] = None
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    if not ends:
        return 0.0
    tangents = [torch.ones_like(tensor) for tensor in outputs]
    is_shared = any(not hasattr(end.node, "variable") for end in ends)
    started = _now()
    gradients = torch.autograd.grad(outputs, list(ends), tangents, retain_graph=is_shared, allow_unused=True)
    seconds = _now() - started
    del gradients
    return seconds


def _through_torch_compile(model: object) -> list[Version] | None:
    own, of_forward = backend.versions_of(model), backend.versions_of(getattr(model, "forward", None))
    return own if of_forward is None else own or of_forward


def _graph_breaks() -> list[GraphBreak]:
    if "torch._dynamo" not in sys.modules:
        return []
    from lampwork.dynamo.provenance import graph_breaks_so_far

    return graph_breaks_so_far()


def _takes_arguments(model: Any) -> bool:
    try:
        return bool(inspect.signature(getattr(model, "forward", model)).parameters)
    except (TypeError, ValueError):
        return True


def _needs_arguments(model: Any) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind()
    except (TypeError, ValueError):
        return True
    return isinstance(model, torch.nn.Module) and _takes_arguments(model)  # many have a default for every one


def _title(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    model = getattr(model, "_orig_mod", model)
    names = positional_names(getattr(model, "forward", model))
    given = [*zip([*names, *[""] * len(args)], args), *kwargs.items()]
    shown = [(name, type_of(value) or _briefly(value)) for name, value in given]
    arguments = clipped(", ".join(f"{name}: {text}" if name else text for name, text in shown), 200)
    return f"{getattr(model, '__name__', type(model).__name__)}({arguments})"


def _briefly(value: object) -> str:
    return clipped(repr(value), 24) if isinstance(value, int | float | str | None) else type(value).__name__
