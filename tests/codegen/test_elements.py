"""Scalar operations and conversions against PyTorch's, bit for bit, on every target that this machine runs."""

import itertools
import math
import re

import numpy as np
import pytest
import torch

from codegen.lanewise import compile_lanewise, declared_imports, module_text, on_each_target
from lampwork.codegen.cpu import elements
from lampwork.codegen.cpu.llvm import assembly
from lampwork.codegen.cpu.target import TARGET_NAMES, target_named
from lampwork.ir.dtypes import DType
from lampwork.ir.scalar_ops import SCALAR_OPS

COMPUTED = [dtype for dtype in DType if not dtype.is_half]
HALVES = [DType.float16, DType.bfloat16]


def extreme(beats):
    return lambda x, y: torch.where(beats(y, x) | (y != y), y, x)


EXACT = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "neg", "abs", "div", "copysign", "nextafter"]},
    **{name: getattr(torch, name) for name in ["floor", "ceil", "trunc", "round", "eq", "ne", "lt", "le"]},
    **{name: getattr(torch, f"bitwise_{name}") for name in ["and", "or", "xor", "not"]},
    "sqrt": lambda x: torch.from_numpy(np.sqrt(x.numpy())),
    "fmod": lambda x, y: torch.from_numpy(np.fmod(x.numpy(), y.numpy())),
    "maximum": extreme(torch.gt),
    "minimum": extreme(torch.lt),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
}


def torch_type(dtype):
    return getattr(torch, dtype.name)


def accepts(name, dtype):
    return ("b" if dtype is DType.bool else "f" if dtype.is_float else "i") in SCALAR_OPS[name].accepts


def awkward_values(dtype):
    if dtype is DType.bool:
        return torch.tensor([False, True])
    whole = [
        0,
        1,
        2,
        3,
        5,
        7,
        100,
        *[2**n + step for n in (3, 4, 5, 6, 7, 8, 15, 23, 24, 31, 52) for step in (-1, 0, 1)],
    ]
    if not dtype.is_float:
        return torch.tensor([*whole, *[-n for n in whole], dtype.lowest, dtype.highest]).to(torch_type(dtype))
    sizes = [*whole, 5e-324, 1e-40, 6e-8, 0.3, 0.49999997, 0.5, 0.7, 1.5, 2.5, 65519.9, 65520, 2**23 - 0.5, 2.0**63]
    sizes = torch.tensor(
        [*sizes, 2**52 - 0.5, 1 + 2**-11 + 2**-30, 3e38, 1e300, math.inf, math.nan], dtype=torch.float64
    )
    return torch.cat([sizes, -sizes]).to(torch_type(dtype))


def all_combinations(dtype, arity):
    return [grid.flatten() for grid in torch.meshgrid(*[awkward_values(dtype)] * arity, indexing="ij")]


def run(target, lanes, function, result_type, *tensors):
    types = [DType[str(tensor.dtype).removeprefix("torch.")] for tensor in tensors]
    arrays = [(t.view(torch.int16) if t.dtype == torch.bfloat16 else t).numpy() for t in tensors]
    result = compile_lanewise(target, lanes, function, types, result_type)(*arrays)
    return torch.from_numpy(result).view(torch_type(result_type))


def operation(name, dtype):
    return lambda *operands: elements.apply(name, dtype, operands)


def with_constant(name, dtype, number, position):
    def function(x):
        operands = [x]
        operands.insert(position, x.builder.constant(number, elements.register_type(dtype)))
        return elements.apply(name, dtype, operands)

    return function


def conversion(source, result):
    return lambda x: elements.cast(x, source, result)


def result_of(name, dtype):
    return DType.bool if SCALAR_OPS[name].compares else dtype


def assert_identical(actual, expected, what):
    assert actual.dtype == expected.dtype
    same = actual == expected
    if actual.is_floating_point():
        same = (same & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    assert same.all(), f"{what}: {actual[~same][:5]} should be {expected[~same][:5]}"


def truncated_division(name, dtype, x, y):
    quotients = [abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) for a, b in zip(x.tolist(), y.tolist())]
    quotient = torch.tensor([(q + 2**63) % 2**64 - 2**63 for q in quotients]).to(torch_type(dtype))
    return quotient if name == "quotient" else x - quotient * y


@on_each_target
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
@np.errstate(all="ignore")
def test_exact_operations(target, dtype):
    for (name, reference), lanes in itertools.product(EXACT.items(), [1, 8]):
        if accepts(name, dtype):
            operands = all_combinations(dtype, SCALAR_OPS[name].arity)
            actual = run(target, lanes, operation(name, dtype), result_of(name, dtype), *operands)
            assert_identical(actual, reference(*operands), name)


@on_each_target
@pytest.mark.parametrize("dtype", [d for d in COMPUTED if accepts("quotient", d)], ids=str)
def test_integer_division_truncates_and_never_traps(target, dtype):
    x, y = all_combinations(dtype, 2)
    for name, lanes in itertools.product(["quotient", "remainder"], [1, 8]):
        actual = run(target, lanes, operation(name, dtype), dtype, x, y)
        assert_identical(actual[y != 0], truncated_division(name, dtype, x[y != 0], y[y != 0]), name)
    x = awkward_values(dtype)
    for name, divisor in itertools.product(["quotient", "remainder"], [0, 1, -1, 7, dtype.lowest]):
        y = torch.full(x.shape, divisor).to(x.dtype)
        actual = run(target, 4, with_constant(name, dtype, y[0].item(), 1), dtype, x)
        if divisor:
            assert_identical(actual, truncated_division(name, dtype, x, y), f"{name} by {divisor}")


@on_each_target
def test_constant_operands_change_nothing(target):
    cases = [
        *itertools.product(["maximum", "minimum"], [DType.float32], [0.0, -0.0, 1e-60, 3.0, -math.inf, math.nan]),
        *itertools.product(["shift_left", "shift_right"], [DType.int32], [-1, 0, 5, 32]),
        *itertools.product(["shift_right", "lt", "maximum"], [DType.uint8], [3, 200]),
    ]
    for (name, dtype, number), position in itertools.product(cases, [0, 1]):
        operands = [x := awkward_values(dtype)]
        operands.insert(position, torch.full_like(x, number))
        actual = run(target, 8, with_constant(name, dtype, number, position), result_of(name, dtype), x)
        assert_identical(actual, EXACT[name](*operands), f"{name} with {number} at {position}")


def test_relu_is_one_instruction():
    target, relu = target_named("x86-64-v3"), with_constant("maximum", DType.float32, 0.0, 1)
    code = assembly(module_text(target, 8, relu, [DType.float32], DType.float32), target)
    assert re.findall(r"v(?:max|cmp|blend|and)\w+", code) == ["vmaxps"]


@on_each_target
def test_where_and_fma(target):
    x, y, z = torch.arange(-30.0, 30.0).view(3, 20)
    assert_identical(run(target, 8, operation("fma", DType.float32), DType.float32, x, y, z), x * y + z, "fma")
    for dtype in COMPUTED:
        x, y = all_combinations(dtype, 2)
        condition = torch.arange(len(x)) % 3 == 0
        actual = run(target, 16, operation("where", dtype), dtype, condition, x, y)
        assert_identical(actual, torch.where(condition, x, y), dtype)


@on_each_target
@pytest.mark.parametrize("source", DType, ids=str)
def test_casts(target, source):
    x = awkward_values(source)
    for result, lanes in itertools.product(DType, [1, 8]):
        actual = run(target, lanes, conversion(source, result), result, x)
        # Through float32, as PyTorch went until 2.16. docs/numerics.md states the difference.
        before = x.float() if source is DType.float64 and result.is_half else x
        assert_identical(actual, before.to(torch_type(result)), f"to {result}")


@on_each_target
def test_any_byte_but_zero_is_true(target):
    function = compile_lanewise(target, 16, conversion(DType.bool, DType.int8), [DType.bool], DType.int8)
    assert function(np.arange(256, dtype=np.uint8)).tolist() == [0] + [1] * 255


@on_each_target
@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("lanes", [1, 2, 8, 32])
def test_every_half_and_every_tie_between_two(target, half, lanes):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch_type(half))
    assert_identical(
        run(target, lanes, conversion(half, DType.float32), DType.float32, every), every.float(), "widened"
    )
    # Every float32 whose low 12 bits are at or next to zero: that takes in each tie and both of its neighbours.
    bits = (torch.arange(-(2**19), 2**19)[:, None] * 4096 + torch.tensor([-1, 0, 1])).flatten()
    x = bits.to(torch.int32).view(torch.float32)
    narrow, widen = conversion(DType.float32, half), conversion(half, DType.float32)
    expected = x.to(every.dtype)
    assert_identical(run(target, lanes, narrow, half, x), expected, "stored")
    assert_identical(
        run(target, lanes, lambda x: widen(narrow(x)), DType.float32, x), expected.float(), "in a register"
    )


def assert_emits_without_helpers(target, lanes, function, operand_types, result_type):
    text = module_text(target, lanes, function, operand_types, result_type)
    code = assembly(text, target)
    called = set(re.findall(r"^\s*(?:callq?|bl)\s+\*?_?([a-z_]\w+)", code, re.M))
    assert "ret" in code
    assert called <= set(declared_imports(text)), (operand_types, result_type)


@pytest.mark.parametrize("target", [target_named(name) for name in TARGET_NAMES], ids=TARGET_NAMES)
def test_every_target_emits_everything_without_hidden_library_calls(target):
    widths = itertools.cycle([1, 2, 4, 8, 16, 1, 32])
    for (name, op), dtype in itertools.product(SCALAR_OPS.items(), [DType.uint8, DType.int64, *COMPUTED[-2:]]):
        if accepts(name, dtype):
            types = [DType.bool, dtype, dtype] if name == "where" else [dtype] * op.arity
            assert_emits_without_helpers(target, next(widths), operation(name, dtype), types, result_of(name, dtype))
    for source, result in itertools.product(DType, DType):
        if source.is_float or result.is_float:
            assert_emits_without_helpers(target, next(widths), conversion(source, result), [source], result)
