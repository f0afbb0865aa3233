"""Write a signal block by block, in the format that its file's extension names.

No sample is ever clipped: formats that can hold floats get them, and the others refuse.
"""

import csv
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import soundfile

from tapwise.dsp.source import Sink
from tapwise.errors import DataError, ParameterError
from tapwise.io.channels import Channel
lazy from tapwise.io.readers.timestamps import is_timestamp
lazy from tapwise.io.signals import FileSignal

MAX_WAV_BYTES = 2**32 - 2**16  # bytes of samples; RF64 takes over from here
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SYSTEM_ERROR = 2  # libsndfile's code for any failure of the operating system
_SIGMF_SUFFIXES = (".sigmf-data", ".sigmf-meta")
SIGMF_VERSION = "1.2.2"
# These describe the bytes or the identity of the input's dataset, and are false of the output.
_SIGMF_DATASET_KEYS = frozenset(
    f"core:{name}"
    for name in (
        "sha512",
        "dataset",
        "metadata_only",
        "trailing_bytes",
        "header_bytes",
        "data_doi",
        "meta_doi",
        "collection",
    )
)


@dataclass(frozen=True, kw_only=True)
class SignalHeader:
    """The properties of a signal that a writer needs before its first sample."""

    length: int
    is_complex: bool = False
    rate: float | None = None
    channels: int = 1
    start_time: float = 0.0  # in seconds; used with `rate` if there are no `timestamps`
    names: tuple[str, ...] = ()  # of the channels
    timestamps: tuple[Channel, ...] = ()  # the input's own time columns
    gaps: tuple[int, ...] = ()
    sigmf_metadata: Mapping[str, Any] | None = None

    @classmethod
    def from_signal(cls, signal: FileSignal, *, is_complex: bool = False) -> Self:
        """The header of an output with the channels, names, times and metadata of `signal`."""
        return cls(
            length=signal.length,
            is_complex=is_complex or signal.dtype.kind == "c",
            rate=signal.rate,
            channels=signal.channels,
            start_time=signal.start_time,
            names=signal.names,
            timestamps=signal.time_axis.timestamps,
            gaps=signal.gaps,
            sigmf_metadata=signal.sigmf_metadata,
        )

    @property
    def values_per_frame(self) -> int:
        """Real values per sampling instant."""
        return self.channels * (1 + self.is_complex)


def list_output_files(path: Path) -> list[Path]:
    """The files that writing ``path`` makes: two for SigMF, and otherwise itself."""
    if path.suffix.lower() not in _WRITERS:
        raise ParameterError(f"the name {path} must end in one of {', '.join(_WRITERS)}")
    return (
        [path.with_suffix(s) for s in _SIGMF_SUFFIXES]
        if path.suffix.lower() in _SIGMF_SUFFIXES
        else [path]
    )


def open_signal_writer(files: list[Path], header: SignalHeader) -> AbstractContextManager[Sink]:
    """Open `files` (from `list_output_files`, or staged) and yield a sink that appends blocks."""
    return _WRITERS[files[0].suffix.lower()](*files, header=header)


def write_table(path: Path, columns: Mapping[str, NDArray[Any]]) -> None:
    """Write equally long columns as CSV. A complex one becomes ``name_re`` and ``name_im``."""
    real: dict[str, NDArray[Any]] = {}
    for name, values in columns.items():
        is_complex = values.dtype.kind == "c"
        real |= (
            {f"{name}_re": values.real, f"{name}_im": values.imag} if is_complex else {name: values}
        )
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_escape_cell, real))
        writer.writerows(zip(*(values.tolist() for values in real.values()), strict=True))


def _interleave_frames(block: NDArray[Any], header: SignalHeader) -> NDArray[np.float64]:
    """Convert `block` to one row per sampling instant, with I and Q adjacent."""
    dtype = complex if header.is_complex else float
    return np.ascontiguousarray(np.atleast_2d(block).T, dtype).view(float)


def _require_unclipped(
    frames: NDArray[np.float64], max_amplitude: float, path: Path
) -> NDArray[np.float64]:
    """Return `frames`, or refuse them if any value exceeds `max_amplitude`."""
    if (peak := np.abs(frames).max(initial=0)) > max_amplitude:
        alternative = ".wav" if peak <= _FLOAT32_MAX else ".npy"
        raise DataError(
            f"{path.name} would clip a sample of size {peak:.3g}; write {alternative} instead"
        )
    return frames


def can_store_as_audio(rate: float | None) -> bool:
    return rate is not None and rate == round(rate) and rate < 2**31


@contextmanager
def _open_audio(path: Path, *, header: SignalHeader) -> Iterator[Sink]:
    if header.rate is None or not can_store_as_audio(header.rate):
        raise ParameterError(
            f"{path.name} needs an integer sample rate; give one with --rate, or write .csv or .npy"
        )
    if path.suffix.lower() == ".flac":
        container, subtype, max_amplitude = "FLAC", "PCM_24", 1.0
    else:
        container = (
            "WAV" if 4 * header.values_per_frame * header.length <= MAX_WAV_BYTES else "RF64"
        )
        subtype, max_amplitude = "FLOAT", _FLOAT32_MAX
    name = os.fsencode(path)
    try:
        with soundfile.SoundFile(
            name, "w", int(header.rate), header.values_per_frame, subtype, format=container
        ) as audio:
            yield lambda block: audio.write(
                _require_unclipped(_interleave_frames(block, header), max_amplitude, path)
            )
        soundfile.read(name, start=-1)  # close() does not report a failed final write
    except soundfile.LibsndfileError as error:
        reason = "the disk may be full" if error.code == _SYSTEM_ERROR else error.error_string
        raise DataError(f"{path.name} cannot be written: {reason}") from None


@contextmanager
def _open_npy(path: Path, *, header: SignalHeader) -> Iterator[Sink]:
    shape = (header.length,) if header.channels == 1 else (header.channels, header.length)
    dtype = np.dtype(complex if header.is_complex else float)
    with path.open("wb") as file:
        fields = {"descr": dtype.str, "fortran_order": header.channels > 1, "shape": shape}
        np.lib.format.write_array_header_1_0(file, fields)

        def append(block: NDArray[Any]) -> None:
            file.write(_interleave_frames(block, header).tobytes())

        yield append


@contextmanager
def _open_csv(path: Path, *, header: SignalHeader) -> Iterator[Sink]:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_escape_cell, _list_column_names(header)))
        frame_count = 0

        def append(block: NDArray[Any]) -> None:
            nonlocal frame_count
            frames = _interleave_frames(block, header)
            start, stop = frame_count, frame_count + len(frames)
            times = [_format_timestamps(column, start, stop) for column in header.timestamps]
            if header.rate and not times:
                times = [(header.start_time + np.arange(start, stop) / header.rate).tolist()]
            writer.writerows(zip(*times, *frames.T.tolist(), strict=True))
            frame_count = stop

        yield append


def _list_column_names(header: SignalHeader) -> list[str]:
    """The CSV header: the time columns, then each channel, or its I and Q."""
    columns = [
        (column.name or "time") + (f" ({column.unit.strip('()[]')})" if column.unit else "")
        for column in header.timestamps
    ] or ["time (s)"] * bool(header.rate)
    for number, name in enumerate(header.names or [""] * header.channels, 1):
        name = name or (f"channel {number}" if header.channels > 1 else "")
        if header.is_complex:
            columns += (f"{name}_{part}" if name else part for part in "IQ")
        else:
            columns.append(name or "value")
    return columns


def _format_timestamps(column: Channel, start: int, stop: int) -> list[Any]:
    """Rows `start:stop` of a time `column`: dates as the input spelt them, else its numbers."""
    if column.fetch_text:
        return [_escape_cell(str(text)) for text in column.fetch_text(start, stop)]
    return [repr(time).removesuffix(".0") for time in column.fetch(start, stop).tolist()]


def _escape_cell(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_timestamp(text)
    return f"'{text}" if is_formula else text


@contextmanager
def _open_raw(path: Path, *, header: SignalHeader, dtype: str = "<f4") -> Iterator[Sink]:
    with path.open("wb") as file:

        def append(block: NDArray[Any]) -> None:
            frames = _interleave_frames(block, header)
            file.write(
                _require_unclipped(frames, float(np.finfo(dtype).max), path).astype(dtype).tobytes()
            )

        yield append


def _open_cf32(path: Path, *, header: SignalHeader) -> AbstractContextManager[Sink]:
    if header.channels > 1:
        raise ParameterError(
            f"{path.name} cannot hold {header.channels} channels; write .sigmf-data"
        )
    return _open_raw(path, header=replace(header, is_complex=True))


def _open_sigmf(data: Path, meta: Path, *, header: SignalHeader) -> AbstractContextManager[Sink]:
    """Write the metadata file, keeping that of a SigMF input, and open the dataset."""

    def drop_dataset_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in _SIGMF_DATASET_KEYS}

    source = header.sigmf_metadata or {}
    fields = {"core:version": SIGMF_VERSION} | drop_dataset_keys(source.get("global", {}))
    # float32 holds 24 bits, so it would round wider samples.
    bits = 64 if fields.get("core:datatype", "")[1:4] in ("f64", "i32", "u32") else 32
    fields["core:datatype"] = f"{'c' if header.is_complex else 'r'}f{bits}_le"
    fields["core:num_channels"] = header.channels
    if header.rate:
        fields["core:sample_rate"] = header.rate
    captures = source.get("captures") or [{"core:sample_start": n} for n in (0, *header.gaps)]
    metadata = {
        "global": fields,
        "captures": list(map(drop_dataset_keys, captures)),
        "annotations": source.get("annotations", []),
    }
    meta.write_text(json.dumps(metadata, indent=4), encoding="utf-8")
    return _open_raw(data, header=header, dtype=f"<f{bits // 8}")


_WRITERS: dict[str, Callable[..., AbstractContextManager[Sink]]] = {
    ".wav": _open_audio,
    ".flac": _open_audio,
    ".npy": _open_npy,
    ".csv": _open_csv,
    ".cf32": _open_cf32,
    ".sigmf-data": _open_sigmf,
    ".sigmf-meta": _open_sigmf,
}
