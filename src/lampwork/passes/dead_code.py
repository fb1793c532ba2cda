"""Removes the nodes that no output, check or write depends on."""

from __future__ import annotations

from lampwork.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    live = {output.value for output in graph.outputs} | {check.holds for check in graph.checks}
    for write in graph.writes:
        live.update((write.target, write.value))
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.args)
    return Graph([node for node in graph.nodes if node in live], graph.outputs[:], graph.checks[:], graph.writes[:])
