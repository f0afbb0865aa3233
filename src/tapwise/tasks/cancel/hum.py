"""`remove_hum`: detect mains hum without a reference, track its drift, and subtract it."""

import math
from collections.abc import Iterator

import numpy as np

from tapwise import limits
from tapwise.dsp.source import (
    ProgressCallback,
    SignalLike,
    SignalSource,
    Sink,
    as_source,
    is_complex,
    iter_block_ranges,
)
from tapwise.errors import DataError
from tapwise.estimation.conditioning import ConditionedSignal
from tapwise.tasks.cancel.mains import detect_lines, estimate_hum, score_comb, select_comb
from tapwise.tasks.cancel.result import Cancellation, Subtractor
from tapwise.tasks.results import Finding, compute_power_ratio_db
from tapwise.validation import require_integer, require_positive

_MAINS_FREQUENCIES = (50.0, 60.0)
# EN 50160 holds a grid within 1%. The nearest equal-tempered note, 49 Hz, is 2% away.
_MAINS_TOLERANCE, _GIVEN_FREQUENCY_TOLERANCE = 0.01, 0.02
_DEFAULT_HARMONIC_COUNT, _MAX_HARMONIC_COUNT = 60, 200
_MIN_CYCLE_COUNT = 16
_SECTION_CYCLE_COUNT, _MAX_SECTION_SIZE = 1500, 1 << 21  # the size counts all channels
_OVERLAP_FRACTION = 1 / 6  # of a section, read on each side so that sections join smoothly


def remove_hum(
    d: SignalLike,
    *,
    sample_rate: float,
    frequency: float | None = None,
    harmonics: int | None = None,
    progress: ProgressCallback | None = None,
    sink: Sink | None = None,
) -> Cancellation:
    """Remove mains hum and its harmonics from ``d``, with no reference.

    The hum is modelled and subtracted, which avoids the ringing and phase shift of a notch filter.
    Only harmonics that are present are removed. The offset is kept.

    Parameters
    ----------
    d
        One signal, or a row per channel. Channels share one estimate of the mains phase.
    sample_rate
        In hertz.
    frequency
        The fundamental, to within 2%. By default it is detected within 1% of 50 or 60 Hz.
    harmonics
        The highest order to consider. By default 60.
    progress, sink
        As in `cancel`.
    """
    require_positive(sample_rate=sample_rate)
    if frequency is not None:
        require_positive(frequency=frequency)
    if harmonics is not None:
        require_integer(1, _MAX_HARMONIC_COUNT, harmonics=harmonics)
    source = as_source("d", d)
    nominals = _select_nominals(
        source, (frequency,) if frequency else _MAINS_FREQUENCIES, sample_rate
    )
    tolerance = _GIVEN_FREQUENCY_TOLERANCE if frequency else _MAINS_TOLERANCE
    max_order = harmonics or _DEFAULT_HARMONIC_COUNT
    signal = ConditionedSignal.scan("d", source)
    statistics = signal.statistics
    subtractor = Subtractor(source, float, sink, statistics.mean)
    energies = np.zeros((2, len(statistics.mean)))  # of the hum, and of its estimation error
    best_score, clearest, lone_line = 0.0, None, None
    for rows, extended in _iter_sections(source, nominals[0]):
        section = signal.read_normalized(extended.start, extended.stop)
        combs = [select_comb(detect_lines(section, f, tolerance, max_order)) for f in nominals]
        comb = max(combs, key=score_comb)
        kept = slice(rows.start - extended.start, rows.stop - extended.start)
        waveform = np.zeros((len(section), len(rows)))
        if len(comb) == 1 and comb[0].order > 1 and frequency is None:
            lone_line = comb[0]
        elif comb:
            hum = estimate_hum(section, comb[0], max_order)
            waveform = hum.waveform[:, kept]
            energies += np.square(waveform).sum(axis=-1), hum.error_power * len(rows)
            if score_comb(comb) > best_score:
                best_score, clearest = score_comb(comb), hum
        subtractor.subtract(waveform * statistics.scale, section[:, kept] * statistics.scale)
        if progress is not None:
            progress(rows.stop / source.shape[-1])

    if clearest is None or not clearest.removed_orders:
        tone = lone_line and lone_line.order * lone_line.fundamental * sample_rate
        finding = _describe_absence([f * sample_rate for f in nominals], tolerance, tone)
        return subtractor.build_result(d, findings=(finding,))
    hum_frequency = clearest.frequency * sample_rate
    return subtractor.build_result(
        d,
        hum_frequency=hum_frequency,
        interference_reduction_db=compute_power_ratio_db(*energies.reshape(2, *source.shape[:-1])),
        findings=_describe_hum(hum_frequency, clearest.removed_orders, clearest.kept_orders),
    )


def _iter_sections(source: SignalSource, nominal: float) -> Iterator[tuple[range, range]]:
    """Yield the rows of each section, and those rows extended by the overlap on both sides."""
    length = source.shape[-1]
    max_size = max(
        _MAX_SECTION_SIZE * length // math.prod(source.shape), 8 * _MIN_CYCLE_COUNT / nominal
    )
    size = int(min(_SECTION_CYCLE_COUNT / nominal, max_size))
    overlap = int(_OVERLAP_FRACTION * size)
    for start, stop in iter_block_ranges(0, length, size):
        last = min(stop + overlap, length)
        yield range(start, stop), range(max(min(start, last - size) - overlap, 0), last)


def _select_nominals(
    source: SignalSource, frequencies: tuple[float, ...], sample_rate: float
) -> list[float]:
    """Those of ``frequencies`` that ``source`` can contain, in cycles per sample."""
    lowest, length = frequencies[0], source.shape[-1]
    if is_complex(source):
        raise DataError("d is complex, but hum is real; pass [d.real, d.imag] as two channels")
    if sample_rate > limits.MAX_HUM_PERIOD * lowest:
        raise DataError(
            f"a cycle of hum at {lowest:g} Hz would take over {limits.MAX_HUM_PERIOD} samples;"
            " resample d to a lower rate first"
        )
    if sample_rate < 2 * lowest:
        raise DataError(
            f"sample_rate={sample_rate:g} Hz is too low for hum at {lowest:g} Hz;"
            " check the rate, or give the aliased frequency as frequency="
        )
    if length * lowest < _MIN_CYCLE_COUNT * sample_rate:
        raise DataError(
            f"d lasts {length / sample_rate:.3g} s, too short to detect hum;"
            f" it needs {_MIN_CYCLE_COUNT / lowest:.3g} s"
        )
    return [each / sample_rate for each in frequencies if 2 * each <= sample_rate]


def _describe_absence(frequencies: list[float], tolerance: float, tone: float | None) -> Finding:
    searched = " or ".join(f"{each:g}" for each in frequencies)
    message = f"No hum was found within {tolerance:.0%} of {searched} Hz, so nothing was removed."
    if tone is not None:
        message += (
            f" The tone at {tone:.1f} Hz has no other harmonic of the mains beside it;"
            " give it as frequency= (--mains) to remove it."
        )
    return Finding("no_hum", message, frequencies=frequencies, tone=tone)


def _describe_hum(
    frequency: float, removed_orders: tuple[int, ...], kept_orders: tuple[int, ...]
) -> tuple[Finding, ...]:
    message = f"Removed the harmonics of order {', '.join(map(str, removed_orders))}."
    tones = (order * frequency for order in kept_orders)
    return Finding("hum_harmonics", message, orders=removed_orders), *(
        Finding(
            "tone_kept",
            f"The tone at {tone:.0f} Hz is too strong to be hum, and was kept.",
            frequency=tone,
        )
        for tone in tones
    )
