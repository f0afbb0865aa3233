"""Audio files, read in blocks. Integer samples are scaled to [-1, 1).

Uncompressed and FLAC files are read by seeking. Seeking in other codecs changes the samples, so
they are decoded once, from start to end, into a temporary file.
"""

import io
import os
import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from tapwise.errors import DataError
from tapwise.io.channels import TRUNCATION_NOTE, Channel, RangeReader, SignalFile, TimeAxis
from tapwise.io.decoding import TemporaryStore, translate_decode_errors
from tapwise.io.options import ReadOptions

DECODE_FRAMES = 1 << 14
MAX_PADDING_BYTES = 4096  # of zeros, or of a last incomplete packet, after the samples
MAX_BITRATE_RATIO = 40  # between MP3 frames: 320 to 8 kbit/s
_STEREO_NAMES = ("left", "right")
_SAMPLE_BYTES = frozendict(
    PCM_S8=1, PCM_U8=1, ULAW=1, ALAW=1, PCM_16=2, PCM_24=3, PCM_32=4, FLOAT=4, DOUBLE=8
)
# libsndfile reports truncation only in its log, in other words for each container.
_TRUNCATION_LOG = re.compile(
    r"^ *(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)"
    r"|lacks an end-of-stream|[Tt]runcated file",
    re.MULTILINE,
)
_TAG = re.compile(rb"ID3|TAG|APETAGEX|LYRICS")


class _SequentialAudio(soundfile.SoundFile):  # type: ignore[misc]
    """Never seeks. `soundfile` otherwise seeks after each read, which resets an MP3 decoder."""

    def seekable(self) -> bool:
        return False


class _FileWindow(io.FileIO):
    """The bytes of `path` from `offset` on, reported to be `size` long.

    libsndfile stops at a length that it derives from the file's size, so a larger `size` makes
    it continue to the true end.
    """

    def __init__(self, path: Path, offset: int = 0, size: int | None = None) -> None:
        super().__init__(path)
        self._offset, self._true_size = offset, path.stat().st_size - offset
        self._size = size or self._true_size
        self.seek(0)

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return super().seek(max(origin + position, 0) + self._offset) - self._offset

    def tell(self) -> int:
        return super().tell() - self._offset

    def readinto(self, buffer: Any, /) -> int:
        if self.tell() <= self._true_size:
            return super().readinto(buffer) or 0
        count = max(min(len(buffer), self._size - self.tell()), 0)  # a probe for a trailing tag
        buffer[:count] = bytes(count)
        self.seek(count, os.SEEK_CUR)
        return count


def read_audio(path: Path, options: ReadOptions) -> SignalFile:
    with translate_decode_errors(path, "audio with up to 32-bit integer or 64-bit float samples"):
        size = path.stat().st_size
        reported_size = _read_caf_size(path)  # libsndfile refuses a truncated CAF file
        with _FileWindow(path, size=reported_size) as file, soundfile.SoundFile(file) as audio:
            is_seekable = audio.subtype in _SAMPLE_BYTES and audio.seekable()
            is_seekable = is_seekable and reported_size == size and _has_last_frame(audio)
            data_end = file.tell() if is_seekable else 0
            declared_length, notes = audio.frames, _find_truncation(path, audio)
        if not is_seekable:
            read_frames, length = _decode_sequentially(path, audio, reported_size)
            if length < declared_length and (audio.format != "MP3" or _has_length_frame(path)):
                notes = (TRUNCATION_NOTE,)
        elif audio.format != "FLAC" and _has_undeclared_samples(path, audio, data_end):
            read_frames, length = _open_undeclared_samples(path, audio, data_end)
            notes = (
                f"its header declares {declared_length:,} samples, but all {length:,} were read",
            )
        else:
            read_frames = partial(_read_frames, path, 0, {})
            length = declared_length
    read_frames = lru_cache(maxsize=1)(read_frames)  # the channels read the same frames in turn
    signals = tuple(
        Channel(
            numbers=(index + 1,),
            name=_STEREO_NAMES[index] if audio.channels == len(_STEREO_NAMES) else "",
            length=length,
            fetch=partial(_read_channel, read_frames, index),
            time_axis=TimeAxis(rate=audio.samplerate, is_hardware_rate=True),
        )
        for index in range(audio.channels)
    )
    return SignalFile(
        path=path, signals=signals, channel_noun="channel", is_multichannel_signal=True, notes=notes
    )


def _read_caf_size(path: Path) -> int:
    """The size of `path`, or the larger size that the data chunk of a CAF file implies."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    size, position = path.stat().st_size, 8
    while head.startswith(b"caff") and position + 12 <= len(head):
        chunk_id, chunk_size = (
            head[position : position + 4],
            int.from_bytes(head[position + 4 : position + 12]),
        )
        position += 12 + chunk_size
        if chunk_id == b"data" and position < 2**62:
            return max(position, size)
    return size


def _has_last_frame(audio: soundfile.SoundFile) -> bool:
    """Whether the last declared frame can be read. The file is then positioned after it."""
    try:
        audio.seek(max(audio.frames - 1, 0))
        return len(audio.read(1)) == min(audio.frames, 1)
    except soundfile.LibsndfileError:
        return False


def _find_truncation(path: Path, audio: soundfile.SoundFile) -> tuple[str, ...]:
    """A note if the header of `audio` declares more samples than the file holds."""
    matches = _TRUNCATION_LOG.finditer(audio.extra_info)
    is_truncated = any(not match[1] or int(match[1]) > int(match[2]) for match in matches)
    if audio.format == "NIST":
        with path.open("rb") as file:
            count = re.search(rb"sample_count -i (\d+)", file.read(1024))
        is_truncated = count is not None and int(count[1]) > audio.frames
    return (TRUNCATION_NOTE,) * is_truncated


def _has_length_frame(path: Path) -> bool:
    """Whether an MP3 file states its length. Otherwise the decoder's length is an estimate."""
    with path.open("rb") as file:
        if (header := file.read(10)).startswith(b"ID3"):
            file.seek(
                sum(byte << 7 * index for index, byte in enumerate(header[:5:-1])), os.SEEK_CUR
            )
        return bool(re.search(rb"Xing|Info", file.read(MAX_PADDING_BYTES)))


def _has_undeclared_samples(path: Path, audio: soundfile.SoundFile, data_end: int) -> bool:
    """Whether the bytes after `data_end` are neither chunks, tags nor padding.

    A recorder that stops abruptly leaves the length that it last wrote to the header.
    """
    trailing_size = path.stat().st_size - data_end
    with path.open("rb") as file:
        file.seek(data_end)
        trailer = file.read(MAX_PADDING_BYTES + 1)
    content = trailer.lstrip(b"\0")
    if (
        trailing_size < 8
        or _TAG.match(content)
        or (not content and trailing_size <= MAX_PADDING_BYTES)
    ):
        return False
    if not re.match(rb"[A-Za-z_][\w ]{3}", content):
        return True
    size_field = {"W64": content[16:24], "CAF": content[4:12]}.get(audio.format, content[4:8])
    return (
        min(int.from_bytes(size_field, "little"), int.from_bytes(size_field, "big")) > trailing_size
    )


def _open_undeclared_samples(
    path: Path, audio: soundfile.SoundFile, data_end: int
) -> tuple[RangeReader, int]:
    """A reader of everything from the first sample to the end of the file, and its length."""
    frame_bytes = audio.channels * _SAMPLE_BYTES[audio.subtype]
    offset = data_end - audio.frames * frame_bytes
    with path.open("rb") as file:
        is_little_endian = file.read(4) in (b"RIFF", b"RF64", b"riff")
    if not is_little_endian or offset <= 0:
        raise DataError(
            f"{path} holds more than the {audio.frames:,} samples that its header declares;"
            " repair the header, or export the file again"
        )
    layout = {
        "format": "RAW",
        "samplerate": audio.samplerate,
        "channels": audio.channels,
        "subtype": audio.subtype,
        "endian": "LITTLE",
    }
    return partial(_read_frames, path, offset, layout), (
        path.stat().st_size - offset
    ) // frame_bytes


def _read_frames(
    path: Path, offset: int, layout: dict[str, Any], start: int, stop: int
) -> NDArray[Any]:
    """Frames `start:stop` as (samples, channels). A raw file at `offset` needs its `layout`."""
    with translate_decode_errors(path, "audio"), _FileWindow(path, offset) as file:
        source = file if offset else os.fsencode(path)  # libsndfile's own I/O is faster
        block, _ = soundfile.read(source, start=start, stop=stop, always_2d=True, **layout)
    if len(block) < stop - start:
        raise DataError(f"{path} is damaged: it ends before its header says; export it again")
    return block


def _decode_sequentially(
    path: Path, audio: soundfile.SoundFile, reported_size: int
) -> tuple[RangeReader, int]:
    """Decode all of `path` into a temporary file. Returns its reader and its frame count."""
    size = path.stat().st_size
    if audio.format == "MP3" and not _has_length_frame(path):
        reported_size *= MAX_BITRATE_RATIO  # the length is extrapolated from the first frame
    dtype = np.dtype("f8" if audio.subtype in ("DOUBLE", "PCM_32", "ALAC_32") else "f4")
    store, length = TemporaryStore(), 0
    with _FileWindow(path, size=reported_size) as file, _SequentialAudio(file) as decoder:
        while True:
            block = np.full((DECODE_FRAMES, audio.channels), np.nan, dtype)
            try:
                block = decoder.read(DECODE_FRAMES, out=block)
            except soundfile.LibsndfileError:  # keep the frames decoded before the error
                block = block[~np.isnan(block[:, -1])]
            store.file.write(block.tobytes())
            length += len(block)
            if len(block) < DECODE_FRAMES:
                break
        is_complete = size - file.tell() <= MAX_PADDING_BYTES or _TAG.match(file.read(8))
    if audio.format in ("MP3", "OGG", "FLAC") and not is_complete:
        raise DataError(
            f"{path} continues after the {length:,} samples that its header and decoder give, so"
            " it is damaged or several files were joined; convert it to WAV"
        )
    store.file.flush()
    shape = length, audio.channels
    return lambda start, stop: np.array(
        np.memmap(store.file, dtype, "r", 0, shape)[start:stop]
    ), length


def _read_channel(read_frames: RangeReader, index: int, start: int, stop: int) -> NDArray[Any]:
    return read_frames(start, stop)[:, index]
