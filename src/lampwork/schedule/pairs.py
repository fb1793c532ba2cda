"""Which operands a matrix unit can multiply, and which of those it can take as they lie."""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.index import Axis, Index, stride_along
from lampwork.ir.loops import Apply, Constant, Element, Expr, Guard, Product


def is_bfloat16(operand: Expr) -> bool:
    """Whether each of its float32 values is also a bfloat16."""
    match operand:
        case Apply("cast", (narrow,), DType.float32):
            return narrow.dtype is DType.bfloat16
        case Guard(inside=inside, outside=Constant(0)):
            return is_bfloat16(inside)
    return False


def stored_bfloat16(operand: Expr) -> Element | None:
    match operand:
        case Apply("cast", (Element() as stored,)) if stored.dtype is DType.bfloat16:
            return stored
    return None


def lies_along(stored: Element, depth: Axis, across: Axis) -> bool:
    return stride_along(stored.offset, depth) == 1 and stride_along(stored.offset, across) is not None


def stride_of_pairs(core: Product) -> Index | None:
    """In pairs, from column to column, if the right operand lies along the depth and so is paired up already."""
    stored, [depth, *taps] = stored_bfloat16(core.right), core.depth
    if stored is None or stored.buffer.strides is None or taps or not lies_along(stored, depth, core.columns):
        return None
    stride = stride_along(stored.offset, core.columns)
    assert stride is not None
    return stride // 2 if stride % 2 == 0 and depth.extent % 2 == 0 else None
