"""Read signals from files: `tw.read_signal`, and the reader behind every command."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tapwise import limits
from tapwise.errors import DataError
from tapwise.io.alignment import (
    find_overlaps,
    make_padded_reader,
    make_resampling_reader,
    make_splicing_reader,
)
from tapwise.io.channels import RangeReader, SignalFile, TimeAxis
from tapwise.io.options import ReadOptions
from tapwise.io.readers import open_signal_file
from tapwise.io.selection import Channels, select_all_channels, select_channels, select_pair
from tapwise.validation import require_finite

RATE_TOLERANCE = 1e-6  # relative; closer rates differ only by rounding
_SI_PREFIXES = (("G", 1e9), ("M", 1e6), ("k", 1e3))


@dataclass(frozen=True, kw_only=True, eq=False)
class FileSignal:
    """The samples of a file, shaped (samples,) or (channels, samples), and read on demand.

    Tasks read it block by block. ``signal[..., a:b]`` reads a range, and ``np.asarray(signal)``
    reads everything.
    """

    description: str  # the file, channels, length and rate
    names: tuple[str, ...] = field(repr=False)  # of each channel; empty if the file has none
    length: int = field(repr=False)
    dtype: np.dtype[Any] = field(repr=False)
    rate: float | None = field(repr=False)  # the ``rate`` option, or else the file's
    notes: tuple[str, ...]  # skipped, filled or modified data
    files: tuple[Path, ...] = field(repr=False)
    fetch: RangeReader = field(repr=False)  # (channels, samples); zeros outside the recording
    time_axis: TimeAxis = field(repr=False)  # as the file states it
    sigmf_metadata: Mapping[str, Any] | None = field(repr=False)

    @property
    def channels(self) -> int:
        return len(self.names)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,) if self.channels == 1 else (self.channels, self.length)

    @property
    def gaps(self) -> tuple[int, ...]:
        """The sample indices at which a new contiguous run starts."""
        return tuple(gap for gap in self.time_axis.gaps if 0 < gap < self.length)

    @property
    def start_time(self) -> float:
        """Seconds at the first sample; zero if the file has no times."""
        return self.time_axis.run_times[0] if self.time_axis.run_times else 0.0

    def require_rate(self) -> float:
        if self.rate is None:
            raise DataError(f"{self.files[0]} does not state its sample rate; give it with --rate")
        return self.rate

    def __getitem__(self, index: Any) -> NDArray[Any]:
        if self.channels == 1 and isinstance(index, slice):
            index = ..., index
        match index:
            case tuple((first, slice(step=None) as samples)) if first is ...:
                start, stop, _ = samples.indices(self.length)
                block = self.fetch(start, max(start, stop))
                return block[0] if self.channels == 1 else block
        return self[..., :][index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self.files[0]} is read into a new array; do not pass copy=False")
        return np.asarray(self[..., :], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[..., :])


def read_signal(
    path: str | os.PathLike[str],
    column: str | int | None = None,
    options: ReadOptions | None = None,
    **settings: Any,
) -> FileSignal:
    """Open a file of any supported format, as the commands do.

    Parameters
    ----------
    path
        The file. Its extension selects the format.
    column
        The channels to read, written as for ``--d``: a name, a position from 1, ``"2,4"``,
        ``"7-9"`` or ``"1+2j"``. By default, every channel that is not a time or an index.
    options, **settings
        The commands' read options, as an object or by name: ``rate``, ``decimal``, ``fill``,
        ``skip``, ``sheet``, ``raw`` and ``encoding``.
    """
    options = replace(options or ReadOptions(), **settings)
    signal_file = open_signal_file(Path(path), options)
    if column is None:
        return _build_signal(signal_file, select_all_channels(signal_file), options.rate)
    return _build_signal(signal_file, select_channels(signal_file, str(column), "d"), options.rate)


def read_pair(
    first: Path,
    second: Path | None = None,
    *,
    x: str | None = None,
    d: str | None = None,
    options: ReadOptions | None = None,
    keep_d_whole: bool = False,
) -> tuple[FileSignal, FileSignal]:
    """Read x and d from one file or two, on the sample grid of d. `x` and `d` select channels.

    x is resampled, aligned by time if both have times, and truncated or zero-padded to the length
    of d. Samples of d at times before or between those of x are dropped, unless `keep_d_whole`.
    """
    options = options or ReadOptions()
    x_file = d_file = open_signal_file(first, options)
    if second is None or second.samefile(first):
        inputs, outputs = select_pair(x_file, x, d)
    else:
        d_file = open_signal_file(second, options)
        inputs, outputs = select_channels(x_file, x, "x"), select_channels(d_file, d, "d")
    x_axis, d_axis = inputs[0].time_axis, outputs[0].time_axis
    # The option gives the rate of d. An audio file recorded at another rate is still resampled.
    keeps_own_rate = x_axis.is_hardware_rate and x_axis.rate != d_axis.rate
    desired = _build_signal(d_file, outputs, options.rate)
    reference = _build_signal(x_file, inputs, None if keeps_own_rate else options.rate)
    reference = _resample_signal(reference, desired.rate)
    desired = replace(desired, rate=reference.rate)
    reference, desired = _align_signals(reference, desired, keep_d_whole)
    reference = _resize_reference(reference, desired.length)
    gaps = tuple(sorted({*reference.gaps, *desired.gaps}))
    if gaps != desired.gaps:
        axis = replace(desired.time_axis, gaps=gaps, run_times=())
        desired = replace(desired, time_axis=axis)
    return replace(reference, time_axis=TimeAxis(rate=reference.rate, gaps=gaps)), desired


def _build_signal(signal_file: SignalFile, channels: Channels, rate: float | None) -> FileSignal:
    """Combine `channels` into one signal, with its description and notes. `rate` overrides."""
    for channel in channels:
        if channel.error_message:
            raise DataError(channel.error_message)
    axis = _merge_time_axes(signal_file, channels)
    length = max(channel.length for channel in channels)
    dtype = np.dtype(complex if any(channel.is_complex for channel in channels) else float)
    notes = [*signal_file.notes, *axis.notes, *(note for c in channels for note in c.notes)]
    if any(channel.length < length for channel in channels):
        notes.append("its shorter columns were lengthened with zeros")
    if axis.gaps:
        notes.append(f"it has {len(axis.gaps)} gap(s), the first before sample {axis.gaps[0]}")
    description = f"{signal_file.path}"
    if len(signal_file.signals) + len(signal_file.time_columns) > 1:
        description += f", {signal_file.describe_channels(*channels)}"
    description += f": {length:,} {'complex ' * (dtype.kind == 'c')}samples"
    if effective_rate := rate or axis.rate:
        description += f" at {_format_frequency(effective_rate)}"
    if axis.rate_column and not rate:
        description += f", by {signal_file.describe_channels(axis.rate_column)}"
    return FileSignal(
        description=description,
        names=tuple(channel.name for channel in channels),
        length=length,
        dtype=dtype,
        rate=effective_rate,
        notes=tuple(f"{signal_file.path}: {note}" for note in dict.fromkeys(notes)),
        files=(signal_file.path, *signal_file.companion_files),
        fetch=make_padded_reader(partial(_read_channels, signal_file, channels, dtype), length),
        time_axis=axis,
        sigmf_metadata=channels[0].sigmf_metadata,
    )


def _merge_time_axes(signal_file: SignalFile, channels: Channels) -> TimeAxis:
    """The time axis of `channels` as one signal, with the gaps of all. Their rates must agree."""
    longest = max(channels, key=lambda channel: channel.length)
    axis = longest.time_axis
    for channel in channels:
        other = channel.time_axis
        if not _is_same_rate(axis.rate, other.rate):
            raise DataError(
                f"{signal_file.path}: {signal_file.describe_channels(longest, channel)} have"
                " different sample rates; select channels of one rate with --x or --d"
            )
        if other.gaps != axis.gaps:
            axis = replace(axis, gaps=tuple(sorted({*axis.gaps, *other.gaps})), run_times=())
    return axis


def _is_same_rate(first: float | None, second: float | None) -> bool:
    """Whether two rates are equal. An unknown rate is assumed to equal the other."""
    return first is None or second is None or math.isclose(first, second, rel_tol=RATE_TOLERANCE)


def _format_frequency(rate: float) -> str:
    prefix, scale = next((each for each in _SI_PREFIXES if rate >= each[1]), ("", 1))
    return f"{rate / scale:.7g} {prefix}Hz"


def _read_channels(
    signal_file: SignalFile, channels: Channels, dtype: np.dtype[Any], start: int, stop: int
) -> NDArray[Any]:
    """Samples `start:stop` of `channels` as (channels, samples), checked to be finite."""
    block = np.zeros((len(channels), stop - start), dtype)
    for row, channel in zip(block, channels, strict=True):
        if start < (last := min(stop, channel.length)):
            with np.errstate(all="ignore"):  # require_finite reports invalid values
                row[: last - start] = channel.fetch(start, last)
            require_finite(
                f"{signal_file.path}, {signal_file.describe_channels(channel)},", row, start
            )
    return block


def _resample_signal(signal: FileSignal, rate: float | None) -> FileSignal:
    """Resample `signal` to `rate`. If either rate is unknown, it is assumed to be the other."""
    if signal.rate is None or rate is None or _is_same_rate(signal.rate, rate):
        return replace(signal, rate=rate or signal.rate)
    change = f"from {_format_frequency(signal.rate)} to {_format_frequency(rate)}"
    ratio = rate / signal.rate
    if max(ratio, 1 / ratio) > limits.MAX_RESAMPLING_RATIO:
        raise DataError(
            f"{signal.files[0]} cannot be resampled {change}, over {limits.MAX_RESAMPLING_RATIO}"
            " times; if a time column is in other units, give the true rate with --rate"
        )
    gaps = tuple(round(gap * ratio) for gap in signal.time_axis.gaps)
    return replace(
        signal,
        fetch=make_resampling_reader(signal.fetch, signal.rate, rate),
        length=max(round(signal.length * ratio), 1),
        rate=rate,
        time_axis=replace(signal.time_axis, rate=rate, gaps=gaps),
        notes=(*signal.notes, f"{signal.files[0]} was resampled {change}"),
    )


def _align_signals(
    x: FileSignal, d: FileSignal, keep_d_whole: bool
) -> tuple[FileSignal, FileSignal]:
    """Shift each run of `x` to the samples of `d` with the same times, if both have times."""
    x_axis, d_axis = _infer_run_times(x, d), _infer_run_times(d, x)
    rate = d_axis.rate or x_axis.rate
    if not (rate and x_axis.run_times and d_axis.run_times and _is_same_rate(x_axis.rate, rate)):
        return x, d
    if (x_axis.run_times, x_axis.gaps) == (d_axis.run_times, d_axis.gaps):
        return x, d
    overlaps = find_overlaps(x_axis, x.length, d_axis, d.length, rate)
    if not overlaps:
        note = "the times of x and d do not match, so their first samples are taken as simultaneous"
        return replace(x, notes=(*x.notes, note)), d
    if all(each.d_start == each.x_start for each in overlaps) and x.gaps == d.gaps:
        return x, d
    shared_count = sum(each.length for each in overlaps)
    note = f"x and d were aligned by their times, and share {shared_count:,} samples"
    if not keep_d_whole:  # the tail of d stays, as it holds the decay of the response
        lengths = [*(each.length for each in overlaps[:-1]), d.length - overlaps[-1].d_start]
        starts = [0, *accumulate(lengths)]
        ranges = list(zip(starts, (each.d_start for each in overlaps), lengths, strict=False))
        tail_gaps = (gap - ranges[-1][1] + starts[-2] for gap in d.gaps if gap > ranges[-1][1])
        axis = TimeAxis(rate=rate, gaps=(*starts[1:-1], *tail_gaps))
        d = replace(
            d, fetch=make_splicing_reader(d.fetch, ranges), length=starts[-1], time_axis=axis
        )
        overlaps = [o._replace(d_start=start) for o, start in zip(overlaps, starts, strict=False)]
    edges = {each.d_start for each in overlaps} | {o.d_start + o.length for o in overlaps[:-1]}
    aligned = replace(
        x,
        fetch=make_splicing_reader(x.fetch, overlaps),
        length=d.length,
        time_axis=TimeAxis(rate=rate, gaps=tuple(sorted(edges))),
        notes=(*x.notes, note),
    )
    return aligned, d


def _infer_run_times(signal: FileSignal, other: FileSignal) -> TimeAxis:
    """The axis of `signal`, starting with `other` if it has no times but spans the other's gaps."""
    axis, other_axis = signal.time_axis, other.time_axis
    if axis.run_times or axis.gaps or len(other_axis.run_times) < 2 or not other_axis.rate:
        return axis
    elapsed = (other_axis.run_times[-1] - other_axis.run_times[0]) * other_axis.rate
    span = elapsed + other.length - other_axis.gaps[-1]
    if abs(signal.length - span) < abs(signal.length - other.length):
        return replace(axis, run_times=other_axis.run_times[:1])
    return axis


def _resize_reference(x: FileSignal, length: int) -> FileSignal:
    """Truncate or zero-pad `x` to `length`, with a note."""
    if x.length == length:
        return x
    change = "cut" if x.length > length else "lengthened with zeros"
    note = f"the lengths differ, so x was {change} from {x.length:,} to {length:,} samples"
    return replace(x, length=length, notes=(*x.notes, note))
