"""Links object code into this process."""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from llvmlite import binding

from lampwork.codegen.cpu.llvm import new_machine
from lampwork.codegen.cpu.target import host_target
from lampwork.errors import LampworkError


@dataclass(frozen=True, slots=True)
class ObjectCode:
    """One compiled function, and the names of the functions that it calls."""

    name: str
    code: bytes
    imports: tuple[str, ...] = ()


class Library:
    """Functions in executable memory, which is freed with this object."""

    def __init__(self, objects: Iterable[ObjectCode]) -> None:
        by_name = {code.name: code for code in objects}
        for name in {name for code in by_name.values() for name in code.imports} - by_name.keys():
            _resolve(name)
        target = host_target()
        machine = new_machine(target.architecture, target.cpu)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        for code in by_name.values():
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code.code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        if not address:
            raise LampworkError(f"The compiled code lacks its function {name}.")
        return address


@cache
def _resolve(name: str) -> None:
    """Finds a function of the C library now, since LLVM would link a missing one as a jump to address 0."""
    function = getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(ctypes.util.find_library("m")), name, None)
    if function is None:
        raise LampworkError(f"The compiled code needs {name} from the C library, which this system lacks.")
    binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
