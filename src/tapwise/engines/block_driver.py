"""The compiled driver of every loop: it fills the delay line and checks the output for divergence.

It calls the loop by address, so that it is compiled once for all combinations of parts.
"""

import math
from typing import Any, NamedTuple

from tapwise.engines.plan import METERS as METERS
from tapwise.engines.plan import PADDING, SampleBlock
from tapwise.engines.plan import PEAK_D as PEAK_D
from tapwise.engines.plan import PEAK_X as PEAK_X
from tapwise.engines.plan import SAMPLE_COUNT as SAMPLE_COUNT
from tapwise.engines.plan import START_GAIN as START_GAIN
from tapwise.engines.plan import is_overshoot as is_overshoot
from tapwise.jit import call_at
from tapwise.jit.vectors import load, reduce_max, reduce_sum, reverse, store, widen, zero_like
from tapwise.ops import Array, abs2, maximum, where

# Maintenance runs at multiples of this index in the whole stream, so it is independent of chunking.
MAINTENANCE_PERIOD = 512

_VECTOR_WIDTH = 16
_FLUSH_THRESHOLD = 1e-30  # weights that decay below this would become denormals, which are slow


class DriverConfig(NamedTuple):
    stride: int
    size: int
    max_block_length: int
    retained_length: int  # elements of the delay line that the next block reads
    tolerance: float


def run_blocks(
    loop: int,
    x: Array,
    d: Array,
    adapt: Array,
    output: Array,
    error: Array,
    history: Array,
    every: int,
    config: DriverConfig,
    delay_line: Array,
    meters: Array,
    arrays: tuple[Any, ...],
) -> int:
    """Run ``loop`` over x and d in blocks. Return 0, or the end of the block that diverged."""
    weights, start, stride = arrays[0], 0, config.stride
    recorder = history, every, -(-int(meters[SAMPLE_COUNT]) // every) if every else 0
    retained_offset = PADDING + config.max_block_length * stride
    while start < len(d):
        sample_count = int(meters[SAMPLE_COUNT])
        until_maintenance = MAINTENANCE_PERIOD - sample_count % MAINTENANCE_PERIOD
        length = min(len(d) - start, config.max_block_length, until_maintenance)
        stop, newest_offset = start + length, retained_offset - length * stride
        new_inputs = delay_line[newest_offset:retained_offset]
        _interleave_reversed(new_inputs, x[start:], len(d), stride)
        block = SampleBlock(
            delay_line, retained_offset - stride, stride, config.size, sample_count,
            d[start:stop], adapt[start:stop], output[start:stop], recorder, meters,
        )  # fmt: skip
        call_at(loop, block, *arrays)
        _compute_errors(block.target, block.output, error[start:stop])
        if not _check_block(block, new_inputs, weights, config):
            return stop
        last_vector = (config.retained_length - 1) // _VECTOR_WIDTH * _VECTOR_WIDTH
        for offset in range(last_vector, -1, -_VECTOR_WIDTH):
            inputs = load(delay_line, newest_offset + offset, _VECTOR_WIDTH)
            store(delay_line, retained_offset + offset, inputs)
        meters[SAMPLE_COUNT] = sample_count + length
        if length == until_maintenance:
            flush_tiny_weights(weights, config.size)
        start = stop
    return 0


def compute_divergence_limit(meters: Array, tolerance: float) -> float:
    """Compute the squared output above which the filter has diverged."""
    return tolerance**2 * (meters[PEAK_D] + (1 + meters[START_GAIN]) * meters[PEAK_X])


def _interleave_reversed(destination: Array, x: Array, channel_stride: int, channels: int) -> None:
    """Copy the first samples of each channel of x to ``destination``, newest sample first."""
    length = len(destination) // channels
    vectorized_length = length - length % _VECTOR_WIDTH if channels == 1 else 0
    for sample in range(0, vectorized_length, _VECTOR_WIDTH):
        store(destination, length - _VECTOR_WIDTH - sample, reverse(load(x, sample, _VECTOR_WIDTH)))
    for channel in range(channels):
        for sample in range(vectorized_length, length):
            index = (length - 1 - sample) * channels + channel
            store(destination, index, load(x, channel * channel_stride + sample, 1))


def _check_block(
    block: SampleBlock, new_inputs: Array, weights: Array, config: DriverConfig
) -> bool:
    """Update the peak meters; return whether all values are finite and the output is in bounds."""
    meters = block.meters
    peak_x, peak_d = _compute_peak_power(new_inputs), _compute_peak_power(block.target)
    peak_output = _compute_peak_power(block.output)
    meters[PEAK_X], meters[PEAK_D] = max(meters[PEAK_X], peak_x), max(meters[PEAK_D], peak_d)
    limit = compute_divergence_limit(meters, config.tolerance)
    peak_weight = _compute_peak_power(weights[: config.size])
    is_finite = math.isfinite(peak_x + peak_d + peak_output + peak_weight)
    return is_finite and (peak_output <= limit or _compute_adapting_peak_power(block) <= limit)


def _compute_peak_power(signal: Array) -> float:
    """Compute the largest squared magnitude of ``signal``, or NaN if it contains NaN."""
    peak, total, vectorized_length = 0.0, 0.0, len(signal) - len(signal) % _VECTOR_WIDTH
    if vectorized_length:
        peaks = totals = zero_like(widen(load(signal, 0, _VECTOR_WIDTH))).real
        for sample in range(0, vectorized_length, _VECTOR_WIDTH):
            powers = abs2(widen(load(signal, sample, _VECTOR_WIDTH)))
            peaks, totals = maximum(peaks, powers), totals + powers
        peak, total = reduce_max(peaks), reduce_sum(totals)
    for sample in range(vectorized_length, len(signal)):
        power = abs2(widen(load(signal, sample, 1)))
        peak, total = max(peak, power), total + power
    return math.nan if math.isnan(total) else peak


def _compute_adapting_peak_power(block: SampleBlock) -> float:
    """Compute the largest squared output at the samples where the filter adapts."""
    peak = 0.0
    for sample in range(len(block.output)):
        if block.adapt[sample]:
            peak = max(peak, abs2(widen(load(block.output, sample, 1))))
    return peak


def _compute_errors(target: Array, output: Array, error: Array) -> None:
    for sample in range(len(error)):
        error[sample] = target[sample] - output[sample]


def flush_tiny_weights(weights: Array, size: int) -> None:
    for tap in range(0, size, _VECTOR_WIDTH):
        weight = load(weights, tap, _VECTOR_WIDTH)
        is_tiny = abs(weight.real) + abs(weight.imag) < _FLUSH_THRESHOLD
        store(weights, tap, where(is_tiny, 0.0, weight))
