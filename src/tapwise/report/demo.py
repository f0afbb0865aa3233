"""The demo: four filters learn a telephone line's echo under impulsive noise, and it changes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tapwise.algorithms import Algorithm, recipes
from tapwise.dsp.source import ProgressCallback
from tapwise.filter import Filter
from tapwise.metrics import decibels
from tapwise.plot.style import BLUE, COLORS, GRAY, GREEN, RED, create_figure
from tapwise.report.page import Bullets, FigureBlock, Section, TableBlock, render_page
from tapwise.scenarios import Scenario, Trial, signals, systems

TITLE = "Learning a sparse echo through impulsive noise"
RATE, TAPS, SAMPLES, CHANGE_INDEX, TRIALS = 8000, 256, 32_000, 16_000, 8
PATHS = systems.G168("D.2", delay=40, taps=TAPS), systems.G168("D.6", delay=110, taps=TAPS)
SCENARIO = Scenario(
    systems.Switching(PATHS, at=[CHANGE_INDEX]),
    input=signals.SpeechLike(),
    noise=signals.Impulsive(variance=1e-4, impulse_variance=10.0, probability=0.01),
    samples=SAMPLES,
)
ALGORITHMS = {
    "NLMS": recipes.nlms(),
    "PNLMS": recipes.pnlms(),
    "CIM-PNMCC": recipes.cim_pnmcc(),
    "Sparse Bayes": recipes.sparse_bayes(),
}
SCENARIO_DESCRIPTION = (
    "Speech-like sound echoes in a telephone line (ITU-T G.168), one sample in a hundred is hit by"
    " an impulse, and halfway the path changes. No filter is given any setting but its length."
)
METRIC_DEFINITION = (
    "Misalignment is the error of the weights relative to the true response: 0 dB is no better than"
    f" zero weights, and each -20 dB is ten times closer. Means of {TRIALS} trials."
)
_ALGORITHM_NOTES = (
    "NLMS is the standard filter. Every impulse disturbs all its taps.",
    "PNLMS gives large taps large steps, which suits a sparse echo but not the impulses.",
    "CIM-PNMCC also rejects outliers, and attracts inactive taps to zero.",
    "Sparse Bayes estimates the noise, the sparsity and the rate of change. Try it first.",
)
_LINE_COLORS = dict(zip(ALGORITHMS, (RED, COLORS[4], GREEN, BLUE), strict=True))
_RECOVERY_LEVEL_DB = -10.0
_RECORD_INTERVAL = 80  # samples between the points of a curve


@dataclass(frozen=True, eq=False)
class Demo:
    """Each filter's mean misalignment over time, the last trial, and the final weights in it."""

    curves: dict[str, NDArray[np.float64]]
    trial: Trial
    final_weights: dict[str, NDArray[Any]]

    @classmethod
    def run(cls, progress: ProgressCallback) -> Demo:
        trials = [SCENARIO.draw(seed) for seed in range(TRIALS)]
        curves, final_weights = {}, {}
        for name, algorithm in ALGORITHMS.items():
            histories = [_record_weights(algorithm, trial) for trial in trials]
            curves[name] = np.mean(
                [_compute_misalignment(history) for history in histories], axis=0
            )
            final_weights[name] = histories[-1][:, -1]
            progress(len(curves) / len(ALGORITHMS))
        return cls(curves, trials[-1], final_weights)

    def build_table(self) -> TableBlock:
        columns = (
            "Filter",
            "Misalignment",
            "After the change",
            f"Back to {_RECOVERY_LEVEL_DB:g} dB in",
        )
        return TableBlock(
            columns, [(name, *_format_scores(curve)) for name, curve in self.curves.items()]
        )

    def draw_figure(self) -> Figure:
        figure, (signal, curves, *responses) = create_figure(2 + len(ALGORITHMS), height=7.5)
        layout = figure.add_gridspec(3, len(ALGORITHMS), height_ratios=[1, 3, 1.3])
        cells = [layout[0, :], layout[1, :], *(layout[2, k] for k in range(len(responses)))]
        for ax, cell in zip([signal, curves, *responses], cells, strict=True):
            ax.set_subplotspec(cell)
        self._draw_signal(signal)
        self._draw_curves(curves)
        for ax, name in zip(responses, ALGORITHMS, strict=True):
            self._draw_response(ax, name)
        figure.suptitle(TITLE, fontweight="bold")
        figure.supxlabel("Final weights, over the true path in grey", fontsize=10)
        return figure

    def render_page(self, figure: Figure) -> str:
        sections = [
            Section(
                "",
                [SCENARIO_DESCRIPTION, FigureBlock(figure, METRIC_DEFINITION), self.build_table()],
            ),
            Section("The filters", [Bullets(_ALGORITHM_NOTES)]),
            Section("Next", ["For your own recordings, run: tapwise identify x.wav d.wav"]),
        ]
        return render_page(TITLE, sections)

    def _draw_signal(self, ax: Axes) -> None:
        seconds = np.arange(SAMPLES) / RATE
        ax.plot(seconds, self.trial.d, color=GRAY, linewidth=0.5)
        echo = self.trial.d - self.trial.noise
        ax.plot(seconds, echo, color="black", linewidth=0.5)
        ax.set_title("Desired signal: an echo (black) under impulses (grey)", loc="left")
        ax.set(xlim=(0, SAMPLES / RATE), yticks=[])

    def _draw_curves(self, ax: Axes) -> None:
        seconds = np.arange(0, SAMPLES, _RECORD_INTERVAL) / RATE
        for name, curve in self.curves.items():
            ax.plot(seconds, decibels(curve), color=_LINE_COLORS[name], linewidth=1.6, label=name)
        ax.axvline(CHANGE_INDEX / RATE, color="black", linestyle=":", linewidth=1)
        ax.annotate(
            "  path change", (CHANGE_INDEX / RATE, 0.02), xycoords=("data", "axes fraction")
        )
        ax.set_title("Misalignment from the true echo path (lower is better)", loc="left")
        ax.set(xlim=(0, SAMPLES / RATE), xlabel="Time (s)", ylabel="Misalignment (dB)")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    def _draw_response(self, ax: Axes, name: str) -> None:
        ax.plot(self.trial.response, color="black", linewidth=2.2, alpha=0.35)
        ax.plot(self.final_weights[name], color=_LINE_COLORS[name], linewidth=0.8)
        ax.set_title(name, loc="left", color=_LINE_COLORS[name])
        limit = 1.4 * np.abs(self.trial.response).max()
        ax.set(xlim=(0, TAPS), ylim=(-limit, limit), yticks=[], xlabel="Tap")


def _record_weights(algorithm: Algorithm, trial: Trial) -> NDArray[Any]:
    """Run ``algorithm`` on ``trial``, and return its weights every `_RECORD_INTERVAL` samples."""
    adaptive_filter = Filter(algorithm, taps=TAPS)
    before = np.pad(
        trial.history, (-len(trial.history) % _RECORD_INTERVAL, 0)
    )  # aligns the record interval
    adaptive_filter.process(before, np.zeros_like(before), adapt=False)
    return adaptive_filter.record(trial.x, trial.d, every=_RECORD_INTERVAL).weights


def _compute_misalignment(history: NDArray[Any]) -> NDArray[np.float64]:
    first, second = (path.weights[:, None] for path in PATHS)
    system = np.where(np.arange(0, SAMPLES, _RECORD_INTERVAL) < CHANGE_INDEX, first, second)
    return ((history - system) ** 2).sum(axis=0) / (system**2).sum(axis=0)


def _format_scores(curve: NDArray[np.float64]) -> tuple[str, ...]:
    """The misalignment over the last fifth of each half, and the time to lasting recovery."""
    before, after = np.split(curve, [CHANGE_INDEX // _RECORD_INTERVAL])
    floors = (f"{decibels(half[-len(half) // 5 :].mean()):+.1f} dB" for half in (before, after))
    is_recovered = decibels(np.maximum.accumulate(after[::-1])[::-1]) < _RECOVERY_LEVEL_DB
    return (
        *floors,
        f"{is_recovered.argmax() * _RECORD_INTERVAL / RATE:.2f} s"
        if is_recovered.any()
        else "never",
    )
