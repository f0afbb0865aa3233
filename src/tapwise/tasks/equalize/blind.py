"""Blind source extraction by minimum kurtosis: the constant-modulus criterion, solved in batch."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.window import LeastSquares

_MAX_ITERATIONS = 40
_MAX_STEP_HALVINGS = 4
_KURTOSIS_TOLERANCE = 2e-4
_MAX_INTERFERERS = 2
_MAX_AUTOCORRELATION = 0.5  # data with more is a tone or narrowband noise
# Two real symbols in quadrature, a[n] + j a[n - 1], have a minimum of the kurtosis and reach 0.5.
_MAX_SOURCE_AUTOCORRELATION = 0.65
_AUTOCORRELATION_LAGS = 8


def compute_kurtosis(values: Array) -> float:
    powers = abs2(values)
    return float(powers @ powers * len(powers) / (powers.sum() ** 2 + 1e-30))


def is_narrowband(values: Array, max_autocorrelation: float = _MAX_AUTOCORRELATION) -> bool:
    """Whether ``values`` are strongly correlated at some short lag."""
    lags = range(1, _AUTOCORRELATION_LAGS + 1)
    peak = max(abs(np.vdot(values[lag:], values[:-lag])) for lag in lags)
    return bool(peak >= max_autocorrelation * np.vdot(values, values).real)


def extract_sources(
    solvers: Sequence[LeastSquares], starts: Array, count: int, max_lag: int
) -> list[Array]:
    """Return up to ``count`` unit-power outputs, each of a different source.

    ``solvers`` have increasing lengths. The shortest has few false minima, so it is started from
    each row of ``starts``, and each longer one from the best result before it. A later output is
    kept uncorrelated with earlier ones up to ``max_lag``. A tone has the lowest kurtosis of all, so
    it is extracted, excluded in the same way, and dropped.
    """
    extracted: list[Array] = []
    sources: list[Array] = []
    while len(sources) < count and len(extracted) < count + _MAX_INTERFERERS:
        candidates = list(starts)
        for solver in solvers:
            basis = _compute_uncorrelated_basis(solver, extracted, max_lag)
            outputs = [_minimize_kurtosis(solver, start, basis) for start in candidates]
            candidates = [min(outputs, key=compute_kurtosis)]
        (output,) = candidates
        if sources:  # the constraint is estimated, so it also biases the output
            output = _minimize_kurtosis(solvers[-1], output, np.eye(len(basis), dtype=basis.dtype))
        extracted.append(output)
        if not is_narrowband(output, _MAX_SOURCE_AUTOCORRELATION):
            sources.append(output)
    return sources


def _compute_uncorrelated_basis(solver: LeastSquares, others: list[Array], max_lag: int) -> Array:
    """Return the whitened directions whose output is mostly not a filtered copy of ``others``."""
    if not others:
        return np.eye(len(solver.whitening), dtype=solver.whitening.dtype)
    lagged = [sliding_window_view(np.pad(other, max_lag), 2 * max_lag + 1) for other in others]
    regression = LeastSquares(np.hstack(lagged))
    correlation = solver.correlate(regression.regressors) @ regression.whitening
    squared_correlations, directions = np.linalg.eigh(correlation @ correlation.conj().T)
    return directions[:, squared_correlations < 0.5]


def _minimize_kurtosis(solver: LeastSquares, start: Array, basis: Array) -> Array:
    """Return the output of minimum kurtosis near ``start``, with weights in the span of ``basis``.

    In whitened coordinates the Hessian is about the Gaussian's kurtosis minus the output's, which
    gives the Newton step of Shalvi and Weinstein (1993). It is halved until the kurtosis falls.
    """
    gaussian_kurtosis = 2 if np.iscomplexobj(solver.regressors) else 3
    transform = solver.whitening @ basis

    def evaluate_weights(weights: Array) -> tuple[Array, Array, float]:
        output = solver.regressors @ (transform @ weights)
        scale = 1 / np.sqrt(np.vdot(output, output).real / len(output) + 1e-30)
        return weights * scale, output * scale, compute_kurtosis(output * scale) or np.inf

    weights, output, kurtosis = evaluate_weights(basis.conj().T @ solver.correlate(start))
    for _ in range(_MAX_ITERATIONS):
        gradient = basis.conj().T @ solver.correlate(output * (abs2(output) - min(kurtosis, 1e6)))
        step = 1 / max(gaussian_kurtosis - kurtosis, 0.1)
        for _ in range(_MAX_STEP_HALVINGS + 1):
            candidate = evaluate_weights(weights - step * gradient)
            if candidate[2] < kurtosis:
                break
            step /= 2
        else:
            break
        improvement = kurtosis - candidate[2]
        weights, output, kurtosis = candidate
        if improvement < _KURTOSIS_TOLERANCE:
            break
    return output
