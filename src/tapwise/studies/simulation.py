"""`simulate` and `sweep`: many algorithms on the same random trials."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from itertools import islice
from typing import Any

import numpy as np

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.errors import ParameterError
from tapwise.scenarios import Scenario
from tapwise.studies.experiment import Experiment, ProgressCallback
from tapwise.studies.results import (
    Grid,
    Study,
    Sweep,
    expand_grid,
    format_settings,
    get_varied_settings,
)
from tapwise.validation import require_integer, require_type, suggest_name

type Recipe = Callable[..., Algorithm]


class DivergenceWarning(UserWarning):
    """Some trials diverged, so that a curve is the mean of the others only."""


def simulate(
    algorithms: Mapping[str, Algorithm],
    scenario: Scenario,
    *,
    trials: int = 100,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> Study:
    """Run every algorithm on the same random trials, and average their learning curves.

    The numbers depend on ``scenario``, ``trials`` and ``seed`` alone: not on the workers, nor on
    the other algorithms.

    Parameters
    ----------
    algorithms
        Labels and algorithms, such as ``{"NLMS": tw.nlms(step=0.5)}``.
    workers
        Threads to use; by default one for each core. With ``executor``, the jobs it runs at once.
    executor
        Any ``concurrent.futures.Executor`` or Dask client, in place of the threads.
    progress
        Called with the fraction done.
    """
    require_type(Mapping, '{"NLMS": tw.nlms()}', algorithms=algorithms)
    for label in algorithms:
        require_type(str, '"NLMS"', label=label)
    experiment = Experiment(scenario, trials, seed, workers, executor)
    curves = experiment.run(list(algorithms.values()), progress)
    study = Study(dict(zip(algorithms, curves, strict=True)), scenario, int(trials), int(seed))
    _warn_of_divergence(study)
    return study


def sweep(
    recipe: Recipe,
    grid: Mapping[str, Any],
    scenario: Scenario,
    *,
    trials: int = 100,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> Sweep:
    """Simulate ``recipe`` with every combination of settings, all on the same trials.

    Options that are not listed here are those of `simulate`.

    Parameters
    ----------
    recipe
        A function from keywords to an algorithm, such as ``tw.nlms``.
    grid
        Values for each keyword, such as ``{"step": [0.1, 0.5], "eps": 0.01}``.
    """
    validate_settings(recipe, grid)
    values = {name: normalize_choices(name, given) for name, given in grid.items()}
    algorithms = {label: recipe(**point) for label, point in label_grid_points(values).items()}
    experiment = Experiment(scenario, trials, seed, workers, executor)
    curves = dict(zip(algorithms, experiment.run([*algorithms.values()], progress), strict=True))
    result = Sweep(curves, scenario, int(trials), int(seed), grid=values)
    _warn_of_divergence(result)
    return result


def validate_settings(recipe: Recipe, settings: Mapping[str, object]) -> None:
    """Require that ``settings`` names only parameters of ``recipe``, and all required ones."""
    if not callable(recipe):
        raise ParameterError("pass the recipe without calling it: tw.nlms, not tw.nlms()")
    require_type(Mapping, '{"step": [0.1, 0.5]}', settings=settings)
    if not settings:
        raise ParameterError('name a setting to vary, as in {"step": [0.1, 0.5]}')
    signature = inspect.signature(recipe)
    try:
        signature.bind(**settings)
    except TypeError as error:
        for name in settings.keys() - signature.parameters.keys():
            suggestion = suggest_name(str(name), signature.parameters)
            raise ParameterError(f"the recipe has no setting {name!r}; {suggestion}") from None
        raise ParameterError(f"the recipe is {error}; give it a value") from None


def normalize_choices(name: str, given: Any) -> tuple[Any, ...]:
    """Convert a setting's values to a tuple of Python scalars; a scalar is the only choice."""
    is_iterable = isinstance(given, Iterable) and not isinstance(given, str)
    values = tuple(islice(given, limits.MAX_STUDY_ALGORITHMS + 1)) if is_iterable else (given,)
    require_integer(
        1, limits.MAX_STUDY_ALGORITHMS, **{f"the number of values of {name}": len(values)}
    )
    return tuple(value.item() if isinstance(value, np.generic) else value for value in values)


def label_grid_points(grid: Grid) -> dict[str, dict[str, Any]]:
    """Map a label that lists the varied settings to each point of ``grid``."""
    size = math.prod(map(len, grid.values()))
    require_integer(1, limits.MAX_STUDY_ALGORITHMS, **{"the number of points in the grid": size})
    varied = get_varied_settings(grid)
    points = {}
    for point in expand_grid(grid):
        label = format_settings({name: point[name] for name in varied})
        if label in points:
            raise ParameterError(f"the grid has {label} twice; keep one")
        points[label] = point
    return points


def _warn_of_divergence(study: Study) -> None:
    counts = [f"{curve.diverged} of {label!r}" for label, curve in study.items() if curve.diverged]
    if counts:
        warnings.warn(
            f"of {study.trials} trials each, these diverged and are excluded from the curves, "
            f"whose statistics are infinite: "
            f"{', '.join(counts)}; a smaller step avoids it",
            DivergenceWarning,
            stacklevel=3,
        )
