"""Prints a tensor graph as Python, the same way on every run."""

from __future__ import annotations

import dataclasses

from lampwork.ir.graph import Graph, Map, Node


def format_graph(graph: Graph) -> str:
    names = {node: f"t{number}" for number, node in enumerate(graph.nodes)}
    lines = [_format_node(node, names) for node in graph.nodes]
    lines += [f"check({names[check.holds]}, label={check.label})" for check in graph.checks]
    lines += [f"write({names[write.target]}, {names[write.value]})" for write in graph.writes]
    outputs = [f"output({names[output.value]}, strides={list(output.strides)})" for output in graph.outputs]
    lines.append(f"return [{', '.join(outputs)}]")
    return "def graph():\n" + "".join(f"    {line}\n" for line in lines)


def _format_node(node: Node, names: dict[Node, str]) -> str:
    op = node.op
    operands = [names[arg] for arg in node.args]
    if isinstance(op, Map):
        function = f"{op.name}_" if op.name in ("and", "or", "not") else op.name
    else:
        function = type(op).__name__.lower()
        for field in dataclasses.fields(op):
            value = getattr(op, field.name)
            operands.append(f"{field.name}={list(value) if isinstance(value, tuple) else value!r}")
    comment = f"  # {node.origin}" if node.origin else ""
    return f"{names[node]}: {node.dtype}{list(node.shape) or ''} = {function}({', '.join(operands)}){comment}"
