"""Penalties. ``pull(weight)`` is subtracted from each weight at each update."""

import math
from dataclasses import dataclass

from tapwise.ops import (
    Value,
    abs2,
    exp,
    exp_near_zero,
    maximum,
    minimum,
    otherwise,
    ratio,
    sign,
    where,
)
from tapwise.parts.followers import TapNoise
from tapwise.parts.protocols import Setting, State, resolve_setting
from tapwise.validation import require_in_range, require_non_negative, require_positive

_SQRT_TWO_PI = math.sqrt(2 * math.pi)
_NEGLIGIBLE_EXPONENT = 37.0  # exp(-37) is below the precision of float64
_MIN_FULL_STRENGTH_WHITENESS = 0.2  # that of AR(0.8) input


@dataclass(frozen=True, kw_only=True)
class Leak:
    """Leakage, which bounds the weights under poor excitation: ``step * leak * w``."""

    leak: float

    def __post_init__(self) -> None:
        require_non_negative(leak=self.leak)

    def pull(self, weight: Value, step: Value) -> Value:
        return step * self.leak * weight


@dataclass(frozen=True, kw_only=True)
class L1:
    """The zero attractor ``attraction * sign(w)``, in the units of the weights."""

    attraction: float

    def __post_init__(self) -> None:
        require_non_negative(attraction=self.attraction)

    def pull(self, weight: Value) -> Value:
        return self.attraction * sign(weight)


@dataclass(frozen=True, kw_only=True)
class LogSum:
    """The reweighted zero attractor: `L1` divided by ``1 + sharpness |w|``."""

    attraction: float
    sharpness: float = 10.0

    def __post_init__(self) -> None:
        require_non_negative(attraction=self.attraction, sharpness=self.sharpness)

    def pull(self, weight: Value) -> Value:
        return sign(weight) * (self.attraction / (1 + self.sharpness * abs(weight)))


@dataclass(frozen=True, kw_only=True)
class L0:
    """The approximate l0-norm attractor: `L1` times ``exp(-sharpness |w|)``.

    With ``at_step``, the attraction is proportional to the step, and as given at that step.
    """

    attraction: float
    sharpness: float = 10.0
    at_step: float | None = None

    def __post_init__(self) -> None:
        require_non_negative(attraction=self.attraction, sharpness=self.sharpness)
        if self.at_step is not None:
            require_positive(at_step=self.at_step)

    def pull(self, weight: Value, step: Value) -> Value:
        strength = self.attraction * (step / otherwise(self.at_step, step))
        return sign(weight) * (strength * exp(-self.sharpness * abs(weight)))


def _compute_gaussian_exponent(weight: Value, width: Value) -> Value:
    return abs2(weight) * (-0.5 / width**2)


@dataclass(frozen=True, kw_only=True)
class CorrentropyMetric:
    """The correntropy-induced metric (CIM): shrinks weights within about two ``width`` of zero.

    A small weight loses the fraction ``attraction / (taps width³ √(2π))`` at each sample.
    """

    attraction: float
    width: float = 0.02

    def __post_init__(self) -> None:
        require_non_negative(attraction=self.attraction)
        require_in_range(1e-30, 1e30, attraction_width=self.width)

    def pull(self, weight: Value, taps: Value) -> Value:
        # The pull on a large weight is below its rounding error. Masking those leaves a sparse
        # system with only exponents near zero, for which a short polynomial suffices.
        small = where(abs2(weight) < 2 * _NEGLIGIBLE_EXPONENT * self.width**2, weight, 0.0)
        kernel = exp_near_zero(_compute_gaussian_exponent(small, self.width))
        return _compute_shrinkage(self, taps) * small * kernel

    def caution(self, taps: int) -> str | None:
        """Return a warning if the attractor overshoots zero at this number of ``taps``."""
        shrinkage = _compute_shrinkage(self, taps)
        if shrinkage <= 1:
            return None
        return (
            f"attraction={self.attraction:g} pulls small weights past zero at {taps} taps; "
            f"keep it below {self.attraction / shrinkage:.2g}, or widen attraction_width"
        )


def _compute_shrinkage(part: Value, taps: Value) -> Value:
    """Compute the fraction of a small weight that `CorrentropyMetric` removes per sample."""
    return part.attraction / (taps * part.width**3 * _SQRT_TWO_PI)


@dataclass(frozen=True, kw_only=True)
class PacedMetric:
    """`CorrentropyMetric` with a shrinkage of up to ``strength`` times the convergence rate.

    The shrinkage falls to zero as the weights become dense, and with the convergence rate of the
    slowest modes if the input is low-pass. By default ``width`` tracks the gradient noise.
    """

    strength: float = 3.0
    width: Setting = None

    def __post_init__(self) -> None:
        require_positive(strength=self.strength)
        resolve_setting(self, "width", TapNoise())

    def start(self) -> State:
        return 1.0, 0.0, 0.0

    def advance(
        self,
        state: State,
        progress: Value,
        innovation: Value,
        power: Value,
        taps: Value,
        norm1: Value,
        norm2: Value,
    ) -> State:
        """Return the input's whiteness, this sample's shrinkage, and the previous sample's.

        Whiteness is the mean power of the input's first difference, relative to that of white
        input. An attractor that outpaces the slowest modes would hold active weights at zero.
        """
        whiteness, previous_shrinkage, _ = state
        current = where(power > 0, minimum(innovation / (2 * power + 1e-300), taps), whiteness)
        whiteness = whiteness + (current + 1e-200 - whiteness) * (0.25 / taps)
        rate = progress * minimum(1.0, whiteness * (1 / _MIN_FULL_STRENGTH_WHITENESS))
        active_count = ratio(norm1, norm2) ** 2  # participation ratio
        sparsity = maximum(0.0, 1 - active_count * (1 / minimum(0.5 * taps, 16.0)))
        shrinkage = minimum(self.strength / taps * sparsity**2 * rate, 0.5)
        return whiteness, shrinkage, previous_shrinkage

    def pull(self, weight: Value, state: State) -> Value:
        return state[1] * weight * exp(_compute_gaussian_exponent(weight, self.width))


@dataclass(frozen=True, kw_only=True)
class PacedL0(PacedMetric):
    """`PacedMetric` with a linearised l0 kernel: ``sign(w) shrinkage max(0, width - |w| / 2)``.

    The kernel is limited to ``2 |w|``, so that no weight is pulled past zero.
    """

    def pull(self, weight: Value, state: State) -> Value:
        kernel = maximum(minimum(self.width - 0.5 * abs(weight), 2 * abs(weight)), 0.0)
        # The previous sample's shrinkage keeps the weights' norms off the critical path.
        return sign(weight) * (state[2] * kernel)
