"""Bounded forgetting and regularisation for the least-squares engines.

Both engines decompose the regressor into uncorrelated backward prediction errors, and keep the
exponentially weighted energy E of each. Noise of variance σ² gives the weight along that direction
a variance of about σ² / E. Where the input stops exciting a direction, E decays without bound, and
the next few samples that excite it replace the weight with noise (covariance windup).

The scale that matters is the ridge ``δ = σ² / (variance of a weight)`` of the maximum a posteriori
estimate: at E = δ the weight's error is as large as the weight. So forgetting stops at a small
multiple of δ, and at a large multiple where the excitation has dropped. That moves no weight, and
well-excited input runs the textbook recursion.
"""

from typing import Any

import numpy as np

from tapwise.ops import Array, ratio

# In units of δ. The misalignment at a floor of c δ is about 1 / (2 c).
ENERGY_FLOOR = 4.0  # -9 dB: below it the textbook recursion has no useful estimate
UNEXCITED_ENERGY_FLOOR = 4000.0  # -39 dB
MAX_FORGOTTEN_RATIO = 100.0  # to the energy added; so a drop of 20 dB counts as unexcited

INITIAL_RELATIVE_NOISE = 1e-3  # of the power of d, assumed until the noise can be measured
# The least noise that is assumed, by the bits of a real number: 1e5 times the rounding noise.
MIN_RELATIVE_NOISE_BY_BITS = {32: 1e-9, 64: 1e-26}
# A path change raises the error but not the noise, so the noise estimate rises no faster than the
# error then decays; but it is never below this fraction of the error.
MIN_NOISE_TO_ERROR_RATIO = 1e-4

NOISE_STATISTICS = np.dtype(
    [
        ("sample_count", float),
        ("target_energy", float),  # over those samples
        ("interval_count", float),  # samples since the last `update_noise_variance`
        ("residual_energy", float),  # over those: a priori times a posteriori errors
        ("noise_variance", float),
    ]
)


def create_noise_statistics() -> Array:
    return np.zeros(1, NOISE_STATISTICS).view(float)


def accumulate_noise_statistics(statistics: Any, target_power: float, residual: float) -> None:
    statistics.sample_count += 1
    statistics.target_energy += target_power
    statistics.interval_count += 1
    statistics.residual_energy += residual


def update_noise_variance(statistics: Any, forgetting: float, is_starting: bool) -> None:
    """Update the noise variance, a slowly rising minimum of each interval's residual power."""
    power = ratio(statistics.residual_energy, statistics.interval_count)
    if power > 0:  # digital silence does not predict the noise that follows it
        decay = forgetting ** (2 * statistics.interval_count)
        limit = statistics.noise_variance / max(decay, MIN_NOISE_TO_ERROR_RATIO)
        limit = max(limit, MIN_NOISE_TO_ERROR_RATIO * power)
        statistics.noise_variance = power if is_starting else min(power, limit)
    statistics.interval_count = statistics.residual_energy = 0.0


def estimate_ridge(statistics: Any, regressor_energy: float, min_relative_noise: float) -> float:
    """Return δ, given the regressor's energy summed over ``statistics.sample_count`` samples.

    The variance of a weight is estimated as the energy of d over that of the regressor. Sums over
    the whole stream are dominated by its loud parts, so a pause does not change the estimate.
    """
    count, relative_noise = statistics.sample_count, INITIAL_RELATIVE_NOISE
    if statistics.target_energy > 0:
        relative_noise = min(statistics.noise_variance * count / statistics.target_energy, 1.0)
    return max(relative_noise, min_relative_noise) * ratio(regressor_energy, count)


def compute_energy_floor(energy: float, added_energy: float, loss: float, ridge: float) -> float:
    """Return the floor of `energy` in the next interval, which forgets the fraction `loss`.

    `added_energy` is what the input added in the last interval.
    """
    if added_energy == 0:
        return energy
    is_unexcited = MAX_FORGOTTEN_RATIO * added_energy < loss * energy
    return (UNEXCITED_ENERGY_FLOOR if is_unexcited else ENERGY_FLOOR) * ridge
