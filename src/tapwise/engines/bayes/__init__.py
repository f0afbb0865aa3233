"""The sample loop of the sparse Bayesian filter. docs/sparse-bayes.md derives the method."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from tapwise.algorithms import SparseBayes
from tapwise.engines.bayes.hyperparameters import (
    compute_mixing_weights,
    detect_path_change,
    finish_warmup,
    initialize_scalars,
    limit_initial_slab,
    mix_outputs,
    update_innovation,
    update_process_noise,
    update_shared_prior,
    update_signal_levels,
)
from tapwise.engines.bayes.posterior import (
    MAX_SLAB_GROWTH,
    BlockUpdate,
    FilterOutputs,
    clear_posterior,
    initialize_posterior,
    update_and_filter,
    update_posterior,
    update_tap_priors,
    write_output_weights,
)
from tapwise.engines.bayes.refinement import store_refinement_target, update_refinement
from tapwise.engines.bayes.state import (
    MAX_WHITENER_ORDER,
    BayesConfig,
    BayesState,
    allocate_state,
    unpack_state,
)
from tapwise.engines.bayes.trackers import (
    TRACKER_STEP,
    compute_averaging_rate,
    select_output_filter,
    update_input_crest,
    update_tracker,
)
from tapwise.engines.bayes.whitener import (
    compute_target_correction,
    fit_whitener,
    store_clean_target,
    update_channel_scales,
    whiten_input,
)
from tapwise.engines.lattice_stages import allocate_signals, allocate_weight_scratch
from tapwise.engines.plan import (
    FilterLayout,
    Plan,
    SampleBlock,
    detect_overshoot,
    get_regressor_offset,
    record_weights,
)
from tapwise.engines.vector_algebra import compute_dot
from tapwise.jit.vectors import get_register_width, widen, zero_like
from tapwise.ops import Array, Value, abs2, exp

_MIN_POWER_BY_BITS = {32: 1e-32, 64: 1e-150}


class _BayesBindings(TypedDict):
    WIDTH: int
    IS_COMPLEX: bool


def build_plan(algorithm: SparseBayes, layout: FilterLayout) -> Plan:
    """Longer filters converge more slowly, so longer update intervals cost them no accuracy."""
    refit_interval = 32 if layout.taps <= 256 else 64
    block_length = 4 if layout.size <= 32 else 8 if layout.size <= 256 else 16
    min_power = _MIN_POWER_BY_BITS[np.finfo(layout.dtype).bits]
    config = BayesConfig(
        block_length=block_length,
        refit_interval=refit_interval,
        whitener_order=min(layout.taps // 16 + 2, MAX_WHITENER_ORDER),
        min_power=min_power,
        max_power=1 / min_power,
        max_slab_growth=math.exp(MAX_SLAB_GROWTH * block_length / layout.size),
        peak_decay=math.exp(-1 / layout.taps),
        lattice_signals=allocate_signals(refit_interval, layout.dtype),
        lattice_scratch=allocate_weight_scratch(layout.taps, layout.dtype),
    )
    bindings = _BayesBindings(
        WIDTH=get_register_width(layout.dtype), IS_COMPLEX=layout.dtype.kind == "c"
    )
    return Plan(
        loop=_run_sparse_bayes,
        state=allocate_state(layout, config),
        extras=(config,),
        bindings=bindings,
        lookback=config.refit_interval + config.whitener_order,
        passes=8,
        resets_on_overshoot=True,
        adopt_weights=_request_warm_start,
    )


def _request_warm_start(state: Mapping[str, Array]) -> None:
    """Make the loop start again from the assigned weights, and keep the whitener."""
    for name in ("scalars", "filters", "evidence", "beliefs", "errors", "certainties"):
        state[name][...] = 0


@unpack_state
def _run_sparse_bayes(block: SampleBlock, weights: Array, state: BayesState) -> None:
    """Filter and adapt over `block`. `weights` is written only where it can be observed."""
    length, is_recording = len(block.target), block.history[1] > 0
    scalars, refit_interval, line = state.scalars, state.config.refit_interval, block.delay_line
    if scalars.density == 0:
        _initialize_state(state, weights)
    for n in range(length):
        time, offset = block.sample_count + n, get_regressor_offset(block, n)
        until_refit = refit_interval - (time & (refit_interval - 1))  # samples, including this one
        whitened_offset = (until_refit - 1) * state.stride
        if n == 0 or until_refit == refit_interval:
            _whiten_next_samples(state, line, offset, until_refit, min(until_refit, length - n))
        outputs = update_and_filter(state, line, offset, whitened_offset)
        if n > 0 and block.adapt[n - 1]:
            output = mix_outputs(scalars, outputs)
        else:  # the posterior may have been updated while the weights were frozen
            output = compute_dot(weights, line[offset:], state.size)
        larger = output if abs2(output) > abs2(outputs.tracker) else outputs.tracker
        if detect_overshoot(block, n, larger, 1):
            clears_all = detect_overshoot(block, n, output, 1)
            outputs, output = _reset_filters(state, weights, outputs, output, clears_all)
        block.output[n] = output
        record_weights(block, n, weights)

        target, index = widen(block.target[n]), time & (state.config.block_length - 1)
        crest = update_input_crest(state, line, offset, time)
        _process_target(state, time, index, outputs, target, block.adapt[n], crest)
        if scalars.refined_count:
            error = target - output if block.adapt[n] else zero_like(output)
            store_refinement_target(state, time, output, error)
        if index == state.config.block_length - 1:
            _finish_update_block(state, line, offset, whitened_offset)
            if until_refit == 1:
                update_refinement(state, line, offset, time)
        if block.adapt[n] and (is_recording or n == length - 1 or not block.adapt[n + 1]):
            factors = compute_mixing_weights(scalars)
            write_output_weights(state, weights, line[offset:], whitened_offset, factors)


def _initialize_state(state: BayesState, weights: Array) -> None:
    """Set the state's nonzero initial values, taking nonzero `weights` as a warm start."""
    mean_square = 0.0
    for tap in range(state.size):
        mean_square += abs2(widen(weights[tap])) / state.size
    if mean_square > 0:
        initialize_posterior(state, weights, mean_square)
    initialize_scalars(state.scalars, mean_square)
    state.scalars.tracker_step = TRACKER_STEP
    for tap in range(len(state.prior_scale)):
        state.prior_scale[tap] = state.channel_power[tap] = 1.0


def _reset_filters(
    state: BayesState, weights: Array, outputs: FilterOutputs, output: Value, clears_all: bool
) -> tuple[FilterOutputs, Value]:
    """Zero the tracker after an overshoot, and all filters if `clears_all`; return the outputs."""
    zero = zero_like(output)
    state.tracker[:] = 0
    if not clears_all:
        return FilterOutputs(
            outputs[0], outputs[1], outputs[2], outputs[3], zero, outputs[5], outputs[6]
        ), output
    weights[: state.size] = state.averaged_tracker[:] = 0
    clear_posterior(state)
    initialize_scalars(state.scalars, 0.0)
    state.scalars.refined_count = 0.0
    return FilterOutputs(zero, outputs.variance, zero, zero, zero, zero, outputs.energy), zero


def _whiten_next_samples(
    state: BayesState, line: Array, offset: int, until_refit: int, count: int
) -> None:
    """Whiten the next `count` samples; after a refit, whiten the whole regressor again."""
    length = count * state.stride
    if until_refit == state.config.refit_interval:
        fit_whitener(state, line, offset + state.stride)
        length += state.size - state.stride
    lookahead = (count - 1) * state.stride
    whitened_offset = (until_refit - 1) * state.stride
    whiten_input(state, line, offset - lookahead, whitened_offset - lookahead, length)


def _process_target(
    state: BayesState,
    time: int,
    index: int,
    outputs: FilterOutputs,
    target: Value,
    adapt: bool,
    crest: float,
) -> None:
    """Compute the updates for one sample of d, which is sample `index` of its update block."""
    state.pending_steps[0] = state.pending_steps[1] = 0
    state.scaled_errors[index] = state.clipped_errors[index] = state.error_precisions[index] = 0
    inlier_probability = 0.0
    if adapt and outputs.energy > state.config.min_power:
        update_signal_levels(state.scalars, outputs, target)
        inlier_probability = 1.0
        if state.scalars.noise_variance > 0:
            whitened_target = target + compute_target_correction(state, time)
            inlier_probability = update_innovation(state, index, outputs, whitened_target, crest)
            update_tracker(state, outputs, target, crest)
    # The filter's output replaces an outlier or a masked sample in the whitener's memory.
    clean_target = outputs.posterior
    if inlier_probability:  # a masked target may be NaN
        clean_target = inlier_probability * target + (1 - inlier_probability) * clean_target
    store_clean_target(state, time, clean_target)


def _finish_update_block(state: BayesState, line: Array, offset: int, whitened_offset: int) -> None:
    """Add the block's samples to the posterior, then re-estimate the hyperparameters."""
    scalars = state.scalars
    if scalars.pending_count == 0:
        return
    if state.stride > 1:
        update_channel_scales(state, line, offset)
    if finish_warmup(state):
        jump_variance = detect_path_change(scalars)
        select_output_filter(state)
        limit_initial_slab(scalars)
        update_tap_priors(state)
        update = BlockUpdate(
            whitened_offset,
            process_noise=scalars.process_noise + jump_variance,
            gradient_decay=exp(-scalars.pending_count / (2 * state.size + 8)),
            history_decay=0.0 if jump_variance else 1.0,
            averaging_rate=0.0 if scalars.refined_count else compute_averaging_rate(state),
        )
        sums = update_posterior(state, update)
        update_shared_prior(state, sums)
        update_process_noise(scalars, sums)
    scalars.pending_count = 0.0
