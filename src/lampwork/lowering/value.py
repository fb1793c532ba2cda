"""Tensors under construction: IR nodes with broadcasting, Python's operators, and empty tensors taken care of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType, Scalar
from lampwork.ir.graph import Node, Shape, axes_of
from lampwork.ir.index import Formula, Index, dense_strides, flatten, never_negative, product, unflatten
from lampwork.ir.scalar_ops import SCALAR_OPS, Combiner, identity_of
from lampwork.passes.scalars import convert
from lampwork.passes.views import simplest_view

Number: TypeAlias = "Scalar | Formula"
Operand: TypeAlias = "Value | Number"

_MAPS = {name: ir.Map(name) for name in SCALAR_OPS}
_ON_BOOLS = {"add": "maximum", "mul": "minimum"}


class Unsupported(Exception):
    """This call is PyTorch's to run: we have no exact lowering for it, or eager may raise."""


def expect(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


class Value:
    __slots__ = ("dtype", "node", "shape")

    def __init__(self, node: Node) -> None:
        self.node, self.shape, self.dtype = node, node.shape, node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def dim(self, dim: int) -> int:
        """A dimension counted from the front. As in PyTorch, a zero-dimensional tensor accepts 0 and -1."""
        rank = max(self.ndim, 1)
        expect(isinstance(dim, int) and -rank <= dim < rank, "a dimension out of range")
        return dim % rank

    def count(self, dims: Iterable[int]) -> Index:
        return product(self.shape[dim] for dim in dims)

    # Types

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else make(ir.Cast(), [self], self.shape, dtype)

    def widen(self) -> Value:
        """In the type that arithmetic is done in."""
        return self.to(self.dtype.computed_as)

    def full(self, number: Number) -> Value:
        return constant(number, self.dtype, self.shape)

    # Views

    def view(self, shape: Sequence[Index], subscripts: Sequence[Index]) -> Value:
        shape = tuple(shape)
        if 0 in shape or isinstance(self.node.op, ir.Fill):
            expect(0 in shape or not self.is_empty, "elements of an empty tensor")
            return constant(0 if 0 in shape else self.node.op.value, self.dtype, shape)  # type: ignore[union-attr]
        expect(not self.is_empty, "elements of an empty tensor")
        return Value(simplest_view(Node(ir.View(tuple(subscripts)), (self.node,), shape, self.dtype)))

    def reshape(self, shape: Sequence[Index]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else self.view(shape, _reshaping(self.shape, shape))

    def expand(self, shape: Sequence[Index]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else self.view(shape, _broadcasting(self.shape, shape))

    def spread(self, shape: Shape, dims: Iterable[int]) -> Value:
        """Broadcasts to a shape, with each of our dimensions along the matching one of `dims`."""
        axes, dims = axes_of(shape), list(dims)
        expect(self.shape == tuple(shape[dim] for dim in dims), "sizes that may differ")
        return self.view(shape, [axes[dim] for dim in dims])

    def permute(self, order: Sequence[int]) -> Value:
        shape = tuple(self.shape[dim] for dim in order)
        axes = axes_of(shape)
        return self.view(shape, [axes[order.index(dim)] for dim in range(self.ndim)])

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.ndim + 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return self.view(shape, without(axes_of(shape), [dim]))

    def slice(self, dim: int, start: Index, size: Index, step: Index = 1) -> Value:
        shape = replaced(self.shape, dim, size)
        axes = axes_of(shape)
        return self.view(shape, replaced(axes, dim, start + axes[dim] * step))

    def select(self, dim: int, position: Index) -> Value:
        shape = without(self.shape, [dim])
        axes = axes_of(shape)
        return self.view(shape, (*axes[:dim], position, *axes[dim:]))

    def flip(self, dims: Iterable[int]) -> Value:
        axes, dims = axes_of(self.shape), set(dims)
        return self.view(self.shape, [self.shape[d] - 1 - axis if d in dims else axis for d, axis in enumerate(axes)])

    # Reductions, whose dimensions are counted from the front

    def reduce(self, combiner: Combiner, dims: Iterable[int], keep: bool = False) -> Value:
        dims = tuple(sorted(dims))
        shape = without(self.shape, dims)
        combiner = combiner_for(combiner, self.dtype)
        if self.is_empty:
            result = constant(identity_of(combiner, self.dtype), self.dtype, shape)
        else:
            result = make(ir.Reduce(combiner, dims), [self], shape, self.dtype) if dims else self
        if not keep:
            return result
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return result.view(kept, without(axes_of(kept), dims))

    def sum(self, dims: Iterable[int], keep: bool = False) -> Value:
        return self.reduce("add", dims, keep)

    def mean(self, dims: Sequence[int], keep: bool = False) -> Value:
        return (self.sum(dims) / self.count(dims)).kept(self.shape, dims, keep)

    def kept(self, whole: Shape, dims: Sequence[int], keep: bool = True) -> Value:
        """A reduction's result with its reduced dimensions back, at size 1."""
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(whole))
        return self.view(shape, without(axes_of(shape), dims)) if keep else self

    def all(self) -> Value:
        return self.reduce("minimum", range(self.ndim))

    def scan(self, combiner: Combiner, dim: int) -> Value:
        if self.shape[dim] == 1:
            return self
        return make(ir.Scan(combiner_for(combiner, self.dtype), dim), [self], self.shape, self.dtype)

    # Arithmetic

    def map(self, name: str, *others: Operand) -> Value:
        return apply(name, self, *others)

    def eq(self, other: Operand) -> Value:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return apply("ne", self, other)

    def isnan(self) -> Value:
        return self.ne(self) if self.dtype.is_float else constant(False, DType.bool, self.shape)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while it is being lowered")


def make(op: ir.Op, args: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    if 0 in shape:
        return constant(0, dtype, shape)
    for arg in args:
        expect(0 not in arg.shape, "an empty operand")
    return Value(Node(op, tuple([arg.node for arg in args]), shape, dtype))


def constant(number: Number, dtype: DType, shape: Shape = ()) -> Value:
    if isinstance(number, Formula):
        return iota(shape, number).to(dtype)
    expect(isinstance(number, int | float), "not a real number")
    held = convert(number, dtype)
    if held is None:
        raise Unsupported("a number beyond the range of its type")
    return Value(Node(ir.Fill(held), (), shape, dtype))


def iota(shape: Shape, index: Index) -> Value:
    """The value of a formula over `axes_of(shape)`."""
    return (
        constant(index, DType.int64, shape) if isinstance(index, int) else make(ir.Iota(index), [], shape, DType.int64)
    )


def arange(size: Index) -> Value:
    return iota((size,), axes_of((size,))[0])


def apply(name: str, *operands: Operand) -> Value:
    """A scalar operation, broadcast. Numbers take the type of the tensors, which must agree."""
    tensors = [operand for operand in operands if isinstance(operand, Value)]
    dtype, shape = tensors[-1].dtype, tensors[0].shape
    for tensor in tensors:
        if tensor.shape != shape:
            shape = broadcast_shapes(shape, tensor.shape)
    for tensor in tensors[name == "where" :]:
        expect(tensor.dtype is dtype, "operands of different types")
    if dtype is DType.bool:
        name = _ON_BOOLS.get(name, name)
    op = SCALAR_OPS[name]
    expect(kind_of(dtype) in op.accepts and not dtype.is_half, "an operation that its type lacks")
    args = [x.expand(shape) if isinstance(x, Value) else constant(x, dtype, shape) for x in operands]
    return make(_MAPS[name], args, shape, DType.bool if op.compares else dtype)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """At least one of the choices is a tensor."""
    expect(condition.dtype is DType.bool, "a condition that is not bool")
    return apply("where", condition, chosen, otherwise)


def overlay(patch: Value, background: Value, conditions: Iterable[Index], subscripts: Sequence[Index]) -> Value:
    """`patch[subscripts]` where no condition is negative, over the axes of the background."""
    expect(patch.dtype is background.dtype, "operands of different types")
    if patch.is_empty or background.is_empty:
        return background
    open_conditions = tuple(dict.fromkeys(c for c in conditions if not never_negative(c)))
    if any(never_negative(-1 - condition) for condition in open_conditions):
        return background
    if not open_conditions:
        return patch.view(background.shape, subscripts)
    return make(ir.Overlay(open_conditions, tuple(subscripts)), [patch, background], background.shape, patch.dtype)


def padded(source: Value, shape: Shape, subscripts: Sequence[Index], number: Number, *conditions: Index) -> Value:
    """A view that gives a number wherever its subscripts are out of bounds or a condition is negative."""
    bounds = [side for at, size in zip(subscripts, source.shape) for side in (at, size - 1 - at)]
    return overlay(source, constant(number, source.dtype, shape), [*bounds, *conditions], subscripts)


def concat(parts: Sequence[Value], dim: int) -> Value:
    first = parts[0]
    for part in parts:
        expect(part.dtype is first.dtype and part.ndim == first.ndim, "unlike operands")
        expect(without(part.shape, [dim]) == without(first.shape, [dim]), "sizes that may differ")
    shape = replaced(first.shape, dim, sum(part.shape[dim] for part in parts))
    parts = [part for part in parts if not part.is_empty]
    return parts[0] if len(parts) == 1 else make(ir.Concat(dim), parts, shape, first.dtype)


def kind_of(dtype: DType) -> str:
    return "f" if dtype.is_float else "b" if dtype is DType.bool else "i"


def replaced(indices: Sequence[Index], dim: int, index: Index) -> Shape:
    return (*indices[:dim], index, *indices[dim + 1 :])


def without(indices: Sequence[Index], dims: Sequence[int]) -> Shape:
    return tuple([index for dim, index in enumerate(indices) if dim not in dims])


@lru_cache(maxsize=1024)
def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    if len(first) < len(second):
        first, second = second, first
    second = (1,) * (len(first) - len(second)) + second
    expect(all(a == b or 1 in (a, b) for a, b in zip(first, second)), "sizes that may not broadcast")
    return tuple(b if a == 1 else a for a, b in zip(first, second))


@lru_cache(maxsize=1024)
def _broadcasting(old: Shape, new: Shape) -> Shape:
    expect(broadcast_shapes(old, new) == new, "sizes that may not broadcast")
    return tuple(0 if size == 1 else axis for size, axis in zip(old, axes_of(new)[len(new) - len(old) :]))


@lru_cache(maxsize=1024)
def _reshaping(old: Shape, new: Shape) -> Shape:
    """Each run of dimensions that keeps its element count is reshaped alone, which keeps the formulas short."""
    if 0 in old or 0 in new:
        expect(0 in old and 0 in new, "sizes that may differ")
        return ()
    axes = axes_of(new)
    ends = {product(new[:end]): end for end in range(len(new) + 1)}
    subscripts: list[Index] = []
    start = 0
    for stop in range(1, len(old) + 1):
        end = len(new) if stop == len(old) else ends.get(product(old[:stop]))
        if end is not None:
            offset = flatten(axes[start:end], dense_strides(new[start:end]))
            subscripts += unflatten(offset, old[len(subscripts) : stop])
            start = end
    return tuple(subscripts)


def combiner_for(combiner: Combiner, dtype: DType) -> Combiner:
    expect(not dtype.is_half, "accumulation in a half type")
    if dtype is DType.bool and combiner in _ON_BOOLS:
        return "maximum" if combiner == "add" else "minimum"
    return combiner
