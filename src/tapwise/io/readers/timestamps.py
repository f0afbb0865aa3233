"""Parse dates and times of day, choosing one order of day, month and year for a whole column."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from dateutil import parser

from tapwise.io.time_axis import SECONDS_PER_UNIT

_MONTH_NAMES = (  # English, German, French and Spanish
    "jan january januar janv janvier ene enero",
    "feb february februar févr février febrero",
    "mar march mär mrz märz mars marzo",
    "apr april avr avril abr abril",
    "may mai mayo",
    "jun june juni juin junio",
    "jul july juli juil juillet julio",
    "aug august août ago agosto",
    "sep sept september septembre septiembre",
    "oct october okt oktober octobre octubre",
    "nov november novembre noviembre",
    "dec december dez dezember déc décembre dic diciembre",
)
_MONTH = "|".join(" ".join(_MONTH_NAMES).split())
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_FIELD = r"\d{1,4}(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"{_WEEKDAY}(?:\d{{1,4}}([-/.]|\. )\d\d?\1\d{{1,4}}\.?|\d{{4}}年\d\d?月\d\d?日"
    rf"|(?:{_FIELD}[-/. ]*)?(?:{_MONTH})(?:[-/., ]*{_FIELD}){{1,2}})"
    r"|(?:19|20)\d\d(?:-\d\d|\d{4}(?:[T_]\d{6}(?:\.\d+)?Z?)?)",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(
    r"(?:^|,? +(?:at +)?|(?<=\d)[T_-])(\d{1,6}):(\d\d?)(?::(\d\d?))?(?:[.,:](\d+))?"
    r"(?: ?([AaPp])\.?[Mm]\.?)?(?: ?(?:Z|UTC|[A-Z]{1,3}T)\b)?(?: ?([-+]\d\d)(?::?(\d\d))?\b)?"
)
_DURATION = re.compile(r"([-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d\d?)?) ?([mµμunp]?s|sec|min|h)")
_ELAPSED_DAYS = re.compile(r"(\d{1,5}) days?")  # how pandas writes a duration
_AMBIGUOUS_DATE = re.compile(r"(?<!\d)(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d?)(?!\d)")
_ORDERS = {"day": (True, False), "month": (False, False), "year": (False, True)}
MAX_TIMESTAMP_LENGTH = 80  # characters
_NAIVE_EPOCH, _AWARE_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


def is_timestamp(text: str) -> bool:
    """Whether `text` has the form of a date, a time of day, both, or a duration like 5 ms."""
    if len(text) > MAX_TIMESTAMP_LENGTH:
        return False
    date, seconds = _split_timestamp(text)
    return bool(_DATE.fullmatch(date)) if date else seconds is not None


def parse_timestamps(texts: Sequence[str]) -> tuple[NDArray[np.float64], str]:
    """Convert `texts` to POSIX seconds, or to seconds since midnight if they have no date.

    An invalid cell gives NaN. For dates like 01/02/03, the order of fields is the one with the
    fewest invalid dates and then the fewest uneven steps. The second result is a note if several
    orders qualify, and otherwise empty.
    """
    with suppress(ValueError):  # ISO 8601 is the common case, and much faster
        parsed = map(datetime.fromisoformat, texts)
        return np.array([_to_posix(timestamp) for timestamp in parsed]), ""
    date_indices: dict[str, int] = {}
    indices, times = np.empty(len(texts), int), np.empty(len(texts))
    for row, text in enumerate(texts):
        date, seconds = _split_timestamp(text)
        indices[row] = date_indices.setdefault(date, len(date_indices))
        times[row] = seconds if seconds is not None else 0 if date else math.nan
    orders = ["month"]
    example = next(filter(_AMBIGUOUS_DATE.search, date_indices), "")
    if example:
        orders = ["month", "day", "year"] if "/" in example else ["day", "month", "year"]
    readings = {
        order: np.array([_parse_date(date, order) for date in date_indices])[indices] + times
        for order in orders
    }
    scores = {order: _score_reading(seconds) for order, seconds in readings.items()}
    best = min(orders, key=scores.__getitem__)
    is_ambiguous = any(
        scores[o][:2] == scores[best][:2] and scores[o] != scores[best] for o in orders
    )
    note = f"dates like {example!r} are ambiguous, and were read with the {best} first"
    return readings[best], note if is_ambiguous else ""


def _split_timestamp(text: str) -> tuple[str, float | None]:
    """The date part of `text`, and its time of day in UTC seconds, or None if it has none."""
    text = " ".join(text.split())
    if ":" in text:
        text = text.strip("'[]")  # as PhysioNet writes times
    if not (match := _TIME_OF_DAY.search(text)):
        if duration := _DURATION.fullmatch(text):
            return "", float(duration[1].replace(",", ".")) * SECONDS_PER_UNIT[duration[2]]
        return text, None
    hour, minute, second, fraction, meridiem, zone_hour, zone_minute = match.groups()
    if fraction and not second:  # minutes and seconds, as spreadsheets show them
        hour, minute, second = "0", hour, minute
    hours = int(hour) % 12 + 12 * (meridiem in "Pp") if meridiem else int(hour)
    seconds = 3600 * hours + 60 * int(minute) + float(f"{second or 0}.{fraction or 0}")
    if zone_hour:
        seconds -= 3600 * int(zone_hour) + 60 * int(zone_hour[0] + (zone_minute or "0"))
    date = (text[: match.start()] + text[match.end() :]).strip()
    if days := _ELAPSED_DAYS.fullmatch(date):
        return "", seconds + int(days[1]) * SECONDS_PER_UNIT["days"]
    return date, seconds


def _parse_date(text: str, order: str) -> float:
    """POSIX seconds of the date `text`, whose first field is `order` if ambiguous; else NaN."""
    if not text:
        return 0.0
    if not _DATE.fullmatch(text):
        return math.nan
    fields = _AMBIGUOUS_DATE.search(text)
    day_first, year_first = _ORDERS[order if fields else "month"]
    try:
        date = _get_date_parser().parse(
            re.sub("[年月日_]|(?<=\\d)\\. ", " ", text).rstrip("."),
            default=datetime(2000, 1, 1),
            dayfirst=day_first,
            yearfirst=year_first,
        )
    except ValueError, OverflowError:
        return math.nan
    # dateutil falls back on another order if the requested one is invalid.
    if fields and int(fields[1]) != getattr(date, order) % 100:
        return math.nan
    return _to_posix(date)


@cache
def _get_date_parser() -> Any:
    class MultilingualInfo(parser.parserinfo):  # type: ignore[misc]
        MONTHS = [tuple(names.split()) for names in _MONTH_NAMES]  # noqa: RUF012

    return parser.parser(MultilingualInfo())


def _to_posix(timestamp: datetime) -> float:
    epoch = _AWARE_EPOCH if timestamp.tzinfo else _NAIVE_EPOCH
    return (timestamp - epoch).total_seconds()


def _score_reading(seconds: NDArray[np.float64]) -> tuple[int, int, int]:
    """The counts of invalid cells and uneven steps, and the total duration; lower is better."""
    is_valid = np.isfinite(seconds)
    steps = np.diff(seconds[is_valid])
    steps = steps[steps != 0]
    # The lengths of months differ by up to 11%.
    is_uneven = ~np.isclose(steps, np.median(steps) if len(steps) else 0, rtol=0.15, atol=0)
    return int((~is_valid).sum()), int(is_uneven.sum()), round(np.abs(steps).sum())
