"""Explicit SIMD. The Python body of each function specifies its compiled form.

A ``width`` is a power of two known at compile time; 1 gives scalars. Arrays are one-dimensional and
contiguous. Indices are not checked, so arrays need padding for a full last vector.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import DTypeLike, NDArray

from tapwise.jit.values import (
    CPU_FEATURES,
    ComplexValue,
    RealValue,
    ValueFormat,
    decode_value,
    get_format,
    make_index_vector,
    register_lowering,
)
from tapwise.ops import Value

CACHE_LINE = 64
REGISTER_BYTES = 64 if "+avx512f" in CPU_FEATURES else 32


def get_register_width(dtype: DTypeLike) -> int:
    """Return the lanes of one register. A complex vector uses two registers of this width."""
    return REGISTER_BYTES // np.zeros(0, dtype).real.itemsize


def aligned_zeros(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return ``size`` zeros aligned to a cache line. Not available in compiled code."""
    byte_count = size * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + byte_count].view(dtype)


def load(array: NDArray[Any], index: int | np.intp, width: int) -> Value:
    """Return ``width`` consecutive elements of ``array`` from ``index``."""
    return array[index] if width == 1 else array[index : index + width].copy()


def store(array: NDArray[Any], index: int | np.intp, value: Value) -> None:
    """Write the lanes of ``value`` to ``array`` from ``index``."""
    array[index : index + np.size(value)] = value


def zero_like(like: Value) -> Value:
    return np.zeros_like(like)[()]


def cast(value: Value, like: Value) -> Value:
    """Convert ``value`` to the precision and width of ``like``."""
    return value + zero_like(like.real)


def widen(value: Value) -> Value:
    """Convert ``value`` to double precision."""
    return value * np.float64(1)


def keep_first_lanes(value: Value, count: int) -> Value:
    """Return ``value`` with all but its first ``count`` lanes zeroed."""
    return np.where(np.arange(np.size(value)).reshape(np.shape(value)) < count, value, 0)[()]


def make_complex(real: Value, imag: Value) -> Value:
    """Return ``real + 1j * imag``, with no arithmetic."""
    return real + 1j * imag


def reverse(value: Value) -> Value:
    return value[::-1]


def shift_in(number: Value, value: Value) -> Value:
    """Shift ``value`` up by one lane and insert ``number`` in lane 0."""
    return np.append(number, value[:-1])


def extract_first_lane(value: Value) -> Value:
    return value[0]


def multiply_add(start: Value, left: Value, right: Value) -> Value:
    """Return ``start + left * right`` in the format of ``start``; all real or all complex."""
    return start + left * right


def reduce_sum(value: Value) -> Value:
    return np.sum(value)


def reduce_max(value: Value) -> Value:
    return np.max(value)


def _emit_data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.data_model_manager[array_type].get(builder, array, "data")


def _emit_address(
    context: Any, builder: Any, value_type: Any, array: Any, index: Any, width: int
) -> Any:
    """Emit a pointer to ``width`` elements of ``array`` at ``index``, typed as a real vector."""
    value_format = get_format(value_type.dtype)
    data = _emit_data_pointer(context, builder, value_type, array)
    register_type = ValueFormat(
        value_format.bits, width * (1 + value_format.complex), False
    ).llvm_type
    return builder.bitcast(builder.gep(data, [index], inbounds=True), register_type.as_pointer())


def emit_load(
    context: Any, builder: Any, value_type: Any, array: Any, index: Any, width: int
) -> Any:
    """Emit an unaligned load of ``width`` elements, deinterleaving complex ones."""
    address = _emit_address(context, builder, value_type, array, index, width)
    loaded = RealValue(builder, builder.load(address, align=1))
    if not get_format(value_type.dtype).complex:
        return loaded
    return ComplexValue(
        loaded.shuffle(range(0, 2 * width, 2)), loaded.shuffle(range(1, 2 * width, 2))
    )


@register_lowering(load)
def _lower_load(array: Any, index: Any, width: Any) -> Any:
    if not isinstance(width, types.IntegerLiteral) or array.layout != "C":
        return None
    value_format = replace(get_format(array.dtype), width=width.literal_value)

    def emit(context: Any, builder: Any, data: Any, index: Any, _: Any) -> Any:
        if value_format.width == 1:  # typed as an element, which LLVM's own vectoriser understands
            start = _emit_data_pointer(context, builder, array, data)
            return builder.load(builder.gep(start, [index], inbounds=True))
        return value_format.encode(
            emit_load(context, builder, array, data, index, value_format.width)
        )

    return value_format.numba_type, emit


@register_lowering(store)
def _lower_store(array: Any, index: Any, value_type: Any) -> Any:
    value_format = replace(get_format(array.dtype), width=get_format(value_type).width)

    def emit(context: Any, builder: Any, data: Any, index: Any, value: Any) -> Any:
        number, width = value_format.decode(context, builder, value_type, value), value_format.width
        if width == 1:
            start = _emit_data_pointer(context, builder, array, data)
            builder.store(value_format.encode(number), builder.gep(start, [index], inbounds=True))
        else:
            if value_format.complex:
                interleaved = [lane + offset for lane in range(width) for offset in (0, width)]
                number = number.real.shuffle(interleaved, number.imag)
            builder.store(
                number.value, _emit_address(context, builder, array, data, index, width), 1
            )
        return context.get_dummy_value()

    is_supported = array.layout == "C" and value_format.complex >= get_format(value_type).complex
    return (types.none, emit) if is_supported else None


@register_lowering(zero_like)
def _lower_zero_like(like: Any) -> Any:
    value_format = get_format(like)
    return value_format.numba_type, lambda *_: ir.Constant(value_format.llvm_type, None)


def _lower_conversion(value_type: Any, value_format: ValueFormat) -> Any:
    def emit(context: Any, builder: Any, value: Any, *_: Any) -> Any:
        return value_format.encode(value_format.decode(context, builder, value_type, value))

    return value_format.numba_type, emit


@register_lowering(cast)
def _lower_cast(value_type: Any, like: Any) -> Any:
    return _lower_conversion(
        value_type,
        replace(get_format(like), complex=get_format(value_type).complex),
    )


@register_lowering(widen)
def _lower_widen(value_type: Any) -> Any:
    return _lower_conversion(value_type, replace(get_format(value_type), bits=64))


@register_lowering(keep_first_lanes)
def _lower_keep_first_lanes(value_type: Any, count_type: Any) -> Any:
    value_format = get_format(value_type)

    def emit(context: Any, builder: Any, value: Any, count: Any) -> Any:
        limit = RealValue(builder, context.cast(builder, count, count_type, types.int32))
        lanes = (
            make_index_vector(range(value_format.width))
            if value_format.width > 1
            else ir.IntType(32)(0)
        )
        mask = RealValue(
            builder, builder.icmp_signed("<", lanes, limit.broadcast(value_format.width).value)
        )
        return value_format.encode(
            mask.select(decode_value(context, builder, value_type, value), 0)
        )

    return value_format.numba_type, emit


@register_lowering(make_complex)
def _lower_make_complex(*value_types: Any) -> Any:
    component = get_format(*value_types)
    result = replace(component, complex=True)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(value_types, values, strict=True)
        return result.encode(ComplexValue(*(component.decode(context, builder, *p) for p in pairs)))

    return result.numba_type, emit


@register_lowering(reverse)
def _lower_reverse(value_type: Any) -> Any:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        vector = decode_value(context, builder, value_type, value)
        return get_format(value_type).encode(
            vector.map(lambda component: component.shuffle(range(value_type.width)[::-1]))
        )

    return value_type, emit


@register_lowering(shift_in)
def _lower_shift_in(scalar: Any, value_type: Any) -> Any:
    value_format = get_format(value_type)
    lanes = [0, *range(value_format.width, 2 * value_format.width - 1)]

    def emit(context: Any, builder: Any, number: Any, value: Any) -> Any:
        new, old = (
            value_format.decode(context, builder, scalar, number),
            decode_value(context, builder, value_type, value),
        )
        return value_format.encode(new.map(lambda head, tail: head.shuffle(lanes, tail), old))

    return value_type, emit


@register_lowering(multiply_add)
def _lower_multiply_add(*value_types: Any) -> Any:
    value_format = get_format(value_types[0])

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        start, left, right = (
            value_format.decode(context, builder, *item)
            for item in zip(value_types, values, strict=True)
        )
        return value_format.encode(start.add_product(left, right))

    return (
        (value_format.numba_type, emit)
        if len({get_format(value_type).complex for value_type in value_types}) == 1
        else None
    )


def _lower_reduction(value_type: Any, combine: Callable[[RealValue, RealValue], RealValue]) -> Any:
    """Lower a tree reduction over lanes with the binary function ``combine``."""

    def reduce_lanes(vector: RealValue) -> RealValue:
        while (half := vector.width // 2) > 0:
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    value_format = replace(get_format(value_type), width=1)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return value_format.encode(
            decode_value(context, builder, value_type, value).map(reduce_lanes)
        )

    return value_format.numba_type, emit


@register_lowering(extract_first_lane)
def _lower_extract_first_lane(value_type: Any) -> Any:
    return _lower_reduction(value_type, lambda low, _: low)


@register_lowering(reduce_sum)
def _lower_reduce_sum(value_type: Any) -> Any:
    return _lower_reduction(value_type, RealValue.__add__)


@register_lowering(reduce_max)
def _lower_reduce_max(value_type: Any) -> Any:
    return _lower_reduction(value_type, RealValue.maximum_with)
