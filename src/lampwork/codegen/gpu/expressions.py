"""Evaluates expressions over a tile.

A kernel never reads back what it has stored: other threads stored it, and that would take a barrier. A value of its
own that it needs again, later or at another place in the row, is computed again. Equal lines are shared, so where a
row fits in the tile this costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lampwork.codegen.gpu import elements
from lampwork.codegen.gpu.indices import Indices
from lampwork.codegen.gpu.nests import Nest
from lampwork.codegen.gpu.source import Dim, Operand, Source
from lampwork.ir.dtypes import DType
from lampwork.ir.index import Index, Variable, never_negative, substitute
from lampwork.ir.loops import Apply, Buffer, Constant, Element, Expr, Guard, Home, IndexValue, Lookup, Statement
from lampwork.schedule.coordinates import place_in_row


@dataclass(frozen=True, slots=True)
class Point:
    """Where an expression is evaluated: what some of its axes stand for, and in which lanes it may touch memory."""

    values: Mapping[Variable, Index] = field(default_factory=dict)
    guards: tuple[Operand, ...] = ()


class Expressions:
    def __init__(self, nest: Nest, source: Source, indices: Indices) -> None:
        self._outer, self._source, self._indices = nest.outer, source, indices
        # What is read of an input, or of a buffer that is updated, is its old value, even where the kernel writes it.
        assigned = {s.stored.buffer: s for s in nest.statements if s.kind == "assign"}
        self._writers = {b: s for b, s in assigned.items() if b.home is not Home.INPUT and b not in nest.updates}
        self._computed: dict[tuple[Buffer, tuple[Index, ...], tuple[Operand, ...]], Operand] = {}
        self.totals: dict[Buffer, Operand] = {}  # of the reductions so far

    def start_row(self) -> None:
        """The inner axes now stand for other lanes."""
        self._computed = {key: value for key, value in self._computed.items() if not key[1]}

    def assigned(self, statement: Statement, place: tuple[Index, ...], guards: tuple[Operand, ...] = ()) -> Operand:
        """The statement's value at the given point of its inner axes."""
        if all(never_negative(at) and never_negative(axis.extent - 1 - at) for at, axis in zip(place, statement.inner)):
            guards = ()
        if (key := (statement.stored.buffer, place, guards)) not in self._computed:
            self._computed[key] = self.evaluate(statement.value, Point(dict(zip(statement.inner, place)), guards))
        return self._computed[key]

    def evaluate(self, expr: Expr, point: Point) -> Operand:
        source = self._source
        match expr:
            case Apply("cast", (operand,), dtype):
                return elements.cast(source, self.evaluate(operand, point), operand.dtype, dtype)
            case Apply(name, operands):
                return elements.apply(source, name, operands[-1].dtype, [self.evaluate(x, point) for x in operands])
            case Element():
                return self._read(expr, point)
            case Constant(value, dtype):
                return elements.constant(source, value, dtype)
            case IndexValue(index):
                return source.let("{}.to(tl.int64)", self._indices.tensor(substitute(index, point.values)))
            case Guard():
                return self._guarded(expr, point)
            case Lookup(body=body):
                return self.evaluate(body, self.look_up(expr, point))
        raise AssertionError(f"{expr} has no place in a Triton kernel")

    def look_up(self, lookup: Lookup, point: Point) -> Point:
        let, last = self._source.let, self._indices.tensor(lookup.axis.extent - 1)
        position = let("tl.maximum(tl.minimum({}, {}), 0).to(INDEX)", self.evaluate(lookup.position, point), last)
        guards = point.guards if never_negative(lookup.axis.extent - 1) else (*point.guards, let("{} >= 0", last))
        return Point({**point.values, lookup.axis: self._indices.bind(position, lookup.axis.extent)}, guards)

    def address(self, element: Element, point: Point, dims: Iterable[Dim] = ()) -> tuple[Operand, Operand | None]:
        """The pointers, spread over at least `dims`, and the lanes in which they are in bounds."""
        return self.address_at(
            element.buffer, self._indices.tensor(substitute(element.offset, point.values)), point.guards, dims
        )

    def address_at(
        self, buffer: Buffer, offset: Operand, guards: Sequence[Operand], dims: Iterable[Dim]
    ) -> tuple[Operand, Operand | None]:
        offset = self._source.broadcast(offset, frozenset(dims).union(*[guard.dims for guard in guards]))
        ranges = [self._indices.mask(dim) for dim in sorted(offset.dims, key=lambda dim: dim.place)]
        mask = self._all([*filter(None, ranges), *guards])
        return self._source.let("{} + {}", self._source.pointer(buffer), offset), mask

    def load(self, pointers: Operand, mask: Operand | None, dtype: DType) -> Operand:
        let = self._source.let
        loaded = let("tl.load({}, {})", pointers, mask) if mask else let("tl.load({})", pointers)
        return elements.from_storage(self._source, loaded, dtype)

    def _read(self, element: Element, point: Point) -> Operand:
        if element.buffer in self.totals:
            return self.totals[element.buffer]
        if (writer := self._writers.get(element.buffer)) is None:
            return self.load(*self.address(element, point), element.dtype)
        place = place_in_row(element, writer, self._outer)
        assert place is not None, "fusion joins only what meets within a row"
        return self.assigned(writer, tuple([substitute(index, point.values) for index in place]), point.guards)

    def _guarded(self, guard: Guard, point: Point) -> Operand:
        conditions = [substitute(condition, point.values) for condition in guard.conditions]
        if any(never_negative(-1 - condition) for condition in conditions):
            return self.evaluate(guard.outside, point)
        let = self._source.let
        holds = self._all([let("{} >= 0", self._indices.tensor(c)) for c in conditions if not never_negative(c)])
        if holds is None:
            return self.evaluate(guard.inside, point)
        inside = self.evaluate(guard.inside, replace(point, guards=(*point.guards, holds)))
        outside = self.evaluate(guard.outside, replace(point, guards=(*point.guards, let("{} == 0", holds))))
        return let("tl.where({}, {}, {})", holds, inside, outside)

    def _all(self, tests: Sequence[Operand]) -> Operand | None:
        if len(tests) < 2:
            return tests[0] if tests else None
        return self._source.let(" & ".join(["{}"] * len(tests)), *tests)
