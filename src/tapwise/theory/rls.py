"""The learning curve and tracking error of exponentially weighted RLS.

RLS is ridge regression on past samples with the weights ``a = forgetting^age``. Leaving one sample
out at a time replaces its random correlation matrix by the deterministic ``κ R + ridge I``, with

    κ = sum(b),    b = a / (1 + a m),    m = tr(R (κ R + ridge I)⁻¹).

For a memory much longer than the filter this gives the textbook EMSE,
``noise taps (1 - forgetting) / (1 + forgetting) + tr(R Q) / (1 - forgetting²)``; unlike that
formula, it also holds for short memories and in the transient.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import brentq

from tapwise.algorithms.least_squares import ExponentialLeastSquares, LatticeLeastSquares
from tapwise.ops import Array
from tapwise.theory.expectations import TINY
from tapwise.theory.problem import ScenarioStatistics, require_default_settings
from tapwise.theory.results import FloatArray, require_assumption

# Without eps, the filter stops forgetting at 4 times its ridge; the margin allows for fluctuation.
MIN_ENERGY_TO_RIDGE_RATIO = 8.0
MIN_MEMORY_PER_WEIGHT, MIN_MEMORY = 2, 16
MAX_AGE_IN_MEMORIES, MAX_AGE_BINS = 40, 1024  # older samples weigh less than the rounding error
GRID_RATIO = 1.02  # between the sample indices at which a curve is evaluated
STARTUP_RELATIVE_RIDGE = 1e-3  # of the regressor's energy, in a filter without eps


class RlsErrors(NamedTuple):
    msd: float
    emse: float
    ridge_ratio: float  # ridge / κ: a mode of power λ keeps the bias ratio / (λ + ratio)


@dataclass
class RlsModel:
    """The errors of ``algorithm`` after any number of samples."""

    algorithm: ExponentialLeastSquares
    problem: ScenarioStatistics

    def __post_init__(self) -> None:
        problem, algorithm = self.problem, self.algorithm
        require_default_settings(algorithm, "forgetting", "eps")
        problem.require_modelled_system()
        problem.require_full_model()
        require_assumption(
            problem.row_count == 1 or all(problem.power_fractions),
            "the widely linear regressor of a real or purely imaginary input is singular",
        )
        self.noise_power = problem.noise_power
        self.powers, self.energies, self.process_noise = problem.augmented_modes
        self.forgetting = algorithm.get_forgetting(len(self.powers))
        self.memory = 1 / (1 - self.forgetting) if self.forgetting < 1 else math.inf
        min_memory = compute_min_memory(problem)
        require_assumption(
            self.memory >= min_memory * (1 - 1e-9),
            f"forgetting={self.forgetting:g} gives a memory of only {self.memory:.3g} samples",
            f"use a forgetting factor of at least {1 - 1 / min_memory:.6g}, or tw.simulate",
        )
        # The lag error has the input's spectrum, so in each mode's band its power density, relative
        # to white noise of the same power, is that of the input. The finite window leaks about
        # 1 / taps of it over all bands, a fraction that simulations at 2 to 32 taps support.
        densities = np.tile(problem.eigenvalues / problem.autocorrelation[0], problem.row_count)
        self.lag_densities = densities + (1 - densities) / problem.scenario.taps
        if algorithm.eps is None:
            self._require_unbounded_forgetting()

    @property
    def assumptions(self) -> tuple[str, ...]:
        return ("The inverse correlation matrix is close to its deterministic equivalent.",)

    @property
    def caveats(self) -> tuple[str, ...]:
        problem = self.problem
        max_time = max(MIN_MEMORY / 2, 2 * problem.scenario.taps)
        if problem.is_tracking and problem.compute_correlation_time() > max_time:
            return (
                "The input stays correlated beyond the filter, so the lag error is within 2 dB.",
            )
        return ()

    def _require_unbounded_forgetting(self) -> None:
        """Without ``eps``, forgetting stops near the noise power over the variance of a weight."""
        problem = self.problem
        target_power = self.powers @ self.energies + self.noise_power
        ridge = float(self.noise_power / (target_power + TINY) * self.powers.sum())
        first_row = (
            np.eye(1, problem.scenario.taps)[0]
            if problem.eigenvectors is None
            else problem.eigenvectors[0]
        )
        inverse_diagonals = (1 / self.powers).reshape(problem.row_count, -1) @ first_row**2
        require_assumption(
            self.memory / inverse_diagonals.max() > MIN_ENERGY_TO_RIDGE_RATIO * ridge,
            "the input's prediction error is so weak that a filter without eps limits its "
            "forgetting",
            "give eps, or use tw.simulate",
        )

    def _compute_ridge(self, sample_count: int) -> float:
        """The ridge after ``sample_count`` updates. Without ``eps`` it ends with the start-up."""
        if self.algorithm.eps:
            return max(self.algorithm.eps * self.forgetting**sample_count, TINY)
        # Once the data determine the weights, the filter removes the ridge of one tap per sample.
        fraction = min(max(2 - (sample_count - 2) / len(self.powers), 0.0), 1.0)
        return max(STARTUP_RELATIVE_RIDGE * self.powers.sum() * math.sqrt(fraction), TINY)

    def compute_learning_curves(self, sample_count: int) -> FloatArray:
        """The MSD and EMSE before each of ``sample_count`` updates."""
        return self._interpolate_errors(sample_count)[:2]

    def compute_steady_state(self) -> FloatArray:
        """The MSD and EMSE once the initial ridge has decayed."""
        if self.forgetting < 1:
            return np.array(self._compute_errors(round(1000 * self.memory))[:2])
        require_assumption(
            not self.process_noise.any(),
            "with forgetting=1 the error in tracking a drifting system grows without bound",
            "use a forgetting factor below 1",
        )
        return np.zeros(2)

    def compute_mean_weights(self, sample_count: int) -> Array:
        """The mean weights before each update, shaped ``(rows, taps, samples)``."""
        ridge_ratios = self._interpolate_errors(sample_count)[2]
        powers, system = self.powers[:, None], self.problem.augmented_systems[0, :, None]
        modes = system * (powers / (powers + ridge_ratios))
        modes[:, 0] = 0
        return self.problem.convert_modes_to_weights(modes)

    def _interpolate_errors(self, sample_count: int) -> FloatArray:
        """The fields of `RlsErrors` at every sample, from their logarithms on a geometric grid."""
        require_assumption(
            not isinstance(self.algorithm, LatticeLeastSquares),
            "the start-up of a lattice is not modelled",
            "use steady_state, or tw.rls",
        )
        point_count = 2 + math.ceil(math.log(sample_count, GRID_RATIO))
        grid = np.unique(np.geomspace(1, sample_count, point_count).round()).astype(int)
        initial = RlsErrors(self.energies.sum(), float(self.powers @ self.energies), 1.0)
        values = np.log(np.array([initial, *map(self._compute_errors, grid.tolist())]) + TINY)
        return np.exp([np.interp(np.arange(sample_count), [0, *grid], row) for row in values.T])

    def _compute_errors(self, sample_count: int) -> RlsErrors:
        """The errors after ``sample_count`` updates."""
        powers, process_noise = self.powers, self.process_noise
        ridge = self._compute_ridge(sample_count)
        max_age = math.ceil(min(sample_count, MAX_AGE_IN_MEMORIES * self.memory))
        bin_count = min(max_age, MAX_AGE_BINS)
        bin_width = max_age / bin_count
        sample_weights = self.forgetting ** (bin_width * (np.arange(bin_count) + 0.5) - 0.5)

        def compute_relative_weights(log_kappa: float) -> FloatArray:
            """b / κ for each age."""
            kappa = math.exp(log_kappa)
            degrees_of_freedom = (powers / (powers + ridge / kappa)).sum()
            return sample_weights / (kappa + sample_weights * degrees_of_freedom)

        log_kappa = brentq(
            lambda value: bin_width * compute_relative_weights(value).sum() - 1,
            math.log(ridge / powers.sum()) - 10 if ridge < powers.sum() else -10,
            math.log(2 * max_age),
        )
        weights, ratio = compute_relative_weights(log_kappa), ridge / math.exp(log_kappa)
        learned = powers / (powers + ratio)  # the fraction of each mode that the data determines

        # A system increment is missed by the ridge, and by the samples that are older than it.
        older = bin_width * weights[::-1].cumsum()[::-1] - (bin_width - 1) / 2 * weights
        lag = max_age * (1 - learned) ** 2 + 2 * learned * (1 - learned) * bin_width * older.sum()
        lag += learned**2 * bin_width * (older @ older)
        bias, lag = (1 - learned) ** 2 * self.energies, lag * process_noise
        # A sample's leave-one-out error power is the MSE, plus an excess that depends on its age.
        drift_powers = powers * process_noise
        increments = drift_powers @ (2 * learned - 1) - 2 * (drift_powers @ learned) * older
        excess = bin_width * increments.cumsum() - (bin_width - 1) / 2 * increments
        squared_weights, sensitivities = bin_width * weights**2, learned / (powers + ratio)
        lag_power = max(squared_weights @ (powers @ lag + excess), 0.0)
        white_power = squared_weights.sum() * (self.noise_power + powers @ bias)
        loop_gain = squared_weights.sum() * (powers @ sensitivities)
        driving_powers = white_power + lag_power * self.lag_densities
        deviations = bias + lag + sensitivities * driving_powers / max(1 - loop_gain, 1e-12)
        return RlsErrors(deviations.sum(), powers @ deviations, ratio)


def compute_min_memory(problem: ScenarioStatistics) -> float:
    """The shortest memory ``1 / (1 - forgetting)`` at which a delay line matches the model."""
    return max(MIN_MEMORY, MIN_MEMORY_PER_WEIGHT * problem.row_count * problem.scenario.taps)
