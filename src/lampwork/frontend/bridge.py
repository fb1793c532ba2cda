"""From a Dynamo graph, through AOTAutograd, to our compiler. Dynamo's private parts are used only here."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from lampwork import logs
from lampwork.capture.overlap import written_input_overlaps
from lampwork.errors import CheckFailed
from lampwork.frontend.building import build_program
from lampwork.frontend.specs import annotate
from lampwork.frontend.version import Version
from lampwork.ir.index import estimate, product
from lampwork.normal_form import TensorSpec
from lampwork.settings import Settings

Runner = Callable[..., Any]
_autocast_is_on = torch._C._is_any_autocast_enabled


def compile_dynamo_graph(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Settings, version: Version, fullgraph: bool
) -> Runner:
    guard_empty_hooks()
    stages = _Stages(settings, version, fullgraph)
    lower = aot_autograd(
        fw_compiler=stages.forward,
        bw_compiler=stages.backward,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    # Without this, a random operator whose result is unused is dropped, and every later number differs from eager's.
    with inductor_config.patch(fallback_random=True):
        compiled: Runner = lower(module, example_inputs)
    written = stages.written_inputs
    if written and stages.input_count != len(example_inputs):
        # AOTAutograd merged aliased inputs, and no guard says that the next call's will be aliased the same way.
        version.reason += "; runs in PyTorch, as it writes to an input that aliases another"
        logs.graph_breaks.info(version.reason)
        return module.forward

    def run(*inputs: Any) -> Any:
        if written and written_input_overlaps(inputs, written):
            logs.graph_breaks.info("a call runs in PyTorch, as it writes to an input that overlaps another")
        else:
            try:
                return compiled(*inputs)
            except CheckFailed:
                pass  # outside this handler, so that eager's own error comes without ours as its context
        return module(*inputs)

    return run


def guard_empty_hooks() -> None:
    """Dynamo notes each empty table of hooks that it read, then by default leaves it unguarded. Guard them all."""
    context = TracingContext.try_get()
    skipped = getattr(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", None)
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if guard.create_fn is skipped:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def tracing_one_graph() -> bool:
    """Whether Dynamo, which is calling a back end now, was given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    with contextlib.suppress(AttributeError):
        return bool(InstructionTranslator.current_tx().one_graph)
    return False


class _Stages:
    """The compilers that AOTAutograd calls for the forward graph and, at the first backward pass, for that one."""

    def __init__(self, settings: Settings, version: Version, fullgraph: bool) -> None:
        self.settings, self.version, self.fullgraph = settings, version, fullgraph
        self.written_inputs: frozenset[int] = frozenset()
        self.input_count = 0

    def forward(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        self.input_count = len(metadata.input_info)
        self.written_inputs = frozenset(i for i, info in enumerate(metadata.input_info) if info.mutates_data)
        version = self.version
        program = self._compile(module)
        version.dynamic = any(isinstance(value, torch.SymInt) for value in example_inputs)
        version.saved_bytes = _bytes_of(module.graph.output_node().args[0][metadata.num_forward :])  # type: ignore[index]

        def run(inputs: list[Any]) -> Any:
            results = _run_without_autocast(program, inputs)
            version.calls += 1
            return results

        return _boxed(run)

    def backward(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        started = time.perf_counter()
        program = self._compile(module)
        self.version.compile_seconds += time.perf_counter() - started

        def run(inputs: list[Any]) -> Any:
            try:
                return _run_without_autocast(program, inputs)
            except CheckFailed:
                pass
            return _run_without_autocast(module, inputs)

        return _boxed(run)

    def _compile(self, module: torch.fx.GraphModule) -> Runner:
        annotate(module)
        # The compiler makes real constants, and this is called under the fake mode that traced the graph.
        with torch.utils._python_dispatch._disable_current_modes():
            program = build_program(module, self.settings, self.version, check_inputs=True, fullgraph=self.fullgraph)
        return program or module


def _run_without_autocast(program: Runner, inputs: list[Any]) -> list[Any]:
    """The graph already holds the casts that autocast made."""
    if _autocast_is_on():
        with torch._C._DisableAutocast():
            return list(program(*inputs))
    return list(program(*inputs))


def _boxed(run: Runner) -> Runner:
    """Marks a function as taking its inputs as one list, which is how AOTAutograd prefers to call."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _bytes_of(saved: Any) -> int:
    """The size of the saved tensors that the call computed: an input, or a view of one, costs nothing to keep."""
    roots = set()
    for node in saved:
        while isinstance(node, torch.fx.Node) and getattr(node.target, "is_view", False):
            node = node.args[0]
        roots.add(node)
    specs = [node.meta["spec"] for node in roots if isinstance(node, torch.fx.Node) and node.op != "placeholder"]
    return sum(estimate(product(spec.shape)) * spec.dtype.itemsize for spec in specs if isinstance(spec, TensorSpec))
