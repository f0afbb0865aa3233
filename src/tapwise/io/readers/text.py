"""Text tables: detect the separator and the decimal mark, and parse the lines in batches."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile, zip_longest
from pathlib import Path

from tapwise.errors import DataError
from tapwise.io.channels import SignalFile
from tapwise.io.decoding import read_text_file
from tapwise.io.options import ReadOptions
from tapwise.io.readers.table_layout import (
    CellType,
    Row,
    TableLayout,
    are_uniform_samples,
    classify_cell,
    detect_layout,
    get_columns,
    infer_decimal_mark,
    is_blank_row,
)
from tapwise.io.readers.tables import TableBuilder
lazy from tapwise.io.readers.csv_kernel import parse_regular_lines

HEAD_LINES = 1000  # the numbers must start within these
SHORT_HEAD_LINES = 128
HEAD_CHARACTERS = 1 << 18
BATCH_CHARACTERS = 1 << 18  # a shorter table is parsed before the compiled parser could load
PROBE_COUNT = 50  # positions sampled to infer the decimal mark
PROBE_CHARACTERS = 100
MAX_ROW_VECTORS, MIN_ROW_VECTOR_LENGTH = 16, 64
SEPARATORS = "\t;|, "  # by preference; a space stands for any run of spaces and tabs
VOTING_LINES, VOTING_CHARACTERS = 32, 1000
MIN_DECISIVE_PAIRS = 100  # this many decimal fractions would include a leading 0
_ONE_OR_TWO_NUMBERS = re.compile(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?")
_DECIMAL_COMMA_EVIDENCE = re.compile(r"^-0,|,0\d|[eE]")
# The Arduino serial monitor's prefix. The second group matches if names follow.
_SERIAL_TIME = re.compile(r"^(\d\d:\d\d:\d\d\.\d+) -> (?=((?!nan|inf)[A-Za-z])?)", re.MULTILINE)
_NON_SPACE = re.compile(r"\S")
_ONE_NAME = re.compile(r"\S+( [(\[].*)?")  # perhaps with a unit
# As in "1 + 2i" and "Time (s)".
_SPACE_IN_CELL = re.compile(r"(?<=\d) (?=[-+] [\d.]\S*[ij]\b)|(?<=\d [-+]) |(?<=\w) (?=[(\[]\D)")


def read_text(path: Path, options: ReadOptions) -> SignalFile:
    text = read_text_file(path, options.encoding)
    head = _get_head_lines(text, options)
    separator = _detect_separator(path, [_SERIAL_TIME.sub("", line) for line in head], options)
    if any(map(_SERIAL_TIME.match, head)):
        text = _SERIAL_TIME.sub(lambda m: ("time" if m[2] else m[1]) + separator, text)
    if (transposed := _transpose_row_vectors(text, separator)) is None:
        return _read_table(path, text, separator, options)
    signal_file = _read_table(path, transposed, separator, options)
    return replace(signal_file, notes=("its lines were read as columns", *signal_file.notes))


def _read_table(path: Path, text: str, separator: str, options: ReadOptions) -> SignalFile:
    lines = _get_head_lines(text, options)
    head = _split_leniently(lines[:SHORT_HEAD_LINES], separator, options.skip + 1)
    # Most preambles are short, and classifying all of `lines` takes longer than parsing a batch.
    probes = head[SHORT_HEAD_LINES // 2 :: 8] + _split_leniently(lines[-2:-1], separator)
    if len(lines) > SHORT_HEAD_LINES and not are_uniform_samples(probes):
        head = _split_leniently(lines, separator, options.skip + 1)
    layout = detect_layout(path, head, split_at_spaces=separator == " ")
    start = _find_line_start(text, layout.first_line - 1)
    mark = options.decimal or _probe_decimal_mark(text, start, separator, layout)
    builder = TableBuilder(path, layout, mark, options)
    line = layout.first_line
    for batch in _iter_batches(text, start):
        columns = None
        if len(text) > BATCH_CHARACTERS:
            columns = parse_regular_lines(batch, separator, mark, layout.cell_types)
        if columns is None:
            builder.add_rows(_split_strictly(path, batch.split("\n"), separator, line))
            line += batch.count("\n") + 1
        else:
            builder.add_columns(columns)
            line += len(columns[0])
    return builder.build_signal_file()


def _get_head_lines(text: str, options: ReadOptions) -> list[str]:
    first = _find_line_start(text, options.skip)
    return text[first : _find_line_end(text, first + HEAD_CHARACTERS)].split("\n", HEAD_LINES)[
        :HEAD_LINES
    ]


def _transpose_row_vectors(text: str, separator: str) -> str | None:
    """Transpose `text` if it is a few long lines (row vectors); else return None."""
    if _NON_SPACE.search(text, _find_line_start(text, MAX_ROW_VECTORS)):
        return None
    rows = [
        row.cells for row in _split_leniently(text.split("\n"), separator) if not is_blank_row(row)
    ]
    if min(map(len, rows), default=0) < MIN_ROW_VECTOR_LENGTH:
        return None
    return "\n".join(
        separator.join(map(str, column)) for column in zip_longest(*rows, fillvalue="")
    )


def _find_line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def _find_line_start(text: str, lines_above: int) -> int:
    position = 0
    while lines_above and position < len(text):
        position, lines_above = _find_line_end(text, position) + 1, lines_above - 1
    return position


def _iter_batches(text: str, start: int) -> Iterator[str]:
    """Yield batches of complete lines from `start`, never splitting a multi-line quoted cell."""
    while start < len(text):
        stop = _find_line_end(text, start + BATCH_CHARACTERS)
        is_in_quotes = text.find('"', start, stop) >= 0 and text.count('"', start, stop) % 2
        while is_in_quotes and (quote := text.find('"', stop)) >= 0:
            stop = _find_line_end(text, quote)
            is_in_quotes = (1 + text.count('"', quote, stop)) % 2
        yield text[start:stop] if stop < len(text) else text[start:].rstrip()
        start = stop + 1


def _probe_decimal_mark(text: str, start: int, separator: str, layout: TableLayout) -> str | None:
    """Infer the decimal mark from lines throughout `text`, which may begin with only zeros."""
    offsets = range(start, len(text), max(PROBE_CHARACTERS, len(text) // PROBE_COUNT))
    starts = {text.rfind("\n", 0, offset) + 1 for offset in offsets}
    probes = (
        text[first : _find_line_end(text, first + PROBE_CHARACTERS)].split("\n") for first in starts
    )
    rows = [row for lines in probes for row in _split_leniently(lines, separator)]
    columns = get_columns(rows, layout.value_columns)
    if separator == "," and not any("," in str(cell) for cell in chain(*columns)):
        return "point"
    return infer_decimal_mark(columns)


def _detect_separator(path: Path, head: Sequence[str], options: ReadOptions) -> str:
    """The separator that puts the most digits of the `head` lines into valid numbers."""
    votes: Counter[str] = Counter()
    for line in [line[:VOTING_CHARACTERS] for line in head if line.strip()][-VOTING_LINES:]:
        digits = {s: _count_parsed_digits(line, s) for s in SEPARATORS if s in line or s == " "}
        line_separator = max(digits, key=digits.__getitem__)
        votes[line_separator] += digits[line_separator]
    best = max(SEPARATORS, key=votes.__getitem__)
    return (_resolve_comma_ambiguity(path, head, options) or best) if best in ", " else best


def _count_parsed_digits(line: str, separator: str) -> int:
    """The digits of `line` that are in numbers or timestamps if it is split at `separator`."""
    digit_count = 0
    for cell in chain.from_iterable(row.cells for row in _split_leniently([line], separator)):
        cell_type = classify_cell(cell)
        # A space in a number more probably separates columns than thousands.
        is_number = cell_type is CellType.NUMBER and not re.search(r"\d \d{3}", str(cell))
        if is_number or cell_type is CellType.TIMESTAMP:
            digit_count += sum(map(str.isdigit, str(cell)))
    return digit_count


def _resolve_comma_ambiguity(path: Path, head: Sequence[str], options: ReadOptions) -> str | None:
    """The separator if lines are like ``12,34`` (one number or two), else None."""
    lines = list(filter(None, map(str.strip, head)))
    if not any(map(_ONE_OR_TWO_NUMBERS.fullmatch, lines)):
        return None
    preamble = list(takewhile(lambda line: not _ONE_OR_TWO_NUMBERS.fullmatch(line), lines))
    body = [line for line in lines[len(preamble) :] if re.match(r"[-+.,\d]", line)]
    pairs = [line for line in body if "," in line]
    if not pairs or not all(map(_ONE_OR_TWO_NUMBERS.fullmatch, body)):
        return None
    if options.decimal:
        return " " if options.decimal == "comma" else ","
    header = preamble[-1] if preamble else ""
    digits = [len(line.partition(",")[2]) for line in pairs]
    if any(_DECIMAL_COMMA_EVIDENCE.search(line) for line in pairs):
        return " "
    if "," in header or sum(count > 1 for count in digits) >= MIN_DECISIVE_PAIRS:
        return ","
    if _ONE_NAME.fullmatch(header) and set(digits) != {len("000")}:
        return " "
    raise DataError(
        f"{path}: a line like {pairs[0][:40]!r} may hold one number or two;"
        " give --decimal comma for one, or --decimal point for two"
    )


def _iter_rows(
    lines: Sequence[str], separator: str, first: int, strict: bool = False
) -> Iterator[Row]:
    if separator == " ":
        lines = [_SPACE_IN_CELL.sub("", line.replace("\t", " ")) for line in lines]
    stripped = (line.strip(" ") + "\n" for line in lines)
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first
    for row in reader:
        # A lone "" is how a table of one column marks an empty cell, as against an empty line.
        yield Row(line, ["nan"] if row == [""] else [*row])
        line = first + reader.line_num


def _split_strictly(path: Path, lines: Sequence[str], separator: str, first: int) -> list[Row]:
    """Split `lines`, refusing an unclosed quote, which would merge the following lines."""
    rows = []
    try:
        for row in _iter_rows(lines, separator, first, strict=True):
            rows.append(row)
    except csv.Error as error:
        line = rows[-1].line + 1 if rows else first
        raise DataError(f"{path}, line {line} cannot be split: {error}; check its quotes") from None
    return rows


def _split_leniently(lines: Sequence[str], separator: str, first: int = 1) -> list[Row]:
    """Split `lines` into rows, up to the first CSV syntax error."""
    rows: list[Row] = []
    with suppress(csv.Error):
        for row in _iter_rows(lines, separator, first):
            rows.append(row)
    return rows
