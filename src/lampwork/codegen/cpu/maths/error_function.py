"""The error function."""

from __future__ import annotations

from lampwork.codegen.cpu.maths import coefficients
from lampwork.codegen.cpu.maths.floats import at_least, at_most, polynomial
from lampwork.codegen.cpu.values import Value


def erf(x: Value) -> Value:
    """y / sqrt(1 + y^2) for an odd polynomial y.

    One formula covers the whole range, because the result depends less and less on y as y grows. It never exceeds 1
    and reaches it exactly, so GELU of a large negative number is zero.
    """
    b = x.builder
    x = at_most(at_least(x, -6.0), 6.0)
    y = x * polynomial(x * x, coefficients.ERF)
    return y / b.intrinsic("sqrt", b.fma(y, y, 1.0))
