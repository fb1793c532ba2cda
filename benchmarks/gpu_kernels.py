"""Compile every Triton kernel of the benchmark workloads to cubins, and count launches. It needs no GPU.

Fails if a kernel does not compile, spills registers or needs too much shared memory. See docs/testing.md.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from gpu_workloads import KERNELS, MODELS, Workload
from torch.utils._python_dispatch import TorchDispatchMode

import lampwork
from lampwork.backends.triton.backend import TritonBackend
from lampwork.backends.triton.binaries import find_binaries
from lampwork.backends.triton.installed import triton_problem
from lampwork.backends.triton.running import kernel_for
from lampwork.building import programs as building
from lampwork.codegen.gpu.source import Kernel
from lampwork.partition import TorchCall
from lampwork.program.compiled import CompiledGraph
from lampwork.verify.reference import in_pytorch

# What a kernel may have on every GPU, without asking for more.
SHARED_BYTES = 48 * 1024
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh", "_reshape_alias")


class Survey(NamedTuple):
    kernels: set[Kernel]
    launches: int  # of our kernels
    torch_calls: int
    eager_calls: int


def _launches(operator: Any) -> bool:
    """Counts an operator as one launch, though some take several."""
    return not (operator.is_view or operator.__name__.startswith(_LAUNCH_NOTHING))


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += _launches(func)
        return func(*args, **kwargs or {})


def survey(workload: Workload, dynamic: bool = False) -> Survey:
    """Compiles the workload for Triton. PyTorch runs the programs, since the interpreter would take hours."""
    programs: list[CompiledGraph] = []

    def collect(backend: TritonBackend, program: CompiledGraph, **options: Any) -> Callable[..., Any]:
        programs.append(program)
        return lambda *inputs: tuple(in_pytorch(program.graph, *inputs))

    with _Counting() as eager:
        workload.step(workload.function)
    with mock.patch.multiple(TritonBackend, wrap=collect, serves=lambda backend, device: True):
        compiled = lampwork.compile(workload.function, target="triton", dynamic=dynamic)
        for _ in range(2):
            workload.step(compiled)
    [version] = lampwork.versions(compiled)
    assert version.calls, "the second call ran no program"
    plans = [block.plan for program in programs for block in program.blocks]  # type: ignore[union-attr]
    calls = [step for program in programs for step in program.steps if isinstance(step, TorchCall) and step.computes]
    lampwork.reset()
    return Survey(
        {kernel_for(plan, launch) for plan in plans for launch in plan.launches},
        sum(program.kernels for program in programs),
        sum(_launches(call.node.target) for call in calls),
        eager.count,
    )


def faults_in(kernels: set[Kernel], capabilities: Sequence[int]) -> tuple[list[str], int, int]:
    """Also gives the most registers, and the most shared memory, that any kernel takes."""
    faults, registers, shared = [], 0, 0
    for capability in capabilities:
        for name, binary in find_binaries(kernels, capability).items():
            registers, shared = max(registers, binary.registers or 0), max(shared, binary.shared_bytes)
            if binary.spilled_bytes != 0:  # None if the assembler did not say
                faults.append(f"{name} spills {binary.spilled_bytes} bytes on sm_{capability}")
            if binary.shared_bytes > SHARED_BYTES:
                faults.append(f"{name} needs {binary.shared_bytes} bytes of shared memory on sm_{capability}")
    return faults, registers, shared


def main() -> int:
    workloads: dict[str, Callable[..., Workload]] = MODELS | KERNELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"from {', '.join(workloads)} (default: all)")
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90, 100, 120], help="compute capabilities")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in workloads]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(workloads)}")
    if problem := triton_problem():
        parser.error(problem)
    building.raise_internal_errors = True

    print("| | Eager's operators | Ours: Triton + PyTorch | Distinct kernels | Most registers | Most shared memory |")
    print("|---|---:|---:|---:|---:|---:|")
    all_faults, device = [], "cuda" if torch.cuda.is_available() else "cpu"
    for name in options.workloads or workloads:
        found = survey(workloads[name](1, device, getattr(torch, options.dtype)), options.dynamic)
        faults, registers, shared = faults_in(found.kernels, options.sm)
        all_faults += [f"{name}: {fault}" for fault in faults]
        cells = [name, found.eager_calls, f"{found.launches} + {found.torch_calls}", len(found.kernels), registers]
        print(f"| {' | '.join(map(str, cells))} | {shared} B |", flush=True)
    print("\n".join(all_faults) or "\nNo kernel spills registers or needs too much shared memory.")
    return int(bool(all_faults))


if __name__ == "__main__":
    sys.exit(main())
