"""Argument checks that keep a scenario plain data: immutable, hashable and comparable."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise import limits
from tapwise.errors import DataError, ParameterError
from tapwise.validation import convert_samples, require_finite, require_in_range


def convert_vector(
    name: str, values: object, max_length: int = 2 * limits.MAX_STUDY_SAMPLES
) -> NDArray[Any]:
    """Convert ``values`` to an array of 1 to ``max_length`` finite floats or complex numbers."""
    array = convert_samples(name, values)
    if array.ndim != 1:
        raise DataError(f"{name} must be one row of numbers, not of shape {array.shape}")
    if not 1 <= len(array) <= max_length:
        raise DataError(f"{name} must hold from 1 to {max_length} numbers, not {len(array)}")
    require_finite(name, array)
    require_amplitude(**{f"the peak of {name}": abs(array).max()})
    return array


def freeze_vector(name: str, values: object, max_length: int) -> tuple[Any, ...]:
    """Like `convert_vector`, but return a tuple."""
    return tuple(convert_vector(name, values, max_length).tolist())


def stack_trials(name: str, rows: Iterable[object], length: int, is_complex: bool) -> NDArray[Any]:
    """Copy the ``rows`` that the user's function ``name`` returned into one validated array."""
    arrays = []
    for row in rows:
        array = convert_vector(name, row)
        if len(array) != length:
            raise DataError(f"{name} must return {length} numbers, not {len(array)}")
        if np.iscomplexobj(array) and not is_complex:
            raise DataError(f"{name} returned real numbers and then complex ones; use one dtype")
        arrays.append(array.astype(complex if is_complex else float))
    return np.array(arrays)


def require_arguments(function: Any, role: str, *names: str) -> None:
    """Require that ``function``, the scenario's ``role``, accepts the positional ``names``."""
    if isinstance(function, type):
        raise ParameterError(f"{function.__name__} is a class; pass {function.__name__}(...)")
    try:
        inspect.signature(function).bind(*names)
    except TypeError, ValueError:
        raise ParameterError(
            f"a function given as the {role} must take the arguments ({', '.join(names)})"
        ) from None


def require_amplitude(**values: object) -> None:
    """Require amplitudes from 0 to ``MAX_STUDY_AMPLITUDE``."""
    require_in_range(0, limits.MAX_STUDY_AMPLITUDE, **values)


def require_power(**values: object) -> None:
    """Require powers from 0 to the square of ``MAX_STUDY_AMPLITUDE``."""
    require_in_range(0, limits.MAX_STUDY_AMPLITUDE**2, **values)
