"""A minimum cut, by Dinic's maximum flow."""

from __future__ import annotations

from collections.abc import Iterable

SOURCE, SINK = 0, 1
UNLIMITED = 1 << 200


def source_side(vertex_count: int, edges: Iterable[tuple[int, int, int]]) -> list[bool]:
    """For each vertex, whether it is on the source's side of the minimum cut that keeps that side smallest.

    An edge is its tail, its head and its capacity.
    """
    leaving: list[list[int]] = [[] for _ in range(vertex_count)]
    heads: list[int] = []
    room: list[int] = []  # edge `e ^ 1` is the reverse of edge `e`
    for tail, head, capacity in edges:
        leaving[tail].append(len(heads))
        leaving[head].append(len(heads) + 1)
        heads += (head, tail)
        room += (capacity, 0)
    while (levels := _levels(leaving, heads, room))[SINK] >= 0:
        _saturate(leaving, heads, room, levels)
    return [level >= 0 for level in levels]


def _levels(leaving: list[list[int]], heads: list[int], room: list[int]) -> list[int]:
    """Each vertex's distance from the source over edges with room, or -1."""
    levels = [-1] * len(leaving)
    levels[SOURCE] = 0
    queue = [SOURCE]
    for vertex in queue:
        for edge in leaving[vertex]:
            if room[edge] and levels[heads[edge]] < 0:
                levels[heads[edge]] = levels[vertex] + 1
                queue.append(heads[edge])
    return levels


def _saturate(leaving: list[list[int]], heads: list[int], room: list[int], levels: list[int]) -> None:
    """Fills every shortest path."""
    untried = [list(edges) for edges in leaving]
    path: list[int] = []
    while True:
        vertex = heads[path[-1]] if path else SOURCE
        if vertex == SINK:
            amount = min(room[edge] for edge in path)
            for edge in path:
                room[edge] -= amount
                room[edge ^ 1] += amount
            path.clear()
            continue
        edges = untried[vertex]
        while edges and not (room[edges[-1]] and levels[heads[edges[-1]]] == levels[vertex] + 1):
            edges.pop()
        if edges:
            path.append(edges[-1])
        elif path:
            untried[heads[path.pop() ^ 1]].pop()
        else:
            return
