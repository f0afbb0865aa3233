"""The fast linear algebra of the estimator, against the matrices written out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.signal import lfilter, welch
from signals import white

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.interpolation import interpolate
from tapwise.dsp.linear_prediction import extrapolate
from tapwise.dsp.spectra import estimate_psd
from tapwise.estimation import equations
from tapwise.estimation.posterior import solve_posterior

pytestmark = pytest.mark.parametrize("dtype", [float, complex])


def build_data_matrix(inputs, tap_count):
    """Columns in the order of ``taps.T.ravel()``."""
    blocks = [toeplitz(row[tap_count - 1 :], row[tap_count - 1 :: -1]) for row in inputs]
    return np.stack(blocks, axis=-1).reshape(len(blocks[0]), -1)


def build_problem(dtype, tap_count, row_count=600):
    """Return the fast equations, and the weighted data matrix and target with a line removed."""
    inputs = lfilter([1], [1, -0.7], white((2, row_count + tap_count - 1), dtype))
    target, weights = white(row_count, dtype, seed=1), np.ones(row_count)
    weights[100:300], weights[::37] = 0.2, 0
    taps = white((2, tap_count), dtype, seed=2)
    line = np.linalg.qr(np.sqrt(weights)[:, None] * np.vander(np.arange(row_count), 2))[0]
    data = np.sqrt(weights)[:, None] * np.c_[build_data_matrix(inputs, tap_count), target]
    data -= line @ (line.T @ data)
    return equations.build_equations(inputs, target, weights, taps, 2), data[:, :-1], data[:, -1]


def test_convolution_operator_equals_the_data_matrix_across_blocks(dtype):
    inputs, taps, signal = white((2, 3008), dtype), white((2, 9), dtype, 1), white(3000, dtype, 2)
    operator, matrix = ConvolutionOperator(inputs, 9), build_data_matrix(inputs, 9)
    assert_allclose(operator.convolve(taps), matrix @ taps.T.ravel(), atol=1e-12)
    assert_allclose(operator.correlate(signal).T.ravel(), matrix.conj().T @ signal, atol=1e-10)
    assert_allclose(operator.correlate(signal, by_block=True).sum(0), operator.correlate(signal))


@pytest.mark.parametrize("is_exact", [True, False])
def test_normal_equations_are_weighted_least_squares_with_a_trend(dtype, is_exact, monkeypatch):
    if not is_exact:
        monkeypatch.setattr(equations, "MAX_GRAM_OPERATIONS", 1 << 22)
    actual, matrix, target = build_problem(dtype, 9)
    gram, direction = matrix.conj().T @ matrix, white((2, 9), dtype, seed=3)
    residual = target - matrix @ actual.reference_taps.T.ravel()
    assert_allclose(actual.gradient.T.ravel(), matrix.conj().T @ residual, atol=1e-8)
    assert_allclose(actual.multiply(direction).T.ravel(), gram @ direction.T.ravel(), atol=1e-7)
    assert_allclose(actual.diagonal.T.ravel(), gram.diagonal().real)
    assert actual.residual_energy == pytest.approx(np.linalg.norm(residual) ** 2)
    assert np.allclose(actual.matrix, gram, atol=1e-7) == is_exact


def test_transformed_equations_are_those_of_the_innovations(dtype):
    actual, matrix, _ = build_problem(dtype, 9)
    denominator = np.array([1, -0.5, 0.2j if dtype is complex else 0.2])
    filtered = matrix @ np.kron(lfilter([1], denominator, np.eye(9), axis=0), np.eye(2))
    assert_allclose(actual.transform(denominator).matrix, filtered.conj().T @ filtered, atol=1e-7)


@pytest.mark.parametrize(("max_dense_size", "tolerance"), [(1100, 1e-7), (100, 0.03)])
def test_posterior_mean_and_determinant_equal_the_dense_formulas(
    dtype, max_dense_size, tolerance, monkeypatch
):
    monkeypatch.setattr(equations, "MAX_DENSE_SIZE", max_dense_size)
    monkeypatch.setattr("tapwise.estimation.posterior.CG_TOLERANCE", 1e-16)
    actual, matrix, target = build_problem(dtype, 150, row_count=3000)
    variances = np.exp(-np.arange(150) / 20) * (white((2, 150), seed=4) > -1)
    posterior = solve_posterior(actual, variances, 2.0, actual.reference_taps)

    system = np.eye(300) + variances.T.reshape(-1, 1) * (matrix.conj().T @ matrix) / 2
    expected = np.linalg.solve(system, variances.T.ravel() * (matrix.conj().T @ target) / 2)
    dof = 300 - np.trace(np.linalg.inv(system)).real
    assert_allclose(posterior.taps.T.ravel(), expected, atol=1e-7)
    log_determinant = np.linalg.slogdet(system)[1]
    assert posterior.factorization.log_determinant == pytest.approx(log_determinant, rel=tolerance)
    assert posterior.tap_dof.sum() == pytest.approx(dof, rel=tolerance)


def evaluate_tones(positions, dtype):
    tones = np.exp(2j * np.pi * np.multiply.outer([0.01, -0.23, 0.45], positions)).sum(axis=0)
    return tones if dtype is complex else tones.real.copy()


@pytest.mark.parametrize("spacing", [1.00001, 0.999])
def test_interpolation_of_tones_is_exact_up_to_near_nyquist(dtype, spacing):
    def read(start, stop):
        return evaluate_tones(np.arange(start, stop), dtype)[None]

    expected = evaluate_tones(-7.3 + spacing * np.arange(20_000), dtype)
    assert_allclose(interpolate(read, -7.3, spacing, 20_000)[0], expected, atol=1e-4)


def test_extrapolation_continues_tones(dtype):
    tones = evaluate_tones(np.arange(4100), dtype)
    assert_allclose(extrapolate(tones[:4000], 32, 100), tones[4000:], atol=0.02)


def test_psd_equals_welch_and_keeps_the_power_of_a_short_signal(dtype):
    signal = lfilter([1], [1, -0.5], white(4096, dtype))
    window = np.sin(np.pi * (np.arange(64) + 0.5) / 64) ** 2
    frequencies, expected = welch(signal, window=window, noverlap=48, detrend=False)
    actual = estimate_psd(signal, 64)[1]
    assert_allclose(actual[1:-1], expected[np.argsort(frequencies)][1:-1])
    density = estimate_psd(signal[:20] + 0j, 64)[1]
    assert density.mean() == pytest.approx(np.mean(np.abs(signal[:20]) ** 2))
