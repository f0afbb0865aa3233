"""Band-limited interpolation on a uniform grid with any spacing."""

from collections.abc import Callable

import numpy as np

from tapwise.dsp.convolution import PaddedFft
from tapwise.dsp.source import iter_block_ranges
from tapwise.ops import Array

_TAPER_SIZE = 512  # at each end of a block; its errors stay within about 1/512 cycle of Nyquist
_BLOCK_SIZE = 15_000
_TOLERANCE = 1e-5  # of the Taylor series at the Nyquist frequency


def interpolate(
    read: Callable[[int, int], Array], first_position: float, spacing: float, count: int
) -> Array:
    """Evaluate a signal at ``first_position + spacing * arange(count)``, in samples.

    ``read(start, stop)`` returns its samples as ``(channels, stop - start)``, for any range. Each
    block is delayed by FFT to match the grid at its centre. A Taylor series, with derivatives from
    the same spectrum, covers the remaining fraction of a sample.
    """
    ramp = np.sin(np.pi / 2 * (np.arange(_TAPER_SIZE) + 0.5) / _TAPER_SIZE) ** 2
    blocks = []
    for first, last in iter_block_ranges(0, count, _BLOCK_SIZE):
        positions = first_position + spacing * np.arange(first, last)
        shift = positions[len(positions) // 2] % 1
        indices = np.rint(positions - shift).astype(int)
        fractions = positions - shift - indices
        start = int(indices[0]) - _TAPER_SIZE
        samples = read(start, int(indices[-1]) + _TAPER_SIZE + 2)
        samples[:, :_TAPER_SIZE] *= ramp
        samples[:, -_TAPER_SIZE:] *= ramp[::-1]

        transform = PaddedFft(samples.shape[1], is_complex=np.iscomplexobj(samples))
        spectrum = transform.forward(samples)
        derivative = 2j * np.pi * np.fft.fftfreq(transform.size)[: spectrum.shape[1]]
        terms, error = [spectrum * np.exp(derivative * shift)], 1.0
        while (error := error * np.pi * np.abs(fractions).max() / len(terms)) > _TOLERANCE:
            terms.append(terms[-1] * (derivative / len(terms)))
        *coefficients, values = transform.inverse(np.array(terms)).take(indices - start, axis=-1)
        for coefficient in reversed(coefficients):
            values = values * fractions + coefficient
        blocks.append(values)
    return np.concatenate(blocks, axis=-1)
