"""A graph in normal form, cut into blocks that we compile and calls that PyTorch runs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from lampwork.ir.graph import Graph


@dataclass(frozen=True, slots=True)
class Block:
    """`inputs[i]` is the tensor for the graph's `Input` at position i, and `outputs[i]` is given by its i-th output."""

    graph: Graph
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]


@dataclass(frozen=True, slots=True)
class TorchCall:
    """A node that runs as it stands. `computes` is False for one that only makes a view or picks from a tuple."""

    node: fx.Node
    computes: bool


@dataclass(frozen=True, slots=True)
class Partition:
    """The steps, in an order in which they can run.

    Every node that a step or the graph's output uses is a placeholder, a constant, the result of an earlier step, or
    has a size for its spec. No step is needed for that last kind: a size is computed from the symbols in it.
    """

    steps: tuple[Block | TorchCall, ...]
