"""An algorithm and a scenario, validated against the assumptions that all models share."""

from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tapwise import limits
from tapwise.algorithms import Algorithm, Expanded, Gradient
from tapwise.algorithms.base import LINEAR, require_algorithm
from tapwise.ops import Array
from tapwise.parts.losses import Squared
from tapwise.parts.steps import Constant, Normalized
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import SyntheticSignal
from tapwise.scenarios.systems import DeterministicSystem, Drifting, System, TimeInvariantSystem
from tapwise.theory.losses import LossModel
from tapwise.theory.results import FloatArray, require_assumption
from tapwise.validation import require_type

ASSUMPTIONS = (
    "The system is time-invariant or a random walk, and the weights start at zero.",
    "The input is stationary and Gaussian, and the regressor is independent of the weights.",
    "The noise is white, of zero mean, and independent of the input.",
    "The a priori error is Gaussian.",
)
WIDELY_LINEAR = (*LINEAR, (1, True))
ROW_TRANSFORM = np.array([[1, 1], [1, -1]]) / np.sqrt(2)  # its own inverse
TOTAL_DRAWN_TAPS, MIN_DRAW_COUNT = 1 << 14, 16  # to average over a random system
EXTRA_CORRELATION_LAGS = 4096  # beyond the filter length
MIN_POWER, MAX_POWER = 1e-24, 1e24  # the cubic losses raise errors to the eighth power


@dataclass(frozen=True)
class ScenarioStatistics:
    """The second-order statistics of a scenario, for a filter with ``row_count`` rows."""

    row_count: int  # of the weights: 2 if the filter is widely linear
    scenario: Scenario

    @property
    def is_complex(self) -> bool:
        return self.row_count == 2 or self.scenario.dtype.kind == "c"

    @property
    def input(self) -> SyntheticSignal:
        signal = self.scenario.input
        require_assumption(
            isinstance(signal, SyntheticSignal) and signal.is_gaussian,
            f"{type(signal).__name__} input is not stationary and Gaussian",
        )
        assert isinstance(signal, SyntheticSignal)
        return signal

    @cached_property
    def autocorrelation(self) -> FloatArray:
        """Of the input, at the filter's lags and at least two."""
        return self.input.compute_autocorrelation(max(2, self.scenario.taps))

    @property
    def is_white(self) -> bool:
        return not self.autocorrelation[1:].any()

    @property
    def power_fractions(self) -> tuple[float, ...]:
        """Of the input, in its real part and, in a complex problem, in its imaginary part."""
        return (*self.input.power_fractions.tolist(), 0.0)[: 1 + self.is_complex]

    @property
    def eigenvalues(self) -> FloatArray:
        return self._eigendecomposition[0]

    @property
    def eigenvectors(self) -> FloatArray | None:
        """Of the input's autocorrelation matrix; None stands for the identity."""
        return self._eigendecomposition[1]

    @cached_property
    def _eigendecomposition(self) -> tuple[FloatArray, FloatArray | None]:
        taps, max_taps = self.scenario.taps, limits.MAX_MATRIX_TAPS
        if self.is_white:
            return np.full(taps, self.autocorrelation[0]), None
        require_assumption(taps <= max_taps, f"coloured input allows at most {max_taps} taps")
        lags = np.arange(taps)
        values, vectors = np.linalg.eigh(self.autocorrelation[abs(lags[:, None] - lags)])
        return np.maximum(values, 1e-15 * values[-1]), vectors

    @property
    def initial_system(self) -> System:
        system = self.scenario.system
        return system.system if isinstance(system, Drifting) else system

    @property
    def is_tracking(self) -> bool:
        system = self.scenario.system
        return isinstance(system, Drifting) and system.variance > 0

    @cached_property
    def responses(self) -> Array:
        """The system, or draws of a random one: ``(draws, rows, taps)``."""
        draw_count = 1 if isinstance(self.initial_system, DeterministicSystem) else MIN_DRAW_COUNT
        if draw_count > 1 and not self.is_white:  # each mode then needs its own average
            draw_count = max(draw_count, TOTAL_DRAWN_TAPS // self.scenario.taps)
        return self.draw_responses(np.random.default_rng(0), draw_count)

    def draw_responses(self, rng: np.random.Generator, draw_count: int) -> Array:
        """Draws of the initial system, padded with zeros to the filter's length."""
        responses = self.initial_system.draw(rng, draw_count)
        return np.pad(responses, ((0, 0), (0, 0), (0, self.scenario.taps - responses.shape[2])))

    @property
    def system_energy(self) -> float:
        """The mean squared norm of the system, which is the initial MSD."""
        return float(np.vdot(self.responses, self.responses).real) / len(self.responses)

    @cached_property
    def noise_power(self) -> float:
        """Impulses included. Raises `NoModelError` unless the noise is white and stationary."""
        xx, _, yy, _ = LossModel(Squared(), self.scenario.noise, True, 1.0).parameters.noise_moments
        return xx + yy

    @property
    def is_undermodelled(self) -> bool:
        """Whether the system is widely linear and the filter is not."""
        return self.row_count == 1 and bool(self.responses[:, 1:].any())

    @cached_property
    def process_noise(self) -> FloatArray:
        """The variance of the system's increment per sample, by row and eigenvector."""
        variances = np.zeros((2, self.scenario.taps))
        if isinstance(system := self.scenario.system, Drifting):
            variances[: system.shape[0]] = system.variance * (self.responses != 0).mean(axis=0)
        return variances if self.eigenvectors is None else variances @ self.eigenvectors**2

    @cached_property
    def augmented_systems(self) -> Array:
        """`responses` in the eigenvectors of the filter's regressor: ``(draws, modes)``.

        A widely linear filter has two sets of modes: ``(h + g) / √2`` acts on the input's real
        part, and ``(h - g) / √2`` on its imaginary part.
        """
        systems = self.responses[:, : self.row_count]
        if self.row_count == 2:
            systems = ROW_TRANSFORM[:, : systems.shape[1]] @ systems
        systems = systems if self.eigenvectors is None else systems @ self.eigenvectors
        return systems.reshape(len(systems), -1)

    @property
    def augmented_modes(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """For each mode of `augmented_systems`: input power, system energy and process noise."""
        energies = (abs(self.augmented_systems) ** 2).mean(axis=0)
        if self.row_count == 1:
            return self.eigenvalues, energies, self.process_noise[0]
        powers = 2 * np.outer(self.power_fractions, self.eigenvalues).ravel()
        return powers, energies, np.tile(self.process_noise.mean(axis=0), 2)

    def convert_modes_to_weights(self, modes: Array) -> Array:
        """Invert `augmented_systems`: from ``(modes, samples)`` to ``(rows, taps, samples)``."""
        rows = modes.reshape(self.row_count, self.scenario.taps, -1)
        rows = rows if self.eigenvectors is None else self.eigenvectors @ rows
        return rows if self.row_count == 1 else np.tensordot(ROW_TRANSFORM, rows, 1)

    def compute_correlation_time(self) -> float:
        """The sum over all lags of the input's squared correlation coefficient: 1 if white."""
        lag_count = 1 if self.is_white else self.scenario.taps + EXTRA_CORRELATION_LAGS
        correlation = self.input.compute_autocorrelation(lag_count)
        return float(2 * correlation @ correlation / correlation[0] ** 2 - 1)

    def require_modelled_system(self) -> None:
        require_assumption(
            isinstance(self.initial_system, TimeInvariantSystem),
            f"a {type(self.initial_system).__name__} system is time-varying, and not a random walk",
        )

    def require_full_model(self) -> None:
        require_assumption(
            not self.is_undermodelled,
            "the filter cannot represent this widely linear system",
            "wrap it in tw.widely_linear, or use tw.simulate",
        )


@dataclass(frozen=True)
class Problem(ScenarioStatistics):
    """A gradient filter in a scenario."""

    gradient: Gradient

    @property
    def step(self) -> float:
        return float(self.gradient.step.size)

    @property
    def is_normalized(self) -> bool:
        return type(self.gradient.step) is Normalized

    @property
    def is_isotropic(self) -> bool:
        """Whether the update is rotation-invariant: uniform gains, and no penalty."""
        return self.gradient.has_uniform_gain and not self.gradient.penalties

    @cached_property
    def loss(self) -> LossModel:
        output_power = self.system_energy * self.scenario.input.nominal_power
        return LossModel(self.gradient.loss, self.scenario.noise, self.is_complex, output_power)

    def replace_step(self, size: float) -> Problem:
        """A copy with the step ``size``. It shares the cached statistics, which ignore the step."""
        step = replace(self.gradient.step, size=size)
        copy = replace(self, gradient=replace(self.gradient, step=step))
        vars(copy).update(vars(self) | vars(copy))
        return copy


def require_default_settings(description: Any, *modelled: str) -> None:
    """Refuse a dataclass whose fields, other than the ``modelled`` ones, are not the defaults."""
    for field in fields(description):
        if field.name not in modelled:
            value = getattr(description, field.name)
            require_assumption(
                value == (None if field.default is MISSING else field.default),
                f"the {field.name} of {type(description).__name__} is not modelled",
            )


def unwrap_algorithm(algorithm: Algorithm) -> Algorithm:
    """The algorithm inside any `tapwise.widely_linear`; other expansions have no model."""
    require_algorithm(algorithm)
    while isinstance(algorithm, Expanded):
        require_assumption(
            algorithm.terms in (LINEAR, WIDELY_LINEAR), "polynomial terms are not Gaussian"
        )
        require_assumption(not algorithm.dc, "a DC term is not a Gaussian input")
        algorithm = algorithm.inner
    return algorithm


def build_statistics(algorithm: Algorithm, scenario: Scenario) -> ScenarioStatistics:
    """The statistics of ``scenario``; raises `NoModelError` for a setting with no model."""
    require_type(Scenario, "tw.Scenario(system, samples=1000)", scenario=scenario)
    require_default_settings(
        scenario, "system", "input", "noise", "samples", "snr_db", "filter_taps"
    )
    system_taps = scenario.system.shape[1]
    require_assumption(
        scenario.taps >= system_taps,
        f"the filter has {scenario.taps} taps and the system has {system_taps}",
        "give the filter at least as many, or use tw.simulate",
    )
    statistics = ScenarioStatistics(len(algorithm.basis), scenario)
    powers = {
        "input": scenario.input.nominal_power,
        "system": statistics.system_energy or 1.0,
        "noise": scenario.noise.nominal_power or 1.0,
    }
    for name, power in powers.items():
        require_assumption(
            MIN_POWER <= power <= MAX_POWER,
            f"the {name} has a power of {power:g}",
            f"scale it to between {MIN_POWER:g} and {MAX_POWER:g}",
        )
    return statistics


def build_problem(algorithm: Algorithm, scenario: Scenario) -> Problem:
    """Unwrap ``algorithm`` to its gradient filter; raise `NoModelError` if it has no model."""
    gradient = unwrap_algorithm(algorithm)
    require_assumption(
        isinstance(gradient, Gradient), f"{type(gradient).__name__} is not a gradient filter"
    )
    assert isinstance(gradient, Gradient)
    step_type = type(gradient.step)
    require_assumption(
        step_type in (Constant, Normalized), f"the step of {step_type.__name__} is time-varying"
    )
    require_default_settings(gradient, "loss", "gain", "step", "penalties")
    statistics = build_statistics(algorithm, scenario)
    problem = Problem(statistics.row_count, scenario, gradient)
    vars(problem).update(vars(statistics))  # reuse the cached draws
    return problem
