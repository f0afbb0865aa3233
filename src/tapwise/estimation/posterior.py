"""The posterior of the taps under independent Gaussian priors, and its marginal likelihood.

The posterior precision is factorised on the taps with non-zero prior variance: whole if the
equations are dense, and otherwise in half-overlapping sections, each conditioned on the one before
(Vecchia's approximation). Time and memory then grow linearly with the tap count. The factor
preconditions conjugate gradients, so the posterior mean itself is not approximated.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, get_blas_funcs, get_lapack_funcs

from tapwise.estimation.equations import NormalEquations
from tapwise.ops import Array

MAX_CG_ITERATIONS = 100
CG_TOLERANCE = 0.003  # of the remaining squared error, relative to the error that noise causes
_SCALE_STEPS_PER_OCTAVE = 16  # sections whose excitation agrees this well share a factor


@dataclass(frozen=True, eq=False)
class _SectionGroup:
    """Sections that share a factor. Rows of ``factor`` are those of the inverse Cholesky factor."""

    factor: Array
    indices: NDArray[np.int_]  # [section, active tap], into `taps.T.ravel()`


class Factorization:
    """An approximate inverse of ``XᴴWX + noise / variances``, with the quantities it yields.

    ``partial_energy`` is the energy of each tap's column of X that the other taps cannot
    reproduce under their priors. ``log_determinant`` is that of ``I + variances XᴴWX / noise``.
    """

    def __init__(
        self, equations: NormalEquations, variances: NDArray[np.float64], noise: float
    ) -> None:
        channels, lag_count = self._shape = variances.shape
        matrix, width = equations.matrix, equations.section_width
        size = len(matrix)
        relative_std = np.sqrt(variances / noise).T.ravel()
        diagonal = equations.diagonal.T.ravel()
        section_diagonal = matrix.diagonal().real
        starts = [*range(0, lag_count - width, max(width // 2, 1)), lag_count - width]

        offsets_by_key = defaultdict(list)
        for start, previous in zip(starts, [-width, *starts], strict=False):
            part = slice(start * channels, start * channels + size)
            ratio = 1 if equations.is_dense else diagonal[part].sum() / section_diagonal.sum()
            level = round(_SCALE_STEPS_PER_OCTAVE * np.log2(ratio))
            overlap = (previous + width - start) * channels
            offsets_by_key[relative_std[part].tobytes(), level, overlap].append(part.start)

        self.log_determinant = 0.0
        self._groups = []
        section_energies: dict[int, Array] = {}
        for (_, level, overlap), offsets in offsets_by_key.items():
            gain = 2 ** (level / _SCALE_STEPS_PER_OCTAVE)
            std = relative_std[offsets[0] :][:size]
            active = np.flatnonzero(std)
            inverse, energy = _factorize_section(matrix, std * np.sqrt(gain))
            section_energies |= dict.fromkeys(offsets, gain * energy)
            first = np.searchsorted(active, overlap)
            if first < len(active):
                pivots = inverse.diagonal()[first:].real
                self.log_determinant -= 2 * len(offsets) * np.log(pivots).sum()
                factor = inverse[first:] * std[active]
                self._groups.append(_SectionGroup(factor, np.add.outer(offsets, active)))

        partial_energy = np.empty(variances.size)
        for offset in sorted(section_energies):  # each tap takes its value from mid-section
            skipped = offset and width // 4 * channels
            partial_energy[offset + skipped : offset + size] = section_energies[offset][skipped:]
        self.partial_energy = partial_energy.reshape(lag_count, channels).T

    def solve(self, vector: Array) -> Array:
        """Apply the approximate inverse to ``vector``, which has the shape of the taps."""
        flat = vector.T.ravel()
        result = np.zeros_like(flat)
        for group in self._groups:
            half = flat[group.indices] @ group.factor.T
            np.add.at(result, group.indices.ravel(), (half.conj() @ group.factor).conj().ravel())
        return result.reshape(self._shape[::-1]).T

    def list_covariance_factors(self) -> list[tuple[Array, NDArray[np.int_]]]:
        """List ``(rows, first lags)``: the approximate inverse is the sum of ``rowᴴ row``.

        ``rows`` has the shape ``(rows, channels, section lags)`` and recurs at each first lag.
        """
        channels, lag_count = self._shape
        factors = []
        for group in self._groups:
            first_lags = group.indices[:, 0] // channels
            columns = group.indices[0] - first_lags[0] * channels
            is_dense = len(self._groups) == len(first_lags) == 1
            width = lag_count - first_lags[0] if is_dense else columns[-1] // channels + 1
            rows = np.zeros((len(group.factor), width * channels), group.factor.dtype)
            rows[:, columns] = group.factor
            factors.append((rows.reshape(len(rows), width, channels).swapaxes(1, 2), first_lags))
        return factors


def _factorize_section(
    matrix: Array, std: NDArray[np.float64]
) -> tuple[Array, NDArray[np.float64]]:
    """Invert the Cholesky factor of ``I + std matrix std`` where ``std > 0``.

    Also returns the partial energy of every tap of the section.
    """
    active, inactive = np.flatnonzero(std), np.flatnonzero(std == 0)
    diagonal = matrix.diagonal().real
    energy = diagonal.copy()
    if not len(active):
        return matrix[:0, :0], energy
    is_contiguous = active[-1] - active[0] + 1 == len(active)
    selection = slice(active[0], active[-1] + 1) if is_contiguous else active
    scaled_rows = matrix[selection] * std[active, None]
    system = scaled_rows[:, selection] * std[active]
    system.flat[:: len(active) + 1] += 1
    # The transpose of a Hermitian matrix is its conjugate, in the memory order of LAPACK.
    upper = cholesky(system.T, overwrite_a=True, check_finite=False)
    inverse = get_lapack_funcs("trtri", (upper,))(upper, overwrite_c=True)[0].T
    shrinkage = np.einsum("ij,ij->j", inverse, inverse.conj()).real
    energy[active] = (1 / shrinkage - 1) / std[active] ** 2
    if len(inactive):
        multiply = get_blas_funcs("trmm", (inverse,))
        reproduced = multiply(1, inverse.T, scaled_rows.take(inactive, axis=1).T, side=1)
        energy[inactive] -= np.einsum("ij,ij->i", reproduced, reproduced.conj()).real
    return inverse, np.clip(energy, np.finfo(float).eps * diagonal, diagonal)


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior mean under a prior and a noise variance."""

    taps: Array
    gradient: Array  # XᴴW times the residual
    residual_energy: float
    penalty_energy: float  # noise * sum(|taps|² / variances)
    tap_dof: NDArray[np.float64]  # the fraction of each tap that the data determine
    factorization: Factorization


def solve_posterior(
    equations: NormalEquations, variances: NDArray[np.float64], noise: float, taps: Array
) -> Posterior:
    """Minimise the regularised squared error by conjugate gradients, starting from ``taps``."""
    factorization = Factorization(equations, variances, noise)
    is_active = variances > 0
    ridge = np.divide(noise, variances, out=np.zeros(variances.shape), where=is_active)
    tap_dof = is_active * factorization.partial_energy / (factorization.partial_energy + ridge)
    tolerance = CG_TOLERANCE * noise * tap_dof.sum()

    taps = taps * is_active
    gradient = equations.gradient
    if (taps != equations.reference_taps).any():
        gradient = gradient - equations.multiply(taps - equations.reference_taps)
    direction, previous_norm = np.zeros_like(taps), np.inf
    for iteration in range(MAX_CG_ITERATIONS):
        remainder = gradient - ridge * taps
        preconditioned = factorization.solve(remainder)
        norm = np.vdot(remainder, preconditioned).real
        if norm <= (tolerance if iteration else 0):
            break
        direction, previous_norm = preconditioned + norm / previous_norm * direction, norm
        product = equations.multiply(direction)
        curvature = np.vdot(direction, product + ridge * direction).real
        if curvature <= 0:
            break
        step = np.vdot(direction, remainder).real / curvature
        taps, gradient = taps + step * direction, gradient - step * product

    reduction = np.vdot(taps - equations.reference_taps, equations.gradient + gradient).real
    residual_energy = max(equations.residual_energy - reduction, 0.0)
    penalty_energy = np.vdot(taps, ridge * taps).real
    return Posterior(taps, gradient, residual_energy, penalty_energy, tap_dof, factorization)
