"""Equalisation of a whole recording."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tapwise.dsp.source import (
    ProgressCallback,
    SignalLike,
    Sink,
    as_source,
    iter_block_ranges,
    read_block,
)
from tapwise.errors import DataError
from tapwise.tasks.equalize.config import MIN_ACQUISITION_SYMBOLS
from tapwise.tasks.equalize.constellation import resolve_constellation
from tapwise.tasks.equalize.result import Equalization, SymbolRecorder
from tapwise.tasks.equalize.stream import Equalizer

_EXCERPT_SYMBOLS = 4096


def equalize(
    received: SignalLike,
    constellation: str | ArrayLike = "qpsk",
    samples_per_symbol: float = 2,
    *,
    progress: ProgressCallback | None = None,
    sink: Sink | None = None,
    **settings: Any,
) -> Equalization:
    """Recover the symbols of a PSK, QAM or PAM signal, blindly or from training symbols.

    The channel, timing, clock offset, carrier, level and DC offset are all estimated. Check
    ``locked`` in the result: symbols that were received without lock are zero.

    Parameters
    ----------
    received
        Baseband samples, shaped (samples,) or (channels, samples), or a signal from `read_signal`.
    constellation, samples_per_symbol, **settings
        As for `Equalizer`: ``taps``, ``training``, ``method``, ``algorithm``, ``widely_linear``,
        ``decision_feedback``, ``carrier_recovery`` and ``outputs``.
    progress
        Receives the completed fraction.
    sink
        Receives the symbols block by block, in place of the result.
    """
    equalizer = Equalizer(constellation, samples_per_symbol, **settings)
    source = as_source("received", received)
    length = source.shape[-1]
    symbol_count = int(length / samples_per_symbol)
    if symbol_count < MIN_ACQUISITION_SYMBOLS:
        raise DataError(
            f"received has {symbol_count} symbols at samples_per_symbol={samples_per_symbol:g};"
            f" at least {MIN_ACQUISITION_SYMBOLS} are needed to verify a lock"
        )
    recorder = SymbolRecorder(resolve_constellation(constellation), symbol_count, sink)
    for start, stop in iter_block_ranges(0, length):
        recorder.append(equalizer.process(source[..., start:stop]))
        if progress is not None:
            progress(stop / length)
    recorder.append(equalizer.flush())

    fields = recorder.collect_fields(equalizer.failures)
    start = max(fields["locked_ranges"], key=np.diff, default=(0,))[0]
    positions = samples_per_symbol * np.arange(start, min(start + _EXCERPT_SYMBOLS, symbol_count))
    indices = positions.astype(int)
    excerpt = np.atleast_2d(read_block("received", source, indices[0], indices[-1] + 1))
    return Equalization(
        **fields,
        status=equalizer.status if fields["locked"] else None,
        constellation=equalizer.constellation,
        samples_per_symbol=samples_per_symbol,
        received_excerpt=excerpt[:, indices - indices[0]],
    )
