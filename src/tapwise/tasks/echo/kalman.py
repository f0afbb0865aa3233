"""A partitioned-block frequency-domain Kalman filter of the echo path, and its prior.

The state covariance is diagonal. A weight's Kalman gain is its fraction of the innovation
variance, which includes the near-end power, so double talk slows adaptation with no detector.

The prior is estimated from the signals, so their units do not matter. Regressing the microphone
power on a partition's far-end power bounds the power gain of the whole path; the partition's
fraction of it comes partly from a model power-delay profile and partly from the weights.
"""

from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import FftPlan, allocate_aligned, compute_fft, compute_inverse_fft
from tapwise.dsp.spectrum_kernels import (
    clear_row,
    compute_mean_power,
    smooth_spectrum,
    update_path_gain,
)
from tapwise.jit.vectors import load, store, zero_like
from tapwise.ops import Array, Value, abs2, conj, maximum, minimum
from tapwise.tasks.echo.config import KalmanConfig, LoopConfig, PriorConfig

SILENCE_POWER = 1e-24  # 240 dB below full scale
_LANES = 16  # one cache line of float32
_MAX_POWER_GAIN = 1e20  # variances are stored in single precision


class KalmanFilter(NamedTuple):
    weights: Array  # one row per partition and far-end channel; planar, which needs no shuffles
    variances: Array  # one column per bin
    prior_variances: Array  # per row: the initial variance that the current state corresponds to
    residual_power: Array  # per bin: the residual echo power that the variances predict
    noise_power: Array  # per bin: the observation noise (near-end) power
    scratch: Array


class PathPrior(NamedTuple):
    """Statistics from which the prior variances follow, with one entry per filter row."""

    profile: Array  # the model power-delay profile, which sums to one
    weight_powers: Array  # mean squared magnitude of the main filter's weights
    far_powers: Array  # of the far-end frame that the row currently multiplies
    regression_sums: Array  # the two accumulators of `update_path_gain`


def create_kalman_filter(row_count: int, bin_count: int) -> KalmanFilter:
    return KalmanFilter(
        weights=allocate_aligned(row_count, 2 * bin_count, dtype=np.float32),
        variances=allocate_aligned(row_count, bin_count, dtype=np.float32),
        prior_variances=np.zeros(row_count),
        residual_power=allocate_aligned(bin_count, dtype=np.float32),
        noise_power=allocate_aligned(bin_count, dtype=np.float32),
        scratch=allocate_aligned(2, 2 * bin_count, dtype=np.float32),
    )


def create_path_prior(row_count: int) -> PathPrior:
    return PathPrior(*(np.zeros(shape) for shape in (*[row_count] * 3, (row_count, 2))))


def load_planar(row: Array, k: int) -> Value:
    """Return a vector of bins from a planar ``row``: real parts, then imaginary parts."""
    return load(row, k, _LANES) + 1j * load(row, len(row) // 2 + k, _LANES)


def store_planar(row: Array, k: int, value: Value) -> None:
    store(row, k, value.real)
    store(row, len(row) // 2 + k, value.imag)


def convert_to_planar(spectrum: Array, row: Array) -> None:
    for k in range(0, len(spectrum), _LANES):
        store_planar(row, k, load(spectrum, k, _LANES))


def compute_taps(plan: FftPlan, weights: Array, spectrum: Array, frame: Array) -> None:
    """Store in ``frame`` the impulse response of one row of ``weights``."""
    for k in range(0, len(spectrum), _LANES):
        store(spectrum, k, load_planar(weights, k))
    compute_inverse_fft(plan, spectrum, frame)


def predict_echo(kalman: KalmanFilter, far: Array, echo: Array, scratch: Array) -> None:
    """Write the ``echo`` spectrum for the ``far`` spectra, and update ``kalman.residual_power``."""
    for k in range(0, len(echo), _LANES):
        estimate = zero_like(load(echo, k, _LANES))
        residual_power = zero_like(estimate.real)
        for row in range(len(far)):
            spectrum = load_planar(far[row], k)
            estimate += load_planar(kalman.weights[row], k) * spectrum
            residual_power += load(kalman.variances[row], k, _LANES) * abs2(spectrum)
        store(echo, k, estimate)
        store(scratch, k, residual_power)
    smooth_spectrum(scratch, kalman.residual_power)


def update_weights(
    kalman: KalmanFilter, config: KalmanConfig, far: Array, error: Array, near_power: Array
) -> None:
    """Apply the Kalman measurement update for the ``error`` spectrum, then add process noise.

    ``near_power`` is this block's estimate of the observation noise power, and is never zero.
    """
    steps, reductions = kalman.scratch[0], kalman.scratch[1]
    for k in range(0, len(error), _LANES):
        noise = load(kalman.noise_power, k, _LANES)
        noise += config.noise_rate * (load(near_power, k, _LANES) - noise)
        store(kalman.noise_power, k, noise)
        error_variance = load(kalman.residual_power, k, _LANES) + config.noise_weight * noise
        store_planar(steps, k, load(error, k, _LANES) * (config.step_scale / error_variance))
        store(reductions, k, config.variance_reduction / error_variance)
    for row in range(len(far)):
        weights, variances, prior = (
            kalman.weights[row],
            kalman.variances[row],
            kalman.prior_variances[row],
        )
        min_increase, max_variance = config.prior_process_noise * prior, config.max_variance * prior
        for k in range(0, len(error), _LANES):
            spectrum, variance = load_planar(far[row], k), load(variances, k, _LANES)
            weight = load_planar(weights, k) + variance * conj(spectrum) * load_planar(steps, k)
            store_planar(weights, k, weight)
            reduction = variance * abs2(spectrum) * load(reductions, k, _LANES)
            variance *= maximum(1.0 - reduction, 0.0)
            variance += config.process_noise * abs2(weight) + min_increase
            store(variances, k, minimum(variance, max_variance))


def constrain_weights(plan: FftPlan, weights: Array, spectrum: Array, frame: Array) -> None:
    """Zero one row's taps beyond the block length, which would convolve circularly."""
    compute_taps(plan, weights, spectrum, frame)
    clear_row(frame[len(spectrum) :])
    compute_fft(plan, frame, spectrum)
    convert_to_planar(spectrum, weights)


def blend_weights(kalman: KalmanFilter, source: KalmanFilter, config: LoopConfig) -> None:
    """Interpolate the weights towards those of ``source`` by ``config.transfer_fraction``.

    Each variance increases in proportion to the squared difference of the two weights.
    """
    fraction = config.transfer_fraction
    variance_gain = config.transfer_variance_gain * fraction
    for row in range(len(kalman.weights)):
        weights, variances = kalman.weights[row], kalman.variances[row]
        for k in range(0, len(variances), _LANES):
            weight = load_planar(weights, k)
            difference = load_planar(source.weights[row], k) - weight
            store_planar(weights, k, weight + fraction * difference)
            store(variances, k, load(variances, k, _LANES) + variance_gain * abs2(difference))


def update_path_prior(
    prior: PathPrior,
    config: PriorConfig,
    filters: tuple[KalmanFilter, KalmanFilter],
    mic_power: float,
    block_index: int,
) -> None:
    """Re-estimate each row's prior variance from ``mic_power``, and apply it to ``filters``."""
    if mic_power < SILENCE_POWER:  # a muted microphone carries no information about the path
        return
    row_count, interval = len(prior.profile), config.measurement_interval
    for row in range(block_index % interval, row_count, interval):
        prior.weight_powers[row] = compute_mean_power(filters[0].weights[row])
    total_power = sum_weight_powers(prior)
    for row in range(row_count):
        far_power, modelled = prior.far_powers[row], prior.profile[row]
        if far_power > SILENCE_POWER:
            measured = prior.weight_powers[row] / total_power if total_power else modelled
            fraction = modelled + config.measured_fraction * (measured - modelled)
            sums = prior.regression_sums[row]
            gain = update_path_gain(sums, far_power, mic_power, config.forgetting_rate)
            gain = min(max(gain, 1 / _MAX_POWER_GAIN), _MAX_POWER_GAIN)
            variance = config.gain_margin * fraction * gain
            for kalman in filters:
                old = kalman.prior_variances[row]
                if not old / config.tolerance <= variance <= old * config.tolerance:
                    _replace_prior_variance(kalman, row, variance)


def sum_weight_powers(prior: PathPrior) -> float:
    total = 0.0
    for power in prior.weight_powers:  # Numba's `sum` takes longer to compile
        total += power
    return total


def _replace_prior_variance(kalman: KalmanFilter, row: int, prior: float) -> None:
    """Give ``row`` the state that it would have, had its initial variance been ``prior``.

    A narrower prior equals one more observation of zero: it shrinks the weights of high variance
    and leaves those of low variance, so no past block has to be processed again.
    """
    old = kalman.prior_variances[row]
    kalman.prior_variances[row] = prior
    weights, variances = kalman.weights[row], kalman.variances[row]
    for k in range(0, len(variances), _LANES):
        variance = load(variances, k, _LANES)
        if prior < old:
            shrinkage = 1.0 / (1.0 + variance * (1 / prior - 1 / old))
            store_planar(weights, k, load_planar(weights, k) * shrinkage)
            store(variances, k, variance * shrinkage)
        elif old > 0:
            store(variances, k, variance + (prior - old) * minimum(variance / old, 1.0))
        else:
            store(variances, k, variance + prior)
