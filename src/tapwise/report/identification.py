"""The summary and the HTML report on an identified system."""

import numpy as np

from tapwise.dsp.decay import estimate_reverberation_time
from tapwise.tasks.identify.result import Identification
from tapwise.tasks.results import SummaryRow, format_duration, format_lag_range, format_values
lazy from tapwise.plot import responses
lazy from tapwise.report.page import (
    Bullets,
    FigureBlock,
    Highlights,
    Section,
    TableBlock,
    render_page,
)

_LISTED_TAP_COUNT = 10
_MAX_LISTED_OUTPUTS = 4
_MIN_EXPLAINED = 0.01  # below this, the largest tap means nothing
_MIN_SHOWN_OUTLIER_FRACTION = 0.0005  # less would be printed as 0.0%
_MIN_ROOM_SAMPLE_RATE = 8000


def report(fit: Identification, *, sample_rate: float | None = None, subtitle: str = "") -> str:
    """One HTML page: the summary, the findings, the responses and the residual."""
    sample_rate = sample_rate or fit.sample_rate
    is_room = compute_reverberation_times(fit, sample_rate) is not None
    time_plots = [responses.response] + [responses.energy_decay] * is_room
    frequency_plots = responses.frequency_response, responses.phase_response, responses.coherence
    impulse, frequency, residual = (
        FigureBlock(responses.draw_panels(fit, *plots, sample_rate=sample_rate), caption)
        for plots, caption in (
            (time_plots, "The output d after a unit impulse in x."),
            (frequency_plots, "The gain from x to d. Trust it where the coherence is near 1."),
            ([responses.residual], "The gap between the curves is what x explains."),
        )
    )
    sections = [
        Section("", [Highlights(dict(summarize_fit(fit, sample_rate)))]),
        *[Section("Findings", [Bullets(fit.findings)])] * bool(fit.findings),
        Section("Impulse response", [impulse]),
        Section("Frequency response", [frequency]),
        Section("Residual", [residual]),
        Section("Largest taps", [_build_tap_table(fit)]),
    ]
    return render_page("Identified system", sections, subtitle=subtitle)


def summarize_fit(fit: Identification, sample_rate: float | None) -> list[SummaryRow]:
    """The main figures, as the terminal and the report show them. Several outputs give ranges."""
    outputs = fit.outputs
    lags = {
        each.peak_lag for each in outputs if each.main_taps() or each.explained > _MIN_EXPLAINED
    }
    extremes = sorted({min(lags), max(lags)}) if lags else []
    delay = " to ".join(format_duration(lag, sample_rate) for lag in extremes)
    noise = f"{format_values(fit.noise_std, '.3g')} RMS"
    if np.max(fit.outliers) >= _MIN_SHOWN_OUTLIER_FRACTION:
        noise += f"; {format_values(fit.outliers, '.1%')} of samples are outliers"
    rows = [
        ("Delay", f"{delay} at the largest tap" if lags else "none found"),
        ("Response", format_lag_range(fit.delay, len(fit.lags))),
        ("Explained", f"{format_values(fit.explained, '.2%')} of the power of d"),
        ("Noise", noise),
    ]
    if drifts := [each.drift_ppm for each in outputs if each.drift_ppm is not None]:
        rows.append(("Drift", f"{format_values(drifts, '+.1f')} ppm"))
    if offsets := [each.frequency_offset for each in outputs if each.frequency_offset is not None]:
        offset = format_values(np.multiply(offsets, sample_rate or 1), "+.4g")
        rows.append(("Carrier offset", f"{offset} {'Hz' if sample_rate else 'cycles per sample'}"))
    if times := compute_reverberation_times(fit, sample_rate):
        rows.append(("Reverberation", f"{format_values(times, '.2f')} s (T20)"))
    return rows


def compute_reverberation_times(
    fit: Identification, sample_rate: float | None
) -> list[float] | None:
    """One time in seconds for each path, or None unless all are rooms' responses."""
    if not sample_rate or sample_rate < _MIN_ROOM_SAMPLE_RATE or np.iscomplexobj(fit.response):
        return None
    paths = fit.response.reshape(-1, len(fit.lags))
    times = [time for path in paths if (time := estimate_reverberation_time(path, sample_rate))]
    return times if len(times) == len(paths) else None


def list_main_taps(fit: Identification, count: int) -> list[tuple[str, int, str, str]]:
    """The path, lag, value and standard error of each output's largest significant taps."""
    rows = []
    for number, output in enumerate(fit.outputs[:_MAX_LISTED_OUTPUTS], 1):
        taps = np.atleast_2d(output.response)
        for row, index in output.main_taps(count):
            names = [f"input {row + 1}"] * (len(taps) > 1)
            names += [f"output {number}"] * (len(fit.outputs) > 1)
            std = "" if output.std is None else f"{np.atleast_2d(output.std)[row, index]:.2g}"
            rows.append((", ".join(names), int(fit.lags[index]), f"{taps[row, index]:+#.4g}", std))
    return rows


def _build_tap_table(fit: Identification) -> TableBlock | str:
    rows = list_main_taps(fit, _LISTED_TAP_COUNT)
    if not rows:
        return "No tap exceeds twice its standard error."
    columns = slice(0 if rows[0][0] else 1, None if rows[0][3] else 3)
    headings = "Path", "Lag", "Value", "Standard error"
    return TableBlock(headings[columns], [list(row)[columns] for row in rows])
