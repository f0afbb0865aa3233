"""Studies on disk: an NPZ of curves with a JSON ``header``, and the same curves as CSV."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tapwise.errors import DataError, ParameterError
from tapwise.io.archive import ArchiveFormat, open_archive, write_archive
from tapwise.io.descriptions import deserialize, serialize
from tapwise.io.writers import write_table
from tapwise.scenarios import Scenario
from tapwise.studies.results import SERIES_NAMES, Curve, Study, Sweep
from tapwise.validation import require_integer

# Version 2 adds scenario fields, whose defaults describe every scenario of version 1.
_FORMAT = ArchiveFormat("tapwise study", 2, "a saved study", "tapwise.save_results")


def save_results(study: Study, path: str | os.PathLike[str]) -> None:
    """Write a study or a sweep, with its scenario, algorithms, seed and version of tapwise."""
    if not isinstance(study, Study):
        given = type(study).__name__
        raise ParameterError(f"save_results takes a study or a sweep and then a path, not {given}")
    arrays = {
        f"{index}.{name}": series
        for index, curve in enumerate(study.values())
        for name, series in curve.series.items()
    }
    write_archive(path, _FORMAT, _build_header(study), arrays)


def load_results(path: str | os.PathLike[str], *, parts: Iterable[type] = ()) -> Study:
    """Read saved results. No code is run or imported, so name your own classes in ``parts``."""
    with open_archive(path, _FORMAT) as (header, arrays):
        return _build_study(header, arrays, list(parts))


def write_curves(study: Study, path: Path) -> None:
    """Write linear curves as CSV. No heading starts with its label, so none is a formula."""
    columns = {
        f"{name}: {label}": series
        for label, curve in study.items()
        for name, series in curve.series.items()
    }
    write_table(path, {"sample": np.arange(study.scenario.samples), **columns})


def _build_header(study: Study) -> dict[str, Any]:
    return {
        "tapwise": study.version,
        "scenario": serialize(study.scenario),
        "trials": study.trials,
        "seed": study.seed,
        "curves": [
            {"label": label, "algorithm": serialize(curve.algorithm), "diverged": curve.diverged}
            for label, curve in study.items()
        ],
        "grid": serialize(list(study.grid.items())) if isinstance(study, Sweep) else None,
    }


def _build_study(header: dict[str, Any], arrays: Mapping[str, Any], parts: list[type]) -> Study:
    """Rebuild a study from its JSON ``header`` and curve ``arrays``, validating both."""
    scenario, trials = deserialize(header["scenario"], parts), header["trials"]
    if not isinstance(scenario, Scenario):
        raise DataError("its scenario is damaged")
    require_integer(0, trials=trials, seed=header["seed"])
    curves = {}
    for index, entry in enumerate(header["curves"]):
        series = {
            name: arrays[key] for name in SERIES_NAMES if (key := f"{index}.{name}") in arrays
        }
        if any(
            values.shape != (scenario.samples,) or values.dtype != float
            for values in series.values()
        ):
            raise DataError("its curves do not fit its scenario")
        require_integer(0, trials, diverged=entry["diverged"])
        algorithm = deserialize(entry["algorithm"], parts)
        curves[str(entry["label"])] = Curve(algorithm, trials, entry["diverged"], **series)
    common_fields = curves, scenario, trials, header["seed"], str(header["tapwise"])
    if header["grid"] is None:
        return Study(*common_fields)
    return Sweep(*common_fields, grid=dict(deserialize(header["grid"], parts)))
