"""C's `fmod`, which is exact."""

from __future__ import annotations

import math

from lampwork.codegen.cpu.maths.floats import format_of, from_library, library_where, magnitude, with_sign_of
from lampwork.codegen.cpu.maths.rounding import to_whole
from lampwork.codegen.cpu.values import Register


def fmod(x: Register, y: Register) -> Register:
    """While floats count in ones, the rounded quotient is right or one too many. Either leaves a rest that fits."""
    b = x.builder
    if not b.target.has_fma:
        return from_library("fmod", x, y)
    size, step = magnitude(x), magnitude(y)
    times = to_whole("trunc", size / step)
    rest = b.intrinsic("fma", -times, step, size)
    is_ordinary = (times < 2.0 ** format_of(x).fraction_bits) & (step < math.inf)
    return library_where(~is_ordinary, "fmod", with_sign_of(x, b.select(rest < 0.0, rest + step, rest)), x, y)
