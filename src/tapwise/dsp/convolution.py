"""FFT convolution and correlation of real and complex signals."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
lazy from scipy import fft

_BLOCK_SAMPLES_PER_TAP = 7  # overlap-save then discards an eighth of each transform
_MIN_BLOCK_SIZE = 1024


class PaddedFft:
    """FFTs along the last axis, zero-padded to a fast size of at least ``length`` samples."""

    def __init__(self, length: int, *, is_complex: bool) -> None:
        self.size = fft.next_fast_len(length, real=True)
        self._forward, self._inverse = (fft.fft, fft.ifft) if is_complex else (fft.rfft, fft.irfft)

    def forward(self, signal: NDArray[Any]) -> NDArray[Any]:
        return self._forward(signal, self.size)

    def inverse(self, spectrum: NDArray[Any]) -> NDArray[Any]:
        return self._inverse(spectrum, self.size)


class ConvolutionOperator:
    """The data matrix X of ``inputs``, applied by overlap-save FFT convolution.

    ``inputs`` has a row per channel. Row n of X holds ``inputs[:, n + tap_count - 1 - k]`` for each
    tap k, so the first output needs ``tap_count - 1`` samples of history. Each transform
    yields ``block_size`` outputs, rounded up to a fast FFT size.
    """

    def __init__(self, inputs: NDArray[Any], tap_count: int, block_size: int | None = None) -> None:
        self.tap_count = tap_count
        self.row_count = inputs.shape[-1] - tap_count + 1
        max_block_size = max(_BLOCK_SAMPLES_PER_TAP * tap_count, _MIN_BLOCK_SIZE)
        block_count = math.ceil(self.row_count / max_block_size)
        length = math.ceil(self.row_count / block_count) + tap_count - 1
        length = length if block_size is None else block_size + tap_count - 1
        self._fft = PaddedFft(length, is_complex=np.iscomplexobj(inputs))
        self.block_size = self._fft.size - tap_count + 1  # outputs per transform
        padded = _pad_end(inputs, -self.row_count % self.block_size)
        blocks = sliding_window_view(padded, self._fft.size, axis=-1)[:, :: self.block_size]
        self._spectra = self._fft.forward(blocks)

    def convolve(self, taps: NDArray[Any]) -> NDArray[Any]:
        """Compute ``X @ taps`` for ``taps`` of shape ``(channels, tap_count)``."""
        tap_spectra = self._fft.forward(taps)
        product = self._spectra[0] * tap_spectra[0]
        for input_spectra, tap_spectrum in zip(self._spectra[1:], tap_spectra[1:], strict=True):
            product += input_spectra * tap_spectrum
        return self._fft.inverse(product)[:, self.tap_count - 1 :].ravel()[: self.row_count]

    def correlate(self, signal: NDArray[Any], *, by_block: bool = False) -> NDArray[Any]:
        """Compute ``Xᴴ @ signal`` shaped like the taps; ``by_block`` stacks the blocks' terms."""
        blocks = _pad_end(signal, -len(signal) % self.block_size).reshape(-1, self.block_size)
        product = self._spectra * self._fft.forward(blocks).conj()
        cross_spectra = product.swapaxes(0, 1) if by_block else product.sum(axis=1)
        return self._fft.inverse(cross_spectra)[..., self.tap_count - 1 :: -1].conj().copy()


def compute_moving_sum(signal: NDArray[Any], width: int) -> NDArray[Any]:
    """Sum every run of ``width`` consecutive samples along the last axis."""
    sums = np.cumsum(signal, axis=-1)
    return np.concatenate([sums[..., [width - 1]], sums[..., width:] - sums[..., :-width]], -1)


def _pad_end(signal: NDArray[Any], count: int) -> NDArray[Any]:
    """Append ``count`` zeros. `np.pad` has ten times the overhead on short signals."""
    return np.concatenate([signal, np.zeros((*signal.shape[:-1], count), signal.dtype)], axis=-1)
