"""The result of `equalize`, and the recorder that measures it block by block."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tapwise.dsp.source import Sink
from tapwise.metrics import decibels
from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.constellation import Constellation
from tapwise.tasks.equalize.stream import EqualizerStatus
from tapwise.tasks.equalize.verification import create_no_signal_finding
from tapwise.tasks.results import Finding, SummaryRow, format_decibels, format_values

_MAX_INTERVAL_COUNT = 400
_MIN_INTERVAL_LENGTH = 128
_EXCERPT_LENGTH = 8192  # symbols
_MIN_ERROR_POWER = 1e-15  # the resolution of single precision


@dataclass(frozen=True, eq=False)
class EvmHistory:
    """The EVM in intervals of equal length, with a row per output; NaN where there was no lock."""

    symbol: Array  # the centre of each interval
    evm: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Equalization:
    """Equalised symbols. With several outputs, symbols and their figures have a leading axis.

    Attributes
    ----------
    symbols
        At unit power and without the carrier, and exactly zero where there was no lock. It is empty
        if a ``sink`` took the symbols.
    locked
        Whether any symbols were recovered.
    locked_ranges
        The ``(start, stop)`` indices of each run of recovered symbols.
    evm
        The RMS distance of the recovered symbols from the nearest point; NaN without lock.
    status
        The weights, carrier offset and clock drift of the last lock, or None.
    received_excerpt, symbol_excerpt
        Input samples at the symbol rate, and recovered symbols, for constellation diagrams.
    """

    symbols: Any = field(repr=False)
    locked: bool
    locked_ranges: tuple[tuple[int, int], ...]
    symbol_count: int
    evm: Any
    findings: tuple[Finding, ...]
    status: EqualizerStatus | None = field(repr=False)
    constellation: Array = field(repr=False)
    samples_per_symbol: float = field(repr=False)
    evm_history: EvmHistory = field(repr=False)
    received_excerpt: Array = field(repr=False)
    symbol_excerpt: Array = field(repr=False)

    @property
    def snr_db(self) -> Any:
        """The modulation error ratio, ``-20 log10(evm)``."""
        return -decibels(np.square(self.evm))

    @property
    def valid(self) -> Array:
        """Whether each symbol was recovered."""
        mask = np.zeros(self.symbol_count, bool)
        for start, stop in self.locked_ranges:
            mask[start:stop] = True
        return mask

    @property
    def decisions(self) -> Array:
        """The nearest point of the constellation to each symbol, and zero without lock."""
        points = Constellation(self.constellation).decide(self.symbols)
        return (points if np.iscomplexobj(self.symbols) else points.real) * (self.symbols != 0)

    def summarize(self, sample_rate: float | None = None) -> list[SummaryRow]:
        """The main figures, as the terminal and the report show them."""
        if self.status is None:
            return [("Lock", "no")]
        recovered = sum(stop - start for start, stop in self.locked_ranges)
        outputs, _, taps = self.status.weights.shape
        structure = [f"{taps} taps", f"{outputs} output{'s' * (outputs > 1)}"]
        structure += ["widely linear"] * self.status.widely_linear
        structure += ["decision feedback"] * bool(self.status.feedback_weights.size)
        offset = self.status.frequency_offset * (sample_rate or 1)
        rows = [
            ("Lock", f"yes, for {recovered:,} of {self.symbol_count:,} symbols"),
            (
                "EVM",
                f"{format_values(100 * self.evm, '.1f')}% (SNR {format_decibels(self.snr_db)})",
            ),
            ("Equaliser", ", ".join(structure)),
            (
                "Carrier offset",
                f"{offset:z,.0f} Hz" if sample_rate else f"{offset:z.5f} cycles per sample",
            ),
        ]
        if self.status.drift_ppm is not None:
            rows.append(("Clock offset", f"{self.status.drift_ppm:z.0f} ppm"))
        return rows

    def to_dict(self) -> dict[str, object]:
        """The figures that ``--json`` prints."""
        data: dict[str, object] = {
            "locked": self.locked,
            "locked_ranges": self.locked_ranges,
            "symbol_count": self.symbol_count,
        }
        if self.status is not None:
            data |= {
                "evm": self.evm,
                "snr_db": self.snr_db,
                "taps": self.status.weights.shape[-1],
                "widely_linear": self.status.widely_linear,
                "frequency_offset": self.status.frequency_offset,
                "drift_ppm": self.status.drift_ppm,
            }
        return data


class SymbolRecorder:
    """Stores symbols, or passes them to ``sink``, and measures about ``expected_count`` of them."""

    def __init__(
        self, constellation: Constellation, expected_count: int, sink: Sink | None
    ) -> None:
        self._constellation, self._sink = constellation, sink
        self._interval = max(expected_count // _MAX_INTERVAL_COUNT, _MIN_INTERVAL_LENGTH)
        self._excerpt_stride = max(expected_count // _EXCERPT_LENGTH, 1)
        self._blocks: list[Array] = []
        self._excerpts: list[Array] = []
        self._sums: list[tuple[Array, Array, Array]] = []  # interval index, count, error energy
        self._edges: list[int] = []  # alternately the start and the stop of a locked range
        self.count = 0

    def append(self, symbols: Array) -> None:
        self._blocks.append(symbols if self._sink is None else symbols[..., :0].copy())
        rows = np.atleast_2d(symbols)
        if not rows.size:
            return
        if self._sink is not None:
            self._sink(symbols)
        is_valid = (rows != 0).any(axis=0)
        changes = np.diff(is_valid, prepend=bool(len(self._edges) % 2))
        self._edges += (self.count + np.flatnonzero(changes)).tolist()
        errors = abs2(rows - self._constellation.decide(rows)) * is_valid
        offsets = np.unique(
            [0, *range(-self.count % self._interval, len(is_valid), self._interval)]
        )
        self._sums.append((
            (self.count + offsets) // self._interval,
            np.add.reduceat(is_valid, offsets, dtype=int),
            np.add.reduceat(errors, offsets, axis=1),
        ))  # fmt: skip
        sampled = slice(None, None, self._excerpt_stride)
        self._excerpts.append(rows[:, sampled][:, is_valid[sampled]])
        self.count += len(is_valid)

    def collect_fields(self, failures: tuple[Finding, ...]) -> dict[str, Any]:
        """The fields of an `Equalization` that derive from the symbols."""
        symbols = np.concatenate(self._blocks, axis=-1)
        output_count = len(np.atleast_2d(symbols))
        counts = np.zeros(-(-self.count // self._interval))
        energies = np.zeros((output_count, len(counts)))
        for indices, count, energy in self._sums:
            counts[indices] += count
            energies[:, indices] += energy
        with np.errstate(invalid="ignore"):
            history = np.sqrt(energies / counts + _MIN_ERROR_POWER)
            evm = np.sqrt(energies.sum(axis=1) / counts.sum() + _MIN_ERROR_POWER)
        edges = [*self._edges, self.count]
        ranges = tuple(zip(edges[::2], edges[1::2], strict=False))
        return {
            "symbols": symbols,
            "locked": bool(ranges),
            "locked_ranges": ranges,
            "symbol_count": self.count,
            "evm": evm if output_count > 1 else float(evm[0]),
            "findings": self._list_findings(ranges, float(evm.max()), failures),
            "evm_history": EvmHistory((np.arange(len(counts)) + 0.5) * self._interval, history),
            "symbol_excerpt": np.hstack([np.zeros((output_count, 0)), *self._excerpts]),
        }

    def _list_findings(
        self, ranges: tuple[tuple[int, int], ...], evm: float, failures: tuple[Finding, ...]
    ) -> tuple[Finding, ...]:
        if not ranges:
            return failures[:1] or (create_no_signal_finding(1),)
        findings = [failure for failure in failures if failure.code == "diverged"]
        if erased := self.count - sum(stop - start for start, stop in ranges):
            message = f"{erased:,} symbols were received without lock, and are set to zero."
            findings.append(Finding("erased", message, symbol_count=erased))
        if len(ranges) > 1:
            message = (
                f"Lock was acquired {len(ranges)} times, again at symbol {ranges[1][0]:,}. The"
                " phase, delay and order of the outputs may differ after each."
            )
            findings.append(Finding("reacquired", message, lock_count=len(ranges)))
        if evm**2 > self._constellation.open_eye_error:
            message = (
                "The SNR is low for this constellation: expect symbol errors of 1% or"
                " more, and a true EVM above the measured one."
            )
            findings.append(Finding("low_snr", message, evm=evm))
        return tuple(findings)
