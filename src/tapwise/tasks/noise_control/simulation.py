"""`simulate_noise_control`: the controller in a closed loop with a simulated secondary path."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tapwise.algorithms import Algorithm
from tapwise.errors import DataError
from tapwise.labels import copy_labels
from tapwise.ops import Array
from tapwise.tasks.noise_control.arguments import (
    DEFAULT_TAPS,
    ControllerSettings,
    PathLike,
    convert_path,
    convert_signal,
)
from tapwise.tasks.noise_control.controller import require_equal_length, squeeze_weights
from tapwise.tasks.noise_control.loop import ControlLoop
from tapwise.tasks.results import Finding, LevelMeter, Levels


@dataclass(frozen=True, kw_only=True, eq=False)
class NoiseControlResult:
    """A simulated run. With several microphones, the residual and its figures have a leading axis.

    Attributes
    ----------
    residual
        The error signal, ``disturbance - secondary_path * output``.
    output
        The controller's output, with a row per loudspeaker if there are several.
    weights, gain, findings
        Those of `tapwise.NoiseController`, at the end.
    reduction_db, final_reduction_db
        The power of the disturbance over that of the residual, overall and in the last tenth.
    levels
        Both powers over time.
    """

    residual: Any = field(repr=False)
    output: Array = field(repr=False)
    weights: Array = field(repr=False)
    gain: float
    reduction_db: Any
    final_reduction_db: Any
    findings: tuple[Finding, ...]
    levels: Levels = field(repr=False)


def simulate_noise_control(
    reference: ArrayLike,
    disturbance: ArrayLike,
    secondary_path: PathLike,
    *,
    model: PathLike | None = None,
    taps: int = DEFAULT_TAPS,
    algorithm: Algorithm | None = None,
    modified: bool = True,
    output_limit: float | None = None,
    update_interval: int | None = None,
    back_off: bool = True,
) -> NoiseControlResult:
    """Run a `tapwise.NoiseController`, which documents the other options, on recorded signals.

    Parameters
    ----------
    reference
        Shaped (samples,) or (references, samples).
    disturbance
        What the error microphones record without control: (samples,) or (microphones, samples).
    secondary_path
        The true path from the output to the error signal.
    model
        The controller's estimate of that path. By default it is exact.
    """
    plant = convert_path("secondary_path", secondary_path)
    estimate = plant if model is None else convert_path("model", model)
    if estimate.shape[:2] != plant.shape[:2]:
        raise DataError(
            f"model has (microphones, loudspeakers) = {estimate.shape[:2]} and secondary_path has"
            f" {plant.shape[:2]}; give both the same channels"
        )
    x = convert_signal("reference", reference, None, "each reference has a row")
    d = convert_signal("disturbance", disturbance, len(plant), "each microphone has a row")
    require_equal_length(x, "disturbance", d)
    if not d.size:
        raise DataError("reference and disturbance are empty; pass at least one sample")
    settings = ControllerSettings(
        taps=taps, references=len(x), algorithm=algorithm, modified=modified,
        output_limit=output_limit, update_interval=update_interval, back_off=back_off,
    )  # fmt: skip
    loop = ControlLoop(estimate, settings, plant)
    output, residual = loop.run(x, d)
    if len(d) == 1 and np.ndim(disturbance) < 2:
        d, residual = d[0], residual[0]
    meter = LevelMeter(x.shape[1], min_segment_length=256)
    meter.accumulate(d, residual)
    return NoiseControlResult(
        residual=copy_labels(residual, disturbance),
        output=output[0] if len(output) == 1 else output,
        weights=squeeze_weights(loop.weights),
        gain=loop.level.gain,
        reduction_db=meter.compute_reduction_db(),
        final_reduction_db=meter.compute_reduction_db(since=0.9),
        findings=tuple(loop.findings.values()),
        levels=meter.compute_levels(),
    )
