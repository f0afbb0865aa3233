"""Clock drift compensation: a fractional delay line for the far end, in a delay-locked loop."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import FFT_LANES
from tapwise.jit.vectors import load, reduce_sum, store, zero_like
from tapwise.ops import Array, abs2, conj, ratio
from tapwise.tasks.echo.config import DriftConfig

INTERPOLATOR_RADIUS = 16  # samples read on each side of the interpolated position
_PHASE_COUNT = 1024  # fractional delays per sample
_KAISER_BETA = 7.0


class DriftTracker(NamedTuple):
    """The delay of the far end. One-element arrays hold the scalars that compiled code updates."""

    lag: Array  # of the filters' first tap, in samples
    drift: Array  # increase of the lag per sample
    mean_drift: Array
    min_lag: float
    max_lag: float
    interpolators: Array


def create_drift_tracker(min_lag: float, max_lag: float) -> DriftTracker:
    lag = np.array([min_lag / 2])  # leaves a margin for drift and for the echo's precursor taps
    return DriftTracker(lag, np.zeros(1), np.zeros(1), min_lag, max_lag, _design_interpolators())


@cache
def _design_interpolators() -> Array:
    """Return a Kaiser-windowed sinc kernel for each fractional delay, one per row."""
    radius = INTERPOLATOR_RADIUS
    offsets = np.add.outer(np.arange(_PHASE_COUNT) / _PHASE_COUNT, np.arange(-radius, radius))
    window = np.i0(_KAISER_BETA * np.sqrt(1 - (offsets / radius) ** 2)) / np.i0(_KAISER_BETA)
    return (np.sinc(offsets) * window).astype(np.float32)


def read_delayed_frame(tracker: DriftTracker, far: Array, stop: int, frame: Array) -> None:
    """Fill ``frame`` with the samples of ``far`` that end at index ``stop - tracker.lag``."""
    quantized_lag = int(np.floor(tracker.lag[0] * _PHASE_COUNT + 0.5))
    taps = tracker.interpolators[quantized_lag % _PHASE_COUNT]
    start = stop - len(frame) - quantized_lag // _PHASE_COUNT - INTERPOLATOR_RADIUS
    for n in range(0, len(frame), FFT_LANES):
        value = zero_like(load(frame, n, FFT_LANES))
        for tap in range(2 * INTERPOLATOR_RADIUS):
            value += taps[tap] * load(far, start + n + tap, FFT_LANES)
        store(frame, n, value)


def estimate_timing_error(
    config: DriftConfig, frequencies: Array, mic: Array, error: Array, noise_power: Array
) -> tuple[float, float]:
    """Return the echo's delay behind its estimate ``mic - error``, and its reliability, 0 to 1.

    A sub-sample delay leaves an ``error`` spectrum proportional to the estimate's time derivative.
    The delay, in samples, is the regularised least-squares coefficient, with bins weighted by
    ``1 / noise_power``.
    """
    block_size = len(mic)
    correlation = zero_like(load(noise_power, 0, FFT_LANES))
    information = zero_like(correlation)
    for k in range(0, block_size, FFT_LANES):
        residual = load(error, k, FFT_LANES)
        derivative = (load(mic, k, FFT_LANES) - residual) * load(frequencies, k, FFT_LANES)
        weighted = ratio(derivative, load(noise_power, k, FFT_LANES) + abs2(residual))
        correlation -= (conj(weighted) * residual).imag
        information += (conj(weighted) * derivative).real
    prior_information = 1 / (config.timing_error_std * block_size) ** 2
    variance = 1 / (reduce_sum(information) + prior_information)
    return reduce_sum(correlation) * variance, 1 - prior_information * variance


def update_drift_estimate(
    tracker: DriftTracker,
    config: DriftConfig,
    timing_error: float,
    reliability: float,
    block_size: int,
) -> None:
    """Apply the loop filter: correct the lag and the drift by one block's ``timing_error``.

    In a pause the lag is extrapolated for a long time, so it then follows the mean drift.
    """
    if reliability < config.min_reliability:
        mean_drift = tracker.mean_drift[0]
        tracker.drift[0] = mean_drift if abs(mean_drift) > config.min_drift else 0.0
        return
    tracker.lag[0] += config.lag_gain * timing_error
    drift = tracker.drift[0] + config.drift_gain * timing_error / block_size
    tracker.drift[0] = min(max(drift, -config.max_drift), config.max_drift)
    tracker.mean_drift[0] += config.mean_rate * (tracker.drift[0] - tracker.mean_drift[0])


def advance_lag(tracker: DriftTracker, sample_count: int) -> None:
    """Extrapolate the lag by ``sample_count`` samples of drift, within its limits."""
    lag = tracker.lag[0] + sample_count * tracker.drift[0]
    tracker.lag[0] = max(tracker.min_lag, min(tracker.max_lag, lag))
