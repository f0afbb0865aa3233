"""The compiled signal path: controller output, simulated acoustics and the adaptation's target.

Time is the last axis of each buffer, and all buffers share one index. Channel ``k * J + j`` of the
weights and of the filtered reference leads from reference j, of J, to loudspeaker k.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tapwise.jit import Kernel, call_at
from tapwise.jit.vectors import (
    get_register_width,
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    reverse,
    store,
)
from tapwise.ops import Array

FIR_WIDTH = 8 * get_register_width(np.float64)  # eight accumulators hide the latency of an FMA
_MIN_VECTOR_OUTPUTS = FIR_WIDTH // 4  # fewer are faster as dot products
_COPY_WIDTH = 8

LIMITER_RELEASE_RATE = 1 / 4096  # per sample; slow beside any period, so it adds no harmonics
LIMITED_GAIN = 0.9
CLIP_POWER_RATIO = 16.0  # four standard deviations, which 6e-5 of Gaussian samples exceed
OVERLOAD_RATIO = 10.0  # of the anti-noise to the baseline; with an error above the latter, it mutes
ANTI_NOISE_POWER_RATE, ERROR_POWER_RATE, REFERENCE_POWER_RATE = 1 / 64, 1 / 256, 1 / 1024

_STREAM_FIELDS = (
    "gain",  # on the output; it moves to target_gain by gain_step per sample
    "target_gain",
    "gain_step",
    "limiter_gain",
    "reference_bound",  # a larger magnitude mutes the output, and sets has_level_jump
    "baseline_power",  # of the loudest uncontrolled noise, for the overload test
    "anti_noise_power",
    "reference_envelope",  # short-term power, with instant attack
    "reference_power",  # long-term power
)


class WindowMeters(NamedTuple):
    """The last fields of STATUS, which start from zero in each window."""

    has_level_jump: float
    has_overload: float
    reference_peak: float
    limited_count: float  # samples at which the limiter's gain was below LIMITED_GAIN
    reference_energy: float  # the energies are in the order of `WindowPowers`
    output_energy: float
    error_energy: float
    anti_noise_energy: float


STATUS = np.dtype([(name, float) for name in _STREAM_FIELDS + WindowMeters._fields])


class LoopConfig(NamedTuple):
    history_length: int  # the index of a window's first sample
    update_interval: int
    is_modified: bool
    clips_target: bool
    output_limit: float
    model: Array  # (microphones, loudspeakers, length), reversed in time, as is the next
    plant: Array  # the true secondary path of a simulation; live, its length is 0


class LoopState(NamedTuple):
    weights: Array  # (channels, taps), reversed in time
    reference: Array  # (references, time)
    output: Array  # (loudspeakers, time)
    error: Array  # (microphones, time), as is the next
    target: Array  # the estimate of the disturbance
    filtered: Array  # (microphones, channels, time): the reference through the model
    error_power: Array  # (microphones,), without outliers
    status: Array  # a record of STATUS


class EngineLink(NamedTuple):
    """The arguments of a compiled engine for one update interval."""

    addresses: tuple[int, int, int]  # of `StreamEngine.bind_driver`; zeros if Python adapts
    weights: Array  # flat, (taps, channels)
    x: Array
    d: Array
    adapt: Array
    output: Array
    error: Array
    code: Array  # non-zero after divergence


def add_correlation(result: Array, count: int, kernel: Array, signal: Array, scale: float) -> None:
    """``result[n] += scale * kernel @ signal[n : n + len(kernel)]`` for n below ``count``.

    It may read, but does not change, up to FIR_WIDTH elements after those of both arrays.
    """
    start = 0
    while count - start >= _MIN_VECTOR_OUTPUTS:
        sums = load(signal, start, FIR_WIDTH) * kernel[0]
        for index in range(1, len(kernel)):
            sums = multiply_add(
                sums, load(kernel, index, 1), load(signal, start + index, FIR_WIDTH)
            )
        sums = keep_first_lanes(sums * scale, min(count - start, FIR_WIDTH))
        store(result, start, load(result, start, FIR_WIDTH) + sums)
        start += FIR_WIDTH
    for n in range(start, count):
        result[n] += scale * _compute_dot(kernel, signal[n:])


def _compute_dot(left: Array, right: Array) -> float:
    total, vector_count = 0.0, len(left) // FIR_WIDTH
    if vector_count:
        sums = load(left, 0, FIR_WIDTH) * load(right, 0, FIR_WIDTH)
        for index in range(FIR_WIDTH, vector_count * FIR_WIDTH, FIR_WIDTH):
            sums = multiply_add(sums, load(left, index, FIR_WIDTH), load(right, index, FIR_WIDTH))
        total = reduce_sum(sums)
    for index in range(vector_count * FIR_WIDTH, len(left)):
        total += left[index] * right[index]
    return total


def _add_filtered(
    result: Array, reversed_taps: Array, signal: Array, start: int, stop: int, scale: float
) -> None:
    """Add ``scale`` times the convolution of the taps and ``signal`` to ``result[start:stop]``."""
    inputs = signal[start + 1 - len(reversed_taps) :]
    add_correlation(result[start:], stop - start, reversed_taps, inputs, scale)


def _generate_output(
    config: LoopConfig, state: LoopState, reference: Array, output: Array, start: int, stop: int
) -> None:
    """Filter ``reference`` into the zeroed ``output``, and apply the gain and the limiter."""
    status, references = state.status.view(STATUS)[0], len(reference)
    for channel in range(len(state.weights)):
        row, signal = output[channel // references], reference[channel % references]
        _add_filtered(row, state.weights[channel], signal, start, stop, 1.0)
    gain, limiter_gain, limit = status.gain, status.limiter_gain, config.output_limit
    for n in range(start, stop):
        if _get_peak(reference, n) > status.reference_bound:
            gain, status.target_gain, status.has_level_jump = 0.0, 0.0, 1.0
        # A soft start waits for the first non-zero weights, so that the output has no step.
        if gain > status.target_gain or (gain < status.target_gain and _get_peak(output, n) > 0):
            gain = min(max(status.target_gain, gain - status.gain_step), gain + status.gain_step)
        if limit < math.inf:
            limiter_gain += LIMITER_RELEASE_RATE * (1 - limiter_gain)
            peak = gain * _get_peak(output, n)
            if peak * limiter_gain > limit:
                limiter_gain = limit / peak
            status.limited_count += limiter_gain < LIMITED_GAIN
        for speaker in range(len(output)):  # clipping removes only the limiter's rounding error
            output[speaker, n] = min(max(gain * limiter_gain * output[speaker, n], -limit), limit)
    status.gain, status.limiter_gain = gain, limiter_gain


def _get_peak(signals: Array, n: int) -> float:
    peak = 0.0
    for row in range(len(signals)):
        peak = max(peak, abs(signals[row, n]))
    return peak


def _run_loop(
    config: LoopConfig, state: LoopState, link: EngineLink, start: int, stop: int, has_output: bool
) -> int:
    """Process the samples from ``start`` to ``stop``; return where it stopped, early on divergence.

    In a simulation, ``state.error`` holds the disturbance on entry.
    """
    interval = config.update_interval
    interval_end = start + interval - (start - config.history_length) % interval
    while start < stop and not link.code[0]:
        end = min(stop, interval_end)
        if not has_output:
            _generate_output(config, state, state.reference, state.output, start, end)
        if config.plant.shape[2]:
            _add_path_output(state.error, config.plant, state.output, start, end, -1.0)
        if end == interval_end:
            _estimate_anti_noise(config, state, end - interval, end)
            _measure_anti_noise(state, end - interval, end)
            _add_clipped_error(config, state, end - interval, end)
            _detect_overload(state)
            if len(link.d):
                _write_engine_input(state, link, end - interval, end)
            if link.addresses[0]:
                _run_engine(state, link)
        start, interval_end = end, interval_end + interval
    return start


def _add_path_output(
    result: Array, path: Array, output: Array, start: int, stop: int, scale: float
) -> None:
    for mic in range(len(result)):
        for speaker in range(len(output)):
            _add_filtered(result[mic], path[mic, speaker], output[speaker], start, stop, scale)


def _estimate_anti_noise(config: LoopConfig, state: LoopState, start: int, stop: int) -> None:
    """Filter the reference by the model, and write the modelled anti-noise to the zeroed target.

    The modified structure passes the output through the model. The plain one applies the weights
    to the filtered reference, so that an engine with those weights sees the measured error.
    """
    status, references = state.status.view(STATUS)[0], len(state.reference)
    gain = status.gain * status.limiter_gain
    for mic in range(len(state.error)):
        for channel in range(len(state.weights)):
            filtered, path = state.filtered[mic, channel], config.model[mic, channel // references]
            _add_filtered(filtered, path, state.reference[channel % references], start, stop, 1.0)
            if not config.is_modified:
                weights = state.weights[channel]
                _add_filtered(state.target[mic], weights, filtered, start, stop, gain)
    if config.is_modified:
        _add_path_output(state.target, config.model, state.output, start, stop, 1.0)


def _measure_anti_noise(state: LoopState, start: int, stop: int) -> None:
    """Measure the output, and the anti-noise while the target holds nothing else."""
    status, count = state.status.view(STATUS)[0], stop - start
    energy, rate = (
        _compute_energy(state.target, start, stop),
        min(count * ANTI_NOISE_POWER_RATE, 1.0),
    )
    status.anti_noise_energy += energy
    status.output_energy += _compute_energy(state.output, start, stop)
    status.anti_noise_power += rate * (energy / count - status.anti_noise_power)


def _detect_overload(state: LoopState) -> None:
    """Mute the output at once if the anti-noise and the error both outgrow the baseline."""
    status, error_power = state.status.view(STATUS)[0], 0.0
    for mic in range(len(state.error)):
        error_power += state.error_power[mic]
    is_strong = status.anti_noise_power > OVERLOAD_RATIO * status.baseline_power
    if is_strong and error_power > status.baseline_power:
        status.gain, status.target_gain, status.has_overload = 0.0, 0.0, 1.0


def _compute_energy(signals: Array, start: int, stop: int) -> float:
    energy = 0.0
    for row in range(len(signals)):
        energy += _compute_dot(signals[row][start:stop], signals[row][start:stop])
    return energy


def _add_clipped_error(config: LoopConfig, state: LoopState, start: int, stop: int) -> None:
    """Add the error to the target, and measure it with its outliers clipped."""
    status = state.status.view(STATUS)[0]
    clip_ratio = CLIP_POWER_RATIO * _measure_reference(state, status, start, stop)
    for mic in range(len(state.error)):
        power, energy = state.error_power[mic], 0.0
        errors, targets = state.error[mic], state.target[mic]
        for n in range(start, stop):
            error = errors[n]
            if error * error > clip_ratio * power > 0:
                error = math.copysign(math.sqrt(clip_ratio * power), error)
            power = (1 - ERROR_POWER_RATE) * power + ERROR_POWER_RATE * error * error
            energy += error * error
            targets[n] += error if config.clips_target else errors[n]
        state.error_power[mic] = power * (energy > 0)  # digital silence predicts no level
        status.error_energy += energy


def _measure_reference(state: LoopState, status: Any, start: int, stop: int) -> float:
    """Update the reference's meters, and return its short-term over its long-term power.

    An error that follows an onset or an impact in the reference is no outlier.
    """
    count, energy = stop - start, _compute_energy(state.reference, start, stop)
    status.reference_energy += energy
    for n in range(start, stop):
        status.reference_peak = max(status.reference_peak, _get_peak(state.reference, n))
    decay = 1 / (1 + count / state.weights.shape[1])
    status.reference_envelope = max(energy / count, decay * status.reference_envelope)
    ratio = status.reference_envelope / max(status.reference_power, 1e-300)
    rate = min(count * REFERENCE_POWER_RATE, 1.0)
    status.reference_power += rate * (energy / count - status.reference_power)
    return max(ratio, 1.0)


def _write_engine_input(state: LoopState, link: EngineLink, start: int, stop: int) -> None:
    """Write x and d. Several microphones take turns, each with an explicit regressor."""
    mics, channels, length = len(state.error), len(state.weights), len(link.d)
    lag_count = len(link.x) // (channels * length)
    for mic in range(mics):
        for n in range(stop - start):
            link.d[n * mics + mic] = state.target[mic, start + n]
        for lag in range(lag_count):
            for channel in range(channels):
                row = link.x[(lag * channels + channel) * length + mic :]
                signal = state.filtered[mic, channel][start - lag :]
                for n in range(stop - start):
                    store(row, n * mics, load(signal, n, 1))


def _run_engine(state: LoopState, link: EngineLink) -> None:
    """Adapt on one interval, and copy the engine's weights to the controller."""
    driver, arguments, loop = link.addresses
    call_at(driver, arguments, loop, link.x, link.d, link.adapt, link.output, link.error, link.code)
    channels, taps = state.weights.shape
    vectorized_taps = taps - taps % _COPY_WIDTH if channels == 1 else 0
    for channel in range(channels):
        row = state.weights[channel]
        for lag in range(0, vectorized_taps, _COPY_WIDTH):
            store(row, taps - _COPY_WIDTH - lag, reverse(load(link.weights, lag, _COPY_WIDTH)))
        for lag in range(vectorized_taps, taps):
            row[taps - 1 - lag] = link.weights[lag * channels + channel]


GENERATE_OUTPUT = Kernel(_generate_output, allocates=False)
RUN_LOOP = Kernel(_run_loop, allocates=False)
