"""Per-channel statistics of a signal source, from one pass in bounded memory."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.source import SignalSource, iter_block_ranges, read_block
from tapwise.errors import DataError

STATISTICS_BLOCK_SIZE = 1 << 14
MAX_AMPLITUDE = 1e150  # sums of squares stay finite
_OFFSET_Z_SCORE = 5.0  # a zero-mean white signal exceeds it once in two million


@dataclass(frozen=True, eq=False)
class SignalStatistics:
    """The mean and the level of a signal. Each array has a row per channel."""

    sample_count: int
    mean: NDArray[Any]
    peak_deviation: NDArray[np.float64]  # from the first sample; zero for a constant
    block_std: NDArray[np.float64]  # a column per `STATISTICS_BLOCK_SIZE` samples

    @classmethod
    def scan(cls, name: str, source: SignalSource) -> Self:
        """Read all of ``source``, so that a non-finite sample raises before any output is made."""
        sample_count = source.shape[-1]
        origin = np.atleast_2d(read_block(name, source, 0, 1))
        total, peak, block_stds = np.zeros_like(origin), np.zeros(origin.shape), []
        for start, stop in iter_block_ranges(0, sample_count, STATISTICS_BLOCK_SIZE):
            block = read_block(name, source, start, stop) - origin
            peak = np.maximum(peak, np.abs(block).max(axis=-1, keepdims=True))
            if peak.max() > MAX_AMPLITUDE:
                raise DataError(f"{name} has values beyond {MAX_AMPLITUDE:g}; scale it down")
            total += block.sum(axis=-1, keepdims=True)
            block_stds.append(block.std(axis=-1))
        return cls(sample_count, origin + total / sample_count, peak, np.transpose(block_stds))

    @property
    def is_constant(self) -> bool:
        return not self.peak_deviation.any()

    @property
    def scale(self) -> NDArray[np.float64]:
        """A divisor that brings each centred channel to a peak of about 1."""
        return np.where(self.peak_deviation > 0, self.peak_deviation, 1.0)

    @property
    def has_offset(self) -> NDArray[np.bool_]:
        """Whether each channel's mean differs significantly from zero."""
        standard_error = self.block_std.mean(axis=-1, keepdims=True) / np.sqrt(self.sample_count)
        return np.abs(self.mean) > _OFFSET_Z_SCORE * standard_error

    def find_loudest_segment(self, length: int, rows: range) -> range:
        """Return the ``length`` consecutive samples of ``rows`` with the highest mean level."""
        if len(rows) <= length:
            return rows
        first, last = (max(index, 0) // STATISTICS_BLOCK_SIZE for index in (rows.start, rows.stop))
        levels = (self.block_std / self.scale).sum(axis=0)[first : last + 1]
        window = np.ones(max(length // STATISTICS_BLOCK_SIZE, 1))
        skipped = int(np.convolve(levels, window, "valid").argmax()) if len(levels) else 0
        return rows[min(skipped * STATISTICS_BLOCK_SIZE, len(rows) - length) :][:length]
