"""The gradient loop for parts that use whole arrays, and for a ``refresh_interval`` above 1.

It stores the gains, and evaluates gains and penalties in passes of their own. Between refreshes
only one pass remains, which applies an update and accumulates the next output and energy.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tapwise.engines.gradient.sample_loop import (
    LoopBindings,
    compute_sums,
    evaluate_loss_and_step,
    make_tap_loop,
    make_zero_sums,
    measure_sample,
    reduce_weight_norms,
    reset_on_overshoot,
)
from tapwise.engines.plan import (
    PADDING,
    FilterLayout,
    SampleBlock,
    get_regressor_offset,
)
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vectors import (
    aligned_zeros,
    cast,
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, conj, maximum, minimum, ratio
from tapwise.parts.codegen import ComposedParts, PartFunction
from tapwise.parts.protocols import TapArrays, UpdateStatistics, WeightStatistics


class MultipassBindings(LoopBindings):
    """The values of this module's placeholders."""

    REFRESH_INTERVAL: int
    SCORE_COUNT: int  # regressors for which the loss's ``fill`` writes a score, or 0
    FILLS_PULLS: bool  # whether a penalty has ``fill``
    HAS_PENALTIES: bool
    UNROLL_LOOPS: bool  # read by the compiler: the loops in a part's ``fill`` are scalar code
    SHRINKS_EVERY_SAMPLE: bool  # or once per refresh interval
    compound_factor: Callable[[Value], Value]  # from one sample's factor to one shrinkage's


SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
advance_gain: PartFunction = placeholder()
fill: PartFunction = placeholder()
gain: PartFunction = placeholder()
fill_scores: PartFunction = placeholder()
advance_penalties: PartFunction = placeholder()
fill_pulls: PartFunction = placeholder()
penalize: PartFunction = placeholder()
WIDTH: int = placeholder()
SHARES: bool = placeholder()
REFRESH_INTERVAL: int = placeholder()
SCORE_COUNT: int = placeholder()
FILLS_PULLS: bool = placeholder()
HAS_PENALTIES: bool = placeholder()
SHRINKS_EVERY_SAMPLE: bool = placeholder()
compound_factor: Callable[[Value], Value] = placeholder()
observe_weights: Callable[[SampleBlock, int, Array], None] = placeholder()

# The updates since the last refresh; and at it, the sum of the gains and the weights' three norms.
_INITIAL_REFRESH_STATE = (0.0, 0.0, 0.0, 0.0, 0.0)


def allocate_state(parts: ComposedParts, layout: FilterLayout) -> dict[str, Array]:
    """Allocate the state arrays of `run_multipass_loop` that follow the parts' states."""
    return {
        "refresh": np.array(_INITIAL_REFRESH_STATE),
        "gains": np.zeros(layout.size + PADDING, np.finfo(layout.dtype).dtype),
        "factors": np.zeros(layout.size + PADDING, np.finfo(layout.dtype).dtype),
        "errors": np.zeros(max(1, parts.error_count), np.promote_types(layout.dtype, float)),
        "tap_state": np.zeros((parts.tap_state_rows, layout.size), layout.dtype),
    }


def allocate_scratch(parts: ComposedParts, layout: FilterLayout) -> tuple[Array, ...]:
    """Allocate the last three arguments of `run_multipass_loop`."""
    scores = np.zeros(max(1, parts.error_count), np.promote_types(layout.dtype, float))
    return scores, *(aligned_zeros(layout.size + PADDING, layout.dtype) for _ in range(2))


def run_multipass_loop(
    block: SampleBlock,
    weights: Array,
    packed_states: Array,
    refresh_state: Array,
    gains: Array,
    factors: Array,
    errors: Array,
    tap_state: Array,
    packed_settings: Array,
    scores: Array,
    pulls: Array,
    total_pulls: Array,
) -> None:
    """Filter and adapt over ``block``. The last three arguments are scratch arrays."""
    settings, states = unpack(packed_settings, SETTINGS, 1), unpack(packed_states, STATES, 1)
    phase, gain_sum, peak, norm1, norm2 = unpack(refresh_state, _INITIAL_REFRESH_STATE, 1)
    delay_line, stride, size = block.delay_line, block.stride, block.size
    zero = zero_like(load(weights, 0, WIDTH))
    sums, is_stale = (zero, zero.real), True
    n: Any = np.intp(0)
    while n < len(block.adapt):
        offset = get_regressor_offset(block, n)
        if is_stale:
            sums = _compute_output_and_energy(
                size, (zero, zero.real), (weights, gains, delay_line, offset)
            )
        output, is_stale = reduce_sum(sums[0]), True
        if reset_on_overshoot(block, n, output, weights):
            phase = 0.0
            continue
        store(block.output, n, output)
        observe_weights(block, n, weights)
        for age in range(len(errors) - 1, 0, -1):
            errors[age] = errors[age - 1]
        errors[0] = block.target[n] - output if block.adapt[n] else 0
        if not block.adapt[n]:
            n += 1
            continue

        is_refresh, overlap = REFRESH_INTERVAL == 1 or phase == 0, zero_like(errors[0])
        arrays = TapArrays(weights[:size], delay_line[offset:][:size], stride, errors, tap_state)
        if is_refresh:
            norm_sums = compute_sums(
                size, make_zero_sums(weights), (weights, delay_line, offset, stride)
            )
            (peak, norm1, norm2), overlap = (
                reduce_weight_norms(norm_sums),
                widen(reduce_sum(norm_sums[2])),
            )
        statistics = WeightStatistics(
            float(size), float(block.sample_count + n), peak, norm1, norm2
        )
        energy = widen(reduce_sum(sums[1]))
        if is_refresh:
            states = advance_gain(settings, states, (statistics, arrays))
            fill(settings, states, (statistics, arrays), gains[:size])
            gain_context = (
                weights,
                gains,
                delay_line,
                offset,
                (settings, states, (statistics, arrays)),
            )
            gain_sums = _store_gains(size, (zero.real, zero.real), gain_context)
            energy, gain_sum = widen(reduce_sum(gain_sums[0])), widen(reduce_sum(gain_sums[1]))

        gain_scale = 1 / gain_sum if SHARES else 1.0
        sample = measure_sample(
            block, n, output, energy * gain_scale, ratio(energy, gain_sum), overlap
        )
        loss_inputs = statistics, sample, arrays
        states, update, step = evaluate_loss_and_step(settings, states, loss_inputs)
        if SCORE_COUNT:
            fill_scores(settings, states, loss_inputs, scores[:SCORE_COUNT])
            update = UpdateStatistics(scores[0], update.step, update.progress)
        inputs = statistics, sample, update, arrays
        states = advance_penalties(settings, states, inputs)
        if HAS_PENALTIES and is_refresh:
            fill_pulls(settings, states, inputs, pulls[:size], total_pulls[:size])
            _evaluate_penalties(
                size, None, (weights, factors, total_pulls, (settings, states, inputs))
            )
        if HAS_PENALTIES and REFRESH_INTERVAL > 1 and (is_refresh or SHRINKS_EVERY_SAMPLE):
            _shrink_weights(size, None, (weights, factors))
        # The current regressor comes last, because its pass accumulates the next sample's sums.
        for age in range(max(SCORE_COUNT - 1, 0), -1, -1):
            coefficient = cast((scores[age] if age else update.score) * (step * gain_scale), zero)
            context = weights, gains, delay_line, offset + age * stride, stride, coefficient
            sums = _update_weights(size, (zero, zero.real), context)
        phase = phase + 1 if phase + 1 < REFRESH_INTERVAL else 0.0
        is_stale, n = False, n + 1
    pack(packed_states, states)
    pack(refresh_state, (phase, gain_sum, peak, norm1, norm2))


def _accumulate_output_and_energy(
    sums: Any, weight: Value, tap_gain: Value, regressor: Value
) -> Any:
    return multiply_add(sums[0], weight, regressor), multiply_add(
        sums[1], tap_gain, abs2(regressor)
    )


@make_tap_loop
def _compute_output_and_energy(sums: Any, tap: int, count: int, context: Any) -> Any:
    weights, gains, delay_line, offset = context
    regressor = keep_first_lanes(load(delay_line, offset + tap, WIDTH), count)
    return _accumulate_output_and_energy(
        sums, load(weights, tap, WIDTH), load(gains, tap, WIDTH), regressor
    )


@make_tap_loop
def _store_gains(sums: Any, tap: int, count: int, context: Any) -> Any:
    """Evaluate and store the gains G; accumulate ``uᴴ G u`` and their sum."""
    weights, gains, delay_line, offset, (settings, states, inputs) = context
    weight = load(weights, tap, WIDTH)
    tap_gain = gain(settings, states, inputs, weight, load(gains, tap, WIDTH))
    tap_gain = keep_first_lanes(cast(tap_gain, weight), count)
    store(gains, tap, tap_gain)
    return sums[0] + tap_gain * abs2(load(delay_line, offset + tap, WIDTH)), sums[1] + tap_gain


@make_tap_loop
def _evaluate_penalties(_: None, tap: int, count: int, context: Any) -> None:
    """Subtract the penalties from the weights, or store them as factors to be held."""
    weights, factors, total_pulls, (settings, states, inputs) = context
    weight = load(weights, tap, WIDTH)
    change = cast(penalize(settings, states, inputs, weight, zero_like(weight)), weight)
    if FILLS_PULLS:
        change -= load(total_pulls, tap, WIDTH)
        store(total_pulls, tap, zero_like(weight))
    if REFRESH_INTERVAL == 1:
        store(weights, tap, keep_first_lanes(weight + change, count))
    else:
        factor = maximum(1 + ratio((change * conj(weight)).real, abs2(weight)), 0.0)
        store(factors, tap, keep_first_lanes(compound_factor(minimum(factor, 1.0)), count))


@make_tap_loop
def _shrink_weights(_: None, tap: int, count: int, context: Any) -> None:
    weights, factors = context
    store(weights, tap, load(weights, tap, WIDTH) * load(factors, tap, WIDTH))


@cache
def make_power_function(exponent: int) -> Callable[[Value], Value]:
    """Make ``base ** exponent`` by repeated squaring, which unlike pow is fast on vectors."""
    if exponent == 1:
        return lambda base: base
    raise_to_half = make_power_function(exponent // 2)
    if exponent % 2:
        return lambda base: raise_to_half(base * base) * base
    return lambda base: raise_to_half(base * base)


@make_tap_loop
def _update_weights(sums: Any, tap: int, count: int, context: Any) -> Any:
    """Add ``coefficient G conj(u)``, and accumulate the sums of the regressor that follows u."""
    weights, gains, delay_line, offset, stride, coefficient = context
    tap_gain, regressor = load(gains, tap, WIDTH), load(delay_line, offset + tap, WIDTH)
    weight = multiply_add(load(weights, tap, WIDTH), coefficient, tap_gain * conj(regressor))
    store(weights, tap, weight)
    following = keep_first_lanes(load(delay_line, offset - stride + tap, WIDTH), count)
    return _accumulate_output_and_energy(sums, weight, tap_gain, following)
