"""Runs a `Plan` over a stream, for one filter or each of a batch, and compiles it on first use."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from tapwise.engines.block_driver import (
    MAINTENANCE_PERIOD,
    DriverConfig,
    compute_divergence_limit,
    run_blocks,
)
from tapwise.engines.members import (
    allocate_members,
    clone_scratch,
    copy_state,
    count_threads,
    run_ranges,
)
from tapwise.engines.plan import (
    METERS,
    PADDING,
    PEAK_D,
    PEAK_X,
    SAMPLE_COUNT,
    START_GAIN,
    Engine,
    FilterLayout,
    Plan,
    SampleBlock,
    WeightHistory,
    get_recorded_indices,
)
from tapwise.errors import DivergenceError
from tapwise.jit import CompileError, Kernel, placeholder
from tapwise.jit.arguments import BoundArguments, load_arguments
from tapwise.jit.vectors import load, store
from tapwise.ops import Array

ARGUMENT_TYPES: Any = placeholder()  # the type of a `BoundArguments`
plan_loop: Callable[..., None] = placeholder()

type Step = Callable[[int], int]
"""Runs one sample from fixed buffers in a mode below; it returns non-zero if it was undone."""

FREEZE, ADAPT, PREDICT = range(3)  # the last is FREEZE with no change of state

_COPY_WIDTH = 8  # doubles in a cache line
_MIN_BLOCK_SAMPLES = 24  # from here a plan's block loop amortises its setup
_MAX_INPUT_ELEMENTS = 1 << 16  # limits the block length when there are many channels


class StreamEngine:
    """An `Engine` for any `Plan`. Its state is in one buffer, so a snapshot is one copy."""

    def __init__(self, plan: Plan, layout: FilterLayout, weights: Array, threads: int = 1) -> None:
        """``weights`` is shaped (taps, rows), or (members, taps, rows) for a batch."""
        self._plan, self._layout, self._threads = plan, layout, threads
        self._is_batch = weights.ndim == 3
        self._member_count = len(weights) if self._is_batch else 1
        stride, size = layout.channels, layout.size
        max_block_length = min(MAINTENANCE_PERIOD, max(1, _MAX_INPUT_ELEMENTS // stride))
        retained_length = get_retained_length(plan, layout)
        self._config = DriverConfig(
            stride, size, max_block_length, retained_length, float(plan.tolerance)
        )

        input_length = PADDING + max_block_length * stride
        self._memory, self._arrays = allocate_members(
            self._member_count,
            np.zeros(input_length + retained_length + 2 * PADDING, layout.dtype),
            np.zeros(METERS),
            np.zeros(size + PADDING, layout.dtype),
            *plan.state.values(),
        )
        line, self._meters, padded, *state = self._arrays
        self._input_area = line[:, :input_length]
        self._state = {
            "weights": padded[:, :size],
            "line": line[:, input_length:][:, :retained_length],
            "meters": self._meters,
            **dict(zip(plan.state, state, strict=True)),
        }
        if weights.any():
            self._write_weights(weights)

        persistent = self._memory[:, input_length * line.itemsize :]
        self._persistent: Any = persistent if self._is_batch else persistent[0].data
        self.snapshot = persistent.copy if self._is_batch else self._persistent.tobytes
        self._loops = [0, 0]  # addresses of the sample loop and the block loop
        self._arguments: list[tuple[BoundArguments, BoundArguments]] = []  # for each thread
        self.cost_per_sample = size * plan.passes

    @property
    def sample_count(self) -> int:
        return int(self._meters[0, SAMPLE_COUNT])

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        if every or self._is_batch:
            return self._run_members(x, d, adapt, output, error, every)
        in_blocks = len(d) >= _MIN_BLOCK_SAMPLES
        loop = self._loops[in_blocks] or self._compile(in_blocks)
        code = self._driver(self._address, loop, x, d, adapt, output, error, output, 0, 0, 0, 1)
        if code:
            raise self._make_divergence_error(code, output, adapt)
        return None

    def bind_step(self, x: Array, d: Array, output: Array, error: Array) -> Step:
        """Return a `Step` on these buffers; for a single filter, it is one compiled call."""
        if self._is_batch:
            return make_generic_step(self, x, d, output, error)
        loop = self._compile_loop(False)
        vector_count = (
            len(self._persistent) // (8 * _COPY_WIDTH) + 1
        )  # the first may overlap the input
        state = self._memory[0].view(float)[-vector_count * _COPY_WIDTH :]
        masks = np.frombuffer(b"\0\1", bool)
        x, d = (np.frombuffer(array.data.toreadonly(), array.dtype) for array in (x, d))
        values = (
            self._arguments[0][0].values,
            loop,
            (x, d, masks, output, error),
            state,
            state.copy(),
        )
        self._step_arguments = arguments = BoundArguments(values)
        step = _STEP.bind(0, 0, ARGUMENT_TYPES=arguments.type)
        return partial(step, arguments.address)

    def bind_driver(self, length: int) -> tuple[int, int, int] | None:
        """Return the addresses with which compiled code runs a single filter, ``length`` at a time.

        The first is that of `_run_single`, and the others are its first arguments. Return None if
        the loop does not keep the weights current.
        """
        if self._plan.compute_weights:
            return None
        loop = self._compile_loop(length >= _MIN_BLOCK_SAMPLES)
        arguments, block = self._arguments[0][0], _make_example_block(self._layout.dtype)
        signal, mask, code = block.output, np.empty(0, bool), np.zeros(1, np.int64)
        driver = _SINGLE_DRIVER.address(
            0, 0, signal, signal, mask, signal, signal, code, ARGUMENT_TYPES=arguments.type
        )
        return driver, arguments.address, loop

    def get_weights(self) -> Array:
        weights, compute = self._state["weights"], self._plan.compute_weights
        if compute:
            weights = np.array([*map(compute, map(self._get_member, range(self._member_count)))])
        weights = weights.reshape(-1, *self._layout[:2])
        return weights if self._is_batch else weights[0]

    def set_weights(self, weights: Array) -> None:
        self._write_weights(weights)
        if self._plan.adopt_weights:
            for member in range(self._member_count):
                self._plan.adopt_weights(self._get_member(member))

    def get_state_arrays(self) -> dict[str, Array]:
        return self._state if self._is_batch else self._get_member(0)

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        copy_state(self.get_state_arrays(), arrays)

    def restore(self, snapshot: Any) -> None:
        self._persistent[:] = snapshot

    def _get_member(self, index: int) -> dict[str, Array]:
        return {name: array[index, ...] for name, array in self._state.items()}

    def _write_weights(self, weights: Array) -> None:
        self._state["weights"][...] = flat = weights.reshape(self._member_count, -1)
        self._meters[:, START_GAIN] = compute_gain_bound(flat)

    def _run_members(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        """`run` in general: for a batch, which threads share, or with a weight history."""
        count, length = self._member_count, len(d) // self._member_count
        record_count = len(get_recorded_indices(self.sample_count, length, every)) if every else 0
        history = np.empty((count, record_count, *self._layout[:2]), d.dtype)
        in_blocks = length >= _MIN_BLOCK_SAMPLES and not every
        loop = self._loops[in_blocks] or self._compile(in_blocks)
        signals = x, d, adapt.ravel(), output, error, history.ravel(), every
        adapt_stride, cost = length * (adapt.ndim == 2), length * self.cost_per_sample
        thread_count = count_threads(self._threads, count, cost)
        while len(self._arguments) < thread_count:
            self._bind_arguments(clone_scratch(self._plan.extras))

        def run_range(thread_index: int, first: int, stop: int) -> int:
            address = self._arguments[thread_index][0].address
            return self._driver(address, loop, *signals, adapt_stride, first, stop)

        if code := run_ranges(run_range, count, cost, thread_count):
            raise self._make_divergence_error(code, output, adapt)
        return WeightHistory(history if self._is_batch else history[0]) if every else None

    def _bind_arguments(self, extras: tuple[Any, ...]) -> None:
        """Append one thread's arguments of the driver and of the loop."""
        line, meters, *state = (array[0, ...] for array in self._arrays)
        loop_arguments = BoundArguments((*state, *extras), self._memory)
        batch = self._member_count, self._memory.shape[1]
        values = batch, self._config, line, meters, state[0], loop_arguments.address
        self._arguments.append((BoundArguments(values, self._memory), loop_arguments))

    def _compile_loop(self, in_blocks: bool) -> int:
        if not self._arguments:
            self._bind_arguments(self._plan.extras)
        block = _make_example_block(self._layout.dtype)
        return compile_loop(self._plan, in_blocks, block, self._arguments[0][1])

    def _compile(self, in_blocks: bool) -> int:
        """Compile the driver and one of the loops, and return the address of the loop."""
        loop = self._compile_loop(in_blocks)
        arguments, block = self._arguments[0][0], _make_example_block(self._layout.dtype)
        read_only, mask, signal = block.target, block.adapt, block.output
        self._driver = _DRIVER.bind(
            0, 0, read_only, read_only, mask, signal, signal, signal, 0, 0, 0, 0,
            ARGUMENT_TYPES=arguments.type,
        )  # fmt: skip
        self._address, self._loops[in_blocks] = arguments.address, loop
        return loop

    def _make_divergence_error(self, code: int, output: Array, adapt: Array) -> DivergenceError:
        self._input_area[:] = 0  # vector loads past a regressor must not find NaN
        failure = locate_divergence(self._plan, code, self._meters, output, adapt)
        failure.member = failure.member if self._is_batch else None
        return failure


def make_generic_step(engine: Engine, x: Array, d: Array, output: Array, error: Array) -> Step:
    """Return a `Step` of any ``engine`` on these buffers."""
    masks = np.array([[False], [True], [False]])

    def run_step(mode: int) -> int:
        snapshot, is_kept = engine.snapshot(), False
        try:
            engine.run(x, d, masks[mode], output, error, 0)
            is_kept = mode != PREDICT
        except DivergenceError:
            return 1
        finally:
            if not is_kept:
                engine.restore(snapshot)
        return 0

    return run_step


@cache
def _make_example_block(dtype: np.dtype[Any]) -> SampleBlock:
    """Return a block of the types that `run_blocks` passes: the caller's arrays are read-only."""
    signal, target, mask = np.empty(0, dtype), np.frombuffer(b"", dtype), np.frombuffer(b"", bool)
    return SampleBlock(signal, 0, 0, 0, 0, target, mask, signal, (signal, 0, 0))


def get_retained_length(plan: Plan, layout: FilterLayout) -> int:
    """Return the number of delay line elements that persist from one block to the next."""
    return layout.size + (plan.lookback - 1) * layout.channels


def compute_gain_bound(weights: Array) -> Array:
    """Compute the meter START_GAIN for each row of ``weights``."""
    with np.errstate(over="ignore"):
        return np.abs(weights).sum(axis=-1, dtype=float) ** 2


def locate_divergence(
    plan: Plan, code: int, meters: Array, output: Array, adapt: Array
) -> DivergenceError:
    """Return an error with the member, the first diverged sample and the remedy.

    ``code`` is the index in the flat ``output`` of the end of the block that failed, and ``meters``
    has a row for each member.
    """
    length = len(output) // len(meters)
    member, last = divmod(code - 1, length)
    output, meters = output[member * length : code], meters[member]
    is_adapting = (adapt[member] if adapt.ndim == 2 else adapt)[: last + 1]
    with np.errstate(all="ignore"):
        limit = math.sqrt(compute_divergence_limit(meters, plan.tolerance))
        diverged = np.flatnonzero(~np.isfinite(output) | (is_adapting & (np.abs(output) > limit)))
        peaks = np.sqrt(meters[[PEAK_X, PEAK_D]])
        advice = plan.advice(*peaks) if plan.advice else "scale x and d nearer to 1"
    return DivergenceError(advice, int(diverged[0]) if len(diverged) else last, member)


def compile_loop(plan: Plan, in_blocks: bool, block: SampleBlock, arguments: BoundArguments) -> int:
    """Compile the sample or block loop of ``plan``, or its fallback; return the address.

    The compiled function takes ``(block, weights, arguments.address, member_offset)``.
    """
    loop, bindings = plan.loop, plan.bindings
    if in_blocks and plan.block:
        loop, bindings = plan.block[0], {**bindings, **plan.block[1]}
    try:
        return _LOOP_ENTRIES[plan.allocates].address(
            block, block.output, 0, 0, plan_loop=loop, ARGUMENT_TYPES=arguments.type, **bindings
        )
    except CompileError:
        if plan.fallback is None:
            raise
        return compile_loop(plan.fallback, in_blocks, block, arguments)


def _enter_loop(block: SampleBlock, _: Array, address: int, member_offset: int) -> None:
    plan_loop(block, *load_arguments(address, ARGUMENT_TYPES, member_offset))


def _drive_members(
    address: int,
    loop: int,
    x: Array,
    d: Array,
    adapt: Array,
    output: Array,
    error: Array,
    history: Array,
    every: int,
    adapt_stride: int,
    first: int,
    stop: int,
) -> int:
    """Run members ``first`` to ``stop``. Return 0, or the code for `locate_divergence`."""
    member_count, member_bytes = load_arguments(address, ARGUMENT_TYPES, 0)[0]
    length = len(d) // member_count
    for member in range(first, stop):
        start, offset = member * length, member * member_bytes
        _, config, line, meters, weights, arguments = load_arguments(
            address, ARGUMENT_TYPES, offset
        )
        failed_at = run_blocks(
            loop, x[start * config.stride :], d[start : start + length],
            adapt[member * adapt_stride :], output[start:], error[start:],
            history[member * (len(history) // member_count) :], every,
            config, line, meters, (weights, arguments, offset),
        )  # fmt: skip
        if failed_at:
            return start + failed_at
    return 0


def _run_single(
    address: int, loop: int, x: Array, d: Array, adapt: Array, output: Array, error: Array,
    code: Array,
) -> None:  # fmt: skip
    """Run a single filter for `call_at`. Set ``code[0]`` to 0, or to non-zero on divergence."""
    code[0] = _drive_members(address, loop, x, d, adapt, output, error, output, 0, 0, 0, 1)


def _run_step(address: int, mode: int) -> int:
    """Run one sample of a single filter, as a `Step`."""
    driver, loop, signals, state, backup = load_arguments(address, ARGUMENT_TYPES, 0)
    (_, config, line, meters, weights, arguments), (x, d, masks, output, error) = driver, signals
    _copy_state(state, backup)
    failed_at = run_blocks(
        loop, x, d, masks[int(mode == ADAPT) :], output, error, output, 0,
        config, line, meters, (weights, arguments, 0),
    )  # fmt: skip
    if failed_at or mode == PREDICT:
        _copy_state(backup, state)
    if failed_at:  # vector loads past a regressor must not find NaN
        for index in range(PADDING + config.max_block_length * config.stride):
            line[index] = 0
    return failed_at


def _copy_state(source: Array, destination: Array) -> None:
    for index in range(0, len(source), _COPY_WIDTH):
        store(destination, index, load(source, index, _COPY_WIDTH))


_STEP = Kernel(_run_step, allocates=False)
_LOOP_ENTRIES = {allocates: Kernel(_enter_loop, allocates=allocates) for allocates in (False, True)}
_DRIVER = Kernel(_drive_members, allocates=False)
_SINGLE_DRIVER = Kernel(_run_single, allocates=False)
