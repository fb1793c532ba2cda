"""Makes a view of a view one view, and removes views and casts that change nothing."""

from __future__ import annotations

from functools import lru_cache

from lampwork.ir.graph import Cast, Graph, Node, Shape, View, axes_of
from lampwork.ir.index import Axis, Index, Variable, substitute
from lampwork.passes.rewriting import rewrite


def compose_views(graph: Graph) -> Graph:
    return rewrite(graph, _simplest)


def _simplest(node: Node) -> Node:
    if isinstance(node.op, View):
        return simplest_view(node)
    return _simplest_cast(node) if isinstance(node.op, Cast) else node


def simplest_view(node: Node) -> Node:
    assert isinstance(node.op, View)
    [source], subscripts = node.args, node.op.subscripts
    if isinstance(source.op, View):
        subscripts = read_through(source.op.subscripts, source.shape, subscripts)
        [source] = source.args
        node = Node(View(subscripts), (source,), node.shape, node.dtype, node.origin)
    return source if node.shape == source.shape and subscripts == axes_of(node.shape) else node


@lru_cache(maxsize=4096)
def read_through(formulas: Shape, shape: Shape, subscripts: Shape) -> Shape:
    """Formulas over the axes of `shape`, at the element that the subscripts pick."""
    values: dict[Variable, Index] = {
        axis: subscript for axis, subscript in zip(axes_of(shape), subscripts) if isinstance(axis, Axis)
    }
    return tuple(substitute(formula, values) for formula in formulas)


def _simplest_cast(node: Node) -> Node:
    [source] = node.args
    if source.dtype is node.dtype:
        return source
    if isinstance(source.op, Cast):
        # Only a trip through a wider type of the same kind is exact: one through a narrower type rounds or wraps.
        [original] = source.args
        widened = source.dtype.size > original.dtype.size and source.dtype.is_float == original.dtype.is_float
        if widened and original.dtype is node.dtype:
            return original
    return node
