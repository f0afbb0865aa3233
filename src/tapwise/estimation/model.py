"""A response in a window of lags, in the normalised units of a `SignalPair`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.estimation.conditioning import Extension, Extensions, SignalPair
from tapwise.estimation.priors import Prior
from tapwise.ops import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """``d[n] = offset + slope * n + sum(taps * x[n - lags])``. Taps have a row per channel."""

    lags: range
    taps: Array
    prior: Prior
    tap_dof: NDArray[np.float64]  # the fraction of each tap that the data determine
    extensions: Extensions = (Extension.CONTINUATION, Extension.CONTINUATION)
    offset: complex = 0.0
    slope: complex = 0.0
    has_trend: bool = True

    @classmethod
    def create_empty(cls, recording: SignalPair, lags: range) -> Self:
        zeros = np.zeros((recording.channel_count, len(lags)))
        return cls(
            lags=lags,
            taps=zeros.astype(recording.dtype),
            prior=Prior(variances=zeros),
            tap_dof=zeros,
        )

    @property
    def dof(self) -> float:
        """The effective number of parameters."""
        return float(self.tap_dof.sum())

    @property
    def nuisance_count(self) -> int:
        return 1 + self.has_trend

    @property
    def support(self) -> range:
        """The lags from the first to the last non-zero tap."""
        indices = np.flatnonzero(self.taps.any(axis=0))
        return self.lags[indices[0] : indices[-1] + 1] if len(indices) else self.lags[:0]

    @property
    def peak_lag(self) -> int:
        return self.lags[int(np.abs(self.taps).max(axis=0).argmax())]

    def move_window(self, lags: range) -> Self:
        """Return the same model on ``lags``, with zero taps and variances where they are new."""
        indices = np.arange(lags.start, lags.stop) - self.lags.start
        is_known = (indices >= 0) & (indices < len(self.lags))
        taps, variances, tap_dof = (
            values.take(indices, axis=1, mode="clip") * is_known
            for values in (self.taps, self.prior.variances, self.tap_dof)
        )
        prior = replace(self.prior, variances=variances)
        return replace(self, lags=lags, taps=taps, prior=prior, tap_dof=tap_dof)

    def read_inputs(self, recording: SignalPair, rows: range) -> Array:
        """Read the samples of x that ``rows`` depend on."""
        start, stop = rows.start - self.lags[-1], rows.stop - self.lags[0]
        return recording.read_x(start, stop, self.extensions)

    def predict(self, recording: SignalPair, rows: range) -> Array:
        """Compute the contribution of x to ``rows`` of d, without offset and trend."""
        inputs = self.read_inputs(recording, rows)
        return ConvolutionOperator(inputs, len(self.lags)).convolve(self.taps)

    def compute_baseline(self, rows: range) -> Array:
        return self.offset + self.slope * np.arange(rows.start, rows.stop)

    def compute_residual(self, recording: SignalPair, rows: range) -> Array:
        return recording.read_d(rows) - self.compute_baseline(rows) - self.predict(recording, rows)

    def add_baseline(self, indices: Array, residual: Array, weights: NDArray[np.float64]) -> Self:
        """Add the weighted least-squares line through ``residual``, sampled at ``indices``."""
        if not weights.any():
            return self
        center, mean = (np.average(values, weights=weights) for values in (indices, residual))
        ramp = indices - center
        spread = weights @ ramp**2
        slope = (weights * ramp) @ residual / spread if self.has_trend and spread else 0.0
        return replace(self, offset=self.offset + mean - slope * center, slope=self.slope + slope)
