"""Float32 functions whose textbook formulas are safe in float64, which has digits and range to spare."""

from __future__ import annotations

import math

from lampwork.codegen.cpu.maths.exponential import exp2
from lampwork.codegen.cpu.maths.floats import magnitude, with_sign_of
from lampwork.codegen.cpu.maths.logarithm import log2
from lampwork.codegen.cpu.maths.rounding import to_whole
from lampwork.codegen.cpu.values import F32, F64, Register


def power(x: Register, y: Register) -> Register:
    b = x.builder
    size = exp2(y.to(F64) * log2(magnitude(x).to(F64))).to(F32)
    size = b.select(y.equals(0.0) | magnitude(x).equals(1.0), 1.0, size)
    whole, half = to_whole("round", y).equals(y), y * 0.5
    result = b.select(whole & to_whole("round", half).differs(half), with_sign_of(x, size), size)
    return b.select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)


def hypot(x: Register, y: Register) -> Register:
    b = x.builder
    length = b.intrinsic("sqrt", x.to(F64) * x.to(F64) + y.to(F64) * y.to(F64)).to(F32)
    return b.select(magnitude(x).equals(math.inf) | magnitude(y).equals(math.inf), math.inf, length)
