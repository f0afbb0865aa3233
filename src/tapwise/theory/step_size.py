"""Step-size selection: stability bounds, a target steady state, and optimal tracking."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

lazy from scipy.optimize import minimize_scalar

from tapwise.algorithms import Algorithm
from tapwise.algorithms.least_squares import ExponentialLeastSquares
from tapwise.errors import ParameterError
from tapwise.scenarios import Scenario
from tapwise.theory.prediction import build_model, predict_rls_steady_state, predict_steady_state
from tapwise.theory.problem import (
    Problem,
    ScenarioStatistics,
    build_problem,
    build_statistics,
    unwrap_algorithm,
)
from tapwise.theory.recursion import MSD
from tapwise.theory.results import ModelDivergenceError, NoModelError, require_assumption
from tapwise.theory.rls import compute_min_memory
from tapwise.theory.stability import (
    compute_divergence_horizon,
    compute_mean_square_limit,
    compute_safe_step,
    compute_validity_limit,
    require_normalizable_loss,
)
from tapwise.validation import require_in_range

type ErrorMeasure = Literal["msd", "emse"]

# A score with infinite slope at zero, such as the sign, is bounded and cannot diverge. At a tenth
# of the step that leaves the MSD at its initial value, it lowers the MSD by 10 dB or more.
BOUNDED_SCORE_MARGIN = 10.0
MAX_STEP_FRACTION, MIN_STEP_FRACTION = 0.99, 1e-12  # the search range, relative to the limit
BISECTION_TOLERANCE, MINIMUM_TOLERANCE = 1e-4, 1e-3  # relative
INITIAL_BRACKET_FACTOR, MAX_BRACKET_ITERATIONS = 256.0, 24


def max_step(algorithm: Algorithm, scenario: Scenario) -> float:
    """A step below which single trials do not diverge. The algorithm's own step is ignored.

    - LMS, CLMS, ACLMS, MCC and other losses with bounded ``score(e) / e``: a run of high-energy
      regressors amplifies the weight error by 20 dB at most once in 10⁹ samples.
    - LMF, LMK, ACLMK and other scores that grow faster than the error: the errors of zero weights
      and the regressor's energy, each at a level exceeded once in 10⁶ samples, do not amplify it.
    - Sign LMS: a tenth of `compute_mean_square_bound`.
    - Normalised steps, CIM-PNMCC among them: 2. The bound in that filter's paper takes the gains
      to sum to the number of taps, while its definition makes them sum to 1. Read with that
      definition it allows 28 at 16 taps, yet above 2 each update increases the a posteriori error.
    """
    return _compute_max_step(_build_bounded_problem(algorithm, scenario))


def compute_mean_square_bound(algorithm: Algorithm, scenario: Scenario) -> float:
    """The textbook bound on the step, for regressors that are independent of one another.

    It is ``2 / ((taps + 2) * input power)`` for LMS with real white input, and 2 for a normalised
    step. For a loss with unbounded ``score(e) / e`` it is the largest step at which the model
    reduces the MSD. A delay line diverges below this bound: choose a step by `max_step`.
    """
    problem = _build_bounded_problem(algorithm, scenario)
    if problem.is_normalized:
        return compute_validity_limit(problem)
    if problem.loss.max_gain == math.inf:
        return _search_model_limit(problem)
    return compute_mean_square_limit(problem) / problem.loss.max_gain


def _build_bounded_problem(algorithm: Algorithm, scenario: Scenario) -> Problem:
    """`build_problem`, for the filters that have a step-size bound."""
    problem = build_problem(algorithm, scenario)
    require_normalizable_loss(problem)
    require_assumption(
        problem.is_normalized or problem.gradient.has_uniform_gain,
        "non-uniform gains have a bound only with a normalised step",
    )
    return problem


def _compute_max_step(problem: Problem) -> float:
    loss = problem.loss
    if loss.max_gain == math.inf and not (loss.is_superlinear or problem.is_normalized):
        return _search_model_limit(problem) / BOUNDED_SCORE_MARGIN
    return compute_safe_step(problem)


def _compute_search_limit(problem: Problem) -> float:
    """The largest step that is both safe and modelled."""
    return MAX_STEP_FRACTION * min(_compute_max_step(problem), compute_validity_limit(problem))


def _search_model_limit(problem: Problem) -> float:
    """The largest step for which the model's final MSD is below its initial MSD."""

    def is_too_large(step: float) -> bool:
        with suppress(ModelDivergenceError):
            model = build_model(problem.replace_step(step))
            curves = model.iterate_moments(compute_divergence_horizon(problem))
            return bool(curves[MSD, -1] >= problem.system_energy)
        return True

    high = INITIAL_BRACKET_FACTOR * compute_mean_square_limit(problem) / problem.loss.initial_gain
    for _ in range(MAX_BRACKET_ITERATIONS):
        if not is_too_large(high / 4):
            return _bisect_step(is_too_large, high / 4, high)
        high /= 4
    raise NoModelError("no model: no step reduces the MSD; check the system's and noise's levels")


def _bisect_step(is_too_large: Callable[[float], bool], low: float, high: float) -> float:
    """The step between ``low`` and ``high`` above which ``is_too_large`` is true."""
    while high > low * (1 + BISECTION_TOLERANCE):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_too_large(middle) else (middle, high)
    return low


def step_for_floor(
    algorithm: Algorithm,
    scenario: Scenario,
    floor_db: float,
    *,
    measure: ErrorMeasure = "msd",
) -> float:
    """The largest step whose `steady_state` is ``floor_db``. The algorithm's own is ignored."""
    require_in_range(-1000, 1000, floor_db=floor_db)
    _validate_measure(measure)
    problem = _build_bounded_problem(algorithm, scenario)
    largest = _compute_search_limit(problem)

    def predict_level_db(step: float) -> float:
        return float(getattr(predict_steady_state(problem.replace_step(step)), f"{measure}_db"))

    step, level_db = largest, predict_level_db(largest)
    if level_db < floor_db:
        raise ParameterError(
            f"even step={largest:.3g}, the largest usable, settles at {level_db:.1f} dB; "
            "use that step, or ask for a lower floor_db"
        )
    while level_db > floor_db:
        previous_db, step, level_db = level_db, step / 2, predict_level_db(step / 2)
        if level_db > max(floor_db, previous_db - 1e-3) or step < MIN_STEP_FRACTION * largest:
            step = _minimize_level(predict_level_db, min(4 * step, largest))
            if (level_db := predict_level_db(step)) > floor_db:
                raise ParameterError(
                    f"no step settles much below {level_db:.1f} dB; ask for a higher floor_db"
                )
            return _bisect_step(lambda size: predict_level_db(size) > floor_db, step, largest)
    return _bisect_step(lambda size: predict_level_db(size) > floor_db, step, 2 * step)


def find_best_step(
    algorithm: Algorithm, scenario: Scenario, *, measure: ErrorMeasure = "msd"
) -> float:
    """The step up to `max_step` that tracks a `Drifting` system with the lowest ``measure``.

    For LMS, slow drift and the EMSE, it approaches ``sqrt(tr Q / (noise power * tr R))``. The
    algorithm's own step is ignored.
    """
    _validate_measure(measure)
    problem = _build_bounded_problem(algorithm, scenario)
    _require_tracking(problem)
    return _minimize_level(
        lambda step: getattr(predict_steady_state(problem.replace_step(step)), f"{measure}_db"),
        _compute_search_limit(problem),
    )


def find_best_forgetting(
    algorithm: Algorithm, scenario: Scenario, *, measure: ErrorMeasure = "msd"
) -> float:
    """The forgetting factor at which RLS tracks a `Drifting` system with the lowest ``measure``.

    The search covers the memories that the model does. The algorithm's own factor is ignored.
    """
    _validate_measure(measure)
    rls = unwrap_algorithm(algorithm)
    if not isinstance(rls, ExponentialLeastSquares):
        raise ParameterError(f"{type(rls).__name__} is not tw.rls(); use find_best_step")
    problem = build_statistics(algorithm, scenario)
    _require_tracking(problem)

    def predict_level_db(rate: float) -> float:
        steady_state = predict_rls_steady_state(replace(rls, forgetting=1 - rate), problem)
        return float(getattr(steady_state, f"{measure}_db"))

    return 1 - _minimize_level(predict_level_db, 1 / compute_min_memory(problem))


def _validate_measure(measure: str) -> None:
    if measure not in ("msd", "emse"):
        raise ParameterError(f"measure must be 'msd' or 'emse', not {measure!r}")


def _require_tracking(problem: ScenarioStatistics) -> None:
    problem.require_modelled_system()
    require_assumption(
        problem.is_tracking,
        "on a time-invariant system, slower adaptation always has a lower steady state",
        "give a tw.systems.Drifting system, or use step_for_floor",
    )


def _minimize_level(predict_level_db: Callable[[float], float], largest: float) -> float:
    """The rate up to ``largest`` that minimises the unimodal function ``predict_level_db``."""
    rate, level_db = largest, predict_level_db(largest)
    while rate > MIN_STEP_FRACTION * largest and (next_db := predict_level_db(rate / 2)) < level_db:
        rate, level_db = rate / 2, next_db
    bounds = math.log(rate / 2), math.log(min(2 * rate, largest))
    result = minimize_scalar(
        lambda log_rate: predict_level_db(math.exp(log_rate)),
        bounds=bounds,
        options={"xatol": MINIMUM_TOLERANCE},
    )
    return math.exp(result.x)
