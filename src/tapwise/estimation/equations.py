"""The normal equations of weighted least squares on delayed copies of x, formed by FFT."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tapwise.dsp.convolution import ConvolutionOperator, PaddedFft
from tapwise.dsp.linear_prediction import apply_all_pole, apply_fir
from tapwise.ops import Array

MAX_DENSE_SIZE = 1100  # taps whose Gram matrix is formed and factorised whole
SECTION_SIZE = 128  # taps per section of a larger one, which has at least `MIN_SECTION_LAGS` lags
MIN_SECTION_LAGS = 8
MAX_GRAM_OPERATIONS = 1 << 30  # to apply the weights exactly; beyond it the matrix averages them
ROUNDING = 1e-13  # the relative precision of the equations, in power

type LinearMap = Callable[[Array], Array]


@dataclass(frozen=True, kw_only=True, eq=False)
class NormalEquations:
    """The squared error around ``reference_taps``, with offset and trend eliminated.

    Taps have the shape ``(channels, lags)``. ``multiply`` applies the Gram matrix ``XᴴWX``.
    ``matrix`` holds it for `section_width` consecutive lags, in the order ``taps.T.ravel()``, and
    may be approximate: it gives the preconditioner, the determinant and the marginal variances.
    """

    multiply: LinearMap
    matrix: Array
    diagonal: NDArray[np.float64]  # of the Gram matrix, in the shape of the taps
    bandwidth: NDArray[np.float64]  # mean(S)² / mean(S²) of each channel's spectrum S; 1 if white
    reference_taps: Array

    gradient: Array  # XᴴW times the residual of the reference taps
    residual_energy: float
    min_noise: float  # the noise variance that rounding errors are equivalent to
    row_count: float  # that have non-zero weight, less the eliminated parameters

    @property
    def section_width(self) -> int:
        return len(self.matrix) // len(self.diagonal)

    @property
    def is_dense(self) -> bool:
        return len(self.matrix) == self.diagonal.size

    def transform(self, denominator: Array) -> Self:
        """Rewrite dense equations for the innovations u, where the taps are ``u / denominator``."""
        channels, lag_count = self.diagonal.shape
        divide = partial(apply_all_pole, denominator)
        half = divide(self.matrix.reshape(lag_count, -1).T, adjoint=True).T
        half = half.reshape(self.matrix.shape).conj().T.reshape(lag_count, -1)
        matrix = divide(half.T, adjoint=True).T.reshape(self.matrix.shape)
        return replace(
            self,
            multiply=lambda taps: divide(self.multiply(divide(taps)), adjoint=True),
            matrix=matrix,
            diagonal=matrix.diagonal().real.reshape(lag_count, channels).T,
            bandwidth=_compute_bandwidth(
                np.array([matrix[c, c::channels] for c in range(channels)])
            ),
            reference_taps=apply_fir(denominator, self.reference_taps)[:, :lag_count],
            gradient=divide(self.gradient, adjoint=True),
        )


def build_equations(
    inputs: Array,
    target: Array,
    weights: NDArray[np.float64],
    taps: Array,
    nuisance_count: int,
) -> NormalEquations:
    """Form the equations for ``target ≈ X @ taps + polynomial``, around ``taps``.

    ``inputs`` defines X as in `ConvolutionOperator`. The polynomial in time has
    ``nuisance_count`` coefficients.
    """
    channels, lag_count = taps.shape
    operator = ConvolutionOperator(inputs, lag_count)
    basis = compute_polynomial_basis(weights, nuisance_count)
    weighted_basis = weights * basis

    def project(signal: Array) -> Array:
        return signal - (weighted_basis @ signal) @ basis

    def multiply(direction: Array) -> Array:
        return operator.correlate(weights * project(operator.convolve(direction)))

    residual = project(target - operator.convolve(taps))
    raw_diagonal = ConvolutionOperator(np.abs(inputs) ** 2, lag_count).correlate(weights)
    ridge = _compute_ridge(raw_diagonal)
    projections = np.array([operator.correlate(row) for row in weighted_basis])
    diagonal = np.maximum(raw_diagonal - (np.abs(projections) ** 2).sum(axis=0), 0) + ridge

    # The matrix is nearly Toeplitz, so its best excited section stands for the others.
    width = choose_section_width(channels, lag_count)
    start = min(int(diagonal.sum(axis=0).argmax()), lag_count - width)
    section_inputs = inputs[:, lag_count - start - width : inputs.shape[1] - start]
    matrix_weights = _limit_weight_steps(weights, channels * width)
    is_exact = matrix_weights is weights and width == lag_count
    if matrix_weights is not weights:
        rows = matrix_weights * compute_polynomial_basis(matrix_weights, nuisance_count)
        projections = np.array([operator.correlate(row) for row in rows])
    matrix = _compute_gram(section_inputs, matrix_weights, width)
    removed = projections[..., start : start + width].swapaxes(1, 2).reshape(len(basis), -1)
    matrix -= removed.T @ removed.conj()
    matrix.flat[:: len(matrix) + 1] += np.tile(ridge[:, 0], width)
    autocorrelation = np.vstack(
        [
            (operator if channels == 1 else ConvolutionOperator(row[None], lag_count)).correlate(
                weights * project(row[lag_count - 1 :])
            )
            for row in inputs
        ]
    )
    output_energy = weights @ np.abs(project(target)) ** 2
    return NormalEquations(
        multiply=partial(_multiply_dense, matrix) if is_exact else multiply,
        matrix=matrix,
        diagonal=diagonal,
        bandwidth=_compute_bandwidth(autocorrelation),
        reference_taps=taps,
        gradient=operator.correlate(weights * residual),
        residual_energy=float(weights @ np.abs(residual) ** 2),
        min_noise=float(ROUNDING * max(output_energy, ROUNDING)),
        row_count=max(int(np.count_nonzero(weights)) - nuisance_count, 1),
    )


def build_toeplitz_equations(autocorrelation: Array, **fields: Any) -> NormalEquations:
    """Form equations whose Gram matrix is the block Toeplitz matrix of ``autocorrelation``.

    ``autocorrelation[e, c, k]`` is the sum of ``conj(x[c, n - k]) * x[e, n]``.
    """
    channels, _, lag_count = autocorrelation.shape
    transform = PaddedFft(2 * lag_count, is_complex=np.iscomplexobj(autocorrelation))
    lower = transform.forward(autocorrelation)
    spectra = lower + lower.conj().swapaxes(0, 1) - autocorrelation[..., :1]

    def multiply(taps: Array) -> Array:
        product = np.einsum("ecf,ef->cf", spectra, transform.forward(taps))
        return transform.inverse(product)[:, :lag_count]

    width = choose_section_width(channels, lag_count)
    increments = np.zeros((width, channels, width, channels), autocorrelation.dtype)
    matrix = _accumulate_diagonals(autocorrelation[..., :width], increments)
    diagonal = np.repeat(autocorrelation[..., 0].diagonal().real[:, None], lag_count, axis=1)
    ridge = _compute_ridge(diagonal)
    matrix.flat[:: len(matrix) + 1] += np.tile(ridge[:, 0], width)
    return NormalEquations(
        multiply=multiply,
        matrix=matrix,
        diagonal=diagonal + ridge,
        bandwidth=_compute_bandwidth(autocorrelation.diagonal().T),
        **fields,
    )


def choose_section_width(channels: int, lag_count: int) -> int:
    if channels * lag_count <= MAX_DENSE_SIZE:
        return lag_count
    return min(max(SECTION_SIZE // channels, MIN_SECTION_LAGS), lag_count)


def compute_polynomial_basis(weights: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Return a constant and, if ``count`` is 2, a ramp, as rows orthonormal under ``weights``."""
    total = max(weights.sum(), ROUNDING)
    basis = np.ones((count, len(weights)))
    if count > 1:
        basis[1] = np.arange(len(weights))
        basis[1] -= weights @ basis[1] / total
    return basis / np.sqrt(np.maximum(basis**2 @ weights, ROUNDING))[:, None]


def _compute_bandwidth(autocorrelation: Array) -> NDArray[np.float64]:
    """Compute the fractional bandwidth, as a column, from each row of one-sided autocorrelation."""
    power = np.abs(autocorrelation) ** 2
    peak = power.max(axis=1, keepdims=True) + np.finfo(float).tiny
    taper = 1 - np.arange(power.shape[1]) / power.shape[1]
    return 1 / np.maximum(2 * (power / peak) @ taper[:, None] - 1, 1)


def _compute_ridge(diagonal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Bound the rounding error of the Gram matrix per channel, so that it stays definite."""
    peak = diagonal.max(axis=1, keepdims=True)
    return 4 * np.finfo(float).eps * MAX_DENSE_SIZE * np.maximum(peak, ROUNDING)


def _multiply_dense(matrix: Array, taps: Array) -> Array:
    return (matrix @ taps.T.ravel()).reshape(taps.shape[::-1]).T


def _limit_weight_steps(weights: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Return ``weights`` or, if `_compute_gram` cannot afford their steps, their block means."""
    max_steps = MAX_GRAM_OPERATIONS // max(size, MAX_DENSE_SIZE // 2) ** 2
    if np.count_nonzero(np.diff(weights)) <= max_steps:
        return weights
    starts = np.arange(0, len(weights), math.ceil(2 * len(weights) / max_steps))
    sizes = np.diff(starts, append=len(weights))
    return np.repeat(np.add.reduceat(weights, starts) / sizes, sizes)


def _compute_gram(inputs: Array, weights: NDArray[np.float64], width: int) -> Array:
    """Compute ``XᴴWX`` for ``width`` lags from its displacement structure.

    One step down a diagonal shifts the weights by a sample, so it adds the outer product of each
    row of X at which the weight changes. The first block column comes from FFT correlations.
    """
    channels = len(inputs)
    operator = ConvolutionOperator(inputs, width)
    columns = np.array([operator.correlate(weights * row[width - 1 :]) for row in inputs])
    steps = np.diff(weights, prepend=0, append=0)
    indices = np.flatnonzero(steps)
    padded = np.concatenate([np.zeros((1, channels)), inputs.T])
    rows = sliding_window_view(padded, width, axis=0)[indices, :, ::-1]
    rows = rows.swapaxes(1, 2).reshape(len(indices), width * channels)
    increments = (rows.conj().T * steps[indices]) @ rows
    return _accumulate_diagonals(columns, increments.reshape(width, channels, width, channels))


def _accumulate_diagonals(columns: Array, increments: Array) -> Array:
    """Build a Hermitian matrix from its first block column and its increments along diagonals."""
    width, channels = increments.shape[:2]
    matrix = np.empty_like(increments)
    matrix[:, :, 0] = columns.transpose(2, 1, 0)
    matrix[0] = columns.transpose(0, 2, 1).conj()
    for lag in range(1, width):
        np.add(matrix[lag - 1, :, :-1], increments[lag - 1, :, :-1], out=matrix[lag, :, 1:])
    return matrix.reshape(width * channels, -1)
