"""NumPy files, and the conversion of any named arrays to channels.

Time runs along the longer axis of a matrix.
"""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.typing import NDArray

from tapwise import limits
from tapwise.errors import DataError
from tapwise.io.channels import (
    MAX_LISTED_CHANNELS,
    Channel,
    RangeReader,
    SignalFile,
)
from tapwise.io.decoding import translate_decode_errors
from tapwise.io.options import ReadOptions
from tapwise.io.time_axis import split_time_columns

# By precedence: `rate` is often a learning rate.
_RATE_NAMES = (
    "samplerate",
    "samplingrate",
    "samplingfrequency",
    "fs",
    "srate",
    "sfreq",
    "fsample",
    "sr",
)
_PERIOD_NAMES = ("ts", "dt")
_AMBIGUOUS_RATE_NAME = "rate"


class Variable(NamedTuple):
    """An array that is loaded on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]


def wrap_array(array: NDArray[Any]) -> Variable:
    return Variable(array.shape, array.dtype, array.view)


def read_npy(path: Path, options: ReadOptions) -> SignalFile:
    # Remapped for each block, since the pages of an open map count as resident memory.
    load = partial(np.lib.format.open_memmap, path, mode="r")
    with translate_decode_errors(path, "an NPY array of numbers"):
        variable = Variable(load().shape, load().dtype, load)
    noun = "column" if variable.dtype.names else "channel"
    return build_signal_file(path, dict(_split_fields("", variable)), {}, noun)


def read_npz(path: Path, options: ReadOptions) -> SignalFile:
    """Read an NPZ archive. Uncompressed members are mapped like NPY; others load on first use."""
    variables: dict[str, Variable] = {}
    skipped = {}
    loaded_bytes = 0
    with translate_decode_errors(path, "NPZ"), ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                skipped[name] = "not an array"
                continue
            variable, byte_count = _open_npz_member(path, archive, member)
            if loaded_bytes + byte_count > limits.MAX_LOADED_BYTES:
                skipped[name] = describe_size_limit()
            else:
                loaded_bytes += byte_count
                variables |= _split_fields(name, variable)
    return build_signal_file(path, variables, skipped, "variable")


def describe_size_limit() -> str:
    return f"over the limit of {limits.MAX_LOADED_BYTES >> 30} GiB"


def _open_npz_member(path: Path, archive: ZipFile, member: ZipInfo) -> tuple[Variable, int]:
    """The array in `member`, and the bytes of memory that loading it takes."""
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        header_bytes = file.tell()
    byte_count = math.prod(shape) * dtype.itemsize
    if member.compress_type == ZIP_STORED and 0 < byte_count == member.file_size - header_bytes:
        with path.open("rb") as raw_file:
            raw_file.seek(member.header_offset)
            # A local header is 30 bytes, and ends in the lengths of the two fields after it.
            field_bytes = sum(struct.unpack("<26xHH", raw_file.read(30)))
        offset = member.header_offset + 30 + field_bytes + header_bytes
        order: Any = "F" if is_fortran else "C"
        return Variable(shape, dtype, lambda: np.memmap(path, dtype, "r", offset, shape, order)), 0

    @cache
    def decompress() -> NDArray[Any]:
        with translate_decode_errors(path, "NPZ"), np.load(path, allow_pickle=False) as arrays:
            return arrays[member.filename]

    return Variable(shape, dtype, decompress), byte_count


def _split_fields(name: str, variable: Variable) -> Iterator[tuple[str, Variable]]:
    """Yield `variable`, or each field of a structured one, named as in ``run.input``."""
    if not variable.dtype.names or variable.dtype.hasobject:
        yield name, variable
        return
    for field in variable.dtype.names:
        dtype = variable.dtype[field]
        load = partial(_load_field, variable.load, field)
        inner = Variable(variable.shape + dtype.shape, dtype.base, load)
        yield from _split_fields(f"{name}.{field}" if name else field, inner)


def _load_field(load: Callable[[], NDArray[Any]], name: str) -> NDArray[Any]:
    return load()[name]


def find_shape_problem(shape: Sequence[int]) -> str:
    """Why an array of `shape` cannot hold signals, or an empty string if it can."""
    sizes = [size for size in shape if size != 1]
    if len(sizes) > 2:
        return f"{len(sizes)} dimensions"
    if len(sizes) == 2 and min(sizes) > limits.MAX_CHANNELS:
        return f"{min(sizes)} channels, over the limit of {limits.MAX_CHANNELS}"
    return ""


def build_signal_file(
    path: Path, variables: Mapping[str, Variable], skipped: Mapping[str, str], channel_noun: str
) -> SignalFile:
    """Collect the channels of every numeric vector or matrix among `variables`.

    Scalars may give the sample rate. Any other variable is named in a note, together with those
    that the caller `skipped`, which maps names to reasons.
    """
    channels: list[Channel] = []
    skipped, scalars, used_count = dict(skipped), {}, 0
    for name, variable in variables.items():
        size = math.prod(variable.shape)
        if variable.dtype.kind not in "biufcmM":
            skipped[name] = "not numbers"
        elif problem := find_shape_problem(variable.shape):
            skipped[name] = problem
        elif size == 1 and variable.dtype.kind in "iuf":
            scalars[name] = float(variable.load().item())
        elif size > 1 and len(channels) + size // max(variable.shape) > limits.MAX_CHANNELS:
            skipped[name] = f"over the limit of {limits.MAX_CHANNELS} channels in a file"
        elif size > 1:
            channels += iter_channels(name, variable, first_number=len(channels) + 1)
            used_count += 1
    notes = describe_skipped(skipped)
    if not channels:
        raise DataError("; ".join([f"{path} holds no vector or matrix of numbers", *notes]))
    signals, time_columns = split_time_columns(channels)
    return SignalFile(
        path=path,
        signals=tuple(_apply_stated_rate(signal, scalars) for signal in signals),
        time_columns=time_columns,
        channel_noun=channel_noun,
        is_multichannel_signal=used_count == 1,
        notes=notes,
    )


def describe_skipped(skipped: Mapping[str, str]) -> tuple[str, ...]:
    """A note that names the `skipped` variables with their reasons, or none if there are none."""
    entries = [f"{name or 'the array'} ({reason})" for name, reason in skipped.items()]
    if len(entries) > MAX_LISTED_CHANNELS:
        entries[MAX_LISTED_CHANNELS:] = [f"{len(entries) - MAX_LISTED_CHANNELS} more"]
    return (f"skipped {', '.join(entries)}",) if entries else ()


def _apply_stated_rate(signal: Channel, scalars: Mapping[str, float]) -> Channel:
    """Give `signal` the rate that one of `scalars` states, preferring one in its own struct."""
    keys = (
        *_RATE_NAMES,
        *_PERIOD_NAMES,
        *([] if signal.time_axis.rate else [_AMBIGUOUS_RATE_NAME]),
    )
    candidates = []
    for name, value in scalars.items():
        prefix, dot, key = name.rpartition(".")
        if (key := key.lower().replace("_", "")) in keys and 1e-15 < value < 1e15:
            depth = len(prefix) if signal.name.startswith(prefix + dot) else -1
            candidates.append(
                (depth, -keys.index(key), 1 / value if key in _PERIOD_NAMES else value)
            )
    if not candidates:
        return signal
    axis, rate = signal.time_axis, max(candidates)[-1]
    run_times = axis.run_times if math.isclose(axis.rate or 0, rate, rel_tol=1e-4) else ()
    return replace(
        signal, time_axis=replace(axis, rate=rate, rate_column=None, run_times=run_times)
    )


def iter_channels(name: str, variable: Variable, first_number: int) -> Iterator[Channel]:
    """Yield the vector `variable`, or each channel of a matrix, named as in ``name:2``."""
    length = max(variable.shape)
    count = math.prod(variable.shape) // length
    for index in range(count):
        fetch = partial(_read_range, variable.load, index)
        yield Channel(
            numbers=(first_number + index,),
            name=f"{name}:{index + 1}" if name and count > 1 else name,
            length=length,
            is_complex=variable.dtype.kind == "c",
            fetch=partial(_read_seconds, fetch) if variable.dtype.kind in "mM" else fetch,
            unit="s" if variable.dtype.kind == "m" else "",
            fetch_text=fetch if variable.dtype.kind == "M" else None,
        )


def _read_range(
    load: Callable[[], NDArray[Any]], index: int, start: int, stop: int
) -> NDArray[Any]:
    matrix = np.atleast_2d(load().squeeze())
    by_channel = matrix.T if matrix.shape[0] >= matrix.shape[1] else matrix
    return np.array(by_channel[index, start:stop])


def _read_seconds(fetch: RangeReader, start: int, stop: int) -> NDArray[Any]:
    """Convert datetime64 values to POSIX seconds, and timedelta64 values to seconds."""
    times = fetch(start, stop)
    elapsed = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
    return elapsed / np.timedelta64(1, "s")
