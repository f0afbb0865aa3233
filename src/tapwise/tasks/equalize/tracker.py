"""Tracking: adapts an acquired equaliser symbol by symbol, and tunes its loops block by block."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tapwise.algorithms import Gradient
from tapwise.algorithms.least_mean import nlms
from tapwise.engines.gradient.builder import build_plan
from tapwise.engines.plan import PADDING, FilterLayout, Plan, SampleBlock
from tapwise.jit import CompileError, Kernel
from tapwise.jit.vectors import aligned_zeros
from tapwise.ops import Array
from tapwise.tasks.equalize.butterfly import LmsStep, get_lms_step, run_butterfly
from tapwise.tasks.equalize.config import METHODS, EqualizerConfig
from tapwise.tasks.equalize.detector import (
    BIAS,
    PHASOR,
    Detector,
    smooth_phase,
    write_target,
)
from tapwise.tasks.equalize.layout import TapLayout
from tapwise.tasks.equalize.lock import Segments, score_symbols
from tapwise.tasks.equalize.verification import OutputFit

# NLMS has a misadjustment of step / 2: from 0.007 dB to 0.6 dB. The blind errors are noisier.
_STEPS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
_MIN_DD_STEP_INDEX = 3
_LOOP_GAINS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
_INITIAL_LOOP_GAIN_INDEX = 3
_MIN_ERROR_RATIO = 0.997  # a setting changes only if it reduces the block's error by this
_RETUNING_ERROR_RATIO = 1.2  # to the error at the last search
_MAX_TUNING_INTERVAL = 128  # blocks


class TrackerState(NamedTuple):
    """The state between blocks, with a row per output."""

    weights: Array
    loops: Array  # `Detector.state`
    feedback: Array  # the latest decisions, with the carrier, oldest first
    parts: list[tuple[Array, ...]]  # the plan's state; empty until the engine has run


class BlockResult(NamedTuple):
    state: TrackerState
    segments: Segments
    decisions: Array

    @property
    def error_power(self) -> float:
        return float(self.segments.error_energies.sum() / self.decisions.size)


class Tracker:
    """Adapts each output, starting from the weights and carrier of its fit."""

    def __init__(self, config: EqualizerConfig, layout: TapLayout, fits: list[OutputFit]) -> None:
        self.layout, self._config = layout, config
        is_directed = config.method == "dd"
        self._step_indices = range(_MIN_DD_STEP_INDEX * is_directed, len(_STEPS))
        self._indices = (_MIN_DD_STEP_INDEX if is_directed else 2, _INITIAL_LOOP_GAIN_INDEX)
        self._block_count, self._next_tuning, self._tuned_error = 0, 0, np.inf
        self._loop: Callable[..., None] | None = None
        loops = []
        for fit in fits:
            frequency = fit.carrier.compute_initial_frequency() if config.has_carrier else 0.0
            loops.append([fit.carrier.phasors[0], np.exp(1j * frequency), fit.bias])
        self.state = TrackerState(
            np.array([fit.weights for fit in fits], np.complex64),
            np.array(loops),
            np.zeros((len(fits), layout.frame_count + 1), np.complex64),
            [],
        )
        points = config.constellation.points
        self._axis_moduli: Any = tuple(
            float(np.sum(part**4) / (np.sum(part**2) + 1e-30))
            for part in (points.real, points.imag)
        )
        self._symbol_count = 0

    def track(self, samples: Array, known: Array) -> BlockResult:
        """Equalise a block, of which ``known`` (outputs, symbols) holds the first symbols.

        The block is repeated with other steps and loop gains at growing intervals, and whenever the
        error rises. Every error is a priori, so a faster loop cannot win by fitting noise.
        """
        result = self.run_block(samples, known, self._indices)
        has_degraded = result.error_power > _RETUNING_ERROR_RATIO * self._tuned_error
        if has_degraded or self._block_count >= self._next_tuning:
            previous_indices, result = self._indices, self._tune(result, samples, known)
            interval = min(4 * self._block_count + 3, _MAX_TUNING_INTERVAL)
            is_settled = self._indices == previous_indices or not self._block_count
            self._next_tuning = self._block_count + (interval if is_settled else 2)
            self._tuned_error = result.error_power
        self.state, self._block_count = result.state, self._block_count + 1
        self._symbol_count += result.decisions.shape[1]
        return result

    def _tune(self, best: BlockResult, samples: Array, known: Array) -> BlockResult:
        """Search the loop gain and then the step, by coordinate descent on the block's error."""
        axes = [(1, range(len(_LOOP_GAINS)))] if self._config.has_carrier else []
        axes += [(0, self._step_indices)] if self._config.algorithm is None else []
        for axis, allowed in axes:
            start = self._indices
            for direction in (1, -1):
                while (index := self._indices[axis] + direction) in allowed:
                    indices = (self._indices[0], index) if axis else (index, self._indices[1])
                    result = self.run_block(samples, known, indices)
                    if not result.error_power < _MIN_ERROR_RATIO * best.error_power:
                        break
                    best, self._indices = result, indices
                if self._indices != start:
                    break
        return best

    def run_block(self, samples: Array, known: Array, indices: tuple[int, int]) -> BlockResult:
        """Run a block with the step and the loop gain at ``indices``, on a copy of the state."""
        config, layout, constellation = self._config, self.layout, self._config.constellation
        algorithm = config.algorithm or _create_default_algorithm(indices[0])
        loop_gain = _LOOP_GAINS[indices[1]] if config.has_carrier else 0.0
        count = samples.shape[1] // layout.oversampling - layout.frame_count
        symbols, decisions = np.empty((2, len(known), count), np.complex64)
        loops = self.state.loops.copy()
        detector = Detector(
            METHODS.index(config.method), constellation.slicer, constellation.radii,
            constellation.kurtosis, self._axis_moduli, loop_gain,
            np.array(known[:, :count], np.complex64, order="C"), loops, symbols, decisions,
        )  # fmt: skip
        if not layout.has_feedback and (step := get_lms_step(algorithm)):
            state = self._run_butterfly(step, samples, detector)
        else:
            state = self._run_engine(algorithm, samples, detector)
        if loop_gain:
            for rows in zip(symbols, decisions, strict=True):
                smooth_phase(*rows, loop_gain)
            with np.errstate(invalid="ignore"):  # the lock detector handles divergence
                loops[:, PHASOR:BIAS] /= abs(loops[:, PHASOR:BIAS])
        segments = score_symbols(symbols, constellation, config.is_one_dimensional(layout))
        return BlockResult(state._replace(loops=loops), segments, decisions)

    def _run_butterfly(self, step: LmsStep, samples: Array, detector: Detector) -> TrackerState:
        layout, (output_count, count) = self.layout, detector.symbols.shape
        length = -(-layout.size // PADDING) * PADDING
        packed = aligned_zeros(2 * output_count * length, np.float32)
        real, imag = packed.reshape(output_count, 2, length)[..., : layout.size].swapaxes(0, 1)
        real[:], imag[:] = self.state.weights.real, self.state.weights.imag
        run_butterfly(
            layout.build_planar_line(samples), layout.get_first_offset(count), layout.stride,
            layout.size, packed, step, np.zeros(output_count, complex), detector,
        )  # fmt: skip
        weights = np.empty_like(self.state.weights)
        weights.real, weights.imag = real, imag
        return self.state._replace(weights=weights)

    def _run_engine(self, algorithm: Gradient, samples: Array, detector: Detector) -> TrackerState:
        layout, (output_count, count) = self.layout, detector.symbols.shape
        plan = build_plan(algorithm, FilterLayout(layout.size, 1, np.dtype(np.complex64)))
        targets, outputs = np.empty((2, count), np.complex64)
        all_parts = self.state.parts or [tuple(plan.state.values())] * output_count
        state = TrackerState(
            self.state.weights.copy(),
            detector.state,
            self.state.feedback.copy(),
            [tuple(part.copy() for part in parts) for parts in all_parts],
        )
        for row in range(output_count):
            line = layout.build_delay_line(samples, state.feedback[row], plan.lookback)
            weights = aligned_zeros(layout.size + PADDING, np.complex64)
            weights[: layout.size] = state.weights[row]
            block = SampleBlock(
                line, layout.get_first_offset(count), layout.stride, layout.size,
                self._symbol_count, targets, np.ones(count, bool), outputs,
                (detector, row, layout.has_feedback),
            )  # fmt: skip
            arguments = block, weights, *state.parts[row], *plan.extras
            self._loop = self._loop or _compile_loop(plan, arguments)
            self._loop(*arguments)
            state.weights[row] = weights[: layout.size]
            state.feedback[row] = line[PADDING :: layout.stride][: layout.frame_count + 1][::-1]
        return state


@cache
def _create_default_algorithm(step_index: int) -> Gradient:
    return nlms(step=_STEPS[step_index], eps=1.0)  # the input has unit power


@lru_cache
def _get_kernel(loop: Callable[..., None], allocates: bool) -> Kernel[..., None]:
    return Kernel(loop, allocates=allocates)


def _compile_loop(plan: Plan, arguments: tuple[Any, ...]) -> Callable[..., None]:
    """Compile the plan's loop with `write_target` as its observer."""
    bindings = {**plan.bindings, "observe_weights": write_target}
    try:
        return _get_kernel(plan.loop, plan.allocates).bind(*arguments, **bindings)
    except CompileError:
        if plan.fallback is None:
            raise
        return _compile_loop(plan.fallback, arguments)
