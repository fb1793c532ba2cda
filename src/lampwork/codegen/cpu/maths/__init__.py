"""Mathematical functions on vectors of any length."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lampwork.codegen.cpu.maths import (
    angles,
    error_function,
    exponential,
    gamma,
    hyperbolic,
    logarithm,
    power,
    remainder,
    trigonometric,
    widened,
)
from lampwork.codegen.cpu.maths.exponential import exp_of_nonpositive
from lampwork.codegen.cpu.maths.floats import from_library
from lampwork.codegen.cpu.values import Register

__all__ = ["FUNCTIONS", "evaluate", "exp_of_nonpositive"]


class Function(NamedTuple):
    emit: Callable[..., Register]
    # For each width of float that it serves, the largest error on any target, in units in the last place.
    ulps: dict[int, float]


FUNCTIONS = {
    "exp": Function(exponential.exp, {32: 1.5, 64: 1.5}),
    "exp2": Function(exponential.exp2, {32: 1.5, 64: 1.5}),
    "expm1": Function(exponential.expm1, {32: 2, 64: 2.5}),
    "exp_of_nonpositive": Function(exp_of_nonpositive, {32: 2.5, 64: 1.5}),
    "tanh": Function(exponential.tanh, {32: 3, 64: 3}),
    "log": Function(logarithm.log, {32: 1, 64: 1.5}),
    "log2": Function(logarithm.log2, {32: 2, 64: 2.5}),
    "log10": Function(logarithm.log10, {32: 2.5, 64: 2.5}),
    "log1p": Function(logarithm.log1p, {32: 1.5, 64: 2}),
    "erf": Function(error_function.erf, {32: 4.5, 64: 2}),
    "erfc": Function(error_function.erfc, {32: 0.6}),
    "sin": Function(trigonometric.sin, {32: 2, 64: 2.5}),
    "cos": Function(trigonometric.cos, {32: 2, 64: 2.5}),
    "tan": Function(trigonometric.tan, {32: 4, 64: 4.5}),
    "asin": Function(angles.asin, {32: 3, 64: 3.5}),
    "acos": Function(angles.acos, {32: 3, 64: 3}),
    "atan": Function(angles.atan, {32: 2, 64: 2.5}),
    "atan2": Function(angles.atan2, {32: 2.5, 64: 3}),
    "sinh": Function(hyperbolic.sinh, {32: 0.501, 64: 3}),
    "cosh": Function(hyperbolic.cosh, {32: 0.501, 64: 2}),
    "asinh": Function(hyperbolic.asinh, {32: 0.501, 64: 2.5}),
    "acosh": Function(hyperbolic.acosh, {32: 0.501, 64: 3}),
    "atanh": Function(hyperbolic.atanh, {32: 0.501, 64: 2.5}),
    "hypot": Function(widened.hypot, {32: 0.501}),
    "pow": Function(power.power, {32: 0.501, 64: 1}),
    "fmod": Function(remainder.fmod, {32: 0, 64: 0}),
    "lgamma": Function(gamma.lgamma, {32: 1.5}),
}


def evaluate(name: str, *operands: Register) -> Register:
    """The function that C calls by this name: our own where we have one, and else the C library's, lane by lane."""
    if name in FUNCTIONS and operands[0].type.bits in FUNCTIONS[name].ulps:
        return FUNCTIONS[name].emit(*operands)
    return from_library(name, *operands)
