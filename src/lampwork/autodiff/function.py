"""A recorded call that needs gradients, as nodes of the user's autograd graph: one for each of its pieces."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lampwork import _torch
from lampwork.autodiff.backward import CompileBackward, PieceBackward, Relay, backward_of_each
from lampwork.autodiff.halves import Halves, cut
from lampwork.autodiff.higher import HigherBackward
from lampwork.autodiff.saved_call import SavedCall, history_of, hollow, with_history
from lampwork.autodiff.simplify import statistics_read
from lampwork.autodiff.stages import Program
from lampwork.capture.gradients import custom_functions
from lampwork.capture.gradients.pieces import Piece, owner_of
from lampwork.capture.gradients.plan import Derivative, FunctionCall, GradientPlan
from lampwork.capture.gradients.replay import evaluate, gradients_of, run_node
from lampwork.capture.gradients.sizes import Sizes, at_sizes, is_fixed, symbol_nodes
from lampwork.capture.recorder import is_ordinary
from lampwork.capture.tensor_guards import is_intercepted
from lampwork.capture.trace import Inexpressible
from lampwork.errors import CheckFailed
from lampwork.graph.nodes import is_number, is_random, operand_of
from lampwork.graph.normal_form import NormalForm, notes, spec_of, tensor_spec
from lampwork.program.rollback import generators_in, without_random_draws
from lampwork.settings import Budget

_SMALL_BYTES = 1 << 16  # whose copy costs next to nothing
Values = dict[fx.Node, Any]
Step = Callable[["_Call", Sequence[Any], Sequence[Any], Values], None]  # also given the inputs and the outputs


@dataclass(frozen=True, slots=True)
class Compilers:
    forward: Callable[[Halves, bool], Program]  # also told whether it is of a backward pass that creates a graph
    backward: CompileBackward
    custom_backward: Callable[[], custom_functions.Backward]
    budget: Budget


class TrainingProgram:
    """Calls like the graph's program, and its results carry a compiled backward pass."""

    def __init__(
        self,
        graph: NormalForm,
        plan: GradientPlan,
        written: frozenset[int],
        compilers: Compilers,
        *,
        is_higher: bool = False,
        written_later: frozenset[int] = frozenset(),
    ) -> None:
        """Inputs that may be `written_later` are kept for a higher derivative, in calls in which they are small."""
        assert plan.derivative is not None
        division, pieces = plan.derivative.division, plan.derivative.pieces
        self._changing, self._written_later = written | statistics_read(graph.graph), written_later
        self._generators = generators_in(graph) if any(map(is_random, graph.graph.nodes)) else None
        output: Any = graph.graph.output_node()
        self._outputs: list[fx.Node] = list(output.args[0])
        self._inputs = list(graph.graph.find_nodes(op="placeholder"))
        self._results, self._tracked_writes = division.results, plan.tracked_writes
        self._confirm_tracking(plan, plan.derivative)

        halves = cut(plan.derivative.joint, compilers.budget)
        self.saved_bytes = halves.saved_bytes
        numbers = list(filter(is_number, halves.backward.graph.find_nodes(op="placeholder")))
        self._symbols = [(symbol, numbers.index(node) - len(numbers)) for symbol, node in symbol_nodes(numbers).items()]
        self._forward = compilers.forward(halves, is_higher)
        counts = [len(piece.gives) for piece in pieces]
        self._backwards = backward_of_each(halves.backward, counts, plan.derivative.gradient_places, compilers.backward)

        def build(graph: NormalForm, plan: GradientPlan) -> Program:
            return TrainingProgram(graph, plan, frozenset(), compilers, is_higher=True)

        # Each step needs some values, and makes others or gives them their history.
        steps: dict[Step, tuple[Sequence[fx.Node], Sequence[fx.Node]]] = {}
        for piece, backward in zip(pieces, self._backwards):
            node = _Node(graph, piece, backward, HigherBackward(graph, piece, build), self._results, halves)
            steps[node.connect] = piece.reads, piece.gives
        for function in plan.functions:
            custom = _CustomNode(function, self._outputs, compilers.custom_backward())
            steps[custom.connect] = custom.needs, custom.makes
        made = {node for _, makes in steps.values() for node in makes}
        steps |= {functools.partial(_view, v): ([operand_of(v)], [v]) for v in division.views if v not in made}
        makers = {node: step for step, (_, makes) in steps.items() for node in makes}
        order = {step: [makers[node] for node in needs if node in makers] for step, (needs, _) in steps.items()}
        self._steps = list(graphlib.TopologicalSorter(order).static_order())
        passed = {owner_of(node) for node in [*self._outputs, *division.views]}
        self._passed = [(at, node) for at, node in enumerate(self._inputs) if node in passed]

    def compile_backward(self) -> None:
        """Does now what the first backward pass through every result would."""
        for backward in reversed(self._backwards):
            backward.program(is_relayed=bool(backward.takes))

    def _confirm_tracking(self, plan: GradientPlan, derivative: Derivative) -> None:
        tracked = {node for node, is_tracked in zip(self._inputs, plan.tracked_inputs) if is_tracked}
        tracked.update(*[piece.gives for piece in derivative.pieces])
        for view in derivative.division.views:
            if notes(view).new_history or (operand_of(view) in tracked and not notes(view).untracked):
                tracked.add(view)
        if plan.tracked_outputs not in (None, [node in tracked for node in self._outputs]):
            raise Inexpressible("its results require grad otherwise than its operators say")

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if torch.autograd.forward_ad._current_level >= 0:
            raise CheckFailed(None)  # an input may carry a forward-mode tangent
        was_enabled, given = torch.is_grad_enabled(), inputs
        try:
            _torch.set_grad_enabled(True)  # the call may have turned it on for itself
            if self._tracked_writes:
                inputs = tuple([_before_write(x) if at in self._tracked_writes else x for at, x in enumerate(inputs)])
            small = [at for at in self._written_later if inputs[at].nbytes <= _SMALL_BYTES]
            call = _Call(inputs, self._changing.union(small) if small else self._changing, self._generators)
            _torch.set_grad_enabled(False)
            with _torch.without_autocast():  # the graph already holds the casts
                outputs = self._forward(*inputs)
            _torch.set_grad_enabled(True)
            call.sizes = {symbol: outputs[at] for symbol, at in self._symbols}
            values = dict(zip(self._results, outputs))
            for at, node in self._passed:
                values[node] = inputs[at]
            inputs += given if self._tracked_writes else ()
            for step in self._steps:
                step(call, inputs, outputs, values)
        finally:
            _torch.set_grad_enabled(was_enabled)
        return [values[node] for node in self._outputs]


def _before_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, which keeps the values and the history that the input is about to lose."""
    base = tensor if tensor._base is None else tensor._base
    if base.is_leaf and base.requires_grad:
        raise CheckFailed(None)  # eager raises
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _view(node: fx.Node, call: _Call, inputs: Sequence[Any], outputs: Sequence[Any], values: Values) -> None:
    """Where inputs are written, the second half of `inputs` is the caller's own."""
    if (position := notes(node).stored_in) is not None:
        values[node] = inputs[len(inputs) // 2 + position].copy_(values[operand_of(node)])
    else:
        values[node] = run_node(node, lambda o: values[o] if o in values else at_sizes(spec_of(o), call.sizes))


class _Call(SavedCall):
    def __init__(self, inputs: Sequence[torch.Tensor], changing: frozenset[int], generators: Any) -> None:
        super().__init__(inputs, changing, generators)
        self.relay: Relay = {}
        self.sizes: Sizes = {}


class _CustomNode:
    """Connects the results of an `autograd.Function`, which the forward program has computed, to its arguments."""

    def __init__(self, call: FunctionCall, outputs: list[fx.Node], backward: custom_functions.Backward) -> None:
        self._call, self._backward = call, backward
        self._arguments, self._results, self._saved = (
            [None if at is None else outputs[at] for at in positions]
            for positions in (call.arguments, call.results, call.saved)
        )
        self.makes = [node for node in self._results if node is not None and notes(node).new_history]
        others = [node for node in self._arguments + self._results + self._saved if node and node not in self.makes]
        self.needs = others + list(map(operand_of, self.makes))

    def connect(self, call: _Call, inputs: Sequence[Any], outputs: Sequence[Any], values: Values) -> None:
        for made in self.makes:
            values[made] = values[operand_of(made)].detach()
        results: list[Any]
        saved: list[Any]
        arguments, results, saved = (
            [node and values[node] for node in nodes] for nodes in (self._arguments, self._results, self._saved)
        )
        for at, node in enumerate(self._results):
            if node is not None and node not in self.makes:
                results[at] = results[at].detach()
        plain = [result for node, result in zip(self._results, results) if node and node not in self.makes]
        outcome = custom_functions.Outcome(results, saved, plain, self._call.materializes)
        custom_functions.connect(self._call.function, arguments, outcome, self._backward)


class _Node:
    """What a piece's node has in common from call to call."""

    def __init__(
        self,
        graph: NormalForm,
        piece: Piece,
        backward: PieceBackward,
        higher: HigherBackward,
        results: list[fx.Node],
        halves: Halves,
    ) -> None:
        """The forward program gives the `results`, the saved tensors and then the saved numbers."""
        self._graph, self._piece, self.backward, self.higher = graph, piece, backward, higher
        outputs: Any = halves.forward.graph.output_node().args[0]
        positions = {node: at for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        self._inputs_read = [positions[node] for node in piece.reads if node in positions]
        self._values_read = [node for node in piece.reads if node not in positions]
        count = sum(map(is_number, halves.backward.graph.find_nodes(op="placeholder")))
        self._numbers = [len(outputs) - count + at for at in backward.saves if at < count]
        self._saves = [len(results) + at - count for at in backward.saves if at >= count]
        self.saves_tensors = bool(self._saves)
        # To hold another node's result would be a cycle, if that node leads back to this one.
        others = {output for node, output in zip(results, outputs) if node not in piece.nodes}
        self._saves_of_others = [at for at, place in enumerate(self._saves) if outputs[place] in others]
        self._hollow_reads = [_hollow_maker(node) for node in self._values_read]
        # Of these only the gradients are wanted, so their values needn't exist.
        self._hidden = [(node, _hollow_maker(node)) for node in piece.gives if node not in results]

    def connect(self, call: _Call, inputs: Sequence[Any], outputs: Sequence[Any], values: Values) -> None:
        """Gives the piece's results, which are among `values`, their history."""
        for node, make in self._hidden:
            values[node] = make(call.sizes).detach()
        saved = [outputs[at] for at in self._saves]
        for at in self._saves_of_others:
            saved[at] = saved[at].detach()
        read, gives = [values[node] for node in self._values_read], self._piece.gives
        histories = [history_of(value, make(call.sizes)) for value, make in zip(read, self._hollow_reads)]
        numbers = [outputs[at] for at in self._numbers]
        state = self, call, histories, numbers, saved, [values[node] for node in gives]
        values.update(zip(gives, _apply(state, *[inputs[at] for at in self._inputs_read], *read)))

    def backward_in_pytorch(
        self, call: _Call, histories: list[torch.Tensor], tangents: Sequence[torch.Tensor | None]
    ) -> Sequence[torch.Tensor | None]:
        piece, inputs = self._piece, call.inputs()
        given = {node: tangent for node, tangent in zip(piece.gives, tangents) if tangent is not None}
        if not given:
            return [None] * len(piece.reads)
        sources = dict(zip(piece.reads, [inputs[at] for at in self._inputs_read]))
        lacking = dict(zip(self._values_read, histories))

        def read(reader: fx.Node, operand: fx.Node, value: Any) -> Any:
            if reader not in piece.nodes:
                return value
            if operand in lacking:
                sources[operand] = with_history(value, lacking.pop(operand))
            return sources.get(operand, value)

        detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        with without_random_draws(call.random_state):
            results = evaluate(self._graph, detached, list(given), read, last=max(piece.nodes))
        tracked = [sources[node] for node in piece.reads]
        return gradients_of(results, list(given.values()), tracked, again=torch.is_grad_enabled())


def _hollow_maker(node: fx.Node) -> Callable[[Sizes], torch.Tensor]:
    if not is_fixed(spec := tensor_spec(node)):
        return lambda sizes: hollow(at_sizes(spec, sizes))
    tensor = hollow(spec)
    return lambda sizes: tensor


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *tracked: torch.Tensor) -> Any:
        ctx.node, ctx.call, ctx.histories, ctx.numbers, saved, results = state
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        node, call = ctx.node, ctx.call
        saved = ctx.numbers + list(ctx.saved_tensors) if node.saves_tensors else list(ctx.numbers)
        ctx.maybe_clear_saved_tensors()
        if is_intercepted() or not all(map(_is_plain, tangents)):
            return None, *node.backward_in_pytorch(call, ctx.histories, tangents)
        if torch.is_grad_enabled():
            wanted = [_torch.is_gradient_wanted(following) for following, _ in ctx.next_functions]
            found = node.higher(call, call.sizes, ctx.histories, tangents, wanted)
            return None, *(node.backward_in_pytorch(call, ctx.histories, tangents) if found is None else found)
        if node.saves_tensors and not _torch.backward_keeps_graph():
            ctx.call = None  # the last node to let go of it frees the inputs
        relay, sizes = call.relay, call.sizes
        del call
        return None, *node.backward(saved, tangents, relay, sizes)


# The guards rule out `torch.func`, for whose sake `Compiled.apply` looks at every argument.
_apply: Any = super(torch.autograd.Function, Compiled).apply


def _is_plain(tangent: torch.Tensor | None) -> bool:
    return tangent is None or (is_ordinary(tangent) and _torch.has_storage(tangent))
