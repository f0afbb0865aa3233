"""The mutable state of an `EchoStream` as JSON values and named arrays. Files store these names."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from tapwise.errors import DataError
from tapwise.ops import Array
from tapwise.tasks.echo.stream import EchoStream

_STATE_FIELDS = (
    "far",
    "mic",
    "linear_output",
    "suppressed_output",
    "far_spectra",
    "spectra_are_stale",
    "block_count",
    "segment_energies",
)


def export_stream(stream: EchoStream) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the scalars of ``stream``, and views of its arrays."""
    scalars = {name: asdict(record) for name, record in _collect_records(stream).items()}
    return scalars, _collect_arrays(stream) | {"queue": stream.queue.samples}


def import_stream(stream: EchoStream, scalars: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Load what `export_stream` returned into a new ``stream``; raise `DataError` if invalid."""
    for name, record in _collect_records(stream).items():
        for field, default in asdict(record).items():
            value = scalars[name][field]
            _require(type(value) is type(default) and abs(value) < 1e300, f"{name}.{field}")
            setattr(record, field, value)
    for name, target in _collect_arrays(stream).items():
        source = arrays[name]
        _require((source.shape, source.dtype) == (target.shape, target.dtype), name)
        _require(bool(np.isfinite(source).all()), name)
        target[...] = source
    queue = arrays["queue"]
    _require(queue.shape[:-1] == stream.state.far.shape[:1] and np.isfinite(queue).all(), "queue")
    stream.queue.append(queue)
    _validate_indices(stream)


def _collect_records(stream: EchoStream) -> dict[str, Any]:
    return {
        "status": stream.status,
        "search": stream.search.schedule,
        "long_delay_search": stream.long_delay_search.schedule,
        "backlog_search": stream.backlog_search.schedule,
        "checkpoint": stream.checkpoint.status,
    }


def _collect_arrays(stream: EchoStream) -> dict[str, Array]:
    state, suppressor, checkpoint = stream.state, stream.state.suppressor, stream.checkpoint
    groups = {
        "live": checkpoint.live,
        "candidate": checkpoint.candidate,
        "saved": checkpoint.saved,
        "combiner": state.combiner._asdict(),
        "search": stream.search.get_sums(),
        "long_delay_search": stream.long_delay_search.get_sums(),
        "backlog_search": stream.backlog_search.get_sums(),
        "noise_power": {str(index): each.noise_power for index, each in enumerate(state.filters)},
        "highpass": {"delay_elements": state.highpass.delay_elements},
        "suppressor": {
            "statistics": suppressor.tracker.statistics,
            "levels": suppressor.tracker.levels,
            "activations": suppressor.activations,
            "decisions": suppressor.decisions,
            "overlap": suppressor.overlap,
        },
    }
    return {name: getattr(state, name) for name in _STATE_FIELDS} | {
        f"{group}.{name}": array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }


def _validate_indices(stream: EchoStream) -> None:
    """Check the values from which the compiled loop derives unchecked array indices."""
    status, state, checkpoint = stream.status, stream.state, stream.checkpoint
    tracker, block_size = state.tracker, len(state.spectrum)
    _require(stream.history_size <= status.mic_index < len(state.mic), "mic_index")
    _require(0 <= status.far_deficit <= stream.max_deficit, "far_deficit")
    _require(0 <= status.backlog_lead < 2**40, "backlog_lead")
    _require(0 <= state.block_count[0] < 2**53, "block_count")
    _require(tracker.min_lag <= tracker.lag[0] <= tracker.max_lag, "lag")
    for arrays in (checkpoint.live, checkpoint.candidate, checkpoint.saved):
        _require(abs(arrays["lag"][0]) <= 2 * tracker.max_lag, "lag")  # limited when restored
        _require(math.hypot(*arrays["drift"], *arrays["mean_drift"]) * block_size < 10, "drift")
        _require(abs(arrays["delay_estimate"]).max() < 2**40, "delay_estimate")


def _require(is_valid: object, name: str) -> None:
    if not is_valid:
        raise DataError(f"the echo canceller's state is damaged: {name} is invalid")
