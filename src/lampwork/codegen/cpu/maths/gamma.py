"""The logarithm of the gamma function in float32, by Stirling's series in float64."""

from __future__ import annotations

import math

from lampwork.codegen.cpu.maths.floats import library_where, magnitude, polynomial
from lampwork.codegen.cpu.maths.logarithm import log
from lampwork.codegen.cpu.maths.rounding import to_whole
from lampwork.codegen.cpu.maths.trigonometric import sin
from lampwork.codegen.cpu.values import F32, F64, Cell, Register

_SHIFT = 8  # from here on, the terms below leave less than float64's rounding
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)  # of odd powers of 1 / z
_LARGEST = 1e30  # whose product of `_SHIFT` factors is far from overflowing


def lgamma(x: Register) -> Register:
    b, wide = x.builder, x.to(F64)
    is_reflected = x <= 0.0
    result = Cell(_of_positive(b.select(is_reflected, 1.0 - wide, wide)))
    with b.when(b.any_lane(is_reflected), carry=[result]):
        sine = magnitude(sin((wide - to_whole("round", wide)) * math.pi))
        result.value = b.select(is_reflected, log(math.pi / sine) - result.value, result.value)
    return library_where(~(magnitude(x) < _LARGEST), "lgamma", result.value, wide).to(F32)


def _of_positive(x: Register) -> Register:
    b, z, skipped = x.builder, x + float(_SHIFT), x
    for step in range(1, _SHIFT):
        skipped = skipped * (x + float(step))
    inverse = 1.0 / z
    series = b.fma(inverse, polynomial(inverse * inverse, _SERIES), math.log(2 * math.pi) / 2)
    return b.select(x.equals(1.0) | x.equals(2.0), 0.0, b.fma(z - 0.5, log(z), -z) - log(skipped) + series)
