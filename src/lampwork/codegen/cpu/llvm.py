"""Turns LLVM IR into object code."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from llvmlite import binding
from llvmlite.binding import ffi

from lampwork.codegen.cpu.target import Target

LLVM_VERSION = ".".join(map(str, binding.llvm_version_info))

# llvmlite takes one lock around every call. LLVM needs none between threads that each have their own context and
# target machine, so the one slow call goes round it, in the versions of llvmlite where it can be found.
_emit_unlocked = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)

_idle_machines: dict[str, list[Any]] = defaultdict(list)
_BEYOND_THE_LEVELS = ("avxvnni", "avx512vnni", "avx512bf16", "amx-int8", "dotprod")  # no target's `cpu` implies these


def object_codes(texts: Iterable[str], target: Target, threads: int) -> list[bytes]:
    """Other threads start on the first texts while this one is still writing the later ones."""
    waiting: deque[tuple[int, Any, Any]] = deque()
    codes: dict[int, bytes | Exception] = {}
    helpers: list[threading.Thread] = []

    def work() -> None:
        with _machine(target) as machine, suppress(IndexError):
            while True:
                number, module, context = waiting.popleft()
                with context, module:
                    try:
                        codes[number] = _emit(machine, module)
                    except Exception as error:
                        codes[number] = error

    try:
        for number, text in enumerate(texts):
            context = binding.create_context()
            waiting.append((number, _parse(text, target, context), context))
            helpers = [helper for helper in helpers if helper.is_alive()]
            if len(waiting) > 1 and len(helpers) + 1 < threads:
                with suppress(RuntimeError):  # no more threads can be had
                    (helper := threading.Thread(target=work, name="lampwork-llvm")).start()
                    helpers.append(helper)
        work()
    finally:
        with suppress(IndexError):  # after an error or an interrupt; a module must go before its context
            while True:
                waiting.pop()[1].close()
        for helper in helpers:
            helper.join()
    return [_or_raise(code) for _, code in sorted(codes.items())]


def _or_raise(code: bytes | Exception) -> bytes:
    if isinstance(code, Exception):
        raise code
    return code


def _emit(machine: Any, module: Any) -> bytes:
    if _emit_unlocked is None:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as problem:
        if not (buffer := _emit_unlocked(machine, module, True, problem)):
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(text: str, target: Target) -> str:
    with _machine(target) as machine, binding.create_context() as context, _parse(text, target, context) as module:
        return str(machine.emit_assembly(module))


@contextmanager
def _machine(target: Target) -> Iterator[Any]:
    """One that no other thread is using."""
    idle = _idle_machines[target.name]
    try:
        machine = idle.pop()
    except IndexError:
        machine = new_machine(target)
    yield machine
    idle.append(machine)


def new_machine(target: Target) -> Any:
    _initialise()
    # The same on every system: see `lampwork.system`.
    triple = f"{target.architecture}-unknown-linux-gnu"
    # Processors without the first ignore the instruction, and LLVM never uses the others of its own accord. Apple
    # keeps x18 for itself.
    features = "+prfchw,+amx-tile,+amx-bf16" if target.architecture == "x86_64" else "+reserve-x18"
    features += "".join(f",+{name}" for name in _BEYOND_THE_LEVELS if name in target.features)
    # Position-independent code reaches its constants in one short instruction wherever it is loaded.
    options = {"cpu": target.cpu, "features": features, "opt": 2, "reloc": "pic", "codemodel": "small"}
    return binding.Target.from_triple(triple).create_target_machine(**options)


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@cache
def _description(target: Target) -> tuple[str, str]:
    with _machine(target) as machine:
        return machine.triple, str(machine.target_data)


def _parse(text: str, target: Target, context: Any) -> Any:
    module = binding.parse_assembly(text, context)
    module.triple, module.data_layout = _description(target)
    module.verify()  # the code generator aborts the process on invalid IR, where this raises
    return module
