"""Works out, while compiling, what depends only on constants and positions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from lampwork.ir.dtypes import DType, Scalar
from lampwork.ir.graph import Cast, Fill, Graph, Iota, Map, Node, Reduce, View
from lampwork.ir.index import Index, maximum, minimum, never_negative, terms_of
from lampwork.passes.rewriting import rewrite
from lampwork.passes.scalars import convert
from lampwork.passes.views import read_through

# Done in double precision and then rounded, each of these gives the correctly rounded float32 as well.
_ON_NUMBERS: dict[str, Callable[..., Scalar]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "xor"]},
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda value: not value if isinstance(value, bool) else ~value,
    "div": operator.truediv,
    "sqrt": math.sqrt,
}
_ON_INDICES: dict[str, Callable[..., Index]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg"]},
    "maximum": maximum,
    "minimum": minimum,
}
# Index formulas don't wrap as int64 does, so they take over only while they are far from its limits.
_LARGEST_COEFFICIENT = 1 << 24


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _folded)


def _folded(node: Node) -> Node:
    for arg in node.args:
        if isinstance(arg.op, Fill | Iota):
            break
    else:
        return node
    op, source = node.op, node.args[0]
    if isinstance(op, Map):
        return _of_numbers(node, op.name) or _of_identity(node, op.name) or _of_indices(node, op.name) or node
    if isinstance(source.op, Fill):
        if isinstance(op, View | Cast) or (isinstance(op, Reduce) and source.dtype is DType.bool):
            return _filled(node, source.op.value) or node
    elif isinstance(op, View) and isinstance(source.op, Iota):
        return _indexed(node, *read_through((source.op.index,), source.shape, op.subscripts)) or node
    return node


def _filled(node: Node, value: Scalar) -> Node | None:
    held = convert(value, node.dtype)
    return None if held is None else Node(Fill(held), (), node.shape, node.dtype, node.origin)


def _indexed(node: Node, index: Index) -> Node | None:
    if isinstance(index, int):
        return _filled(node, index)
    terms = terms_of(index)
    if len(terms) > 8 or any(len(atoms) > 2 or abs(n) > _LARGEST_COEFFICIENT for atoms, n in terms.items()):
        return None
    return Node(Iota(index), (), node.shape, node.dtype, node.origin) if len(index.key) < 400 else None


def _of_numbers(node: Node, name: str) -> Node | None:
    values: list[Any] = [arg.op.value for arg in node.args if isinstance(arg.op, Fill)]
    if name not in _ON_NUMBERS or len(values) < len(node.args):
        return None
    try:
        return _filled(node, _ON_NUMBERS[name](*values))
    except (ArithmeticError, ValueError):
        return None


def _of_identity(node: Node, name: str) -> Node | None:
    """Drops an operation that a constant operand makes pointless."""
    if name == "where":
        condition = node.args[0].op
        return node.args[1 if condition.value else 2] if isinstance(condition, Fill) else None
    if len(node.args) != 2:
        return None
    # Adding 0.0 is not neutral: it turns -0.0 into 0.0.
    neutral: dict[str, Scalar] = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}
    if not node.dtype.is_float:
        neutral = {"and": True, "or": False} if node.dtype is DType.bool else {"add": 0, "sub": 0, "mul": 1}
    if name in neutral:
        left, right = node.args
        if right.op == Fill(neutral[name]):
            return left
        if left.op == Fill(neutral[name]) and name not in ("sub", "div"):
            return right
    return None


def _of_indices(node: Node, name: str) -> Node | None:
    indices = [index for index in map(_index_of, node.args) if index is not None]
    if len(indices) < len(node.args):
        return None
    if name in _ON_INDICES:
        return _indexed(node, _ON_INDICES[name](*indices))
    if name in ("lt", "le"):
        slack = indices[1] - indices[0] - int(name == "lt")
        if never_negative(slack) or never_negative(-1 - slack):
            return _filled(node, never_negative(slack))
    if name in ("eq", "ne"):
        gap = indices[1] - indices[0]
        if gap == 0 or never_negative(gap - 1) or never_negative(-gap - 1):
            return _filled(node, (gap == 0) == (name == "eq"))
    return None


def _index_of(node: Node) -> Index | None:
    if isinstance(node.op, Fill) and node.dtype is DType.int64:
        return int(node.op.value)
    return node.op.index if isinstance(node.op, Iota) else None
