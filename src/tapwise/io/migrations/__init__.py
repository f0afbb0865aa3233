"""Upgrades saved filters from format 1 to format 2.

Each module in `_MODULES` covers some engines, and defines either or both of:

- ``upgrade_description(data) -> data``, for one tagged JSON object of the settings;
- ``upgrade_state(algorithm, layout, arrays, defaults)``, which edits in place the stored
  ``arrays`` of one unwrapped engine. ``defaults`` is the state of that engine when new.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm, Convex, Expanded
from tapwise.engines.plan import FilterLayout
from tapwise.filter import Filter
from tapwise.io.migrations import gradient, solvers
from tapwise.ops import Array

_MODULES: tuple[ModuleType, ...] = (gradient, solvers)


def upgrade_settings(data: Any) -> Any:
    """Return the JSON ``data`` of a format-1 file with every tagged object upgraded."""
    if isinstance(data, list):
        return [upgrade_settings(item) for item in data]
    if not isinstance(data, dict):
        return data
    data = {name: upgrade_settings(item) for name, item in data.items()}
    for upgrade in _get_hooks("upgrade_description"):
        data = upgrade(data) if "@" in data else data
    return data


def upgrade_arrays(settings: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Array]:
    """Return the format-2 state of the filter with ``settings`` and format-1 ``arrays``."""
    new = Filter(**settings, weights=arrays["start"])
    layout = FilterLayout(new.taps, new.inputs, new.dtype)
    if new.regressors:
        layout = FilterLayout(1, new.taps, new.dtype)
    upgraded, all_defaults = dict(arrays), new.__getstate__()[1]
    for prefix, algorithm, engine_layout in _iter_engines("", new.algorithm, layout):
        state, defaults = _pop_prefixed(upgraded, prefix), _pop_prefixed(all_defaults, prefix)
        for upgrade in _get_hooks("upgrade_state"):
            upgrade(algorithm, engine_layout, state, defaults)
        # The line is newest sample first, so a change of lookback affects only its end.
        length = len(defaults["line"])
        state["line"] = np.pad(state["line"], (0, length))[:length]
        upgraded |= {prefix + name: array for name, array in state.items()}
    return upgraded


def _get_hooks(name: str) -> list[Callable[..., Any]]:
    return [getattr(module, name) for module in _MODULES if hasattr(module, name)]


def _iter_engines(
    prefix: str, algorithm: Algorithm, layout: FilterLayout
) -> Iterator[tuple[str, Algorithm, FilterLayout]]:
    """Yield the key prefix, algorithm and layout of each unwrapped engine in ``algorithm``."""
    if isinstance(algorithm, Expanded):
        expanded = layout._replace(channels=layout.channels * len(algorithm.terms))
        yield from _iter_engines(prefix + "centred." * algorithm.dc, algorithm.inner, expanded)
    elif isinstance(algorithm, Convex):
        yield from _iter_engines(f"{prefix}first.", algorithm.first, layout)
        yield from _iter_engines(f"{prefix}second.", algorithm.second, layout)
    else:
        yield prefix, algorithm, layout


def _pop_prefixed(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Remove the entries whose key starts with ``prefix``, and return them without it."""
    return {
        key.removeprefix(prefix): arrays.pop(key) for key in [*arrays] if key.startswith(prefix)
    }
