"""Options for reading files, separate from the readers so that ``--help`` does not load NumPy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settings that a file may not specify.

    Parameters
    ----------
    rate
        Sample rate in Hz, in place of whatever the file states.
    decimal
        The decimal mark of a table, if its numbers are ambiguous.
    fill
        How to fill a table's empty or invalid cells, which are otherwise an error.
    skip
        Lines to ignore at the top of a table, if its start is not found.
    sheet
        The sheet of a workbook: its name, or its number from 1.
    raw
        The sample type of a raw I/Q file, such as cf32, ci16, ci8 or cu8.
    encoding
        The encoding of a text table that is not Unicode or Windows Western, such as shift_jis.
    """

    rate: float | None = None
    decimal: Literal["point", "comma"] | None = None
    fill: Literal["linear", "zero"] | None = None
    skip: int = 0
    sheet: str | None = None
    raw: str | None = None
    encoding: str | None = None
