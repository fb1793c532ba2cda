"""Models of the methods of dicts, lists, tuples, sets and deques. Each guards no more than its answer needs."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import attributes, operators
from lampwork.capture.interpreter.models import members, model
from lampwork.capture.interpreter.operators import VIEW_TYPES, iterate, read_key, read_plain
from lampwork.capture.interpreter.sources import MISSING, container_base

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter as VM

_DICTS = (dict, OrderedDict, defaultdict)
_MAPPINGS = (*_DICTS, types.MappingProxyType)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_ALL = (*_MAPPINGS, *_SEQUENCES, *_SETS)
_VIEWS = tuple(VIEW_TYPES)


@model(*members(_ALL, "__len__ __bool__"))
def _length(vm: VM, method: Any, container: Any, /) -> Any:
    if type(container) is list and (known := vm.accesses.follow_size(container)) is not None:
        size, growth = known  # a history that grows with each call then needs no version for each length
        return operators.binary(vm, operators.ARITHMETIC["+"], size, growth) if growth else size
    vm.accesses.read_size(container)
    return method(container)


@model(
    *members(_ALL, "__iter__ __reversed__ keys values items"), *members((dict, list, *_SETS, deque), "copy __copy__")
)
def _read_elements(vm: VM, method: Any, container: Any, /) -> Any:
    vm.accesses.read_whole(container)
    return method(container)


@model(*members(_VIEWS, "__iter__ __reversed__ __len__"))
def _read_view(vm: VM, method: Any, view: Any, /) -> Any:
    if id(view) in vm.accesses.olds:  # a fresh view's dict was read when the view was made
        vm.give_up("it reads a view of a dict that was made before the call")
    return method(view)


@model(*members((*_ALL, *_VIEWS, slice), "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"))
def _compare(vm: VM, method: Any, left: Any, right: Any, /) -> Any:
    base = method.__objclass__
    if base in (tuple, list) and isinstance(right, base) and method.__name__ in ("__eq__", "__ne__"):
        vm.accesses.read_whole(left)
        vm.accesses.read_whole(right)
        first, second = list(base.__iter__(left)), list(base.__iter__(right))
        is_equal = len(first) == len(second) and all(operators.equal(vm, a, b) for a, b in zip(first, second))
        return is_equal == (method.__name__ == "__eq__")
    if container_base(right) is not None or type(right) in (*_VIEWS, slice, types.MappingProxyType):
        read_plain(vm, (left, right), leaves=True, identities=True)
    return method(left, right)


@model(*members((*_ALL, *_VIEWS, slice), "__repr__ __hash__ indices"))
def _read_deeply(vm: VM, method: Any, /, *args: Any) -> Any:
    read_plain(vm, args)
    return method(*args)


# Mappings


def _find(vm: VM, mapping: Any, key: Any) -> Any:
    if type(key) is not str:
        read_key(vm, key)
        if not vm.accesses.is_constant(key):
            vm.accesses.read_whole(mapping)
            return mapping.get(key, MISSING) if container_base(mapping) is None else dict.get(mapping, key, MISSING)
    return vm.accesses.read_key(mapping, key)


@model(*members(_MAPPINGS, "__getitem__"))
def _get_item(vm: VM, method: Any, mapping: Any, key: Any, /) -> Any:
    if (value := _find(vm, mapping, key)) is not MISSING:
        return value
    if (fallback := vm.lookup(type(mapping), "__missing__")) is not MISSING:
        return vm.call_special(fallback, mapping, key)
    raise KeyError(key)


@model(defaultdict.__missing__)
def _make_default(vm: VM, method: Any, mapping: Any, key: Any, /) -> Any:
    if (factory := vm.accesses.read_slot(mapping, vars(defaultdict)["default_factory"])) is None:
        raise KeyError(key)
    value = vm.call(factory, ())
    operators.set_item(vm, mapping, key, value)
    return value


@model(*members(_MAPPINGS, "get"))
def _get(vm: VM, method: Any, mapping: Any, key: Any, default: Any = None, /) -> Any:
    return default if (value := _find(vm, mapping, key)) is MISSING else value


@model(*members(_MAPPINGS, "__contains__"))
def _has_key(vm: VM, method: Any, mapping: Any, key: Any, /) -> bool:
    return _find(vm, mapping, key) is not MISSING


@model(*members(_DICTS, "__setitem__"))
def _set_item(vm: VM, method: Any, mapping: Any, key: Any, value: Any, /) -> None:
    read_key(vm, key)
    if id(mapping) in vm.accesses.olds and vm.accesses.is_constant(key):
        attributes.store_key(vm, mapping, key, value, method)
    else:
        vm.accesses.rewrite(mapping)
        method(mapping, key, value)


@model(*members(_DICTS, "__delitem__"))
def _delete_item(vm: VM, method: Any, mapping: Any, key: Any, /) -> None:
    if _find(vm, mapping, key) is MISSING:
        raise KeyError(key)
    if not vm.accesses.is_constant(key):
        vm.accesses.rewrite(mapping)
    attributes.delete_key(vm, mapping, key, method)


def _calls_overrides(vm: VM, method: Any, mapping: Any) -> bool:
    """OrderedDict's methods go through a subclass's item methods, where dict's don't."""
    hooks = ("__getitem__", "__setitem__", "__delitem__", "__contains__")
    return method.__objclass__ is OrderedDict and any(
        vm.lookup(type(mapping), hook) is not vm.lookup(OrderedDict, hook) for hook in hooks
    )


@model(*members(_DICTS, "pop"))
def _pop(vm: VM, method: Any, mapping: Any, /, key: Any, default: Any = MISSING) -> Any:
    if _calls_overrides(vm, method, mapping):
        return vm.opaque(method, mapping, key, *([] if default is MISSING else [default]))
    if (value := _find(vm, mapping, key)) is MISSING and default is not MISSING:
        return default
    _delete_item(vm, method.__objclass__.__delitem__, mapping, key)
    return value


@model(*members(_DICTS, "setdefault"))
def _set_default(vm: VM, method: Any, mapping: Any, /, key: Any, default: Any = None) -> Any:
    if _calls_overrides(vm, method, mapping):
        return vm.opaque(method, mapping, key, default)
    if (value := _find(vm, mapping, key)) is not MISSING:
        return value
    _set_item(vm, method.__objclass__.__setitem__, mapping, key, default)
    return default


@model(*members((dict, OrderedDict), "update __init__ __ior__"))
def _update(vm: VM, method: Any, mapping: Any, source: Any = (), /, **more: Any) -> Any:
    items = operators.mapping_items(vm, source)
    pairs = items if items is not None else (tuple(iterate(vm, pair)) for pair in iterate(vm, source))
    for group in (pairs, more.items()):
        for key, value in group:
            if method.__objclass__ is OrderedDict:
                operators.set_item(vm, mapping, key, value)
            else:
                _set_item(vm, dict.__setitem__, mapping, key, value)
    return mapping if method.__name__ == "__ior__" else None


@model(defaultdict.__init__)
def _init_default_dict(vm: VM, method: Any, mapping: Any, factory: Any = None, /, *args: Any, **more: Any) -> None:
    if id(mapping) in vm.accesses.olds:
        vm.give_up("it initialises a defaultdict again")
    method(mapping, factory)
    _update(vm, dict.update, mapping, *args, **more)


@model(*members(_DICTS, "fromkeys"))
def _from_keys(vm: VM, method: Any, cls: Any, /, iterable: Any, value: Any = None) -> Any:
    mapping = vm.call(cls, ())
    for key in iterate(vm, iterable):
        operators.set_item(vm, mapping, key, value)
    return mapping


@model(*members(_MAPPINGS, "__or__ __ror__"), *members((OrderedDict, defaultdict, types.MappingProxyType), "copy"))
def _combine(vm: VM, method: Any, /, *mappings: Any) -> Any:
    for mapping in mappings:
        if type(mapping) is defaultdict:
            vm.accesses.read_slot(mapping, vars(defaultdict)["default_factory"])
        if type(mapping) in _MAPPINGS:
            vm.accesses.read_whole(mapping)
            read_key(vm, tuple(mapping))
        elif isinstance(mapping, dict):
            vm.give_up(f"it copies a {type(mapping).__name__} in C code")
    return method(*mappings)


@model(*members((*_DICTS, list, set, deque), "clear popitem reverse rotate popleft"))
@model(*members((list, set, deque), "pop __delitem__ __imul__"))
def _rearrange(vm: VM, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    read_plain(vm, (args, kwargs), identities=True)
    vm.accesses.rewrite(container)
    return method(container, *args, **kwargs)


@model(OrderedDict.move_to_end)
def _move_to_end(vm: VM, method: Any, mapping: Any, /, key: Any, last: Any = True) -> None:
    """It needs only the key to be there, so a table of what was recently used needs no version for each order."""
    read_plain(vm, last)
    if _find(vm, mapping, key) is MISSING:
        raise KeyError(key)
    if vm.accesses.is_constant(key):
        vm.accesses.append(mapping, functools.partial(method, last=bool(last)), key)
    else:
        vm.accesses.rewrite(mapping)
    method(mapping, key, last)


# Sequences


@model(*members(_SEQUENCES, "__getitem__ __mul__ __rmul__"))
def _select(vm: VM, method: Any, sequence: Any, where: Any, /) -> Any:
    if type(where) is not int:
        vm.accesses.cut_if_open(sequence)
        read_plain(vm, where, leaves=True)
    is_element = method.__name__ == "__getitem__" and type(where) is int
    if is_element and (element := vm.accesses.read_element(sequence, where)) is not MISSING:
        return element
    vm.accesses.read_whole(sequence)
    return method(sequence, where)


@model(*members(_SEQUENCES, "__add__"))
def _concatenate(vm: VM, method: Any, left: Any, right: Any, /) -> Any:
    vm.accesses.read_whole(left)
    if isinstance(right, method.__objclass__):
        vm.accesses.read_whole(right)
    return method(left, right)


@model(list.append, deque.append, deque.appendleft)
def _append(vm: VM, method: Any, sequence: Any, value: Any, /) -> None:
    vm.accesses.append(sequence, method, value)
    method(sequence, value)


@model(list.extend, list.__iadd__, deque.extend, deque.__iadd__)
def _extend(vm: VM, method: Any, sequence: Any, values: Any, /) -> Any:
    for value in list(iterate(vm, values)) if values is sequence else iterate(vm, values):
        _append(vm, method.__objclass__.append, sequence, value)
    return sequence if method.__name__ == "__iadd__" else None


@model(*members((list, deque), "__setitem__ insert"))
def _place(vm: VM, method: Any, sequence: Any, where: Any, value: Any, /) -> None:
    vm.accesses.cut_if_open(sequence)
    read_plain(vm, where, leaves=True)
    value = list(iterate(vm, value)) if type(where) is slice else value
    vm.accesses.rewrite(sequence)
    method(sequence, where, value)


@model(list.__init__, deque.__init__)
def _init_sequence(vm: VM, method: Any, sequence: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    if id(sequence) in vm.accesses.olds:
        vm.give_up("it initialises a sequence again")
    read_plain(vm, (args, kwargs))
    method(sequence, iterate(vm, iterable), *args, **kwargs)


@model(*members(_SEQUENCES, "__contains__"))
def _has_element(vm: VM, method: Any, sequence: Any, wanted: Any, /) -> bool:
    vm.accesses.read_whole(sequence)
    return any(operators.equal(vm, element, wanted) for element in method.__objclass__.__iter__(sequence))


@model(*members(_SEQUENCES, "index count remove"), *members(_VIEWS, "isdisjoint __and__ __or__ __sub__ __xor__"))
@model(*members(_VIEWS, "__rand__ __ror__ __rsub__ __rxor__"))
def _search(vm: VM, method: Any, container: Any, /, *args: Any) -> Any:
    read_plain(vm, (container, args), leaves=True, identities=True)
    if method.__name__ == "remove":
        vm.accesses.rewrite(container)
    return method(container, *args)


@model(list.sort)
def sort(vm: VM, method: Any, values: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    vm.accesses.rewrite(values)
    method(values, key=lambda value: SortKey(vm, key, value), reverse=operators.truth(vm, reverse))


class SortKey:
    """Makes C code's comparisons go through the interpreter."""

    def __init__(self, vm: VM, key: Any, value: Any) -> None:
        self.vm, self.key = vm, value if key is None else vm.call(key, (value,))

    def __lt__(self, other: SortKey) -> bool:
        return operators.truth(self.vm, operators.compare(self.vm, operators.COMPARISONS["<"], self.key, other.key))

    def __gt__(self, other: SortKey) -> bool:
        return operators.truth(self.vm, operators.compare(self.vm, operators.COMPARISONS[">"], self.key, other.key))


# Sets


@model(*members((*_SETS, type({}.keys())), "__contains__"))
def _is_member(vm: VM, method: Any, container: Any, key: Any, /) -> Any:
    read_key(vm, key)
    if type(container) in VIEW_TYPES:
        _read_view(vm, len, container)
    elif id(container) in vm.accesses.olds and vm.accesses.is_constant(key):
        vm.accesses.read_membership(container, key)
    else:
        vm.accesses.read_whole(container)
    return method(container, key)


@model(set.add, set.discard, set.remove)
def _change_member(vm: VM, method: Any, container: Any, key: Any, /) -> None:
    read_key(vm, key)
    if method is set.remove:
        vm.accesses.rewrite(container)
    vm.accesses.append(container, method, key)
    method(container, key)


_SET_CHANGES = "__init__ update difference_update intersection_update symmetric_difference_update"
_SET_QUESTIONS = "union difference intersection symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__"
_SET_ASSIGNMENTS = "__iand__ __ior__ __isub__ __ixor__"


@model(*members(_SETS, f"{_SET_CHANGES} {_SET_QUESTIONS} {_SET_OPERATORS} {_SET_ASSIGNMENTS}"))
def _with_other_sets(vm: VM, method: Any, container: Any, /, *others: Any) -> Any:
    name = method.__name__
    if name in f"{_SET_OPERATORS} {_SET_ASSIGNMENTS}".split() and not isinstance(others[0], _SETS):
        return NotImplemented
    operands = [other if type(other) in _SETS else list(iterate(vm, other)) for other in others]
    for operand in (container, *operands):
        vm.accesses.read_whole(operand)
        read_key(vm, tuple(container_base(operand).__iter__(operand)))
    if name in f"{_SET_CHANGES} {_SET_ASSIGNMENTS}".split():
        vm.accesses.rewrite(container)
    return method(container, *operands)
