"""Subband adaptation of full-band weights: the delayless multiband structure.

Filtering x and d alike leaves the system unchanged, so each band's regressor and target are a
valid sample for the inner loop. The bands take turns, one for each input sample, which decimates
each by their number. The output is that of the full-band weights, so it has no delay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapwise.algorithms.wrappers import Subband
from tapwise.engines.gradient import builder
from tapwise.engines.plan import (
    PADDING,
    FilterLayout,
    Plan,
    SampleBlock,
    detect_overshoot,
    get_regressor_offset,
    record_weights,
)
from tapwise.engines.transform_domain import wrap_plan
from tapwise.jit import placeholder
from tapwise.jit.vectors import (
    aligned_zeros,
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, ratio, sqrt
from tapwise.parts.followers import ErrorScale

inner_loop: Callable[..., None] = placeholder()

_WIDTH = 8
_ANALYSIS_TAPS_PER_BAND = 8
_MIN_ENERGY_FRACTION = 1e-6  # of the mean; bounds the gain of an empty band
_MIN_ROBUST_SHRINKAGE = 0.25  # of a band's error, if the loss estimates its width from the errors
_GOLDEN_FRACTION = 0.6180339887498949  # its multiples modulo 1 are evenly distributed
_KAISER_BETA = 6.0  # a stopband of about 63 dB
_CUTOFF_RATIO = 1.2  # to half a band's width, so that adjacent bands cross near -3 dB


class _FilterBank(NamedTuple):
    floor: float
    min_shrinkage: float
    resets_on_overshoot: bool
    responses: Array  # (bands, length)
    input_responses: Array  # the same with zeros between taps, to step over the other channels
    scaled_line: Array  # scratch: one spare sample, then a band's delay line
    signals: Array  # scratch: a band's target and output


def design_analysis_filters(bands: int) -> Array:
    """Return cosine-modulated band-pass filters of unit energy, shaped (bands, length)."""
    length, band = _ANALYSIS_TAPS_PER_BAND * bands, np.arange(bands)[:, None]
    time = np.arange(length) - (length - 1) / 2
    prototype = np.sinc(_CUTOFF_RATIO * time / (2 * bands)) * np.kaiser(length, _KAISER_BETA)
    responses = prototype * np.cos(np.pi * (band + 0.5) / bands * time + (-1) ** band * np.pi / 4)
    return responses / np.linalg.norm(responses, axis=1, keepdims=True)


def build_plan(algorithm: Subband, layout: FilterLayout) -> Plan:
    inner, (_, channels, dtype) = builder.build_plan(algorithm.inner, layout), layout
    responses = design_analysis_filters(algorithm.bands).astype(dtype)
    bands, length = responses.shape
    input_responses = np.zeros((bands, length * channels), dtype)
    input_responses[:, ::channels] = responses
    line_length = layout.size + max(inner.lookback, bands) * channels + PADDING
    estimates_width = isinstance(getattr(algorithm.inner.loss, "width", None), ErrorScale)
    bank = _FilterBank(
        floor=float(algorithm.floor),
        min_shrinkage=_MIN_ROBUST_SHRINKAGE if estimates_width else 0.0,
        resets_on_overshoot=inner.resets_on_overshoot,
        responses=responses,
        input_responses=input_responses,
        scaled_line=aligned_zeros(channels + line_length, dtype),
        signals=np.zeros(2, dtype),
    )
    state = {
        "band_lines": np.zeros((bands, line_length), dtype),
        "band_energies": np.zeros(bands),
        "targets": np.zeros(length + _WIDTH, dtype),  # newest first
    }
    passes = 4 + input_responses.size * channels // layout.size
    return wrap_plan(inner, _run_subband_loop, state, bank, lookback=bands + length, passes=passes)


def _run_subband_loop(
    block: SampleBlock, weights: Array, lines: Array, energies: Array, targets: Array, *rest: Any
) -> None:
    inner_arguments, bank, size, stride = rest[:-1], rest[-1], block.size, block.stride
    for n in range(len(block.target)):
        regressor = block.delay_line[get_regressor_offset(block, n) :]
        output = _compute_dot_product(weights, regressor, size)
        if bank.resets_on_overshoot and detect_overshoot(block, n, output, 1):
            output = zero_like(output)
            for tap in range(size):
                weights[tap] = 0
        block.output[n] = output
        record_weights(block, n, weights)

        # A target that must not be learnt from is replaced by the output, whose error is zero.
        _shift(targets, 1, len(targets) - _WIDTH)
        targets[0] = block.target[n] if block.adapt[n] else output
        band = (block.sample_count + n) % len(lines)
        energies[band] = _update_band(
            lines[band], bank.input_responses[band], regressor, block, len(lines)
        )
        if not block.adapt[n]:
            continue

        mean_energy = 0.0
        for energy in energies:
            mean_energy += energy / len(energies)
        # Scaling the regressor and the target alike gives every band the mean energy. The floor
        # shrinks the error instead, since a normalised step would undo a smaller scale.
        gain = sqrt(ratio(mean_energy, energies[band] + _MIN_ENERGY_FRACTION * mean_energy))
        shrinkage = ratio(energies[band], energies[band] + bank.floor * mean_energy)
        if shrinkage < bank.min_shrinkage:
            # The small errors of weak bands would set the median, and the loss would reject those
            # of the strong bands. Weak bands update less often instead, with the same weight noise.
            phase = (block.sample_count + n) // len(lines) * _GOLDEN_FRACTION % 1
            if phase >= (shrinkage / bank.min_shrinkage) ** 2:
                continue
            shrinkage = bank.min_shrinkage
        for index in range(0, lines.shape[1] - PADDING, _WIDTH):
            store(bank.scaled_line, stride + index, gain * load(lines[band], index, _WIDTH))
        responses, band_output = (
            bank.responses[band],
            _compute_dot_product(weights, lines[band], size),
        )
        band_error = _compute_dot_product(responses, targets, len(responses)) - band_output
        bank.signals[0] = gain * (band_output + shrinkage * band_error)
        sample = SampleBlock(
            bank.scaled_line, stride, stride, size, block.sample_count + n, bank.signals[:1],
            block.adapt[n : n + 1], bank.signals[1:], (block.history[0], 0, 0), block.meters[:0],
        )  # fmt: skip
        inner_loop(sample, weights, *inner_arguments)


def _update_band(
    line: Array, response: Array, inputs: Array, block: SampleBlock, bands: int
) -> float:
    """Filter the last ``bands`` samples of ``inputs`` into ``line``; return its energy."""
    new_count = bands * block.stride
    _shift(line, new_count, len(line) - PADDING)
    for index in range(new_count):
        line[index] = _compute_dot_product(response, inputs[index:], len(response))
    energy = zero_like(widen(load(line, 0, _WIDTH))).real
    for index in range(0, block.size, _WIDTH):
        energy += abs2(widen(keep_first_lanes(load(line, index, _WIDTH), block.size - index)))
    return reduce_sum(energy)


def _shift(line: Array, distance: int, length: int) -> None:
    """Move ``line[:length - distance]`` up by ``distance``; it may overrun by part of a vector."""
    for index in range((length - distance - 1) // _WIDTH * _WIDTH, -1, -_WIDTH):
        store(line, index + distance, load(line, index, _WIDTH))


def _compute_dot_product(padded: Array, values: Array, length: int) -> Value:
    """Compute ``padded[:length] @ values[:length]``; ``padded`` ends in zeros or whole vectors."""
    total = zero_like(load(padded, 0, _WIDTH))
    for index in range(0, length, _WIDTH):
        total = multiply_add(total, load(padded, index, _WIDTH), load(values, index, _WIDTH))
    return reduce_sum(total)
