"""Chooses the strides of intermediate buffers, across the kernels that write and read them.

A register-tiled kernel must run its vectors along one particular axis, so it has a say in the layout of what it
touches. Every other kernel orders its loops to suit the layouts that it finds, and passes them on. That is how a
transformer's activations stay token-minor from layer to layer: the products with `nn.Linear` weights want them so,
and the normalisations between follow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cmp_to_key, lru_cache

from lampwork.ir.graph import Shape
from lampwork.ir.index import (
    Axis,
    Binary,
    Index,
    Quotient,
    Variable,
    ceil_div,
    estimate,
    flatten,
    product,
    stride_along,
    substitute,
    terms_of,
    variables,
)
from lampwork.ir.loops import Buffer, Core, Depthwise, Element, Factor, IntegerProduct, Product, Winograd
from lampwork.schedule.accesses import Access, accesses_in, accesses_of
from lampwork.schedule.groups import Group, typical
from lampwork.schedule.machine import CACHE_LINE

_COPYING_A_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Wish:
    """An access that runs fastest if its buffer is laid out as `loops` are nested."""

    access: Access
    loops: tuple[Axis, ...]
    weight: int = 1
    broadcast: bool = False  # it reads single elements, so any fixed strides along its last two loops will do

    def cost(self, strides: Shape) -> int:
        offset = flatten(self.access.element.subscripts, strides)
        if self.broadcast:
            return _COPYING_A_FACTOR * any(stride_along(offset, axis) is None for axis in self.loops[-2:])
        return self.weight * self.access.cost(self.loops[-1], offset)


def wishes_by_buffer(groups: Iterable[Group]) -> dict[Buffer, list[Wish]]:
    """What the register-tiled kernels want of the buffers that they read."""
    wishes = defaultdict(list)
    for group in groups:
        if group.core:
            in_epilogue = [Wish(access, group.core.axes) for s in group.statements for access in accesses_in(s.value)]
            for wish in (*_wishes_of(group.core), *in_epilogue):
                wishes[wish.access.element.buffer].append(wish)
    return wishes


def _wishes_of(core: Core) -> Iterator[Wish]:
    if isinstance(core, Product):
        # Threads that share out the rows each pack the same columns.
        yield from (Wish(access, (*core.batch, *core.depth, core.columns), 2) for access in accesses_in(core.right))
        yield from _wishes_of_factor(core.left, core.batch)
        return
    if isinstance(core, IntegerProduct):
        return  # its operands are laid out as they are made
    if isinstance(core, Depthwise):
        loops = (*core.batch, core.taps[0], core.row, core.column)
        yield from (Wish(access, loops, 4) for access in accesses_in(core.image))
        if made := core.expansion:
            loops = (*core.batch[:-1], made.weight.depth, made.pixels)
            yield from (Wish(access, loops, 2) for access in accesses_in(made.source))
        return
    if isinstance(core, Winograd):
        yield from (
            Wish(access, (core.sample, core.channel, core.row, core.column), 4) for access in accesses_in(core.image)
        )
        return
    yield from (Wish(access, (*core.batch, core.key.depth, core.columns)) for access in accesses_in(core.query))
    yield from _wishes_of_factor(core.key, core.batch)
    yield from _wishes_of_factor(core.value, core.batch)
    if core.bias is not None:
        yield from (Wish(access, (*core.batch, core.key.rows, core.columns), 4) for access in accesses_in(core.bias))


def _wishes_of_factor(factor: Factor, batch: tuple[Axis, ...]) -> Iterator[Wish]:
    for access in accesses_in(factor.value):
        yield Wish(access, (*batch, factor.rows, factor.depth), broadcast=True)
        yield Wish(access, (*batch, factor.depth, factor.rows), broadcast=True)


def lay_out(stored: Element, loops: tuple[Axis, ...], wishes: Sequence[Wish], tiled: bool) -> None:
    """Gives strides to a buffer that is written by `loops`."""
    buffer = stored.buffer
    padded = tiled or bool(wishes)
    if loops:
        wishes = [Wish(Access(stored, stores=True), loops), *wishes]
    size = buffer.dtype.size
    candidates = [_strides(w.access.element.subscripts, w.loops, buffer.shape, size, padded) for w in wishes]
    buffer.strides = min(
        dict.fromkeys(candidates),
        key=lambda strides: sum(wish.cost(strides) for wish in wishes),
        default=(0,) * len(buffer.shape),
    )


def lay_out_for_scatter(buffer: Buffer, group: Group) -> None:
    """A constant can be filled in any order, so one that is then scattered into lies as its updates do."""
    [statement, *_] = group.statements
    subscripts, axes = statement.stored.subscripts, group.outer + statement.inner
    looked_up = [subscript for subscript in subscripts if isinstance(subscript, Axis) and subscript not in axes]
    if statement.kind == "scatter" and statement.stored.buffer is buffer and len(looked_up) == len(statement.inner):
        moved: dict[Variable, Index] = dict(zip(looked_up, statement.inner))
        target = Element(buffer, tuple([substitute(subscript, moved) for subscript in subscripts]))
        if (loops := loop_order(axes, group)) and loops[-1] in group.outer and loops[-1] != subscripts[-1]:
            lay_out(target, loops, (), tiled=False)


@lru_cache(maxsize=1024)
def _strides(subscripts: Shape, loops: tuple[Axis, ...], shape: Shape, element_size: int, padded: bool) -> Shape:
    """The layout in which the subscripts move forward through memory as the loops run."""
    paces = [_pace(subscript, loops) for subscript in subscripts]
    dims = sorted([dim for dim, size in enumerate(shape) if size != 1], key=lambda dim: (paces[dim], -dim))
    strides: list[Index] = [0] * len(shape)
    stride: Index = 1
    for dim in dims:
        if padded and paces[dim][0] > 0:
            stride, padded = padded_row(stride, element_size), False
        strides[dim] = stride
        stride = stride * shape[dim]
    return tuple(strides)


def _pace(subscript: Index, loops: tuple[Axis, ...]) -> tuple[int, int]:
    """How seldom a subscript changes: with which loop, counted from the innermost, and every how many steps."""
    paces = [(len(loops), 1)]
    for atom in {atom for atoms in terms_of(subscript) for atom in atoms}:
        if atom in loops:
            paces.append((len(loops) - 1 - loops.index(atom), 1))
        elif isinstance(atom, Binary):
            loop, steps = min(_pace(atom.left, loops), _pace(atom.right, loops))
            paces.append((loop, steps * estimate(atom.right) if isinstance(atom, Quotient) else steps))
    return min(paces)


def padded_row(row: Index, element_size: int) -> Index:
    """An odd number of whole cache lines, so that a column spreads over every set of the cache."""
    line = CACHE_LINE // element_size
    if typical(row) < 2 * line:
        return row
    return (ceil_div(row, line) // 2 * 2 + 1) * line


def loop_order(axes: tuple[Axis, ...], group: Group) -> tuple[Axis, ...]:
    """The axes, outermost first, in the order of the strides of the largest buffers whose layout is known."""
    if len(axes) < 2:
        return axes
    votes: dict[tuple[Axis, Axis], int] = defaultdict(int)
    for statement in group.statements:
        for access in accesses_of(statement):
            if access.element.buffer.strides is not None:
                for pair, weight in _outside_of(access.element.offset, axes, access.indirect):
                    votes[pair] += weight * (3 if access.stores else 2)

    def outer_first(a: Axis, b: Axis) -> int:
        return votes[b, a] - votes[a, b]

    return tuple(sorted(axes, key=cmp_to_key(outer_first)))


@lru_cache(maxsize=1024)
def _outside_of(
    offset: Index, axes: tuple[Axis, ...], indirect: frozenset[Variable]
) -> list[tuple[tuple[Axis, Axis], int]]:
    """The pairs of axes of which the first takes longer strides, with the number of elements touched."""
    looked_up = [v for v in variables(offset) if isinstance(v, Axis) and v not in axes]
    if len(looked_up) == len(movers := indirect.intersection(axes)) == 1 and movers.isdisjoint(variables(offset)):
        offset = substitute(offset, {looked_up[0]: next(iter(movers))})  # as a resampling's positions follow one axis
    moving = [axis for axis in axes if axis in variables(offset)]
    weight = estimate(product([axis.extent for axis in moving]))
    strides = {}
    for axis in moving:
        stride = stride_along(offset, axis)
        if stride is not None and not any(isinstance(variable, Axis) for variable in variables(stride)):
            strides[axis] = abs(estimate(stride))
    return [((a, b), weight) for a in strides for b in strides if strides[a] > strides[b]]
