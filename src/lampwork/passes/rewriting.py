"""The walk that the passes share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lampwork.ir.graph import Check, Graph, Node, Output, Write


def rewrite(graph: Graph, replace: Callable[[Node], Node]) -> Graph:
    """Rebuilds the graph in order, showing `replace` each node with its operands already replaced.

    `replace` returns the node itself, an earlier node, or one new node whose operands are earlier nodes.
    """
    return _rebuilt(graph, graph.nodes, replace, {})


def _rebuilt(graph: Graph, order: list[Node], replace: Callable[[Node], Node], given: Mapping[Node, Node]) -> Graph:
    replaced: dict[Node, Node] = {}
    nodes: dict[Node, None] = {}
    for old in order:
        if old in given:
            replaced[old] = replaced.get(given[old], given[old])
            continue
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


def substitute_nodes(graph: Graph, replacements: Mapping[Node, Node]) -> Graph:
    """Each replacement is built from new nodes, and from old ones that come before the node that it replaces."""
    nodes: dict[Node, None] = {}

    def add(node: Node) -> None:
        for arg in node.args:
            if arg not in nodes:
                add(arg)
        nodes[node] = None

    for node in graph.nodes:
        if node in replacements:
            add(replacements[node])
        nodes[node] = None
    return _rebuilt(graph, list(nodes), lambda node: node, replacements)
