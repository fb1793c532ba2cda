"""`embedding_bag` and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import ShapeEnv, shapes
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Input, Iota, RowSums, axes_of
from lampwork.ir.index import Index, dense_strides, estimate, stride_along
from lampwork.ir.scalar_ops import Combiner, identity_of
from lampwork.lowering.indexing import checked, gather
from lampwork.lowering.maths import maximum, minimum
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.scattering import is_on_cpu, scatter
from lampwork.lowering.value import Value, arange, concat, constant, expect, iota, make, where

_SUM, _MEAN, _MAX = range(3)
_LONGEST_RUN = 16


class _Bags:
    """Which entries of a list belong to which bag."""

    def __init__(self, call: Call, offsets: Value, bags: Index, entries: Index) -> None:
        expect(offsets.ndim == 1 and bags != 0 and entries != 0, "eager may raise")
        self.count, self._size = bags, _common_size(offsets, entries) if offsets.shape == (bags,) else None
        self.bounds: Value | None = None  # of bags that differ in size
        if self._size is not None:
            self.of_entries = arange(bags).unsqueeze(1).expand((bags, self._size)).reshape((entries,))
            self.sizes = constant(self._size, DType.int64, (bags,))
            return
        offsets, end = offsets.to(DType.int64), constant(entries, DType.int64, (1,))
        if offsets.shape != (bags,):
            call.require(offsets.select(0, bags).eq(entries))
        starts, self.bounds = offsets.slice(0, 0, bags), concat([offsets, end], 0).slice(0, 0, bags + 1)
        self.sizes = self.bounds.slice(0, 1, bags) - starts
        call.require((self.sizes >= 0) & starts.select(0, 0).eq(0))
        self.of_entries, self._starts = _owners(starts, entries), starts

    def combine(self, values_at: Callable[[Callable[[Value], Value]], Value], combiner: Combiner) -> Value:
        """`values_at(pick)` gives the entries' values, where `pick` lays out any list that has one item for each."""
        [entries] = self.of_entries.shape
        if self._size is not None:
            shape = self.count, self._size
            return values_at(lambda items: items.reshape(shape)).reduce(combiner, [1])
        # A scatter goes through memory for every entry, so runs of each bag are combined in registers first.
        run = min(1 << max(estimate(entries) // estimate(self.count) // 4, 1).bit_length(), _LONGEST_RUN)
        runs = (self.sizes + (run - 1)).map("quotient", run)
        firsts, shape = runs.scan("add", 0) - runs, (entries // run + self.count, run)
        owners = _owners(firsts, shape[0])
        start, first, size = (gather(x, shape[:1], [owners]).unsqueeze(1) for x in (self._starts, firsts, self.sizes))
        within = iota(shape, axes_of(shape)[0] * run + axes_of(shape)[1]) - first * run
        places = start + minimum(within, size - 1)
        values = values_at(lambda items: gather(items, shape, [places]))
        neutral = identity_of(combiner, values.dtype)
        partial = where((within < size).spread(values.shape, [0, 1]), values, neutral).reduce(combiner, [1])
        targets = [owners.spread(partial.shape, [0]), *axes_of(partial.shape)[1:]]
        return scatter(constant(neutral, values.dtype, (self.count, *partial.shape[1:])), partial, targets, combiner)


def _owners(starts: Value, count: Index) -> Value:
    """For each of so many items, the last of the ascending starts that is not after it."""
    openings = scatter(constant(0, DType.int64, (count + 1,)), starts.full(1), [starts], "add")
    return openings.slice(0, 0, count).scan("add", 0) - 1


def _common_size(offsets: Value, entries: Index) -> Index | None:
    """A matrix of indices comes with offsets that count in equal steps."""
    [axis], [bags] = axes_of(offsets.shape), offsets.shape
    if not isinstance(op := offsets.node.op, Iota) or isinstance(axis, int):
        return None
    step = stride_along(op.index, axis)  # type: ignore[arg-type]
    return step if step is not None and op.index == step * axis and step * bags == entries else None


def _rows(table: Value, positions: Value) -> Value:
    shape = (*positions.shape, table.shape[1])
    return gather(table, shape, [positions.unsqueeze(-1), axes_of(shape)[-1]]).widen()


def _lies_by_rows(table: Value) -> bool:
    """`RowSums` would first copy the whole of any other table."""
    return isinstance(op := table.node.op, Input) and op.strides == dense_strides(table.shape)


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call, table: Value, indices: Value, offsets: Value, *rest: Any) -> list[Value | None]:
    _, mode, _, weights, _, padding = rest
    expect(table.ndim == 2 and indices.ndim == 1 and table.dtype.is_float and not table.is_empty, "eager may raise")
    expect(
        weights is None or (weights.shape, weights.dtype, mode) == (indices.shape, table.dtype, _SUM), "eager raises"
    )
    expect(is_on_cpu(call) and not table.dtype.is_half, "its other results, or its rounding, are the device's own")
    bags = _Bags(call, offsets, call.shape[0], indices.shape[0])
    indices = checked(call, indices, table.shape[0])

    def rows_or(filler: float, pick: Callable[[Value], Value]) -> Value:
        rows = _rows(table, picked := pick(indices))
        rows = rows if weights is None else rows * pick(weights).unsqueeze(-1)
        return rows if padding == -1 else where(picked.ne(padding).unsqueeze(-1), rows, filler)

    sizes = bags.sizes
    if padding != -1:
        sizes = bags.combine(lambda pick: pick(indices).ne(padding).to(DType.int64), "add")
    if mode == _MAX:
        top, entries = bags.combine(functools.partial(rows_or, -math.inf), "maximum"), indices.shape[0]
        call.require(~top.isnan())  # eager keeps a NaN only if it comes first

        def places_of_top(pick: Callable[[Value], Value]) -> Value:
            is_top = rows_or(math.nan, pick).eq(_rows(top, pick(bags.of_entries)))
            return where(is_top, pick(arange(entries)).unsqueeze(-1), entries)

        is_filled, first = sizes.unsqueeze(1) > 0, bags.combine(places_of_top, "minimum")
        result, chosen = where(is_filled, top, 0), where(is_filled, gather(indices, call.shape, [first]), 0)
    else:
        if bags.bounds is not None and _lies_by_rows(table):
            positions = indices if padding == -1 else where(indices.ne(padding), indices, -1)
            operands = [table, positions, bags.bounds] + ([] if weights is None else [weights])
            result = make(RowSums(), operands, call.shape, table.dtype)
        else:
            result = bags.combine(functools.partial(rows_or, 0), "add")
        result = result / maximum(sizes, 1).to(result.dtype).unsqueeze(1) if mode == _MEAN else result
        chosen = sizes

    def as_in_eager(position: int, value: Value) -> Value | None:
        """What a mode has no use for is empty or zero."""
        shape, dtype = call.spec(position).shape, call.dtype_of(position)
        return constant(0, dtype, shape) if 0 in shape or (mode == _SUM and position > 1) else value.to(dtype)

    others = enumerate((bags.of_entries, sizes, chosen), 1)
    return [result, *[as_in_eager(position, value) if position in call.wanted else None for position, value in others]]


def _bag_shapes(is_forward_only: bool) -> Any:
    def rule(n: ShapeEnv, table: TensorSpec, indices: TensorSpec, offsets: TensorSpec, *rest: Any) -> Any:
        _, mode, _, weights, has_last_offset, padding = rest
        n.same(indices.shape, weights)
        bags = offsets.shape[0] - has_last_offset
        for size in (bags, indices.shape[0]):
            n.test("ge", size, 1)
        n.test("lt", padding, table.shape[0])
        # Eager's quick way of summing makes no list of each entry's bag.
        is_strided = any(x is not None and x.strides[-1] != 1 for x in (table, weights))
        is_quick = mode == _SUM and table.dtype.itemsize <= 4 and not is_strided and n.test("lt", padding, 0)
        sizes = list(offsets.shape) if is_forward_only and mode == _SUM else [bags]
        result = [bags, table.shape[1]]
        return result, [0] if is_quick else list(indices.shape), sizes, result if mode == _MAX else sizes

    return rule


shapes("_embedding_bag")(_bag_shapes(False))
shapes("_embedding_bag_forward_only")(_bag_shapes(True))


@lowers("_embedding_bag_backward")
def embedding_bag_backward(call: Call, grad: Value, indices: Value, offsets: Value, *rest: Any) -> Value:
    _, sizes, chosen, count, by_frequency, mode, is_sparse, weights, padding = rest
    expect(is_on_cpu(call) and not (is_sparse or by_frequency or grad.dtype.is_half), "eager's own way of counting")
    zeros = constant(0, grad.dtype, call.shape)
    if mode == _MAX:
        grad = where(sizes.unsqueeze(1) > 0, grad, 0)
        return scatter(zeros, grad, [checked(call, chosen, count), axes_of(grad.shape)[1]], "add")
    bags, indices = _Bags(call, offsets, grad.shape[0], indices.shape[0]), checked(call, indices, count)
    if mode == _MEAN:
        grad = grad * (1 / maximum(sizes.slice(0, 0, bags.count), 1).to(grad.dtype)).unsqueeze(1)
    rows = _rows(grad, bags.of_entries)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    rows = rows if padding == -1 else where(indices.ne(padding).unsqueeze(1), rows, 0)
    return scatter(zeros, rows, [indices.unsqueeze(1), axes_of(rows.shape)[1]], "add")


@lowers("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(call: Call, grad: Value, table: Value, indices: Value, offsets: Value, *rest: Any) -> Value:
    bags, indices = _Bags(call, offsets, grad.shape[0], indices.shape[0]), checked(call, indices, table.shape[0])
    products = (_rows(grad, bags.of_entries) * _rows(table, indices)).sum([1])
    return products if rest[2] == -1 else where(indices.ne(rest[2]), products, 0)


shapes("_embedding_bag_backward")(lambda n, grad, *rest: [rest[5], grad.shape[1]])
shapes("_embedding_bag_per_sample_weights_backward")(lambda n, grad, table, indices, *rest: list(indices.shape))
