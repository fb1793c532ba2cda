"""What a call read of the state that existed before it, and what it wrote there."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lampwork.capture.interpreter import sources as s
from lampwork.capture.interpreter.domain import Domain
from lampwork.capture.interpreter.sources import MISSING, Source, Step

_SINGLETONS = frozenset([type(None), bool, type(...), type(NotImplemented)])
ATOM_TYPES = _SINGLETONS | {int, float, complex, str, bytes, range, re.Pattern}
_PINNED_TYPES: tuple[type, ...] = (
    s.Permanent,
    type,
    types.ModuleType,
    enum.Enum,
    types.CodeType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.UnionType,
    types.GenericAlias,
    contextvars.ContextVar,
    type(functools.cache(len)),
)
_EXACT_CONTAINERS = frozenset([dict, collections.OrderedDict, list, tuple, set, frozenset, types.MappingProxyType])
_EXACT_MAPPINGS = frozenset([dict, collections.OrderedDict, types.MappingProxyType])
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MRO, _CLASS_DICT, _FLAGS = (type.__dict__[name] for name in ("__mro__", "__dict__", "__flags__"))
_ATTRIBUTE_STEPS = {
    vars(cls)[name]: s.attribute_step(name)
    for cls, names in {
        types.FunctionType: "__code__ __globals__ __closure__ __defaults__ __kwdefaults__",
        types.MethodType: "__func__ __self__",
        type: "__mro__",
    }.items()
    for name in names.split()
}


class Old:
    """What is known of one old object. Holding the object keeps its id from being reused."""

    __slots__ = (
        "before", "changed_at", "given", "is_open", "is_read_whole", "is_rewritten", "is_sized", "read", "source",
        "value", "written",
    )  # fmt: skip

    def __init__(self, value: Any, source: Source) -> None:
        self.value, self.source = value, source
        self.read: dict[Any, Any] = {}  # by key or slot, what it held when the call began
        self.given: dict[Any, Any] = {}  # by key or slot, what the call was given for that, if it's a followed number
        self.written: dict[Any, Any] = {}  # by key or slot, what the call last put there
        self.changed_at: dict[Any, Any] = {}  # by key or slot, the line that last wrote it
        self.before: Any = None  # a container's contents before the first write
        self.is_sized = self.is_read_whole = False
        self.is_open = False  # see `open_sequences`
        self.is_rewritten = False  # changed in a way that is replayed by storing its final contents


@dataclass(frozen=True, slots=True)
class Effect:
    """A call to repeat. Effects with equal `place` overwrite one another."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    place: tuple[int, Any] | None = None


class AccessLog:
    is_logging = True

    def __init__(self, domain: Domain, give_up: Callable[..., None], on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.note_fixed: Callable[[Any], None] = lambda value: None  # is told each value or size that a guard fixes
        self.cut_if_open: Callable[[Any], None] = lambda sequence: None
        self._is_resumed = False
        self.advanced_through: dict[int, Any] = {}  # by the id of an old iterator, the one that draws from it
        self.atom_types = ATOM_TYPES | domain.atom_types
        self.domain, self.give_up = domain, give_up
        self.olds: dict[int, Old] = {}
        self.fresh: dict[int, Any] = {}  # instances and functions; containers are fresh unless they are old
        self.roots: list[Source] = []
        self.aliases: list[tuple[Source, Source]] = []  # two paths that led to one object
        self.distinct: dict[int, Source] = {}  # objects that must stay different objects
        self.effects: list[Effect] = []
        self.fresh_addresses: set[int] = set()  # results of id() that would be wrong in a later call
        self._queries: dict[Any, Any] = {}
        self._lookups: dict[tuple[int, str], Any] = {}
        self._class_dicts: dict[int, Any] = {}

    # Meeting an old object

    def begin(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Starts the paths at what each call is given, and gives the arguments to use."""
        callee, positional, named = roots = [Source(None, s.ARGUMENT, name) for name in ("function", "args", "kwargs")]
        self.roots += roots
        callee.label = getattr(function, "__name__", "function")
        self.meet(function, callee)
        positional.tests.append((s.LENGTH, len(args)))
        named.tests.append((s.KEYS, [*kwargs]) if kwargs else (s.EMPTY, 0))

        def argument(parent: Source, key: Any, label: str | None, value: Any) -> Any:
            source = Source(parent, s.ITEM, key)
            source.label = label
            return self._meet_alone(value, source)

        labels = dict(enumerate(names))
        args = tuple(argument(positional, at, labels.get(at), value) for at, value in enumerate(args))
        return args, {name: argument(named, name, name, value) for name, value in kwargs.items()}

    def begin_again(self) -> tuple[Source, Source]:
        """Starts the paths at saved frames, which a segment is given both as its arguments and as its function."""
        self.roots += (roots := [Source(None, s.ARGUMENT, name) for name in ("args", "function")])
        self._is_resumed = True
        return roots[0], roots[1]

    def meet_carried(self, value: Any, source: Source, *, is_changing: bool = False) -> Any:
        """For a value from an earlier segment. The numbers in a tuple, such as `enumerate` gives, are followed too."""
        if type(value) is not tuple or id(value) in self.olds or not any(type(v) in (int, float) for v in value):
            return self._meet_alone(value, source, is_changing)
        source.tests += [(s.TYPE, tuple), (s.LENGTH, len(value))]
        places = [Source(source, s.ITEM, at) for at in range(len(value))]
        return tuple(self.meet_carried(*pair, is_changing=is_changing) for pair in zip(value, places))

    def _meet_alone(self, value: Any, source: Source, is_changing: bool = False) -> Any:
        """For a read whose result goes straight to interpreted code, which can be given a followed value instead."""
        if type(value) in (int, float, str) and (given := self.domain.follow(value, source, is_changing)) is not None:
            return given
        is_of_floats = type(value) is tuple and value and {float}.issuperset(map(type, value))
        if is_of_floats and self.domain.is_changing(value, source):  # as a schedule changes an optimizer's betas
            source.tests += [(s.TYPE, tuple), (s.LENGTH, len(value))]
            given = tuple([self._meet_alone(part, Source(source, s.ITEM, at), True) for at, part in enumerate(value)])
            return value if all(map(operator.is_, given, value)) else given
        return self.meet(value, source)

    def meet(self, value: Any, source: Source) -> Any:
        """Guards as much of a value as can be seen without reading from it."""
        cls = type(value)
        if cls in _SINGLETONS or value is MISSING:
            source.tests.append((s.IDENTICAL, value))
        elif self.is_atom(value):
            source.tests.append((s.EQUAL, value))
            self.note_fixed(value)
        elif (old := self.olds.get(id(value))) is not None:
            if old.source.step is s.CONSTANT:
                source.tests.append((s.IDENTICAL, value))
            else:
                self.aliases.append((old.source, source))
        elif _is_pinned_kind(value):
            source.tests.append((s.IDENTICAL, value))
            self.pin(value)
            self.note_fixed(id(value))
        else:
            if id(value) in self.fresh:
                self.give_up("an object made in the call turned up in state from before it")
            self.olds[id(value)] = Old(value, source)
            if not self.domain.adopt(value, source):
                source.tests.append((s.TYPE, cls))
                self.note_fixed(id(cls))  # a class may be made anew in each call
            if issubclass(cls, tuple):
                self._read_tuple(value, source)
            elif cls is types.MappingProxyType and type(gc.get_referents(value)[0]) not in _EXACT_MAPPINGS:
                self.give_up(f"{source.spelled()} is a proxy of a mapping that we can't see into")
            elif cls is slice:
                for name in ("start", "stop", "step"):
                    self.read_slot(value, vars(slice)[name])
            elif issubclass(cls, int | float | complex | str | bytes):
                self.give_up(f"{source.spelled()} is a {cls.__name__}, a subclass of a built-in value type")
        return value

    def pin(self, value: Any) -> Old:
        """Makes an object that is guarded by identity the root of the reads from it."""
        old = self.olds.get(id(value))
        if old is None:
            old = self.olds[id(value)] = Old(value, Source(None, s.CONSTANT, value))
            old.source.label = _name_of(value)
            self.roots.append(old.source)
        elif old.source.step is not s.CONSTANT and not any(test is s.IDENTICAL for test, _ in old.source.tests):
            old.source.tests.append((s.IDENTICAL, value))
        return old

    def note_fresh(self, value: Any) -> Any:
        """Vouches for an object that the call made."""
        try:
            # Weakly, or every closure and instance would keep its tensors alive to the end of the call.
            self.fresh[id(value)] = weakref.ref(value, functools.partial(self.fresh.pop, id(value)))
        except TypeError:
            if type(value) not in (dict, list):
                self.fresh[id(value)] = value
        return value

    def is_atom(self, value: Any) -> bool:
        """Whether the value is immutable all through, so that only equality matters."""
        cls = type(value)
        if cls is tuple or cls is frozenset or cls in self.domain.tuple_types:
            return all(map(self.is_atom, value))
        return cls in self.atom_types

    def is_constant(self, value: Any) -> bool:
        """Whether the value will be the same, or as good as, in every call that passes the guards."""
        if type(value) is tuple:
            return all(map(self.is_constant, value))
        if self.is_atom(value):
            return True
        old = self.olds.get(id(value))
        if old is None:
            return id(value) not in self.fresh and _is_pinned_kind(value)
        return old.source.step is s.CONSTANT

    def note_identity(self, value: Any) -> None:
        """The call told this object from others by identity."""
        is_pinned = id(value) not in self.fresh and _is_pinned_kind(value)
        old = self.pin(value) if is_pinned else self.olds.get(id(value))
        if old is not None:
            self.distinct[id(value)] = old.source

    # Reads

    def read_key(self, mapping: Any, key: Any) -> Any:
        """The value under a constant key of a dict, or MISSING."""
        cls = type(mapping)
        exact = cls in _EXACT_MAPPINGS
        value = mapping.get(key, MISSING) if exact else dict.get(mapping, key, MISSING)
        old = self.olds.get(id(mapping))
        if old is None or old.is_rewritten:
            return value
        if key in old.written:
            return old.written[key]  # not `value`, which another thread's replayed effect may have replaced
        if key not in old.read:
            self._guard_key(old, key, value, self._meet_alone)
        elif old.read[key] is not value:
            self.give_up(f"{s.spell(s.ITEM.spelling, old.source.spelled(), key)} changed unseen", may_pass=True)
            return value
        return old.given.get(key, value)

    def _guard_key(self, old: Old, key: Any, value: Any, meet: Callable[[Any, Source], Any]) -> None:
        old.read[key] = value
        is_exact = type(old.value) in _EXACT_MAPPINGS
        if is_exact and value is MISSING:
            old.source.tests.append((s.LACKS, key))
        elif (given := meet(value, Source(old.source, s.ITEM if is_exact else s.DICT_ITEM, key))) is not value:
            old.given[key] = given

    def read_slot(self, owner: Any, descriptor: Any, *, is_changing: bool = False) -> Any:
        """The value of a C-level attribute whose getter only reads, or MISSING."""
        value = s.slot(owner, descriptor)
        old = self.olds.get(id(owner)) or (self.pin(owner) if isinstance(owner, type) else None)
        if old is None or descriptor in old.written:
            return value
        if descriptor not in old.read:
            old.read[descriptor] = value
            source = Source(old.source, _ATTRIBUTE_STEPS.get(descriptor, s.SLOT), descriptor)
            given = self.meet(value, source) if type(owner) is slice else self._meet_alone(value, source, is_changing)
            if given is not value:
                old.given[descriptor] = given
        return old.given.get(descriptor, value)

    def read_step(self, owner: Any, step: Step, value: Any) -> Any:
        """Guards a value that the caller got from the owner by this step."""
        old = self.olds.get(id(owner))
        if old is not None and step not in old.read:
            old.read[step] = self.meet(value, Source(old.source, step))
        return value

    def read_membership(self, container: Any, key: Any) -> None:
        """Guards whether an old set holds a constant, which is all that a call needs of a registry that grows."""
        old = self.olds[id(container)]
        if type(container) is not set:
            self.read_whole(container)
        elif key not in old.read and not old.is_read_whole:
            old.read[key] = key in (container if old.before is None else set(old.before))
            old.source.tests.append((s.HOLDS if old.read[key] else s.HOLDS_NO, key))

    def follow_size(self, values: list[Any]) -> tuple[Any, int] | None:
        """The size that an old list had, if the domain follows that number, and how much the list has grown since."""
        old = self.olds.get(id(values))
        if old is None or old.is_read_whole or self._is_in_signature(old):
            return None
        size = len(values if old.before is None else old.before)
        if not old.is_sized:
            if (number := self.domain.follow(size, Source(old.source, s.SIZE))) is None:
                old.source.children.pop()
            else:
                old.is_sized, old.given[s.SIZE] = True, number
        return (old.given[s.SIZE], len(values) - size) if s.SIZE in old.given else None

    def _is_in_signature(self, old: Old) -> bool:
        """The length of an argument that is only read is part of a saved version's signature."""
        return old.before is None and not self._is_resumed and old.source.is_under_argument()

    def read_element(self, values: Any, at: int) -> Any:
        """One element of an old list, whatever the others are and however many. MISSING if that can't be guarded."""
        old = self.olds.get(id(values))
        if old is None or old.is_read_whole or type(values) is not list or self._is_in_signature(old):
            return MISSING
        appended = 0 if old.before is None else len(values) - len(old.before)
        if -appended <= at < 0:
            return values[at]
        if not -len(values) <= at < len(values) - appended:
            return MISSING
        if (key := at + appended if at < 0 else at) not in old.read:
            old.read[key] = values[at]
            if (given := self._meet_alone(values[at], Source(old.source, s.ITEM, key))) is not values[at]:
                old.given[key] = given
        return old.given.get(key, values[at])

    def read_size(self, container: Any) -> None:
        old = self.olds.get(id(container))
        if old is None or old.is_sized or old.is_read_whole or isinstance(container, tuple):
            return
        if old.before is not None and not isinstance(container, list):
            self.read_whole(container)  # whether the writes added entries depends on those it had
            return
        old.is_sized = True
        exact = type(container) in _EXACT_CONTAINERS
        size = len(old.before) if old.before is not None else len(container) if exact else s.length(container)
        self.note_fixed(size)
        old.source.tests.append((s.BASE_LENGTH if not exact else s.LENGTH if size else s.EMPTY, size))

    def read_whole(self, container: Any) -> None:
        """Guards the order and the elements of a container, but not the insides of those elements."""
        old = self.olds.get(id(container))
        if old is None or old.is_read_whole or isinstance(container, tuple):
            return
        self.cut_if_open(container)
        old.is_read_whole = True
        self.domain.fix(list(old.given.values()))  # whoever reads the container itself finds the plain numbers
        contents = old.before if old.before is not None else contents_of(container)
        self.note_fixed(len(contents))
        if isinstance(container, dict | types.MappingProxyType):
            self._read_mapping(old, contents)
        elif type(container) is list:
            self._read_tuple(contents, old.source)
        else:
            self.meet(tuple(contents), Source(old.source, s.ELEMENTS, s.container_base(container)))

    def _read_mapping(self, old: Old, items: list[tuple[Any, Any]]) -> None:
        keys = [key for key, _ in items]
        if type(old.value) in _EXACT_MAPPINGS and all(type(key) is str for key in keys):
            old.source.tests.append((s.KEYS, keys) if keys else (s.EMPTY, 0))
            for key, value in items:
                if key not in old.read:
                    self._guard_key(old, key, value, self.meet)
        else:
            base = s.container_base(old.value) or types.MappingProxyType
            self.meet(tuple(keys), Source(old.source, s.ELEMENTS, base))
            self.meet(tuple(value for _, value in items), Source(old.source, s.VALUES, base))

    def _read_tuple(self, elements: Any, source: Source) -> None:
        exact = type(elements) in (tuple, list)
        elements = elements if exact else contents_of(elements)
        self.note_fixed(len(elements))
        source.tests.append((s.LENGTH if exact else s.BASE_LENGTH, len(elements)))
        for position, element in enumerate(elements):
            self.meet(element, Source(source, s.ITEM if exact else s.TUPLE_ITEM, position))

    def query(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        answer: Any,
        instead: Callable[[], Any] | None = None,
    ) -> Any:
        """Guards the answer of a function that is cheap and harmless to ask again, or asks `instead`."""
        key = (id(function), *[(type(a), a) if self.is_atom(a) else id(a) for a in (*args, *kwargs.items())])
        if key not in self._queries:
            ask = instead or (functools.partial(function, *args, **kwargs) if args or kwargs else function)
            source = Source(None, s.QUERY, ask)
            source.label = f"{getattr(function, '__name__', 'query')}({'...' if args or kwargs else ''})"
            self.roots.append(source)
            self._queries[key] = self.meet(answer, source)
        elif self._queries[key] is not answer and not (self.is_atom(answer) and self._queries[key] == answer):
            self.give_up(f"{getattr(function, '__name__', function)}() gave two answers in one call")
        return answer

    def clear(self) -> None:
        """Lets go of every object that the call touched."""
        self.advanced_through.clear()
        for table in (self.olds, self.fresh, self.effects, self._queries, self._lookups, self._class_dicts):
            table.clear()

    # Classes

    def mro(self, cls: type) -> tuple[type, ...]:
        mro: tuple[type, ...] = _MRO.__get__(cls)
        if _is_mutable_class(cls) and _MRO not in (old := self.pin(cls)).read:
            old.read[_MRO] = mro
            Source(old.source, _ATTRIBUTE_STEPS[_MRO]).tests.append((s.IDENTICAL, mro))
        return mro

    def class_dict(self, cls: type) -> Any:
        """The class's namespace, as the same proxy each time."""
        if (namespace := self._class_dicts.get(id(cls))) is None:
            namespace = self._class_dicts[id(cls)] = _CLASS_DICT.__get__(cls)
            if _is_mutable_class(cls):
                self.pin(namespace).source.label = f"{self.pin(cls).source.label}.__dict__"
        return namespace

    def lookup(self, cls: type, name: str) -> Any:
        """Finds a name in a class or its bases, as the interpreter does for special methods. MISSING if absent."""
        if type(name) is not str:
            name = self.domain.fix(name)
        try:
            return self._lookups[id(cls), name]
        except KeyError:
            pass
        found = self._lookups[id(cls), name] = self.lookup_in(self.mro(cls), name)
        return found

    def lookup_in(self, bases: tuple[type, ...], name: str) -> Any:
        for base in bases:
            if (found := self.read_key(self.class_dict(base), name)) is not MISSING:
                return found
        return MISSING

    # Writes. Each is announced here just before it happens.

    def write(self, owner: Any, key: Any, value: Any, effect: Effect) -> None:
        """One entry or slot gets a value, or is deleted if that is MISSING."""
        if (old := self.changing(owner, key)) is not None and not old.is_rewritten:
            old.written[key] = value
            self.effects.append(effect)

    def write_class_attribute(self, cls: type, name: str, value: Any) -> None:
        self._lookups.clear()
        self.write(self.class_dict(cls), name, value, Effect(type.__setattr__, (cls, name, value), (id(cls), name)))

    def append(self, container: Any, function: Callable[..., Any], value: Any) -> None:
        """Adds an element without looking at those already there."""
        if (old := self.changing(container)) is not None and not old.is_rewritten:
            self.effects.append(Effect(function, (container, value)))

    def rewrite(self, container: Any) -> None:
        """Any other change to a container."""
        self.read_whole(container)
        if (old := self.changing(container)) is not None:
            old.is_rewritten = True

    def changing(self, owner: Any, key: Any = MISSING) -> Old | None:
        self._on_change()
        old = self.olds.get(id(owner))
        if old is not None and old.before is None:
            is_container = s.container_base(owner) is not None or type(owner) is types.MappingProxyType
            old.before = contents_of(owner) if is_container else ()
        if old is not None:
            old.changed_at[key] = self.domain.where()
        return old

    def separate_written_objects(self) -> None:
        """A read that found the old value must not, in a later call, be of the very object that was just written."""
        written = [old for old in self.olds.values() if old.before is not None]
        by_type = collections.defaultdict(list)
        for old in self.olds.values() if written else ():
            by_type[type(old.value)].append(old)
        for target in written:
            for other in by_type[type(target.value)]:
                if other is not target and _may_interfere(target, other):
                    self.distinct[id(target.value)], self.distinct[id(other.value)] = target.source, other.source


class _NoLog(AccessLog):
    """For code that runs unwatched. It takes every object for fresh, and keeps nothing, so all threads can share it."""

    is_logging = False

    def pin(self, value: Any) -> Old:
        return Old(value, Source(None, s.CONSTANT, value))

    def note_fresh(self, value: Any) -> Any:
        return value

    def mro(self, cls: type) -> tuple[type, ...]:
        return _MRO.__get__(cls)

    def class_dict(self, cls: type) -> Any:
        return _CLASS_DICT.__get__(cls)

    def lookup(self, cls: type, name: str) -> Any:
        return self.lookup_in(self.mro(cls), name)

    def read_slot(self, owner: Any, descriptor: Any, *, is_changing: bool = False) -> Any:
        return s.slot(owner, descriptor)


NO_LOG = _NoLog(Domain(), lambda *args, **kwargs: None, lambda: None)


def contents_of(container: Any) -> list[Any]:
    """The elements of a built-in container, or a mapping's items, without running a subclass's methods."""
    base = s.container_base(container) or types.MappingProxyType
    return list(base.items(container) if hasattr(base, "items") else base.__iter__(container))


def _may_interfere(target: Old, other: Old) -> bool:
    if other.is_sized or other.is_read_whole or other.before is not None:
        return True
    return (
        bool(other.read)
        if target.is_rewritten or not target.written
        else not other.read.keys().isdisjoint(target.written)
    )


def _is_mutable_class(cls: type) -> bool:
    return bool(_FLAGS.__get__(cls) & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE)


def _is_pinned_kind(value: Any) -> bool:
    """Whether an object is of a kind that lives as long as the program, so that guards may hold on to it."""
    cls = type(value)
    if cls is dict:
        name = value.get("__name__")
        return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is value
    if cls is types.BuiltinFunctionType:
        return value.__self__ is None or issubclass(type(value.__self__), types.ModuleType | type) or _is_pybind(value)
    return cls is object or issubclass(cls, _PINNED_TYPES)


def _is_pybind(function: Any) -> bool:
    """pybind11 binds its free functions to a record of their signature."""
    name = type(function.__self__).__name__
    return name == "PyCapsule" or name.startswith("pybind11_detail_function_record")


def _name_of(value: Any) -> str:
    if type(value) is dict:
        return "globals()"
    if issubclass(type(value), type | types.ModuleType | types.BuiltinFunctionType | contextvars.ContextVar):
        return str(value.name if type(value) is contextvars.ContextVar else value.__name__)
    return f"<{type(value).__name__}>"
