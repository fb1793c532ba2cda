"""The back end for our own CPU code."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lampwork.backends.cpu.blocks import block_key, compile_block, from_cache, kernel_name, schedule_block
from lampwork.backends.interface import Backend, CompiledBlock, Inspection, KernelView, NeedsAnotherCut, Sizes
from lampwork.codegen.cpu.target import PAIRED_DOTS, Target, host_target, runnable_targets, why_no_code_runs
from lampwork.errors import LampworkWarning
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Attention, Convolution, Graph, Loop, Matmul
from lampwork.runtime import forks
from lampwork.runtime.native import NativeProgram
from lampwork.runtime.stopwatch import Stopwatch
from lampwork.runtime.threads import thread_count
from lampwork.settings import NATIVE
from lampwork.system import system

if TYPE_CHECKING:
    from lampwork.partition import Block
    from lampwork.program.executor import Run


_llvm_problem: str | None = None


def target_for(level: str | None) -> Target:
    if level is None and system.blas_library:
        from lampwork.backends.cpu.library_choice import default_target

        return default_target()
    return host_target(level)


def cpu_backend(level: str | None, *, autotunes: bool) -> Backend:
    problem = why_no_code_runs() or _llvm_problem or (None if find_spec("llvmlite") else "llvmlite is not installed")
    return NoCpuBackend(problem) if problem else CpuBackend(level, autotunes=autotunes)


class CpuBlock(CompiledBlock):
    name = NATIVE

    def __init__(
        self, native: NativeProgram, target: Target, key: str | None = None, threads: int | None = None
    ) -> None:
        self.native, self.plan, self.target, self.key, self._threads = native, native.plan, target, key, threads
        plan = native.plan
        self.symbols, self.launches, self.addresses = plan.symbols, len(plan.kernels), (plan.inputs, plan.outputs)
        self.written = [plan.inputs[place] for place, _ in plan.written]
        if plan.steps and threads is None:
            self.at = native.at  # type: ignore[method-assign]  # spares each symbolic call a frame

    def at(self, *sizes: int) -> Run:
        if not self.plan.steps:
            return lambda *addresses: None
        return functools.partial(self.native.at(*sizes), threads=self._threads)

    def inspect(self, graph: Graph) -> Inspection:
        from lampwork.backends.cpu.listings import listings
        from lampwork.schedule.kernels import Launch
        from lampwork.schedule.repeats import loops_around

        scheduled = schedule_block(graph, self.target)
        kernels = [
            KernelView(
                kernel_name(step.kernel, self.target) if step.general else row.function,
                step.origins,
                functools.partial(listings, scheduled, at),
                at,
                step,
                loops_around(scheduled.steps, at),
            )
            for at, (step, row) in enumerate(zip(scheduled.steps, self.plan.steps, strict=True))
            if isinstance(step, Launch) and row.function is not None
        ]
        return Inspection(scheduled.graph, kernels)

    def clocked(self, note: Callable[[Sizes, list[float]], None]) -> CpuBlock:
        from lampwork.backends.cpu.probes import clocked

        return CpuBlock(clocked(self.native, note), self.target)

    def profiled(self, names: Callable[[], Mapping[int | None, str]]) -> CpuBlock:
        from lampwork.backends.cpu.probes import profiled

        return CpuBlock(profiled(self.native, names()), self.target)


class NoCpuBackend(Backend):
    """Stands in where our code can't run, or can't be made."""

    name = NATIVE
    _has_warned = False

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def takes(self, device: str) -> bool:
        return device == "cpu"

    def serves(self, device: str) -> bool:
        if not NoCpuBackend._has_warned:
            NoCpuBackend._has_warned = True
            message = f"Operators on the CPU run in PyTorch, uncompiled, as Lampwork's code can't: {self._problem}."
            warnings.warn(message, LampworkWarning, stacklevel=2)
        return False

    def compile(self, blocks: Sequence[Block], frozen: Mapping[Any, Any], watch: Stopwatch) -> list[None]:
        return [None] * len(blocks)


class CpuBackend(Backend):
    name = NATIVE

    def __init__(self, level: str | None, *, autotunes: bool) -> None:
        self._target, self._autotunes = target_for(level), autotunes
        has_better = level is None and not self._target.matrix_tile and PAIRED_DOTS in runnable_targets()
        self._for_bfloat16 = host_target(PAIRED_DOTS) if has_better else self._target

    def takes(self, device: str) -> bool:
        return device == "cpu"

    def serves(self, device: str) -> bool:
        """Only a graph that the cache lacks gets this far, so LLVM is about to be needed."""
        global _llvm_problem
        try:
            with forks.postponed():
                import lampwork.codegen.cpu.llvm  # noqa: F401
        except (ImportError, OSError) as error:
            _llvm_problem = f"llvmlite fails to load ({error})"
            raise NeedsAnotherCut from None
        return True

    def identity(self) -> object:
        return str(self._target), self._for_bfloat16.name, self._autotunes and thread_count()

    def compile(self, blocks: Sequence[Block], frozen: Mapping[Any, Any], watch: Stopwatch) -> list[CpuBlock]:
        return [self.compile_graph(block.graph, watch) for block in blocks]

    def compile_graph(self, graph: Graph, watch: Stopwatch, threads: int | None = None) -> CpuBlock:
        target = self._for_bfloat16 if _multiplies_bfloat16(graph) else self._target
        with watch("cache"):
            key = block_key(graph, target)
        native = compile_block(graph, key, target, watch)
        if self._autotunes:
            from lampwork.backends.cpu.autotune import tune

            with watch("autotune"):
                native = tune(graph, key, target, native)
        return CpuBlock(native, target, f"{target.name} {key}", threads)

    def restore(self, blocks: Sequence[tuple[str, str]]) -> list[CpuBlock] | None:
        find = from_cache
        if self._autotunes:
            from lampwork.backends.cpu.autotune import tuned_from_cache as find
        restored = []
        for whole_key, _ in blocks:
            name, key = whole_key.split()
            target = self._target if name == self._target.name else self._for_bfloat16
            if (native := find(key, target)) is None:
                return None
            restored.append(CpuBlock(native, target, whole_key))
        return restored


def _multiplies_bfloat16(graph: Graph) -> bool:
    nodes = graph.nodes
    if any(_multiplies_bfloat16(node.op.body) for node in nodes if isinstance(node.op, Loop)):
        return True
    has_products = any(isinstance(node.op, Matmul | Convolution | Attention) for node in nodes)
    return has_products and any(node.dtype is DType.bfloat16 for node in nodes)
