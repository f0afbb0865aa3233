"""Export an impulse response."""

from pathlib import Path

import numpy as np

from tapwise.io.writers import SignalHeader, open_signal_writer, write_table
from tapwise.ops import Array
lazy from tapwise.tasks.identify.result import Identification


def write_response(path: Path, fit: Identification, rate: float | None) -> None:
    """Write a channel for each path, ordered by output and then by input.

    CSV also has the lag and standard error of each tap. Other formats hold the taps alone.
    """
    if path.suffix == ".csv":
        columns = {"lag": fit.lags, **_name_columns("response", fit.response)}
        write_table(path, columns if fit.std is None else columns | _name_columns("std", fit.std))
        return
    taps = fit.response.reshape(-1, len(fit.lags))
    header = SignalHeader(
        length=len(fit.lags), channels=len(taps), is_complex=np.iscomplexobj(taps), rate=rate
    )
    with open_signal_writer([path], header) as append:
        append(taps)


def _name_columns(name: str, taps: Array) -> dict[str, Array]:
    """Columns such as ``response``, ``response_2`` or ``response_2_1``, numbered from 1."""
    return {
        "_".join([name, *(str(each + 1) for each in index)]): taps[index]
        for index in np.ndindex(taps.shape[:-1])
    }
