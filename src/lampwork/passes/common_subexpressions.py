"""Computes equal nodes once."""

from __future__ import annotations

from lampwork.ir.graph import Graph, Node
from lampwork.passes.rewriting import rewrite


def merge_common_subexpressions(graph: Graph) -> Graph:
    first: dict[object, Node] = {}
    return rewrite(graph, lambda node: first.setdefault((node.op, node.args, node.shape, node.dtype), node))
