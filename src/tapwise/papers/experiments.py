"""The types of a paper reproduction, and the measurements, tables and plots of its experiments."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from tapwise.algorithms import Algorithm
from tapwise.metrics import decibels
from tapwise.plot.curves import learning_curves
from tapwise.plot.style import create_figure
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Signal
from tapwise.studies import Study, simulate
from tapwise.studies.results import ALL_SAMPLES, Curve
from tapwise.theory import Prediction
from tapwise.theory.results import FloatArray
from tapwise.validation import require_integer

type TableRows = list[list[str]]

SIGNIFICANT_TIME_RATIO = 0.9  # a smaller ratio of convergence times exceeds the sampling error
MODEL_ERROR_BLOCK_LENGTH = 20  # curves are compared after averaging over this many samples


@dataclass(frozen=True)
class Claim:
    statement: str
    evidence: str
    holds: bool

    @property
    def verdict(self) -> str:
        return "holds" if self.holds else "does not hold"


@dataclass(frozen=True)
class ExperimentResult:
    """One experiment's results. The first row of ``table`` is its header."""

    title: str
    setup: str
    table: TableRows
    claims: Sequence[Claim] = ()
    figure: Figure | None = None


@dataclass(frozen=True, kw_only=True)
class ExperimentRunner:
    """Settings common to all experiments. ``speech`` replaces the synthetic speech-like input."""

    seed: int = 0
    speech: Signal | None = None

    def __post_init__(self) -> None:
        require_integer(0, seed=self.seed)

    def run_study(
        self, algorithms: Mapping[str, Algorithm], scenario: Scenario, trials: int
    ) -> Study:
        # Some settings are unstable on purpose, and the tables count the trials that diverge.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return simulate(algorithms, scenario, trials=trials, seed=self.seed)


@dataclass(frozen=True, kw_only=True)
class Paper:
    """A paper and the ``experiments`` that test it. The first one plots the main figure."""

    title: str
    source: str
    availability: str
    our_choices: tuple[str, ...]
    errata: tuple[str, ...]
    experiments: tuple[Callable[[ExperimentRunner], ExperimentResult], ...]


class ModelError(NamedTuple):
    """A predicted curve minus a simulated one, in decibels."""

    steady_state_db: float  # over the last fifth
    max_db: float  # the largest magnitude along the curve


def measure_model_error(predicted: FloatArray, simulated: FloatArray) -> ModelError:
    curves = np.array([predicted, simulated])
    steady_states = decibels(curves[:, -len(predicted) // 5 :].mean(axis=1))
    block_starts = np.arange(0, len(predicted), MODEL_ERROR_BLOCK_LENGTH)
    blocks = decibels(np.add.reduceat(curves, block_starts, axis=1))
    return ModelError(float(np.subtract(*steady_states)), float(abs(np.subtract(*blocks)).max()))


def measure_steady_states(study: Study, span: slice = ALL_SAMPLES) -> dict[str, float]:
    """The steady-state MSD of each curve, in decibels."""
    return {label: curve.steady_state_db(span=span) for label, curve in study.items()}


def measure_convergence_times(
    study: Study, level_db: float, span: slice = ALL_SAMPLES
) -> dict[str, float]:
    """The samples until each curve's MSD is below ``level_db``: infinite if it never is."""
    counts = {label: curve.samples_to(level_db, span=span) for label, curve in study.items()}
    return {label: math.inf if count is None else count for label, count in counts.items()}


def compare_with_best(values: Mapping[str, float], label: str) -> tuple[float, float]:
    """The value of ``label``, and the minimum of the other ``values``."""
    return values[label], min(value for other, value in values.items() if other != label)


def format_counts(*counts: float) -> str:
    return ", ".join("never" if count == math.inf else f"{count:.0f}" for count in counts)


def format_values(values: Iterable[float], digits: int = 1) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)


def _format_cell(curve: Curve, level_db: float, span: slice) -> str:
    if curve.diverged == curve.trials:
        return "diverged"
    stable = curve.exclude_diverged()
    count = stable.samples_to(level_db, span=span)
    text = f"{stable.steady_state_db(span=span):.1f} / {'never' if count is None else count}"
    text = text.replace(" ", "\N{NO-BREAK SPACE}")
    return text + (f" ({curve.diverged} diverged)" if curve.diverged else "")


def tabulate_studies(
    studies: Mapping[str, Study], level_db: float, span: slice = ALL_SAMPLES
) -> TableRows:
    """A row per study, with each algorithm's steady-state MSD and its samples to ``level_db``."""
    header = [f"Steady-state MSD, dB / samples to {level_db:g} dB", *next(iter(studies.values()))]
    rows = [
        [name, *(_format_cell(curve, level_db, span) for curve in study.values())]
        for name, study in studies.items()
    ]
    return [header, *rows]


def tabulate_segments(study: Study, names: Sequence[str], level_db: float) -> TableRows:
    """Like `tabulate_studies`, with a named row for each segment of a switching system."""
    segments = zip(names, study.scenario.segments, strict=True)
    tables = [tabulate_studies({name: study}, level_db, span) for name, span in segments]
    return [tables[0][0], *(row for _, row in tables)]


def plot_studies(
    studies: Mapping[str, Study], models: Mapping[str, Mapping[str, Prediction]] | None = None
) -> Figure:
    """A panel of learning curves for each study, two per row, with one shared legend."""
    column_count = min(2, len(studies))
    row_count = math.ceil(len(studies) / column_count)
    figure, axes = create_figure(row_count, column_count, height=1 + 2.7 * row_count)
    entries: dict[str, Artist] = {}
    for ax, (title, study) in zip(axes, studies.items(), strict=True):
        learning_curves(study, models=(models or {}).get(title), ax=ax)
        ax.set_title(title, fontsize="medium")
        ax.locator_params(axis="x", nbins=5)
        ax.set_ylim(top=min(ax.get_ylim()[1], 15))
        handles, labels = ax.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
        if legend := ax.get_legend():
            legend.remove()
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
    return figure
