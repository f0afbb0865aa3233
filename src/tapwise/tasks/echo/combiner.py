"""Per-bin combination of three candidate outputs: two filters' errors and the microphone signal.

No single filter suits both a static and a time-varying echo path, and where neither reduces the
power the unprocessed signal is the best output.
"""

from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import FFT_LANES, allocate_aligned
from tapwise.dsp.spectrum_kernels import compute_mean_power, smooth_spectrum
from tapwise.jit.vectors import load, reduce_sum, store, zero_like
from tapwise.ops import Array, Value, abs2, conj, maximum, minimum, sign
from tapwise.tasks.echo.config import CombinerConfig

MAIN, SHADOW, MIC = 0, 1, 2
CANDIDATE_COUNT = 3

POWER_FLOOR = 1e-30  # added to every power, so that silence causes no division by zero
_FIRST_OCTAVE_SIZE = 16  # bins, about 1 kHz; a whole number of vectors on any processor
_MIN_COST_RATIO = 1e-3  # its fourth power is negligible, but not subnormal


class OutputCombiner(NamedTuple):
    """Error statistics. The first six fields have one row or element per candidate."""

    errors: Array  # spectra of the newest block, preceded by a block of zeros
    powers: Array  # their squared magnitudes, smoothed across frequency
    smoothed_powers: Array  # and across time
    total_powers: Array  # the newest block's mean over all bins
    smoothed_total_powers: Array
    error_ratios: Array  # long-term mean of the previous field over the microphone's: 1 / ERLE
    min_power: Array  # per bin, over the candidates: an estimate of the near-end power
    min_error_ratio: Array  # one element: the recent minimum of error over microphone power
    gain_statistics: Array  # per octave: the three running sums of `correct_echo_gain`


def create_combiner(bin_count: int) -> OutputCombiner:
    return OutputCombiner(
        errors=allocate_aligned(CANDIDATE_COUNT, bin_count, dtype=np.complex64),
        powers=allocate_aligned(CANDIDATE_COUNT, bin_count, dtype=np.float32),
        smoothed_powers=allocate_aligned(CANDIDATE_COUNT, bin_count, dtype=np.float32),
        total_powers=np.zeros(CANDIDATE_COUNT),
        smoothed_total_powers=np.zeros(CANDIDATE_COUNT),
        error_ratios=np.ones(CANDIDATE_COUNT),
        min_power=allocate_aligned(bin_count, dtype=np.float32),
        min_error_ratio=np.ones(1),
        gain_statistics=np.zeros(((bin_count // _FIRST_OCTAVE_SIZE).bit_length(), 3)),
    )


def update_error_power(
    combiner: OutputCombiner, config: CombinerConfig, candidate: int, scratch: Array
) -> None:
    """Update the per-bin and total power of ``candidate`` from its newest error spectrum."""
    error, power = combiner.errors[candidate], combiner.powers[candidate]
    for k in range(0, len(error), FFT_LANES):
        store(scratch, k, abs2(load(error, k, FFT_LANES)) + POWER_FLOOR)
    smooth_spectrum(scratch, power)
    for k in range(0, len(error), FFT_LANES):
        smoothed = load(combiner.smoothed_powers[candidate], k, FFT_LANES)
        smoothed += config.bin_power_rate * (load(power, k, FFT_LANES) - smoothed)
        store(combiner.smoothed_powers[candidate], k, smoothed)
    combiner.total_powers[candidate] = compute_mean_power(error) + POWER_FLOOR


def update_error_ratios(combiner: OutputCombiner, config: CombinerConfig) -> None:
    """Add the newest block to each filter's long-term ratio of error to microphone power."""
    powers, ratios = combiner.smoothed_total_powers, combiner.error_ratios
    for index in range(CANDIDATE_COUNT):
        powers[index] += config.total_power_rate * (combiner.total_powers[index] - powers[index])
    risen = combiner.min_error_ratio[0] * config.min_error_ratio_rise
    combiner.min_error_ratio[0] = min(powers[MAIN] / powers[MIC], risen, 1.0)
    for index in (MAIN, SHADOW):
        ratio = powers[index] / powers[MIC]
        ratio = min(max(ratio, config.min_error_ratio), config.max_error_ratio)
        ratios[index] += config.error_ratio_rate * (ratio - ratios[index])


def combine_errors(combiner: OutputCombiner, config: CombinerConfig, output: Array) -> None:
    """Write to ``output`` the mean of the error spectra, weighted per bin by ``cost**-4``.

    The candidate of least power may have cancelled near-end speech by chance. So the cost is the
    power times a factor that is low for a filter with a high long-term ERLE.
    """
    main_factor = _compute_cost_factor(combiner, config, MAIN)
    shadow_factor = config.shadow_penalty * _compute_cost_factor(combiner, config, SHADOW)
    for k in range(0, len(output), FFT_LANES):
        powers = _load_candidates(combiner.smoothed_powers, k)
        costs = main_factor * powers[MAIN], shadow_factor * powers[SHADOW], powers[MIC]
        min_cost = _compute_minimum(costs)
        weighted_sum, total_weight = zero_like(load(output, k, FFT_LANES)), zero_like(min_cost)
        for candidate in range(CANDIDATE_COUNT):
            weight = abs2(abs2(maximum(min_cost / costs[candidate], _MIN_COST_RATIO)))
            weighted_sum += weight * load(combiner.errors[candidate], k, FFT_LANES)
            total_weight += weight
        store(output, k, weighted_sum / total_weight)
        store(combiner.min_power, k, _compute_minimum(_load_candidates(combiner.powers, k)))


def correct_echo_gain(
    combiner: OutputCombiner, config: CombinerConfig, frequencies: Array, output: Array
) -> None:
    """Refit the complex gain of the echo estimate in each octave, and update ``output``.

    A loudspeaker's limiter, a microphone's gain control or movement changes the gain faster than
    thousands of weights can follow, but one coefficient needs only a block or two. The fit is
    regularised by the error power, so it vanishes where near-end speech dominates; more so after a
    high ERLE, which shows that the gain is constant.
    """
    regularization = 1 + config.gain_regularization / max(combiner.min_error_ratio[0], 1e-6)
    mic, start, stop = combiner.errors[MIC], 0, _FIRST_OCTAVE_SIZE
    for octave in range(len(combiner.gain_statistics)):
        in_phase = quadrature = power = zero_like(load(frequencies, 0, FFT_LANES))
        for k in range(start, stop, FFT_LANES):
            error = load(output, k, FFT_LANES)
            echo = load(mic, k, FFT_LANES) - error
            product = error * conj(echo)
            in_phase = in_phase + product.real
            quadrature = quadrature + product.imag * sign(load(frequencies, k, FFT_LANES))
            power = power + abs2(echo) + regularization * abs2(error)
        sums, rate = combiner.gain_statistics[octave], config.gain_rate
        sums[0] += rate * (reduce_sum(in_phase) + POWER_FLOOR**2 - sums[0])
        sums[1] += rate * (reduce_sum(quadrature) + POWER_FLOOR**2 - sums[1])
        sums[2] += rate * (reduce_sum(power) + POWER_FLOOR - sums[2])
        real, imaginary = sums[0] / sums[2], sums[1] / sums[2]
        for k in range(start, stop, FFT_LANES):
            error = load(output, k, FFT_LANES)
            gain = real + 1j * (imaginary * sign(load(frequencies, k, FFT_LANES)))
            store(output, k, error - gain * (load(mic, k, FFT_LANES) - error))
        start, stop = stop, 2 * stop


def _compute_cost_factor(combiner: OutputCombiner, config: CombinerConfig, candidate: int) -> float:
    """Return a power of the long-term error ratio; at least 1 while the filter adds power."""
    factor = combiner.error_ratios[candidate] ** config.error_ratio_exponent
    powers = combiner.total_powers
    return max(factor, 1.0) if powers[candidate] > config.divergence_ratio * powers[MIC] else factor


def _load_candidates(rows: Array, k: int) -> tuple[Value, Value, Value]:
    return load(rows[0], k, FFT_LANES), load(rows[1], k, FFT_LANES), load(rows[2], k, FFT_LANES)


def _compute_minimum(values: tuple[Value, Value, Value]) -> Value:
    return minimum(minimum(values[0], values[1]), values[2])
