"""The look-ahead gradient loop for uniform gains and no penalty: one pass per four samples.

A pass over the taps applies one group of updates and computes a group of outputs from those
weights. It is delayed by one group, so that it does not depend on the newest errors. Each output
is then corrected for the pending updates: an update ``c conj(u')`` adds ``c (u · conj(u'))`` to
it, and those inner products are sliding correlations of the input. The result equals that of
`tapwise.engines.gradient.sample_loop` up to rounding.

Long filters use a polyphase layout, in which every vector is aligned. The taps are split into
``WIDTH`` segments of equal length, one per lane, so a row holds taps that are one segment length
apart. The delay line has the same layout, so a delay of one sample is an offset of one row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapwise.engines.block_driver import MAINTENANCE_PERIOD
from tapwise.engines.gradient.sample_loop import (
    evaluate_loss_and_step,
    make_tap_loop,
    measure_sample,
    reset_on_overshoot,
)
from tapwise.engines.plan import PADDING, PEAK_D, FilterLayout, SampleBlock, is_overshoot
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vector_tuples import (
    accumulate_products,
    add_conjugate_products,
    load_windows,
    reduce_sums,
    repeat,
)
from tapwise.jit.vectors import (
    aligned_zeros,
    cast,
    extract_first_lane,
    get_register_width,
    keep_first_lanes,
    load,
    shift_in,
    store,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, conj, maximum, minimum
from tapwise.parts.protocols import WeightStatistics

SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
WIDTH: int = placeholder()
RESETS_ON_OVERSHOOT: bool = placeholder()

_GROUP_SIZE = 4
LAG_COUNT = 2 * _GROUP_SIZE  # an output has at most LAG_COUNT - 1 pending updates
_OUTPUT_OFFSET = _GROUP_SIZE * LAG_COUNT  # in the table, after each sample's correlations
_OVERRUN = LAG_COUNT + _GROUP_SIZE  # samples past the end for which the last pass computes outputs

# Sliding sums retain the rounding errors of a high-level passage, so they are recomputed when the
# energy falls to this fraction of its peak.
_RECOMPUTE_ENERGY_RATIO = 1e-2
# The conversion to the polyphase layout is amortised from these sizes.
_MIN_POLYPHASE_ROWS, _MIN_POLYPHASE_SAMPLES = 16, 64


def allocate_scratch(layout: FilterLayout) -> tuple[Array, Array]:
    """Allocate the polyphase buffer and the correlation table of `run_lookahead_loop`."""
    extra_length = (MAINTENANCE_PERIOD + _OVERRUN + LAG_COUNT) * get_register_width(layout.dtype)
    return (
        aligned_zeros(2 * (layout.size + PADDING) + extra_length, layout.dtype),
        aligned_zeros(_OUTPUT_OFFSET + _GROUP_SIZE, np.promote_types(layout.dtype, float)),
    )


def run_lookahead_loop(
    block: SampleBlock,
    weights: Array,
    packed_states: Array,
    packed_settings: Array,
    polyphase_buffer: Array,
    table: Array,
) -> None:
    """Filter and adapt over ``block``, restarting at each output that may be an overshoot."""
    settings, states = unpack(packed_settings, SETTINGS, 1), unpack(packed_states, STATES, 1)
    start: Any = np.intp(0)  # with a literal 0, Numba would compile each helper twice
    first_tested = start
    while True:
        remainder = SampleBlock(
            block.delay_line, block.start - start, 1, block.size, block.sample_count + start,
            block.target[start:], block.adapt[start:], block.output[start:], None, block.meters,
        )  # fmt: skip
        scratch = polyphase_buffer, table
        length, states = _run_groups(remainder, weights, settings, states, scratch, first_tested)
        start, first_tested = start + length, np.intp(1)
        if start == len(block.target):
            break
        reset_on_overshoot(block, start, block.output[start], weights)
    pack(packed_states, states)


def _run_groups(
    block: SampleBlock,
    weights: Array,
    settings: Any,
    states: Any,
    scratch: tuple[Array, Array],
    first_tested: int,
) -> tuple[int, Any]:
    """Process ``block`` in groups; return the number of samples processed and the new states.

    It stops before the first sample from ``first_tested`` that overshoots the stored peak of d.
    """
    polyphase_buffer, table = scratch
    target_peak = block.meters[PEAK_D] if len(block.meters) else np.inf
    delay_line, length = block.delay_line, len(block.target)
    # The remaining taps, and all taps of a short filter, stay in their original layout.
    is_polyphase = block.size >= _MIN_POLYPHASE_ROWS * WIDTH and length >= _MIN_POLYPHASE_SAMPLES
    row_count = block.size // WIDTH if is_polyphase else 0
    newest_offset, polyphase_size = block.start + 1 - length - _OVERRUN, row_count * WIDTH
    weight_rows, input_rows = polyphase_buffer, polyphase_buffer[polyphase_size:]
    if row_count:
        _convert_to_polyphase(weights, row_count, weight_rows, row_count)
        old_rows = input_rows[(length + _OVERRUN) * WIDTH :]
        _convert_to_polyphase(
            delay_line[block.start + 1 :], row_count, old_rows, row_count + LAG_COUNT
        )
        _prepend_polyphase_rows(
            delay_line[newest_offset:], row_count, input_rows, length + _OVERRUN
        )

    # Update coefficients, newest first: those that the next pass applies, and the later group.
    pending = zeros = repeat(zero_like(table[0]), _GROUP_SIZE)
    zero_vectors = coefficients = repeat(zero_like(load(delay_line, 0, WIDTH)), _GROUP_SIZE)
    correlations = _compute_correlations(block, block.start + 1)
    peak_energy = extract_first_lane(correlations).real
    start: Any = np.intp(0)
    while start < length + LAG_COUNT:
        if start < length:
            correlations, peak_energy = _tabulate_correlations(
                block, start, correlations, peak_energy, table
            )
        offset = block.start - start - _GROUP_SIZE + 1  # of the group's last regressor
        sums = zero_vectors
        row_offset = (offset - newest_offset) * WIDTH
        sums = _update_polyphase_weights(
            row_count, sums, weight_rows, input_rows, row_offset, coefficients
        )
        context = weights, delay_line, polyphase_size, offset, coefficients
        sums = _update_weights(block.size - polyphase_size, sums, context)
        store(table, _OUTPUT_OFFSET, reduce_sums(sums))
        carry = np.intp(0), length, pending + zeros[1:], states
        group = block, start, settings, table, target_peak, first_tested
        _, length, newest, states = _process_group(carry, group)
        coefficients = _broadcast_group(pending, sums[0])
        pending, start = newest[:_GROUP_SIZE], start + _GROUP_SIZE
    _convert_from_polyphase(weight_rows, row_count, weights)
    return length, states


def _broadcast_group(values: Any, like: Value) -> Any:
    return (
        cast(values[0], like),
        cast(values[1], like),
        cast(values[2], like),
        cast(values[3], like),
    )


def _unroll_twice(body: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Unroll a loop by hand, to remove its counters. The compiler unrolls no loops."""
    return lambda carry, context: body(body(carry, context), context)


@_unroll_twice
@_unroll_twice
def _process_group(carry: Any, context: Any) -> Any:
    """Correct one sample's output for the pending updates, and compute its update coefficient."""
    index, length, coefficients, states = carry
    block, start, settings, table, target_peak, first_tested = context
    n, coefficient = start + index, zero_like(coefficients[0])
    if n < length:
        correlations = load_windows(table, index * LAG_COUNT, LAG_COUNT, 1, 1)
        uncorrected = load(table, _OUTPUT_OFFSET + _GROUP_SIZE - 1 - index, 1)
        output = add_conjugate_products(uncorrected, coefficients, correlations[1:])
        store(block.output, n, output)
        if block.adapt[np.uintp(n)]:
            if (
                RESETS_ON_OVERSHOOT
                and is_overshoot(abs2(output), target_peak)
                and n >= first_tested
            ):
                length = n
            else:
                taps, energy, overlap = (
                    float(block.size),
                    correlations[0].real,
                    conj(correlations[1]),
                )
                statistics = WeightStatistics(taps, float(block.sample_count + n), 0.0, 0.0, 0.0)
                sample = measure_sample(block, n, output, energy, energy / taps, overlap)
                states, update, step = evaluate_loss_and_step(
                    settings, states, (statistics, sample)
                )
                coefficient = update.score * step
    shifted = (coefficient,) + coefficients[:-1]  # noqa: RUF005  (Numba cannot unpack here)
    return index + 1, length, shifted, states


def _tabulate_correlations(
    block: SampleBlock, start: int, correlations: Value, peak_energy: Value, table: Array
) -> tuple[Value, Value]:
    """Slide ``correlations`` over the group at ``start``, writing one table row per sample."""
    offset = block.start - start
    carry = np.intp(0), correlations, peak_energy, peak_energy
    _, correlations, min_energy, peak_energy = _slide_correlations(carry, (block, offset, table))
    if min_energy < cast(_RECOMPUTE_ENERGY_RATIO, peak_energy) * peak_energy:
        for row in range(_GROUP_SIZE):
            correlations = _compute_correlations(block, offset - row)
            store(table, row * LAG_COUNT, correlations)
        peak_energy = extract_first_lane(correlations).real
    return correlations, peak_energy


@_unroll_twice
@_unroll_twice
def _slide_correlations(carry: Any, context: Any) -> Any:
    """Advance the correlations by one sample, store them, and track the energy's range."""
    row, correlations, min_energy, peak_energy = carry
    block, offset, table = context
    entering = _compute_lag_products(block.delay_line, offset - row)
    correlations += entering - _compute_lag_products(block.delay_line, offset - row + block.size)
    store(table, row * LAG_COUNT, correlations)
    energy = extract_first_lane(correlations).real
    return row + 1, correlations, minimum(min_energy, energy), maximum(peak_energy, energy)


def _compute_correlations(block: SampleBlock, offset: int) -> Value:
    """Compute the inner products of the regressor at ``offset`` with itself and earlier ones."""
    zeros = repeat(zero_like(load(block.delay_line, 0, WIDTH)), LAG_COUNT)
    return reduce_sums(_accumulate_correlations(block.size, zeros, (block.delay_line, offset)))


def _compute_lag_products(delay_line: Array, offset: int) -> Value:
    """Multiply the conjugate of the sample at ``offset`` by that sample and its predecessors."""
    return conj(load(delay_line, offset, 1)) * load(delay_line, offset, LAG_COUNT)


@make_tap_loop
def _accumulate_correlations(sums: Any, tap: int, count: int, context: Any) -> Any:
    delay_line, offset = context
    regressors = load_windows(delay_line, offset + tap, LAG_COUNT, WIDTH, 1)
    return accumulate_products(sums, conj(keep_first_lanes(regressors[0], count)), regressors)


@make_tap_loop
def _update_weights(sums: Any, index: int, count: int, context: Any) -> Any:
    """Apply one group of updates to the taps from ``start``, and accumulate a group of outputs."""
    weights, delay_line, start, offset, coefficients = context
    tap = start + index
    past = load_windows(delay_line, offset + tap + LAG_COUNT, _GROUP_SIZE, WIDTH, 1)
    weight = add_conjugate_products(load(weights, tap, WIDTH), coefficients, past)
    weight = keep_first_lanes(weight, count)
    store(weights, tap, weight)
    regressors = load_windows(delay_line, offset + tap, _GROUP_SIZE, WIDTH, 1)
    return accumulate_products(sums, weight, regressors)


def _update_polyphase_weights(
    row_count: int, sums: Any, weight_rows: Array, input_rows: Array, offset: int, coefficients: Any
) -> Any:
    """`_update_weights` in the polyphase layout."""
    # All of a row's regressors but one are reused for the next row.
    regressors = load_windows(input_rows, offset - WIDTH, _GROUP_SIZE, WIDTH, WIDTH)
    for row in range(row_count):
        tap = row * WIDTH
        past = load_windows(input_rows, offset + tap + LAG_COUNT * WIDTH, _GROUP_SIZE, WIDTH, WIDTH)
        weight = add_conjugate_products(load(weight_rows, tap, WIDTH), coefficients, past)
        store(weight_rows, tap, weight)
        oldest = load(input_rows, offset + tap + (_GROUP_SIZE - 1) * WIDTH, WIDTH)
        regressors = regressors[1:] + (oldest,)  # noqa: RUF005
        sums = accumulate_products(sums, weight, regressors)
    return sums


def _convert_to_polyphase(source: Array, segment_length: int, rows: Array, row_count: int) -> None:
    for row in range(row_count):
        for lane in range(WIDTH):
            store(rows, row * WIDTH + lane, load(source, lane * segment_length + row, 1))


def _convert_from_polyphase(rows: Array, segment_length: int, destination: Array) -> None:
    for row in range(segment_length):
        for lane in range(WIDTH):
            store(destination, lane * segment_length + row, load(rows, row * WIDTH + lane, 1))


def _prepend_polyphase_rows(
    source: Array, segment_length: int, rows: Array, row_count: int
) -> None:
    """Build each new row by shifting one sample into the row that is a segment length older."""
    for row in range(row_count - 1, -1, -1):
        older = load(rows, (row + segment_length) * WIDTH, WIDTH)
        store(rows, row * WIDTH, shift_in(load(source, row, 1), older))
