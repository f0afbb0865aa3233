"""Short-time spectra and Welch power spectral densities of real and complex signals."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
lazy from scipy import fft


def compute_frequencies(frame_size: int, *, is_complex: bool) -> NDArray[np.float64]:
    """Return the bin frequencies of `compute_stft`, ascending, in cycles per sample."""
    if is_complex:
        return np.fft.fftshift(np.fft.fftfreq(frame_size))
    return np.fft.rfftfreq(frame_size)


def compute_stft(signal: NDArray[Any], frame_size: int) -> NDArray[Any]:
    """Compute Hann-windowed spectra, shaped ``(..., frames, bins)``, of the frames in ``signal``.

    The hop is a quarter of ``frame_size``, so the squared windows sum to a constant and an impulse
    has the same weight wherever it falls. The mean of ``abs(spectra)**2`` over frames is a power
    spectral density per cycle per sample, one-sided for a real signal.
    """
    window = np.sin(np.pi * (np.arange(frame_size) + 0.5) / frame_size) ** 2
    frames = sliding_window_view(signal, frame_size, axis=-1)[..., :: max(frame_size // 4, 1), :]
    if np.iscomplexobj(signal):
        return fft.fftshift(fft.fft(frames * (window / np.linalg.norm(window))), axes=-1)
    return fft.rfft(frames * (np.sqrt(2) * window / np.linalg.norm(window)))


def estimate_psd(
    signal: NDArray[Any], frame_size: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the frequencies and the Welch power spectral density along the last axis.

    A ``signal`` shorter than ``frame_size`` is zero-padded at both ends, and keeps its mean power.
    """
    length = signal.shape[-1]
    if length < frame_size:
        padding = [(0, 0)] * (signal.ndim - 1) + [(frame_size, frame_size)]
        spectra = compute_stft(np.pad(signal, padding), frame_size)
        frame_count = length / max(frame_size // 4, 1)
    else:
        spectra = compute_stft(signal, frame_size)
        frame_count = spectra.shape[-2]
    density = (spectra.real**2 + spectra.imag**2).sum(axis=-2) / frame_count
    return compute_frequencies(frame_size, is_complex=np.iscomplexobj(signal)), density
