"""The results of a study: a learning curve for each algorithm, and summary statistics."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import pandas as pd

from tapwise import metrics
from tapwise.algorithms import Algorithm
from tapwise.errors import ParameterError
from tapwise.scenarios import Scenario
from tapwise.studies.tables import format_html_table, format_latex_table, format_text_table
from tapwise.validation import suggest_name
from tapwise.version import __version__

Measure = Literal["msd", "emse", "mse"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
SERIES_NAMES = (*MEASURES, *(f"{measure}_stderr" for measure in MEASURES), "mixing")  # of a curve
ALL_SAMPLES = slice(None)
STEADY_STATE_FRACTION = 0.2  # the end of a run, over which the steady state is averaged
SETTLING_TOLERANCE_DB = 3.0  # distance from the steady state that defines the settling time
MAX_TREND_DB = 0.5  # per fifth of the run; the accuracy to which steady states are compared
# An exponential decay covers a fifth of its range in each fifth of the run, however slow it is.
MAX_TREND_FRACTION = 0.1
TREND_SIGNIFICANCE = 3.0  # standard deviations
NOT_CONVERGED = "not converged"


def convert_to_finite_db(power: ArrayLike) -> NDArray[np.float64]:
    """Convert ``power`` to decibels, finite at zero so that they can be averaged."""
    return metrics.decibels(power, floor=np.finfo(float).tiny)


def require_measure(measure: str) -> None:
    if measure not in MEASURES:
        raise ParameterError(f"there is no measure {measure!r}; choose from {', '.join(MEASURES)}")


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """One algorithm's errors, averaged over the trials: linear, and one value a sample.

    Attributes
    ----------
    msd
        Mean square deviation of the weights from the system, before each update.
    emse, mse
        Mean square error without the noise, and with it.
    msd_stderr, emse_stderr, mse_stderr
        Their standard errors; NaN for a single trial.
    mixing
        A convex combination's mean weight on its first filter; None for other algorithms.
    diverged
        How many of the ``trials`` diverged. The arrays average the others, and are infinite if all
        did. Any diverged trial makes the summary statistics infinite, as the true mean is.
    """

    algorithm: Algorithm
    trials: int
    diverged: int
    msd: NDArray[np.float64]
    emse: NDArray[np.float64]
    mse: NDArray[np.float64]
    msd_stderr: NDArray[np.float64]
    emse_stderr: NDArray[np.float64]
    mse_stderr: NDArray[np.float64]
    mixing: NDArray[np.float64] | None = None

    @property
    def series(self) -> dict[str, NDArray[np.float64]]:
        """The arrays that this curve has, by name."""
        arrays = {name: getattr(self, name) for name in SERIES_NAMES}
        return {name: array for name, array in arrays.items() if array is not None}

    @property
    def msd_db(self) -> NDArray[np.float64]:
        return convert_to_finite_db(self.msd)

    @property
    def emse_db(self) -> NDArray[np.float64]:
        return convert_to_finite_db(self.emse)

    @property
    def mse_db(self) -> NDArray[np.float64]:
        return convert_to_finite_db(self.mse)

    def steady_state_db(self, *, measure: Measure = "msd", span: slice = ALL_SAMPLES) -> float:
        """The mean over the last fifth of the run, or of a ``span`` from ``scenario.segments``."""
        values = self._select_values(measure, span)
        return float(
            convert_to_finite_db(values[-math.ceil(STEADY_STATE_FRACTION * len(values)) :].mean())
        )

    def average_db(self, *, measure: Measure = "msd", span: slice = ALL_SAMPLES) -> float:
        """The time average of the curve in decibels, which rewards both speed and a low floor."""
        return float(convert_to_finite_db(self._select_values(measure, span)).mean())

    def mean_power_db(self, *, measure: Measure = "msd", span: slice = ALL_SAMPLES) -> float:
        """The time average of the linear curve, in decibels. Transients dominate it."""
        return float(convert_to_finite_db(self._select_values(measure, span).mean()))

    def samples_to(
        self, level_db: float, *, measure: Measure = "msd", span: slice = ALL_SAMPLES
    ) -> int | None:
        """Samples from the start of ``span`` until the curve is below a level; None if never."""
        below = convert_to_finite_db(self._select_values(measure, span)) < level_db
        return int(below.argmax()) if below.any() else None

    def has_converged(self, *, span: slice = ALL_SAMPLES) -> bool:
        """Whether no trial diverged and the MSD has no trend at the end of ``span``.

        A trend counts if it exceeds both the tolerance and the fluctuation of the curve. The
        latter is tested over the last fifth, and over the last two, which resolve a slower trend.
        """
        msd_db = convert_to_finite_db(self._select_values("msd", span))
        length = math.ceil(STEADY_STATE_FRACTION * len(msd_db))
        if self.diverged or length < 3:  # a line through two points has no residual
            return False
        trends = [_fit_trend(msd_db[-count * length :]) for count in (1, 2)]
        tolerance_db = min(MAX_TREND_DB, MAX_TREND_FRACTION * np.ptp(msd_db))
        # Half of the change is the difference between the means of the window's two halves.
        is_significant = any(change / 2 > TREND_SIGNIFICANCE * std for change, std in trends)
        return not (is_significant and trends[0][0] > tolerance_db > 0)

    def settling_time(self, *, span: slice = ALL_SAMPLES) -> int | None:
        """Samples until the MSD is within 3 dB of its steady state; None if not converged."""
        if not self.has_converged(span=span):
            return None
        return self.samples_to(self.steady_state_db(span=span) + SETTLING_TOLERANCE_DB, span=span)

    def exclude_diverged(self) -> Curve:
        """Return the curve of the stable trials alone, whose statistics are biased low."""
        if self.diverged == self.trials:
            return self
        return replace(self, trials=self.trials - self.diverged, diverged=0)

    def _select_values(self, measure: Measure, span: slice) -> NDArray[np.float64]:
        require_measure(measure)
        values = getattr(self, measure)[span]
        if not len(values):
            raise ParameterError(f"{span} holds none of the {len(self.msd)} samples")
        return np.full(len(values), np.inf) if self.diverged else values

    def __repr__(self) -> str:
        if self.diverged:
            summary = f"{self.diverged} of {self.trials} trials diverged"
        elif self.has_converged():
            summary = f"steady-state MSD {self.steady_state_db():.1f} dB"
        else:
            summary = f"{NOT_CONVERGED}, final MSD {self.steady_state_db():.1f} dB"
        return f"<Curve of {len(self.msd)} samples: {summary}>"


def _fit_trend(values: NDArray[np.float64]) -> tuple[float, float]:
    """Fit a line; return its absolute change over ``values`` and the residual's deviation."""
    ramp, centered = np.linspace(-0.5, 0.5, len(values)), values - values.mean()
    change = ramp @ centered / (ramp @ ramp)
    return float(abs(change)), float((centered - change * ramp).std())


OBJECTIVES: dict[str, Callable[[Curve], float]] = {
    "average": Curve.average_db,
    "steady_state": Curve.steady_state_db,
    "mean_power": Curve.mean_power_db,
}
type Objective = str | Callable[[Curve], float]


def build_score_function(objective: Objective) -> Callable[[Curve], float]:
    """Return the function that scores a curve by ``objective``: infinite if a trial diverged."""
    if not callable(objective) and objective not in OBJECTIVES:
        suggestion = suggest_name(str(objective), OBJECTIVES)
        raise ParameterError(f"there is no objective {objective!r}; {suggestion}")
    measure = objective if callable(objective) else OBJECTIVES[objective]

    def score(curve: Curve) -> float:
        value = None if curve.diverged else measure(curve)  # `samples_to` gives None for never
        return math.inf if value is None or math.isnan(value) else float(value)

    return score


@dataclass(frozen=True, eq=False, repr=False)
class Study(Mapping[str, Curve]):
    """Learning curves by label, with the scenario and seed that reproduce them."""

    curves: dict[str, Curve]
    scenario: Scenario
    trials: int
    seed: int
    version: str = __version__

    def __getitem__(self, label: str) -> Curve:
        return self.curves[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.curves)

    def __len__(self) -> int:
        return len(self.curves)

    def table(self, *, level_db: float | None = None) -> list[list[str]]:
        """A heading, then a row of text for each algorithm and each span between switches.

        The speed column is `Curve.samples_to` for ``level_db``, or else `Curve.settling_time`.
        """
        spans = self.scenario.segments
        heading, *names = self._get_row_headings()
        speed = "Settled at" if level_db is None else f"{level_db:g} dB at"
        rows = [[*heading, *map(str.upper, MEASURES), speed, "Diverged", "From"]]
        for span, (name, curve) in product(spans, zip(names, self.values(), strict=True)):
            rows.append([*name, *_summarize_curve(curve, span, level_db), str(span.start)])
        return rows if len(spans) > 1 else [row[:-1] for row in rows]

    def to_latex(self, *, level_db: float | None = None) -> str:
        """Return `table` as a LaTeX table for the booktabs package, with labels escaped."""
        return format_latex_table(self.table(level_db=level_db), self.caption)

    def to_dataframe(self, *, curves: bool = False) -> pd.DataFrame:
        """Return the summary statistics as a pandas DataFrame, a row per algorithm and segment.

        With ``curves``, return the linear curves instead, a row per algorithm and sample. A sweep
        has a column for each setting.
        """
        if not find_spec("pandas"):
            raise ParameterError("to_dataframe needs pandas: pip install 'tapwise[pandas]'")
        pairs = list(zip(self._get_identifiers(), self.values(), strict=True))
        if not curves:
            return pd.DataFrame(
                identifiers | _compute_statistics(curve, span)
                for span, (identifiers, curve) in product(self.scenario.segments, pairs)
            )
        indices = np.arange(self.scenario.samples)
        frames = (
            pd.DataFrame(
                {name: [value] * len(indices) for name, value in identifiers.items()}
                | {"sample": indices, **curve.series}
            )
            for identifiers, curve in pairs
        )
        return pd.concat(frames, ignore_index=True)

    def _get_identifiers(self) -> list[dict[str, Any]]:
        return [{"algorithm": label} for label in self]

    def _get_row_headings(self) -> list[list[str]]:
        return [["Algorithm"], *([label] for label in self)]

    def __repr__(self) -> str:
        return format_text_table(self.table(), self.caption)

    def _repr_html_(self) -> str:
        return format_html_table(self.table(), self.caption)

    @property
    def caption(self) -> str:
        size = f"{self.trials} trials of {self.scenario.samples} samples"
        return f"Steady state in dB: {size}, {self.scenario.taps} taps, seed {self.seed}"


def _compute_statistics(curve: Curve, span: slice) -> dict[str, Any]:
    """Compute the numeric summary of ``curve`` within ``span``; a missing value is NaN."""
    settling_time = curve.settling_time(span=span)
    return {
        "start": span.start,
        **{f"{name}_db": curve.steady_state_db(measure=name, span=span) for name in MEASURES},
        "converged": curve.has_converged(span=span),
        "settling_time": math.nan if settling_time is None else float(settling_time),
        "diverged": curve.diverged,
    }


def _summarize_curve(curve: Curve, span: slice, level_db: float | None) -> list[str]:
    """Format the steady-state measures, settling time and diverged count within ``span``."""
    if curve.diverged:
        return [*["-"] * len(MEASURES), "diverged", str(curve.diverged)]
    floors = [f"{curve.steady_state_db(measure=name, span=span):.1f}" for name in MEASURES]
    settling_time = curve.settling_time(span=span)
    speed = settling_time if level_db is None else curve.samples_to(level_db, span=span)
    if settling_time is None:
        return [*floors, NOT_CONVERGED if speed is None else f"{speed} ({NOT_CONVERGED})", "0"]
    return [*floors, "never" if speed is None else str(speed), "0"]


type Grid = dict[str, tuple[Any, ...]]


def expand_grid(grid: Grid) -> list[dict[str, Any]]:
    """List every combination of settings, with the last setting varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def get_varied_settings(grid: Grid) -> list[str]:
    """Return the names of the settings with several values, or all names if none has."""
    return [name for name, values in grid.items() if len(values) > 1] or list(grid)


def format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={_format_value(value)}" for name, value in settings.items())


def _format_value(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Study):
    """A study of one recipe at each point of ``grid``. Its labels read like ``"step=0.1"``."""

    grid: Grid = field(kw_only=True)

    def _get_identifiers(self) -> list[dict[str, Any]]:
        pairs = zip(super()._get_identifiers(), expand_grid(self.grid), strict=True)
        return [identifiers | settings for identifiers, settings in pairs]

    def _get_row_headings(self) -> list[list[str]]:
        names = get_varied_settings(self.grid)
        return [
            names,
            *([_format_value(point[n]) for n in names] for point in expand_grid(self.grid)),
        ]

    def at(self, **settings: object) -> Curve:
        """The curve for these settings. Those with only one value may be left out."""
        points = zip(expand_grid(self.grid), self.values(), strict=True)
        matches = [curve for point, curve in points if settings.items() <= point.items()]
        if len(matches) != 1:
            raise ParameterError(f"{len(matches)} points match; give a value each from {self.grid}")
        return matches[0]

    def scores(self, objective: Objective = "steady_state") -> NDArray[np.float64]:
        """A score for each point, with an axis for each setting; infinite where trials diverged."""
        shape = [len(values) for values in self.grid.values()]
        return np.reshape(list(map(build_score_function(objective), self.values())), shape)

    def best(self, objective: Objective = "steady_state") -> dict[str, Any]:
        """The settings with the lowest score."""
        scores = self.scores(objective)
        if scores.min() == math.inf:
            raise ParameterError("every point diverged or has no score; sweep over smaller steps")
        return expand_grid(self.grid)[scores.argmin()]
