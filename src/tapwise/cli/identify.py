"""``tapwise identify``."""

from pathlib import Path

import tapwise as tw
from tapwise.cli import options, terminal
from tapwise.cli.outputs import Force, stage_outputs
from tapwise.cli.summary import print_result
lazy from tapwise.io.responses import write_response
lazy from tapwise.io.signals import read_pair
lazy from tapwise.io.writers import can_store_as_audio
lazy from tapwise.plot import responses
lazy from tapwise.report import identification
lazy from tapwise.tasks.identify.result import Identification
lazy from tapwise.tasks.results import SummaryRow

_LISTED_TAP_COUNT = 5
_JSON_FIELDS = (
    "response", "delay", "std", "peak_lag", "offset", "trend", "explained", "noise_std",
    "outliers", "changed_at", "drift_ppm", "frequency_offset",
)  # fmt: skip


def identify(
    file: Path,
    second: Path | None = None,
    /,
    *,
    taps: options.Taps = None,
    delay: options.Delay = None,
    algorithm: options.AlgorithmText = None,
    out: Path | None = None,
    force: Force = False,
    json: options.Json = False,
    x: options.XColumn = None,
    d: options.DColumn = None,
    reading: options.ReadOptionsGroup = options.DEFAULT_READ_OPTIONS,
) -> None:
    """Find the impulse response from an input x to an output d.

    Parameters
    ----------
    file
        The input x, or one file with x and then d.
    second
        The output d.
    out
        A directory for the response (CSV, NPY, WAV), a figure and an HTML report.
    """
    parsed_algorithm = options.parse_optional_algorithm(algorithm)
    x_signal, d_signal = read_pair(file, second, x=x, d=d, options=reading)
    rate = d_signal.rate
    names = ["report.html", "response.png", "response.csv", "response.npy"]
    names += ["response.wav"] if can_store_as_audio(rate) else []
    paths = [] if out is None else [out / name for name in names]
    with stage_outputs(paths, force=force, inputs=x_signal.files + d_signal.files) as staged:
        with terminal.show_progress("Identifying") as progress:
            fit = tw.identify(
                x_signal, d_signal, taps=taps, delay=delay, algorithm=parsed_algorithm,
                sample_rate=rate, progress=progress,
            )  # fmt: skip
        if staged:
            _write_outputs(staged, fit, f"From {x_signal.description}, to {d_signal.description}")
    data = {name: getattr(fit, name) for name in _JSON_FIELDS} | {
        "taps": len(fit.lags),
        "reverberation_times": identification.compute_reverberation_times(fit, rate),
    }
    print_result(
        signals={"x": x_signal, "d": d_signal},
        rows=[*identification.summarize_fit(fit, rate), *_format_main_taps(fit)],
        data=data,
        findings=fit.findings,
        written=paths,
        as_json=json,
    )


def _write_outputs(paths: list[Path], fit: Identification, subtitle: str) -> None:
    page, figure, *response_files = paths
    page.write_text(identification.report(fit, subtitle=subtitle), "utf-8", errors="replace")
    plots = responses.response, responses.frequency_response, responses.residual
    responses.draw_panels(fit, *plots).savefig(figure)
    for path in response_files:
        write_response(path, fit, fit.sample_rate)


def _format_main_taps(fit: Identification) -> list[SummaryRow]:
    taps = identification.list_main_taps(fit, _LISTED_TAP_COUNT)
    width = max((len(str(lag)) for _, lag, _, _ in taps), default=0)
    lines = [
        f"lag {lag:>{width}}  {value}" + f" ± {std}" * bool(std) + f"  ({path})" * bool(path)
        for path, lag, value, std in taps
    ]
    return [("" if index else "Main taps", line) for index, line in enumerate(lines)]
