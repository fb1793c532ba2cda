"""Watches one real call, and gives what it takes to serve the like again: guards, a graph, and Python to replay."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.capture import tensor_guards
from lampwork.capture.domain import TensorInterpreter, as_written
from lampwork.capture.interpreter.guards import Condition, Guards
from lampwork.capture.interpreter.machine import Unproved
from lampwork.capture.interpreter.models import Model
from lampwork.capture.interpreter.replay import CannotRebuild, Replay
from lampwork.capture.trace import Graph, Node, Unsupported


@dataclass(frozen=True, slots=True)
class Recording:
    """Holds none of the call's tensors or instances."""

    graph: Graph
    check: Callable[..., tuple[list[Any], list[Any]] | None]  # gives the graph's inputs, and `replay`'s old objects
    explain: Callable[[Any, tuple[Any, ...], dict[str, Any]], str | None]  # says why `check` failed
    replay: Replay
    replay_lines: list[str]  # they expect the graph's outputs in `outputs`, and the old objects in `K`
    checks: list[str]  # by label, what each check in the graph expects
    written: frozenset[int]  # the inputs that the graph writes
    is_random: bool
    needs_no_grad: bool  # grad mode is on and an input requires grad, though no result does
    needs_inference_mode: bool  # the call enters it itself, and its results say so


class Capture:
    """Call `watch` once, and then `conclude` if it returned."""

    def __init__(self, models: dict[int, Model], on_give_up: Callable[[], None]) -> None:
        self._vm = TensorInterpreter(models, on_give_up)
        self._modes = tensor_guards.ModeGuard()
        self.inputs: list[torch.Tensor] = []  # the graph's, once concluded

    def watch(self, function: Any, signed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call. `signed` is a callable whose signature names the arguments."""
        recorder = self._vm.domain.recorder
        recorder.install()
        try:
            return self._vm.watch(function, args, kwargs, _positional_names(signed))
        finally:
            recorder.is_recording = False
            recorder.uninstall()

    def conclude(self, result: Any) -> Recording | Unproved:
        vm = self._vm
        if (error := vm.domain.recorder.internal_error) is not None:
            raise error
        if vm.unproved is not None:
            return vm.unproved
        if change := self._modes.explain():
            return Unproved(f"it leaves a mode changed: {change}", "", 0, False)
        try:
            return self._recording(result)
        except CannotRebuild as error:
            return Unproved(f"it returns or stores {error}", "", 0, False)
        except Unsupported as error:
            return Unproved(str(error), "", 0, False)

    def release(self) -> None:
        """Lets go of the call's objects now: the interpreter's parts form a cycle, which awaits a collection."""
        vm = self._vm
        for table in (
            vm.ledger,
            vm.context_values,
            vm.domain.inputs,
            vm.domain.padded_twins,
            vm.domain.recorder.unread,
        ):
            table.clear()
        self.inputs = []

    def _recording(self, result: Any) -> Recording:
        vm, domain = self._vm, self._vm.domain
        recorder = domain.recorder
        outputs: list[Node] = []
        made: list[torch.Tensor] = []
        tracked = {known.value for known in domain.inputs.values() if known.tensor.requires_grad}

        def output(tensor: Any) -> str | None:
            if not domain.is_leaf(tensor):
                return None
            value = recorder.value_of(tensor)
            outputs.append(recorder.trace.result(value))
            if value.root.placeholder is None:
                made.append(tensor)
            is_detached = value.root in tracked and not tensor.requires_grad
            return f"outputs[{len(outputs) - 1}]{'.detach()' * is_detached}"

        replay = Replay(vm.ledger, result, output)
        guards = Guards(vm.ledger, domain.inputs, replay.wanted)
        inputs = [domain.inputs[source] for source in guards.leaves]
        self.inputs = [known.tensor for known in inputs]
        modes, tensors = self._modes, tensor_guards.TensorGuard(self.inputs)
        conditions = modes.conditions(reads_autocast=domain.reads_autocast)

        def explain(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
            found = modes.explain() or guards.explain(function, args, kwargs)
            if not isinstance(found, str):
                return tensors.explain([as_written(source.spelled()) for source in guards.leaves], found)
            return as_written(found)

        written = frozenset(position for position, known in enumerate(inputs) if known.value.writes)
        return Recording(
            graph=recorder.trace.to_graph([known.value for known in inputs], outputs),
            check=guards.compile([*conditions, Condition(tensors.holds, takes_leaves=True)]),
            explain=explain,
            replay=replay,
            replay_lines=replay.lines(guards.kept),
            checks=recorder.checks,
            written=written,
            is_random=recorder.is_random,
            needs_no_grad=bool(tracked) and torch.is_grad_enabled(),
            needs_inference_mode=bool(made)
            and all(map(torch.is_inference, made))
            and not torch.is_inference_mode_enabled(),
        )


def _positional_names(function: Any) -> tuple[str, ...]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return ()
