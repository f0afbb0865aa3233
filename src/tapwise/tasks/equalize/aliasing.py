"""Selects the carrier's frequency, which decisions give only modulo 1/M of the symbol rate.

With M-fold symmetry, a further 1/M turn per symbol fits equally well, but makes most symbols wrong.
Only the position of the received band distinguishes these aliases.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.window import Window

_SEGMENTS_PER_WINDOW = 8  # without overlap; chance then gives a coherence of about 1/16
_SEGMENT_LENGTH_RANGE = (16, 128)  # symbols
# The centre's RMS error in symbol rates, fitted to simulated echoes of up to -4 dB and roll-offs of
# 0.05 to 1: multipath bias at a resultant length of 1, and estimation noise for one symbol.
_MULTIPATH_DEVIATION, _SYMBOL_DEVIATION = 0.005, 0.15
_MIN_LOG_LIKELIHOOD_RATIO = 3.0  # odds of 20 to 1


def select_carrier_alias(
    frequency: float, symmetry: int, center: float, deviation: float
) -> float | None:
    """Return the alias of ``frequency`` at ``center``, or None if two are about as likely.

    ``deviation`` is the standard deviation of ``center``; all are in radians per symbol. Most
    receivers are tuned closely, so the alias nearest to zero is kept unless another is
    significantly more likely.
    """
    aliases = frequency + 2 * np.pi * (np.arange(symmetry) - symmetry // 2) / symmetry
    costs = (np.angle(np.exp(1j * (aliases - center))) / deviation) ** 2 / 2
    is_plausible = costs < costs.min() + _MIN_LOG_LIKELIHOOD_RATIO
    if is_plausible[smallest := np.cos(aliases).argmax()]:
        return float(aliases[smallest])
    return float(aliases[costs.argmin()]) if is_plausible.sum() == 1 else None


def estimate_band_center(window: Window, targets: Array) -> tuple[float, float]:
    """Return the band's centre modulo 2π, and its standard deviation, in radians per symbol.

    ``targets`` are the decisions on their carrier, which no alias changes. The half-symbol-spaced
    samples are coherent with them at both f and f - 1 symbol rates only in the roll-off, half a
    symbol rate from the centre. Coherence saturates at 1, so the channel's gain hardly moves the
    circular mean of that product.
    """
    count = window.symbol_count
    length = 4 * int(np.clip(count / _SEGMENTS_PER_WINDOW, *_SEGMENT_LENGTH_RANGE) // 4)
    received = _compute_spectrogram(window.samples[:, window.margin :][:, : 2 * count], 2 * length)
    sent = np.tile(_compute_spectrogram(targets, length), 2)
    coherence = abs2(np.einsum("csf,osf->cof", received, sent.conj())).sum(axis=1).mean(axis=0)
    weights = (coherence[:length] * coherence[length:]) ** 2  # squared, to suppress chance
    resultant = weights @ np.exp(2j * np.pi * np.arange(length) / length) / (weights.sum() + 1e-30)
    bias = _MULTIPATH_DEVIATION / (abs(resultant) + 1e-30)
    deviation = np.hypot(bias, _SYMBOL_DEVIATION / count**0.5)
    return float(np.angle(-resultant)), float(2 * np.pi * deviation)


def _compute_spectrogram(rows: Array, length: int) -> Array:
    """Return Hann-windowed spectra shaped (rows, segments, length), with unit energy per bin."""
    segments = sliding_window_view(rows, length, axis=1)[:, :: length // 4]
    spectra = fft.fft(segments * np.sin(np.pi * np.arange(length) / length) ** 2)
    return spectra / np.sqrt(abs2(spectra).sum(axis=1, keepdims=True) + 1e-30)
