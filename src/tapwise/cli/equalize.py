"""``tapwise equalize``."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

from cyclopts import Parameter
lazy import numpy as np

import tapwise as tw
from tapwise.cli import FAILED, options, terminal
from tapwise.cli.outputs import Force, stage_outputs
from tapwise.cli.summary import print_result
from tapwise.errors import ParameterError
lazy from tapwise.dsp.source import BLOCK_SIZE
lazy from tapwise.io.signals import FileSignal, read_signal
lazy from tapwise.io.writers import SignalHeader, list_output_files, open_signal_writer
lazy from tapwise.ops import Array
lazy from tapwise.plot.equalization import plot_overview
lazy from tapwise.report.equalization import render_report
lazy from tapwise.tasks.equalize import Equalization
lazy from tapwise.validation import require_positive


class _NoLockError(Exception):
    """Discards the staged symbol file."""


def equalize(
    received: Path,
    /,
    *,
    constellation: str,
    samples_per_symbol: Annotated[float | None, Parameter(alias="--sps")] = None,
    symbol_rate: float | None = None,
    out: Path | None = None,
    report: options.ReportFile = None,
    training: Path | None = None,
    taps: options.Taps = None,
    method: Literal["dd", "cma", "rde", "mma"] = "dd",
    algorithm: str | None = None,
    widely_linear: Annotated[bool | None, Parameter(negative="--no-widely-linear")] = None,
    decision_feedback: bool = False,
    carrier_recovery: Annotated[bool, Parameter(negative="--no-carrier-recovery")] = True,
    outputs: int | None = None,
    force: Force = False,
    json: options.Json = False,
    column: str | None = None,
    reading: options.ReadOptionsGroup = options.DEFAULT_READ_OPTIONS,
) -> int:
    """Recover the symbols of a PSK, QAM or PAM signal. Exits with status 1 if it cannot lock.

    Parameters
    ----------
    received
        Baseband samples: SigMF, raw I/Q or another format. Channels may be polarisations.
    constellation
        bpsk, qpsk, a name such as 8psk, 16qam or pam4, or a file of points.
    samples_per_symbol
        At least 1, and not necessarily whole.
    symbol_rate
        In symbols per second, in place of --samples-per-symbol.
    out
        Where to write the symbols: .cf32, .sigmf-data, .npy, .csv or .wav.
    training
        A file of the first transmitted symbols.
    method
        The tracking error: decision-directed, constant-modulus, radius-directed or multi-modulus.
    algorithm
        The gradient algorithm that tracks, such as nmcc:step=0.02. See 'tapwise algorithms'.
    widely_linear
        Correct I/Q imbalance and skew. By default, if that reduces the error.
    decision_feedback
        Subtract the interference of past symbols.
    carrier_recovery
        Track the carrier's frequency and phase.
    outputs
        The number of transmitted streams. By default one per channel.
    column
        The columns or channels to read: a name, or a number from 1. I and Q: 1+2j.
    """
    if (samples_per_symbol is None) == (symbol_rate is None):
        raise ParameterError("give either --samples-per-symbol or --symbol-rate")
    if report is not None and report.suffix.lower() not in (".html", ".png"):
        raise ParameterError(f"the name of the report {report} must end in .html or .png")
    signal = read_signal(received, column, reading)
    signals = {"training": read_signal(training)} if training else {}
    if Path(constellation).suffix:
        signals["points"] = read_signal(constellation)
    if symbol_rate is not None:
        require_positive(symbol_rate=symbol_rate)
        samples_per_symbol = signal.require_rate() / symbol_rate
    assert samples_per_symbol is not None
    settings = {
        "constellation": np.asarray(signals["points"]) if "points" in signals else constellation,
        "training": np.asarray(signals["training"]) if training else None,
        "samples_per_symbol": samples_per_symbol,
        "taps": taps,
        "method": method,
        "algorithm": options.parse_optional_algorithm(algorithm),
        "widely_linear": widely_linear,
        "decision_feedback": decision_feedback,
        "carrier_recovery": carrier_recovery,
        "outputs": outputs,
    }
    signals["received"] = signal
    inputs = [file for each in signals.values() for file in each.files]
    symbol_files, report_files = list_output_files(out) if out else [], [report] if report else []

    # The report is staged separately, since it is also written when there is no lock.
    with stage_outputs(report_files, force=force, inputs=inputs) as staged_report:
        try:
            with stage_outputs(symbol_files, force=force, inputs=inputs) as staged:
                result = _equalize_to_files(signal, settings, staged)
                if staged_report:
                    _write_report(result, signal, staged_report[0])
                if not result.locked:
                    raise _NoLockError
        except _NoLockError:
            symbol_files = []
    print_result(
        signals=signals,
        rows=result.summarize(signal.rate),
        data=result.to_dict(),
        findings=result.findings,
        written=[*symbol_files, *report_files],
        as_json=json,
    )
    return 0 if result.locked else FAILED


def _equalize_to_files(
    signal: FileSignal, settings: dict[str, Any], files: list[Path]
) -> Equalization:
    """Run `equalize`. The symbols are spooled to disk, since a header needs their count."""
    with TemporaryFile(dir=files[0].parent if files else None) as spool:

        def spool_symbols(symbols: Array) -> None:
            if files:
                spool.write(symbols.T.tobytes())

        with terminal.show_progress("Equalising") as progress:
            result = tw.equalize(signal, **settings, progress=progress, sink=spool_symbols)
        if not (files and result.locked):
            return result
        channels, dtype = len(result.symbol_excerpt), result.symbols.dtype
        header = SignalHeader(
            length=result.symbol_count,
            is_complex=dtype.kind == "c",
            rate=signal.rate and signal.rate / result.samples_per_symbol,
            channels=channels,
        )
        spool.seek(0)
        with open_signal_writer(files, header) as write_block:
            while data := spool.read(BLOCK_SIZE * channels * dtype.itemsize):
                block = np.frombuffer(data, dtype).reshape(-1, channels).T
                write_block(block if channels > 1 else block[0])
    return result


def _write_report(result: Equalization, signal: FileSignal, path: Path) -> None:
    if path.suffix.lower() == ".png":
        plot_overview(result, sample_rate=signal.rate).savefig(path)
    else:
        page = render_report(result, sample_rate=signal.rate, subtitle=signal.description)
        path.write_text(page, encoding="utf-8", errors="replace")
