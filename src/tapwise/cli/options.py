"""Options that several commands share, each described once."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from tapwise.io.options import ReadOptions
lazy from tapwise.algorithms import Algorithm
lazy from tapwise.io.algorithm_text import parse_algorithm

_READ_GROUP = Group("Reading files", sort_key=1)

XColumn = Annotated[
    str | None,
    Parameter(
        group=_READ_GROUP,
        help="The column or channel of x: a name, or a number from 1. Several: 2,4 or 7-9."
        " Two that are I and Q: 1+2j.",
    ),
]
DColumn = Annotated[
    str | None,
    Parameter(group=_READ_GROUP, help="The columns or channels of d, written as for --x."),
]
ReadOptionsGroup = Annotated[ReadOptions, Parameter(name="*", group=_READ_GROUP)]
DEFAULT_READ_OPTIONS = ReadOptions()

Taps = Annotated[int | None, Parameter(help="Length of the filter. Estimated if omitted.")]
Delay = Annotated[
    int | None,
    Parameter(help="Lag of the first tap in samples, negative if d leads x. Estimated if omitted."),
]
AlgorithmText = Annotated[
    str | None,
    Parameter(
        help="An adaptive filter to run instead of the default fit, such as"
        " cim_pnmcc:step=0.3,width=1. See 'tapwise algorithms'."
    ),
]
CleanedFile = Annotated[
    Path,
    Parameter(help="Where to write the result: .wav, .flac, .csv, .npy, .cf32 or .sigmf-data."),
]
ReportFile = Annotated[
    Path | None, Parameter(help="Also write a report (.html) or a figure (.png).")
]
Json = Annotated[bool, Parameter(help="Print one JSON object instead of the summary.")]


def parse_optional_algorithm(text: str | None) -> Algorithm | None:
    return None if text is None else parse_algorithm(text)
