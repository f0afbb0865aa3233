"""Classify a table's cells, and locate its header and its first row of samples."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from tapwise.errors import DataError
from tapwise.io.channels import check_channel_count
from tapwise.io.readers.timestamps import is_timestamp

type Cell = str | float  # a spreadsheet's numbers need no parsing
MAX_NUMBER_LENGTH = 200  # characters


class Row(NamedTuple):
    line: int  # from 1, as an editor or a spreadsheet counts
    cells: list[Cell]


class CellType(Enum):
    BLANK = auto()
    NUMBER = auto()
    TIMESTAMP = auto()  # a date or a time of day
    MISSING = auto()  # a missing-value token such as n/a, or a malformed number
    TEXT = auto()


def _compile_number_pattern(mark: str, grouping: str) -> re.Pattern[str]:
    """Match real and complex numbers with the decimal `mark` and thousands `grouping`."""
    integer = rf"(?:[1-9]\d{{0,2}}(?:[{grouping}'’ \xa0\u202f]\d{{3}})+|\d+)"
    magnitude = rf"(?:{integer}(?:[{mark}]\d+|\.)?|[{mark}]\d+)(?:[ed][-+]?\d+)?"
    complex_number = rf"[-+]?{magnitude}(?: ?[-+] ?-?{magnitude})? ?[ij]"
    return re.compile(
        rf"(?:[-+] *)?{magnitude}|{complex_number}|\({complex_number}\)", re.IGNORECASE | re.ASCII
    )


_NUMBER_PATTERNS = {
    "point": _compile_number_pattern(".", ","),
    "comma": _compile_number_pattern(",", "."),
}
_PLAIN_NUMBER = re.compile(r"-?\d{1,30}(?:[.,]\d{1,30})?(?:[eE][-+]?\d{1,3})?", re.ASCII)
_COMMON_TRANSLATION = {"d": "e", "i": "j"} | dict.fromkeys("'’ \xa0\u202f")
_TRANSLATIONS = {
    "point": str.maketrans(_COMMON_TRANSLATION | {",": None}),
    "comma": str.maketrans(_COMMON_TRANSLATION | {",": ".", ".": None}),
}
_MISSING = re.compile(r"[-+]?(nan|inf|infinity|∞)|n/?a|null|none|-+|\?|#[a-z/0]+[!?]|#n/a", re.I)


def _normalize_cell(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def find_decimal_marks(cell: Cell) -> set[str]:
    """The decimal marks with which `cell` parses as a number."""
    if isinstance(cell, float):
        return set(_NUMBER_PATTERNS)
    if len(text := _normalize_cell(cell)) > MAX_NUMBER_LENGTH:
        return set()
    return {mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)}


def infer_decimal_mark(columns: Sequence[Sequence[Cell]]) -> str | None:
    """The decimal mark that most cells require, or None if all are ambiguous, like 1,234."""
    mark_sets = (find_decimal_marks(cell) for column in columns for cell in column)
    votes = Counter(marks.pop() for marks in mark_sets if len(marks) == 1)
    # A thousands separator would be absent from the smaller numbers.
    is_fixed_point = any(column and all("." in str(c) for c in column) for column in columns)
    return max(votes, key=votes.__getitem__, default="point" if is_fixed_point else None)


def classify_cell(cell: Cell) -> CellType:
    if isinstance(cell, float) or _PLAIN_NUMBER.fullmatch(cell) or find_decimal_marks(cell):
        return CellType.NUMBER
    if not (text := cell.strip()):
        return CellType.BLANK
    if is_timestamp(text):
        return CellType.TIMESTAMP
    is_malformed = any(map(str.isdigit, text)) and not any(map(str.isalpha, text))
    return CellType.MISSING if is_malformed or _MISSING.fullmatch(text) else CellType.TEXT


def parse_number(cell: Cell, mark: str | None) -> float | complex:
    """The value of `cell`, or NaN. If `mark` is None, the value must be unambiguous."""
    if isinstance(cell, float):
        return cell
    candidates = {_convert_number(cell, m) for m in find_decimal_marks(cell) if mark in (m, None)}
    return candidates.pop() if len(candidates) == 1 else math.nan


def normalize_decimal_marks(text: str, mark: str | None) -> str:
    """Convert `mark` to decimal points for NumPy. Any other point becomes ``?``."""
    if mark == "point":
        return text
    return text.replace(".", "?").replace(",", "." if mark == "comma" else ",")


def _convert_number(cell: str, mark: str) -> float | complex:
    literal = _normalize_cell(cell).lower().translate(_TRANSLATIONS[mark])
    return (
        complex(literal.replace("+-", "-").replace("--", "+")) if "j" in literal else float(literal)
    )


MAX_HEADER_ROWS = 8  # searched above the first sample
SIDE_METADATA_ROWS = 32  # Tektronix writes its settings beside the first samples
_VALUE_TYPES = (CellType.NUMBER, CellType.TIMESTAMP)
_UNIT = re.compile(
    r"[(\[].*[)\]]|'?[pnuµμmk]?(s|V|A|W|Hz|Pa|N|m|g)'?|°.|\w+/\w+|[-%]|dB\w*"
    r"|(?i:volts?|amp(ere)?s?|sec(ond)?s?|units?|counts|sequence)"
)
_TIME_LABEL = re.compile(r"x-axis|time\b", re.IGNORECASE)
_COMMENT = re.compile(r"\s*(#|%|//)+(\s|$)")


@dataclass(frozen=True)
class TableLayout:
    """The position of the samples in a table. Columns are 0-based and lines 1-based."""

    first_line: int
    cell_types: tuple[CellType, ...]  # of a typical row, up to its last value
    names: dict[int, str]
    units: dict[int, str]
    preamble_line_count: int  # lines above the samples, other than names and units
    metadata_rows: tuple[Row, ...]  # those above the samples, and the cells beside the first few
    header_labels: frozenset[Cell]  # first cells that identify a repeated header among the samples

    @property
    def value_columns(self) -> list[int]:
        return _find_value_columns(self.cell_types)


def is_blank_row(row: Row) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in row.cells)


def is_comment_row(row: Row) -> bool:
    return bool(_COMMENT.match(str(row.cells[0])))


def is_sample_row(row: Row, value_columns: Sequence[int]) -> bool:
    """Whether `row` is a sample, even a malformed one, and not metadata like ``Points, 1000``."""
    if not _has_values(row, value_columns):
        return False
    first = row.cells[value_columns[0]]
    return classify_cell(first) is not CellType.TEXT or bool(re.search(r"\d[.,]\d", str(first)))


def are_uniform_samples(rows: Sequence[Row]) -> bool:
    """Whether all of several `rows` have values in the same columns, starting with the first."""
    signatures = {_classify_row(row) for row in rows}
    return len(rows) > 1 == len(signatures) and signatures.pop()[:1] not in ((), (CellType.BLANK,))


def get_columns(rows: Sequence[Row], value_columns: Sequence[int]) -> list[list[Cell]]:
    return [[row.cells[c] for row in rows if c < len(row.cells)] for c in value_columns]


def detect_layout(path: Path, head: Sequence[Row], *, split_at_spaces: bool = False) -> TableLayout:
    """Find the dominant row signature in `head`, its first row, and the header above it."""
    rows = [row for row in head if not is_blank_row(row)]
    check_channel_count(path, max((len(row.cells) for row in rows), default=0))
    signatures = [() if is_comment_row(row) else _classify_row(row) for row in rows]
    weights = {
        signature: n * len(_find_value_columns(signature))
        for signature, n in Counter(signatures).items()
    }
    dominant = max(weights, key=weights.__getitem__, default=())
    if not dominant:
        raise DataError(f"{path} has no rows of numbers")
    value_columns = _find_value_columns(dominant)
    start = _find_first_sample(rows, [s == dominant for s in signatures], value_columns)
    above = [
        _drop_trailing_values(_extract_labels(row, split_at_spaces), value_columns)
        for row in rows[max(start - MAX_HEADER_ROWS, 0) : start]
    ]
    if split_at_spaces:  # names with spaces in them cannot be matched to their columns
        above = [labels if len(labels) <= len(rows[start].cells) else {} for labels in above]
    names, units = (
        {column: re.sub(r"^'(.*)'$", r"\1", text) for column, text in labels.items()}
        for labels in _find_header(above, value_columns)
    )
    if _TIME_LABEL.match(names.get(value_columns[0], "")) and len(value_columns) > 1:
        # Keysight writes times with no values before the acquisition starts.
        while is_blank_row(Row(0, rows[start].cells[value_columns[0] + 1 :])):
            start += 1
    if start + 1 < len(rows) and _is_sample_count_row(rows[start], value_columns):
        start += 1
    metadata_rows = [_rejoin_cells(row) if split_at_spaces else row for row in rows[:start]] + [
        Row(row.line, ["" if c in value_columns else cell for c, cell in enumerate(row.cells)])
        for row in rows[start : start + SIDE_METADATA_ROWS]
    ]
    header_labels = {r.cells[0] for r in rows[:start] if classify_cell(r.cells[0]) is CellType.TEXT}
    return TableLayout(
        first_line=rows[start].line,
        cell_types=dominant,
        names=names,
        units=units,
        preamble_line_count=start - bool(names) - bool(units),
        metadata_rows=tuple(metadata_rows),
        header_labels=frozenset(header_labels - {rows[start].cells[0]}),
    )


def _is_sample_count_row(row: Row, value_columns: Sequence[int]) -> bool:
    """Whether `row` has no time and one integer for every channel, as BIOPAC writes its lengths."""
    first, *others = (str(row.cells[c]).strip() for c in value_columns if c < len(row.cells))
    is_count = len(set(others)) == 1 and re.fullmatch(r"[1-9]\d{2,}", others[0])
    return value_columns[0] == 0 and not first and bool(is_count)


def _rejoin_cells(row: Row) -> Row:
    """Undo the split of a metadata `row` at spaces, and split it after a ``key,`` instead."""
    return Row(row.line, [*re.split(r"(?<!\d)[,;]", " ".join(map(str, row.cells)))])


def _find_first_sample(
    rows: Sequence[Row], is_dominant: Sequence[bool], value_columns: Sequence[int]
) -> int:
    """The index in `rows` of the first sample. `is_dominant` marks the typical rows."""
    indices = list(compress(range(len(rows)), is_dominant))
    # If the samples leave the column before their values empty, as LabVIEW's and Keysight's do,
    # a row with a label there is metadata, although it has the same signature.
    label_column = value_columns[0] - 1
    unlabelled = [i for i in indices if label_column < 0 or not rows[i].cells[label_column]]
    has_label_column = label_column >= 0 and len(unlabelled) > len(indices) / 2
    start = unlabelled[0] if has_label_column else indices[0]
    for index in range(start + 1, min(start + MAX_HEADER_ROWS, indices[-1])):
        # A few numbers above a complete row of names are settings.
        cells = [cell for column in get_columns([rows[index]], value_columns) for cell in column]
        names = {cell for cell in cells if classify_cell(cell) is CellType.TEXT}
        is_repeated = any(row.cells == rows[index].cells for row in rows[:start])
        is_header = len(names) == len(value_columns) > 1 and not is_comment_row(rows[index])
        if is_header and not is_repeated and indices[-1] - index > MAX_HEADER_ROWS:
            start = next(i for i in indices if i > index)
            break
    while start and _is_last_row_sample(rows[:start], value_columns):
        if has_label_column and _is_labelled_metadata(rows[:start], value_columns):
            break
        start -= 1
    return start


def _is_labelled_metadata(rows: Sequence[Row], value_columns: Sequence[int]) -> bool:
    """Whether the last of `rows` is a setting for each channel, and not a sample with a marker."""
    *_, label = cells = rows[-1].cells[: value_columns[0]]
    if not label or not all(classify_cell(cell) is not CellType.NUMBER for cell in cells):
        return False
    if len(cells) > 1 and any(cells[:-1]):  # settings beside the samples
        return False
    values = {cell for column in get_columns(rows[-1:], value_columns) for cell in column}
    has_equal_values = len(values) == 1 < len(value_columns)
    follows_metadata = len(rows) > 1 and _is_key_value_row(_extract_labels(rows[-2]))
    return str(label).endswith(":") or has_equal_values or follows_metadata


def _drop_trailing_values(labels: dict[int, str], value_columns: Sequence[int]) -> dict[int, str]:
    """Remove the settings that Rigol appends to a row of units: ``Sequence,Volt,-1e-3,5e-6``."""
    units = {column: text for column, text in labels.items() if column <= value_columns[-1]}
    # One letter before a number, as in "N,1000", is a key.
    return (
        units if len("".join(units.values())) > 1 and _are_units(units, value_columns) else labels
    )


def _classify_row(row: Row) -> tuple[CellType, ...]:
    """The signature of `row`: its cell types up to the last value, with other cells as BLANK."""
    cell_types = [classify_cell(cell) for cell in row.cells]
    while cell_types and cell_types[-1] not in _VALUE_TYPES:
        cell_types.pop()
    return tuple(
        cell_type if cell_type in _VALUE_TYPES else CellType.BLANK for cell_type in cell_types
    )


def _find_value_columns(cell_types: Sequence[CellType]) -> list[int]:
    return [column for column, cell_type in enumerate(cell_types) if cell_type in _VALUE_TYPES]


def _has_values(row: Row, value_columns: Sequence[int]) -> bool:
    cells = [row.cells[column] for column in value_columns if column < len(row.cells)]
    is_horizontal_rule = all(re.fullmatch(r"\s*-{3,}\s*", str(cell)) for cell in cells)
    return not is_horizontal_rule and any(
        classify_cell(cell) in (*_VALUE_TYPES, CellType.MISSING) for cell in cells
    )


def _is_last_row_sample(rows: Sequence[Row], value_columns: Sequence[int]) -> bool:
    """Whether the last of `rows` is a sample, so that a malformed first row is not dropped."""
    row = rows[-1]
    if (
        is_comment_row(row)
        or _is_numbered_header(row)
        or _are_units(_extract_labels(row), value_columns)
    ):
        return False
    if is_sample_row(row, value_columns):
        return True
    if len(rows) < 2 or is_comment_row(rows[-2]) or not _has_values(row, value_columns):
        return False
    # Text beside numbers is metadata in a preamble, but a malformed sample under a header.
    upper = _extract_labels(rows[-2])
    return (_are_names(upper, value_columns) and not _is_key_value_row(upper)) or is_sample_row(
        rows[-2], value_columns
    )


def _is_numbered_header(row: Row) -> bool:
    """Whether `row` is the header that pandas writes for unnamed columns."""
    return row.cells == ["", *map(str, range(len(row.cells) - 1))]


def _extract_labels(row: Row, split_at_spaces: bool = False) -> dict[int, str]:
    """The non-empty cells of `row` by column index, without a comment prefix."""
    first, *others = (" ".join(str(cell).split()) for cell in row.cells)
    first = first.lstrip("#% ")  # NumPy and MATLAB write the header as a comment
    texts = others if split_at_spaces and not first else [first, *others]
    if first == "x-axis":  # Keysight names its channels by number
        texts = [f"CH{text}" if text.isdecimal() else text for text in texts]
    return {column: text for column, text in enumerate(texts) if text}


def _are_names(labels: dict[int, str], value_columns: Sequence[int]) -> bool:
    """Whether `labels` names most value columns. The first may be an unnamed index."""
    named = [column for column in value_columns if any(map(str.isalnum, labels.get(column, "")))]
    return len(named) > len(value_columns) / 2 or named == [1] == list(value_columns[1:])


def _are_units(labels: dict[int, str], value_columns: Sequence[int]) -> bool:
    """Whether at least half of the value columns' `labels` are unit symbols."""
    texts = [labels[column] for column in value_columns if column in labels]
    if texts[:2] == ["TS", "RN"]:  # Campbell's timestamp and record number
        return True
    if any(
        classify_cell(text) in (*_VALUE_TYPES, CellType.MISSING) and text != "-" for text in texts
    ):
        return False
    unit_count = sum(bool(_UNIT.fullmatch(text)) for text in texts)
    return unit_count >= max(len(texts) / 2, 1) or texts[:1] == ["Sequence"]


def _find_header(
    above: Sequence[dict[int, str]], value_columns: Sequence[int]
) -> tuple[dict[int, str], dict[int, str]]:
    """The nearest row of names and the nearest row of units among the rows `above`."""
    rows = list(takewhile(lambda labels: not _is_preamble_row(labels), reversed(above)))
    units: dict[int, str] = {}
    for labels, upper in pairwise([*rows, {}]):
        # Unknown units are recognised by repeated or empty cells under a row of names.
        has_fewer_labels = (
            len(set(labels.values())) < len(set(upper.values())) <= max(value_columns) + 1
        )
        if _are_units(labels, value_columns):
            units = units if _are_units(units, value_columns) else labels
        elif has_fewer_labels and _are_names(upper, value_columns):
            units = units or labels
        elif _are_names(labels, value_columns):
            return labels, units
    # With no other header, V and A are names.
    return units if _are_names(units, value_columns) else {}, {}


def _is_preamble_row(labels: dict[int, str]) -> bool:
    """Whether `labels` are a setting, or the marker that ends GW Instek's settings."""
    return _is_key_value_row(labels) or set(labels.values()) == {"Waveform Data"}


def _is_key_value_row(labels: dict[int, str]) -> bool:
    return any(classify_cell(text) in _VALUE_TYPES for text in labels.values())
