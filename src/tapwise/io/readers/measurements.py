"""Parquet, TDMS and EDF files, each read through its library, which is an optional dependency."""

import re
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import edfio
lazy import nptdms
lazy import pyarrow
lazy from pyarrow import parquet

from tapwise.io.channels import (
    TRUNCATION_NOTE,
    Channel,
    SignalFile,
    TimeAxis,
    check_channel_count,
    check_loaded_size,
)
from tapwise.io.decoding import require_extra, translate_decode_errors
from tapwise.io.options import ReadOptions
from tapwise.io.readers.arrays import describe_skipped, iter_channels, wrap_array
from tapwise.io.readers.tables import build_timestamp_channel
from tapwise.io.readers.timestamps import is_timestamp
from tapwise.io.sample_clock import round_to_tolerance
from tapwise.io.time_axis import split_time_columns


def read_parquet(path: Path, options: ReadOptions) -> SignalFile:
    """Read the numeric and time columns of a Parquet file. Nulls become NaN."""
    require_extra(path, "pyarrow", "parquet")
    with translate_decode_errors(path, "Parquet"), parquet.ParquetFile(path) as file:
        check_channel_count(path, file.metadata.num_columns)
        check_loaded_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
        channels: list[Channel] = []
        skipped = {}
        for number, (name, column) in enumerate(
            zip(table.column_names, table.columns, strict=True), 1
        ):
            name = re.sub(r"^__index_level_\d+__$", "index", name)  # pandas' unnamed index
            if pyarrow.types.is_decimal(column.type):
                column = column.cast("float64")
            values = column.to_numpy()
            if len(values) and values.dtype.kind in "biufmM":
                channels += iter_channels(name, wrap_array(values), number)
            elif len(values) and is_timestamp(str(values[0])):
                channels += filter(
                    None, [build_timestamp_channel(number, name, list(map(str, values)))]
                )
            else:
                skipped[name] = "not numbers"
    signals, time_columns = split_time_columns(channels)
    notes = (*describe_skipped(skipped), *(note for c in time_columns for note in c.notes))
    return SignalFile(path=path, signals=signals, time_columns=time_columns, notes=notes)


def read_tdms(path: Path, options: ReadOptions) -> SignalFile:
    """Read the scaled channels of a TDMS file, each with the rate of its waveform properties."""
    require_extra(path, "nptdms", "tdms")
    check_loaded_size(path, path.stat().st_size)
    signals: list[Channel] = []
    time_columns: list[Channel] = []
    skipped = {}
    with translate_decode_errors(path, "TDMS"):
        file = nptdms.TdmsFile.read(path)
        groups = [group for group in file.groups() if any(map(len, group.channels()))]
        check_channel_count(path, sum(len(group.channels()) for group in groups))
        number = 0
        for group in groups:
            channels = []
            for source in group.channels():
                number += 1
                name = f"{group.name}/{source.name}" if len(groups) > 1 else source.name
                if not len(source) or source.dtype.kind not in "biufcM":
                    skipped[name] = "not numbers" if len(source) else "empty"
                    continue
                (channel,) = iter_channels(name, wrap_array(source[:]), number)
                channels.append(replace(channel, time_axis=_read_waveform_axis(source.properties)))
            # A waveform is a signal even if it is a ramp.
            timed, columns = split_time_columns([c for c in channels if not c.time_axis.rate])
            signals += sorted(
                [*timed, *(c for c in channels if c.time_axis.rate)], key=lambda c: c.numbers
            )
            time_columns += columns
    is_truncated = file.file_status.incomplete_final_segment
    return SignalFile(
        path=path,
        signals=tuple(signals),
        time_columns=tuple(time_columns),
        channel_noun="channel",
        notes=describe_skipped(skipped) + (TRUNCATION_NOTE,) * is_truncated,
    )


def _read_waveform_axis(properties: dict[str, Any]) -> TimeAxis:
    """The rate and start time that a TDMS channel's `properties` state, if it is a waveform."""
    period = properties.get("wf_increment")
    if not isinstance(period, int | float) or not 1e-15 < period < 1e12:
        return TimeAxis()
    start = float(properties.get("wf_start_offset", 0))
    if isinstance(timestamp := properties.get("wf_start_time"), np.datetime64):
        # LabVIEW writes its epoch, 1904, for a waveform with relative times.
        start += max(float((timestamp - np.datetime64(0, "s")) / np.timedelta64(1, "s")), 0)
    return TimeAxis(rate=round_to_tolerance(1 / period, 1e-12), run_times=(start,))


def read_edf(path: Path, options: ReadOptions) -> SignalFile:
    """Read the signals of an EDF, EDF+ or BDF file in physical units, each at its own rate."""
    require_extra(path, "edfio", "edf")
    with (
        translate_decode_errors(path, "EDF"),
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
    ):
        if path.suffix.lower() == ".bdf":
            check_loaded_size(path, path.stat().st_size)
            recording: Any = edfio.read_bdf(path, header_encoding="latin-1")
        else:
            recording = edfio.read_edf(path, header_encoding="latin-1")
        check_channel_count(path, len(recording.signals))
        records, onsets = _find_edf_runs(recording)
        signals = tuple(
            Channel(
                numbers=(number,),
                name=signal.label,
                unit=signal.physical_dimension,
                length=signal.samples_per_data_record * recording.num_data_records,
                fetch=partial(_read_edf_range, path, signal),
                time_axis=TimeAxis(
                    rate=signal.sampling_frequency,
                    gaps=tuple(record * signal.samples_per_data_record for record in records[1:]),
                    run_times=onsets,
                ),
            )
            for number, signal in enumerate(recording.signals, 1)
        )
    return SignalFile(
        path=path,
        signals=signals,
        channel_noun="channel",
        is_multichannel_signal=True,
        notes=tuple(str(w.message) for w in caught_warnings if w.category is UserWarning),
    )


def _find_edf_runs(recording: Any) -> tuple[list[int], tuple[float, ...]]:
    """The first data record and the onset of each run, in a discontinuous EDF+ `recording`."""
    if not recording.reserved.endswith("+D") or recording.is_continuous:
        return [0], ()
    # edfio has no public accessor for the onset, with which each record's annotations begin.
    annotations = recording._timekeeping_signal.digital.reshape(recording.num_data_records, -1)
    onsets = np.array([float(record.tobytes().partition(b"\x14")[0]) for record in annotations])
    is_gap = ~np.isclose(np.diff(onsets), recording.data_record_duration, rtol=1e-6)
    records = [0, *(np.flatnonzero(is_gap) + 1).tolist()]
    return records, tuple(onsets[records].tolist())


def _read_edf_range(path: Path, signal: Any, start: int, stop: int) -> NDArray[Any]:
    rate = signal.sampling_frequency
    with translate_decode_errors(path, "EDF"):
        return signal.get_data_slice(start / rate, stop / rate)
