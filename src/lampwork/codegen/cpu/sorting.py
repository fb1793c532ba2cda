"""Sorts and selects among pairs of a key and a position, both int64.

PyTorch's unstable sort and its `topk` are the C++ library's introsort, introselect and heap selection, so equal
elements come in whatever order those leave them. These functions compare and move as GNU's do, which makes
the positions eager's too. A stable sort is the same introsort, with positions breaking ties.

A radix sort is several times faster on a long row. It is stable, which for a row without ties is the only order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from lampwork.codegen.cpu import elements
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.values import BOOL, I32, I64, POINTER, Cell, Register
from lampwork.ir.dtypes import DType
from lampwork.ir.loops import Routine

SORTING_PREFIX = "lampwork_pairs_"
_LARGEST = (1 << 63) - 1
_SHORT_TO_SORT, _SHORT_TO_SELECT = 16, 3  # ranges up to these are left to insertion
_FEW_IN = 64  # eager selects with a heap if it keeps at most one element in so many
_PASSED_AT_ONCE = 16  # no more than _FEW_IN, so that a row holds a whole vector
_DEEPEST = 2 * 64
_DIGIT_BITS, _SHORTEST_BY_DIGITS = 8, 128
_LONGEST_WITHOUT_TIES = 4096  # as a rule, among float32 values


def emit_ordering(frame: Frame, routine: Routine) -> None:
    b, (source, result), [scratch] = frame.b, frame.kernel.arguments, frame.kernel.scratch
    rows, length, count = map(frame.size, routine.numbers[:3])
    descending, stable_from = routine.numbers[3:]
    pairs, stable = (_Pairs(b, frame.pointers[scratch], is_stable) for is_stable in (False, True))
    stored, zero = elements.storage_type(source.dtype), b.constant(0)
    first, end = frame.share(rows)

    def keys(row: Register, at: Register, lanes: int = 1) -> Register:
        value = b.load(b.offset(frame.pointers[source], stored, row * length + at), stored.times(lanes))
        key = _key(elements.from_storage(value, source.dtype), source.dtype)
        return ~key if descending else key

    def fill(row: Register, stop: Register = length) -> None:
        with b.loop(stop) as at:
            pairs[at] = _Pair(keys(row, at), at)

    with b.loop(end, start=first) as row:
        if routine.name == "sort":
            fill(row)
            is_stable = b.constant(False, BOOL) if stable_from == -1 else length >= frame.size(stable_from)
            may_lack_ties = length <= (_LONGEST_WITHOUT_TIES if source.dtype.is_float else 0)
            compares = Cell(b.constant(True, BOOL))
            with b.when((length >= _SHORTEST_BY_DIGITS) & (is_stable | may_lack_ties), carry=[compares]):
                compares.value = pairs.call("sort_by_digits", length, zero).differs(0) & ~is_stable
                with b.when(compares.value):
                    fill(row)
            for condition, kind in ((is_stable, stable), (~is_stable, pairs)):
                with b.when(condition & compares.value):
                    kind.call("sort", length, zero)
        else:
            with b.when((count * _FEW_IN <= length) & (count > 0)):
                fill(row, count)
                _stream_through_heap(pairs, count, length, functools.partial(keys, row))
                pairs.call("heap_sort", count, zero)
            with b.when(count * _FEW_IN > length):
                fill(row)
                pairs.call("select", length, count - 1)
                if routine.name == "top":
                    pairs.call("sort", count - 1, zero)
        with b.loop(count) as at:
            b.store(b.offset(frame.pointers[result], I64, row * count + at), pairs[at].position)


def _stream_through_heap(pairs: _Pairs, count: Register, length: Register, keys: Callable[..., Register]) -> None:
    """As `_heap_select`, but only the heap's keys are stored, and most others are passed a vector at a time."""
    b = pairs.b
    pairs.call("heap_select", count, count)
    with b.loop(length, start=count, step=_PASSED_AT_ONCE) as start:
        ahead = keys(b.lesser(start, length - _PASSED_AT_ONCE), _PASSED_AT_ONCE)
        stop = b.lesser(start + _PASSED_AT_ONCE, length)
        with b.when(b.any_lane(ahead < pairs[0].key)), b.loop(stop, start=start) as at:
            key = keys(at)
            with b.when(key < pairs[0].key):
                pairs[0] = _Pair(key, at)
                pairs.call("sift", b.constant(0), count)


def _key(value: Register, dtype: DType) -> Register:
    """An integer in the same order. NaN is the greatest, and the two zeros are equal."""
    b = value.builder
    if not dtype.is_float:
        return value.to(I64, signed=dtype.lowest < 0)
    bits = value.bits_as(I64 if dtype is DType.float64 else I32).to(I64)
    magnitude = bits & (_LARGEST if dtype is DType.float64 else 0x7FFF_FFFF)
    return b.select(b.compare("uno", value, value), _LARGEST, b.select(bits < 0, 0 - magnitude, magnitude))


class _Pair(NamedTuple):
    key: Register
    position: Register


class _Pairs:
    """An array of them. Each of its functions takes the array and two integers, and gives an integer."""

    def __init__(self, b: Builder, start: Register, is_stable: bool) -> None:
        self.b, self._start, self._is_stable = b, start, is_stable

    def __getitem__(self, at: Register | int) -> _Pair:
        return _Pair(*[self.b.load(self.b.offset(self._start, I64, at * 2 + half), I64) for half in (0, 1)])

    def __setitem__(self, at: Register | int, pair: _Pair) -> None:
        for half, part in enumerate(pair):
            self.b.store(self.b.offset(self._start, I64, at * 2 + half), part)

    def swap(self, first: Register | int, second: Register) -> None:
        self[first], self[second] = self[second], self[first]

    def less(self, left: _Pair, right: _Pair) -> Register:
        is_less = left.key < right.key
        return is_less | (left.key.equals(right.key) & (left.position < right.position)) if self._is_stable else is_less

    def call(self, name: str, first: Register, second: Register, *, at: Register | int = 0) -> Register:
        function = SORTING_PREFIX + "stable_" * self._is_stable + name
        return self.b.call(function, I64, self.b.offset(self._start, I64, at * 2), first, second)


def emit_sorting(name: str, target: Target) -> Builder:
    b, kind = Builder(target, name, [POINTER, I64, I64], I64), name.removeprefix(SORTING_PREFIX)
    start, first, second = b.parameters
    result = _FUNCTIONS[kind.removeprefix("stable_")](_Pairs(b, start, kind.startswith("stable_")), first, second)
    b.result = b.constant(0) if result is None else result
    return b


def _while(b: Builder, holds: Callable[[], Register], cell: Cell, step: Callable[[], Register]) -> None:
    with b.repeat(holds(), carry=[cell]) as again:
        cell.value = step()
        again.value = holds()


def _sift(pairs: _Pairs, top: Register, length: Register) -> None:
    """Restores a heap below `top`. The hole goes all the way down first, which takes fewer comparisons."""
    b, moved, hole = pairs.b, pairs[top], Cell(top)

    def fill_from(source: Register) -> Register:
        pairs[hole.value] = pairs[source]
        return source

    def down() -> Register:
        right = hole.value * 2 + 2
        return fill_from(b.select(pairs.less(pairs[right], pairs[right - 1]), right - 1, right))

    def parent() -> Register:
        return b.greater(hole.value - 1, 0) // 2

    _while(b, lambda: hole.value * 2 + 2 < length, hole, down)
    with b.when((hole.value * 2 + 2).equals(length), carry=[hole]):
        hole.value = fill_from(length - 1)
    _while(b, lambda: (hole.value > top) & pairs.less(pairs[parent()], moved), hole, lambda: fill_from(parent()))
    pairs[hole.value] = moved


def _heap_select(pairs: _Pairs, count: Register, length: Register) -> None:
    """Leaves the least `count` in front, as a heap."""
    b = pairs.b
    with b.loop(count // 2) as step:
        pairs.call("sift", count // 2 - 1 - step, count)
    with b.loop(length, start=count) as at, b.when(pairs.less(pairs[at], pairs[0])):
        pairs.swap(0, at)
        pairs.call("sift", b.constant(0), count)


def _heap_sort(pairs: _Pairs, count: Register, _: Register) -> None:
    with pairs.b.loop(count, start=1) as step:
        pairs.swap(0, count - step)
        pairs.call("sift", pairs.b.constant(0), count - step)


def _insertion_sort(pairs: _Pairs, length: Register, _: Register) -> None:
    b = pairs.b
    with b.loop(length, start=1) as at:
        moved, hole = pairs[at], Cell(at)

        def belongs_earlier() -> Register:
            return (hole.value > 0) & pairs.less(moved, pairs[b.greater(hole.value - 1, 0)])

        with b.repeat(belongs_earlier(), carry=[hole]) as again:
            pairs[hole.value] = pairs[hole.value - 1]
            hole.value = hole.value - 1
            again.value = belongs_earlier()
        pairs[hole.value] = moved


def _partition(pairs: _Pairs, first: Register, end: Register) -> Register:
    """Around the median of three, which stops both scans. Gives where the second part starts."""
    b, (x, y, z) = pairs.b, (first + 1, first + (end - first) // 2, end - 1)
    xy, yz, xz = (pairs.less(pairs[one], pairs[other]) for one, other in ((x, y), (y, z), (x, z)))
    pairs.swap(first, b.select(xy, b.select(yz, y, b.select(xz, z, x)), b.select(xz, x, b.select(yz, z, y))))
    pivot, low, high = pairs[first], Cell(first), Cell(end)
    with b.repeat(carry=[low, high]) as again:
        low.value, high.value = low.value + 1, high.value - 1
        _while(b, lambda: pairs.less(pairs[low.value], pivot), low, lambda: low.value + 1)
        _while(b, lambda: pairs.less(pivot, pairs[high.value]), high, lambda: high.value - 1)
        again.value = low.value < high.value
        with b.when(again.value):
            pairs.swap(low.value, high.value)
    return low.value


def _depth_limit(length: Register) -> Register:
    b = length.builder
    return (63 - b.call("llvm.ctlz.i64", I64, length, b.constant(False, BOOL), pure=True)) * 2


def _sort(pairs: _Pairs, length: Register, zero: Register) -> None:
    b = pairs.b
    waiting, count = b.stack(8 * 3 * (_DEEPEST + 1)), Cell(b.constant(1))  # ranges, each with the depth left to it

    def put(place: Register | int, *words: Register) -> None:
        for at, word in enumerate(words):
            b.store(b.offset(waiting, I64, place * 3 + at), word)

    put(0, zero, length, _depth_limit(length))
    with b.repeat(carry=[count]) as more:
        count.value = count.value - 1
        first, end, depth = (b.load(b.offset(waiting, I64, count.value * 3 + at), I64) for at in range(3))
        with b.when((end - first > _SHORT_TO_SORT) & depth.equals(0)):
            pairs.call("heap_select", end - first, end - first, at=first)
            pairs.call("heap_sort", end - first, zero, at=first)
        with b.when(end - first <= _SHORT_TO_SORT):
            pairs.call("insertion_sort", end - first, zero, at=first)
        with b.when((end - first > _SHORT_TO_SORT) & depth.differs(0), carry=[count]):
            cut = pairs.call("partition", first, end)
            put(count.value, cut, end, depth - 1)
            put(count.value + 1, first, cut, depth - 1)
            count.value = count.value + 2
        more.value = count.value > 0


def _sort_by_digits(pairs: _Pairs, length: Register, zero: Register) -> Register:
    """Needs room for as many pairs again. Gives 1 if some keys are equal."""
    b, digits = pairs.b, 1 << _DIGIT_BITS
    least, most, places = Cell(pairs[0].key), Cell(pairs[0].key), b.stack(8 * digits)
    with b.loop(length, carry=[least, most]) as at:
        key = pairs[at].key
        least.value, most.value = b.lesser(least.value, key), b.greater(most.value, key)
    source, shift, span = Cell(zero), Cell(zero), Cell(most.value - least.value)

    def next_place(key: Register) -> Register:
        place = b.offset(places, I64, b.binary("lshr", key - least.value, shift.value) & (digits - 1))
        b.store(place, (taken := b.load(place, I64)) + 1)
        return taken

    with b.repeat(span.value.differs(0), carry=[source, shift, span]) as again:
        with b.loop(digits) as digit:
            b.store(b.offset(places, I64, digit), b.constant(0))
        with b.loop(length) as at:
            next_place(pairs[source.value + at].key)
        total = Cell(target := length - source.value)
        with b.loop(digits, carry=[total]) as digit:
            count = b.load(place := b.offset(places, I64, digit), I64)
            b.store(place, total.value)
            total.value = total.value + count
        with b.loop(length) as at:
            pair = pairs[source.value + at]
            pairs[next_place(pair.key)] = pair
        source.value, shift.value = target, shift.value + _DIGIT_BITS
        span.value = b.binary("lshr", span.value, _DIGIT_BITS)
        again.value = span.value.differs(0)
    has_ties, previous = Cell(b.constant(False, BOOL)), Cell(least.value - 1)
    with b.loop(length, carry=[has_ties, previous]) as at:
        pairs[at] = pair = pairs[source.value + at]
        has_ties.value, previous.value = has_ties.value | pair.key.equals(previous.value), pair.key
    return has_ties.value.to(I64, signed=False)


def _select(pairs: _Pairs, length: Register, wanted: Register) -> None:
    """Puts the element that belongs at `wanted` there, with none greater before it."""
    b = pairs.b
    first, end, depth = Cell(b.constant(0)), Cell(length), Cell(_depth_limit(length))

    def goes_on() -> Register:
        return (end.value - first.value > _SHORT_TO_SELECT) & (depth.value > 0)

    with b.repeat(goes_on(), carry=[first, end, depth]) as again:
        cut = pairs.call("partition", first.value, end.value)
        first.value, end.value = b.select(cut <= wanted, cut, first.value), b.select(cut <= wanted, end.value, cut)
        depth.value = depth.value - 1
        again.value = goes_on()
    left = end.value - first.value
    with b.when(left > _SHORT_TO_SELECT):
        pairs.call("heap_select", wanted + 1 - first.value, left, at=first.value)
        pairs.swap(first.value, wanted)
    with b.when(left <= _SHORT_TO_SELECT):
        pairs.call("insertion_sort", left, b.constant(0), at=first.value)


_FUNCTIONS: dict[str, Callable[[_Pairs, Register, Register], Register | None]] = {
    function.__name__[1:]: function
    for function in (_sift, _heap_select, _heap_sort, _insertion_sort, _partition, _sort, _sort_by_digits, _select)
}
