"""Estimates of burst edges, the symbol clock and the timing error."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import median_filter, uniform_filter1d
from scipy.special import gammainccinv

from tapwise.ops import Array, abs2

MAX_CLOCK_OFFSET = 0.005  # relative to the nominal symbol rate

_POWER_STEP_RATIO = 2.0  # the step at the start of a signal with an SNR of 0 dB
_POWER_SEGMENT_SYMBOLS = 8
_MIN_RUN_SEGMENTS = 4
_SUBBANDS_PER_SYMBOL_RATE = 8
_LINE_INTERPOLATION = 8
_FALSE_ALARM_PROBABILITY = 1e-6  # per cell of the search


class SymbolClock(NamedTuple):
    samples_per_symbol: float
    band_center: float  # a coarse carrier offset, in cycles per symbol
    is_detected: bool = True


def find_power_step(samples: Array, samples_per_symbol: float) -> int | None:
    """Return the symbol index of the first step in power, or None."""
    length = round(_POWER_SEGMENT_SYMBOLS * samples_per_symbol)
    count = samples.shape[1] // length
    segments = samples[:, : count * length].reshape(len(samples), count, length)
    # Each segment's own mean removes DC; the median removes impulses.
    powers = median_filter(segments.var(axis=2).sum(axis=0), 2 * _MIN_RUN_SEGMENTS + 1)
    # Growing prefixes are tested, since a burst train has one mean on both sides of any step.
    for prefix in 1 << np.arange(5, max(count.bit_length(), 5) + 1):
        if step := _find_first_change(powers[:prefix]):
            # The prefix may have ended just after the step.
            step = _find_first_change(powers[: step + 3 * _MIN_RUN_SEGMENTS]) or step
            return round(step * length / samples_per_symbol)
    return None


def _find_first_change(powers: Array) -> int | None:
    """Return the first significant change in the segments' ``powers``, by binary segmentation."""
    step = None
    while len(powers) >= 2 * _MIN_RUN_SEGMENTS and powers.any():
        counts = np.arange(_MIN_RUN_SEGMENTS, len(powers) - _MIN_RUN_SEGMENTS + 1)
        energies = np.cumsum(powers + 1e-9 * powers.max())
        before = energies[counts - 1] / counts
        after = (energies[-1] - energies[counts - 1]) / (len(powers) - counts)
        best = np.argmin(counts * np.log(before) + (len(powers) - counts) * np.log(after))
        # The second term is five standard deviations of the shorter run's log power.
        shorter = _POWER_SEGMENT_SYMBOLS * min(counts[best], len(powers) - counts[best])
        if abs(np.log(before[best] / after[best])) < np.log(_POWER_STEP_RATIO) + 5 / shorter**0.5:
            break
        step, powers = int(counts[best]), powers[: counts[best]]
    return step


def estimate_symbol_clock(samples: Array, samples_per_symbol: float) -> SymbolClock:
    """Estimate the symbol rate and the band's centre from the spectral correlation of ``samples``.

    Components one symbol rate apart are correlated only at the two band edges, whatever the
    channel. Each pair of narrow subbands and of channels is tested separately, so dispersion cannot
    cancel the sum. The nominal rate is kept unless the estimate differs significantly.
    """
    length = samples.shape[1]
    edge_distance = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
    spectrum = fft.fft(
        samples * np.sin(np.pi / 2 * np.minimum(10 * edge_distance / length, 1)) ** 2
    )
    rate_bins = length / samples_per_symbol
    strongest = 0.0
    if samples_per_symbol > 2:
        magnitudes = abs(spectrum).sum(axis=0)
        peak = uniform_filter1d(magnitudes, round(rate_bins), mode="wrap").argmax()
        strongest = float(fft.fftfreq(length)[peak] * samples_per_symbol)
    if abs(strongest) > 1:  # it may be an adjacent channel of the one that was tuned to
        clock = _search_band_edges(spectrum, samples_per_symbol, 0.0)
        if clock.is_detected and abs(clock.band_center) < 0.5:
            return clock
    return _search_band_edges(spectrum, samples_per_symbol, strongest)


def _search_band_edges(spectrum: Array, samples_per_symbol: float, origin: float) -> SymbolClock:
    """Test the bands centred within one symbol rate of ``origin``, in cycles per symbol."""
    channels, length = spectrum.shape
    rate_bins = length / samples_per_symbol
    radius = np.clip((samples_per_symbol - 1) / 2, 0.25, 1)
    center_count = int(2 * _SUBBANDS_PER_SYMBOL_RATE * radius)
    centers = origin + np.linspace(-radius, radius, 2 * center_count + 1)

    width = fft.prev_fast_len(int(rate_bins / _SUBBANDS_PER_SYMBOL_RATE))
    bins = np.rint((centers[:, None] - 0.5) * rate_bins - width / 2).astype(int) + np.arange(width)
    phases = np.sign(spectrum).astype(np.complex64)  # so that a tone counts as one bin
    lower, upper = (fft.ifft(phases[:, (bins + shift) % length]) for shift in (0, round(rate_bins)))
    products = upper[:, None] * lower.conj()
    line_radius = int(_LINE_INTERPOLATION * (MAX_CLOCK_OFFSET * rate_bins + 1))
    lines = np.arange(-line_radius, line_radius + 1)
    powers = abs2(fft.fft(products, _LINE_INTERPOLATION * width)[..., lines])
    # Without a line, each term of this sum is exponential with mean 1.
    statistic = (powers / (abs2(products).sum(axis=-1, keepdims=True) + 1e-30)).sum(axis=(0, 1))
    is_detected = statistic.max(axis=1) > gammainccinv(channels**2, _FALSE_ALARM_PROBABILITY)
    if not is_detected.any():
        return SymbolClock(samples_per_symbol, origin, is_detected=False)

    profile = statistic[is_detected].sum(axis=0)
    line = int(np.clip(profile.argmax(), 1, len(lines) - 2))
    left, middle, right = profile[line - 1 : line + 2].astype(float)
    vertex = np.clip((right - left) / (2 * max(2 * middle - left - right, 1e-9)), -1, 1)
    estimated_bins = round(rate_bins) + (lines[line] + vertex) / _LINE_INTERPOLATION
    deviation = 0.65 / np.sqrt(statistic[:, line].max())  # the Cramér-Rao bound of a tapered tone
    if abs(estimated_bins - rate_bins) > 3 * deviation:
        samples_per_symbol = float(length / estimated_bins)
    weights = statistic[is_detected, line]
    center = np.average(centers[is_detected], weights=weights)
    spread = np.sqrt(np.average((centers[is_detected] - center) ** 2, weights=weights))
    return SymbolClock(samples_per_symbol, float(center) if abs(center) > spread / 2 else 0.0)


def estimate_timing_error(symbols: Array, decisions: Array) -> float:
    """Return how late ``symbols`` were sampled, in symbols (Mueller and Müller, 1976)."""
    # One sequence of all outputs: the few products across two of them are negligible.
    flat, errors = decisions.ravel(), (symbols - decisions).ravel()[1:-1]
    correlation = np.vdot(flat[2:], errors) - np.vdot(flat[:-2], errors)
    return float(correlation.real / (2 * max(len(errors), 1)))


@lru_cache(maxsize=4)
def _design_band_matrix(taps: int, band_center: float) -> Array:
    """Return the Toeplitz matrix that keeps a band 0.8 symbol rates wide of the taps' response."""
    lags = (np.arange(taps)[:, None] - np.arange(taps)) / 2
    return np.sinc(0.8 * lags) * np.exp(-2j * np.pi * band_center * lags)


def compute_group_delay(weights: Array, band_center: float) -> float:
    """Return the mean in-band group delay of half-symbol-spaced ``weights``, in symbols."""
    time = np.arange(weights.shape[-1]) / 2
    filtered = weights @ _design_band_matrix(len(time), band_center)
    return float(np.vdot(filtered, weights * time).real / (np.vdot(filtered, weights).real + 1e-30))
