"""A piece's backward pass under `create_graph=True`, which is a call that needs gradients like any other.

Its graph computes the piece again from the call's inputs, and goes on with the piece's derivatives. That graph has a
backward pass in turn, so every order is compiled.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from lampwork import logs
from lampwork.autodiff.saved_call import SavedCall
from lampwork.capture.gradients.pieces import Piece
from lampwork.capture.gradients.plan import GradientPlan
from lampwork.capture.gradients.replay import NeedsFixedSizes, record_gradients, tangent_spec
from lampwork.capture.gradients.settling import derivative_of
from lampwork.capture.gradients.sizes import Sizes, at_sizes, is_size, specialised, symbol_nodes
from lampwork.capture.symbolic.numbers import Fact, Numbers
from lampwork.capture.trace import Inexpressible
from lampwork.errors import CheckFailed
from lampwork.graph.nodes import ancestors, aten, call, copy_into, is_random, operand_of, placeholder
from lampwork.graph.normal_form import NormalForm, annotate, spec_of, tensor_spec
from lampwork.ir.index import dense_strides
from lampwork.program.rollback import without_random_draws

Program = Callable[..., Sequence[Any]]
Build = Callable[[NormalForm, GradientPlan], Program]

_MOST_VARIANTS = 8
_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


@dataclass(frozen=True, slots=True)
class _Variant:
    facts: Sequence[Fact]
    program: Program | None  # None where only PyTorch can make the pass
    has_gradient: Sequence[bool] = ()  # of each of the piece's reads
    takes_sizes: bool = False

    def serves(self, sizes: Sizes) -> bool:
        return all(_RELATIONS[fact.relation](at_sizes(fact.formula, sizes), 0) for fact in self.facts)


class HigherBackward:
    def __init__(self, graph: NormalForm, piece: Piece, build: Build) -> None:
        self._graph, self._piece, self._build = graph, piece, build
        self._variants: dict[Any, list[_Variant]] = {}

    def __call__(
        self,
        saved: SavedCall,
        sizes: Sizes,
        histories: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor | None],
        wanted: Sequence[bool],
    ) -> list[torch.Tensor | None] | None:
        """None if PyTorch must make this pass. `wanted` is said of each of the piece's reads."""
        inputs = [value for value in saved.inputs() if isinstance(value, torch.Tensor)]
        inputs += histories
        for node, tangent in zip(self._piece.gives, tangents):
            if tangent is not None:
                inputs.append(_laid_out(tangent, at_sizes(tangent_spec(tensor_spec(node), sizes), sizes).strides))
        present, tracked = tuple([t is not None for t in tangents]), tuple([t.requires_grad for t in inputs])
        variants = self._variants.setdefault((present, tuple(wanted), tracked), [])
        if (variant := next((variant for variant in variants if variant.serves(sizes)), None)) is None:
            if len(variants) >= _MOST_VARIANTS:
                return None
            variants.append(variant := self._compile(inputs, sizes, present, wanted))
        if variant.program is None:
            return None
        draws = contextlib.nullcontext() if saved.random_state is None else without_random_draws(saved.random_state)
        try:
            with draws:
                found = iter(variant.program(*inputs, *(sizes.values() if variant.takes_sizes else ())))
        except CheckFailed:
            return None
        return [next(found) if has_gradient else None for has_gradient in variant.has_gradient]

    def _compile(
        self, inputs: list[torch.Tensor], sizes: Sizes, present: Sequence[bool], wanted: Sequence[bool]
    ) -> _Variant:
        numbers = Numbers()
        numbers.values = dict(sizes)
        with contextlib.suppress(NeedsFixedSizes, CheckFailed, Inexpressible):
            graph, plan, found = self._record(self._forward(present, wanted, sizes), inputs, wanted, numbers)
            facts = [step for step in (*numbers.steps.values(), *numbers.late_steps) if isinstance(step, Fact)]
            if len(facts) == len(numbers.steps) + len(numbers.late_steps) and not numbers.replacements:
                return _Variant(facts, self._build(graph, plan), found, takes_sizes=True)
        facts = [Fact(symbol - value, "==") for symbol, value in sizes.items()]
        try:
            fixed = specialised(self._forward(present, wanted, sizes), sizes)
            graph, plan, found = self._record(fixed, inputs, wanted, Numbers())
        except (CheckFailed, Inexpressible) as error:
            logs.graph_breaks.info("a backward pass that creates a graph runs in PyTorch, as %s", error)
            return _Variant((), None)
        return _Variant(facts, self._build(graph, plan), found)

    def _forward(self, present: Sequence[bool], wanted: Sequence[bool], sizes: Sizes) -> NormalForm:
        """From the inputs, the histories of the values read and the tangents, to the results and what they read."""
        piece, source, graph = self._piece, self._graph.graph, fx.Graph()
        inputs = list(source.find_nodes(op="placeholder"))
        copies = {node: placeholder(graph, node) for node in inputs if not is_size(node)}
        histories = {node: placeholder(graph, node) for node in piece.reads if node.op != "placeholder"}
        for node, history in histories.items():
            spec = tensor_spec(node)
            history.meta = {}
            annotate(history, spec=replace(spec, strides=(0,) * len(spec.shape)))
        results = [node for node, is_present in zip(piece.gives, present) if is_present]
        for node in results:
            annotate(graph.placeholder(f"tangent_of_{node.name}"), spec=tangent_spec(tensor_spec(node), sizes))
        symbols = symbol_nodes(list(source.nodes))
        copies |= {symbols[symbol]: placeholder(graph, symbols[symbol]) for symbol in sizes}
        # Each draw must follow those before it, to be given the same numbers.
        needed = ancestors([*results, *histories], symbols.values())
        needed |= ancestors([node for node in source.nodes if is_random(node) and node < max(needed)], symbols.values())
        read = dict(copies)
        for node in sorted(_with_picks(needed).difference(copies)):
            # A derivative may read a result that the call doesn't, and the next derivative goes through that.
            if (operand_of(node) if node.target is operator.getitem else node) in piece.nodes:
                copies[node] = copy_into(graph, node, read)
                continue
            read[node] = copy = copy_into(graph, node, copies)
            annotate(copy, untracked=True, new_history=False, stored_in=None, keeps_history=False)
            if node in histories:
                read[node] = _grafted(copy, histories[node])
        sought = [read[node] for node, is_wanted in zip(piece.reads, wanted) if is_wanted]
        graph.output((tuple(map(read.__getitem__, results)), tuple(sought)))
        return NormalForm(graph, dict(self._graph.constants))

    def _record(
        self, graph: NormalForm, inputs: list[torch.Tensor], wanted: Sequence[bool], numbers: Numbers
    ) -> tuple[NormalForm, GradientPlan, list[bool]]:
        """Adds the derivatives to what `_forward` gave."""
        output: Any = graph.graph.output_node()
        results, sought = output.args[0]
        tangents = list(graph.graph.find_nodes(op="placeholder"))[len(inputs) - len(results) : len(inputs)]
        tracked = [tensor.requires_grad for tensor in inputs]
        pairs = [(result, tensor_spec(tangent)) for result, tangent in zip(results, tangents)]
        backward = record_gradients(graph, inputs, tracked, numbers, pairs, sought, again=True)
        if backward.recorder.tracer.float_inputs:
            raise NeedsFixedSizes
        graph.graph.erase_node(output)
        gradients = backward.splice(graph, {node: node for node in backward.saved}, tangents, {})
        output = graph.graph.output(tuple(filter(None, gradients)))
        used = _with_picks(ancestors([output, *filter(is_random, graph.graph.nodes)]))
        for node in reversed(graph.graph.nodes):
            if node not in used and node.op != "placeholder":
                graph.graph.erase_node(node)
        plan = GradientPlan(tracked)
        plan = replace(plan, derivative=derivative_of(graph, inputs, plan, frozenset(), numbers))
        found = iter(gradients)
        return graph, plan, [is_wanted and next(found) is not None for is_wanted in wanted]


def _with_picks(nodes: set[fx.Node]) -> set[fx.Node]:
    """A derivative may need a result of its operator that nothing else reads."""
    return nodes.union(*[node.users for node in nodes if type(spec_of(node)) is tuple])


def _grafted(value: fx.Node, history: fx.Node) -> fx.Node:
    """The value, with its gradient going to the history."""
    graph, spec = value.graph, tensor_spec(value)
    dense = replace(spec, strides=dense_strides(spec.shape))
    holder = call(graph, aten.clone.default, (history,), dense, history, memory_format=torch.contiguous_format)
    if spec != dense:
        holder = call(graph, aten.copy.default, (value, holder), spec, history)
    graft = call(graph, aten.copy.default, (holder, value), spec, history)
    annotate(graft, keeps_history=True)
    return graft


def _laid_out(tangent: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tangent if tangent.stride() == strides else tangent.new_empty_strided(tangent.shape, strides).copy_(tangent)
