"""Saves and loads filters and echo cancellers: the state as arrays, the settings as JSON."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from tapwise.engines.interpreted import ATTRIBUTE_PREFIX
from tapwise.engines.plan import SAMPLE_COUNT
from tapwise.errors import DataError, ParameterError
from tapwise.filter import Filter
from tapwise.io.archive import ArchiveFormat, open_archive, write_archive
from tapwise.io.descriptions import deserialize, serialize
from tapwise.io.migrations import upgrade_arrays, upgrade_settings
from tapwise.ops import Array
lazy from tapwise.tasks.echo import EchoCanceller

# When a part or an engine changes its state, increase the version and add a migration.
_FILTER_FORMAT = ArchiveFormat("tapwise filter", 2, "a saved filter", "tapwise.save")
_CANCELLER_FORMAT = ArchiveFormat("tapwise echo canceller", 1, "a saved canceller", "tapwise.save")


def save(f: Filter | EchoCanceller, path: str | os.PathLike[str]) -> None:
    """Write ``f`` with its complete state, so that `load` resumes in mid-stream."""
    if not (isinstance(f, Filter) or isinstance(f, EchoCanceller)):  # noqa: SIM101 (a lazy import)
        raise ParameterError(
            f"save takes a Filter or an EchoCanceller and then a path, not a {type(f).__name__}"
        )
    settings, arrays = f.__getstate__()
    for key, array in arrays.items():
        if array.dtype == object:
            name = key.rpartition(ATTRIBUTE_PREFIX)[2]
            raise ParameterError(
                f"the algorithm's attribute {name!r} cannot be saved; "
                "keep its state in numbers and NumPy arrays, or use pickle"
            )
    header = {"settings": {name: serialize(value) for name, value in settings.items()}}
    write_archive(
        path, _FILTER_FORMAT if isinstance(f, Filter) else _CANCELLER_FORMAT, header, arrays
    )


def load(path: str | os.PathLike[str], *, parts: Iterable[type] = ()) -> Any:
    """Read what `save` wrote. No code is run or imported, so list your classes in ``parts``."""
    classes = list(parts)
    with open_archive(path, _FILTER_FORMAT, _CANCELLER_FORMAT) as (header, arrays):
        if header["format"] == _CANCELLER_FORMAT.name:
            canceller = EchoCanceller.__new__(EchoCanceller)
            canceller.__setstate__((header["settings"], arrays))
            return canceller
        _validate_state(arrays)
        is_format_1 = header["version"] == 1
        stored = upgrade_settings(header["settings"]) if is_format_1 else header["settings"]
        settings = {name: deserialize(value, classes) for name, value in stored.items()}
        f = Filter.__new__(Filter)
        f.__setstate__((settings, upgrade_arrays(settings, arrays) if is_format_1 else arrays))
    return f


def _validate_state(arrays: dict[str, Array]) -> None:
    """Require finite arrays and one valid sample count, from which unchecked indices derive."""
    meters = [array for name, array in arrays.items() if name.split(".")[-1] == "meters"]
    counts = {count for array in meters for count in np.unique(array[..., SAMPLE_COUNT])}
    is_count_valid = len(counts) == 1 and 0 <= counts.pop() < 2**53
    # The attributes of a user's class may hold any number.
    checked = (array for name, array in arrays.items() if ATTRIBUTE_PREFIX not in name)
    if not (is_count_valid and all(np.isfinite(array).all() for array in checked)):
        raise DataError("its state is damaged")
