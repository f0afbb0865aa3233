"""``tapwise cancel``."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import tapwise as tw
from tapwise.cli import options
from tapwise.cli.cleaning import run_task
from tapwise.cli.outputs import Force
from tapwise.errors import ParameterError
lazy from tapwise.io.signals import read_pair, read_signal
lazy from tapwise.tasks.cancel import Cancellation


def cancel(
    reference: Path,
    primary: Path | None = None,
    /,
    *,
    out: options.CleanedFile,
    taps: options.Taps = None,
    delay: options.Delay = None,
    algorithm: options.AlgorithmText = None,
    hum: bool = False,
    mains: float | None = None,
    harmonics: int | None = None,
    lines: bool = False,
    report: options.ReportFile = None,
    force: Force = False,
    json: options.Json = False,
    x: options.XColumn = None,
    d: options.DColumn = None,
    reading: options.ReadOptionsGroup = options.DEFAULT_READ_OPTIONS,
) -> None:
    """Remove from a signal what a reference explains, or hum, or noise around tones.

    Parameters
    ----------
    reference
        The reference x, or one file with x and d. With --hum or --lines, the signal to clean.
    primary
        The signal to clean, d.
    hum
        Remove mains hum and its harmonics. Needs no reference.
    mains
        The frequency of the hum in Hz. By default detected near 50 or 60.
    harmonics
        The highest harmonic order to remove.
    lines
        Keep steady tones and remove the noise around them. Needs no reference.
    """
    hum = hum or mains is not None or harmonics is not None
    if hum:
        _reject_options("--hum", lines=lines or None, taps=taps, delay=delay, algorithm=algorithm)
    parsed_algorithm = options.parse_optional_algorithm(algorithm)
    if hum or lines:
        if primary is not None or x is not None:
            raise ParameterError("--hum and --lines use no reference; give one file, and no --x")
        signals = {"d": read_signal(reference, d, reading)}
    else:
        pair = read_pair(reference, primary, x=x, d=d, options=reading, keep_d_whole=True)
        signals = dict(zip("xd", pair, strict=True))
    if hum:
        rate = signals["d"].require_rate()
        task = partial(tw.remove_hum, sample_rate=rate, frequency=mains, harmonics=harmonics)
    else:
        function: Callable[..., Cancellation] = tw.enhance_lines if lines else tw.cancel
        task = partial(function, taps=taps, delay=delay, algorithm=parsed_algorithm)
    run_task(task, signals, out=out, report=report, force=force, as_json=json)


def _reject_options(mode: str, **others: object) -> None:
    for name, value in others.items():
        if value is not None:
            raise ParameterError(f"--{name} is incompatible with {mode}; omit one of them")
