"""Time-frequency weighted least squares for one time-invariant filter.

Whatever the references cannot explain is noise to the fit, and is distorted in proportion. Each
STFT bin is therefore weighted by the inverse of its residual power (the Whittle likelihood), so
speech, tones and bursts hardly count. Residuals and gradients are exact. The STFT approximates
only the Hessian, which affects the rate of convergence but not the solution.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import convolve1d
from scipy.sparse.linalg import LinearOperator, cg

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.stft import Stft
from tapwise.ops import Array, abs2

_MIN_FRAME_SIZE, _FRAME_SAMPLES_PER_TAP = 128, 3
_MAX_COST_FRAME_SIZE = 1024  # fits are compared at a time resolution that separates syllables
_TIME_WINDOW, _FREQUENCY_WINDOW = np.array([1, 2, 1]) / 4, np.array([1, 2, 2, 2, 1]) / 8
_RELATIVE_POWER_FLOOR = 1e-5  # of the mean: about what the sine window leaks into distant bins
_ROUNDING_POWER = 1e-20  # for signals of unit peak
_MAX_ITERATIONS = 16
_MIN_GAIN_PER_PARAMETER = 0.3  # in units of the estimation error, to which it would add 1 dB
_SUBSPACE_SIZE = 3  # tonal references leave a few directions across which single steps oscillate
_RIDGE = 1e-9
_CG_MAX_ITERATIONS, _CG_TOLERANCE = 30, 1e-3


@dataclass(frozen=True, eq=False)
class Segment:
    """Samples of d, and the rows of x for them, which start ``tap_count - 1`` samples earlier."""

    x: Array
    d: Array

    @property
    def tap_count(self) -> int:
        return self.x.shape[-1] - len(self.d) + 1

    @cached_property
    def stft(self) -> Stft:
        size = max(_MIN_FRAME_SIZE, _FRAME_SAMPLES_PER_TAP * self.tap_count)
        return Stft(1 << (size - 1).bit_length(), is_complex=np.iscomplexobj(self.d))

    @property
    def block_size(self) -> int:
        """The outputs of one STFT-sized transform, and the resolution of change points."""
        return self.stft.size - self.tap_count + 1

    @cached_property
    def operator(self) -> ConvolutionOperator:
        return ConvolutionOperator(self.x, self.tap_count, self.block_size)

    def slice_rows(self, start: int, stop: int) -> Segment:
        return Segment(self.x[:, start : stop + self.tap_count - 1], self.d[start:stop])

    def compute_residual(self, response: Array) -> Array:
        if not (response.any() and len(self.d)):
            return self.d
        return self.d - self.operator.convolve(response)


@dataclass(frozen=True, eq=False)
class WhittleFit:
    response: Array
    residual: Array
    block_gradients: Array  # a row per block: the direction in which it would move the response
    error_power: float  # the expected power that the response's error adds to the output


def fit_whittle(segment: Segment, initial_response: Array) -> WhittleFit:
    """Refine ``initial_response`` by iteratively reweighted Newton steps."""
    stft, operator, length = segment.stft, segment.operator, len(segment.d)
    x_spectra = stft.analyze(segment.x[:, (segment.tap_count - 1) // 2 :][:, :length])
    response = initial_response
    spectra = stft.analyze(segment.compute_residual(response))
    steps: list[Array] = []
    step_spectra: list[Array] = []
    for _ in range(_MAX_ITERATIONS):
        weights = 1 / _estimate_local_power(spectra)
        gradient = operator.correlate(stft.synthesize(weights * spectra, length))
        hessian = np.einsum("atk,btk->kab", weights * x_spectra.conj(), x_spectra)
        steps.append(_solve_block_toeplitz(stft, hessian, gradient))
        step_spectra.append(stft.analyze(operator.convolve(steps[-1])))
        del steps[:-_SUBSPACE_SIZE], step_spectra[:-_SUBSPACE_SIZE]
        coefficients, gain = _solve_subspace(step_spectra, spectra, weights)
        for coefficient, step, output in zip(coefficients, steps, step_spectra, strict=True):
            response = response + coefficient * step
            spectra -= coefficient * output
        if gain < _MIN_GAIN_PER_PARAMETER * response.size * stft.bins_per_sample:
            break
    gradients = operator.correlate(stft.synthesize(weights * spectra, length), by_block=True)
    # The error's spectrum is the inverse Hessian, and the references' spectrum shapes it.
    information = np.einsum("kaa->ak", hessian).real + np.finfo(float).tiny
    noise_power = (abs2(x_spectra).sum(axis=1) / information).mean() / (stft.size / 2)
    return WhittleFit(
        response,
        segment.compute_residual(response),
        gradients.reshape(len(gradients), -1),
        error_power=float(response.size / length * noise_power),
    )


def compute_whittle_cost(segment: Segment, residual: Array) -> float:
    """Twice the negative log-likelihood. A parameter that fits only noise lowers it by about 1."""
    size = min(segment.stft.size, _MAX_COST_FRAME_SIZE)
    stft = Stft(size, is_complex=np.iscomplexobj(residual))
    return float(np.log(_estimate_local_power(stft.analyze(residual))).sum() / stft.bins_per_sample)


def _estimate_local_power(spectra: Array) -> Array:
    """The power of ``spectra``, smoothed over neighbouring frames and bins. It is never zero."""
    power = convolve1d(convolve1d(abs2(spectra), _FREQUENCY_WINDOW), _TIME_WINDOW, axis=-2)
    return power + (_RELATIVE_POWER_FLOOR * power.mean() + _ROUNDING_POWER)


def _solve_subspace(basis: list[Array], target: Array, weights: Array) -> tuple[Array, float]:
    """Weighted least-squares coefficients of ``basis`` for ``target``, and the energy explained."""
    weighted = (weights * each for each in basis)
    products = np.array([[np.vdot(a, b).real for b in (*basis, target)] for a in weighted])
    gram, correlations = products[:, :-1], products[:, -1]
    norms = np.sqrt(gram.diagonal()) + np.finfo(float).eps
    solution = np.linalg.lstsq(gram / np.outer(norms, norms), correlations / norms, _RIDGE)[0]
    return solution / norms, solution / norms @ correlations


def _solve_block_toeplitz(stft: Stft, spectrum: Array, target: Array) -> Array:
    """Solve the block Toeplitz system with the matrix ``spectrum[k]`` at frequency bin k."""

    def build_operator(matrices: Array) -> LinearOperator:
        def multiply(vector: Array) -> Array:
            product = np.einsum("kab,bk->ak", matrices, stft.forward(vector.reshape(target.shape)))
            return stft.inverse(product)[:, : target.shape[-1]].ravel()

        return LinearOperator((target.size, target.size), multiply, dtype=target.dtype)

    ridge = _RIDGE * np.abs(spectrum).mean() + np.finfo(float).eps
    spectrum = spectrum + ridge * np.eye(len(target))
    solution, _ = cg(
        build_operator(spectrum),
        target.ravel(),
        M=build_operator(np.linalg.inv(spectrum)),
        rtol=_CG_TOLERANCE,
        maxiter=_CG_MAX_ITERATIONS,
    )
    return solution.reshape(target.shape)
