"""Linear prediction: autoregressive fits, their FIR and all-pole filters, and extrapolation."""

from typing import Any

import numpy as np
from scipy.linalg import get_lapack_funcs, solve_toeplitz

from tapwise.ops import Array


def compute_autocorrelation(signal: Array, max_lag: int) -> Array:
    """Sum ``conj(signal[n - k]) * signal[n]`` for k from 0 to ``max_lag``."""
    length = len(signal)
    lags = range(min(max_lag + 1, length))
    return np.array([np.vdot(signal[: length - lag], signal[lag:]) for lag in lags])


def fit_autoregression(
    autocorrelation: Array, orders: tuple[int, ...], cost_per_order: float
) -> Array:
    """Return the prediction-error filter that minimises ``log(error) + order * cost_per_order``.

    Order 0, the filter ``[1]``, always competes with ``orders``.
    """
    best_filter, min_cost = np.ones(1), 0.0
    if autocorrelation[0].real <= np.finfo(float).tiny:
        return best_filter
    autocorrelation = autocorrelation / autocorrelation[0].real
    for order in orders:
        if order >= len(autocorrelation):
            break
        predictor = solve_toeplitz(autocorrelation[:order], autocorrelation[1 : order + 1])
        error_filter = np.concatenate([[1], -predictor])
        error = np.vdot(autocorrelation[: order + 1], error_filter).real
        if error > 0 and (cost := np.log(error) + order * cost_per_order) < min_cost:
            best_filter, min_cost = error_filter, cost
    return best_filter


def apply_fir(coefficients: Array, rows: Array, mode: Any = "full") -> Array:
    """Convolve each of ``rows`` with a short filter, whose first coefficient is 1."""
    if len(coefficients) == 1:
        return rows
    return np.array([np.convolve(row, coefficients, mode) for row in rows])


def apply_all_pole(denominator: Array, rows: Array, *, adjoint: bool = False) -> Array:
    """Filter each of ``rows`` by ``1 / denominator``, or apply the adjoint of that."""
    if len(denominator) == 1:
        return rows
    band = np.repeat(denominator.astype(rows.dtype)[:, None], rows.shape[1], axis=1)
    solve = get_lapack_funcs("tbtrs", (band, rows))
    return solve(band, rows.T, uplo="L", trans="C" if adjoint else "N", diag="U")[0].T


def extrapolate(signal: Array, order: int, count: int) -> Array:
    """Predict the ``count`` samples after ``signal`` with Burg's autoregressive fit."""
    forward = backward = signal
    error_filter = np.ones(1, signal.dtype)
    floor = 1e-12 * np.vdot(signal, signal).real
    for _ in range(min(order, len(signal) // 4)):
        forward, backward = forward[1:], backward[:-1]
        energy = np.vdot(forward, forward).real + np.vdot(backward, backward).real
        if energy <= floor:
            break
        reflection = -2 * np.vdot(backward, forward) / (energy + floor)
        forward, backward = forward + reflection * backward, backward + reflection.conj() * forward
        error_filter = np.append(error_filter, 0)
        error_filter = error_filter + reflection * error_filter[::-1].conj()
    history = signal[-len(error_filter) :]
    innovations = np.pad(np.convolve(history, error_filter)[: len(history)], (0, count))
    prediction = apply_all_pole(error_filter, innovations[None])[0, len(history) :]
    # Rounding can move a pole outside the unit circle.
    return prediction * np.logical_and.accumulate(np.abs(prediction) <= 2 * np.abs(signal).max())
