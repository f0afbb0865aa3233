"""Distinguish time and index columns from signals, and derive each signal's time axis."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.io.channels import Channel, RangeReader, TimeAxis, make_array_reader
from tapwise.io.sample_clock import MAX_CLOCK_ERROR, estimate_sample_clock, round_to_tolerance

SCREENING_SAMPLES = 4096  # tested before a whole channel is read
MIN_RAMP_SAMPLES = 4
RAMP_TOLERANCE = 0.01  # largest deviation from a line, as a fraction of the range
MAX_REVERSED_STEP_FRACTION = 0.2  # in a column named as time
MIN_COUNTER_STEP_FRACTION = 0.9  # of equal steps, in a sample counter
SERIAL_DATE_RANGE = 30_000, 60_000  # spreadsheet day numbers of 1982 to 2064
POSIX_TIME_RANGE = 6e8, 4e9  # seconds of 1989 to 2096
LOGGING_INTERVALS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200  # seconds
SECONDS_PER_DAY = 86400
SECONDS_PER_UNIT = frozendict(
    (unit, seconds)
    for seconds, units in {
        1e-12: "ps",
        1e-9: "ns nsec nanoseconds",
        1e-6: "us µs μs usec micros microsec microseconds",
        1e-3: "ms msec millis millisec milliseconds",
        1: "s sec secs second seconds",
        60: "min minutes",
        3600: "h hr hours",
        SECONDS_PER_DAY: "days",
    }.items()
    for unit in units.split()
)

_TIME_NAME = re.compile(
    r"(time|zeit|temps|tiempo|date|datum)(stamps?|time|s)?\b|elapsed|seconds?$|x value$|tout$"
    r"|(unix|epoch|posix) ?time"
)
# T is temperature too.
_AMBIGUOUS_TIME_NAME = re.compile(r"(t|ts|secs?|[mµμun]?s|millis|micros|x axis|epoch)\b")
_INDEX_NAME = re.compile(r"(n|k|no|nr|id|idx|index|row|samples?|step|frame|sequence)\b")
_SCALED_UNIT = re.compile(r"(\d*\.?\d+) ?(\w+)")  # PhysioNet writes "0.004 sec" under an index


def split_time_columns(
    channels: Sequence[Channel], stated: TimeAxis | None = None
) -> tuple[tuple[Channel, ...], tuple[Channel, ...]]:
    """Partition `channels` into signals, each with its time axis, and time or index columns.

    `stated` holds what the file's header gives: a rate, a start time or segment boundaries.
    A single channel of numbers is always a signal. Signals stored newest first are reversed.
    """
    stated = stated or TimeAxis()
    milliseconds = {a.numbers: b for a, b in pairwise(channels) if _is_millisecond_field(b, a)}
    fields = {channel.numbers for channel in milliseconds.values()}
    flags = [
        c.numbers in fields or ((len(channels) > 1 or bool(c.fetch_text)) and _is_time_column(c))
        for c in channels
    ]
    columns = [channel for channel, is_time in zip(channels, flags, strict=True) if is_time]
    signals = [channel for channel, is_time in zip(channels, flags, strict=True) if not is_time]
    timed = [
        _analyze_time_column(_add_milliseconds(column, milliseconds.get(column.numbers)), stated)
        for column in _merge_date_and_time([c for c in columns if c.numbers not in fields])
    ]
    return tuple(_attach_time_axis(signal, timed, stated) for signal in signals), tuple(columns)


def has_time_or_index_name(channel: Channel) -> bool:
    patterns = _TIME_NAME, _AMBIGUOUS_TIME_NAME, _INDEX_NAME
    name = _normalize_name(channel)
    return bool(channel.fetch_text) or any(pattern.match(name) for pattern in patterns)


def _normalize_name(channel: Channel) -> str:
    """The lowercase words of the channel's name, without a struct or group prefix."""
    return _normalize_words(re.sub(r"^([\w(){} ]+[./](?=\w))+", "", channel.name))


def _normalize_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def _is_index(channel: Channel) -> bool:
    words = _normalize_name(channel), _normalize_words(channel.unit)
    return bool(_INDEX_NAME.match(words[0])) or words[1] == "sequence"


def _is_time_column(channel: Channel) -> bool:
    """Whether `channel` holds dates, is monotonic with a time-like name, or is a linear ramp."""
    if channel.is_complex or channel.length < 2:
        return False
    if channel.fetch_text:
        return True
    rows, values = _read_finite_values(channel, SCREENING_SAMPLES)
    steps = np.diff(values)
    if _TIME_NAME.match(_normalize_name(channel)):  # it may restart, or be newest first
        reversed_count = min((steps > 0).sum(), (steps < 0).sum())
        return bool(reversed_count <= MAX_REVERSED_STEP_FRACTION * len(steps))
    if _is_index(channel) and _find_counter_step(steps):
        return True
    is_unnamed_first = channel.numbers == (1,) and not channel.name
    if is_unnamed_first and _find_counter_step(steps) == 1 and _find_counter_modulus(values, 1):
        return True  # OpenBCI's packet counter
    if _normalize_name(channel).startswith("step"):  # not a counter, so a step input
        return False
    has_name = has_time_or_index_name(channel) or _normalize_words(channel.unit) in SECONDS_PER_UNIT
    may_descend = (has_name and not channel.name.startswith("T")) or is_unnamed_first

    def is_time(rows: NDArray[Any], values: NDArray[Any]) -> bool:
        if may_descend and _is_linear_ramp(rows, -values):
            return True
        return _is_increasing(values) if has_name else _is_linear_ramp(rows, values)

    return is_time(rows, values) and is_time(*_read_finite_values(channel, channel.length))


def _read_finite_values(channel: Channel, length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The indices and values of the finite samples among the first `length`."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = np.asarray(channel.fetch(0, min(length, channel.length)), float)
    rows = np.flatnonzero(np.abs(values) < 1e100)
    return rows, values if len(rows) == len(values) else values[rows]


def _is_increasing(values: NDArray[Any]) -> bool:
    return len(values) > 1 and bool(values[-1] > values[0] and (values[1:] >= values[:-1]).all())


def _is_linear_ramp(rows: NDArray[Any], values: NDArray[Any]) -> bool:
    if len(rows) < MIN_RAMP_SAMPLES or not _is_increasing(values):
        return False
    span = values[-1] - values[0]
    deviation = values - rows * (span / (rows[-1] - rows[0]))
    return bool(
        max(deviation.max() - deviation[0], deviation[0] - deviation.min()) <= RAMP_TOLERANCE * span
    )


def _find_counter_step(steps: NDArray[Any]) -> float:
    """The increment of a sample counter with these `steps`, or zero if it is not a counter."""
    if len(steps) < MIN_RAMP_SAMPLES:
        return 0.0
    step = float(np.median(steps[:SCREENING_SAMPLES]))
    return step if (steps == step).mean() >= MIN_COUNTER_STEP_FRACTION else 0.0


def _find_counter_modulus(values: NDArray[Any], step: float) -> float:
    """The power of two at which the counter `values` wraps around, or zero if there is none."""
    modulus = float(values.max() - values.min() + step)
    return modulus if modulus > 1 and math.log2(modulus).is_integer() else 0.0


def _is_millisecond_field(channel: Channel, timestamps: Channel) -> bool:
    """Whether `channel` holds the milliseconds of `timestamps`: their sum has even steps."""
    if not timestamps.fetch_text or channel.is_complex or channel.length != timestamps.length:
        return False
    if SECONDS_PER_UNIT.get(_normalize_name(channel)) != SECONDS_PER_UNIT["ms"]:
        return False
    seconds, values = (c.fetch(0, min(c.length, SCREENING_SAMPLES)) for c in (timestamps, channel))
    steps = np.diff(np.rint(1000 * seconds + values))
    return bool(values.max() < 1000 and _find_counter_step(steps))


def _add_milliseconds(column: Channel, milliseconds: Channel | None) -> Channel:
    if milliseconds is None:
        return column
    seconds = column.fetch(0, column.length) + milliseconds.fetch(0, column.length) / 1000
    axis = TimeAxis(timestamps=(*column.time_axis.timestamps, milliseconds))
    return replace(column, fetch=make_array_reader(seconds), time_axis=axis)


def _merge_date_and_time(columns: Sequence[Channel]) -> list[Channel]:
    """Sum a column of dates and one of times of day. Unwrap times of day that have no date."""
    merged, dates, times = [], [], []
    for column in columns:
        seconds = (
            _read_finite_values(column, column.length)[1] if column.fetch_text else np.empty(0)
        )
        if len(seconds) and 0 <= np.min(seconds) <= np.max(seconds) < SECONDS_PER_DAY:
            times.append(column)
        elif len(seconds) and not np.any(np.mod(seconds, SECONDS_PER_DAY)):
            dates.append(column)
        else:
            merged.append(replace(column, time_axis=TimeAxis(timestamps=(column,))))
    for column in times:
        values = np.array(column.fetch(0, column.length))
        sources = [column]
        if dates and dates[0].length == column.length:
            sources.insert(0, dates.pop(0))
            values += sources[0].fetch(0, column.length)
        else:
            is_finite = np.isfinite(values)
            values[is_finite] = np.unwrap(values[is_finite], period=SECONDS_PER_DAY)
        axis = TimeAxis(timestamps=tuple(sources))
        merged.append(replace(column, fetch=make_array_reader(values), time_axis=axis))
    merged += [replace(column, time_axis=TimeAxis(timestamps=(column,))) for column in dates]
    return sorted(merged, key=lambda column: column.numbers)


@dataclass(frozen=True)
class _TimeColumn:
    channel: Channel
    axis: TimeAxis
    is_descending: bool = False
    is_counter: bool = False
    has_jitter: bool = False
    distinct_count: int = 0  # of consecutive values; measures the resolution


def _analyze_time_column(column: Channel, stated: TimeAxis) -> _TimeColumn:
    """Estimate the rate, gaps and run times of `column`, and reconcile them with `stated`."""
    rows, values = _read_finite_values(column, column.length)
    steps = np.diff(values)
    rising_count, falling_count = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    timestamps = column.time_axis.timestamps
    if not rising_count and not falling_count:
        return _TimeColumn(column, replace(stated, timestamps=timestamps))
    if min(rising_count, falling_count) > MAX_REVERSED_STEP_FRACTION * len(steps):
        note = f"{column.name!r} is not in order; the rows are taken as they stand"
        return _TimeColumn(column, replace(stated, timestamps=timestamps, notes=(note,)))
    is_descending = bool(falling_count > rising_count)
    if is_descending:
        rows, values, steps = column.length - 1 - rows[::-1], values[::-1], -steps[::-1]
        timestamps = tuple(map(_reverse_channel, timestamps))
    unit = _infer_time_unit(column, values)
    if not unit and (_is_index(column) or not has_time_or_index_name(column)):
        axis = _analyze_counter(rows, values, steps, stated)
        return _TimeColumn(column, axis, is_descending, is_counter=True)
    stated_period = 1 / (stated.rate * unit) if stated.rate and unit else None
    clock = estimate_sample_clock(rows, values, stated_period)
    axis = TimeAxis(rate=stated.rate, gaps=clock.gaps, timestamps=timestamps)
    if clock.is_irregular:
        axis = replace(
            axis, notes=("its times are irregular; the rows are taken as evenly spaced",)
        )
    if unit:
        rate = round_to_tolerance(1 / (clock.period * unit), clock.tolerance)
        axis = _reconcile_rate(axis, rate, clock.tolerance, column)
        if axis.rate and math.isclose(axis.rate, rate, rel_tol=MAX_CLOCK_ERROR):
            axis = replace(axis, run_times=tuple(time * unit for time in clock.run_times))
    return _TimeColumn(
        column, axis, is_descending, False, clock.has_jitter, int(rising_count + falling_count)
    )


def _reconcile_rate(axis: TimeAxis, rate: float, tolerance: float, column: Channel) -> TimeAxis:
    """Choose between the header's rate, in `axis`, and the time column's `rate`.

    The header is kept if the two agree within `tolerance`, or if a column with no stated unit is
    in milliseconds or a smaller SI unit. Otherwise the rows were decimated on export, or the
    header was rounded or is a default (LabVIEW's ``Delta_X`` of 1), and the column is used.
    """
    if axis.rate:
        ratio = axis.rate / rate
        exponent = 0 if _read_stated_unit(column) else max(round(math.log(ratio, 1000)), 0)
        prefix = 1000.0**exponent
        if math.isclose(ratio, prefix, rel_tol=max(tolerance, 1e-6)):
            return axis
        if not math.isclose(ratio, 1, rel_tol=MAX_CLOCK_ERROR):
            note = f"its header gives {axis.rate:.7g} Hz, but its times give {rate:.7g} Hz"
            axis = replace(axis, notes=(*axis.notes, note))
    return replace(axis, rate=rate, rate_column=column)


def _analyze_counter(
    rows: NDArray[Any], values: NDArray[Any], steps: NDArray[Any], stated: TimeAxis
) -> TimeAxis:
    """The `stated` axis, with a gap wherever the sample counter `values` skips."""
    step = _find_counter_step(steps)
    if not step:
        return stated
    skipped = steps - step * np.diff(rows)
    if modulus := _find_counter_modulus(values, step):
        skipped %= modulus
    starts = np.flatnonzero(skipped) + 1
    run_times: tuple[float, ...] = ()
    if stated.rate and stated.run_times and step == 1:
        run_times = tuple((stated.run_times[0] + values[np.r_[0, starts]] / stated.rate).tolist())
    return TimeAxis(rate=stated.rate, gaps=tuple(rows[starts].tolist()), run_times=run_times)


def _read_stated_unit(channel: Channel) -> float:
    """Seconds per unit of `channel`, according to its cells, name or unit; zero if not stated."""
    if channel.fetch_text:
        return 1.0
    words = f"{_normalize_name(channel)} {_normalize_words(channel.unit)}".split()
    seconds = next((SECONDS_PER_UNIT[w] for w in reversed(words) if w in SECONDS_PER_UNIT), 0.0)
    scaled = _SCALED_UNIT.fullmatch(channel.unit)
    return float(scaled[1]) * SECONDS_PER_UNIT.get(scaled[2], seconds) if scaled else seconds


def _infer_time_unit(channel: Channel, values: NDArray[Any]) -> float:
    """Seconds per unit of `values`; zero if unknown, as for an index."""
    if stated_unit := _read_stated_unit(channel):
        return stated_unit
    name = _normalize_name(channel)
    if _is_index(channel):
        return 0.0
    for unit in 1, 1e-3, 1e-6, 1e-9:
        is_posix = POSIX_TIME_RANGE[0] < values[0] * unit < POSIX_TIME_RANGE[1]
        if is_posix and (unit < 1 or re.search("time|epoch", name)):
            return unit
    if re.search(r"[(\[]", channel.name.rpartition(").")[2]):  # a unit other than time
        return 0.0
    if SERIAL_DATE_RANGE[0] < values[0] < SERIAL_DATE_RANGE[1]:
        # Seconds since midnight have the same range, but not a logger's interval in days as a step.
        interval = np.median(np.diff(values[:SCREENING_SAMPLES])) * SECONDS_PER_DAY
        if re.search("dat[eu]|stamp", name) or np.isclose(interval, LOGGING_INTERVALS, 1e-3).any():
            return SECONDS_PER_DAY
    is_integer = all((part == part.round()).all() for part in (values[:SCREENING_SAMPLES], values))
    return 0.0 if is_integer else 1.0


def _attach_time_axis(signal: Channel, timed: Sequence[_TimeColumn], stated: TimeAxis) -> Channel:
    """Give `signal` the axis of its time column among `timed`, or else the `stated` one."""
    if not timed:
        return signal if signal.time_axis.rate else replace(signal, time_axis=stated)
    timed = [each for each in timed if each.channel.length == signal.length] or timed
    primary = _select_time_column(signal, timed)
    axis = primary.axis
    if primary.has_jitter and (counter := next((each for each in timed if each.is_counter), None)):
        # Arrival times are too noisy to show lost samples; the device's counter shows them.
        axis = replace(axis, gaps=counter.axis.gaps, run_times=axis.run_times[:1], notes=())
    if primary.is_counter:
        axis = replace(axis, gaps=tuple(sorted({*axis.gaps, *stated.gaps})))
    if len(axis.run_times) != len(axis.gaps) + 1:
        axis = replace(axis, run_times=())
    if signal.length > primary.channel.length:
        axis = replace(axis, timestamps=())
    if not primary.is_descending:
        return replace(signal, time_axis=axis)
    if signal.length != primary.channel.length:
        message = (
            f"{signal.name or signal.numbers[0]} has {signal.length} samples but its descending"
            f" time column has {primary.channel.length}; sort the rows from oldest to newest"
        )
        return replace(signal, error_message=message)
    notes = (*axis.notes, "its rows are newest first, and were read in reverse")
    return replace(_reverse_channel(signal), time_axis=replace(axis, notes=notes))


def _select_time_column(signal: Channel, timed: Sequence[_TimeColumn]) -> _TimeColumn:
    """The most informative of `timed`. If its name recurs, the instance nearest to `signal`."""

    def strip_digits(each: _TimeColumn) -> str:
        return re.sub(r"[\d ]", "", _normalize_name(each.channel))

    best = max(
        timed,
        key=lambda each: (
            bool(each.axis.run_times),
            not each.is_counter,
            has_time_or_index_name(each.channel),
            each.distinct_count,
        ),
    )
    if not has_time_or_index_name(best.channel):
        return best
    return max(
        (each for each in timed if strip_digits(each) == strip_digits(best)),
        key=lambda each: (
            signal.name.startswith(re.sub(r"[^./]*$", "", each.channel.name)),
            each.channel.numbers[0] if each.channel.numbers < signal.numbers else 0,
        ),
    )


def _reverse_channel(channel: Channel) -> Channel:
    def reverse(fetch: RangeReader) -> RangeReader:
        return lambda start, stop: fetch(channel.length - stop, channel.length - start)[::-1]

    fetch_text = channel.fetch_text and reverse(channel.fetch_text)
    return replace(channel, fetch=reverse(channel.fetch), fetch_text=fetch_text)
