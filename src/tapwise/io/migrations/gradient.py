"""Upgrades the state of gradient filters from format 1."""

from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm, Gradient
from tapwise.engines.plan import FilterLayout
from tapwise.ops import Array
from tapwise.parts.codegen import compose_parts
from tapwise.parts.followers import ErrorScale
from tapwise.parts.penalties import PacedMetric

# These states have grown since format 1, by items appended to the end.
_FORMAT_1_STATE_SIZES: dict[Any, int] = {ErrorScale: 1, PacedMetric: 0}


def upgrade_state(
    algorithm: Algorithm, layout: FilterLayout, arrays: dict[str, Array], defaults: dict[str, Array]
) -> None:
    """Give the state items and arrays that format 1 lacks their initial values."""
    if not isinstance(algorithm, Gradient):
        return
    is_stored = [
        index < _get_format_1_state_size(signature.part_class, signature.state_size)
        for signature in compose_parts(*algorithm.parts_by_role).signatures
        for index in range(signature.state_size)
    ]
    states = defaults["parts"].copy()
    states[np.array(is_stored, bool)] = arrays["parts"]
    arrays.update(defaults | arrays, parts=states)


def _get_format_1_state_size(part_class: type, state_size: int) -> int:
    """Return the stored state size, also for a user's subclass that inherits ``start``."""
    owner = next(base for base in part_class.__mro__ if "start" in vars(base))
    return _FORMAT_1_STATE_SIZES.get(owner, state_size)
