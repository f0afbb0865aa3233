"""What the moment recursions share: their driver, refresh schedule and step coefficients.

Score moments cost far more than an iteration. They are held while their arguments change little,
and evaluated at the midpoint of that interval, which cancels the first-order error of holding.
An *accelerated* recursion rescales time, to reach the same fixed point in a few hundred iterations.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapwise.jit import kernel
from tapwise.ops import Array, log1p
from tapwise.parts.followers import InputLevel
from tapwise.theory.expectations import TINY
from tapwise.theory.problem import Problem
from tapwise.theory.results import FloatArray, ModelDivergenceError, require_assumption

MSD, EMSE = range(2)  # rows of the curves
NO_MEANS = np.empty((0, 0, 0))

# Relative change allowed between refreshes, for cheap (polynomial) and for costly score moments.
FINE_REFRESH_TOLERANCE, COARSE_REFRESH_TOLERANCE = 0.004, 0.04
MAX_REFRESH_INTERVAL, MAX_ACCELERATED_REFRESH_INTERVAL = 512, 8
CONVERGENCE_TOLERANCE = 1e-11  # relative change per sample at the fixed point
DIVERGED_MSD = 1e100
FIXED_POINT_RELAXATION = 0.05  # fraction of the residual that an accelerated iteration removes
CHUNK_TAP_UPDATES, MIN_CHUNK_LENGTH = 1 << 21, 256  # a kernel call cannot be interrupted by Ctrl-C
MAX_ACCELERATED_CHUNKS, ACCELERATED_CHUNK_LENGTH = 256, 4096

# Rows of the coefficients, which have a column for each mode or class of taps. With u its input
# and D the normalising denominator:
INPUT_POWER = 0  # E[u²]
MULTIPLICITY = 1  # the number of modes or taps that the column represents
GAIN = 2  # g
RATE = 3  # step g E[u² / D]
ADDITIVE_NOISE = 4  # (step g)² E[u² / D²]
MULTIPLICATIVE_NOISE = 5  # (step g)² E[u⁴ / D²] / 3, for real u
ERROR_WEIGHT = 6  # the weight of its squared error in the gradient noise of the other columns
TILTED_VARIANCE = 7  # scratch row
COEFFICIENT_COUNT = 8

INITIAL_TILT, LOG_TILT_SPACING, MAX_TILT_COUNT = 1e-4, 0.8, 100
PEAK_TAIL_EXPONENT = 4.0  # `InputLevel`'s peak energy matches the tail bound at probability e⁻⁴


@dataclass
class MomentRecursion(ABC):
    """A recursion on the weights' moments, from zero weights. Each call continues the last."""

    problem: Problem

    @abstractmethod
    def _run_kernel(self, curves: FloatArray, means: FloatArray, accelerated: bool) -> int:
        """Fill ``curves``, and ``means`` unless it is empty; return the iteration count.

        The count is less than the length of ``curves`` after convergence or divergence.
        """

    @abstractmethod
    def compute_mean_weights(self, sample_count: int) -> Array:
        """The mean weights before each update, shaped ``(rows, taps, samples)``."""

    @property
    @abstractmethod
    def assumptions(self) -> tuple[str, ...]: ...

    def compute_learning_curves(self, sample_count: int) -> FloatArray:
        """`iterate_moments` from the initial state, with any corrections of the transient."""
        return self.iterate_moments(sample_count)

    def iterate_moments(self, sample_count: int, means: FloatArray = NO_MEANS) -> FloatArray:
        """The MSD and EMSE before each of ``sample_count`` updates; also fills ``means``."""
        curves = np.empty((2, sample_count))
        chunk_length = max(MIN_CHUNK_LENGTH, CHUNK_TAP_UPDATES // self.problem.scenario.taps)
        for start in range(0, sample_count, chunk_length):
            span = slice(start, min(start + chunk_length, sample_count))
            chunk, chunk_means = np.empty(curves[:, span].shape), np.empty(means[..., span].shape)
            count = self._run_checked_kernel(chunk, chunk_means, accelerated=False)
            curves[:, start : start + count], means[..., span] = chunk[:, :count], chunk_means
            if count < chunk.shape[1]:
                curves[:, start + count :] = chunk[:, count - 1 : count]
                break
        return curves

    def compute_steady_state(self) -> FloatArray:
        """The MSD and EMSE at the fixed point."""
        curves = np.empty((2, ACCELERATED_CHUNK_LENGTH))
        for _ in range(MAX_ACCELERATED_CHUNKS):
            count = self._run_checked_kernel(curves, NO_MEANS, accelerated=True)
            if count < ACCELERATED_CHUNK_LENGTH:
                break
        require_assumption(
            count < ACCELERATED_CHUNK_LENGTH, "the MSD does not converge", "use learning_curve"
        )
        return curves[:, count - 1]

    def _run_checked_kernel(
        self, curves: FloatArray, means: FloatArray, *, accelerated: bool
    ) -> int:
        count = self._run_kernel(curves, means, accelerated)
        if has_diverged(curves, count - 1):
            raise ModelDivergenceError(
                f"no model: the MSD diverges at step={self.problem.step:g}; "
                "keep it below tw.theory.max_step(algorithm, scenario)"
            )
        return count


def choose_refresh_interval(
    interval: int, change: float, tolerance: float, accelerated: bool
) -> int:
    """Samples until the next refresh, given the last ``interval`` and the ``change`` per sample."""
    limit = MAX_ACCELERATED_REFRESH_INTERVAL if accelerated else MAX_REFRESH_INTERVAL
    longest = min(2 * interval, limit)
    return max(1, int(tolerance / change)) if change * longest > tolerance else max(1, longest)


def extrapolate_to_midpoint(current: float, previous: float, interval: int) -> float:
    return current + (current - previous) * (interval - 1) / 2


def has_diverged(curves: FloatArray, sample: int) -> bool:
    return not 0 <= curves[MSD, sample] < DIVERGED_MSD


def has_converged(curves: FloatArray, sample: int, interval: int) -> bool:
    """Whether the curves were constant over the last two refresh intervals."""
    if sample <= 2 * interval:
        return False
    change = 0.0
    for row in range(2):
        current = curves[row, sample]
        change += math.fabs(current - curves[row, sample - 2 * interval]) / (current + TINY)
    return change < CONVERGENCE_TOLERANCE * interval


class StepParameters(NamedTuple):
    size: float
    is_normalized: bool
    eps: float
    row_count: float  # how often the regressor's energy counts each input: 2 if widely linear
    real_fraction: float  # of the input's power; the rest is in the imaginary part


def build_step_parameters(problem: Problem, mean_gain: float = 1.0) -> StepParameters:
    """The step rule as numbers. A regulariser that follows the input takes its typical value."""
    eps = problem.gradient.step.eps if problem.is_normalized else 0.0
    fractions = problem.power_fractions
    if isinstance(eps, InputLevel):
        powers = mean_gain * problem.row_count * np.outer(problem.eigenvalues, fractions)
        excess = math.sqrt(PEAK_TAIL_EXPONENT) * np.linalg.norm(powers)
        eps = eps.share * (powers.sum() + 2 * (excess + PEAK_TAIL_EXPONENT * powers.max()))
    require_assumption(
        isinstance(eps, int | float | np.number), "eps is time-varying", "give it as a number"
    )
    degrees_of_freedom = problem.scenario.taps * np.count_nonzero(fractions)
    require_assumption(
        eps > 0 or degrees_of_freedom > 2 or not problem.is_normalized,
        f"with {problem.scenario.taps} taps and eps=0 the error has no finite mean square",
        "give eps above zero",
    )
    return StepParameters(
        problem.step, problem.is_normalized, float(eps), float(problem.row_count), fractions[0]
    )


def fill_step_coefficients(coefficients: FloatArray, step: StepParameters) -> None:
    """Fill the rows of ``coefficients`` from `RATE` on, given the rows before it."""
    for column in range(coefficients.shape[1]):
        for row in range(RATE, ERROR_WEIGHT + 1):
            coefficients[row, column] = 0.0 if step.is_normalized else 1.0
    if step.is_normalized:
        _integrate_normalization(coefficients, step)
    for column in range(coefficients.shape[1]):
        power, size = coefficients[INPUT_POWER, column], step.size * coefficients[GAIN, column]
        coefficients[RATE, column] *= size * power
        coefficients[ADDITIVE_NOISE, column] *= size * size * power
        coefficients[MULTIPLICATIVE_NOISE, column] *= (size * power) ** 2
        coefficients[ERROR_WEIGHT, column] *= power


step_coefficients_kernel = kernel(fill_step_coefficients)


def _integrate_normalization(coefficients: FloatArray, step: StepParameters) -> None:
    """Accumulate the expectations that contain 1/D or 1/D², relative to each column's power.

    Both are integrals of ``exp(-tilt D)`` over the tilt, and exponential tilting leaves u Gaussian.
    """
    column_count, mean_denominator = coefficients.shape[1], step.eps
    for column in range(column_count):
        power = coefficients[GAIN, column] * coefficients[INPUT_POWER, column]
        mean_denominator += step.row_count * coefficients[MULTIPLICITY, column] * power
    tilt, weight_sum = INITIAL_TILT / mean_denominator, 0.0
    for _ in range(MAX_TILT_COUNT):
        transform, energy = _tilt_regressor(coefficients, step, tilt)
        inverse_weight = LOG_TILT_SPACING * tilt * transform
        inverse_square_weight = inverse_weight * tilt
        for column in range(column_count):
            variance = coefficients[TILTED_VARIANCE, column]
            coefficients[RATE, column] += inverse_weight * variance
            coefficients[ADDITIVE_NOISE, column] += inverse_square_weight * variance
            coefficients[MULTIPLICATIVE_NOISE, column] += inverse_square_weight * variance**2
            coefficients[ERROR_WEIGHT, column] += inverse_square_weight * energy * variance
        weight_sum += inverse_square_weight * energy
        if inverse_square_weight * energy < 1e-6 * weight_sum:
            break
        tilt *= math.exp(LOG_TILT_SPACING)
    for column in range(column_count):
        coefficients[ERROR_WEIGHT, column] /= weight_sum


def _tilt_regressor(
    coefficients: FloatArray, step: StepParameters, tilt: float
) -> tuple[float, float]:
    """Return ``E[exp(-tilt D)]`` and the regressor's mean energy under that tilting.

    Row `TILTED_VARIANCE` receives each column's tilted variance, relative to its power.
    """
    exponent, energy = -tilt * step.eps, 0.0
    for column in range(coefficients.shape[1]):
        power = coefficients[GAIN, column] * coefficients[INPUT_POWER, column]
        real = 2 * tilt * step.row_count * power * step.real_fraction
        imaginary = 2 * tilt * step.row_count * power * (1 - step.real_fraction)
        variance = step.real_fraction / (1 + real) + (1 - step.real_fraction) / (1 + imaginary)
        multiplicity = coefficients[MULTIPLICITY, column]
        exponent -= multiplicity * log1p(real + imaginary + real * imaginary) / 2
        energy += multiplicity * power * variance
        coefficients[TILTED_VARIANCE, column] = variance
    return math.exp(exponent), energy
