"""Slices a gather's source to the range that its positions can reach, so that narrowing computes no more of it.

Attention by relative position scores every distance in its table, and a short text then gathers only the near ones.
"""

from __future__ import annotations

from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Cast, Fill, Gather, Graph, Iota, Map, Node, View, axes_of
from lampwork.ir.index import bounds_of
from lampwork.passes.rewriting import substitute_nodes
from lampwork.passes.selections import is_worth_selecting

# Up to these, a type holds every whole number, so arithmetic on them is exact.
_EXACT_UP_TO = {DType.float64: 1 << 53, DType.float32: 1 << 24, DType.float16: 1 << 11, DType.bfloat16: 1 << 8}


class Range(NamedTuple):
    """Every element is a whole number from `least` to `most`."""

    least: int
    most: int


def slice_sources_of_gathers(graph: Graph) -> Graph:
    gathers = [node for node in graph.nodes if isinstance(node.op, Gather) and node.args[0].args]
    if not gathers:
        return graph
    ranges: dict[Node, Range | None] = {}
    for node in graph.nodes:
        ranges[node] = _held(_range_of(node, [ranges[arg] for arg in node.args]), node.dtype)
    sliced = {node: new for node in gathers if (new := _sliced(node, ranges))}
    return substitute_nodes(graph, sliced) if sliced else graph


def _held(found: Range | None, dtype: DType) -> Range | None:
    """The range, unless the type would wrap or round it. Of an integer, its type's limits are known at least."""
    if dtype.is_float:
        return found if found and max(-found.least, found.most) <= _EXACT_UP_TO[dtype] else None
    limits = Range(int(dtype.lowest), int(dtype.highest))
    return found if found and limits.least <= found.least and found.most <= limits.most else limits


def _range_of(node: Node, operands: list[Range | None]) -> Range | None:
    known = [operand for operand in operands if operand]
    match node.op:
        case Fill(value) if not node.dtype.is_float:
            return Range(int(value), int(value))
        case Iota(index):
            least, most = bounds_of(index)
            return None if least is None or most is None else Range(least, most)
        case View() | Cast() | Gather():
            return operands[0]
        case Map(name) if len(known) == len(operands):
            return _of_arithmetic(name, known)
    return None


def _of_arithmetic(name: str, operands: list[Range]) -> Range | None:
    match name, operands:
        case "neg", [a]:
            return Range(-a.most, -a.least)
        case "abs", [a]:
            return Range(max(a.least, -a.most, 0), max(-a.least, a.most))
        case "add", [a, b]:
            return Range(a.least + b.least, a.most + b.most)
        case "sub", [a, b]:
            return Range(a.least - b.most, a.most - b.least)
        case "mul", [a, b]:
            products = [x * y for x in a for y in b]
            return Range(min(products), max(products))
        case "maximum", [a, b]:
            return Range(max(a.least, b.least), max(a.most, b.most))
        case "minimum", [a, b]:
            return Range(min(a.least, b.least), min(a.most, b.most))
        case "where", [_, a, b]:
            return Range(min(a.least, b.least), max(a.most, b.most))
    return None


def _sliced(gather: Node, ranges: dict[Node, Range | None]) -> Node | None:
    assert isinstance(gather.op, Gather)
    source, *positions = gather.args
    gathered = [dim for dim, subscript in enumerate(gather.op.subscripts) if subscript is None]
    shape, starts = list(source.shape), [0] * len(source.shape)
    for number, (dim, places) in enumerate(zip(gathered, positions)):
        size, reach = shape[dim], ranges[places]
        if not (isinstance(size, int) and reach and reach.least >= 0 and reach.most < size):
            continue
        if is_worth_selecting(count := reach.most + 1 - reach.least, size):
            shape[dim], starts[dim] = count, reach.least
            positions[number] = _less(places, reach.least)
    if tuple(shape) == source.shape:
        return None
    subscripts = tuple([axis + start for axis, start in zip(axes_of(tuple(shape)), starts)])
    part = Node(View(subscripts), (source,), tuple(shape), source.dtype, gather.origin)
    return Node(gather.op, (part, *positions), gather.shape, gather.dtype, gather.origin)


def _less(places: Node, start: int) -> Node:
    if isinstance(places.op, View):  # which stays last, so that narrowing sees how few positions it broadcasts
        return Node(places.op, (_less(places.args[0], start),), places.shape, places.dtype, places.origin)
    offset = Node(Fill(start), (), places.shape, places.dtype, places.origin)
    return Node(Map("sub"), (places, offset), places.shape, places.dtype, places.origin)
