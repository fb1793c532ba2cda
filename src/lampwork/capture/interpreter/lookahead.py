"""Reads ahead in the bytecode, to see what a call's result is about to be used for."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lampwork.capture.interpreter.frames import NULL, Code, Frame
from lampwork.capture.interpreter.sources import MISSING

ONLY_PUSHING = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_REACHING_DOWN = ("COPY", "SWAP", "UNPACK", "RETURN", "RAISE", "YIELD")
_SUBSCRIPTING = 26  # among binary operators, from Python 3.14


def indexed_by_result(frame: Frame) -> Any:
    """The `x` of `x[a, call(), b]`, where the running call's result goes nowhere else. Otherwise MISSING."""
    above, following = 0, _instructions(frame.code, frame.next)
    for name, argument in following:
        if name == "BUILD_TUPLE" and argument > above:
            before = argument - 1 - above
            return frame.stack[-1 - before] if _subscripts(list(islice(following, 3))) else MISSING
        opcode = dis.opmap[name]
        if opcode in dis.hasjrel or name.startswith(_REACHING_DOWN) or not (above or name.startswith(ONLY_PUSHING)):
            break
        above += dis.stack_effect(opcode, argument if opcode >= dis.HAVE_ARGUMENT else None)
        if above < 1:
            break
    return MISSING


def _subscripts(instructions: list[tuple[str, int]]) -> bool:
    is_augmented = instructions[:2] == [("COPY", 2)] * 2
    name, argument = instructions[2 if is_augmented else 0]
    return name in ("BINARY_SUBSCR", "STORE_SUBSCR") or (name, argument) == ("BINARY_OP", _SUBSCRIPTING)


def _instructions(code: Code, at: int) -> Iterator[tuple[str, int]]:
    while at < len(code.steps):
        _, argument, following = code.steps[at]
        yield dis.opname[code.opcodes[at]], argument
        at = following


def after_passing_to(function: Any, frame: Frame) -> int | None:
    """If the result of the call being made is at once the only argument of `function`, the instruction after that."""
    code, at = frame.code, frame.next
    at = code.steps[at][2] if dis.opname[code.opcodes[at]] == "PRECALL" else at
    is_called_on_it = dis.opname[code.opcodes[at]] == "CALL" and code.steps[at][1] == 1
    is_callee = {id(callee) for callee in frame.stack[-2:]} == {id(function), id(NULL)}
    return code.steps[at][2] if is_called_on_it and is_callee and not frame.open_calls else None
