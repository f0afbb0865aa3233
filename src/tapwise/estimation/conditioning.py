"""Signals as the fit reads them: sentinels masked, centred, scaled, and x on the clock of d."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.interpolation import interpolate
from tapwise.dsp.linear_prediction import extrapolate
from tapwise.dsp.source import (
    BLOCK_SIZE,
    ComputedSource,
    SignalSource,
    count_channels,
    is_complex,
    iter_block_ranges,
    read_block,
)
from tapwise.dsp.statistics import MAX_AMPLITUDE, SignalStatistics
from tapwise.ops import Array

MAX_CACHED_VALUES = 1 << 21  # per signal, and per excerpt with its three work arrays
SENTINEL_GAP_OCTAVES = 4  # no continuous distribution leaves a factor of 16 in magnitude empty
CLIPPING_PILEUP_RATIO = 3  # of the samples at a rail to those at any neighbouring value
_EDGE_SAMPLE_COUNT = 16  # whose median is the level of a signal at one end
_EXTRAPOLATION_ORDER = 32  # continues 16 tones
_EXPONENT_BIAS = 1075  # makes the binary exponent of any float64 positive


@dataclass(frozen=True, eq=False)
class ConditionedSignal:
    """A source with the statistics that normalise it. Each array has a row per channel."""

    name: str
    source: SignalSource
    median: Array
    max_deviation: NDArray[np.float64]  # from the median; a sample beyond it is a sentinel
    sentinel_count: int
    extremes: NDArray[np.float64]  # [channel, (minimum, maximum)] over real and imaginary parts
    clipped_counts: NDArray[np.int_]  # the samples at each extreme that is a clipping level
    statistics: SignalStatistics

    @classmethod
    def scan(cls, name: str, source: SignalSource) -> Self:
        """Measure ``source`` in two passes, masking every candidate sentinel."""
        length = source.shape[-1]
        if count_channels(source) * length <= MAX_CACHED_VALUES:
            source = read_block(name, source, 0, length)

        def read(start: int, stop: int) -> Array:
            return np.atleast_2d(read_block(name, source, start, stop))

        ranges = list(iter_block_ranges(0, length))
        medians = [_compute_median(read(*each)) for each in ranges[:: len(ranges) // 8 + 1]]
        median = _compute_median(np.hstack(medians))
        histogram, block_extremes = np.zeros((len(median), 2 * _EXPONENT_BIAS), int), []
        for start, stop in ranges:
            block = read(start, stop)
            histogram += _count_exponents(block - median)
            block_extremes.append(_measure_extremes(block.view(float)))
        max_deviation, sentinel_count = _find_sentinel_gap(histogram)
        extremes, clipped_counts = _detect_clipping(
            np.array(block_extremes), lambda index: read(*ranges[index]).view(float)
        )
        read_masked = partial(_read_masked, name, source, median, max_deviation)
        masked = ComputedSource(read_masked, (len(median), length), median.dtype)
        statistics = SignalStatistics.scan(name, masked if sentinel_count else source)
        return cls(
            name,
            source,
            median,
            max_deviation,
            sentinel_count,
            extremes,
            clipped_counts,
            statistics,
        )

    def unmask(self) -> Self:
        """Return the signal with its candidate sentinels treated as data, if they can be."""
        if not self.sentinel_count or np.abs(self.extremes).max() > MAX_AMPLITUDE / 2:
            return self
        statistics = SignalStatistics.scan(self.name, self.source)
        no_limit = np.full_like(self.max_deviation, np.inf)
        return replace(self, max_deviation=no_limit, sentinel_count=0, statistics=statistics)

    @property
    def length(self) -> int:
        return self.source.shape[-1]

    @property
    def masked_source(self) -> SignalSource:
        return ComputedSource(self.read_masked, (len(self.median), self.length), self.median.dtype)

    @property
    def clipped_fraction(self) -> float:
        return float(self.clipped_counts.sum(axis=1).max() / self.length)

    def read_masked(self, start: int, stop: int) -> Array:
        """Read ``start:stop`` in the source's units, with sentinels linearly interpolated."""
        return _read_masked(self.name, self.source, self.median, self.max_deviation, start, stop)

    def read_normalized(self, start: int, stop: int) -> Array:
        """Read ``start:stop`` with zero mean and a peak near 1. Outside the source it is zero."""
        block = self.read_masked(start, stop)
        recorded = block[:, max(-start, 0) : max(self.length - start, 0)]
        recorded -= self.statistics.mean
        recorded /= self.statistics.scale
        return block

    def find_sentinels(self, rows: range) -> NDArray[np.bool_]:
        """Mark the sentinels among ``rows`` of a one-channel signal."""
        if not self.sentinel_count:
            return np.zeros(len(rows), bool)
        block = read_block(self.name, self.source, rows.start, rows.stop)
        return (np.abs(block - self.median) > self.max_deviation)[0]

    def find_clipped(self, rows: range) -> NDArray[np.bool_]:
        """Mark the clipped samples among ``rows`` of a one-channel signal."""
        if not self.clipped_counts.any():
            return np.zeros(len(rows), bool)
        parts = self.read_masked(rows.start, rows.stop).view(float).reshape(len(rows), -1)
        return np.isin(parts, self.extremes[self.clipped_counts > 0]).any(axis=1)


class Extension(Enum):
    """A hypothesis for x outside the recording."""

    ZERO = auto()  # the system was at rest
    LEVEL = auto()  # at rest at the level of x at that end, like a sensor with an offset
    CONTINUATION = auto()  # steady state: x goes on periodically, or as linear prediction says


type Extensions = tuple[Extension, Extension]  # before the start, and after the end


@dataclass(frozen=True)
class Alignment:
    """Maps x to ``x(pivot + t / (1 + drift)) exp(2πi frequency_offset t)``, t = n - pivot."""

    drift: float = 0.0
    frequency_offset: float = 0.0  # cycles per sample
    pivot: int = 0

    def map_index(self, index: float) -> int:
        """Return the first sample on the clock of d that is at or after sample ``index`` of x."""
        return math.ceil(self.pivot + (index - self.pivot) * (1 + self.drift))

    def resample(self, read: Callable[[int, int], Array], start: int, stop: int) -> Array:
        """Read samples ``start:stop``, on the clock of d, of the signal that ``read`` returns."""
        if not self.drift:
            return read(start, stop)
        spacing = 1 / (1 + self.drift)
        return interpolate(read, self.pivot + (start - self.pivot) * spacing, spacing, stop - start)

    def compute_carrier(self, start: int, stop: int) -> NDArray[np.complex128]:
        return np.exp(2j * np.pi * self.frequency_offset * (np.arange(start, stop) - self.pivot))


class SignalPair:
    """Normalised x and d. A row is one sample of d, with the samples of x that it depends on."""

    def __init__(
        self,
        x: ConditionedSignal,
        d: ConditionedSignal,
        gaps: NDArray[np.int_],
        count_rows: Callable[[int], None],
        alignment: Alignment | None = None,
        period: int | None = None,
    ) -> None:
        self.x, self.d, self.gaps, self.period = x, d, gaps, period
        self.count_rows = count_rows  # is called with the size of each pass, to report progress
        self.alignment = alignment or Alignment()
        self.dtype = np.dtype(complex if is_complex(x.source, d.source) else float)
        self.channel_count = count_channels(x.source)
        self.gain = d.statistics.scale / x.statistics.scale  # from normalised taps to true ones
        self.rows = range(d.length)
        self.x_rows = range(self.alignment.map_index(0), self.alignment.map_index(x.length))
        self.excerpt_size = max(MAX_CACHED_VALUES // (self.channel_count + 3), BLOCK_SIZE)
        self._extrapolations: dict[int, Array] = {}
        self._cached_rows, self._cached_x = range(0), np.zeros((self.channel_count, 0))

    def realign(self, alignment: Alignment | None) -> SignalPair:
        return SignalPair(self.x, self.d, self.gaps, self.count_rows, alignment, self.period)

    def assume_period(self, period: int | None) -> SignalPair:
        return SignalPair(self.x, self.d, self.gaps, self.count_rows, self.alignment, period)

    def select_excerpt(self, rows: range, lag: int = 0) -> range:
        """Return ``rows`` or, if they do not fit in memory, those that see the loudest x."""
        x_rows = range(rows.start - lag, rows.stop - lag)
        loudest = self.x.statistics.find_loudest_segment(self.excerpt_size, x_rows)
        return range(loudest.start + lag, loudest.stop + lag)

    def read_d(self, rows: range) -> Array:
        return self.d.read_normalized(rows.start, rows.stop)[0].astype(self.dtype, copy=False)

    def read_x(self, start: int, stop: int, extensions: Extensions | None = None) -> Array:
        """Read aligned x. Outside the recording it is zero, or extended as ``extensions`` say."""
        block = np.zeros((self.channel_count, stop - start), self.dtype)
        x_start, x_stop = self.x_rows.start, self.x_rows.stop
        first, last = (min(max(index, start), stop) for index in (x_start, x_stop))
        if extensions is not None:
            before, after = x_start - 1 - np.arange(start, first), np.arange(last, stop) - x_stop
            block[:, : first - start] = self._extend(0, extensions[0], before)
            block[:, last - start :] = self._extend(1, extensions[1], after)
        if first < last:
            block[:, first - start : last - start] = self._read_resampled(first, last)
        if self.alignment.frequency_offset:  # the mean of x is then no constant in d
            mean = self.x.statistics.mean / self.x.statistics.scale
            block = (block + mean) * self.alignment.compute_carrier(start, stop) - mean
        return block

    @property
    def has_net_step(self) -> bool:
        """Whether x ends at a level that differs from its first by a quarter of its range."""
        first, last = (_compute_median(self._read_edge(end, _EDGE_SAMPLE_COUNT)) for end in (0, 1))
        return bool(np.abs(last - first).max() > 1 / 4)

    def guess_extensions(self) -> Extensions:
        """Guess from x alone: it rests at zero, unless it is clearly steady at a likelier level."""
        zero = np.abs(self.x.statistics.mean / self.x.statistics.scale)
        guesses = []
        for end in range(2):
            edge = self._read_edge(end, _EDGE_SAMPLE_COUNT)
            is_level = np.any(np.abs(edge).max(axis=1, keepdims=True) < zero)
            guesses.append(Extension.LEVEL if is_level else Extension.ZERO)
        return guesses[0], guesses[1]

    def _extend(self, end: int, extension: Extension, distances: NDArray[np.int_]) -> Array:
        """Return x at ``distances`` before its start (``end`` 0) or after its end (1)."""
        if extension is Extension.ZERO or not len(distances):
            return -self.x.statistics.mean / self.x.statistics.scale
        if extension is Extension.LEVEL:
            return _compute_median(self._read_edge(end, _EDGE_SAMPLE_COUNT))
        if self.period and self.period > _EXTRAPOLATION_ORDER:  # a short one is rarely an integer
            return self._read_edge(end, self.period)[:, distances % self.period]
        if end not in self._extrapolations:
            edge = self._read_edge(end, BLOCK_SIZE // 8)
            count = min(len(self.x_rows), BLOCK_SIZE)
            rows = [np.append(extrapolate(row, _EXTRAPOLATION_ORDER, count), 0) for row in edge]
            self._extrapolations[end] = np.array(rows)
        return self._extrapolations[end].take(distances, axis=1, mode="clip")

    def _read_edge(self, end: int, count: int) -> Array:
        """Read the ``count`` samples of x at one end, in the order that leads out of it."""
        rows = self.x_rows[-count:] if end else self.x_rows[:count]
        samples = self.alignment.resample(self.x.read_normalized, rows.start, rows.stop)
        return samples if end else samples[:, ::-1]

    def _read_resampled(self, start: int, stop: int) -> Array:
        """Read through a cache of one range, since every iteration of a fit rereads its rows."""
        if start not in self._cached_rows or stop - 1 not in self._cached_rows:
            margin = min((stop - start) // 4, BLOCK_SIZE)
            first, last = (
                max(start - margin, self.x_rows.start),
                min(stop + margin, self.x_rows.stop),
            )
            self._cached_x = self.alignment.resample(self.x.read_normalized, first, last)
            self._cached_rows = range(first, last)
        return self._cached_x[:, start - self._cached_rows.start :][:, : stop - start]


def _read_masked(
    name: str,
    source: SignalSource,
    median: Array,
    max_deviation: NDArray[np.float64],
    start: int,
    stop: int,
) -> Array:
    block = np.atleast_2d(read_block(name, source, start, stop))
    recorded = block[:, max(-start, 0) : max(source.shape[-1] - start, 0)]
    for channel in np.flatnonzero(np.isfinite(max_deviation)):
        samples = recorded[channel]
        is_sentinel = np.abs(samples - median[channel]) > max_deviation[channel]
        if is_sentinel.all():
            samples[:] = median[channel]
        elif is_sentinel.any():
            invalid, valid = np.flatnonzero(is_sentinel), np.flatnonzero(~is_sentinel)
            samples[invalid] = np.interp(invalid, valid, samples[valid])
    return block


def _compute_median(block: Array) -> Array:
    """Compute each channel's median as a column, of the real and imaginary parts separately."""
    parts = np.ascontiguousarray(block).view(float).reshape(*block.shape, -1)
    return np.sort(parts, axis=1)[:, block.shape[1] // 2].copy().view(block.dtype)


def _count_exponents(block: Array) -> NDArray[np.int_]:
    """Count each channel's magnitudes by biased binary exponent. Column 0 counts the zeros."""
    exponents = (np.frexp(np.abs(block))[1] + _EXPONENT_BIAS) * (block != 0)
    return np.array([np.bincount(row, minlength=2 * _EXPONENT_BIAS) for row in exponents])


def _find_sentinel_gap(histogram: NDArray[np.int_]) -> tuple[NDArray[np.float64], int]:
    """Find the lowest gap in magnitude with most of the samples, and of the non-zero ones, below.

    Returns the deviation at that gap for each channel (infinite if none), and the count above.
    """
    limits, count = np.full((len(histogram), 1), np.inf), 0
    for limit, counts in zip(limits, histogram[:, 1:], strict=True):
        occupied = np.flatnonzero(counts)
        count_above = counts.sum() - np.cumsum(counts[occupied])[:-1]
        is_gap = (np.diff(occupied) > SENTINEL_GAP_OCTAVES) & (2 * count_above < counts.sum())
        for index in np.flatnonzero(is_gap)[:1]:
            limit[0] = math.ldexp(1, int(occupied[index]) + 1 - _EXPONENT_BIAS)
            count += int(count_above[index])
    return limits, count


def _measure_extremes(parts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return ``[(value, count), channel, (minimum, maximum)]`` for one block."""
    values = np.stack([parts.min(axis=1), parts.max(axis=1)], axis=1)
    return np.array([values, (parts[:, None] == values[..., None]).sum(axis=-1)])


def _detect_clipping(
    block_extremes: NDArray[np.float64], read_parts: Callable[[int], NDArray[np.float64]]
) -> tuple[NDArray[np.float64], NDArray[np.int_]]:
    """Return each channel's extremes, and the sample count at those where samples pile up.

    A signal with few levels has few values near its extremes, and one may rest at zero.
    """
    values, counts = block_extremes.swapaxes(0, 1)
    extremes = np.stack([values[..., 0].min(axis=0), values[..., 1].max(axis=0)], axis=1)
    counts = (counts * (values == extremes)).astype(int)
    is_clipped = (counts.max(axis=0) > CLIPPING_PILEUP_RATIO) & (extremes != 0)
    for channel, side in np.argwhere(is_clipped):
        index = int(counts[:, channel, side].argmax())
        distance = np.abs(read_parts(index)[channel] - extremes[channel, side])
        distance /= np.ptp(extremes[channel]) or 1
        neighbors = distance[(distance > 1e-10) & (distance < 0.1)]  # not rounding errors
        neighbor_counts = np.unique_counts(neighbors.round(9)).counts
        pileup = counts[index, channel, side] / (neighbor_counts.max(initial=0) + 1)
        is_clipped[channel, side] = min(len(neighbor_counts), pileup) > CLIPPING_PILEUP_RATIO
    return extremes, counts.sum(axis=0) * is_clipped
