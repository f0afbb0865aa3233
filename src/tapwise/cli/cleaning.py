"""What ``cancel`` and ``echo`` share: run a task into a file, and print its result."""

from collections.abc import Callable, Mapping
from pathlib import Path

from tapwise.cli import terminal
from tapwise.cli.outputs import stage_outputs
from tapwise.cli.summary import print_result
from tapwise.errors import ParameterError
lazy from tapwise.io.signals import FileSignal
lazy from tapwise.io.writers import SignalHeader, list_output_files, open_signal_writer
lazy from tapwise.plot.cancellation import overview
lazy from tapwise.report.cancellation import report as render_report
lazy from tapwise.tasks.results import CleaningResult


def run_task(
    task: Callable[..., CleaningResult],
    signals: Mapping[str, FileSignal],
    *,
    out: Path,
    report: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Run ``task`` on ``signals``, the last of which is d, and write its output to ``out``."""
    if report is not None and report.suffix.lower() not in (".html", ".png"):
        raise ParameterError(f"the name of the report {report} must end in .html or .png")
    *_, d = signals.values()
    is_complex = any(signal.dtype.kind == "c" for signal in signals.values())
    header = SignalHeader.from_signal(d, is_complex=is_complex)
    signal_files = list_output_files(out)
    files = signal_files if report is None else [*signal_files, report]
    inputs = [file for signal in signals.values() for file in signal.files]
    with stage_outputs(files, force=force, inputs=inputs) as staged:
        writer = open_signal_writer(staged[: len(signal_files)], header)
        with writer as sink, terminal.show_progress("Cancelling") as progress:
            result = task(*signals.values(), progress=progress, sink=sink)
        if report is not None and report.suffix.lower() == ".png":
            overview(result, sample_rate=d.rate).savefig(staged[-1])
        elif report is not None:
            page = render_report(result, sample_rate=d.rate, subtitle=d.description)
            staged[-1].write_text(page, encoding="utf-8", errors="replace")
    print_result(
        signals=signals,
        rows=result.summarize(d.rate),
        data=result.to_dict(),
        findings=result.findings,
        written=files,
        as_json=as_json,
    )
