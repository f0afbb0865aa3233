"""Runs `LANE_COUNT` independent gradient filters at once, one in each SIMD lane.

A short filter is bound by the latency of its recursion; independent filters hide that latency.
`LaneEngine` drives a `LaneLoop` for `tapwise.Filter`. Studies drive the same loop themselves,
since their signals are already in lane layout and their trials may diverge.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm, Gradient
from tapwise.engines.lane_driver import LANE_COUNT, NO_STEP, LaneScratch, drive_groups
from tapwise.engines.members import allocate_members, copy_state, count_threads, run_ranges
from tapwise.engines.plan import (
    METERS,
    SAMPLE_COUNT,
    START_GAIN,
    FilterLayout,
    Plan,
    SampleBlock,
    WeightHistory,
    get_recorded_indices,
    record_weights,
)
from tapwise.engines.stream import (
    Step,
    compile_loop,
    compute_gain_bound,
    get_retained_length,
    locate_divergence,
)
from tapwise.jit import CompileError, Kernel
from tapwise.jit.arguments import BoundArguments
from tapwise.jit.vectors import aligned_zeros
from tapwise.ops import Array, Value

__all__ = ["LANE_COUNT", "LaneEngine", "LaneLoop", "compile_batch_loop", "is_vectorizable"]

# Up to these numbers of real weights, lanes are measurably faster than a single filter's loop,
# which fills its vectors with taps. Spare lanes cost as much as used ones.
_MAX_SIZE, _MAX_SIZE_WITH_LOOKAHEAD = 96, 68
_MIN_OCCUPANCY = 0.7
_BLOCK_ELEMENTS = 64  # per lane; the transposed x, d and output then stay in the L1 cache


class LaneLoop:
    """The sample loop of a gradient algorithm, compiled across lanes."""

    def __init__(
        self, plan: Plan, layout: FilterLayout, observe_weights: Callable[..., None], history: Any
    ) -> None:
        """``history`` is an example of the ``block.history`` that ``observe_weights`` reads."""
        self.plan, self.layout = plan, layout
        bindings = {
            **plan.bindings, "WIDTH": LANE_COUNT, "LANES": LANE_COUNT,
            "sum_over_taps": _keep_lanes, "max_over_taps": _keep_lanes,
            "observe_weights": observe_weights,
        }  # fmt: skip
        signal, mask = np.empty(0, layout.dtype), np.frombuffer(b"", bool)
        block = SampleBlock(signal, 0, 0, 0, 0, signal, mask, signal, history)
        arguments = self.bind_arguments(signal, np.empty(0))
        lane_plan = replace(plan, bindings=bindings, fallback=None)
        self.address = compile_loop(lane_plan, False, block, arguments)

    def bind_arguments(
        self, weights: Array, states: Array, member_memory: Array | None = None
    ) -> BoundArguments:
        """Return the loop's arguments, with new scratch arrays."""
        dtype, length = self.layout.dtype, self.layout.size * LANE_COUNT
        scratch = aligned_zeros(length, dtype), aligned_zeros(length, np.finfo(dtype).dtype)
        return BoundArguments((weights, states, self.plan.extras[0], *scratch), member_memory)


def is_vectorizable(algorithm: Algorithm) -> bool:
    """Whether ``algorithm`` can run in lanes, provided that its parts compile for vectors."""
    return isinstance(algorithm, Gradient) and algorithm.is_elementwise


def compile_batch_loop(
    algorithm: Algorithm, plan: Plan, layout: FilterLayout, member_count: int
) -> LaneLoop | None:
    """Return the loop for `LaneEngine`, or None if the members should run one after another."""
    occupancy = member_count / (-(-member_count // LANE_COUNT) * LANE_COUNT)
    max_size = (_MAX_SIZE_WITH_LOOKAHEAD if plan.block else _MAX_SIZE) * occupancy
    max_size /= 2 if layout.dtype.kind == "c" else 1
    if not is_vectorizable(algorithm) or occupancy < _MIN_OCCUPANCY or layout.size > max_size:
        return None
    try:
        return LaneLoop(plan, layout, record_weights, (np.empty(0, layout.dtype), 0, 0))
    except CompileError:  # a user's part that branches on a value
        return None


class LaneEngine:
    """A batched `Engine` that keeps its members in groups of `LANE_COUNT`, interleaved.

    The spare lanes of the last group duplicate the last member. The state arrays that it exports
    are those of a batched `StreamEngine`.
    """

    def __init__(self, loop: LaneLoop, weights: Array, threads: int = 1) -> None:
        plan, layout = loop.plan, loop.layout
        self._loop, self._plan, self._layout, self._threads = loop, plan, layout, threads
        self._no_history = np.empty(0, layout.dtype)
        self._member_count, self._group_count = len(weights), -(-len(weights) // LANE_COUNT)
        self._block_length = max(1, _BLOCK_ELEMENTS // layout.channels)
        # The delay line is a spare sample, a block, the regressor, and the sample that left it.
        stride, size = layout.channels * LANE_COUNT, layout.size * LANE_COUNT
        input_length = (1 + self._block_length) * stride
        adapted = (
            np.zeros(size, layout.dtype),
            np.zeros(METERS * LANE_COUNT),
            plan.state["parts"].repeat(LANE_COUNT),
        )
        backup_length = -(-sum(array.nbytes for array in adapted) // (8 * LANE_COUNT)) * LANE_COUNT
        self._memory, (*self._arrays, self._backup) = allocate_members(
            self._group_count,
            np.zeros(input_length + size + stride, layout.dtype),
            *adapted,
            np.zeros(backup_length + LANE_COUNT),  # a step's copy of ``adapted``, after a gap
        )
        line, *others = self._arrays
        arrays = line[:, input_length:][:, :size], *others
        self._state = dict(zip(("line", "weights", "meters", "parts"), arrays, strict=True))
        state_end = self._memory.shape[1] - self._backup[0].nbytes
        self._persistent = self._memory[:, input_length * line.itemsize : state_end]
        self.set_weights(weights)
        self.snapshot = self._persistent.copy
        self.cost_per_sample = layout.size * LANE_COUNT

        self._arguments: list[tuple[BoundArguments, BoundArguments]] = []  # for each thread
        self._bind_arguments()
        signal, read_only = self._no_history, np.frombuffer(b"", layout.dtype)
        self._driver = _DRIVER.bind(
            0, read_only, read_only, np.frombuffer(b"", bool), signal, signal, signal,
            0, 0, 0, 0, NO_STEP, ARGUMENT_TYPES=self._arguments[0][0].type,
        )  # fmt: skip

    @property
    def sample_count(self) -> int:
        return int(self._state["meters"][0, SAMPLE_COUNT * LANE_COUNT])

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        length, history = len(d) // self._member_count, self._no_history
        if every:
            record_count = len(get_recorded_indices(self.sample_count, length, every))
            history = np.empty(self._state["weights"].size * record_count, d.dtype)
        signals = x, d, adapt.ravel(), output, error, history, every, length * (adapt.ndim == 2)
        cost = length * self.cost_per_sample
        thread_count = count_threads(self._threads, self._group_count, cost)
        while len(self._arguments) < thread_count:
            self._bind_arguments()

        def run_range(thread_index: int, first: int, stop: int) -> int:
            return self._driver(
                self._arguments[thread_index][0].address, *signals, first, stop, NO_STEP
            )

        if code := run_ranges(run_range, self._group_count, cost, thread_count):
            meters = self._deinterleave(self._state["meters"])
            raise locate_divergence(self._plan, code, meters, output, adapt)
        if not every:
            return None
        weights = self._deinterleave(history.reshape(self._group_count, -1))
        return WeightHistory(weights.reshape(len(weights), record_count, *self._layout[:2]))

    def bind_step(self, x: Array, d: Array, output: Array, error: Array) -> Step:
        """Return a `Step` on these buffers, as one compiled call."""
        address, masks = self._arguments[0][0].address, np.array([[False], [True], [False]])
        results = output, error, self._no_history
        return lambda mode: self._driver(
            address, x, d, masks[mode], *results, 0, 0, 0, self._group_count, mode
        )

    def get_weights(self) -> Array:
        return self._deinterleave(self._state["weights"]).reshape(-1, *self._layout[:2])

    def set_weights(self, weights: Array) -> None:
        flat = weights.reshape(self._member_count, -1)
        self._interleave(flat, self._state["weights"])
        gain_bounds = self._state["meters"][:, START_GAIN * LANE_COUNT :][:, :LANE_COUNT]
        self._interleave(compute_gain_bound(flat)[:, None], gain_bounds)

    def get_state_arrays(self) -> dict[str, Array]:
        state = {name: self._deinterleave(array) for name, array in self._state.items()}
        # Only the look-ahead loop reads older samples, and its result does not depend on them.
        missing_count = get_retained_length(self._plan, self._layout) - self._layout.size
        return state | {"line": np.pad(state["line"], ((0, 0), (0, missing_count)))}

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        state = self.get_state_arrays()
        copy_state(state, arrays)
        for name, groups in self._state.items():
            self._interleave(state[name][:, : groups.shape[1] // LANE_COUNT], groups)

    def restore(self, snapshot: Any) -> None:
        self._persistent[:] = snapshot

    def _deinterleave(self, groups: Array) -> Array:
        """Return a copy, shaped (members, length), of an array shaped (groups, length * lanes)."""
        length, padded_count = groups.shape[1] // LANE_COUNT, len(groups) * LANE_COUNT
        lanes = groups.reshape(len(groups), length, LANE_COUNT).swapaxes(1, 2).copy()
        return lanes.reshape(padded_count, length)[: self._member_count]

    def _interleave(self, members: Array, groups: Array) -> None:
        """Write ``members`` to ``groups``: the inverse of `_deinterleave`."""
        indices = np.arange(len(groups) * LANE_COUNT).reshape(-1, LANE_COUNT)
        groups[...] = members.take(indices, 0, mode="clip").swapaxes(1, 2).reshape(groups.shape)

    def _bind_arguments(self) -> None:
        """Append one thread's arguments of the driver and of the loop."""
        line, weights, meters, states = (array[0] for array in self._arrays)
        (_, channels, dtype), block_length = self._layout, self._block_length
        block_size = block_length * LANE_COUNT
        scratch = LaneScratch(
            target=aligned_zeros(block_size, dtype),
            output=aligned_zeros(block_size, dtype),
            frozen_output=aligned_zeros(block_size, dtype),
            weights=aligned_zeros(len(weights), dtype),
            states=aligned_zeros(len(states), float),
            is_adapting=aligned_zeros(LANE_COUNT, float),
            limits=aligned_zeros(LANE_COUNT, float),
            masks=np.frombuffer(bytes(block_length) + b"\1" * block_length, bool),
        )
        loop_arguments = self._loop.bind_arguments(weights, states, self._memory)
        batch = self._member_count, self._memory.shape[1], channels, float(self._plan.tolerance)
        loop = self._loop.address, loop_arguments.address
        backup = self._backup[0, LANE_COUNT:]
        copies = self._memory[0, line.nbytes :].view(float)[: len(backup)], backup
        values = batch, loop, scratch, (line, weights, meters, states), copies
        self._arguments.append((BoundArguments(values, self._memory), loop_arguments))


def _keep_lanes(value: Value) -> Value:
    return value


_DRIVER = Kernel(drive_groups, allocates=False)
