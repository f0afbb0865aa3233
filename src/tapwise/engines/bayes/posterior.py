"""The per-tap posterior of the sparse Bayesian filter: one pass per sample, two per block.

Within a block the variances are constant, and the mean is updated as in a diagonal Kalman filter.
"""

from typing import Any, NamedTuple

from tapwise.engines.bayes.state import BayesState
from tapwise.engines.gradient.sample_loop import make_tap_loop
from tapwise.jit import placeholder
from tapwise.jit.vectors import (
    cast,
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, abs2, conj, exp, maximum, minimum, sqrt, where

WIDTH: int = placeholder()
IS_COMPLEX: bool = placeholder()

MAX_NEIGHBOR_COUPLING = 0.9  # the fraction of a tap's prior activity taken from adjacent taps
# The weight of the shared slab variance in a tap's own, relative to that of an active neighbour.
SHARED_WEIGHT_IF_CLUSTERED, SHARED_WEIGHT_IF_SCATTERED = 0.01, 3.0
# A sudden rise in slab variance turns evidence that many taps share into as many wrong weights.
MAX_SLAB_GROWTH = 5.0  # nepers per filter length of samples
MIN_SLAB_GROWTH_FRACTION = 0.003  # of the new slab variance, allowed in one step
TREND_DECAY = 3.0  # relative to the tap's convergence rate
WARM_START_VARIANCE = 1e-6  # of initial weights, relative to their mean square


class FilterOutputs(NamedTuple):
    """The products of one regressor with each set of weights."""

    whitened: Value  # the posterior mean's output for the whitened regressor
    variance: Value  # of that output
    error_forecast: Value  # from past gradients
    posterior: Value  # the posterior mean's output for the unwhitened regressor
    tracker: Value
    averaged_tracker: Value
    energy: Value  # of the regressor


class PosteriorSums(NamedTuple):
    """Sums over the taps, computed by `update_posterior`."""

    activity: Value
    second_moment: Value
    convergence_rate: Value  # the fraction of each active tap's variance that the block removed
    variance_reduction: Value
    trend_correlation: Value  # of the block's gradient with the trend
    trend_correlation_variance: Value  # if the system is constant


class BlockUpdate(NamedTuple):
    whitened_offset: int  # of the block's last regressor in `BayesState.whitened`
    process_noise: float  # variance added to each tap's likelihood
    gradient_decay: float
    history_decay: float  # 0 after a path change, otherwise 1
    averaging_rate: float  # of the averaged tracker


def update_and_filter(
    state: BayesState, line: Array, offset: int, whitened_offset: int
) -> FilterOutputs:
    """Apply the previous sample's pending steps, then filter the regressor at `offset`."""
    zero = zero_like(load(line, 0, WIDTH))
    zeros = FilterOutputs(zero, zero.real, zero, zero, zero, zero, zero.real)
    steps = state.pending_steps
    context = state, line, offset, whitened_offset, steps[0], steps[1]
    sums = _update_and_filter_taps(state.size, zeros, context)
    return FilterOutputs(
        _sum_lanes(sums[0]), _sum_lanes(sums[1]), _sum_lanes(sums[2]), _sum_lanes(sums[3]),
        _sum_lanes(sums[4]), _sum_lanes(sums[5]), _sum_lanes(sums[6]),
    )  # fmt: skip


def update_tap_priors(state: BayesState) -> None:
    """Set each tap's prior, from adjacent taps in proportion to the measured clustering."""
    clustering, zero = state.scalars.clustering, zero_like(load(state.precision, 0, WIDTH))
    scattering = ((1 - clustering) ** 3) ** 2
    shared_weight = SHARED_WEIGHT_IF_CLUSTERED + SHARED_WEIGHT_IF_SCATTERED * scattering
    context = state, MAX_NEIGHBOR_COUPLING * clustering, shared_weight
    sums = _update_prior_taps(state.size, (zero, zero, zero), context)
    # The lag-1 correlation of the activities, shrunk towards 1/2 while their variance is small.
    mean_term = _sum_lanes(sums[0]) ** 2 / state.size
    correlation = (_sum_lanes(sums[2]) - mean_term + 0.25) / (_sum_lanes(sums[1]) - mean_term + 0.5)
    state.scalars.clustering = min(max(correlation, 0.0), 1.0)


def update_posterior(state: BayesState, update: BlockUpdate) -> PosteriorSums:
    """Add the block to each tap's likelihood, and combine that with the prior."""
    zero = zero_like(load(state.precision, 0, WIDTH))
    zeros = PosteriorSums(zero, zero, zero, zero, zero, zero)
    sums = _update_posterior_taps(state.size, zeros, (state, update))
    state.pending_steps[0] = 0
    return PosteriorSums(
        _sum_lanes(sums[0]), _sum_lanes(sums[1]), _sum_lanes(sums[2]),
        _sum_lanes(sums[3]), _sum_lanes(sums[4]), _sum_lanes(sums[5]),
    )  # fmt: skip


def write_output_weights(
    state: BayesState, weights: Array, regressor: Array, whitened_offset: int, factors: Any
) -> None:
    """Mix the posterior mean, averaged tracker and tracker, after this sample, by `factors`."""
    for tap in range(0, state.size, WIDTH):
        mean = _compute_updated_mean(state, tap, whitened_offset, state.pending_steps[0])
        total = mean * factors[0] + load(state.averaged_tracker, tap, WIDTH) * factors[1]
        if factors[2]:
            scale = _load_channel_scale(state.prior_scale, state, tap)
            direction = keep_first_lanes(scale, state.size - tap) * conj(
                load(regressor, tap, WIDTH)
            )
            total = multiply_add(load(state.tracker, tap, WIDTH), state.pending_steps[1], direction)
        store(weights, tap, total)


def clear_posterior(state: BayesState) -> None:
    """Discard the mean and the likelihood of every tap."""
    for tap in range(state.size):
        state.mean[tap] = state.gradient[tap] = state.information[tap] = state.trend[tap] = 0
        state.precision[tap] = 0


def initialize_posterior(state: BayesState, weights: Array, mean_square: float) -> None:
    """Centre a narrow likelihood on `weights`; the path-change test widens it if they are wrong."""
    for tap in range(state.size):
        state.mean[tap] = state.tracker[tap] = state.averaged_tracker[tap] = weights[tap]
        state.precision[tap] = 1 / (WARM_START_VARIANCE * mean_square)
        state.information[tap] = state.precision[tap] * weights[tap]


def _sum_lanes(vector: Value) -> Value:
    return widen(reduce_sum(vector))


def _load_channel_scale(scales: Array, state: BayesState, tap: int) -> Value:
    return load(scales, tap * (state.stride > 1), WIDTH)  # one channel needs one cache line


def _compute_updated_mean(state: BayesState, tap: int, whitened_offset: int, step: Value) -> Value:
    """Return ``mean + step * variance * conj(whitened regressor)`` for the vector at `tap`."""
    whitened = load(state.whitened, whitened_offset + tap, WIDTH)
    direction = load(state.variance, tap, WIDTH) * conj(whitened)
    return multiply_add(load(state.mean, tap, WIDTH), step, direction)


@make_tap_loop
def _update_and_filter_taps(
    sums: FilterOutputs, tap: int, count: int, context: Any
) -> FilterOutputs:
    state, line, offset, whitened_offset, mean_step, tracker_step = context
    scale = keep_first_lanes(_load_channel_scale(state.prior_scale, state, tap), count)
    variance, gradient = load(state.variance, tap, WIDTH), load(state.gradient, tap, WIDTH)
    averaged, inputs = load(state.averaged_tracker, tap, WIDTH), load(line, offset + tap, WIDTH)
    whitened = load(state.whitened, whitened_offset + tap, WIDTH)
    mean = _compute_updated_mean(state, tap, whitened_offset + state.stride, mean_step)
    direction = scale * conj(load(line, offset + state.stride + tap, WIDTH))
    tracker = multiply_add(load(state.tracker, tap, WIDTH), tracker_step, direction)
    store(state.mean, tap, mean)
    store(state.tracker, tap, tracker)
    return FilterOutputs(
        multiply_add(sums.whitened, mean, whitened),
        sums.variance + variance * abs2(whitened),
        multiply_add(sums.error_forecast, gradient, whitened),
        multiply_add(sums.posterior, mean, inputs),
        multiply_add(sums.tracker, tracker, inputs),
        multiply_add(sums.averaged_tracker, averaged, inputs),
        sums.energy + scale * abs2(inputs),
    )


@make_tap_loop
def _update_prior_taps(sums: Any, tap: int, count: int, context: Any) -> Any:
    """Store the priors, and accumulate the activities' sum, energy and lag-1 product."""
    state, coupling, shared_weight = context
    scalars, center, later = state.scalars, tap + state.stride, tap + 2 * state.stride
    activity = load(state.activity, center, WIDTH)
    adjacent = (load(state.activity, tap, WIDTH) + load(state.activity, later, WIDTH)) * 0.5
    prior_activity = (1 - coupling) * scalars.density + coupling * adjacent
    store(state.prior_activity, tap, keep_first_lanes(prior_activity, count))

    variance = scalars.slab_variance * widen(_load_channel_scale(state.prior_scale, state, tap))
    if scalars.log_odds > 0:
        moments = load(state.second_moment, tap, WIDTH) + load(state.second_moment, later, WIDTH)
        moments = moments + 2 * load(state.second_moment, center, WIDTH) + shared_weight * variance
        variance = moments / (2 * (adjacent + activity) + shared_weight)
    previous = load(state.prior_variance, tap, WIDTH)
    limit = state.config.max_slab_growth * previous + MIN_SLAB_GROWTH_FRACTION * variance
    variance = where(previous > 0, minimum(variance, limit), variance)
    store(state.prior_variance, tap, minimum(variance, state.config.max_power))
    return sums[0] + activity, sums[1] + activity * activity, sums[2] + activity * adjacent


@make_tap_loop
def _update_posterior_taps(
    sums: PosteriorSums, tap: int, count: int, context: Any
) -> PosteriorSums:
    state, update = context
    scale, offset = _load_channel_scale(state.prior_scale, state, tap), update.whitened_offset
    added_precision, gradient, clipped_gradient = _sum_block_gradients(state, tap, count, offset)
    history = load(state.gradient, tap, WIDTH) * update.gradient_decay + scale * clipped_gradient
    store(state.gradient, tap, history * update.history_decay)
    averaged = load(state.averaged_tracker, tap, WIDTH)
    averaged = averaged + update.averaging_rate * (load(state.tracker, tap, WIDTH) - averaged)
    store(state.averaged_tracker, tap, averaged)

    kalman_mean = widen(_compute_updated_mean(state, tap, offset, state.pending_steps[0]))
    precision = load(state.precision, tap, WIDTH) + added_precision
    information = load(state.information, tap, WIDTH) + gradient + added_precision * kalman_mean
    forgetting = 1.0 / (1 + update.process_noise * widen(scale) * precision)
    store(state.precision, tap, precision * forgetting)
    store(state.information, tap, information * forgetting)

    variance, trend = widen(load(state.variance, tap, WIDTH)), load(state.trend, tap, WIDTH)
    activity, mean, active_variance, second_moment = _apply_spike_and_slab(state, tap, count)
    trend_decay = maximum(0.0, 1 - TREND_DECAY * variance * added_precision)
    change = mean - (kalman_mean - variance * gradient)
    store(state.trend, tap, (trend * trend_decay + change) * update.history_decay)

    channel_power = widen(_load_channel_scale(state.channel_power, state, tap))
    convergence_rate = activity * active_variance * added_precision
    return PosteriorSums(
        sums.activity + activity,
        sums.second_moment + second_moment * channel_power,
        sums.convergence_rate + convergence_rate,
        sums.variance_reduction + convergence_rate * active_variance * channel_power,
        sums.trend_correlation + (conj(trend) * gradient).real,
        sums.trend_correlation_variance + abs2(trend) * added_precision,
    )


def _sum_block_gradients(
    state: BayesState, tap: int, count: int, whitened_offset: int
) -> tuple[Value, Value, Value]:
    """Return the block's added precision, its gradient, and its gradient from clipped errors."""
    gradient = clipped_gradient = zero_like(load(state.mean, tap, WIDTH))
    precision, length = gradient.real, state.config.block_length
    for sample in range(length):
        offset = whitened_offset + (length - 1 - sample) * state.stride
        inputs = conj(load(state.whitened, offset + tap, WIDTH))
        precision = precision + state.error_precisions[sample] * abs2(inputs)
        gradient = multiply_add(gradient, state.scaled_errors[sample], inputs)
        clipped_gradient = multiply_add(clipped_gradient, state.clipped_errors[sample], inputs)
    return (
        widen(keep_first_lanes(precision, count)),
        widen(keep_first_lanes(gradient, count)),
        keep_first_lanes(clipped_gradient, count),
    )


def _apply_spike_and_slab(
    state: BayesState, tap: int, count: int
) -> tuple[Value, Value, Value, Value]:
    """Store the posterior; return its activity, mean, variance if active, and second moment."""
    prior, slab = load(state.prior_activity, tap, WIDTH), load(state.prior_variance, tap, WIDTH)
    information = load(state.information, tap, WIDTH)
    variance_ratio = 1 + load(state.precision, tap, WIDTH) * slab
    active_variance = slab / variance_ratio
    active_mean = active_variance * information
    chi_square = (conj(active_mean) * information).real
    if IS_COMPLEX:
        spike_bayes_factor = variance_ratio * exp(-chi_square)
    else:
        spike_bayes_factor = sqrt(variance_ratio) * exp(-0.5 * chi_square)
    activity = prior / (prior + (1 - prior) * spike_bayes_factor)

    mean, second_moment = activity * active_mean, activity * (active_variance + abs2(active_mean))
    variance = activity * (active_variance + (1 - activity) * abs2(active_mean))
    like = load(state.variance, tap, WIDTH)
    variance = cast(maximum(variance, state.config.min_power), like)
    store(state.mean, tap, cast(mean, like))
    store(state.variance, tap, keep_first_lanes(variance, count))
    store(state.activity, tap + state.stride, activity)
    store(state.second_moment, tap + state.stride, second_moment)
    return activity, mean, active_variance, second_moment
