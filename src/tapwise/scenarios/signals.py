"""Random signals with known moments. Each can be a scenario's input or its noise."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from tapwise import limits
from tapwise.errors import DataError, ParameterError
from tapwise.scenarios.constraints import (
    convert_vector,
    freeze_vector,
    require_amplitude,
    require_arguments,
    require_power,
    stack_trials,
)
from tapwise.scenarios.kernels import apply_all_pole_filter, draw_gaussian
from tapwise.scenarios.signal_base import (
    GaussianMixture,
    Signal,
    SyntheticSignal,
    VarianceScaledSignal,
)
from tapwise.validation import require_in_range, require_integer, require_type

type SignalLike = Signal | Callable[[Generator, int], ArrayLike]

UNIFORM_QUADRATURE_POINTS = 8  # Gauss-Legendre points, exact for moments up to the fifteenth
MOMENT_ESTIMATE_SAMPLES = 1 << 16  # the power of white Gaussian noise is then within 0.03 dB
POWER_FRAME_SAMPLES = 64  # the power of a frame of white Gaussian noise then varies by 0.8 dB
SPEECH_FEEDBACK = (1.3, -0.6)  # one broad resonance, near 730 Hz at 8 kHz
PAUSE_LEVEL = 0.05
ENVELOPE_POWER = PAUSE_LEVEL**2 + PAUSE_LEVEL + 3 / 8  # the mean of (PAUSE_LEVEL + sin²)²


@dataclass(frozen=True, kw_only=True)
class _AllPoleSignal(VarianceScaledSignal):
    """White Gaussian noise through an all-pole filter, stationary from its first sample."""

    @property
    @abstractmethod
    def feedback(self) -> NDArray[np.float64]:
        """The coefficients of ``x(n - 1)``, ``x(n - 2)``, ... in ``x(n)``."""

    @property
    def is_gaussian(self) -> bool:
        return True

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        feedback = self.feedback
        rows = draw_gaussian(rng, self.variance, (component_count * trials, len(indices)))
        if feedback.any():
            cholesky, gain = self.compute_stationary_scaling()
            count = min(len(feedback), len(indices))
            rows[:, :count] = rows[:, :count] @ cholesky[:count, :count].T
            apply_all_pole_filter(rows, feedback, gain)
        return rows.reshape(component_count, trials, -1)

    def compute_stationary_scaling(self) -> tuple[NDArray[np.float64], float]:
        """Return the Cholesky factor of the initial state's correlation, and the input gain.

        Applied to white samples, they keep the filter's output at the power of those samples.
        """
        correlations, lags = _solve_yule_walker(self.feedback), np.arange(len(self.feedback))
        cholesky = np.linalg.cholesky(correlations[abs(lags[:, None] - lags)])
        return cholesky, math.sqrt(1 - self.feedback @ correlations[1:])

    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        order = len(self.feedback)
        correlations = np.zeros((1, lags + order))
        correlations[0, :order] = _solve_yule_walker(self.feedback)[:order]
        if self.feedback.any():
            apply_all_pole_filter(correlations, self.feedback, 0.0)  # the Yule-Walker recursion
        return self.variance * correlations[0, :lags]

    def build_gaussian_mixture(self) -> GaussianMixture | None:
        return (
            None if self.feedback.any() else self._build_zero_mean_mixture([1.0], [self.variance])
        )


def _solve_yule_walker(feedback: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the normalised autocorrelation at lags 0 to ``len(feedback)`` of an AR process."""
    lags = np.arange(len(feedback) + 1)
    equations = np.eye(len(lags))
    np.subtract.at(equations, (lags[1:, None], abs(lags[1:, None] - lags[1:])), feedback)
    return np.linalg.solve(equations, (lags == 0).astype(float))


@dataclass(frozen=True, kw_only=True)
class Gaussian(_AllPoleSignal):
    """Gaussian noise: white, or first-order autoregressive.

    Parameters
    ----------
    variance
        The signal power, independent of the other parameters.
    correlation
        The lag-one correlation: ``x(n) = correlation * x(n - 1) + white``.
    noncircularity
        Makes it complex, with ``E[x²] = noncircularity * variance``. Zero is circular.
    """

    correlation: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range(-1, 1, "()", correlation=self.correlation)

    @property
    def feedback(self) -> NDArray[np.float64]:
        return np.array([self.correlation], float)


@dataclass(frozen=True, kw_only=True)
class Autoregressive(_AllPoleSignal):
    """``x(n) = coefficients[0] x(n - 1) + coefficients[1] x(n - 2) + ... + white``."""

    coefficients: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        values = freeze_vector("coefficients", self.coefficients, limits.MAX_SIGNAL_ORDER)
        object.__setattr__(self, "coefficients", values)
        require_in_range(-math.inf, math.inf, coefficients=values[0])
        radius = max(abs(np.roots([1, *-self.feedback])))
        if radius > 1 - 1e-9:
            raise ParameterError(
                f"these coefficients have a pole of radius {radius:.4g}, which is unstable; "
                "they multiply past samples, and so have the opposite sign to a denominator"
            )

    @property
    def feedback(self) -> NDArray[np.float64]:
        return np.array(self.coefficients, float)


@dataclass(frozen=True, kw_only=True)
class SpeechLike(_AllPoleSignal):
    """AR(2) noise with a ``sin²`` envelope of ``period`` samples, from its minimum."""

    period: float = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range(1, math.inf, period=self.period)

    @property
    def feedback(self) -> NDArray[np.float64]:
        return np.array(SPEECH_FEEDBACK)

    @property
    def is_gaussian(self) -> bool:
        return False

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        stationary = super().draw_components(rng, component_count, trials, indices)
        return stationary * self.compute_envelope(indices)

    def compute_envelope(self, indices: range) -> NDArray[np.float64]:
        modulation = np.sin(np.pi / self.period * np.arange(indices.start, indices.stop)) ** 2
        return (PAUSE_LEVEL + modulation) / math.sqrt(ENVELOPE_POWER)


@dataclass(frozen=True, kw_only=True)
class _WhiteSignal(SyntheticSignal):
    """A signal of independent, identically distributed samples."""

    @property
    def power(self) -> float:
        """The mean power, including impulses."""
        return self.nominal_power

    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        return np.where(np.arange(lags) == 0, float(self.power), 0.0)

    def _build_discrete_mixture(
        self, points: NDArray[Any], weights: NDArray[Any]
    ) -> GaussianMixture:
        """Build the mixture of independent components that take the unit-variance ``points``."""
        component_count = len(self.power_fractions)
        choices = np.array(list(product(range(len(points)), repeat=component_count)))
        means = points[choices] * np.sqrt(self.power * self.power_fractions)
        return GaussianMixture(
            weights[choices].prod(axis=1),
            means,
            np.zeros((len(means), component_count, component_count)),
        )


@dataclass(frozen=True, kw_only=True)
class Uniform(_WhiteSignal, VarianceScaledSignal):
    """Uniformly distributed samples, such as quantisation noise."""

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        peak = math.sqrt(3 * self.variance)
        return rng.uniform(-peak, peak, (component_count, trials, len(indices)))

    def build_gaussian_mixture(self) -> GaussianMixture:
        points, weights = np.polynomial.legendre.leggauss(UNIFORM_QUADRATURE_POINTS)
        return self._build_discrete_mixture(math.sqrt(3) * points, weights / 2)


@dataclass(frozen=True, kw_only=True)
class Binary(_WhiteSignal, VarianceScaledSignal):
    """Two levels of opposite sign: BPSK, or QPSK with ``noncircularity=0``."""

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        return np.copysign(
            math.sqrt(self.variance), rng.random((component_count, trials, len(indices))) - 0.5
        )

    def build_gaussian_mixture(self) -> GaussianMixture:
        return self._build_discrete_mixture(np.array([-1.0, 1.0]), np.array([0.5, 0.5]))


@dataclass(frozen=True, kw_only=True)
class Impulsive(_WhiteSignal, VarianceScaledSignal):
    """Gaussian noise of ``variance``, or with ``probability`` of ``impulse_variance`` instead."""

    variance: float = 0.01
    impulse_variance: float = 20.0
    probability: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require_power(impulse_variance=self.impulse_variance)
        require_in_range(0, 1, probability=self.probability)

    @property
    def power(self) -> float:
        return (1 - self.probability) * self.variance + self.probability * self.impulse_variance

    def scale_power(self, power_ratio: float) -> Self:
        scaled_variance = self.impulse_variance * power_ratio
        return replace(super().scale_power(power_ratio), impulse_variance=scaled_variance)

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        size = trials * len(indices)
        values = draw_gaussian(rng, self.variance, (component_count, size))
        impulse_indices = np.flatnonzero(rng.random(size, np.float32) < self.probability)
        values[:, impulse_indices] = draw_gaussian(
            rng, self.impulse_variance, (component_count, len(impulse_indices))
        )
        return values.reshape(component_count, trials, -1)

    def build_gaussian_mixture(self) -> GaussianMixture:
        weights = [1 - self.probability, self.probability]
        return self._build_zero_mean_mixture(weights, [self.variance, self.impulse_variance])


@dataclass(frozen=True, kw_only=True)
class AlphaStable(_WhiteSignal):
    """Symmetric stable noise, with characteristic function ``exp(-|scale * t| ** alpha)``.

    ``alpha=1`` is Cauchy noise, and ``alpha=2`` Gaussian noise of variance ``2 * scale**2``.
    Below 2 the variance is infinite; a signal-to-noise ratio refers to that of ``alpha=2``.
    """

    alpha: float = 1.5
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range(0.2, 2, alpha=self.alpha)  # heavier tails overflow when raised to a power
        require_amplitude(scale=self.scale)

    @property
    def nominal_power(self) -> float:
        return 2 * self.scale**2

    @property
    def power(self) -> float:
        return self.nominal_power if self.alpha == 2 else math.inf

    def scale_power(self, power_ratio: float) -> Self:
        return replace(self, scale=self.scale * math.sqrt(power_ratio))

    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        return (
            np.zeros(lags)
            if self.noncircularity == 0
            else super().compute_pseudo_autocorrelation(lags)
        )

    def draw_components(
        self, rng: Generator, component_count: int, trials: int, indices: range
    ) -> NDArray[Any]:
        # A Gaussian whose variance is positive stable (Kanter's formula). Both parts share that
        # variance, which is what makes complex noise circular.
        shape, half = (trials, len(indices)), self.alpha / 2
        angle = np.pi * (1 - rng.random(shape))
        tail = np.sin((1 - half) * angle) / rng.standard_exponential(shape)
        variance = np.sin(half * angle) / np.sin(angle) ** (1 / half) * tail ** (1 / half - 1)
        return np.sqrt(variance) * draw_gaussian(rng, self.nominal_power, (component_count, *shape))


@dataclass(frozen=True)
class Recording(Signal):
    """Your own samples, played in a loop.

    Parameters
    ----------
    variance
        The mean power to scale it to. By default it keeps its level.
    random_start
        Whether each trial starts at a random index, or at index 0.
    """

    samples: Sequence[complex] | NDArray[Any] = field(repr=False)
    variance: float | None = field(default=None, kw_only=True)
    random_start: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        values = freeze_vector("the recording", self.samples, limits.MAX_STUDY_SAMPLES)
        object.__setattr__(self, "samples", values)
        if not np.linalg.norm(values):
            raise DataError("the recording is silent (all samples are zero); pass a nonzero signal")
        if self.variance is not None:
            require_power(variance=self.variance)

    @cached_property
    def scaled_samples(self) -> NDArray[Any]:
        values = np.array(self.samples)
        if self.variance is None:
            return values
        return values * math.sqrt(self.variance / np.mean(abs(values) ** 2))

    @property
    def is_complex(self) -> bool:
        return isinstance(self.samples[0], complex)

    @cached_property
    def nominal_power(self) -> float:
        return float(np.mean(abs(self.scaled_samples) ** 2))

    @cached_property
    def min_power(self) -> float:
        return _compute_min_power(self.scaled_samples)

    def scale_power(self, power_ratio: float) -> Self:
        return replace(self, variance=self.nominal_power * power_ratio)

    def draw(self, rng: Generator, trials: int, indices: range) -> NDArray[Any]:
        starts = rng.integers(len(self.samples) if self.random_start else 1, size=(trials, 1))
        return self.scaled_samples[
            (starts + np.arange(indices.start, indices.stop)) % len(self.samples)
        ]

    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        return _correlate_circularly(self.scaled_samples, self.scaled_samples, lags)

    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        return _correlate_circularly(self.scaled_samples, self.scaled_samples.conj(), lags)


@dataclass(frozen=True)
class Burst(Signal):
    """A signal multiplied by ``gain`` from sample ``start`` up to ``stop``.

    A gain below one models a pause. With ``start=0`` the initial delay line is scaled too.
    """

    signal: Signal
    start: int = field(kw_only=True)
    stop: int = field(kw_only=True)
    gain: float = field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "signal", convert_signal("signal", self.signal))
        require_integer(0, start=self.start)
        require_integer(self.start + 1, stop=self.stop)
        require_amplitude(gain=self.gain)

    @property
    def is_complex(self) -> bool:
        return self.signal.is_complex

    @property
    def nominal_power(self) -> float:
        return self.signal.nominal_power

    @property
    def min_power(self) -> float:
        return self.signal.min_power * min(self.gain or 1, 1) ** 2

    def scale_power(self, power_ratio: float) -> Self:
        return replace(self, signal=self.signal.scale_power(power_ratio))

    def draw(self, rng: Generator, trials: int, indices: range) -> NDArray[Any]:
        return self.signal.draw(rng, trials, indices) * self.compute_envelope(indices)

    def compute_envelope(self, indices: range) -> NDArray[np.float64]:
        envelope = np.ones(len(indices))
        first = self.start - indices.start if self.start else 0
        envelope[first : self.stop - indices.start] = self.gain
        return envelope

    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        return self.signal.compute_autocorrelation(lags)

    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        return self.signal.compute_pseudo_autocorrelation(lags)


@dataclass(frozen=True)
class CallableSignal(Signal):
    """``gain`` times the samples that ``function(rng, length)`` returns for each trial.

    A bare function is accepted in its place wherever a signal is. An input's first samples fill
    the delay line. The moments are estimated from one long call.
    """

    function: Callable[[Generator, int], ArrayLike]
    gain: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        require_arguments(self.function, "signal", "rng", "length")
        require_amplitude(gain=self.gain)

    @cached_property
    def _example(self) -> NDArray[Any]:
        samples = self.function(np.random.default_rng(0), MOMENT_ESTIMATE_SAMPLES)
        return self.gain * convert_vector("signal(rng, length)", samples)

    @property
    def is_complex(self) -> bool:
        return np.iscomplexobj(self._example)

    @cached_property
    def nominal_power(self) -> float:
        return float(np.mean(abs(self._example) ** 2))

    @cached_property
    def min_power(self) -> float:
        return _compute_min_power(self._example)

    def scale_power(self, power_ratio: float) -> Self:
        return replace(self, gain=self.gain * math.sqrt(power_ratio))

    def draw(self, rng: Generator, trials: int, indices: range) -> NDArray[Any]:
        rows = (self.function(rng, len(indices)) for _ in range(trials))
        return self.gain * stack_trials("signal(rng, length)", rows, len(indices), self.is_complex)

    def compute_autocorrelation(self, lags: int) -> NDArray[Any]:
        return _correlate_circularly(self._example, self._example, lags)

    def compute_pseudo_autocorrelation(self, lags: int) -> NDArray[Any]:
        return _correlate_circularly(self._example, self._example.conj(), lags)


def _compute_min_power(samples: NDArray[Any]) -> float:
    """Return the lowest nonzero mean power of the frames of ``samples``, or 0 if there is none."""
    starts = np.arange(0, len(samples), POWER_FRAME_SAMPLES)
    powers = np.add.reduceat(abs(samples) ** 2, starts) / np.diff(starts, append=len(samples))
    return float(powers[powers > 0].min(initial=powers.max()))


def _correlate_circularly(first: NDArray[Any], second: NDArray[Any], lags: int) -> NDArray[Any]:
    """Return the time average of ``first(n) conj(second(n - k))`` for ``k`` below ``lags``."""
    circular = np.fft.ifft(np.fft.fft(first) * np.fft.fft(second).conj()) / len(second)
    return np.resize(circular if np.iscomplexobj(first) else circular.real, lags)


def convert_signal(name: str, signal: SignalLike) -> Signal:
    """Return the argument ``name`` as a signal, wrapped in `CallableSignal` if a function."""
    converted = CallableSignal(signal) if callable(signal) else signal
    require_type(Signal, "tw.signals.Gaussian(), Recording(x) or a function", **{name: converted})
    return converted


KINDS: dict[str, type[Signal]] = {
    "gaussian": Gaussian,
    "autoregressive": Autoregressive,
    "speech_like": SpeechLike,
    "recording": Recording,
    "impulsive": Impulsive,
    "uniform": Uniform,
    "binary": Binary,
    "alpha_stable": AlphaStable,
    "burst": Burst,
}

__all__ = [
    "KINDS",
    "AlphaStable",
    "Autoregressive",
    "Binary",
    "Burst",
    "CallableSignal",
    "Gaussian",
    "GaussianMixture",
    "Impulsive",
    "Recording",
    "Signal",
    "SpeechLike",
    "SyntheticSignal",
    "Uniform",
]
