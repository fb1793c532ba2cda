"""Turns LLVM IR into object code."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from llvmlite import binding

from lampwork.codegen.cpu.target import Target

LLVM_VERSION = ".".join(map(str, binding.llvm_version_info))

# llvmlite locks each call, but not a sequence of calls on one target machine.
_lock = threading.RLock()


def object_code(text: str, target: Target) -> bytes:
    with _lock, binding.create_context() as context, _parse(text, target, context) as module:
        return bytes(_shared_machine(target.architecture, target.cpu).emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _lock, binding.create_context() as context, _parse(text, target, context) as module:
        return str(_shared_machine(target.architecture, target.cpu).emit_assembly(module))


def new_machine(architecture: str, cpu: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    host = binding.get_process_triple().replace("arm64", "aarch64")
    triple = host if host.startswith(architecture) else f"{architecture}-unknown-linux-gnu"
    # Position-independent code reaches its constants in one short instruction wherever it is loaded.
    return binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2, reloc="pic", codemodel="small")


_shared_machine = cache(new_machine)


def _parse(text: str, target: Target, context: Any) -> Any:
    machine = _shared_machine(target.architecture, target.cpu)
    module = binding.parse_assembly(text, context)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()  # the code generator aborts the process on invalid IR, where this raises
    return module
