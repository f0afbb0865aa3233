"""SIMD dot products and vector updates, for the engines other than the gradient engine."""

from typing import Any

from tapwise.engines.gradient.sample_loop import make_tap_loop
from tapwise.jit import placeholder
from tapwise.jit.vectors import (
    keep_first_lanes,
    load,
    multiply_add,
    reduce_sum,
    store,
    widen,
    zero_like,
)
from tapwise.ops import Array, Value, conj

WIDTH: int = placeholder()


def compute_dot(left: Array, right: Array, size: int) -> Value:
    """Return ``sum(left * right)`` over `size` elements, accumulated in the precision of `left`."""
    zero = zero_like(load(left, 0, WIDTH))
    return widen(reduce_sum(_accumulate_dot(size, zero, (left, right))))


def compute_inner_product(left: Array, right: Array, size: int) -> Value:
    """Return ``sum(left * conj(right))`` over `size` elements."""
    zero = zero_like(load(left, 0, WIDTH))
    return widen(reduce_sum(_accumulate_inner_product(size, zero, (left, right))))


def add_scaled_conjugate(target: Array, factor: Value, source: Array, size: int) -> None:
    """``target += factor * conj(source)`` over `size` elements."""
    _add_scaled_conjugate(size, None, (target, factor, source))


@make_tap_loop
def _accumulate_dot(sums: Value, tap: int, count: int, pair: Any) -> Value:
    right = keep_first_lanes(load(pair[1], tap, WIDTH), count)
    return multiply_add(sums, load(pair[0], tap, WIDTH), right)


@make_tap_loop
def _accumulate_inner_product(sums: Value, tap: int, count: int, pair: Any) -> Value:
    right = conj(keep_first_lanes(load(pair[1], tap, WIDTH), count))
    return multiply_add(sums, load(pair[0], tap, WIDTH), right)


@make_tap_loop
def _add_scaled_conjugate(_: None, tap: int, count: int, context: Any) -> None:
    target, factor, source = context
    conjugate = conj(keep_first_lanes(load(source, tap, WIDTH), count))
    store(target, tap, multiply_add(load(target, tap, WIDTH), factor, conjugate))
