"""Each command's time on the first run, which compiles, and on later runs."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import oaconvolve

from benchmarks.harness import Table

RATE, SECONDS = 16_000, 10
STUDY = Path(__file__).parents[1] / "examples/studies/impulsive-noise.toml"
COMMANDS = [
    ["--help"],
    ["algorithms"],
    ["demo"],
    ["identify", "x.wav", "d.wav"],
    ["identify", "x.wav", "d.wav", "--out", "fit"],
    ["cancel", "x.wav", "d.wav", "--out", "clean.wav"],
    ["echo", "x.wav", "d.wav", "--out", "clean.wav"],
    ["simulate", str(STUDY)],
    ["reproduce"],
]


def time_command(arguments, cache):
    rng = np.random.default_rng(0)
    x, noise = 0.1 * rng.standard_normal((2, RATE * SECONDS))
    path = np.r_[np.zeros(200), 0.1 * rng.standard_normal(300) * 0.98 ** np.arange(300)]
    with TemporaryDirectory() as directory:
        soundfile.write(Path(directory, "x.wav"), x, RATE)
        soundfile.write(
            Path(directory, "d.wav"), oaconvolve(x, path)[: len(x)] + 0.01 * noise, RATE
        )
        command, start = [sys.executable, "-m", "tapwise", *arguments], time.perf_counter()
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def run():
    rows = []
    for arguments in COMMANDS:
        with TemporaryDirectory() as cache:
            first, *later = (time_command(arguments, cache) for _ in range(3))
        rows.append([" ".join(arguments).replace(str(STUDY), STUDY.name), first, min(later)])
    note = f"Seconds. The recordings last {SECONDS} s at {RATE} Hz."
    yield Table("Commands", ["tapwise", "first run", "later"], rows, note)
