"""Extend a fit from an excerpt to a recording that does not fit in memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.linear_prediction import apply_fir
from tapwise.dsp.source import iter_block_ranges
from tapwise.estimation.equations import (
    build_toeplitz_equations,
    compute_polynomial_basis,
)
from tapwise.estimation.fitting import Fit, fit_prior
from tapwise.estimation.weights import BURST_VARIANCE_RATIO, WeightingMode, estimate_weights

MAX_PASSES = 4


def fit_all_rows(fit: Fit, rows: range) -> Fit:
    """Take Newton steps on all of ``rows``, until one is no larger than the excerpt's own error.

    The result keeps the weights of the excerpt, and has the equations of all the rows.
    """
    excerpt_count = fit.problem.equations.row_count
    for _ in range(MAX_PASSES):
        previous, fit = fit, _run_pass(fit, rows)
        equations = fit.problem.equations
        step = fit.model.taps - previous.model.taps
        distance = np.vdot(step, equations.multiply(step)).real / fit.noise
        if distance < 4 * (fit.model.dof + 1) * equations.row_count / excerpt_count:
            break
    return fit


def _run_pass(fit: Fit, rows: range) -> Fit:
    """Accumulate the exact gradient, and a Toeplitz upper bound of the Gram matrix, by segments."""
    recording, model, excerpt_weights = fit.problem.recording, fit.model, fit.problem.weights
    whitener, lag_count = excerpt_weights.whitener, len(model.lags)
    mode = min(excerpt_weights.mode, WeightingMode.ROBUST, key=lambda each: each.value)
    gradient, autocorrelation = np.zeros_like(model.taps), 0.0
    energy = row_count = 0.0
    segment_means: list[tuple[float, Any, float]] = []
    size = math.ceil(len(rows) / math.ceil(len(rows) / recording.excerpt_size))
    for start, stop in iter_block_ranges(rows.start, rows.stop, size):
        weights, model = estimate_weights(recording, model, range(start, stop), mode, inflate=False)
        ratio = BURST_VARIANCE_RATIO * excerpt_weights.typical_variance / weights.typical_variance
        gain = 1 if mode is WeightingMode.UNIFORM else min(ratio, 1)
        weights = replace(weights, values=gain * weights.values, whitener=whitener)
        if not weights.values.any():
            continue
        residual = model.compute_residual(recording, weights.rows)
        indices = np.arange(weights.rows.start, weights.rows.stop)
        center, mean = (np.average(each, weights=weights.values) for each in (indices, residual))
        segment_means.append((center, mean, weights.values.sum()))

        values = weights.compute_whitened_values()
        inputs = apply_fir(whitener, model.read_inputs(recording, weights.rows), "valid")
        inputs = inputs - inputs.mean(axis=1, keepdims=True)
        residual = apply_fir(whitener, residual[None], "valid")[0]
        basis = compute_polynomial_basis(values, 1)
        residual = residual - (basis @ (values * residual)) @ basis
        gradient += ConvolutionOperator(inputs, lag_count).correlate(values * residual)
        energy += values @ np.abs(residual) ** 2
        row_count += np.count_nonzero(values) - 1
        # A smaller scale could make the step overshoot.
        scale = max(np.average(weights.values, weights=weights.leverage + 1e-300), gain / 2)
        operator = ConvolutionOperator(np.pad(inputs, [(0, 0), (lag_count - 1, 0)]), lag_count)
        autocorrelation += scale * np.array([operator.correlate(row) for row in inputs])

    equations = build_toeplitz_equations(
        np.asarray(autocorrelation),
        reference_taps=model.taps,
        gradient=gradient,
        residual_energy=energy,
        min_noise=fit.problem.equations.min_noise * max(row_count / len(fit.problem.rows), 1),
        row_count=row_count,
    )
    model = model.add_baseline(*map(np.array, zip(*segment_means, strict=True)))
    return fit_prior(replace(fit.problem, equations=equations), model)
