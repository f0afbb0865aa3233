"""The result of every reader: named channels whose samples are read on demand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tapwise import limits
from tapwise.errors import DataError

type RangeReader = Callable[[int, int], NDArray[Any]]  # returns samples start:stop

MAX_LISTED_CHANNELS = 12  # in a message
TRUNCATION_NOTE = "it ends before its header says, so it may be truncated"


@dataclass(frozen=True, kw_only=True)
class TimeAxis:
    """When the samples of a channel were taken. A run is a range of samples with no gap."""

    rate: float | None = None
    is_hardware_rate: bool = False  # from an audio or SigMF header, so its unit is certain
    rate_column: Channel | None = None  # the time column that gave the rate
    gaps: tuple[int, ...] = ()  # the first sample of each run but the first
    run_times: tuple[float, ...] = ()  # seconds at the first sample of each run, if known
    timestamps: tuple[Channel, ...] = ()  # the columns that CSV output repeats
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Channel:
    """A table column, an audio channel or a variable of a data file."""

    numbers: tuple[int, ...]  # 1-based position in the file; an I/Q pair has two
    length: int
    fetch: RangeReader
    name: str = ""
    unit: str = ""
    is_complex: bool = False
    time_axis: TimeAxis = TimeAxis()
    fetch_text: RangeReader | None = None  # the text of dates or times; `fetch` gives seconds
    sigmf_metadata: Mapping[str, Any] | None = None
    error_message: str = ""  # raised only if the channel is selected
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SignalFile:
    """An opened file. `signals` excludes its time and index columns."""

    path: Path
    signals: tuple[Channel, ...]
    time_columns: tuple[Channel, ...] = ()
    channel_noun: str = "column"  # the format's term for a channel
    is_multichannel_signal: bool = False  # as in stereo audio
    companion_files: tuple[Path, ...] = ()  # other files of the same recording
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not any(channel.length for channel in self.signals):
            raise DataError("; ".join([f"{self.path} holds no samples of a signal", *self.notes]))

    def describe_channels(self, *channels: Channel) -> str:
        """Name `channels` for a message: ``column 'input'``, ``channels 1, 2``, ``column 1+2j``."""
        names = [repr(c.name) if c.name else _format_position(*c.numbers) for c in channels]
        if len(names) > MAX_LISTED_CHANNELS:
            names[2:-1] = ["..."]
        return f"{self.channel_noun}{'s' * (len(channels) > 1)} {', '.join(names)}"


def _format_position(number: int, imaginary: int | None = None) -> str:
    return str(number) if imaginary is None else f"{number}+{imaginary}j"


def check_channel_count(path: Path, channel_count: int) -> None:
    if channel_count > limits.MAX_CHANNELS:
        raise DataError(
            f"{path} has {channel_count} channels, and the limit is {limits.MAX_CHANNELS}"
        )


def check_loaded_size(path: Path, byte_count: float) -> None:
    """Refuse a file that is loaded into memory if `byte_count` exceeds the limit."""
    if byte_count > limits.MAX_LOADED_BYTES:
        raise DataError(
            f"{path} unpacks to {byte_count / 2**30:.3g} GiB, and the limit for its format is"
            f" {limits.MAX_LOADED_BYTES >> 30} GiB; save it as WAV or NPY, which are read in blocks"
        )


def make_array_reader(samples: NDArray[Any]) -> RangeReader:
    return lambda start, stop: samples[start:stop]
