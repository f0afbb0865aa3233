"""Time-delay estimation by generalised cross-correlation with partial whitening (GCC-SCOT)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.convolution import compute_moving_sum
from tapwise.dsp.source import SignalSource, read_centered

MAX_SEARCH_LAG = 1 << 16  # default search range on each side of lag 0
PEAK_TO_RMS_THRESHOLD = 8.0  # unrelated signals peak at 4 to 6 times the correlation's RMS
STRICT_PEAK_TO_RMS_THRESHOLD = 12.0  # where no fit confirms the lag: unrelated speech reaches 11
WHITENING_EXPONENT = 0.8  # 1 would weight noise-only bands as much as the others
TAPER_FRACTION = 1 / 8  # of a frame, at each end: abrupt edges would correlate with each other
MIN_FRAME_SIZE = 1 << 14
PERIODIC_PEAK_RATIO = (
    0.8  # a peak this close to the maximum may be its repeat, one input period away
)
PEAK_WIDTH = 8
NONCAUSAL_LAG_PENALTY = 4  # among repeated peaks, a negative lag is the less probable


@dataclass(frozen=True)
class DelayEstimate:
    """``d[n]`` most resembles ``x[n - lag]``.

    ``confidence`` is the correlation peak divided by the RMS expected of unrelated signals at that
    lag. The lag is that of the strongest path, so a response may begin somewhat earlier.
    """

    lag: int
    confidence: float

    @property
    def found(self) -> bool:
        """Whether the peak is statistically significant."""
        return self.confidence >= PEAK_TO_RMS_THRESHOLD


class CrossCorrelator:
    """Accumulates spectra over frames, to estimate a lag from ``earliest`` to ``latest``."""

    def __init__(self, *, earliest: int, latest: int, frame: int) -> None:
        self._lags = np.arange(latest, earliest - 1, -1)
        self._fft_size = 1 << (frame + latest - earliest - 1).bit_length()
        from_edge = np.minimum(np.arange(frame), np.arange(frame)[::-1]) + 0.5
        ramp = np.minimum(from_edge / (TAPER_FRACTION * frame), 1)
        self._taper = np.sin(np.pi / 2 * ramp) ** 2
        self._cross_spectrum: Any = 0.0
        self._x_power: Any = 0.0
        self._d_power: Any = 0.0
        self._overlap_power: Any = 0.0  # per channel and lag: power of x overlapping d's frames
        self._stationary_power: Any = 0.0  # the same for a stationary x of equal power
        self._is_complex = False

    def add(self, x: NDArray[Any], d: NDArray[Any], *, keep: float = 1.0) -> None:
        """Add a frame of ``d``, after scaling earlier frames by the forgetting factor ``keep``.

        ``x`` has a row per channel. It starts ``latest`` samples before the frame, and ends
        ``earliest`` samples before the frame does.
        """
        self._is_complex = np.iscomplexobj(x) or np.iscomplexobj(d)
        transform = np.fft.fft if self._is_complex else np.fft.rfft
        x_spectrum = transform(x, self._fft_size)
        d_spectrum = transform(d * self._taper, self._fft_size)
        self._cross_spectrum = keep * self._cross_spectrum + x_spectrum * d_spectrum.conj()
        self._x_power = keep * self._x_power + np.abs(x_spectrum) ** 2
        self._d_power = keep * self._d_power + np.abs(d_spectrum) ** 2
        energy, frame, weight = np.abs(x) ** 2, len(d), np.vdot(d, d).real
        self._overlap_power = keep**2 * self._overlap_power + weight / frame * compute_moving_sum(
            energy, frame
        )
        self._stationary_power = keep**2 * self._stationary_power + weight * energy.mean(axis=-1)

    def delay(self) -> DelayEstimate:
        """Estimate the lag. Its confidence is 0 until x and d have been non-zero in one frame."""
        if not np.any(self._cross_spectrum):
            return DelayEstimate(lag=int(self._lags[np.abs(self._lags).argmin()]), confidence=0.0)
        level = np.sqrt(self._x_power) * np.sqrt(self._d_power)
        # Each channel is scaled by its own peak, so that its weight is independent of its level.
        max_level = level.max(axis=-1, keepdims=True) + np.finfo(float).tiny
        whitened = (
            self._cross_spectrum
            / max_level
            * (level / max_level + np.finfo(float).eps) ** -WHITENING_EXPONENT
        )
        inverse = np.fft.ifft if self._is_complex else np.fft.irfft
        power = np.abs(inverse(whitened, self._fft_size)) ** 2
        peak = self._select_peak(power[:, : len(self._lags)].sum(axis=0))
        # A short burst in x overlaps d at some lags only, where the noise floor is above average.
        overlap_ratio = self._overlap_power[:, peak] / (
            self._stationary_power + np.finfo(float).tiny
        )
        noise_floor = power.mean(axis=-1) @ np.maximum(overlap_ratio, 1)
        return DelayEstimate(
            int(self._lags[peak]), float(np.sqrt(power[:, peak].sum() / noise_floor))
        )

    def _select_peak(self, power: NDArray[Any]) -> int:
        """Return the index of the maximum or, for a periodic input, of its earliest repeat."""
        candidates = np.flatnonzero(power >= PERIODIC_PEAK_RATIO**2 * power.max())
        lags = self._lags[candidates]
        nearest = candidates[np.maximum(lags, -NONCAUSAL_LAG_PENALTY * lags).argmin()]
        same_peak = candidates[np.abs(candidates - nearest) <= PEAK_WIDTH]
        return int(same_peak[power[same_peak].argmax()])


def estimate_delay(
    x: SignalSource, d: SignalSource, *, earliest: int | None = None, latest: int | None = None
) -> DelayEstimate:
    """Estimate the lag at which ``d`` most resembles ``x``, negative if ``d`` leads.

    The signals are real or complex, of any lengths and offsets, and ``x`` may have a row per
    channel. They are read once, a frame at a time, so memory depends only on the lag range.
    By default that range is half the longer signal each way, up to `MAX_SEARCH_LAG`.
    """
    length = d.shape[-1]
    radius = min(MAX_SEARCH_LAG, max(x.shape[-1], length) // 2)
    earliest = -radius if earliest is None else earliest
    latest = max(radius, earliest) if latest is None else latest
    earliest = min(earliest, latest)
    frame = min(length, max(latest - earliest, MIN_FRAME_SIZE))
    correlator = CrossCorrelator(earliest=earliest, latest=latest, frame=frame)
    hop = frame - int(TAPER_FRACTION * frame)
    for start in [*range(0, length - frame, hop), length - frame]:
        x_frame = read_centered("x", x, start - latest, start + frame - earliest)
        correlator.add(x_frame, read_centered("d", d, start, start + frame)[0])
    return correlator.delay()
