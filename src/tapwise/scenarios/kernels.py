"""Compiled loops for signal generation that NumPy has no fast equivalent of."""

import math
from typing import Any

from numpy.random import Generator
from numpy.typing import NDArray

from tapwise.jit import kernel
from tapwise.ops import log1p, maximum, sqrt

# Taylor coefficients of sin(x) / x in x², enough for double precision up to pi / 2.
_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10))


def draw_gaussian(rng: Generator, variance: float, shape: tuple[int, ...]) -> NDArray[Any]:
    """Draw zero-mean Gaussian samples of ``variance`` by the Box-Muller transform.

    NumPy's ziggurat method branches, and would cost more than running a short filter.
    """
    size = math.prod(shape)
    pairs = rng.random((2, (size + 1) // 2))
    _apply_box_muller(pairs[0], pairs[1], float(variance))
    return pairs.ravel()[:size].reshape(shape)


@kernel
def _apply_box_muller(first: NDArray[Any], second: NDArray[Any], variance: float) -> None:
    """Transform two uniform arrays in place into independent Gaussian samples of ``variance``."""
    for n in range(len(first)):
        radius = sqrt(-2 * variance * log1p(-first[n]))
        sine = _compute_sine(math.pi * (second[n] - 0.5))  # of half the angle
        first[n] = radius * (1 - 2 * sine**2)
        second[n] = radius * 2 * sine * sqrt(maximum(1 - sine**2, 0.0))


def _compute_sine(angle: float) -> float:
    """Evaluate the sine by Horner's rule. Neither a loop nor the C library's would vectorise."""
    c0, c1, c2, c3, c4, c5, c6, c7, c8, c9 = _SINE_SERIES
    x = angle * angle
    tail = c5 + x * (c6 + x * (c7 + x * (c8 + x * c9)))
    return angle * (c0 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * tail)))))


@kernel
def apply_all_pole_filter(rows: NDArray[Any], coefficients: NDArray[Any], gain: float) -> None:
    """Compute ``y(n) = gain x(n) + Σ coefficients[k] y(n - 1 - k)`` along each row, in place.

    The first ``len(coefficients)`` values of a row are its initial state.
    """
    order = len(coefficients)
    for n in range(order, rows.shape[1]):
        for row in range(rows.shape[0]):  # innermost, because rows have no data dependency
            value = gain * rows[row, n]
            for lag in range(order):
                value += coefficients[lag] * rows[row, n - 1 - lag]
            rows[row, n] = value


@kernel
def add_convolution(response: NDArray[Any], x: NDArray[Any], output: NDArray[Any]) -> None:
    """Add the convolution of each trial's ``x`` and ``response`` to its ``output``.

    ``response`` is shaped ``(trials, taps, 1)``, or ``(trials, taps, samples)`` if time-varying.
    ``x`` starts ``taps - 1`` samples before ``output``.
    """
    trials, taps, time_steps = response.shape
    for trial in range(trials):
        trial_output = output[trial]
        for tap in range(taps):
            delayed_input, coefficient = x[trial, taps - 1 - tap :], response[trial, tap]
            weight = coefficient[0]
            if time_steps > 1:
                for n in range(time_steps):
                    trial_output[n] += coefficient[n] * delayed_input[n]
            elif weight != 0:
                for n in range(len(trial_output)):
                    trial_output[n] += weight * delayed_input[n]
