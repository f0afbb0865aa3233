"""Compiled arithmetic gives what NumPy gives, on scalars and on vectors."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tapwise.jit import kernel, placeholder
from tapwise.jit.arguments import BoundArguments, load_arguments
from tapwise.jit.vectors import keep_first_lanes, load, multiply_add, reduce_max, reduce_sum, store
from tapwise.ops import (
    abs2,
    conj,
    exp,
    exp_near_zero,
    log1p,
    maximum,
    minimum,
    ratio,
    sign,
    sqrt,
    where,
)

WIDTH, function = placeholder(), placeholder()


@kernel
def map_function(values, results):
    for index in range(0, len(values), WIDTH):
        store(results, index, function(load(values, index, WIDTH)))


def evaluate_compiled(formula, values, width):
    results = np.empty_like(values)
    map_function.bind(values, results, function=formula, WIDTH=width)(values, results)
    return results


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log1p_are_accurate_to_a_few_ulp(dtype):
    tolerance = 8 * np.finfo(dtype).eps
    limit = 0.95 * np.log(np.finfo(dtype).max)
    x = np.linspace(-limit, limit, 1 << 16).astype(dtype)
    # Rounding x itself moves the result by up to |x| / 2 roundings.
    allowed = tolerance + np.abs(x) * np.finfo(dtype).eps / 2
    assert (np.abs(evaluate_compiled(exp, x, 8) / np.exp(x) - 1) <= allowed).all()
    x = np.append(np.exp(x), np.linspace(-0.999, 3, 1 << 16)).astype(dtype)
    assert_allclose(evaluate_compiled(log1p, x, 8), np.log1p(x), rtol=tolerance)
    x = np.linspace(-0.3, 0.05, 4000, dtype=dtype)  # covers both branches
    assert_allclose(evaluate_compiled(exp_near_zero, x, 8), np.exp(x), rtol=tolerance)


def test_exp_is_exact_at_zero_and_underflows_to_zero():
    x = np.array([0, -800, -1e300, -np.inf])
    assert evaluate_compiled(exp, x, 1).tolist() == [1, 0, 0, 0]


def combine_operations(z):
    magnitude = abs(z)
    clipped = where((magnitude > 0.5) & (z.real < 1), sign(z), z / 3) * minimum(magnitude, 2) ** 2
    return (
        multiply_add(clipped, conj(z), -z) + ratio(z, sqrt(abs2(z))) - 1 / maximum(magnitude, 0.1)
    )


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_arithmetic_agrees_with_numpy(dtype, width):
    values = np.random.default_rng(0).standard_normal(128).astype(np.finfo(dtype).dtype).view(dtype)
    values[3] = 0
    assert_allclose(
        evaluate_compiled(combine_operations, values, width),
        combine_operations(values),
        rtol=1e-5,
        atol=1e-5,
    )


def combine_reductions(z):
    return keep_first_lanes(z, 3) + reduce_sum(z) * reduce_max(z.imag)


def test_reductions_and_masks_agree_with_numpy():
    values = np.random.default_rng(1).standard_normal(16).view(complex)
    assert_allclose(evaluate_compiled(combine_reductions, values, 8), combine_reductions(values))


def combine_builtins(x):
    return min(x, 2, 1.5) + max(int(x), 1) + x**3


def test_scalar_builtins_agree_with_python():
    combine_builtins.__module__ = "tapwise.example"  # only tapwise's code uses the replacements
    values = np.array([-2.5, 0.5, 1.75, 3.25])
    assert_allclose(
        evaluate_compiled(combine_builtins, values, 1), [*map(combine_builtins, values)]
    )


def sum_slice_and_range(values, start, stop, step):
    total = values[start % 5 - 5] + 10 * len(values[start:stop]) + 100 * len(values[stop:])
    for value in values[start:stop]:
        total += value
    for index in range(start, stop, step):
        total = 0.5 * total + index
    return total


def divide_or_raise(value):
    if value == 0:
        raise ValueError("zero")
    return 1 / value


def call_divide_or_raise(value):
    return divide_or_raise(value) + 1


for helper in sum_slice_and_range, divide_or_raise, call_divide_or_raise:
    helper.__module__ = "tapwise.example"


@kernel
def call_with_bounds(values, start, stop, step):
    return sum_slice_and_range(values, start, stop, step)


def test_indexing_slicing_and_ranges_agree_with_python():
    values = np.arange(1.0, 6) ** 2
    run = call_with_bounds.bind(values, 0, 0, 0)
    for bounds in product(range(-7, 8), range(-7, 8), (-3, -1, 1, 2)):
        assert run(values, *bounds) == pytest.approx(sum_slice_and_range(values, *bounds))


def test_exception_propagates_through_helpers():
    run = kernel(lambda value: call_divide_or_raise(value)).bind(1.0)
    assert run(4.0) == 1.25
    with pytest.raises(ValueError, match="zero"):
        run(0.0)


ARGUMENT_TYPES = placeholder()


@kernel
def apply_bound_arguments(address, offset):
    row, (shared, gain, _), index, is_enabled = load_arguments(address, ARGUMENT_TYPES, offset)
    row[index] = gain * shared[1, 0] * is_enabled


def test_bound_arguments_keep_their_values_and_only_member_arrays_move():
    memory = np.zeros((2, 3), complex)
    values = memory[0], (np.float32([[1, 2], [3, 4]]), 2j, None), np.int32(1), True
    bound = BoundArguments(values, memory)
    run = apply_bound_arguments.bind(bound.address, 0, ARGUMENT_TYPES=bound.type)
    run(bound.address, memory.strides[0])
    assert memory.tolist() == [[0, 0, 0], [0, 6j, 0]]
