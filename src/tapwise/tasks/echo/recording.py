"""Echo cancellation of a whole recording."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from tapwise.dsp.delay import STRICT_PEAK_TO_RMS_THRESHOLD, estimate_delay
from tapwise.dsp.source import (
    ProgressCallback,
    SignalLike,
    SignalSource,
    Sink,
    as_source,
    iter_block_ranges,
    read_block,
)
from tapwise.labels import copy_labels, unwrap_labels
from tapwise.metrics import decibels
from tapwise.ops import Array
from tapwise.tasks.echo.canceller import validate_audio, validate_sample_rate, validate_shape
from tapwise.tasks.echo.config import DEFAULT_CONFIG
from tapwise.tasks.echo.findings import RecordingStatistics, iter_findings
from tapwise.tasks.echo.stream import EchoStream
from tapwise.tasks.results import (
    CleaningResult,
    Finding,
    LevelMeter,
    OutputRecorder,
    SummaryRow,
    format_duration,
    format_values,
)

_CONFIG = DEFAULT_CONFIG.recording


@dataclass(frozen=True, kw_only=True, eq=False)
class EchoCancellation(CleaningResult):
    """The output of `cancel_echo`. With several microphones, delay and drift are tuples.

    ``reduction_db`` excludes the high-pass's attenuation. It is the ERLE in far-end single talk;
    near-end speech is preserved, so double talk lowers it.

    Attributes
    ----------
    sample_rate
        In hertz.
    delay
        The final lag of the strongest echo in samples, or None if no echo was detected.
    drift_ppm
        That lag's rate of change in parts per million, or None if no echo was detected.
    far_power
        The far end's mean power in each segment of ``levels``.
    """

    sample_rate: float
    delay: Any
    drift_ppm: Any
    far_power: Array = field(repr=False)

    @property
    def far_level_db(self) -> float | None:
        """The far end's mean power in dB relative to an amplitude of 1, or None if it is silent."""
        return float(decibels(self.far_power.mean())) if self.far_power.any() else None

    def summarize(self, sample_rate: float | None = None) -> list[SummaryRow]:
        rows = [("Far-end level", "silent")]
        if self.far_level_db is not None:
            active = self.far_power > self.far_power.max() / _CONFIG.far_activity_range
            level = f"{self.far_level_db:z.1f} dBFS, active {active.mean():.0%} of the time"
            rows = [("Far-end level", level)]
        delays, drifts = (np.array(each, object, ndmin=1) for each in (self.delay, self.drift_ppm))
        texts = (
            "no echo detected" if delay is None else format_duration(delay, self.sample_rate)
            for delay in delays
        )
        rows.append(("Delay", ", ".join(texts)))
        if known_drifts := [drift for drift in drifts if drift is not None]:
            rows.append(("Drift", f"{format_values(known_drifts, '+z.0f')} ppm"))
        return [*rows, *super().summarize(sample_rate)]

    def to_dict(self) -> dict[str, object]:
        names = "delay", "drift_ppm", "sample_rate", "far_level_db"
        return {name: getattr(self, name) for name in names} | super().to_dict()


class _Chunk(NamedTuple):
    """Aligned samples, with one row per microphone."""

    far_magnitude: Array  # the root mean square over the channels; one-dimensional
    highpassed: Array
    output: Array


def cancel_echo(
    far: SignalLike,
    mic: SignalLike,
    *,
    sample_rate: float,
    highpass: bool = True,
    suppress: bool = True,
    progress: ProgressCallback | None = None,
    sink: Sink | None = None,
) -> EchoCancellation:
    """Remove the echo of ``far`` from ``mic``, as an `EchoCanceller` would, without its latency.

    The two recordings may be offset by up to five seconds in either direction.

    Parameters
    ----------
    far
        The loudspeaker signal, with one row per channel if there are several. It is zero-padded
        if it is shorter than ``mic``.
    mic
        The microphone signal, with one row per microphone if there are several.
    sample_rate
        Of both signals, in hertz.
    highpass
        First remove DC offset and rumble below about 100 Hz.
    suppress
        Attenuate the residual echo and add comfort noise. If false, the output is linear.
    progress
        Called periodically with the completed fraction.
    sink
        Called with each chunk of the output, which is then not stored in ``cleaned``.
    """
    sample_rate = validate_sample_rate(sample_rate)
    far_source, mic_source = (
        as_source("far", unwrap_labels(far)),
        as_source("mic", unwrap_labels(mic)),
    )
    options = {"highpass": highpass, "suppress": suppress}
    recording, chunks = _start_aligned_pass(far_source, mic_source, sample_rate, options)
    shape, segment_size = mic_source.shape, _CONFIG.min_level_duration * sample_rate
    recorder = OutputRecorder(shape, float, sink, min_segment_length=segment_size)
    far_meter = LevelMeter(shape[-1], min_segment_length=segment_size)
    for far_magnitude, *signals in chunks:
        recorder.append(*(signal.reshape(*shape[:-1], -1) for signal in signals))
        far_meter.accumulate(far_magnitude, far_magnitude)
        if progress:
            progress(far_meter.sample_count / shape[-1])
    fields = recorder.collect_fields()
    fields["cleaned"] = copy_labels(fields["cleaned"], mic)
    delays = tuple(each.delays[-1] if each.delays else None for each in recording.statistics)
    drifts = tuple(stream.drift_ppm for stream in recording.streams)
    return EchoCancellation(
        **fields,
        sample_rate=sample_rate,
        delay=delays if len(shape) == 2 else delays[0],
        drift_ppm=drifts if len(shape) == 2 else drifts[0],
        far_power=far_meter.compute_levels().desired,
        findings=_collect_findings(recording, fields["reduction_db"], fields["levels"].desired),
    )


class _RecordingPass:
    """One pass through a recording, with the far end delayed by ``shift`` samples."""

    def __init__(
        self,
        far: SignalSource,
        mic: SignalSource,
        sample_rate: float,
        options: dict[str, Any],
        shift: int,
    ) -> None:
        self._far, self._mic, self._shift = far, mic, shift
        self._chunk_size = int(_CONFIG.chunk_duration * sample_rate)
        channel_count, mic_count = (
            validate_shape("far", far.shape),
            validate_shape("mic", mic.shape),
        )
        self.streams = [
            EchoStream(sample_rate, channel_count, mic_length=mic.shape[-1], **options)
            for _ in range(mic_count)
        ]
        self.statistics = [
            RecordingStatistics(sample_rate, mic.shape[-1], far.shape[-1] + shift)
            for _ in range(mic_count)
        ]

    def __iter__(self) -> Iterator[_Chunk]:
        latency, shift = self.streams[0].latency, self._shift
        for start, stop in iter_block_ranges(0, self._mic.shape[-1] + latency, self._chunk_size):
            far = np.atleast_2d(read_block("far", self._far, start - shift - latency, stop - shift))
            mics = np.atleast_2d(read_block("mic", self._mic, start, stop))
            validate_audio("far", far)
            validate_audio("mic", mics)
            new_far, (highpassed, output) = far[:, latency:], np.empty((2, *mics.shape))
            for index, (stream, mic) in enumerate(zip(self.streams, mics, strict=True)):
                stream.process_samples(new_far, mic, output[index], highpassed[index])
                self.statistics[index].add_chunk(new_far, mic)
                if stream.delay is not None:
                    self.statistics[index].delays.append(stream.delay + shift)
            first = 0 if start else latency
            far_magnitude = np.sqrt(np.square(far[:, first:-latency]).mean(axis=0))
            yield _Chunk(far_magnitude, highpassed[:, first:], output[:, first:])


def _start_aligned_pass(
    far: SignalSource, mic: SignalSource, sample_rate: float, options: dict[str, Any]
) -> tuple[_RecordingPass, Iterator[_Chunk]]:
    """Return a pass whose delay range covers the echo, and the iterator of its output.

    The wide delay search is expensive, so it runs only if the online search finds no causal echo.
    """
    recording = _RecordingPass(far, mic, sample_rate, options, 0)
    chunks = iter(recording)
    buffered_chunks = list(islice(chunks, _CONFIG.buffered_chunk_count))
    lags = [stream.peak_lag for stream in recording.streams if stream.peak_lag is not None]
    lag = min(
        [*lags, *(delay for each in recording.statistics for delay in each.delays)], default=0
    )
    if lag >= 0 and not any(each.delays for each in recording.statistics):
        longest = max(far.shape[-1], mic.shape[-1])
        max_lag = min(int(_CONFIG.max_offset * sample_rate), longest // 2)
        first_mic = mic if len(mic.shape) == 1 else _FirstChannel(mic)
        estimate = estimate_delay(far, first_mic, earliest=-max_lag, latest=max_lag)
        is_live = 0 <= estimate.lag <= DEFAULT_CONFIG.max_delay * sample_rate
        if estimate.confidence <= STRICT_PEAK_TO_RMS_THRESHOLD or (is_live and lags):
            return recording, chain(buffered_chunks, chunks)
        lag = estimate.lag
    elif lag >= 0:
        return recording, chain(buffered_chunks, chunks)
    shift = lag - int(_CONFIG.aligned_delay * sample_rate)
    recording = _RecordingPass(far, mic, sample_rate, options, shift)
    return recording, iter(recording)


class _FirstChannel:
    """Row 0 of a multichannel `SignalSource`."""

    def __init__(self, source: SignalSource) -> None:
        self._source, self.shape, self.dtype = source, source.shape[1:], source.dtype

    def __getitem__(self, index: Any) -> Array:
        return self._source[index][0]


def _collect_findings(
    recording: _RecordingPass, reductions_db: Array | float, highpassed_powers: Array
) -> tuple[Finding, ...]:
    """Return the findings of all microphones; with several, each names its microphone."""
    findings = []
    for index, (stream, statistics) in enumerate(
        zip(recording.streams, recording.statistics, strict=True)
    ):
        reduction_db = float(np.ravel(reductions_db)[index])
        power = np.atleast_2d(highpassed_powers)[index].mean()
        for finding in iter_findings(statistics, reduction_db, stream.drift_ppm, power):
            if len(recording.streams) > 1:
                message = f"Microphone {index + 1}: {finding}"
                finding = Finding(finding.code, message, **finding.values, channel=index)
            findings.append(finding)
    return tuple(findings)
