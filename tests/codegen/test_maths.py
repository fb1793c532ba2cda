"""The stated error bounds, on a sample. `maths_errors.py` has the command that tries every float32."""

import math
from pathlib import Path

import numpy as np
import pytest

from codegen.lanewise import compile_lanewise, module_text, on_each_target
from codegen.maths_errors import compiled, errors_in_ulps, exact_results, in_float64, sample_arguments
from lampwork.codegen.cpu import elements, maths
from lampwork.codegen.cpu.target import host_target, runnable_targets, target_named
from lampwork.ir.dtypes import DType
from lampwork.ir.scalar_ops import SCALAR_OPS

OURS = [(name, bits) for name, function in maths.FUNCTIONS.items() for bits in function.ulps]
FROM_LIBRARY = [
    (name, bits)
    for name, op in SCALAR_OPS.items()
    for bits in (32, 64)
    if op.accepts == "f" and op.cost >= 24 and (name, bits) not in OURS and name != "nextafter"
]


@pytest.mark.parametrize(("name", "bits"), OURS)
def test_the_error_is_within_its_bound(name, bits):
    arrays = sample_arguments(name, bits, 400_000 if bits == 32 else 8_000)
    exact = exact_results(name, *arrays)
    for target in runnable_targets():
        actual = compiled(name, bits, target_named(target))(*arrays)
        errors = errors_in_ulps(name, actual, *exact)
        worst = errors.argmax()
        assert errors[worst] <= maths.FUNCTIONS[name].ulps[bits], (target, [a[worst] for a in arrays], actual[worst])


@pytest.mark.parametrize(("name", "bits"), OURS)
def test_a_result_does_not_depend_on_the_vector_around_it(name, bits):
    arrays = sample_arguments(name, bits, 2_000)
    alone, together = (compiled(name, bits, host_target(), lanes)(*arrays) for lanes in (1, 32))
    np.testing.assert_array_equal(alone, together)


@pytest.mark.parametrize(("name", "bits"), FROM_LIBRARY)
@np.errstate(all="ignore")
def test_the_rest_come_from_the_c_library(name, bits):
    dtype, arity = DType[f"float{bits}"], SCALAR_OPS[name].arity
    arrays = list(np.random.default_rng(0).uniform(-3, 3, (arity, 100)).astype(dtype.name))
    function = compile_lanewise(host_target(), 4, lambda *x: elements.apply(name, dtype, x), [dtype] * arity, dtype)
    np.testing.assert_allclose(function(*arrays), in_float64(name, *arrays), rtol=16 * np.finfo(dtype.name).eps)


@on_each_target
@pytest.mark.parametrize("bits", [32, 64])
def test_results_that_programs_compare_with_are_exact(target, bits):
    large = [20.0, 1e4, 1e30, math.inf]
    exact = {
        "exp": ([0.0], [1.0]),
        "exp_of_nonpositive": ([0.0, -1e4, -math.inf], [1.0, 0.0, 0.0]),
        "exp2": (range(-149, 128), [2.0**n for n in range(-149, 128)]),
        "log2": ([2.0**n for n in range(-149, 128)], range(-149, 128)),
        "log10": ([10.0**n for n in range(11)], range(11)),
        "log": ([1.0], [0.0]),
        "cos": ([0.0], [1.0]),
        "tanh": (large, [1.0] * 4),
        "erf": (large, [1.0] * 4),
    }
    for name, (arguments, results) in exact.items():
        assert compiled(name, bits, target)(np.array(arguments, f"float{bits}")).tolist() == list(results), name


@on_each_target
def test_a_power_that_float64_can_hold_is_exact(target):
    cases = [(x, y, x**y) for x in range(1, 400) for y in range(54) if x**y < 2**53]
    cases += [(x * x, 0.5, x) for x in range(3000)] + [(x**4, -0.25, 1 / x) for x in (2, 4, 8, 64)]
    cases += [(2, y, 2.0**y) for y in range(-1074, 1024)] + [(10, y, 10**y) for y in range(23)]
    bases, exponents, powers = (np.array(column, np.float64) for column in zip(*cases))
    np.testing.assert_array_equal(compiled("pow", 64, target)(bases, exponents), powers)


@on_each_target
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(target, name):
    one_to_sixteen = np.arange(0x3F800000, 0x41800000, 3, dtype=np.uint32).view(np.float32)
    assert np.abs(compiled(name, 32, target)(one_to_sixteen)).max() == 1


def test_sine_and_cosine_share_their_reduction():
    def both(x):
        return maths.evaluate("sin", x) + maths.evaluate("cos", x)

    sine, pair = (
        module_text(target_named("x86-64-v3"), 8, function, [DType.float32], DType.float32).count("fmuladd")
        for function in (maths.FUNCTIONS["sin"].emit, both)
    )
    assert sine == pair


def test_the_manual_states_the_same_bounds():
    manual = (Path(__file__).parents[2] / "docs/numerics.md").read_text()
    rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in manual.splitlines() if line.startswith("| `")
    ]
    stated = {(row[0], bits): cell for row in rows if len(row) == 3 for bits, cell in ((32, row[1]), (64, row[2]))}
    assert [float(stated[key]) for key in OURS] == [maths.FUNCTIONS[name].ulps[bits] for name, bits in OURS]
