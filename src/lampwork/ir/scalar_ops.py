"""The operations on single elements, shared by the tensor graph and by loop nests.

Operands have one type, never a half type, and the result has that type unless stated. Integers wrap.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from lampwork.ir.dtypes import DType, Scalar


@dataclass(frozen=True, slots=True)
class ScalarOp:
    arity: int
    accepts: str  # of "b" for bool, "i" for integers and "f" for floats
    cost: int = 1  # roughly, in vector instructions
    compares: bool = False  # the result is bool


_TRANSCENDENTAL = ScalarOp(1, "f", cost=24)

SCALAR_OPS: dict[str, ScalarOp] = {
    **dict.fromkeys(["add", "sub", "mul"], ScalarOp(2, "if")),
    **dict.fromkeys(["neg", "abs"], ScalarOp(1, "if")),
    "fma": ScalarOp(3, "f"),  # a * b + c, rounded once or twice
    "div": ScalarOp(2, "f", cost=5),
    "sqrt": ScalarOp(1, "f", cost=5),
    # Towards zero, as in C. Dividing by zero gives some value and never traps: a check must come with it.
    **dict.fromkeys(["quotient", "remainder"], ScalarOp(2, "i", cost=24)),
    **dict.fromkeys(["maximum", "minimum"], ScalarOp(2, "bif")),  # NaN wins; of two equal values, the first
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], ScalarOp(1, "f")),  # round takes ties to even
    "copysign": ScalarOp(2, "f"),
    **dict.fromkeys(["and", "or", "xor"], ScalarOp(2, "bi")),
    "not": ScalarOp(1, "bi"),
    # A count that is negative, or the width or more, shifts every bit out.
    **dict.fromkeys(["shift_left", "shift_right"], ScalarOp(2, "i")),
    **dict.fromkeys(["eq", "ne", "lt", "le"], ScalarOp(2, "bif", compares=True)),
    "where": ScalarOp(3, "bif"),  # the first operand is bool
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"], _TRANSCENDENTAL),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "lgamma"], _TRANSCENDENTAL),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], _TRANSCENDENTAL),
    **dict.fromkeys(["pow", "atan2", "hypot", "fmod", "nextafter"], ScalarOp(2, "f", cost=48)),
}

# The operations that reductions, scans and scatters accumulate with.
Combiner: TypeAlias = Literal["add", "mul", "maximum", "minimum"]


def identity_of(combiner: Combiner, dtype: DType) -> Scalar:
    return {"add": 0, "mul": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combiner]
