"""What each instruction of CPython 3.11 to 3.15 does. A handler returns True when its frame returns or yields."""

from __future__ import annotations

import builtins
import dis
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lampwork.capture.interpreter import (
    attributes,
    builtin_models,
    deferred,
    generators,
    library_models,
    loops,
    operators,
    patterns,
)
from lampwork.capture.interpreter.frames import ITERATOR_SLOTS, NULL, Frame, Handler
from lampwork.capture.interpreter.iterators import Counter
from lampwork.capture.interpreter.resuming import Unread, local
from lampwork.capture.interpreter.sources import MISSING

if TYPE_CHECKING:
    from lampwork.capture.interpreter.machine import Interpreter as VM

_MINOR = sys.version_info[1]
_CELL = vars(types.CellType)["cell_contents"]
_CONVERSIONS: tuple[Any, ...] = (None, str, repr, ascii)
_ARITHMETIC = [operators.ARITHMETIC.get(symbol) for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
_COMPARISONS = [operators.COMPARISONS[symbol] for symbol in dis.cmp_op]

HANDLERS: dict[int, Handler] = {}


def handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update({dis.opmap[name]: handler for name in names.split() if name in dis.opmap})
        return handler

    return register


def _take(frame: Frame, count: int) -> list[Any]:
    start = len(frame.stack) - count
    taken = frame.stack[start:]
    del frame.stack[start:]
    return taken


def _without_self(function: Any) -> tuple[Any, Any]:
    return (NULL, function) if _MINOR < 13 else (function, NULL)


# The stack, constants and locals

handles("NOP RESUME PRECALL NOT_TAKEN COPY_FREE_VARS")(lambda vm, frame, arg: None)
handles("PUSH_NULL")(lambda vm, frame, arg: frame.stack.append(NULL))
handles("COPY")(lambda vm, frame, arg: frame.stack.append(frame.stack[-arg]))
handles("LOAD_CONST")(lambda vm, frame, arg: frame.stack.append(frame.code.constants[arg]))
handles("LOAD_SMALL_INT")(lambda vm, frame, arg: frame.stack.append(arg))
handles("LOAD_ASSERTION_ERROR")(lambda vm, frame, arg: frame.stack.append(AssertionError))
handles("LOAD_BUILD_CLASS")(lambda vm, frame, arg: frame.stack.append(builtins.__build_class__))
handles("LOAD_COMMON_CONSTANT")(lambda vm, frame, arg: frame.stack.append(vars(dis)["_common_constants"][arg]))


@handles("POP_TOP")
def _pop(vm: VM, frame: Frame, arg: int) -> None:
    if type(frame.stack[-1]) is types.GeneratorType and vm.watching and generators.closes_unseen(vm, frame.stack[-1]):
        vm.cut("it drops a generator from before the last cut")
    frame.stack.pop()


@handles("POP_ITER")
def _pop_iterator(vm: VM, frame: Frame, arg: int) -> None:
    _take(frame, ITERATOR_SLOTS)


@handles("SWAP")
def _swap(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack[-1], frame.stack[-arg] = frame.stack[-arg], frame.stack[-1]


@handles("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_CLOSURE")
def _load_local(vm: VM, frame: Frame, arg: int) -> None:
    if type(value := frame.locals[arg]) is Unread:
        if value.is_best_unread and vm.watching and frame.is_resumable:
            frame.has_unread_stack = True
        else:
            value = local(vm, frame, arg)
    if value is NULL:
        raise _unbound(frame, arg)
    frame.stack.append(value)


@handles("STORE_FAST")
def _store_local(vm: VM, frame: Frame, arg: int) -> None:
    if vm.started_at is not None and frame.locals[arg] is not NULL:
        vm.note_drops(frame.locals[arg])
    frame.locals[arg] = frame.stack.pop()


@handles("DELETE_FAST")
def _delete_local(vm: VM, frame: Frame, arg: int) -> None:
    if local(vm, frame, arg) is NULL:
        raise _unbound(frame, arg)
    if vm.started_at is not None:
        vm.note_drops(frame.locals[arg])
    frame.locals[arg] = NULL


@handles("LOAD_FAST_AND_CLEAR")
def _move_local(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack.append(frame.locals[arg])
    frame.locals[arg] = NULL


def _both(first: Handler, second: Handler) -> Handler:
    return lambda vm, frame, arg: first(vm, frame, arg >> 4) or second(vm, frame, arg & 15)


handles("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")(_both(_load_local, _load_local))
handles("STORE_FAST_LOAD_FAST")(_both(_store_local, _load_local))
handles("STORE_FAST_STORE_FAST")(_both(_store_local, _store_local))


def _unbound(frame: Frame, at: int) -> NameError:
    name = frame.code.local_names[at]
    if name in frame.code.code.co_freevars:
        text = f"cannot access free variable '{name}' where it is not associated with a value in enclosing scope"
        return NameError(text, name=name)
    return UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")


# Cells and globals


@handles("MAKE_CELL")
def _make_cell(vm: VM, frame: Frame, arg: int) -> None:
    value = local(vm, frame, arg)
    frame.locals[arg] = types.CellType() if value is NULL else types.CellType(value)


@handles("LOAD_DEREF")
def _load_cell(vm: VM, frame: Frame, arg: int) -> None:
    cell = local(vm, frame, arg)
    if (value := vm.accesses.read_slot(cell, _CELL)) is MISSING:
        raise _unbound(frame, arg)
    if (old := vm.accesses.olds.get(id(cell))) is not None and old.source.children:
        old.source.children[0].label = frame.code.local_names[arg]
    frame.stack.append(value)


@handles("STORE_DEREF")
def _store_cell(vm: VM, frame: Frame, arg: int) -> None:
    if id(cell := local(vm, frame, arg)) in vm.accesses.olds:
        attributes.put(vm, cell, "cell_contents", frame.stack.pop())
    else:
        cell.cell_contents = frame.stack.pop()


@handles("DELETE_DEREF")
def _delete_cell(vm: VM, frame: Frame, arg: int) -> None:
    if vm.accesses.read_slot(local(vm, frame, arg), _CELL) is MISSING:
        raise _unbound(frame, arg)
    attributes.delete(vm, frame.locals[arg], "cell_contents")


@handles("LOAD_GLOBAL")
def _load_global(vm: VM, frame: Frame, arg: int) -> None:
    name, accesses = frame.code.names[arg >> 1], vm.accesses
    if (value := accesses.read_key(frame.globals, name)) is MISSING:
        accesses.pin(frame.builtins)
        if (value := accesses.read_key(frame.builtins, name)) is MISSING:
            raise NameError(f"name '{name}' is not defined", name=name)
    frame.stack += _without_self(value) if arg & 1 else (value,)


@handles("STORE_GLOBAL")
def _store_global(vm: VM, frame: Frame, arg: int) -> None:
    attributes.store_key(vm, frame.globals, frame.code.names[arg], frame.stack.pop())


@handles("DELETE_GLOBAL")
def _delete_global(vm: VM, frame: Frame, arg: int) -> None:
    if vm.accesses.read_key(frame.globals, name := frame.code.names[arg]) is MISSING:
        raise NameError(f"name '{name}' is not defined", name=name)
    attributes.delete_key(vm, frame.globals, name)


@handles("IMPORT_NAME")
def _import(vm: VM, frame: Frame, arg: int) -> None:
    level, names = _take(frame, 2)
    name = frame.code.names[arg >> 2 if _MINOR >= 15 else arg]
    frame.stack.append(library_models.import_name(vm, name, frame.globals, names, level))


@handles("IMPORT_FROM")
def _import_from(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack.append(library_models.import_from(vm, frame.stack[-1], frame.code.names[arg]))


# Attributes and subscripts


@handles("LOAD_METHOD")
def _load_method(vm: VM, frame: Frame, arg: int) -> None:
    owner, name = frame.stack.pop(), frame.code.names[arg]
    method = attributes.unbound_method(vm, owner, name)
    frame.stack += _without_self(attributes.get(vm, owner, name)) if method is MISSING else (method, owner)


@handles("LOAD_ATTR")
def _load_attribute(vm: VM, frame: Frame, arg: int) -> None:
    if _MINOR >= 12 and arg & 1:
        _load_method(vm, frame, arg >> 1)
    else:
        frame.stack[-1] = attributes.get(vm, frame.stack[-1], frame.code.names[arg >> (_MINOR >= 12)])


@handles("LOAD_SUPER_ATTR")
def _load_super_attribute(vm: VM, frame: Frame, arg: int) -> None:
    function, cls, owner = _take(frame, 3)
    value = attributes.get(vm, vm.call(function, (cls, owner) if arg & 2 else ()), frame.code.names[arg >> 2])
    frame.stack += _without_self(value) if arg & 1 else (value,)


@handles("STORE_ATTR")
def _store_attribute(vm: VM, frame: Frame, arg: int) -> None:
    attributes.put(vm, frame.stack.pop(), frame.code.names[arg], frame.stack.pop())


@handles("STORE_SUBSCR")
def _store_item(vm: VM, frame: Frame, arg: int) -> None:
    value, owner, key = _take(frame, 3)
    operators.set_item(vm, owner, key, value)


@handles("STORE_SLICE")
def _store_slice(vm: VM, frame: Frame, arg: int) -> None:
    value, owner, start, stop = _take(frame, 4)
    operators.set_item(vm, owner, slice(start, stop), value)


@handles("DELETE_SUBSCR")
def _delete_item(vm: VM, frame: Frame, arg: int) -> None:
    operators.special(vm, operator.delitem, "__delitem__", *_take(frame, 2))


handles("DELETE_ATTR")(lambda vm, frame, arg: attributes.delete(vm, frame.stack.pop(), frame.code.names[arg]))


# Expressions


def _expression(names: str, count: int, evaluate: Callable[..., Any]) -> None:
    """Registers instructions that replace their operands with `evaluate(vm, arg, *operands)`."""
    handles(names)(lambda vm, frame, arg: frame.stack.append(evaluate(vm, arg, *_take(frame, count))))


def _binary(vm: VM, arg: int, left: Any, right: Any) -> Any:
    op = _ARITHMETIC[arg]
    return operators.get_item(vm, left, right) if op is None else operators.binary(vm, op, left, right)


def _compare(vm: VM, arg: int, left: Any, right: Any) -> Any:
    result = operators.compare(vm, _COMPARISONS[arg >> {11: 0, 12: 4}.get(_MINOR, 5)], left, right)
    return operators.truth(vm, result) if _MINOR >= 13 and arg & 16 else result


def _as_tuple(vm: VM, values: list[Any]) -> tuple[Any, ...]:
    vm.accesses.read_whole(values)
    return tuple(values)


def _convert(vm: VM, conversion: int, value: Any) -> Any:
    return operators.to_text(vm, _CONVERSIONS[conversion], value) if conversion else value


_expression("BINARY_OP", 2, _binary)
_expression("COMPARE_OP", 2, _compare)
_expression("BINARY_SUBSCR", 2, lambda vm, arg, owner, key: operators.get_item(vm, owner, key))
_expression("BINARY_SLICE", 3, lambda vm, arg, owner, start, stop: operators.get_item(vm, owner, slice(start, stop)))
_expression("IS_OP", 2, lambda vm, arg, left, right: operators.identical(vm, left, right) != bool(arg))
_expression("CONTAINS_OP", 2, lambda vm, arg, element, owner: operators.contains(vm, owner, element) != bool(arg))
_expression("TO_BOOL", 1, lambda vm, arg, value: operators.truth(vm, value))
_expression("UNARY_NOT", 1, lambda vm, arg, value: not operators.truth(vm, value))
_expression("UNARY_POSITIVE", 1, lambda vm, arg, value: operators.special(vm, operator.pos, "__pos__", value))
_expression("UNARY_NEGATIVE", 1, lambda vm, arg, value: operators.special(vm, operator.neg, "__neg__", value))
_expression("UNARY_INVERT", 1, lambda vm, arg, value: operators.special(vm, operator.invert, "__invert__", value))
_expression("LIST_TO_TUPLE", 1, lambda vm, arg, value: _as_tuple(vm, value))
_expression("CONVERT_VALUE", 1, _convert)
_expression("FORMAT_SIMPLE", 1, lambda vm, arg, value: operators.format_value(vm, value, ""))
_expression("FORMAT_WITH_SPEC", 2, lambda vm, arg, value, spec: operators.format_value(vm, value, spec))
_expression("END_SEND", ITERATOR_SLOTS + 1, lambda vm, arg, *operands: operands[-1])


@handles("FORMAT_VALUE")
def _format(vm: VM, frame: Frame, arg: int) -> None:
    spec = frame.stack.pop() if arg & 4 else ""
    frame.stack.append(operators.format_value(vm, _convert(vm, arg & 3, frame.stack.pop()), spec))


@handles("CALL_INTRINSIC_1")
def _intrinsic(vm: VM, frame: Frame, arg: int) -> None:
    """Type aliases and type parameters use the other intrinsics, and `Code` doesn't let those get here."""
    name, value = vars(dis)["_intrinsic_1_descs"][arg], frame.stack.pop()
    if name == "INTRINSIC_UNARY_POSITIVE":
        value = operators.special(vm, operator.pos, "__pos__", value)
    elif name == "INTRINSIC_LIST_TO_TUPLE":
        value = _as_tuple(vm, value)
    frame.stack.append(value)  # for StopIteration in a generator, the real generator around the frame does the rest


# Building containers

handles("BUILD_TUPLE")(lambda vm, frame, arg: frame.stack.append(tuple(_take(frame, arg))))
handles("BUILD_LIST")(lambda vm, frame, arg: frame.stack.append(_take(frame, arg)))
handles("BUILD_SET")(lambda vm, frame, arg: frame.stack.append(vm.call(set, (_take(frame, arg),))))
handles("BUILD_SLICE")(lambda vm, frame, arg: frame.stack.append(slice(*_take(frame, arg))))
handles("BUILD_STRING")(lambda vm, frame, arg: frame.stack.append(deferred.joined(vm, _take(frame, arg))))


@handles("BUILD_MAP")
def _build_dict(vm: VM, frame: Frame, arg: int) -> None:
    flat = _take(frame, 2 * arg)
    for key in flat[::2]:
        operators.read_key(vm, key)
    frame.stack.append(dict(zip(flat[::2], flat[1::2])))


@handles("BUILD_CONST_KEY_MAP")
def _build_dict_of_constant_keys(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack.append(dict(zip(frame.stack.pop(), _take(frame, arg))))


def _adding(names: str, count: int, add: Callable[..., Any]) -> None:
    def handler(vm: VM, frame: Frame, arg: int) -> None:
        operands = _take(frame, count)
        add(vm, frame.stack[-arg], *operands)

    handles(names)(handler)


def _extend(vm: VM, target: list[Any], values: Any) -> None:
    for value in values:
        vm.accesses.append(target, list.append, value)  # it is old if a cut fell while it was being built
        target.append(value)


def _merge(vm: VM, target: dict[Any, Any], mapping: Any, *, unique: bool) -> None:
    if id(target) in vm.accesses.olds:
        vm.accesses.rewrite(target)
    if (items := operators.mapping_items(vm, mapping)) is None:
        raise TypeError(f"'{type(mapping).__name__}' object is not a mapping")
    for key, value in items:
        operators.read_key(vm, key)
        if unique and key in target:
            raise TypeError(f"got multiple values for keyword argument '{key}'")
        target[key] = value


_adding("LIST_APPEND", 1, lambda vm, target, value: _extend(vm, target, (value,)))
_adding("LIST_EXTEND", 1, lambda vm, target, values: _extend(vm, target, operators.iterate(vm, values)))
_adding("SET_ADD", 1, lambda vm, target, value: vm.call(set.add, (target, value)))
_adding("SET_UPDATE", 1, lambda vm, target, values: vm.call(set.update, (target, values)))
_adding("MAP_ADD", 2, operators.set_item)
_adding("DICT_UPDATE", 1, lambda vm, target, mapping: _merge(vm, target, mapping, unique=False))
_adding("DICT_MERGE", 1, lambda vm, target, mapping: _merge(vm, target, mapping, unique=True))


@handles("UNPACK_SEQUENCE")
def _unpack(vm: VM, frame: Frame, arg: int) -> None:
    values = [value for _, value in zip(range(arg + 1), _unpacked(vm, frame.stack.pop()))]
    if len(values) > arg:
        raise ValueError(f"too many values to unpack (expected {arg})")
    if len(values) < arg:
        raise ValueError(f"not enough values to unpack (expected {arg}, got {len(values)})")
    frame.stack += values[::-1]


@handles("UNPACK_EX")
def _unpack_starred(vm: VM, frame: Frame, arg: int) -> None:
    values, before, after = list(_unpacked(vm, frame.stack.pop())), arg & 255, arg >> 8
    if len(values) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(values)})")
    end = len(values) - after
    frame.stack += [*values[:before], values[before:end], *values[end:]][::-1]


def _unpacked(vm: VM, value: Any) -> Any:
    if all(vm.lookup(type(value), name) is MISSING for name in ("__iter__", "__getitem__")):
        raise TypeError(f"cannot unpack non-iterable {type(value).__name__} object")
    return operators.iterate(vm, value)


# Jumps and loops


def _jump(names: str, direction: int, taken: Callable[[VM, Any], bool]) -> None:
    def handler(vm: VM, frame: Frame, arg: int) -> bool:
        if not taken(vm, frame.stack.pop()):
            return False
        frame.next += direction * arg
        return direction < 0 and loops.end_lap(vm, frame)

    handles(names)(handler)


for _condition, _test in {
    "TRUE": operators.truth,
    "FALSE": lambda vm, value: value is not True and not operators.truth(vm, value),
    "NONE": lambda vm, value: value is None,
    "NOT_NONE": lambda vm, value: value is not None,
}.items():
    _jump(f"POP_JUMP_IF_{_condition} POP_JUMP_FORWARD_IF_{_condition}", 1, _test)
    _jump(f"POP_JUMP_BACKWARD_IF_{_condition}", -1, _test)


@handles("JUMP_FORWARD")
def _jump_forward(vm: VM, frame: Frame, arg: int) -> None:
    frame.next += arg


@handles("JUMP_BACKWARD")
def _go_round(vm: VM, frame: Frame, arg: int) -> bool:
    frame.next -= arg
    return loops.end_lap(vm, frame)


@handles("JUMP_BACKWARD_NO_INTERRUPT")
def _jump_backward(vm: VM, frame: Frame, arg: int) -> None:
    frame.next -= arg


def _short_circuit(outcome: bool) -> Handler:
    def handler(vm: VM, frame: Frame, arg: int) -> None:
        if operators.truth(vm, frame.stack[-1]) is outcome:
            frame.next += arg
        else:
            frame.stack.pop()

    return handler


handles("JUMP_IF_TRUE_OR_POP")(_short_circuit(True))
handles("JUMP_IF_FALSE_OR_POP")(_short_circuit(False))


@handles("GET_ITER GET_YIELD_FROM_ITER")
def _start_loop(vm: VM, frame: Frame, arg: int) -> None:
    iterable = frame.stack.pop()
    is_counted = (
        vm.watching and vm.domain.is_leaf(iterable) and dis.opname[frame.code.opcodes[frame.next]] == "FOR_ITER"
    )
    counter = loops.counter_over(vm, iterable) if is_counted else None
    frame.stack += (counter or operators.get_iterator(vm, iterable), NULL)[:ITERATOR_SLOTS]


@handles("FOR_ITER")
def _next_element(vm: VM, frame: Frame, arg: int) -> None:
    iterator = frame.stack[-ITERATOR_SLOTS]
    if type(iterator) is Counter and vm.watching and vm.domain.rolls_loops and id(iterator) not in vm.accesses.olds:
        vm.domain.at_loop_head(frame, iterator)
    is_generator = type(iterator) is types.GeneratorType and frame.is_resumable and vm.watching
    if not is_generator or (state := generators.opened(vm, iterator)) is None or state.is_running:
        continue_loop(frame, operators.advance(vm, iterator))
        return
    try:
        element = generators.resume(vm, state, None, None, is_resumable=True)
    except StopIteration as error:
        raise generators.as_leaving_generator(error) from error
    continue_loop(frame, MISSING if state.frame is None else element)


def continue_loop(frame: Frame, element: Any) -> None:
    """Ends a FOR_ITER."""
    frame.stack.append(element)
    if element is MISSING:
        frame.next += frame.code.steps[frame.at][1]
        if _MINOR == 11:  # later versions have END_FOR for this
            _take(frame, 2)


@handles("END_FOR")
def _end_loop(vm: VM, frame: Frame, arg: int) -> None:
    _take(frame, 2 if _MINOR == 12 else 1)


# Calls and functions. Two slots precede the arguments: a function and its first argument, either of which may be NULL.


@handles("KW_NAMES")
def _set_keywords(vm: VM, frame: Frame, arg: int) -> None:
    frame.keywords = frame.code.constants[arg]


@handles("CALL")
def _call(vm: VM, frame: Frame, arg: int) -> None:
    values = _take(frame, arg + 2)
    if values[1] is NULL:
        del values[1]
    elif values[0] is NULL:
        del values[0]
    names = frame.keywords
    split = len(values) - len(names)
    kwargs = dict(zip(names, values[split:])) if names else {}
    frame.stack.append(vm.tail_call(values[0], tuple(values[1:split]), kwargs))
    frame.keywords = ()


@handles("CALL_KW")
def _call_with_keywords(vm: VM, frame: Frame, arg: int) -> None:
    frame.keywords = frame.stack.pop()
    _call(vm, frame, arg)


@handles("CALL_FUNCTION_EX")
def _call_unpacking(vm: VM, frame: Frame, arg: int) -> None:
    kwargs = frame.stack.pop() if _MINOR >= 14 or arg & 1 else NULL
    first, second, args = _take(frame, 3)
    vm.accesses.read_whole(kwargs)
    if kwargs is not NULL and not all(isinstance(name, str) for name in kwargs):
        raise TypeError("keywords must be strings")
    args = args if type(args) is tuple else tuple(operators.iterate(vm, args))
    frame.stack.append(vm.tail_call(second if first is NULL else first, args, {} if kwargs is NULL else kwargs))


_FUNCTION_PARTS = {16: "__annotate__", 8: "__closure__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}


@handles("MAKE_FUNCTION")
def _make_function(vm: VM, frame: Frame, arg: int) -> None:
    code, flags, parts = frame.stack.pop(), arg if _MINOR < 13 else 0, {}
    for flag, name in _FUNCTION_PARTS.items():
        if flags & flag:
            parts[name] = frame.stack.pop()
    # A function's closure can't be set later, so the instructions that would do so are run here.
    while (step := frame.code.steps[frame.next])[0] is _set_function_part:
        parts[_FUNCTION_PARTS[step[1]]], frame.next = frame.stack.pop(), step[2]
    function = types.FunctionType(code, frame.globals, None, None, parts.pop("__closure__", None))
    for name, part in parts.items():
        setattr(function, name, dict(zip(part[::2], part[1::2])) if name == "__annotations__" else part)
    vm.accesses.note_fresh(function)
    frame.stack.append(function)


@handles("SET_FUNCTION_ATTRIBUTE")
def _set_function_part(vm: VM, frame: Frame, arg: int) -> None:
    raise AssertionError("SET_FUNCTION_ATTRIBUTE always follows MAKE_FUNCTION")


handles("RETURN_VALUE")(lambda vm, frame, arg: True)


@handles("RETURN_CONST")
def _return_constant(vm: VM, frame: Frame, arg: int) -> bool:
    frame.stack.append(frame.code.constants[arg])
    return True


# Generators

handles("RETURN_GENERATOR")(lambda vm, frame, arg: frame.stack.append(None))


@handles("YIELD_VALUE")
def _yield(vm: VM, frame: Frame, arg: int) -> bool:
    frame.suspended = True
    return True


@handles("SEND")
def _send(vm: VM, frame: Frame, arg: int) -> None:
    sent, iterator = frame.stack.pop(), frame.stack[-ITERATOR_SLOTS]
    frame.after_delegation = frame.next + arg
    try:
        if sent is None:
            frame.stack.append(operators.special(vm, next, "__next__", iterator))
        else:
            frame.stack.append(vm.call(attributes.get(vm, iterator, "send"), (sent,)))
    except StopIteration as stop:
        generators.finish_delegation(frame, stop.value)
    except BaseException:
        frame.after_delegation = None
        raise


# Exceptions and context managers


@handles("RAISE_VARARGS")
def _raise(vm: VM, frame: Frame, arg: int) -> None:
    if arg == 0:
        if (handled := vm.handled_exception()) is None:
            vm.give_up("it raises again an exception from outside the call")
            handled = sys.exc_info()[1] or RuntimeError("No active exception to reraise")
        raise handled
    error, *cause = (builtin_models.as_exception(vm, value) for value in _take(frame, arg))
    if id(error) in vm.accesses.olds:
        vm.cut("it raises an exception object from before the call or its last cut")
    if cause:
        raise error from cause[0]
    raise error


@handles("RERAISE CLEANUP_THROW")
def _reraise(vm: VM, frame: Frame, arg: int) -> None:
    if id(frame.stack[-1]) in vm.accesses.olds:  # a segment that ended in an error would leave no version
        vm.cut("it raises again an error from an opaque call")
    raise frame.stack.pop()


RERAISING = (_raise, _reraise)


@handles("PUSH_EXC_INFO")
def _enter_handler(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


@handles("POP_EXCEPT")
def _leave_handler(vm: VM, frame: Frame, arg: int) -> None:
    frame.handled = frame.stack.pop()


@handles("CHECK_EXC_MATCH")
def _match_exception(vm: VM, frame: Frame, arg: int) -> None:
    wanted = frame.stack.pop()
    classes = wanted if isinstance(wanted, tuple) else (wanted,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    frame.stack.append(any(cls in vm.accesses.mro(type(frame.stack[-1])) for cls in classes))


def _context_method(vm: VM, manager: Any, name: str) -> Any:
    if (method := vm.lookup(type(manager), name)) is MISSING:
        raise TypeError(f"'{type(manager).__name__}' object does not support the context manager protocol")
    return attributes.bind(vm, method, manager, type(manager))


@handles("BEFORE_WITH")
def _enter_context(vm: VM, frame: Frame, arg: int) -> None:
    enter, frame.stack[-1] = [_context_method(vm, frame.stack[-1], name) for name in ("__enter__", "__exit__")]
    frame.stack.append(vm.call(enter, ()))


@handles("LOAD_SPECIAL")
def _load_special(vm: VM, frame: Frame, arg: int) -> None:
    frame.stack += (_context_method(vm, frame.stack.pop(), vars(dis)["_special_method_names"][arg]), NULL)


@handles("WITH_EXCEPT_START")
def _exit_context(vm: VM, frame: Frame, arg: int) -> None:
    error = frame.stack[-1]
    if not vm.watching:
        vm.trails.restore(error)
    frame.stack.append(vm.call(frame.stack[-5 if _MINOR >= 14 else -4], (type(error), error, error.__traceback__)))


# Pattern matching

handles("GET_LEN")(lambda vm, frame, arg: frame.stack.append(vm.call(len, (frame.stack[-1],))))
handles("MATCH_SEQUENCE")(lambda vm, frame, arg: frame.stack.append(patterns.is_sequence(frame.stack[-1])))
handles("MATCH_MAPPING")(lambda vm, frame, arg: frame.stack.append(patterns.is_mapping(frame.stack[-1])))
handles("MATCH_KEYS")(lambda vm, frame, arg: frame.stack.append(patterns.match_keys(vm, *frame.stack[-2:])))
_expression("MATCH_CLASS", 3, patterns.match_class)
