"""Model the path from the references to one channel of d, and yield its interference in blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm, Expanded
from tapwise.algorithms.base import LINEAR
from tapwise.dsp.source import (
    BLOCK_SIZE,
    SignalSource,
    count_channels,
    is_complex,
    iter_block_ranges,
    read_block,
)
from tapwise.dsp.statistics import SignalStatistics
from tapwise.estimation import SystemEstimate
from tapwise.estimation.weights import find_gap_rows
from tapwise.ops import Array, abs2
from tapwise.tasks.cancel.result import Predictor, expand_source
from tapwise.tasks.cancel.segmentation import fit_main_taps, fit_piecewise, select_padding
from tapwise.tasks.cancel.whittle import Segment
lazy from tapwise.filter import Filter
lazy from tapwise.tasks.adaptive import run_filter

_MIN_LAG_MARGIN = 16
_MIN_SAMPLES_PER_TAP = 16  # with fewer, the Whittle fit has too few frames to find pauses
_PRETRAINING_FRACTION = 1 / 4
_PRETRAINING_SAMPLES_PER_TAP = 256


class FittedPath:
    """The default model: ``estimate``, refitted on ``lags`` in each section where that gains.

    The attributes describe the sections that `iter_blocks` has yielded so far.
    """

    def __init__(self, estimate: SystemEstimate, lags: range) -> None:
        self._estimate, self.lags = estimate, lags
        self.drift_ppm, self.frequency_offset = estimate.drift_ppm, estimate.frequency_offset
        self.response = estimate.gain * estimate.model.move_window(lags).taps
        self.is_time_varying, self.removed_energy, self.error_energy = False, 0.0, 0.0
        self._batch_response, self._pooled_count = self.response, 0

    def create_predictor(self) -> Predictor:
        estimate = self._estimate
        x_mean = estimate.recording.x.statistics.mean
        offset = estimate.baseline(0, 1).item() - (self.response * x_mean).sum()
        return Predictor(
            self.response, self.lags.start, offset, self.drift_ppm, self.frequency_offset
        )

    def iter_blocks(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Yield the interference, and d with its sentinels masked, for sections of ``size``."""
        estimate, lags, recording = self._estimate, self.lags, self._estimate.recording
        statistics, length = recording.x.statistics, recording.d.length
        # A mean that is only chance passed through the path like the rest of x, and follows its
        # changes. A true offset may have been added after the path.
        chance_mean = statistics.mean * ~statistics.has_offset
        valid_rows = find_valid_rows(length, recording.x_rows.stop, lags)
        if estimate.changed_at is None and lags == estimate.lags:
            valid_rows = estimate.rows  # they include the edges, if the system was at rest there
        for start, stop in iter_block_ranges(0, length, size):
            x = estimate.read_aligned_x(start - lags[-1], stop - lags[0]) + chance_mean
            d = estimate.read_d(start, stop)
            target = d - estimate.baseline(start, stop)
            # Rows that span a gap, and impulses in d, take the batch prediction for the refit.
            is_invalid = find_gap_rows(recording, lags, range(start, stop))
            if not estimate.is_time_varying:
                outliers = estimate.weights.rows.start + np.flatnonzero(estimate.weights.is_outlier)
                is_invalid[outliers[(outliers >= start) & (outliers < stop)] - start] = True
            if is_invalid.any():
                target = np.where(is_invalid, estimate.predict(start, stop), target)
            rows = range(max(valid_rows.start - start, 0), min(valid_rows.stop, stop) - start)
            interference = self._fit_section(
                x, target, rows if len(rows) > len(lags) else range(len(d))
            )
            # The mean of d, which is subtracted separately, already contains the interference's.
            is_whole = len(d) == length
            interference -= interference.mean() if is_whole else (self.response * chance_mean).sum()
            self.removed_energy += abs2(interference).sum()
            yield interference, d

    def _fit_section(self, x: Array, d: Array, rows: range) -> Array:
        """Fit on ``rows``, and return the interference in all of ``d``."""
        estimate, d_scale = self._estimate, self._estimate.recording.d.statistics.scale.item()
        section = Segment(x / estimate.recording.x.statistics.scale, (d / d_scale).astype(x.dtype))
        segment = section.slice_rows(rows.start, rows.stop)
        priors = [self._batch_response / estimate.gain]
        priors += [self.response / estimate.gain] * (self.response is not self._batch_response)
        tracked = fit_main_taps(segment, priors[0]) if estimate.changed_at is None else None
        fit, whittle = tracked or fit_piecewise(segment, priors, is_pooling=self._pooled_count > 0)
        error_power = whittle.error_power * d_scale**2
        if fit.is_time_invariant and fit.last_response is priors[0]:
            self.response, self._pooled_count = self._batch_response, 0
            white_noise_error = estimate.degrees_of_freedom * estimate.noise_std**2
            error_power = min(error_power * len(rows), white_noise_error) / len(estimate.rows)
        else:
            self.response = fit.last_response * estimate.gain
            self._pooled_count = (self._pooled_count + 1) * fit.is_time_invariant
            error_power /= max(self._pooled_count, 1)
        self.is_time_varying |= not fit.is_time_invariant
        self.error_energy += error_power * len(d)
        head = _predict_edge(section.slice_rows(0, rows.start), fit.first_response)
        tail = _predict_edge(section.slice_rows(rows.stop, len(d)), fit.last_response)
        return d_scale * np.concatenate([head, segment.d - fit.residual, tail])


class AdaptivePath:
    """Runs ``algorithm`` over a recording, after pretraining on its start.

    ``alignment`` is the estimate whose drift and carrier offset ``x`` already includes.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        x: SignalSource,
        d: SignalSource,
        lags: range,
        d_mean: Any,
        alignment: SystemEstimate | None = None,
    ) -> None:
        self.drift_ppm = alignment.drift_ppm if alignment else None
        self.frequency_offset = alignment.frequency_offset if alignment else None
        self._is_complex, self._basis = is_complex(x, d), algorithm.basis
        dtype = complex if self._is_complex or algorithm.needs_complex else float
        if isinstance(algorithm, Expanded) and algorithm.terms != LINEAR:
            # The basis is expanded before any mean is removed: (x - m)³ is not x³ less a constant.
            x, algorithm = expand_source(x, algorithm.terms), replace(algorithm, terms=LINEAR)
            algorithm = algorithm if algorithm.dc else algorithm.inner
        self._x, self._d, self.lags, self._d_mean = x, d, lags, d_mean
        self._x_mean = SignalStatistics.scan("x", x).mean
        if any(order > 1 for order, _ in algorithm.basis):  # a basis inside a combination
            self._x_mean, algorithm = 0 * self._x_mean, Expanded(algorithm, dc=True)
        self._filter = Filter(algorithm, len(lags), inputs=count_channels(x), dtype=dtype)

    @property
    def response(self) -> Array:
        return np.atleast_2d(self._filter.weights)

    def create_predictor(self) -> Predictor:
        offset = self._d_mean - (self.response[: len(self._x_mean)] * self._x_mean).sum()
        alignment = self.drift_ppm, self.frequency_offset
        return Predictor(self.response, self.lags.start, offset, *alignment, self._basis)

    def iter_blocks(self, size: int = BLOCK_SIZE) -> Iterator[tuple[Array, Array]]:
        """Yield the a priori output and d. The filter is frozen where part of x is missing."""
        length = self._d.shape[-1]
        rows = find_valid_rows(length, self._x.shape[-1], self.lags)
        self._pretrain(rows)
        for start, stop in iter_block_ranges(0, length, size):
            _, *blocks = zip(*self._run(range(start, stop), rows), strict=True)
            output, d = map(np.concatenate, blocks)
            output = output if self._is_complex else output.real
            for edge in slice(max(rows.start - start, 0)), slice(max(rows.stop - start, 0), None):
                output[edge] = _zero_if_harmful(output[edge], d[edge])
            yield output, d + np.ravel(self._d_mean)

    def _pretrain(self, rows: range) -> None:
        """Adapt on early ``rows``, so that the output has no convergence transient."""
        max_count = BLOCK_SIZE + _PRETRAINING_SAMPLES_PER_TAP * len(self.lags)
        count = min(int(_PRETRAINING_FRACTION * len(rows)), max_count)
        # Starting at a peak skips silence, and shows a self-scaling algorithm the level at once.
        first = rows.start - self.lags.start
        head = read_block("x", self._x, first, first + min(count // 2, BLOCK_SIZE) + 1)
        start = rows.start + int(abs(np.atleast_2d(head) - self._x_mean).max(axis=0).argmax())
        for _ in self._run(range(start, start + count), rows):
            pass

    def _run(self, rows: range, adapt_rows: range) -> Iterator[tuple[range, Array, Array]]:
        return run_filter(
            self._filter, self._x, self._d, lags=self.lags, rows=rows, adapt_rows=adapt_rows,
            x_offset=self._x_mean, d_offset=self._d_mean,
        )  # fmt: skip


def extend_lags(estimate: SystemEstimate) -> range:
    """The lags of ``estimate``, and the weaker ones beside them that the Whittle fit resolves."""
    lags, recording = estimate.lags, estimate.recording
    margin = len(lags) // 2 + _MIN_LAG_MARGIN
    widest = range(lags.start - margin, lags.stop + margin)
    valid = find_valid_rows(estimate.rows.stop, recording.x_rows.stop, widest)
    rows = range(max(valid.start, estimate.rows.start), valid.stop)
    is_short = len(rows) < _MIN_SAMPLES_PER_TAP * len(lags)
    if is_short or estimate.is_time_varying or len(recording.gaps):
        return lags
    rows = recording.select_excerpt(rows, lags.start)
    x = estimate.read_aligned_x(rows.start - widest[-1], rows.stop - widest[0])
    d = estimate.read_d(rows.start, rows.stop) - estimate.baseline(rows.start, rows.stop)
    d = (d / recording.d.statistics.scale.item()).astype(x.dtype)
    segment = Segment(x / recording.x.statistics.scale, d)
    before, after = select_padding(segment, estimate.model.taps, margin)
    return range(lags.start - before, lags.stop + after)


def find_valid_rows(d_length: int, x_length: int, lags: range) -> range:
    """The rows of d for which x was recorded at all ``lags``, or every row if those are too few."""
    rows = range(max(lags[-1], 0), min(d_length, x_length + lags[0]))
    return rows if len(rows) > len(lags) else range(d_length)


def _predict_edge(segment: Segment, response: Array) -> Array:
    return _zero_if_harmful(segment.d - segment.compute_residual(response), segment.d)


def _zero_if_harmful(prediction: Array, d: Array) -> Array:
    """Outside the valid rows, unrecorded x is assumed silent. Discard what that makes worse."""
    return prediction * (np.linalg.norm(d - prediction) < np.linalg.norm(d))
