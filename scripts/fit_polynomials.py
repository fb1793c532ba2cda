"""Fits the polynomials of the vector maths functions, and rewrites `codegen/cpu/maths/coefficients.py`.

    python scripts/fit_polynomials.py

Each fit minimises the largest weighted error, where the weight turns an error of the polynomial into a relative error
of the function that uses it. Coefficients are rounded one at a time from the lowest power, and the rest are fitted
again, so that they make up for the rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "src/lampwork/codegen/cpu/maths/coefficients.py"
POINTS = 600
mp.mp.dps = 60


@dataclass(frozen=True)
class Fit:
    name: str
    formula: str
    terms: int
    low: float
    high: float
    exact: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    precision: type = np.float32


def exp_tail(r: Any) -> Any:
    return (mp.expm1(r) - r) / r**2


def log_tail(f: Any) -> Any:
    return (mp.log1p(f) - f) / f**2


def of_root(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda square: function(mp.sqrt(square))


def erf_odds(x: Any) -> Any:
    return mp.erf(x) / mp.sqrt(1 - mp.erf(x) ** 2) / x


HALF_LN2 = 0.3467
QUARTER_PI = 0.8  # with room for a quadrant that was rounded the wrong way
FITS = [
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", 5, -HALF_LN2, HALF_LN2, exp_tail, lambda r: r**2 / mp.exp(r)),
    Fit("EXP_SHORT", "exp(r) = 1 + r P(r)", 5, -HALF_LN2, HALF_LN2, lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r)),
    Fit("EXP2", "2^r = 1 + r P(r)", 6, -0.5, 0.5, lambda r: (2**r - 1) / r, lambda r: r / 2**r),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r)", 5, -HALF_LN2, HALF_LN2, exp_tail, lambda r: r**2 / mp.expm1(r)),
    Fit("LOG", "log(1 + f) = f + f^2 P(f)", 9, -0.293, 0.4143, log_tail, lambda f: f**2 / mp.log1p(f)),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2)",
        3,
        0,
        QUARTER_PI**2,
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2)",
        4,
        0,
        QUARTER_PI**2,
        of_root(lambda r: (mp.cos(r) - 1) / r**2),
        of_root(lambda r: r**2 / mp.cos(r)),
    ),
    Fit(
        "ERF",
        "erf(x) = y / sqrt(1 + y^2), where y = x P(x^2)",
        9,
        0,
        16,
        of_root(erf_odds),
        of_root(lambda x: (1 - mp.erf(x) ** 2) / erf_odds(x)),
    ),
]


def minimax(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Lawson's algorithm: least squares, again and again, leaning each time on the points that fared worst."""
    scale = np.abs(basis).max(axis=0)
    emphasis = np.ones(len(wanted))
    for _ in range(300):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis / scale * root[:, None], wanted * root, rcond=None)[0] / scale
        emphasis *= np.abs(basis @ solution - wanted) + 1e-300
        emphasis /= emphasis.max()
    return solution


def solve(fit: Fit) -> tuple[list[float], float]:
    middle, radius = (fit.low + fit.high) / 2, (fit.high - fit.low) / 2
    points = [middle + radius * mp.cos(mp.pi * (number + 0.5) / POINTS) for number in range(POINTS)]
    samples = [(x, fit.exact(x), abs(fit.weight(x))) for x in points]
    basis = np.array([[float(weight * x**power) for power in range(fit.terms)] for x, _, weight in samples])
    coefficients = [mp.mpf(0)] * fit.terms

    def residual() -> np.ndarray:
        # Taken at high precision, so that a solver in float64 can fit to more digits than it has.
        return np.array([float(weight * (y - mp.polyval(coefficients[::-1], x))) for x, y, weight in samples])

    for fixed in [0, *range(fit.terms)]:
        for power, change in enumerate(minimax(basis[:, fixed:], residual()), fixed):
            coefficients[power] += change
        coefficients[fixed] = mp.mpf(float(fit.precision(coefficients[fixed])))
    return [float(coefficient) for coefficient in coefficients], np.abs(residual()).max()


def main() -> None:
    lines = ['"""Polynomials, lowest power first. Written by `scripts/fit_polynomials.py`."""']
    for fit in FITS:
        coefficients, error = solve(fit)
        lines += ["", f"# {fit.formula}, to a relative error of {error:.1e}", f"{fit.name} = ("]
        lines += [*[f"    {float(str(fit.precision(coefficient)))!r}," for coefficient in coefficients], ")"]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
