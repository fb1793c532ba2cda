"""The walk that the passes share."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.ir.graph import Check, Graph, Node, Output, Write


def rewrite(graph: Graph, replace: Callable[[Node], Node]) -> Graph:
    """Rebuilds the graph in order, showing `replace` each node with its operands already replaced.

    `replace` returns the node itself, an earlier node, or one new node whose operands are earlier nodes.
    """
    replaced: dict[Node, Node] = {}
    nodes: dict[Node, None] = {}
    for old in graph.nodes:
        node = old
        for arg in old.args:
            if arg in replaced:
                node = Node(old.op, tuple([replaced.get(a, a) for a in old.args]), old.shape, old.dtype, old.origin)
                break
        node = replace(node)
        nodes[node] = None
        if node is not old:
            replaced[old] = node
    return Graph(
        list(nodes),
        [Output(replaced.get(output.value, output.value), output.strides) for output in graph.outputs],
        [Check(replaced.get(check.holds, check.holds), check.label) for check in graph.checks],
        [Write(write.target, replaced.get(write.value, write.value)) for write in graph.writes],
    )
