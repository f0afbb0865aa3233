"""The HTML report on a cancellation."""

import numpy as np

from tapwise.plot.axes import is_audio
from tapwise.plot.cancellation import overview, spectrograms
from tapwise.report.page import (
    AudioBlock,
    Bullets,
    FigureBlock,
    Highlights,
    Section,
    render_page,
)
from tapwise.tasks.cancel.result import Cancellation
from tapwise.tasks.results import CleaningResult

_REDUCTION_DEFINITION = (
    "Reduction is the power of the recording over that of the output. The signal of interest stays"
    " in the output, so where it is loud the figure is low even if all the interference has gone."
    " An offset or rumble that was filtered out does not count."
)


def report(result: CleaningResult, *, sample_rate: float | None = None, subtitle: str = "") -> str:
    """The page for a result of `cancel`, `remove_hum`, `enhance_lines` or `cancel_echo`."""
    sample_rate = getattr(result, "sample_rate", sample_rate)
    highlights = Highlights(dict(result.summarize(sample_rate)))
    sections = [Section("", [highlights, _REDUCTION_DEFINITION])]
    if result.findings:
        sections.append(Section("Findings", [Bullets(result.findings)]))
    figures = [
        FigureBlock(
            spectrograms(result, sample_rate=sample_rate),
            "The middle of the recording, in its first channel, on one colour scale.",
        ),
        FigureBlock(
            overview(result, sample_rate=sample_rate),
            "The recording in grey and the output in blue. Each panel has its own scale.",
        ),
    ]
    sections.append(Section("Before and after", [*_create_players(result, sample_rate), *figures]))
    title = "Cancellation" if isinstance(result, Cancellation) else "Echo cancellation"
    return render_page(title, sections, subtitle=subtitle)


def _create_players(result: CleaningResult, sample_rate: float | None) -> list[AudioBlock]:
    """Players for the excerpt's first two channels, with one gain so that levels compare."""
    signals = np.array(np.atleast_2d(result.excerpt.before, result.excerpt.after))[:, :2]
    if not sample_rate or not is_audio(sample_rate) or np.iscomplexobj(signals):
        return []
    signals -= signals.mean(axis=-1, keepdims=True)
    before, after = 0.9 * signals / (abs(signals).max() or 1)
    return [AudioBlock({"Before": before, "After": after}, round(sample_rate))]
