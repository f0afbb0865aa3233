"""Run a `Filter` over a recording, block by block."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tapwise.dsp.source import SignalSource, iter_block_ranges, read_centered
from tapwise.errors import DivergenceError
from tapwise.filter import Filter


def run_filter(
    adaptive_filter: Filter,
    x: SignalSource,
    d: SignalSource,
    *,
    lags: range,
    rows: range,
    adapt_rows: range,
    x_offset: ArrayLike = 0.0,
    d_offset: ArrayLike = 0.0,
) -> Iterator[tuple[range, NDArray[Any], NDArray[Any]]]:
    """Yield the rows, the a priori output and ``d - d_offset`` for each block of ``rows``.

    The filter's input is ``x - x_offset`` delayed by ``lags.start``, and zero outside the
    recording. Its delay line is first filled with the samples before ``rows``, so one filter can
    be run over several ranges in any order. It adapts only on ``adapt_rows``.
    """

    def read_input(start: int, stop: int) -> NDArray[Any]:
        return read_centered("x", x, start - lags.start, stop - lags.start, x_offset)

    has_no_history = rows.start <= lags.start and not np.any(adaptive_filter.weights)
    if not has_no_history:
        history = read_input(rows.start - len(lags), rows.start)
        adaptive_filter.process(history, np.zeros(len(lags)), adapt=False)
    for start, stop in iter_block_ranges(rows.start, rows.stop):
        desired = read_centered("d", d, start, stop, d_offset)[0]
        indices = np.arange(start, stop)
        adapt = (indices >= adapt_rows.start) & (indices < adapt_rows.stop)
        try:
            output = adaptive_filter.process(read_input(start, stop), desired, adapt=adapt).output
        except DivergenceError as error:
            prefix = f"in the block that starts at sample {start}, " if start else ""
            raise DivergenceError(f"{prefix}{error}", start + error.sample) from None
        yield range(start, stop), output, desired
