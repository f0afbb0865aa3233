"""Put the samples of x on the sample grid of d: resample, align by time, and pad."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import soxr

from tapwise.io.channels import RangeReader, TimeAxis

RESAMPLER_MARGIN = 512  # exceeds the filter's half-length, in samples at the lower rate
MAX_RATIO_DENOMINATOR = 200_000  # exact for integer rates up to this; others are rounded


class Overlap(NamedTuple):
    """A range of samples that x and d both have."""

    d_start: int
    x_start: int
    length: int


def find_overlaps(
    x_axis: TimeAxis, x_length: int, d_axis: TimeAxis, d_length: int, rate: float
) -> list[Overlap]:
    """The ranges in which a run of x and a run of d cover the same times, to the nearest sample.

    Both signals have the sample `rate`. The result is empty if either's time restarts.
    """
    x_runs, d_runs = _list_runs(x_axis, x_length), _list_runs(d_axis, d_length)
    if any(np.any(np.diff(axis.run_times) <= 0) for axis in (x_axis, d_axis)):
        return []
    overlaps = []
    for d_time, d_start, d_count in d_runs:
        first = max(bisect_right(x_axis.run_times, d_time) - 1, 0)
        last = bisect_right(x_axis.run_times, d_time + d_count / rate)
        covered = 0  # samples of this run of d
        for x_time, x_start, x_count in x_runs[first:last]:
            shift = round((x_time - d_time) * rate)
            start, stop = max(shift, covered), min(shift + x_count, d_count)
            if start < stop:
                overlaps.append(Overlap(d_start + start, x_start + start - shift, stop - start))
                covered = stop
    return overlaps


def _list_runs(axis: TimeAxis, length: int) -> list[tuple[float, int, int]]:
    """The time, first index and sample count of each run."""
    starts = [0, *axis.gaps]
    return list(zip(axis.run_times, starts, np.diff([*starts, length]).tolist(), strict=True))


def make_splicing_reader(fetch: RangeReader, ranges: Sequence[tuple[int, int, int]]) -> RangeReader:
    """A reader that has ``fetch(source, source + length)`` at `target`, and zeros elsewhere.

    `ranges` lists (target, source, length) by ascending target.
    """
    targets = [target for target, _, _ in ranges]

    def read_range(start: int, stop: int) -> NDArray[Any]:
        empty = fetch(0, 0)
        block = np.zeros((len(empty), stop - start), empty.dtype)
        nearby = ranges[max(bisect_right(targets, start) - 1, 0) : bisect_right(targets, stop)]
        for target, source, length in nearby:
            first, last = max(start, target), min(stop, target + length)
            if first < last:
                shift = source - target
                block[:, first - start : last - start] = fetch(first + shift, last + shift)
        return block

    return read_range


def make_padded_reader(fetch: RangeReader, length: int) -> RangeReader:
    """Extend `fetch` to any range, with zeros outside ``0:length``."""

    def read_range(start: int, stop: int) -> NDArray[Any]:
        first, last = min(max(start, 0), length), max(min(stop, length), 0)
        before = min(max(first - start, 0), stop - start)
        after = stop - start - before - (last - first)
        samples = fetch(first, last)
        return np.pad(samples, [(0, 0), (before, after)]) if before or after else samples

    return read_range


def make_resampling_reader(fetch: RangeReader, old_rate: float, new_rate: float) -> RangeReader:
    """Resample the zero-padded reader `fetch`. Each range is computed independently, so no state is
    kept and any read order works."""
    ratio = Fraction(old_rate / new_rate).limit_denominator(MAX_RATIO_DENOMINATOR)
    old_period, new_period = ratio.as_integer_ratio()
    margin = math.ceil(RESAMPLER_MARGIN * max(new_period / old_period, 1))

    def resample_rows(rows: NDArray[np.float64]) -> NDArray[np.float64]:
        return soxr.resample(rows.T, old_period, new_period, quality="VHQ").T

    def read_range(start: int, stop: int) -> NDArray[Any]:
        if start == stop:
            return fetch(0, 0)
        periods = (start - margin) // new_period  # the two sample grids coincide here
        source = fetch(periods * old_period, math.ceil((stop + margin) * ratio))
        resampled = (
            resample_rows(source.real) + 1j * resample_rows(source.imag)
            if np.iscomplexobj(source)
            else resample_rows(source)
        )
        return resampled[:, start - periods * new_period : stop - periods * new_period]

    return read_range
