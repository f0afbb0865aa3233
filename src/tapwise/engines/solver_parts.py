"""Evaluates losses, gains and penalties for the RLS and affine projection loops."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tapwise.algorithms import Gradient
from tapwise.engines.gradient.builder import require_compilable
from tapwise.engines.plan import FilterLayout, SampleBlock, compute_innovation, compute_newest_power
from tapwise.jit import placeholder
from tapwise.jit.records import flatten, unpack
from tapwise.jit.vectors import get_register_width, widen, zero_like
from tapwise.ops import Array, Value, abs2, maximum, ratio, sqrt
from tapwise.parts.codegen import PartBindings, PartFunction, compose_parts
from tapwise.parts.protocols import SampleStatistics, TapArrays, UpdateStatistics, WeightStatistics

SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
SHARES: bool = placeholder()
advance_gain: PartFunction = placeholder()
fill: PartFunction = placeholder()
gain: PartFunction = placeholder()
advance_step: PartFunction = placeholder()
score: PartFunction = placeholder()
advance_penalties: PartFunction = placeholder()
penalize: PartFunction = placeholder()

type PartValues = tuple[Any, Any]
"""The settings and the states of the composed parts."""


class SolverBindings(PartBindings):
    WIDTH: int
    SHARES: bool  # whether the gains are normalised to sum to 1
    HAS_PENALTIES: bool


def bind_parts(parts: Gradient, layout: FilterLayout) -> tuple[SolverBindings, Array, Array]:
    """Return the bindings of `parts`, their packed initial states and their packed settings."""
    for role, part in parts.parts_by_role:
        require_compilable(role, part, layout.dtype)
        if hasattr(part, "caution") and (message := part.caution(layout.size)):
            warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))
    composed = compose_parts(*parts.parts_by_role)
    bindings = SolverBindings(
        **composed.bindings,
        WIDTH=2 * get_register_width(layout.dtype),
        SHARES=bool(getattr(parts.gain, "shares", False)),
        HAS_PENALTIES=bool(parts.penalties),
    )
    states, settings = map(flatten, (composed.states, composed.settings))
    return bindings, np.fromiter(states, float), np.fromiter(settings, float)


def unpack_parts(packed_settings: Array, packed_states: Array) -> PartValues:
    return unpack(packed_settings, SETTINGS, 1), unpack(packed_states, STATES, 1)


def compute_weight_statistics(block: SampleBlock, n: int, weights: Array) -> WeightStatistics:
    """Return the norms of `weights`. The compiler removes those that no part requests."""
    peak = norm1 = squared_norm2 = 0.0
    for tap in range(block.size):
        magnitude = sqrt(abs2(widen(weights[tap])))
        peak, norm1 = maximum(peak, magnitude), norm1 + magnitude
        squared_norm2 += abs2(widen(weights[tap]))
    count = float(block.sample_count + n)
    return WeightStatistics(float(block.size), count, peak, norm1, sqrt(squared_norm2))


def compute_gains(
    parts: PartValues, statistics: WeightStatistics, arrays: TapArrays, gains: Array
) -> tuple[PartValues, float]:
    """Write each tap's gain to `gains`; return the advanced parts and the sum of the gains."""
    settings, inputs, total = parts[0], (statistics, arrays), 0.0
    states = advance_gain(settings, parts[1], inputs)
    fill(settings, states, inputs, gains)
    for tap in range(len(gains)):
        gains[tap] = gain(settings, states, inputs, arrays.weights[tap], gains[tap])
        total += gains[tap]
    if SHARES:
        scale, total = ratio(1.0, total), 1.0
        for tap in range(len(gains)):
            gains[tap] *= scale
    return (settings, states), total


def describe_sample(
    block: SampleBlock, n: int, error: Value, energy: float, gain_sum: float
) -> SampleStatistics:
    """Return the inputs of the loss for sample `n`, whose gain-weighted energy is `energy`."""
    target, power = widen(block.target[n]), ratio(energy, gain_sum)
    innovation, newest = compute_innovation(block, n, 1), compute_newest_power(block, n, 1)
    return SampleStatistics(error, target, energy, power, zero_like(error), innovation, newest)


def advance_loss(
    parts: PartValues, statistics: WeightStatistics, sample: SampleStatistics
) -> PartValues:
    return parts[0], advance_step(parts[0], parts[1], (statistics, sample))


def compute_score(
    parts: PartValues, statistics: WeightStatistics, sample: SampleStatistics
) -> Value:
    return score(parts[0], parts[1], (statistics, sample))


def compute_penalty_step(
    parts: PartValues,
    inputs: tuple[WeightStatistics, SampleStatistics, UpdateStatistics],
    weights: Array,
    penalty_step: Array,
) -> PartValues:
    """Write the negated sum of the penalties on `weights` to `penalty_step`."""
    settings, states = parts[0], advance_penalties(parts[0], parts[1], inputs)
    for tap in range(int(inputs[0].taps)):
        weight = weights[tap]
        penalty_step[tap] = penalize(settings, states, inputs, weight, zero_like(weight))
    return settings, states
