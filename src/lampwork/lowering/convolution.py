"""Convolutions in any number of dimensions, their transposes and gradients, and the unfolding that underlies them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, resized, shapes
from lampwork.ir.graph import Convolution, Shape, axes_of
from lampwork.ir.index import Index, ceil_div, dense_strides, estimate, flatten, product
from lampwork.lowering.matmul import matmul
from lampwork.lowering.promotion import same_floats
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.value import Value, expect, make
from lampwork.lowering.windows import Sliding, window_counts

Sizes = Sequence[int]

# Of the multiplications that a transposed convolution needs, for a plain one that also multiplies padding.
_MOST_BORDER, _MOST_MIRRORED = 1.2, 2


def _convolve(x: Value, weight: Value, sliding: Sliding, groups: int, shape: Shape) -> Value:
    expect(x.ndim == weight.ndim and x.shape[1] == weight.shape[1] * groups, "eager raises")
    op = Convolution(sliding.stride, sliding.padding, sliding.dilation, groups)
    return make(op, [x.widen(), weight.widen()], shape, x.dtype.computed_as)


def _convolve_transposed(x: Value, weight: Value, sliding: Sliding, groups: int, shape: Shape) -> Value:
    """`weight` is `[c, o / groups, *window]`, for `x [n, c, *places]` and a result `[n, o, *space]`."""
    expect(x.ndim == weight.ndim and x.shape[1] == weight.shape[0] and not x.is_empty, "eager may raise")
    rank, (batch, channels, *places) = sliding.rank, x.shape
    padding = tuple(d * (k - 1) - p for k, d, p in zip(sliding.window, sliding.dilation, sliding.padding))
    is_mostly_padding = estimate(product(shape[2:])) > _MOST_MIRRORED * estimate(product(places))
    if set(sliding.stride) == {1} and min(padding) >= 0 and not is_mostly_padding:
        swapped = weight.reshape((groups, channels // groups, *weight.shape[1:])).transpose(1, 2)
        mirrored = swapped.reshape((shape[1], channels // groups, *sliding.window)).flip(range(2, x.ndim))
        return _convolve(x, mirrored, Sliding(sliding.window, sliding.stride, padding, sliding.dilation), groups, shape)
    # Spacing the input out with zeros would multiply the work by the stride in each dimension.
    if _suits_phases(sliding, places):
        return _convolve_in_phases(x, weight, sliding, groups, shape)
    filters = weight.reshape((groups, channels // groups, product(weight.shape[1:]))).transpose()
    pixels = x.reshape((batch, groups, channels // groups, product(places)))
    columns = matmul(filters.expand((batch, *filters.shape)), pixels).reshape((*shape[:2], *sliding.window, *places))
    return sliding.fold(_swap_halves(columns, rank), shape[2:])


def _suits_phases(sliding: Sliding, places: Sequence[Index]) -> bool:
    """Each phase must have the same taps, and the border, which multiplies padding, must be a small part."""
    if set(sliding.dilation) != {1} or not all(isinstance(k, int) for k in sliding.window):
        return False
    taps = [k // s for k, s in zip(sliding.window, sliding.stride)]
    is_even = all(k % s == 0 and p <= k - s for k, s, p in zip(sliding.window, sliding.stride, sliding.padding))
    with_border = math.prod([estimate(size) + count - 1 for size, count in zip(places, taps)])
    return is_even and max(taps) > 1 and with_border <= _MOST_BORDER * estimate(product(places))


def _convolve_in_phases(x: Value, weight: Value, sliding: Sliding, groups: int, shape: Shape) -> Value:
    """The results at each place within a stride are a plain convolution, with their own taps of the window."""
    rank, (batch, channels), strides = sliding.rank, x.shape[:2], sliding.stride
    taps, phases = [k // s for k, s in zip(sliding.window, strides)], product(strides)
    split = (groups, weight.shape[1], *strides, channels // groups, *taps)
    group, filter_, *rest = axes_of(split)
    within = [phase + s * (count - 1 - tap) for phase, s, count, tap in zip(rest, strides, taps, rest[rank + 1 :])]
    filters = weight.view(split, [group * (channels // groups) + rest[rank], filter_, *within])
    filters = filters.reshape((shape[1] * phases, channels // groups, *taps))
    # With `output_padding`, the last results lie past every window.
    counts = [ceil_div(size + p, s) for size, p, s in zip(shape[2:], sliding.padding, strides)]
    plain = Sliding.of(rank, taps, 1, [count - 1 for count in taps], 1)
    parts = _convolve(x, filters, plain, groups, (batch, shape[1] * phases, *counts))
    woven = (batch, shape[1], *[size for pair in zip(counts, strides) for size in pair])
    sample, channel, *pairs = axes_of(woven)
    phase = flatten(tuple(pairs[1::2]), dense_strides(strides))
    result = parts.view(woven, [sample, channel * phases + phase, *pairs[::2]])
    result = result.reshape((batch, shape[1], *[count * s for count, s in zip(counts, strides)]))
    for dim, p in enumerate(sliding.padding, 2):
        result = result.slice(dim, p, shape[dim])
    return result


def _swap_halves(x: Value, rank: int) -> Value:
    """Between `[..., *window, *places]` and `[..., *places, *window]`."""
    order = list(range(x.ndim))
    return x.permute(order[: -2 * rank] + order[-rank:] + order[-2 * rank : -rank])


def _weight_gradient(x: Value, grad: Value, sliding: Sliding, groups: int, shape: Shape) -> Value:
    """For each filter, the sum over the batch and the places of the gradient times the window."""
    rank, (batch, filters, *places) = sliding.rank, grad.shape
    terms = batch * product(places)
    windows = sliding.windows((*x.shape[:2], *places)).of(x.widen(), 0)
    if filters == groups and shape[1] == 1:  # depthwise: each product would be a single row
        products = windows * grad.widen().spread(windows.shape, range(grad.ndim))
        return products.sum([0, *range(2, 2 + rank)]).reshape(shape)
    by_channel = windows.permute([1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)])
    columns = by_channel.reshape((groups, product(shape[1:]), terms))
    rows = grad.widen().transpose(0, 1).reshape((groups, filters // groups, terms))
    return matmul(rows, columns.transpose()).reshape(shape)


@lowers("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    same_floats(x, weight, bias)
    expect(isinstance(groups, int) and x.ndim > 2, "a symbolic setting")
    # A plain convolution takes its window from the weight's shape, where it may be symbolic.
    sliding = Sliding.of(x.ndim - 2, weight.shape[2:] if transposed else 1, stride, padding, dilation)
    result = (_convolve_transposed if transposed else _convolve)(x, weight, sliding, groups, call.shape)
    return result if bias is None else result + bias.widen().spread(call.shape, [1])


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: Shape | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    needed: Sequence[bool],
) -> list[Value | None]:
    same_floats(grad, x, weight)
    expect(isinstance(groups, int) and not x.is_empty, "a symbolic setting, or nothing to convolve")
    sliding = Sliding.of(x.ndim - 2, weight.shape[2:], stride, padding, dilation)
    convolve, pair = (_convolve, (grad, x)) if transposed else (_convolve_transposed, (x, grad))
    return [
        convolve(grad, weight, sliding, groups, x.shape) if needed[0] else None,
        _weight_gradient(*pair, sliding, groups, weight.shape) if needed[1] else None,
        grad.widen().sum([0, *range(2, grad.ndim)]) if needed[2] else None,
    ]


@lowers("im2col")
def unfold(call: Call, x: Value, window: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    same_floats(x)
    sliding = Sliding.of(2, window, stride, padding, dilation)
    windows = sliding.windows((*x.shape[:-2], *sliding.places(x.shape[-2:])))
    return _swap_halves(windows.of(x, 0), 2).reshape(call.shape)


@lowers("col2im")
def fold(call: Call, x: Value, size: Shape, window: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    same_floats(x)
    sliding, space = Sliding.of(2, window, stride, padding, dilation), call.shape[-2:]
    columns = x.reshape((*call.shape[:-2], *sliding.window, *sliding.places(space)))
    return sliding.fold(_swap_halves(columns, 2), space)


@lowers("unfold_backward")
def unfold_backward(call: Call, grad: Value, sizes: Shape, dim: int, size: int, step: int) -> Value:
    expect(grad.dtype.is_float and sizes, "eager may raise")
    dim %= len(sizes)
    last = len(sizes) - 1
    return Sliding.of(1, size, step, 0, 1).fold(grad.transpose(dim, last), (sizes[dim],)).transpose(dim, last)


# Shapes


@shapes("convolution")
def _convolution_shape(n: ShapeEnv, x: TensorSpec, weight: TensorSpec, bias: Any, *settings: Any) -> Dims:
    stride, padding, dilation, transposed, extra, groups = settings
    n.pin_settings(groups, *stride, *dilation)
    n.pin(x.shape[1])
    n.pin_shapes(weight, bias)
    space, window = x.shape[2:], weight.shape[2:]
    if not transposed:
        return [x.shape[0], weight.shape[0], *window_counts(n, space, window, stride, padding, dilation)]
    columns = zip(space, window, *[each * (len(space) // len(each)) for each in (stride, padding, dilation, extra)])
    sizes = [(size - 1) * s - 2 * p + d * (k - 1) + e + 1 for size, k, s, p, d, e in columns]
    n.within([1] * len(sizes), sizes)
    return [x.shape[0], weight.shape[1] * groups, *sizes]


@shapes("convolution_backward")
def _convolution_gradient_shapes(n: ShapeEnv, grad: TensorSpec, x: TensorSpec, weight: TensorSpec, *rest: Any) -> Any:
    n.same(_convolution_shape(n, x, weight, None, *rest[1:-1]), grad)
    return (list(x.shape),)


@shapes("im2col")
def _unfolded_shape(n: ShapeEnv, x: TensorSpec, window: Dims, dilation: Dims, padding: Dims, stride: Dims) -> Dims:
    places = window_counts(n, x.shape[-2:], window, stride, padding, dilation)
    return [*x.shape[:-3], x.shape[-3] * product(window), product(places)]


@shapes("col2im")
def _folded_shape(n: ShapeEnv, x: TensorSpec, size: Dims, window: Dims, *settings: Dims) -> Dims:
    shape = [*x.shape[:-2], x.shape[-2] // product(window), *size]
    n.same(_unfolded_shape(n, replace(x, shape=tuple(shape)), window, *settings), x)
    return shape


@shapes("unfold_backward")
def _unfold_gradient_shape(n: ShapeEnv, grad: TensorSpec, sizes: Dims, dim: int, size: int, step: int) -> Dims:
    n.same([*resized(sizes, dim, *window_counts(n, [sizes[dim]], size, step, 0, 1)), size], grad)
    return sizes
