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
    terms: dict[int, int]  # by the width of the float
    interval: tuple[float, float]
    exact: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    squared: bool = False  # the polynomial's variable is the square of the one that the three above speak of


def erf_odds(x: Any) -> Any:
    return mp.erf(x) / mp.sqrt(1 - mp.erf(x) ** 2) / x


def erfc_argument(t: Any) -> Any:
    return 3 * (1 + t) / (1 - t)


def scaled_erfc(t: Any) -> Any:
    return mp.erfc(erfc_argument(t)) * mp.exp(erfc_argument(t) ** 2)


HALF_LN2 = (-0.3467, 0.3467)
QUARTER_PI = (0, 0.8)  # with room for a quadrant that was rounded the wrong way
# fmt: off
FITS = [
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", {32: 5, 64: 10}, HALF_LN2,
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.exp(r)),
    Fit("EXP_SHORT", "exp(r) = 1 + r P(r)", {32: 5, 64: 11}, HALF_LN2,
        lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r)),
    Fit("EXP2", "2^r = 1 + r P(r)", {32: 6, 64: 11}, (-0.5, 0.5),
        lambda r: (2**r - 1) / r, lambda r: r / 2**r),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r)", {32: 5, 64: 10}, HALF_LN2,
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r)),
    Fit("LOG", "log(1 + f) = f + f^2 P(f)", {32: 9}, (-0.293, 0.4143),
        lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f)),
    Fit("ATANH", "2 atanh(s) = 2 s + s^3 P(s^2)", {64: 7}, (0, 0.1716),
        lambda s: 2 * (mp.atanh(s) - s) / s**3, lambda s: s**2 / 2, squared=True),
    Fit("SIN", "sin(r) = r + r^3 P(r^2)", {32: 3, 64: 6}, QUARTER_PI,
        lambda r: (mp.sin(r) - r) / r**3, lambda r: r**3 / mp.sin(r), squared=True),
    Fit("COS", "cos(r) = 1 + r^2 P(r^2)", {32: 4, 64: 7}, QUARTER_PI,
        lambda r: (mp.cos(r) - 1) / r**2, lambda r: r**2 / mp.cos(r), squared=True),
    Fit("ATAN", "atan(r) = r + r^3 P(r^2)", {32: 8}, (0, 1),
        lambda r: (mp.atan(r) - r) / r**3, lambda r: r**3 / mp.atan(r), squared=True),
    Fit("ATAN_SMALL", "atan(r) = r + r^3 P(r^2) up to a half", {64: 13}, (0, 0.5),
        lambda r: (mp.atan(r) - r) / r**3, lambda r: r**3 / mp.atan(r), squared=True),
    Fit("ERF_ODDS", "erf(x) = y / sqrt(1 + y^2), where y = x P(x^2)", {32: 9}, (0, 4),
        erf_odds, lambda x: (1 - mp.erf(x) ** 2) / erf_odds(x), squared=True),
    Fit("ERF_SMALL", "erf(x) = x + x P(x^2) below 1", {64: 12}, (0, 1),
        lambda x: mp.erf(x) / x - 1, lambda x: x / mp.erf(x), squared=True),
    Fit("ERF_LARGE", "erf(x) = 1 - exp(-x^2) P((x - 3) / (x + 3)) from 1", {64: 13}, (-0.5, 1 / 3),
        scaled_erfc, lambda t: mp.exp(-erfc_argument(t) ** 2)),
    Fit("ERFC", "erfc(x) = exp(-x^2) P((x - 3) / (x + 3)) from 0 to 11", {64: 13}, (-1, 4 / 7),
        scaled_erfc, lambda t: 1 / scaled_erfc(t)),
]
# fmt: on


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


def solve(fit: Fit, terms: int, precision: Any) -> tuple[list[float], float]:
    low, high = fit.interval
    middle, radius = (low + high) / 2, (high - low) / 2
    points = [middle + radius * mp.cos(mp.pi * (number + 0.5) / POINTS) for number in range(POINTS)]
    samples = [(x * x if fit.squared else x, fit.exact(x), abs(fit.weight(x))) for x in points]
    basis = np.array([[float(weight * x**power) for power in range(terms)] for x, _, weight in samples])
    coefficients = [mp.mpf(0)] * terms

    def residual() -> np.ndarray:
        # Taken at high precision, so that a solver in float64 can fit to more digits than it has.
        return np.array([float(weight * (y - mp.polyval(coefficients[::-1], x))) for x, y, weight in samples])

    for fixed in [0, *range(terms)]:
        for power, change in enumerate(minimax(basis[:, fixed:], residual()), fixed):
            coefficients[power] += change
        coefficients[fixed] = mp.mpf(float(precision(coefficients[fixed])))
    return [float(coefficient) for coefficient in coefficients], np.abs(residual()).max()


def main() -> None:
    lines = [
        '"""Polynomials, lowest power first, by the width of the float. Written by `scripts/fit_polynomials.py`."""'
    ]
    for fit in FITS:
        lines += ["", f"# {fit.formula}", f"{fit.name} = {{"]
        for bits, terms in fit.terms.items():
            precision = getattr(np, f"float{bits}")
            coefficients, error = solve(fit, terms, precision)
            lines.append(f"    {bits}: (  # relative error {error:.1e}")
            lines += [*[f"        {float(str(precision(c)))!r}," for c in coefficients], "    ),"]
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
