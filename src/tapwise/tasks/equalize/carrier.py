"""Feedforward estimates of the carrier over an acquisition window."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.constellation import Constellation

_SMOOTHING_RADII = (8, 24, 72, 216, 648)  # symbols on each side
_RADIAL_DEVIATION = 0.08  # of the noise that the amplitude weighting assumes
_START_SYMBOLS = 512  # over which the initial frequency is measured


class Carrier(NamedTuple):
    """A unit phasor for each symbol, and its mean frequency in radians per symbol."""

    phasors: Array
    frequency: float

    def compute_initial_frequency(self) -> float:
        start = self.phasors[:_START_SYMBOLS]
        return self.frequency + _compute_phase_slope(start * create_tone(-self.frequency, start))


def create_tone(frequency: float, like: Array) -> Array:
    """Return ``exp(j frequency n)`` with the length of ``like``."""
    coarse = np.exp(64j * frequency * np.arange(len(like) // 64 + 1))
    return np.outer(coarse, np.exp(1j * frequency * np.arange(64))).ravel()[: len(like)]


def estimate_blind_carrier(
    outputs: Array, constellation: Constellation, coarse_frequency: float, is_tracked: bool
) -> Carrier:
    """Estimate the carrier of unit-power ``outputs`` from their M-th power (Viterbi and Viterbi).

    M is the constellation's symmetry, so the frequency is known modulo ``2π / M``; the alias
    nearest to ``coarse_frequency`` is returned. Each symbol is weighted by the expected M-th power
    phasor of the points at its amplitude.
    """
    order, points = constellation.symmetry, constellation.points
    amplitudes = np.linspace(0, 1.2 * constellation.radii[-1], 128)
    likelihoods = np.exp(-0.5 * ((amplitudes[:, None] - abs(points)) / _RADIAL_DEVIATION) ** 2)
    moments = abs2(points) * np.sign(points).conj() ** order
    weights = likelihoods @ moments / (likelihoods.sum(axis=1) + 1e-300)
    harmonic = np.interp(abs(outputs), amplitudes, weights) * np.sign(outputs) ** order
    if not is_tracked:
        return Carrier(np.full(len(outputs), np.exp(1j * np.angle(harmonic.sum()) / order)), 0.0)
    size = fft.next_fast_len(4 * len(outputs))
    peak = 2 * np.pi * abs(fft.fft(harmonic, size)).argmax() / size
    alias = np.rint((order * coarse_frequency - peak) / (2 * np.pi))
    frequency = float(peak + 2 * np.pi * alias) / order
    phases = np.unwrap(np.angle(_smooth_phasors(harmonic * create_tone(-peak, outputs)))) / order
    return Carrier(np.exp(1j * phases) * create_tone(frequency, outputs), frequency)


def estimate_aided_carrier(outputs: Array, decisions: Array, frequency: float) -> Carrier:
    """Estimate the carrier of ``outputs``, given ``decisions`` and a rough ``frequency``."""
    tone = create_tone(frequency, outputs)
    phasors = _smooth_phasors(outputs * (decisions * tone).conj())
    return Carrier(phasors * tone, frequency + _compute_phase_slope(phasors))


def _smooth_phasors(values: Array) -> Array:
    """Return the phase of a moving sum of ``values``, with the length that predicts them best.

    Each sum omits its own centre, so noise is not fitted.
    """
    margin, count = _SMOOTHING_RADII[-1], len(values)
    sums = np.zeros(count + 2 * margin + 1, complex)
    sums[margin + 1 :][:count] = values
    sums = sums.cumsum()
    candidates = (
        (sums[margin + radius + 1 :][:count] - sums[margin - radius :][:count] - values)
        for radius in _SMOOTHING_RADII
    )
    phasors = (total * (1 / np.sqrt(abs2(total) + 1e-300)) for total in candidates)
    return max(phasors, key=lambda candidate: np.vdot(candidate, values).real)


def _compute_phase_slope(phasors: Array, lag: int = 8) -> float:
    return float(np.angle(phasors[lag::lag] * phasors[:-lag:lag].conj()).mean() / lag)
