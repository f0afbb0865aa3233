"""Find the sample rate and start time in the metadata that instruments write around a table."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import compress, takewhile

from tapwise.io.channels import TimeAxis
from tapwise.io.readers.table_layout import Row, parse_number
from tapwise.io.readers.timestamps import parse_timestamps
from tapwise.io.sample_clock import round_to_tolerance
from tapwise.io.time_axis import SECONDS_PER_UNIT

# Keys are compared in lowercase, without spaces, punctuation or a unit in brackets.
_RATE_KEY = re.compile(r"(sampl(e|ing)|scan)(rate|freq(uency)?)(hz)?|fs|srate|abtastrate")
_PERIOD_KEY = re.compile(
    r"(sampl(e|ing)|time)(interval|period|step|increment)|increment|[xt]inc(rement)?|delta[xt]"
    r"|xdelta|dt|hresolution"
)
_START_KEY = re.compile(r"start|[xt]0|xorg|xorigin|xstart")
_UNIT_KEY = re.compile(r"xunits?|horizontalunits?|xdimension|hunit")
_NAME_KEY = re.compile(r"source|trace ?name", re.IGNORECASE)
_QUANTITY = re.compile(r"(?:CH\d: ?)?([-+]?[\d.,]*\d\.?(?:[eE][-+]?\d+)?) ?(\S*)")
_RATE_UNIT = re.compile(r"([kKMG]?)(?i:hz|sps|sa?/s|samples/s(?:ec(?:ond)?)?|samples)?")
_PREFIX_SCALES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}


def read_stated_axis(rows: Sequence[Row], mark: str | None) -> TimeAxis:
    """The sample rate and start time that the metadata in `rows` states. `mark` is decimal."""
    rate = start = None
    for key, unit, text in _iter_key_values(rows):
        if _UNIT_KEY.fullmatch(key) and text.lower() in ("hz", "hertz", "frequency"):
            return TimeAxis()  # a spectrum, whose increment is not a time
        if not (quantity := _QUANTITY.fullmatch(text)):
            continue
        number, unit = parse_number(quantity[1], None).real, quantity[2] or unit
        if math.isnan(number):
            number = parse_number(quantity[1], mark).real
        seconds = SECONDS_PER_UNIT.get(unit.lower() or "s", 0) * number
        if _RATE_KEY.fullmatch(key) and (prefix := _RATE_UNIT.fullmatch(unit)):
            rate = rate or number * _PREFIX_SCALES[prefix[1]]
        elif _PERIOD_KEY.fullmatch(key) and 1e-15 < seconds < 1e12:
            rate = rate or round_to_tolerance(1 / seconds, 5e-7)  # periods have seven digits
        elif _START_KEY.fullmatch(key) and abs(seconds) < 1e12:
            start = seconds
    if not rate or not 1e-12 < rate < 1e15:
        return TimeAxis()
    return TimeAxis(rate=rate, run_times=() if start is None else (start,))


def read_stated_names(rows: Sequence[Row]) -> list[str]:
    """The channel names that follow a key such as ``Source`` in the metadata `rows`."""
    names: list[str] = []
    for row in rows:
        cells = [str(cell).strip() for cell in row.cells]
        for column, cell in enumerate(cells):
            if _NAME_KEY.fullmatch(cell):
                following = cells[column + 1 :]
                names += takewhile(lambda name: name and not _NAME_KEY.fullmatch(name), following)
    return names


def read_segment_time(rows: Sequence[Row]) -> float:
    """Seconds at the first sample of a LabVIEW segment: its ``Time`` plus ``X0``; else NaN."""
    values = {key: text for key, _, text in _iter_key_values(rows)}
    offset = parse_number(values.get("x0", ""), None).real
    times = [str(row.cells[1]) for row in rows if row.cells[0] == "Time" and len(row.cells) > 1]
    return offset + (parse_timestamps(times[-1:])[0][0] if times else 0.0)


def _iter_key_values(rows: Sequence[Row]) -> Iterator[tuple[str, str, str]]:
    """Yield (key, unit, value) for ``key = value``, or a key with its value beside or below it."""
    table = [[str(cell).strip() for cell in row.cells] for row in rows]
    for cells, below in zip(table, [*table[1:], []], strict=False):
        for column, cell in compress(enumerate(cells), cells):
            label, inline_value = re.split(r" *[:=] *| +(?=[-+]?\d)|$", cell, maxsplit=1)
            unit = re.search(r"[(\[](.*)[)\]]", label)
            key = re.sub(r"[(\[].*|[\W_]", "", label).lower()
            if not key[:1].isalpha():
                continue
            beside = next(filter(None, cells[column + 1 : column + 3]), "")
            if inline_value and re.match(r"\d{3}(?!\d)", beside):  # 48,000 split at its comma
                inline_value += f",{beside}"
            values = [inline_value, beside, *below[column : column + 1]]
            value = next(filter(_QUANTITY.fullmatch, values), inline_value or beside)
            if value == beside and not unit and len(cells) > column + 2:
                unit = re.fullmatch(r"([mµun]s|[kMG]Hz)", cells[column + 2])
            yield key, unit[1] if unit else "", value
