"""The HTML report on an equalisation."""

from tapwise.plot.equalization import plot_overview
from tapwise.report.page import Bullets, FigureBlock, Highlights, Section, render_page
from tapwise.tasks.equalize import Equalization

_EVM_DEFINITION = (
    "EVM is the RMS distance of the symbols from the nearest point of the constellation, relative"
    " to the constellation's RMS amplitude. Symbols that were received without lock do not count."
)


def render_report(
    result: Equalization, *, sample_rate: float | None = None, subtitle: str = ""
) -> str:
    """Return the page for a result of `equalize`."""
    highlights = Highlights(dict(result.summarize(sample_rate)))
    sections = [Section("", [highlights, *[_EVM_DEFINITION] * result.locked])]
    if result.findings:
        sections.append(Section("Findings", [Bullets(result.findings)]))
    caption = "Grey: the first channel at one sample per symbol, scaled to unit power."
    caption += " Crosses mark the points of the constellation." * result.locked
    figure = FigureBlock(plot_overview(result, sample_rate=sample_rate), caption)
    sections.append(Section("Constellations", [figure]))
    return render_page("Equalisation", sections, subtitle=subtitle)
