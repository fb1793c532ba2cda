"""Measure Lampwork against eager PyTorch and Inductor on a GPU, and print Markdown tables. See docs/testing.md.

Each engine compiles in a process of its own, with empty caches and a few cores to itself. When all have compiled, the
processes take turns to be timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import queue
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
from gpu_workloads import KERNELS, MODELS

COMPILERS = ["inductor", "lampwork"]
ROUNDS = 7
SECONDS_A_ROUND = 0.06
LONGEST_WAIT = 200  # seconds, for a process that may have hung
WORKLOADS_AT_ONCE = 6
WARM_UP_CALLS = 4  # enough for either compiler to record its CUDA graphs


@dataclass
class Result:
    first_calls: float = 0.0  # seconds to the end of the second call, since our first is eager's
    error: float = 0.0  # against eager, as a share of its largest value
    bytes: int = 0  # of the inputs and the result
    times: list[float] = field(default_factory=list)
    kernels: list[tuple[str, float, float]] = field(default_factory=list)  # name, launches and seconds in a call
    failure: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def timed(call: Callable[[], Any], count: int, device: str) -> float:
    """Seconds for each call, until the device has finished."""
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - started) / count


def compiled_by(engine: str, function: Any, device: str) -> Any:
    name, _, mode = engine.partition(" ")
    if name == "inductor":
        return torch.compile(function, mode=mode or None)
    if name == "lampwork":
        import lampwork

        warnings.simplefilter("error", lampwork.LampworkWarning)  # or a fallback would be timed under our name
        return lampwork.compile(function, mode=mode or None, target="triton" if device == "cpu" else None)
    return function


def kernel_times(step: Callable[[], Any], calls: int = 3) -> list[tuple[str, float, float]]:
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, calls, "cuda")
    found = [
        (event.key, event.count / calls, event.device_time_total / calls / 1e6) for event in profile.key_averages()
    ]
    return sorted([kernel for kernel in found if kernel[2]], key=lambda kernel: -kernel[2])


def serve(pipe: Connection, name: str, engine: str, options: argparse.Namespace, cache: str, cores: list[int]) -> None:
    """Sends a `Result`, then a time for each true request, and lastly the times of the kernels."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    for variable in ("LAMPWORK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    try:
        workload = (MODELS | KERNELS)[name](options.batch, options.device, getattr(torch, options.dtype))
        torch.manual_seed(0)
        expected = workload.step(workload.function).float()
        started = time.perf_counter()
        function = compiled_by(engine, workload.function, options.device)

        def step() -> torch.Tensor:
            if engine == "inductor reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            return workload.step(function)

        timed(step, 2, options.device)
        result = Result(first_calls=time.perf_counter() - started)
        timed(step, WARM_UP_CALLS, options.device)
        torch.manual_seed(0)
        actual = step()
        result.error = ((actual - expected).abs().max() / expected.abs().max()).item()
        result.bytes = sum(tensor.nbytes for tensor in (*workload.inputs.values(), actual))
        del actual, expected
        if engine.startswith("lampwork"):
            import lampwork

            assert any(version.calls and version.kernels for version in lampwork.versions(function)), "no kernel ran"
    except Exception as error:
        traceback.print_exc()
        pipe.send(Result(failure=f"{type(error).__name__}: {error}".splitlines()[0]))
        return
    pipe.send(result)
    while pipe.recv():
        pipe.send(timed(step, max(1, round(SECONDS_A_ROUND / timed(step, 2, options.device))), options.device))
    pipe.send(kernel_times(step))


class Contestant:
    """One engine's process for one workload."""

    def __init__(self, name: str, engine: str, options: argparse.Namespace, cores: list[int], stack: ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = context.Process(target=serve, args=(theirs, name, engine, options, cache, cores))
        process.start()
        theirs.close()
        stack.callback(process.kill)
        self.result = Result()
        self.result = self._answer() or self.result

    def take_turn(self) -> None:
        if seconds := self._answer(True):
            self.result.times.append(seconds)

    def finish(self) -> None:
        self.result.kernels = self._answer(False) or []

    def _answer(self, *requests: bool) -> Any:
        if self.result.failure:
            return None
        try:
            for request in requests:
                self._pipe.send(request)
            if self._pipe.poll(LONGEST_WAIT):
                return self._pipe.recv()
            self.result.failure = f"its process gave no answer in {LONGEST_WAIT} s"
        except (EOFError, OSError):
            self.result.failure = "its process died"
        return None


def engines_for(name: str, options: argparse.Namespace) -> list[str]:
    modes = options.modes or (["default", "reduce-overhead"] if name in MODELS else ["default"])
    compilers = [f"{engine} {mode}".removesuffix(" default") for mode in modes for engine in options.compilers]
    return ["eager", *compilers]


def measure(names: Sequence[str], options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Result]]]:
    cores, idle = sorted(os.sched_getaffinity(0)), queue.SimpleQueue[list[int]]()
    for first in range(0, max(len(cores) - options.cores, 0) + 1, options.cores):
        idle.put(cores[first : first + options.cores])
    jobs = [(name, engine) for name in names for engine in engines_for(name, options)]
    jobs.sort(key=lambda job: not job[1].startswith("inductor"))  # the longest first
    with ExitStack() as stack, ThreadPoolExecutor(idle.qsize()) as pool:

        def start(job: tuple[str, str]) -> Contestant:
            try:
                return Contestant(*job, options, lane := idle.get(), stack)
            finally:
                idle.put(lane)

        contestants = dict(zip(jobs, pool.map(start, jobs)))
        for name in names:
            for engine in engines_for(name, options) * ROUNDS:
                contestants[name, engine].take_turn()
        for name in names:  # last, since a profiler slows its process for good
            for engine in engines_for(name, options):
                contestants[name, engine].finish()
            yield name, {engine: contestants[name, engine].result for engine in engines_for(name, options)}


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second."""
    source = torch.ones(1 << 26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / statistics.median(timed(lambda: target.copy_(source), 20, device) for _ in range(ROUNDS))


def rows(name: str, results: dict[str, Result], bandwidth: float) -> list[str]:
    lines = []
    for engine, result in results.items():
        cells = [name, engine, f"failed: {result.failure}"]
        if not result.failure:
            peer = results.get(engine.replace("lampwork", "inductor")) if engine.startswith("lampwork") else None
            ratios = ["", ""]
            if peer and not peer.failure:
                ratios = [f"{peer.seconds / result.seconds:.2f}x", f"{peer.first_calls / result.first_calls:.1f}x"]
            share = f"{result.bytes / result.seconds / bandwidth:.0%}" if name in KERNELS else ""
            steady, first = f"{result.seconds * 1e3:.3f} ms", f"{result.first_calls:.1f} s"
            cells = [name, engine, steady, ratios[0], first, ratios[1], share, f"{result.error:.1e}"]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def add_options(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*MODELS, *KERNELS])

    def workload(name: str) -> str:
        if name not in MODELS | KERNELS:
            raise argparse.ArgumentTypeError(f"unknown workload {name!r}: choose from {names}")
        return name

    parser.add_argument("workloads", nargs="*", type=workload, metavar="WORKLOAD", help=f"from {names} (default: all)")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--modes", nargs="+", choices=["default", "reduce-overhead"])
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=COMPILERS)
    parser.add_argument("--cores", type=int, default=4, help="that each process has to itself while it compiles")
    parser.set_defaults(device="cuda")


def report(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Result]]]:
    """Prints each workload's rows, and gives its results."""
    bandwidth, names = copy_bandwidth(options.device), options.workloads or [*MODELS, *KERNELS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.dtype}, batch {options.batch}.")
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print("| | Engine | A call | Over Inductor | First two calls | Sooner than Inductor | Of a copy | Error |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for first in range(0, len(names), WORKLOADS_AT_ONCE):
        for name, results in measure(names[first : first + WORKLOADS_AT_ONCE], options):
            print("\n".join(rows(name, results, bandwidth)), flush=True)
            yield name, results


def lampwork_failed(results: dict[str, Result]) -> bool:
    return any(result.failure for engine, result in results.items() if engine.startswith("lampwork"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. benchmarks/gpu_kernels.py needs none.")
    return int(sum(lampwork_failed(results) for _, results in report(options)) > 0)


if __name__ == "__main__":
    sys.exit(main())
