"""`identify`: validate the arguments, fit each output, and assemble the result."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from tapwise.algorithms import Algorithm
from tapwise.dsp.source import (
    ProgressCallback,
    SignalLike,
    SignalSource,
    as_source,
    count_channels,
    is_complex,
    scale_progress,
    select_channel,
)
from tapwise.estimation import SystemEstimate, estimate_system
from tapwise.filter import Filter
from tapwise.tasks.identify.adaptive import identify_adaptively
from tapwise.tasks.identify.findings import list_estimate_findings, list_signal_findings
from tapwise.tasks.identify.result import Identification, stack_outputs
from tapwise.tasks.identify.spectra import ResidualAnalyzer
from tapwise.validation import require_positive


def identify(
    x: SignalLike,
    d: SignalLike,
    *,
    taps: int | None = None,
    delay: int | None = None,
    algorithm: Algorithm | None = None,
    sample_rate: float | None = None,
    progress: ProgressCallback | None = None,
) -> Identification:
    """Estimate the impulse response from x to d, with nothing to tune.

    The delay, the length, offset and trend, clock drift and carrier offset are estimated.
    Sentinels, impulses and noise bursts are excluded. If the system changed during the recording,
    the result is the latest one.

    Parameters
    ----------
    x, d
        The input and the output, real or complex, which start together and may differ in length.
        Several inputs or outputs are shaped (channels, samples). Either may be a source that is
        read in blocks.
    taps
        The length of the response. By default, as much of it as the data determine.
    delay
        The lag of its first tap, negative if d leads x. By default it is estimated; with ``taps``,
        it is 0 whenever the response fits from there.
    algorithm
        An adaptive filter, such as ``tw.cim_pnmcc()``, to run once over the recording in place of
        the fit to all of it.
    sample_rate
        Makes the findings use seconds and hertz, and ``frequency_response`` take hertz.
    progress
        Is called with the completed fraction.
    """
    x, d = as_source("x", x), as_source("d", d)
    if sample_rate is not None:
        require_positive(sample_rate=sample_rate)
    if algorithm is not None:
        Filter(algorithm, taps or 1, dtype=complex if is_complex(x) else None)  # raises early
    count = count_channels(d)

    def identify_output(
        index: int, delay: int | None, progress: ProgressCallback | None
    ) -> Identification:
        output = select_channel(d, index)
        if algorithm is None:
            fit = _identify_by_estimator(x, output, taps, delay, sample_rate, progress)
        else:
            fit = identify_adaptively(x, output, algorithm, taps, delay, sample_rate, progress)
        return fit.drop_input_axis() if len(x.shape) == 1 and len(fit.response) == 1 else fit

    with threadpool_limits(1, "blas"):  # the matrices are small, and threads would only wait
        fits = [
            identify_output(
                index, delay, scale_progress(progress, index / count, (index + 1) / count)
            )
            for index in range(count)
        ]
        related = [fit for fit in fits if fit.response.any()] or fits
        start = min(fit.delay for fit in related)
        stop = start + taps if taps else max(fit.lags[-1] + 1 for fit in related)
        if taps:  # the outputs share one window
            fits = [
                fit if fit.delay == start else identify_output(index, start, None)
                for index, fit in enumerate(fits)
            ]
    if progress is not None:
        progress(1.0)
    return fits[0] if len(d.shape) == 1 else stack_outputs(fits, range(start, stop))


def _identify_by_estimator(
    x: SignalSource,
    d: SignalSource,
    taps: int | None,
    delay: int | None,
    sample_rate: float | None,
    progress: ProgressCallback | None,
) -> Identification:
    estimate = estimate_system(
        x, d, taps=taps, delay=delay, progress=scale_progress(progress, 0, 0.9)
    )
    recording, model = estimate.recording, estimate.model
    analyzer = ResidualAnalyzer(recording, estimate.rows, model.lags, model.extensions)
    for rows in analyzer.iter_blocks():
        desired = recording.read_d(rows) - model.compute_baseline(rows)
        analyzer.add(desired, desired - model.predict(recording, rows))
        scale_progress(progress, 0.9, 1)(rows.stop / len(recording.rows))
    fit = _convert_estimate(estimate, analyzer, sample_rate)
    findings = (*list_estimate_findings(estimate, fit), *list_signal_findings(recording, fit))
    return replace(fit, findings=findings)


def _convert_estimate(
    estimate: SystemEstimate, analyzer: ResidualAnalyzer, sample_rate: float | None
) -> Identification:
    """Build the result. Its carrier offset acts after the response, as in a receiver."""
    response = estimate.response
    covariance_sums = estimate.uncertainty.covariance_sums
    if estimate.frequency_offset is not None:
        angle = -2j * np.pi * estimate.frequency_offset
        response = response * np.exp(angle * np.array(estimate.lags))
        covariance_sums = covariance_sums * np.exp(angle * np.arange(covariance_sums.shape[1]))
    return Identification(
        response=response,
        delay=estimate.delay,
        std=estimate.std,
        offset=estimate.offset,
        trend=estimate.trend,
        drift_ppm=estimate.drift_ppm,
        frequency_offset=estimate.frequency_offset,
        explained=estimate.explained,
        noise_std=estimate.noise_std,
        outliers=estimate.outlier_fraction,
        changed_at=estimate.changed_at,
        sample_rate=sample_rate,
        levels=analyzer.compute_levels(),
        spectra=analyzer.compute_spectra(),
        _covariance=(estimate.gain, covariance_sums),
    )
