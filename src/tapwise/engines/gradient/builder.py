"""Builds the `Plan` of a gradient algorithm, and rejects user parts that do not compile."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tapwise.algorithms import Gradient
from tapwise.engines.gradient import fft_lookahead, lookahead, multipass_loop
from tapwise.engines.gradient.sample_loop import LoopBindings, run_sample_loop
from tapwise.engines.plan import PADDING, FilterLayout, Plan, record_weights
from tapwise.errors import ParameterError
from tapwise.jit import CompileError, Kernel, placeholder
from tapwise.jit.records import flatten
from tapwise.jit.vectors import aligned_zeros, get_register_width, reduce_max, reduce_sum
from tapwise.ops import Array
from tapwise.parts.codegen import PartFunction, compose_parts
from tapwise.parts.protocols import (
    Part,
    SampleStatistics,
    TapArrays,
    UpdateStatistics,
    WeightStatistics,
    iter_followers,
)

# `tapwise.parts.codegen.PartBindings`, for the compile checks.
SETTINGS: tuple[Any, ...] = placeholder()
STATES: tuple[Any, ...] = placeholder()
advance_gain: PartFunction = placeholder()
fill: PartFunction = placeholder()
gain: PartFunction = placeholder()
advance_step: PartFunction = placeholder()
score: PartFunction = placeholder()
fill_scores: PartFunction = placeholder()
rate: PartFunction = placeholder()
norm: PartFunction = placeholder()
advance_penalties: PartFunction = placeholder()
fill_pulls: PartFunction = placeholder()
penalize: PartFunction = placeholder()

_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"
_MIN_LOOKAHEAD_TAPS = 8
# An attractor removes about 2 / taps of a small weight per sample. Compounding M samples into one
# shrinkage raises that weight's variance by about 2 M / taps, which this limits to an eighth.
_MIN_TAPS_PER_COMPOUNDED_SAMPLE = 16
_UNNORMALIZED_DIVERGENCE_TOLERANCE = 1e4


def build_plan(algorithm: Gradient, layout: FilterLayout) -> Plan:
    """Build the plan for one filter, with its own scratch arrays."""
    parts = [part for _, part in algorithm.parts_by_role]
    for part in parts:
        if hasattr(part, "caution") and (message := part.caution(layout.size)):
            warnings.warn(message, skip_file_prefixes=(_PACKAGE_PREFIX,))
    # A user's class may be redefined between calls, so its plan is not cached.
    build = _build_cached_plan if all(map(_is_builtin, parts)) else _build_shared_plan
    plan, allocate_scratch = build(algorithm, layout)
    extras = (*plan.extras, *allocate_scratch(layout))
    return replace(plan, extras=extras)


def _build_shared_plan(
    algorithm: Gradient, layout: FilterLayout
) -> tuple[Plan, Callable[[FilterLayout], tuple[Any, ...]]]:
    """Build the plan that filters can share, and the allocator of each one's scratch arrays."""
    for role, part in algorithm.parts_by_role:
        require_compilable(role, part, layout.dtype)
    parts = compose_parts(*algorithm.parts_by_role)
    register_width = get_register_width(layout.dtype)
    # Two registers hide the latency of each sum, but waste more lanes in a last, partial vector.
    used_registers = -(-layout.size // register_width)
    is_paired = used_registers >= 8 or (used_registers >= 4 and used_registers % 2 == 0)
    register_count = 2 if is_paired and layout.dtype.kind != "c" else 1
    bindings = LoopBindings(
        **parts.bindings,
        UNIFORM=algorithm.has_uniform_gain,
        SHARES=bool(getattr(algorithm.gain, "shares", False)),
        RESETS_ON_OVERSHOOT=algorithm.resets_on_overshoot,
        WIDTH=register_width * register_count,
        LANES=1,
        sum_over_taps=reduce_sum,
        max_over_taps=reduce_max,
        observe_weights=record_weights,
    )
    is_normalized = hasattr(algorithm.step, "norm")
    plan = Plan(
        loop=run_sample_loop,
        state={"parts": np.fromiter(flatten(parts.states), float)},
        extras=(np.fromiter(flatten(parts.settings), float),),
        bindings=bindings,
        lookback=max(lookahead.LAG_COUNT, parts.error_count),
        resets_on_overshoot=algorithm.resets_on_overshoot,
        tolerance=Plan.tolerance if is_normalized else _UNNORMALIZED_DIVERGENCE_TOLERANCE,
        advice=partial(_suggest_stable_step, algorithm, layout.size),
    )
    allocate_scratch: Callable[[FilterLayout], tuple[Any, ...]] = _allocate_direction
    if not algorithm.is_elementwise:
        interval = int(algorithm.refresh_interval)
        is_short = layout.size < _MIN_TAPS_PER_COMPOUNDED_SAMPLE * interval
        multipass_bindings = multipass_loop.MultipassBindings(
            **bindings,
            REFRESH_INTERVAL=interval,
            SCORE_COUNT=int(algorithm.loss.error_count) if hasattr(algorithm.loss, "fill") else 0,
            FILLS_PULLS=any(hasattr(penalty, "fill") for penalty in algorithm.penalties),
            HAS_PENALTIES=bool(algorithm.penalties),
            UNROLL_LOOPS=hasattr(algorithm.gain, "fill"),
            SHRINKS_EVERY_SAMPLE=is_short,
            compound_factor=multipass_loop.make_power_function(1 if is_short else interval),
        )
        plan = replace(
            plan,
            loop=multipass_loop.run_multipass_loop,
            state={**plan.state, **multipass_loop.allocate_state(parts, layout)},
            bindings=multipass_bindings,
            passes=1 + parts.error_count,
        )
        allocate_scratch = partial(multipass_loop.allocate_scratch, parts)
    elif _supports_lookahead(algorithm, layout):
        loop: Callable[..., None] = lookahead.run_lookahead_loop
        allocate_scratch = lookahead.allocate_scratch  # with uniform gains, direction is unused
        is_long = layout.size >= fft_lookahead.MIN_TAPS and layout.dtype.kind != "c"
        if is_long and "overlap" not in algorithm.requested_inputs:
            loop = fft_lookahead.run_fft_lookahead_loop
            allocate_scratch = fft_lookahead.allocate_scratch
        plan = replace(plan, block=(loop, {"WIDTH": register_width}))
    # A part that branches on a weight cannot take a vector of them; LLVM may still vectorise it.
    fallback = replace(plan, bindings={**plan.bindings, "WIDTH": 1})
    return replace(plan, fallback=fallback), allocate_scratch


_build_cached_plan = lru_cache(maxsize=256)(_build_shared_plan)


def _supports_lookahead(algorithm: Gradient, layout: FilterLayout) -> bool:
    """Whether each update is a multiple of the regressor that needs no pass over the weights."""
    return (
        algorithm.has_uniform_gain
        and not algorithm.penalties
        and not algorithm.requested_inputs & {"peak", "norm1", "norm2"}
        and layout.channels == 1
        and layout.size >= _MIN_LOOKAHEAD_TAPS
    )


def _allocate_direction(layout: FilterLayout) -> tuple[Array, Array]:
    """Allocate the last two arguments of `run_sample_loop`."""
    return aligned_zeros(layout.size + PADDING, layout.dtype), np.zeros(0)


def _suggest_stable_step(algorithm: Gradient, size: int, peak_x: float, peak_d: float) -> str:
    """Return the remedy for divergence, with a step that is stable at the signals' peaks."""
    if hasattr(algorithm.step, "norm"):
        return "use a smaller step, or a larger eps"
    steepness = getattr(algorithm.loss, "steepness", lambda _: 1.0)(peak_d / 2)
    step = 1 / max(size * peak_x**2 * steepness, 1e-300)
    return f"at this signal level use step={step:.1g} or less, or a normalised filter such as nlms"


def require_compilable(role: str, part: Part, dtype: np.dtype[Any]) -> None:
    """Compile a user's ``part`` alone, so that a `ParameterError` can name it."""
    if _is_builtin(part):
        return
    weights = np.zeros(1, np.promote_types(dtype, float))
    arrays = TapArrays(weights, weights, 1, weights, weights[None].copy())
    try:
        _COMPILE_CHECKS[role].bind(arrays, np.zeros(1), **compose_parts((role, part)).bindings)
    except (CompileError, RecursionError) as error:
        raise ParameterError(
            f"{type(part).__name__} cannot be compiled as the {role} of a {dtype} filter: "
            f"{_summarize_compile_error(error)}. Its methods may use its fields, numbers, math, "
            "tapwise.ops and plain functions, and must each return one number "
            "or fill their first argument"
        ) from error


def _is_builtin(part: Part) -> bool:
    """Whether tapwise defines ``part`` and all its followers."""
    is_builtin = type(part).__module__.startswith("tapwise.")
    return is_builtin and all(_is_builtin(follower) for _, follower in iter_followers(part))


def _summarize_compile_error(error: Exception) -> str:
    """Return the first line of Numba's report that states the cause."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    causes = (line for line in lines if line.strip() and not line.startswith("Failed in"))
    return next(causes, "").strip(" :.")


def _make_example_inputs(arrays: TapArrays) -> Any:
    value = arrays.weights[0]
    statistics = WeightStatistics(1.0, 1.0, 1.0, 1.0, 1.0)
    sample = SampleStatistics(value, value, 1.0, 1.0, value, 1.0, 1.0)
    return statistics, sample, UpdateStatistics(value, 1.0, 1.0), arrays


def _call_gain(arrays: TapArrays, gains: Array) -> None:
    inputs = _make_example_inputs(arrays)[0], arrays
    states = advance_gain(SETTINGS, STATES, inputs)
    fill(SETTINGS, states, inputs, gains)
    gains[0] = gain(SETTINGS, states, inputs, arrays.weights[0], gains[0])


def _call_loss(arrays: TapArrays, _: Array) -> None:
    inputs = _make_example_inputs(arrays)[:2] + (arrays,)  # noqa: RUF005  (Numba cannot unpack)
    states = advance_step(SETTINGS, STATES, inputs)
    fill_scores(SETTINGS, states, inputs, arrays.errors)
    arrays.errors[0] = score(SETTINGS, states, inputs)


def _call_step(arrays: TapArrays, gains: Array) -> None:
    inputs = _make_example_inputs(arrays)[:2] + (arrays,)  # noqa: RUF005
    states = advance_step(SETTINGS, STATES, inputs)
    gains[0] = rate(SETTINGS, states, inputs) / norm(SETTINGS, states, inputs)


def _call_penalty(arrays: TapArrays, _: Array) -> None:
    inputs, weights = _make_example_inputs(arrays), arrays.weights
    states = advance_penalties(SETTINGS, STATES, inputs)
    fill_pulls(SETTINGS, states, inputs, weights, weights)
    weights[0] = penalize(SETTINGS, states, inputs, weights[0], weights[0])


_COMPILE_CHECKS: frozendict[str, Kernel[..., None]] = frozendict(
    gain=Kernel(_call_gain, allocates=False),
    loss=Kernel(_call_loss, allocates=False),
    step=Kernel(_call_step, allocates=False),
    penalty=Kernel(_call_penalty, allocates=False),
)
