"""The compiled driver of a batch in SIMD lanes: the counterpart of `block_driver`.

It transposes each block of a group of `LANE_COUNT` members into lane layout, calls the loop, checks
the result and transposes it back.
"""

import math
from typing import Any, NamedTuple

from tapwise.engines.block_driver import MAINTENANCE_PERIOD, flush_tiny_weights
from tapwise.engines.plan import PEAK_D, PEAK_X, SAMPLE_COUNT, START_GAIN, SampleBlock
from tapwise.engines.stream import PREDICT
from tapwise.jit import call_at, placeholder
from tapwise.jit.arguments import load_arguments
from tapwise.jit.vector_tuples import load_windows, transpose
from tapwise.jit.vectors import load, reduce_sum, store, widen, zero_like
from tapwise.ops import Array, Value, abs2, maximum, where

LANE_COUNT = 16
NO_STEP = -1
_TILE = 4  # rows transposed together; more would evict one another if their length is 2**k
ARGUMENT_TYPES: Any = placeholder()  # the type of `LaneEngine`'s bound arguments


class LaneScratch(NamedTuple):
    """One thread's buffers. All but ``masks`` are in lane layout."""

    target: Array
    output: Array
    frozen_output: Array
    weights: Array  # with ``states``, a copy from before an update that some lanes must not take
    states: Array
    is_adapting: Array  # 1 or 0 for each lane
    limits: Array  # of the squared output
    masks: Array  # one block of False, then one of True


class _GroupSignals(NamedTuple):
    """A call's arrays, one member after another, and the members of one group."""

    x: Array
    d: Array
    adapt: Array
    adapt_stride: int  # 0 if the members share a mask
    output: Array
    error: Array
    length: int  # samples for each member
    first_member: int
    last_member: int  # of the batch; spare lanes duplicate it


def drive_groups(
    address: int,
    x: Array,
    d: Array,
    adapt: Array,
    output: Array,
    error: Array,
    history: Array,
    every: int,
    adapt_stride: int,
    first: int,
    stop: int,
    step_mode: int,
) -> int:
    """Run groups ``first`` to ``stop``. Return 0, or the code for `locate_divergence`.

    Unless ``step_mode`` is `NO_STEP`, act as a `Step`: copy each group's weights and states while
    they are in the cache. After a prediction or a failure, restore them and shift the line back.
    """
    member_count, group_bytes, channels, tolerance = load_arguments(address, ARGUMENT_TYPES, 0)[0]
    length = len(d) // member_count
    history_stride = len(history) // ((member_count - 1) // LANE_COUNT + 1)
    for group in range(first, stop):
        offset = group * group_bytes
        _, loop, scratch, state, (memory, backup) = load_arguments(address, ARGUMENT_TYPES, offset)
        signals = _GroupSignals(
            x, d, adapt, adapt_stride, output, error, length, group * LANE_COUNT, member_count - 1
        )
        recorder = history[group * history_stride :], every
        entry = loop[0], loop[1], offset
        if step_mode != NO_STEP:
            _copy_vectors(memory, backup, len(memory))
        code = _run_group(entry, signals, recorder, scratch, state, channels, tolerance)
        if step_mode == PREDICT or (code and step_mode != NO_STEP):
            for restored in range(first if code else group, group + 1):
                _, _, _, state, (memory, backup) = load_arguments(
                    address, ARGUMENT_TYPES, restored * group_bytes
                )
                _copy_vectors(backup, memory, len(memory))
                if restored < group or not code:  # a group that failed has not shifted its line
                    stride, size = channels * LANE_COUNT, len(state[1])
                    _copy_vectors(state[0][-size:], state[0][-size - stride :], size)
        if code:
            return code
    return 0


def _run_group(
    entry: tuple[int, int, int],
    signals: _GroupSignals,
    recorder: tuple[Array, int],
    scratch: LaneScratch,
    state: tuple[Array, Array, Array, Array],
    channels: int,
    tolerance: float,
) -> int:
    """Run one group over the call. ``entry`` is the loop, its arguments and their offset."""
    (line, weights, meters, states), (history, every) = state, recorder
    max_length, stride = len(scratch.masks) // 2, channels * LANE_COUNT
    retained_offset, first_count = (max_length + 1) * stride, int(meters[SAMPLE_COUNT])
    block_recorder = history, every, -(-first_count // every) if every else 0
    start = 0
    while start < signals.length:
        sample_count = first_count + start
        until_maintenance = MAINTENANCE_PERIOD - sample_count % MAINTENANCE_PERIOD
        length = min(signals.length - start, max_length, until_maintenance)
        newest_offset = retained_offset - length * stride
        _transpose_inputs(
            signals, start, length, channels, line, retained_offset - stride, scratch.target
        )
        done = 0
        while done < length:
            run = _find_mask_run(signals, start + done, length - done, scratch)
            update_mask, count, is_mixed = run
            count = 1 if is_mixed and every else count
            window = slice(done * LANE_COUNT, (done + count) * LANE_COUNT)
            # Lanes that are frozen while others adapt take their output from a frozen pass.
            for is_frozen_pass in range(int(is_mixed), -1, -1):
                mask = scratch.masks if is_frozen_pass else update_mask
                block = SampleBlock(
                    line, retained_offset - (done + 1) * stride, stride, len(weights),
                    sample_count + done, scratch.target[window],
                    mask[:count],
                    (scratch.frozen_output if is_frozen_pass else scratch.output)[window],
                    block_recorder, meters[:0] if is_frozen_pass else meters,
                )  # fmt: skip
                call_at(entry[0], block, weights, entry[1], entry[2])
                if is_frozen_pass:
                    _copy_vectors(weights, scratch.weights, len(weights))
                    _copy_vectors(states, scratch.states, len(states))
            if is_mixed:
                _restore_frozen_lanes(scratch.is_adapting, scratch.weights, weights)
                _restore_frozen_lanes(scratch.is_adapting, scratch.states, states)
                frozen_output = scratch.frozen_output[window]
                _restore_frozen_lanes(scratch.is_adapting, frozen_output, scratch.output[window])
            done += count
        _transpose_outputs(signals, start, length, scratch.output)
        inputs = line[newest_offset:retained_offset]
        if not _check_lanes(inputs, length, scratch, weights, meters, tolerance):
            code = _find_diverged_member(signals, start, length, scratch)
            if code:
                return code
        for offset in range(len(weights) + stride - LANE_COUNT, -1, -LANE_COUNT):
            store(line, retained_offset + offset, load(line, newest_offset + offset, LANE_COUNT))
        counts = zero_like(load(meters, 0, LANE_COUNT)) + (sample_count + length)
        store(meters, SAMPLE_COUNT * LANE_COUNT, counts)
        if length == until_maintenance:
            flush_tiny_weights(weights, len(weights))
        start += length
    return 0


def _get_member(signals: _GroupSignals, lane: int) -> int:
    return min(signals.first_member + lane, signals.last_member)


def _copy_vectors(source: Array, destination: Array, length: int) -> None:
    for index in range(0, length, LANE_COUNT):
        store(destination, index, load(source, index, LANE_COUNT))


def _transpose_inputs(
    signals: _GroupSignals,
    start: int,
    length: int,
    channels: int,
    line: Array,
    first_offset: int,
    target: Array,
) -> None:
    """Copy d to the target, and x to the delay line downwards from ``first_offset``."""
    if _is_contiguous(signals) and channels == 1:
        store(line, first_offset, load(signals.x, signals.first_member, LANE_COUNT))
        store(target, 0, load(signals.d, signals.first_member, LANE_COUNT))
        return
    for lane in range(0, LANE_COUNT, _TILE):
        rows = _get_row_starts(signals, lane, channels * signals.length)
        for channel in range(channels):
            x, offset = signals.x[channel * signals.length + start :], first_offset + lane
            _gather_rows(x, rows, length, line, offset + channel * LANE_COUNT, -channels)
        rows = _get_row_starts(signals, lane, signals.length)
        _gather_rows(signals.d[start:], rows, length, target, lane, 1)


def _transpose_outputs(signals: _GroupSignals, start: int, length: int, lanes: Array) -> None:
    """Copy ``lanes`` to the output, and compute the error."""
    if _is_contiguous(signals):
        output, first = load(lanes, 0, LANE_COUNT), signals.first_member
        store(signals.output, first, output)
        store(signals.error, first, load(signals.d, first, LANE_COUNT) - output)
        return
    for lane in range(0, LANE_COUNT, _TILE):
        rows, outputs = _get_row_starts(signals, lane, signals.length), signals.output[start:]
        for n in range(0, length - _TILE + 1, _TILE):
            tile = transpose(load_windows(lanes, n * LANE_COUNT + lane, _TILE, _TILE, LANE_COUNT))
            store(outputs, rows[0] + n, tile[0])
            store(outputs, rows[1] + n, tile[1])
            store(outputs, rows[2] + n, tile[2])
            store(outputs, rows[3] + n, tile[3])
        for n in range(length - length % _TILE, length):
            for row in range(_TILE):
                store(outputs, rows[row] + n, load(lanes, n * LANE_COUNT + lane + row, 1))
    for lane in range(LANE_COUNT):
        first = _get_member(signals, lane) * signals.length + start
        for n in range(first, first + length):
            store(signals.error, n, load(signals.d, n, 1) - load(signals.output, n, 1))


def _is_contiguous(signals: _GroupSignals) -> bool:
    """Whether the group's signals are already in lane layout: one sample of a full group."""
    return signals.length == 1 and signals.first_member + LANE_COUNT <= signals.last_member + 1


def _get_row_starts(signals: _GroupSignals, lane: int, row_length: int) -> tuple[int, ...]:
    """Return the offsets of the `_TILE` members from ``lane``, in rows of ``row_length``."""
    return (
        _get_member(signals, lane) * row_length,
        _get_member(signals, lane + 1) * row_length,
        _get_member(signals, lane + 2) * row_length,
        _get_member(signals, lane + 3) * row_length,
    )


def _gather_rows(
    source: Array, rows: tuple[int, ...], length: int, lanes: Array, offset: int, step: int
) -> None:
    """Copy `_TILE` rows to adjacent lanes from ``offset``, ``step`` vectors apart per sample."""
    stride = step * LANE_COUNT
    for n in range(0, length - _TILE + 1, _TILE):
        first, second = load(source, rows[0] + n, _TILE), load(source, rows[1] + n, _TILE)
        third, fourth = load(source, rows[2] + n, _TILE), load(source, rows[3] + n, _TILE)
        tile, index = transpose((first, second, third, fourth)), offset + n * stride
        store(lanes, index, tile[0])
        store(lanes, index + stride, tile[1])
        store(lanes, index + 2 * stride, tile[2])
        store(lanes, index + 3 * stride, tile[3])
    for n in range(length - length % _TILE, length):
        for row in range(_TILE):
            store(lanes, offset + n * stride + row, load(source, rows[row] + n, 1))


def _find_mask_run(
    signals: _GroupSignals, start: int, max_count: int, scratch: LaneScratch
) -> tuple[Array, int, bool]:
    """Find the samples from ``start`` over which no lane's mask changes, and set ``is_adapting``.

    Return the loop's mask, their count, and whether some lanes adapt while others are frozen. A
    shared mask is one run, since the loop follows it by itself.
    """
    max_length = len(scratch.masks) // 2
    if not signals.adapt_stride:
        return signals.adapt[start:], max_count, False
    count, adapting_count = max_count, 0
    for lane in range(LANE_COUNT):
        mask = signals.adapt[_get_member(signals, lane) * signals.adapt_stride + start :]
        scratch.is_adapting[lane] = mask[0]
        adapting_count += mask[0]
        for n in range(1, count):
            if mask[n] != mask[0]:
                count = n
                break
    uniform = scratch.masks[max_length if adapting_count else 0 :]
    return uniform, count, 0 < adapting_count < LANE_COUNT


def _restore_frozen_lanes(is_adapting: Array, frozen: Array, adapted: Array) -> None:
    keeps_update = load(is_adapting, 0, LANE_COUNT) > 0
    for index in range(0, len(adapted), LANE_COUNT):
        old, new = load(frozen, index, LANE_COUNT), load(adapted, index, LANE_COUNT)
        store(adapted, index, where(keeps_update, new, old))


def _compute_peak_powers(lanes: Array, length: int) -> tuple[Value, Value]:
    """Compute each lane's largest and total squared magnitude in ``lanes[:length]``."""
    peak = total = zero_like(widen(load(lanes, 0, LANE_COUNT))).real
    for index in range(0, length, LANE_COUNT):
        power = abs2(widen(load(lanes, index, LANE_COUNT)))
        peak, total = maximum(peak, power), total + power
    return peak, total


def _check_lanes(
    inputs: Array,
    length: int,
    scratch: LaneScratch,
    weights: Array,
    meters: Array,
    tolerance: float,
) -> bool:
    """Update the peak meters; return whether all lanes are finite and their outputs in bounds.

    Each lane's limit on the squared output goes to ``scratch.limits``, as -1 if it is not finite.
    """
    peak_x, total_x = _compute_peak_powers(inputs, len(inputs))
    peak_d, total_d = _compute_peak_powers(scratch.target, length * LANE_COUNT)
    peak_output, total_output = _compute_peak_powers(scratch.output, length * LANE_COUNT)
    total = total_x + total_d + total_output + _compute_peak_powers(weights, len(weights))[1]
    peak_x = maximum(peak_x, load(meters, PEAK_X * LANE_COUNT, LANE_COUNT))
    peak_d = maximum(peak_d, load(meters, PEAK_D * LANE_COUNT, LANE_COUNT))
    store(meters, PEAK_X * LANE_COUNT, peak_x)
    store(meters, PEAK_D * LANE_COUNT, peak_d)
    gain_bound = load(meters, START_GAIN * LANE_COUNT, LANE_COUNT)
    limit = where(total < math.inf, tolerance**2 * (peak_d + (1 + gain_bound) * peak_x), -1.0)
    store(scratch.limits, 0, limit)
    return reduce_sum(where(peak_output <= limit, 0.0, zero_like(limit) + 1)) == 0


def _find_diverged_member(
    signals: _GroupSignals, start: int, length: int, scratch: LaneScratch
) -> int:
    """Return the failure code of the first lane that is not finite or adapts above its limit."""
    for lane in range(LANE_COUNT):
        member, limit = _get_member(signals, lane), scratch.limits[lane]
        for n in range(length):
            is_adapting = signals.adapt[member * signals.adapt_stride + start + n]
            power = abs2(widen(load(scratch.output, n * LANE_COUNT + lane, 1)))
            if limit < 0 or (is_adapting and power > limit):
                return member * signals.length + start + length
    return 0
