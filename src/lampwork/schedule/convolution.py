"""The four ways to write a convolution as loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Shape
from lampwork.ir.index import Axis, Index, dense_strides, estimate, flatten, product, unflatten
from lampwork.ir.loops import (
    Apply,
    Buffer,
    Constant,
    CoreResult,
    Element,
    Expr,
    Factor,
    Home,
    Product,
    Statement,
    Winograd,
)
from lampwork.schedule.groups import Group
from lampwork.schedule.subscripts import at, guarded, moving, named_axes

_FEWEST_TILED_FILTERS = 3  # in a group; with fewer, a register tile would be mostly empty
_SMALL_IMAGE = 128  # positions; the last panel of each image would waste too much
_FEWEST_TRANSFORMED_CHANNELS, _FEWEST_TRANSFORMED_PIXELS = 16, 32  # with fewer, the transforms cost what they save
_FEWEST_PLANES, _LARGEST_PLANE, _MOST_TAPS = 8, 1 << 16, 81


@dataclass(frozen=True, slots=True)
class ConvolutionWriter:
    node: ir.Node
    op: ir.Convolution
    result: Buffer
    image: Callable[[Shape], Expr]
    weight: Callable[[Shape], Expr]
    weight_strides: Shape | None

    def group(self) -> Group:
        if self._suits_winograd():
            return self._by_winograd()
        if estimate(self._filters) >= _FEWEST_TILED_FILTERS:
            return self._as_product()
        channels, *window = self._depth
        planes, plane = (estimate(product(sizes)) for sizes in (self.node.shape[:2], self.node.args[0].shape[2:]))
        taps = product(window)
        unrolls = channels == 1 and isinstance(taps, int) and max(2, math.prod(self.op.stride)) <= taps <= _MOST_TAPS
        return (
            self._plane_by_plane()
            if unrolls and planes >= _FEWEST_PLANES and plane <= _LARGEST_PLANE
            else self._as_sum()
        )

    @property
    def _filters(self) -> Index:
        """In each group."""
        return self.node.shape[1] // self.op.groups

    @property
    def _depth(self) -> Shape:
        """The channels and the window of one filter."""
        return self.node.args[1].shape[1:]

    def _padded(self, sample: Index, channel: Index, place: Sequence[Index]) -> Expr:
        place = [subscript - padding for subscript, padding in zip(place, self.op.padding)]
        before_end = [size - 1 - subscript for size, subscript in zip(self.node.args[0].shape[2:], place)]
        return guarded((*place, *before_end), self.image((sample, channel, *place)), Constant(0.0, self.node.dtype))

    def _pixel(self, sample: Index, group: Index, position: Sequence[Index], tap: Shape) -> Expr:
        steps = zip(position, self.op.stride, tap[1:], self.op.dilation)
        place = [p * stride + t * dilation for p, stride, t, dilation in steps]
        return self._padded(sample, group * self._depth[0] + tap[0], place)

    def _as_product(self) -> Group:
        """The filters times a matrix with a column for each position, of which only a block at a time ever exists."""
        samples, _, *space = self.node.shape
        joined = isinstance(product(space), int) and estimate(product(space)) < _SMALL_IMAGE
        positions = (samples if joined else 1, *space)
        batch = named_axes("i", [1 if joined else samples, self.op.groups])
        # The depth runs in the order in which the weights lie, channels-last ones too.
        order = list(range(len(self._depth)))
        if (strides := self.weight_strides) is not None:
            order.sort(key=lambda dim: -estimate(strides[dim + 1]))
        depth = named_axes("k", [self._depth[dim] for dim in order])
        m, n, k = Axis("m", self._filters), Axis("n", product(positions)), Axis("k", product(self._depth))

        def as_tap(steps: Shape) -> Shape:
            return tuple([steps[order.index(dim)] for dim in range(len(order))])

        outer_sample, group, filter_, column, step = at([*batch, m, n, k])
        inner_sample, *position = unflatten(column, positions)
        sample, channel = outer_sample + inner_sample, group * self._filters + filter_
        left = Factor(self.weight((channel, *as_tap(unflatten(step, tuple([axis.extent for axis in depth]))))), m, k)
        core = Product(batch, n, moving(depth) or (k,), left, self._pixel(sample, group, position, as_tap(at(depth))))
        statement = Statement(Element(self.result, (sample, channel, *position)), CoreResult(self.node.dtype))
        return Group(moving(core.axes), [statement], core)

    def _suits_winograd(self) -> bool:
        op, (channels, *window), (samples, filters, *space) = self.op, self._depth, self.node.shape
        plain = window == [3, 3] and op.groups == 1 and op.stride == op.dilation == (1, 1)
        if not plain or self.node.dtype is not DType.float32 or not isinstance(channels, int) or channels % 8:
            return False
        in_order = self.weight_strides and self.weight_strides[1:] in ((9, 3, 1), (1, 3 * channels, channels))
        large = min(channels, estimate(filters)) >= _FEWEST_TRANSFORMED_CHANNELS and min(map(estimate, space)) >= 4
        return bool(in_order) and large and estimate(samples * product(space)) >= _FEWEST_TRANSFORMED_PIXELS

    def _by_winograd(self) -> Group:
        assert self.weight_strides is not None
        samples, filters, height, width = self.node.shape
        sample, m, y, x = Axis("i", samples), Axis("m", filters), Axis("y", height), Axis("x", width)
        channel, k = Axis("c", self._depth[0]), Axis("k", product(self._depth))
        row, column = Axis("row", height + 3), Axis("column", width + 3 * Winograd.MARGIN)
        channels_last = self.weight_strides[1] == 1
        tap = (
            (k % channel.extent, *unflatten(k // channel.extent, (3, 3)))
            if channels_last
            else unflatten(k, self._depth)
        )
        image = self._padded(at([sample])[0], channel, (row, column - Winograd.MARGIN))
        core = Winograd(sample, y, x, channel, row, column, image, Factor(self.weight((m, *tap)), m, k), channels_last)
        return Group(
            moving(core.axes), [Statement(Element(self.result, at(core.axes)), CoreResult(DType.float32))], core
        )

    def _plane_by_plane(self) -> Group:
        """Depthwise: each plane is copied with its padding, after which every tap is a shift of one long row.

        A strided plane is copied as one smaller plane for each phase of the stride. Positions in the padding are
        computed too, and dropped, which costs less than masks would and lets vectors run on from row to row.
        """
        op, dtype, space, window = self.op, self.node.dtype, self.node.shape[2:], self._depth[1:]
        outer = named_axes("i", [self.node.shape[0], op.groups, self._filters])
        sample, group, filter_ = at(outer)
        channel = group * self._filters + filter_
        plane = [
            size + (taps - 1) * gap // stride for size, taps, gap, stride in zip(space, window, op.dilation, op.stride)
        ]
        pitches, phase_pitches = dense_strides(plane), dense_strides(op.stride)
        copy = Buffer((product(op.stride), product(plane)), dtype, Home.SCRATCH, (product(plane), 1))
        sums = Buffer((1 + flatten(tuple([size - 1 for size in space]), pitches),), dtype, Home.SCRATCH, (1,))

        phase, place = named_axes("p", op.stride), named_axes("q", plane)
        source = self._padded(sample, group, [y * stride + r for y, stride, r in zip(at(place), op.stride, at(phase))])
        copied = Element(copy, (flatten(at(phase), phase_pitches), flatten(at(place), pitches)))
        copying = Statement(copied, source, moving(phase + place))

        row = named_axes("r", sums.shape)
        total: Expr = Constant(0.0, dtype)
        for tap in itertools.product(*[range(estimate(taps)) for taps in window]):
            shifts, phases = zip(*[divmod(t * gap, stride) for t, gap, stride in zip(tap, op.dilation, op.stride)])
            shifted = Element(copy, (flatten(phases, phase_pitches), at(row)[0] + flatten(shifts, pitches)))
            total = Apply("fma", (shifted, self.weight((channel, 0, *tap)), total), dtype)
        summing = Statement(Element(sums, at(row)), total, moving(row))

        position = named_axes("j", space)
        kept = Element(sums, (flatten(at(position), pitches),))
        keeping = Statement(Element(self.result, (sample, channel, *at(position))), kept, moving(position))
        return Group(moving(outer), [copying, summing, keeping])

    def _as_sum(self) -> Group:
        samples, _, *space = self.node.shape
        outer, inner = named_axes("i", [samples, self.op.groups, self._filters, *space]), named_axes("j", self._depth)
        sample, group, filter_, *position = at(outer)
        channel = group * self._filters + filter_
        factors = (self._pixel(sample, group, position, at(inner)), self.weight((channel, *at(inner))))
        target, value = Element(self.result, (sample, channel, *position)), Apply("mul", factors, self.node.dtype)
        statement = (
            Statement(target, value, moving(inner), "reduce", "add") if moving(inner) else Statement(target, value)
        )
        return Group(moving(outer), [statement])
