"""Accuracy metrics for identification and cancellation."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tapwise.parts import followers


def decibels(power: ArrayLike, *, floor: float | None = None) -> Any:
    """``10 log10(power)``. Zero gives minus infinity, unless ``floor`` sets a minimum power."""
    with np.errstate(divide="ignore"):
        return 10 * np.log10(power if floor is None else np.maximum(power, floor))


def misalignment_db(weights: ArrayLike, system: ArrayLike) -> float:
    """The weights' squared distance from the system, relative to the system's energy."""
    return -reduction_db(system, np.subtract(weights, system))


def reduction_db(before: ArrayLike, after: ArrayLike) -> float:
    """How much less energy ``after`` has than ``before``: for an echo, the ERLE."""
    return float(decibels(np.linalg.norm(before) ** 2) - decibels(np.linalg.norm(after) ** 2))


def sparseness(weights: ArrayLike) -> float:
    """Hoyer's measure: 1 for a single tap, 0 when all have the same magnitude."""
    magnitudes = np.abs(weights).ravel()
    return float(
        followers.compute_sparseness(len(magnitudes), magnitudes.sum(), np.linalg.norm(magnitudes))
    )
