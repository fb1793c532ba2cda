"""Interpolation to a new size, and sampling at the points of a grid."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, shapes
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import Index, never_negative
from lampwork.lowering.indexing import gather
from lampwork.lowering.maths import clamp, floor, fma, maximum, minimum
from lampwork.lowering.promotion import same_floats
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.scattering import scatter
from lampwork.lowering.value import Unsupported, Value, arange, constant, expect, replaced, where
from lampwork.passes.scalars import convert

# For each place of a result, where a term is read and what it is multiplied by.
Taps = list[tuple[Value, Value]]


def _at(dim: int, shape: Shape, positions: Value) -> list[Index | Value]:
    axes = axes_of(shape)
    return [*axes[:dim], positions.spread(shape, [dim]), *axes[dim + 1 :]]


def _read(x: Value, dim: int, positions: Value) -> Value:
    shape = replaced(x.shape, dim, positions.shape[0])
    return gather(x, shape, _at(dim, shape, positions))


def _add_back(grad: Value, dim: int, size: Index, terms: Sequence[tuple[Value, Value]]) -> Value:
    total = constant(0, grad.dtype, replaced(grad.shape, dim, size))
    for positions, updates in terms:
        total = scatter(total, updates, _at(dim, grad.shape, positions), "add")
    return total


# Nearest neighbours


def _single(number: float) -> float:
    return convert(number, DType.float32) or 0.0


def _whole_factor(size: Index, count: Index, factor: float | None) -> int | None:
    """A power of two by which the size grows. Eager's arithmetic is then exact."""
    times = count // size
    exact = isinstance(times, int) and times * size == count and times.bit_count() == 1 and factor in (None, times)
    return times if exact and isinstance(times, int) else None


def _nearest(size: Index, count: Index, factor: float | None, centred: bool, dtype: DType) -> Value:
    """Eager has several kernels for this, which round differently. We take the call only where they all agree."""
    if not (isinstance(size, int) and isinstance(count, int) and isinstance(factor, float | None)):
        raise Unsupported("a symbolic size, with a factor that rounds")
    expect(count not in (size, 2 * size), "a factor that only some of eager's kernels use")
    ratio = 1 / factor if factor else size / count
    scale, offset = _single(ratio), 0.5 * centred
    for place in range(count):
        exact = (place + offset) * scale
        sources = [exact, _single(exact - offset) + offset, _single(_single(exact) - offset) + offset]
        sources += [(place + offset) * ratio] * (dtype is DType.float64)
        expect(len({math.floor(_single(source)) for source in sources}) == 1, "a place that eager's kernels dispute")
    return minimum(((arange(count).to(DType.float32) + offset) * scale).to(DType.int64), size - 1)


def _register_nearest(name: str, centred: bool) -> None:
    @lowers(" ".join(f"{name}{rank}d.default" for rank in (1, 2, 3)))
    def nearest(call: Call, x: Value, size: Shape, *factors: float | None) -> Value:
        expect((x.dtype.is_float or x.dtype is DType.uint8) and not x.is_empty, "eager may raise")
        axes = axes_of(call.shape)
        places: list[Index | Value] = [*axes[:2]]
        for dim, factor in enumerate(factors, 2):
            if times := _whole_factor(x.shape[dim], call.shape[dim], factor):
                places.append(axes[dim] // times)
            else:
                places.append(
                    _nearest(x.shape[dim], call.shape[dim], factor, centred, x.dtype).spread(call.shape, [dim])
                )
        return gather(x, call.shape, places)

    @lowers(" ".join(f"{name}{rank}d_backward.default" for rank in (1, 2, 3)))
    def nearest_backward(call: Call, grad: Value, size: Shape, original: Shape, *factors: float | None) -> Value:
        expect(grad.dtype.is_float and not grad.is_empty, "eager may raise")
        grad = grad.widen()
        for dim, factor in enumerate(factors, 2):
            size_before, count = call.shape[dim], grad.shape[dim]
            if times := _whole_factor(size_before, count, factor):
                grad = grad.reshape((*grad.shape[:dim], size_before, times, *grad.shape[dim + 1 :])).sum([dim + 1])
            else:
                positions = _nearest(size_before, count, factor, centred, grad.dtype)
                grad = _add_back(grad, dim, size_before, [(positions, grad)])
        return grad


_register_nearest("upsample_nearest", centred=False)
_register_nearest("_upsample_nearest_exact", centred=True)


# Linear and cubic interpolation


def _sources(size: Index, count: Index, corners: bool, factor: float | None, dtype: DType) -> Value:
    """Where in the input each place of the result falls, rounded as in eager."""
    places = arange(count).to(dtype)
    if corners:
        return places * (constant(size - 1, dtype) / maximum(constant(count - 1, dtype), 1))
    expect(isinstance(factor, float | None), "a symbolic factor")
    return fma(places + 0.5, constant(1 / factor, dtype) if factor else constant(size, dtype) / count, -0.5)


def _split(source: Value, size: Index) -> tuple[Value, Value]:
    whole = minimum(floor(source).to(DType.int64), size - 1)
    return whole, clamp(source - whole.to(source.dtype), 0, 1)


def _always_differ(size: Index, count: Index) -> bool:
    return never_negative(size - count - 1) or never_negative(count - size - 1)


def _linear_taps(size: Index, count: Index, corners: bool, factor: float | None, dtype: DType) -> Taps:
    differ = _always_differ(size, count)
    if factor and not differ:
        # Eager ignores the factor where the size stays the same.
        expect(size == count, "sizes that may be equal")
        factor = None
    whole, fraction = _split(maximum(_sources(size, count, corners, factor, dtype), 0), size)
    # Where the size stays the same, eager reads one element twice, so its neighbour's NaN stays out.
    step = 1 if differ else constant(size - count, DType.int64).ne(0).to(DType.int64)
    return [(whole, 1 - fraction), (whole if size == count else minimum(whole + step, size - 1), fraction)]


def _cubic_weights(t: Value) -> list[Value]:
    """Keys's cubic convolution, with eager's sharpness."""
    a = -0.75

    def near(x: Value) -> Value:
        return ((a + 2) * x - (a + 3)) * x * x + 1

    def far(x: Value) -> Value:
        return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _cubic_taps(size: Index, count: Index, corners: bool, factor: float | None, dtype: DType) -> Taps:
    expect(_always_differ(size, count) or factor in (None, 1.0), "a factor that only some of eager's kernels use")
    whole, fraction = _split(_sources(size, count, corners, factor, dtype), size)
    return [(clamp(whole + step, 0, size - 1), weight) for step, weight in enumerate(_cubic_weights(fraction), -1)]


def _register_interpolation(names: str, taps_of: Callable[..., Taps]) -> None:
    @lowers(" ".join(f"upsample_{name}.default" for name in names.split()))
    def interpolate(call: Call, x: Value, size: Shape, corners: bool, *factors: float | None) -> Value:
        expect(x.dtype.is_float and not x.is_empty, "eager uses fixed point, or raises")
        x = x.widen()
        for dim, factor in reversed(list(enumerate(factors, 2))):
            taps = taps_of(x.shape[dim], call.shape[dim], corners, factor, x.dtype)
            shape = replaced(x.shape, dim, call.shape[dim])
            x = reduce(operator.add, [_read(x, dim, at) * weight.spread(shape, [dim]) for at, weight in taps])
        return x

    @lowers(" ".join(f"upsample_{name}_backward.default" for name in names.split()))
    def backward(call: Call, grad: Value, size: Shape, original: Shape, corners: bool, *factors: Any) -> Value:
        expect(grad.dtype.is_float and not grad.is_empty, "eager may raise")
        grad = grad.widen()
        for dim, factor in enumerate(factors, 2):
            taps = taps_of(call.shape[dim], grad.shape[dim], corners, factor, grad.dtype)
            terms = [(at, grad * weight.spread(grad.shape, [dim])) for at, weight in taps]
            grad = _add_back(grad, dim, call.shape[dim], terms)
        return grad


_register_interpolation("linear1d bilinear2d trilinear3d", _linear_taps)
_register_interpolation("bicubic2d", _cubic_taps)


# Grid sampling

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _folded_in(at: Value, size: Index, padding: int, corners: bool) -> Value:
    if padding == _REFLECTION and size != 1:
        margin, period = (0, constant(2 * size - 2, at.dtype)) if corners else (0.5, constant(2 * size, at.dtype))
        distance = abs(at + margin)
        extra = distance - floor(distance / period) * period
        at = minimum(extra, period - extra) - margin
    # Eager's clipping turns NaN into zero.
    return at if padding == _ZEROS else minimum(where(at > 0, at, 0), size - 1)


def _grid_taps(coordinate: Value, size: Index, mode: int, padding: int, corners: bool) -> Taps:
    half = constant(size - 1 if corners else size, coordinate.dtype) * 0.5
    at = (coordinate + 1) * half if corners else fma(coordinate + 1, half, -0.5)
    if mode == _CUBIC:
        weights = enumerate(_cubic_weights(at - floor(at)), -1)
        return [(_folded_in(floor(at) + step, size, padding, corners), weight) for step, weight in weights]
    at = _folded_in(at, size, padding, corners)
    if mode == _NEAREST:
        return [(at.map("round"), at.full(1))]
    fraction = at - floor(at)
    return [(floor(at), 1 - fraction), (floor(at) + 1, fraction)]


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    same_floats(x, grid)
    expect(not x.is_empty and mode in (_LINEAR, _NEAREST, _CUBIC if x.ndim == 4 else _LINEAR), "eager may raise")
    expect(not x.dtype.is_half, "eager rounds the coordinates as it goes")
    space, terms = x.shape[2:], []
    # The grid lists its coordinates from the last dimension to the first.
    coordinates = [grid.select(grid.ndim - 1, number) for number in reversed(range(len(space)))]
    taps = [_grid_taps(coordinate, size, mode, padding, corners) for coordinate, size in zip(coordinates, space)]
    for corner in itertools.product(*taps):
        inside = reduce(operator.and_, [(at >= 0) & (at < size) for (at, _), size in zip(corner, space)])
        positions = [where(inside, at, 0).to(DType.int64).unsqueeze(1) for at, _ in corner]
        values = gather(x, call.shape, [*axes_of(call.shape)[:2], *positions])
        weight = reduce(operator.mul, [weight for _, weight in corner])
        # For an infinite coordinate eager gives NaN on a plane, and zero in a volume.
        weight = weight if len(space) == 2 else where(inside, weight, 0)
        terms.append(where(inside.unsqueeze(1), values, 0) * weight.unsqueeze(1))
    return reduce(operator.add, terms)


@lowers("affine_grid_generator")
def affine_grid(call: Call, theta: Value, size: Shape, corners: bool) -> Value:
    expect(theta.dtype.is_float and not theta.dtype.is_half, "eager rounds the coordinates as it goes")
    rank, outer = theta.shape[1], [0, len(call.shape) - 1]
    total = theta.select(2, rank).spread(call.shape, outer)
    for dim, count in enumerate(call.shape[1:-1], 1):
        steps = maximum(constant(count - 1 if corners else count, theta.dtype), 1)
        coordinate = (2 * arange(count) - (count - 1)).to(theta.dtype) / steps
        total = fma(coordinate.spread(call.shape, [dim]), theta.select(2, rank - dim).spread(call.shape, outer), total)
    return total


# Shapes


_RESIZING = [
    *[f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)],
    *[f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")],
    *["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"],
]
shapes(" ".join(_RESIZING))(lambda n, x, size, *rest: [*x.shape[:2], *size])


@shapes(" ".join(f"{name}_backward" for name in _RESIZING))
def _resizing_gradient_shape(n: ShapeEnv, grad: TensorSpec, size: Dims, original: Dims, *rest: Any) -> Dims:
    n.same([*original[:2], *size], grad)
    return original


@shapes("grid_sampler_2d grid_sampler_3d")
def _sampled_shape(n: ShapeEnv, x: TensorSpec, grid: TensorSpec, *rest: Any) -> Dims:
    n.same((x.shape[0], len(x.shape) - 2), (grid.shape[0], grid.shape[-1]))
    return [*x.shape[:2], *grid.shape[1:-1]]


@shapes("affine_grid_generator")
def _grid_shape(n: ShapeEnv, theta: TensorSpec, size: Dims, corners: bool) -> Dims:
    n.same([size[0], len(size) - 2, len(size) - 1], theta)
    return [size[0], *size[2:], len(size) - 2]


@shapes("grid_sampler_2d_backward grid_sampler_3d_backward")
def _sampled_gradients(n: ShapeEnv, grad: TensorSpec, x: TensorSpec, grid: TensorSpec, *settings: Any) -> Any:
    """PyTorch runs these, and a backward pass can't read sizes from a result."""
    return list(x.shape), list(grid.shape)
