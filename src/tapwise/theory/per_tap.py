"""The moment recursion of real filters with proportionate gains or penalties, under white input.

Each weight is taken as Gaussian, and the gains as those of the expected magnitudes. A penalty is
statistically linearised: an affine function of the weight, plus an uncorrelated residual. Taps
whose true values are equal share one column of the state.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tapwise.jit import kernel, placeholder
from tapwise.ops import Array
from tapwise.parts.codegen import compose_parts
from tapwise.parts.protocols import (
    Part,
    UpdateStatistics,
    WeightStatistics,
    get_requested_inputs,
    iter_followers,
)
from tapwise.theory.expectations import (
    MAX_NODE_COUNT,
    MOMENT_COUNT,
    NODE,
    QUADRATURE_RADIUS,
    SCORE_CURVATURE,
    SCORE_POWER,
    SCORE_SLOPE,
    STATISTIC_COUNT,
    TINY,
    WEIGHT,
    XX,
    LossParameters,
    compute_score_moments,
    fill_hermite_rule,
    fill_sinh_rule,
)
from tapwise.theory.recursion import (
    ADDITIVE_NOISE,
    COARSE_REFRESH_TOLERANCE,
    COEFFICIENT_COUNT,
    EMSE,
    ERROR_WEIGHT,
    FIXED_POINT_RELAXATION,
    GAIN,
    INPUT_POWER,
    MSD,
    MULTIPLICATIVE_NOISE,
    MULTIPLICITY,
    RATE,
    MomentRecursion,
    StepParameters,
    build_step_parameters,
    choose_refresh_interval,
    extrapolate_to_midpoint,
    fill_step_coefficients,
    has_converged,
    has_diverged,
)
from tapwise.theory.results import FloatArray, require_assumption

SYSTEM, MEAN, VARIANCE = range(3)  # rows of the state
INTERCEPT, SLOPE, RESIDUAL_VARIANCE = range(3)  # rows of the linearised penalty
PENALTY_RESOLUTION = 0.2  # in standard deviations of a weight
SUPPORTED_INPUTS = frozenset({"taps", "peak", "norm1", "step"})
RELATIVE_TEST_WEIGHTS = np.geomspace(1e-3, 1, 16)  # relative to the largest tap
BISTABILITY_MARGIN = 1.3  # a penalty nearly as large as the mean update delays a tap indefinitely

gain: Callable[..., float] = placeholder()
penalize: Callable[..., float] = placeholder()


class TapBindings(TypedDict):
    """Values of this module's placeholders."""

    gain: Callable[..., float]
    penalize: Callable[..., float]


class TapParameters(NamedTuple):
    settings: Any  # of the gain and the penalties
    taps: float
    has_unit_gain_sum: bool
    has_penalty: bool


@dataclass
class PerTapModel(MomentRecursion):
    """The mean and variance of each weight."""

    def __post_init__(self) -> None:
        problem, gradient = self.problem, self.problem.gradient
        limitation = "gains and penalties are modelled"
        require_assumption(not problem.is_complex, f"{limitation} for real signals only")
        require_assumption(problem.is_white, f"{limitation} for white input only")
        require_assumption(not problem.is_tracking, f"{limitation} for time-invariant systems only")
        require_assumption(not problem.loss.is_kurtosis, f"{limitation} without Kurtosis only")
        _require_memoryless_part(gradient.gain, "gain")
        for penalty in gradient.penalties:
            _require_memoryless_part(penalty, "pull")

        taps = problem.scenario.taps
        penalties = [("penalty", part) for part in gradient.penalties]
        parts = compose_parts(("gain", gradient.gain), *penalties)
        self.bindings = TapBindings(
            gain=parts.bindings["gain"], penalize=parts.bindings["penalize"]
        )
        unit_sum = bool(getattr(gradient.gain, "shares", False))
        self.parameters = TapParameters(parts.settings, float(taps), unit_sum, bool(penalties))
        self.step = build_step_parameters(problem, 1.0 if gradient.has_uniform_gain else 1 / taps)

        response = _compute_typical_response(problem.responses[:, 0])
        values, self.tap_columns, counts = np.unique(
            response, return_inverse=True, return_counts=True
        )
        self.state = np.zeros((3, len(values)))
        self.coefficients = np.empty((COEFFICIENT_COUNT, len(values)))
        self.state[SYSTEM], self.coefficients[MULTIPLICITY] = values, counts
        self.coefficients[INPUT_POWER] = problem.autocorrelation[0]
        magnitudes = abs(values)
        self.system_statistics = WeightStatistics(
            float(taps), 0.0, magnitudes.max(), magnitudes @ counts, 0.0
        )
        if gradient.penalties and problem.system_energy > 0:
            self._require_unique_equilibrium()

    def _require_unique_equilibrium(self) -> None:
        """Refuse a penalty that gives an active tap a second equilibrium near zero.

        Such a weight stays at zero in some trials and converges in others, so it is not Gaussian.
        """
        problem = self.problem
        for penalty in problem.gradient.penalties:
            caution = hasattr(penalty, "caution") and penalty.caution(problem.scenario.taps)
            require_assumption(not caution, str(caution), "or use tw.simulate")
        weights = RELATIVE_TEST_WEIGHTS * self.system_statistics.peak
        shrinkage = np.array([self._compute_shrinkage(weight) for weight in weights])
        # The true tap value for which each test weight is an equilibrium.
        tap_values = weights + BISTABILITY_MARGIN * shrinkage / self._compute_inactive_rate()
        for index in np.flatnonzero(tap_values[1:] < tap_values[:-1])[:1]:
            true_values = abs(problem.responses)
            require_assumption(
                not ((true_values > 2 * weights[index]) & (true_values < tap_values[index])).any(),
                f"the attractor can hold active taps below {tap_values[index]:.2g} at zero",
                "lower the attraction, raise the step, or use tw.simulate",
            )

    def _compute_shrinkage(self, weight: float) -> float:
        """What the penalties subtract from ``weight``, once the other weights have converged."""
        inputs = self.system_statistics, None, UpdateStatistics(0.0, self.problem.step, 0.0)
        return -self.bindings["penalize"](self.parameters.settings, (), inputs, weight, 0.0)

    def _compute_gain(self, weight: float) -> float:
        """The unscaled gain of ``weight``, once the other weights have converged."""
        inputs = (self.system_statistics,)
        return self.bindings["gain"](self.parameters.settings, (), inputs, weight, 1.0)

    def _compute_gain_sum(self) -> float:
        return self.coefficients[MULTIPLICITY] @ list(map(self._compute_gain, self.state[SYSTEM]))

    def _compute_inactive_rate(self) -> float:
        """The convergence rate per sample of a weight at zero, once the others have converged."""
        power, step = self.coefficients[INPUT_POWER, 0], self.step
        inactive_gain, gain_sum = self._compute_gain(0.0), self._compute_gain_sum()
        scale = gain_sum if self.parameters.has_unit_gain_sum else 1.0
        denominator = power * gain_sum / scale + step.eps if step.is_normalized else 1.0
        effective_step = self.problem.loss.initial_gain * step.size / denominator
        return effective_step * inactive_gain / scale * power

    @property
    def assumptions(self) -> tuple[str, ...]:
        return ("The input is white, and each weight is Gaussian.",)

    def _run_kernel(self, curves: FloatArray, means: FloatArray, accelerated: bool) -> int:
        loss = self.problem.loss
        model = loss.parameters, self.parameters, self.step, self.coefficients, self.state
        arguments = (*model, curves, means, accelerated)
        return _iterate_taps.bind(*arguments, **loss.bindings, **self.bindings)(*arguments)

    def compute_mean_weights(self, sample_count: int) -> Array:
        means = np.empty((1, self.state.shape[1], sample_count))
        self.iterate_moments(sample_count, means)
        return means[:, self.tap_columns]


def _require_memoryless_part(part: Part, method: str) -> None:
    name = type(part).__name__
    require_assumption(
        not any(iter_followers(part)), f"a setting of {name} is time-varying", "give it as a number"
    )
    require_assumption(
        not hasattr(part, "fill")
        and not hasattr(part, "start")
        and SUPPORTED_INPUTS.issuperset(get_requested_inputs(part, method)),
        f"{name} depends on more than the magnitude of each weight",
    )


def _compute_typical_response(responses: FloatArray) -> FloatArray:
    """A single response as it is; for random draws, the RMS of each order statistic of |w|."""
    if len(responses) == 1:
        return responses[0]
    return np.sqrt((np.sort(abs(responses)) ** 2).mean(axis=0))


@kernel
def _iterate_taps(
    loss: LossParameters,
    parameters: TapParameters,
    step: StepParameters,
    coefficients: FloatArray,
    state: FloatArray,
    curves: FloatArray,
    means: FloatArray,
    accelerated: bool,
) -> int:
    """Advance ``state`` and ``coefficients``; see `MomentRecursion._run_kernel`."""
    previous, midpoint = np.zeros(state.shape), np.empty(state.shape)
    penalty = np.zeros(state.shape)
    statistics, moments = np.zeros(STATISTIC_COUNT), np.empty(MOMENT_COUNT)
    rules = np.empty((2, 2, MAX_NODE_COUNT))
    interval, next_refresh, time_step = 0, 0, 1.0
    for sample in range(curves.shape[1]):
        curves[MSD, sample] = _sum_squared_errors(state, coefficients, False)
        curves[EMSE, sample] = curves[MSD, sample] * coefficients[INPUT_POWER, 0]
        for column in range(means.shape[1] * len(means)):
            means[0, column, sample] = state[MEAN, column]
        if has_diverged(curves, sample):
            return sample + 1
        if sample == next_refresh:
            if len(means) == 0 and has_converged(curves, sample, interval):
                return sample + 1
            change, tolerance = _compute_relative_change(state, previous), COARSE_REFRESH_TOLERANCE
            interval = choose_refresh_interval(interval, change, tolerance, accelerated)
            next_refresh += interval
            for i in range(len(state)):
                for j in range(state.shape[1]):
                    midpoint[i, j] = extrapolate_to_midpoint(state[i, j], previous[i, j], interval)
            weight_statistics = _fill_gains(parameters, midpoint, coefficients)
            fill_step_coefficients(coefficients, step)
            if parameters.has_penalty:
                inputs = weight_statistics, None, UpdateStatistics(0.0, step.size, 0.0)
                _linearize_penalty(parameters, inputs, midpoint, penalty, rules[0])
            statistics[XX] = _sum_squared_errors(midpoint, coefficients, True)
            compute_score_moments(moments, loss, statistics, rules)
            if accelerated:
                max_rate = _compute_max_rate(coefficients, penalty, moments[SCORE_SLOPE])
                time_step = FIXED_POINT_RELAXATION / max_rate
        _update_taps(coefficients, penalty, moments, time_step, state, previous)
    return curves.shape[1]


def _compute_squared_error(state: FloatArray, column: int) -> float:
    return (state[SYSTEM, column] - state[MEAN, column]) ** 2 + state[VARIANCE, column]


def _sum_squared_errors(state: FloatArray, coefficients: FloatArray, weighted: bool) -> float:
    """The MSD or, if ``weighted``, the a priori error power that drives the gradient noise."""
    total = 0.0
    for column in range(state.shape[1]):
        weight = coefficients[ERROR_WEIGHT, column] if weighted else 1.0
        total += coefficients[MULTIPLICITY, column] * weight * _compute_squared_error(state, column)
    return total


def _compute_relative_change(state: FloatArray, previous: FloatArray) -> float:
    """The largest relative change of any weight's mean or standard deviation."""
    max_change = 0.0
    for column in range(state.shape[1]):
        mean, variance = state[MEAN, column], state[VARIANCE, column] + TINY
        scale = min(abs(mean), abs(state[SYSTEM, column] - mean)) + math.sqrt(variance)
        mean_change = abs(mean - previous[MEAN, column]) / scale
        deviation_change = abs(variance - previous[VARIANCE, column]) / (2 * variance)
        max_change = max(max_change, max(mean_change, deviation_change))
    return max_change


def _fill_gains(
    parameters: TapParameters, state: FloatArray, coefficients: FloatArray
) -> WeightStatistics:
    """Fill row `GAIN` from the weights' expected magnitudes, and return their statistics."""
    peak = norm1 = gain_sum = 0.0
    for column in range(state.shape[1]):
        mean, scale = state[MEAN, column], math.sqrt(2 * state[VARIANCE, column] + TINY)
        magnitude = scale * math.exp(-((mean / scale) ** 2)) / math.sqrt(math.pi)
        magnitude += mean * math.erf(mean / scale)
        coefficients[GAIN, column] = magnitude
        peak, norm1 = max(peak, magnitude), norm1 + coefficients[MULTIPLICITY, column] * magnitude
    statistics = WeightStatistics(parameters.taps, 0.0, peak, norm1, 0.0)
    for column in range(state.shape[1]):
        magnitude = coefficients[GAIN, column]
        coefficients[GAIN, column] = gain(parameters.settings, (), (statistics,), magnitude, 1.0)
        gain_sum += coefficients[MULTIPLICITY, column] * coefficients[GAIN, column]
    for column in range(state.shape[1] * parameters.has_unit_gain_sum):
        coefficients[GAIN, column] /= gain_sum
    return statistics


def _linearize_penalty(
    parameters: TapParameters, inputs: Any, state: FloatArray, penalty: FloatArray, rule: FloatArray
) -> None:
    """Fill ``penalty`` with the regression of each Gaussian weight's shrinkage on that weight."""
    for column in range(state.shape[1]):
        mean, deviation = state[MEAN, column], math.sqrt(state[VARIANCE, column] + TINY)
        if abs(mean) > QUADRATURE_RADIUS * deviation:
            node_count = fill_hermite_rule(rule)
        else:
            node_count = fill_sinh_rule(rule, mean / deviation, PENALTY_RESOLUTION)
        at_mean = -penalize(parameters.settings, (), inputs, mean, 0.0)
        offset = covariance = mean_square = 0.0
        for index in range(node_count):
            weight = mean + deviation * rule[NODE, index]
            shrinkage = -penalize(parameters.settings, (), inputs, weight, 0.0) - at_mean
            offset += rule[WEIGHT, index] * shrinkage
            covariance += rule[WEIGHT, index] * shrinkage * rule[NODE, index]
            mean_square += rule[WEIGHT, index] * shrinkage * shrinkage
        # All weights start at exactly zero, where the sign function has no slope.
        is_random = state[VARIANCE, column] > 0
        slope = covariance / deviation if is_random else 0.0
        penalty[INTERCEPT, column], penalty[SLOPE, column] = at_mean + offset - slope * mean, slope
        residual = max(mean_square - offset * offset - covariance * covariance, 0.0)
        penalty[RESIDUAL_VARIANCE, column] = residual if is_random else 0.0


def _compute_max_rate(coefficients: FloatArray, penalty: FloatArray, score_slope: float) -> float:
    """The convergence rate per sample of the fastest weight, its penalty included."""
    max_rate = TINY
    for column in range(coefficients.shape[1]):
        rate = abs(score_slope) * coefficients[RATE, column] + abs(penalty[SLOPE, column])
        max_rate = max(max_rate, rate)
    return max_rate


def _update_taps(
    coefficients: FloatArray,
    penalty: FloatArray,
    moments: FloatArray,
    time_step: float,
    state: FloatArray,
    previous: FloatArray,
) -> None:
    """Copy ``state`` to ``previous``, then advance each mean and variance by ``time_step``."""
    for column in range(state.shape[1]):
        system, mean, variance = state[SYSTEM, column], state[MEAN, column], state[VARIANCE, column]
        previous[SYSTEM, column], previous[MEAN, column] = system, mean
        previous[VARIANCE, column] = variance
        rate = moments[SCORE_SLOPE] * coefficients[RATE, column]
        own_noise = moments[SCORE_CURVATURE] * coefficients[MULTIPLICATIVE_NOISE, column] - rate**2
        noise = moments[SCORE_POWER] * coefficients[ADDITIVE_NOISE, column]
        noise += penalty[RESIDUAL_VARIANCE, column]
        noise += own_noise * _compute_squared_error(state, column)
        shrinkage = penalty[INTERCEPT, column] + penalty[SLOPE, column] * mean
        decay = rate + penalty[SLOPE, column]
        state[MEAN, column] += time_step * (rate * (system - mean) - shrinkage)
        state[VARIANCE, column] += time_step * (noise - decay * (2 - decay) * variance) + TINY
