"""Searches and sorting."""

from __future__ import annotations

from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, resized, shapes
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Order, axes_of
from lampwork.ir.index import Index, never_negative, product
from lampwork.lowering.indexing import checked, gather
from lampwork.lowering.promotion import common_type, promoted
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.scattering import scatter
from lampwork.lowering.value import Operand, Unsupported, Value, arange, constant, expect, iota, make, where

# Comparing every pair vectorises, and up to this length takes less time than PyTorch's sort of each row.
_SHORT_ROW = 32
_LEAST_FOR_RADIX = 32768  # from here on eager sorts a single row of integers by their digits, which is stable


@lowers("searchsorted")
def searchsorted(
    call: Call,
    sequence: Value,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """Eager's own binary search, unrolled, so that even a sequence out of order gives eager's answer."""
    expect(sequence.ndim and side in (None, "right", "right" if right else "left"), "eager raises")
    dtype, length = common_type(sequence, values), sequence.shape[-1]
    if not isinstance(length, int) or dtype is DType.bool:
        raise Unsupported("an unknown number of steps")
    sequence, values = promoted(sequence, dtype), promoted(values, dtype)
    expect(sequence.ndim == 1 or sequence.shape[:-1] == values.shape[:-1], "eager raises")
    if sorter is not None:
        expect(sorter.dtype is DType.int64 and sorter.shape == sequence.shape, "eager raises")
        sequence = gather(sequence, sequence.shape, [*axes_of(sequence.shape)[:-1], checked(call, sorter, length)])
    rows = axes_of(call.shape)[: sequence.ndim - 1]
    start, end = (constant(bound, DType.int64, call.shape) for bound in (0, length))
    for _ in range(length.bit_length()):
        middle = (start + end).map("shift_right", 1)
        probe = gather(sequence, call.shape, [*rows, middle])
        beyond = ~(probe > values if right or side == "right" else probe >= values) & (start < end)
        start, end = where(beyond, middle + 1, start), where(beyond, end, middle)
    return start.to(call.dtype)


@lowers("bucketize")
def bucketize(call: Call, values: Operand, bounds: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    expect(bounds.ndim == 1, "eager raises")
    return searchsorted(call, bounds, values, right=right)


@lowers("isin")
def isin(call: Call, x: Operand, choices: Operand, *, assume_unique: bool = False, invert: bool = False) -> Value:
    expect(DType.bool not in (common_type(x), common_type(choices)), "eager raises")
    if isinstance(x, Value) and isinstance(choices, Value):
        expect(x.dtype is choices.dtype, "a promotion that depends on eager's choice of algorithm")
    dtype = common_type(x, choices)
    x, choices = promoted(x, dtype), promoted(choices, dtype)
    count = product(choices.shape)
    # With more choices than this, eager sorts instead, and then `assume_unique` changes its answer.
    expect(isinstance(count, int) and count < (10 if assume_unique else 4 * _SHORT_ROW), "many choices")
    found = x.unsqueeze(-1).eq(choices.reshape([count])).reduce("maximum", [x.ndim])
    return ~found if invert else found


@lowers("sort.default sort.stable")
def sort(call: Call, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    if not x.ndim:
        return [x, constant(0, DType.int64)]
    rows = x.transpose(dim := x.dim(dim), -1)
    length, may_be_stable = rows.shape[-1], stable or 1 not in call.wanted
    if may_be_stable and isinstance(length, int) and length <= _SHORT_ROW:
        order = _order_by_counting(rows, length, descending)
    else:
        uses_radix = x.ndim == 1 and not (descending or x.dtype.is_float or x.dtype is DType.bool)
        op = Order("sort", bool(descending), 0 if may_be_stable else _LEAST_FOR_RADIX if uses_radix else None)
        order = make(op, [rows.widen()], rows.shape, DType.int64)
    return _picked(rows, order, dim)


@lowers("topk.default")
def topk(call: Call, x: Value, count: Index, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    expect(x.dtype is not DType.bool, "eager raises")
    if not x.ndim:
        expect(count == 1, "a result that eager leaves unwritten")
        return [x, constant(0, DType.int64)]
    rows, op = x.transpose(dim := x.dim(dim), -1), Order("top" if is_sorted else "any top", bool(largest))
    expect(isinstance(count, int) or never_negative(count - 1), "it may take none")
    return _picked(rows, make(op, [rows.widen()], (*rows.shape[:-1], count), DType.int64), dim)


def _picked(rows: Value, order: Value, dim: int) -> list[Value]:
    values = gather(rows, order.shape, [*axes_of(order.shape)[:-1], order])
    return [values.transpose(dim, -1), order.transpose(dim, -1)]


def _order_by_counting(rows: Value, length: int, descending: bool) -> Value:
    """Counts the elements that go before each. NaN is the largest."""
    other, own = rows.widen().unsqueeze(-2), rows.widen().unsqueeze(-1)
    earlier = arange(length) < arange(length).unsqueeze(1)
    low, high = (own, other) if descending else (other, own)
    before = where(earlier, (low <= high) | high.isnan(), ~(high <= low) & ~low.isnan())
    axes = axes_of(rows.shape)
    places: list[Index | Value] = [*axes[:-1], before.to(DType.int64).sum([rows.ndim])]
    return scatter(constant(0, DType.int64, rows.shape), iota(rows.shape, axes[-1]), places)


# Shapes


shapes("isin bucketize")(lambda n, x, *rest: list(x.shape) if isinstance(x, TensorSpec) else [])
shapes("sort")(lambda n, x, *rest, **keywords: (list(x.shape),) * 2)


@shapes("topk")
def _top_shapes(n: ShapeEnv, x: TensorSpec, count: Index, dim: int, *rest: Any) -> tuple[Dims, ...]:
    n.within([count], [x.shape[dim]])
    return (resized(x.shape, dim, count),) * 2


@shapes("searchsorted")
def _search_shape(n: ShapeEnv, rows: TensorSpec, x: Any, sorter: TensorSpec | None = None) -> Dims:
    n.same(rows.shape, sorter)
    if len(rows.shape) > 1:
        n.same(rows.shape[:-1], x.shape[:-1])
    return list(x.shape) if isinstance(x, TensorSpec) else []
