"""The sample-by-sample gradient loop, which runs every combination of elementwise parts.

One pass over the taps applies an update and accumulates the sums that the next sample needs;
non-uniform gains take a second pass. The compiler removes the sums that no part requests. A vector
holds adjacent taps or, if ``LANES`` is not 1, the same tap of that many independent filters.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapwise.engines.plan import (
    SampleBlock,
    compute_innovation,
    compute_newest_power,
    detect_overshoot,
    get_regressor_offset,
    update_target_peak,
)
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vectors import (
    cast,
    keep_first_lanes,
    load,
    multiply_add,
    reduce_max,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, conj, maximum, ratio, sqrt, where
from tapwise.parts.codegen import PartBindings, PartFunction
from tapwise.parts.protocols import SampleStatistics, UpdateStatistics, WeightStatistics


class LoopBindings(PartBindings):
    """The values of this module's placeholders."""

    WIDTH: int  # elements in a vector
    LANES: int  # independent filters in a vector
    UNIFORM: bool  # whether every gain is 1
    SHARES: bool  # whether the gains are normalised to sum to 1
    RESETS_ON_OVERSHOOT: bool
    sum_over_taps: Callable[[Value], Value]  # the sum over the taps in a vector
    max_over_taps: Callable[[Value], Value]  # the maximum over the taps in a vector
    observe_weights: Callable[[SampleBlock, int, Array], None]  # after the output; before d is read


SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
advance_gain: PartFunction = placeholder()
gain: PartFunction = placeholder()
advance_step: PartFunction = placeholder()
score: PartFunction = placeholder()
rate: PartFunction = placeholder()
norm: PartFunction = placeholder()
advance_penalties: PartFunction = placeholder()
penalize: PartFunction = placeholder()
WIDTH: int = placeholder()
LANES: int = placeholder()
UNIFORM: bool = placeholder()
SHARES: bool = placeholder()
RESETS_ON_OVERSHOOT: bool = placeholder()
sum_over_taps: Callable[[Value], Value] = placeholder()
max_over_taps: Callable[[Value], Value] = placeholder()
observe_weights: Callable[[SampleBlock, int, Array], None] = placeholder()

_MIN_NORM = 1e-30  # division by a smaller norm would overflow a single-precision update


def run_sample_loop(
    block: SampleBlock,
    weights: Array,
    packed_states: Array,
    packed_settings: Array,
    direction: Array,
    _: Any,
) -> None:
    """Filter and adapt over ``block``. ``direction`` is a scratch array.

    The last argument is scratch for the look-ahead loops.
    """
    settings, states = unpack(packed_settings, SETTINGS, 1), unpack(packed_states, STATES, LANES)
    delay_line, stride, size = block.delay_line, block.stride, block.size
    taps = float(size // LANES)
    sums, is_stale = make_zero_sums(weights), True
    n: Any = np.intp(0)  # with a literal 0, Numba would compile each helper that takes n twice
    while n < len(block.adapt):
        offset = get_regressor_offset(block, n)
        if is_stale:
            sums = compute_sums(
                size, make_zero_sums(weights), (weights, delay_line, offset, stride)
            )
        output, is_stale = sum_over_taps(sums[0]), True
        if reset_on_overshoot(block, n, output, weights):
            continue
        store(block.output, n * LANES, output)
        observe_weights(block, n, weights)
        if block.adapt[n]:
            peak, norm1, norm2 = reduce_weight_norms(sums)
            statistics = WeightStatistics(taps, float(block.sample_count + n), peak, norm1, norm2)
            energy = widen(sum_over_taps(sums[1]))
            gain_sum = cast(taps, energy)
            if not UNIFORM:
                states = advance_gain(settings, states, (statistics,))
                zero, parts = make_zero_sums(weights)[1], (settings, states, (statistics,))
                gain_context = weights, delay_line, offset, direction, parts
                gain_sums = _apply_gains(size, (zero, zero), gain_context)
                energy, gain_sum = (
                    widen(sum_over_taps(gain_sums[0])),
                    widen(sum_over_taps(gain_sums[1])),
                )
            gain_scale = 1 / gain_sum if SHARES else cast(1.0, energy)
            power, overlap = ratio(energy, gain_sum), widen(sum_over_taps(sums[2]))
            sample = measure_sample(block, n, output, energy * gain_scale, power, overlap)
            states, update, step = evaluate_loss_and_step(settings, states, (statistics, sample))
            inputs = statistics, sample, update
            states = advance_penalties(settings, states, inputs)
            coefficient = cast(update.score * (step * gain_scale), load(weights, 0, WIDTH))
            penalties = settings, states, inputs
            context = weights, delay_line, offset, stride, direction, coefficient, penalties
            sums, is_stale = _update_weights(size, make_zero_sums(weights), context), False
        n += 1
    pack(packed_states, states)
    if RESETS_ON_OVERSHOOT and LANES > 1 and len(block.meters):  # lanes have no block driver
        update_target_peak(block, n, LANES)


def reset_on_overshoot(block: SampleBlock, n: int, output: Value, weights: Array) -> bool:
    """Zero the weights of each lane whose ``output`` overshoots; return whether there is one."""
    if not (RESETS_ON_OVERSHOOT and len(block.meters)):
        return False
    is_overshoot = detect_overshoot(block, n, output, LANES)
    if not reduce_max(where(is_overshoot, 1.0, 0.0)) > 0:
        return False
    for index in range(0, block.size, LANES):
        store(weights, index, where(is_overshoot, 0.0, load(weights, index, LANES)))
    return True


def measure_sample(
    block: SampleBlock, n: int, output: Value, energy: Value, power: Value, overlap: Value
) -> SampleStatistics:
    """Complete the statistics of sample ``n``. The compiler removes those that no part requests."""
    target = load(block.target, n * LANES, LANES)
    innovation, newest_power = (
        compute_innovation(block, n, LANES),
        compute_newest_power(block, n, LANES),
    )
    error = widen(target - output)
    return SampleStatistics(error, widen(target), energy, power, overlap, innovation, newest_power)


def evaluate_loss_and_step(
    settings: Any, states: Any, inputs: Any
) -> tuple[Any, UpdateStatistics, Value]:
    """Advance the loss and the step rule. Return the new states, their results and rate / norm."""
    states = advance_step(settings, states, inputs)
    step, divisor = rate(settings, states, inputs), norm(settings, states, inputs)
    normalized_step = where(divisor > _MIN_NORM, step / divisor, 0.0)
    progress = normalized_step * inputs[1].energy
    update = UpdateStatistics(score(settings, states, inputs), step, progress)
    return states, update, normalized_step


def make_tap_loop(visit: Callable[..., Any]) -> Callable[[int, Any, Any], Any]:
    """Make a loop that calls ``visit(sums, tap, count, context)`` per vector of ``count`` taps."""

    def iterate_vectors(size: int, sums: Any, context: Any) -> Any:
        for vector in range(size // WIDTH):
            sums = visit(sums, vector * WIDTH, WIDTH, context)
        if size % WIDTH:
            sums = visit(sums, size - size % WIDTH, size % WIDTH, context)
        return sums

    return iterate_vectors


def make_zero_sums(weights: Array) -> tuple[Value, ...]:
    """Make the accumulators of `compute_sums`, in the order that `_accumulate_sums` names them."""
    zero = zero_like(load(weights, 0, WIDTH))
    return zero, zero.real, zero, zero.real, zero.real, zero.real


def reduce_weight_norms(sums: Any) -> tuple[Value, Value, Value]:
    """Reduce the accumulators to the infinity norm, 1-norm and 2-norm of the weights."""
    return (
        widen(max_over_taps(sums[3])),
        widen(sum_over_taps(sums[4])),
        sqrt(widen(sum_over_taps(sums[5]))),
    )


def _accumulate_sums(
    sums: Any, weight: Value, delay_line: Array, offset: int, stride: int, count: int
) -> Any:
    """Add one vector of taps to the output, the regressor's statistics and the weights' norms."""
    output, energy, overlap, peak, norm1, squared_norm2 = sums
    regressor = keep_first_lanes(load(delay_line, offset, WIDTH), count)
    return (
        multiply_add(output, weight, regressor),
        energy + abs2(regressor),
        multiply_add(overlap, regressor, conj(load(delay_line, offset + stride, WIDTH))),
        maximum(peak, abs(weight)),
        norm1 + abs(weight),
        squared_norm2 + abs2(weight),
    )


@make_tap_loop
def compute_sums(sums: Any, tap: int, count: int, context: Any) -> Any:
    weights, delay_line, offset, stride = context
    return _accumulate_sums(
        sums, load(weights, tap, WIDTH), delay_line, offset + tap, stride, count
    )


@make_tap_loop
def _apply_gains(sums: Any, tap: int, count: int, context: Any) -> Any:
    """Store ``G conj(u)`` in ``direction``; accumulate ``uᴴ G u`` and the sum of the gains."""
    weights, delay_line, offset, direction, (settings, states, inputs) = context
    weight, regressor = load(weights, tap, WIDTH), load(delay_line, offset + tap, WIDTH)
    tap_gain = gain(settings, states, inputs, weight, None)
    tap_gain = keep_first_lanes(cast(tap_gain, weight), count)
    weighted = tap_gain * conj(regressor)
    store(direction, tap, weighted)
    return sums[0] + (weighted * regressor).real, sums[1] + tap_gain


@make_tap_loop
def _update_weights(sums: Any, tap: int, count: int, context: Any) -> Any:
    """Apply the gradient step and the penalties, and accumulate the next sample's sums."""
    weights, delay_line, offset, stride, direction, coefficient, (settings, states, inputs) = (
        context
    )
    weight = load(weights, tap, WIDTH)
    weighted = (
        conj(load(delay_line, offset + tap, WIDTH)) if UNIFORM else load(direction, tap, WIDTH)
    )
    updated = penalize(
        settings, states, inputs, weight, multiply_add(weight, coefficient, weighted)
    )
    weight = keep_first_lanes(cast(updated, weight), count)
    store(weights, tap, weight)
    return _accumulate_sums(sums, weight, delay_line, offset - stride + tap, stride, count)
