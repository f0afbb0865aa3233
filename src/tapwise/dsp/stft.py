"""Short-time Fourier transform with half-overlapping frames, for real and complex signals."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapwise.dsp.convolution import PaddedFft
from tapwise.ops import Array


def split_frames(signal: Array, hop: int) -> Array:
    """Frames of ``2 * hop`` samples along the last axis, zero-padded so two cover each sample."""
    padding = [(0, 0)] * (signal.ndim - 1) + [(hop, hop + -signal.shape[-1] % hop)]
    return sliding_window_view(np.pad(signal, padding), 2 * hop, axis=-1)[..., ::hop, :]


def overlap_add(frames: Array, length: int) -> Array:
    """Sum frames laid out as by `split_frames` into a signal of ``length`` samples."""
    hop = frames.shape[-1] // 2
    summed = frames[..., :-1, hop:] + frames[..., 1:, :hop]
    return summed.reshape(*frames.shape[:-2], -1)[..., :length]


class Stft(PaddedFft):
    """STFT with a sine window of ``size`` samples, a power of two. It rejects the signal's mean."""

    def __init__(self, size: int, *, is_complex: bool) -> None:
        super().__init__(size, is_complex=is_complex)
        self.bins_per_sample = 2 if is_complex else 1
        # The squares of two half-overlapping sine windows sum to one.
        self._window = np.sin(np.pi * (np.arange(size) + 0.5) / size)

    def analyze(self, signal: Array) -> Array:
        """Spectra shaped ``(..., frames, bins)``."""
        return self.forward(split_frames(_remove_mean(signal), self.size // 2) * self._window)

    def synthesize(self, spectra: Array, length: int) -> Array:
        """The inverse of `analyze`, and also its adjoint."""
        return _remove_mean(overlap_add(self.inverse(spectra) * self._window, length))


def _remove_mean(signal: Array) -> Array:
    return signal - signal.mean(axis=-1, keepdims=True)
