"""The time and size of `lampwork.explain`'s report on BERT, its figures beside other clocks, and what being
watchable costs a call.

python benchmarks/explain.py [--train] [--save FILE]
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import torch
import transformers

import lampwork


def explain_bert(is_training: bool, page: Path) -> None:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").train(is_training)
    ids = torch.randint(1000, 20000, (1, 128))
    started = time.perf_counter()
    with torch.set_grad_enabled(is_training):
        report = lampwork.explain(model, input_ids=ids, attention_mask=torch.ones_like(ids))
    print(report)
    explained = time.perf_counter()
    report.save(page)
    saved = time.perf_counter()
    print(
        f"\nexplain {explained - started:.2f} s + save {saved - explained:.2f} s = {saved - started:.2f} s, "
        f"from an empty cache; the page is {page.stat().st_size / 1e6:.2f} MB"
    )


def beside_other_clocks() -> None:
    """What `explain` says of a model with a cut and an operator left to PyTorch, beside a clock and the profiler."""
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()

    def embed(ids):
        tokens = model(ids).last_hidden_state
        time.sleep(0.001)
        return torch.linalg.qr(tokens[0].T)[0] * 2

    def clocked(function):
        started = time.perf_counter()
        function(ids)
        return time.perf_counter() - started

    fast, ids = lampwork.compile(embed), torch.randint(1000, 20000, (1, 128))
    with torch.no_grad():
        embed(ids)
        first = [clocked(fast) for _ in range(3)]
        ours, eager = map(statistics.median, zip(*[(clocked(fast), clocked(embed)) for _ in range(30)]))
        for _ in range(2):  # the first works out the kernels' names
            with torch.profiler.profile() as profile:
                profiled = sum(clocked(fast) for _ in range(10))
        print(*str(lampwork.explain(fast, ids)).splitlines()[2:5], sep="\n")
    seconds = {event.key: event.cpu_time_total / 1e6 for event in profile.key_averages()}
    kernels = sum(spent for name, spent in seconds.items() if name.startswith("lampwork::"))
    stall = sum(first) - 3 * ours
    calls, operators = stall / (eager - ours), seconds["aten::linalg_qr"]
    print(f"A clock       {ours * 1e3:.2f} ms a call; stalled for {stall:.2f} s, repaid after {calls:.0f} calls")
    print(f"The profiler  {kernels / profiled:.0%} in our kernels, {operators / profiled:.0%} in PyTorch")


def cost_of_being_watchable() -> None:
    """Times the one statement that each program starts with, beside the smallest whole call."""
    fast, x = lampwork.compile(lambda x: x + 1), torch.ones(1)
    scope = {"profiler": torch.autograd.profiler, "observers": [], "fast": fast, "x": x}
    test, call = (
        min(timeit.repeat(code, globals=scope, number=20_000, repeat=15)) / 20_000
        for code in ("if profiler._is_profiler_enabled or observers: pass", "fast(x)")
    )
    print(f"The test for a profiler takes {test * 1e9:.0f} ns of the smallest call's {call * 1e9:.0f} ns")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", action="store_true", help="with dropout and the backward pass")
    parser.add_argument("--save", type=Path, help="keep the page here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAMPWORK_CACHE_DIR"] = folder
        explain_bert(options.train, options.save or Path(folder, "report.html"))
        beside_other_clocks()
        cost_of_being_watchable()
