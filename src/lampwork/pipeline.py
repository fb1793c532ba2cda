"""Every stage from a graph in normal form to a program that runs, in order. `blocks.py` has those of a CPU block."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lampwork.blocks import compile_block
from lampwork.codegen.cpu.target import host_target
from lampwork.normal_form import TensorSpec
from lampwork.partition import Block, Policy, partition
from lampwork.program import Executable, Program, assemble
from lampwork.runtime.arena import idle_arenas
from lampwork.runtime.native import NativeProgram
from lampwork.settings import TRITON, Settings
from lampwork.stopwatch import Stopwatch


def compile_graph(
    graph: fx.GraphModule, settings: Settings, *, check_inputs: bool, weights: Mapping[int, torch.Tensor] | None = None
) -> Program:
    """With `check_inputs`, each call makes sure that its tensors are as the graph says; otherwise guards must."""
    watch = Stopwatch()
    logging.getLogger("lampwork.graph").info("Captured %s", graph.graph)
    with watch("lowering"):
        # Lowers what it can to blocks of our IR, and leaves the rest to PyTorch.
        steps = partition(graph.graph, _policy(settings)).steps
    blocks = _compile_blocks([step for step in steps if isinstance(step, Block)], settings, watch)
    program = assemble(graph, steps, blocks, watch.seconds, check_inputs=check_inputs)
    specs = [node.meta.get("spec") for node in graph.graph.nodes]
    if any(isinstance(spec, TensorSpec) and _is_for_gpu(spec.device, settings) for spec in specs):
        program = _gpu().finish(program, settings)
    return program


def _is_for_gpu(device: torch.device, settings: Settings) -> bool:
    return device.type not in ("cpu", "meta") or (settings.target == TRITON and device.type == "cpu")


def _gpu() -> Any:
    from lampwork import gpu

    return gpu


def _policy(settings: Settings) -> Policy:
    return Policy(
        refuses=lambda node, device: _gpu().declines(node) if _is_for_gpu(device, settings) else None,
        serves=lambda device: _gpu().serves(device) if _is_for_gpu(device, settings) else device.type == "cpu",
    )


def _compile_blocks(
    blocks: Sequence[Block], settings: Settings, watch: Stopwatch
) -> dict[int, NativeProgram | Executable]:
    compiled: dict[int, NativeProgram | Executable] = {}
    if for_gpu := [block for block in blocks if _is_for_gpu(block.device, settings)]:
        compiled.update(zip(map(id, for_gpu), _gpu().compile_blocks(for_gpu, settings, watch)))
    for block in blocks:
        if id(block) not in compiled:
            compiled[id(block)] = compile_block(block.graph, host_target(settings.cpu_target), watch)
    return compiled


def release() -> None:
    """Frees the memory that programs keep between calls."""
    idle_arenas.clear()
