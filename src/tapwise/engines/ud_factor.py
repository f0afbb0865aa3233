"""The unit upper triangular factor U of an inverse correlation matrix ``P = U D Uᴴ``.

Column j is the backward prediction-error filter of order j. Storage is a flat real array of groups
of four columns, each only as long as its last column. Within a group, each vector of rows holds
the four columns in turn, real part before imaginary part. Both passes therefore read memory in
sequence, share each load of the regressor among four columns, and need no shuffles.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import numpy as np

from tapwise.jit import placeholder
from tapwise.jit.vectors import cast, load, make_complex, multiply_add, reduce_sum, store, zero_like
from tapwise.ops import Array, Value, ratio

GROUP_COLUMNS = 4
VECTOR_BYTES = 32  # the same on every CPU, so that saved state is portable


class FactorBindings(TypedDict):
    VECTOR_ROWS: int
    VECTOR_ELEMENTS: int  # real numbers in a vector of rows
    load_rows: Callable[[Array, int], Value]
    store_rows: Callable[[Array, int, Value], None]


VECTOR_ROWS: int = placeholder()
VECTOR_ELEMENTS: int = placeholder()
load_rows: Callable[[Array, int], Value] = placeholder()
store_rows: Callable[[Array, int, Value], None] = placeholder()


def bind_factor(dtype: np.dtype[Any]) -> FactorBindings:
    rows, is_complex = VECTOR_BYTES // np.finfo(dtype).dtype.itemsize, dtype.kind == "c"
    return FactorBindings(
        VECTOR_ROWS=rows,
        VECTOR_ELEMENTS=rows * (1 + is_complex),
        load_rows=_load_complex_rows if is_complex else _load_real_rows,
        store_rows=_store_complex_rows if is_complex else _store_real_rows,
    )


def pack_factor(size: int, dtype: np.dtype[Any], matrix: Array | None = None) -> Array:
    """Return the storage of the unit upper triangular `matrix`; by default of the identity."""
    vector_rows, real_dtype = bind_factor(dtype)["VECTOR_ROWS"], np.finfo(dtype).dtype

    def iter_groups() -> Iterator[Array]:
        for first in range(0, size, GROUP_COLUMNS):
            stop = first + GROUP_COLUMNS
            group = np.eye(-(-stop // vector_rows) * vector_rows, GROUP_COLUMNS, -first, dtype)
            if matrix is not None:
                columns = matrix[:stop, first:stop]
                group[: len(columns), : columns.shape[1]] = columns
            components = group.view(real_dtype).reshape(len(group) // vector_rows, vector_rows, -1)
            yield components.transpose(0, 2, 1).ravel()

    return np.concatenate([*iter_groups()])


def reset_factor(factor: Array, size: int) -> None:
    """Set U to the identity."""
    factor[:], index = 0, 0
    for first in range(0, size, GROUP_COLUMNS):
        index += _count_group_elements(first)
        last_vector = index - GROUP_COLUMNS * VECTOR_ELEMENTS
        for column in range(GROUP_COLUMNS):
            factor[last_vector + column * VECTOR_ELEMENTS + (first + column) % VECTOR_ROWS] = 1


def compute_diagonal_entry(factor: Array, energies: Array, row: int) -> float:
    """Return ``P[row, row]``, where D is the inverse of the nonzero `energies`."""
    total, index = 0.0, row // VECTOR_ROWS * GROUP_COLUMNS * VECTOR_ELEMENTS + row % VECTOR_ROWS
    for first in range(0, len(energies), GROUP_COLUMNS):
        for column in range(max(first, row), min(first + GROUP_COLUMNS, len(energies))):
            power = 0.0
            for component in range(0, VECTOR_ELEMENTS, VECTOR_ROWS):
                power += float(factor[index + (column - first) * VECTOR_ELEMENTS + component]) ** 2
            total += ratio(power, energies[column])
        index += _count_group_elements(first)
    return total


def compute_backward_errors(factor: Array, size: int, regressor: Array, errors: Array) -> None:
    """Write ``Uᵀ regressor`` to `errors`, padded to whole groups.

    The groups are read last first, so each pass starts on the part that is still in the cache.
    """
    stop = len(factor)
    for first in range((size - 1) // GROUP_COLUMNS * GROUP_COLUMNS, -1, -GROUP_COLUMNS):
        index = stop = stop - _count_group_elements(first)
        sum0 = sum1 = sum2 = sum3 = zero_like(load_rows(factor, index))
        for row in range(0, first + GROUP_COLUMNS, VECTOR_ROWS):
            inputs = load(regressor, row, VECTOR_ROWS)
            sum0 = multiply_add(sum0, load_rows(factor, index), inputs)
            sum1 = multiply_add(sum1, load_rows(factor, index + VECTOR_ELEMENTS), inputs)
            sum2 = multiply_add(sum2, load_rows(factor, index + 2 * VECTOR_ELEMENTS), inputs)
            sum3 = multiply_add(sum3, load_rows(factor, index + 3 * VECTOR_ELEMENTS), inputs)
            index += GROUP_COLUMNS * VECTOR_ELEMENTS
        store(errors, first, reduce_sum(sum0))
        store(errors, first + 1, reduce_sum(sum1))
        store(errors, first + 2, reduce_sum(sum2))
        store(errors, first + 3, reduce_sum(sum3))
    errors[size:] = 0


def update_factor(factor: Array, size: int, scales: Array, steps: Array, gain: Array) -> None:
    """Write ``U scales`` to `gain`, and add ``steps[j]`` times its partial sum to each column j.

    This is the vector part of Bierman's update; the partial sum is over the columns before j.
    """
    gain[:], index = 0, 0
    for first in range(0, size, GROUP_COLUMNS):
        like = load(gain, 0, VECTOR_ROWS)
        column0 = _broadcast_column(scales, steps, first, like)
        column1 = _broadcast_column(scales, steps, first + 1, like)
        column2 = _broadcast_column(scales, steps, first + 2, like)
        column3 = _broadcast_column(scales, steps, first + 3, like)
        for row in range(0, first + GROUP_COLUMNS, VECTOR_ROWS):
            total = _update_rows(factor, index, column0, load(gain, row, VECTOR_ROWS))
            total = _update_rows(factor, index + VECTOR_ELEMENTS, column1, total)
            total = _update_rows(factor, index + 2 * VECTOR_ELEMENTS, column2, total)
            store(gain, row, _update_rows(factor, index + 3 * VECTOR_ELEMENTS, column3, total))
            index += GROUP_COLUMNS * VECTOR_ELEMENTS


def _broadcast_column(scales: Array, steps: Array, column: int, like: Value) -> tuple[Value, Value]:
    return cast(load(scales, column, 1), like), cast(load(steps, column, 1), like)


def _update_rows(factor: Array, index: int, column: tuple[Value, Value], total: Value) -> Value:
    rows, (scale, step) = load_rows(factor, index), column
    store_rows(factor, index, multiply_add(rows, step, total))
    return multiply_add(total, scale, rows)


def _count_group_elements(first_column: int) -> int:
    return (first_column // VECTOR_ROWS + 1) * GROUP_COLUMNS * VECTOR_ELEMENTS


def _load_real_rows(factor: Array, index: int) -> Value:
    return load(factor, index, VECTOR_ROWS)


def _store_real_rows(factor: Array, index: int, rows: Value) -> None:
    store(factor, index, rows)


def _load_complex_rows(factor: Array, index: int) -> Value:
    real, imag = load(factor, index, VECTOR_ROWS), load(factor, index + VECTOR_ROWS, VECTOR_ROWS)
    return make_complex(real, imag)


def _store_complex_rows(factor: Array, index: int, rows: Value) -> None:
    store(factor, index, rows.real)
    store(factor, index + VECTOR_ROWS, rows.imag)
