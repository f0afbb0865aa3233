"""Learning curves and steady states, from the model that matches the algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from tapwise import limits
from tapwise.algorithms import Algorithm, Convex
from tapwise.algorithms.least_squares import ExponentialLeastSquares
from tapwise.errors import ParameterError
from tapwise.ops import Array
from tapwise.scenarios import Scenario
from tapwise.scenarios.systems import DeterministicSystem
from tapwise.theory.combination import predict_combination
from tapwise.theory.ensemble import EnsembleModel
from tapwise.theory.modal import ModalModel
from tapwise.theory.per_tap import PerTapModel
from tapwise.theory.problem import (
    ASSUMPTIONS,
    Problem,
    ScenarioStatistics,
    build_problem,
    build_statistics,
    unwrap_algorithm,
)
from tapwise.theory.recursion import MomentRecursion
from tapwise.theory.results import (
    ErrorMoments,
    ErrorPowers,
    FloatArray,
    SteadyState,
    require_assumption,
)
from tapwise.theory.rls import RlsModel
from tapwise.theory.stability import compute_divergence_horizon, validate_problem
from tapwise.validation import require_integer


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(ErrorPowers[FloatArray]):
    """A predicted learning curve: ``msd``, ``emse`` and ``mse`` have one value per sample.

    ``caveats`` names the ``assumptions`` that hold only marginally.
    """

    _problem: ScenarioStatistics
    _build_model: Callable[[], MomentRecursion | RlsModel]

    @cached_property
    def mean_weights(self) -> Array:
        """Before each update: shaped like ``Filter.weights``, with time as one more axis."""
        self._validate_request(self._problem.scenario.taps * len(self.msd), "fewer samples")
        weights = self._build_model().compute_mean_weights(len(self.msd))
        return weights[0] if len(weights) == 1 else weights

    def error_moments(self, sample: int = -1) -> ErrorMoments:
        """The weight error's covariance and complementary covariance before update ``sample``."""
        require_integer(-len(self.msd), len(self.msd) - 1, sample=sample)
        self._validate_request(8 * self._problem.scenario.taps**2, "fewer taps")
        model = self._build_model()
        require_assumption(
            isinstance(model, ModalModel), "the model of this filter has no covariance matrix"
        )
        assert isinstance(model, ModalModel)
        model.iterate_moments(sample % len(self.msd))
        return model.compute_error_moments()

    def _validate_request(self, values_per_row: int, remedy: str) -> None:
        """Require a known system, and an array of complex values within the memory limit."""
        is_known = isinstance(self._problem.initial_system, DeterministicSystem)
        require_assumption(is_known, "the system differs between trials", "give it as an array")
        byte_count, limit = values_per_row * 16 * self._problem.row_count, limits.MAX_HISTORY_BYTES
        if byte_count > limit:
            raise ParameterError(f"this requires {byte_count} bytes (limit {limit}); use {remedy}")

    def __repr__(self) -> str:
        summary = f"<Prediction of {len(self.msd)} samples: last MSD {self.msd_db[-1]:.1f} dB>"
        return "\n".join([summary, *self.caveats])


def build_model(problem: Problem) -> MomentRecursion:
    if problem.is_isotropic:
        return ModalModel(problem)
    return PerTapModel(problem) if problem.gradient.has_uniform_gain else EnsembleModel(problem)


def learning_curve(algorithm: Algorithm, scenario: Scenario) -> Prediction:
    """Predict the ensemble averages that ``tw.simulate`` estimates, without running a filter.

    There is a model for any loss that depends on the error alone, user-defined ones included, and
    for the kurtosis loss: with a constant or a normalised step, real, complex or widely linear.
    There is one for RLS too, and these filters may track a `Drifting` system. Gains and penalties
    are modelled for real white input. Otherwise `NoModelError` gives the cause.
    """
    require_assumption(
        not isinstance(algorithm, Convex),
        "the transient of a combination's mixing weight is not modelled",
        "use steady_state",
    )
    problem: ScenarioStatistics
    build: Callable[[], MomentRecursion | RlsModel]
    caveats: tuple[str, ...]
    if isinstance(inner := unwrap_algorithm(algorithm), ExponentialLeastSquares):
        problem = build_statistics(algorithm, scenario)
        build, caveats = partial(RlsModel, inner, problem), RlsModel(inner, problem).caveats
    else:
        problem = build_problem(algorithm, scenario)
        build, caveats = partial(build_model, problem), validate_problem(problem)
    model = build()
    msd, emse = model.compute_learning_curves(scenario.samples)
    mse, assumptions = emse + problem.noise_power, ASSUMPTIONS + model.assumptions
    return Prediction(msd, emse, mse, assumptions, caveats, problem, build)


def steady_state(
    algorithm: Algorithm, scenario: Scenario, *, small_step: bool = False
) -> SteadyState:
    """Predict the limit of `learning_curve`, regardless of ``scenario.samples``.

    For ``convex(za_lms(...), lms(...))`` the result is a `Combination`, with both filters' EMSE,
    their cross-EMSE, the optimal mixing weight and its regime.

    Parameters
    ----------
    small_step
        Use the closed form, which is first order in the step. With J the mean slope of the score
        in the noise and B its power, the MSD is ``step taps B / (2 J)`` for a real filter; for
        ACLMS and ACLMK it is ``step taps B / J``, summed over the real and imaginary parts.
        A drifting system adds its lag error. RLS has one model, and ignores this option.
    """
    if isinstance(algorithm, Convex):
        return predict_combination(algorithm, scenario)
    if isinstance(inner := unwrap_algorithm(algorithm), ExponentialLeastSquares):
        return predict_rls_steady_state(inner, build_statistics(algorithm, scenario))
    return predict_steady_state(build_problem(algorithm, scenario), small_step=small_step)


def predict_rls_steady_state(
    algorithm: ExponentialLeastSquares, problem: ScenarioStatistics
) -> SteadyState:
    model = RlsModel(algorithm, problem)
    msd, emse = model.compute_steady_state().tolist()
    return SteadyState(
        msd, emse, emse + problem.noise_power, ASSUMPTIONS + model.assumptions, model.caveats
    )


def predict_steady_state(problem: Problem, *, small_step: bool = False) -> SteadyState:
    """`steady_state` for a ``problem`` that is already built."""
    caveats = validate_problem(problem)
    model = build_model(problem)
    if problem.loss.is_superlinear:  # zero weights may lie outside the basin of attraction
        model.iterate_moments(compute_divergence_horizon(problem))
    if small_step:
        require_assumption(isinstance(model, ModalModel), "gains and penalties have no closed form")
        assert isinstance(model, ModalModel)
        msd, emse = model.compute_small_step_limit().tolist()
    else:
        msd, emse = model.compute_steady_state().tolist()
    mse = emse + problem.noise_power
    return SteadyState(msd, emse, mse, ASSUMPTIONS + model.assumptions, caveats)
