"""Measures Lampwork on inputs whose shapes change.

usage: python benchmarks/shapes.py stream [--calls N]     BERT over random lengths, compiling counted
       python benchmarks/shapes.py encode [--sentences N] SentenceTransformer.encode (pip install sentence-transformers)
       python benchmarks/shapes.py symbolic               a symbolic version against a static one, by both routes
       python benchmarks/shapes.py versions               the time and memory of eight static versions

Each starts with an empty cache. Eager and Lampwork take turns, so that both meet the same machine.
"""

import argparse
import gc
import os
import random
import statistics
import tempfile
import time

import torch

import lampwork
from capture import load


def timed(function, *args, **kwargs):
    started = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - started, result


def tokens(length):
    return torch.randint(1000, 20000, (1, length))


def error_of(got, expected):
    return ((got - expected).abs().max() / expected.abs().max()).item()


def stream(options):
    model, x = load("bert")
    model(x)
    fast, eager, ours, error = lampwork.compile(model), [], [], 0.0
    for length in random.Random(0).choices(range(5, 101), k=options.calls):
        x = tokens(length)
        (theirs, expected), (mine, got) = timed(model, x), timed(fast, x)
        eager.append(theirs), ours.append(mine)
        error = max(error, error_of(got[0], expected[0]))
    half = options.calls // 2
    print(lampwork.versions(fast))
    print(f"all calls: eager {sum(eager):.1f} s, Lampwork {sum(ours):.1f} s; slowest call {max(ours):.2f} s")
    print(f"second half: {sum(eager[half:]) / sum(ours[half:]):.2f}x eager; largest error {error:.1e}")


def encode(options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    words = [word for word in sorted(model.tokenizer.get_vocab()) if word.isascii() and word.isalpha()]
    generator = random.Random(0)
    texts = [" ".join(generator.choices(words, k=generator.randint(3, 40))) for _ in range(options.sentences)]
    model.encode(texts[:64])
    fast = lampwork.compile(model)
    for label in ("first pass, compiling counted", "second pass"):
        generator.shuffle(texts)
        eager = ours = error = 0.0
        for first in range(0, len(texts), 320):  # in turns, since the machine's speed drifts
            part = texts[first : first + 320]
            (theirs, expected), (own, got) = (timed(m.encode, part, convert_to_tensor=True) for m in (model, fast))
            eager, ours, error = eager + theirs, ours + own, max(error, error_of(got, expected))
        ratio = eager / ours
        print(f"{label}: eager {eager:.1f} s, Lampwork {ours:.1f} s, {ratio:.2f}x; error {error:.1e}", flush=True)
    print(lampwork.versions(fast))


def symbolic(options):
    model, _ = load("bert")
    engines = {"static": lampwork.compile(model, dynamic=False), "symbolic": lampwork.compile(model, dynamic=True)}
    engines["torch.compile"] = torch.compile(model, backend="lampwork", dynamic=True)
    for length in (64, 7, 16, 41, 100, 128):
        x = tokens(length)
        rounds = [[timed(engine, x)[0] for engine in engines.values()] for _ in range(17)][2:]
        static = statistics.median(times[0] for times in rounds)
        # Ratios within a round, since the machine's speed drifts between rounds.
        shares = map(statistics.median, zip(*[[seconds / times[0] for seconds in times] for times in rounds]))
        ratios = ", ".join(f"{name} {share:.2f}" for name, share in list(zip(engines, shares))[1:])
        print(f"{length:4} tokens: static {static * 1e3:.1f} ms; of that, {ratios}", flush=True)
    assert [len(lampwork.versions(engines[name])) for name in ("symbolic", "torch.compile")] == [1, 1]


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def versions(options):
    model, x = load("bert")
    model(x)
    fast, before, seconds = lampwork.compile(model, dynamic=False), resident_megabytes(), []
    resident = []
    for length in (128, 16, 24, 32, 48, 64, 80, 96):
        seconds.append(timed(fast, tokens(length))[0])
        fast(tokens(length))
        resident.append(resident_megabytes())
    first, last = resident[0], resident[-1]
    print(lampwork.versions(fast))
    print(f"first call of another shape: median {statistics.median(seconds[1:]):.2f} s, most {max(seconds[1:]):.2f} s")
    print(f"resident: eager {before:.0f} MB, one version {first:.0f} MB, eight {last:.0f} MB ({last / first - 1:+.1%})")


def main():
    commands = {command.__name__: command for command in (stream, encode, symbolic, versions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--calls", type=int, default=600)
    parser.add_argument("--sentences", type=int, default=2000)
    options = parser.parse_args()
    with torch.no_grad(), tempfile.TemporaryDirectory() as cache:
        os.environ["LAMPWORK_CACHE_DIR"] = cache
        commands[options.command](options)


if __name__ == "__main__":
    main()
