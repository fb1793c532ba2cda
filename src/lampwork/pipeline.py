"""Every stage from a graph in normal form to a program that runs, in order. `blocks.py` has those of a CPU block."""

from __future__ import annotations

import logging

from torch import fx

from lampwork.blocks import compile_block
from lampwork.codegen.cpu.target import host_target
from lampwork.partition import Block, partition
from lampwork.program import Program, assemble
from lampwork.runtime.arena import idle_arenas
from lampwork.settings import Settings
from lampwork.stopwatch import Stopwatch


def compile_graph(graph: fx.GraphModule, settings: Settings, *, check_inputs: bool) -> Program:
    """With `check_inputs`, each call makes sure that its tensors are as the graph says; otherwise guards must."""
    target, watch = host_target(settings.target), Stopwatch()
    logging.getLogger("lampwork.graph").info("Captured %s", graph.graph)
    with watch("lowering"):
        steps = partition(graph.graph).steps  # lowers what it can to blocks of our IR, and leaves the rest to PyTorch
    blocks = {id(step): compile_block(step.graph, target, watch) for step in steps if isinstance(step, Block)}
    return assemble(graph, steps, blocks, watch.seconds, check_inputs=check_inputs)


def release() -> None:
    """Frees the memory that programs keep between calls."""
    idle_arenas.clear()
