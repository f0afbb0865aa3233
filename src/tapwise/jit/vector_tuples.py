"""Tuples of vectors, for loops that work on several overlapping windows at once."""

from typing import Any

import numpy as np
from numba.core import types
from numba.core.cgutils import unpack_tuple
from numpy.typing import NDArray

from tapwise.jit.values import RealValue, ValueFormat, decode_value, get_format, register_lowering
from tapwise.jit.vectors import emit_load, load
from tapwise.ops import Value

type VectorTuple = tuple[Value, ...]


def load_windows(
    array: NDArray[Any], index: int, count: int, width: int, stride: int
) -> VectorTuple:
    """Load ``count`` vectors of ``width`` lanes from ``index``, ``stride`` elements apart."""
    return tuple(load(array, index + shift * stride, width) for shift in range(count))


def repeat(value: Value, count: int) -> VectorTuple:
    return (value,) * count


def add_conjugate_products(start: Value, factors: VectorTuple, values: VectorTuple) -> Value:
    """Return ``start + sum(factors * conj(values))``; the first product is added last."""
    pairs = zip(factors, values, strict=False)
    return start + sum(factor * np.conj(value) for factor, value in pairs)


def accumulate_products(sums: VectorTuple, factor: Value, values: VectorTuple) -> VectorTuple:
    """Return ``sums[i] + factor * values[i]`` for each i."""
    return tuple(item + factor * value for item, value in zip(sums, values, strict=True))


def reduce_sums(sums: VectorTuple) -> Value:
    """Return one vector whose lane i is the sum of the lanes of ``sums[i]``."""
    return np.sum(sums, axis=1)


def transpose(rows: VectorTuple) -> VectorTuple:
    """Return the columns of a square matrix of vectors."""
    return tuple(np.array(rows).T)


def _decode_tuple(
    context: Any, builder: Any, value_format: ValueFormat, value_type: Any, vectors: Any
) -> list[Any]:
    return [
        value_format.decode(context, builder, value_type.dtype, item)
        for item in unpack_tuple(builder, vectors)
    ]


@register_lowering(load_windows)
def _lower_load_windows(array: Any, index: Any, count: Any, lanes: Any, stride: Any) -> Any:
    if not all(
        isinstance(value_type, types.IntegerLiteral) for value_type in (count, lanes, stride)
    ):
        return None
    element, width = get_format(array.dtype), lanes.literal_value
    value_format = ValueFormat(element.bits, width, element.complex)
    result = types.UniTuple(value_format.numba_type, count.literal_value)

    def emit(context: Any, builder: Any, data: Any, index: Any, *_: Any) -> Any:
        shifts = (index.type(shift * stride.literal_value) for shift in range(result.count))
        starts = (builder.add(index, shift) for shift in shifts)
        vectors = [
            value_format.encode(emit_load(context, builder, array, data, start, width))
            for start in starts
        ]
        return context.make_tuple(builder, result, vectors)

    return result, emit


@register_lowering(repeat)
def _lower_repeat(value_type: Any, count: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(value_type, count.literal_value)
    return result, lambda context, builder, value, _: context.make_tuple(
        builder, result, [value] * result.count
    )


@register_lowering(add_conjugate_products)
def _lower_add_conjugate_products(value_type: Any, factor_types: Any, value_types: Any) -> Any:
    value_format = get_format(value_type)

    def emit(context: Any, builder: Any, start: Any, factors: Any, values: Any) -> Any:
        result = decode_value(context, builder, value_type, start)
        lefts = _decode_tuple(context, builder, value_format, factor_types, factors)
        rights = _decode_tuple(context, builder, value_format, value_types, values)
        for left, right in reversed(list(zip(lefts, rights, strict=False))):
            result = result.add_product(left, right.conjugate())
        return value_format.encode(result)

    return value_format.numba_type, emit


@register_lowering(accumulate_products)
def _lower_accumulate_products(sum_types: Any, value_type: Any, value_types: Any) -> Any:
    value_format = get_format(value_type)

    def emit(context: Any, builder: Any, sums: Any, factor: Any, values: Any) -> Any:
        left = decode_value(context, builder, value_type, factor)
        starts = _decode_tuple(context, builder, value_format, sum_types, sums)
        rights = _decode_tuple(context, builder, value_format, value_types, values)
        results = [a.add_product(left, b) for a, b in zip(starts, rights, strict=True)]
        return context.make_tuple(builder, sum_types, list(map(value_format.encode, results)))

    return sum_types, emit


@register_lowering(reduce_sums)
def _lower_reduce_sums(value_types: Any) -> Any:
    value_format = get_format(value_types.dtype)
    result = ValueFormat(value_format.bits, value_types.count, value_format.complex)

    def emit(context: Any, builder: Any, sums: Any) -> Any:
        head, *rest = _decode_tuple(context, builder, value_format, value_types, sums)
        return result.encode(head.map(_emit_lane_sums, *rest))

    return result.numba_type, emit


@register_lowering(transpose)
def _lower_transpose(row_types: Any) -> Any:
    value_format, width = get_format(row_types.dtype), row_types.count

    def interleave(first: Any, second: Any, start: int) -> Any:
        lanes = [start + lane // 2 + lane % 2 * width for lane in range(width)]
        return first.map(lambda left, right: left.shuffle(lanes, right), second)

    def emit(context: Any, builder: Any, values: Any) -> Any:
        rows = _decode_tuple(context, builder, value_format, row_types, values)
        for _ in range(width.bit_length() - 1):  # each round is a perfect shuffle
            pairs = zip(rows[: width // 2], rows[width // 2 :], strict=True)
            rows = [interleave(*pair, start) for pair in pairs for start in (0, width // 2)]
        return context.make_tuple(builder, row_types, list(map(value_format.encode, rows)))

    return (row_types, emit) if value_format.width == width else None


def _emit_lane_sums(*vectors: RealValue) -> RealValue:
    """Emit the horizontal sums of ``vectors``, merging pairs at each halving to fill all lanes."""
    span = vectors[0].width
    while span > 1:
        span //= 2
        lanes = range(vectors[0].width * min(2, len(vectors)))
        low, high = ([lane for lane in lanes if lane // span % 2 == half] for half in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = tuple(a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs)
    while len(vectors) > 1:  # there were more vectors than lanes
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = tuple(a.shuffle(range(2 * a.width), b) for a, b in pairs)
    return vectors[0]
