"""Sliding windows over the last dimensions of a tensor, and their transpose. Pooling and convolution share them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.graph.shape_rules import Dims, ShapeEnv, assume
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import Index, ceil_div, never_negative
from lampwork.lowering.value import Number, Value, expect, padded


def per_dimension(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = [setting] if isinstance(setting, int) else setting
    expect(len(values) in (1, rank) and all(isinstance(value, int) for value in values), "a symbolic setting")
    return tuple(values) * (rank // len(values))


@dataclass(frozen=True)
class Windows:
    """A view of shape `[*outer, *places, *window]`, of which only the elements that meet the conditions count."""

    shape: Shape
    subscripts: Shape
    rank: int
    conditions: Shape = ()

    @property
    def dims(self) -> range:
        return range(len(self.shape) - self.rank, len(self.shape))

    def of(self, x: Value, outside: Number) -> Value:
        return padded(x, self.shape, self.subscripts, outside, *self.conditions)

    def sums(self, x: Value) -> Value:
        return self.of(x.widen(), 0).sum(self.dims)


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at even steps."""

    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, *settings: int | Sequence[Index]) -> Sliding:
        return cls(*[per_dimension(setting, rank) for setting in settings])  # type: ignore[arg-type]

    @property
    def rank(self) -> int:
        return len(self.window)

    def places(self, space: Shape) -> Shape:
        settings = zip(space, self.window, self.stride, self.padding, self.dilation)
        return tuple((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in settings)

    def windows(self, result: Shape) -> Windows:
        rank, shape = self.rank, (*result, *self.window)
        axes = axes_of(shape)
        settings = zip(axes[-2 * rank : -rank], axes[-rank:], self.stride, self.padding, self.dilation)
        return Windows(shape, (*axes[: -2 * rank], *[at * s + tap * d - p for at, tap, s, p, d in settings]), rank)

    def fold(self, windows: Value, space: Shape) -> Value:
        """Adds up `[*outer, *places, *window]` where the windows overlap. Each result reads its own terms."""
        rank = self.rank
        # Without dilation, only one tap in each stride can reach a given element.
        most = [k if d > 1 else ceil_div(k, s) for k, s, d in zip(self.window, self.stride, self.dilation)]
        # A window that is nearly as long as its row has fewer places than taps.
        extents = windows.shape[-2 * rank : -rank]
        by_place = [isinstance(n, int) and isinstance(k, int) and n < k for n, k in zip(extents, most)]
        shape = (*windows.shape[: -2 * rank], *space, *[n if by else k for n, k, by in zip(extents, most, by_place)])
        axes = axes_of(shape)
        places, taps, conditions = [], [], []
        settings = self.stride, self.padding, self.dilation, by_place
        for at, n, s, p, d, counts_places in zip(axes[-2 * rank : -rank], axes[-rank:], *settings):
            if counts_places:
                places.append(n)
                taps.append((at + p - n * s) // d)
                conditions.append(-((at + p - n * s) % d))
            elif d > 1:
                places.append((at + p - n * d) // s)
                taps.append(n)
                conditions.append(-((at + p - n * d) % s))
            else:
                places.append((at + p) // s - n)
                taps.append((at + p) % s + n * s)
        return Windows(shape, (*axes[: -2 * rank], *places, *taps), rank, tuple(conditions)).sums(windows)


def adaptive_bounds(place: Index, size: Index, count: Index) -> tuple[Index, Index]:
    """Where one of `count` windows that cover `size` elements starts and ends."""
    return place * size // count, ceil_div((place + 1) * size, count)


def adaptive(space: Shape, result: Shape) -> Windows:
    """Windows that cover `space` to give the last dimensions of `result`. Each is as long as the longest."""
    rank = len(space)
    shape = (*result, *map(_longest, space, result[-rank:]))
    axes = axes_of(shape)
    inner, conditions = [], []
    for place, tap, size, count in zip(axes[-2 * rank : -rank], axes[-rank:], space, result[-rank:]):
        start, end = adaptive_bounds(place, size, count)
        inner.append(start + tap)
        conditions.append(end - 1 - start - tap)
    return Windows(shape, (*axes[: -2 * rank], *inner), rank, tuple(conditions))


def _longest(size: Index, count: Index) -> Index:
    expect(size != 0 and count != 0, "no windows")
    if isinstance(size, int) and isinstance(count, int):
        return max(-(-(place + 1) * size // count) - place * size // count for place in range(count))
    return size // count if size % count == 0 else ceil_div(size, count) + 1


def window_counts(n: ShapeEnv, space: Dims, *settings: int | Dims, rounds_up: bool = False) -> list[Index]:
    """For a shape rule. The settings are the window, stride, padding and dilation."""
    lists = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    counts = []
    for size, k, s, p, d in zip(space, *[given * (len(space) // len(given)) for given in lists]):
        room = size + 2 * p - d * (k - 1) - 1 + (s - 1) * rounds_up
        assume(n.test("ge", room, 0))
        # Rounding up may not add a window that starts past the end.
        is_past = rounds_up and not never_negative(d * (k - 1) + 1 - p - s) and n.test("ge", room // s * s, size + p)
        counts.append(room // s + (not is_past))
    return counts
