"""Arithmetic, comparisons and functions of single elements. A new operator of this kind is one entry here."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from lampwork import _torch
from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import Dims, ShapeEnv, assume, pointwise, resized, shapes
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Fill
from lampwork.ir.index import Formula, never_negative
from lampwork.lowering import maths
from lampwork.lowering.maths import INF, exp, floor, fma, isinf, log, log1p, maximum, minimum, sqrt, tanh
from lampwork.lowering.promotion import common_type, elementwise, promoted
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.value import Number, Operand, Value, constant, expect, where


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: x.map(name)


def _binary(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.map(name, y)


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: x.map(name) if x.dtype.is_float else x


def _logical(combine: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: combine(x.to(DType.bool), y.to(DType.bool))


for _name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sqrt"]:
    elementwise(_name)(_unary(_name))
for _name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]:
    elementwise(_name)(_unary(_name))
    elementwise(f"a{_name}")(_unary(f"a{_name}"))
for _name in ["atan2", "hypot", "copysign"]:
    elementwise(_name, 2)(_binary(_name))
for _name in ["floor", "ceil", "trunc", "round"]:
    elementwise(_name, 1, "if")(_rounding(_name))
for _name in ["and", "or", "xor"]:
    elementwise(f"bitwise_{_name} __{_name}__", 2, "bi")(_binary(_name))
    elementwise(f"logical_{_name}", 2, "bif")(_logical(_binary(_name)))
for _name in ["lt", "le", "gt", "ge"]:
    elementwise(_name, 2, "bif")(getattr(operator, _name))

elementwise("eq", 2, "bif")(Value.eq)
elementwise("ne", 2, "bif")(Value.ne)
elementwise("neg", 1, "if")(operator.neg)
elementwise("abs", 1, "if")(operator.abs)
elementwise("bitwise_not", 1, "bi")(operator.invert)
elementwise("logical_not", 1, "bif")(lambda x: x.eq(0))
elementwise("bitwise_left_shift __lshift__", 2, "i")(_binary("shift_left"))
elementwise("bitwise_right_shift __rshift__", 2, "i")(_binary("shift_right"))
elementwise("maximum clamp_min", 2, "bif")(maximum)
elementwise("minimum clamp_max", 2, "bif")(minimum)
elementwise("fmax", 2, "bif")(lambda x, y: where(x.isnan() | (x < y), y, x))
elementwise("fmin", 2, "bif")(lambda x, y: where(x.isnan() | (y < x), y, x))
elementwise("prims::fma", 3)(maths.fma)
elementwise("reciprocal")(lambda x: 1 / x)
elementwise("rsqrt")(lambda x: 1 / sqrt(x))
elementwise("frac")(lambda x: x - x.map("trunc"))
elementwise("sign sgn", 1, "bif")(lambda x: x if x.dtype is DType.bool else maths.sign(x))
elementwise("signbit", 1, "bif")(lambda x: (x.full(1).map("copysign", x) if x.dtype.is_float else x) < 0)
elementwise("isnan", 1, "bif")(Value.isnan)
elementwise("isinf", 1, "bif")(lambda x: isinf(x) if x.dtype.is_float else x.isnan())
elementwise("isposinf", 1, "bif")(lambda x: x.eq(INF) if x.dtype.is_float else x.isnan())
elementwise("isneginf", 1, "bif")(lambda x: x.eq(-INF) if x.dtype.is_float else x.isnan())
elementwise("heaviside", 2, "bif")(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
elementwise("deg2rad")(lambda x: x * (math.pi / 180))
elementwise("rad2deg")(lambda x: x * (180 / math.pi))
elementwise("angle")(lambda x: where(x.isnan(), x, where(x < 0, math.pi, x.full(0))))
elementwise("sinc")(lambda x: where(x.eq(0), 1, (x * math.pi).map("sin") / (x * math.pi)))
elementwise("xlogy", 2)(lambda x, y: where(x.eq(0) & ~y.isnan(), 0, x * log(y)))
elementwise("special_xlog1py", 2)(lambda x, y: where(x.eq(0) & ~y.isnan(), 0, x * log1p(y)))
elementwise("special_entr")(lambda x: where(x < 0, -INF, where(x.eq(0), 0, -x * log(x))))
elementwise("logaddexp", 2)(maths.logaddexp)
elementwise("lerp.Tensor", 3)(maths.lerp)
elementwise("lerp.Scalar", 2)(lambda start, end, weight: maths.lerp(start, end, constant(weight, start.dtype)))
elementwise("addcdiv", 3)(lambda x, top, bottom, *, value=1: x + top * value / bottom)
elementwise("addcmul", 3, "if")(lambda x, y, z, *, value=1: x + y * _factor(value, y.dtype) * z)

# Activations

elementwise("sigmoid")(maths.sigmoid)
elementwise("relu", 1, "if")(lambda x: maximum(x, 0))
elementwise("silu")(lambda x: x / (1 + exp(-x)))
elementwise("mish")(lambda x: x * tanh(log1p(exp(x))))
elementwise("hardsigmoid")(lambda x: maths.clamp(x + 3, 0, 6) / 6)
elementwise("hardswish")(lambda x: x * maths.clamp(x + 3, 0, 6) / 6)
elementwise("hardtanh", 3, "if")(maths.clamp)
elementwise("hardshrink", 2)(lambda x, limit: where(abs(x) <= limit, 0, x))
elementwise("leaky_relu")(lambda x, slope: where(x > 0, x, x * slope))
elementwise("_prelu_kernel", 2)(lambda x, slope: where(x > 0, x, x * slope))
elementwise("threshold", 1, "if")(lambda x, limit, value: where(x <= limit, value, x))
elementwise("softplus")(lambda x, beta, limit: where(x * beta > limit, x, log1p(exp(x * beta)) / beta))


@elementwise("elu")
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return where(x < 0, (x * input_scale).map("expm1") * (alpha * scale), x * scale)


@elementwise("celu")
def celu(x: Value, alpha: float) -> Value:
    expect(alpha != 0, "eager raises")
    return elu(x, alpha, 1, 1 / alpha)


@elementwise("softshrink")
def softshrink(x: Value, limit: float) -> Value:
    expect(isinstance(limit, int | float) and 0 <= limit <= 65504, "eager may raise")
    return where(x > limit, x - limit, where(x < -limit, x + limit, x * 0))


@elementwise("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * fma(x * x * x, 0.044715, x)))
    expect(approximate == "none", "eager raises")
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).map("erf"))


@lowers("log_sigmoid_forward")
def log_sigmoid(call: Call, x: Value) -> tuple[Value, Value]:
    x = x.widen()
    has_buffer = 1 not in call.wanted or call.spec(1).shape == x.shape  # on a GPU it is empty
    return maths.log_sigmoid(x), exp(-abs(x)) if has_buffer else constant(0, x.dtype, call.spec(1).shape)


@lowers("glu")
def glu(call: Call, x: Value, dim: int) -> Value:
    dim = x.dim(dim)
    half = call.shape[dim]
    return x.slice(dim, 0, half).widen() * maths.sigmoid(x.slice(dim, half, half).widen())


# Arithmetic


def _factor(number: Number, dtype: DType) -> Number:
    expect(dtype.is_float or not isinstance(number, float), "a float factor for integers")
    return number


@lowers("add", any_number=True)
def add(call: Call, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    expect(isinstance(alpha, bool) <= (call.dtype is DType.bool), "a bool factor for numbers")
    x, y = promoted(x, call.dtype), promoted(y, call.dtype)
    if _factor(alpha, call.dtype) == 1:
        return x + y
    return fma(y, promoted(alpha, call.dtype), x)


@lowers("sub", any_number=True)
def sub(call: Call, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    expect(DType.bool not in (common_type(x), common_type(y), common_type(alpha)), "eager raises")
    x, y = promoted(x, call.dtype), promoted(y, call.dtype)
    if _factor(alpha, call.dtype) == 1:
        return x - y
    negates_first = call.dtype.is_float and _torch.negates_factor_as_given()
    return fma(y, promoted(-alpha, call.dtype) if negates_first else -promoted(alpha, call.dtype), x)


@lowers("rsub", any_number=True)
def rsub(call: Call, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return sub(call, y, x, alpha)


def _unrounded(operand: Operand, dtype: DType) -> Value:
    """The second operand of a product or quotient, which for the half types eager keeps in float32 if it is single."""
    single = not isinstance(operand, Value) or all(size == 1 for size in operand.shape)
    return promoted(operand, dtype.computed_as if single else dtype)


@lowers("mul", any_number=True)
def mul(call: Call, x: Operand, y: Operand) -> Value:
    return promoted(x, call.dtype) * _unrounded(y, call.dtype)


@lowers("div", any_number=True)
def div(call: Call, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    expect(rounding_mode in (None, "floor", "trunc"), "eager raises")
    if not call.dtype.is_float:
        x, y = _divisible(call, x, y)
        quotient = x.map("quotient", y)
        if rounding_mode == "trunc":
            return quotient
        return quotient - _has_other_sign(x.map("remainder", y), y).to(x.dtype)
    rounds_each_step = rounding_mode and call.dtype.is_half and isinstance(y, Value) and any(n != 1 for n in y.shape)

    def rounded(step: Value) -> Value:
        return promoted(step, call.dtype) if rounds_each_step else step

    x, y = promoted(x, call.dtype), _unrounded(y, call.dtype)
    if rounding_mode != "floor":
        return rounded(x / y).map("trunc") if rounding_mode else x / y
    # Python's algorithm, which eager follows: `floor(x / y)` is off by one where the quotient rounds up.
    rest = x.map("fmod", y)
    quotient = rounded(rounded(rounded(x - rest) / y) - _has_other_sign(rest, y).to(x.dtype))
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.eq(0), x / y, where(quotient.eq(0), x.full(0).map("copysign", x / y), whole))


@lowers("floor_divide", any_number=True)
def floor_divide(call: Call, x: Operand, y: Operand) -> Value:
    return div(call, x, y, rounding_mode="floor")


@lowers("fmod", any_number=True)
def fmod(call: Call, x: Operand, y: Operand) -> Value:
    x, y = _divisible(call, x, y)
    return x.map("fmod" if call.dtype.is_float else "remainder", y)


@lowers("remainder", any_number=True)
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    rest, y = fmod(call, x, y), promoted(y, call.dtype)
    return where(_has_other_sign(rest, y), rest + y, rest)


def _divisible(call: Call, x: Operand, y: Operand) -> tuple[Value, Value]:
    x, y = promoted(x, call.dtype), promoted(y, call.dtype)
    if not call.dtype.is_float and 0 not in call.shape:
        call.require(y.ne(0))
    return x, y


def _has_other_sign(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@lowers("pow", any_number=True)
def power(call: Call, x: Operand, exponent: Operand) -> Value:
    dtype = call.dtype
    expect(dtype is not DType.bool, "eager may raise")
    x = promoted(x, dtype)
    if isinstance(exponent, Formula) and not dtype.is_float and not never_negative(exponent):
        call.require(constant(exponent, DType.int64) >= 0)
    if isinstance(exponent, Value | Formula):
        exponent = promoted(exponent, dtype)
        return x.map("pow", exponent) if dtype.is_float else _integer_power(x, exponent)
    if dtype is DType.float16 and exponent in (0.5, -0.5):
        return x.map("pow", exponent)  # eager takes no shortcut for float16
    if dtype.is_float:
        return maths.power(x, exponent) if exponent in (0, 1, 2, 3, 0.5) else _rounded_power(x, exponent, dtype)
    expect(isinstance(exponent, int) and 0 <= exponent <= dtype.highest, "eager may raise")
    result = x.full(1)
    for bit in bin(int(exponent))[2:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _rounded_power(x: Value, exponent: float, dtype: DType) -> Value:
    return maths.power(x, constant(exponent, dtype).node.op.value)  # type: ignore[union-attr]


def _integer_power(x: Value, exponent: Value) -> Value:
    """By squaring. The powers of an odd number repeat, and those of an even one are zero, within the type's width."""
    result, square = x.full(1), x
    for bit in range(8 * x.dtype.size - x.dtype.is_signed):
        result = where((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(x).ne(1), 0, result)


@lowers("nextafter")
def nextafter(call: Call, x: Value, y: Value) -> Value:
    expect(not call.dtype.is_half, "a step in float32 is lost in a half type")
    return promoted(x, call.dtype).map("nextafter", promoted(y, call.dtype))


def _is_the_number_nan(x: Value | None) -> bool:
    return x is not None and isinstance(x.node.op, Fill) and x.node.op.value != x.node.op.value


@elementwise("clamp", 3, "if")
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    expect(low is not None or high is not None, "eager raises")
    expect(not any(map(_is_the_number_nan, (low, high))), "a NaN bound, which some releases of PyTorch ignore")
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@elementwise("round.decimals")
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    expect(abs(decimals) < 30, "a scale that may overflow")
    scale = 10.0 ** abs(decimals)
    return (x * scale).map("round") / scale if decimals >= 0 else (x / scale).map("round") * scale


@elementwise("mvlgamma")
def mvlgamma(x: Value, order: int) -> Value:
    expect(order >= 1, "eager raises")
    terms = [(x - step / 2).map("lgamma") for step in reversed(range(order))]
    return functools.reduce(operator.add, terms) + order * (order - 1) * math.log(math.pi) / 4


@lowers("ldexp")
def ldexp(call: Call, x: Value, exponent: Value) -> Value:
    expect(exponent.dtype.is_float, "eager scales exactly by an integer exponent")
    return promoted(x, call.dtype) * promoted(promoted(exponent.widen().map("exp2"), exponent.dtype), call.dtype)


@elementwise("logit")
def logit(x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, minimum(x, 1 - x.full(eps)))
    return log(x / (1 - x))


@elementwise("logaddexp2", 2)
def logaddexp2(x: Value, y: Value) -> Value:
    return where(isinf(x) & x.eq(y), x, maximum(x, y) + log1p((-abs(x - y)).map("exp2")) * (1 / math.log(2)))


@lowers("nan_to_num")
def nan_to_num(call: Call, x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if not x.dtype.is_float:
        return x
    largest, x = torch.finfo(call.spec().dtype).max, x.widen()
    finite = where(x.eq(INF), largest if high is None else high, where(x.eq(-INF), -largest if low is None else low, x))
    return where(x.isnan(), 0 if nan is None else nan, finite)


# Selection


@lowers("where.self")
def choose(call: Call, condition: Value, x: Operand, y: Operand) -> Value:
    return where(condition, promoted(x, call.dtype), promoted(y, call.dtype))


@lowers("masked_fill", any_number=True)
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    if isinstance(value, Value):
        # Eager converts the value as a number, and raises if it does not fit.
        expect(value.shape == () and value.dtype in (x.dtype, DType.bool), "a value that may not fit")
    return where(mask, promoted(value, x.dtype), x.widen())


# Shapes


shapes("where masked_fill lerp isclose gelu softplus hardswish hardsigmoid hardtanh leaky_relu elu mish")(pointwise)
shapes("_prelu_kernel floor_divide rsub complex polar")(pointwise)
shapes("copy fill bernoulli")(lambda n, x, *rest: n.expands(x.shape, *rest))
shapes("log_sigmoid_forward")(lambda n, x: (list(x.shape), list(x.shape) if x.device.type == "cpu" else None))
shapes("native_dropout")(lambda n, x, *rest: (list(x.shape),) * 2)


@shapes("glu")
def _gated_shape(n: ShapeEnv, x: TensorSpec, dim: int) -> Dims:
    assume(n.test("eq", x.shape[dim] % 2, 0))
    return resized(x.shape, dim, x.shape[dim] // 2)
