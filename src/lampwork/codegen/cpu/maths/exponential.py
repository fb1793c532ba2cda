"""Exponentials. Each writes its argument as k ln 2 + r, and scales a polynomial in r by 2^k."""

from __future__ import annotations

import math
from decimal import Context, Decimal
from fractions import Fraction

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.floats import (
    at_least,
    at_most,
    bits_of,
    format_of,
    magnitude,
    polynomial,
    with_sign_of,
)
from lampwork.codegen.cpu.values import Register

LN2 = math.log(2)
# The first part is short, so that its product with an exponent is exact even without a fused multiply-add.
LN2_HIGH = round(LN2 * 2**15) / 2**15
LN2_LOW = float(Fraction(Decimal(2).ln(Context(prec=40))) - Fraction(LN2_HIGH))


def exp(x: Register) -> Register:
    form = format_of(x)
    k, r = _reduce(at_most(at_least(x, form.underflow * LN2), form.overflow * LN2), 2 * form.bias)
    return _scale_in_two_steps(polynomial(r, (1.0, 1.0, *coefficients.EXP[x.type.bits])), k)


def exp2(x: Register) -> Register:
    form = format_of(x)
    x = at_most(at_least(x, form.underflow), form.overflow)
    rounder = form.rounder + 2 * form.bias
    k = x + rounder
    return _scale_in_two_steps(polynomial(x - (k - rounder), (1.0, *coefficients.EXP2[x.type.bits])), k)


def exp_of_nonpositive(x: Register) -> Register:
    """A shorter `exp` for softmax. It gives zero in place of the smallest results, and so never a denormal."""
    form = format_of(x)
    # Twice the polynomial is above 1, so its product with half of 2^k is normal until that half's bits are all zero.
    k, r = _reduce(at_least(x, (1 - form.bias) * LN2), form.bias - 1)
    return polynomial(r, [2 * c for c in (1.0, *coefficients.EXP_SHORT[x.type.bits])]) * power_of_two(k)


def expm1(x: Register) -> Register:
    b, form = x.builder, format_of(x)
    # Half of 2^k is finite even where 2^k is not.
    k, r = _reduce(at_most(at_least(x, -40.0), form.overflow * LN2), form.bias - 1)
    half_scale = power_of_two(k)
    half = b.fma(half_scale, _expm1_near_zero(r), half_scale - 0.5)
    return b.select(magnitude(x) < 2.0 ** -(form.fraction_bits + 2), x, half + half)


def tanh(x: Register) -> Register:
    """q / (q + 2), where q = expm1(2|x|). It never exceeds 1, and reaches it exactly."""
    b, form = x.builder, format_of(x)
    size = at_most(magnitude(x), 20.0)
    doubled, rounder = size + size, form.rounder + form.bias
    k = b.fma(doubled, 1 / LN2, rounder)
    # One part of ln 2 will do: the result depends on r less and less as k grows.
    r = b.fma(k - rounder, -LN2, doubled)
    scale = power_of_two(k)
    q = b.fma(scale, _expm1_near_zero(r), scale - 1.0)
    return with_sign_of(x, q / (q + 2.0))


def _reduce(x: Register, bias: int) -> tuple[Register, Register]:
    """A float whose low bits hold k + bias, and r."""
    b = x.builder
    rounder = format_of(x).rounder + bias
    biased = b.fma(x, 1 / LN2, rounder)
    k = biased - rounder
    return biased, b.fma(k, -LN2_LOW, b.fma(k, -LN2_HIGH, x))


def _expm1_near_zero(r: Register) -> Register:
    return r.builder.fma(r * r, polynomial(r, coefficients.EXPM1[r.type.bits]), r)


def power_of_two(biased: Register) -> Register:
    form = format_of(biased)
    return (bits_of(biased) << form.fraction_bits).bits_as(form.real)


def _scale_in_two_steps(x: Register, twice_biased: Register) -> Register:
    """Each half of the exponent is in range, so only the last product overflows or rounds to a denormal."""
    form = format_of(x)
    first = x.builder.binary("lshr", bits_of(twice_biased), 1) << form.fraction_bits
    second = (bits_of(twice_biased) << form.fraction_bits) - first
    return x * first.bits_as(form.real) * second.bits_as(form.real)
