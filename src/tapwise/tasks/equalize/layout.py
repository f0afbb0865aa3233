"""The order of an equaliser's weights, and the delay line that matches it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapwise.engines.plan import PADDING
from tapwise.jit import Kernel
from tapwise.ops import Array


class TapLayout(NamedTuple):
    """The regressor of one output: a frame of ``stride`` elements per symbol, newest first.

    A frame holds the previous decision if ``has_feedback``, then ``oversampling`` samples of each
    row. The rows are the channels, followed by their conjugates if ``is_widely_linear``.
    """

    taps: int  # per row
    channels: int
    oversampling: int  # samples per symbol: 1 or 2
    is_widely_linear: bool = False
    has_feedback: bool = False

    @property
    def row_count(self) -> int:
        return self.channels * (1 + self.is_widely_linear)

    @property
    def stride(self) -> int:
        return self.has_feedback + self.oversampling * self.row_count

    @property
    def frame_count(self) -> int:
        return -(-self.taps // self.oversampling)

    @property
    def size(self) -> int:
        return self.taps * self.row_count + self.has_feedback * self.frame_count

    def get_sample_range(self, symbol_count: int) -> tuple[int, int]:
        """Return the samples that `build_delay_line` takes; sample 0 is the first symbol's."""
        stop = self.oversampling * (symbol_count - 1) + self.taps // 2 + 1
        return stop - self.oversampling * (symbol_count + self.frame_count), stop

    def build_delay_line(self, samples: Array, feedback: Array, lookback: int = 0) -> Array:
        """Interleave ``samples`` (channels, time) between margins of zeros.

        ``feedback`` holds the decisions, oldest first, that precede the first symbol by up to
        ``frame_count + 1`` symbols; it may continue into the block.
        """
        line = self._interleave(samples, lookback, is_planar=False).view(np.complex64)
        if self.has_feedback:
            frame_count = samples.shape[1] // self.oversampling
            slots = line[PADDING + frame_count * self.stride : PADDING : -self.stride]
            slots[: len(feedback)] = feedback[:frame_count]
        return line

    def build_planar_line(self, samples: Array) -> Array:
        """Return the real parts of a delay line without feedback, then its imaginary parts."""
        return self._interleave(samples, 1, is_planar=True)

    def _interleave(self, samples: Array, lookback: int, is_planar: bool) -> Array:
        frame_count = samples.shape[1] // self.oversampling
        length = (frame_count + 1 + lookback) * self.stride + 2 * PADDING
        line = np.zeros(2 * length, np.float32)
        step, imag_offset = (1, length) if is_planar else (2, 1)
        stop = PADDING + (frame_count + 1) * self.stride
        for row in range(self.row_count):
            channel = np.ascontiguousarray(samples[row % self.channels], np.complex64)
            sign = 1.0 if row < self.channels else -1.0
            for phase in range(self.oversampling):
                first = step * (stop - (phase + 1) * self.row_count + row)
                _scatter(
                    channel[phase:], self.oversampling, sign,
                    line, first, -step * self.stride, imag_offset,
                )  # fmt: skip
        return line

    def get_first_offset(self, symbol_count: int) -> int:
        """Return the delay line offset of the first symbol's regressor."""
        return PADDING + symbol_count * self.stride

    def build_regressors(self, line: Array, symbol_count: int) -> Array:
        """Return the regressors in a delay line as a matrix, with a row per symbol."""
        windows = sliding_window_view(line, self.size)
        return windows[self.get_first_offset(symbol_count) : PADDING : -self.stride].copy()

    def split_weights(self, weights: Array) -> tuple[Array, Array]:
        """Return the feedforward weights as (rows, taps), and the feedback weights."""
        is_feedback = np.zeros(self.size, bool)
        is_feedback[:: self.stride] = self.has_feedback
        return weights[~is_feedback].reshape(self.taps, self.row_count).T, weights[is_feedback]


def _scatter_samples(
    samples: Array, interval: int, sign: float, line: Array, first: int, step: int, imag_offset: int
) -> None:
    """Write every ``interval``-th sample to ``line``, with ``sign`` on its imaginary part."""
    for n in range((len(samples) + interval - 1) // interval):
        sample, index = samples[np.uintp(n * interval)], first + n * step
        line[np.uintp(index)] = sample.real
        line[np.uintp(index + imag_offset)] = np.float32(sign) * sample.imag


_scatter = Kernel(_scatter_samples, allocates=False)
