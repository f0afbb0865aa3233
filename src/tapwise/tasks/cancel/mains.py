"""Detect mains hum in one section of a recording, and estimate its waveform.

Each harmonic is demodulated to a complex envelope, shaped (channels, harmonics, frames).
Frequencies are in cycles per sample, and offsets from a harmonic in cycles per frame.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.linalg import solveh_banded
from scipy.ndimage import convolve1d, maximum_filter1d

from tapwise.dsp.stft import overlap_add, split_frames
from tapwise.ops import Array, abs2

_CYCLES_PER_HOP = 2  # a Hann window of two hops then has a null at every other harmonic
_DETECTION_ORDERS = 4  # rectifier hum has no fundamental, but has orders 2 and 4
_FALSE_ALARM_RATE = 1e-4
# A line's own width: 0.5 Hz at 50 Hz, five times the usual excursion of a grid.
_GUARD_WIDTH = 0.01 * _CYCLES_PER_HOP
_REFERENCE_WIDTH = 6 * _GUARD_WIDTH
# Sidebands of a repeated note fall as 1 / offset², so none has over 4 times the next one's power.
_SIDEBAND_RATIO = 4.0
_FOREIGN_TONE_RATIO, _MAX_FOREIGN_TONES = 100.0, 3  # over the mirror image; for each harmonic
_CUTOFFS = 0.0004 * 2.0 ** np.arange(9)  # of the envelope smoothers: 0.01 to 2.5 Hz at 50 Hz
_PARAMETER_PENALTY = 4.0  # twice Mallows' Cp, since the signal has near-tonal components too
_SECOND_DIFFERENCE_GAIN = 3.5  # its output power over the input's density near zero frequency
_VARIANCE_WINDOW = np.array([1, 2, 3, 3, 3, 2, 1]) / 15
_LEAKAGE_RATIO = 1e-6  # what a harmonic that is 1% off the window's null leaks into the next
_NOISE_FLOOR = 1e-12  # power, for a channel of unit peak
_ROLLOFF_ORDER = 7  # above it, hum falls at least as 1 / order unless it is a buzz
_ISOLATED_POWER_RATIO = 10.0  # no harmonic of a buzz exceeds its neighbours by this factor


class SpectralLine(NamedTuple):
    order: int
    fundamental: float
    prominence: float  # log of its power over that of its neighbourhood
    channel: int


@dataclass(frozen=True, eq=False)
class HumEstimate:
    """The hum of one section. Arrays have a row per channel."""

    frequency: float
    waveform: Array
    error_power: Array  # the expected power of the hum that subtracting ``waveform`` leaves
    removed_orders: tuple[int, ...]
    kept_orders: tuple[int, ...]  # tones that are too strong to be harmonics


class Demodulator:
    """Converts between a signal and the envelopes of up to ``max_order`` harmonics."""

    def __init__(self, fundamental: float, max_order: int) -> None:
        self.hop = round(_CYCLES_PER_HOP / fundamental)
        margin = _GUARD_WIDTH / self.hop
        self.orders = np.arange(1, min(max_order, int((0.5 + margin) / fundamental)) + 1)
        # This near the Nyquist frequency, a harmonic and its image form one real envelope.
        self.is_at_nyquist = fundamental * self.orders > 0.5 - margin
        self.frequencies = np.where(self.is_at_nyquist, 0.5, fundamental * self.orders)
        indices = np.arange(2 * self.hop)
        window = np.sin(np.pi * indices / (2 * self.hop)) ** 2
        self._carriers = window[:, None] * np.exp(2j * np.pi * np.outer(indices, self.frequencies))
        # A slope in the baseline would leak into every envelope as a constant, just like hum.
        ramp = indices - self.hop
        slopes = ramp @ self._carriers / (ramp**2 @ window)
        self._analysis_carriers = self._carriers - np.outer(window * ramp, slopes)

    def demodulate(self, signal: Array) -> tuple[Array, Array]:
        """The envelopes, and a mask of the frames that lie entirely within ``signal``."""
        frames = split_frames(signal - signal.mean(axis=-1, keepdims=True), self.hop)
        sums = (np.ascontiguousarray(frames) @ self._analysis_carriers.view(float)).view(complex)
        frame_count = frames.shape[-2]
        envelopes = (sums * self._compute_phasors(frame_count)).conj()
        envelopes *= np.where(self.is_at_nyquist, 1, 2) / self.hop
        starts = (np.arange(frame_count) - 1) * self.hop
        is_complete = (starts >= 0) & (starts + 2 * self.hop <= signal.shape[-1])
        return envelopes.swapaxes(1, 2), is_complete

    def modulate(self, envelopes: Array, length: int) -> Array:
        rotated = envelopes.swapaxes(1, 2) * self._compute_phasors(envelopes.shape[-1])
        amplitudes = np.ascontiguousarray(rotated.conj()).view(float)
        return overlap_add(amplitudes @ self._carriers.view(float).T, length)

    def _compute_phasors(self, frame_count: int) -> Array:
        starts = (np.arange(frame_count) - 1) * self.hop
        return np.exp(2j * np.pi * np.outer(starts, self.frequencies))


def detect_lines(
    section: Array, nominal: float, tolerance: float, max_order: int
) -> list[SpectralLine]:
    """Steady spectral lines within the fraction ``tolerance`` of low harmonics of ``nominal``."""
    demodulator = Demodulator(nominal, min(max_order, _DETECTION_ORDERS))
    envelopes, is_complete = demodulator.demodulate(section)
    envelopes = envelopes[..., is_complete]
    # Weighting finds weak hum in the pauses of a signal, but gives strong hum false sidebands.
    weights = _estimate_weights(envelopes)
    weightings = np.ones_like(weights), weights / weights.mean(axis=-1, keepdims=True)
    lines = []
    for each in weightings:
        for row, offset, prominence, channel in _find_peaks(envelopes, each):
            order = int(demodulator.orders[row])
            fundamental = float(demodulator.frequencies[row] + offset / demodulator.hop) / order
            lines.append(SpectralLine(order, fundamental, prominence, channel))
    return [line for line in lines if abs(line.fundamental / nominal - 1) <= tolerance]


def _find_peaks(envelopes: Array, weights: Array) -> Iterator[tuple[int, float, float, int]]:
    """Yield the row, offset, prominence and strongest channel of each line in ``envelopes``.

    The detector is a smallest-of CFAR: a line must be the peak of its guard band and exceed the
    peak of the reference band on at least one side, so that one nearby tone cannot mask it.
    """
    frame_count = envelopes.shape[-1]
    size = _choose_fft_size(frame_count)
    spectra = _compute_periodogram(weights * envelopes, size)
    floor = _LEAKAGE_RATIO * spectra.max(axis=(1, 2), keepdims=True) + _NOISE_FLOOR * frame_count
    medians = np.median(spectra, axis=-1, keepdims=True) + floor
    spectra = (spectra + floor) / medians
    combined = background = spectra.max(axis=0)
    if frame_count * _GUARD_WIDTH < 2:
        # The reference band of so short a section would hold the line's own sidelobes.
        deviations = weights * (envelopes - _project_on_trend(envelopes, weights))
        background = ((_compute_periodogram(deviations, size) + floor) / medians).max(axis=0)
    guard = int(size * max(_GUARD_WIDTH, 2 / frame_count))  # 2 bins: the Hann main lobe
    width = int(size * min(max(_REFERENCE_WIDTH, 8 / frame_count), 0.5 - guard / size))
    reference = maximum_filter1d(background, width, mode="wrap")
    sides = [np.roll(reference, sign * (guard + width // 2), axis=-1) for sign in (-1, 1)]
    ratios = combined / np.minimum(*sides)
    threshold = _compute_cfar_threshold(width * frame_count // size)
    is_line = (combined == maximum_filter1d(combined, 2 * guard + 1, mode="wrap")) & (
        ratios > threshold * np.where(np.maximum(*sides) > combined, _SIDEBAND_RATIO, 1)
    )
    for row, index in np.argwhere(is_line):
        channel = int(spectra[:, row, index].argmax())
        yield int(row), fft.fftfreq(size)[index], float(np.log(ratios[row, index])), channel


def select_comb(lines: list[SpectralLine]) -> list[SpectralLine]:
    """The most prominent set of ``lines`` that share a fundamental, most prominent first."""

    def is_harmonic(line: SpectralLine, anchor: SpectralLine) -> bool:
        offset = (
            max(line.order, anchor.order)
            * _CYCLES_PER_HOP
            * abs(line.fundamental / anchor.fundamental - 1)
        )
        return offset < _GUARD_WIDTH

    def collect_comb(anchor: SpectralLine) -> list[SpectralLine]:
        ascending = sorted(lines, key=lambda line: line.prominence)
        by_order = {line.order: line for line in ascending if is_harmonic(line, anchor)}
        return sorted(by_order.values(), key=lambda line: -line.prominence)

    return max(map(collect_comb, lines), key=score_comb, default=[])


def score_comb(comb: list[SpectralLine]) -> float:
    """Total prominence. The fundamental counts twice, to outweigh one loud tone at a multiple."""
    return sum(line.prominence * (1 + (line.order == 1)) for line in comb)


def estimate_hum(section: Array, pilot: SpectralLine, max_order: int) -> HumEstimate:
    """Estimate all harmonics in all channels, with the mains phase that ``pilot`` tracks."""
    demodulator = Demodulator(pilot.fundamental, max_order)
    envelopes, is_complete = demodulator.demodulate(section)
    pilot_row = min(pilot.order, len(demodulator.orders)) - 1
    pilot_envelope = envelopes[None, [pilot.channel], pilot_row]
    pilot_envelope = _remove_foreign_tones(pilot_envelope, is_complete, np.zeros(1))
    track = _smooth_envelopes(pilot_envelope, is_complete)[0].ravel()
    # Each harmonic drifts by its order times the drift of the mains. Remove that first.
    is_trackable = ~demodulator.is_at_nyquist
    phase = np.unwrap(np.angle(track)) / pilot.order * is_trackable[pilot_row]
    drift = np.exp(1j * np.outer(demodulator.orders * is_trackable, phase))
    excursions = demodulator.orders * np.quantile(abs(np.diff(phase)), 0.9) / (2 * np.pi)
    envelopes = _remove_foreign_tones(envelopes, is_complete, excursions)
    smoothed, variances = _smooth_envelopes(envelopes / drift, is_complete, pilot_row)
    is_tone = _find_isolated_tones(np.median(abs2(envelopes), axis=-1))
    smoothed[is_tone] = variances[is_tone] = 0
    frequency_offset = np.diff(phase).mean() / (2 * np.pi * demodulator.hop)
    return HumEstimate(
        frequency=float(pilot.fundamental + frequency_offset),
        waveform=demodulator.modulate(smoothed * drift, section.shape[-1]),
        error_power=variances.sum(axis=-1) / 2,
        removed_orders=tuple(demodulator.orders[smoothed.any(axis=(0, 2))].tolist()),
        kept_orders=tuple(demodulator.orders[is_tone.any(axis=0)].tolist()),
    )


def _remove_foreign_tones(envelopes: Array, is_complete: Array, excursions: Array) -> Array:
    """Subtract steady tones beyond the guard band, which is widened by each order's excursion.

    A smoother would pass some of a strong tone at the ends of the section. Modulation of the hum
    is not subtracted, because it has a sideband on each side.
    """
    frames, rows = np.arange(envelopes.shape[-1]), envelopes.reshape(-1, len(is_complete)).copy()
    count = int(is_complete.sum())
    size, window = _choose_fft_size(count), _create_window(count)
    guards = np.tile(excursions, len(envelopes)) + max(_GUARD_WIDTH, 2 / count)
    active = np.arange(len(rows))
    for _ in range(_MAX_FOREIGN_TONES):
        spectra = _compute_periodogram(rows[active][:, is_complete], size) + _NOISE_FLOOR
        envelope = maximum_filter1d(spectra, 2 * size // count + 1, mode="wrap")
        is_tone = (spectra == envelope) & (abs(fft.fftfreq(size)) > guards[active, None])
        is_tone &= spectra > _FOREIGN_TONE_RATIO * envelope[:, -np.arange(size)]
        has_tone = is_tone.any(axis=-1)
        active, spectra = active[has_tone], spectra[has_tone]
        peaks = (spectra * is_tone[has_tone]).argmax(axis=-1, keepdims=True)
        below, top, above = np.log(
            np.take_along_axis(spectra, (peaks + np.arange(-1, 2)) % size, 1)
        ).T
        frequencies = (peaks.ravel() + (below - above) / (2 * (below - 2 * top + above))) / size
        tones = np.exp(2j * np.pi * np.outer(frequencies, frames))
        amplitudes = (rows[active] * tones.conj())[:, is_complete] @ window / window.sum()
        rows[active] -= amplitudes[:, None] * tones
    return rows.reshape(envelopes.shape)


def _smooth_envelopes(
    envelopes: Array, is_complete: Array, pilot_row: int = 0
) -> tuple[Array, Array]:
    """Low-pass each envelope at the cutoff of least expected error, or zero it if it is noise.

    Returns the smoothed envelopes and the variance of their errors. No harmonic gets more than
    twice the bandwidth of the one in ``pilot_row``, since they share the cause of any modulation.
    """
    weights = np.zeros(envelopes.shape)
    weights[..., is_complete] = _estimate_weights(envelopes[..., is_complete])
    total_weights = weights.sum(axis=-1)
    means = (weights * envelopes).sum(axis=-1) / total_weights
    deviations = (np.sqrt(weights) * (envelopes - means[..., None]))[..., is_complete]
    gains, noise_densities = _compute_smoothing_gains(deviations, _NOISE_FLOOR * total_weights)
    pilot_choice = gains[:, [pilot_row]].argmax(axis=-1, keepdims=True)
    gains = np.where(np.arange(len(_CUTOFFS)) <= pilot_choice + 1, gains, -np.inf)
    statistics = abs2(means) * total_weights / noise_densities + gains.max(axis=-1)
    # The tail of F(2, 2m): a median of half the bins is as precise as a mean of an eighth.
    bin_count = 1 + deviations.shape[-1] / 8
    is_present = statistics > bin_count * (_FALSE_ALARM_RATE ** (-1 / bin_count) - 1)
    cutoffs = _CUTOFFS[gains.argmax(axis=-1)]

    smoothed = np.zeros(envelopes.shape, complex)
    for index in map(tuple, np.argwhere(is_present)):
        smoothed[index] = _apply_whittaker_smoother(
            envelopes[index], weights[index], cutoffs[index]
        )
    degrees_of_freedom = 2 + 2 * cutoffs * deviations.shape[-1]
    return smoothed, is_present * degrees_of_freedom * noise_densities / total_weights


def _compute_smoothing_gains(deviations: Array, min_densities: Array) -> tuple[Array, Array]:
    """The squared error that each cutoff saves, in noise densities; and those densities.

    Modulation gives sidebands on both sides of a harmonic. Power on one side only, outside
    the guard band, belongs to another tone, and passing it counts as an error.
    """
    frame_count = deviations.shape[-1]
    spectra, offsets = _compute_periodogram(deviations, frame_count), fft.fftfreq(frame_count)
    # The median of an exponential distribution is ln 2 times its mean.
    densities = np.median(spectra[..., abs(offsets) <= 0.25], axis=-1) / np.log(2)
    densities = np.maximum(densities, min_densities)
    spectra /= densities[..., None]
    mirrored = spectra[..., -np.arange(frame_count)]
    modulation = np.where(abs(offsets) < _GUARD_WIDTH, spectra, np.minimum(spectra, mirrored))
    response = 1 / (1 + (offsets[:, None] / _CUTOFFS) ** 4)
    saved = modulation @ (1 - (1 - response) ** 2) - (spectra - modulation) @ response**2
    return saved - _PARAMETER_PENALTY * response.sum(axis=0), densities


def _estimate_weights(envelopes: Array) -> Array:
    """The inverse noise variance of each frame, from second differences, which reject the hum."""
    differences = np.pad(np.diff(envelopes, 2), [(0, 0), (0, 0), (1, 1)], "edge")
    variances = convolve1d(abs2(differences) / _SECOND_DIFFERENCE_GAIN, _VARIANCE_WINDOW)
    # A floor of 0.1% of the mean keeps digital silence from taking all the weight.
    return 1 / (variances + 1e-3 * variances.mean(axis=-1, keepdims=True) + _NOISE_FLOOR)


def _compute_periodogram(signal: Array, size: int) -> Array:
    window = _create_window(signal.shape[-1])
    return abs2(fft.fft(signal * window, size)) / (window @ window)


def _create_window(length: int) -> Array:
    return np.hanning(length + 2)[1:-1]


def _choose_fft_size(frame_count: int) -> int:
    """Zero-padded at least fourfold, so that a peak lies near a bin."""
    return fft.next_fast_len(max(4 * frame_count, 1024))


def _project_on_trend(envelopes: Array, weights: Array) -> Array:
    """The weighted least-squares straight line through each envelope."""
    times: Array = np.arange(envelopes.shape[-1])
    times = times - (weights * times).mean(axis=-1, keepdims=True)
    slopes = (weights * times * envelopes).sum(axis=-1) / (weights * times**2).sum(axis=-1)
    return (weights * envelopes).mean(axis=-1, keepdims=True) + slopes[..., None] * times


def _compute_cfar_threshold(bin_count: int) -> float:
    """The ratio ``t`` to the peak of ``m = bin_count`` noise bins that noise rarely reaches.

    For exponential bins, the probability is the product of ``i / (i + t)`` for i from 1 to m.
    """
    ranks = np.arange(1, max(bin_count, 1) + 1)
    threshold = _SIDEBAND_RATIO
    while np.prod(ranks / (ranks + threshold)) > _FALSE_ALARM_RATE:
        threshold *= 1.25
    return threshold


def _apply_whittaker_smoother(values: Array, weights: Array, cutoff: float) -> Array:
    """Weighted least squares with a second-difference penalty; the gain at ``cutoff`` is 1/2."""
    ones, weights = np.ones(len(values) - 2), weights / weights.mean()
    bands = np.zeros((3, len(values)))
    bands[0] = np.convolve(ones, [1, 4, 1])
    bands[1, :-1] = np.convolve(ones, [-2, -2])
    bands[2, :-2] = ones
    bands /= (2 * np.pi * cutoff) ** 4
    bands[0] += weights
    return solveh_banded(bands, weights * values, lower=True, check_finite=False)


def _find_isolated_tones(powers: Array) -> Array:
    """Mask the harmonics that are too strong for both their order and their neighbours."""
    orders = np.arange(1, powers.shape[-1] + 1)
    low_order_peak = powers[:, :_DETECTION_ORDERS].max(axis=-1, keepdims=True)
    plausible = low_order_peak * np.minimum(_ROLLOFF_ORDER / orders, 1) ** 2
    padded = np.pad(powers, [(0, 0), (2, 2)])
    neighbors = np.max([padded[:, shift:][:, : len(orders)] for shift in (0, 1, 3, 4)], axis=0)
    return powers > np.maximum(plausible, _ISOLATED_POWER_RATIO * neighbors)
