"""The inverse trigonometric functions, each as the angle of a point."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.floats import bits_of, magnitude, polynomial, with_sign_of
from lampwork.codegen.cpu.values import Register


def atan2(y: Register, x: Register) -> Register:
    b = x.builder
    across, up = magnitude(x), magnitude(y)
    steep = up > across
    slope = b.select(steep, across, up) / b.select(steep, up, across)
    # Two zeros have the slope 0, and two infinities the slope 1.
    slope = b.select(across.equals(up), b.select(up > 0.0, b.constant(1.0, x.type), 0.0), slope)
    if x.type.bits == 32:
        angle = _series(slope, coefficients.ATAN[32])
    else:  # one polynomial would need too many terms, so larger slopes are measured from the diagonal
        is_small = slope <= 0.5
        angle = _series(b.select(is_small, slope, (slope - 1.0) / (slope + 1.0)), coefficients.ATAN_SMALL[64])
        angle = b.select(is_small, angle, angle + math.pi / 4)
    angle = b.select(steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, b.select(bits_of(x) < 0, math.pi - angle, angle))


def atan(x: Register) -> Register:
    return atan2(x, x.builder.constant(1.0, x.type))


def asin(x: Register) -> Register:
    return atan2(x, _other_side(x))


def acos(x: Register) -> Register:
    return atan2(_other_side(x), x)


def _series(slope: Register, terms: Sequence[float]) -> Register:
    square = slope * slope
    return slope.builder.fma(square * slope, polynomial(square, terms), slope)


def _other_side(x: Register) -> Register:
    b = x.builder
    return b.intrinsic("sqrt", b.fma(-x, x, 1.0) if b.target.has_fma else (1.0 - x) * (1.0 + x))
