"""Descriptions of algorithms: immutable, hashable and printable. `tapwise.Filter` runs them."""

from tapwise.algorithms.base import Algorithm, Term
from tapwise.algorithms.bayes import SparseBayes
from tapwise.algorithms.frequency import FrequencyDomain
from tapwise.algorithms.gradient import Gradient
from tapwise.algorithms.least_squares import (
    AffineProjection,
    LatticeLeastSquares,
    RecursiveLeastSquares,
)
from tapwise.algorithms.linear_phase import Symmetric
from tapwise.algorithms.wrappers import Convex, Expanded, Subband, TransformDomain

__all__ = [
    "AffineProjection",
    "Algorithm",
    "Convex",
    "Expanded",
    "FrequencyDomain",
    "Gradient",
    "LatticeLeastSquares",
    "RecursiveLeastSquares",
    "SparseBayes",
    "Subband",
    "Symmetric",
    "Term",
    "TransformDomain",
]
