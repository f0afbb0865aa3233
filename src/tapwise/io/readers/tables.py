"""Convert the rows of a text table or workbook to channels, counting every skipped row."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
from numpy.typing import NDArray
lazy from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum

from tapwise import limits
from tapwise.errors import DataError, ParameterError
from tapwise.io.channels import (
    Channel,
    SignalFile,
    TimeAxis,
    check_channel_count,
    make_array_reader,
)
from tapwise.io.decoding import check_archive, translate_decode_errors
from tapwise.io.options import ReadOptions
from tapwise.io.readers.preamble import read_segment_time, read_stated_axis, read_stated_names
from tapwise.io.readers.table_layout import (
    Cell,
    CellType,
    Row,
    TableLayout,
    classify_cell,
    detect_layout,
    find_decimal_marks,
    get_columns,
    infer_decimal_mark,
    is_blank_row,
    is_comment_row,
    is_sample_row,
    normalize_decimal_marks,
    parse_number,
)
from tapwise.io.readers.timestamps import parse_timestamps
from tapwise.io.sample_clock import MAX_GAP_FRACTION
from tapwise.io.time_axis import split_time_columns
from tapwise.validation import suggest_name

BATCH_ROWS = 1000
MIN_SHEET_SAMPLES = 3  # a sheet with fewer rows of numbers holds notes
_DATE_NAME = re.compile(r"date|datum|day|time(stamp)?|yyyymmdd", re.IGNORECASE)


@dataclass
class _ColumnBuffer:
    blocks: list[NDArray[Any]] = field(default_factory=list)  # NaN where a cell has no number
    texts: list[str] = field(default_factory=list)  # in place of `blocks`, for dates and times
    length: int = 0  # up to the last cell that is not blank
    first_invalid: tuple[int, Cell] | None = None  # line and content


class TableBuilder:
    """Accumulates batches of rows, from the first sample on, into columns."""

    def __init__(
        self, path: Path, layout: TableLayout, mark: str | None, options: ReadOptions
    ) -> None:
        self.path, self.layout, self.mark, self.options = path, layout, mark, options
        # A named column counts even if most of its cells are blank, as a shorter signal's are.
        self._columns = {c: _ColumnBuffer() for c in sorted({*layout.value_columns, *layout.names})}
        self._row_count = 0  # added so far
        self._sample_count = 0  # rows before the footer
        self._skipped_count = 0  # blank rows and comments
        self._interior_skipped_count = 0  # skipped rows that precede a sample
        self._segment_headers: dict[int, list[Row]] = {}  # repeated headers, by their next sample

    def add_columns(self, numbers: Sequence[Any]) -> None:
        """Append a parsed batch: for each value column, finite `numbers` or timestamp texts."""
        parsed = dict(zip(self.layout.value_columns, numbers, strict=True))
        self._sample_count = self._row_count = self._row_count + len(numbers[0])
        self._interior_skipped_count = self._skipped_count
        for index, column in self._columns.items():
            if index not in parsed:
                column.blocks.append(np.broadcast_to(np.nan, len(numbers[0])))
                continue
            column.length = self._row_count
            if self._has_timestamps(index):
                column.texts += parsed[index]
            else:
                column.blocks.append(parsed[index])

    def add_rows(self, batch: Sequence[Row]) -> None:
        """Parse and append `batch`, skipping blank rows, comments and repeated headers."""
        rows: list[Row] = []
        for row in batch:
            if is_blank_row(row) or is_comment_row(row):
                continue
            if row.cells[0] in self.layout.header_labels:
                self._segment_headers.setdefault(self._row_count + len(rows), []).append(row)
            else:
                rows.append(row)
        value_columns = self.layout.value_columns
        last = next(
            (i for i in reversed(range(len(rows))) if is_sample_row(rows[i], value_columns)), None
        )
        if last is not None:
            self._sample_count = self._row_count + last + 1
            above = sum(row.line < rows[last].line for row in batch)
            self._interior_skipped_count = self._skipped_count + above - last
        self._skipped_count += len(batch) - len(rows)
        if not rows:
            return
        check_channel_count(self.path, max(len(row.cells) for row in rows))
        by_column = dict(enumerate(zip_longest(*(row.cells for row in rows), fillvalue="")))
        self._check_width(rows, by_column.get(max(self._columns) + 1, ()))
        for index in self._columns:
            self._add_cells(index, rows, by_column.get(index, [""] * len(rows)))
        self._row_count += len(rows)

    def build_signal_file(self) -> SignalFile:
        channels = [c for index in self._columns if (c := self._build_channel(index)) is not None]
        signals, time_columns = split_time_columns(channels, self._build_stated_axis())
        names = read_stated_names(self.layout.metadata_rows)
        if not self.layout.names and len(names) == len(signals):
            signals = tuple(replace(s, name=name) for s, name in zip(signals, names, strict=True))
        skipped = {
            "above the numbers": self.layout.preamble_line_count + self.options.skip,
            "without a sample among the numbers": self._interior_skipped_count,
            "below the numbers": self._row_count - self._sample_count,
        }
        notes = [f"skipped {n} line(s) {where}" for where, n in skipped.items() if n]
        notes += (note for column in time_columns for note in column.notes)
        return SignalFile(
            path=self.path, signals=signals, time_columns=time_columns, notes=tuple(notes)
        )

    def _build_stated_axis(self) -> TimeAxis:
        """The axis that the headers state, with a gap before each discontinuous segment."""
        axis = read_stated_axis(self.layout.metadata_rows, self.mark)
        starts = [start for start in self._segment_headers if 0 < start < self._sample_count]
        if not starts or len(starts) > MAX_GAP_FRACTION * self._sample_count:
            return axis
        headers = [self.layout.metadata_rows, *(self._segment_headers[start] for start in starts)]
        elapsed = np.diff([read_segment_time(header) for header in headers]) * (axis.rate or np.nan)
        is_continuous = np.abs(elapsed - np.diff(starts, prepend=0)) < 0.5
        gaps = tuple(np.array(starts)[~is_continuous].tolist())
        return replace(axis, gaps=gaps, run_times=() if gaps else axis.run_times)

    def _check_width(self, rows: Sequence[Row], extra_cells: Sequence[Cell]) -> None:
        """Refuse a number past the last column: the cells of its row are misaligned."""
        for row, cell in zip(rows, extra_cells, strict=False):
            if (
                cell != ""
                and classify_cell(cell) is CellType.NUMBER
                and is_sample_row(row, self.layout.value_columns)
            ):
                raise DataError(
                    f"{self.path}, line {row.line} has more numbers than the other lines;"
                    " quote any number that has the separator in it, or correct the line"
                )

    def _has_timestamps(self, index: int) -> bool:
        return self.layout.cell_types[index : index + 1] == (CellType.TIMESTAMP,)

    def _add_cells(self, index: int, rows: Sequence[Row], texts: Sequence[Cell]) -> None:
        column = self._columns[index]
        filled = (i for i in reversed(range(len(texts))) if str(texts[i]).strip())
        if (last := next(filled, None)) is not None:
            column.length = self._row_count + last + 1
        if self._has_timestamps(index):
            column.texts += (str(text).strip() for text in texts)
            return
        column.blocks.append(values := self._parse_cells(texts))
        invalid = np.flatnonzero(~np.isfinite(values))
        if len(invalid) and column.first_invalid is None:
            column.first_invalid = rows[invalid[0]].line, texts[invalid[0]]

    def _parse_cells(self, texts: Sequence[Cell]) -> NDArray[Any]:
        if all(isinstance(text, float) for text in texts):
            return np.array(texts)
        with suppress(ValueError):  # NumPy is fast, but parses only plain numbers
            normalized = normalize_decimal_marks("\0".join(map(str, texts)), self.mark)
            normalized = normalized.replace("i", "j").replace("_", "?")
            dtype = complex if re.search(r"\dj", normalized) else float
            return np.array(normalized.split("\0"), dtype).reshape(len(texts))
        values = {text: parse_number(text, self.mark) for text in set(texts)}
        return np.array([values[text] for text in texts])

    def _build_channel(self, index: int) -> Channel | None:
        """Column `index` as a channel, with invalid cells filled or recorded as its error."""
        column, name = self._columns[index], self.layout.names.get(index, "")
        length = min(column.length, self._sample_count)
        if self._has_timestamps(index):
            return build_timestamp_channel(index + 1, name or "time", column.texts[:length])
        values = np.concatenate(column.blocks)[:length]
        column.blocks.clear()
        values = values if values.dtype.kind == "c" and values.imag.any() else values.real
        invalid = ~np.isfinite(values)
        invalid_count = int(np.count_nonzero(invalid))
        if invalid_count == length and index not in self.layout.value_columns:
            return None  # text or empty cells
        if _DATE_NAME.fullmatch(name) and not invalid_count and _are_compact_dates(values):
            return build_timestamp_channel(index + 1, name, [f"{value:.0f}" for value in values])
        error_message, notes = "", []
        if self.options.fill and 0 < invalid_count < length and not self._is_ambiguous(column):
            valid_rows = np.flatnonzero(~invalid)
            interpolated = np.interp(np.flatnonzero(invalid), valid_rows, values[valid_rows])
            values[invalid] = interpolated if self.options.fill == "linear" else 0
            notes.append(f"filled {invalid_count} cell(s) of column {index + 1}")
        elif invalid_count:
            error_message = self._describe_invalid_cells(index, column, invalid_count)
        return Channel(
            numbers=(index + 1,),
            name=name,
            unit=self.layout.units.get(index, ""),
            length=length,
            is_complex=values.dtype.kind == "c",
            fetch=make_array_reader(values),
            error_message=error_message,
            notes=tuple(notes),
        )

    def _is_ambiguous(self, column: _ColumnBuffer) -> bool:
        """Whether the first invalid cell would be a number with some decimal mark."""
        _, cell = column.first_invalid or (0, "")
        return any(np.isfinite(parse_number(cell, mark)) for mark in find_decimal_marks(cell))

    def _describe_invalid_cells(self, index: int, column: _ColumnBuffer, count: int) -> str:
        line, cell = column.first_invalid or (self.layout.first_line, "")
        name = f" ({self.layout.names[index]})" if index in self.layout.names else ""
        location = f"{self.path}, line {line}, column {index + 1}{name}"
        text = str(cell).strip()[:40]
        if self._is_ambiguous(column):
            return (
                f"{location}: the decimal mark of {text!r} is ambiguous;"
                " write all numbers alike, and give --decimal point or --decimal comma"
            )
        problem = f"{text!r} is not a finite number" if text else "the cell is empty"
        others = f", one of {count} such cells" if count > 1 else ""
        return f"{location}: {problem}{others}; correct it, or give --fill linear or --fill zero"


def build_timestamp_channel(number: int, name: str, texts: list[str]) -> Channel | None:
    """A channel of the seconds in `texts`, which it keeps for output. None if none is valid."""
    seconds, note = parse_timestamps(texts)
    if not np.isfinite(seconds).any():
        return None
    return Channel(
        numbers=(number,),
        name=name,
        length=len(texts),
        fetch=make_array_reader(seconds),
        fetch_text=make_array_reader(np.array(texts, object)),
        notes=(note,) if note else (),
    )


def _are_compact_dates(values: NDArray[Any]) -> bool:
    """Whether `values` are all dates written as integers, such as 20240301."""
    return values.dtype.kind == "f" and bool(
        ((values > 19e6) & (values < 21e6) & (values % 1 == 0)).all()
    )


def read_workbook(path: Path, options: ReadOptions) -> SignalFile:
    with translate_decode_errors(path, "a workbook"):
        if is_zipfile(path):
            check_archive(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _select_sheet(path, workbook, options)
    if sheet.height * sheet.width > limits.MAX_SHEET_CELLS:
        raise DataError(f"{path} has more than {limits.MAX_SHEET_CELLS} cells; export it as CSV")
    rows = islice(_iter_sheet_rows(sheet), options.skip, None)
    head = list(islice(rows, BATCH_ROWS))
    layout = detect_layout(path, head)
    body = [row for row in head if row.line >= layout.first_line]
    mark = options.decimal or infer_decimal_mark(get_columns(body, layout.value_columns))
    builder = TableBuilder(path, layout, mark, options)
    while body:
        builder.add_rows(body)
        body = list(islice(rows, BATCH_ROWS))
    return builder.build_signal_file()


def _select_sheet(path: Path, workbook: CalamineWorkbook, options: ReadOptions) -> CalamineSheet:
    """The sheet that `options.sheet` names, or else the only one with samples."""
    names = [s.name for s in workbook.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if options.sheet is not None:
        keys = {str(number): name for number, name in enumerate(names, 1)}
        keys |= {name.strip().casefold(): name for name in names}
        if (key := options.sheet.strip().casefold()) not in keys:
            suggestion = suggest_name(key, names)
            raise ParameterError(f"{path} has no sheet {options.sheet!r}; {suggestion}")
        return load(keys[key])
    if len(names) > 1:
        names = [n for n in names if _has_samples(load(n))] or names[:1]
    if len(names) > 1:
        listed = ", ".join(map(repr, names))
        raise DataError(f"{path} has numbers on the sheets {listed}; choose one with --sheet")
    return load(names[0])


def _has_samples(sheet: CalamineSheet) -> bool:
    head = islice(_iter_sheet_rows(sheet), BATCH_ROWS)
    return sum(any(map(find_decimal_marks, row.cells)) for row in head) >= MIN_SHEET_SAMPLES


def _iter_sheet_rows(sheet: CalamineSheet) -> Iterator[Row]:
    if sheet.start is None:
        return
    margin: list[Cell] = [""] * sheet.start[1]  # so that columns count from A
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for line, row in enumerate(rows, 1):
        yield Row(line, margin + [_convert_cell(value) for value in row])


def _convert_cell(value: object) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.value if isinstance(value, CellError) else str(value)
