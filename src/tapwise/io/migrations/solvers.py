"""Upgrades the format-1 state of the RLS, affine projection, FDAF and sparse Bayesian engines."""

import numpy as np

from tapwise.algorithms import (
    AffineProjection,
    Algorithm,
    FrequencyDomain,
    RecursiveLeastSquares,
    SparseBayes,
)
from tapwise.engines.plan import FilterLayout
from tapwise.ops import Array
lazy from tapwise.engines.bayes.state import SCALARS
lazy from tapwise.engines.ud_factor import pack_factor

MIN_RELATIVE_PIVOT = 1e-15  # of the matrix's diagonal entry; a smaller pivot is rounding error


def upgrade_state(
    algorithm: Algorithm, layout: FilterLayout, arrays: dict[str, Array], defaults: dict[str, Array]
) -> None:
    if isinstance(algorithm, RecursiveLeastSquares):
        inverse = arrays.pop("inverse")[:, : layout.size]
        channel_peaks = arrays.pop("levels")[:, 0]
        factor, diagonal = factor_inverse_correlation(inverse)
        defaults["factor"] = pack_factor(layout.size, layout.dtype, factor)
        # A zero in the diagonal, like a zero energy, marks a channel that has always been zero.
        defaults["energies"][0] = 1 / np.where(diagonal > 0, diagonal, np.inf)
        defaults["prior_means"] = arrays["weights"].copy()
        if algorithm.eps is None:  # format 1 kept the energies above 1% of the peak power
            defaults["energies"][1] = 0.01 * np.resize(channel_peaks, layout.size)
    if isinstance(algorithm, FrequencyDomain):  # format 2 drops the block-wise overshoot test
        arrays["tallies"] = arrays["tallies"][: len(defaults["tallies"])]
    if isinstance(algorithm, SparseBayes):  # format 2 appends scalars and a row of weights
        for name in ("scalars", "filters"):
            stored = arrays.pop(name)
            defaults[name][: len(stored)] = stored
        differences = arrays["line"][layout.channels :] - arrays["line"][: -layout.channels]
        power = layout.channels * np.mean(abs(differences) ** 2, dtype=float)
        for name in ("difference_level", "difference_peak", "difference_mean"):
            defaults["scalars"].view(SCALARS)[name] = power
    if isinstance(algorithm, RecursiveLeastSquares | AffineProjection | SparseBayes):
        arrays |= defaults | arrays


def factor_inverse_correlation(inverse: Array) -> tuple[Array, Array]:
    """Return the unit upper triangular U and the diagonal D of ``inverse = U D Uᴴ``."""
    factor, diagonal = np.eye(len(inverse), dtype=inverse.dtype), np.zeros(len(inverse))
    for column in reversed(range(len(inverse))):
        later = slice(column + 1, None)
        scaled_row = diagonal[later] * factor[column, later].conj()
        remainder = inverse[: column + 1, column] - factor[: column + 1, later] @ scaled_row
        min_pivot = MIN_RELATIVE_PIVOT * abs(inverse[column, column])
        diagonal[column] = max(remainder[-1].real, min_pivot)
        if diagonal[column] > min_pivot:
            factor[:column, column] = remainder[:-1] / diagonal[column]
    return factor, diagonal
