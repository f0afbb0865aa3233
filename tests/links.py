"""Simulated radio and optical links, and data-aided measures of an equaliser's output."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import correlate
from scipy.stats import unitary_group


def create_qam(order):
    levels = np.arange(1 - order**0.5, order**0.5, 2)
    points = (levels[:, None] + 1j * levels).ravel()
    return points / points.std()


def create_noise(rng, shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / 2**0.5


class Link(NamedTuple):
    received: np.ndarray  # (channels, samples)
    symbols: np.ndarray  # (channels, symbols)
    carrier: np.ndarray  # at each sample


def simulate_link(
    points,
    count,
    *,
    seed=0,
    snr_db=25.0,
    channels=1,
    samples_per_symbol=2,
    rolloff=0.25,
    paths=((0.3, 1), (1.1, 0.35j), (2.6, -0.15)),
    dgd=0.8,
    offset=0.003,
    linewidth=1e-6,
):
    """Root-raised-cosine pulses through `paths` of (delay, gain), with no matched filter.

    Two channels are also mixed, with the differential group delay `dgd`. Times are in symbols and
    frequencies in symbol rates. The sample count is rounded, which can offset the clock.
    """
    rng = np.random.default_rng(seed)
    symbols = rng.choice(points, (channels, count))
    length = round(count * samples_per_symbol)
    bins = np.rint(np.fft.fftfreq(length) * length).astype(int)
    frequency = bins / count
    pulse = np.cos(np.pi / 2 * np.clip((abs(frequency) - (1 - rolloff) / 2) / rolloff, 0, 1))
    spectrum = np.fft.fft(symbols)[:, bins % count] * (pulse if samples_per_symbol > 1 else 1)
    spectrum *= sum(gain * np.exp(-2j * np.pi * frequency * delay) for delay, gain in paths)
    if channels == 2:
        spectrum = unitary_group.rvs(2, random_state=rng) @ spectrum
        spectrum *= np.exp(1j * np.pi * dgd * np.outer([1, -1], frequency))
        spectrum = unitary_group.rvs(2, random_state=rng) @ spectrum
    signal = np.fft.ifft(spectrum)
    jitter = np.sqrt(2 * np.pi * linewidth / samples_per_symbol) * rng.standard_normal(length)
    carrier = np.exp(1j * np.cumsum(2 * np.pi * offset / samples_per_symbol + jitter))
    noise = create_noise(rng, signal.shape) * np.sqrt(samples_per_symbol * 10 ** (-snr_db / 10))
    return Link(signal / signal.std() * carrier + noise, symbols, carrier)


def measure_snr(output, symbols, edge=64):
    """Return the SNR in dB of `output` after one delay and one complex gain, and its source."""
    correlations = [abs(correlate(output, row)) for row in np.atleast_2d(symbols)]
    source, peak = np.unravel_index(np.argmax(correlations), np.shape(correlations))
    row = np.atleast_2d(symbols)[source]
    indices = np.flatnonzero(output)[edge:-edge]
    expected = row[np.clip(indices - (peak - len(row) + 1), 0, len(row) - 1)]
    expected = expected * np.vdot(expected, output[indices]) / np.vdot(expected, expected)
    error = output[indices] - expected
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(error)), int(source)


def compute_trained_snr(link, taps=41, samples_per_symbol=2):
    """Return the mean SNR of least squares that is given every symbol and the true carrier."""
    padded = np.pad(link.received * link.carrier.conj(), ((0, 0), (taps // 2, taps // 2)))
    regressors = np.hstack([*sliding_window_view(padded, taps, axis=1)[:, ::samples_per_symbol]])
    gram = regressors.conj().T @ regressors
    weights = np.linalg.solve(gram, regressors.conj().T @ link.symbols.T)
    return np.mean([measure_snr(output, link.symbols)[0] for output in (regressors @ weights).T])
