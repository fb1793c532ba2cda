"""Operators that join, pad or rearrange tensors without computing on their elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, assume, like_first, resized, shapes
from lampwork.graph.view_rules import VIEW_RULES
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import Index, dense_strides, maximum, minimum, never_negative
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.scattering import scatter
from lampwork.lowering.value import Number, Value, concat, constant, expect, iota, overlay, padded, replaced, without
from lampwork.lowering.views import from_the_front, slice_start


@lowers("cat")
def cat(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    # Eager skips a tensor of shape [0] whatever the rank of the others.
    parts = [tensor.to(call.dtype) for tensor in tensors if tensor.shape != (0,)]
    return concat(parts, parts[0].dim(dim)) if parts else constant(0, call.dtype, (0,))


@lowers("stack")
def stack(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    return concat([tensor.to(call.dtype).unsqueeze(dim) for tensor in tensors], dim % len(call.shape))


@lowers("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return x.flip(map(x.dim, dims))


@lowers("roll")
def roll(call: Call, x: Value, shifts: Sequence[Index], dims: Sequence[int]) -> Value:
    if x.is_empty:
        return x
    if not dims:
        return roll(call, x.reshape([x.count(range(x.ndim))]), shifts, [0]).reshape(x.shape)
    expect(x.ndim and len(shifts) == len(dims), "eager raises")
    subscripts = list(axes_of(x.shape))
    for shift, dim in zip(shifts, map(x.dim, dims)):
        subscripts[dim] = (subscripts[dim] + -shift % x.shape[dim]) % x.shape[dim]
    return x.view(x.shape, subscripts)


@lowers("repeat")
def repeat(call: Call, x: Value, repeats: Shape) -> Value:
    axes = axes_of(call.shape)[len(call.shape) - x.ndim :]
    return x.view(call.shape, [] if x.is_empty else [axis % size for axis, size in zip(axes, x.shape)])


@lowers("pixel_shuffle")
def pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    *outer, channel, row, column = axes_of(call.shape)
    source_channel = (channel * factor + row % factor) * factor + column % factor
    return x.view(call.shape, [*outer, source_channel, row // factor, column // factor])


@lowers("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Value, factor: int) -> Value:
    *outer, channel, row, column = axes_of(call.shape)
    within = (row * factor + channel // factor % factor, column * factor + channel % factor)
    return x.view(call.shape, [*outer, channel // (factor * factor), *within])


@lowers("channel_shuffle")
def channel_shuffle(call: Call, x: Value, groups: Index) -> Value:
    axes = axes_of(x.shape)
    return x.view(x.shape, replaced(axes, 1, axes[1] % groups * (x.shape[1] // groups) + axes[1] // groups))


# Padding


def _unpadded(shape: Shape, padding: Shape) -> list[Index]:
    """Where each element of a padded tensor would be in the original. The padding starts at the last dimension."""
    subscripts = list(axes_of(shape))
    for from_the_end, before in enumerate(padding[::2]):
        subscripts[-1 - from_the_end] -= before
    return subscripts


@lowers("constant_pad_nd", any_number=True)
def constant_pad(call: Call, x: Value, padding: Shape, value: Number) -> Value:
    return padded(x, call.shape, _unpadded(call.shape, padding), value)


def _reflected(position: Index, size: Index) -> Index:
    return size - 1 - maximum(size - 1 - maximum(position, -position), maximum(position, -position) - size + 1)


def _replicated(position: Index, size: Index) -> Index:
    return minimum(maximum(position, 0), size - 1)


def _register_edge_padding(name: str, fold: Callable[[Index, Index], Index]) -> None:
    def sources(dtype: DType, original: Shape, result: Shape, padding: Shape) -> dict[int, Index]:
        """For each padded dimension, where an element of the result comes from."""
        expect(fold is _replicated or all(map(never_negative, padding)), "a reflection of what is cropped")
        expect(dtype is not DType.bool, "eager raises")
        subscripts = _unpadded(result, padding)
        moved = [dim for dim, axis in enumerate(axes_of(original)) if subscripts[dim] != axis]
        return {dim: fold(subscripts[dim], original[dim]) for dim in moved}

    @lowers(" ".join(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def pad(call: Call, x: Value, padding: Shape) -> Value:
        folded = sources(x.dtype, x.shape, call.shape, padding)
        return x.view(call.shape, [folded.get(dim, axis) for dim, axis in enumerate(axes_of(call.shape))])

    @lowers(" ".join(f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def backward(call: Call, grad: Value, x: Value, padding: Shape) -> Value:
        folded = sources(x.dtype, x.shape, grad.shape, padding)
        places = [iota(grad.shape, folded[dim]) if dim in folded else at for dim, at in enumerate(axes_of(grad.shape))]
        return scatter(x.full(0), grad, places, "add")


_register_edge_padding("reflection", _reflected)
_register_edge_padding("replication", _replicated)


# One tensor laid over another


@lowers("tril")
def tril(call: Call, x: Value, diagonal: Index) -> Value:
    axes = axes_of(x.shape)
    return overlay(x, x.full(0), [axes[-2] - axes[-1] + diagonal], axes)


@lowers("triu")
def triu(call: Call, x: Value, diagonal: Index) -> Value:
    axes = axes_of(x.shape)
    return overlay(x, x.full(0), [axes[-1] - axes[-2] - diagonal], axes)


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Value, patch: Value, dim: int, start: Index | None, end: Index | None, step: Index
) -> Value:
    dim, axes = x.dim(dim), axes_of(x.shape)
    expect(patch.ndim == x.ndim and without(patch.shape, [dim]) == without(x.shape, [dim]), "sizes that may differ")
    offset = axes[dim] - slice_start(start, x.shape[dim])
    conditions = [offset, (patch.shape[dim] - 1) * step - offset, -(offset % step)]
    return overlay(patch.to(x.dtype), x, conditions, replaced(axes, dim, offset // step))


@lowers("select_scatter")
def select_scatter(call: Call, x: Value, patch: Value, dim: int, position: Index) -> Value:
    dim, axes = x.dim(dim), axes_of(x.shape)
    expect(patch.shape == without(x.shape, [dim]), "sizes that may differ")
    offset = axes[dim] - from_the_front(position, x.shape[dim])
    return overlay(patch.to(x.dtype), x, [offset, -offset], without(axes, [dim]))


@lowers("diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, patch: Value, offset: int, first: int, second: int) -> Value:
    first, second, axes = x.dim(first), x.dim(second), axes_of(x.shape)
    expect(patch.shape[:-1] == without(x.shape, [first, second]), "sizes that may differ")
    distance = axes[second] - axes[first] - offset
    subscripts = (*without(axes, [first, second]), axes[first if offset >= 0 else second])
    return overlay(patch.to(x.dtype), x, [distance, -distance], subscripts)


@lowers("diag_embed")
def diag_embed(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    return diagonal_scatter(call, constant(0, x.dtype, call.shape), x, offset, first, second)


@lowers("slice_backward")
def slice_backward(call: Call, grad: Value, sizes: Shape, dim: int, start: Index, end: Index, step: Index) -> Value:
    return slice_scatter(call, constant(0, grad.dtype, call.shape), grad, dim, start, end, step)


@lowers("select_backward")
def select_backward(call: Call, grad: Value, sizes: Shape, dim: int, position: Index) -> Value:
    return select_scatter(call, constant(0, grad.dtype, call.shape), grad, dim, position)


@lowers("diagonal_backward")
def diagonal_backward(call: Call, grad: Value, sizes: Shape, offset: int, first: int, second: int) -> Value:
    return diag_embed(call, grad, offset, first, second)


@lowers("block_diag")
def block_diag(call: Call, tensors: Sequence[Value]) -> Value:
    result, (row, column) = constant(0, call.dtype, call.shape), axes_of(call.shape)
    for tensor in tensors:
        block = tensor.to(call.dtype).reshape((1,) * (2 - tensor.ndim) + tensor.shape)
        height, width = block.shape
        result = overlay(block, result, [row, height - 1 - row, column, width - 1 - column], [row, column])
        row, column = row - height, column - width
    return result


@lowers("rot90")
def rot90(call: Call, x: Value, turns: int, dims: Sequence[int]) -> Value:
    first, second = map(x.dim, dims)
    flipped = x.flip([[], [second], [first, second], [first]][turns % 4])
    return flipped.transpose(first, second) if turns % 2 else flipped


@lowers("narrow_copy")
def narrow_copy(call: Call, x: Value, dim: int, start: Index, length: Index) -> Value:
    dim = x.dim(dim)
    return x.slice(dim, from_the_front(start, x.shape[dim]), length)


# Shapes


shapes("tril triu flip roll")(like_first)


@shapes("cat")
def _concatenated_shape(n: ShapeEnv, parts: list[TensorSpec], dim: int) -> Dims:
    first, *others = [part.shape for part in parts if part.shape != (0,)] or [(0,)]
    n.same(resized(first, dim), *[resized(shape, dim) for shape in others])
    return resized(first, dim, sum(shape[dim] for shape in (first, *others)))


@shapes("stack")
def _stacked_shape(n: ShapeEnv, parts: list[TensorSpec], dim: int) -> Dims:
    shape = n.same(parts[0].shape, *parts[1:])
    shape.insert(dim % (len(shape) + 1), len(parts))
    return shape


@shapes("repeat")
def _repeated_shape(n: ShapeEnv, x: TensorSpec, times: Dims) -> Dims:
    return [size * count for size, count in zip([*[1] * (len(times) - len(x.shape)), *x.shape], times)]


def _divided(n: ShapeEnv, size: Index, factor: Index) -> Index:
    assume(n.test("eq", size % factor, 0))
    return size // factor


@shapes("pixel_shuffle")
def _shuffled_shape(n: ShapeEnv, x: TensorSpec, factor: int) -> Dims:
    *outer, channels, height, width = x.shape
    return [*outer, _divided(n, channels, factor * factor), height * factor, width * factor]


@shapes("pixel_unshuffle")
def _unshuffled_shape(n: ShapeEnv, x: TensorSpec, factor: int) -> Dims:
    *outer, channels, height, width = x.shape
    return [*outer, channels * factor * factor, _divided(n, height, factor), _divided(n, width, factor)]


@shapes("channel_shuffle")
def _channel_shuffled_shape(n: ShapeEnv, x: TensorSpec, groups: Index) -> Dims:
    n.pin_settings(groups)
    _divided(n, x.shape[1], n.value(groups))
    return list(x.shape)


@shapes("constant_pad_nd")
def _padded_shape(n: ShapeEnv, x: TensorSpec, amounts: Dims, *value: Any) -> Dims:
    shape = list(x.shape)
    for dim, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]), 1):
        assume(all(n.test("ge", shape[-dim] + change, 0) for change in (before, after, before + after)))
        shape[-dim] += before + after
    return shape


def _register_edge_padding_shapes(name: str) -> None:
    @shapes(" ".join(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def forward(n: ShapeEnv, x: TensorSpec, amounts: Dims) -> Dims:
        if name == "reflection":
            n.within(amounts, [x.shape[-1 - at // 2] - 1 for at in range(len(amounts))])
        return _padded_shape(n, x, amounts)

    @shapes(" ".join(f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def backward(n: ShapeEnv, grad: TensorSpec, x: TensorSpec, amounts: Dims) -> Dims:
        n.same(forward(n, x, amounts), grad)
        return list(x.shape)


_register_edge_padding_shapes("reflection")
_register_edge_padding_shapes("replication")


def _register_view_inverse_shapes(view: str) -> None:
    @shapes(f"{view}_scatter")
    def scattered(n: ShapeEnv, x: TensorSpec, patch: TensorSpec, *place: Any) -> Dims:
        n.same([size for size, _ in VIEW_RULES[view](n, x, *place)], patch)
        return list(x.shape)

    @shapes(f"{view}_backward")
    def backward(n: ShapeEnv, grad: TensorSpec, sizes: Dims, *place: Any) -> Dims:
        return scattered(n, replace(grad, shape=tuple(sizes), strides=dense_strides(sizes)), grad, *place)


for _view in ("slice", "select", "diagonal"):
    _register_view_inverse_shapes(_view)


@shapes("diag_embed")
def _embedded_shape(n: ShapeEnv, x: TensorSpec, offset: int, first: int, second: int) -> Dims:
    *shape, length = x.shape
    for dim in sorted(dim % (len(x.shape) + 1) for dim in (first, second)):
        shape.insert(dim, length + abs(offset))
    return shape


@shapes("block_diag")
def _block_diagonal_shape(n: ShapeEnv, blocks: list[TensorSpec]) -> Dims:
    return [sum((1, 1, *block.shape)[dim] for block in blocks) for dim in (-2, -1)]


@shapes("rot90")
def _rotated_shape(n: ShapeEnv, x: TensorSpec, turns: int, dims: Sequence[int]) -> Dims:
    shape, (first, second) = list(x.shape), dims
    if turns % 2:
        shape[first], shape[second] = shape[second], shape[first]
    return shape


@shapes("narrow_copy")
def _narrowed_shape(n: ShapeEnv, x: TensorSpec, dim: int, start: Index, length: Index) -> Dims:
    start = start if n.test("ge", start, 0) else start + x.shape[dim]
    n.within([0, start + length], [start, x.shape[dim]])
    return resized(x.shape, dim, length)
