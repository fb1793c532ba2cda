"""Pooling: a reduction over a view that lays each window out along extra dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import dense_strides, flatten
from lampwork.lowering.registry import Call, Rule, lowers
from lampwork.lowering.value import Number, Value, constant, expect, iota, padded, where


def per_dimension(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = [setting] if isinstance(setting, int) else setting
    expect(len(values) in (1, rank) and all(isinstance(value, int) for value in values), "a symbolic setting")
    return tuple(values) * (rank // len(values))


@dataclass(frozen=True)
class Windows:
    """Windows over the last dimensions of a tensor, as a view of shape `[*outer, *places, *window]`."""

    shape: Shape
    subscripts: Shape
    rank: int
    conditions: Shape = ()

    @property
    def dims(self) -> range:
        return range(len(self.shape) - self.rank, len(self.shape))

    def of(self, x: Value, outside: Number) -> Value:
        return padded(x, self.shape, self.subscripts, outside, *self.conditions)


def sliding(
    result: Shape, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Windows:
    rank, shape = len(kernel), (*result, *kernel)
    axes = axes_of(shape)
    places, within = axes[-2 * rank : -rank], axes[-rank:]
    inner = [place * s + at * d - p for place, at, s, p, d in zip(places, within, stride, padding, dilation)]
    return Windows(shape, (*axes[: -2 * rank], *inner), rank)


def largest_in(x: Value, windows: Windows, with_places: bool) -> tuple[Value, Value | None]:
    """The maximum of each window, and where it is in its plane: the first of equals, but the last of NaNs."""
    expect(x.dtype is not DType.bool and not x.is_empty, "eager raises")
    values = windows.of(x.widen(), x.dtype.lowest)
    best = values.reduce("maximum", windows.dims)
    if not with_places:
        return best, None
    plane = x.shape[-windows.rank :]
    place = iota(windows.shape, flatten(windows.subscripts[-windows.rank :], dense_strides(plane)))
    inside = windows.of(constant(True, DType.bool, x.shape), False)
    rank = where(values.eq(best.kept(windows.shape, windows.dims)) & inside, place, DType.int64.highest)
    first = where(values.isnan(), -1 - place, rank).reduce("minimum", windows.dims)
    return best, where(first < 0, -1 - first, first)


def _max_pool(rank: int) -> Rule:
    def rule(
        call: Call, x: Value, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil: bool
    ) -> tuple[Value, Value | None]:
        settings = [per_dimension(setting, rank) for setting in (kernel, stride or kernel, padding, dilation)]
        return largest_in(x, sliding(call.shape, *settings), 1 in call.wanted)

    return rule


lowers("max_pool2d_with_indices")(_max_pool(2))
lowers("max_pool3d_with_indices")(_max_pool(3))
