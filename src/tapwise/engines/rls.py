"""Recursive least squares, with the inverse correlation factored as ``P = U D Uᴴ`` (Bierman).

The factored form is Hermitian and positive definite by construction, and needs half the digits
of P itself, so U can be in single precision. ``1 / D`` holds the backward prediction-error
energies, whose forgetting `tapwise.engines.forgetting` bounds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tapwise import limits
from tapwise.algorithms import RecursiveLeastSquares
from tapwise.engines.forgetting import (
    INITIAL_RELATIVE_NOISE,
    MAX_FORGOTTEN_RATIO,
    MIN_RELATIVE_NOISE_BY_BITS,
    NOISE_STATISTICS,
    UNEXCITED_ENERGY_FLOOR,
    accumulate_noise_statistics,
    compute_energy_floor,
    create_noise_statistics,
    estimate_ridge,
    update_noise_variance,
)
from tapwise.engines.plan import (
    PADDING,
    FilterLayout,
    Plan,
    SampleBlock,
    detect_overshoot,
    get_regressor_offset,
    record_weights,
)
from tapwise.engines.solver_parts import (
    SolverBindings,
    advance_loss,
    bind_parts,
    compute_penalty_step,
    compute_score,
    compute_weight_statistics,
    describe_sample,
    unpack_parts,
)
from tapwise.engines.ud_factor import (
    GROUP_COLUMNS,
    FactorBindings,
    bind_factor,
    compute_backward_errors,
    compute_diagonal_entry,
    pack_factor,
    reset_factor,
    update_factor,
)
from tapwise.engines.vector_algebra import compute_dot, compute_inner_product
from tapwise.errors import ParameterError
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vectors import aligned_zeros, cast, widen
from tapwise.ops import Array, Value, abs2, conj, maximum, minimum, ratio, where
from tapwise.parts.followers import INITIAL_LEVEL_STATE, update_input_level
from tapwise.parts.protocols import UpdateStatistics

HAS_PENALTIES: bool = placeholder()

FLOOR_INTERVAL = 32  # samples between updates of the noise variance and the energy floors
RIDGE_INTERVAL = 8  # samples between checks of one tap's ridge, after start-up
RESTART_RELATIVE_NOISE = 0.1  # assumed after an overshoot, which shows that the noise is strong
NEGLIGIBLE_RIDGE = 1e-12  # relative to a weight's precision
MAX_RIDGE_REMOVAL = 15 / 16  # of a weight's precision in one step, which loses 4 bits
MIN_SAMPLE_WEIGHT = 1e-100
MIN_ENERGY_BY_BITS = {32: 1e-32, 64: 1e-200}  # a weaker regressor is silence

# Indices of the scalar state.
STARTUP_END, STARTUP_RELATIVE_NOISE, HAS_LEVEL_DROPPED, IS_HELD, ACTIVE_NOISE = range(5)


class _RlsBindings(SolverBindings, FactorBindings):
    pass


class _RlsConfig(NamedTuple):
    forgetting: float
    is_self_regularizing: bool
    preconditions_penalties: bool
    min_relative_noise: float
    min_energy: float
    part_settings: Array
    # Scratch arrays.
    backward_errors: Array
    scales: Array
    steps: Array
    gain: Array  # P conj(u)
    vector: Array  # a penalty step, or a unit vector
    regressor_energies: Array  # per channel


class _RlsState(NamedTuple):
    factor: Array
    # Per tap.
    energies: Array  # 1 / D; 0 until the tap's channel has been nonzero
    floors: Array
    added_energies: Array  # since the floors were updated
    ridges: Array  # what remains of the penalty ``ridge * |weight - prior mean|²`` in the cost
    prior_means: Array
    channel_energies: Array  # sums of `regressor_energies` over time
    noise: Any  # a record of NOISE_STATISTICS
    startup: Array


def build_plan(algorithm: RecursiveLeastSquares, layout: FilterLayout) -> Plan:
    size, dtype, bits = layout.size, layout.dtype, np.finfo(layout.dtype).bits
    if size > limits.MAX_MATRIX_TAPS:
        raise ParameterError(
            f"rls takes at most {limits.MAX_MATRIX_TAPS} weights, not {size};"
            " use lattice_rls, apa or fdaf"
        )
    bindings, part_states, part_settings = bind_parts(algorithm.parts, layout)
    column_count = -(-size // GROUP_COLUMNS) * GROUP_COLUMNS
    config = _RlsConfig(
        forgetting=algorithm.get_forgetting(size),
        is_self_regularizing=algorithm.eps is None,
        preconditions_penalties=bool(algorithm.precondition_penalties),
        min_relative_noise=MIN_RELATIVE_NOISE_BY_BITS[bits],
        min_energy=MIN_ENERGY_BY_BITS[bits],
        part_settings=part_settings,
        backward_errors=aligned_zeros(column_count, dtype),
        scales=aligned_zeros(column_count, dtype),
        steps=aligned_zeros(column_count, dtype),
        gain=aligned_zeros(column_count + 2 * GROUP_COLUMNS, dtype),
        vector=aligned_zeros(size + PADDING, dtype),
        regressor_energies=np.zeros(layout.channels),
    )
    energies = np.zeros((4, size))
    energies[0] = algorithm.eps or 0
    return Plan(
        loop=_run_rls,
        state={
            "factor": pack_factor(size, dtype),
            "energies": energies,
            "prior_means": np.zeros(size, dtype),
            "channel_energies": np.zeros(layout.channels),
            "noise": create_noise_statistics(),
            "startup": np.array([0, INITIAL_RELATIVE_NOISE, 0, 0, 0]),
            "level": np.array(INITIAL_LEVEL_STATE),
            "parts": part_states,
        },
        extras=(config,),
        passes=2 * size,
        lookback=1,
        bindings=_RlsBindings(**bindings, **bind_factor(dtype)),
        resets_on_overshoot=algorithm.eps is None,
        advice=lambda *_: (
            "leave eps out, so that rls stops forgetting in silence and on pure tones"
            if algorithm.eps
            else "use a forgetting factor nearer to 1"
        ),
        adopt_weights=_move_prior_means,
    )


def _move_prior_means(state: Mapping[str, Array]) -> None:
    state["prior_means"][...] = state["weights"]


def _run_rls(
    block: SampleBlock, weights: Array, factor: Array, energies: Array, prior_means: Array,
    channel_energies: Array, noise: Array, startup: Array, level_state: Array, part_states: Array,
    config: _RlsConfig,
) -> None:  # fmt: skip
    state = _RlsState(
        factor, energies[0], energies[1], energies[2], energies[3], prior_means, channel_energies,
        noise.view(NOISE_STATISTICS)[0], startup,
    )  # fmt: skip
    size, level = block.size, unpack(level_state, INITIAL_LEVEL_STATE, 1)
    parts = unpack_parts(config.part_settings, part_states)
    for n in range(len(block.target)):
        regressor = block.delay_line[get_regressor_offset(block, n) :]
        output = compute_dot(weights, regressor, size)
        is_overshoot = config.is_self_regularizing and detect_overshoot(block, n, output, 1)
        if is_overshoot:
            weights[:size], output = 0, 0.0
        block.output[n] = output
        record_weights(block, n, weights)
        if not block.adapt[n]:
            continue

        target, energy = widen(block.target[n]), _measure_regressor(block, regressor, config)
        error, statistics = target - output, compute_weight_statistics(block, n, weights)
        sample = describe_sample(block, n, error, energy, float(size))
        parts = advance_loss(parts, statistics, sample)
        score = compute_score(parts, statistics, sample)
        sample_weight = _compute_sample_weight(error, score)
        if config.is_self_regularizing:
            previous_peak, level = level[0], update_input_level(level, energy, target)
            if level[0] < 0.5 * previous_peak:
                state.startup[HAS_LEVEL_DROPPED] = 1
            # After x and d were both turned down, old samples would outweigh new ones for too long.
            if is_overshoot or (state.startup[HAS_LEVEL_DROPPED] and not state.startup[IS_HELD]):
                # Within the first few samples, the peak of d is too low to tell of the noise.
                is_noisy = is_overshoot and state.noise.sample_count > size // 2
                _restart(state, RESTART_RELATIVE_NOISE if is_noisy else INITIAL_RELATIVE_NOISE)
            if energy <= config.min_energy:
                continue
            _accumulate_input(state, config, weights, sample_weight)

        _apply_forgetting(state, config.forgetting)
        compute_backward_errors(factor, size, regressor, config.backward_errors)
        variance = _update_correlation(state, config, 1 / sample_weight)
        conversion = 1 / (variance * sample_weight)  # a posteriori over a priori error
        if HAS_PENALTIES:
            inputs = statistics, sample, UpdateStatistics(score, 1.0, 1 - conversion)
            parts = compute_penalty_step(parts, inputs, weights, config.vector)
        _add_gain(weights, config, size, error * (1 / variance))
        if HAS_PENALTIES:
            _apply_penalty_step(state, config, weights)
        if config.is_self_regularizing:
            target_power = sample_weight * abs2(target)
            accumulate_noise_statistics(state.noise, target_power, abs2(error) / variance)
            _update_regularization(state, config, weights)
    pack(level_state, level)
    pack(part_states, parts[1])


def _compute_sample_weight(error: Value, score: Value) -> float:
    """Return ``score / error``, the weight of iteratively reweighted least squares."""
    if score == error:
        return 1.0
    return max(ratio((score * conj(error)).real, abs2(error)), MIN_SAMPLE_WEIGHT)


def _measure_regressor(block: SampleBlock, regressor: Array, config: _RlsConfig) -> float:
    """Write the energy of each channel to `config.regressor_energies`, and return the total."""
    if block.stride == 1:
        config.regressor_energies[0] = compute_inner_product(regressor, regressor, block.size).real
        return config.regressor_energies[0]
    total = 0.0
    for channel in range(block.stride):
        energy = 0.0
        for tap in range(channel, block.size, block.stride):
            energy += abs2(widen(regressor[tap]))
        config.regressor_energies[channel] = energy
        total += energy
    return total


def _apply_forgetting(state: _RlsState, forgetting: float) -> None:
    """Decay the energies, but not below their floors, and the ridges, but not into denormals."""
    for tap in range(len(state.energies)):
        energy, ridge = state.energies[tap], state.ridges[tap]
        state.energies[tap] = maximum(energy * forgetting, minimum(energy, state.floors[tap]))
        state.ridges[tap] = where(ridge > NEGLIGIBLE_RIDGE * energy, ridge * forgetting, 0.0)


def _update_correlation(state: _RlsState, config: _RlsConfig, noise_variance: float) -> float:
    """Add the regressor whose backward errors are in `config`, weighted by ``1 / noise_variance``.

    Leave ``P conj(u)``, from before the update, in `config.gain`, and return the variance of the
    innovation, ``noise_variance + uᵀ P conj(u)``.
    """
    variance, size = noise_variance, len(state.energies)
    for tap in range(size):
        error, precision = widen(config.backward_errors[tap]), 1 / variance
        inverse_energy = ratio(1.0, state.energies[tap])
        config.scales[tap], config.steps[tap] = conj(error) * inverse_energy, error * -precision
        variance += abs2(error) * inverse_energy
        added_energy = abs2(error) * precision if inverse_energy else 0.0
        state.energies[tap] += added_energy
        state.added_energies[tap] += abs(added_energy)
    update_factor(state.factor, size, config.scales, config.steps, config.gain)
    return variance


def _add_gain(weights: Array, config: _RlsConfig, size: int, scale: Value) -> None:
    for tap in range(size):
        weights[tap] += cast(scale * config.gain[tap], weights[tap])


def _apply_penalty_step(state: _RlsState, config: _RlsConfig, weights: Array) -> None:
    """Add `config.vector` to `weights`; if preconditioned, times ``(1 - forgetting) P``."""
    size, step = len(state.energies), config.vector
    if not config.preconditions_penalties:
        for tap in range(size):
            weights[tap] += step[tap]
        return
    for tap in range(size):
        step[tap], config.steps[tap] = conj(step[tap]), 0
    compute_backward_errors(state.factor, size, step, config.backward_errors)
    for tap in range(size):
        config.scales[tap] = conj(config.backward_errors[tap]) * ratio(1.0, state.energies[tap])
    update_factor(state.factor, size, config.scales, config.steps, config.gain)
    _add_gain(weights, config, size, 1 - config.forgetting)


def _restart(state: _RlsState, relative_noise: float) -> None:
    """Discard the correlation, and assume `relative_noise` during the next start-up."""
    reset_factor(state.factor, len(state.energies))
    state.energies[:] = state.ridges[:] = state.channel_energies[:] = 0
    state.noise.sample_count = state.noise.target_energy = state.noise.noise_variance = 0.0
    state.startup[STARTUP_RELATIVE_NOISE] = relative_noise
    state.startup[HAS_LEVEL_DROPPED] = state.startup[IS_HELD] = 0


def _accumulate_input(
    state: _RlsState, config: _RlsConfig, weights: Array, sample_weight: float
) -> None:
    """Add to each channel's energy, and start the taps of a channel that first becomes nonzero."""
    size, stride = len(state.energies), len(state.channel_energies)
    for channel in range(stride):
        energy = stride * sample_weight * config.regressor_energies[channel]
        state.channel_energies[channel] += energy
        if state.energies[channel] == 0 and energy > config.min_energy:
            # The residual measures the noise only once there are more samples than weights.
            state.startup[STARTUP_END] = state.noise.sample_count + 2 * size + FLOOR_INTERVAL
            ridge = state.startup[STARTUP_RELATIVE_NOISE] * energy
            for tap in range(channel, size, stride):
                state.energies[tap] = state.floors[tap] = state.ridges[tap] = ridge
                state.prior_means[tap] = weights[tap]


def _update_regularization(state: _RlsState, config: _RlsConfig, weights: Array) -> None:
    """Periodically update the noise variance, the energy floors and the ridge of one tap."""
    size, stride = len(state.energies), len(state.channel_energies)
    count = int(state.noise.sample_count)
    is_starting = count <= state.startup[STARTUP_END]
    min_noise = state.startup[STARTUP_RELATIVE_NOISE] if is_starting else config.min_relative_noise
    if state.noise.interval_count >= FLOOR_INTERVAL:
        update_noise_variance(state.noise, config.forgetting, is_starting)
        loss = 1 - config.forgetting**FLOOR_INTERVAL
        is_silent = True
        for channel in range(stride):
            ridge = estimate_ridge(state.noise, state.channel_energies[channel], min_noise)
            # A gradual fade is never a drop from one interval to the next, so compare the
            # strongest direction with the mean power of the whole stream too.
            mean_energy = FLOOR_INTERVAL * state.channel_energies[channel] / (count * size)
            max_added_energy = 0.0
            for tap in range(channel, size, stride):
                max_added_energy = max(max_added_energy, state.added_energies[tap])
            is_paused = MAX_FORGOTTEN_RATIO * max_added_energy < mean_energy
            is_silent &= is_paused
            for tap in range(channel, size, stride):
                energy, added_energy = state.energies[tap], state.added_energies[tap]
                floor = compute_energy_floor(energy, added_energy, loss, ridge)
                state.floors[tap] = max(floor, is_paused * UNEXCITED_ENERGY_FLOOR * ridge)
                state.added_energies[tap] = 0.0
        # In a pause over the same noise, the old samples stay the more informative ones.
        noise, active_noise = state.noise.noise_variance, state.startup[ACTIVE_NOISE]
        is_same_noise = 0.1 * active_noise < noise < 10 * active_noise
        state.startup[IS_HELD] = is_silent and is_same_noise
        if not is_silent:
            state.startup[ACTIVE_NOISE] = noise
    if is_starting or count % RIDGE_INTERVAL == 0:
        tap = (count if is_starting else count // RIDGE_INTERVAL) % size
        ridge = estimate_ridge(state.noise, state.channel_energies[tap % stride], min_noise)
        _adjust_ridge(state, config, weights, tap, ridge)


def _adjust_ridge(
    state: _RlsState, config: _RlsConfig, weights: Array, tap: int, prior_precision: float
) -> None:
    """Give `tap` the least ridge with which its weight has at least `prior_precision`.

    Where the data determine the weight that ridge is zero, so no bias remains even with a
    forgetting factor of 1. The change is applied as a measurement of the weight's prior mean,
    which has a negative variance if the ridge is lowered.
    """
    size, ridge = len(state.energies), state.ridges[tap]
    precision = ratio(1.0, compute_diagonal_entry(state.factor, state.energies, tap))
    increment = max(prior_precision - precision, -ridge, -MAX_RIDGE_REMOVAL * precision)
    is_too_low = increment > precision > 0
    is_too_high = -increment > max(0.5 * ridge, NEGLIGIBLE_RIDGE * precision)
    if state.energies[tap] > 0 and (is_too_low or is_too_high):
        config.vector[:], config.vector[tap] = 0, 1
        compute_backward_errors(state.factor, size, config.vector, config.backward_errors)
        variance = _update_correlation(state, config, 1 / increment)
        error = widen(state.prior_means[tap] - weights[tap])
        _add_gain(weights, config, size, error * (1 / variance))
        state.ridges[tap] += increment
