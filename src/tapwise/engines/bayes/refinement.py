"""Least-squares refinement, which removes the error floor on band-limited input.

No short whitener flattens a band-limited spectrum, so the posterior and the tracker both converge
slowly at the band's edges, and at a high SNR that error dominates. A least-squares lattice then
fits what the weights leave of d, and its solution replaces the averaged tracker. It runs as a
trial, at geometrically growing intervals, and continues only while it gives the best weights.

The lattice takes one input. With several, it fits each in turn to what all the current weights
leave of d, which is block coordinate descent.
"""

import math

from tapwise.engines.bayes.state import BayesState
from tapwise.engines.bayes.trackers import is_input_intermittent
from tapwise.engines.lattice_stages import (
    compute_lattice_weights,
    generate_dither_sign,
    start_stages,
    unpack_stages,
    update_stages,
    write_sample,
)
from tapwise.engines.vector_algebra import compute_dot
from tapwise.jit.vectors import widen
from tapwise.ops import Array, Value, abs2

MAX_RELATIVE_ERROR = 3e-3  # of the power of d; above it the noise hides the floor
MIN_SPECTRAL_SPREAD = 8.0  # mean power times mean inverse power over frequency; 1 if white
# In filter lengths. The lattice takes x as zero before its start, and that edge dominates the weak
# bands until it is forgotten: a trial lasts 12 memories, or 52 dB. The misadjustment is 1/8.
MEMORY_LENGTHS, TRIAL_LENGTHS, CONVERSION_LENGTHS = 4, 48, 4
AVERAGING_RATE = 1 / 8  # of the solutions after the trial, which lowers the misadjustment to 1/64
TRIAL_BACKOFF = 8  # the factor by which the sample count grows between trials
CLIPPING_NIS = 9.0  # rarely reached by Gaussian noise, so the solution stays least squares


def store_refinement_target(state: BayesState, time: int, output: Value, error: Value) -> None:
    """Keep sample `time` of d for `update_refinement`, with its `error` clipped."""
    limit = CLIPPING_NIS * state.scalars.error_power
    if abs2(error) > limit:
        error = error * math.sqrt(limit / abs2(error))
    state.refinement.targets[time & (state.config.refit_interval - 1)] = output + error


def update_refinement(state: BayesState, line: Array, offset: int, time: int) -> None:
    """Start, stop or advance the lattice, on the interval of `line` that precedes `time`."""
    scalars, size = state.scalars, state.size
    # The lattice's short memory would lose the system between the edges of an intermittent x.
    is_steady = not is_input_intermittent(scalars)
    is_precise = is_steady and scalars.error_power < MAX_RELATIVE_ERROR * scalars.target_level
    # Each input's misalignment is noise to the others, so several inputs need two turns each.
    trial_length = TRIAL_LENGTHS * size * (1 if state.stride == 1 else 2 * state.stride)
    if scalars.refined_count > 0:
        _advance_lattice(state, line, offset, time)
        is_best = scalars.uses_averaged_tracker > 0 and is_precise
        if not is_steady or (scalars.refined_count > trial_length and not is_best):
            # A refinement that outlasted its trial was useful, so the next trial comes soon.
            was_useful = scalars.refined_count > 2 * trial_length + state.config.refit_interval
            scalars.trial_start = scalars.sample_count * (1 if was_useful else TRIAL_BACKOFF)
            scalars.refined_count = 0.0
    elif (
        is_precise
        and scalars.spectral_spread > MIN_SPECTRAL_SPREAD
        and scalars.sample_count > max(scalars.trial_start, TRIAL_LENGTHS * size)
    ):
        if not scalars.uses_averaged_tracker:
            for tap in range(size):
                state.averaged_tracker[tap] = state.mean[tap]
        _start_lattice(state)
        scalars.refined_count = 1.0


def _get_forgetting(size: int) -> float:
    return 1 - 1 / (MEMORY_LENGTHS * size)


def _get_turn_length(state: BayesState) -> int:
    """Return the samples for which the lattice fits one input, in whole refit intervals."""
    interval = state.config.refit_interval
    return -(-TRIAL_LENGTHS * state.size // interval) * interval


def _get_channel(state: BayesState) -> int:
    return int(state.scalars.refined_count) // _get_turn_length(state) % state.stride


def _estimate_ridge(state: BayesState) -> float:
    """Return the noise variance over the variance of a weight; see `engines.forgetting`."""
    scalars, power = state.scalars, state.channel_power[_get_channel(state)]
    return scalars.error_power * scalars.input_level * power / scalars.target_level


def _start_lattice(state: BayesState) -> None:
    """Start to fit the residual of the averaged tracker."""
    refinement, taps = state.refinement, state.size // state.stride
    for tap in range(state.size):
        refinement.base[tap] = state.averaged_tracker[tap]
    refinement.coefficients[:] = 0
    stages = unpack_stages(taps, refinement.coefficients, refinement.energies)
    start_stages(stages, _estimate_ridge(state), _get_forgetting(state.size))


def _advance_lattice(state: BayesState, line: Array, offset: int, time: int) -> None:
    """Adapt on the interval whose newest sample is at `offset`; periodically write the weights."""
    size, stride, config, refinement = state.size, state.stride, state.config, state.refinement
    taps, count = size // stride, config.refit_interval
    turn_length, channel = _get_turn_length(state), _get_channel(state)
    stages = unpack_stages(taps, refinement.coefficients, refinement.energies)
    forgetting = _get_forgetting(size)
    amplitude = math.sqrt((1 - forgetting) * _estimate_ridge(state))
    for age in range(count):
        regressor = line[offset + age * stride :]
        residual = refinement.targets[count - 1 - age] - compute_dot(
            refinement.base, regressor, size
        )
        x = widen(regressor[channel]) + amplitude * generate_dither_sign(time - age)
        write_sample(config.lattice_signals, age, x, residual)
    update_stages(stages, config.lattice_signals, count, forgetting)
    state.scalars.refined_count += count
    refined_count = int(state.scalars.refined_count)
    if refined_count % (CONVERSION_LENGTHS * taps if stride == 1 else turn_length) < count:
        compute_lattice_weights(stages, config.lattice_scratch)
        is_averaged = stride == 1 and refined_count > TRIAL_LENGTHS * taps
        rate, averaged = AVERAGING_RATE if is_averaged else 1.0, state.averaged_tracker
        for lag in range(taps):
            tap = lag * stride + channel
            weight = refinement.base[tap] + config.lattice_scratch[0, lag]
            averaged[tap] += rate * (weight - averaged[tap])
        if stride > 1:
            _start_lattice(state)
