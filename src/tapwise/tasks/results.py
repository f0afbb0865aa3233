"""What the tasks' results share: findings, level histories, and summaries for terminal and page."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapwise.dsp.source import Sink
from tapwise.metrics import decibels
from tapwise.ops import Array, abs2

type SummaryRow = tuple[str, str]
"""A label and a formatted value."""

_MAX_SEGMENT_COUNT = 400
_MAX_REDUCTION_DB = 300.0  # about the range of float64; keeps a perfect cancellation finite
_MAX_EXCERPT_LENGTH = 1 << 19  # 11 s at 48 kHz
_MAX_EXCERPT_SIZE = 1 << 21  # over all channels
_SUMMARY_INTERVAL_COUNT = 5


class Finding(str):
    """A diagnostic message, with a stable ``code`` and the ``values`` that it quotes."""

    code: str
    values: frozendict[str, Any]

    def __new__(cls, code: str, message: str, /, **values: Any) -> Self:
        finding = super().__new__(cls, message)
        finding.code, finding.values = code, frozendict(values)
        return finding

    def __getnewargs_ex__(self) -> tuple[tuple[str, str], dict[str, Any]]:
        return (self.code, str(self)), dict(self.values)


@dataclass(frozen=True, eq=False)
class Levels:
    """Mean power of d and of the residual in short segments, with a row per output if several."""

    sample: Array  # the centre of each segment
    desired: Array
    residual: Array


@dataclass(frozen=True, eq=False)
class Comparison:
    """One quantity of d and of the output, along a shared last axis."""

    axis: Array
    before: Array
    after: Array


class LevelMeter:
    """Accumulates energy before and after processing, in memory independent of ``length``.

    The segment count is a multiple of ten, and segments have at least ``min_segment_length``
    samples, where ``length`` allows. Blocks may have a leading channel axis.
    """

    def __init__(self, length: int, *, min_segment_length: float) -> None:
        segments_per_tenth = max(min(_MAX_SEGMENT_COUNT, int(length / min_segment_length)) // 10, 1)
        segment_count = min(length, 10 * segments_per_tenth)
        self._edges = np.arange(segment_count + 1) * length // segment_count
        self._energies = np.zeros((2, segment_count))
        self.sample_count = 0

    def accumulate(self, before: Array, after: Array) -> None:
        """Accumulate the next block, which has at least one sample."""
        if not self.sample_count:
            self._energies = np.zeros((2, *before.shape[:-1], len(self._edges) - 1))
        start, self.sample_count = self.sample_count, self.sample_count + before.shape[-1]
        first, last = np.searchsorted(self._edges, [start, self.sample_count - 1], "right") - 1
        offsets = np.maximum(self._edges[first : last + 1] - start, 0)
        for energies, block in zip(self._energies, (before, after), strict=True):
            power = abs2(block) if np.iscomplexobj(block) else np.square(block, dtype=float)
            energies[..., first : last + 1] += np.add.reduceat(power, offsets, axis=-1)

    def compute_levels(self) -> Levels:
        before, after = self._energies / np.diff(self._edges)
        return Levels((self._edges[:-1] + self._edges[1:]) / 2, before, after)

    def compute_reduction_db(self, since: float = 0.0) -> Any:
        """The reduction from the fraction ``since`` of the recording to its end."""
        first = int(since * self._energies.shape[-1])
        return compute_power_ratio_db(*self._energies[..., first:].sum(axis=-1))


def compute_power_ratio_db(before: ArrayLike, after: ArrayLike) -> Any:
    """``before / after`` in dB, always finite, and 0 for silence. Scalars give a float."""
    ratio = np.divide(after, before, out=np.ones(np.shape(before)), where=np.greater(before, 0))
    ratio_db = np.minimum(0.0 - decibels(ratio), _MAX_REDUCTION_DB)
    return ratio_db if ratio_db.ndim else float(ratio_db)


@dataclass(frozen=True, kw_only=True, eq=False)
class CleaningResult:
    """A processed recording. With several outputs, signals and figures have a leading axis.

    Attributes
    ----------
    cleaned
        The output, as long as d and aligned with it. It is empty if a ``sink`` took the samples.
    reduction_db, final_reduction_db
        The power of d over that of the output, overall and in the last tenth. A removed offset
        does not count.
    findings
        Diagnostic messages, each with a ``code``.
    levels
        The power of d and of the output over time.
    excerpt
        Their samples in the middle of the recording, against the sample index.
    """

    cleaned: Any = field(repr=False)
    reduction_db: Any
    final_reduction_db: Any
    findings: tuple[Finding, ...] = ()
    levels: Levels = field(repr=False)
    excerpt: Comparison = field(repr=False)

    def summarize(self, sample_rate: float | None = None) -> list[SummaryRow]:
        """The main figures, as the terminal and the report show them."""
        overall, final = map(format_decibels, (self.reduction_db, self.final_reduction_db))
        powers = np.reshape(
            [self.levels.desired, self.levels.residual], (2, -1, len(self.levels.sample))
        )
        history = ", ".join(f"{value:z.1f}" for value in _split_reduction_db(powers.sum(axis=1)))
        return [
            ("Reduction", f"{overall} overall, {final} in the last tenth"),
            ("Over time", f"{history} dB"),
        ]

    def to_dict(self) -> dict[str, object]:
        """The figures that ``--json`` prints."""
        powers = np.array([self.levels.desired, self.levels.residual])
        return {
            "reduction_db": self.reduction_db,
            "final_reduction_db": self.final_reduction_db,
            "reduction_over_time_db": _split_reduction_db(powers),
        }


def _split_reduction_db(powers: Array) -> Array:
    """The reduction in equal intervals, from powers before and after shaped (2, ..., segments)."""
    intervals = np.array_split(powers, min(_SUMMARY_INTERVAL_COUNT, powers.shape[-1]), axis=-1)
    return compute_power_ratio_db(*np.stack([each.sum(axis=-1) for each in intervals], axis=-1))


class OutputRecorder:
    """Stores a task's output, or passes it to ``sink``, and measures it for a `CleaningResult`.

    ``shape`` is ``(samples,)`` or ``(outputs, samples)``. Levels are measured over segments of at
    least ``min_segment_length`` samples.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        sink: Sink | None,
        *,
        min_segment_length: float = 32,
    ) -> None:
        *channel_shape, length = shape
        self.meter, self._sink = LevelMeter(length, min_segment_length=min_segment_length), sink
        self._cleaned = np.empty((*channel_shape, length if sink is None else 0), dtype)
        channel_count = int(np.prod(channel_shape))
        excerpt_length = min(length, _MAX_EXCERPT_LENGTH, _MAX_EXCERPT_SIZE // channel_count)
        self._excerpt_start = (length - excerpt_length) // 2
        self._excerpt = np.zeros((2, *channel_shape, excerpt_length), dtype)

    def append(self, before: Array, after: Array, output: Array | None = None) -> None:
        """Measure the next block, and emit ``output``, which by default is ``after``."""
        start = self.meter.sample_count
        self.meter.accumulate(before, after)
        output = after if output is None else output
        if self._sink is None:
            self._cleaned[..., start : self.meter.sample_count] = output
        else:
            self._sink(output)
        offset = start - self._excerpt_start
        target = self._excerpt[..., max(offset, 0) : max(offset + before.shape[-1], 0)]
        for rows, block in zip(target, (before, output), strict=True):
            rows[...] = block[..., max(-offset, 0) :][..., : rows.shape[-1]]

    def collect_fields(self) -> dict[str, Any]:
        """The fields of a `CleaningResult`, except its findings."""
        indices = self._excerpt_start + np.arange(self._excerpt.shape[-1])
        return {
            "cleaned": self._cleaned,
            "reduction_db": self.meter.compute_reduction_db(),
            "final_reduction_db": self.meter.compute_reduction_db(since=0.9),
            "levels": self.meter.compute_levels(),
            "excerpt": Comparison(indices, *self._excerpt),
        }


def format_values(values: ArrayLike, specification: str) -> str:
    """One number, or the range of one per output, such as ``3.1 to 4.0``."""
    extremes = (format(value, specification) for value in np.quantile(np.ravel(values), [0, 1]))
    return " to ".join(dict.fromkeys(extremes))


def format_decibels(values_db: ArrayLike) -> str:
    return f"{format_values(values_db, 'z.1f')} dB"


def format_duration(sample_count: int, sample_rate: float | None) -> str:
    """Such as ``608 samples (38 ms)``."""
    text = f"{sample_count} sample{'s' * int(abs(sample_count) != 1)}"
    if not sample_rate or not sample_count:
        return text
    seconds = sample_count / sample_rate
    units = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
    unit = next((unit for unit, scale in units.items() if abs(seconds) >= scale), "ns")
    return f"{text} ({seconds / units[unit]:.4g} {unit})"


def format_lag_range(delay: int, tap_count: int) -> str:
    if tap_count == 1:
        return f"1 tap, at lag {delay}"
    return f"{tap_count} taps, at lags {delay} to {delay + tap_count - 1}"
