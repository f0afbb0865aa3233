"""The look-ahead loop for long real filters, with FFTs for its passes over the taps.

Partitioned fast correlation gives a whole block's outputs from the weights at its start, and the
inner products of the previous regressor with every regressor of the block. Those products then
slide with the input, and each update ``c u`` adds ``c (u · u')`` to the output of each later
regressor u'. A last fast correlation applies all the updates. The result equals that of
`tapwise.engines.gradient.sample_loop` up to rounding (Benesty and Duhamel, 1992).

Like the delay line, the arrays here run backwards in time: sample n has index ``_LENGTH - 1 - n``.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tapwise.dsp.fft import (
    FFT_LANES,
    FftPlan,
    allocate_aligned,
    compute_fft,
    compute_inverse_fft,
    create_fft_plan,
)
from tapwise.dsp.spectrum_kernels import clear_row
from tapwise.engines.block_driver import MAINTENANCE_PERIOD
from tapwise.engines.gradient import lookahead
from tapwise.engines.gradient.lookahead import run_lookahead_loop
from tapwise.engines.gradient.sample_loop import (
    evaluate_loss_and_step,
    measure_sample,
    reset_on_overshoot,
)
from tapwise.engines.plan import FilterLayout, SampleBlock, get_regressor_offset
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vectors import cast, load, make_complex, multiply_add, store, widen
from tapwise.ops import Array, Value, conj
from tapwise.parts.protocols import WeightStatistics

SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
WIDTH: int = placeholder()

_LENGTH = MAINTENANCE_PERIOD  # of the longest block, and of a partition of the taps
# The transforms are amortised from these sizes.
MIN_TAPS, _MIN_SAMPLES = 3 * _LENGTH, _LENGTH // 3
# An FFT's rounding error is relative to all its input. So it is used only if the inputs that are
# in every regressor of the block have this fraction of the energy.
_MIN_COMMON_ENERGY_FRACTION = 0.1


class FftScratch(NamedTuple):
    table: Array  # for `run_lookahead_loop`
    plan: FftPlan
    frame: Array  # two partitions long
    segments: Array  # spectra of the zero-padded input: the block, then the previous regressor
    spectra: Array  # three temporary spectra
    outputs: Array
    correlations: Array  # of the current regressor with the regressor of each later sample
    coefficients: Array


_create_cached_fft_plan = cache(create_fft_plan)


def allocate_scratch(layout: FilterLayout) -> tuple[Array, FftScratch]:
    """Allocate the last two arguments of `run_fft_lookahead_loop`."""
    dtype, complex_dtype = layout.dtype, np.promote_types(layout.dtype, np.complex64)
    polyphase_buffer, table = lookahead.allocate_scratch(layout)
    frame, outputs, correlations, coefficients = allocate_aligned(4, 2 * _LENGTH, dtype=dtype)
    work = allocate_aligned(2, 2 * _LENGTH, dtype=dtype)
    plan = _create_cached_fft_plan(_LENGTH, dtype)._replace(work=work)
    segments = allocate_aligned(-(-layout.size // _LENGTH) + 1, _LENGTH, dtype=complex_dtype)
    spectra = allocate_aligned(3, _LENGTH, dtype=complex_dtype)
    return polyphase_buffer, FftScratch(
        table, plan, frame, segments, spectra, outputs, correlations, coefficients
    )


def run_fft_lookahead_loop(
    block: SampleBlock,
    weights: Array,
    packed_states: Array,
    packed_settings: Array,
    polyphase_buffer: Array,
    scratch: FftScratch,
) -> None:
    """Filter and adapt over ``block``; without FFTs if it is short or its level changes much."""
    length, size, line = len(block.target), block.size, block.delay_line
    inputs = line[block.start + 1 - length :][: length + size]
    if not (length >= _MIN_SAMPLES and _is_level_steady(inputs, length)):
        run_lookahead_loop(
            block, weights, packed_states, packed_settings, polyphase_buffer, scratch.table
        )
        return
    settings, states = unpack(packed_settings, SETTINGS, 1), unpack(packed_states, STATES, 1)
    outputs, correlations, coefficients = (
        scratch.outputs,
        scratch.correlations,
        scratch.coefficients,
    )
    _correlate_with_inputs(scratch, inputs, weights[:size])
    clear_row(coefficients)
    energy, taps = widen(correlations[_LENGTH]), float(size)
    for n in range(length):
        index, offset = _LENGTH - 1 - n, get_regressor_offset(block, n)
        if reset_on_overshoot(block, n, outputs[index], weights):
            clear_row(outputs)
            clear_row(coefficients)
        block.output[n] = output = outputs[index]
        entering, leaving = load(line, offset, 1), load(line, offset + size, 1)
        energy += widen(entering) * entering - widen(leaving) * leaving
        if block.adapt[n]:
            statistics = WeightStatistics(taps, float(block.sample_count + n), 0.0, 0.0, 0.0)
            sample = measure_sample(block, n, output, energy, energy / taps, 0.0)
            states, update, step = evaluate_loss_and_step(settings, states, (statistics, sample))
            coefficients[index] = update.score * step
        _correct_later_outputs(block, n, scratch, entering, leaving)
    _apply_updates(scratch, weights[:size])
    pack(packed_states, states)


def _is_level_steady(inputs: Array, length: int) -> bool:
    common = _compute_energy(inputs[length : len(inputs) - length])
    return common >= _MIN_COMMON_ENERGY_FRACTION * _compute_energy(inputs)


def _compute_energy(signal: Array) -> float:
    energy = 0.0
    for index in range(len(signal)):
        energy += widen(load(signal, index, 1)) * load(signal, index, 1)
    return energy


def _transform_segment(scratch: FftScratch, segment: Array, start: int, spectrum: Array) -> None:
    """Transform a frame that holds ``segment`` from index ``start``, and is zero elsewhere."""
    clear_row(scratch.frame)
    for index in range(len(segment)):
        store(scratch.frame, start + index, load(segment, index, 1))
    compute_fft(scratch.plan, scratch.frame, spectrum)


def _load_frame_spectrum(segments: Array, partition: int, index: int) -> Value:
    """Load bins of the frame made of two adjacent segments. A delay of half a frame is ``1j``."""
    first, second = (
        load(segments[partition], index, FFT_LANES),
        load(segments[partition + 1], index, FFT_LANES),
    )
    return make_complex(first.real - second.imag, first.imag + second.real)


def _correlate_with_inputs(scratch: FftScratch, inputs: Array, weights: Array) -> None:
    """Fill ``segments``, and correlate the weights and the previous regressor with the inputs."""
    segments, length = scratch.segments, len(inputs) - len(weights)
    spectrum, outputs, correlations = scratch.spectra[0], scratch.spectra[1], scratch.spectra[2]
    clear_row(outputs)
    clear_row(correlations)
    _transform_segment(scratch, inputs[:length], _LENGTH - length, segments[0])
    for partition in range(len(segments) - 1):
        tap, segment = partition * _LENGTH, segments[partition + 1]
        _transform_segment(scratch, inputs[length + tap :][:_LENGTH], 0, segment)
        _transform_segment(scratch, weights[tap:][:_LENGTH], 0, spectrum)
        for index in range(0, _LENGTH, FFT_LANES):
            frame = _load_frame_spectrum(segments, partition, index)
            _accumulate_correlation(outputs, spectrum, frame, index)
            _accumulate_correlation(correlations, segment, frame, index)
    compute_inverse_fft(scratch.plan, outputs, scratch.outputs)
    compute_inverse_fft(scratch.plan, correlations, scratch.correlations)


def _accumulate_correlation(total: Array, spectrum: Array, frame: Value, index: int) -> None:
    template = conj(load(spectrum, index, FFT_LANES))
    store(total, index, multiply_add(load(total, index, FFT_LANES), template, frame))


def _correct_later_outputs(
    block: SampleBlock, n: int, scratch: FftScratch, entering: Value, leaving: Value
) -> None:
    """Slide the correlations to sample ``n``, and add its update to the outputs that follow it."""
    outputs, correlations, line = scratch.outputs, scratch.correlations, block.delay_line
    offset, stop = block.start + 1 - _LENGTH, _LENGTH - 1 - n
    like = load(outputs, 0, WIDTH)
    coefficient = cast(scratch.coefficients[stop], like)
    entering, leaving = cast(entering, like), cast(-leaving, like)
    for index in range((_LENGTH - len(block.target)) // WIDTH * WIDTH, stop, WIDTH):
        products = load(correlations, index + 1, WIDTH)
        products = multiply_add(products, entering, load(line, offset + index, WIDTH))
        products = multiply_add(products, leaving, load(line, offset + index + block.size, WIDTH))
        store(correlations, index, products)
        store(outputs, index, multiply_add(load(outputs, index, WIDTH), coefficient, products))


def _apply_updates(scratch: FftScratch, weights: Array) -> None:
    """Add to ``weights`` the correlation of the update coefficients with the inputs."""
    spectrum, gradient = scratch.spectra[0], scratch.spectra[1]
    compute_fft(scratch.plan, scratch.coefficients, spectrum)
    for partition in range(len(scratch.segments) - 1):
        for index in range(0, _LENGTH, FFT_LANES):
            frame = _load_frame_spectrum(scratch.segments, partition, index)
            store(gradient, index, conj(load(spectrum, index, FFT_LANES)) * frame)
        compute_inverse_fft(scratch.plan, gradient, scratch.frame)
        taps = weights[partition * _LENGTH :][:_LENGTH]
        for tap in range(len(taps)):
            store(taps, tap, load(taps, tap, 1) + load(scratch.frame, tap, 1))
