"""The interface of a random signal: samples for a simulation, and moments for a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tapwise.scenarios.constraints import require_power
from tapwise.validation import require_in_range


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """A sample's distribution as a sum of Gaussians, whose covariances may be zero.

    A real sample has one dimension; a complex sample has two, its real and imaginary parts.
    """

    weights: NDArray[np.float64]  # (components,)
    means: NDArray[np.float64]  # (components, dimensions)
    covariances: NDArray[np.float64]  # (components, dimensions, dimensions)


class Signal(ABC):
    """The description of a random process."""

    @abstractmethod
    def draw(self, rng: Generator, trials: int, indices: range) -> NDArray[Any]:
        """Draw a row per trial at sample ``indices``. Negative indices fill the delay line."""

    @property
    @abstractmethod
    def is_complex(self) -> bool: ...

    @property
    @abstractmethod
    def nominal_power(self) -> float:
        """The power that a signal-to-noise ratio refers to. It excludes impulses and bursts."""

    @abstractmethod
    def scale_power(self, power_ratio: float) -> Self:
        """Return a copy of the signal with its power multiplied by ``power_ratio``."""

    @abstractmethod
    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        """``E[x(n) conj(x(n - k))]`` for ``k`` below ``lags``, averaged over time."""

    @abstractmethod
    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        """``E[x(n) x(n - k)]``: zero if circular, and the autocorrelation if real."""

    @property
    def min_power(self) -> float:
        """The power of its quietest part that is not silent, for the divergence threshold."""
        return self.nominal_power

    @property
    def is_gaussian(self) -> bool:
        """Whether it is stationary and Gaussian, so that its second moments determine it."""
        return False

    def build_gaussian_mixture(self) -> GaussianMixture | None:
        """Return the distribution of a sample; None unless they are i.i.d. with finite moments."""
        return None


@dataclass(frozen=True, kw_only=True)
class SyntheticSignal(Signal):
    """A real signal, or a complex one with ``E[x²] = noncircularity * E[|x|²]``."""

    noncircularity: float | None = None

    def __post_init__(self) -> None:
        if self.noncircularity is not None:
            require_in_range(-1, 1, noncircularity=self.noncircularity)

    @abstractmethod
    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        """Draw uncorrelated real signals at full power, shaped (components, trials, samples)."""

    @property
    def is_complex(self) -> bool:
        return self.noncircularity is not None

    @property
    def power_fractions(self) -> NDArray[np.float64]:
        """The fraction of the power in the real part and, if complex, in the imaginary part."""
        if self.noncircularity is None:
            return np.ones(1)
        return np.array([1 + self.noncircularity, 1 - self.noncircularity]) / 2

    def draw(self, rng: Generator, trials: int, indices: range) -> NDArray[Any]:
        components = self.draw_components(rng, len(self.power_fractions), trials, indices)
        if not self.is_complex:
            return components[0]
        signal = np.empty(components.shape[1:], complex)
        for component, fraction, target in zip(
            components, self.power_fractions, (signal.real, signal.imag), strict=True
        ):
            np.multiply(component, np.sqrt(fraction), out=target)
        return signal

    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        factor = 1.0 if self.noncircularity is None else self.noncircularity
        return factor * self.compute_autocorrelation(lags)

    def _build_zero_mean_mixture(
        self, weights: list[float], variances: list[float]
    ) -> GaussianMixture:
        """Build a mixture in which real and imaginary parts come from the same Gaussian."""
        means = np.zeros((len(weights), len(self.power_fractions)))
        return GaussianMixture(
            np.array(weights), means, np.multiply.outer(variances, np.diag(self.power_fractions))
        )


@dataclass(frozen=True, kw_only=True)
class VarianceScaledSignal(SyntheticSignal):
    """A synthetic signal whose level is given as a variance."""

    variance: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_power(variance=self.variance)

    @property
    def nominal_power(self) -> float:
        return self.variance

    def scale_power(self, power_ratio: float) -> Self:
        return replace(self, variance=self.variance * power_ratio)
