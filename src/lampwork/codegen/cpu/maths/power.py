"""Powers, as the exponential of a logarithm that has more digits than the result."""

from __future__ import annotations

import math
import sys
from fractions import Fraction

from lampwork.codegen.cpu.maths import exponential, logarithm, widened
from lampwork.codegen.cpu.maths.exponential import LN2_HIGH, LN2_LOW
from lampwork.codegen.cpu.maths.floats import SINGLE, format_of, from_library, library_where, magnitude, polynomial
from lampwork.codegen.cpu.values import Register

Pair = tuple[Register, Register]  # a number, and what rounding it dropped

_TWO_THIRDS_LOW = float(Fraction(2, 3) - Fraction(2 / 3))
_ATANH_FROM_FIFTH = [2 / n for n in range(5, 27, 2)]
_EXP_FROM_SECOND = [1 / math.factorial(n) for n in range(2, 15)]
_LARGEST_LOGARITHM = 700.0  # the result is a normal number


def power(x: Register, y: Register) -> Register:
    """A float64 result is so near to correctly rounded that a power which the type can hold, such as 10^3, is exact."""
    if format_of(x) is SINGLE:
        return widened.power(x, y)
    # Only a fused multiply-add gives a product's rounding error.
    result = _in_pairs(x, y) if x.builder.target.has_fma else from_library("pow", x, y)
    return x.builder.select(x.equals(1.0) | y.equals(0.0), 1.0, result)  # beside a signalling NaN too


def _in_pairs(x: Register, y: Register) -> Register:
    high, low = _log(x)
    product, error = _product(y, high)
    is_ordinary = (x >= sys.float_info.min) & (x < math.inf) & (magnitude(product) < _LARGEST_LOGARITHM)
    is_zero = x.equals(0.0) & (y > 0.0) & (x.builder.intrinsic("copysign", 1.0, x) > 0.0)  # common, after a ReLU
    result = x.builder.select(is_zero, 0.0, _exp(product, x.builder.fma(y, low, error)))
    return library_where(~(is_ordinary | is_zero), "pow", result, x, y)


def _product(left: Register, right: Register | float) -> Pair:
    rounded = left * right
    return rounded, left.builder.fma(left, right, -rounded)


def _sum(larger: Register | float, smaller: Register) -> Pair:
    rounded = larger + smaller
    return rounded, smaller - (rounded - larger)


def _log(x: Register) -> Pair:
    """e ln 2 + 2 atanh(s), with the series' first two terms in pairs."""
    b = x.builder
    e, f = logarithm.split(x)
    divisor, divisor_low = _sum(2.0, f)
    reciprocal = 1.0 / divisor
    s = f * reciprocal
    s_low = b.fma(-s, divisor_low, b.fma(-s, divisor, f)) * reciprocal
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    second, low = _product(cube, 2 / 3)
    low = b.fma(cube, _TWO_THIRDS_LOW, b.fma(b.fma(square_low, s, cube_low), 2 / 3, low))
    low = b.fma(s_low + s_low, polynomial(square, (1.0, 1.0, 1.0)), low)
    series, series_low = _sum(s + s, second)
    high, high_low = _sum(e * LN2_HIGH, series)
    low = b.fma(cube * square, polynomial(square, _ATANH_FROM_FIFTH), b.fma(e, LN2_LOW, low + series_low + high_low))
    return _sum(high, low)


def _exp(high: Register, low: Register) -> Register:
    b, form = high.builder, format_of(high)
    rounder = form.rounder + form.bias
    biased = b.fma(high, 1 / exponential.LN2, rounder)
    k = biased - rounder
    r, r_low = _sum(b.fma(k, -LN2_HIGH, high), b.fma(k, -LN2_LOW, low))
    leading, leading_low = _sum(1.0, r)
    rest = b.fma(r * r, polynomial(r, _EXP_FROM_SECOND), b.fma(r_low, leading, leading_low))
    return (leading + rest) * exponential.power_of_two(biased)
