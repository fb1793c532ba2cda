"""Scaled dot-product attention."""

from __future__ import annotations

import math

from lampwork.ir.graph import Attention, axes_of
from lampwork.ir.index import Index
from lampwork.lowering.maths import INF, exp, log
from lampwork.lowering.matmul import matmul
from lampwork.lowering.promotion import same_floats
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.value import Unsupported, Value, expect, make, overlay, replaced, where


def _for_each_head(x: Value, heads: Index) -> Value:
    """Keys or values, repeated for each query head of their group."""
    if x.shape[1] == heads:
        return x.widen()
    expect(heads % x.shape[1] == 0, "eager raises")
    shape = replaced(x.shape, 1, heads)
    axes = axes_of(shape)
    return x.widen().view(shape, replaced(axes, 1, axes[1] // (heads // x.shape[1])))


def _operands(query: Value, key: Value, value: Value, mask: Value | None, dropout: float) -> list[Value]:
    same_floats(query, key, value)
    expect(not dropout and query.ndim == key.ndim == value.ndim == 4, "eager raises")
    expect(not query.is_empty and not key.is_empty, "nothing to attend to")
    expect(key.shape == value.shape and key.shape[::3] == query.shape[::3], "sizes that may differ")
    operands = [query.widen(), *[_for_each_head(x, query.shape[1]) for x in (key, value)]]
    if mask is not None:
        expect(mask.dtype in (query.dtype, query.dtype.computed_as) and mask.ndim in (2, 4), "eager raises")
        operands.append(mask.widen().expand((*query.shape[:3], key.shape[2])))
    return operands


def _scale(query: Value, scale: float | None) -> float:
    if isinstance(scale, int | float):
        return float(scale)
    if scale is None and isinstance(depth := query.shape[-1], int):
        return 1 / math.sqrt(depth)
    raise Unsupported("a symbolic scale")


def _scores(operands: list[Value], op: Attention) -> Value:
    query, key, _, *bias = operands
    scores = matmul(query, key.transpose()) * op.scale
    if op.causal:
        axes = axes_of(scores.shape)
        scores = overlay(scores, scores.full(-INF), [axes[2] - axes[3]], axes)
    return scores + bias[0] if bias else scores


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value | None]:
    operands, op = _operands(query, key, value, attn_mask, dropout), Attention(_scale(query, scale), causal)
    result = make(op, operands, query.shape, query.dtype.computed_as)
    if 1 not in call.wanted:
        return result, None
    scores = _scores(operands, op)
    top = scores.reduce("maximum", [3])
    return result, where(top.eq(-INF), 0, top + log(exp(scores - top.unsqueeze(3)).sum([3])))
