"""``tapwise reproduce``: rerun the papers' experiments, print the verdicts and write a report."""

from dataclasses import asdict
from pathlib import Path

lazy import soxr

from tapwise.cli import terminal
from tapwise.cli.outputs import Force, stage_outputs
from tapwise.errors import DataError, ParameterError
lazy from tapwise import papers
lazy from tapwise.io.signals import read_signal
lazy from tapwise.papers.experiments import ExperimentRunner
lazy from tapwise.report.papers import render_papers_report, summarize_verdicts
lazy from tapwise.scenarios.signals import Recording

SPEECH_PAPER = "cim-pnmcc"
SPEECH_RATE, MAX_SPEECH_SECONDS = 8000, 60  # the paper's rate; trials start within this duration
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000


def reproduce(
    paper: str | None = None,
    /,
    *,
    out: Path = Path("tapwise-papers"),
    speech: Path | None = None,
    seed: int = 0,
    json: bool = False,
    force: Force = False,
) -> None:
    """Rerun the experiments of a paper and test its claims.

    Parameters
    ----------
    paper
        cim-pnmcc, aclmk, combination or leaky-l0; by default all four.
    out
        The output directory, for report.html and each paper's main figure.
    speech
        A recording for the speech experiment of cim-pnmcc, in place of speech-like noise.
    seed
        Another seed gives other random trials.
    json
        Print the claims and their verdicts as one JSON object.
    """
    names = list(papers.PAPERS) if paper is None else [paper]
    papers.validate_paper_names(names)
    if speech and SPEECH_PAPER not in names:
        raise ParameterError(f"only {SPEECH_PAPER} has a speech experiment; leave out --speech")
    runner = ExperimentRunner(seed=seed, speech=_read_speech(speech) if speech else None)
    paths = [out / "report.html", *(out / f"{name}.png" for name in names)]
    inputs = [speech] if speech else []
    with stage_outputs(paths, force=force, inputs=inputs) as (report_path, *figure_paths):
        with terminal.show_progress("Running the experiments") as progress:
            reproductions = papers.reproduce_papers(names, runner, progress)
        report_path.write_text(render_papers_report(reproductions, seed), encoding="utf-8")
        for reproduction, figure_path in zip(reproductions, figure_paths, strict=True):
            if figure := reproduction.results[0].figure:
                figure.savefig(figure_path, format="png")
    if json:
        terminal.print_json(
            {entry.name: list(map(asdict, entry.claims)) for entry in reproductions}
        )
    else:
        _print_verdicts(reproductions)
    terminal.print_note(f"Wrote {paths[0]}")


def _read_speech(path: Path) -> Recording:
    """The start of the first channel at ``path``, resampled to `SPEECH_RATE`, at unit power."""
    signal = read_signal(path)
    rate = signal.rate or SPEECH_RATE
    if signal.dtype.kind == "c" or not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise DataError(
            f"{path} is not an audio recording; --speech needs real samples, "
            f"at {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        )
    terminal.print_note(f"Speech: {signal.description}")
    first_channel = signal.fetch(0, min(signal.length, round(rate * MAX_SPEECH_SECONDS)))[0]
    return Recording(soxr.resample(first_channel, rate, SPEECH_RATE), variance=1.0)


def _print_verdicts(reproductions: list[papers.Reproduction]) -> None:
    for reproduction in reproductions:
        terminal.print_line(
            f"{reproduction.name}: {summarize_verdicts(reproduction)}", style="bold"
        )
        for claim in reproduction.claims:
            color = "green" if claim.holds else "red"
            terminal.print_line(f"  {claim.verdict:<15}{claim.statement}", style=color)
            terminal.print_line(f"  {'':<15}{claim.evidence}", style="dim")
        terminal.print_line()
