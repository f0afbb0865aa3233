"""Dates, gaps, row order, and the alignment of two files by their times."""

from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from tapwise.io.signals import read_pair, read_signal

VALUES = np.random.default_rng(0).standard_normal(1000).round(4)
START = datetime(2023, 12, 30, 22)


@pytest.fixture
def write_series(tmp_path):
    def write(times, values=VALUES, header="time", name="a.csv"):
        rows = (f"{time};{value}\n" for time, value in zip(times, values, strict=False))
        (path := tmp_path / name).write_text(f"{header};v\n" + "".join(rows), "utf-8")
        return path

    return write


@pytest.mark.parametrize("step", [1, -1], ids=["ascending", "descending"])
@pytest.mark.parametrize(
    ("spelling", "period"),
    [
        ("%Y-%m-%dT%H:%M:%S+01:00", 600),
        ("%d.%m.%Y %H:%M", 600),
        ("%d/%m/%y %H:%M:%S", 600),
        ("%m/%d/%Y %I:%M:%S %p", 600),
        ("%Y/%m/%d %H:%M:%S,%f", 0.25),
        ("%d-%b-%Y %H:%M:%S UTC", 600),
        ("%a %b %d %H:%M:%S %Y", 600),
        ("%d.%m.%Y;%H:%M:%S", 600),
        ("%H:%M:%S", 60),
        ("%M:%S.%f", 0.25),
        ("%A, %B %d, %Y", 86400),
        ("%d %b %y", 86400),
        ("%y-%m-%d", 86400),
        ("%Y%m%d", 86400),
        ("%Y年%m月%d日", 86400),
    ],
)
def test_date_spellings_give_the_rate_and_chronological_order(write_series, spelling, period, step):
    times = [f"{START + timedelta(seconds=n * period):{spelling}}" for n in range(200)]
    header = "date;time" if ";" in spelling else "date"
    signal = read_signal(write_series(times[::step], VALUES[:200][::step], header))
    assert (signal.rate, signal.gaps) == (pytest.approx(1 / period), ())
    assert_array_equal(signal, VALUES[:200])


def test_monthly_dates_are_not_taken_for_days(write_series):
    signal = read_signal(write_series(f"01/{n % 12 + 1:02}/{2000 + n // 12}" for n in range(60)))
    assert (1 / signal.rate / 86400, signal.gaps) == (pytest.approx(30.44, abs=0.05), ())


def test_ambiguous_date_order_is_noted(write_series):
    path = write_series(f"{day:02}/03/2024" for day in range(1, 9))
    note = "dates like '01/03/2024' are ambiguous, and were read with the day first"
    assert read_signal(path).notes == (f"{path}: {note}",)


def test_workbook_dates_newest_first_are_reversed(tmp_path):
    book = openpyxl.Workbook()
    for n in reversed(range(60)):
        book.active.append([START + timedelta(hours=n), VALUES[n]])
    book.save(path := tmp_path / "a.xlsx")
    assert read_signal(path).rate == pytest.approx(1 / 3600)
    assert_array_equal(read_signal(path), VALUES[:60])


INDICES = np.arange(1000)
RNG = np.random.default_rng(1)
KEPT = np.sort(RNG.choice(1040, 1000, replace=False))
CLOCKS = {
    "one lost sample": ((INDICES + (INDICES >= 400)) / 100, 100, (400,)),
    "random lost samples": (KEPT / 100, 100, tuple(np.flatnonzero(np.diff(KEPT) > 1) + 1)),
    "restart": (INDICES % 500 / 100, 100, (500,)),
    "segmented capture": (INDICES / 100 + INDICES // 100 * 5, 100, tuple(range(100, 1000, 100))),
    "rounded to one period": ((INDICES / 960).round(3), 960, ()),
    "rounded, with a gap": ((INDICES / 960 + (INDICES >= 400)).round(3), 960, (400,)),
    "repeated": (1.7e9 + (INDICES + 37) // 100, 100, ()),
    "repeated, with a gap": (1.7e9 + INDICES // 50 + 9 * (INDICES >= 400), 50, (400,)),
    "one duplicate": (np.where(INDICES == 300, 299, INDICES) / 100, 100, ()),
    "one late timestamp": ((INDICES + 0.9 * (INDICES == 300)) / 100, 100, ()),
    "jitter": ((INDICES + RNG.uniform(0, 0.9, 1000)) / 100, 100, ()),
    "jitter, with a gap": (
        (INDICES + RNG.uniform(0, 0.9, 1000)) / 100 + (INDICES >= 400),
        100,
        (400,),
    ),
    "unit in each cell": ([f"{4 * n - 8} ms" for n in INDICES], 250, ()),
    "pandas durations": ([f"0 days 00:{n // 60:02}:{n % 60:02}" for n in INDICES], 1, ()),
    "spreadsheet day numbers": (45352.5 + INDICES * 10 / 86400, 0.1, ()),
    "seconds since midnight": (45352.5 + INDICES / 10, 10, ()),
    "POSIX milliseconds": (1_700_000_000_000 + 4 * INDICES, 250, ()),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_gaps_are_distinguished_from_rounding_and_jitter(write_series, clock):
    times, rate, gaps = CLOCKS[clock]
    signal = read_signal(write_series(times))
    assert (signal.rate, signal.gaps, signal.length) == (rate, gaps, 1000)


def test_weekdays_are_irregular_sampling_and_not_gaps(write_series):
    days = np.busday_offset("2024-01-01", np.delete(INDICES, [20, 99, 300, 301]))
    signal = read_signal(write_series(days))
    assert signal.gaps == ()
    assert 1 / signal.rate / 86400 == pytest.approx(1.4, abs=0.02)


@pytest.mark.parametrize("keep_d_whole", [False, True])
@pytest.mark.parametrize(
    ("x_rows", "d_rows"),
    [
        (INDICES, INDICES[50:]),
        (INDICES[50:], INDICES),
        (np.r_[:300, 400:1000], np.r_[20:600, 650:1000]),
    ],
)
def test_two_files_are_aligned_by_time(write_series, x_rows, d_rows, keep_d_whole):
    x_path = write_series(x_rows / 100, VALUES[x_rows], name="x.csv")
    d_path = write_series(10 * d_rows, VALUES[d_rows], "time (ms)", "d.csv")
    x, d = read_pair(x_path, d_path, keep_d_whole=keep_d_whole)
    rows = d_rows if keep_d_whole else np.intersect1d(x_rows, d_rows)
    has_x = np.isin(rows, x_rows)
    assert_array_equal([x, d], [VALUES[rows] * has_x, VALUES[rows]])
    assert_array_equal(x[123:777], (VALUES[rows] * has_x)[123:777])
    assert x.gaps == d.gaps == tuple(np.flatnonzero((np.diff(rows) > 1) | np.diff(has_x)) + 1)


def test_file_without_times_follows_the_gaps_of_the_other(write_series, tmp_path):
    np.save(x_path := tmp_path / "x.npy", VALUES)
    rows = np.r_[:300, 400:1000]
    x, d = read_pair(x_path, write_series(rows / 100, VALUES[rows]))
    assert_array_equal(x, d)


def test_files_with_disjoint_times_start_together(write_series):
    x, d = read_pair(write_series(INDICES / 100), write_series(INDICES / 100 + 60, name="d.csv"))
    assert_array_equal([x, d], [VALUES, VALUES])
    assert "taken as simultaneous" in x.notes[0]


@pytest.mark.parametrize(("name", "values"), [("step", INDICES >= 100), ("T", 80 - INDICES / 100)])
def test_monotonic_signal_is_not_a_time_column(write_series, name, values):
    assert_array_equal(read_signal(write_series(values * 1.0, header=name)), [values, VALUES])


@pytest.mark.parametrize(("rate", "start"), [(1000, 0.5), (800, -1.3), (2000, 9.8), (40000, -0.02)])
def test_times_rounded_to_three_digits_have_no_gap_at_a_power_of_ten(write_series, rate, start):
    signal = read_signal(write_series(f"{start + n / rate:.2E}" for n in range(1000)))
    assert (signal.gaps, signal.rate) == ((), pytest.approx(rate, rel=2e-3))
