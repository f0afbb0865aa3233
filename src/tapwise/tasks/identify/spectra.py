"""Levels against time and spectra against frequency of a fit, over the whole recording."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.source import iter_block_ranges
from tapwise.dsp.spectra import compute_frequencies, compute_stft
from tapwise.estimation.conditioning import Extension, Extensions, SignalPair
from tapwise.ops import Array, abs2
from tapwise.tasks.results import LevelMeter, Levels

UNEXCITED_DB = 40  # below the mean spectral density of x
_MAX_FRAME_SIZE = 1 << 13
_MIN_FRAME_COUNT = 16  # without overlap
_MIN_LEVEL_SEGMENT = 16


@dataclass(frozen=True, eq=False)
class Spectra:
    """Welch estimates, per cycle per sample, over the rows that were fitted."""

    frequencies: NDArray[np.float64]  # in cycles per sample; two-sided for complex signals
    coherence: NDArray[np.float64]  # the fraction of the output's density that the fit explains
    is_excited: NDArray[np.bool_]  # a row per input
    input_psd: NDArray[np.float64]  # a row per input
    output_psd: NDArray[np.float64]
    residual_psd: NDArray[np.float64]


class ResidualAnalyzer:
    """Accumulates levels over all rows of a recording, and spectra over ``fitted_rows``."""

    def __init__(
        self, recording: SignalPair, fitted_rows: range, lags: range, extensions: Extensions
    ) -> None:
        self._recording, self._fitted_rows, self._extensions = recording, fitted_rows, extensions
        self._meter = LevelMeter(len(recording.rows), min_segment_length=_MIN_LEVEL_SEGMENT)
        size = np.clip(len(fitted_rows) // _MIN_FRAME_COUNT, 4, _MAX_FRAME_SIZE)
        self._frame_size = 1 << int(size).bit_length() - 1
        # The first frames reach back before the recording, or an impact at its start would fall
        # on the edge of the window. d is known there only at rest.
        is_at_rest = fitted_rows.start == 0 and extensions[0] is not Extension.CONTINUATION
        x_rows, history = recording.x_rows, self._frame_size * is_at_rest
        start, stop = fitted_rows.start - lags[-1], fitted_rows.stop - lags[0]
        used_rows = range(max(x_rows.start, start) - history, min(x_rows.stop, stop))
        self._x_rows = used_rows or x_rows
        self._output_welch = _WelchAccumulator(self._frame_size)
        self._output_welch.add(np.zeros((2, history), recording.dtype))

    def iter_blocks(self) -> Iterator[range]:
        return (range(*bounds) for bounds in iter_block_ranges(0, len(self._recording.rows)))

    def add(self, desired: Array, residual: Array) -> None:
        """Add the next block of normalised d and of its residual."""
        start, rows = self._meter.sample_count, self._fitted_rows
        self._meter.accumulate(desired, residual)
        fitted = slice(max(rows.start - start, 0), max(rows.stop - start, 0))
        self._output_welch.add(np.array([desired[fitted], residual[fitted]]))

    def compute_levels(self) -> Levels:
        levels = self._meter.compute_levels()
        powers = self._rescale(np.array([levels.desired, levels.residual]), is_input=False)
        return Levels(levels.sample, *powers)

    def compute_spectra(self) -> Spectra:
        input_welch = _WelchAccumulator(self._frame_size)
        for start, stop in iter_block_ranges(self._x_rows.start, self._x_rows.stop):
            input_welch.add(self._recording.read_x(start, stop, self._extensions))
        input_psd = input_welch.compute_psd()
        output_psd, residual_psd = self._output_welch.compute_psd()
        threshold = 10 ** (-UNEXCITED_DB / 10) * input_psd.mean(axis=1, keepdims=True)
        is_complex = self._recording.dtype.kind == "c"
        return Spectra(
            frequencies=compute_frequencies(self._frame_size, is_complex=is_complex),
            coherence=np.maximum(1 - (residual_psd + 1e-300) / (output_psd + 1e-300), 0),
            is_excited=input_psd > threshold,
            input_psd=self._rescale(input_psd, is_input=True),
            output_psd=self._rescale(output_psd[None], is_input=False)[0],
            residual_psd=self._rescale(residual_psd[None], is_input=False)[0],
        )

    def _rescale(self, power: Array, *, is_input: bool) -> Array:
        signal = self._recording.x if is_input else self._recording.d
        return power * signal.statistics.scale**2


class _WelchAccumulator:
    """Averages the periodograms of a signal that arrives in blocks of ``(channels, samples)``."""

    def __init__(self, frame_size: int) -> None:
        self._frame_size, self._frame_count = frame_size, 0
        self._pending: Array = np.zeros((0, 0))
        self._total: Array = np.zeros(())

    def add(self, block: Array) -> None:
        self._pending = np.hstack([self._pending, block]) if self._pending.size else block
        if self._pending.shape[1] >= self._frame_size:
            spectra = compute_stft(self._pending, self._frame_size)
            self._total = self._total + abs2(spectra).sum(axis=1)
            self._frame_count += spectra.shape[1]
            self._pending = self._pending[:, spectra.shape[1] * (self._frame_size // 4) :]

    def compute_psd(self) -> Array:
        if not self._frame_count:
            self.add(np.zeros((len(self._pending), self._frame_size), self._pending.dtype))
        return self._total / self._frame_count
