"""Finds the machine code of a function in this process, or else on disk, or else compiles it."""

from __future__ import annotations

import hashlib
import json
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import lampwork
from lampwork.codegen.cpu import llvm
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import Target
from lampwork.runtime.cache import DiskCache
from lampwork.runtime.loader import Library, ObjectCode

_OURS = "lampwork_"

# Everything between a tensor graph and its machine code.
_COMPILER_SOURCES = ("ir", "passes", "schedule", "codegen", "runtime")


@dataclass(frozen=True, eq=False)
class Function:
    address: int
    library: Library  # which keeps the code in memory


_loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_support: dict[tuple[str, Target], ObjectCode] = {}


def digest(description: str, target: Target) -> str:
    """A key for what this compiler makes of the description, for the target."""
    return hashlib.sha256(f"{_compiler_digest()}\n{target}\n{description}".encode()).hexdigest()[:40]


@cache
def _compiler_digest() -> str:
    root = Path(lampwork.__file__).parent
    state = hashlib.sha256(f"{llvm.LLVM_VERSION} {sys.platform}".encode())
    for folder in _COMPILER_SOURCES:
        for path in sorted((root / folder).rglob("*.py")):
            state.update(path.read_bytes())
    return state.hexdigest()


def load_kernels(
    names: Iterable[str], target: Target, emit: Callable[[str], Builder] | None
) -> dict[str, Function] | None:
    """Loads the named functions. Returns None if one would have to be compiled and there is no `emit` to write it."""
    functions: dict[str, Function] = {}
    objects: list[ObjectCode] = []
    for name in dict.fromkeys(names):
        if (function := _loaded.get(name)) is not None:
            functions[name] = function
        elif (code := _object_code(name, target, emit)) is not None:
            objects.append(code)
        else:
            return None
    if objects:
        library = _link(objects, target)
        for code in objects:
            functions[code.name] = _loaded[code.name] = Function(library.address(code.name), library)
    return functions


@cache
def load_support(name: str, target: Target) -> Function:
    library = _link([_support_code(name, target)], target)
    return Function(library.address(name), library)


def _link(objects: list[ObjectCode], target: Target) -> Library:
    """Each library has its own copy of the support functions that it calls: they are small, and calls stay direct."""
    linked = {code.name: code for code in objects}
    pending = list(objects)
    while pending:
        for name in pending.pop().imports:
            if name.startswith(_OURS) and name not in linked:
                linked[name] = _support_code(name, target)
                pending.append(linked[name])
    return Library(linked.values())


def _support_code(name: str, target: Target) -> ObjectCode:
    def emit(name: str) -> Builder:
        from lampwork.codegen.cpu.functions import emit_support

        return emit_support(name, target)

    if (name, target) not in _support:
        code = _object_code(name, target, emit)
        assert code is not None
        _support[name, target] = code
    return _support[name, target]


def _object_code(name: str, target: Target, emit: Callable[[str], Builder] | None) -> ObjectCode | None:
    disk, key = DiskCache.default(), digest(name, target)
    if (entry := disk.get(key)) is not None:
        imports, _, code = entry.partition(b"\n")
        return ObjectCode(name, code, tuple(json.loads(imports)))
    if emit is None:
        return None
    function = emit(name)
    code = llvm.object_code(function.finish(), target)
    disk.put(key, json.dumps(function.imports).encode() + b"\n" + code)
    return ObjectCode(name, code, function.imports)
