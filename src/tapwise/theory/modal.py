"""The moment recursion of filters with uniform gains and no penalty: real, complex, widely linear.

In the eigenvectors of the input's autocorrelation matrix, the weight error separates into modes
that only the error signal couples. A mode is a real vector z: one coordinate for a real filter, the
two parts of h for a complex one, and those of g too if it is widely linear. With r[k] the mode's
independent real inputs, it adds ``sum(r[k] * G[k] @ z)`` to the error, and is updated by
``-step * sum(r[k] * G[k].T @ score)``. Its state is the upper triangle of ``E[z zᵀ]``, then E[z].
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tapwise.jit import kernel
from tapwise.ops import Array
from tapwise.theory.expectations import (
    MAX_NODE_COUNT,
    MOMENT_COUNT,
    SCORE_SLOPE,
    STATISTIC_COUNT,
    SUM_MEAN,
    TINY,
    XX,
    XY,
    YY,
    LossParameters,
    compute_score_moments,
    unpack_moments,
    update_sum_moments,
)
from tapwise.theory.recursion import (
    ADDITIVE_NOISE,
    COARSE_REFRESH_TOLERANCE,
    COEFFICIENT_COUNT,
    EMSE,
    ERROR_WEIGHT,
    FINE_REFRESH_TOLERANCE,
    FIXED_POINT_RELAXATION,
    INPUT_POWER,
    MSD,
    MULTIPLICATIVE_NOISE,
    NO_MEANS,
    RATE,
    MomentRecursion,
    build_step_parameters,
    choose_refresh_interval,
    extrapolate_to_midpoint,
    has_converged,
    has_diverged,
    step_coefficients_kernel,
)
from tapwise.theory.results import ErrorMoments, FloatArray, require_assumption

IMAGINARY_UNIT = np.array([[0.0, -1.0], [1.0, 0.0]])
DEVIATION = 3  # the row of `ModeOperators.output` after XX, XY and YY


class ModeOperators(NamedTuple):
    """Linear maps: the first three from the score moments, the last from a mode's state."""

    drift: FloatArray  # (state, state, moments): the mean update
    multiplicative_noise: FloatArray  # (state, state, moments): gradient noise from the mode itself
    additive_noise: FloatArray  # (state, moments): gradient noise from other modes and the noise
    output: FloatArray  # (4, state): the error's xx, xy and yy; the squared deviation


@lru_cache(maxsize=64)
def build_mode_operators(
    power_fractions: tuple[float, ...], row_count: int, adapted_row_count: int
) -> ModeOperators:
    """The operators for a weight error of ``row_count`` rows, of which the first ones adapt."""
    mixing = _build_mixing_matrices(power_fractions, row_count)
    dimension = mixing.shape[-1]
    adapted = mixing * (np.arange(dimension) < adapted_row_count * len(power_fractions))
    slope, power, curvature = unpack_moments(np.eye(MOMENT_COUNT))

    upper = np.triu_indices(dimension)
    pair_count = len(upper[0])
    basis = np.zeros((pair_count, dimension, dimension))  # of the symmetric matrices
    basis[range(pair_count), *upper] = basis[range(pair_count), *upper[::-1]] = 1

    mean_drift = np.einsum("kpa,mpq,kqb->abm", adapted, slope, mixing)
    one_sided_drift = np.einsum("abm,sbc->acsm", mean_drift, basis)
    error_covariance = np.einsum("kpa,sab,lqb->klpqs", mixing, basis, mixing)
    score_covariance = np.einsum("mpqrt,klrts->klpqsm", curvature, error_covariance)

    size, pairs = pair_count + dimension, slice(pair_count)
    drift, multiplicative = np.zeros((2, size, size, MOMENT_COUNT))
    additive, output = np.zeros((size, MOMENT_COUNT)), np.zeros((4, size))
    drift[pairs, pairs] = -(one_sided_drift + one_sided_drift.swapaxes(0, 1))[upper]
    drift[pair_count:, pair_count:] = -mean_drift
    own_noise = np.einsum("kpa,klpqsm,lqb->absm", adapted, score_covariance, adapted)
    multiplicative[pairs, pairs] = own_noise[upper]
    additive[pairs] = np.einsum("kpa,mpq,kqb->abm", adapted, power, adapted)[upper]
    output[:DEVIATION, pairs] = np.trace(error_covariance)[np.triu_indices(2)]
    output[DEVIATION, pairs] = np.einsum("saa->s", basis)
    return ModeOperators(drift, multiplicative, additive, output)


def _build_mixing_matrices(power_fractions: tuple[float, ...], row_count: int) -> FloatArray:
    """The matrices G[k]. A real error is represented as a complex one with no imaginary part."""
    if len(power_fractions) == 1:
        return np.array([[[1.0], [0.0]]])
    real, imaginary = [np.eye(2), np.eye(2)], [IMAGINARY_UNIT, -IMAGINARY_UNIT]
    blocks = np.array([np.hstack(real[:row_count]), np.hstack(imaginary[:row_count])])
    return np.sqrt(power_fractions)[:, None, None] * blocks


@dataclass
class ModalModel(MomentRecursion):
    """The first and second moments of the weight error, in each eigenvector of the input."""

    def __post_init__(self) -> None:
        problem = self.problem
        if problem.is_tracking:  # otherwise the unmodelled row's deviation grows without bound
            problem.require_full_model()
        row_count = 2 if problem.is_undermodelled else problem.row_count
        self.operators = build_mode_operators(problem.power_fractions, row_count, problem.row_count)
        self.system = self._project_system(row_count)
        rows, columns = self.upper = np.triu_indices(self.system.shape[1])
        products = self.system[:, rows] * self.system[:, columns]
        state = np.vstack([products.mean(axis=0), self.system.mean(axis=0)])
        self.state = np.ascontiguousarray(state)
        self.process_noise = np.zeros_like(self.state)
        self.process_noise[np.flatnonzero(rows == columns)] = self._split_process_noise(row_count)
        self.statistics, self.moments = np.zeros(STATISTIC_COUNT), np.empty(MOMENT_COUNT)

        self.coefficients = np.ones((COEFFICIENT_COUNT, problem.scenario.taps))
        self.coefficients[INPUT_POWER] = problem.eigenvalues
        step_coefficients_kernel(self.coefficients, build_step_parameters(problem))
        self.correlation_time = 0.0
        if problem.is_normalized and not problem.is_undermodelled:
            self.correlation_time = self._compute_energy_correlation_time()
            self.coefficients[INPUT_POWER] = self._compute_emse_weights()

    @property
    def assumptions(self) -> tuple[str, ...]:
        return ("The input's modes are independent, and coupled only through the error.",)

    def _project_system(self, row_count: int) -> FloatArray:
        """The system in the input's eigenvectors: ``(draws, coordinates, modes)``."""
        responses, vectors = self.problem.responses[:, :row_count], self.problem.eigenvectors
        draw_count, system_rows, taps = responses.shape
        parts = np.zeros((draw_count, row_count, len(self.problem.power_fractions), taps))
        parts[:, :system_rows, 0] = responses.real
        parts[:, :system_rows, 1:] = responses.imag[:, :, None]
        flat = parts.reshape(-1, taps)
        return (flat if vectors is None else flat @ vectors).reshape(draw_count, -1, taps)

    def _split_process_noise(self, row_count: int) -> FloatArray:
        """The variance of the system's increment: ``(coordinates, modes)``."""
        problem = self.problem
        fractions = [0.5, 0.5] if problem.scenario.system.is_complex else [1.0, 0.0]
        column = np.array(fractions[: len(problem.power_fractions)])[:, None]
        return np.kron(problem.process_noise[:row_count], column)

    def _compute_energy_correlation_time(self) -> float:
        """The correlation time of the regressor's energy, in samples."""
        powers = self.problem.eigenvalues
        variance_ratio = powers.sum() ** 2 / (powers @ powers)
        return max(float(variance_ratio * self.problem.compute_correlation_time() - 1) / 2, 0.0)

    def _compute_emse_weights(self) -> FloatArray:
        """The weight of each mode's squared error in the EMSE of a normalised filter.

        A mode that adapts faster than the regressor's energy changes has its smallest error when
        that energy is high, so it contributes less than the independence assumption predicts.
        """
        power, rate, additive_noise = self.coefficients[[INPUT_POWER, RATE, ADDITIVE_NOISE]]
        relative_rate = rate * (2 - self.problem.step) * self.correlation_time
        return (power + relative_rate * rate**2 / additive_noise) / (1 + relative_rate)

    def compute_learning_curves(self, sample_count: int) -> FloatArray:
        output = self.operators.output
        initial_emse = (output[XX] + output[YY]) @ self.state @ self.problem.eigenvalues
        curves = self.iterate_moments(sample_count)
        # The initial weights are independent of the input, so the EMSE weights apply gradually.
        if (time_constant := self.correlation_time) and initial_emse:
            decay = np.exp(-np.arange(min(sample_count, 20 * time_constant)) / time_constant)
            curves[EMSE, : len(decay)] *= 1 + (initial_emse / curves[EMSE, 0] - 1) * decay
        return curves

    def _run_kernel(self, curves: FloatArray, means: FloatArray, accelerated: bool) -> int:
        coefficients, process_noise, loss = self.coefficients, self.process_noise, self.problem.loss
        if accelerated:  # equal rates for all modes, which leaves the fixed point unchanged
            coefficients, process_noise = coefficients.copy(), process_noise / coefficients[RATE]
            coefficients[[RATE, ADDITIVE_NOISE, MULTIPLICATIVE_NOISE]] /= coefficients[RATE]
        model = loss.parameters, self.operators, coefficients, process_noise
        arguments = (*model, self.state, self.statistics, self.moments, curves, means, accelerated)
        return _iterate_modes.bind(*arguments, **loss.bindings)(*arguments)

    def compute_small_step_limit(self) -> FloatArray:
        """The steady-state MSD and EMSE to first order in the step, where the error is noise."""
        self.problem.require_full_model()
        self.state[:] = self.statistics[:] = 0
        update_sum_moments(self.problem.loss.parameters, self.statistics, to_fixed_point=True)
        self._run_kernel(np.empty((2, 1)), NO_MEANS, accelerated=False)
        pairs = slice(len(self.upper[0]))
        drift = (self.operators.drift @ self.moments)[pairs, pairs]
        noise = (self.operators.additive_noise @ self.moments)[pairs]
        require_assumption(
            self.moments[SCORE_SLOPE] > 0, "the score's mean slope is not positive at zero EMSE"
        )
        sources = np.outer(noise, self.coefficients[ADDITIVE_NOISE]) + self.process_noise[pairs]
        state = np.linalg.lstsq(drift, -sources / self.coefficients[RATE])[0]
        xx, _, yy, deviations = self.operators.output[:, pairs] @ state
        return np.array([deviations.sum(), (xx + yy) @ self.coefficients[INPUT_POWER]])

    def compute_mean_weights(self, sample_count: int) -> Array:
        mean_errors = np.empty((*self.system.shape[1:], sample_count))
        self.iterate_moments(sample_count, mean_errors)
        weights: Array = self.system[0, ..., None] - mean_errors
        if self.problem.eigenvectors is not None:
            weights = self.problem.eigenvectors @ weights
        if self.problem.is_complex:
            weights = weights[::2] + 1j * weights[1::2]
        return weights[: self.problem.row_count]

    def compute_error_moments(self) -> ErrorMoments:
        """The second moments of the current weight error, with its rows concatenated."""
        problem, (dimension, taps) = self.problem, self.system.shape[1:]
        mean, covariance = self.state[-dimension:], np.empty((dimension, dimension, taps))
        covariance[self.upper] = covariance[self.upper[::-1]] = self.state[:-dimension]
        covariance -= mean[:, None] * mean
        vectors = np.eye(taps) if problem.eigenvectors is None else problem.eigenvectors
        to_complex = np.kron(np.eye(dimension // 2), [1, 1j]) if problem.is_complex else np.eye(1)
        to_complex = to_complex[: problem.row_count]
        mean_error = (to_complex @ mean @ vectors.T).ravel()

        def compute_moment(right_map: Array, right_mean: Array) -> Array:
            by_mode = np.einsum("ra,abm,sb->rsm", to_complex, covariance, right_map)
            by_tap = (vectors * by_mode[:, :, None]) @ vectors.T
            central = by_tap.swapaxes(1, 2).reshape(len(mean_error), -1)
            return central + np.outer(mean_error, right_mean)

        hermitian = compute_moment(to_complex.conj(), mean_error.conj())
        return ErrorMoments(hermitian, compute_moment(to_complex, mean_error))


@kernel
def _iterate_modes(
    loss: LossParameters,
    operators: ModeOperators,
    coefficients: FloatArray,
    process_noise: FloatArray,
    state: FloatArray,
    statistics: FloatArray,
    moments: FloatArray,
    curves: FloatArray,
    means: FloatArray,
    accelerated: bool,
) -> int:
    """Advance ``state``, ``statistics`` and ``moments``; see `MomentRecursion._run_kernel`."""
    size = len(state)
    matrices, next_state = np.empty((3, size, size)), np.empty(state.shape)
    previous, midpoint = np.zeros(STATISTIC_COUNT), np.empty(STATISTIC_COUNT)
    rules = np.empty((2, 2, MAX_NODE_COUNT))
    tolerance = FINE_REFRESH_TOLERANCE if loss.is_cubic else COARSE_REFRESH_TOLERANCE
    interval, next_refresh, time_step = 0, 0, 1.0
    for sample in range(curves.shape[1]):
        _record_errors(operators.output, coefficients, state, statistics, curves, sample)
        for row in range(len(means)):
            for mode in range(state.shape[1]):
                means[row, mode, sample] = state[size - len(means) + row, mode]
        if has_diverged(curves, sample):
            return sample + 1
        if sample == next_refresh:
            if len(means) == 0 and has_converged(curves, sample, interval):
                return sample + 1
            change = _compute_relative_change(loss, statistics, previous)
            interval = choose_refresh_interval(interval, change, tolerance, accelerated)
            next_refresh += interval
            for i in range(STATISTIC_COUNT):
                midpoint[i] = extrapolate_to_midpoint(statistics[i], previous[i], interval)
            compute_score_moments(moments, loss, midpoint, rules)
            if accelerated:
                slope_trace = abs(moments[SCORE_SLOPE]) + abs(moments[SCORE_SLOPE + 3])
                time_step = FIXED_POINT_RELAXATION / (slope_trace + TINY)
            _contract_operators(operators, moments, matrices, time_step)
        for i in range(STATISTIC_COUNT):
            previous[i] = statistics[i]
        if loss.forgetting > 0:
            update_sum_moments(loss, statistics, accelerated)
        _update_modes(matrices, coefficients, process_noise, time_step, state, next_state)
    return curves.shape[1]


def _record_errors(
    output: FloatArray,
    coefficients: FloatArray,
    state: FloatArray,
    statistics: FloatArray,
    curves: FloatArray,
    sample: int,
) -> None:
    """Write the error covariance to ``statistics``, and the MSD and EMSE to ``curves``."""
    msd = emse = xx = xy = yy = 0.0
    for row in range(len(state)):
        msd_sum = emse_sum = covariance_sum = 0.0
        for mode in range(state.shape[1]):
            msd_sum += state[row, mode]
            emse_sum += state[row, mode] * coefficients[INPUT_POWER, mode]
            covariance_sum += state[row, mode] * coefficients[ERROR_WEIGHT, mode]
        xx += output[XX, row] * covariance_sum
        xy += output[XY, row] * covariance_sum
        yy += output[YY, row] * covariance_sum
        emse += (output[XX, row] + output[YY, row]) * emse_sum
        msd += output[DEVIATION, row] * msd_sum
    statistics[XX], statistics[XY], statistics[YY] = xx, xy, yy
    curves[MSD, sample], curves[EMSE, sample] = msd, emse


def _compute_relative_change(
    loss: LossParameters, statistics: FloatArray, previous: FloatArray
) -> float:
    """The larger relative change: of the error covariance, or of the kurtosis loss's sum."""
    covariance_change = 0.0
    for index in range(SUM_MEAN):
        covariance_change += abs(statistics[index] - previous[index])
    power = statistics[XX] + statistics[YY] + loss.min_component_power + TINY
    sum_change = abs(statistics[SUM_MEAN] - previous[SUM_MEAN]) / (statistics[SUM_MEAN] + TINY)
    return max(covariance_change / power, sum_change)


def _contract_operators(
    operators: ModeOperators, moments: FloatArray, matrices: FloatArray, time_step: float
) -> None:
    """Fill ``matrices``: the drift, the multiplicative noise, and (as rows) the additive noise."""
    for row in range(matrices.shape[1]):
        for column in range(matrices.shape[1]):
            drift = multiplicative = additive = 0.0
            for i in range(MOMENT_COUNT):
                drift += operators.drift[row, column, i] * moments[i]
                multiplicative += operators.multiplicative_noise[row, column, i] * moments[i]
                additive += operators.additive_noise[column, i] * moments[i]
            matrices[0, row, column] = time_step * drift
            matrices[1, row, column] = time_step * multiplicative
            matrices[2, row, column] = time_step * additive


def _update_modes(
    matrices: FloatArray,
    coefficients: FloatArray,
    process_noise: FloatArray,
    time_step: float,
    state: FloatArray,
    next_state: FloatArray,
) -> None:
    """Apply one iteration to ``state``, using ``next_state`` as scratch memory."""
    size, mode_count = state.shape
    for row in range(size):
        additive = matrices[2, 0, row]
        for mode in range(mode_count):  # TINY keeps a decaying moment out of the denormal range
            increment = additive * coefficients[ADDITIVE_NOISE, mode] + TINY
            increment += time_step * process_noise[row, mode]
            next_state[row, mode] = state[row, mode] + increment
        for column in range(size):
            drift, multiplicative = matrices[0, row, column], matrices[1, row, column]
            if drift != 0 or multiplicative != 0:
                for mode in range(mode_count):
                    factor = drift * coefficients[RATE, mode]
                    factor += multiplicative * coefficients[MULTIPLICATIVE_NOISE, mode]
                    next_state[row, mode] += factor * state[column, mode]
    for row in range(size):
        for mode in range(mode_count):
            state[row, mode] = next_state[row, mode]
