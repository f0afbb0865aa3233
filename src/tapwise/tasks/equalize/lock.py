"""The lock detector: a score per symbol whose mean is zero for noise, and a CUSUM test on it."""

from typing import NamedTuple

import numpy as np

from tapwise.jit import Kernel
from tapwise.ops import Array, abs2, conj
from tapwise.tasks.equalize.constellation import Constellation, Slicer, slice_symbol

SEGMENT_LENGTH = 16  # symbols; the resolution of the lock decision
SCORE_DEVIATION = 0.5  # an upper estimate for one symbol of noise, whose score is within ±1

_FALSE_LOSS_EXPONENT = 20.0  # lock is wrongly lost with a probability of about exp(-20)
_MIN_DROPOUT_SYMBOLS = 48  # a shorter burst of errors does not restart the acquisition
_MAX_REPEAT_COUNT = 14  # in a segment; random BPSK reaches it in 0.2% of them
_FALSE_START_EXPONENT = 8.0
_MAX_START_LEVEL = 0.5  # a fit never gives noise half of this score, so that is a faded signal
_REFERENCE_FRACTION = 1 / 3  # of the score at acquisition; a lower mean is a loss of lock


class Segments(NamedTuple):
    """Symbols, and sums over each `SEGMENT_LENGTH` of them, with a row per output."""

    symbols: Array
    scores: Array
    error_energies: Array

    def split(self, index: int) -> tuple[Segments, Segments]:
        """Return the first ``index`` segments, and the rest."""
        symbols, scores, energies = self
        count = index * SEGMENT_LENGTH
        return (
            Segments(symbols[:, :count], scores[:, :index], energies[:, :index]),
            Segments(symbols[:, count:], scores[:, index:], energies[:, index:]),
        )


def score_symbols(
    symbols: Array, constellation: Constellation, is_one_dimensional: bool
) -> Segments:
    """Measure how much nearer ``symbols`` are to the constellation than chance would put them.

    The score is the squared distance to the constellation rotated by half of its symmetry angle,
    minus that to the constellation itself, each relative to the decision radius and at most 1. Its
    mean is exactly zero for any circularly symmetric signal, such as noise or an unlocked carrier.
    A signal that ``is_one_dimensional`` scores 1 at a point and -1 midway between two.
    """
    symbols = np.ascontiguousarray(symbols, np.complex64)
    scores, energies = np.zeros((2, len(symbols), -(-symbols.shape[1] // SEGMENT_LENGTH)))
    rotation = 0j if is_one_dimensional else complex(np.exp(1j * np.pi / constellation.symmetry))
    for rows in zip(symbols, scores, energies, strict=True):
        _accumulate_scores(*rows, constellation.slicer, constellation.half_distance, rotation)
    return Segments(symbols, scores, energies)


def _accumulate_row(
    symbols: Array, scores: Array, energies: Array, slicer: Slicer, radius: float, rotation: complex
) -> None:
    scale, previous = 1 / (radius * radius), slicer.table[0, 0]
    for segment in range(len(scores)):
        score, energy, repeat_count = 0.0, 0.0, 0
        for n in range(segment * SEGMENT_LENGTH, min((segment + 1) * SEGMENT_LENGTH, len(symbols))):
            symbol = symbols[np.uintp(n)]
            decision = slice_symbol(slicer, symbol)
            repeat_count += (decision.real == previous.real) & (decision.imag == previous.imag)
            error, previous = symbol - decision, decision
            energy += abs2(error)
            if rotation.real == 0 and rotation.imag == 0:
                score += 1 - 2 * min(abs(error.real) / radius, 1.0)
            else:
                rotated = symbol * conj(rotation)
                rotated_error = rotated - slice_symbol(slicer, rotated)
                score += min(abs2(rotated_error) * scale, 1.0) - min(abs2(error) * scale, 1.0)
        # When the signal ends, the filter can learn to map a DC offset onto one point.
        if repeat_count >= _MAX_REPEAT_COUNT:
            score = min(score, 0.0)
        is_finite = energy < 1e30
        scores[segment] = score if is_finite else -float(SEGMENT_LENGTH)
        energies[segment] = energy if is_finite else 1e30


_accumulate_scores = Kernel(_accumulate_row, allocates=False)


def count_leading_noise(scores: Array) -> int:
    """Return the number of symbols before the segments' ``scores`` rise to half of their level.

    The level is that of the best of eight intervals, less two standard errors.
    """
    intervals = np.array_split(scores, 8, axis=1)
    margin = 2 * SCORE_DEVIATION * (SEGMENT_LENGTH / intervals[-1].shape[1]) ** 0.5
    levels = np.max([each.mean(axis=1) for each in intervals], axis=0)[:, None] - margin
    levels = np.clip(levels, 0, _MAX_START_LEVEL * SEGMENT_LENGTH)
    sums = np.cumsum(scores - levels / 2, axis=1)
    # Wald's bound: a signal's sum falls this low with a probability of exp(-exponent).
    variance = SEGMENT_LENGTH * SCORE_DEVIATION**2
    is_significant = (sums * levels).min(axis=1) < -_FALSE_START_EXPONENT * variance
    return SEGMENT_LENGTH * int(((sums.argmin(axis=1) + 1) * is_significant).max())


class LockDetector:
    """Page's CUSUM test for a fall of each output's score from ``mean_scores``, per symbol.

    Symbols are released only once later ones have shown that the lock held through them.
    """

    def __init__(self, mean_scores: Array) -> None:
        self._references = _REFERENCE_FRACTION * mean_scores[:, None]
        margins = mean_scores[:, None] - self._references
        self._thresholds = np.maximum(
            _FALSE_LOSS_EXPONENT * SCORE_DEVIATION**2 / (2 * margins),
            _MIN_DROPOUT_SYMBOLS * self._references,
        )
        self._pending: Segments | None = None

    @property
    def pending_count(self) -> int:
        """The number of symbols that are not released yet."""
        return 0 if self._pending is None else self._pending.symbols.shape[1]

    def release(self, segments: Segments, is_last: bool) -> tuple[Segments, bool]:
        """Append ``segments``. Return those that are now confirmed, and whether lock was lost."""
        if self._pending is not None and self.pending_count:
            segments = Segments(*map(np.hstack, zip(self._pending, segments, strict=True)))
        sums = self._compute_sums(segments)
        drawdowns = np.maximum.accumulate(sums, axis=1) - sums
        is_alarm = (drawdowns > self._thresholds).any(axis=0)
        is_lost = bool(is_alarm.any())
        stop = int(sums[:, : is_alarm.argmax() if is_lost else None].argmax(axis=1).min())
        if is_lost:
            stop = max(stop - 1, 0)  # the last segment before the change may contain it
        elif is_last and (drawdowns[:, -1:] < self._thresholds / 3).all():
            stop = sums.shape[1]
        confirmed, self._pending = segments.split(stop)
        return confirmed, is_lost

    def _compute_sums(self, segments: Segments) -> Array:
        """Return the cumulative excess of the scores over their references, from 0."""
        sums = np.zeros((len(segments.scores), segments.scores.shape[1] + 1))
        np.cumsum(segments.scores - SEGMENT_LENGTH * self._references, axis=1, out=sums[:, 1:])
        sums[:, -1:] += -segments.symbols.shape[1] % SEGMENT_LENGTH * self._references
        return sums
