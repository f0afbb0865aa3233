"""The time from process start to the first result, with an empty and a filled compile cache."""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from benchmarks.harness import Table

SETUP = (
    "import numpy as np, tapwise as tw; x = 0.1 * np.random.default_rng(0).standard_normal(16000)\n"
)
PROGRAMS = {
    "import Numba": "import numba",
    "nlms": SETUP + "tw.Filter(tw.nlms(), 64).process(x, x)",
    "sparse_bayes": SETUP + "tw.Filter(tw.sparse_bayes(), 64).process(x, x)",
    "cancel_echo": SETUP + "tw.cancel_echo(x, np.roll(x, 30), sample_rate=16000)",
    "tapwise demo": "from tapwise.cli import main; raise SystemExit(main(['demo']))",
}


def time_program(program, directory):
    """Return the wall-clock seconds of ``program``, with its compile cache in ``directory``."""
    environment = os.environ | {"NUMBA_CACHE_DIR": directory}
    start = time.perf_counter()
    command = [sys.executable, "-c", program]
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def time_first_and_second_run(program):
    with TemporaryDirectory() as directory:
        return time_program(program, directory), time_program(program, directory)


def run():
    rows = []
    for name, program in PROGRAMS.items():
        first, second = zip(*(time_first_and_second_run(program) for _ in range(3)), strict=True)
        rows.append([name, min(first), min(second)])
    yield Table("First use", ("program", "empty cache", "filled cache"), rows, "Seconds.")
