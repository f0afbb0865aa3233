"""What `estimate_system` returns, in the units of x and d."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.source import (
    ComputedSource,
    SignalSource,
    count_channels,
    is_complex,
    iter_block_ranges,
    read_centered,
)
from tapwise.errors import DataError
from tapwise.estimation.conditioning import Alignment, SignalPair
from tapwise.estimation.model import Model
from tapwise.estimation.validation import Uncertainty
from tapwise.estimation.weights import SampleWeights
from tapwise.ops import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class SystemEstimate:
    """``d[n] ≈ baseline(n) + sum(response[c, k] * aligned_x[c, n - delay - k])``."""

    recording: SignalPair
    model: Model
    uncertainty: Uncertainty
    weights: SampleWeights  # of the rows fitted or, for a long recording, of an excerpt of them
    rows: range  # of d: after the last change, and without the edges whose x is unknown
    extent: range  # the lags at which a response was found, whichever were requested
    excluded_lag: int | None  # of a further path that the window could not reach

    changed_at: int | None
    is_time_varying: bool
    is_related: bool
    explained: float  # the fraction of d's power predicted on held-out rows
    noise_variance: float  # normalised

    @property
    def lags(self) -> range:
        return self.model.lags

    @property
    def delay(self) -> int:
        return self.model.lags.start

    @property
    def period(self) -> int | None:
        """The period of x in samples, if it repeats."""
        return self.recording.period

    @property
    def gain(self) -> NDArray[np.float64]:
        """The factor from normalised taps to those in the units of x and d, as a column."""
        return self.recording.gain

    @property
    def response(self) -> Array:
        return self.gain * self.model.taps

    @property
    def std(self) -> NDArray[np.float64]:
        return self.gain * np.sqrt(self.uncertainty.variances)

    @property
    def offset(self) -> float | complex:
        """The constant in d, for a response that is applied to x with its mean."""
        offset = self.baseline(0, 1)[0] - (self.response * self.recording.x.statistics.mean).sum()
        return np.asarray(offset, self.recording.dtype).item()

    @property
    def trend(self) -> float | complex:
        """The slope in d, per sample."""
        return (self.model.slope * self.recording.d.statistics.scale).item()

    @property
    def drift_ppm(self) -> float | None:
        """By how much the clock of d is faster than that of x."""
        return 1e6 * self.recording.alignment.drift or None

    @property
    def frequency_offset(self) -> float | None:
        """The carrier frequency of d less that of x, in cycles per sample."""
        return self.recording.alignment.frequency_offset or None

    @property
    def degrees_of_freedom(self) -> float:
        return self.model.dof

    @property
    def noise_std(self) -> float:
        return float(np.sqrt(self.noise_variance) * self.recording.d.statistics.scale.item())

    @property
    def outlier_fraction(self) -> float:
        return float(self.weights.is_outlier.mean())

    @property
    def aligned_x(self) -> SignalSource:
        """`read_aligned_x` as a source, up to the end of x."""
        shape = self.recording.channel_count, self.recording.x_rows.stop
        return ComputedSource(self.read_aligned_x, shape, self.recording.dtype)

    def read_aligned_x(self, start: int, stop: int) -> Array:
        """Read x on the clock of d, centred and with sentinels masked; extended past its ends."""
        block = self.recording.read_x(start, stop, self.model.extensions)
        return block * self.recording.x.statistics.scale

    def read_d(self, start: int, stop: int) -> Array:
        """Read d with its sentinels replaced by the model's output."""
        block = self.recording.d.read_masked(start, stop)[0]
        is_sentinel = self.recording.d.find_sentinels(range(start, stop))
        if is_sentinel.any():
            return np.where(
                is_sentinel, self.predict(start, stop) + self.baseline(start, stop), block
            )
        return block

    def predict(self, start: int, stop: int) -> Array:
        """Compute the contribution of `read_aligned_x` to samples ``start:stop`` of d."""
        prediction = self.model.predict(self.recording, range(start, stop))
        return prediction * self.recording.d.statistics.scale.item()

    def baseline(self, start: int, stop: int) -> Array:
        """Compute the offset and trend that go with `predict`."""
        statistics = self.recording.d.statistics
        line = self.model.compute_baseline(range(start, stop))
        return statistics.mean.item() + statistics.scale.item() * line


def apply_response(
    x: SignalSource,
    response: ArrayLike,
    delay: int,
    *,
    drift_ppm: float | None = None,
    frequency_offset: float | None = None,
) -> Array:
    """Compute ``sum(response[c, k] * aligned_x[c, n - delay - k])`` for as many samples as x has.

    x is zero outside its ends. Its drift and frequency offset are applied before the response.
    """
    taps = np.atleast_2d(response)
    if count_channels(x) != len(taps):
        raise DataError(
            f"x has {count_channels(x)} channels but the response has {len(taps)};"
            " pass the inputs that were fitted, shaped (inputs, samples)"
        )
    alignment = Alignment((drift_ppm or 0) / 1e6, frequency_offset or 0)
    dtype = complex if is_complex(x, taps) or frequency_offset else float
    output = np.empty(x.shape[-1], dtype)
    read = partial(read_centered, "x", x, offset=0)
    for start, stop in iter_block_ranges(0, len(output), max(8 * taps.shape[1], 1 << 16)):
        first, last = start - delay - taps.shape[1] + 1, stop - delay
        inputs = alignment.resample(read, first, last).astype(dtype)
        if frequency_offset:
            inputs *= alignment.compute_carrier(first, last)
        output[start:stop] = ConvolutionOperator(inputs, taps.shape[1]).convolve(taps)
    return output
