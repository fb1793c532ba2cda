"""Operators, truth, iteration and formatting, through the special methods that CPython would call."""

from __future__ import annotations

import collections
import enum
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import attributes, deferred, iterators
from lampwork.capture.interpreter.accesses import contents_of
from lampwork.capture.interpreter.models import members
from lampwork.capture.interpreter.sources import MISSING, container_base

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter


@dataclass(frozen=True, slots=True)
class Operator:
    symbol: str
    native: Callable[..., Any]
    method: str
    reflected: str
    in_place: str | None = None


def _arithmetic() -> dict[str, Operator]:
    names = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
    table = {"divmod()": Operator("divmod()", divmod, "__divmod__", "__rdivmod__")}
    for symbol, name in zip(["+", "-", "*", "@", "/", "//", "%", "**", "<<", ">>", "&", "|", "^"], names.split()):
        methods, in_place = (f"__{name}__", f"__r{name}__"), f"__i{name}__"
        table[symbol] = Operator(symbol, getattr(operator, methods[0]), *methods)
        table[f"{symbol}="] = Operator(f"{symbol}=", getattr(operator, in_place), *methods, in_place)
    return table


ARITHMETIC = _arithmetic()
COMPARISONS = {
    symbol: Operator(symbol, getattr(operator, name), f"__{name}__", f"__{mirror}__")
    for symbol, name, mirror in [
        ("<", "lt", "gt"), ("<=", "le", "ge"), ("==", "eq", "eq"),
        (">", "gt", "lt"), (">=", "ge", "le"), ("!=", "ne", "ne"),
    ]
}  # fmt: skip
_SEQUENCE_METHODS = set(
    members((list, tuple, str, bytes, collections.deque), "__add__ __mul__ __rmul__ __iadd__ __imul__")
)
VIEW_TYPES = frozenset(
    type(getattr(cls(), name)()) for cls in (dict, collections.OrderedDict) for name in ("keys", "values", "items")
)
# C iterators that are safe to advance when fresh: whatever they draw from was read, or calls back, when they were made.
_ITERABLE: tuple[Any, ...] = (set(), "", "é", b"", range(1), range(1 << 64), collections.OrderedDict())
_REVERSIBLE: tuple[Any, ...] = ([], (), {}, {}.values(), {}.items(), collections.deque())
ITERATOR_TYPES = frozenset(
    [
        *(type(iter(sample)) for sample in _ITERABLE + _REVERSIBLE),
        *(type(reversed(sample)) for sample in _REVERSIBLE),
        *(types.GeneratorType, zip, enumerate, map, filter),
    ]
)
_CONTAINER_HOOKS = ("__iter__", "__getitem__", "__len__", "__eq__", "__hash__", "__lt__", "__contains__")


def binary(vm: Interpreter, op: Operator, left: Any, right: Any) -> Any:
    first, second = type(left), type(right)
    if not vm.watching or (first in vm.atom_types and second in vm.atom_types):
        return op.native(left, right)
    attempts = [(vm.lookup(first, op.method), left, right)]
    if second is not first and (mirror := vm.lookup(second, op.reflected)) is not MISSING:
        overrides = first in vm.accesses.mro(second) and mirror is not vm.lookup(first, op.reflected)
        attempts.insert(0 if overrides else 1, (mirror, right, left))
    if op.in_place:
        attempts.insert(0, (vm.lookup(first, op.in_place), left, right))
    # CPython joins and repeats sequences only once neither side's numeric method has taken the operation.
    attempts.sort(
        key=lambda attempt: type(attempt[0]) is types.WrapperDescriptorType and attempt[0] in _SEQUENCE_METHODS
    )
    if (result := _first_implemented(vm, attempts)) is NotImplemented:
        symbol = "** or pow()" if op.symbol == "**" else op.symbol
        raise TypeError(f"unsupported operand type(s) for {symbol}: '{first.__name__}' and '{second.__name__}'")
    return result


def compare(vm: Interpreter, op: Operator, left: Any, right: Any) -> Any:
    first, second = type(left), type(right)
    if not vm.watching or (first in vm.atom_types and second in vm.atom_types):
        return op.native(left, right)
    attempts = [(vm.lookup(first, op.method), left, right), (vm.lookup(second, op.reflected), right, left)]
    if second is not first and first in vm.accesses.mro(second):
        attempts.reverse()
    if (result := _first_implemented(vm, attempts)) is not NotImplemented:
        return result
    if op.symbol in ("==", "!="):
        return identical(vm, left, right) == (op.symbol == "==")
    raise TypeError(f"'{op.symbol}' not supported between instances of '{first.__name__}' and '{second.__name__}'")


def _first_implemented(vm: Interpreter, attempts: list[tuple[Any, Any, Any]]) -> Any:
    for method, owner, other in attempts:
        if method is not MISSING and (result := vm.call_special(method, owner, other)) is not NotImplemented:
            return result
    return NotImplemented


def identical(vm: Interpreter, left: Any, right: Any) -> bool:
    if vm.has_deferred and left is not right and issubclass(type(left), str) and issubclass(type(right), str):
        left, right = deferred.fix(vm, left), deferred.fix(vm, right)
    if left is not right and type(left) is type(right) and vm.watching:  # type guards tell any others apart
        vm.accesses.note_identity(left)
        vm.accesses.note_identity(right)
    return left is right


def equal(vm: Interpreter, left: Any, right: Any) -> bool:
    """Equality as containers test it."""
    return identical(vm, left, right) or truth(vm, compare(vm, COMPARISONS["=="], left, right))


def special(vm: Interpreter, native: Callable[..., Any], name: str, owner: Any, /, *args: Any) -> Any:
    """Calls one special method. Without it the native operation runs, to raise its own error."""
    if vm.watching and (method := vm.lookup(type(owner), name)) is not MISSING:
        return vm.call_special(method, owner, *args)
    return native(owner, *args)


def truth(vm: Interpreter, value: Any) -> bool:
    cls = type(value)
    if cls in vm.atom_types or not vm.watching:
        return bool(value)
    if (method := vm.lookup(cls, "__bool__")) is not MISSING:
        if type(result := vm.call_special(method, value)) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
        return result
    method = vm.lookup(cls, "__len__")
    return method is MISSING or truth(vm, vm.call_special(method, value))


def get_item(vm: Interpreter, owner: Any, key: Any) -> Any:
    cls = type(owner)
    if not vm.watching or (type(key) is int and (cls is tuple or cls in vm.atom_types or cls in vm.domain.tuple_types)):
        return owner[key]
    if issubclass(cls, type) and vm.lookup(cls, "__getitem__") is MISSING:
        hook = attributes.find(vm, owner, "__class_getitem__")
        return owner[key] if hook is MISSING else vm.call(hook, (key,))
    return special(vm, operator.getitem, "__getitem__", owner, key)


def set_item(vm: Interpreter, owner: Any, key: Any, value: Any) -> None:
    special(vm, operator.setitem, "__setitem__", owner, key, value)


def contains(vm: Interpreter, container: Any, element: Any) -> bool:
    if not vm.watching:
        return element in container
    if (method := vm.lookup(type(container), "__contains__")) is not MISSING:
        return truth(vm, vm.call_special(method, container, element))
    return any(equal(vm, candidate, element) for candidate in iterate(vm, container))


# Iteration


def get_iterator(vm: Interpreter, iterable: Any) -> Any:
    cls = type(iterable)
    if not vm.watching or cls is tuple or cls in vm.atom_types or cls is iterators.Counter:
        return iter(iterable)
    if (method := vm.lookup(cls, "__iter__")) is MISSING or method is None:
        is_sequence = method is MISSING and vm.lookup(cls, "__getitem__") is not MISSING
        return _by_index(vm, iterable) if is_sequence else iter(iterable)
    iterator = vm.call_special(method, iterable)
    if vm.lookup(type(iterator), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type '{type(iterator).__name__}'")
    return iterator


def advance(vm: Interpreter, iterator: Any) -> Any:
    """The next element, or MISSING."""
    if type(iterator) is iterators.Counter and vm.watching:
        return iterators.count(vm, iterator)
    if _is_native(vm, iterator):
        vm.note_change()
        return next(iterator, MISSING)
    try:
        return special(vm, next, "__next__", iterator)
    except StopIteration:
        return MISSING


def iterate(vm: Interpreter, iterable: Any) -> Iterator[Any]:
    """An iterator that C code may advance."""
    iterator = get_iterator(vm, iterable)
    vm.accesses.cut_if_open(iterator)
    return iterator if _is_native(vm, iterator) else _by_next(vm, iterator)


def _is_native(vm: Interpreter, iterator: Any) -> bool:
    return not vm.watching or (type(iterator) in ITERATOR_TYPES and id(iterator) not in vm.accesses.olds)


def _by_next(vm: Interpreter, iterator: Any) -> Iterator[Any]:
    while (element := advance(vm, iterator)) is not MISSING:
        yield element


def _by_index(vm: Interpreter, sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            element = get_item(vm, sequence, position)
        except (IndexError, StopIteration):
            return
        yield element
        position += 1


def mapping_items(vm: Interpreter, mapping: Any) -> list[tuple[Any, Any]] | None:
    """The items that `**` would take from a mapping, or None if it isn't one."""
    if issubclass(type(mapping), dict) and vm.lookup(type(mapping), "__iter__") is vars(dict)["__iter__"]:
        vm.accesses.read_whole(mapping)
        return list(dict.items(mapping))
    if (keys := attributes.find(vm, mapping, "keys")) is MISSING:
        return None
    return [(key, get_item(vm, mapping, key)) for key in list(iterate(vm, vm.call(keys, ())))]


# Handing values to C code


def read_plain(
    vm: Interpreter, value: Any, *, leaves: bool = False, identities: bool = False, numbers: bool = False
) -> None:
    """Reads all of a value, before C code does. Gives up if that C code could reach Python code or hidden state.

    `leaves` admits the domain's objects, and `identities` objects that are hashed and compared by identity alone.
    The numbers that the domain follows are fixed, unless `numbers` says that it will see how they are used.
    """
    pending, seen = [value], set()
    while pending and vm.watching:
        value = pending.pop()
        cls = type(value)
        if cls in vm.atom_types or (leaves and vm.domain.is_leaf(value)) or id(value) in seen:
            continue
        if cls is tuple:
            pending += value
        elif cls in vm.number_types:
            if not numbers or cls in deferred.DEFERRED:
                vm.domain.fix(value)
        elif cls is slice:
            pending += (value.start, value.stop, value.step)
        elif numbers and issubclass(cls, collections.deque):
            read_plain(vm, value, leaves=leaves, identities=identities)  # the domain doesn't look for numbers there
        elif _is_plain_container(vm, value):
            seen.add(id(value))
            vm.accesses.read_whole(value)
            pending += value if cls in VIEW_TYPES else contents_of(value)
        elif issubclass(cls, type | enum.Enum | types.UnionType):
            if identities:
                vm.accesses.note_identity(value)
        elif identities and _has_identity_semantics(vm, value):
            vm.accesses.note_identity(value)
        else:
            vm.cut(f"it hands a {cls.__name__} to C code")


def read_key(vm: Interpreter, key: Any) -> None:
    """Reads something that is about to be hashed."""
    if type(key) in vm.atom_types:
        return
    if isinstance(key, tuple) and _is_plain_container(vm, key):
        for element in key:
            read_key(vm, element)
    elif vm.domain.is_leaf(key):
        vm.accesses.note_identity(key)
    else:
        read_plain(vm, key, identities=True)


def _is_plain_container(vm: Interpreter, value: Any) -> bool:
    cls = type(value)
    if cls in VIEW_TYPES:
        return id(value) not in vm.accesses.olds
    base = container_base(value)
    return (
        cls is base
        or cls in vm.domain.tuple_types
        or (base is not None and all(vm.lookup(cls, hook) is vm.lookup(base, hook) for hook in _CONTAINER_HOOKS))
    )


def _has_identity_semantics(vm: Interpreter, value: Any) -> bool:
    cls = type(value)
    if cls is types.BuiltinFunctionType:
        return vm.accesses.is_constant(value)
    if cls is types.MethodWrapperType:  # such as `Tensor.shape.__get__`, which is made anew each time
        return type(value.__self__) is types.GetSetDescriptorType
    return all(vm.lookup(cls, name) is vars(object)[name] for name in ("__eq__", "__hash__"))


def to_text(vm: Interpreter, convert: Callable[[Any], str], value: Any) -> Any:
    """`str`, `repr` or `ascii`."""
    if type(value) in vm.atom_types:
        return convert(value)
    text = special(vm, convert, "__str__" if convert is str else "__repr__", value)
    if not isinstance(text, str):
        raise TypeError(f"__{'str' if convert is str else 'repr'}__ returned non-string (type {type(text).__name__})")
    return text.encode("ascii", "backslashreplace").decode() if convert is ascii else text


def format_value(vm: Interpreter, value: Any, spec: str) -> Any:
    return format(value, spec) if type(value) in vm.atom_types else special(vm, format, "__format__", value, spec)
