"""Turns a view's index formulas back into reshapes, slices and transposes, or failing that into a gather."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lampwork.engines.export.builder import Builder, Tensor
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import (
    Axis,
    Index,
    Maximum,
    binaries,
    dense_strides,
    estimate,
    flatten,
    never_negative,
    product,
    stride_along,
    substitute,
    unflatten,
    variables,
)


def view(b: Builder, source: Tensor, subscripts: Sequence[Index], shape: Shape) -> Tensor:
    """`source[subscripts]` at every element of the shape. What it only repeats is left to be broadcast."""
    offset = flatten(tuple(0 if n == 1 else at for at, n in zip(subscripts, source.shape)), dense_strides(source.shape))
    moving = [axis for axis in axes_of(shape) if isinstance(axis, Axis) and axis in variables(offset)]
    result = tuple(size if axis in moving else 1 for axis, size in zip(axes_of(shape), shape))
    if (strided := _strided(b, source, *_split_axes(offset, moving))) is not None:
        return b.reshape(strided, result)
    return take(b, source, b.index(offset, shape))


def take(b: Builder, source: Tensor, offsets: Tensor) -> Tensor:
    return b.tensor(b.op("Gather", b.reshape(source, [product(source.shape)]), offsets), offsets.shape, source.dtype)


def _split_axes(offset: Index, axes: list[Axis]) -> tuple[Index, list[Axis]]:
    """Splits each axis that a reshape divides, which leaves the offset linear."""
    for atom in binaries(offset):
        axis, divisor = atom.left, atom.right
        if isinstance(atom, Maximum) or not isinstance(axis, Axis) or _has_axes(divisor):
            continue
        if never_negative(divisor - 1) and divisor != axis.extent and axis.extent % divisor == 0:
            high, low = Axis(axis.name + "a", axis.extent // divisor), Axis(axis.name + "b", divisor)
            parts = [part for old in axes for part in ((high, low) if old == axis else (old,))]
            return _split_axes(substitute(offset, {axis: high * divisor + low}), parts)
    return offset, axes


def _strided(b: Builder, source: Tensor, offset: Index, axes: list[Axis]) -> Tensor | None:
    """Reshapes the source so that each axis runs along a dimension of its own, if the strides nest."""
    strides: dict[Axis, Index] = {}
    for axis in axes:
        stride = stride_along(offset, axis)
        if stride is None or _has_axes(stride) or not never_negative(stride - 1):
            return None
        strides[axis] = stride
    nested = sorted(axes, key=lambda axis: -estimate(strides[axis]))
    spans = [product(source.shape), *[strides[axis] for axis in nested], 1]
    if any(outer % inner != 0 for outer, inner in itertools.pairwise(spans)):
        return None
    dims = [outer // inner for outer, inner in itertools.pairwise(spans)]
    extents: list[Index] = [*[axis.extent for axis in nested], 1]
    if dims[-1] == 1:
        dims, extents = dims[:-1], extents[:-1]
    starts = unflatten(substitute(offset, dict.fromkeys(axes, 0)), tuple(dims))
    ends = [start + extent for start, extent in zip(starts, extents)]
    # The outermost is in bounds because the view is.
    if not all(never_negative(size - end) for size, end in zip(dims[1:], ends[1:])):
        return None
    if dims == extents and nested == axes:
        return source
    x = b.reshape(source, dims)
    if dims != extents:
        x = b.tensor(b.op("Slice", x, b.sizes(starts), b.sizes(ends)), extents, x.dtype)
    return b.permute(x, [*map(nested.index, axes), *range(len(axes), len(dims))])


def _has_axes(index: Index) -> bool:
    return any(isinstance(variable, Axis) for variable in variables(index))
