"""Functions that several families of rules share. Operands are already in the type of the arithmetic."""

from __future__ import annotations

import math

from lampwork.lowering.value import Operand, Value, apply, where

INF, NAN = math.inf, math.nan


def exp(x: Value) -> Value:
    return x.map("exp")


def log(x: Value) -> Value:
    return x.map("log")


def log1p(x: Value) -> Value:
    return x.map("log1p")


def sqrt(x: Value) -> Value:
    return x.map("sqrt")


def tanh(x: Value) -> Value:
    return x.map("tanh")


def floor(x: Value) -> Value:
    return x.map("floor")


def maximum(x: Operand, y: Operand) -> Value:
    return apply("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    return apply("minimum", x, y)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z`, for integers too. The first operand that is a tensor decides which."""
    if next(operand for operand in (x, y, z) if isinstance(operand, Value)).dtype.is_float:
        return apply("fma", x, y, z)
    return apply("mul", x, y) + z


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


def sign(x: Value) -> Value:
    """Zero for NaN, as in eager."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def isinf(x: Value) -> Value:
    return abs(x).eq(INF)


def logaddexp(x: Value, y: Value) -> Value:
    return where(isinf(x) & x.eq(y), x, maximum(x, y) + log1p(exp(-abs(x - y))))


def power(x: Value, exponent: float) -> Value:
    """With the shortcuts that eager takes, which differ from `pow` at negative zero and infinity."""
    if exponent in (0, 1):
        return x if exponent else x.full(1)
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent in (-1, -2, -0.5):
        return 1 / power(x, -exponent)
    return sqrt(x) if exponent == 0.5 else x.map("pow", exponent)


def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Measured from the nearer end, so that both ends are exact."""
    near_start = abs(weight) < 0.5
    return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end))
