"""The report on the papers: for each, its claims and then the experiments behind them."""

from collections.abc import Iterator, Sequence

from tapwise.papers import Reproduction
from tapwise.papers.experiments import ExperimentResult
from tapwise.report.page import Bullets, FigureBlock, Highlights, Section, TableBlock, render_page


def summarize_verdicts(reproduction: Reproduction) -> str:
    return f"{sum(claim.holds for claim in reproduction.claims)} of {len(reproduction.claims)} hold"


def render_papers_report(reproductions: Sequence[Reproduction], seed: int) -> str:
    summary = Highlights({entry.name: summarize_verdicts(entry) for entry in reproductions})
    introduction = (
        "Each verdict is computed from this run. A steady-state value is the mean over the last "
        "fifth of a curve. No plot of the papers was available, so results are compared with "
        "their text. Claims marked (ours) are not in the paper."
    )
    sections = [Section("", [summary, introduction])]
    sections += [section for entry in reproductions for section in _iter_paper_sections(entry)]
    return render_page("The papers' claims, tested", sections, subtitle=f"Seed {seed}")


def _iter_paper_sections(reproduction: Reproduction) -> Iterator[Section]:
    paper = reproduction.paper
    claims = [
        (claim.statement, claim.evidence, claim.verdict.replace(" ", "\N{NO-BREAK SPACE}"))
        for claim in reproduction.claims
    ]
    blocks: list[str | TableBlock | Bullets] = [
        f"{paper.source}. {paper.availability}",
        TableBlock(["Claim", "Our result", "Verdict"], claims),
        "Our choices:",
        Bullets(paper.our_choices),
    ]
    if paper.errata:
        blocks += ["Errata and readings:", Bullets(paper.errata)]
    yield Section(paper.title, blocks)
    for result in reproduction.results:
        yield _build_experiment_section(reproduction.name, result)


def _build_experiment_section(name: str, result: ExperimentResult) -> Section:
    header, *rows = result.table
    figures = [FigureBlock(result.figure, result.title)] if result.figure else []
    return Section(f"{name}: {result.title}", [result.setup, *figures, TableBlock(header, rows)])
