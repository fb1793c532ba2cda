"""A block while it is being filled."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from lampwork.graph.normal_form import TensorSpec, tensor_spec
from lampwork.ir.graph import Check, Graph, Input, Node, Output, Write
from lampwork.ir.origin import Origin
from lampwork.lowering import DTYPES, Value
from lampwork.lowering.value import constant
from lampwork.partition.emptiness import NEVER_EMPTY
from lampwork.partition.steps import Block
from lampwork.passes.dead_code import remove_dead_code


def stand_in(spec: TensorSpec) -> Value:
    """An input that has no position yet."""
    return Value(Node(Input(-1, spec.strides), (), spec.shape, DTYPES[spec.dtype]))


class OpenBlock:
    """Its inputs and outputs are settled last, when it is known which values later steps use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.unless_zero = NEVER_EMPTY
        self.operators: list[fx.Node] = []
        self.values: dict[fx.Node, Value] = {}
        self.checks: list[Check] = []
        self.writes: dict[fx.Node, Write] = {}
        self._nodes: dict[Node, None] = {}
        self._inputs: dict[fx.Node, Value] = {}
        self._exports: dict[fx.Node, None] = {}

    @property
    def inputs(self) -> set[fx.Node]:
        return set(self._inputs)

    def read(self, node: fx.Node) -> Value:
        """A value computed here, or else an input."""
        if node in self.values:
            return self.values[node]
        if node not in self._inputs:
            value = stand_in(tensor_spec(node))
            self._inputs[node] = constant(0, value.dtype, value.shape) if value.is_empty else value
        return self._inputs[node]

    def adopt(self, value: Value, origin: Origin | None) -> Node:
        """Takes in the nodes that a rule made for a value. Until then, a rule that gives up leaves no trace."""
        pending = [value.node]
        while pending:
            node = pending[-1]
            missing = [arg for arg in node.args if arg not in self._nodes]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._nodes:
                node.origin = origin
                self._nodes[node] = None
        return value.node

    def new_nodes(self, values: Iterable[Value]) -> list[Node]:
        """Those that adopting the values would take in."""
        found: dict[Node, None] = {}
        pending = [value.node for value in values]
        while pending:
            if (node := pending.pop()) not in self._nodes and node not in found:
                found[node] = None
                pending += node.args
        return list(found)

    def export(self, node: fx.Node) -> None:
        self._exports[node] = None

    def finish(self) -> Block | None:
        outputs = [Output(self.values[node].node, tensor_spec(node).strides) for node in self._exports]
        graph = remove_dead_code(Graph(list(self._nodes), outputs, self.checks, list(self.writes.values())))
        sources = {value.node: node for node, value in self._inputs.items()}
        inputs: list[fx.Node] = []
        for node in graph.nodes:
            if isinstance(node.op, Input):
                node.op = Input(len(inputs), node.op.strides)
                inputs.append(sources[node])
        if not graph.nodes:
            return None
        values = {node: value.node for node, value in (self._inputs | self.values).items()}
        exports, operators = tuple(self._exports), tuple(self.operators)
        return Block(graph, tuple(inputs), exports, self.device, operators, values, self.unless_zero)
