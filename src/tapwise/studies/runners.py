"""Runs algorithms on a batch of trials, in SIMD lanes or trial by trial, and sums their errors."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from tapwise.algorithms import Algorithm, Expanded, Term
from tapwise.algorithms.base import LINEAR
from tapwise.engines.factory import create_engine
from tapwise.engines.gradient.builder import build_plan
from tapwise.engines.lanes import LANE_COUNT, LaneLoop, is_vectorizable
from tapwise.engines.members import allocate_members
from tapwise.engines.plan import METERS, Engine, FilterLayout, SampleBlock
from tapwise.engines.wrappers import expand_basis
from tapwise.errors import DivergenceError
from tapwise.jit import CompileError, Kernel, call_at, kernel
from tapwise.jit.vectors import aligned_zeros, load, reduce_max, reduce_sum, store, zero_like
from tapwise.ops import Array, Value, abs2, where
from tapwise.scenarios import BLOCK_SAMPLES, Scenario, TrialBlock
from tapwise.studies.results import MEASURES

type CancellationCheck = Callable[[], None]  # called often; raises once the job is cancelled

MAX_LANE_TAPS = 512  # beyond this the lanes' arrays spill from the second-level cache
MAX_CHUNK_WEIGHTS = 1 << 16  # of weight history, small enough to stay in cache
MAX_CHUNK_MULTIPLICATIONS = 1 << 27  # between cancellation checks
SYSTEM_TERMS: tuple[Term, ...] = ((1, False), (1, True))  # the basis term of each system row
_MSD, _EMSE, _MSE = (MEASURES.index(name) for name in ("msd", "emse", "mse"))


class BatchState(NamedTuple):
    """What the runners of one batch of trials update. A row belongs to one algorithm."""

    stable_lanes: Array  # (rows, lanes): 1 for a trial that is included in the sums, else 0
    bounds: Array  # (lanes,): the squared deviation beyond which a trial has diverged
    moments: Array  # (rows, 2, measures, samples): the sums of each measure and of its square
    mixing: dict[int, Array]  # by row: the sum of a convex combination's mixing parameter


class Runner(Protocol):
    def reset(self, trials: int) -> None:
        """Start a new batch of ``trials`` from zero weights."""

    def run_block(
        self, block: TrialBlock, state: BatchState, check_cancelled: CancellationCheck
    ) -> None:
        """Store the block's sums over the stable lanes, and clear the lanes that diverge."""


def compile_lane_loop(algorithm: Algorithm, scenario: Scenario) -> LaneLoop | None:
    """Compile ``algorithm`` across trials; return None if it must run trial by trial."""
    inner: Any = algorithm
    if isinstance(algorithm, Expanded) and not algorithm.dc:
        inner = algorithm.inner
    if scenario.taps > MAX_LANE_TAPS or not is_vectorizable(inner):
        return None
    layout = FilterLayout(scenario.taps, len(algorithm.basis), scenario.dtype)
    history = np.empty(0, layout.dtype), 0, np.empty(0)
    try:
        return LaneLoop(build_plan(inner, layout), layout, _record_deviation, history)
    except CompileError:  # a user's part that branches on a value
        return None


def project_response(response: Array, basis: tuple[Term, ...], taps: int) -> tuple[Array, Array]:
    """Split ``response``, shaped (trials, rows, taps, steps), at what a filter can represent.

    Return its first ``taps`` on the terms of ``basis``, shaped (trials, terms, taps, steps), and
    the energy of the remainder, shaped (trials, steps).
    """
    rows = dict(zip(SYSTEM_TERMS, response[:, :, :taps].swapaxes(0, 1), strict=False))
    zero_row = np.zeros_like(response[:, 0, :taps])
    weights = np.stack([rows.pop(term, zero_row) for term in basis], axis=1)
    energies = [abs2(row).sum(axis=1) for row in rows.values()]
    if response.shape[2] > taps:
        energies.append(abs2(response[:, :, taps:]).sum(axis=(1, 2)))
    return weights, sum(energies, np.zeros(response.shape[::3]))


def convert_to_lanes(rows: Array) -> Array:
    """Reverse the axes of ``rows`` so that trials come last, zero-padded to ``LANE_COUNT``."""
    shape = (*rows.shape[:0:-1], LANE_COUNT)
    lanes = aligned_zeros(rows.size // len(rows) * LANE_COUNT, rows.dtype).reshape(shape)
    lanes[..., : len(rows)] = rows.T
    return lanes


class _LaneBuffers(NamedTuple):
    """Flat arrays of one block, with the lanes of each sample adjacent."""

    delay_line: Array
    clean: Array
    noise: Array
    target: Array
    output: Array
    deviation: Array


class LaneRunner:
    """Runs the algorithms of one ``basis`` on all trials of a batch, one trial per SIMD lane.

    A block takes one compiled call for all of them, because threads queue for the GIL after each.
    """

    def __init__(self, loops: dict[int, LaneLoop], basis: tuple[Term, ...], samples: int) -> None:
        """``loops`` maps rows to the results of `compile_lane_loop`."""
        self._basis, self._layout = basis, next(iter(loops.values())).layout
        dtype, size = self._layout.dtype, self._layout.size * LANE_COUNT
        state_size = max(len(loop.plan.state["parts"]) for loop in loops.values())
        templates = np.zeros(size, dtype), np.zeros(state_size * LANE_COUNT)
        self._memory, (weights, states) = allocate_members(len(loops), *templates)
        self._arguments, calls = [], []  # the arguments must outlive their addresses
        for index, (row, loop) in enumerate(loops.items()):
            initial_states = loop.plan.state["parts"].repeat(LANE_COUNT)
            states[index, : len(initial_states)] = initial_states
            self._arguments.append(loop.bind_arguments(weights[index], states[index]))
            calls.append((row, loop.address, self._arguments[-1].address))
        self._calls, self._initial_memory = np.array(calls), self._memory.copy()
        self._meters = np.zeros((len(loops), METERS * LANE_COUNT))
        length = min(samples, BLOCK_SAMPLES)
        self._buffers = _LaneBuffers(
            aligned_zeros((length + 1) * len(basis) * LANE_COUNT + size, dtype),
            *(aligned_zeros(length * LANE_COUNT, each) for each in [dtype] * 4 + [float]),
        )
        self._adapt = np.frombuffer(b"\1" * length, bool)

    def reset(self, trials: int) -> None:
        self._memory[:], self._meters[:] = self._initial_memory, 0

    def run_block(
        self, block: TrialBlock, state: BatchState, check_cancelled: CancellationCheck
    ) -> None:
        check_cancelled()
        system, unmodelled_energy = project_response(block.response, self._basis, self._layout.taps)
        channels = block.x if self._basis == LINEAR else expand_basis(block.x, self._basis)
        _RUN_LANES(
            (self._calls, self._meters, self._buffers, self._adapt, self._layout.size * LANE_COUNT),
            (channels, block.clean, block.noise, block.indices.start),
            (convert_to_lanes(system).ravel(), convert_to_lanes(unmodelled_energy).ravel()),
            state[:3],
        )


def _run_lanes(runner: Any, signals: Any, reference: Any, state: Any) -> None:
    """Transpose one block of ``signals`` to lanes, then run and sum each algorithm in turn."""
    calls, meters, buffers, adapt, size = runner
    channels, clean, noise, start = signals
    system, unmodelled_energy = reference
    stable_lanes, bounds, moments = state
    trials, length = clean.shape
    stride = len(channels) // trials * LANE_COUNT
    _load_delay_line(channels, trials, size, start, buffers.delay_line)
    for n in range(length):
        for lane in range(LANE_COUNT):
            index, trial = n * LANE_COUNT + lane, min(lane, trials - 1)
            buffers.clean[index], buffers.noise[index] = clean[trial, n], noise[trial, n]
            buffers.target[index] = clean[trial, n] + noise[trial, n]
    end = length * LANE_COUNT
    output, deviation = buffers.output[:end], buffers.deviation[:end]
    history = system, size * (len(system) > size), deviation
    for index in range(len(calls)):
        row = calls[index, 0]
        if reduce_max(load(stable_lanes[row], 0, LANE_COUNT)) > 0:
            block = SampleBlock(
                buffers.delay_line, length * stride, stride, size, start, buffers.target[:end],
                adapt[:length], output, history, meters[index],
            )  # fmt: skip
            call_at(calls[index, 1], block, output, calls[index, 2], 0)
            _sum_over_lanes(
                buffers.clean, buffers.noise, output, deviation, unmodelled_energy, bounds,
                stable_lanes[row], moments[row], start,
            )  # fmt: skip


def _load_delay_line(channels: Array, trials: int, size: int, start: int, line: Array) -> None:
    """Write ``channels``, shaped (terms * trials, samples), to ``line``, newest sample first.

    One spare sample precedes them. The sample that follows them is the previous block's.
    """
    stride, length = len(channels) // trials * LANE_COUNT, channels.shape[1]
    for index in range(stride):
        line[(length + 1) * stride + index] = line[size + index] if start else 0
    for n in range(length):
        for term in range(stride // LANE_COUNT):
            offset = (length - n) * stride + term * LANE_COUNT
            for lane in range(LANE_COUNT):
                line[offset + lane] = channels[term * trials + min(lane, trials - 1), n]


def _record_deviation(block: SampleBlock, sample: int, weights: Array) -> None:
    """Store each lane's squared distance between ``weights`` and the true system at ``sample``."""
    system, system_stride, deviation = block.history
    distance, start = zero_like(load(deviation, 0, LANE_COUNT)), sample * system_stride
    for tap in range(0, block.size, LANE_COUNT):
        distance += abs2(load(weights, tap, LANE_COUNT) - load(system, start + tap, LANE_COUNT))
    store(deviation, sample * LANE_COUNT, distance)


def _sum_over_lanes(
    clean: Array,
    noise: Array,
    output: Array,
    deviation: Array,
    unmodelled_energy: Array,
    bounds: Array,
    stable_lanes: Array,
    moments: Array,
    start: int,
) -> None:
    """Sum MSD, EMSE and MSE over the ``stable_lanes`` into ``moments``, from sample ``start``.

    A lane whose squared deviation exceeds its entry of ``bounds`` is cleared afterwards.
    """
    stable, bound = load(stable_lanes, 0, LANE_COUNT), load(bounds, 0, LANE_COUNT)
    included = stable > 0
    for sample in range(len(deviation) // LANE_COUNT):
        offset, index = sample * LANE_COUNT, start + sample
        residual = load(
            unmodelled_energy, min(offset, len(unmodelled_energy) - LANE_COUNT), LANE_COUNT
        )
        squared_deviation = load(deviation, offset, LANE_COUNT) + residual
        excess_error = load(clean, offset, LANE_COUNT) - load(output, offset, LANE_COUNT)
        error = excess_error + load(noise, offset, LANE_COUNT)
        stable = where(squared_deviation <= bound, stable, 0.0)  # NaN fails too
        _store_moments(moments, _MSD, index, where(included, squared_deviation, 0.0))
        _store_moments(moments, _EMSE, index, where(included, abs2(excess_error), 0.0))
        _store_moments(moments, _MSE, index, where(included, abs2(error), 0.0))
    store(stable_lanes, 0, stable)


def _store_moments(moments: Array, measure: int, index: int, values: Value) -> None:
    moments[0, measure, index] = reduce_sum(values)
    moments[1, measure, index] = reduce_sum(values * values)


_RUN_LANES = Kernel(_run_lanes, allocates=False)
_SUM_OVER_LANES = Kernel(_sum_over_lanes, allocates=False)


class SequentialRunner:
    """Runs the algorithm of one ``row`` with a streaming engine for each trial."""

    def __init__(self, row: int, algorithm: Algorithm, scenario: Scenario) -> None:
        self._row, self._algorithm = row, algorithm
        self._layout = FilterLayout(scenario.taps, 1, scenario.dtype)
        self._engines: list[Engine] = []

    def reset(self, trials: int) -> None:
        weights = np.zeros((self._layout.taps, len(self._algorithm.basis)), self._layout.dtype)
        self._engines = [
            create_engine(self._algorithm, self._layout, weights) for _ in range(trials)
        ]

    def run_block(
        self, block: TrialBlock, state: BatchState, check_cancelled: CancellationCheck
    ) -> None:
        stable_lanes, shape = state.stable_lanes[self._row], block.clean.shape
        if not stable_lanes.any():
            return
        systems, unmodelled_energy = project_response(
            block.response, self._algorithm.basis, self._layout.taps
        )
        output, deviation = np.zeros_like(block.clean), np.full(shape, np.inf)
        mixing_sum = None
        for trial in np.flatnonzero(stable_lanes):
            signals = block.x[trial], block.clean[trial] + block.noise[trial], systems[trial].T
            with suppress(DivergenceError):  # the rest of its deviation stays infinite
                mixing = _run_trial(
                    self._engines[trial], *signals, output[trial], deviation[trial], check_cancelled
                )
                if mixing is not None:
                    mixing_sum = mixing if mixing_sum is None else mixing_sum + mixing
        if mixing_sum is not None:
            samples = state.moments.shape[-1]
            state.mixing.setdefault(self._row, np.zeros(samples))[block.indices] = mixing_sum
        arrays = block.clean, block.noise, output, deviation, unmodelled_energy
        arguments: list[Any] = [convert_to_lanes(array).ravel() for array in arrays]
        arguments += [state.bounds, stable_lanes, state.moments[self._row], block.indices.start]
        _SUM_OVER_LANES(*arguments)


def _run_trial(
    engine: Engine,
    x: Array,
    d: Array,
    system: Array,
    output: Array,
    deviation: Array,
    check_cancelled: CancellationCheck,
) -> Array | None:
    """Run one block: write ``output`` and the squared ``deviation``, and return any mixing.

    ``x`` starts with the delay line's contents, and ``system`` is (1 or samples, taps, terms).
    """
    history, x = np.split(x, [len(x) - len(d)])
    if engine.sample_count == 0:
        _fill_delay_line(engine, history)
    system = np.ascontiguousarray(system).reshape(len(system), -1)
    chunk_length = max(
        1,
        min(
            MAX_CHUNK_WEIGHTS // system.shape[1],
            MAX_CHUNK_MULTIPLICATIONS // engine.cost_per_sample,
        ),
    )
    adapt, error, mixing = np.ones(len(d), bool), np.empty_like(d), []
    for start in range(0, len(d), chunk_length):
        check_cancelled()
        chunk = slice(start, start + chunk_length)
        recorded = engine.run(x[chunk], d[chunk], adapt, output[chunk], error[chunk], 1)
        assert recorded is not None
        weights = recorded.weights.reshape(len(recorded.weights), -1)
        _compute_squared_deviation(
            weights, system[chunk] if len(system) > 1 else system, deviation[chunk]
        )
        if recorded.mixing is not None:
            mixing.append(recorded.mixing)
    return np.concatenate(mixing) if mixing else None


def _fill_delay_line(engine: Engine, history: Array) -> None:
    """Feed ``history`` to ``engine`` with adaptation disabled."""
    zero_target, output, error = np.zeros((3, len(history)), history.dtype)
    engine.run(history, zero_target, np.zeros(len(history), bool), output, error, 0)


@kernel
def _compute_squared_deviation(weights: Array, system: Array, deviation: Array) -> None:
    """Write ``|weights - system|²`` for each sample; ``system`` has one row if constant."""
    for sample in range(len(weights)):
        step, distance = min(sample, len(system) - 1), 0.0
        for tap in range(weights.shape[1]):
            distance += abs2(weights[sample, tap] - system[step, tap])
        deviation[sample] = distance
