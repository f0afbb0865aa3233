"""Diagnostics of a recording and its fit, each with a stable code."""

from collections.abc import Iterator

import numpy as np
from scipy import fft

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.estimation import SystemEstimate
from tapwise.estimation.conditioning import SignalPair
from tapwise.estimation.priors import DECISIVE_EVIDENCE
from tapwise.estimation.window import MAX_DELAY
from tapwise.metrics import decibels
from tapwise.ops import Array, abs2
from tapwise.tasks.identify.result import Identification
from tapwise.tasks.identify.spectra import UNEXCITED_DB
from tapwise.tasks.results import Finding

POOR_EXPLAINED = 0.5
MIN_OUTLIER_FRACTION = 0.005  # ten times what Gaussian noise gives
MIN_SAMPLES_PER_PARAMETER = 3
MIN_BAND_FRACTION = 0.04  # of the spectrum, for an unexcited band to be named
COLLINEAR_CORRELATION = 0.9999
MIN_DISTORTION_FRACTION = 0.1  # of the residual's power
GOOD_EXPLAINED = 0.95
_MAX_LISTED_BANDS = 3
_SLOW_BLOCK_COUNT = 64


def list_estimate_findings(estimate: SystemEstimate, fit: Identification) -> Iterator[Finding]:
    """Yield what the estimator found about the system."""
    if estimate.changed_at is not None:
        yield _describe_change(estimate.changed_at, estimate.is_time_varying, fit.sample_rate)
    is_integrating = any(_is_integrating(estimate, lag) for lag in {0, estimate.delay})
    if is_integrating:
        yield Finding(
            "integrating",
            "d follows the running sum of x: the system integrates, or settles more slowly than"
            " the recording lasts. Its response has no end; identify numpy.diff(d) instead.",
        )
    window_findings = [*list_window_findings(estimate, fit)]
    yield from window_findings
    if not (is_integrating or window_findings):
        yield from list_fit_findings(fit, is_related=estimate.is_related)
    if not estimate.is_related:
        if max(estimate.recording.x.length, estimate.recording.d.length) > MAX_DELAY:
            yield Finding(
                "delay_out_of_range",
                f"Delays beyond {MAX_DELAY} samples were not searched. If the delay may be longer,"
                " pass an estimate of it as delay.",
                max_delay=MAX_DELAY,
            )
        return
    yield from _list_alignment_findings(estimate, fit.sample_rate)
    # After a lone event, or under a poor fit, coloured noise could pass for distortion.
    if estimate.weights.event_count >= 2 and fit.explained > POOR_EXPLAINED and not is_integrating:
        yield from _list_distortion_findings(estimate)
    row_count, dof = len(estimate.rows), round(estimate.degrees_of_freedom)
    if row_count < MIN_SAMPLES_PER_PARAMETER * dof:
        yield Finding(
            "few_samples",
            f"{row_count} samples are few for {dof} effective parameters."
            " A longer recording would reduce the error.",
            sample_count=row_count,
            parameter_count=dof,
        )
    if abs(change := fit.trend * len(estimate.recording.rows)) > fit.noise_std:
        yield Finding(
            "trend",
            f"d has a linear trend of {change:.3g} over the recording, which x does not cause."
            " It is not part of the response.",
            trend=fit.trend,
        )


def list_window_findings(estimate: SystemEstimate, fit: Identification) -> Iterator[Finding]:
    """Yield a finding if the response extends beyond the lags of ``fit``."""
    first, last, extent = int(fit.lags[0]), int(fit.lags[-1]), estimate.extent
    if estimate.excluded_lag is not None:
        yield Finding(
            "response_truncated",
            "The response is longer than the taps that were fitted: x also reaches d at lag"
            f" {estimate.excluded_lag}, outside lags {first} to {last}. Raise taps, or move delay.",
            first_lag=min(first, estimate.excluded_lag),
            last_lag=max(last, estimate.excluded_lag),
        )
    elif extent and (extent[0] < first or extent[-1] > last):
        yield Finding(
            "response_truncated",
            "The response is longer than the taps that were fitted: it covers at least lags"
            f" {extent[0]} to {extent[-1]}, not only {first} to {last}."
            " Raise taps, or leave taps and delay out.",
            first_lag=extent[0],
            last_lag=extent[-1],
        )


def list_fit_findings(fit: Identification, *, is_related: bool) -> Iterator[Finding]:
    """Yield findings on how much of d the fit explains, and on its causality."""
    if not is_related:
        yield Finding(
            "unrelated",
            "x and d seem unrelated: x predicts next to nothing of d."
            " Check that these are the right signals.",
        )
        return
    is_close = fit.levels.residual.sum() < (1 - GOOD_EXPLAINED) * fit.levels.desired.sum()
    if fit.explained < POOR_EXPLAINED and is_close:
        yield Finding(
            "unvalidated",
            "The fit is close, but too little of x is active to check it on held-out samples.",
        )
    elif fit.explained < POOR_EXPLAINED:
        yield Finding(
            "poor_fit",
            f"x explains only {fit.explained:.1%} of d on held-out samples. The rest is noise,"
            " another source, or behaviour that no fixed linear filter has.",
            explained=fit.explained,
        )
    # A narrowband x determines the phase of the response, but not the position of its taps.
    if fit.peak_lag < 0 and fit.spectra.is_excited.mean() > 2 * MIN_BAND_FRACTION:
        yield Finding(
            "noncausal",
            f"d comes before x: the largest tap is at lag {fit.peak_lag}."
            " Either x and d are swapped, or their recordings did not start together.",
            peak_lag=fit.peak_lag,
        )


def list_signal_findings(recording: SignalPair, fit: Identification) -> Iterator[Finding]:
    """Yield findings on sentinels, outliers, clipping and the excitation."""
    for signal in recording.x, recording.d:
        if count := signal.sentinel_count:
            yield Finding(
                "sentinels",
                f"{signal.name} has {count} sample{'s' * (count > 1)} far outside the range of the"
                " others, such as a code for a missing value. The fit ignores such samples.",
                signal=signal.name,
                count=count,
            )
    if fit.outliers > max(MIN_OUTLIER_FRACTION, 1.5 / len(recording.rows)):
        yield Finding(
            "outliers",
            f"{fit.outliers:.1%} of the samples of d are outliers, and were excluded.",
            fraction=fit.outliers,
        )
    if fraction := recording.x.clipped_fraction:
        yield Finding(
            "clipping",
            f"x is clipped in {fraction:.2%} of its samples."
            " That does no harm if the system was given the clipped signal too.",
            signal="x",
            fraction=fraction,
        )
    # A d that only settles at its extreme is fitted there, and leaves no outliers.
    if 0 < (fraction := recording.d.clipped_fraction) < 2 * fit.outliers:
        yield Finding(
            "clipping",
            f"d is clipped in {fraction:.2%} of its samples. Record it at a lower level.",
            signal="d",
            fraction=fraction,
        )
    yield from _list_excitation_findings(recording, fit)


def _describe_change(index: int, is_gradual: bool, sample_rate: float | None) -> Finding:
    time = f"sample {index}" + (f" ({index / sample_rate:.4g} s)" if sample_rate else "")
    if is_gradual:
        message = f"The system changed gradually. The response is that of the part from {time} on."
        return Finding("gradual_change", message, sample=index)
    message = f"The system changed near {time}. The response is the latest one, not a blend."
    return Finding("sudden_change", message, sample=index)


def _list_alignment_findings(estimate: SystemEstimate, rate: float | None) -> Iterator[Finding]:
    if period := estimate.period:
        yield Finding(
            "periodic_input",
            f"x repeats every {period} samples, so in steady state the delay is known only modulo"
            " that period. The smallest causal delay is given.",
            period=period,
        )
    if drift := estimate.drift_ppm:
        yield Finding(
            "clock_drift",
            f"The clock of d is {abs(drift):.4g} ppm {'faster' if drift > 0 else 'slower'} than"
            " that of x. The fit compensates for it.",
            drift_ppm=drift,
        )
    if offset := estimate.frequency_offset:
        yield Finding(
            "frequency_offset",
            f"d is shifted in frequency by {offset * (rate or 1):.6g} {_get_frequency_unit(rate)}."
            " The fit compensates for it.",
            frequency_offset=offset,
        )


def _list_excitation_findings(recording: SignalPair, fit: Identification) -> Iterator[Finding]:
    rate, spectra = fit.sample_rate, fit.spectra
    for channel, is_excited in enumerate(spectra.is_excited):
        name = "x" if recording.channel_count == 1 else f"Input {channel + 1} of x"
        if not recording.x.statistics.peak_deviation[channel, 0]:
            message = f"{name} never changes, so its response is unknown and is given as zero."
            yield Finding("constant_input", message, input=channel)
        elif bands := _find_unexcited_bands(spectra.frequencies, is_excited):
            spans = " and ".join(
                f"{a * (rate or 1):.5g} to {b * (rate or 1):.5g}" for a, b in bands
            )
            yield Finding(
                "unexcited_bands",
                f"{name} hardly excites {spans} {_get_frequency_unit(rate)}, where it is"
                f" {UNEXCITED_DB} dB or more below its mean level."
                " The response is least certain there.",
                input=channel,
                bands=bands,
            )
    if recording.channel_count == 1:
        return
    rows = recording.select_excerpt(recording.x_rows)
    inputs = recording.read_x(rows.start, rows.stop)
    products = np.abs(inputs @ inputs.conj().T)
    bounds = COLLINEAR_CORRELATION * np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    for first, second in np.argwhere(np.triu(products > bounds, 1))[:1].tolist():
        yield Finding(
            "collinear_inputs",
            f"Inputs {first + 1} and {second + 1} of x are the same but for scale,"
            " so their responses cannot be told apart.",
            inputs=(first, second),
        )


def _find_unexcited_bands(frequencies: Array, is_excited: Array) -> tuple[tuple[float, float], ...]:
    """Return the edges, in cycles per sample, of the widest runs of unexcited bins."""
    runs = np.flatnonzero(np.diff(~is_excited, prepend=False, append=False)).reshape(-1, 2)
    runs[:, 1] -= 1
    widths = runs[:, 1] - runs[:, 0]
    widest = np.sort(np.argsort(-widths)[:_MAX_LISTED_BANDS])
    edges = frequencies[runs[widest[widths[widest] >= MIN_BAND_FRACTION * len(frequencies)]]]
    return tuple((low, high) for low, high in edges.tolist())


def _get_frequency_unit(sample_rate: float | None) -> str:
    return "Hz" if sample_rate else "cycles per sample"


def _list_distortion_findings(estimate: SystemEstimate) -> Iterator[Finding]:
    """Regress the residual on second- and third-order terms, before and after the response."""
    recording, model, weights = estimate.recording, estimate.model, estimate.weights
    rows = recording.select_excerpt(weights.rows)[: 1 << 17]
    output, inputs = model.predict(recording, rows), model.read_inputs(recording, rows)
    residual = model.compute_residual(recording, rows)
    terms = [
        ConvolutionOperator(term, len(model.lags)).convolve(model.taps)
        for term in (inputs**2, inputs * abs2(inputs))
    ]
    terms += [output**2, output * abs2(output)]
    if recording.dtype.kind != "c":  # a harmonic may have any phase
        analytic = fft.ifft(2 * fft.rfft(output - output.mean()), len(output))
        terms += [part(analytic**order) for order in (2, 3) for part in (np.real, np.imag)]
    is_kept = ~recording.d.find_sentinels(rows) & ~recording.d.find_clipped(rows)
    linear, residual = [np.ones(len(rows)), output], residual[is_kept]
    energy, remainder = (
        _compute_remainder(np.array(columns)[:, is_kept], residual)
        for columns in (linear, linear + terms)
    )
    chance = weights.inflation * (DECISIVE_EVIDENCE + 3 * len(terms)) / len(residual)
    ratio = (energy - remainder) / (np.var(output) * len(residual) or 1)
    is_above_rounding = ratio > 1e-10
    if is_above_rounding and energy - remainder > max(MIN_DISTORTION_FRACTION, chance) * energy:
        level_db = float(decibels(ratio))
        yield Finding(
            "harmonic_distortion",
            f"The system is not linear: d has harmonic distortion at {level_db:.0f} dB relative to"
            " the linear output. The response is the best linear model at this level of x.",
            level_db=level_db,
        )


def _is_integrating(estimate: SystemEstimate, lag: int) -> bool:
    """Whether the running sum of x explains what recent x and a line leave of d's block means."""
    recording, rows = estimate.recording, estimate.weights.rows
    size = len(rows) // _SLOW_BLOCK_COUNT
    has_settled = estimate.explained > GOOD_EXPLAINED and len(estimate.extent) < 4 * size
    if not size or has_settled or 2 * recording.channel_count > _SLOW_BLOCK_COUNT // 8:
        return False
    rows = rows[: size * _SLOW_BLOCK_COUNT]
    start = rows.start - lag
    x = recording.read_x(start - size, start + len(rows), estimate.model.extensions)

    def average_blocks(signal: Array) -> Array:
        return signal.reshape(*signal.shape[:-1], -1, size).mean(axis=-1)

    means, sums = average_blocks(x), average_blocks(np.cumsum(x, axis=1))[:, 1:]
    line = np.vander(np.arange(_SLOW_BLOCK_COUNT), 2).T
    static = np.vstack([line, means[:, 1:], means[:, :-1]])
    d = average_blocks(recording.read_d(rows))
    energy, remainder = (
        _compute_remainder(each, d) for each in (static, np.vstack([static, sums]))
    )
    is_substantial = energy / len(d) > 1e-3 * np.var(recording.read_d(rows))
    return bool(is_substantial and remainder < (1 - GOOD_EXPLAINED) * energy)


def _compute_remainder(regressors: Array, target: Array) -> float:
    """Compute the energy that least squares on the rows of ``regressors`` leaves of ``target``."""
    regressors = regressors / (np.linalg.norm(regressors, axis=1, keepdims=True) + 1e-300)
    gram = regressors.conj() @ regressors.T
    coefficients = np.linalg.lstsq(gram, regressors.conj() @ target, rcond=1e-12)[0]
    return float(np.linalg.norm(target - coefficients @ regressors) ** 2)
