"""Matrix products."""

from __future__ import annotations

from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, pointwise, shapes
from lampwork.ir import index
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Matmul, axes_of
from lampwork.ir.index import Formula, Index
from lampwork.lowering.maths import maximum, sqrt
from lampwork.lowering.promotion import same_floats
from lampwork.lowering.registry import Call, expect_known, lowers
from lampwork.lowering.value import Number, Value, constant, expect, make, replaced, where

_TINY, _MANY = 4, 64


def matmul(left: Value, right: Value) -> Value:
    """Of operands with the same batch dimensions. The half types give float32."""
    expect(left.dtype is right.dtype and left.dtype is not DType.bool, "eager raises")
    expect(left.ndim > 1 and right.shape[:-1] == (*left.shape[:-2], left.shape[-1]), "sizes that may differ")
    left, right, shape = left.widen(), right.widen(), (*left.shape[:-1], right.shape[-1])
    if left.is_empty:
        return constant(0, left.dtype, shape)
    if left.dtype.is_float and not _is_batch_of_tiny(left, right):
        return make(Matmul(), [left, right], shape, left.dtype)
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum([left.ndim - 1])


def _is_batch_of_tiny(left: Value, right: Value) -> bool:
    """Rotations of points and their like would leave a register tile all but empty. Plain loops run along the batch."""
    sides = *left.shape[-2:], right.shape[-1]
    is_tiny = all(isinstance(side, int) and side <= _TINY for side in sides)
    return is_tiny and index.estimate(index.product(left.shape[:-2])) >= _MANY


def _accumulated(start: Value, product: Value, dtype: DType, beta: Number, alpha: Number) -> Value:
    """`beta * start + alpha * product`, where a beta of zero hides even a NaN in `start`."""
    expect(start.dtype is dtype, "eager raises")
    expect(dtype.is_float or not (isinstance(beta, float) or isinstance(alpha, float)), "a float factor for integers")
    expect(alpha != 0 or not dtype.is_float, "whether NaN survives a zero alpha depends on the BLAS")
    expect_known([alpha])
    product = product if alpha == 1 else product * alpha
    if beta == 0:
        return product
    total = product + (start.widen() if beta == 1 else start.widen() * beta).expand(product.shape)
    return where(constant(beta, DType.int64).eq(0), product, total) if isinstance(beta, Formula) else total


@lowers("mm.default bmm.default")
def mm(call: Call, left: Value, right: Value) -> Value:
    return matmul(left, right)


@lowers("mv")
def mv(call: Call, matrix: Value, vector: Value) -> Value:
    return matmul(matrix, vector.unsqueeze(1)).select(1, 0)


@lowers("dot vdot")
def dot(call: Call, left: Value, right: Value) -> Value:
    expect(left.dtype is right.dtype is not DType.bool and left.shape == right.shape, "eager raises")
    return (left.widen() * right.widen()).sum([0])


@lowers("addmm.default baddbmm.default", any_number=True)
def addmm(call: Call, start: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _accumulated(start, matmul(left, right), left.dtype, beta, alpha)


@lowers("addmv", any_number=True)
def addmv(call: Call, start: Value, matrix: Value, vector: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _accumulated(start, mv(call, matrix, vector), matrix.dtype, beta, alpha)


@lowers("addbmm", any_number=True)
def addbmm(call: Call, start: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _accumulated(start, matmul(left, right).sum([0]), left.dtype, beta, alpha)


@lowers("addr", any_number=True)
def addr(call: Call, start: Value, column: Value, row: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    expect(column.dtype is row.dtype is not DType.bool and bool not in (type(beta), type(alpha)), "eager may raise")
    return _accumulated(start, column.widen().unsqueeze(1) * row.widen(), column.dtype, beta, alpha)


@lowers("_euclidean_dist")
def euclidean_distances(call: Call, x: Value, y: Value) -> Value:
    same_floats(x, y)
    products = matmul(x, y.transpose())
    rows, columns = ((points.widen() * points.widen()).sum([points.ndim - 1]) for points in (x, y))
    return sqrt(maximum(products * -2 + rows.unsqueeze(-1) + columns.unsqueeze(-2), 0))


@lowers("_trilinear")
def bilinear(call: Call, x: Value, weight: Value, y: Value, *dims: object) -> Value:
    expect(dims[:4] == ([1, 3], [0], [1, 2], [2, 3]), "not the contraction of a bilinear layer")
    same_floats(x, weight, y)
    outputs, width, depth = weight.shape
    partial = matmul(x, weight.transpose(0, 1).reshape((width, outputs * depth))).reshape((x.shape[0], outputs, depth))
    return (partial * y.widen().unsqueeze(1)).sum([2])


@lowers("linalg_cross")
def cross(call: Call, left: Value, right: Value, *, dim: int = -1) -> Value:
    expect(left.dtype is right.dtype is not DType.bool and left.ndim == right.ndim, "eager raises")
    dim, axes = left.dim(dim), axes_of(call.shape)

    def turned(x: Value, by: int) -> Value:
        return x.widen().expand(call.shape).view(call.shape, replaced(axes, dim, (axes[dim] + by) % 3))

    return turned(left, 1) * turned(right, 2) - turned(left, 2) * turned(right, 1)


# Shapes


@shapes("mm bmm")
def _product_shape(n: ShapeEnv, left: TensorSpec, right: TensorSpec) -> Dims:
    n.same((*left.shape[:-2], left.shape[-1]), right.shape[:-1])
    return [*left.shape[:-1], right.shape[-1]]


@shapes("mv dot vdot")
def _vector_product_shape(n: ShapeEnv, left: TensorSpec, vector: TensorSpec) -> Dims:
    n.same(left.shape[-1:], vector)
    return list(left.shape[:-1])


shapes("addmm baddbmm")(lambda n, bias, left, right: n.expands(_product_shape(n, left, right), bias))
shapes("addbmm")(lambda n, bias, left, right: n.expands(_product_shape(n, left, right)[1:], bias))
shapes("addmv")(lambda n, bias, left, vector: n.expands(_vector_product_shape(n, left, vector), bias))
shapes("addr")(lambda n, bias, left, right: n.expands(left.shape + right.shape, bias))


@shapes("linalg_cross")
def _cross_shape(n: ShapeEnv, x: TensorSpec, y: TensorSpec, dim: int = -1) -> Dims:
    n.pin(x.shape[dim], y.shape[dim])
    return pointwise(n, x, y)


@shapes("_trilinear")
def _trilinear_shape(n: ShapeEnv, *args: Any) -> Dims:
    operands, lacking, summed = args[:3], args[3:6], args[6]
    rank = len(operands[0].shape) + len(lacking[0])
    sizes: dict[int, Index] = {}
    for operand, dims in zip(operands, lacking):
        for dim, size in zip(sorted(set(range(rank)) - {dim % rank for dim in dims}), operand.shape):
            n.same([sizes.setdefault(dim, size)], [size])
    return [sizes.get(dim, 1) for dim in range(rank) if dim not in {dim % rank for dim in summed}]
