"""Speed of the table reader, and peak memory of the commands on long recordings."""

import os
import subprocess
import sys
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import oaconvolve

from benchmarks.harness import Table, fastest
from tapwise.io.signals import read_pair

# The name, row count, number format and byte replacements of each table.
TABLES = (
    ("commas", 50_000, "%.6f", ()),
    ("commas", 500_000, "%.6f", ()),
    ("commas", 5_000_000, "%.6f", ()),
    ("commas, 19 digits", 500_000, "%.18e", ()),
    ("Windows line endings", 500_000, "%.6f", ((b"\n", b"\r\n"),)),
    ("semicolons, decimal commas", 500_000, "%.6f", ((b",", b";"), (b".", b","))),
    ("with a column of text", 500_000, "%.6f", ((b"\n", b",ok\n"),)),
)
RATE = 48_000
MINUTES = int(os.environ.get("MINUTES", "2"))  # of the long recording

# A child's peak starts at its parent's, so a small intermediate process runs it.
_MEASURE_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run() -> Iterator[Table]:
    with TemporaryDirectory() as directory:
        yield measure_read_speed(Path(directory))
        yield measure_peak_memory(Path(directory))


def measure_read_speed(directory: Path) -> Table:
    """Time and peak memory of `read_pair`, beside `numpy.loadtxt` on the same numbers."""
    rows = []
    for name, row_count, number_format, replacements in TABLES:
        signals = np.random.default_rng(0).standard_normal((row_count, 2))
        numbers = np.c_[np.arange(row_count) / RATE, signals]
        np.savetxt(plain := directory / "plain.csv", numbers, number_format, ",")
        content = plain.read_bytes()
        for old, new in replacements:
            content = content.replace(old, new)
        (path := directory / "dialect.csv").write_bytes(content)
        load_plain = partial(np.loadtxt, plain, delimiter=",")
        assert np.array_equal(read_pair(path)[1][..., :], load_plain()[:, 2])
        seconds, numpy_seconds = fastest(partial(read_pair, path), load_plain)
        tracemalloc.start()
        read_pair(path)
        peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        rows.append(
            (name, row_count, seconds, numpy_seconds, numpy_seconds / seconds, peak_megabytes)
        )
    columns = ("Dialect", "Rows", "tapwise, s", "numpy.loadtxt, s", "Speed-up", "Peak MB")
    note = "numpy.loadtxt reads plain commas in every row. The parser is already compiled."
    return Table("Reading a table of a time column and two signals", columns, rows, note)


def measure_peak_memory(directory: Path) -> Table:
    files = [directory / "x.wav", directory / "d.wav"]
    _write_recordings(*files)
    out = ["--out", directory / "out.wav", "--force"]
    commands = {"echo": out, "cancel": [*out, "--taps", "1024"], "identify": ["--taps", "1024"]}
    rows = [
        (name, _measure_peak_megabytes([name, *files, *options]))
        for name, options in commands.items()
    ]
    note = "Set MINUTES=60 for an hour. A first run, which compiles, needs more."
    return Table(f"Peak memory on {MINUTES} minutes at 48 kHz", ("Command", "MB"), rows, note)


def _write_recordings(x_path: Path, d_path: Path) -> None:
    """Noise through a decaying response, written a second at a time."""
    rng = np.random.default_rng(0)
    response = np.r_[np.zeros(200), 0.1 * rng.standard_normal(600) * 0.99 ** np.arange(600)]
    history = np.zeros(len(response) - 1)
    with (
        soundfile.SoundFile(x_path, "w", RATE, 1) as x_file,
        soundfile.SoundFile(d_path, "w", RATE, 1) as d_file,
    ):
        for _ in range(60 * MINUTES):
            x = 0.1 * rng.standard_normal(RATE)
            echo = oaconvolve(np.r_[history, x], response, "valid")
            x_file.write(x)
            d_file.write(echo + 1e-3 * rng.standard_normal(RATE))
            history = x[-len(history) :]


def _measure_peak_megabytes(arguments: list[object]) -> float:
    command = [sys.executable, "-c", _MEASURE_SCRIPT, sys.executable, "-m", "tapwise"]
    peak = subprocess.check_output([*command, *map(str, arguments)])
    return int(peak) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
