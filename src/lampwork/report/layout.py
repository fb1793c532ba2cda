"""Places boxes in layers from top to bottom, and routes the edges between them."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Point = tuple[float, float]
_BOX_GAP, _EDGE_GAP = 18.0, 9.0
_SORTING_SWEEPS, _SETTLING_SWEEPS = 4, 6
_LONGEST_ROUTED = 48  # in layers. A longer edge goes straight, or a large graph's edges would take quadratic time.


class Edge(NamedTuple):
    """From the bottom of one box to the top of another, each at an offset from the box's middle."""

    source: int
    target: int
    source_offset: float = 0.0
    target_offset: float = 0.0


@dataclass(slots=True)
class Layout:
    width: float
    height: float
    corners: list[Point]  # the top left of each box
    routes: list[list[Point]]  # for each edge, points at each of which it runs vertically


@dataclass(slots=True, eq=False)
class _Cell:
    """A box, or the place where edges pass through a layer."""

    width: float
    x: float = 0.0  # of its middle
    # Each neighbour, with how far from that one's middle our own should be for the edge to be straight.
    above: list[tuple[_Cell, float]] = field(default_factory=list)
    below: list[tuple[_Cell, float]] = field(default_factory=list)


def lay_out(
    sizes: Sequence[Point], edges: Sequence[Edge], gap: float, top: Collection[int] = (), bottom: Collection[int] = ()
) -> Layout:
    """`gap` is between layers. The boxes in `top` and `bottom` get the first and the last layer to themselves."""
    ranks = _ranks(len(sizes), edges, top, bottom)
    layers: list[list[_Cell]] = [[] for _ in range(max(ranks, default=0) + 1)]
    cells = [_Cell(width) for width, _ in sizes]
    for cell, rank in zip(cells, ranks):
        layers[rank].append(cell)
    passages = _thread(edges, cells, ranks, layers)
    _spread(layers)

    left = min((cell.x - cell.width / 2 for layer in layers for cell in layer), default=0.0)
    right = max((cell.x + cell.width / 2 for layer in layers for cell in layer), default=0.0)
    heights = [0.0] * len(layers)
    for (_, height), rank in zip(sizes, ranks):
        heights[rank] = max(heights[rank], height)
    # Where edges move far sideways they need more room.
    shifts = [max((abs(c.x + d - cell.x) for cell in layer for c, d in cell.below), default=0.0) for layer in layers]
    gaps = [gap + min(shift / 12, gap) for shift in shifts]
    tops = list(itertools.accumulate((height + after for height, after in zip(heights, gaps)), initial=0.0))

    routes = []
    for edge, passed in zip(edges, passages):
        start, end = ranks[edge.source], ranks[edge.target]
        x = cells[edge.source].x + edge.source_offset - left
        route = [(x, tops[start] + sizes[edge.source][1]), (x, tops[start] + heights[start])]
        for rank, cell in passed:
            ends = [tops[rank], tops[rank] + heights[rank]]
            route += [(cell.x - left, y) for y in (ends if start < end else ends[::-1])]
        routes.append([*route, (cells[edge.target].x + edge.target_offset - left, tops[end])])
    corners = [(cell.x - cell.width / 2 - left, tops[rank]) for cell, rank in zip(cells, ranks)]
    return Layout(right - left, tops[-1] - gaps[-1], corners, routes)


def _ranks(count: int, edges: Sequence[Edge], top: Collection[int], bottom: Collection[int]) -> list[int]:
    sources: dict[int, set[int]] = {box: set() for box in range(count)}
    for edge in edges:
        sources[edge.target].add(edge.source)
    while True:
        try:
            order = list(graphlib.TopologicalSorter(sources).static_order())
            break
        except graphlib.CycleError as error:
            # Folding makes cycles, as when a module is called twice. The edge that goes furthest back gives way.
            source, target = max(itertools.pairwise(error.args[1]), key=lambda pair: pair[0] - pair[1])
            sources[target].remove(source)
    ranks, targets = [0] * count, {box: list[int]() for box in order}
    for box in order:
        ranks[box] = 0 if box in top else max((ranks[source] + 1 for source in sources[box]), default=bool(top))
        for source in sources[box]:
            targets[source].append(box)
    last = max((rank for box, rank in enumerate(ranks) if box not in bottom), default=0) + 1
    for box in bottom:
        ranks[box] = last
    # Then each sinks towards its users, unless that lengthens more edges than it shortens.
    for box in reversed(order):
        if box not in top and targets[box] and len(targets[box]) >= len(sources[box]):
            ranks[box] = min(ranks[target] for target in targets[box]) - 1
    used = {rank: number for number, rank in enumerate(sorted(set(ranks)))}
    return [used[rank] for rank in ranks]


def _thread(
    edges: Sequence[Edge], cells: list[_Cell], ranks: list[int], layers: list[list[_Cell]]
) -> list[list[tuple[int, _Cell]]]:
    """Gives each edge a cell in each layer that it passes. Edges from one place share theirs."""
    shared: dict[tuple[int, float, int], _Cell] = {}
    passages = []
    for edge in edges:
        start, end = ranks[edge.source], ranks[edge.target]
        between = range(start + 1, end) if start < end else range(start, end - 1, -1)
        passed, previous, offset = [], cells[edge.source], edge.source_offset
        for rank in between if len(between) <= _LONGEST_ROUTED else ():
            if (key := (edge.source, edge.source_offset, rank)) not in shared:
                shared[key] = _Cell(0.0)
                layers[rank].append(shared[key])
                _join(*((previous, shared[key], offset) if start < end else (shared[key], previous, -offset)))
            passed.append((rank, shared[key]))
            previous, offset = shared[key], 0.0
        if len(between) <= _LONGEST_ROUTED:
            _join(previous, cells[edge.target], offset - edge.target_offset)
        passages.append(passed)
    return passages


def _join(upper: _Cell, lower: _Cell, shift: float) -> None:
    upper.below.append((lower, -shift))
    lower.above.append((upper, shift))


def _spread(layers: list[list[_Cell]]) -> None:
    """Moves each cell towards its neighbours: at first past others, to undo crossings, then only up to them."""
    for layer in layers:
        _pack(layer, dict.fromkeys(layer, 0.0))
    for sweep in range(_SORTING_SWEEPS + _SETTLING_SWEEPS + 1):
        is_down, is_sorting = sweep % 2 == 0, sweep <= _SORTING_SWEEPS
        for layer in layers if is_down else reversed(layers):
            wanted = {}
            for cell in layer:
                near, far = (cell.above, cell.below) if is_down else (cell.below, cell.above)
                wanted[cell] = _pull(cell, near or far, is_sorting)
            if is_sorting:
                layer.sort(key=wanted.__getitem__)
            _pack(layer, wanted)


def _pull(cell: _Cell, neighbours: list[tuple[_Cell, float]], is_sorting: bool) -> float:
    if not is_sorting:  # boxes line up with boxes, and passing edges with themselves
        neighbours = [pair for pair in neighbours if bool(pair[0].width) == bool(cell.width)] or neighbours
    return sum(other.x + shift for other, shift in neighbours) / len(neighbours) if neighbours else cell.x


def _pack(layer: list[_Cell], wanted: dict[_Cell, float]) -> None:
    """The nearest places to those wanted, by least squares, that keep the order and the gaps."""
    offsets = [0.0]
    for left, right in itertools.pairwise(layer):
        gap = _BOX_GAP if left.width or right.width else _EDGE_GAP
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + gap)
    runs: list[tuple[float, float, int]] = []  # cells that touch: where they would start, their weight, their count
    for cell, offset in zip(layer, offsets):
        start, weight, count = wanted[cell] - offset, 8.0 if cell.width else 1.0, 1
        while runs and runs[-1][0] > start:
            other, heavy, many = runs.pop()
            start, weight, count = (start * weight + other * heavy) / (weight + heavy), weight + heavy, count + many
        runs.append((start, weight, count))
    starts = [start for start, _, count in runs for _ in range(count)]
    for cell, start, offset in zip(layer, starts, offsets):
        cell.x = start + offset
