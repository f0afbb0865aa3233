"""The result of `cancel`, `remove_hum` and `enhance_lines`, and its blockwise construction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tapwise.algorithms.base import LINEAR, Term
from tapwise.dsp.source import (
    ComputedSource,
    SignalLike,
    SignalSource,
    Sink,
    as_source,
    count_channels,
    iter_block_ranges,
    read_block,
)
from tapwise.dsp.spectra import estimate_psd
from tapwise.errors import ParameterError
from tapwise.labels import copy_labels
from tapwise.ops import Array
from tapwise.tasks.results import (
    CleaningResult,
    Comparison,
    OutputRecorder,
    SummaryRow,
    format_decibels,
    format_duration,
    format_lag_range,
    format_values,
)
lazy from tapwise.engines.wrappers import expand_basis
lazy from tapwise.estimation import apply_response

_MAX_PSD_FRAME_SIZE, _MIN_PSD_FRAME_COUNT = 1 << 14, 8
_MAX_PSD_SAMPLES = 1 << 21  # a longer recording contributes evenly spaced blocks


@dataclass(frozen=True, eq=False)
class Predictor:
    """The final model of one output's interference, with a row of ``response`` per basis term."""

    response: Array
    delay: int
    offset: float | complex
    drift_ppm: float | None = None
    frequency_offset: float | None = None
    basis: tuple[Term, ...] = LINEAR

    def predict(self, x: SignalSource) -> Array:
        return self.offset + apply_response(
            expand_source(x, self.basis), self.response, self.delay, drift_ppm=self.drift_ppm,
            frequency_offset=self.frequency_offset,
        )  # fmt: skip


def expand_source(x: SignalSource, basis: tuple[Term, ...]) -> SignalSource:
    """A source with the channels of ``x`` for each term of ``basis`` in turn."""

    def read(start: int, stop: int) -> Array:
        return expand_basis(np.atleast_2d(read_block("x", x, start, stop)), basis)

    shape = count_channels(x) * len(basis), x.shape[-1]
    return x if basis == LINEAR else ComputedSource(read, shape, np.result_type(x.dtype, float))


@dataclass(frozen=True, kw_only=True, eq=False)
class Cancellation(CleaningResult):
    """A recording with its interference removed. See `CleaningResult` for the other fields.

    With several outputs, ``delay`` and ``taps`` are common to all, and the fields that may be None
    are tuples.

    Attributes
    ----------
    interference_reduction_db
        The power that was removed over the expected power of its estimation error. It concerns
        the hum, or the part of d that is linear in x. None where it cannot be estimated.
    response, delay, taps
        The filter's taps at the end of the recording, for lags ``delay`` to ``delay + taps - 1``
        of the references; a negative lag means that d leads. All are None if no filter ran.
    peak_lag
        The lag of the strongest path from the references, or None if d is unrelated to them.
    drift_ppm, frequency_offset
        The clock drift, and the carrier offset in cycles per sample, that were compensated.
    offset
        The constant that was subtracted from d.
    hum_frequency
        The fundamental of the removed hum in hertz, or None.
    spectra
        The power spectral densities of d and of the output, against cycles per sample.
    """

    interference_reduction_db: Any = None
    response: Array | None = field(default=None, repr=False)
    delay: int | None = None
    taps: int | None = None
    peak_lag: Any = None
    drift_ppm: Any = None
    frequency_offset: Any = None
    offset: Any = 0.0
    hum_frequency: float | None = None
    spectra: Comparison = field(repr=False)
    _predictors: tuple[Predictor | None, ...] = field(default=(), repr=False)

    def predict(self, x: SignalLike) -> Any:
        """The interference, offset included, that new references ``x`` would cause in d."""
        if not self._predictors:
            raise ParameterError("predict needs a result of cancel, which has references")
        source = as_source("x", x)
        silence = np.zeros(source.shape[-1])
        rows = np.array([each.predict(source) if each else silence for each in self._predictors])
        return copy_labels(rows if np.ndim(self.reduction_db) else rows[0], x)

    def summarize(self, sample_rate: float | None = None) -> list[SummaryRow]:
        rows = []
        if self.hum_frequency is not None:
            rows.append(("Hum", f"{self.hum_frequency:.2f} Hz"))
        if reductions := _drop_none(self.interference_reduction_db):
            reduction = format_decibels(reductions)
            subject = "what is linear in x" if self.hum_frequency is None else "the hum"
            rows.append(("Interference", f"{reduction} removed from {subject}, estimated"))
        if isinstance(self.peak_lag, int):
            rows.append(("Delay", format_duration(self.peak_lag, sample_rate)))
        if self.delay is not None and self.taps is not None:
            rows.append(("Filter", format_lag_range(self.delay, self.taps)))
        if drifts := _drop_none(self.drift_ppm):
            rows.append(("Drift", f"{format_values(drifts, '+.1f')} ppm"))
        return rows + super().summarize(sample_rate)

    def to_dict(self) -> dict[str, object]:
        names = (
            "interference_reduction_db", "response", "delay", "taps", "peak_lag", "drift_ppm",
            "frequency_offset", "offset", "hum_frequency",
        )  # fmt: skip
        return {name: getattr(self, name) for name in names} | super().to_dict()


def _drop_none(values: Any) -> list[float]:
    return [value for value in np.ravel(values) if value is not None]


class Subtractor(OutputRecorder):
    """Subtracts consecutive blocks of interference, and ``offset``, from ``d``.

    Levels and spectra are measured around ``mean``. Both have a row per channel of ``d``.
    """

    def __init__(
        self, d: SignalSource, dtype: DTypeLike, sink: Sink | None, mean: Array, offset: Any = 0.0
    ) -> None:
        super().__init__(d.shape, dtype, sink)
        self._d, self._mean, self._offset, self._dtype = d, mean, offset, dtype
        longest_frame = max(d.shape[-1] // _MIN_PSD_FRAME_COUNT, 2)
        self._frame_size = min(1 << longest_frame.bit_length() - 1, _MAX_PSD_FRAME_SIZE)
        self._frequencies, self._psd_sum, self._psd_sample_count = np.zeros(0), np.zeros(()), 0

    def subtract(self, interference: Array, centered: Array | None = None) -> None:
        """Process the next samples. ``centered`` replaces ``d - mean`` in the measurements."""
        for start, stop in iter_block_ranges(0, interference.shape[-1]):
            first, shape = self.meter.sample_count, (*self._d.shape[:-1], stop - start)
            block = np.atleast_2d(read_block("d", self._d, first, first + stop - start))
            before = block - self._mean if centered is None else centered[:, start:stop]
            removed = interference[..., start:stop]
            both = np.array([before, before - removed], self._dtype).reshape(2, *shape)
            self.append(both[0], both[1], (block - self._offset - removed).reshape(shape))
            if self._psd_sample_count * np.prod(self._d.shape) <= _MAX_PSD_SAMPLES * first:
                self._frequencies, psd = estimate_psd(both, self._frame_size)
                self._psd_sum = self._psd_sum + (stop - start) * psd
                self._psd_sample_count += stop - start

    def build_result(self, d: SignalLike, **fields: Any) -> Cancellation:
        """The result, whose output has the pandas or xarray labels of the caller's ``d``."""
        fields |= self.collect_fields()
        fields["cleaned"] = copy_labels(fields["cleaned"], d)
        spectra = Comparison(self._frequencies, *self._psd_sum / self._psd_sample_count)
        return Cancellation(spectra=spectra, **fields)
