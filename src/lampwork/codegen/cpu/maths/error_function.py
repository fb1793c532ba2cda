"""The error function and its complement."""

from __future__ import annotations

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.exponential import exp_of_nonpositive
from lampwork.codegen.cpu.maths.floats import SINGLE, at_least, at_most, format_of, magnitude, polynomial, with_sign_of
from lampwork.codegen.cpu.values import F32, F64, Register


def erf(x: Register) -> Register:
    return _in_one_piece(x) if format_of(x) is SINGLE else _in_two_pieces(x)


def erfc(x: Register) -> Register:
    """For float32, by way of float64, in which the square is exact."""
    size = at_most(magnitude(x), 11.0).to(F64)
    tail = exp_of_nonpositive(-(size * size)) * polynomial((size - 3.0) / (size + 3.0), coefficients.ERFC[64])
    return x.builder.select(x < 0.0, 2.0 - tail, tail).to(F32)


def _in_one_piece(x: Register) -> Register:
    """y / sqrt(1 + y^2) for an odd polynomial y.

    One formula covers the whole range, because the result depends less and less on y as y grows. It never exceeds 1
    and reaches it exactly, so GELU of a large negative number is zero.
    """
    b = x.builder
    x = at_most(at_least(x, -6.0), 6.0)
    y = x * polynomial(x * x, coefficients.ERF_ODDS[32])
    return y / b.intrinsic("sqrt", b.fma(y, y, 1.0))


def _in_two_pieces(x: Register) -> Register:
    b = x.builder
    size = at_most(magnitude(x), 6.0)
    square = size * size
    small = b.fma(size, polynomial(square, coefficients.ERF_SMALL[64]), size)
    scaled_complement = polynomial((size - 3.0) / (size + 3.0), coefficients.ERF_LARGE[64])
    large = b.fma(exp_of_nonpositive(-square), -scaled_complement, 1.0)
    return with_sign_of(x, b.select(size < 1.0, small, large))
