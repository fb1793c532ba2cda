"""Drops the checks that cannot fail: those folded to true, and repeats of an earlier one."""

from __future__ import annotations

from lampwork.ir.graph import Check, Fill, Graph, Node


def drop_proven_checks(graph: Graph) -> Graph:
    first: dict[Node, Check] = {}
    for check in graph.checks:
        if check.holds.op != Fill(True):
            first.setdefault(check.holds, check)
    return Graph(graph.nodes[:], graph.outputs[:], list(first.values()), graph.writes[:])
