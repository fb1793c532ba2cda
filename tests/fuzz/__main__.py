"""Fuzzes for as long as it is told to, and prints each failing program, shrunk.

cd tests && python -m fuzz --seconds 3600
cd tests && python -m fuzz --seed 1234 --programs 1     # one program again
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import closing

import torch

from fuzz.shrink import shrink
from fuzz.trial import Worker


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first program")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--shrink", type=int, default=150, metavar="ATTEMPTS", help="for each failure")
    parser.add_argument("--symbolic", type=float, default=0.2, metavar="SHARE", help="called at several sizes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    deadline, tally = time.monotonic() + options.seconds, Counter()
    with tempfile.TemporaryDirectory() as cache, closing(Worker()) as worker:
        os.environ["LAMPWORK_CACHE_DIR"] = cache
        for seed in itertools.islice(itertools.count(options.seed), options.programs):
            if (program := worker.generate(seed, options.symbolic)) is None:
                tally["crashed eager"] += 1
                continue
            outcome = worker.attempt(program)
            tally["failed" if outcome.fault else "agreed" if outcome.native else "ran no kernel"] += 1
            if outcome.fault:
                program, outcome = shrink(program, outcome, worker.attempt, options.shrink)
                print(f"# Seed {seed}\n{program}{outcome.fault}\n", flush=True)
            if time.monotonic() > deadline:
                break
    print(f"Seeds {options.seed} to {seed}: {', '.join(f'{count} {what}' for what, count in tally.items())}.")
    return int("failed" in tally)


if __name__ == "__main__":
    sys.exit(main())
