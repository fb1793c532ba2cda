"""A recorded call that needs gradients, as one node of the user's autograd graph."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lampwork.autodiff.halves import Halves, cut
from lampwork.autodiff.kept import KeptCall
from lampwork.autodiff.nodes import ancestors, aten, is_random, is_view, operand_of
from lampwork.autodiff.replay import evaluate, gradients_of, record_joint, run_node
from lampwork.autodiff.stages import Program
from lampwork.autodiff.unused import without_absent_tangents
from lampwork.autodiff.watched import Watched
from lampwork.capture.recorder import is_ordinary
from lampwork.capture.tensor_guards import is_intercepted
from lampwork.capture.trace import Graph, Unsupported
from lampwork.drawing import without_drawing
from lampwork.errors import CheckFailed
from lampwork.normal_form import TensorSpec
from lampwork.settings import Budget

Backward = Callable[[list[Any]], list[Any]]  # empties the list that it is given


class TrainingProgram:
    """Calls like the graph's program, and its results carry a compiled backward pass.

    The node gives only tensors that own their memory. A result that is a view is made from those afterwards, by
    PyTorch, so that autograd knows it for one and it can be written in place.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[torch.Tensor],
        tracked_outputs: Sequence[bool],
        written: frozenset[int],
        budget: Budget,
        compile_forward: Callable[[Halves], Program | None],
        compile_backward: Callable[[Graph], Backward],
    ) -> None:
        """`tracked_outputs` says which of the graph's outputs required grad in eager."""
        self.graph, self.written, self._compile_backward = graph, written, compile_backward
        self.is_random = any(map(is_random, graph.graph.nodes))
        output: Any = graph.graph.output_node()
        self._outputs: list[fx.Node] = list(output.args[0])
        self._inputs = list(graph.graph.find_nodes(op="placeholder"))
        outside = sorted(ancestors(self._outputs, operands=lambda node: node.all_input_nodes * _is_aliasing(node)))
        self._views = list(filter(_is_aliasing, outside))
        self._passed = [(at, node) for at, node in enumerate(self._inputs) if node in outside]
        self.results = [node for node in outside if not _is_aliasing(node) and node.op != "placeholder"]

        joint, has_tangent = record_joint(graph, inputs, self.results, written)
        self._confirm_tracking(inputs, has_tangent, tracked_outputs)
        self.with_tangent = [at for at, has in enumerate(has_tangent) if has]
        self.without_tangent = [at for at, has in enumerate(has_tangent) if not has]
        self.with_gradient = [at for at, gradient in enumerate(joint.gradients) if gradient is not None]
        self._tangent_specs = [node.meta["spec"] for node in joint.tangents]
        self.inner = self._inner_outputs([node for node, tracked in zip(self._outputs, tracked_outputs) if tracked])

        halves = cut(joint, budget)
        self.saved_bytes = halves.saved_bytes
        self.forward = compile_forward(halves) or halves.forward.to_module()
        self._backward = halves.backward
        self._backwards: dict[tuple[bool, ...], Backward] = {}  # by which tangents are present

    def _inner_outputs(self, outputs: list[fx.Node]) -> dict[fx.Node, list[int]]:
        """Those that results are computed from, each with the positions of those results' tangents."""
        inner = collections.defaultdict(list)
        candidates = [node for node in dict.fromkeys(outputs) if _owner(node).op != "placeholder"]
        for position, at in enumerate(self.with_tangent):
            sources = ancestors(self.results[at].all_input_nodes)
            for node in filter(sources.__contains__, candidates):
                inner[node].append(position)
        return dict(inner)

    def _confirm_tracking(self, inputs: Sequence[Any], has_tangent: list[bool], expected: Sequence[bool]) -> None:
        tracked = dict(zip(self.results, has_tangent)) | {node: inputs[at].requires_grad for at, node in self._passed}
        for view in self._views:
            tracked[view] = tracked[operand_of(view)] and not view.meta.get("untracked")
        if [tracked[node] for node in self._outputs] != list(expected):
            raise Unsupported("its results require grad otherwise than its operators say")

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if torch.autograd.forward_ad._current_level >= 0:
            raise CheckFailed(None)  # an input may carry a forward-mode tangent
        call = _Call(self, inputs)
        try:
            results = Compiled.apply(call, inputs, *[inputs[at] for at in self.with_gradient])
        except Exception:
            if call.random_state is not None:
                call.random_state.restore()  # the call will be made again
            raise
        values = dict(zip(self.results, results)) | {node: inputs[at] for at, node in self._passed}
        for view in self._views:
            values[view] = run_node(view, values.__getitem__)
        call.watched = {node: Watched(values[node]) for node in self.inner}
        return [values[node] for node in self._outputs]

    def backward(self, saved: list[Any], tangents: list[torch.Tensor | None]) -> list[Any]:
        """Empties `saved`."""
        present = tuple([tangent is not None for tangent in tangents])
        if (program := self._backwards.get(present)) is None:
            graph = without_absent_tangents(self._backward, present)
            program = self._backwards[present] = self._compile_backward(graph)
        saved += map(_laid_out, tangents, self._tangent_specs)
        with torch._C._DisableAutocast():
            gradients = program(saved)
        return [gradients[at] for at in self.with_gradient]


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, inputs: tuple[torch.Tensor, ...], *tracked: torch.Tensor) -> Any:
        program = call.program
        outputs = program.forward(*inputs)
        results, saved = outputs[: len(program.results)], outputs[len(program.results) :]
        ctx.call, ctx.saves = call, bool(saved)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*[results[at] for at in program.without_tangent])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: torch.Tensor | None) -> Any:
        call: _Call = ctx.call
        saved = list(ctx.saved_tensors) if ctx.saves else []
        ctx.maybe_clear_saved_tensors()
        tangents = [of_results[at] for at in call.program.with_tangent]
        is_watched = any(
            watched.is_asked_for() and any(tangents[position] is not None for position in call.program.inner[node])
            for node, watched in call.watched.items()
        )
        if not (is_watched or torch.is_grad_enabled() or is_intercepted()) and all(map(_is_plain, tangents)):
            if ctx.saves:
                call.release()
            return None, None, *call.program.backward(saved, tangents)
        return None, None, *call.backward_in_pytorch(tangents)


class _Call(KeptCall):
    def __init__(self, program: TrainingProgram, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(inputs, program.written, program.is_random)
        self.program = program
        self.watched: dict[fx.Node, Watched] = {}

    def backward_in_pytorch(self, tangents: list[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        program, inputs = self.program, self.inputs()
        given = {program.results[at]: t for at, t in zip(program.with_tangent, tangents) if t is not None}
        if not given:
            return [None] * len(program.with_gradient)

        def seen(node: fx.Node, value: Any) -> Any:
            watched = self.watched.get(node)
            return value if watched is None else watched.twin(value, is_also_used_outside=_owner(node) in given)

        with without_drawing(self.random_state):
            results = evaluate(program.graph, inputs, list(given), seen)
        tracked = [inputs[at] for at in program.with_gradient]
        return gradients_of(results, list(given.values()), tracked, again=torch.is_grad_enabled())


def _is_aliasing(node: fx.Node) -> bool:
    """Whether autograd knows the node's value as a view."""
    return is_view(node) and node.target is not aten._unsafe_view.default


def _owner(node: fx.Node) -> fx.Node:
    while _is_aliasing(node):
        node = operand_of(node)
    return node


def _is_plain(tangent: torch.Tensor | None) -> bool:
    return tangent is None or (is_ordinary(tangent) and torch._C._has_storage(tangent))


def _laid_out(tangent: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor | None:
    if tangent is None or tangent.stride() == spec.strides:
        return tangent
    layout: Any = spec.shape, spec.strides
    return tangent.new_empty_strided(*layout).copy_(tangent)
