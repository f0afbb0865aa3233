"""Elementwise arithmetic for parts: NumPy when interpreted, SIMD instructions when compiled.

Each function takes scalars or arrays, real or complex. Compiled, it also takes a vector of taps
or of trials, as do the operators, ``abs``, ``min``, ``max``, and ``exp``, ``log``, ``log1p`` and
``sqrt`` from ``math`` or NumPy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Value = Any
"""A real or complex scalar, array or SIMD vector."""

type Array = NDArray[Any]


def abs2(value: Value) -> Value:
    """The squared magnitude."""
    return value.real * value.real + value.imag * value.imag


def conj(value: Value) -> Value:
    return np.conj(value)


def sign(value: Value) -> Value:
    """``value / |value|``, and 0 at 0."""
    return np.sign(value)


def exp(value: Value) -> Value:
    """The exponential of a real value."""
    return np.exp(value)


def exp_near_zero(value: Value) -> Value:
    """`exp`, faster for values just below zero and slightly slower for all others."""
    return np.exp(value)


def log1p(value: Value) -> Value:
    """``log(1 + value)`` for a real value above -1."""
    return np.log1p(value)


def sqrt(value: Value) -> Value:
    return np.sqrt(value)


def maximum(first: Value, second: Value) -> Value:
    return np.maximum(first, second)


def minimum(first: Value, second: Value) -> Value:
    return np.minimum(first, second)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Select elementwise by ``condition``. Both alternatives are evaluated."""
    selected: Value = np.where(condition, if_true, if_false)
    return selected[()]


def ratio(numerator: Value, denominator: Value) -> Value:
    """Divide by a non-negative real ``denominator``; return 0 where it is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)[()]


def otherwise(setting: Value | None, default: Value) -> Value:
    """``setting``, or ``default`` if it is None."""
    return default if setting is None else setting
