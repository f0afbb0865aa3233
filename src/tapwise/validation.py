"""Validation of arguments and signals. Values are keywords, so that errors can name them."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tapwise.errors import DataError, ParameterError


def require_in_range(low: float, high: float, ends: str = "[]", /, **values: object) -> None:
    """Require finite numbers in an interval, whose ``ends`` are closed ``[]`` or open ``()``."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise ParameterError(f"{name} must be a real number, not {value!r}")
        number = float(value) if -1e308 < value < 1e308 else math.nan  # type: ignore[operator]
        above = number >= low if ends[0] == "[" else number > low
        below = number <= high if ends[1] == "]" else number < high
        if not (above and below):
            bounds = []
            if low > -math.inf:
                bounds.append(f"{'at least' if ends[0] == '[' else 'above'} {low:g}")
            if high < math.inf:
                bounds.append(f"{'at most' if ends[1] == ']' else 'below'} {high:g}")
            expected = f"a finite number {' and '.join(bounds)}".strip()
            raise ParameterError(f"{name} must be {expected}, not {value}")


def require_positive(**values: object) -> None:
    require_in_range(0, math.inf, "()", **values)


def require_non_negative(**values: object) -> None:
    require_in_range(0, math.inf, "[)", **values)


def require_integer(low: float, high: float = math.inf, /, **values: object) -> None:
    """Require integers from ``low`` to ``high``."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise ParameterError(f"{name} must be a whole number, not {value!r}")
        if not low <= int(value) <= high:
            expected = f"at least {low}" if int(value) < low else f"at most {high}"
            raise ParameterError(f"{name} must be {expected}, not {value}")


def suggest_name(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the closest match among ``known``, or else all of them."""
    names = list(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def convert_samples(name: str, values: object, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """``values`` as a native contiguous array: of ``dtype``, or else float64 or complex128."""
    if type(values) is np.ndarray and values.dtype is dtype and values.ndim and values.flags.carray:
        return values
    if isinstance(values, bytes | bytearray) or (
        isinstance(values, memoryview) and values.format == "B"
    ):
        raise DataError(
            f"{name} is raw bytes of unknown sample format; decode them first,"
            f" as with np.frombuffer({name}, np.int16)"
        )
    if np.ma.is_masked(values):
        raise DataError(f"{name} has masked samples; fill them first, as with {name}.filled(0)")
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{name} has rows of unequal length; cut or pad them to one") from None
    if array.dtype == object and all(isinstance(each, Real) for each in array.flat):
        try:  # NumPy keeps Python integers beyond 64 bits as objects
            array = array.astype(float)
        except OverflowError:
            raise DataError(f"{name} has a value too large for a float; scale it down") from None
    if array.dtype.kind not in "biufc":
        raise DataError(f"{name} must hold numbers, not {array.dtype.name} values")
    is_complex = array.dtype.kind == "c"
    expected = np.dtype((complex if is_complex else float) if dtype is None else dtype)
    if is_complex and expected.kind != "c":
        raise DataError(f"{name} is complex but the filter is real; make it with dtype=complex")
    with np.errstate(over="ignore"):  # what overflows is infinite, and `require_finite` names it
        return np.require(np.atleast_1d(array), expected, ["C", "A", "E"])


def require_finite(name: str, array: NDArray[Any], first: int = 0) -> None:
    """Refuse NaN and infinity. Time is the last axis, and starts at sample ``first``."""
    is_invalid = ~np.isfinite(array)
    if is_invalid.any():
        sample, *channel = np.argwhere(is_invalid.T)[0]
        value = array.T[(sample, *channel)]
        location = f"sample {first + sample}" + (f" of channel {channel[0]}" if channel else "")
        raise DataError(f"{name} is {value} at {location}; remove or fill in such samples")


def require_type(expected_type: type, example: str, /, **values: object) -> None:
    """Require instances of ``expected_type``; the error message suggests ``example``."""
    for name, value in values.items():
        if not isinstance(value, expected_type):
            raise ParameterError(f"{name} must be something like {example}, not {value!r:.60}")
