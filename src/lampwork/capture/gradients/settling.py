"""Records the backward pass of a call with symbolic sizes, while the facts that it adds can still become guards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lampwork.capture.gradients.pieces import divide
from lampwork.capture.gradients.plan import Derivative, GradientPlan
from lampwork.capture.gradients.replay import NeedsFixedSizes, record_joint
from lampwork.capture.gradients.sizes import at_sizes
from lampwork.capture.symbolic.numbers import Numbers
from lampwork.capture.trace import Inexpressible, Underivable
from lampwork.errors import CheckFailed
from lampwork.graph.normal_form import NormalForm, annotate, spec_of
from lampwork.ir.index import Symbol

if TYPE_CHECKING:
    from lampwork.capture.recorder import Recorder

_BUCKET_BYTES = 25 << 20  # DistributedDataParallel's default


def derivative_of(
    graph: NormalForm,
    inputs: list[torch.Tensor],
    plan: GradientPlan,
    written: frozenset[int],
    numbers: Numbers | None = None,
    adopt_floats: Callable[[Any], dict[str, int]] = lambda floats: {},
) -> Derivative:
    """`inputs` are the tensors among the graph's."""
    tracked = plan.tracked_inputs + [False] * (len(inputs) - len(plan.tracked_inputs))
    output: Any = graph.graph.output_node()

    def nodes(positions: tuple[int | None, ...]) -> list[Any]:
        return [output.args[0][at] for at in positions if at is not None]

    links = [(nodes(c.arguments + c.saved), nodes(c.results)) for c in plan.functions]
    division = divide(graph.graph, tracked, links, _bucket_bytes())
    return record_joint(graph, inputs, tracked, division, written, numbers or Numbers(), adopt_floats)


def _bucket_bytes() -> int | None:
    """With other ranks, gradients should arrive in time for their all-reduce to overlap the rest of the pass."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return getattr(wrapper, "bucket_bytes_cap", None) or _BUCKET_BYTES


def settled(
    recorder: Recorder,
    make_graph: Callable[[list[Symbol]], NormalForm],
    inputs: list[torch.Tensor],
    plan: GradientPlan,
    written: frozenset[int],
) -> tuple[NormalForm | None, GradientPlan]:
    """No graph if no size is symbolic any more, as the derivative can then wait until the version is built.

    A derivative may pin a symbol or bring a new one. The graph's inputs then change, and it is made again.
    """
    tracer = recorder.tracer
    numbers = tracer.numbers

    def adopt(floats: dict[str, Any]) -> dict[str, int]:
        known = {name: len(inputs) + at for at, name in enumerate(tracer.float_inputs)}
        adopt_floats(recorder, floats)
        return {name: known[name] for name in floats if name in known}

    numbers.tighten([])  # or what has a size that depends on data, and is known not to be empty, would stay in PyTorch
    while len(numbers.replacements) < len(numbers.values):
        before = len(numbers.replacements), len(numbers.values), len(numbers.late_steps)
        graph = make_graph([symbol for symbol in numbers.given if symbol not in numbers.replacements])
        tensors = inputs + [tensor for _, tensor in tracer.float_inputs.values()]
        try:
            with contextlib.suppress(NeedsFixedSizes):
                derivative = derivative_of(graph, tensors, plan, written, numbers, adopt)
                if before == (len(numbers.replacements), len(numbers.values), len(numbers.late_steps)):
                    return graph, replace(plan, derivative=derivative)
        except (CheckFailed, Inexpressible) as error:
            if isinstance(error, Underivable):
                numbers.fixed_by_derivatives[error.place] = tuple(numbers.values.values())
            numbers.pin(*numbers.values)
            if before[0] == len(numbers.replacements):
                raise Inexpressible("its backward pass needs fixed sizes, and it has none") from None
    return None, plan


def give_bounds(graph: NormalForm, plan: GradientPlan, bounded: dict[Symbol, Symbol]) -> None:
    """Gives a settled call's symbols the lower bounds that are known only once its guards are made."""
    assert plan.derivative is not None
    if changes := {old: new for old, new in bounded.items() if old != new}:
        for node in (*graph.graph.nodes, *plan.derivative.joint.graph.nodes):
            if node.op != "output":
                annotate(node, spec=at_sizes(spec_of(node), changes))


def adopt_floats(recorder: Recorder, floats: dict[str, Any]) -> None:
    """Makes inputs of the symbolic floats that a backward pass uses."""
    for name, (number, tensor) in floats.items():
        if name not in recorder.tracer.float_inputs:
            recorder.tracer.float_inputs[name] = number, tensor
            recorder.add_input(tensor)
