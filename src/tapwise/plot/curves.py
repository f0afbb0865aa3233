"""Plots of learning curves and sweeps, with markers so that they are legible in greyscale."""

import math
import textwrap
from collections.abc import Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from tapwise.errors import ParameterError
from tapwise.plot.style import COLORS, GRAY, escape_label, resolve_axes
from tapwise.studies.results import (
    Measure,
    Study,
    Sweep,
    convert_to_finite_db,
    format_settings,
    require_measure,
)
from tapwise.validation import suggest_name

MARKERS = "os^vDPX<>*h"  # the count is coprime to the number of colours
MARKERS_PER_CURVE = 8  # along one curve
MAX_PLOTTED_POINTS = 1000  # a longer curve is averaged in blocks
MODEL_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.4, "markersize": 3.5}
MAX_INSIDE_ENTRIES, MAX_LEGEND_ROWS, MAX_LEGEND_ENTRIES = 4, 6, 32
MAX_LABEL_LENGTH, LABEL_LINE_LENGTH = 60, 24
COLUMN_LEGEND_WIDTH = 3.1  # inches, in a 3.5-inch journal column
LEGEND_OVERHANG = 0.3  # inches by which a legend may be wider than the axes
X_AXIS_HEIGHT = 0.45  # inches, of the tick labels and the axis label
LEGEND_STYLE: dict[str, Any] = {
    "fontsize": 8,
    "labelspacing": 0.3,
    "columnspacing": 1.0,
    "handletextpad": 0.5,
}
LOG_AXIS_RATIO = 20  # a larger ratio of values selects a logarithmic axis


def learning_curves(
    curves: Mapping[str, Any],
    *,
    measure: Measure = "msd",
    models: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw curves in decibels, each in a band of two standard errors of a single sample.

    Parameters
    ----------
    curves
        A study, or any curves by label.
    models
        Predictions from ``tw.theory.learning_curve`` by label, each drawn dashed with the colour
        and the marker of the curve that has its label.
    """
    require_measure(measure)
    if not isinstance(curves, Mapping):
        raise ParameterError('give a study, or curves by label as in {"NLMS": curve}')
    ax = resolve_axes(ax)
    models = models or {}
    styles = {label: _get_line_style(index) for index, label in enumerate({**curves, **models})}
    for index, (label, curve) in enumerate(curves.items()):
        indices, values = _average_blocks(getattr(curve, measure))
        diverged, style = getattr(curve, "diverged", 0), styles[label]
        ax.plot(
            indices,
            convert_to_finite_db(values),
            label=_format_legend_label(label, diverged),
            markevery=_stagger_markers(len(indices), (index + 0.25) / len(curves)),
            linestyle=":" if diverged else "-",
            alpha=0.55 if label in models else 1,  # so that the dashes show where both coincide
            **style,
        )
        if hasattr(curve, f"{measure}_stderr") and not diverged:
            stderr = getattr(curve, f"{measure}_stderr")
            _draw_error_band(ax, indices, values, stderr, style["color"])
    for index, (label, model) in enumerate(models.items()):
        indices, values = _average_blocks(getattr(model, measure))
        ax.plot(
            indices,
            convert_to_finite_db(values),
            label=None if label in curves else _format_legend_label(f"{label} (model)"),
            markevery=_stagger_markers(len(indices), (index + 0.75) / len(models)),
            **styles[label] | MODEL_STYLE | {"markerfacecolor": styles[label]["color"]},
        )
    if models.keys() & curves.keys():
        ax.plot([], [], color="black", marker="o", label="Model", **MODEL_STYLE)
    for span in curves.scenario.segments[1:] if isinstance(curves, Study) else ():
        ax.axvline(span.start, color=GRAY, linestyle=":", linewidth=1)
    ax.margins(x=0)
    ax.set_xlim(left=0)
    ax.set(xlabel="Sample", ylabel=f"{measure.upper()} (dB)")
    _add_legend(ax)
    return ax


def sweep(
    result: Sweep, *, along: str | None = None, measure: Measure = "msd", ax: Axes | None = None
) -> Axes:
    """Draw the steady state against one setting, with a line for each value of the others.

    ``along`` names the setting; by default it is the one with the most values. Points where
    trials diverged are crosses along the top, and those that have not converged are circled.
    """
    require_measure(measure)
    along = along or max(result.grid, key=lambda name: len(result.grid[name]))
    if along not in result.grid:
        raise ParameterError(f"{along!r} was not swept; {suggest_name(along, result.grid)}")
    ax = resolve_axes(ax)
    positions = _configure_setting_axis(ax, result.grid[along])
    order = np.argsort(positions)
    floors = result.scores(lambda curve: curve.steady_state_db(measure=measure))
    lines = np.moveaxis(floors, list(result.grid).index(along), -1).reshape(-1, len(positions))
    others = {name: values for name, values in result.grid.items() if name != along}
    varied = {name: values for name, values in others.items() if len(values) > 1}
    for index, (line, values) in enumerate(zip(lines, product(*varied.values()), strict=True)):
        label = _format_legend_label(format_settings(dict(zip(varied, values, strict=True))))
        ax.plot(
            positions[order],
            line[order],
            label=label or None,
            linestyle="-",
            **_get_line_style(index),
        )
    is_transient = result.scores(lambda curve: not curve.has_converged()) == 1
    if is_transient.any():
        transient_positions = positions[np.nonzero(is_transient)[list(result.grid).index(along)]]
        circle: dict[str, Any] = {"markersize": 11, "markerfacecolor": "none", "color": GRAY}
        ax.plot(transient_positions, floors[is_transient], "o", label="Not converged", **circle)
    if len(diverged_positions := positions[np.isinf(lines).any(axis=0)]):
        top = ax.get_xaxis_transform()
        ax.plot(
            diverged_positions,
            np.ones(len(diverged_positions)),
            "kx",
            transform=top,
            clip_on=False,
            label="Diverged",
        )
    ax.set(xlabel=escape_label(along), ylabel=f"Steady-state {measure.upper()} (dB)")
    _add_legend(ax)
    return ax


def _configure_setting_axis(ax: Axes, values: tuple[Any, ...]) -> NDArray[Any]:
    """Configure the x axis for ``values`` and return their positions on it."""
    if not all(isinstance(value, Real) for value in values):
        ax.set_xticks(range(len(values)), [_format_legend_label(str(value)) for value in values])
        return np.arange(len(values))
    if 0 < LOG_AXIS_RATIO * min(values) < max(values):
        ax.set_xscale("log")
    return np.array(values, float)


def _get_line_style(index: int) -> dict[str, Any]:
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % len(MARKERS)],
        "markerfacecolor": "white",
        "markersize": 5.5,
        "linewidth": 1.2,
    }


def _stagger_markers(point_count: int, phase: float) -> tuple[int, int]:
    """Return Matplotlib's ``markevery`` for markers that start at ``phase`` of their spacing."""
    spacing = max(1, point_count // MARKERS_PER_CURVE)
    return int(spacing * phase), spacing


def _average_blocks(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the centre index and the mean of each block of ``values``."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MAX_PLOTTED_POINTS))
    lengths = np.diff(starts, append=len(values))
    return starts + (lengths - 1) / 2, np.add.reduceat(values, starts) / lengths


def _draw_error_band(
    ax: Axes, indices: NDArray[Any], values: NDArray[Any], stderr: NDArray[Any], color: str
) -> None:
    """Shade two standard errors on either side of ``values``, in decibels."""
    # Half-widths in decibels, to first order: a band of plain differences could reach zero.
    with np.errstate(invalid="ignore"):
        half_width = 2 * 10 / math.log(10) * _average_blocks(stderr)[1] / values
    center_db = convert_to_finite_db(values)
    ax.fill_between(
        indices,
        center_db - half_width,
        center_db + half_width,
        color=color,
        alpha=0.15,
        linewidth=0,
    )


def _format_legend_label(label: str, diverged: int = 0) -> str:
    """Truncate, wrap and escape ``label``, and append the number of ``diverged`` trials."""
    text = label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"
    lines = textwrap.wrap(text, LABEL_LINE_LENGTH) + [f"({diverged} diverged)"] * bool(diverged)
    separator = " " if len(" ".join(lines)) <= LABEL_LINE_LENGTH else "\n"
    return separator.join(map(escape_label, lines))


def _add_legend(ax: Axes) -> None:
    """Add a legend inside the axes if short, below them if long, and none if too long."""
    entry_count = len(ax.get_legend_handles_labels()[1])
    if not 0 < entry_count <= MAX_LEGEND_ENTRIES:
        return
    if entry_count <= MAX_INSIDE_ENTRIES:
        legend = ax.legend(loc="best", framealpha=0.85, edgecolor="none", **LEGEND_STYLE)
        size = legend.get_window_extent().size
        if size[0] <= ax.bbox.width and size[1] <= ax.bbox.height / 2:
            return
    _add_legend_below(ax, entry_count)


def _add_legend_below(ax: Axes, entry_count: int) -> None:
    """Add a legend under the x axis, with as many columns as fit.

    It is no wider than a journal column unless that takes more than ``MAX_LEGEND_ROWS`` rows,
    so that it still fits if the figure is resized.
    """
    figure = ax.get_figure(root=True)
    assert figure is not None
    transform = ax.transAxes + ScaledTranslation(0, -X_AXIS_HEIGHT, figure.dpi_scale_trans)
    anchor: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": transform}
    for column_count in range(min(entry_count, 8), 0, -1):
        legend = ax.legend(
            loc="upper center", ncols=column_count, frameon=False, **anchor, **LEGEND_STYLE
        )
        extent = legend.get_window_extent()
        needs_columns = entry_count > MAX_LEGEND_ROWS * (column_count - 1)
        max_width = math.inf if needs_columns else COLUMN_LEGEND_WIDTH * figure.dpi
        if extent.width <= min(max_width, ax.bbox.width + LEGEND_OVERHANG * figure.dpi):
            break
    if figure.get_layout_engine() is None:  # nothing else makes room for the legend
        left, bottom, width, height = ax.get_position().bounds
        shift = min(max(extent.height, -extent.y0 + 1) / ax.bbox.height, 0.75) * height
        ax.set_position((left, bottom + shift, width, height - shift))
        ax.set_in_layout(True)  # set_position clears it, which would disable a later tight_layout
