"""Mathematical functions on vectors of any length. `docs/numerics.md` gives their accuracy."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.codegen.cpu.maths import error_function, exponential, logarithm, trigonometric
from lampwork.codegen.cpu.maths.exponential import exp_of_nonpositive
from lampwork.codegen.cpu.maths.floats import SINGLE, format_of, from_library
from lampwork.codegen.cpu.values import Value

__all__ = ["evaluate", "exp_of_nonpositive"]

_FLOAT32: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "erf": error_function.erf,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
}


def evaluate(name: str, *operands: Value) -> Value:
    """The function that C calls by this name: our own where we have one, and else the C library's, lane by lane."""
    if format_of(operands[0]) is SINGLE and name in _FLOAT32:
        return _FLOAT32[name](*operands)
    return from_library(name, *operands)
