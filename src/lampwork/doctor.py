"""`lampwork doctor`: what Lampwork finds on this machine, for a bug report or a puzzling timing."""

from __future__ import annotations

import importlib
import platform
from contextlib import suppress
from importlib import metadata

from lampwork.codegen.cpu.target import host_target
from lampwork.runtime.cache import DiskCache
from lampwork.runtime.threads import pool_name, thread_count

_REQUIRED = ("torch", "llvmlite", "numpy")
_OPTIONAL = ("transformers", "onnx", "onnxscript", "onnxruntime", "openvino")


def diagnose() -> str:
    facts = {
        "lampwork": f"{_version('lampwork')}, Python {platform.python_version()}, {platform.platform()}",
        "target": _target(),
        "threads": _threads(),
        "cache": _cache(),
        "back end": _back_end(),
        "required": ", ".join(f"{name} {_version(name)}" for name in _REQUIRED),
        "optional": ", ".join(f"{name} {_version(name)}" for name in _OPTIONAL),
    }
    return "\n".join(f"{name:<10}{fact}" for name, fact in facts.items())


def _target() -> str:
    target = host_target()
    return (
        f"{target.name} ({target.cpu}), {target.vector_bytes * 8}-bit vectors, "
        f"L1 {target.l1_bytes // 1024} KiB, L2 {target.l2_bytes // 1024} KiB"
    )


def _threads() -> str:
    # Both answers depend on whether torch is loaded, and in a user's program it is.
    with suppress(ImportError):
        importlib.import_module("torch")
    return f"{thread_count()}, pool: {pool_name()}"


def _cache() -> str:
    cache = DiskCache.default()
    usage = cache.usage()
    state = f"{cache.directory}: {usage.entries} entries, {usage.size_bytes / 2**20:.1f} of {cache.max_bytes >> 20} MiB"
    problem = cache.problem()
    return f"{state}; nothing new is kept, because {problem}" if problem else state


def _back_end() -> str:
    found = metadata.entry_points(group="torch_dynamo_backends", name="lampwork")
    return f'torch.compile(backend="lampwork") is {"registered" if found else "not registered: reinstall Lampwork"}'


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
