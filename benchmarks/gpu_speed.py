"""Measure Lampwork against eager PyTorch and Inductor on a GPU, and print Markdown tables. See docs/gpu.md.

Each engine compiles in a process of its own with empty caches. The processes then take turns to be timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
from gpu_workloads import KERNELS, MODELS

ROUNDS = 7
SECONDS_A_ROUND = 0.1
WARM_UP_CALLS = 4  # enough for either compiler to record its CUDA graphs


@dataclass
class Result:
    first_calls: float = 0.0  # seconds to the end of the second call, since our first is eager's
    error: float = 0.0  # against eager, as a share of its largest value
    bytes: int = 0  # of the inputs and the result
    times: list[float] = field(default_factory=list)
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


def serve(pipe: Connection, name: str, engine: str, options: argparse.Namespace, cache: str) -> None:
    """Sends a `Result`, and then one time for each request."""
    for variable in ("LAMPWORK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    try:
        workload = (MODELS | KERNELS)[name](options.batch, options.device, getattr(torch, options.dtype))
        torch.manual_seed(0)
        expected = workload.step(workload.function).float()
        function = compiled_by(engine, workload.function, options.device)

        def step() -> torch.Tensor:
            if engine == "inductor reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            return workload.step(function)

        result = Result(first_calls=2 * timed(step, 2, options.device))
        timed(step, WARM_UP_CALLS, options.device)
        torch.manual_seed(0)
        actual = step()
        result.error = ((actual - expected).abs().max() / expected.abs().max()).item()
        result.bytes = sum(tensor.nbytes for tensor in (*workload.inputs.values(), actual))
        del actual, expected
        count = max(1, round(SECONDS_A_ROUND / timed(step, 2, options.device)))
        if engine.startswith("lampwork"):
            import lampwork

            assert any(version.calls and version.kernels for version in lampwork.versions(function)), "no kernel ran"
    except Exception as error:
        traceback.print_exc()
        pipe.send(Result(failure=f"{type(error).__name__}: {error}".splitlines()[0]))
        return
    pipe.send(result)
    while pipe.recv():
        pipe.send(timed(step, count, options.device))


def measure(name: str, engines: list[str], options: argparse.Namespace) -> dict[str, Result]:
    context, results, pipes = multiprocessing.get_context("spawn"), {}, {}
    with ExitStack() as stack:
        for engine in engines:  # one at a time, so that each compiles on an idle machine
            pipes[engine], theirs = context.Pipe()
            cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = context.Process(target=serve, args=(theirs, name, engine, options, cache))
            process.start()
            theirs.close()
            stack.callback(_stop, process, pipes[engine])
            try:
                results[engine] = pipes[engine].recv()
            except EOFError:
                results[engine] = Result(failure="its process died")
        for engine in [engine for _ in range(ROUNDS) for engine in engines if not results[engine].failure]:
            pipes[engine].send(True)
            results[engine].times.append(pipes[engine].recv())
    return results


def _stop(process: Any, pipe: Connection) -> None:
    with suppress(OSError):
        pipe.send(False)
    process.join(30)
    process.kill()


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


def main() -> int:
    names = [*MODELS, *KERNELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"from {', '.join(names)} (default: all)")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--modes", nargs="+", choices=["default", "reduce-overhead"], default=None)
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in names]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(names)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. benchmarks/gpu_kernels.py needs none.")
    options.device = "cuda"

    bandwidth, failed = copy_bandwidth(options.device), False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.dtype}, batch {options.batch}.")
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print("| | Engine | A call | Over Inductor | First two calls | Sooner than Inductor | Of a copy | Error |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for name in options.workloads or names:
        modes = options.modes or (["default", "reduce-overhead"] if name in MODELS else ["default"])
        engines = [f"{engine} {mode}".removesuffix(" default") for mode in modes for engine in ("inductor", "lampwork")]
        results = measure(name, ["eager", *engines], options)
        failed |= any(result.failure for engine, result in results.items() if engine.startswith("lampwork"))
        print("\n".join(rows(name, results, bandwidth)), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
