"""Measures the errors of the vector maths functions. As a command, it tries every float32 and many float64s.

cd tests && python -m codegen.maths_errors [FUNCTION ...] [--target NAME] [--bits 32|64] [--middle] [--part INDEX OF]
"""

import argparse
import math
import sys

import mpmath
import numpy as np
import torch

from codegen.lanewise import compile_lanewise
from lampwork.codegen.cpu.maths import FUNCTIONS
from lampwork.codegen.cpu.target import runnable_targets, target_named
from lampwork.ir.dtypes import DType
from lampwork.ir.scalar_ops import SCALAR_OPS

CHUNK = 1 << 16
PRECISE = {
    "pow": mpmath.power,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "exp_of_nonpositive": mpmath.exp,
}


def arity_of(name):
    return SCALAR_OPS[name].arity if name in SCALAR_OPS else 1


def compiled(name, bits, target, lanes=8):
    dtype = DType[f"float{bits}"]
    return compile_lanewise(target, lanes, FUNCTIONS[name].emit, [dtype] * arity_of(name), dtype)


def in_float64(name, *arrays):
    if name in ("sinh", "cosh", "log1p", "fmod"):  # PyTorch's overflow early, or lose the smallest denormal
        return getattr(np, name)(*[array.astype(np.float64) for array in arrays])
    function = getattr(torch, name.removesuffix("_of_nonpositive"))
    return function(*[torch.from_numpy(array).double() for array in arrays]).numpy()


@np.errstate(all="ignore")
def exact_results(name, *arrays):
    """Each result as the sum of two float64s, of which the second matters only for float64 arguments."""
    high = in_float64(name, *arrays)
    if arrays[0].itemsize == 4:
        return high, 0.0
    low, function = np.zeros_like(high), PRECISE.get(name) or getattr(mpmath, name)
    with mpmath.workprec(100):
        for i in np.flatnonzero(np.isfinite(high) & np.isfinite(arrays).all(0) & (high != 0)):
            arguments = [mpmath.mpf(float(array[i])) for array in arrays]
            low[i] = function(*arguments) - float(high[i]) if all(arguments) and name != "fmod" else 0
    return high, low


@np.errstate(all="ignore")
def errors_in_ulps(name, actual, high, low):
    """Infinite for a wrong sign, a wrong NaN or a wrong infinity."""
    info, rounded = np.finfo(actual.dtype), high.astype(actual.dtype)
    leading_bit = (high.view(np.int64) & (0x7FF << 52)).view(np.float64)
    errors = np.abs(actual - high - low) / (np.maximum(leading_bit, float(info.tiny)) * float(info.eps))
    unusual = ~np.isfinite(errors) | np.isinf(rounded)
    errors[unusual] = np.where(actual[unusual] == rounded[unusual], 0, math.inf)
    errors[np.signbit(actual) != np.signbit(high)] = math.inf
    errors[np.isnan(actual) & np.isnan(high)] = 0
    if name == "exp_of_nonpositive":
        errors[(actual == 0) & (high < 1.5 * info.tiny)] = 0
        errors[(actual != 0) & (actual < info.tiny)] = math.inf
    return errors


@np.errstate(all="ignore")
def rounds_correctly(actual, high):
    """A quick test that most of the range passes."""
    rounded = high.astype(np.float32)
    return ((actual.view(np.int32) == rounded.view(np.int32)) | (np.isnan(actual) & np.isnan(rounded))).all()


def edge_cases(real):
    info = np.finfo(real)
    thresholds = [math.log(info.max), math.log(info.tiny), math.log(info.smallest_subnormal), 2.0**17, 0.5**0.5]
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 10, 2**24 - 1, info.maxexp, info.max, *thresholds]
    sizes = np.array([*sizes, math.inf, math.nan], real)
    sizes = np.concatenate([sizes, np.nextafter(sizes, real(0)), np.nextafter(sizes, real(math.inf))])
    return np.concatenate([sizes, -sizes])


@np.errstate(all="ignore")
def sample_arguments(name, bits, count, seed=0):
    """Edge cases, then any bits at all, ordinary sizes, and the neighbours of 1 and of multiples of pi/2."""
    random, real, share = np.random.default_rng(seed), getattr(np, f"float{bits}"), count // 5
    edges = [grid.ravel() for grid in np.meshgrid(*[edge_cases(real)] * arity_of(name))]
    arrays = []
    for edge in edges:
        kinds = [
            np.frombuffer(random.bytes(share * bits // 8), real),
            random.uniform(-2, 2, share),
            random.normal(size=share) * 2 ** random.uniform(-8, 10, share),
            1 + random.normal(size=share) * 2 ** random.uniform(-bits, 0, share),
            random.integers(-90_000, 90_000, share // 2) * (math.pi / 2),
            random.integers(-40, 40, share // 2),
        ]
        arrays.append(np.concatenate([edge, random.permutation(np.concatenate([kind.astype(real) for kind in kinds]))]))
    return [-np.abs(arrays[0])] if name == "exp_of_nonpositive" else arrays


def long_run(name, bits, middle, part, parts):
    if bits == 32 and arity_of(name) == 1:
        for start in range(1 << 31 if name == "exp_of_nonpositive" else 0, 1 << 32, CHUNK)[part::parts]:
            if not middle or -13 <= (start >> 23) % 256 - 127 < 18:
                yield [(np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)]
    else:
        for seed in range(1024 if bits == 32 else 16)[part::parts]:
            yield sample_arguments(name, bits, CHUNK, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--target", action="append", choices=runnable_targets())
    parser.add_argument("--bits", type=int, choices=[32, 64])
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    parser.add_argument("--middle", action="store_true", help="only float32 sizes from 2^-13 to 2^18")
    options, failed = parser.parse_args(), False
    torch.set_num_threads(1)
    for name in options.functions:
        for bits, bound in FUNCTIONS[name].ulps.items():
            if options.bits not in (None, bits):
                continue
            functions = {t: compiled(name, bits, target_named(t)) for t in options.target or runnable_targets()}
            worst = dict.fromkeys(functions, (min(bound, 0.5), ()))
            for arrays in long_run(name, bits, options.middle, *options.part):
                exact = exact_results(name, *arrays)
                for target, function in functions.items():
                    actual = function(*arrays)
                    if bits == 32 and rounds_correctly(actual, exact[0]):
                        continue
                    errors = errors_in_ulps(name, actual, *exact)
                    worst[target] = max(worst[target], (errors.max(), tuple(float(a[errors.argmax()]) for a in arrays)))
            for target, (error, where) in worst.items():
                print(f"{name} float{bits} {target}: {error:.3f} ulp at {where}; the bound is {bound}", flush=True)
                failed |= error > bound
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
