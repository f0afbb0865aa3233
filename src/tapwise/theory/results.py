"""Result and exception types of the models. Powers are linear, and named as in a simulation."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tapwise.errors import ParameterError
from tapwise.metrics import decibels
from tapwise.ops import Array

type FloatArray = NDArray[np.float64]
type Regime = Literal["sparse", "semi-sparse", "dense"]


class NoModelError(ParameterError):
    """No model is valid for this algorithm in this scenario."""


class ModelDivergenceError(NoModelError):
    """The predicted MSD grows without bound."""


def require_assumption(condition: object, reason: str, remedy: str = "use tw.simulate") -> None:
    """Raise `NoModelError` with ``reason`` and ``remedy`` unless ``condition`` is true."""
    if not condition:
        raise NoModelError(f"no model: {reason}; {remedy}")


@dataclass(frozen=True, eq=False)
class ErrorPowers[Power: (float, FloatArray)]:
    """Mean-square deviation, excess mean-square error and mean-square error."""

    msd: Power
    emse: Power
    mse: Power
    assumptions: tuple[str, ...] = field(repr=False)
    caveats: tuple[str, ...]

    @property
    def msd_db(self) -> Power:
        return decibels(self.msd)

    @property
    def emse_db(self) -> Power:
        return decibels(self.emse)

    @property
    def mse_db(self) -> Power:
        return decibels(self.mse)


@dataclass(frozen=True, eq=False)
class SteadyState(ErrorPowers[float]):
    """Steady-state errors. ``caveats`` names the ``assumptions`` that hold only marginally."""


@dataclass(frozen=True, eq=False)
class Combination(SteadyState):
    """A convex combination at its optimal ``mixing``, the weight on its first filter.

    In the ``regime`` "sparse" it is ZA-LMS, in "dense" LMS, and in "semi-sparse" better than both.
    """

    first_emse: float
    second_emse: float
    cross_emse: float
    mixing: float
    regime: Regime


@dataclass(frozen=True, eq=False)
class ErrorMoments:
    """``E[v vᴴ]`` and ``E[v vᵀ]``, where v is the system minus the weights: h, then g."""

    covariance: Array
    complementary: Array
