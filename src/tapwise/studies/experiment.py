"""Splits a study into jobs, runs them on threads or an executor, and merges their sums.

The split of the trials depends only on the scenario and the trial count, and sums are merged in
order, so the result is bit-identical for any workers or executor.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import tee
from threading import Event
from typing import Any, NamedTuple

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.algorithms.base import require_algorithm
from tapwise.errors import ParameterError
from tapwise.filter import Filter
from tapwise.scenarios import Scenario
from tapwise.studies.batches import AlgorithmGroup, TrialSums, get_batch_size
from tapwise.studies.results import Curve
from tapwise.studies.runners import CancellationCheck
from tapwise.validation import require_integer, require_type

type ProgressCallback = Callable[[float], None]

MIN_JOB_COUNT = 32  # for load balancing
MAX_JOB_SAMPLES = 1 << 22  # trials times samples in one job
MAX_GROUP_POINTS = 1 << 19  # in one job: algorithms times samples, or times taps squared (RLS)
MAX_WORKER_SAMPLES = 1 << 24  # default workers times samples: each holds whole trials
QUEUED_PER_WORKER = 2
MAX_WORKERS = 1 << 14
WORKER_TIMEOUT_S = 20  # for the first worker of a Dask cluster that has none


class _Job(NamedTuple):
    """A group of algorithms that share the random draws of a range of trials."""

    first_row: int  # the index of the group's first algorithm in the study
    group: AlgorithmGroup
    trials: range


@dataclass(frozen=True)
class Experiment:
    """A set of random trials, and the workers that run algorithms on them."""

    scenario: Scenario
    trials: int
    seed: int
    workers: int | None = None
    executor: Executor | None = None

    def __post_init__(self) -> None:
        require_type(Scenario, "tw.Scenario(...)", scenario=self.scenario)
        require_integer(1, limits.MAX_STUDY_TRIALS, trials=self.trials)
        require_integer(0, seed=self.seed)
        if self.workers is not None:
            require_integer(1, MAX_WORKERS, workers=self.workers)
        executor: object = self.executor
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise ParameterError(
                "executor must be an instance of concurrent.futures.Executor or a Dask client, "
                f"not {executor!r:.60}"
            )

    def run(
        self, algorithms: Sequence[Algorithm], progress: ProgressCallback | None = None
    ) -> list[Curve]:
        """Compute each algorithm's learning curve; ``progress`` gets the completed fraction."""
        self._validate_algorithms(algorithms)
        sums = self._accumulate_on_workers(algorithms, progress)
        return [sums.build_curve(row, each, self.trials) for row, each in enumerate(algorithms)]

    def _accumulate_on_workers(
        self, algorithms: Sequence[Algorithm], progress: ProgressCallback | None
    ) -> TrialSums:
        max_workers = math.ceil(MAX_WORKER_SAMPLES / self.scenario.samples)
        workers = self.workers or min(count_workers(self.executor), max_workers)
        jobs, queued_jobs = tee(self._split_jobs(algorithms, workers))
        calls = (partial(job.group.run_trials, job.trials) for job in queued_jobs)
        total, completed = TrialSums.create_empty(len(algorithms), self.scenario.samples), 0
        with closing(iter_results(calls, workers, self.executor)) as results:
            for job, sums in zip(jobs, results, strict=True):
                total.add(sums, job.first_row)
                completed += len(sums.moments) * len(job.trials)
                if progress:
                    progress(completed / (len(algorithms) * self.trials))
        return total

    def _validate_algorithms(self, algorithms: Sequence[Algorithm]) -> None:
        require_integer(
            1, limits.MAX_STUDY_ALGORITHMS, **{"the number of algorithms": len(algorithms)}
        )
        if len(algorithms) * self.scenario.samples > limits.MAX_STUDY_POINTS:
            raise ParameterError(
                f"{len(algorithms)} curves of {self.scenario.samples} samples are more than the "
                f"{limits.MAX_STUDY_POINTS} points that a study holds; run fewer at a time"
            )
        for algorithm in algorithms:
            validate_algorithm(algorithm, self.scenario)

    def _split_jobs(self, algorithms: Sequence[Algorithm], workers: int) -> Iterator[_Job]:
        """Yield jobs that cover every algorithm and trial, at least one per worker if possible."""
        batch_size, samples = get_batch_size(self.scenario), self.scenario.samples
        trials_per_job = batch_size * max(
            1, min(self.trials // MIN_JOB_COUNT, MAX_JOB_SAMPLES // samples) // batch_size
        )
        starts = range(0, self.trials, trials_per_job)
        group_count = math.ceil(workers / len(starts))  # few trials still give each worker a job
        max_group_size = max(1, MAX_GROUP_POINTS // max(samples, self.scenario.taps**2))
        group_size = min(math.ceil(len(algorithms) / group_count), max_group_size)
        for first in range(0, len(algorithms), group_size):
            group = AlgorithmGroup(algorithms[first : first + group_size], self.scenario, self.seed)
            for start in starts:
                yield _Job(first, group, range(start, min(start + trials_per_job, self.trials)))


def validate_algorithm(algorithm: Algorithm, scenario: Scenario) -> None:
    """Raise, before any trial runs, the error that a `Filter` would raise for ``algorithm``."""
    require_algorithm(algorithm)
    if algorithm.needs_complex and scenario.dtype.kind != "c":
        raise ParameterError(
            "a widely linear algorithm needs a complex scenario; "
            "set the input's noncircularity, which is 0 for a circular signal"
        )
    Filter(algorithm, scenario.taps, dtype=scenario.dtype)


def ignore_cancellation() -> None:
    """The cancellation check of a job that is remote, or that Ctrl-C interrupts directly."""


def count_workers(executor: Any) -> int:
    """Return how many jobs ``executor`` runs at once, or else the CPUs of this process."""
    if hasattr(executor, "nthreads"):  # a Dask client
        with _translate_executor_errors(executor):
            size = sum(executor.nthreads().values())
    else:
        size = getattr(executor, "_max_workers", None)  # the standard pools have no public size
    return size or os.process_cpu_count() or 1


def iter_results[Result](
    jobs: Iterable[Callable[[CancellationCheck], Result]], workers: int, executor: Any
) -> Generator[Result]:
    """Run ``jobs`` concurrently and yield their results in submission order."""
    if executor is not None:
        yield from _run_on_executor(jobs, workers, executor)
    elif workers == 1:
        yield from (job(ignore_cancellation) for job in jobs)
    else:
        yield from _run_on_threads(jobs, workers)


def _run_on_executor[Result](
    jobs: Iterable[Callable[[CancellationCheck], Result]], workers: int, executor: Any
) -> Generator[Result]:
    """Run ``jobs`` on the user's ``executor``. A job's own exception is raised unchanged."""
    calls = (partial(_capture_exception, job) for job in jobs)
    with _translate_executor_errors(executor):
        if hasattr(executor, "get_executor"):  # a Dask client
            if not executor.nthreads():
                executor.submit(int).result(WORKER_TIMEOUT_S)  # an adaptive cluster scales up
            executor = executor.get_executor(pure=False)
        with closing(_submit_in_order(calls, workers, executor)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    break
                yield outcome
            else:
                return
    raise outcome


def _capture_exception[Result](job: Callable[[CancellationCheck], Result]) -> Result | Exception:
    try:
        return job(ignore_cancellation)
    except Exception as error:
        return error


@contextmanager
def _translate_executor_errors(executor: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ParameterError(
            f"the {type(executor).__name__} cannot run the study ({type(error).__name__}: "
            f"{reason:.200}); it must be open and have worker threads or processes that can import "
            "tapwise and unpickle the algorithms and the scenario. Omit executor to use threads"
        ) from error


def _run_on_threads[Result](
    jobs: Iterable[Callable[[CancellationCheck], Result]], workers: int
) -> Generator[Result]:
    """Run ``jobs`` on a thread pool; closing the generator cancels the running ones."""
    cancelled = Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    with ThreadPoolExecutor(workers) as pool:
        try:
            yield from _submit_in_order(
                (partial(job, check_cancelled) for job in jobs), workers, pool
            )
        finally:
            cancelled.set()


def _submit_in_order[Result](
    calls: Iterable[Callable[[], Result]], workers: int, executor: Executor
) -> Generator[Result]:
    """Yield the results of ``calls`` in order, with a bounded number of pending futures."""
    pending: deque[Future[Result]] = deque()
    try:
        for call in calls:
            pending.append(executor.submit(call))
            if len(pending) > QUEUED_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
