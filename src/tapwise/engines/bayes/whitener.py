"""Prewhitening, which lets the sparse Bayesian filter treat its taps as independent.

One prediction-error filter is applied to x and to d, which leaves the system between them
unchanged. Each fit whitens the whole regressor again, so both always use the same coefficients.
"""

import numpy as np

from tapwise.engines.bayes.state import MAX_WHITENER_ORDER, BayesState
from tapwise.jit import placeholder
from tapwise.jit.vectors import (
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, conj

WIDTH: int = placeholder()

AUTOCORRELATION_MEMORY_SAMPLES = 700.0  # about one syllable of speech
DIAGONAL_LOADING = 0.025  # bands below this relative power are not amplified, nor is their noise
WARMUP_SAMPLES_PER_COEFFICIENT = 12.0  # before the autocorrelation estimate is reliable
MIN_RELATIVE_CHANNEL_POWER = 1e-12

_RING_MASK = MAX_WHITENER_ORDER - 1


def fit_whitener(state: BayesState, line: Array, offset: int) -> None:
    """Add the interval of `line` from `offset` to the autocorrelation, and refit the predictor."""
    config, autocorrelation = state.config, state.autocorrelation
    order, length = config.whitener_order, config.refit_interval * state.stride
    memory = AUTOCORRELATION_MEMORY_SAMPLES
    decay = memory / (memory + config.refit_interval)
    for lag in range(order + 1):
        delayed = line[offset + lag * state.stride :]
        product = _correlate_channels(state, line[offset:], delayed, length)
        if lag == 0 and product.real < config.min_power:
            return
        autocorrelation[lag] = decay * autocorrelation[lag] + product
    warmup = WARMUP_SAMPLES_PER_COEFFICIENT * order / (state.scalars.sample_count + 1)
    loading, coefficients = DIAGONAL_LOADING + warmup**2, state.coefficients[: order + 1]
    state.scalars.spectral_spread = _solve_levinson(autocorrelation, loading, coefficients)


def whiten_input(
    state: BayesState, line: Array, offset: int, whitened_offset: int, length: int
) -> None:
    """Filter `length` elements of `line` from `offset` into `state.whitened`."""
    for index in range(0, length, WIDTH):
        filtered = load(line, offset + index, WIDTH)
        for lag in range(1, state.config.whitener_order + 1):
            delayed = load(line, offset + index + lag * state.stride, WIDTH)
            filtered = multiply_add(filtered, state.coefficients[lag], delayed)
        store(state.whitened, whitened_offset + index, filtered)


def compute_target_correction(state: BayesState, time: int) -> Value:
    """Return the term that the prediction-error filter adds to sample `time` of d."""
    targets = state.clean_targets
    correction = zero_like(targets[0])
    for lag in range(state.config.whitener_order, 0, -1):  # the newest is computed last
        correction += state.coefficients[lag] * targets[np.uintp((time - lag) & _RING_MASK)]
    return correction


def store_clean_target(state: BayesState, time: int, target: Value) -> None:
    state.clean_targets[np.uintp(time & _RING_MASK)] = target


def update_channel_scales(state: BayesState, line: Array, offset: int) -> None:
    """Scale each channel's prior by its inverse power, so that its unit does not matter."""
    energy, stride = state.channel_energy, state.stride
    mean_energy = state.config.min_power
    for channel in range(stride):
        for sample in range(state.config.block_length):
            energy[channel] += abs2(widen(line[offset + sample * stride + channel]))
        mean_energy += energy[channel] / stride
    for channel in range(stride):
        power = max(energy[channel] / mean_energy, MIN_RELATIVE_CHANNEL_POWER)
        state.channel_power[channel] = power
        state.prior_scale[channel] = 1 / power if energy[channel] > 0 else 0.0
    for tap in range(stride, len(state.prior_scale)):
        state.channel_power[tap] = state.channel_power[tap - stride]
        state.prior_scale[tap] = state.prior_scale[tap - stride]


def _correlate_channels(state: BayesState, newer: Array, older: Array, length: int) -> Value:
    """Return ``sum(prior_scale * newer * conj(older))`` over `length` interleaved elements."""
    sums = widen(zero_like(load(newer, 0, WIDTH)))
    period = length if state.stride == 1 else state.stride  # over which `prior_scale` repeats
    for start in range(0, length, period):
        for index in range(0, period, WIDTH):
            scale = load(state.prior_scale, index * (state.stride > 1), WIDTH)
            scale = keep_first_lanes(scale, period - index)
            scaled = widen(load(newer, start + index, WIDTH)) * widen(scale)
            sums = multiply_add(sums, scaled, conj(widen(load(older, start + index, WIDTH))))
    return reduce_sum(sums)


def _solve_levinson(autocorrelation: Array, loading: float, coefficients: Array) -> float:
    """Write the prediction-error filter to `coefficients`, up to the last stable order.

    Return the mean of the autoregressive spectrum times the mean of its inverse.
    """
    for lag in range(len(coefficients)):
        coefficients[lag] = lag == 0
    error_power = autocorrelation[0].real * (1 + loading)
    for order in range(1, len(coefficients)):
        reflection = zero_like(autocorrelation[0])
        for lag in range(order):
            reflection -= coefficients[lag] * autocorrelation[order - lag]
        reflection *= 1 / error_power
        if not abs2(reflection) < 1:
            break
        error_power *= 1 - abs2(reflection)
        for lag in range(order // 2 + 1):
            low, high = coefficients[lag], coefficients[order - lag]
            coefficients[lag] = low + reflection * conj(high)
            coefficients[order - lag] = high + reflection * conj(low)
    energy = 0.0
    for coefficient in coefficients:
        energy += abs2(coefficient)
    return autocorrelation[0].real * energy / error_power
