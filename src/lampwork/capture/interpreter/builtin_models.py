"""Models of the built-in functions and types, and of making an instance."""

from __future__ import annotations

import abc
import collections
import copyreg
import enum
import functools
import math
import re
import types
import typing
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import (
    attributes,
    containers,
    deferred,
    generators,
    iterators,
    lookahead,
    loops,
    operators,
    sources,
)
from lampwork.capture.interpreter.frames import NULL
from lampwork.capture.interpreter.models import Model, members, model
from lampwork.capture.interpreter.operators import ARITHMETIC, iterate, read_plain, special, truth
from lampwork.capture.interpreter.sources import MISSING

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter as VM

_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_OBJECT = vars(object)


def family_model(vm: VM, function: Any) -> Model | None:
    """The model of a C method that is covered by a rule for its class, instead of by name."""
    if type(function) is types.BuiltinFunctionType:
        is_constructor = function.__name__ == "__new__" and isinstance(function.__self__, type)
        return _new_blank if is_constructor and _is_builtin_exception(function.__self__) else None
    if type(function) not in _C_METHODS:
        return _only_storing if attributes.is_alias_class(function) else None
    cls, name = function.__objclass__, function.__name__
    if name in ("__getattribute__", "__setattr__", "__delattr__"):
        return attributes.attribute_model(function)
    if cls in vm.atom_types or cls is re.Match:
        return _method_of_value
    if cls in operators.ITERATOR_TYPES or cls.__module__ == "itertools":
        return _method_of_iterator
    if _is_builtin_exception(cls) and name in ("__init__", "with_traceback", "__str__", "__repr__", "add_note"):
        return _method_of_exception
    return None


def _is_builtin_exception(cls: Any) -> bool:
    return issubclass(cls, BaseException) and cls.__module__ == "builtins"


_REFUSING_STRANGERS = frozenset(
    name for op in (*ARITHMETIC.values(), *operators.COMPARISONS.values()) for name in (op.method, op.reflected)
)


def _method_of_value(vm: VM, method: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, cls = method.__name__, method.__objclass__
    if id(value) in vm.accesses.olds and not vm.accesses.is_constant(value):
        vm.give_up(f"it uses a {type(value).__name__} made before the call")
    if name == "join" and len(args) == 1:
        args = (tuple(iterate(vm, args[0])),)
    if (result := deferred.attempt(vm, method, (value, *args), kwargs)) is not MISSING:
        return result
    if cls in (int, float) and not kwargs and _are_followed(vm, (value, *args)):
        return vm.domain.compute(method, value, *args)
    is_used = cls is str or name not in _REFUSING_STRANGERS or isinstance(args[0], int | float)
    if is_used and type(value) in vm.number_types:
        vm.domain.fix(value)
    if args and type(args[0]) in vm.number_types:  # beside a complex number, a NumPy scalar or a range
        vm.domain.fix(args[0])
    # Python's numbers and strings answer NotImplemented to other operands without looking at them.
    looks = cls.__module__ != "builtins" or (cls in (str, bytes) and name in ("__mod__", "__mul__", "__rmul__"))
    if name not in _REFUSING_STRANGERS or (looks and name not in ("__eq__", "__ne__")):
        read_plain(vm, (args, kwargs) if kwargs else args, leaves=name in ("__getitem__", "__mul__", "__rmul__"))
    elif looks and isinstance(args[0], tuple | list):
        read_plain(vm, args, leaves=True, identities=True)
    return method(value, *args, **kwargs)


def _are_followed(vm: VM, values: tuple[Any, ...]) -> bool:
    """Whether these are all numbers, and the domain follows at least one."""
    kinds = set(map(type, values))
    return not kinds.isdisjoint(vm.number_types) and kinds <= vm.number_types | {int, float, bool}


def _method_of_iterator(vm: VM, method: Any, iterator: Any, /, *args: Any) -> Any:
    name = method.__name__
    if name == "__iter__":
        return iterator
    if name not in ("__next__", "send", "throw", "close"):
        return vm.opaque(method, iterator, *args)
    if id(iterator) in vm.accesses.olds:
        if name == "__next__" and iterators.can_advance(vm, iterator):
            if (element := iterators.advance(vm, iterator)) is MISSING:
                raise StopIteration
            return element
        if type(iterator) is not types.GeneratorType or generators.opened(vm, iterator) is None:
            vm.cut(f"it advances a {type(iterator).__name__} that it didn't make")
    vm.note_change()
    return method(iterator, *args)


def _method_of_exception(vm: VM, method: Any, error: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(error) in vm.accesses.olds:
        vm.give_up("it uses an exception object made before the call")
    if method.__name__ in ("__str__", "__repr__"):
        read_plain(vm, error.args)
    return method(error, *args, **kwargs)


# Functions of plain data

_MATH = [function for function in vars(math).values() if isinstance(function, types.BuiltinFunctionType)]


@model(*_MATH, range, complex, bin, hex, oct, chr, ord, bytes)
def _numeric(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is range and not kwargs and (counter := loops.counter_for(vm, args)) is not None:
        return counter
    if function is range and not kwargs and _are_followed(vm, args) and vm.frame and not vm.frame.open_calls:
        places = vm.domain.places(lookahead.indexed_by_result(vm.frame), args)
        if places is not None:
            return places
    if function in (math.prod, math.fsum) and args:
        args = (list(iterate(vm, args[0])), *args[1:])
        if function is math.prod and not kwargs and _are_followed(vm, tuple(args[0])):
            return functools.reduce(functools.partial(operators.binary, vm, ARITHMETIC["*"]), args[0])
    if not kwargs and _are_followed(vm, args):
        return vm.domain.compute(function, *args)
    read_plain(vm, (args, kwargs) if kwargs else args, leaves=function is not bytes)
    return function(*args, **kwargs)


@model(slice, types.MethodType, staticmethod, classmethod, property, types.CellType)
def _only_storing(vm: VM, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.accesses.note_fresh(cls(*args, **kwargs))


_CONVERSIONS = {int: "__int__", float: "__float__", abs: "__abs__", round: "__round__", len: "__len__"}


@model(*_CONVERSIONS)
def _convert(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) not in vm.atom_types and not kwargs:
        if (method := vm.lookup(type(args[0]), _CONVERSIONS[function])) is not MISSING:
            return vm.call_special(method, *args)
        if function is len:
            return function(*args)
    return _numeric(vm, function, *args, **kwargs)


@model(str, repr, ascii)
def _text(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return operators.to_text(vm, function, args[0])
    read_plain(vm, (args, kwargs))
    return function(*args, **kwargs)


model(format)(lambda vm, _, value, spec="", /: operators.format_value(vm, value, spec))
model(bool)(lambda vm, _, value=False, /: truth(vm, value))
model(divmod)(lambda vm, _, left, right, /: operators.binary(vm, ARITHMETIC["divmod()"], left, right))
model(callable)(lambda vm, _, value, /: vm.lookup(type(value), "__call__") is not MISSING)


@model(pow)
def _power(vm: VM, function: Any, base: Any, exp: Any, mod: Any = None) -> Any:
    return operators.binary(vm, ARITHMETIC["**"], base, exp) if mod is None else _numeric(vm, pow, base, exp, mod)


@model(hash)
def _hash(vm: VM, function: Any, value: Any, /) -> Any:
    if (method := vm.lookup(type(value), "__hash__")) is None:
        return hash(value)
    return hash(vm.call_special(method, value))


@model(id, _OBJECT["__hash__"])
def _address(vm: VM, function: Any, value: Any, /) -> Any:
    accesses = vm.accesses
    if (old := accesses.olds.get(id(value))) is not None:
        old.source.tests.append((sources.ADDRESS, id(value)))
        accesses.note_fixed(id(value))
    elif not accesses.is_constant(value):
        accesses.fresh_addresses.add(address := function(value))
        return vm.note_maker(address)
    return function(value)


# Iteration

model(tuple)(lambda vm, _, values=(), /: values if type(values) is tuple else tuple(iterate(vm, values)))
model(list)(lambda vm, _, values=(), /: list(iterate(vm, values)))
model(any, all)(lambda vm, function, values, /: function(truth(vm, value) for value in iterate(vm, values)))


@model(enumerate)
def _enumerate(vm: VM, function: Any, /, iterable: Any, start: Any = 0) -> Any:
    is_counted = iterable is not None and type(start) is int and not start and loops.is_iterated(vm)
    if is_counted and (counter := loops.counter_over(vm, (None, iterable))):
        return counter
    read_plain(vm, start)
    return enumerate(iterate(vm, iterable), vm.domain.fix(start))


@model(zip)
def _zip(vm: VM, function: Any, /, *iterables: Any, strict: Any = False) -> Any:
    if (
        all(map(vm.domain.is_leaf, iterables))
        and loops.is_iterated(vm)
        and (counter := loops.counter_over(vm, iterables))
    ):
        return counter
    return zip(*[iterate(vm, iterable) for iterable in iterables], strict=truth(vm, strict))


@model(map)
def _map(vm: VM, function: Any, mapper: Any, /, *iterables: Any, **kwargs: Any) -> Any:
    return function(vm.callback(mapper), *[iterate(vm, iterable) for iterable in iterables], **kwargs)


@model(filter)
def keep_if(vm: VM, function: Any, test: Any, values: Any, /) -> Any:
    return function(lambda value: truth(vm, value if test is None else vm.call(test, (value,))), iterate(vm, values))


@model(iter)
def _iterator(vm: VM, function: Any, /, *args: Any) -> Any:
    return operators.get_iterator(vm, args[0]) if len(args) == 1 else vm.opaque(iter, *args)


@model(next)
def _next(vm: VM, function: Any, iterator: Any, default: Any = MISSING, /) -> Any:
    if default is MISSING:
        return special(vm, next, "__next__", iterator)
    return default if (value := operators.advance(vm, iterator)) is MISSING else value


@model(reversed)
def _reversed(vm: VM, function: Any, sequence: Any, /) -> Any:
    if type(sequence) is iterators.Counter:
        return loops.reverse(vm, sequence)
    cls = type(sequence)
    if vm.lookup(cls, "__reversed__") is MISSING and vm.lookup(cls, "__getitem__") is not MISSING:
        return (operators.get_item(vm, sequence, at) for at in reversed(range(vm.call(len, (sequence,)))))
    return special(vm, reversed, "__reversed__", sequence)


@model(sum)
def _sum(vm: VM, function: Any, iterable: Any, /, start: Any = 0) -> Any:
    numbers = []  # left to CPython, which compensates for rounding in sums of floats
    elements = iterate(vm, iterable)
    for element in elements:
        if type(start) in vm.atom_types and type(element) in vm.atom_types:
            numbers.append(element)
        else:
            start = operators.binary(vm, ARITHMETIC["+"], sum(numbers, start), element)
            numbers = []
    return sum(numbers, start)


@model(min, max)
def _extreme(vm: VM, function: Any, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
    args = (iterate(vm, args[0]),) if len(args) == 1 else args
    return function(*args, key=lambda value: containers.SortKey(vm, key, value), **kwargs)


@model(sorted)
def _sorted(vm: VM, function: Any, iterable: Any, /, **kwargs: Any) -> list[Any]:
    values = list(iterate(vm, iterable))
    containers.sort(vm, list.sort, values, **kwargs)
    return values


# Attributes and classes


@model(getattr)
def _getattr(vm: VM, function: Any, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    if not isinstance(name, str):
        return getattr(owner, name)
    if default is MISSING:
        return attributes.get(vm, owner, name)
    return default if (value := attributes.find(vm, owner, name)) is MISSING else value


model(hasattr)(lambda vm, _, owner, name, /: _getattr(vm, getattr, owner, name, NULL) is not NULL)
model(setattr)(lambda vm, _, owner, name, value, /: attributes.put(vm, owner, name, value))
model(delattr)(lambda vm, _, owner, name, /: attributes.delete(vm, owner, name))


@model(isinstance, issubclass)
def _belongs(vm: VM, function: Any, subject: Any, classes: Any, /) -> bool:
    if function is isinstance and type(subject) is classes:
        return True
    if type(classes) is types.UnionType or isinstance(classes, tuple):
        options = classes if isinstance(classes, tuple) else typing.get_args(classes)
        return any(_belongs(vm, function, subject, option) for option in options)
    hook = vm.lookup(type(classes), "__instancecheck__" if function is isinstance else "__subclasscheck__")
    return bool(function(subject, classes)) if hook is MISSING else truth(vm, vm.call_special(hook, classes, subject))


@model(vars(type)["__instancecheck__"])
def _is_instance(vm: VM, method: Any, cls: type, subject: Any, /) -> bool:
    if any(base is cls for base in vm.accesses.mro(type(subject))):
        return True
    if vm.lookup(type(subject), "__class__") is _OBJECT["__class__"]:
        return False
    claimed = attributes.find(vm, subject, "__class__")
    return isinstance(claimed, type) and cls in vm.accesses.mro(claimed)


@model(vars(type)["__subclasscheck__"])
def _is_subclass(vm: VM, method: Any, cls: type, subject: Any, /) -> Any:
    return cls in vm.accesses.mro(subject) if isinstance(subject, type) else method(cls, subject)


@model(abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__)
def _belongs_to_abstract_class(vm: VM, method: Any, cls: type, subject: Any, /) -> Any:
    """CPython caches these answers too, until the token changes."""
    vm.accesses.query(abc.get_cache_token, (), {}, abc.get_cache_token())
    if vm.lookup(type(subject), "__class__") is not _OBJECT["__class__"]:
        vm.give_up(f"{type(subject).__name__} overrides __class__")
    return method(cls, subject)


@model(type)
def _type(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return vm.opaque(type, *args, **kwargs)
    return type(args[0]).__base__ if type(args[0]) in vm.number_types else type(args[0])


@model(vars(type)["__call__"])
def _instantiate(vm: VM, method: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = vm.call(attributes.bind(vm, vm.lookup(cls, "__new__"), None, cls), (cls, *args), kwargs)
    if cls in vm.accesses.mro(type(instance)):
        result = vm.call_special(vm.lookup(type(instance), "__init__"), instance, *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return instance


@model(*members((object, dict, list, set, collections.deque, types.SimpleNamespace, functools.partial), "__new__"))
def _new_blank(vm: VM, function: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vm.lookup(cls, "__del__") is not MISSING:
        vm.cut(f"it makes a {cls.__name__}, which has a finaliser")
    if function is functools.partial.__new__ and args and id(args[0]) in vm.accesses.olds:
        flatten_partial(vm, args[0])
    return vm.accesses.note_fresh(function(cls, *args, **kwargs))


def flatten_partial(vm: VM, partial: Any) -> Any:
    """Reads the function, arguments and keywords of a `functools.partial`, if it is one."""
    if not isinstance(partial, functools.partial):
        return None
    parts = [vm.accesses.read_slot(partial, vars(functools.partial)[name]) for name in ("func", "args", "keywords")]
    vm.accesses.read_whole(parts[2])
    return parts


@model(tuple.__new__, frozenset.__new__)
def _new_immutable(vm: VM, function: Any, cls: Any, values: Any = (), /, *args: Any, **kwargs: Any) -> Any:
    elements = tuple(iterate(vm, values))
    if function is frozenset.__new__:
        operators.read_key(vm, elements)
    instance = function(cls, elements, *args, **kwargs)
    return vm.accesses.note_fresh(instance) if cls.__dictoffset__ else instance


def as_exception(vm: VM, value: Any) -> Any:
    return vm.call(value, ()) if isinstance(value, type) and issubclass(value, BaseException) else value


# What `object` and `type` give every class

_IGNORING_THEIR_INSTANCE = members(object, "__init__ __lt__ __le__ __gt__ __ge__ __subclasshook__")
_OF_A_CLASS = members((type, types.UnionType), "__repr__ __or__ __ror__ __eq__ __ne__ __hash__")
_OF_A_CLASS += members(types.GenericAlias, "__or__ __ror__")
_ALIASES = members((list, dict, tuple, set, frozenset, collections.OrderedDict), "__class_getitem__")
model(*_IGNORING_THEIR_INSTANCE, *_OF_A_CLASS, *_ALIASES)(
    lambda vm, method, /, *args, **kwargs: method(*args, **kwargs)
)
model(_OBJECT["__eq__"])(lambda vm, _, left, right, /: operators.identical(vm, left, right) or NotImplemented)
model(_OBJECT["__str__"])(lambda vm, _, value, /: operators.to_text(vm, repr, value))
model(vars(type)["mro"])(lambda vm, _, cls, /: list(vm.accesses.mro(cls)))


@model(_OBJECT["__ne__"])
def _not_equal(vm: VM, method: Any, left: Any, right: Any, /) -> Any:
    result = vm.call_special(vm.lookup(type(left), "__eq__"), left, right)
    return result if result is NotImplemented else not truth(vm, result)


@model(_OBJECT["__format__"])
def _format_object(vm: VM, method: Any, value: Any, spec: str, /) -> Any:
    return method(value, spec) if spec else operators.to_text(vm, str, value)


@model(*members((types.BuiltinFunctionType, types.MethodType), "__eq__ __ne__"))
def _compare_callables(vm: VM, method: Any, left: Any, right: Any, /) -> Any:
    if type(left) is type(right) and not (vm.accesses.is_constant(left) and vm.accesses.is_constant(right)):
        for name in ("__self__", "__func__" if type(left) is types.MethodType else "__qualname__"):
            operators.identical(vm, attributes.get(vm, left, name), attributes.get(vm, right, name))
    return method(left, right)


@model(_OBJECT["__reduce_ex__"])
def _reduce(vm: VM, method: Any, value: Any, protocol: int, /) -> Any:
    """For `copy`, of instances whose state is just their `__dict__`."""
    cls = type(value)
    hooks = ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__new__")
    is_simple = all(vm.lookup(cls, hook) is _OBJECT.get(hook, MISSING) for hook in hooks)
    if not is_simple or protocol < 2 or any(vars(base).get("__slots__") for base in cls.__mro__):
        return vm.opaque(method, value, protocol)
    state = attributes.namespace_of(vm, value)
    maker = attributes.get(vm, vm.accesses.pin(copyreg).value, "__newobj__")
    return maker, (cls,), state if state is not None and truth(vm, state) else None, None, None


@model(enum.Enum.__hash__)
def _hash_member(vm: VM, method: Any, member: Any, /) -> Any:
    return method(member)
