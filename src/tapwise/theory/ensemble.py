"""The transient of proportionate filters, as a diffusion of the whole weight vector.

The gains depend on the weights, so a weight that starts slowly stays slow, and a few such trials
dominate the MSD. Two moments per tap cannot represent that. Here the distribution of the weights is
a set of particles, each moved by the conditional mean and covariance of the update. Both are
expectations over the regressor and the noise: no input, noise or error sample is drawn.

With ``1/D = ∫ exp(-t D) dt`` for the normalising denominator D, the regressor stays Gaussian at
each tilt t, so Stein's lemma applies there and the dependence of D on the error is exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapwise.jit import kernel, placeholder
from tapwise.ops import Array
from tapwise.parts.protocols import UpdateStatistics, WeightStatistics
from tapwise.theory.expectations import (
    MAX_NODE_COUNT,
    MOMENT_COUNT,
    SCORE_CURVATURE,
    SCORE_POWER,
    SCORE_SLOPE,
    STATISTIC_COUNT,
    TINY,
    XX,
    LossParameters,
    compute_score_moments,
)
from tapwise.theory.per_tap import VARIANCE, PerTapModel, TapParameters
from tapwise.theory.recursion import MSD, RATE
from tapwise.theory.results import FloatArray

TOTAL_PARTICLE_TAPS, MIN_PARTICLE_COUNT = 1 << 14, 32
MAX_RATE_PER_ITERATION = 0.1  # of the fastest weight; Euler's error in its variance is half of this
# The tilts, times the mean denominator. The trapezoid rule in log t has an error of exp(-π² / 1.1).
LOG_TILT_SPACING = 1.1
RELATIVE_TILTS = 0.03 * np.exp(LOG_TILT_SPACING * np.arange(9))
# Score moments are tabulated at log(EMSE / initial EMSE) from -80 to 10.
MIN_LOG_EMSE, TABLE_POINTS_PER_LOG, TABLE_LENGTH = -80.0, 4.0, 361
STEADY_STATE_RATIO = 1.1  # within this of its last value, the moment recursion has converged
MAX_TRANSIENT_RATIO = 8  # of the particles' transient to that of the moment recursion
MIN_RELATIVE_MSD = 1e-28  # rounding error of the weights

gain: Callable[..., float] = placeholder()
penalize: Callable[..., float] = placeholder()


class DiffusionParameters(NamedTuple):
    """The update's constants, for an input scaled to unit power."""

    step: float  # as the parts see it
    scaled_step: float
    time_step: float  # samples per iteration
    tilts: FloatArray  # a row each: the tilt, and its quadrature weights for 1/D and for 1/D²
    moments: FloatArray  # a row for each tabulated EMSE
    initial_msd: float


@dataclass
class EnsembleModel(PerTapModel):
    """Particles for the transient, then the moment recursion, whose steady state is accurate."""

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            "The input is white.",
            "In the transient, each update is Gaussian given the weights.",
            "In steady state, each weight is Gaussian and has the gain of its expected magnitude.",
        )

    def compute_learning_curves(self, sample_count: int) -> FloatArray:
        curves = self.iterate_moments(sample_count)
        samples, msd, _ = self._diffuse_particles(curves[MSD], record_means=False)
        # Interpolate the correction between iterations, and let it decay after the last one.
        log_ratios = np.log((msd + TINY) / (curves[MSD, samples] + TINY))
        samples, log_ratios = np.append(samples, 1.25 * samples[-1] + 1), np.append(log_ratios, 0)
        return curves * np.exp(np.interp(np.arange(sample_count), samples, log_ratios))

    def compute_mean_weights(self, sample_count: int) -> Array:
        means = np.empty((1, self.state.shape[1], sample_count))
        msd = self.iterate_moments(sample_count, means)[MSD]
        weights = means[:, self.tap_columns]
        samples, _, particle_means = self._diffuse_particles(msd, record_means=True)
        transient = np.arange(samples[-1] + 1)
        for row, values in zip(weights[0], particle_means.T, strict=True):
            row[transient] = np.interp(transient, samples, values)
        return weights

    def _diffuse_particles(
        self, recursion_msd: FloatArray, *, record_means: bool
    ) -> tuple[Array, FloatArray, FloatArray]:
        """Iterate until the particles reach the steady state of ``recursion_msd``, or its end.

        Returns the sample index of each iteration, its MSD and, if recorded, its mean weights.
        """
        scenario, rng = self.problem.scenario, np.random.default_rng(0)
        particle_count = max(MIN_PARTICLE_COUNT, TOTAL_PARTICLE_TAPS // scenario.taps)
        systems = np.array(self.problem.draw_responses(rng, particle_count)[:, 0], float, order="C")
        weights, normals = np.zeros_like(systems), np.empty_like(systems)
        diffusion = self._build_diffusion_parameters()
        arguments = self.parameters, diffusion, systems, weights, normals
        move_particles = _move_particles.bind(*arguments, **self.bindings)

        steady_msd = STEADY_STATE_RATIO * recursion_msd[-1]
        steady_msd = max(steady_msd, MIN_RELATIVE_MSD * diffusion.initial_msd)
        convergence_time = int(np.argmax(recursion_msd <= steady_msd))
        last_sample = min(MAX_TRANSIENT_RATIO * convergence_time, len(recursion_msd) - 1)
        samples, msd, means = np.arange(0, last_sample + 1, int(diffusion.time_step)), [], []
        for sample in samples:
            if record_means:
                means.append(weights.mean(axis=0))
            rng.standard_normal(out=normals)
            msd.append(move_particles(*arguments))
            if sample >= convergence_time and msd[-1] <= steady_msd:
                break
        return samples[: len(msd)], np.array(msd), np.array(means)

    def _build_diffusion_parameters(self) -> DiffusionParameters:
        problem, step, power = self.problem, self.step, float(self.problem.autocorrelation[0])
        initial_msd = problem.system_energy or 1.0
        log_emse = MIN_LOG_EMSE + np.arange(TABLE_LENGTH) / TABLE_POINTS_PER_LOG
        moments = np.empty((TABLE_LENGTH, MOMENT_COUNT))
        arguments = problem.loss.parameters, power * initial_msd * np.exp(log_emse), moments
        _tabulate_score_moments.bind(*arguments, **problem.loss.bindings)(*arguments)
        moments[:, SCORE_POWER] /= power

        scaled_step, tilts = step.size * power, np.array([[0.0, 1.0, 1.0]])
        if step.is_normalized:
            gain_sum = 1.0 if self.parameters.has_unit_gain_sum else self._compute_gain_sum()
            nodes = RELATIVE_TILTS / (gain_sum + step.eps / power)
            weights = LOG_TILT_SPACING * nodes * np.exp(-nodes * step.eps / power)
            # The nodes below the first form a geometric series, which one node at zero replaces.
            tail = [0.0, LOG_TILT_SPACING * nodes[0] / math.expm1(LOG_TILT_SPACING), 0.0]
            scaled_step = step.size
            tilts = np.vstack([tail, np.column_stack([nodes, weights, weights * nodes])])
        time_step = float(max(1, int(MAX_RATE_PER_ITERATION / self._estimate_max_rate())))
        return DiffusionParameters(step.size, scaled_step, time_step, tilts, moments, initial_msd)

    def _estimate_max_rate(self) -> float:
        """The convergence rate per sample of the fastest weight, in the recursion's last state."""
        deviation = math.sqrt(self.state[VARIANCE].min() + TINY)
        penalty_slope = abs(self._compute_shrinkage(deviation)) / deviation
        rate = self.problem.loss.initial_gain * self.coefficients[RATE].max() + penalty_slope
        return max(rate, MAX_RATE_PER_ITERATION / self.problem.scenario.samples)


@kernel
def _tabulate_score_moments(loss: LossParameters, emse: FloatArray, moments: FloatArray) -> None:
    """Fill a row of ``moments`` for each value of ``emse``."""
    statistics, rules = np.zeros(STATISTIC_COUNT), np.empty((2, 2, MAX_NODE_COUNT))
    for index in range(len(emse)):
        statistics[XX] = emse[index]
        compute_score_moments(moments[index], loss, statistics, rules)


@kernel
def _move_particles(
    parameters: TapParameters,
    diffusion: DiffusionParameters,
    systems: FloatArray,
    weights: FloatArray,
    normals: FloatArray,
) -> float:
    """Apply one Euler-Maruyama iteration to each row of ``weights``; return the MSD before it."""
    particle_count, taps = weights.shape
    gains, errors, scratch = np.empty(taps), np.empty(taps), np.empty(taps)
    drift, variance = np.empty(taps), np.empty(taps)
    squared_deviation = 0.0
    for particle in range(particle_count):
        weight, normal = weights[particle], normals[particle]
        peak = norm1 = gain_sum = 0.0
        for tap in range(taps):
            errors[tap] = systems[particle, tap] - weight[tap]
            squared_deviation += errors[tap] ** 2
            peak, norm1 = max(peak, abs(weight[tap])), norm1 + abs(weight[tap])
        statistics = WeightStatistics(parameters.taps, 0.0, peak, norm1, 0.0)
        for tap in range(taps):
            gains[tap] = gain(parameters.settings, (), (statistics,), weight[tap], 1.0)
            gain_sum += gains[tap]
        for tap in range(taps * parameters.has_unit_gain_sum):
            gains[tap] /= gain_sum
        excess = _compute_update_moments(diffusion, gains, errors, drift, variance, scratch)

        # Sample diag(variance) + excess drift driftᵀ, by rescaling the noise along the drift.
        squared_norm = projection = TINY
        for tap in range(taps):
            scratch[tap] = math.sqrt(variance[tap] + TINY)
            squared_norm += (drift[tap] / scratch[tap]) ** 2
            projection += normal[tap] * drift[tap] / scratch[tap]
        rescaling = math.sqrt(max(1 + excess * squared_norm, 0.0)) - 1
        noise_scale = math.sqrt(diffusion.time_step)
        drift_scale = diffusion.time_step + noise_scale * rescaling * projection / squared_norm
        inputs = statistics, None, UpdateStatistics(0.0, diffusion.step, 0.0)
        for tap in range(taps):
            shrinkage = -penalize(parameters.settings, (), inputs, weight[tap], 0.0)
            update = drift_scale * drift[tap] + noise_scale * scratch[tap] * normal[tap]
            weight[tap] += diffusion.scaled_step * update - diffusion.time_step * shrinkage
    return squared_deviation / particle_count


def _compute_update_moments(
    diffusion: DiffusionParameters,
    gains: FloatArray,
    errors: FloatArray,
    drift: FloatArray,
    variance: FloatArray,
    tilted_gains: FloatArray,
) -> float:
    """The update's moments per unit step, given a particle's ``gains`` and weight ``errors``.

    Fills the mean ``drift`` and the diagonal ``variance``, and returns the coefficient of
    ``drift driftᵀ`` in the covariance.
    """
    for tap in range(len(gains)):
        drift[tap] = variance[tap] = 0.0
    mean_projection = mean_square_projection = 0.0  # of the update, on the weight error
    for node in range(len(diffusion.tilts)):
        determinant, emse, weighted_emse = 1.0, 0.0, 0.0
        for tap in range(len(gains)):
            precision = 1 + 2 * diffusion.tilts[node, 0] * gains[tap]
            input_variance = 1 / precision
            tilted_gains[tap] = gains[tap] * input_variance
            determinant *= precision
            emse += errors[tap] ** 2 * input_variance
            weighted_emse += errors[tap] ** 2 * tilted_gains[tap]
        slope, power, curvature = _interpolate_score_moments(diffusion, emse)
        inverse_weight = diffusion.tilts[node, 1] / math.sqrt(determinant)
        inverse_square_weight = diffusion.tilts[node, 2] / math.sqrt(determinant)
        for tap in range(len(gains)):
            drift[tap] += inverse_weight * slope * tilted_gains[tap] * errors[tap]
            variance[tap] += inverse_square_weight * power * tilted_gains[tap] * gains[tap]
        mean_projection += inverse_weight * slope * weighted_emse
        mean_square_projection += inverse_square_weight * curvature * weighted_emse**2
    return mean_square_projection / (mean_projection**2 + TINY) - 1


def _interpolate_score_moments(
    diffusion: DiffusionParameters, emse: float
) -> tuple[float, float, float]:
    """The score's mean slope, power and curvature at ``emse``."""
    position = (math.log(emse / diffusion.initial_msd + TINY) - MIN_LOG_EMSE) * TABLE_POINTS_PER_LOG
    position = min(position, TABLE_LENGTH - 1.001) if position > 0 else 0.0  # NaN gives 0
    index, table = int(position), diffusion.moments
    upper, lower = position - index, 1 - (position - index)
    return (
        lower * table[index, SCORE_SLOPE] + upper * table[index + 1, SCORE_SLOPE],
        lower * table[index, SCORE_POWER] + upper * table[index + 1, SCORE_POWER],
        lower * table[index, SCORE_CURVATURE] + upper * table[index + 1, SCORE_CURVATURE],
    )
