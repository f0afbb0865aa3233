"""SigMF recordings and raw I/Q, read in blocks. Integer samples are scaled to [-1, 1).

SigMF datasets are read directly, because the `sigmf` package rounds every type to float32.
"""

import json
import re
import shutil
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from io import BufferedReader
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from tapwise.errors import DataError, ParameterError
from tapwise.io.channels import (
    TRUNCATION_NOTE,
    Channel,
    SignalFile,
    TimeAxis,
    check_channel_count,
    check_loaded_size,
)
from tapwise.io.decoding import TemporaryStore, check_archive, translate_decode_errors
from tapwise.io.options import ReadOptions
from tapwise.validation import require_integer, require_positive

SIGMF_SUFFIXES = (".sigmf-meta", ".sigmf-data", ".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")

# SigMF's names for sample types, and those that radio programs and NumPy use for the same.
_SAMPLE_TYPE = re.compile(r"([cr])(f32|f64|[iu]8|[iu]16|[iu]32)(_le|_be)?")
_TYPE_ALIASES = {
    **dict.fromkeys(("cfile", "fc32", "complex64"), "cf32"),
    **dict.fromkeys(("cs16", "sc16"), "ci16"),
    **dict.fromkeys(("cs8", "sc8"), "ci8"),
    "complex128": "cf64",
}


class SampleType(NamedTuple):
    component: np.dtype[Any]
    component_count: int  # 2 for I and Q


class _ByteRange(NamedTuple):
    """A dataset: `size` bytes from `offset` of a file, or of an unpacked archive member."""

    source: Path | TemporaryStore
    offset: int
    size: int


def parse_sample_type(name: str) -> SampleType | None:
    """The type that `name` denotes, such as ``cf32_le`` or ``cs16``, or None."""
    if not (match := _SAMPLE_TYPE.fullmatch(_TYPE_ALIASES.get(name.lower(), name.lower()))):
        return None
    kind, number, order = match.groups()
    component = np.dtype(f"{'>' if order == '_be' else '<'}{number[0]}{int(number[1:]) // 8}")
    return SampleType(component, 2 if kind == "c" else 1)


def read_raw(path: Path, options: ReadOptions) -> SignalFile:
    name = options.raw or path.suffix[1:]
    if not (sample_type := parse_sample_type(name)):
        raise ParameterError(
            f"{path} needs its sample type: give --raw cf32, cf64, ci16, ci8 or cu8, with r for c"
            " if the samples are real, and _be after it if they are big-endian"
        )
    sample_bytes = sample_type.component_count * sample_type.component.itemsize
    length, remainder = divmod(path.stat().st_size, sample_bytes)
    if remainder:
        raise DataError(f"{path} is not a whole number of {name} samples long; check --raw")
    fetch = partial(_read_samples, path, sample_type, 1, [(0, 0)], 0)
    channel = Channel(
        numbers=(1,), length=length, is_complex=sample_type.component_count == 2, fetch=fetch
    )
    return SignalFile(path=path, signals=(channel,), channel_noun="channel")


def _read_samples(
    source: Path | TemporaryStore,
    sample_type: SampleType,
    channel_count: int,
    chunks: Sequence[tuple[int, int]],
    channel: int,
    start: int,
    stop: int,
) -> NDArray[Any]:
    """Samples `start:stop` of one interleaved `channel`, as float64 or complex128.

    `chunks` lists the first sample index and the byte offset of each contiguous part of `source`.
    """
    component, component_count = sample_type
    values = np.empty((stop - start, component_count))
    position = start
    while position < stop:
        index = bisect_right(chunks, position, key=lambda chunk: chunk[0]) - 1
        last = min(stop, chunks[index + 1][0]) if index + 1 < len(chunks) else stop
        first_sample, offset = chunks[index]
        offset += (position - first_sample) * channel_count * component_count * component.itemsize
        shape = last - position, channel_count, component_count
        file = source if isinstance(source, Path) else source.file
        with np.errstate(invalid="ignore"):  # a signalling NaN is refused later, like any other
            values[position - start : last - start] = np.memmap(
                file, component, "r", offset, shape
            )[:, channel]
        position = last
    if component.kind != "f":
        values = values / 2 ** (8 * component.itemsize - 1) - (component.kind == "u")
    return (values.view(complex) if component_count == 2 else values)[:, 0]


def read_sigmf(path: Path, options: ReadOptions) -> SignalFile:
    """Read a recording, or every recording of an archive, each with its own metadata."""
    channels: list[Channel] = []
    companion_files: tuple[Path, ...] = ()
    with translate_decode_errors(path, "SigMF"):
        if path.suffix.lower() in SIGMF_SUFFIXES[:2]:
            meta_path = path.with_suffix(".sigmf-meta")
            if not meta_path.is_file():
                raise DataError(f"{path} has no metadata; put its .sigmf-meta file beside it")
            check_loaded_size(path, meta_path.stat().st_size)
            metadata = json.loads(meta_path.read_bytes())
            data_path = path.with_name(_get_dataset_name(path.stem, metadata))
            if not data_path.is_file():
                raise DataError(f"{path} has no samples; put {data_path.name} beside it")
            recordings = [(path.stem, metadata, _ByteRange(data_path, 0, data_path.stat().st_size))]
            companion_files = meta_path, data_path
        else:
            recordings = list(_iter_archived_recordings(path))
        for name, metadata, dataset in recordings:
            prefix = name if len(recordings) > 1 else ""
            for channel in _iter_channels(path, prefix, metadata, dataset):
                channels.append(replace(channel, numbers=(len(channels) + 1,)))
                check_channel_count(path, len(channels))
    return SignalFile(
        path=path,
        signals=tuple(channels),
        channel_noun="channel" if len(recordings) == 1 else "recording",
        is_multichannel_signal=len(recordings) == 1,
        companion_files=companion_files,
    )


def _get_dataset_name(stem: str, metadata: Mapping[str, Any]) -> str:
    """The dataset's file name. The specification puts it in the metadata's directory."""
    return PurePosixPath(metadata["global"].get("core:dataset") or f"{stem}.sigmf-data").name


def _iter_archived_recordings(path: Path) -> Iterator[tuple[str, Any, _ByteRange]]:
    """Yield the name, metadata and dataset of each recording. Compressed datasets are unpacked."""

    def unpack(open_member: Callable[[], Any]) -> _ByteRange:
        store = TemporaryStore()
        with open_member() as member:
            shutil.copyfileobj(member, store.file)
        store.file.flush()
        return _ByteRange(store, 0, store.file.tell())

    is_zip = path.suffix.lower() == ".zip"
    with ZipFile(path) if is_zip else tarfile.open(path) as archive:
        openers: dict[PurePosixPath, Callable[[], Any]] = {}
        stored: dict[PurePosixPath, _ByteRange] = {}
        if isinstance(archive, ZipFile):
            check_archive(path)
            openers = {PurePosixPath(n): partial(archive.open, n) for n in archive.namelist()}
        else:
            unpacked_size = 0
            for member in filter(tarfile.TarInfo.isfile, archive):
                openers[PurePosixPath(member.name)] = partial(archive.extractfile, member)
                if isinstance(archive.fileobj, BufferedReader) and not member.issparse():
                    stored[PurePosixPath(member.name)] = _ByteRange(
                        path, member.offset_data, member.size
                    )
                else:
                    check_loaded_size(path, unpacked_size := unpacked_size + member.size)
        for name, open_member in openers.items():
            if name.suffix != ".sigmf-meta" or name.name.startswith("._"):  # macOS adds those
                continue
            with open_member() as file:
                metadata = json.load(file)
            data_name = name.with_name(_get_dataset_name(name.stem, metadata))
            if data_name not in openers:
                raise DataError(f"{path} has no dataset {data_name} for {name}; add it")
            yield name.stem, metadata, stored.get(data_name) or unpack(openers[data_name])


def _iter_channels(
    path: Path, name: str, metadata: Mapping[str, Any], dataset: _ByteRange
) -> Iterator[Channel]:
    """Yield the channels of the recording `name`, skipping its header and trailing bytes."""
    fields = metadata["global"]
    if not (sample_type := parse_sample_type(fields["core:datatype"])):
        raise DataError(f"{path} has the unknown core:datatype {fields['core:datatype']!r}")
    rate, channel_count = fields.get("core:sample_rate"), fields.get("core:num_channels", 1)
    if rate is not None:
        require_positive(**{f"{path}: core:sample_rate": rate})
    require_integer(1, **{f"{path}: core:num_channels": channel_count})
    captures = sorted(metadata.get("captures") or [{}], key=lambda c: c.get("core:sample_start", 0))
    starts = [capture.get("core:sample_start", 0) for capture in captures]
    if starts[0] >= fields.get("core:offset", 0):  # indices are absolute, but writers differ
        starts = [start - fields.get("core:offset", 0) for start in starts]
    frame_bytes = channel_count * sample_type.component_count * sample_type.component.itemsize
    chunks, header_bytes = [(0, dataset.offset)], 0
    for start, capture in zip(starts, captures, strict=True):
        require_integer(0, **{f"{path}: core:header_bytes": capture.get("core:header_bytes", 0)})
        if capture.get("core:header_bytes") and start * frame_bytes + header_bytes < dataset.size:
            header_bytes += capture["core:header_bytes"]
            chunks.append((start, dataset.offset + start * frame_bytes + header_bytes))
    require_integer(0, **{f"{path}: core:trailing_bytes": fields.get("core:trailing_bytes", 0)})
    sample_bytes = dataset.size - header_bytes - fields.get("core:trailing_bytes", 0)
    length, remainder = divmod(max(sample_bytes, 0), frame_bytes)
    axis = _build_time_axis(captures, starts, rate, length)
    for index in range(channel_count):
        yield Channel(
            numbers=(),
            name=f"{name}:{index + 1}" if name and channel_count > 1 else name,
            length=length,
            is_complex=sample_type.component_count == 2,
            fetch=partial(_read_samples, dataset.source, sample_type, channel_count, chunks, index),
            time_axis=axis,
            sigmf_metadata=metadata,
            notes=(TRUNCATION_NOTE,) if remainder or starts[-1] > length else (),
        )


def _build_time_axis(
    captures: Sequence[Mapping[str, Any]], starts: Sequence[int], rate: float | None, length: int
) -> TimeAxis:
    """A gap at each capture that follows lost samples or has another centre frequency.

    Run times count from the first sample: the clocks of two radios differ by too many samples to
    align two recordings by ``core:datetime``.
    """
    gaps, lost_counts = [], [0.0]
    notes: list[str] = []
    for (before, after), (previous, start) in zip(
        pairwise(captures), pairwise(starts), strict=True
    ):
        lost_count = _count_lost_samples(before, after, start - previous, rate)
        frequencies = before.get("core:frequency"), after.get("core:frequency")
        is_retuned = None not in frequencies and frequencies[0] != frequencies[1]
        if (lost_count or is_retuned) and previous < start < length:
            gaps.append(start)
            lost_counts.append(lost_counts[-1] + lost_count)
            if is_retuned and not notes:
                notes.append(f"it was retuned at sample {start}, where the response may change")
    run_times: tuple[float, ...] = ()
    if rate and any(lost_counts):
        run_times = tuple(
            (n + lost) / rate for n, lost in zip([0, *gaps], lost_counts, strict=True)
        )
    return TimeAxis(
        rate=rate, is_hardware_rate=True, gaps=tuple(gaps), run_times=run_times, notes=tuple(notes)
    )


def _count_lost_samples(
    before: Mapping[str, Any], after: Mapping[str, Any], sample_count: int, rate: float | None
) -> float:
    """Samples lost between two captures `sample_count` apart, by their indices or their times."""
    if "core:global_index" in after:
        first = before.get("core:global_index", before.get("core:sample_start", 0))
        return after["core:global_index"] - first - sample_count
    if not rate or "core:datetime" not in before or "core:datetime" not in after:
        return 0
    texts = before["core:datetime"], after["core:datetime"]
    elapsed = (datetime.fromisoformat(texts[1]) - datetime.fromisoformat(texts[0])).total_seconds()
    digits = max(len(re.sub(r"\D.*", "", text.partition(".")[2])) for text in texts)
    resolution = 10.0 ** -min(digits, 6)  # `datetime` keeps microseconds
    lost_count = elapsed * rate - sample_count
    return round(lost_count) if abs(lost_count) >= max(0.999 * resolution * rate, 0.5) else 0
