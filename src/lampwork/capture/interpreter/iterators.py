"""The iterators of built-in containers, which a loop that is cut carries from one segment to the next."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import sources as s
from lampwork.capture.interpreter.accesses import Effect
from lampwork.capture.interpreter.sources import MISSING, Source

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter

_SEQUENCES: tuple[Any, ...] = ([], (), "", "é", b"", range(1), range(1 << 64))
_OF_SEQUENCES: frozenset[type] = frozenset([*(type(iter(sample)) for sample in _SEQUENCES), type(reversed([]))])
_VIEWS = ("keys", "values", "items")
_OF_DICTS = {type(order(getattr({}, view)())): (view, order) for view in _VIEWS for order in (iter, reversed)}
_OF_ORDERED_DICTS: type = type(iter(collections.OrderedDict()))
_OF_SETS: type = type(iter(set()))
_COPIED_WHOLE = frozenset([*_OF_DICTS, _OF_ORDERED_DICTS, _OF_SETS])  # by `__reduce__`
_MOST_COPIED = 256
_COUNTING = (type(iter(range(1))), enumerate)
VIEW_METHODS = {
    type(getattr(cls(), view)()): getattr(cls, view) for cls in (dict, collections.OrderedDict) for view in _VIEWS
}


class Counter:
    """What a `for` over a range iterates with. Unlike a range, it can hold numbers that the domain follows.

    With a `pattern`, it gives the element of that sequence instead, or a tuple for a tuple, where None is the number.
    """

    __slots__ = ("__weakref__", "at", "is_open_ended", "pattern", "step", "stop")

    def __init__(self, at: int, stop: int, step: int, is_open_ended: bool, pattern: Any = None) -> None:
        self.at, self.stop, self.step, self.is_open_ended, self.pattern = at, stop, step, is_open_ended, pattern

    def __iter__(self) -> Counter:
        return self

    def __next__(self) -> Any:
        if (self.stop - (at := self.at)) * self.step <= 0:
            raise StopIteration
        self.at = at + self.step
        return _element(operator.getitem, self.pattern, at)

    def laps_left(self) -> int:
        return max(0, -((int(self.at) - int(self.stop)) // self.step))

    def as_iterator(self) -> Any:
        return iter(range(self.at, self.stop, self.step)) if self.pattern is None else self


_AT, _STOP, _STEP, _PATTERN = (vars(Counter)[name] for name in ("at", "stop", "step", "pattern"))


def _element(get_item: Callable[[Any, int], Any], pattern: Any, at: int) -> Any:
    if type(pattern) is tuple:
        return tuple([_element(get_item, part, at) for part in pattern])
    return at if pattern is None else get_item(pattern, at)


def _read_counter(vm: Interpreter, counter: Counter) -> tuple[int, int, int]:
    read = vm.accesses.read_slot
    at, stop = read(counter, _AT, is_changing=True), read(counter, _STOP, is_changing=counter.is_open_ended)
    return at, stop, vm.domain.fix(read(counter, _STEP))


def _plus(vm: Interpreter, number: int, constant: int) -> int:
    return number + constant if type(number) is int else vm.domain.compute(int.__add__, number, constant)


def _is_before(vm: Interpreter, at: int, stop: int, step: int) -> bool:
    test = int.__lt__ if step > 0 else int.__gt__
    return test(at, stop) if type(at) is type(stop) is int else vm.domain.compute(test, at, stop)


def count(vm: Interpreter, counter: Counter) -> Any:
    """Its next element, or MISSING."""
    at, stop, step = _read_counter(vm, counter)
    if not _is_before(vm, at, stop, step):
        return MISSING
    following = _plus(vm, at, step)
    vm.accesses.write(counter, _AT, following, Effect(_AT.__set__, (counter, following), (id(counter), _AT)))
    counter.at = following
    return _element(lambda *operands: vm.call(operator.getitem, operands), vm.accesses.read_slot(counter, _PATTERN), at)


def has_more(vm: Interpreter, iterator: Any, number: int) -> bool:
    """Whether it is known to have so many elements left, which is then guarded either way."""
    if type(iterator) is Counter:
        at, stop, step = _read_counter(vm, iterator)
        return _is_before(vm, _plus(vm, at, step * (number - 1)), stop, step)
    old = vm.accesses.olds.get(id(iterator))
    if old is None or _UPCOMING not in old.read or not can_advance(vm, iterator):
        return False
    has_enough = has_elements(iterator, number)
    source = Source(old.source, _HAS_ELEMENTS, old.read[_UPCOMING].operand + number)
    source.tests.append((s.IDENTICAL, has_enough))
    return has_enough


def elements_left(iterator: Any) -> int | None:
    """Of a range, or of an iterator over built-in sequences. None for anything else. Nothing is guarded."""
    parts = _parts(iter(iterator) if type(iterator) is range else iterator)
    if not parts or not _OF_SEQUENCES.issuperset(map(type, parts)):
        return None
    return int(min(part.__length_hint__() for part in parts))


def has_elements(iterator: Any, number: int) -> bool:
    return (elements := upcoming(iterator, number)) is not None and elements[number - 1] is not MISSING


_HAS_ELEMENTS = s.helper_step(has_elements, "whether {0} has {1} elements", takes_operand=True)


def _copy(iterator: Any) -> Any:
    """One that goes on from the same place. None if advancing it could run any code, or if copying takes long."""
    cls = type(iterator)
    if cls in _OF_SEQUENCES or (cls in _COPIED_WHOLE and operator.length_hint(iterator) <= _MOST_COPIED):
        maker, arguments, *position = iterator.__reduce__()
        if type(arguments[0]) not in (list, tuple, str, bytes, range):
            return None
        twin = maker(*arguments)
        if position and position[0] is not None:
            twin.__setstate__(position[0])
        return twin
    if cls is enumerate:
        inner, count = iterator.__reduce__()[1]
        return (twin := _copy(inner)) and enumerate(twin, count)
    if cls is zip:
        _, parts, *is_strict = iterator.__reduce__()
        twins = list(map(_copy, parts))
        return None if None in twins or len(set(map(id, parts))) < len(parts) else zip(*twins, strict=bool(is_strict))
    return None


def upcoming(iterator: Any, count: int) -> list[Any] | None:
    """The next elements, with MISSING for those beyond the end. The iterator stays where it is."""
    if type(iterator) in _OF_DICTS and iterator.__length_hint__() <= _MOST_COPIED:  # as a loop over layers has
        return [*iterator.__reduce__()[1][0][:count], *[MISSING] * count]
    if (twin := _copy(iterator)) is None:
        return None
    try:
        elements = list(itertools.islice(twin, count))
    except ValueError:  # from a strict zip
        return None
    return elements + [MISSING] * (count - len(elements))


_UPCOMING = s.helper_step(upcoming, "what {0} yields", takes_operand=True)


def _parts(iterator: Any) -> list[Any]:
    """The innermost iterators."""
    if type(iterator) not in (enumerate, zip):
        return [iterator]
    arguments = iterator.__reduce__()[1]
    return [part for inner in arguments[: 1 if type(iterator) is enumerate else None] for part in _parts(inner)]


def lists_under(iterator: Any) -> tuple[list[Any], ...]:
    return tuple([held for part in _parts(iterator) for held in gc.get_referents(part) if type(held) is list])


_LISTS_UNDER = s.helper_step(lists_under, "the lists that {0} goes through")


def can_advance(vm: Interpreter, iterator: Any) -> bool:
    """Whether the guards can foresee what an old iterator yields next."""
    try:
        if upcoming(iterator, 1) is None:
            return False
    except RuntimeError:  # its dict has changed size
        return False
    accesses = vm.accesses
    for part in _parts(iterator):
        if accesses.advanced_through.setdefault(id(part), iterator) is not iterator:
            return False
        containers = [accesses.olds.get(id(referent)) for referent in gc.get_referents(part)]
        if any(old is not None and old.before is not None for old in containers):
            return False
    return True


def advance(vm: Interpreter, iterator: Any) -> Any:
    """The next element of an old iterator, or MISSING."""
    accesses = vm.accesses
    old = accesses.olds[id(iterator)]
    if (source := old.read.get(_UPCOMING)) is None:
        source = old.read[_UPCOMING] = Source(old.source, _UPCOMING, 0)
        accesses.changing(iterator)
        # What the guards foresee holds only if no list that the segment adds to is one of these.
        for values in (lists := lists_under(iterator)) and accesses.meet(lists, Source(old.source, _LISTS_UNDER)):
            accesses.olds[id(values)].read[_UPCOMING] = None
    place = Source(source, s.ITEM, source.operand)
    place.label = "the loop's next element"
    source.operand += 1
    accesses.note_fixed(source.operand)
    # Its place is its own, so that it neither replaces another effect nor keeps two others apart.
    accesses.effects.append(Effect(next, (iterator, None), (id(iterator), source.operand)))
    return accesses.meet_carried(next(iterator, MISSING), place, is_changing=type(iterator) in _COUNTING)


def recipe(iterator: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """A function and its arguments, which make an iterator like this one, at the same place in the same container."""
    cls = type(iterator)
    if cls in _OF_SEQUENCES or cls is reversed:
        maker, arguments, *position = iterator.__reduce__()
        return (_placed, (maker, *arguments, *position)) if position and position[0] is not None else (maker, arguments)
    if cls is enumerate:
        return enumerate, iterator.__reduce__()[1]
    if cls is zip:
        _, parts, *is_strict = iterator.__reduce__()
        return _strict_zip if is_strict else zip, parts
    if cls not in _COPIED_WHOLE:
        return None
    try:
        [rest] = iterator.__reduce__()[1]
    except RuntimeError:
        return None
    mapping = next((held for held in gc.get_referents(iterator) if isinstance(held, dict)), None)
    if mapping is None or cls is _OF_SETS:  # a set that is built again may have another order
        return iter, (rest,)
    base = dict if cls in _OF_DICTS else collections.OrderedDict
    for view, order in [_OF_DICTS[cls]] if base is dict else itertools.product(_VIEWS, (iter, reversed)):
        arguments = (order, getattr(base, view), mapping, len(mapping) - len(rest))
        if base is dict or _are_same(list(_skipped(*arguments)), rest, are_pairs=view == "items"):
            return functools.partial(_skipped, order, arguments[1]), arguments[2:]
    return None


def _are_same(first: list[Any], second: list[Any], *, are_pairs: bool) -> bool:
    if are_pairs:
        return all(type(b) is tuple and _are_same(a, b, are_pairs=False) for a, b in zip(first, second))  # type: ignore[arg-type]
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _placed(maker: Any, sequence: Any, position: int) -> Any:
    iterator = maker(sequence)
    iterator.__setstate__(position)
    return iterator


def _strict_zip(*iterators: Any) -> Any:
    return zip(*iterators, strict=True)


def _skipped(order: Any, view: Any, mapping: Any, count: int) -> Any:
    iterator = order(view(mapping))
    next(itertools.islice(iterator, count, count), None)
    return iterator
