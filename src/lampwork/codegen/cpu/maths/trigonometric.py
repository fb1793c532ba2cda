"""Sine, cosine and tangent. All three reduce their argument in the same way, so the builder shares the work."""

from __future__ import annotations

import math

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.floats import bits_of, format_of, library_where, magnitude, polynomial
from lampwork.codegen.cpu.values import F64, Register

# Beyond this, the parts of pi below are too few, and the C library takes over.
_LARGEST_REDUCED = 2.0**17
_HALF_PI_TIMES_2_TO_180 = 0x1921FB54442D18469898CC51701B839A252049C1114CF9


def sin(x: Register) -> Register:
    quadrant, r = _reduce(x)
    return _unless_huge("sin", x, _sine(quadrant, r))


def cos(x: Register) -> Register:
    quadrant, r = _reduce(x)
    return _unless_huge("cos", x, _sine(quadrant + 1, r))


def tan(x: Register) -> Register:
    quadrant, r = _reduce(x)
    return _unless_huge("tan", x, _sine(quadrant, r) / _sine(quadrant + 1, r))


def _half_pi_in_parts(*widths: int) -> list[float]:
    """Positive numbers of so many bits each. A negative part would turn the remainder of -0 into +0."""
    rest, parts = _HALF_PI_TIMES_2_TO_180, []
    for width in widths:
        dropped = rest.bit_length() - width
        parts.append(math.ldexp(rest >> dropped, dropped - 180))
        rest &= (1 << dropped) - 1
    return parts


def _reduce(x: Register) -> tuple[Register, Register]:
    """x = n pi/2 + r. Returns an integer whose two low bits are those of n, and r."""
    b, form = x.builder, format_of(x)
    rounded = b.fma(x, 2 / math.pi, form.rounder)
    n, r = rounded - form.rounder, x
    if b.target.has_fma:
        parts = _half_pi_in_parts(*[form.fraction_bits + 1] * 3)
    else:
        # Short parts have exact products with n.
        n, r, parts = n.to(F64), r.to(F64), _half_pi_in_parts(*[36] * (form.real.bits // 32), 53)
    for part in parts:
        r = b.fma(n, -part, r)
    return bits_of(rounded), r.to(form.real)


def _sine(quadrant: Register, r: Register) -> Register:
    b, form, bits = r.builder, format_of(r), r.type.bits
    square = r * r
    # Adding zero makes a cube of -0 positive, which is what keeps the sign of sin(-0).
    sine = b.fma(b.fma(square, r, 0.0), polynomial(square, coefficients.SIN[bits]), r)
    cosine = polynomial(square, (1.0, *coefficients.COS[bits]))
    unsigned = b.select((quadrant << (bits - 1)) < 0, cosine, sine)
    return (bits_of(unsigned) ^ ((quadrant << (bits - 2)) & form.sign_bit)).bits_as(form.real)


def _unless_huge(name: str, x: Register, ordinary: Register) -> Register:
    return library_where(magnitude(x) > _LARGEST_REDUCED, name, ordinary, x)
