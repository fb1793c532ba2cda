"""Each kind of node of the tensor graph, in ONNX's operators. Whatever has a lowering can be exported this way."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lampwork.engines.export import scalars
from lampwork.engines.export.builder import Builder, Tensor
from lampwork.engines.export.scalars import computable, equals, where
from lampwork.engines.export.views import take, view
from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import Index, dense_strides, maximum, minimum, product

_LIMB = 1 << 22  # a float64 holds the sum of 2^31 numbers below this
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_SCATTERS = {None: "none", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


def refuses(node: ir.Node) -> str | None:
    if isinstance(node.op, ir.Map) and node.op.name not in scalars.SUPPORTED:
        return f"ONNX has no {node.op.name}"
    if isinstance(node.op, ir.Loop):
        return "loops are not exported to ONNX"
    if isinstance(node.op, ir.Order):
        return "ONNX orders NaN and equal elements otherwise"
    if isinstance(node.op, ir.RowSums):
        return "ONNX has no sum over runs of any length"
    if isinstance(node.op, ir.Scan) and node.op.combiner != "add":
        return "ONNX has no such running reduction"
    if isinstance(node.op, ir.Reduce) and node.op.combiner == "mul" and not node.dtype.is_float:
        return "ONNX Runtime would round a product of integers"
    if isinstance(node.op, ir.Scatter) and node.op.combiner in ("maximum", "minimum") and node.dtype.is_float:
        return "ONNX Runtime's scatter would drop a NaN"
    if isinstance(node.op, ir.Scatter) and node.op.combiner and node.dtype.is_half:
        return "ONNX Runtime's scatter would not round each update"
    if isinstance(node.op, ir.Convolution) and not all(isinstance(size, int) for size in node.args[1].shape):
        return "ONNX needs filters of a fixed size"
    return None


def write(b: Builder, node: ir.Node, args: list[Tensor]) -> Tensor:
    match node.op:
        case ir.Fill(value):
            return b.number(value, node.dtype, len(node.shape))
        case ir.Iota(index):
            return b.index(index, node.shape)
        case ir.Map(name):
            return scalars.apply(b, name, args, node.dtype)
        case ir.Cast():
            # PyTorch wraps a negative float that becomes uint8.
            is_wrapped = node.dtype is DType.uint8 and args[0].dtype.is_float
            return b.cast(b.cast(args[0], DType.int64) if is_wrapped else args[0], node.dtype)
        case ir.View(subscripts):
            return view(b, args[0], subscripts, node.shape)
        case ir.Overlay() as op:
            return _overlay(b, op, node, *args)
        case ir.Gather(subscripts):
            return take(b, args[0], _offsets(b, args[0].shape, subscripts, node.shape, args[1:]))
    return _of_whole_operands(b, node, args)


def _of_whole_operands(b: Builder, node: ir.Node, args: list[Tensor]) -> Tensor:
    """These don't broadcast, but for attention's bias."""
    whole = [b.expand(x, arg.shape) for x, arg in zip(args, node.args)]
    match node.op:
        case ir.Concat(dim):
            return b.tensor(b.op("Concat", *whole, axis=dim), node.shape, node.dtype)
        case ir.Scatter():
            return _scatter(b, node.op, *whole)
        case ir.Reduce():
            return b.cast(_reduce(b, node.op, computable(b, whole[0]), node.shape), node.dtype)
        case ir.Scan(_, dim):
            x = computable(b, whole[0])
            sums = b.tensor(b.op("CumSum", x, b.number(dim, DType.int64)), x.shape, x.dtype)
            return b.cast(_from_zero(b, sums), node.dtype)
        case ir.Matmul():
            return matmul(b, *whole)
        case ir.Convolution():
            return _convolution(b, node.op, node.shape, *whole)
        case ir.Attention():
            return _attention(b, node.op, *whole[:3], *args[3:])
    raise AssertionError(f"{node} can't be exported")


def _overlay(b: Builder, op: ir.Overlay, node: ir.Node, patch: Tensor, background: Tensor) -> Tensor:
    clamped = [minimum(maximum(at, 0), size - 1) for at, size in zip(op.subscripts, patch.shape)]
    zero, result = b.number(0, DType.int64), view(b, patch, clamped, node.shape)
    tests = [b.map("Less", b.index(condition, node.shape), zero, dtype=DType.bool) for condition in op.conditions]
    return where(b, functools.reduce(functools.partial(b.map, "Or"), tests), background, result) if tests else result


def clamped(b: Builder, positions: Tensor, size: Index) -> Tensor:
    """A check reports the positions that are out of bounds, but only when the whole block has run."""
    positions = b.cast(positions, DType.int64)
    return b.map("Min", b.map("Max", positions, b.index(0, ())), b.index(size - 1, ()))


def _offsets(
    b: Builder, source: Shape, subscripts: Sequence[Index | None], shape: Shape, positions: Sequence[Tensor]
) -> Tensor:
    dims = [(at, size, stride) for at, size, stride in zip(subscripts, source, dense_strides(source))]
    total = b.index(sum([at * stride for at, size, stride in dims if at is not None and size != 1]), shape)
    for position, (_, size, stride) in zip(positions, [dim for dim in dims if dim[0] is None], strict=True):
        total = b.map("Add", total, b.map("Mul", clamped(b, position, size), b.index(stride, ())))
    return total


def _scatter(b: Builder, op: ir.Scatter, base: Tensor, updates: Tensor, *positions: Tensor) -> Tensor:
    offsets = b.expand(_offsets(b, base.shape, op.subscripts, updates.shape, positions), updates.shape)
    flat = [b.reshape(computable(b, x), [product(x.shape)]) for x in (base, offsets, updates)]
    result = b.tensor(b.op("ScatterElements", *flat, reduction=_SCATTERS[op.combiner]), flat[0].shape, flat[0].dtype)
    return b.cast(b.reshape(result, base.shape), base.dtype)


def _reduce(b: Builder, op: ir.Reduce, x: Tensor, shape: Shape) -> Tensor:
    def reduced(kind: str, operand: Tensor) -> Tensor:
        name = b.op(kind, operand, b.sizes(op.dims), keepdims=0, noop_with_empty_axes=1)
        return b.tensor(name, shape, operand.dtype)

    if op.combiner == "add" and not x.dtype.is_float:
        # ONNX Runtime sums integers as float64 and saturates, so it gets three limbs that it can't round.
        whole, limb = b.cast(x, DType.int64), b.number(_LIMB, DType.int64)
        upper = b.map("Div", whole, limb)
        top = b.map("Div", upper, limb)
        total = reduced("ReduceSum", top)
        for part, above in (upper, top), (whole, upper):
            digits = b.map("Sub", part, b.map("Mul", above, limb))
            total = b.map("Add", b.map("Mul", total, limb), reduced("ReduceSum", digits))
        return total
    result = reduced(_REDUCTIONS[op.combiner], x)
    if x.dtype.is_float and op.combiner in ("maximum", "minimum"):  # which ONNX Runtime lets NaN slip through
        nans = reduced("ReduceMax", b.cast(b.map("IsNaN", x, dtype=DType.bool), DType.int32))
        return where(b, equals(b, nans, 0), result, b.number(math.nan, x.dtype))
    return _from_zero(b, result) if op.combiner == "add" else result


def _from_zero(b: Builder, sums: Tensor) -> Tensor:
    """Eager's sums start at 0, so none is -0."""
    return b.map("Add", sums, b.number(0, sums.dtype)) if sums.dtype.is_float else sums


def matmul(b: Builder, left: Tensor, right: Tensor, *bias: Tensor) -> Tensor:
    """Only matrices may have a bias."""
    shape = (*left.shape[:-1], right.shape[-1])
    if len(shape) > 2 or not (bias or right.name in b.transposes):
        return b.tensor(b.op("MatMul", left, right), shape, left.dtype)
    stored = b.transposes.get(right.name, right)
    return b.tensor(b.op("Gemm", left, stored, *bias, transB=int(stored is not right)), shape, left.dtype)


def _convolution(b: Builder, op: ir.Convolution, shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
    """The padding after a dimension is implied by the result's size, so any more than is needed is cut off again."""
    spans = [(size - 1) * step for size, step in zip(weight.shape[2:], op.dilation)]
    lacking = [
        (n - 1) * s + span + 1 - p - m for n, s, span, p, m in zip(shape[2:], op.stride, spans, op.padding, x.shape[2:])
    ]
    after = [max(lack, 0) if isinstance(lack, int) else span + p for lack, span, p in zip(lacking, spans, op.padding)]
    name = b.op(
        "Conv", x, weight, strides=op.stride, pads=[*op.padding, *after], dilations=op.dilation, group=op.groups
    )
    return b.tensor(b.op("Slice", name, b.sizes([0] * len(shape)), b.sizes(shape)), shape, x.dtype)


def _attention(b: Builder, op: ir.Attention, query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> Tensor:
    rank, dtype = len(query.shape), query.dtype
    scores = matmul(b, query, b.permute(key, [*range(rank - 2), rank - 1, rank - 2]))
    scores, unseen = b.map("Mul", scores, b.number(op.scale, dtype)), b.number(-math.inf, dtype)
    bias = biases[0] if biases else None
    if op.bias_masks and bias is not None:
        scores = where(b, equals(b, bias, 0), scores, b.number(0, dtype))
    if op.causal:
        *_, row, column = axes_of(scores.shape)
        is_later = b.map("Less", b.index(row, scores.shape), b.index(column, scores.shape), dtype=DType.bool)
        scores, bias = where(b, is_later, unseen, scores), bias and where(b, is_later, unseen, bias)
    is_blind = None
    if bias is not None and op.zeroes_hidden_rows:
        top = b.tensor(b.op("ReduceMax", bias, b.sizes([-1])), (*bias.shape[:-1], 1), dtype)
        is_blind = equals(b, top, -math.inf)
        bias = where(b, is_blind, b.number(0, dtype), bias)
    if bias is not None:
        scores = b.map("Add", scores, bias)
    result = matmul(b, b.tensor(b.op("Softmax", scores, axis=-1), scores.shape, dtype), value)
    if is_blind is None:
        return result
    # A query that sees no key gives zeros, or NaN where a value is not finite.
    return _from_zero(b, b.map("Mul", result, b.cast(b.map("Not", is_blind), dtype)))
