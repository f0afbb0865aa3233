"""Band powers and the level-independent features from which the suppressor's gain is computed."""

from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import FFT_LANES, allocate_aligned
from tapwise.jit.vectors import load, reduce_sum, store, zero_like
from tapwise.ops import Array, Value, log1p, maximum, minimum, sqrt, where
from tapwise.tasks.echo.config import FeatureConfig
from tapwise.tasks.echo.network import BAND_COUNT, compute_band_mean, load_bands

# Rows of the band powers. From the STFT of the linear output (the error), the microphone, the echo
# estimate (their difference) and the far end, then three cross terms with the error:
ERROR_POWER, MIC_POWER, ECHO_POWER, FAR_POWER = range(4)
ERROR_ECHO_PRODUCT, ERROR_ECHO_MAGNITUDE, ERROR_FAR_MAGNITUDE = range(4, 7)
STFT_ROW_COUNT = 7
# From the block spectra: the combiner's three candidates, then the two filters' residual powers.
MAIN_ERROR, SHADOW_ERROR, BLOCK_MIC, MAIN_RESIDUAL, SHADOW_RESIDUAL = range(7, 12)
POWER_ROW_COUNT = 12

# Rows of the running statistics.
(
    NOISE,
    _SMOOTHED_ERROR,
    _SMOOTHED_ECHO,
    _SMOOTHED_PRODUCT,
    _HELD_ECHO,
    _HELD_FAR,
    _FAR_NOISE,
    _MEAN_MIC,
    _MEAN_MAIN_ERROR,
    _ECHO_COUPLING,
    _ECHO_COUPLING_WEIGHT,
    _FAR_COUPLING,
    _FAR_COUPLING_WEIGHT,
) = range(13)
_STATISTIC_COUNT = 13
# Elements of the running broadband levels.
_MIC_PEAK, _FAR_PEAK, _HELD_NEWEST_FAR, _MIC_ACTIVE_TIME, FAR_ACTIVE_TIME, FAR_SILENT_TIME = range(
    6
)

_POWER_FLOOR = 1e-30
_LOG_RANGE = 16.0  # log power ratios saturate at ±70 dB
_LOG_SCALE = 0.25
_MIN_RATIO = float(np.exp(-_LOG_RANGE))


class BandFilters(NamedTuple):
    """Triangular weights, one row per band, that sum to one in every bin."""

    weights: Array
    bounds: Array  # per band, the vector-aligned range of bins with non-zero weights


def compute_band_weights(frequencies: Array, sample_rate: float) -> Array:
    """Return triangles spaced uniformly in mels up to 8 kHz; the last extends to Nyquist."""
    low, high = np.log1p(np.array([60, min(8000, sample_rate / 2)]) / 700)
    centers, mels = np.linspace(low, high, BAND_COUNT), np.log1p(frequencies / 700)
    return np.array([np.interp(mels, centers, row) for row in np.eye(BAND_COUNT)], np.float32)


def create_band_filters(bin_count: int, sample_rate: float) -> BandFilters:
    frequencies = (np.arange(bin_count) + 0.5) * sample_rate / (2 * bin_count)
    weights = allocate_aligned(BAND_COUNT, bin_count, dtype=np.float32)
    weights[:] = compute_band_weights(frequencies, sample_rate)
    starts = (weights > 0).argmax(axis=1) // FFT_LANES * FFT_LANES
    stops = bin_count - (weights[:, ::-1] > 0).argmax(axis=1)
    return BandFilters(weights, np.column_stack([starts, stops]))


def sum_bands(filters: BandFilters, spectra: Array, sums: Array) -> None:
    """Store the weighted band sums of each row of ``spectra`` in the same row of ``sums``."""
    last_row = len(spectra) - 1
    for row in range(0, len(spectra), 4):  # four rows share each load of the weights
        rows = row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row)
        for band in range(BAND_COUNT):
            first = second = third = fourth = zero_like(load(spectra[0], 0, FFT_LANES))
            for k in range(filters.bounds[band, 0], filters.bounds[band, 1], FFT_LANES):
                weight = load(filters.weights[band], k, FFT_LANES)
                first = first + weight * load(spectra[rows[0]], k, FFT_LANES)
                second = second + weight * load(spectra[rows[1]], k, FFT_LANES)
                third = third + weight * load(spectra[rows[2]], k, FFT_LANES)
                fourth = fourth + weight * load(spectra[rows[3]], k, FFT_LANES)
            store(sums[rows[0]], band, reduce_sum(first))
            store(sums[rows[1]], band, reduce_sum(second))
            store(sums[rows[2]], band, reduce_sum(third))
            store(sums[rows[3]], band, reduce_sum(fourth))


def interpolate_bands(filters: BandFilters, band_values: Array, bin_values: Array) -> None:
    """Add ``band_values``, linearly interpolated between the band centres, to ``bin_values``."""
    for band in range(BAND_COUNT):
        value = load(band_values, band, 1)
        for k in range(filters.bounds[band, 0], filters.bounds[band, 1], FFT_LANES):
            weighted = value * load(filters.weights[band], k, FFT_LANES)
            store(bin_values, k, load(bin_values, k, FFT_LANES) + weighted)


class FeatureTracker(NamedTuple):
    frame_duration: float  # seconds
    statistics: Array
    levels: Array


def create_feature_tracker(frame_duration: float) -> FeatureTracker:
    statistics = allocate_aligned(_STATISTIC_COUNT, BAND_COUNT, dtype=np.float32)
    levels = np.full(FAR_SILENT_TIME + 1, _POWER_FLOOR)
    levels[FAR_SILENT_TIME] = 3600.0  # longer than any echo
    return FeatureTracker(frame_duration, statistics, levels)


def compute_features(
    tracker: FeatureTracker,
    config: FeatureConfig,
    powers: Array,
    newest_far_power: float,
    detection: float,
    features: Array,
) -> None:
    """Update the running statistics with one frame of band ``powers``, and store ``features``.

    ``newest_far_power`` is the far end's mean power per band before any delay. ``detection`` is 0
    with no delay estimate, 0.5 with an unconfirmed one and 1 with a confirmed one.
    """
    for row in range(POWER_ROW_COUNT):
        store(powers[row], 0, load_bands(powers, row) + _POWER_FLOOR)
    _update_levels(tracker, config, powers, newest_far_power)
    _update_statistics(tracker, config, powers)
    statistics, levels = tracker.statistics, tracker.levels
    error, echo = load_bands(powers, ERROR_POWER), load_bands(powers, ECHO_POWER)
    far, block_mic = load_bands(powers, FAR_POWER), load_bands(powers, BLOCK_MIC)
    held_echo, held_far = load_bands(statistics, _HELD_ECHO), load_bands(statistics, _HELD_FAR)
    smoothed_error, zero = load_bands(statistics, _SMOOTHED_ERROR), zero_like(error)
    mic_peak, far_peak = zero + levels[_MIC_PEAK], zero + levels[_FAR_PEAK]
    ratios = (
        (echo, error),
        (load_bands(powers, MIC_POWER), error),
        (load_bands(statistics, NOISE), error),
        (load_bands(powers, MAIN_RESIDUAL), error),
        (load_bands(powers, SHADOW_RESIDUAL), error),
        (smoothed_error, error),
        (held_echo, error),
        (zero + compute_band_mean(echo), error),
        (error, mic_peak),
        (far, far_peak),
        (held_far, far_peak),
        (far, load_bands(statistics, _FAR_NOISE)),
        (zero + newest_far_power, far_peak),
        (zero + levels[_HELD_NEWEST_FAR], far_peak),
        (load_bands(powers, MAIN_ERROR), block_mic),
        (load_bands(powers, SHADOW_ERROR), block_mic),
        (load_bands(statistics, _MEAN_MAIN_ERROR), load_bands(statistics, _MEAN_MIC)),
        (zero + compute_band_mean(error), mic_peak),
    )
    for row in range(len(ratios)):
        store(features[row], 0, _LOG_SCALE * _compute_log_ratio(ratios[row][0], ratios[row][1]))
    error_magnitude = sqrt(error)
    smoothed_norm = sqrt(smoothed_error) * sqrt(load_bands(statistics, _SMOOTHED_ECHO))
    echo_norm = error_magnitude * sqrt(echo)
    others = (
        _update_coupling(tracker, config, _ECHO_COUPLING, error, held_echo),
        _update_coupling(tracker, config, _FAR_COUPLING, error, held_far),
        load_bands(statistics, _SMOOTHED_PRODUCT) / smoothed_norm,
        load_bands(powers, ERROR_ECHO_PRODUCT) / echo_norm,
        4.0 * load_bands(powers, ERROR_ECHO_MAGNITUDE) / echo_norm - 3.0,
        4.0 * load_bands(powers, ERROR_FAR_MAGNITUDE) / (error_magnitude * sqrt(far)) - 3.0,
        zero + detection,
        zero + 2 * levels[FAR_ACTIVE_TIME] / config.max_active_time,
    )
    for row in range(len(others)):
        store(features[len(ratios) + row], 0, others[row])


def _compute_log_ratio(numerator: Value, denominator: Value) -> Value:
    """Return ``log(numerator / denominator)``, saturating at ``±_LOG_RANGE``."""
    scaled_ratio = minimum(numerator / denominator, 1 / _MIN_RATIO) * (1 / _MIN_RATIO)
    return log1p(scaled_ratio) - _LOG_RANGE


def _update_levels(
    tracker: FeatureTracker, config: FeatureConfig, powers: Array, far_power: float
) -> None:
    """Update the peak levels that normalise the features, and the far end's activity timers."""
    levels, duration = tracker.levels, tracker.frame_duration
    decay = 1 - duration / config.peak_time
    mic_power = compute_band_mean(load_bands(powers, MIC_POWER))
    far_power += _POWER_FLOOR
    levels[_MIC_PEAK] = max(decay * levels[_MIC_PEAK], mic_power)
    levels[_MIC_ACTIVE_TIME] += duration * (mic_power > 2 * _POWER_FLOOR)
    far_peak = max(decay * levels[_FAR_PEAK], far_power)
    # Activity that was measured against a much lower peak was only the far end's noise floor.
    levels[FAR_ACTIVE_TIME] *= min(config.activity_range * levels[_FAR_PEAK] / far_peak, 1.0)
    levels[_FAR_PEAK] = far_peak
    held_far = (1 - duration / config.delay_hold_time) * levels[_HELD_NEWEST_FAR]
    levels[_HELD_NEWEST_FAR] = max(held_far, far_power)
    if far_power > max(_MIN_RATIO * far_peak, 2 * _POWER_FLOOR):
        levels[FAR_SILENT_TIME] = 0.0
        active_time = levels[FAR_ACTIVE_TIME]
        active_time += duration * (config.activity_range * far_power > far_peak)
        levels[FAR_ACTIVE_TIME] = min(active_time, config.max_active_time)
    else:
        levels[FAR_SILENT_TIME] += duration


def _update_statistics(tracker: FeatureTracker, config: FeatureConfig, powers: Array) -> None:
    """Update the per-band averages, peak holds and noise floors."""
    statistics, duration = tracker.statistics, tracker.frame_duration
    fast_rate, slow_rate = duration / config.smoothing_time, duration / config.mean_time
    averages = (
        (_SMOOTHED_ERROR, ERROR_POWER, fast_rate),
        (_SMOOTHED_ECHO, ECHO_POWER, fast_rate),
        (_SMOOTHED_PRODUCT, ERROR_ECHO_PRODUCT, fast_rate),
        (_MEAN_MIC, BLOCK_MIC, slow_rate),
        (_MEAN_MAIN_ERROR, MAIN_ERROR, slow_rate),
    )
    for target, source, rate in averages:
        mean = load_bands(statistics, target)
        store(statistics[target], 0, mean + rate * (load_bands(powers, source) - mean))
    decay = 1 - duration / config.hold_time
    for target, source in ((_HELD_ECHO, ECHO_POWER), (_HELD_FAR, FAR_POWER)):
        held = maximum(decay * load_bands(statistics, target), load_bands(powers, source))
        store(statistics[target], 0, held)
    error = load_bands(statistics, _SMOOTHED_ERROR)
    fast_rise = zero_like(error) + (1 + duration / config.noise_rise_time)
    slow_rise = 1 + duration / config.masked_noise_rise_time
    # Residual echo must not raise the noise floor, which sets the level of the comfort noise.
    rise = where(load_bands(statistics, _HELD_ECHO) < error, fast_rise, slow_rise)
    # At the start, the averages take several frames to reach the level of the noise.
    is_settled = tracker.levels[_MIC_ACTIVE_TIME] > config.settling_time
    _update_noise_floor(statistics, NOISE, error, rise, is_settled)
    held_far = load_bands(statistics, _HELD_FAR)
    _update_noise_floor(statistics, _FAR_NOISE, held_far, fast_rise, is_settled)


def _update_noise_floor(
    statistics: Array, row: int, power: Value, rise: Value, is_settled: bool
) -> None:
    """Track the minimum of ``power``, at most 70 dB below it so as to recover from muting."""
    floor = maximum(rise * load_bands(statistics, row), _MIN_RATIO * power)
    store(statistics[row], 0, minimum(floor, power) if is_settled else power)


def _update_coupling(
    tracker: FeatureTracker, config: FeatureConfig, row: int, error: Value, reference: Value
) -> Value:
    """Return the scaled log ratio of ``error`` to the residual echo that ``reference`` predicts.

    Row ``row`` of the statistics is a lower expectile of ``log(error / reference)``, which near-end
    speech barely raises. Frames are weighted by ``sqrt(reference)``, summed in row ``row + 1``.
    """
    statistics, weight = tracker.statistics, sqrt(reference)
    coupling, total_weight = load_bands(statistics, row), load_bands(statistics, row + 1)
    is_initialized = total_weight > 0.0
    forgotten = minimum(total_weight * (tracker.frame_duration / config.mean_time), weight)
    total_weight += weight - forgotten  # a pause forgets no more than it adds
    # The two levels are unrelated, so the logarithm is of a fourth root, which has 4x the range.
    deviation = 4.0 * _compute_log_ratio(sqrt(sqrt(error)), sqrt(weight)) - coupling
    fraction = weight / total_weight  # near 1 at the first frame, which then sets the coupling
    step = minimum(deviation, maximum(fraction, config.coupling_rise) * deviation)
    store(statistics[row], 0, coupling + fraction * step)
    store(statistics[row + 1], 0, total_weight)
    deviation = where(is_initialized, deviation, zero_like(deviation))
    return _LOG_SCALE * minimum(maximum(deviation, -_LOG_RANGE), _LOG_RANGE)
