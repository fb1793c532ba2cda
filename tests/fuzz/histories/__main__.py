"""Fuzzes what happens between calls, and prints each failing history as a script to run in `tests`.

cd tests && python -m fuzz.histories --minutes 60
"""

import argparse
import faulthandler
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import lampwork
from fuzz.histories.machine import fuzz, shortened
from fuzz.histories.twins import totals

HISTORIES_A_SEED = 12


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.histories", description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10, help="it stops at the next seed after this")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--steps", type=int, default=30, help="in a history, at most")
    parser.add_argument("--shrink", type=int, default=60, metavar="ATTEMPTS", help="for each failure")
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    deadline, failed = time.monotonic() + 60 * options.minutes, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAMPWORK_CACHE_DIR"] = folder
        latest = Path(folder, "latest.py")
        print(f"# After a crash, the history is in {latest}", flush=True)

        def note(history):
            latest.write_text(str(history))

        for seed in itertools.count(options.seed):
            for failure in fuzz(seed, HISTORIES_A_SEED, options.steps, before_step=note):
                failed += 1
                history, error = shortened(*failure, options.shrink if time.monotonic() < deadline else 0)
                print(f"# Seed {seed}: {type(error).__name__}: {error}\n{history}", flush=True)
            if time.monotonic() > deadline:
                break
        lampwork.wait()  # a version that is being made in the background would still write to the folder
    counts = ", ".join(f"{count} {what}" for what, count in totals.items())
    print(f"Seeds {options.seed} to {seed}: {counts}; {failed} failed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
