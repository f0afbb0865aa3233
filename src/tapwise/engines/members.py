"""What the engines share for batches: member memory, threads, and a loop over single engines.

A batched engine takes weights shaped (members, taps, rows). Its signals are flat, one member after
another; ``adapt`` is shared, or shaped (members, samples); all results lead with the member axis.
"""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np

from tapwise import limits
from tapwise.engines.plan import Engine, WeightHistory
from tapwise.errors import DataError, DivergenceError, ParameterError
from tapwise.jit.vectors import CACHE_LINE, aligned_zeros
from tapwise.ops import Array

MAX_TASK_MULTIPLIES = 1 << 27  # Ctrl-C waits for one task
_MIN_THREAD_MULTIPLIES = 1 << 21  # a few times the cost of starting a thread
_TASKS_PER_THREAD = 8  # balances threads that run at different speeds


def allocate_members(count: int, *arrays: Array) -> tuple[Array, list[Array]]:
    """Return a buffer with one row of bytes per member, and ``count`` copies of each array in it.

    Each copy starts on a cache line; the returned views have a leading member axis.
    """
    sizes = (-(-array.nbytes // CACHE_LINE) * CACHE_LINE for array in arrays)
    *starts, row_bytes = accumulate(sizes, initial=0)
    if count > 1 and count * row_bytes > limits.MAX_BATCH_BYTES:
        raise ParameterError(
            f"the batch needs {count * row_bytes} bytes of state (limit {limits.MAX_BATCH_BYTES}); "
            "use a smaller batch or fewer taps"
        )
    memory = aligned_zeros(count * row_bytes, np.uint8).reshape(count, row_bytes)
    views = []
    for array, start in zip(arrays, starts, strict=True):
        strides = row_bytes, *np.ascontiguousarray(array).strides[: array.ndim]
        views.append(np.ndarray((count, *array.shape), array.dtype, memory, start, strides))
        views[-1][...] = array
    return memory, views


def clone_scratch(value: Any) -> Any:
    """Return a plan's ``extras`` with aligned copies of their arrays, for another thread."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(clone_scratch, value))
    if isinstance(value, np.ndarray) and value.flags.writeable:
        clone = aligned_zeros(value.size, value.dtype).reshape(value.shape)
        clone[...] = value
        return clone
    return value


def copy_state(destination: Mapping[str, Array], source: Mapping[str, Array]) -> None:
    """Overwrite each array of ``destination`` with the one of the same name in ``source``."""
    for name, array in destination.items():
        stored = source.get(name)
        if stored is None or (stored.shape, stored.dtype.name) != (array.shape, array.dtype.name):
            raise DataError(f"the stored {name!r} does not fit this filter")
        array[...] = stored


def count_threads(max_threads: int, item_count: int, item_multiplies: int) -> int:
    """Return how many threads repay their start on ``item_count`` items of the given cost."""
    affordable = item_count * item_multiplies // _MIN_THREAD_MULTIPLIES
    return max(1, min(max_threads, item_count, affordable))


def run_ranges(
    run_range: Callable[[int, int, int], int],
    item_count: int,
    item_multiplies: int,
    thread_count: int,
) -> int:
    """Call ``run_range(thread_index, first, stop)`` on ranges that cover ``item_count`` items.

    It returns 0, or a failure code that increases with the item. Return the lowest code, or 0.
    """
    length = max(1, MAX_TASK_MULTIPLIES // max(item_multiplies, 1))
    if thread_count > 1:
        length = min(length, math.ceil(item_count / (thread_count * _TASKS_PER_THREAD)))
    remaining = list(range(0, item_count, length))[::-1]

    def run_remaining(thread_index: int) -> int:
        try:
            while True:
                try:
                    first = remaining.pop()
                except IndexError:
                    return 0
                if code := run_range(thread_index, first, min(first + length, item_count)):
                    return code
        finally:
            remaining.clear()  # a failure or an interrupt stops the other threads

    if thread_count == 1:
        return run_remaining(0)
    # The pool lives for one call, so no thread outlives a rollback or is lost in a fork.
    with ThreadPoolExecutor(thread_count - 1) as pool:
        others = pool.map(run_remaining, range(1, thread_count))
        codes = [run_remaining(0), *others]
    return min(filter(None, codes), default=0)


class MemberLoop:
    """A batch of engines that have no batched form, run one after another."""

    def __init__(self, engines: list[Engine]) -> None:
        self._engines = engines
        self.cost_per_sample = engines[0].cost_per_sample

    @property
    def sample_count(self) -> int:
        return self._engines[0].sample_count

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        count = len(self._engines)
        masks = np.broadcast_to(adapt, (count, adapt.shape[-1]))
        x, d, output, error = (item.reshape(count, -1) for item in (x, d, output, error))
        histories = []
        for index, engine in enumerate(self._engines):
            try:
                signals = x[index], d[index], masks[index], output[index], error[index]
                histories.append(engine.run(*signals, every))
            except DivergenceError as failure:
                failure.member = index
                raise
        if not every:
            return None
        weights, mixing = zip(*filter(None, histories), strict=True)
        return WeightHistory(np.array(weights), None if mixing[0] is None else np.array(mixing))

    def get_weights(self) -> Array:
        return np.array([engine.get_weights() for engine in self._engines])

    def set_weights(self, weights: Array) -> None:
        for engine, member_weights in zip(self._engines, weights, strict=True):
            engine.set_weights(member_weights)

    def get_state_arrays(self) -> dict[str, Array]:
        states = [engine.get_state_arrays() for engine in self._engines]
        return {
            f"{index}.{name}": array
            for index, state in enumerate(states)
            for name, array in state.items()
        }

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        states: dict[str, dict[str, Array]] = {}
        for key, array in arrays.items():
            index, _, name = key.partition(".")
            states.setdefault(index, {})[name] = array
        for position, engine in enumerate(self._engines):
            engine.set_state_arrays(states.get(str(position), {}))

    def snapshot(self) -> object:
        return [engine.snapshot() for engine in self._engines]

    def restore(self, snapshot: Any) -> None:
        for engine, member_snapshot in zip(self._engines, snapshot, strict=True):
            engine.restore(member_snapshot)
