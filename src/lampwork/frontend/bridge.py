"""From a Dynamo graph, through AOTAutograd, to our compiler. Dynamo's private parts are used only here."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from lampwork import logs
from lampwork.autodiff.stages import StagedProgram, raising_as_eager
from lampwork.capture.overlap import written_input_overlaps
from lampwork.capture.trace import Graph
from lampwork.errors import CheckFailed
from lampwork.frontend.aot_cut import cut_joint_module
from lampwork.frontend.building import build_program
from lampwork.frontend.specs import annotate
from lampwork.frontend.version import Version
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
        partition_fn=stages.cut,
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
        self.is_cut_by_us = False

    def cut(self, joint: torch.fx.GraphModule, inputs: Any, **keywords: Any) -> tuple[Any, Any]:
        made = cut_joint_module(joint, inputs, self.settings.parsed_budget(), **keywords)
        self.version.saved_bytes, self.is_cut_by_us = made.saved_bytes, made.is_ours
        return made.forward, made.backward

    def forward(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        self.input_count = len(metadata.input_info)
        self.written_inputs = frozenset(i for i, info in enumerate(metadata.input_info) if info.mutates_data)
        version = self.version
        annotate(module)
        program = self._compile(module, is_backward=False) or module
        version.dynamic = any(isinstance(value, torch.SymInt) for value in example_inputs)
        metadata.bw_donated_idxs = []  # we overwrite no saved tensor, so `retain_graph` stays possible

        def run(inputs: list[Any]) -> Any:
            results = list(_without_autocast(program, *inputs))
            version.calls += 1
            return results

        return _boxed(run)

    def backward(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        started = time.perf_counter()
        annotate(module)
        constants = {node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
        if self.is_cut_by_us:
            program: Runner = StagedProgram(Graph(module.graph, constants), self._compile_stage)
        else:
            program = functools.partial(_unboxed, self._compile_stage(module))
        self.version.compile_seconds += time.perf_counter() - started

        def run(inputs: list[Any]) -> Any:
            if torch.is_grad_enabled():  # AOTAutograd refuses in the other cases, and would here give no graph
                raise RuntimeError(
                    "create_graph=True doesn't work through a graph that Dynamo captured. Use lampwork.compile, and "
                    "if this is it, see with LAMPWORK_LOGS=graph_breaks why the call went to Dynamo."
                )
            return _without_autocast(program, inputs)

        return _boxed(run)

    def _compile_stage(self, graph: Any) -> Runner:
        return raising_as_eager(self._compile(graph, is_backward=True), graph)

    def _compile(self, graph: Any, *, is_backward: bool) -> Runner | None:
        # The compiler makes real constants, and this is called under the fake mode that traced the graph.
        with torch.utils._python_dispatch._disable_current_modes():
            return build_program(
                graph, self.settings, self.version, check_inputs=True, fullgraph=self.fullgraph, is_backward=is_backward
            )


def _unboxed(program: Runner, inputs: list[Any]) -> list[Any]:
    return list(program(*inputs))


def _without_autocast(function: Runner, *arguments: Any) -> Any:
    """The graph already holds the casts that autocast made."""
    if _autocast_is_on():
        with torch._C._DisableAutocast():
            return function(*arguments)
    return function(*arguments)


def _boxed(run: Runner) -> Runner:
    """Marks a function as taking its inputs as one list, which is how AOTAutograd prefers to call."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
