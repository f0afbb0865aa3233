"""Identify with an adaptive filter, in one pass over the recording."""

from dataclasses import replace

import numpy as np

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.dsp.source import ProgressCallback, SignalSource, count_channels, scale_progress
from tapwise.estimation import estimate_system
from tapwise.estimation.conditioning import Extension, SignalPair
from tapwise.estimation.estimate import condition_recording
from tapwise.estimation.validation import compute_explained
from tapwise.estimation.weights import find_outliers, measure_variances
from tapwise.estimation.window import LagRequest
from tapwise.filter import Filter
from tapwise.ops import Array
from tapwise.tasks.adaptive import run_filter
from tapwise.tasks.identify.findings import (
    list_fit_findings,
    list_signal_findings,
    list_window_findings,
)
from tapwise.tasks.identify.result import Identification
from tapwise.tasks.identify.spectra import ResidualAnalyzer
from tapwise.validation import require_integer


def identify_adaptively(
    x: SignalSource,
    d: SignalSource,
    algorithm: Algorithm,
    taps: int | None,
    delay: int | None,
    sample_rate: float | None,
    progress: ProgressCallback | None,
) -> Identification:
    """Return the filter's final weights, judged by its a priori errors in the second half."""
    estimate = None
    if taps is None or delay is None:
        stage_progress = scale_progress(progress, 0, 0.5)
        estimate = estimate_system(x, d, taps=taps, delay=delay, progress=stage_progress)
        recording, lags = estimate.recording.realign(None), estimate.lags
    else:
        require_integer(1, limits.MAX_FIT_TAPS // count_channels(x), taps=taps)
        require_integer(1 - x.shape[-1], d.shape[-1] - 1, delay=delay)
        recording = condition_recording(x, d, LagRequest(taps, delay), None)
        lags = range(delay, delay + taps)

    dtype = complex if algorithm.needs_complex else recording.dtype
    channels = recording.channel_count
    adaptive_filter = Filter(algorithm, len(lags), dtype=dtype, inputs=channels)
    is_linear = len(np.atleast_2d(adaptive_filter.weights)) == channels
    x_offset, d_offset = _choose_offsets(recording, is_linear=is_linear)
    analyzer = ResidualAnalyzer(recording, recording.rows, lags, (Extension.LEVEL, Extension.LEVEL))
    adapt_rows = range(min(recording.x.length + lags.start, recording.d.length))
    judged_rows = adapt_rows[len(adapt_rows) // 2 :][-recording.excerpt_size :]
    scale, judged = recording.d.statistics.scale.item(), []
    for rows, output, desired in run_filter(
        adaptive_filter,
        recording.x.masked_source,
        recording.d.masked_source,
        lags=lags,
        rows=recording.rows,
        adapt_rows=adapt_rows,
        x_offset=x_offset,
        d_offset=d_offset,
    ):
        output = output if recording.dtype.kind == "c" else output.real
        signals = np.array([desired, desired - output, output]) / scale
        analyzer.add(signals[0], signals[1])
        first, last = (max(n - rows.start, 0) for n in (judged_rows.start, judged_rows.stop))
        judged.append(signals[:, first:last].copy())
        scale_progress(progress, 0.5, 1)(rows.stop / len(recording.rows))

    desired, error, output = np.hstack(judged)
    leverage = np.abs(output) ** 2 / (np.vdot(output, output).real or 1)
    variances, typical = measure_variances(error, leverage, floor=0.0)
    is_inlier = ~find_outliers(error, np.maximum(variances, typical), leverage)
    response = np.atleast_2d(adaptive_filter.weights)
    final_filter = Filter(
        algorithm, len(lags), dtype=dtype, inputs=channels, weights=adaptive_filter.weights
    )
    fit = Identification(
        response=response,
        delay=lags.start,
        std=None,
        offset=(d_offset - (response[:channels] * x_offset).sum()).item(),
        explained=compute_explained(desired, error, is_inlier, has_trend=False),
        noise_std=float(scale * np.sqrt(np.mean(np.abs(error[is_inlier]) ** 2))),
        outliers=float(1 - is_inlier.mean()),
        sample_rate=sample_rate,
        levels=analyzer.compute_levels(),
        spectra=analyzer.compute_spectra(),
        _nonlinear_filter=None if is_linear else final_filter,
    )
    is_related = fit.explained > 0 if estimate is None else estimate.is_related
    findings = (
        *(list_window_findings(estimate, fit) if estimate else ()),
        *list_fit_findings(fit, is_related=is_related),
        *list_signal_findings(recording, fit),
    )
    return replace(fit, findings=findings)


def _choose_offsets(recording: SignalPair, *, is_linear: bool) -> tuple[Array, Array]:
    """Return the means to subtract from x and from d.

    Insignificant means stay, so that the recursion runs as published. A nonlinear basis is a
    function of x with its mean, and then explains the mean of d too.
    """
    x, d = recording.x.statistics, recording.d.statistics
    if is_linear:
        has_offset = x.has_offset.any() or d.has_offset.any()
        return has_offset * x.mean, has_offset * d.mean
    return 0 * x.mean, (d.has_offset.any() and not x.has_offset.any()) * d.mean
