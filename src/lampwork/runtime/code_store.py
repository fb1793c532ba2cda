"""Finds the machine code of a function in this process, or else on disk, or else compiles it."""

from __future__ import annotations

import hashlib
import json
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

import llvmlite

from lampwork.codegen.cpu.target import Target
from lampwork.runtime.cache import DiskCache
from lampwork.runtime.identity import compiler_digest
from lampwork.runtime.loader import Function, Library, ObjectCode, with_support

if TYPE_CHECKING:
    from lampwork.codegen.cpu.builder import Builder

_loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_support: dict[tuple[str, Target], ObjectCode] = {}


def digest(description: str, target: Target) -> str:
    """A key for what this compiler makes of the description, for the target."""
    compiler = f"{compiler_digest()} {llvmlite.__version__} {sys.platform}"
    return hashlib.sha256(f"{compiler}\n{target}\n{description}".encode()).hexdigest()[:40]


def load_kernels(
    names: Iterable[str], target: Target, emit: Callable[[str], Builder] | None
) -> dict[str, Function] | None:
    """Loads the named functions. Returns None if one would have to be compiled and there is no `emit` to write it."""
    functions: dict[str, Function] = {}
    objects: list[ObjectCode] = []
    for name in dict.fromkeys(names):
        if (function := _loaded.get(name)) is not None:
            functions[name] = function
        elif (code := object_code(name, target, emit)) is not None:
            objects.append(code)
        else:
            return None
    if objects:
        library = _link(objects, target)
        for code in objects:
            functions[code.name] = _loaded[code.name] = Function(library, code.name)
    return functions


@cache
def load_support(name: str, target: Target) -> Function:
    return Function(_link([support_code(name, target)], target), name)


def _link(objects: list[ObjectCode], target: Target) -> Library:
    return Library(with_support(objects, lambda name: support_code(name, target)))


def support_code(name: str, target: Target) -> ObjectCode:
    def emit(name: str) -> Builder:
        from lampwork.codegen.cpu.functions import emit_support

        return emit_support(name, target)

    if (name, target) not in _support:
        code = object_code(name, target, emit)
        assert code is not None
        _support[name, target] = code
    return _support[name, target]


def object_code(name: str, target: Target, emit: Callable[[str], Builder] | None) -> ObjectCode | None:
    disk, key = DiskCache.default(), digest(name, target)
    if (entry := disk.get(key)) is not None:
        imports, _, code = entry.partition(b"\n")
        return ObjectCode(name, code, tuple(json.loads(imports)))
    if emit is None:
        return None
    from lampwork.codegen.cpu import llvm  # a start from the cache does without LLVM

    function = emit(name)
    code = llvm.object_code(function.finish(), target)
    disk.put(key, json.dumps(function.imports).encode() + b"\n" + code)
    return ObjectCode(name, code, function.imports)
