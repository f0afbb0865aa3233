"""What the benchmarks share: fair timing, and the table that each one yields."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

RECORDINGS = Path(__file__).parents[2] / "shared" / "data"

_SECONDS_PER_JOB = 0.75  # long enough to include an idle interval of a shared machine


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


def fastest(*jobs: Callable[[], object]) -> list[float]:
    """Each job's best time in seconds. They are interleaved, so that all see the same load."""
    for job in jobs:
        job()  # compiles, and warms the caches
    best, rounds = [math.inf] * len(jobs), 0
    deadline = time.perf_counter() + _SECONDS_PER_JOB * len(jobs)
    while rounds < 3 or time.perf_counter() < deadline:
        for index, job in enumerate(jobs):
            start = time.perf_counter()
            job()
            best[index] = min(best[index], time.perf_counter() - start)
        rounds += 1
    return best
