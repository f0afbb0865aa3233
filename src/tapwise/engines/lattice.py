"""Runs the least-squares lattice over a stream, with masks, initial weights and a history.

The lattice fits what the base weights, the initial or assigned ones, leave of d. It cannot skip a
sample, so a masked sample takes the filter's own output as its target: an error of zero leaves
the least-squares solution unchanged.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tapwise.algorithms.least_squares import LatticeLeastSquares
from tapwise.engines.block_driver import MAINTENANCE_PERIOD
from tapwise.engines.forgetting import (
    INITIAL_RELATIVE_NOISE,
    MIN_RELATIVE_NOISE_BY_BITS,
    NOISE_STATISTICS,
    accumulate_noise_statistics,
    compute_energy_floor,
    create_noise_statistics,
    estimate_ridge,
    update_noise_variance,
)
from tapwise.engines.lattice_stages import (
    LatticeSignals,
    LatticeStages,
    allocate_signals,
    allocate_stages,
    allocate_weight_scratch,
    compute_lattice_weights,
    generate_dither_sign,
    predict_output,
    start_stages,
    unpack_stages,
    update_stages,
    write_sample,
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
from tapwise.engines.vector_algebra import compute_dot
from tapwise.errors import ParameterError
from tapwise.jit import Kernel
from tapwise.jit.vectors import get_register_width, widen, zero_like
from tapwise.ops import Array, abs2, ratio

MIN_INPUT_POWER = 1e-200  # a weaker sample does not start the lattice

CONDITION_CHECK_LENGTHS = 4  # filter lengths between checks, which keeps their cost O(taps)
# The lattice takes x as zero before its start. If it was not, as after masked samples, the first
# rows are wrong, so they are forgotten with a short memory. Both values are in filter lengths.
STARTUP_MEMORY_LENGTHS, STARTUP_LENGTHS = 1, 16
MIN_PAUSE_NOISE_RATIO = 3.0  # of d to the energy that x explains; below it d fell with x
MIN_PRECISION_RATIO = 2.0  # of a weight's precision to the prior's; below it dither is added

# Indices of the scalar state.
_IS_STARTED, _HAS_BASE, _WEIGHTS_STALE, _CAN_PREDICT, _IS_ILL_CONDITIONED = range(5)
_FORGETTING, _DITHER_AMPLITUDE, _INPUT_ENERGY, _PERIOD_INPUT_ENERGY = range(5, 9)
_PERIOD_TARGET_ENERGY, _IS_STARTING, _SCALAR_COUNT = range(9, 12)


class _LatticeConfig(NamedTuple):
    forgetting: float
    eps: float  # 0 for the default
    min_relative_noise: float
    signals: LatticeSignals  # scratch, as is the next
    weight_scratch: Array


class _LatticeState(NamedTuple):
    stages: LatticeStages
    base: Array
    scalars: Array
    noise: Any  # a record of NOISE_STATISTICS


def build_plan(algorithm: LatticeLeastSquares, layout: FilterLayout) -> Plan:
    if layout.channels > 1:
        raise ParameterError(
            f"lattice_rls needs the delay line of one input, not {layout.channels} channels or"
            " regressors; use rls"
        )
    coefficients, energies = allocate_stages(layout.taps, layout.dtype)
    config = _LatticeConfig(
        forgetting=algorithm.get_forgetting(layout.taps),
        eps=float(algorithm.eps or 0),
        min_relative_noise=MIN_RELATIVE_NOISE_BY_BITS[64],
        signals=allocate_signals(MAINTENANCE_PERIOD, layout.dtype),
        weight_scratch=allocate_weight_scratch(layout.taps, layout.dtype),
    )
    return Plan(
        loop=_run_lattice,
        state={
            "coefficients": coefficients,
            "energies": energies,
            "base": np.zeros(layout.taps + PADDING, layout.dtype),
            "scalars": np.zeros(_SCALAR_COUNT),
            "noise": create_noise_statistics(),
        },
        extras=(config,),
        bindings={"WIDTH": 2 * get_register_width(layout.dtype)},
        passes=20,
        advice=lambda *_: "leave eps out, or use a forgetting factor nearer to 1",
        adopt_weights=_replace_base,
        compute_weights=_get_current_weights,
    )


def _replace_base(state: Mapping[str, Array]) -> None:
    """Make the assigned weights the base, and keep the lattice's predictors of the input."""
    weights, scalars = state["weights"], state["scalars"]
    state["base"][: len(weights)] = weights
    unpack_stages(len(weights), state["coefficients"], state["energies"]).ladder[:] = 0
    scalars[_HAS_BASE], scalars[_WEIGHTS_STALE], scalars[_CAN_PREDICT] = True, False, False


def _get_current_weights(state: Mapping[str, Array]) -> Array:
    weights = state["weights"]
    if state["scalars"][_WEIGHTS_STALE]:
        stages = unpack_stages(len(weights), state["coefficients"], state["energies"])
        scratch = allocate_weight_scratch(len(weights), weights.dtype)
        _REFRESH_WEIGHTS(stages, state["base"], state["scalars"], scratch, weights)
    return weights


def _refresh_weights(
    stages: LatticeStages, base: Array, scalars: Array, scratch: Array, weights: Array
) -> None:
    if scalars[_WEIGHTS_STALE]:
        compute_lattice_weights(stages, scratch)
        for tap in range(stages.taps):
            weights[tap] = base[tap] + scratch[0, tap]
        scalars[_WEIGHTS_STALE] = False


_REFRESH_WEIGHTS = Kernel(_refresh_weights, allocates=False)


def _run_lattice(
    block: SampleBlock, weights: Array, coefficients: Array, energies: Array, base: Array,
    scalars: Array, noise: Array, config: _LatticeConfig,
) -> None:  # fmt: skip
    """Filter and adapt over `block`, in segments that are either all adapted or all masked."""
    stages = unpack_stages(block.size, coefficients, energies)
    state = _LatticeState(stages, base, scalars, noise.view(NOISE_STATISTICS)[0])
    start = int(np.intp(0))  # a literal 0 would compile the helpers twice
    while start < len(block.target):
        if not scalars[_IS_STARTED] and block.adapt[start]:
            _start_lattice(block, start, state, config, weights)
        is_adapting = scalars[_IS_STARTED] != 0 and block.adapt[start]
        # One masked sample, as `Filter.predict` makes, does not repay a conversion to weights.
        is_predicting = scalars[_CAN_PREDICT] != 0 and not is_adapting
        if _is_recorded(block, start) or not (is_adapting or is_predicting):
            _refresh_weights(stages, base, scalars, config.weight_scratch, weights)
        record_weights(block, start, weights)
        stop = start + 1
        if scalars[_IS_STARTED] and not is_predicting:
            stop = _find_segment_end(block, start)

        for n in range(start, stop):
            regressor = block.delay_line[get_regressor_offset(block, n) :]
            x, offset = widen(regressor[0]), zero_like(widen(regressor[0]))
            if scalars[_HAS_BASE]:
                offset = compute_dot(base, regressor, block.size)
            if is_adapting:
                target = widen(block.target[n])
            elif is_predicting:
                block.output[n] = target = offset + predict_output(stages, x)
            else:
                block.output[n] = target = compute_dot(weights, regressor, block.size)
            dither = scalars[_DITHER_AMPLITUDE] * generate_dither_sign(block.sample_count + n)
            write_sample(config.signals, stop - 1 - n, x + dither, target - offset)
            scalars[_PERIOD_INPUT_ENERGY] += abs2(x)
            scalars[_PERIOD_TARGET_ENERGY] += abs2(target)
        if scalars[_IS_STARTED]:
            update_stages(stages, config.signals, stop - start, scalars[_FORGETTING])
        _finish_segment(block, start, stop, state, config, is_adapting)
        start = stop
    time = block.sample_count + start
    if time % MAINTENANCE_PERIOD == 0 and scalars[_IS_STARTED] and not config.eps:
        _update_regularization(state, config, time // MAINTENANCE_PERIOD)


def _update_regularization(state: _LatticeState, config: _LatticeConfig, period: int) -> None:
    """Set the forgetting factor and the dither for the next period.

    Forgetting is suspended in a pause. If the input leaves a weight less certain than its prior,
    white dither in x restores the ridge that forgetting removes.
    """
    taps, scalars, noise = state.stages.taps, state.scalars, state.noise
    is_starting = noise.sample_count <= 2 * taps + MAINTENANCE_PERIOD
    update_noise_variance(noise, config.forgetting, is_starting)
    ridge = estimate_ridge(noise, taps * scalars[_INPUT_ENERGY], config.min_relative_noise)
    if scalars[_IS_STARTING] and noise.sample_count >= STARTUP_LENGTHS * taps:
        # A change of the forgetting factor disturbs the ladder in proportion to its size.
        compute_lattice_weights(state.stages, config.weight_scratch)
        for tap in range(taps):
            state.base[tap] += config.weight_scratch[0, tap]
            state.stages.ladder[tap] = 0
        scalars[_IS_STARTING], scalars[_HAS_BASE] = False, True
    scalars[_FORGETTING] = _choose_forgetting(state, _get_nominal_forgetting(state, config), ridge)
    scalars[_PERIOD_INPUT_ENERGY] = scalars[_PERIOD_TARGET_ENERGY] = 0
    if period % -(-CONDITION_CHECK_LENGTHS * taps // MAINTENANCE_PERIOD) == 0:
        weight_variance = compute_lattice_weights(state.stages, config.weight_scratch)
        scalars[_IS_ILL_CONDITIONED] = MIN_PRECISION_RATIO * ridge * weight_variance > 1
    dither_power = (1 - scalars[_FORGETTING]) * ridge * scalars[_IS_ILL_CONDITIONED]
    # During start-up the residual measures the wrong rows, not the noise.
    scalars[_DITHER_AMPLITUDE] = 0.0 if scalars[_IS_STARTING] else math.sqrt(dither_power)


def _get_nominal_forgetting(state: _LatticeState, config: _LatticeConfig) -> float:
    startup_forgetting = 1 - 1 / (STARTUP_MEMORY_LENGTHS * state.stages.taps)
    return min(config.forgetting, startup_forgetting if state.scalars[_IS_STARTING] else 1.0)


def _choose_forgetting(state: _LatticeState, forgetting: float, ridge: float) -> float:
    """Return `forgetting`; in a pause, the factor that keeps the input's energy above its floor."""
    scalars, added_energy = state.scalars, state.scalars[_PERIOD_INPUT_ENERGY]
    expected_energy = added_energy * ratio(state.noise.target_energy, scalars[_INPUT_ENERGY])
    if scalars[_PERIOD_TARGET_ENERGY] < MIN_PAUSE_NOISE_RATIO * expected_energy:
        return forgetting
    energy, loss = state.stages.backward_energy[0], 1 - forgetting**MAINTENANCE_PERIOD
    floor = compute_energy_floor(energy, added_energy, loss, ridge)
    return max(forgetting, min(floor / energy, 1.0) ** (1 / MAINTENANCE_PERIOD))


def _start_lattice(
    block: SampleBlock, n: int, state: _LatticeState, config: _LatticeConfig, weights: Array
) -> None:
    """Start at sample `n`, unless the default regularisation still lacks an input level."""
    regressor = block.delay_line[get_regressor_offset(block, n) :]
    power = abs2(widen(regressor[0]))
    if config.eps or power > MIN_INPUT_POWER:
        past_energy = 0.0
        for lag in range(1, block.size):
            past_energy += abs2(widen(regressor[lag]))
        # The past input that the lattice does not see is noise as strong as d, hence its ridge.
        ridge = INITIAL_RELATIVE_NOISE * block.size * power + past_energy
        eps = config.eps if config.eps else ridge
        state.scalars[_IS_STARTING] = not config.eps and past_energy > 0
        state.scalars[_FORGETTING] = _get_nominal_forgetting(state, config)
        start_stages(state.stages, eps, state.scalars[_FORGETTING])
        state.scalars[_IS_STARTED], state.scalars[_HAS_BASE] = True, False
        for tap in range(block.size):
            state.base[tap] = weights[tap]
            if weights[tap] != 0:
                state.scalars[_HAS_BASE] = True


def _is_recorded(block: SampleBlock, n: int) -> bool:
    interval = block.history[1]
    return interval > 0 and (block.sample_count + n) % interval == 0


def _find_segment_end(block: SampleBlock, start: int) -> int:
    """Return the next sample that is recorded, or whose mask differs from that of `start`."""
    for n in range(start + 1, len(block.target)):
        if block.adapt[n] != block.adapt[start] or _is_recorded(block, n):
            return n
    return len(block.target)


def _finish_segment(
    block: SampleBlock, start: int, stop: int, state: _LatticeState, config: _LatticeConfig,
    is_adapting: bool,
) -> None:  # fmt: skip
    """Write the outputs of adapted samples, and accumulate their statistics.

    An overshoot zeroes only that output. The exact least-squares state corrects itself within a
    filter length, whereas a restart would wrongly take the samples in the delay line as zero.
    """
    for n in range(start, stop):
        if is_adapting:
            target, error = widen(block.target[n]), config.signals.error[stop - 1 - n]
            block.output[n] = target - error
            residual = config.signals.conversion[stop - 1 - n] * abs2(error)
            accumulate_noise_statistics(state.noise, abs2(target), residual)
            x = block.delay_line[get_regressor_offset(block, n)]
            state.scalars[_INPUT_ENERGY] += abs2(widen(x))
        if not config.eps and detect_overshoot(block, n, widen(block.output[n]), 1):
            block.output[n] = 0
    state.scalars[_CAN_PREDICT] = is_adapting and state.scalars[_DITHER_AMPLITUDE] == 0
    if is_adapting:
        state.scalars[_WEIGHTS_STALE] = True
