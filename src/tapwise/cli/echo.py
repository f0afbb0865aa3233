"""``tapwise echo``."""

from functools import partial
from pathlib import Path

import tapwise as tw
from tapwise.cli import options
from tapwise.cli.outputs import Force
lazy from tapwise.cli import cleaning
lazy from tapwise.io.signals import read_pair


def echo(
    far: Path,
    mic: Path | None = None,
    /,
    *,
    out: options.CleanedFile,
    no_highpass: bool = False,
    no_suppress: bool = False,
    report: options.ReportFile = None,
    force: Force = False,
    json: options.Json = False,
    x: options.XColumn = None,
    d: options.DColumn = None,
    reading: options.ReadOptionsGroup = options.DEFAULT_READ_OPTIONS,
) -> None:
    """Remove a loudspeaker's echo from a microphone recording.

    Parameters
    ----------
    far
        The loudspeaker signal (x), mono or stereo. Or one file with x and d.
    mic
        The microphone signal (d), with a channel for each microphone.
    no_highpass
        Keep DC offset and rumble, which are otherwise filtered out.
    no_suppress
        Write the linear canceller's output, without residual echo suppression.
    """
    far_signal, mic_signal = read_pair(far, mic, x=x, d=d, options=reading, keep_d_whole=True)
    signals = {"Far": far_signal, "Mic": mic_signal}
    task = partial(
        tw.cancel_echo,
        sample_rate=mic_signal.require_rate(),
        highpass=not no_highpass,
        suppress=not no_suppress,
    )
    cleaning.run_task(task, signals, out=out, report=report, force=force, as_json=json)
