"""Print what a command read, found and wrote."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tapwise.cli import terminal
lazy from tapwise.io.signals import FileSignal
lazy from tapwise.tasks.results import Finding, SummaryRow


def print_result(
    *,
    signals: Mapping[str, FileSignal],
    rows: Iterable[SummaryRow],
    data: Mapping[str, object],
    findings: Sequence[Finding],
    written: Sequence[Path],
    as_json: bool,
) -> None:
    """Print ``rows`` as text or ``data`` as JSON, with the inputs, findings and output files."""
    descriptions = {role: signal.description for role, signal in signals.items()}
    notes = list(dict.fromkeys(note for signal in signals.values() for note in signal.notes))
    files = [str(path) for path in written]
    if as_json:
        for note in notes:
            terminal.print_note(note)
        terminal.print_json({
            **data,
            "sample_rate": [*signals.values()][-1].rate,
            "findings": findings,
            "finding_codes": [finding.code for finding in findings],
            "read": descriptions,
            "notes": notes,
            "files": files,
        })  # fmt: skip
        return
    terminal.print_summary([
        *descriptions.items(),
        *(("Note", note) for note in notes),
        *rows,
        *(("Finding", finding) for finding in findings),
        *([("Wrote", ", ".join(files))] if files else []),
    ])  # fmt: skip
