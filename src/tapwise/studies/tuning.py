"""`tune`: optimises a recipe's settings on one set of trials, and validates them on another."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import differential_evolution

from tapwise.algorithms import Algorithm
from tapwise.errors import ParameterError
from tapwise.scenarios import Scenario
from tapwise.studies.experiment import Experiment
from tapwise.studies.results import (
    Curve,
    Objective,
    build_score_function,
    format_settings,
)
from tapwise.studies.simulation import Recipe, normalize_choices, validate_settings
from tapwise.validation import require_in_range

type Point = tuple[float, ...]  # a coordinate from 0 to 1 on each search axis

MAX_EXHAUSTIVE_POINTS = 1024  # a discrete space up to this size is enumerated
POPULATION_PER_AXIS = 8
MAX_GENERATIONS = 30
SCORE_TOLERANCE = 0.03  # the standard deviation of the population's scores at which the search ends
INVALID_SCORE = 1e100  # stands for infinity, which the optimiser cannot average
BOUNDARY_FRACTION = 0.02  # of a range
STABILITY_MARGIN = 1.25  # a setting within this factor of a diverging one is reported
FLOOR_GRID_POINTS = 13  # evaluated together in each round
FLOOR_ROUNDS = 3
FLOOR_TOLERANCE_DB = 0.5
MAX_CURVE_POINTS = 1 << 21  # settings times samples whose curves a search holds at once


@dataclass(frozen=True, eq=False)
class Tuned:
    """The settings that `tune` chose.

    Attributes
    ----------
    score, curve
        From fresh trials, those of ``seed + 1``: a fair figure to compare or publish.
    search_score
        From the trials of the search, and so optimistically biased.
    findings
        Diagnostics: a setting on the boundary of its range or of stability, or no convergence.
    """

    settings: dict[str, Any]
    algorithm: Algorithm
    score: float
    search_score: float
    curve: Curve
    findings: tuple[str, ...]

    def __repr__(self) -> str:
        summary = f"{format_settings(self.settings)}: score {self.score:.4g} on fresh trials"
        return f"<Tuned {'. '.join([summary, *self.findings])}>"


def tune(
    recipe: Recipe,
    space: Mapping[str, Any],
    scenario: Scenario,
    *,
    objective: Objective = "average",
    floor_db: float | None = None,
    trials: int = 100,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
) -> Tuned:
    """Find the best settings of ``recipe`` for a scenario. Diverging settings are never selected.

    Options that are not listed here are those of `simulate`.

    Parameters
    ----------
    space
        For each keyword a tuple ``(low, high)`` to search between, on a logarithmic scale if
        ``low`` is above zero; or a list of values to choose from; or one value.
    objective
        The quantity to minimise. ``"average"``, ``"steady_state"`` and ``"mean_power"`` are the MSD
        figures of a `Curve`; a function of the curve serves too.
    floor_db
        In place of an objective: the steady-state MSD to match, along the one range in ``space``.
        Comparing speeds is fair only at equal floors.
    """
    validate_settings(recipe, space)
    search = _Search(
        recipe, SearchSpace(space), Experiment(scenario, trials, seed, workers, executor)
    )
    score = build_score_function(objective if floor_db is None else "steady_state")
    point = search.minimize_score(score) if floor_db is None else search.match_floor(floor_db)
    settings = search.space.get_settings(point)
    algorithm = recipe(**settings)
    (search_curve,) = search.experiment.run([algorithm])
    (validation_curve,) = replace(search.experiment, seed=seed + 1).run([algorithm])
    findings = [
        *_diagnose_result(validation_curve, floor_db is not None or objective == "steady_state"),
        *search.space.describe_boundaries(point),
        *search.describe_stability_boundaries(point),
    ]
    return Tuned(
        settings,
        algorithm,
        score(validation_curve),
        score(search_curve),
        validation_curve,
        tuple(findings),
    )


def _diagnose_result(curve: Curve, needs_steady_state: bool) -> list[str]:
    """Report divergence or non-convergence in the validation ``curve``."""
    if curve.diverged:
        return [f"{curve.diverged} of the fresh trials diverged; search again with more trials"]
    if needs_steady_state and not curve.has_converged():
        return ["The MSD has not converged by the end of the run; use more samples"]
    return []


def _move_point(point: Point, index: int, coordinate: float) -> Point:
    return (*point[:index], coordinate, *point[index + 1 :])


@dataclass(frozen=True)
class _Search:
    """Evaluates points of a search space on the same trials."""

    recipe: Recipe
    space: SearchSpace
    experiment: Experiment

    def evaluate_points(self, points: Sequence[Point], metric: Callable[[Curve], Any]) -> list[Any]:
        """Compute ``metric`` at each point, with common random numbers to reduce variance."""
        algorithms = [self.recipe(**self.space.get_settings(point)) for point in points]
        size = max(1, MAX_CURVE_POINTS // self.experiment.scenario.samples)
        groups = (algorithms[first : first + size] for first in range(0, len(algorithms), size))
        # The user did not choose these settings, so warnings about them are suppressed.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return [metric(curve) for group in groups for curve in self.experiment.run(group)]

    def minimize_score(self, score: Callable[[Curve], float]) -> Point:
        point = self.space.minimize_score(
            lambda points: self.evaluate_points(points, score), self.experiment.seed
        )
        if point is None:
            raise ParameterError(
                "every setting that was tried diverged or had no score; search among smaller steps"
            )
        # Where the score is nearly flat, the search ends short of a minimum on the boundary.
        for index, axis in enumerate(self.space.axes.values()):
            if isinstance(axis, RangeAxis):
                candidates = [point, *(_move_point(point, index, end) for end in (0.0, 1.0))]
                point = candidates[np.argmin(self.evaluate_points(candidates, score))]
        return point

    def describe_stability_boundaries(self, point: Point) -> list[str]:
        """Report settings that diverge when scaled by ``STABILITY_MARGIN`` within their range."""
        neighbors = [
            (name, _move_point(point, index, axis.scale_coordinate(point[index], factor)))
            for index, (name, axis) in enumerate(self.space.axes.items())
            if isinstance(axis, RangeAxis)
            for factor in (1 / STABILITY_MARGIN, STABILITY_MARGIN)
        ]
        counts = self.evaluate_points([each for _, each in neighbors], lambda curve: curve.diverged)
        return [
            f"The best {name} is near the stability boundary: trials diverge at "
            f"{self.space.get_settings(neighbor)[name]:.3g}; allow a margin"
            for (name, neighbor), count in zip(neighbors, counts, strict=True)
            if count
        ]

    def match_floor(self, floor_db: float) -> Point:
        """Find the point whose steady-state MSD is ``floor_db``, by refining a bracket."""
        require_in_range(-math.inf, math.inf, floor_db=floor_db)
        if [type(axis) for axis in self.space.axes.values()] != [RangeAxis]:
            raise ParameterError('floor_db needs just one range, as in {"step": (0.001, 1)}')
        steady_state_score, average_score = (
            build_score_function("steady_state"),
            build_score_function("average"),
        )
        bracket = np.array([0.0, 1.0])
        for _ in range(FLOOR_ROUNDS):
            coordinates = np.linspace(bracket[0], bracket[1], FLOOR_GRID_POINTS)
            statistics = self.evaluate_points(
                [(p,) for p in coordinates], lambda c: (steady_state_score(c), average_score(c))
            )
            floors, averages = np.transpose(statistics)
            crossings = np.flatnonzero(np.diff(floors > floor_db))
            if not len(crossings):
                break
            # Too small a step crosses the same level before converging: select the faster one.
            fastest = min(crossings, key=lambda index: averages[index : index + 2].min())
            bracket = coordinates[fastest : fastest + 2]
        nearest = abs(floors - floor_db).argmin()
        if abs(floors[nearest] - floor_db) > FLOOR_TOLERANCE_DB:
            raise ParameterError(
                f"the steady state nearest to {floor_db:g} dB in this range is "
                f"{floors[nearest]:.1f} dB; widen the range, or use more samples"
            )
        return (float(coordinates[nearest]),)


@dataclass(frozen=True)
class RangeAxis:
    """A continuous axis: logarithmic if ``low`` is positive, else linear."""

    low: float
    high: float

    def get_value(self, coordinate: float) -> float:
        if self.low > 0:
            value = self.low * (self.high / self.low) ** coordinate
        else:
            value = self.low + (self.high - self.low) * coordinate
        return float(min(value, self.high))

    def scale_coordinate(self, coordinate: float, factor: float) -> float:
        """Return the coordinate of ``factor`` times the value at ``coordinate``, within 0 to 1."""
        if self.low > 0:
            shift = math.log(factor) / math.log(self.high / self.low)
        else:
            shift = (factor - 1) * self.get_value(coordinate) / (self.high - self.low)
        return min(max(coordinate + shift, 0.0), 1.0)

    def find_boundary(self, coordinate: float) -> str | None:
        if BOUNDARY_FRACTION <= coordinate <= 1 - BOUNDARY_FRACTION:
            return None
        return "low" if coordinate < BOUNDARY_FRACTION else "high"


@dataclass(frozen=True)
class ChoiceAxis:
    """A discrete axis; each value covers an equal part of the unit interval."""

    values: tuple[Any, ...]

    def get_value(self, coordinate: float) -> Any:
        return self.values[min(int(coordinate * len(self.values)), len(self.values) - 1)]

    def find_boundary(self, coordinate: float) -> str | None:
        """Name the end of a numeric list at ``coordinate``, if the list has an interior."""
        if len(self.values) < 3 or not all(isinstance(value, Real) for value in self.values):
            return None
        return {min(self.values): "low", max(self.values): "high"}.get(self.get_value(coordinate))

    @property
    def coordinates(self) -> list[float]:
        return [(index + 0.5) / len(self.values) for index in range(len(self.values))]


class SearchSpace:
    """The searched axes and the fixed settings of a recipe."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.axes: dict[str, RangeAxis | ChoiceAxis] = {}
        self.fixed: dict[str, Any] = {}
        for name, values in given.items():
            if isinstance(values, tuple) and len(values) == 2:
                require_in_range(-math.inf, math.inf, **{f"the low end of {name}": values[0]})
                require_in_range(
                    values[0], math.inf, "()", **{f"the high end of {name}": values[1]}
                )
                self.axes[name] = RangeAxis(*values)
            elif len(options := normalize_choices(name, values)) > 1:
                self.axes[name] = ChoiceAxis(options)
            else:
                self.fixed[name] = options[0]

    def get_settings(self, point: Point) -> dict[str, Any]:
        coordinates = zip(self.axes.items(), point, strict=True)
        return {
            name: axis.get_value(coordinate) for (name, axis), coordinate in coordinates
        } | self.fixed

    def describe_boundaries(self, point: Point) -> list[str]:
        """Report each setting that ``point`` puts at an end of its range."""
        return [
            f"The best {name} is at the {end} end of its range, on the boundary; widen the range"
            for (name, axis), coordinate in zip(self.axes.items(), point, strict=True)
            if (end := axis.find_boundary(coordinate))
        ]

    def minimize_score(
        self, scores: Callable[[Sequence[Point]], list[float]], seed: int
    ) -> Point | None:
        """Return the point with the lowest score, or None if every score is infinite."""
        discrete_axes = [
            axis.coordinates for axis in self.axes.values() if isinstance(axis, ChoiceAxis)
        ]
        if (
            len(discrete_axes) == len(self.axes)
            and math.prod(map(len, discrete_axes)) <= MAX_EXHAUSTIVE_POINTS
        ):
            points = list(product(*discrete_axes))
            best_score, point = min(zip(scores(points), points, strict=True))
        else:
            best_score, point = self._run_differential_evolution(scores, seed)
        return point if best_score < INVALID_SCORE else None

    def _run_differential_evolution(
        self, scores: Callable[[Sequence[Point]], list[float]], seed: int
    ) -> tuple[float, Point]:
        def score_generation(columns: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.minimum(scores(list(map(tuple, columns.T))), INVALID_SCORE)

        result = differential_evolution(
            score_generation,
            [(0, 1)] * len(self.axes),
            popsize=POPULATION_PER_AXIS,
            maxiter=MAX_GENERATIONS,
            tol=0,
            atol=SCORE_TOLERANCE,
            init="sobol",
            polish=False,
            vectorized=True,  # a whole generation runs on one set of draws
            updating="deferred",
            seed=np.random.default_rng(seed),
        )
        return result.fun, tuple(result.x)
