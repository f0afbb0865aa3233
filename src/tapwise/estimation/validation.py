"""Judge a fit on held-out rows, and give its taps standard errors."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from tapwise.dsp.linear_prediction import apply_all_pole
from tapwise.estimation.equations import (
    compute_polynomial_basis,
)
from tapwise.estimation.fitting import (
    Fit,
    build_problem,
    compute_cavity,
    fit_prior,
    update_baseline,
)
from tapwise.estimation.posterior import Factorization
from tapwise.estimation.priors import update_sparse_prior
from tapwise.estimation.weights import WeightingMode, add_inflation
from tapwise.ops import Array

FOLD_COUNT = 5
MIN_HELD_OUT_ROWS = 800  # further folds are fitted until so many rows are predicted
RUN_COUNT = 25  # held out: long, or coloured noise would leak; many, or a sweep would lose a band
MIN_ERROR_REDUCTION = 0.05  # for which a simpler weighting replaces a more efficient one
PRIOR_VARIANCE_MARGIN = 6.0  # allows, in the standard errors, for the error of the learnt prior


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Posterior second moments of the taps, with a row per channel."""

    variances: NDArray[np.float64]
    # [channel, m]: the sum over k of the covariance of taps k + m and k. Its Fourier transform is
    # the variance of the frequency response.
    covariance_sums: Array


def predict_held_out(fit: Fit) -> tuple[Array, NDArray[np.bool_]]:
    """Refit without each fold of the rows; return the residual, and where it is held out."""
    problem, model = fit.problem, fit.model
    recording, weights, rows = problem.recording, problem.weights, problem.weights.rows
    fold_count = min(int(np.ceil(FOLD_COUNT * MIN_HELD_OUT_ROWS / len(rows))), FOLD_COUNT)
    # If x excites the system only once, a run takes with it all that is known of some taps.
    is_fragile = weights.leverage.max() > 2 * max(weights.leverage.mean(), 1 / RUN_COUNT)
    run_length = (
        1
        if is_fragile or weights.is_single_shot
        else max(len(rows) * fold_count // (FOLD_COUNT * RUN_COUNT), 1)
    )
    indices = np.arange(rows.start, rows.stop)
    group, position = np.divmod(indices // run_length, FOLD_COUNT)
    # The folds rotate irregularly from group to group, so that no periodic x stays in step.
    folds = (position + (group * np.sqrt(2) % 1 * FOLD_COUNT).astype(int)) % FOLD_COUNT

    residual = np.zeros(len(rows), recording.dtype)
    for fold in range(fold_count):
        is_held_out = folds == fold
        training = build_problem(recording, model, problem.rows, weights, is_held_out)
        error = fit_prior(training, model, max_updates=0).model.compute_residual(recording, rows)
        line = replace(model, offset=0.0, slope=0.0)
        line = line.add_baseline(indices, error, weights.values * ~is_held_out)
        residual[is_held_out] = (error - line.compute_baseline(rows))[is_held_out]
    return residual, folds < fold_count


def select_weighting(fit: Fit) -> Fit:
    """Drop the whitener, or all weighting, if that predicts held-out rows clearly better.

    Weights and whitening lower the variance if the noise is independent of x. With distortion, or
    noise in x, they can bias the fit instead. The candidates share the window and the prior.
    """
    recording, weights = fit.problem.recording, fit.problem.weights
    rows = weights.rows
    is_counted = ~recording.d.find_sentinels(rows) & ~recording.d.find_clipped(rows)
    is_counted &= (weights.values > 0) | weights.is_outlier
    robust = replace(weights, mode=WeightingMode.ROBUST, whitener=np.ones(1))
    uniform = replace(
        robust,
        mode=WeightingMode.UNIFORM,
        values=is_counted.astype(float),
        is_outlier=weights.is_outlier & ~is_counted,
    )

    def is_clearly_better(residual: Array, other: Array, mask: Array) -> bool:
        # Only the taps compete: the weights also move the line through a curved baseline.
        count = fit.model.nuisance_count
        energy, other_energy = (
            _compute_detrended_energy(e, mask, count) for e in (residual, other)
        )
        return bool(energy < (1 - MIN_ERROR_REDUCTION) * other_energy)

    candidates = [robust] * (len(weights.whitener) > 1)
    candidates += [uniform] * bool((uniform.values != weights.values).any())
    for candidate in [] if fit.is_exact else candidates:
        inputs, residual = (
            fit.model.read_inputs(recording, rows),
            fit.model.compute_residual(recording, rows),
        )
        candidate = add_inflation(replace(candidate, inflation=1.0), fit.model, inputs, residual)
        problem = build_problem(recording, fit.model, fit.problem.rows, candidate)
        simpler = update_baseline(fit_prior(problem, fit.model, max_updates=0))
        residual, other = (each.model.compute_residual(recording, rows) for each in (simpler, fit))
        if not is_clearly_better(residual, other, is_counted):  # then it is no better held out
            continue
        (residual, is_held_out), (other, _) = (predict_held_out(each) for each in (simpler, fit))
        if is_clearly_better(residual, other, is_counted & is_held_out):
            fit = simpler
    return fit


def measure_explained(fit: Fit) -> float:
    """Compute the held-out explained fraction of d's power, less offset, trend and outliers."""
    if not fit.model.support:
        return 0.0
    weights = fit.problem.weights
    residual, is_held_out = predict_held_out(fit)
    desired = fit.problem.recording.read_d(weights.rows)
    mask = is_held_out & (weights.values > 0)
    return compute_explained(desired, residual, mask, has_trend=fit.model.has_trend)


def compute_explained(
    desired: Array, residual: Array, mask: NDArray[np.bool_], *, has_trend: bool
) -> float:
    """Compute the explained fraction of the power of ``desired``, less its line, where ``mask``."""
    energy = _compute_detrended_energy(desired, mask, 1 + has_trend)
    error = np.linalg.norm(residual[mask]) ** 2
    return float(1 - error / energy) if energy > error else 0.0


def _compute_detrended_energy(signal: Array, mask: Array, coefficient_count: int) -> float:
    basis = compute_polynomial_basis(mask.astype(float), coefficient_count)[:, mask]
    return float(np.linalg.norm(signal[mask] - (basis @ signal[mask]) @ basis) ** 2)


def estimate_uncertainty(fit: Fit, trimmed_taps: Array) -> Uncertainty:
    """Compute the posterior covariance under a prior `PRIOR_VARIANCE_MARGIN` times as wide.

    The prior was learnt from the same data, so it is too certain of whatever they leave open.
    Where the data determine a tap, a wider prior changes nothing. ``trimmed_taps``, which were
    too weak to report, add to the error of the frequency response.
    """
    prior, equations = fit.model.prior, fit.problem.equations
    channels, lag_count = prior.variances.shape
    if len(prior.denominator) > 1:
        equations = equations.transform(prior.denominator)
    # A tap without prior variance may still be as large as the data could fail to detect.
    is_varying = fit.problem.recording.x.statistics.peak_deviation > 0
    undetectable = is_varying * fit.noise / equations.diagonal.max(axis=1, keepdims=True)
    wide = np.maximum(PRIOR_VARIANCE_MARGIN * prior.variances, undetectable / np.sqrt(lag_count))
    factorization = Factorization(equations, wide, fit.noise)
    variances = wide * fit.noise / (wide * factorization.partial_energy + fit.noise)

    size = fft.next_fast_len(2 * equations.section_width)
    spectrum = np.zeros((channels, size))
    for rows, first_lags in factorization.list_covariance_factors():
        rows = rows.conj()
        if len(prior.denominator) > 1:
            rows = np.pad(rows, [(0, 0), (0, 0), (lag_count - rows.shape[-1], 0)])
            rows = apply_all_pole(prior.denominator, rows.reshape(-1, lag_count)).reshape(
                rows.shape
            )
            variances = fit.noise * (np.abs(rows) ** 2).sum(axis=0)
        spectrum += len(first_lags) * (np.abs(fft.fft(rows, size)) ** 2).sum(axis=0)
    if prior.is_sparse:
        cavity = compute_cavity(equations, fit.posterior, prior.variances, fit.noise, fit.noise)
        variances = np.maximum(variances, is_varying * update_sparse_prior(cavity, prior)[1])
    width = equations.section_width
    trimmed_power = np.abs(fft.fft(trimmed_taps, 2 * trimmed_taps.shape[1] + width)) ** 2
    trimmed_sums = fft.ifft(trimmed_power)[:, :width] * (1 - np.arange(width) / width)
    return Uncertainty(variances, fit.noise * fft.ifft(spectrum)[:, :width] + trimmed_sums)
