"""The streaming echo canceller: its public interface, and the validation of its arguments."""

from dataclasses import dataclass
from threading import Lock
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from tapwise import limits
from tapwise.errors import DataError
from tapwise.metrics import decibels
from tapwise.ops import Array
from tapwise.tasks.echo.config import DEFAULT_CONFIG
from tapwise.tasks.echo.serialization import export_stream, import_stream
from tapwise.tasks.echo.stream import EchoStream, compute_stream_latency
from tapwise.validation import convert_samples, require_finite, require_in_range, require_integer

type PcmBytes = bytes | bytearray | memoryview

_FLOAT64 = np.dtype(float)
_PCM_DTYPE = np.dtype("<i2")
_PCM_FULL_SCALE = 32768
_BYTES_TYPES = bytes, bytearray, memoryview
_PCM_BUFFER_FORMATS = {order + code for order in ("", "@", "=", "<") for code in "Bbch"}


@dataclass(frozen=True, kw_only=True)
class EchoStatus:
    """The state of an `EchoCanceller`. With several microphones each field is a tuple.

    Attributes
    ----------
    erle_db
        The linear stage's ERLE over the last second or so of far-end single talk.
    is_converged
        Whether an echo is detected, that ERLE is at least 6 dB, and no delay jump is pending.
    near_end_probability
        That the newest block contains near-end speech, as opposed to echo or stationary noise.
    delay, drift_ppm
        As the properties of `EchoCanceller`.
    """

    erle_db: Any = 0.0
    is_converged: Any = False
    near_end_probability: Any = 0.0
    delay: Any = None
    drift_ppm: Any = None


class EchoCanceller:
    """Removes a loudspeaker's echo from a live microphone signal, with no tuning.

    It finds delays of up to one second, follows clock drift, delay jumps and changes of the
    room, and preserves near-end speech. The levels of the two signals do not matter.

    Parameters
    ----------
    sample_rate
        Of both signals, in hertz.
    highpass
        First remove DC offset and rumble below about 100 Hz. That also thins a deep voice.
    suppress
        Attenuate the residual echo and add comfort noise. If false, the output is linear.
    far_channels, mic_channels
        The number of interleaved channels in PCM bytes. Arrays have one row per channel.

    Attributes
    ----------
    latency
        The number of samples by which the output lags the input: at 16 kHz 19 ms, or 11 ms with
        ``suppress=False``.
    """

    def __init__(
        self,
        *,
        sample_rate: float,
        highpass: bool = True,
        suppress: bool = True,
        far_channels: int = 1,
        mic_channels: int = 1,
    ) -> None:
        require_integer(
            1, limits.MAX_ECHO_CHANNELS, far_channels=far_channels, mic_channels=mic_channels
        )
        self.sample_rate = validate_sample_rate(sample_rate)
        self.highpass, self.suppress = bool(highpass), bool(suppress)
        self.far_channels, self.mic_channels = int(far_channels), int(mic_channels)
        self.latency = compute_stream_latency(self.sample_rate, suppress=self.suppress)
        # Two locks, so that `push_far` never waits for a block to be processed.
        self._inbox_lock, self._stream_lock = Lock(), Lock()
        self.reset()

    def __repr__(self) -> str:
        settings = f"highpass={self.highpass}, suppress={self.suppress}"
        return f"EchoCanceller(sample_rate={self.sample_rate:g}, {settings})"

    def reset(self) -> None:
        """Discard the echo path, the delay estimate and all buffered samples."""
        # Compiling and allocating here keeps both out of the first audio callback.
        spare_streams = [self._create_stream(self.far_channels) for _ in range(self.mic_channels)]
        with self._stream_lock, self._inbox_lock:
            self._spare_streams = spare_streams
            self._streams: list[EchoStream] = []  # one per microphone, from its first block on
            self._inbox: list[Array] = []  # far-end blocks that the streams have not received
            self._inbox_size = 0
            self._far_channel_count = 0  # until the first far-end block

    @property
    def status(self) -> EchoStatus:
        """A snapshot for barge-in logic and monitoring. Any thread may read it."""
        with self._stream_lock:
            rows = [vars(_measure_status(stream)) for stream in self._streams]
        if len(rows) < 2:
            return EchoStatus(**rows[0]) if rows else EchoStatus()
        return EchoStatus(**{name: tuple(row[name] for row in rows) for name in rows[0]})

    @property
    def delay(self) -> Any:
        """The lag of the strongest echo in samples, to 0.25 ms, or None until it is detected."""
        return self.status.delay

    @property
    def drift_ppm(self) -> Any:
        """The delay's rate of change in parts per million, or None until an echo is detected."""
        return self.status.drift_ppm

    def process(self, far: ArrayLike, mic: ArrayLike) -> Array:
        """Return ``mic`` without the echo of ``far``, as float64, delayed by `latency` samples.

        Both signals have the same length, and one row per channel if there are several. Calls may
        have any lengths; the result is the same.
        """
        if (
            type(far) is np.ndarray is type(mic)
            and far.dtype is _FLOAT64 is mic.dtype
            and far.strides == (8,) == mic.strides
            and len(far) == len(mic)
        ):
            output = np.empty(len(mic))
            with self._stream_lock:
                is_mono = self._far_channel_count == 1 == len(self._streams)
                if (
                    is_mono
                    and not self._inbox
                    and self._streams[0].try_direct_call(far, mic, output)
                ):
                    return output
        far, mic = _convert_array("far", far), _convert_array("mic", mic)
        if far.shape[-1] != mic.shape[-1]:
            raise DataError(
                f"far has {far.shape[-1]} samples but mic has {mic.shape[-1]}; pass as many of"
                " each, or use push_far and process_mic"
            )
        return self._process_block(far, mic)

    def push_far(self, block: ArrayLike | PcmBytes) -> None:
        """Queue the next far-end samples, no later than they are played.

        ``block`` is an array, or interleaved 16-bit little-endian PCM. Blocks may have any
        lengths, and may come from another thread than the calls of `process_mic`.
        """
        samples = _decode_block("far", block, self.far_channels).astype(np.float32)
        max_size = limits.MAX_ECHO_QUEUE_SECONDS * self.sample_rate
        with self._inbox_lock:
            queued_size = self._inbox_size + sum(each.queue.size for each in self._streams[:1])
            if queued_size + samples.shape[-1] > max_size:
                raise DataError(
                    f"over {limits.MAX_ECHO_QUEUE_SECONDS} s of the far end would be queued; call"
                    " process_mic as it plays (with zeros while muted), or reset()"
                )
            self._set_far_channel_count(samples)
            self._inbox.append(samples)
            self._inbox_size += samples.shape[-1]

    @overload
    def process_mic(self, block: PcmBytes) -> bytes: ...  # type: ignore[overload-overlap]
    @overload
    def process_mic(self, block: ArrayLike) -> Array: ...
    def process_mic(self, block: Any) -> Any:
        """Return the next microphone samples without echo, delayed by `latency` samples.

        The output has the type, the dtype and the length of ``block``. Where `push_far` has
        queued nothing, the far end counts as silent.
        """
        output = self._process_block(None, _decode_block("mic", block, self.mic_channels))
        if isinstance(block, _BYTES_TYPES):
            return type(block)(_quantize(_PCM_FULL_SCALE * output.T, _PCM_DTYPE).tobytes())
        dtype = block.dtype if isinstance(block, np.ndarray) else output.dtype
        return _quantize(output, dtype) if dtype.kind == "i" else output.astype(dtype, copy=False)

    def _process_block(self, far: Array | None, mic: Array) -> Array:
        """Process validated signals; a ``far`` of None is taken from the queue."""
        output = np.empty(mic.shape)
        with self._stream_lock:
            streams = self._streams
            mic_count = len(mic) if mic.ndim == 2 else 1
            if streams and mic_count != len(streams):
                raise _create_channel_error("mic", mic_count, len(streams))
            with self._inbox_lock:
                if far is not None:
                    self._set_far_channel_count(far)
                blocks, self._inbox, self._inbox_size = self._inbox, [], 0
                channel_count = self._far_channel_count or self.far_channels
            # The streams are replaced only if the far end, silent so far, has other channels.
            if not streams or channel_count != len(streams[0].state.far):
                streams = self._streams = [
                    self._take_stream(channel_count) for _ in range(mic_count)
                ]
            for index, stream in enumerate(streams):
                for block in blocks:
                    stream.queue.append(block)
                if mic.ndim == 1:
                    stream.process_samples(far, mic, output)
                else:
                    stream.process_samples(far, mic[index], output[index])
        return output

    def _set_far_channel_count(self, far: Array) -> None:
        channel_count = len(far) if far.ndim == 2 else 1
        if self._far_channel_count not in (0, channel_count):
            raise _create_channel_error("far", channel_count, self._far_channel_count)
        self._far_channel_count = channel_count

    def _take_stream(self, channel_count: int) -> EchoStream:
        """Return an unused stream for a far end of ``channel_count`` channels."""
        if self._spare_streams and channel_count == self.far_channels:
            return self._spare_streams.pop()
        return self._create_stream(channel_count)

    def _create_stream(self, channel_count: int) -> EchoStream:
        return EchoStream(
            self.sample_rate,
            channel_count,
            highpass=self.highpass,
            suppress=self.suppress,
            detect=True,
        )

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the settings, as JSON values, and copies of all state arrays."""
        names = "sample_rate", "highpass", "suppress", "far_channels", "mic_channels"
        with self._stream_lock, self._inbox_lock:
            settings = {name: getattr(self, name) for name in names}
            settings |= {"far_channel_count": self._far_channel_count, "streams": []}
            inbox = [np.zeros((self._far_channel_count, 0), np.float32), *self._inbox]
            arrays = {"inbox": np.hstack([np.atleast_2d(block) for block in inbox])}
            for index, stream in enumerate(self._streams):
                scalars, stream_arrays = export_stream(stream)
                settings["streams"].append(scalars)
                arrays |= {f"{index}.{name}": each.copy() for name, each in stream_arrays.items()}
        return settings, arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Array]]) -> None:
        settings, arrays = dict(state[0]), state[1]
        channel_count, stream_scalars = settings.pop("far_channel_count"), settings.pop("streams")
        limit = limits.MAX_ECHO_CHANNELS
        require_integer(0, limit, far_channel_count=channel_count, mic_count=len(stream_scalars))
        EchoCanceller.__init__(self, **settings)
        self._far_channel_count = channel_count
        if arrays["inbox"].size:
            self.push_far(arrays["inbox"])
        for index, scalars in enumerate(stream_scalars):
            prefix = f"{index}."
            own = {name.removeprefix(prefix): each for name, each in arrays.items()}
            stream = self._take_stream(validate_shape("far", own["far"].shape))
            import_stream(stream, scalars, own)
            self._streams.append(stream)


def _measure_status(stream: EchoStream) -> EchoStatus:
    mic_energy, linear_energy = stream.status.mic_energy, stream.status.linear_energy
    has_erle = stream.delay is not None and mic_energy > 0 and linear_energy > 0
    erle_db = float(decibels(mic_energy / linear_energy)) if has_erle else 0.0
    is_aligned = not stream.checkpoint.status.remaining_attempts
    return EchoStatus(
        erle_db=erle_db,
        is_converged=is_aligned and erle_db >= DEFAULT_CONFIG.erle.converged_db,
        near_end_probability=stream.near_end_probability,
        delay=stream.delay,
        drift_ppm=stream.drift_ppm,
    )


def _create_channel_error(name: str, count: int, expected_count: int) -> DataError:
    return DataError(
        f"{name} has {count} channels but had {expected_count} before; call reset() to start again"
    )


def _decode_block(name: str, block: Any, channel_count: int) -> Array:
    """Return validated float samples from an array, or from PCM bytes scaled to ±1."""
    if not isinstance(block, _BYTES_TYPES):
        if isinstance(block, np.ndarray) and block.dtype.kind in "ub":
            raise DataError(
                f"{name} has dtype {block.dtype}, but audio is signed; pass floats, signed"
                " integers or 16-bit PCM bytes"
            )
        return _convert_array(name, block)
    if isinstance(block, memoryview) and block.format not in _PCM_BUFFER_FORMATS:
        raise DataError(
            f"{name} is a memoryview of format {block.format!r}, not 16-bit PCM; pass"
            " np.asarray(block) instead"
        )
    data, frame_size = bytes(block), _PCM_DTYPE.itemsize * channel_count
    if len(data) % frame_size:
        raise DataError(
            f"{name} has {len(data)} bytes, which is not a multiple of {frame_size}; pass whole"
            f" frames of 16-bit PCM, with {name}_channels={channel_count} samples each"
        )
    samples = np.frombuffer(data, _PCM_DTYPE) / _PCM_FULL_SCALE
    return samples if channel_count == 1 else samples.reshape(-1, channel_count).T


def _convert_array(name: str, values: Any) -> Array:
    """Return ``values`` as a validated float array of one or two dimensions."""
    if not (type(values) is np.ndarray and values.dtype.char == "d" and values.ndim == 1):
        if isinstance(values, _BYTES_TYPES):
            raise DataError(
                f"{name} is {type(values).__name__}, not an array; pass 16-bit PCM to push_far and"
                f" process_mic, or convert it with np.frombuffer({name}, np.int16)"
            )
        values = convert_samples(name, values)
        validate_shape(name, values.shape)
    validate_audio(name, values)
    return values


def _quantize(samples: Array, dtype: np.dtype[Any]) -> Array:
    bounds = np.iinfo(dtype)
    return np.minimum(np.maximum(np.rint(samples), bounds.min), bounds.max).astype(dtype)


def validate_sample_rate(sample_rate: float) -> float:
    require_in_range(*limits.ECHO_SAMPLE_RATE_RANGE, sample_rate=sample_rate)
    return float(sample_rate)


def validate_shape(name: str, shape: tuple[int, ...]) -> int:
    """Return the channel count of a signal, or raise `DataError` for an unsupported ``shape``."""
    channel_count = shape[0] if len(shape) == 2 else 1
    if len(shape) > 2 or not 1 <= channel_count <= limits.MAX_ECHO_CHANNELS:
        raise DataError(
            f"{name} must have shape (samples,) or (channels, samples), with 1 to"
            f" {limits.MAX_ECHO_CHANNELS} channels, not {shape}; time is the last axis"
        )
    return channel_count


def validate_audio(name: str, samples: Array) -> None:
    """Raise `DataError` unless ``samples`` are real, finite and within the amplitude limit."""
    if samples.dtype.kind == "c":
        raise DataError(f"{name} is complex, but audio is real; for baseband signals use `cancel`")
    limit = limits.MAX_ECHO_AMPLITUDE
    if np.vdot(samples, samples) <= limit**2:  # a single pass accepts most input
        return
    require_finite(name, samples)
    if (peak := np.abs(samples).max()) > limit:
        raise DataError(f"{name} reaches {peak:g}; scale it to at most {limit:g}")
