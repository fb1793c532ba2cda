"""Watches one real call, and gives what it takes to serve the like again: guards, a graph, and Python to replay."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.capture import mode_changes, tensor_guards, wrapper_tensors
from lampwork.capture.code_cache import compiled_code
from lampwork.capture.domain import TensorInterpreter, as_written
from lampwork.capture.expectations import Expectation
from lampwork.capture.gradients.log import returning_writes
from lampwork.capture.gradients.plan import GradientPlan
from lampwork.capture.interpreter.cuts import Site, Unproved
from lampwork.capture.interpreter.frames import Code
from lampwork.capture.interpreter.generators import GeneratorServer
from lampwork.capture.interpreter.guards import Condition, Guards
from lampwork.capture.interpreter.loops import Loop
from lampwork.capture.interpreter.models import Model
from lampwork.capture.interpreter.replay import CannotRebuild, Replay
from lampwork.capture.interpreter.resuming import Saved
from lampwork.capture.interpreter.sources import Source
from lampwork.capture.outline import Outline, outline_of
from lampwork.capture.switches import ModeGuard
from lampwork.capture.symbolic.attempts import check_possible_views
from lampwork.capture.symbolic.guard_code import SymbolGuards
from lampwork.capture.symbolic.history import CaptureOptions
from lampwork.capture.symbolic.late_steps import settle_fixed_sizes, with_late_steps
from lampwork.capture.symbolic.numbers import TRACKED, is_late_number
from lampwork.capture.symbolic.paths import marked_tensors
from lampwork.capture.symbolic.scrub import scrubbed
from lampwork.capture.symbolic.tracer import is_symbolic
from lampwork.capture.trace import Inexpressible, LateFloat, TracedCall, TracedTensor
from lampwork.capture.weights import SameWeights, weight_positions
from lampwork.graph.normal_form import NormalForm, TensorSpec, annotate, spec_of
from lampwork.ir.index import Symbol
from lampwork.runtime.interrupts import raise_if_interrupt

_SHAPES_SHOWN = 3
_MANY_TENSORS = 16  # with this many weights, it pays to look at the arguments' shapes before going through the model


@dataclass(frozen=True, slots=True)
class Recording:
    """Holds none of the call's tensors or instances."""

    graph: NormalForm
    check: Callable[..., tuple[list[Any], list[Any]] | None]  # gives the graph's inputs, and `replay`'s old objects
    explain: Callable[[Any, tuple[Any, ...], dict[str, Any]], str | None]  # says why `check` failed
    input_names: Callable[[], list[str]]  # of the graph's first inputs, as paths from the call's roots
    list_guards: Callable[[], list[str]]
    outline: Outline
    replay: Replay
    replay_lines: list[str]  # they expect the graph's outputs in `outputs`, and the old objects in `K`
    checks: list[Expectation]  # by label
    written: frozenset[int]  # the inputs that the graph writes
    uncounted: list[int]  # those of them whose version counters eager leaves as they are
    frozen: list[int]  # the inputs that are weights, if it may keep copies of them
    shapes: str  # of the arguments, for a reader
    is_symbolic: bool  # if so, `check` leaves the symbols' values in the last but one of the old objects
    is_random: bool
    gradients: GradientPlan | None  # None if autograd followed nothing
    needs_no_grad: bool  # grad mode is on and an input requires grad, though no result does
    needs_inference_mode: bool  # the call enters it itself, and its results say so
    has_function_mode: bool  # a default device is set when it begins
    changes_modes: bool  # it ends in other grad or autocast modes than it began in
    cut: Unproved | None  # why and where it ends, if not with the call. Its result is then the saved frames
    ends_before_real_step: bool
    check_sites: list[Site | None]  # by label
    volatile_checks: frozenset[int]
    idle_loops: frozenset[Loop] | None  # those that it goes round, if it has no operator
    fixed: dict[Site, int]  # see `Interpreter.note_what_is_fixed`


class Capture:
    """Call `watch` or `watch_again` once, then `conclude` if it returned, and in any case `release`."""

    interpreter = TensorInterpreter

    def __init__(
        self,
        models: dict[int, Model],
        on_give_up: Callable[[], None],
        policy: CaptureOptions,
        codes: dict[int, Code] | None = None,
    ) -> None:
        self._vm = self.interpreter(models, on_give_up, policy, codes)
        self._modes, self._entry_modes = ModeGuard(), mode_changes.current_modes()
        self.inputs: list[torch.Tensor] = []  # the graph's, once concluded
        self.is_suspended = self.is_before_real_step = False  # once released

    def allow_cuts(self, *, is_patient: bool, by_choice: bool, seeks_suspects: bool, server: GeneratorServer) -> None:
        self._vm.generator_server = server
        if seeks_suspects:
            self._vm.note_what_is_fixed()
        self._vm.may_cut, self._vm.is_patient, self._vm.cuts_by_choice = True, is_patient, by_choice

    @property
    def has_learnt(self) -> bool:
        """Whether the next capture will get further than this one, by cutting."""
        return self._vm.has_learnt

    def watch(self, function: Any, signed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call. `signed` is a callable whose signature names the arguments."""
        recorder = self._vm.domain.recorder
        names, tracer = positional_names(signed), recorder.tracer
        given = dict(zip(names, args)) | kwargs
        tracer.marked = {key: found.bounds for key, found in marked_tensors(given, tracer.policy.marked).items()}
        with self._recording_operators():
            return self._vm.watch(function, args, kwargs, names)

    def watch_again(self, saved: Saved) -> Any:
        """Goes on with a call that was cut."""
        with self._recording_operators():
            return self._vm.watch_again(saved)

    @contextlib.contextmanager
    def _recording_operators(self) -> Iterator[None]:
        recorder = self._vm.domain.recorder
        recorder.install()
        try:
            yield
        finally:
            recorder.is_recording = False
            recorder.uninstall()

    def conclude(self, result: Any) -> Recording | Unproved:
        vm = self._vm
        if (fault := vm.domain.recorder.internal_error or vm.slip) is not None:
            raise fault
        if vm.unproved is not None:
            return vm.unproved
        changes = mode_changes.changes(self._entry_modes, mode_changes.current_modes())
        vm.accesses.effects += changes
        try:
            with mode_changes.back_in(self._entry_modes):
                if change := self._modes.explain():
                    return Unproved(f"it leaves a mode changed: {change}", "", 0, False)
                return self._recording(result, changes_modes=bool(changes))
        except CannotRebuild as error:
            reason = f"it {'carries across a cut' if vm.suspension else 'returns or stores'} {error}"
            site = vm.blame(error.culprit, reason)
            return Unproved(reason, *(site.place() if site else ("", 0)), False)
        except Inexpressible as error:
            return Unproved(str(error), "", 0, False)
        except RecursionError as error:
            raise_if_interrupt(error)
            return Unproved("what it reads or makes is nested too deeply", "", 0, False)

    def release(self, result: Any = None) -> Any:
        """Gives the result for the caller, and lets go of the call's objects now, instead of at the next collection."""
        vm = self._vm
        if vm.suspension is not None:
            self.is_suspended, self.is_before_real_step = True, vm.suspension.is_before_real_step
            for frame in vm.suspension.frames if vm.domain.tracer.is_active else ():
                for tensor in filter(vm.domain.is_leaf, frame):
                    vm.domain.tracer.carry(tensor)
        has_stand_ins = vm.domain.tracer.is_active or vm.has_deferred
        clean = functools.partial(scrubbed, accesses=vm.accesses) if has_stand_ins else lambda value: value
        result = vm.release(clean, result)
        for table in (
            vm.domain.inputs,
            vm.domain.padded_twins,
            vm.domain.roller,
            vm.domain.recorder.unread,
        ):
            table.clear()
        vm.domain.recorder.autograd.leaves.clear()
        self.inputs = []
        return result

    def _recording(self, result: Any, *, changes_modes: bool) -> Recording:
        vm, domain = self._vm, self._vm.domain
        recorder = domain.recorder
        outputs: list[Any] = []
        given: list[torch.Tensor] = []  # the real outputs
        grads: list[tuple[int, int]] = []
        made: list[torch.Tensor] = []
        positions: dict[int, int] = {}
        tracer, numbers = domain.tracer, []
        tracked = {known.value for known in domain.inputs.values() if recorder.autograd.is_tracked(known)}

        def output(tensor: Any) -> str | Callable[[], Any] | None:
            if is_late_number(tensor):
                positions[id(tensor)] = len(outputs)
                outputs.append(tensor if isinstance(tensor, int) else LateFloat(tensor.name))
                given.append(torch.empty(0))  # which requires no gradient either
                return f"outputs[{len(outputs) - 1}]"
            if type(tensor) in TRACKED:
                numbers.append(tensor)
                return f"K[-1][{len(numbers) - 1}]"
            if not domain.is_leaf(tensor):
                return None
            if wrapper_tensors.is_wrapper(tensor):
                if id(tensor) not in vm.accesses.fresh or tensor.requires_grad:
                    raise CannotRebuild(f"a {type(tensor).__name__} made in the call", tensor)
                return functools.partial(wrapper_tensors.blank, type(tensor), wrapper_tensors.layout_of(tensor))
            at = position_of(tensor)
            return _as_in_eager(f"outputs[{at}]", tensor, recorder.value_of(tensor), outputs[at])

        def position_of(tensor: torch.Tensor) -> int:
            if id(tensor) not in positions:
                value = recorder.value_of(tensor)
                positions[id(tensor)] = at = len(outputs)
                outputs.append(recorder.trace.result(value))
                given.append(tensor)
                if value.root.placeholder is None:
                    made.append(tensor)
                if tensor.is_leaf and tensor.grad is not None:
                    grads.append((at, position_of(tensor.grad)))
            return positions[id(tensor)]

        functions = recorder.autograd.function_calls(position_of)
        replay = Replay(vm.accesses, result, output, vm.suspension.frames if vm.suspension else ())
        check_possible_views(recorder, {recorder.value_of(tensor).root for tensor in made})
        settle_fixed_sizes(recorder)
        guards = Guards(vm.accesses, domain.inputs, [*replay.wanted, *tracer.read_numbers])
        inputs = [domain.inputs[source] for source in guards.leaves]
        self.inputs = list(map(recorder.autograd.as_on_entry, inputs))
        plan = graph = None
        if recorder.needs_gradients or grads:
            plan = recorder.autograd.plan(inputs, list(zip(given, outputs)), functions, grads)
        makes_inference_tensors = bool(made) and all(map(torch.is_inference, made))
        del given[:], made[:]  # `position_of` refers to itself, so it would keep them until a collection
        written = frozenset(at for at, known in enumerate(inputs) if known.value.writes)
        written = written.difference(plan.tracked_writes if plan else ())

        domain.note_checks()
        checks = len(recorder.checks)

        def make_graph(symbols: list[Symbol]) -> NormalForm:
            floats = [recorder.value_of(tensor) for _, tensor in tracer.float_inputs.values()]
            trace, expectations, sites = with_late_steps(recorder, checks)
            recorder.checks[checks:], domain.check_sites[checks:] = expectations, sites
            graph = trace.to_graph([known.value for known in inputs] + floats, outputs, symbols)
            returning_writes(graph, plan.tracked_writes if plan else ())
            return graph

        if plan is not None and not plan.is_spent and tracer.numbers.values:
            from lampwork.capture.gradients import settling

            graph, plan = settling.settled(recorder, make_graph, self.inputs, plan, written)
            if vm.may_cut:
                tracer.policy.history.note_derivatives(tracer.numbers.fixed_by_derivatives)
        specs = {source: tracer.simplified(domain.inputs[source].value.spec) for source in guards.leaves}
        modes, tensors = self._modes, tensor_guards.TensorGuard(self.inputs, list(specs.values()))
        symbols = [symbol for symbol in tracer.numbers.given if symbol not in tracer.numbers.replacements]
        floats = list(tracer.float_inputs.values())
        symbol_guards = SymbolGuards(
            tracer, guards, {source: spec for source, spec in specs.items() if is_symbolic(spec)}
        )
        last = symbol_guards.lines([number for number, _ in floats], symbols, numbers) if tracer.is_active else []
        explain_symbols, symbol_lines = symbol_guards.explainer(), symbol_guards.described()
        frozen = weight_positions(vm.accesses, guards.leaves, self.inputs) if tracer.policy.freezes else []
        same_weights = SameWeights({position: self.inputs[position] for position in frozen})
        self.inputs += [tensor for _, tensor in floats]
        uses_gpu = any(
            type(node.spec) is TensorSpec and node.spec.device.type != "cpu" for node in recorder.trace.nodes
        )
        conditions = modes.conditions(
            domain.functions,
            reads_autocast=domain.reads_autocast,
            uses_gpu=uses_gpu,
            needs_gradients=recorder.needs_gradients,
        )
        conditions.append(Condition(tensors.holds, takes_leaves=True))
        if frozen:
            conditions.append(Condition(same_weights.holds, takes_leaves=True))
        if (count := guards.early_leaves) and len(inputs) >= count + _MANY_TENSORS:
            early = tensor_guards.TensorGuard(self.inputs[:count], list(specs.values())[:count])
            conditions.append(Condition(early.holds, takes_leaves=True, is_early=True))

        def names() -> list[str]:
            return [source.spelled() for source in guards.leaves]

        def list_guards() -> list[str]:
            lines = [*symbol_lines, *tensors.described(names()), *modes.described(), *guards.described()]
            return list(map(as_written, lines))

        def explain(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
            found: Any = modes.explain() or guards.explain(function, args, kwargs)
            if not isinstance(found, str):
                changed = tensors.explain(names(), found[0]) or same_weights.explain(names(), found[0])
                found = changed or explain_symbols(*found)
            return found and as_written(found)

        is_dynamic = tracer.follows_anything()
        bounded = tracer.numbers.tighten(symbols)
        if graph is None or plan is None:
            graph = make_graph(bounded)
        else:
            settling.give_bounds(graph, plan, dict(zip(symbols, bounded)))
        for node in graph.graph.find_nodes(op="placeholder")[len(self.inputs) :]:
            if isinstance(size := spec_of(node), Symbol):
                annotate(node, bounds=tracer.bounds.get(size))
        domain.note_checks()
        return Recording(
            graph=graph,
            check=guards.compile(conditions, last, compiled_code),
            explain=explain,
            input_names=names,
            list_guards=list_guards,
            outline=outline_of(vm.accesses, domain, guards.leaves, positions, None if vm.suspension else result),
            replay=replay,
            replay_lines=replay.lines(guards.kept),
            checks=recorder.checks,
            written=written,
            uncounted=[position for position in sorted(written) if inputs[position].has_same_version()],
            frozen=frozen,
            shapes=_shapes(specs),
            is_symbolic=is_dynamic,
            is_random=recorder.is_random,
            gradients=plan,
            has_function_mode=modes.has_function_mode,
            changes_modes=changes_modes,
            cut=vm.cut_because,
            ends_before_real_step=vm.suspension is not None and vm.suspension.is_before_real_step,
            check_sites=domain.check_sites,
            volatile_checks=frozenset(domain.volatile_checks),
            fixed=vm.fixed,
            idle_loops=None if domain.work else frozenset(vm.lapped),
            needs_no_grad=bool(tracked) and torch.is_grad_enabled(),
            needs_inference_mode=makes_inference_tensors and not torch.is_inference_mode_enabled(),
        )


def _as_in_eager(output: str, tensor: torch.Tensor, value: TracedTensor, node: TracedCall) -> str:
    """The expression for a result, where the graph says less than eager does about its tie to other tensors."""
    if tensor.requires_grad:
        return output
    if value.is_data:  # it counts its writes apart from those of the tensor whose memory it shares
        return f"{output}.data{'[...]' * tensor._is_view()}"
    # A write in place, or a change of layout, may have left the graph with a view where eager has none.
    return f"{output}{'.detach()' * (node.is_view and not tensor._is_view())}"


def _shapes(specs: dict[Source, TensorSpec]) -> str:
    shown = [f"{source.spelled()}{list(spec.shape)}" for source, spec in specs.items() if source.is_under_argument()]
    return as_written(" ".join(shown[:_SHAPES_SHOWN])) + " ..." * (len(shown) > _SHAPES_SHOWN)


def positional_names(function: Any) -> tuple[str, ...]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return ()
