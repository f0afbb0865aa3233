"""Diagnostic findings about a recording and its echo."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tapwise.metrics import decibels
from tapwise.ops import Array
from tapwise.tasks.echo.config import DEFAULT_CONFIG
from tapwise.tasks.results import Finding

_CONFIG = DEFAULT_CONFIG.recording
_MAX_LIVE_DELAY = DEFAULT_CONFIG.max_delay


@dataclass
class RecordingStatistics:
    """Measurements of the input signals, accumulated chunk by chunk."""

    sample_rate: float
    sample_count: int
    far_sample_count: int
    far_is_silent: bool = True
    mic_peak: float = 0.0
    peak_sample_count: int = 0
    mic_energy: float = 0.0
    delays: list[int] = field(default_factory=list)

    def add_chunk(self, far: Array, mic: Array) -> None:
        self.far_is_silent = self.far_is_silent and not far.any()
        self.mic_energy += float(mic @ mic)
        magnitudes = np.abs(mic)
        peak = float(magnitudes.max())
        if peak > self.mic_peak:
            self.mic_peak, self.peak_sample_count = peak, 0
        if peak == self.mic_peak:
            self.peak_sample_count += int(np.count_nonzero(magnitudes == peak))


def iter_findings(
    statistics: RecordingStatistics,
    reduction_db: float,
    drift_ppm: float | None,
    highpassed_power: float,
) -> Iterator[Finding]:
    """Yield all findings; ``highpassed_power`` is the microphone's mean after the high-pass."""
    if not statistics.mic_peak:
        yield Finding(
            "silent_mic", "The microphone signal is silent. Check the file and the channel."
        )
        return
    if statistics.far_is_silent:
        yield Finding("silent_far", "The far end is silent, so it has no echo. Check the file.")
    elif not statistics.delays:
        yield Finding(
            "no_echo",
            "No echo of the far end was detected, so any reduction may not be echo. Check that the"
            " two signals are from the same call and have the same sample rate.",
        )
    else:
        yield from _iter_timing_findings(statistics, drift_ppm or 0.0)
        yield from _iter_reduction_findings(statistics, reduction_db)
    if highpassed_power:
        mic_power = statistics.mic_energy / statistics.sample_count
        attenuation_db = float(decibels(mic_power / highpassed_power))
        if attenuation_db >= _CONFIG.min_reported_highpass_db:
            yield Finding(
                "highpass_attenuation",
                f"The high-pass removed another {attenuation_db:.1f} dB of DC offset and low"
                " frequencies, which the reduction does not include.",
                attenuation_db=attenuation_db,
            )


def _iter_timing_findings(statistics: RecordingStatistics, drift_ppm: float) -> Iterator[Finding]:
    """Yield findings on a delay outside the live range, on delay jumps and on clock drift."""
    delays = np.array(statistics.delays) / statistics.sample_rate
    delay, min_delay, max_delay = float(delays[-1]), float(delays.min()), float(delays.max())
    if delay < 0:
        yield Finding(
            "negative_delay",
            f"The echo leads the far end by {-1000 * delay:.0f} ms, so the far end was shifted."
            " The recordings did not start together, or the two signals are swapped.",
            delay_seconds=delay,
        )
    elif delay > _MAX_LIVE_DELAY:
        yield Finding(
            "long_delay",
            f"The echo lags the far end by {delay:.2f} s, so the far end was shifted."
            " That exceeds the delay range of a live canceller.",
            delay_seconds=delay,
        )
    if np.abs(np.diff(delays)).max(initial=0) > _CONFIG.min_reported_jump:
        yield Finding(
            "delay_jump",
            f"The delay jumped, between {1000 * min_delay:.0f} and {1000 * max_delay:.0f} ms."
            " Some echo remains after each jump, until the canceller has realigned.",
            min_delay_seconds=min_delay,
            max_delay_seconds=max_delay,
        )
    if abs(drift_ppm) >= _CONFIG.min_reported_drift_ppm:
        yield Finding(
            "clock_drift",
            f"The delay drifts by about {drift_ppm:+.0f} ppm, which indicates separate loudspeaker"
            " and microphone clocks. The drift was compensated.",
            drift_ppm=drift_ppm,
        )


def _iter_reduction_findings(
    statistics: RecordingStatistics, reduction_db: float
) -> Iterator[Finding]:
    """Yield the likely causes of a low ``reduction_db``."""
    sample_count = statistics.sample_count
    if statistics.peak_sample_count > max(_CONFIG.clipped_fraction * sample_count, 10):
        fraction = statistics.peak_sample_count / sample_count
        yield Finding(
            "clipping",
            f"The microphone clips in {fraction:.1%} of its samples."
            " A linear filter cannot predict clipped echo; record at a lower gain.",
            fraction=fraction,
        )
    missing_duration = (sample_count - statistics.far_sample_count) / statistics.sample_rate
    if missing_duration > _MAX_LIVE_DELAY:
        yield Finding(
            "short_far",
            f"The far end is {missing_duration:.1f} s shorter than the microphone signal, and was"
            " zero-padded.",
            missing_seconds=missing_duration,
        )
    if reduction_db < _CONFIG.low_reduction_db:
        yield Finding(
            "low_reduction",
            f"The level fell by only {reduction_db:z.1f} dB. The remainder is near-end speech and"
            " noise, which are preserved, or nonlinear echo from a distorting loudspeaker or a"
            " gated microphone.",
            reduction_db=reduction_db,
        )
