"""Prints the fitted fp32 constants in common/math.h and activations/formulas.h."""

import math
from collections.abc import Callable

import numpy
from numpy import exp, log, log1p, ndarray, pi, sqrt

Curve = Callable[[ndarray], ndarray]


def fit(
    name: str, v: ndarray, target: ndarray, weight: ndarray, above: int, below: int = 0
) -> None:
    """Fits a ratio of polynomials of those degrees, by Lawson's reweighted least squares."""
    powers = numpy.vander(v, max(above, below) + 1, increasing=True)
    top, bottom = powers[:, : above + 1], powers[:, 1 : below + 1]
    system = numpy.hstack([top, -bottom * target[:, None]])
    emphasis = denominator = numpy.ones_like(v)
    for step in range(200):
        scale = sqrt(emphasis) * weight / denominator
        found = numpy.linalg.lstsq(system * scale[:, None], target * scale)[0]
        denominator = 1 + bottom @ found[above + 1 :]
        error = abs(top @ found[: above + 1] / denominator - target) * weight
        if step >= 20:  # Let the denominator settle first.
            emphasis = emphasis * (error + 1e-18) / (emphasis * error).sum()
    assert denominator.min() > 0
    print(f"{name}, error {error.max():.1e}:")
    for coefficients in (found[: above + 1], [1, *found[above + 1 :]]):
        print(f"  {', '.join(f'{c:.9g}' for c in coefficients)}")


def normal_cdf(x: ndarray) -> ndarray:
    """To first order in x's imaginary part, which is all that `slope` below asks for."""
    real = numpy.vectorize(math.erfc)(-x.real / sqrt(2)) / 2
    return real + (x - x.real) * exp(-(x.real**2) / 2) / sqrt(2 * pi)


def fit_inverse(name: str, function: Curve, rising_end: float, reach: float = 100) -> None:
    def slope(x: ndarray) -> ndarray:
        return function(x + 1e-30j).imag / 1e-30

    low, high = numpy.float64(-2), numpy.float64(0)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if slope(middle) < 0 else (low, middle)
    lowest = function(low)
    print(f"{name}: lowest at x = {low!r}, y = {lowest!r}")
    steps = numpy.geomspace(1e-3, 1, 3000)

    x = low + steps * (rising_end - low)
    t = sqrt(function(x) - lowest)
    fit(f"{name} rising", t, slope(x) / t, t, 6, 7)

    x = low - steps * reach
    t = sqrt(log(lowest / function(x)))
    fit(f"{name} falling", t, slope(x) / function(x) / t, t, 4, 5)


def main() -> None:
    r = numpy.linspace(-0.347, 0.347, 4000)
    fit("(exp(r) - 1 - r) / r^2", r, (exp(r) - 1 - r) / r**2, r**2 / exp(r), 4)
    m = numpy.linspace(sqrt(0.5) - 1, sqrt(2) - 1, 4000)
    fit("log(1 + m) / m", m, log1p(m) / m, numpy.ones_like(m), 7)
    fit_inverse("swish", lambda x: x / (1 + exp(-x)), 17)
    fit_inverse("mish", lambda x: x / (1 + 2 / (exp(x) * (exp(x) + 2))), 9)
    a = numpy.linspace(0, 14.5, 4000)
    tail = normal_cdf(-a) * exp(a**2 / 2)
    fit("normal_cdf(-a) * exp(a^2 / 2)", a, tail, 1 / tail, 4, 5)
    fit_inverse("gelu", lambda x: x * normal_cdf(x), 6, 13)
    fit_inverse("gelu_tanh", lambda x: x / (1 + exp(-sqrt(8 / pi) * (x + 0.044715 * x**3))), 6, 10)


if __name__ == "__main__":
    main()
