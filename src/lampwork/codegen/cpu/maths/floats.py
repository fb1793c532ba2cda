"""The layout of floating-point numbers, and the steps that every function here is made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lampwork.codegen.cpu.values import F32, F64, I32, I64, Cell, Register, Type


class Format(NamedTuple):
    real: Type
    integer: Type  # of the same width
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, which the low bits of the sum then hold."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def underflow(self) -> float:
        """Two to this power rounds to zero."""
        return -self.bias - self.fraction_bits - 1

    @property
    def overflow(self) -> float:
        """Two to this power is infinite."""
        return self.bias + 1.25

    @property
    def sign_bit(self) -> int:
        return 1 << (self.real.bits - 1)


SINGLE, DOUBLE = Format(F32, I32, 23, 127), Format(F64, I64, 52, 1023)


def format_of(x: Register) -> Format:
    return SINGLE if x.type.element == "float" else DOUBLE


def bits_of(x: Register) -> Register:
    return x.bits_as(format_of(x).integer)


def is_nan(x: Register) -> Register:
    return x.builder.compare("uno", x, x)


def magnitude(x: Register) -> Register:
    return x.builder.intrinsic("fabs", x)


def with_sign_of(source: Register, positive: Register) -> Register:
    """`copysign`, one instruction shorter for knowing that the other's sign bit is clear."""
    form = format_of(source)
    return (bits_of(positive) | (bits_of(source) & form.sign_bit)).bits_as(form.real)


def at_most(x: Register, limit: float) -> Register:
    """NaN stays."""
    return x.builder.lesser(limit, x)


def at_least(x: Register, limit: float) -> Register:
    """NaN stays."""
    return x.builder.greater(limit, x)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Horner's rule, which takes the fewest instructions. The processor overlaps one vector's chain with the next's."""
    result = x.builder.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.fma(result, x, coefficient)
    return result


def from_library(name: str, *operands: Register) -> Register:
    """The C library's function, given by the name of its float64 form."""
    return operands[0].builder.per_lane(name + "f" if format_of(operands[0]) is SINGLE else name, *operands)


def library_where(is_unusual: Register, name: str, ordinary: Register, *operands: Register) -> Register:
    """The other lanes keep their values, so that no result depends on its neighbours."""
    b, result = ordinary.builder, Cell(ordinary)
    with b.when(b.any_lane(is_unusual), carry=[result]):
        result.value = b.select(is_unusual, from_library(name, *operands), ordinary)
    return result.value
