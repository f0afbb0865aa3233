"""The figure of an equalisation: constellation diagrams, and the EVM over time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tapwise.ops import Array
from tapwise.plot.axes import add_legend
from tapwise.plot.style import COLORS, GRAY, create_figure
from tapwise.tasks.equalize import Equalization

_MAX_COLUMNS = 3
_EVM_HEIGHT = 2.4  # inches
_MAX_DIAGRAM_HEIGHT = 3.8


def plot_overview(result: Equalization, *, sample_rate: float | None = None) -> Figure:
    """Plot the first received channel, each output and, if there was lock, the EVM over time."""
    outputs = list(result.symbol_excerpt) if result.locked else []
    columns = min(1 + len(outputs), _MAX_COLUMNS)
    rows = -(-(1 + len(outputs)) // columns)
    heights = [min(9 / columns, _MAX_DIAGRAM_HEIGHT)] * rows + [_EVM_HEIGHT] * result.locked
    figure, axes = create_figure(len(heights), columns, height=sum(heights))
    grid = axes[0].get_gridspec()
    assert grid is not None
    grid.set_height_ratios(heights)

    received = result.received_excerpt[0] - result.received_excerpt[0].mean()
    received /= abs(received).max() or 1
    _plot_diagram(axes[0], received / (received.std() or 1), GRAY, "Received")
    for index, symbols in enumerate(outputs):
        title = f"Output {index + 1}" if len(outputs) > 1 else "Equalised"
        _plot_diagram(axes[1 + index], symbols, COLORS[index % len(COLORS)], title)
        points, limit = result.constellation, 1.3 * abs(result.constellation).max()
        axes[1 + index].plot(points.real, points.imag, "k+", markersize=4, markeredgewidth=0.7)
        axes[1 + index].set(xlim=(-limit, limit), ylim=(-limit, limit))
    for ax in axes[1 + len(outputs) : -1 if result.locked else None]:
        ax.remove()
    if result.locked:
        axes[-1].set_subplotspec(grid[-1, :])
        _plot_evm(axes[-1], result, sample_rate)
    return figure


def _plot_diagram(ax: Axes, values: Array, color: str, title: str) -> None:
    alpha = min(0.8, max(0.2, 1000 / max(len(values), 1)))
    ax.plot(values.real, values.imag, ".", color=color, alpha=alpha, markersize=2.5, mew=0)
    ax.set(title=title, xlabel="I", ylabel="Q", aspect="equal", xlim=(-2.5, 2.5), ylim=(-2.5, 2.5))


def _plot_evm(ax: Axes, result: Equalization, sample_rate: float | None) -> None:
    """Plot each output's EVM, and shade the symbols that were received without lock."""
    period = result.samples_per_symbol / sample_rate if sample_rate else 1.0
    history = result.evm_history
    for index, evm in enumerate(history.evm):
        label = f"Output {index + 1}" if len(history.evm) > 1 else None
        color = COLORS[index % len(COLORS)]
        ax.plot(period * history.symbol, 100 * evm, ".-", color=color, label=label, markersize=2)
    edges = np.r_[0, np.ravel(result.locked_ranges), result.symbol_count].reshape(-1, 2)
    for index, (start, stop) in enumerate(edges[edges[:, 0] < edges[:, 1]] * period):
        ax.axvspan(start, stop, color=GRAY, alpha=0.25, lw=0, label=None if index else "No lock")
    ax.set(xlabel="Time (s)" if sample_rate else "Symbol", ylabel="EVM (%)")
    ax.set(xlim=(0, period * result.symbol_count), ylim=(0, 130 * np.nanmax(history.evm)))
    if ax.get_legend_handles_labels()[0]:
        add_legend(ax)
