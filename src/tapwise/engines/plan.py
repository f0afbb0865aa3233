"""The interface between an algorithm's compiled loop and the engine that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tapwise.jit.vectors import load, reduce_max, store, widen, zero_like
from tapwise.ops import Array, Value, abs2

# Elements after the weights and around the delay line, so that whole vectors can be read.
PADDING = 64

# Indices into the meters. All but SAMPLE_COUNT are squared magnitudes; START_GAIN is the squared
# 1-norm of the weights that the user gave, which bounds their power gain. Index 3 is unused.
METERS = 5
SAMPLE_COUNT, PEAK_X, PEAK_D, START_GAIN = 0, 1, 2, 4


class FilterLayout(NamedTuple):
    taps: int
    channels: int
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        """The number of weights. That of channel c at a lag is ``weights[lag * channels + c]``."""
        return self.taps * self.channels


class SampleBlock(NamedTuple):
    """Consecutive samples. A loop writes each a priori output, then updates where ``adapt``."""

    delay_line: Array  # the input, newest sample first, with the channels interleaved
    start: int  # offset of the first sample's regressor in the delay line
    stride: int  # offset between consecutive regressors: the number of channels
    size: int  # length of the regressor
    sample_count: int  # number of samples before this block
    target: Array
    adapt: NDArray[np.bool_]
    output: Array
    history: Any  # for `record_weights`
    meters: Array = np.zeros(0)  # (METERS, lanes), flat; if empty, overshoot is not tested


def get_regressor_offset(block: SampleBlock, sample: int) -> int:
    """Return the delay line offset of a regressor. ``sample`` may be as low as ``-lookback``."""
    return block.start - sample * block.stride


def record_weights(block: SampleBlock, sample: int, weights: Array) -> None:
    """Copy ``weights`` to the history if ``sample`` is recorded. Call it before each update."""
    history, interval, previous_row_count = block.history
    if interval and (block.sample_count + sample) % interval == 0:
        row_index = (block.sample_count + sample) // interval - previous_row_count
        row = history[row_index * block.size :]
        for tap in range(block.size):
            row[tap] = weights[tap]


def compute_innovation(block: SampleBlock, sample: int, lanes: int) -> Value:
    """Compute ``|x(n) - x(n - 1)|²``, averaged over the channels. It needs a lookback of 1."""
    line, offset, stride = block.delay_line, get_regressor_offset(block, sample), block.stride
    total = abs2(load(line, offset, lanes) - load(line, offset + stride, lanes))
    for index in range(offset + lanes, offset + stride, lanes):
        total += abs2(load(line, index, lanes) - load(line, index + stride, lanes))
    return widen(total) * (lanes / block.stride)


def compute_newest_power(block: SampleBlock, sample: int, lanes: int) -> Value:
    """Compute ``|x(n)|²``, averaged over the channels."""
    offset = get_regressor_offset(block, sample)
    total = abs2(load(block.delay_line, offset, lanes))
    for index in range(offset + lanes, offset + block.stride, lanes):
        total += abs2(load(block.delay_line, index, lanes))
    return widen(total) * (lanes / block.stride)


def is_overshoot(output_power: Value, target_peak_power: Value) -> Value:
    """Whether the output is over twice the target's peak, as after fitting noise at low input."""
    return output_power > 4 * target_peak_power


def detect_overshoot(block: SampleBlock, sample: int, output: Value, lanes: int) -> Value:
    """Whether an adapting filter's ``output`` is over twice the peak of d, up to this ``sample``.

    Zero weights then have the smaller error, so the caller resets to them. The peak includes the
    largest output that the user's own weights could produce from this regressor.
    """
    power, peak = abs2(widen(output)), load(block.meters, PEAK_D * lanes, lanes)
    if not block.adapt[np.uintp(sample)]:
        power = zero_like(power)
    # The stored peak may predate this block, so it is refreshed only if the test would fire.
    if reduce_max(power - 4 * peak) > 0:
        peak = update_target_peak(block, sample + 1, lanes)
        offset, input_peak = get_regressor_offset(block, sample), zero_like(peak)
        for index in range(offset, offset + block.size, lanes):
            input_peak = max(input_peak, abs2(widen(load(block.delay_line, index, lanes))))
        peak += load(block.meters, START_GAIN * lanes, lanes) * input_peak
    return is_overshoot(power, peak)


def update_target_peak(block: SampleBlock, length: int, lanes: int) -> Value:
    """Include the first ``length`` targets in the meter PEAK_D, and return it."""
    peak = load(block.meters, PEAK_D * lanes, lanes)
    for sample in range(length):
        peak = max(peak, abs2(widen(load(block.target, sample * lanes, lanes))))
    store(block.meters, PEAK_D * lanes, peak)
    return peak


def get_recorded_indices(sample_count: int, length: int, interval: int) -> range:
    """Return the recorded indices in a call of ``length`` samples that follows ``sample_count``."""
    return range(-sample_count % interval, length, interval)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to run an algorithm: ``loop(block, weights, *state.values(), *extras)``.

    The weights are aligned and padded with zeros, which must stay zero. The block driver
    periodically flushes tiny weights to zero, and detects non-finite input and divergence.
    """

    loop: Callable[..., None]
    state: Mapping[str, Array] = field(default_factory=dict)  # saved, and rolled back on errors
    extras: tuple[Any, ...] = ()  # settings, and scratch arrays that keep nothing between calls
    bindings: Mapping[str, Any] = field(default_factory=dict)  # for the loop's placeholders
    lookback: int = 0  # number of regressors that the loop reads before a block's first
    passes: int = 1  # approximate number of passes over the weights per sample
    allocates: bool = False  # whether the loop creates arrays, as slice assignment does
    # An alternative loop, and the bindings that differ, for long calls that record no history.
    block: tuple[Callable[..., None], Mapping[str, Any]] | None = None
    resets_on_overshoot: bool = False  # whether the loop calls `detect_overshoot`
    tolerance: float = 1e12  # an output this many times the signal peaks is divergence
    advice: Callable[[float, float], str] | None = None  # its remedy, from the peaks of x and d
    fallback: Plan | None = None  # a plan with the same state, used if this one does not compile
    # Each takes all state arrays by name. The first updates those derived from weights that the
    # user has overwritten; the second returns the weights if the loop does not keep them current.
    adopt_weights: Callable[[Mapping[str, Array]], None] | None = None
    compute_weights: Callable[[Mapping[str, Array]], Array] | None = None


class WeightHistory(NamedTuple):
    """The weights, and a combination's mixing parameter, before each recorded update."""

    weights: Array  # (records, taps, rows)
    mixing: Array | None = None


class Engine(Protocol):
    """A running algorithm: its state, and the methods through which `tapwise.Filter` uses it."""

    cost_per_sample: int  # approximate number of multiplications

    @property
    def sample_count(self) -> int:
        """The number of samples processed."""

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        """Fill ``output`` and ``error``; raise `DivergenceError` on divergence or non-finite input.

        All arrays are flat, contiguous and of the engine's dtype; x holds one channel after
        another, and ``adapt`` may be longer than d. If ``every`` is not 0, record the weights at
        the samples whose index in the whole stream is a multiple of it.
        """

    def get_weights(self) -> Array:
        """Return the weights, shaped (taps, rows)."""

    def set_weights(self, weights: Array) -> None:
        """Replace the weights, and update the state that derives from them."""

    def get_state_arrays(self) -> dict[str, Array]:
        """Return the whole state, as views or copies."""

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Replace the whole state; raise `DataError` if ``arrays`` do not fit."""

    def snapshot(self) -> object: ...

    def restore(self, snapshot: object) -> None: ...
