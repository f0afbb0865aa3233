"""Affine projection.

The errors and, with uniform gains, the Gram matrix are updated recursively, so a sample costs
O(order × taps). Other gains change the whole Gram matrix, which costs O(order² × taps).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tapwise.algorithms import AffineProjection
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
    compute_gains,
    compute_penalty_step,
    compute_score,
    compute_weight_statistics,
    describe_sample,
    unpack_parts,
)
from tapwise.engines.vector_algebra import add_scaled_conjugate, compute_dot, compute_inner_product
from tapwise.jit import placeholder
from tapwise.jit.records import pack, unpack
from tapwise.jit.vectors import aligned_zeros, widen
from tapwise.ops import Array, conj, ratio
from tapwise.parts.followers import INITIAL_LEVEL_STATE, InputLevel, update_input_level
from tapwise.parts.protocols import TapArrays, UpdateStatistics

UNIFORM: bool = placeholder()
HAS_PENALTIES: bool = placeholder()
NORMALIZES_DIRECTION: bool = placeholder()

MIN_RELATIVE_PIVOT = 1e-14  # a smaller pivot is rounding error: its regressor is dependent
MIN_PIVOT = 1e-30  # division by a smaller one would overflow a single-precision update


class _ApaBindings(SolverBindings):
    UNIFORM: bool
    NORMALIZES_DIRECTION: bool


class _ApaConfig(NamedTuple):
    step: float
    eps: float
    level_fraction: float  # of the peak regressor energy, added to eps; 0 if eps is given
    part_settings: Array
    # Scratch arrays.
    factors: Array
    coefficients: Array  # of each regressor in the update
    gains: Array
    direction: Array
    penalty_step: Array


def build_plan(algorithm: AffineProjection, layout: FilterLayout) -> Plan:
    order, double_dtype = algorithm.order, np.promote_types(layout.dtype, float)
    bindings, part_states, part_settings = bind_parts(algorithm.parts, layout)
    is_uniform = algorithm.parts.has_uniform_gain
    config = _ApaConfig(
        step=float(algorithm.step),
        eps=float(algorithm.eps or 0),
        level_fraction=InputLevel().share if algorithm.eps is None else 0.0,
        part_settings=part_settings,
        factors=np.zeros((order, order), double_dtype),
        coefficients=np.zeros(order, double_dtype),
        gains=aligned_zeros(layout.size, np.finfo(layout.dtype).dtype),
        direction=aligned_zeros(layout.size + PADDING, layout.dtype),
        penalty_step=aligned_zeros(layout.size + PADDING, layout.dtype),
    )
    return Plan(
        loop=_run_apa,
        state={
            "gram": np.zeros((order, order), double_dtype),  # only the lower triangle is kept
            "errors": np.zeros(order, double_dtype),
            "level": np.array(INITIAL_LEVEL_STATE),
            "parts": part_states,
        },
        extras=(config,),
        bindings=_ApaBindings(
            **bindings, UNIFORM=is_uniform, NORMALIZES_DIRECTION=algorithm.normalize_direction
        ),
        passes=(2 if is_uniform else order + 2) * order + order**3 // layout.size,
        lookback=max(order - 1, 1),
        resets_on_overshoot=algorithm.eps is None,
        advice=lambda *_: "use a larger eps, or leave it out",
        adopt_weights=_clear_errors,
    )


def _clear_errors(state: Mapping[str, Array]) -> None:
    state["errors"][...] = 0  # they are the errors of the previous weights


def _run_apa(
    block: SampleBlock, weights: Array, gram: Array, errors: Array, level_state: Array,
    part_states: Array, config: _ApaConfig,
) -> None:  # fmt: skip
    """Filter and adapt over `block`. `errors` holds the current errors of the last regressors."""
    size, order, coefficients = block.size, len(errors), config.coefficients
    level = unpack(level_state, INITIAL_LEVEL_STATE, 1)
    parts = unpack_parts(config.part_settings, part_states)
    config.direction[size:] = 0  # a failed call may have left NaN in the padding
    for n in range(len(block.target)):
        regressors = block.delay_line[get_regressor_offset(block, n) :]
        output = compute_dot(weights, regressors, size)
        if config.level_fraction > 0 and detect_overshoot(block, n, output, 1):
            weights[:size], errors[:], output = 0, 0, 0.0
        block.output[n] = output
        record_weights(block, n, weights)
        _shift_window(gram, errors)
        if UNIFORM:
            for lag in range(order):
                delayed = regressors[lag * block.stride :]
                gram[lag, 0] = compute_inner_product(delayed, regressors, size)
        if not block.adapt[n]:
            continue  # its error stays 0, so later updates do not use its target either

        statistics, gain_sum = compute_weight_statistics(block, n, weights), float(size)
        if not UNIFORM:
            arrays = TapArrays(weights[:size], regressors[:size], block.stride)
            parts, gain_sum = compute_gains(parts, statistics, arrays, config.gains)
            _compute_weighted_gram(block, regressors, config, gram)
        errors[0], energy = block.target[n] - block.output[n], gram[0, 0].real
        level = update_input_level(level, energy, widen(block.target[n]))
        eps = config.eps + config.level_fraction * level[0]
        sample = describe_sample(block, n, errors[0], energy, gain_sum)
        parts = advance_loss(parts, statistics, sample)
        for lag in range(order):
            past_sample = describe_sample(block, n, errors[lag], energy, gain_sum)
            coefficients[lag] = compute_score(parts, statistics, past_sample)
        if HAS_PENALTIES:
            progress = config.step * ratio(energy, energy + eps)
            inputs = statistics, sample, UpdateStatistics(coefficients[0], config.step, progress)
            parts = compute_penalty_step(parts, inputs, weights, config.penalty_step)
            _apply_penalty_step(block, regressors, config.penalty_step, weights, errors)

        if not NORMALIZES_DIRECTION:
            _solve_regularized(gram, eps, config.factors, coefficients)
        step = _update_weights(block, regressors, config, eps, weights)
        for lag in range(order):
            for other in range(order):
                entry = gram[lag, other] if other <= lag else conj(gram[other, lag])
                errors[lag] -= step * entry * coefficients[other]
    pack(level_state, level)
    pack(part_states, parts[1])


def _shift_window(gram: Array, errors: Array) -> None:
    """Age `gram` and `errors` by one sample, freeing index 0."""
    for row in range(len(errors) - 1, 0, -1):
        errors[row] = errors[row - 1]
        for column in range(1, row + 1):
            gram[row, column] = gram[row - 1, column - 1]
    errors[0] = 0


def _compute_weighted_gram(
    block: SampleBlock, regressors: Array, config: _ApaConfig, gram: Array
) -> None:
    """Write the lower triangle of ``U G Uᴴ`` to `gram`."""
    weighted = config.direction
    for row in range(len(gram)):
        regressor = regressors[row * block.stride :]
        for tap in range(block.size):
            weighted[tap] = config.gains[tap] * regressor[tap]
        for column in range(row + 1):
            other = regressors[column * block.stride :]
            gram[row, column] = compute_inner_product(weighted, other, block.size)


def _apply_penalty_step(
    block: SampleBlock, regressors: Array, penalty_step: Array, weights: Array, errors: Array
) -> None:
    for tap in range(block.size):
        weights[tap] += penalty_step[tap]
    for lag in range(len(errors)):
        errors[lag] -= compute_dot(penalty_step, regressors[lag * block.stride :], block.size)


def _update_weights(
    block: SampleBlock, regressors: Array, config: _ApaConfig, eps: float, weights: Array
) -> float:
    """Add a multiple of ``G Uᴴ coefficients`` to `weights`, and return that multiple."""
    size, step, direction = block.size, config.step, config.direction
    if UNIFORM and not NORMALIZES_DIRECTION:
        _add_regressors(block, regressors, config.coefficients, step, weights)
        return step
    direction[:size] = 0
    _add_regressors(block, regressors, config.coefficients, 1.0, direction)
    if not UNIFORM:
        for tap in range(size):
            direction[tap] *= config.gains[tap]
    if NORMALIZES_DIRECTION:
        energy = compute_inner_product(direction, direction, size).real + eps
        step = step / math.sqrt(energy) if energy > MIN_PIVOT else 0.0
    for tap in range(size):
        weights[tap] += step * direction[tap]
    return step


def _add_regressors(
    block: SampleBlock, regressors: Array, coefficients: Array, scale: float, total: Array
) -> None:
    """``total += scale * Uᴴ coefficients``."""
    for lag in range(len(coefficients)):
        regressor = regressors[lag * block.stride :]
        add_scaled_conjugate(total, scale * coefficients[lag], regressor, block.size)


def _solve_regularized(gram: Array, eps: float, factors: Array, vector: Array) -> None:
    """Multiply `vector` in place by the inverse of ``gram + eps I``, factored as L D Lᴴ.

    `factors` holds L below its diagonal, 1/D on it, and D Lᴴ above it.
    """
    order = len(vector)
    for row in range(order):
        for column in range(row + 1):
            entry = gram[row, column]
            for earlier in range(column):
                entry -= factors[row, earlier] * factors[earlier, column]
            if column < row:
                factors[column, row] = conj(entry)
                factors[row, column] = entry * factors[column, column].real
            else:
                pivot = entry.real + eps
                min_pivot = MIN_RELATIVE_PIVOT * gram[row, row].real + MIN_PIVOT
                factors[row, row] = 1 / pivot if pivot > min_pivot else 0
        for earlier in range(row):
            vector[row] -= factors[row, earlier] * vector[earlier]
    for row in range(order - 1, -1, -1):
        for later in range(row + 1, order):
            vector[row] -= factors[row, later] * vector[later]
        vector[row] *= factors[row, row].real
