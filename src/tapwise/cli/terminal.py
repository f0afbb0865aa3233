"""Terminal output: results to standard output, notes and progress to standard error.

Every string is shown as it is, so a file or column name can carry no markup or escape code.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    RenderableColumn,
    TaskProgressColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

LOG_INTERVAL_S = 5.0  # between progress lines when standard error is not a terminal


def print_line(line: str = "", *, style: str = "") -> None:
    """Print one line of the result."""
    Console().print(_escape_text(line, style), soft_wrap=True)


def print_note(line: str, *, style: str = "dim") -> None:
    """Print one diagnostic line to standard error."""
    Console(stderr=True).print(_escape_text(line, style), soft_wrap=True)


def print_summary(facts: Iterable[tuple[str, str]]) -> None:
    """Print one aligned line for each (label, value) pair of `facts`."""
    lines = list(facts)
    width = max(len(label) for label, _ in lines) + 2
    console = Console()
    if not console.is_terminal:  # unwrapped, so that a program can search the lines
        for label, value in lines:
            print_line(label.ljust(width) + value)
        return
    grid = Table.grid(Column(width=width), Column(overflow="fold"))
    for label, value in lines:
        grid.add_row(_escape_text(label, "bold"), _escape_text(value))
    console.print(grid)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "") -> None:
    """Print a table. ``align`` has ``<`` or ``>`` for each column; by default ``<>>>...``."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, alignment in zip(columns, align or "<".ljust(len(columns), ">"), strict=True):
        table.add_column(
            _escape_text(name), justify="left" if alignment == "<" else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_escape_text, row))
    Console().print(table)


def print_json(data: Mapping[str, object]) -> None:
    """Print one JSON object. Arrays become lists, complex numbers ``[real, imaginary]``, and
    numbers that are not finite ``null``."""
    with_nonfinite = json.dumps(data, default=_encode_numeric)
    print(json.dumps(json.loads(with_nonfinite, parse_constant=lambda _: None)))


def _encode_numeric(value: Any) -> object:
    return [float(value.real), float(value.imag)] if isinstance(value, complex) else value.tolist()


@contextmanager
def show_progress(activity: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that displays the completed fraction of `activity`."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _make_progress_logger(activity)
        return
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    label = RenderableColumn(_escape_text(activity))
    with Progress(label, *columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda fraction: bar.update(task, total=1, completed=fraction)


def _make_progress_logger(activity: str) -> Callable[[float], None]:
    next_log_time = monotonic() + LOG_INTERVAL_S

    def log_progress(fraction: float) -> None:
        nonlocal next_log_time
        if monotonic() >= next_log_time:
            print_note(f"{activity}: {fraction:.0%}")
            next_log_time = monotonic() + LOG_INTERVAL_S

    return log_progress


def _escape_text(text: str, style: str = "") -> Text:
    """Escape the control characters of `text`, and those that the terminal cannot encode."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(escaped.encode(encoding, "backslashreplace").decode(encoding), style)
