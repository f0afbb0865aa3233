"""One job of a study: draws each batch of trials once and accumulates each algorithm's errors."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm, Term
from tapwise.engines.lanes import LANE_COUNT, LaneLoop
from tapwise.ops import Array, abs2, ratio
from tapwise.scenarios import Scenario, TrialBlock
from tapwise.studies.results import MEASURES, SERIES_NAMES, Curve
from tapwise.studies.runners import (
    MAX_LANE_TAPS,
    BatchState,
    CancellationCheck,
    LaneRunner,
    Runner,
    SequentialRunner,
    compile_lane_loop,
)

MAX_BATCH_SAMPLES = 1 << 23  # trials times samples that are drawn at once
MALLOC_THRESHOLD_BYTES = 30 << 20
DIVERGENCE_RATIO = 1e4  # of squared deviation to system energy (or to noise over input power)


@dataclass
class TrialSums:
    """Per-sample sums over the stable trials, with one row for each algorithm."""

    moments: Array  # (rows, 2, measures, samples): of each measure, and of its square
    trial_counts: Array  # (rows,)
    mixing: dict[int, Array] = field(default_factory=dict)  # for the rows that have one

    @classmethod
    def create_empty(cls, row_count: int, samples: int) -> TrialSums:
        return cls(np.zeros((row_count, 2, len(MEASURES), samples)), np.zeros(row_count, int))

    def add(self, other: TrialSums, first_row: int = 0) -> None:
        """Add the rows of ``other`` to those from ``first_row``."""
        rows = slice(first_row, first_row + len(other.moments))
        self.moments[rows] += other.moments
        self.trial_counts[rows] += other.trial_counts
        for row, mixing in other.mixing.items():
            self.mixing[first_row + row] = self.mixing.get(first_row + row, 0) + mixing

    def build_curve(self, row: int, algorithm: Algorithm, trials: int) -> Curve:
        """Convert the sums of ``row``, in place, to means and standard errors."""
        count, (means, stderrs) = int(self.trial_counts[row]), self.moments[row]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            self.moments[row] /= count
            variances = np.maximum(stderrs - means**2, 0)
            stderrs[:] = np.sqrt(variances / (count - 1)) if count > 1 else np.nan
        if not count:
            means[:] = np.inf
        mixing = self.mixing[row] / count if row in self.mixing else None
        series: dict[str, Any] = dict(zip(SERIES_NAMES, [*means, *stderrs, mixing], strict=True))
        return Curve(algorithm, trials, trials - count, **series)


def get_batch_size(scenario: Scenario) -> int:
    """Return the number of trials drawn together.

    It determines the random numbers of a seed, so it depends on the scenario only.
    """
    max_trials = max(1, MAX_BATCH_SAMPLES // scenario.samples)
    return min(LANE_COUNT, max_trials) if scenario.taps <= MAX_LANE_TAPS else 1


class AlgorithmGroup:
    """Algorithms that run on the same draws of ``scenario``. Threads may share one group."""

    def __init__(self, algorithms: Sequence[Algorithm], scenario: Scenario, seed: int) -> None:
        self._algorithms, self._scenario, self._seed = algorithms, scenario, seed
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # Compiled code cannot be pickled.
        return AlgorithmGroup, (self._algorithms, self._scenario, self._seed)

    def run_trials(self, trials: range, check_cancelled: CancellationCheck) -> TrialSums:
        """Sum each algorithm's errors over ``trials``, which starts at a batch boundary."""
        size = get_batch_size(self._scenario)
        batch_sums = (
            self._run_batch(start // size, min(size, trials.stop - start), check_cancelled)
            for start in trials[::size]
        )
        total = next(batch_sums)
        for sums in batch_sums:
            total.add(sums)
        return total

    def _run_batch(self, index: int, trials: int, check_cancelled: CancellationCheck) -> TrialSums:
        """Sum each algorithm's errors over the trials of batch ``index`` that do not diverge."""
        row_count = len(self._algorithms)
        moments = np.empty((row_count, 2, len(MEASURES), self._scenario.samples))
        state = BatchState(np.zeros((row_count, LANE_COUNT)), np.zeros(LANE_COUNT), moments, {})
        state.stable_lanes[:, :trials] = 1
        self._run_blocks(index, trials, state, check_cancelled)
        trial_counts = np.count_nonzero(state.stable_lanes, axis=1)
        if trial_counts.min() < trials:
            # A trial contaminates the sums before it reaches its bound. Rerunning the batch
            # without it avoids storing each trial's curves.
            state.stable_lanes[trial_counts == trials] = 0
            self._run_blocks(index, trials, state, check_cancelled)
            moments[trial_counts == 0] = 0
        mixing = {row: sums for row, sums in state.mixing.items() if trial_counts[row]}
        return TrialSums(moments, trial_counts, mixing)

    def _run_blocks(
        self, index: int, trials: int, state: BatchState, check_cancelled: CancellationCheck
    ) -> None:
        if not hasattr(self._thread_state, "runners"):
            self._thread_state.runners = self._create_runners()
        for runner in self._thread_state.runners:
            runner.reset(trials)
        blocks, bounds = (
            self._scenario.draw_blocks(self._seed, index, trials),
            state.bounds[:trials],
        )
        while state.stable_lanes.any() and (block := next(blocks, None)):
            np.maximum(bounds, self._compute_divergence_bounds(block), out=bounds)
            for runner in self._thread_state.runners:
                runner.run_block(block, state, check_cancelled)

    def _create_runners(self) -> list[Runner]:
        # Freeing a large block raises glibc's trim threshold, which avoids page faults per batch.
        np.empty(MALLOC_THRESHOLD_BYTES, np.uint8)
        runners: list[Runner] = []
        loops_by_basis: dict[tuple[Term, ...], dict[int, LaneLoop]] = defaultdict(dict)
        for row, (algorithm, loop) in enumerate(zip(self._algorithms, self._loops, strict=True)):
            if loop is None:
                runners.append(SequentialRunner(row, algorithm, self._scenario))
            else:
                loops_by_basis[algorithm.basis][row] = loop
        samples = self._scenario.samples
        return runners + [
            LaneRunner(loops, basis, samples) for basis, loops in loops_by_basis.items()
        ]

    @cached_property
    def _loops(self) -> list[LaneLoop | None]:
        return [compile_lane_loop(algorithm, self._scenario) for algorithm in self._algorithms]

    def _compute_divergence_bounds(self, block: TrialBlock) -> Array:
        """Return each trial's scale-invariant divergence threshold on the squared deviation."""
        energy = abs2(block.response[..., -1]).sum(axis=(1, 2))
        noise = block.noise.view(float)
        noise_power = np.einsum("tn,tn->t", noise, noise) / block.noise.shape[1]
        # A stable normalised filter deviates by this ratio while its input is quietest.
        noise_ratio = ratio(noise_power, self._scenario.input.min_power)
        return DIVERGENCE_RATIO * np.maximum(energy, noise_ratio)
