"""For each workload of the suite: Lampwork's share of this machine's limits, and what threads gain. Prints Markdown."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from suite import WORKLOADS, markdown

import lampwork
from lampwork.bench.workload import load
from lampwork.report.limits import machine_limits

_ROUNDS, _TURN_SECONDS = 7, 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--kernels", action="store_true", help="also print each workload's slowest kernels")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    threads, limits, rows = torch.get_num_threads(), machine_limits(), []
    for name in options.workloads or WORKLOADS:
        workload = load(WORKLOADS[name])
        compiled = lampwork.compile(workload.model)
        report = lampwork.explain(compiled, *workload.args, **workload.kwargs)
        if options.kernels:
            print(f"{name}\n{report}\n")
        call = partial(compiled, *workload.args, **workload.kwargs)
        turns = [(_turn(call, 1), _turn(call, threads)) for _ in range(_ROUNDS)]
        alone, together = map(statistics.median, zip(*turns))
        flops = sum(kernel.flops_per_second * kernel.seconds for kernel in report.kernels) / together
        moved = sum(kernel.bytes_per_second * kernel.seconds for kernel in report.kernels) / together
        arithmetic = f"{flops / 1e9:.0f} ({flops / limits.flops:.0%})" if flops else "-"
        rows.append([name, arithmetic, f"{moved / 1e9:.0f}", f"{alone / together:.2f}x"])
    print(f"{threads} threads: {limits.flops / 1e9:.0f} GFLOP/s at peak, {limits.bytes / 1e9:.0f} GB/s from memory\n")
    print(markdown(["", "GFLOP/s (of peak)", "GB/s", "over one thread"], rows))


def _turn(call: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    seconds: list[float] = []
    while sum(seconds) < _TURN_SECONDS:
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


if __name__ == "__main__":
    main()
