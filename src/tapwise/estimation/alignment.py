"""Align x with d: the period of x, clock drift, and carrier frequency offset."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from tapwise.dsp.convolution import PaddedFft
from tapwise.dsp.delay import estimate_delay
from tapwise.dsp.spectra import compute_frequencies, compute_stft
from tapwise.estimation.conditioning import Alignment, SignalPair
from tapwise.estimation.equations import compute_polynomial_basis
from tapwise.estimation.fitting import MAX_ITERATIONS, Fit, reweight
from tapwise.estimation.model import Model
from tapwise.estimation.weights import SampleWeights, WeightingMode, estimate_weights
from tapwise.ops import Array

MIN_PERIODIC_CORRELATION = 0.98  # tolerates a measured x with 17 dB of SNR
MAX_DRIFT = 1e-3  # ten times the tolerance of a crystal oscillator
MIN_Z_SCORE = 5.0  # of a drift or a frequency offset; chance exceeds it once in 50,000 fits
_BLOCK_COUNT = 32  # whose scatter gives the standard error
_DIFFERENTIATOR_RADIUS = 24


def find_period(recording: SignalPair) -> int | None:
    """Return the period of x in samples, if an excerpt holds at least two."""
    rows = recording.select_excerpt(recording.x_rows)
    x = recording.read_x(rows.start, rows.stop)
    length = x.shape[1]
    transform = PaddedFft(2 * length, is_complex=np.iscomplexobj(x))
    power = (np.abs(transform.forward(x)) ** 2).sum(axis=0)
    correlation = transform.inverse(power)[: length // 2 + 2].real
    energy = np.cumsum((np.abs(x) ** 2).sum(axis=0))
    leading, trailing = energy[::-1], energy[-1] - np.r_[0, energy[:-1]]
    correlation /= np.sqrt(np.maximum(leading * trailing, 0))[: len(correlation)] + 1e-300
    correlation *= np.minimum(leading, trailing)[: len(correlation)] > energy[-1] / 4
    is_peak = (correlation[1:-1] >= correlation[:-2]) & (correlation[1:-1] >= correlation[2:])
    has_decorrelated = np.minimum.accumulate(correlation)[1:-1] < 0.5
    lags = np.flatnonzero(
        is_peak & has_decorrelated & (correlation[1:-1] > MIN_PERIODIC_CORRELATION)
    )
    return int(lags[0]) + 1 if len(lags) else None


def search_alignment(recording: SignalPair, rows: range, lag: int) -> tuple[Alignment, int] | None:
    """Propose a drift or frequency offset large enough to decorrelate x and d, with its lag."""
    alignment = Alignment(pivot=(rows.start + rows.stop) // 2)
    if recording.dtype.kind == "c":
        frequency_offset, lag = _search_frequency_offset(recording, rows, lag)
        alignment = replace(alignment, frequency_offset=frequency_offset)
    drift = _search_drift(recording.realign(alignment), rows, lag)
    alignment = replace(alignment, drift=drift)
    return (alignment, lag) if drift or alignment.frequency_offset else None


def refine_alignment(fit: Fit, all_rows: range) -> Fit:
    """Take Gauss-Newton steps on drift and frequency offset while they are significant.

    The pivot is kept at the centre of the rows, where the taps depend on neither; the result has it
    at sample 0. In a long recording, excerpts ever farther into ``all_rows`` refine the estimate.
    """
    recording, rows, weights = fit.problem.recording, fit.problem.rows, fit.problem.weights
    center = (rows.start + rows.stop) // 2
    model = _shift_model(fit.model, recording.alignment, center)
    recording = recording.realign(replace(recording.alignment, pivot=center))
    if len(rows) >= 4 * _BLOCK_COUNT and model.support and not fit.is_exact:
        recording = _optimize_alignment(recording, model, weights)
    if not (recording.alignment.drift or recording.alignment.frequency_offset):
        return fit

    fit = reweight(recording, model, rows, WeightingMode.ROBUST, max_updates=1)
    model = fit.model
    recording = _optimize_alignment(recording, model, fit.problem.weights)
    far_end = max(all_rows.start - rows.start, all_rows.stop - rows.stop, key=abs)
    distance = len(rows)
    while distance < 4 * abs(far_end) + len(rows) * bool(far_end):
        shift = int(np.clip(far_end, -distance, distance))
        far_rows = range(rows.start + shift, rows.stop + shift)
        weights = estimate_weights(recording, model, far_rows, WeightingMode.ROBUST)[0]
        recording = _optimize_alignment(recording, model, weights)
        distance *= 4
    model = _shift_model(model, recording.alignment, 0)
    recording = recording.realign(replace(recording.alignment, pivot=0))
    return reweight(recording, model, rows, WeightingMode.ROBUST, max_updates=1)


def _optimize_alignment(recording: SignalPair, model: Model, weights: SampleWeights) -> SignalPair:
    """Realign ``recording`` under fixed taps, for as long as the weighted error falls."""

    def measure_error(recording: SignalPair) -> float:
        residual = _remove_line(model.compute_residual(recording, weights.rows), weights)
        return float(weights.values @ np.abs(residual) ** 2)

    for _ in range(MAX_ITERATIONS):
        alignment = _step_alignment(recording, model, weights)
        if alignment is None:
            break
        candidate = recording.realign(alignment)
        if measure_error(candidate) >= measure_error(recording):
            break
        recording = candidate
    return recording


def _remove_line(signal: Array, weights: SampleWeights) -> Array:
    basis = compute_polynomial_basis(weights.values, 2)
    return signal - (basis @ (weights.values * signal)) @ basis


def _shift_model(model: Model, alignment: Alignment, pivot: int) -> Model:
    """Delay and rotate the taps so that they give the same output with the pivot at ``pivot``."""
    distance = pivot - alignment.pivot
    delay = distance * alignment.drift
    taps = model.taps
    if alignment.frequency_offset:
        taps = taps * np.exp(2j * np.pi * alignment.frequency_offset * (distance - delay))
    if not delay:
        return replace(model, taps=taps)
    lag_count, fraction = len(model.lags), delay - round(delay)
    frequencies = fft.fftfreq(2 * lag_count) - alignment.frequency_offset
    spectrum = fft.fft(taps, 2 * lag_count) * np.exp(-2j * np.pi * frequencies * fraction)
    shifted = fft.ifft(spectrum)[:, :lag_count]
    shifted *= np.exp(2j * np.pi * alignment.frequency_offset * round(delay))
    taps = shifted if np.iscomplexobj(taps) else shifted.real
    variances = np.maximum(model.prior.variances, np.abs(taps) ** 2)
    lags = range(model.lags.start + round(delay), model.lags.stop + round(delay))
    return replace(model, lags=lags, taps=taps, prior=replace(model.prior, variances=variances))


def _step_alignment(
    recording: SignalPair, model: Model, weights: SampleWeights
) -> Alignment | None:
    """Regress the residual on the output's derivatives by drift and by frequency offset.

    Returns the updated alignment, or None if neither coefficient is significant. Their variance is
    the greater of the nominal one and that from the scatter between blocks.
    """
    rows, alignment, radius = weights.rows, recording.alignment, _DIFFERENTIATOR_RADIUS
    output = model.predict(recording, range(rows.start - radius, rows.stop + radius))
    lags = np.arange(-radius, radius + 1)
    differentiator = np.hanning(len(lags)) * (-1.0) ** lags / np.where(lags, lags, np.inf)
    derivative: Array = np.convolve(output, differentiator, "valid")
    output = output[radius:-radius]
    residual = _remove_line(recording.read_d(rows) - output, weights)
    if alignment.frequency_offset:  # a drift does not act on the carrier
        derivative = derivative - 2j * np.pi * alignment.frequency_offset * output
    time = np.arange(rows.start, rows.stop) - alignment.pivot
    regressors = np.array(
        [-time * derivative, *[2j * np.pi * time * output] * (output.dtype == complex)]
    )

    def sum_blocks(products: Array) -> NDArray[np.float64]:
        starts = np.arange(_BLOCK_COUNT) * len(rows) // _BLOCK_COUNT
        return np.add.reduceat(weights.values * products.real, starts, axis=-1)

    scores = sum_blocks(regressors.conj() * residual)
    information = sum_blocks(regressors[:, None].conj() * regressors)
    energy = information.diagonal().T + np.finfo(float).tiny
    slopes = scores.sum(axis=1) / energy.sum(axis=1)
    scatter = ((scores - slopes[:, None] * energy) ** 2).sum(axis=1)
    nominal = weights.inflation * weights.typical_variance * energy.sum(axis=1)
    z_scores = np.abs(scores.sum(axis=1)) / np.sqrt(np.maximum(scatter, nominal) + 1e-300)
    values = np.array([alignment.drift, alignment.frequency_offset])
    is_set = values[: len(z_scores)] != 0
    if not (z_scores > np.where(is_set, 1, MIN_Z_SCORE)).any():
        return None
    # An error in one shows in the other's score too, so they are added one at a time.
    active = np.flatnonzero(is_set | (z_scores >= max(z_scores.max(), MIN_Z_SCORE)))
    hessian = information.sum(axis=-1)[active][:, active]
    values[active] += np.linalg.lstsq(hessian, scores.sum(axis=1)[active])[0]
    if abs(values[0]) > 2 * MAX_DRIFT:
        return None
    return replace(alignment, drift=float(values[0]), frequency_offset=float(values[1]))


def _search_frequency_offset(recording: SignalPair, rows: range, lag: int) -> tuple[float, int]:
    """Find the peak of the cross-ambiguity function at ``lag`` and at one more candidate lag.

    That one comes from the products of consecutive samples, which a frequency offset only rotates.
    The offset is 0 unless it doubles the power of the correlation.
    """
    d, x = recording.read_d(rows), recording.read_x(rows.start, rows.stop)
    path = estimate_delay(x[:, 1:] * x[:, :-1].conj(), d[1:] * d[:-1].conj())
    size = fft.next_fast_len(4 * len(rows))
    peaks = []
    for each in {lag, path.lag}:
        delayed = recording.read_x(rows.start - each, rows.stop - each)
        power = sum(np.abs(fft.fft(d * row.conj(), size)) ** 2 for row in delayed)
        peaks.append((np.max(power), int(np.argmax(power)), each, np.take(power, 0)))
    max_power, index, best_lag, _ = max(peaks)
    if max_power <= 2 * max(peak[-1] for peak in peaks):
        return 0.0, lag
    return float(fft.fftfreq(size)[index]), best_lag


def _search_drift(recording: SignalPair, rows: range, lag: int) -> float:
    """Find the drift that makes the short-time cross-spectra add up coherently over ``rows``.

    A drift rotates the bin at frequency f by ``-f * drift`` cycles per sample, so an FFT over the
    frames gives the coherent sum for every drift (a keystone transform). The result is 0 unless it
    doubles the coherent power.
    """
    frame_size = min(int(1 / MAX_DRIFT) // 128 * 256, len(rows) // _BLOCK_COUNT // 4 * 4)
    max_shift = int(2 * MAX_DRIFT * len(rows))  # in half samples, from the first row to the last
    if max_shift < 2:
        return 0.0
    d_spectra = compute_stft(recording.read_d(rows), frame_size)[::2]
    size = fft.next_fast_len(2 * len(d_spectra))
    power: Any = 0.0
    for channel in recording.read_x(rows.start - lag, rows.stop - lag):
        cross_spectra = d_spectra * compute_stft(channel, frame_size)[::2].conj()
        magnitude = np.abs(cross_spectra)
        cross_spectra /= magnitude + magnitude.mean(axis=0) + np.finfo(float).tiny
        power += np.abs(fft.fft(cross_spectra, size, axis=0)) ** 2
    drifts = np.arange(-max_shift, max_shift + 1) / (2 * len(rows))
    frequencies = compute_frequencies(frame_size, is_complex=recording.dtype.kind == "c")
    bins = np.rint(-np.outer(drifts, frequencies) * (frame_size // 2) * size).astype(int) % size
    scores = np.take_along_axis(power, bins, axis=0).sum(axis=1)
    return float(drifts[scores.argmax()]) if scores.max() > 2 * scores[max_shift] else 0.0
