"""Hyperbolic functions and their inverses, in float64, whose digits and range a float32 then has to spare."""

from __future__ import annotations

import math

from lampwork.codegen.cpu.maths.exponential import exp, expm1
from lampwork.codegen.cpu.maths.floats import at_most, library_where, magnitude, with_sign_of
from lampwork.codegen.cpu.maths.logarithm import log1p
from lampwork.codegen.cpu.values import F64, Register

_LARGEST_EXPONENT, _LARGEST_SQUARED = 700.0, 1e150


def sinh(x: Register) -> Register:
    q = expm1(at_most(magnitude(x), _LARGEST_EXPONENT).to(F64))
    return _finish("sinh", x, _LARGEST_EXPONENT, with_sign_of(x, ((q + q / (q + 1.0)) * 0.5).to(x.type)))


def cosh(x: Register) -> Register:
    grown = exp(magnitude(x).to(F64))
    return _finish("cosh", x, _LARGEST_EXPONENT, (grown * 0.5 + 0.5 / grown).to(x.type))


def asinh(x: Register) -> Register:
    size = magnitude(x).to(F64)
    square = at_most(size * size, _LARGEST_SQUARED**2)  # infinity over infinity would be NaN
    result = log1p(size + square / (1.0 + x.builder.intrinsic("sqrt", square + 1.0)))
    return _finish("asinh", x, _LARGEST_SQUARED, with_sign_of(x, result.to(x.type)))


def acosh(x: Register) -> Register:
    b, excess = x.builder, x.to(F64) - 1.0
    result = log1p(excess + b.intrinsic("sqrt", excess * (excess + 2.0))).to(x.type)
    return _finish("acosh", x, _LARGEST_SQUARED, b.select(x < 1.0, math.nan, result))


def atanh(x: Register) -> Register:
    size = magnitude(x).to(F64)
    return with_sign_of(x, (log1p((size + size) / (1.0 - size)) * 0.5).to(x.type))


def _finish(name: str, x: Register, limit: float, result: Register) -> Register:
    """Past the limit a formula's steps overflow, which for a float32 they only do where its result does."""
    return library_where(magnitude(x) > limit, name, result, x) if x.type.bits == 64 else result
