"""The linear-phase constraint on any algorithm."""

from dataclasses import dataclass, replace

from tapwise import limits
from tapwise.algorithms.base import LINEAR, Algorithm, require_algorithm
from tapwise.algorithms.gradient import Gradient
from tapwise.algorithms.least_squares import AffineProjection
from tapwise.algorithms.wrappers import Convex, Expanded
from tapwise.errors import ParameterError
from tapwise.parts.steps import Constant, Normalized, SelfRegularized
from tapwise.validation import require_integer


@dataclass(frozen=True)
class Symmetric(Algorithm):
    """``inner``, run on the folded regressor. See `tapwise.symmetric`."""

    inner: Algorithm

    def __post_init__(self) -> None:
        require_algorithm(self.inner)
        require_integer(1, limits.MAX_NESTING_DEPTH, nesting_depth=self.depth)
        if self.inner.basis != LINEAR:
            raise ParameterError("apply symmetric inside widely_linear or memory_polynomial")

    @property
    def depth(self) -> int:
        return 1 + self.inner.depth


def symmetric(algorithm: Algorithm) -> Algorithm:
    """Any algorithm with ``w[k] == w[taps - 1 - k]``: for linear-phase systems.

    The algorithm adapts half the taps on the folded regressor ``u[k] + u[taps - 1 - k]``
    (Friedlander and Morf, 1982). A constant or normalised step is halved, as projecting each update
    onto symmetric weights would do: convergence is as fast, and the MSD is at least 3 dB lower.
    """
    match algorithm:
        case Symmetric():
            return algorithm
        case Expanded():
            return replace(algorithm, inner=symmetric(algorithm.inner))
        case Convex(first, second):
            return replace(algorithm, first=symmetric(first), second=symmetric(second))
        case Gradient(step=step) if type(step) in (Constant, Normalized, SelfRegularized):
            return Symmetric(replace(algorithm, step=replace(step, size=step.size / 2)))
        case AffineProjection(step=step):
            return Symmetric(replace(algorithm, step=step / 2))
    return Symmetric(algorithm)
