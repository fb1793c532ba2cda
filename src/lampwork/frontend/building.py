"""Hands a graph in normal form to the compiler, and decides what a failure of the compiler means."""

from __future__ import annotations

import functools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

from lampwork.errors import CompilerError, LampworkWarning
from lampwork.frontend.version import Built, Version
from lampwork.settings import Settings

# The project's tests set this, so that a fault of ours fails a test instead of hiding behind eager's right answer.
raise_internal_errors = False

_reported: set[str] = set()


def build_program(
    graph: Any, settings: Settings, version: Version, *, check_inputs: bool, fullgraph: bool, is_backward: bool = False
) -> Callable[..., tuple[Any, ...]] | None:
    """Compiles the graph and adds its figures to the version. None means that PyTorch must run it."""
    try:
        from lampwork.pipeline import compile_graph

        program = compile_graph(graph, settings, check_inputs=check_inputs)
    except Exception as error:
        report_internal_error(error, "compiler", fatal=fullgraph or settings.require_full_compilation)
        version.reason += f"; runs in PyTorch, as the compiler failed ({type(error).__name__})"
        return None
    if settings.require_full_compilation and program.torch_ops:
        raise CompilerError(
            f"require_full_compilation is set, but these operators would run in PyTorch: "
            f"{_with_origins(graph, program.torch_ops)}. Rewrite them, or drop the setting."
        )
    version.built.append(Built(program, is_backward))
    version.kernels += program.kernels
    version.torch_ops += tuple(program.torch_ops)
    run: Callable[..., tuple[Any, ...]] = program.run
    return run


def build_backward(
    graph: Any, settings: Settings, version: Version, *, fullgraph: bool, in_stages: bool = True
) -> Callable[[list[Any]], list[Any]]:
    """Compiles a whole backward graph. The result takes its inputs as a list, which it empties."""
    from lampwork.autodiff.stages import StagedProgram, raising_as_eager

    def compile_stage(stage: Any) -> Callable[..., Any]:
        # Hooks and `.data` can change a saved tensor behind any guard, so a backward program checks its inputs.
        program = build_program(stage, settings, version, check_inputs=True, fullgraph=fullgraph, is_backward=True)
        return raising_as_eager(program, stage)

    started = time.perf_counter()  # this is at the first backward pass, after the version's build has been timed
    run = StagedProgram(graph, compile_stage) if in_stages else functools.partial(_unboxed, compile_stage(graph))
    version.compile_seconds += time.perf_counter() - started
    return run


def _unboxed(program: Callable[..., Any], inputs: list[Any]) -> list[Any]:
    results = list(program(*inputs))
    inputs.clear()
    return results


def report_internal_error(error: Exception, stage: str, *, fatal: bool) -> None:
    """Raises where the user asked for no fallback, and otherwise warns, once for each fault."""
    summary = f"Lampwork's {stage} failed with {type(error).__name__}: {error}"
    if fatal or raise_internal_errors:
        raise CompilerError(f"{summary}. This is a bug in Lampwork: please report it with this traceback.") from error
    logging.getLogger("lampwork.graph").info(summary, exc_info=error)
    if summary not in _reported:
        _reported.add(summary)
        warnings.warn(
            f"{summary}. PyTorch runs this code instead, so results are unaffected. To reproduce and report the "
            "fault, run again with LAMPWORK_LOGS=graph, which prints the graph and the traceback.",
            LampworkWarning,
            stacklevel=2,
        )


def _with_origins(graph: Any, names: tuple[str, ...]) -> str:
    def described(name: str) -> str:
        origins = (node.meta.get("origin") for node in graph.graph.nodes if f"{name}." in f"{node.target}.")
        origin = next(filter(None, origins), None)
        return f"{name} (at {origin})" if origin else name

    return ", ".join(map(described, dict.fromkeys(names)))
