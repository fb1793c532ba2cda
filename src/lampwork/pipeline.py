"""Every stage from a graph in normal form to a program that runs, in order."""

from __future__ import annotations

import logging

from torch import fx

from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target, host_target
from lampwork.ir.graph import Graph
from lampwork.ir.kernel_printer import format_kernel
from lampwork.ir.printer import format_graph
from lampwork.ir.signature import signature
from lampwork.ir.verifier import verify
from lampwork.partition import Block, partition
from lampwork.passes import optimise
from lampwork.program import Program, assemble
from lampwork.runtime.arena import idle_arenas
from lampwork.runtime.cache import DiskCache
from lampwork.runtime.code_store import digest, load_kernels
from lampwork.runtime.native import NativeProgram
from lampwork.runtime.plan import Plan, make_plan
from lampwork.schedule.kernels import Launch
from lampwork.schedule.scheduler import schedule
from lampwork.settings import Settings

_graph_log, _kernel_log = logging.getLogger("lampwork.graph"), logging.getLogger("lampwork.kernels")


def compile_graph(graph: fx.GraphModule, settings: Settings, *, check_inputs: bool) -> Program:
    """With `check_inputs`, each call makes sure that its tensors are as the graph says; otherwise guards must."""
    target = host_target(settings.target)
    _graph_log.info("Captured %s", graph.graph)
    steps = partition(graph.graph).steps  # lowers what it can to blocks of our IR, and leaves the rest to PyTorch
    blocks = {id(step): compile_block(step.graph, target) for step in steps if isinstance(step, Block)}
    return assemble(graph, steps, blocks, check_inputs=check_inputs)


def compile_block(graph: Graph, target: Target) -> NativeProgram:
    key = digest(signature(graph), target)
    watched = _graph_log.isEnabledFor(logging.INFO) or _kernel_log.isEnabledFor(logging.INFO)
    if not watched and (program := _from_cache(key, target)):
        return program

    graph = optimise(graph)
    verify(graph)
    steps = schedule(graph, target)  # fusion, layouts, loop orders and tiles
    # A kernel is named for what it does, so equal ones compile once.
    names = [
        "lampwork_kernel_" + digest(format_kernel(s.kernel), target) if isinstance(s, Launch) else None for s in steps
    ]
    launches = {name: step for name, step in zip(names, steps) if name and isinstance(step, Launch)}
    plan = make_plan(steps, names)  # the arena and the barriers
    if watched:
        _log(graph, launches, plan)

    def emit(name: str) -> Builder:
        from lampwork.codegen.cpu.functions import emit_kernel  # a start from the cache does without this import

        return emit_kernel(launches[name].kernel, name, target)

    functions = load_kernels(plan.kernels, target, emit)
    assert functions is not None
    DiskCache.default().put(key, plan.encode())
    return NativeProgram(plan, functions)


def release() -> None:
    """Frees the memory that programs keep between calls."""
    idle_arenas.clear()


def _from_cache(key: str, target: Target) -> NativeProgram | None:
    if (entry := DiskCache.default().get(key)) is None:
        return None
    plan = Plan.decode(entry)
    functions = load_kernels(plan.kernels, target, emit=None)
    return None if functions is None else NativeProgram(plan, functions)


def _log(graph: Graph, launches: dict[str, Launch], plan: Plan) -> None:
    _graph_log.info("Lowered to\n%s", format_graph(graph))
    for name, launch in launches.items():
        lines = ", ".join(dict.fromkeys(map(str, launch.origins))) or "unknown lines"
        _kernel_log.info("%d a call, from %s\n%s", plan.kernels.count(name), lines, format_kernel(launch.kernel, name))
