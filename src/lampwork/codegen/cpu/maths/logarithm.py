"""Logarithms. Each writes its argument as 2^e (1 + f), with 1 + f between the square roots of a half and of two."""

from __future__ import annotations

import math
from decimal import Context, Decimal
from fractions import Fraction

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.exponential import LN2, LN2_HIGH, LN2_LOW
from lampwork.codegen.cpu.maths.floats import SINGLE, Format, bits_of, format_of, polynomial
from lampwork.codegen.cpu.values import I32, Register

_LOG10_2_HIGH = round(math.log10(2) * 2**16) / 2**16
_LOG10_2_LOW = float(Fraction(Decimal(2).log10(Context(prec=40))) - Fraction(_LOG10_2_HIGH))


def log(x: Register) -> Register:
    return _with_edges(x, _natural(*split(x)))


def log2(x: Register) -> Register:
    b = x.builder
    e, f = split(x)
    return _with_edges(x, b.fma(f, 1 / LN2, b.fma(f * f, _tail(f, 1 / LN2), e)))


def log10(x: Register) -> Register:
    b = x.builder
    e, f = split(x)
    factor = math.log10(math.e)
    small = b.fma(f, factor, b.fma(f * f, _tail(f, factor), e * _LOG10_2_LOW))
    return _with_edges(x, b.fma(e, _LOG10_2_HIGH, small))


def log1p(x: Register) -> Register:
    b, form = x.builder, format_of(x)
    whole = x + 1.0
    field = _exponent_field(whole)
    # f = x / 2^e + (1 / 2^e - 1) keeps the digits of x that 1 + x drops. 4 / 2^e is normal for every e.
    scaled = (bits_of(x) - field).bits_as(form.real)
    four_scaled = (((form.bias + 2) << form.fraction_bits) - field).bits_as(form.real)
    result = _natural(_exponent(field, form), scaled + b.fma(four_scaled, 0.25, -1.0))
    return b.select(x.equals(0.0), x, _with_edges(whole, result))


def split(x: Register) -> tuple[Register, Register]:
    """e and f."""
    b, form = x.builder, format_of(x)
    denormal = x < 2.0 ** (1 - form.bias)
    normal = b.select(denormal, x * 2.0**form.fraction_bits, x)
    field = _exponent_field(normal)
    e = _exponent(field, form) - b.select(denormal, b.constant(form.fraction_bits, x.type), 0.0)
    return e, (bits_of(normal) - field).bits_as(form.real) - 1.0


def _exponent_field(x: Register) -> Register:
    """e, in the place of a float's exponent."""
    form = format_of(x)
    one = 1 << form.fraction_bits
    root_half = (form.bias - 2) * one + round(math.sqrt(2) * one)
    return (bits_of(x) - root_half) & -one


def _exponent(field: Register, form: Format) -> Register:
    # Through the top 32 bits, since AVX2 can neither shift 64-bit lanes with their sign nor convert them.
    dropped = form.real.bits - 32
    top = field.builder.binary("lshr", field, dropped).to(I32) if dropped else field
    return (top >> (form.fraction_bits - dropped)).to(form.real)


def _tail(f: Register, factor: float = 1.0) -> Register:
    """(log(1 + f) - f) / f^2, times a factor."""
    if format_of(f) is SINGLE:
        return polynomial(f, [factor * c for c in coefficients.LOG[32]])
    # log(1 + f) = 2 atanh(s). That costs a division, and a third as many terms.
    b, reciprocal = f.builder, 1.0 / (f + 2.0)
    s = f * reciprocal
    series = polynomial(s * s, [factor * c for c in coefficients.ATANH[64]])
    return b.fma(s, b.fma(reciprocal * reciprocal, series, factor / 2), -factor / 2)


def _natural(e: Register, f: Register) -> Register:
    b = e.builder
    return b.fma(e, LN2_HIGH, b.fma(f * f, _tail(f), e * LN2_LOW) + f)


def _with_edges(x: Register, result: Register) -> Register:
    b = x.builder
    result = b.select(x < math.inf, result, x)
    return b.select(x.equals(0.0), -math.inf, b.select(x < 0.0, math.nan, result))
