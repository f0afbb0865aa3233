"""The style of every figure, set per axes so that Matplotlib's ``rcParams`` are unchanged."""

import sys
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with colour blindness can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, RED, GREEN = COLORS[:3]
GRAY = "#8c939b"  # context: the signal before cleaning, a noise floor

_LINE_STYLES = ("-", "--", ":")  # cycled after the colours
_WIDTH, _ROW_HEIGHT = 9.0, 3.2  # inches


class NotebookFigure(Figure):
    """A figure that a notebook renders as an image, although pyplot does not manage it."""

    was_displayed = False

    def _repr_mimebundle_(self, **_: Any) -> dict[str, bytes]:
        self.was_displayed = True
        self.savefig(png := BytesIO(), format="png")
        return {"image/png": png.getvalue()}

    def display_after_cell(self) -> None:
        """In a Jupyter kernel, display the figure when the cell ends, unless the cell has."""
        ipython: Any = sys.modules.get("IPython")  # not a dependency; a kernel has imported it
        shell = ipython and ipython.get_ipython()
        if not hasattr(shell, "kernel"):
            return

        def display_once() -> None:
            shell.events.unregister("post_execute", display_once)
            if not self.was_displayed:
                ipython.display.display(self)

        shell.events.register("post_execute", display_once)


def create_figure(
    rows: int = 1, columns: int = 1, *, height: float | None = None, sharex: bool = False
) -> tuple[NotebookFigure, list[Axes]]:
    """Create a figure and its styled axes in row-major order, without pyplot or a display."""
    figure = NotebookFigure(
        figsize=(_WIDTH, height or _ROW_HEIGHT * rows), dpi=120, layout="constrained"
    )
    grid = list(figure.subplots(rows, columns, sharex=sharex, squeeze=False).flat)
    for ax in grid:
        ax.set_prop_cycle(
            color=COLORS * len(_LINE_STYLES),
            linestyle=[style for style in _LINE_STYLES for _ in COLORS],
        )
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e4e7eb", linewidth=0.7)
        ax.set_axisbelow(True)
    return figure, grid


def resolve_axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or if it is None the axes of a new figure, which a notebook displays."""
    if ax is None:
        figure, (ax,) = create_figure(height=4.5)
        figure.display_after_cell()
    return ax


def escape_label(text: str) -> str:
    """Escape ``text`` so that Matplotlib renders it literally.

    Dollar signs would start mathtext, and a legend omits labels that start with an underscore.
    """
    escaped = "".join(c if c.isprintable() else " " for c in text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
