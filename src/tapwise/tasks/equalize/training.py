"""Finds a training sequence in a window, and fits the first equaliser to it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from tapwise.dsp.source import iter_block_ranges
from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.carrier import create_tone, estimate_aided_carrier
from tapwise.tasks.equalize.window import LeastSquares

SEARCH_SYMBOLS = 256  # correlated coherently, so the carrier must be stable over them

# The window has about 2 million cells of delay and frequency, so noise exceeds this in 0.5% of
# windows. The fit that follows rejects those.
_DETECTION_THRESHOLD = 20.0
_REPETITION_RATIO = 0.7  # an earlier peak this near the highest is an earlier repetition
_MULTIPATH_SYMBOLS = 8


class TrainingMatch(NamedTuple):
    delay: int  # in symbols
    frequency: float  # in radians per symbol


def find_training(rows: Array, training: Array) -> TrainingMatch | None:
    """Search the cross-ambiguity function of the symbol-spaced ``rows`` with ``training``."""
    reference = training[: min(SEARCH_SYMBOLS, rows.shape[1] // 2)].conj()
    segments = sliding_window_view(rows, len(reference), axis=1)
    size = fft.next_fast_len(2 * len(reference))
    peaks, peak_bins = np.zeros((2, segments.shape[1]))
    for start, stop in iter_block_ranges(0, segments.shape[1], 256):
        powers = abs2(fft.fft(segments[:, start:stop] * reference, size)).sum(axis=0)
        peaks[start:stop] = powers.max(axis=1) / (powers.mean(axis=1) + 1e-30)
        peak_bins[start:stop] = powers.argmax(axis=1)
    # A short sequence cannot reach the threshold: its peak is at most its length.
    if peaks.max() < min(_DETECTION_THRESHOLD, 0.4 * len(reference)):
        return None
    threshold = max(_REPETITION_RATIO * peaks.max(), min(peaks.max(), _DETECTION_THRESHOLD))
    first = int(np.argmax(peaks >= threshold))
    delay = first + int(peaks[first : first + _MULTIPATH_SYMBOLS].argmax())
    return TrainingMatch(delay, float(2 * np.pi * fft.fftfreq(size)[int(peak_bins[delay])]))


def fit_training(
    regressors: Array, training: Array, frequency: float, has_carrier: bool
) -> tuple[Array, float]:
    """Fit the first rows of ``regressors`` to ``training`` on a carrier near ``frequency``.

    Return the output of every row, and the refined frequency.
    """
    known = training[:SEARCH_SYMBOLS]
    targets = known * create_tone(frequency if has_carrier else 0.0, known)
    for count in (len(known), len(training), len(training)):
        outputs = regressors @ LeastSquares(regressors[: len(targets)]).solve(targets)
        targets = training[:count]
        if has_carrier:
            phasors, frequency = estimate_aided_carrier(outputs[:count], targets, frequency)
            targets = targets * phasors
    return regressors @ LeastSquares(regressors[: len(targets)]).solve(targets), frequency
