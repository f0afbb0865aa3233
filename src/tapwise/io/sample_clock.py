"""Estimate the sampling period and the gaps of rounded, repeated or jittered timestamps."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CLOCK_ERROR = 0.02  # relative, between a device's nominal rate and a host's timestamps
MIN_GAP_PERIODS = 0.75  # a lost sample adds one period; rounding to half a period adds less
JITTER_THRESHOLD = 6  # median absolute deviations, which is 4 sigma of Gaussian jitter
SMOOTHING_STEPS = 16  # the mean over this many steps is nearly free of rounding
RECOVERY_STEPS = 256  # a late timestamp is followed by a punctual one within this many steps
MAX_GAP_FRACTION = 0.1  # of steps; with more, no filter fits in a run and sampling is irregular
LONG_GAP_PERIODS = 20  # a gap even in irregular sampling
MAX_SIGNIFICANT_DIGITS = 9  # that are tested for; float64 resolves a millionth of the last one


@dataclass(frozen=True, kw_only=True)
class SampleClock:
    """A uniform clock with gaps. Times are in the unit of the timestamps."""

    period: float
    tolerance: float  # relative uncertainty of `period`
    gaps: tuple[int, ...]  # the first row of each run but the first
    run_times: tuple[float, ...]  # the fitted time of the first row of each run
    has_jitter: bool = False  # the timestamps deviate from the clock by more than rounding
    is_irregular: bool = False  # they deviate by several periods


def estimate_sample_clock(
    rows: NDArray[Any], times: NDArray[Any], stated_period: float | None = None
) -> SampleClock:
    """Fit a clock to the mostly increasing `times` of `rows`, by least squares within runs.

    `stated_period` is the header's value. It is used to find gaps in jittered timestamps.
    """
    is_new = np.r_[True, times[1:] != times[:-1]]
    has_repeats, has_bias = not is_new.all(), False
    if has_repeats and is_new.sum() > 2:
        # A repeated timestamp is accurate only where it changes, which row 0 may not be.
        is_new[0] = is_new[1] or is_new.sum() == 3
        rows, times = rows[is_new], times[is_new]
        bias = _estimate_rounding_bias(rows, times)
        times, has_bias = times - bias, bool(bias.any())
    is_gap, has_jitter = _detect_gaps(rows, times, stated_period)
    starts = np.r_[0, np.flatnonzero(is_gap) + 1]
    counts = np.diff(starts, append=len(rows))

    def center(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        means = np.add.reduceat(values, starts) / counts
        return values - (np.repeat(means, counts) if len(means) > 1 else means), means

    centered_rows, mean_rows = center(rows)
    residual, mean_times = center(times - times[0])
    row_energy = float(centered_rows @ centered_rows)
    period = float(centered_rows @ residual) / row_energy if row_energy else 0.0
    if not period > 0:  # no run has two distinct times
        return SampleClock(
            period=float(np.ptp(times)), tolerance=1, gaps=(), run_times=(), is_irregular=True
        )
    residual -= period * centered_rows
    residual /= period
    deviation = math.sqrt(residual @ residual / len(rows))  # in periods
    tolerance = 4 * deviation / math.sqrt(row_energy) + 1e-7
    if has_bias:  # it is known to half a period, and its error does not average out
        tolerance += 0.5 / float(rows[-1] - rows[0])
    if has_jitter and stated_period:
        tolerance = max(tolerance, MAX_CLOCK_ERROR)
    first_rows = np.r_[0, rows[starts[1:]]]
    run_times = times[0] + mean_times + period * (first_rows - mean_rows)
    # Prefer the stated time where the fit only adds its rounding error.
    run_times = np.where(
        np.abs(run_times - times[starts]) < 1e-3 * period, times[starts], run_times
    )
    return SampleClock(
        period=period,
        tolerance=min(tolerance, MAX_CLOCK_ERROR),
        gaps=tuple(first_rows[1:].tolist()),
        run_times=tuple(run_times.tolist()),
        has_jitter=has_jitter,
        is_irregular=has_jitter and deviation > 1,
    )


def round_to_tolerance(number: float, tolerance: float) -> float:
    """Round `number` to the fewest digits within the relative `tolerance`.

    Two files of one rate then agree exactly, and neither is resampled.
    """
    roundings = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return next(r for r in roundings if math.isclose(r, number, rel_tol=tolerance))


def _estimate_rounding_bias(rows: NDArray[Any], times: NDArray[Any]) -> NDArray[Any]:
    """How much each of the distinct `times` leads its first row, if rounded to significant digits.

    A value first appears half a quantum early. The quantum grows tenfold at each power of ten,
    which would look like a gap. The bias is zero if all `times` have the same quantum.
    """
    magnitudes = np.maximum(np.abs(times), np.abs(times[times != 0]).min())
    decades = 10 ** np.floor(np.log10(magnitudes) + 1e-12)

    def are_multiples(quanta: NDArray[Any]) -> bool:
        return bool(np.abs(times / quanta - np.rint(times / quanta)).max() < 1e-6)

    candidates = (decades / 10**digits for digits in range(MAX_SIGNIFICANT_DIGITS))
    quanta = next(filter(are_multiples, candidates), None)
    if quanta is None or are_multiples(quanta.max()):
        return np.zeros_like(times)
    steps = np.abs(np.diff(times))
    period = np.median(steps / np.diff(rows))
    return np.maximum(np.minimum(quanta, np.r_[np.inf, steps]) - period, 0) / 2


def _detect_gaps(
    rows: NDArray[Any], times: NDArray[Any], stated_period: float | None
) -> tuple[NDArray[np.bool_], bool]:
    """Which steps of `times` are gaps, and whether the other steps have jitter.

    A gap is a step backwards, or a lasting increase in ``times - rows * period``.
    """
    time_steps, row_steps = np.diff(times), np.diff(rows)
    periods = time_steps / row_steps
    mean_period = (times[-1] - times[0]) / (rows[-1] - rows[0])
    is_restart = time_steps < 0
    if mean_period / 2 < periods.min() <= periods.max() < mean_period * 1.5:
        return is_restart, False
    if not (periods > 0).any():
        return is_restart, True
    period = float(np.median(periods[periods > 0]))
    if np.isclose(periods, period, rtol=0.01, atol=0).mean() < 0.75:  # rounded or jittered
        period = _estimate_smoothed_period(rows, times, SMOOTHING_STEPS)
    if stated_period and not math.isclose(period, stated_period, rel_tol=MAX_CLOCK_ERROR):
        # Packets are timestamped on arrival: the steps are tiny, but right on average.
        long_period = _estimate_smoothed_period(rows, times, RECOVERY_STEPS)
        period = stated_period if math.isclose(long_period, stated_period, rel_tol=0.25) else period
    excess = time_steps - row_steps * period
    jitter = float(np.median(np.abs(excess)))
    is_gap = excess > np.maximum(
        (MIN_GAP_PERIODS + (row_steps > 1)) * period, JITTER_THRESHOLD * jitter
    )
    _clear_rounding_steps(is_gap, is_restart | (excess > 2 * period), rows, times)
    candidate_count = is_gap.sum()
    is_batched = jitter > period / 10 and excess[is_gap].sum() > time_steps[~is_gap].sum()
    is_random = jitter > period / 2 and period != stated_period and row_steps.max() == 1
    is_frequent = candidate_count > MAX_GAP_FRACTION * len(is_gap)
    if candidate_count > 3 and (is_batched or is_random or is_frequent):
        long_step = np.median(time_steps[is_gap]) if is_batched else period
        return is_restart | (excess > LONG_GAP_PERIODS * long_step), True
    offsets = np.r_[0, np.cumsum(np.where(is_restart, 0, excess))]
    for step in np.flatnonzero(is_gap):
        # Latency only delays a timestamp, so the smallest offset nearby is the true one. Without
        # jitter, a longer search would only accumulate the error of `period`.
        count = RECOVERY_STEPS if period == stated_period else SMOOTHING_STEPS
        before = offsets[max(step + 1 - count, 0) : step + 1].min()
        is_gap[step] = offsets[step + 1 : step + 1 + count].min() - before > period / 2
    return is_gap | is_restart, bool(jitter > period / 2 or is_gap.sum() < candidate_count)


def _estimate_smoothed_period(rows: NDArray[Any], times: NDArray[Any], step_count: int) -> float:
    """The median, over all windows of up to `step_count` steps, of the mean period."""
    span = max(min(step_count, len(rows) // 4), 1)
    return float(np.median(np.abs(times[span:] - times[:-span]) / (rows[span:] - rows[:-span])))


def _clear_rounding_steps(
    is_gap: NDArray[np.bool_],
    is_boundary: NDArray[np.bool_],
    rows: NDArray[Any],
    times: NDArray[Any],
) -> None:
    """Clear `is_gap` between boundaries wherever the times stay within one period of a line.

    Timestamps rounded to about one period make a double step at regular intervals. Lost samples
    also make double steps, but at random, so that the times drift away from any line.
    """
    for start, stop in pairwise([0, *(np.flatnonzero(is_boundary) + 1), len(times)]):
        if is_gap[start : stop - 1].sum() > 2:
            indices, elapsed = rows[start:stop] - rows[start], times[start:stop] - times[start]
            period = np.polyfit(indices, elapsed, 1)[0]
            if np.ptp(elapsed - period * indices) < 1.1 * period:
                is_gap[start : stop - 1] = False
