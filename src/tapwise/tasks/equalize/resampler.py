"""Buffers the received signal, and resamples it at the symbol clock."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import i0

from tapwise.jit import Kernel
from tapwise.jit.vectors import load, make_complex, multiply_add, reduce_sum, zero_like
from tapwise.ops import Array

KERNEL_RADIUS = 8  # of the interpolator, in samples at the lower of the two rates

_PHASE_COUNT = 1024  # per sample at that rate; the rounding error is below -60 dB
_KAISER_BETA = 6.0
_WIDTH = 8


class Resampler:
    """Reads ``(x - offset) * gain`` at ``position + spacing * k``, in input samples.

    The passband is centred on ``center``, in cycles per input sample, so a carrier offset is
    neither attenuated nor removed. Samples outside the stream are zero, as are impulses, whose
    normalised power exceeds ``max_power``.
    """

    def __init__(self, channels: int, nominal_spacing: float) -> None:
        self.nominal_spacing = self.spacing = nominal_spacing
        self.position, self.center, self.length = 0.0, 0.0, 0
        self.offset, self.gain = np.zeros((channels, 1), complex), 1.0
        self.max_power = math.inf
        self._blocks: list[Array] = [np.zeros((channels, 0), np.complex64)]
        self._first_index = 0  # of the buffer, in the stream

    def append(self, block: Array) -> None:
        self._blocks.append(block.astype(np.result_type(block, np.complex64), order="C"))
        self.length += block.shape[1]

    def discard_before(self, index: int) -> None:
        if index > self._first_index:
            count = min(index, self.length) - self._first_index
            self._blocks = [self._join_blocks()[:, count:]]
            self._first_index += count

    def get_buffered(self, start: int, stop: int) -> Array:
        """Return a view of those input samples ``start:stop`` that the buffer holds."""
        first, last = (max(index - self._first_index, 0) for index in (start, stop))
        return self._join_blocks()[:, first:last]

    def read(self, start: int, stop: int) -> Array:
        """Return the output samples ``start:stop``, counted from ``position``."""
        first = self.position + start * self.spacing
        if self.spacing == 1 and first.is_integer():
            return self._read_normalized(int(first), int(first) + stop - start)
        table = _design_polyphase_table(max(self.nominal_spacing, 1.0), self.center)
        origin = math.floor(first) - table.shape[1] // 2 + 1
        length = math.ceil((stop - start) * self.spacing) + table.shape[1] + 2
        output = np.empty((len(self.offset), stop - start), np.complex64)
        for samples, row in zip(
            self._read_normalized(origin, origin + length), output, strict=True
        ):
            _interpolate(samples, table.ravel(), len(table) - 1, first % 1, self.spacing, row)
        return output

    def _read_normalized(self, start: int, stop: int) -> Array:
        buffered = self.get_buffered(start, stop)
        normalized = np.zeros((len(buffered), stop - start), np.complex64)
        destinations = normalized[:, max(self._first_index - start, 0) :]
        for samples, offset, row in zip(buffered, self.offset.flat, destinations, strict=True):
            _normalize(np.ascontiguousarray(samples), offset, self.gain, self.max_power, row)
        return normalized

    def _join_blocks(self) -> Array:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks, axis=1)]
        return self._blocks[0]


@lru_cache(maxsize=4)
def _design_polyphase_table(decimation: float, center: float) -> Array:
    """Return a Kaiser-windowed band-pass sinc, with a row per fractional delay from 0 to 1."""
    radius = math.ceil(2 * KERNEL_RADIUS * decimation / _WIDTH) * _WIDTH // 2
    phases = np.linspace(0, 1, math.ceil(_PHASE_COUNT / decimation) + 64)
    time = phases[:, None] - np.arange(1 - radius, radius + 1)
    window = i0(_KAISER_BETA * np.sqrt(1 - (time / radius) ** 2)) / i0(_KAISER_BETA)
    table = np.sinc(time / decimation) / decimation * window * np.exp(2j * np.pi * center * time)
    return table.astype(np.complex64)


def _normalize_row(
    samples: Array, offset: complex, gain: float, max_power: float, output: Array
) -> None:
    for n in range(len(samples)):
        real, imag = (samples[n].real - offset.real) * gain, (samples[n].imag - offset.imag) * gain
        if real * real + imag * imag <= max_power:
            output[n] = make_complex(real, imag)


def _interpolate_row(
    samples: Array, table: Array, phase_count: int, first: float, spacing: float, output: Array
) -> None:
    length = len(table) // (phase_count + 1)
    for n in range(len(output)):
        position = first + n * spacing
        index = int(position)
        row = int((position - index) * phase_count + 0.5) * length
        total = zero_like(load(samples, 0, _WIDTH))
        for tap in range(0, length, _WIDTH):
            total = multiply_add(
                total, load(table, row + tap, _WIDTH), load(samples, index + tap, _WIDTH)
            )
        output[n] = reduce_sum(total)


_normalize = Kernel(_normalize_row, allocates=False)
_interpolate = Kernel(_interpolate_row, allocates=False)
