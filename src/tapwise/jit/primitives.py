"""Short LLVM forms of indexing, slicing, ``range`` loops and calls.

Numba's general forms are 30 to 150 instructions each and two thirds of a kernel's code, all of
which LLVM must parse and then remove. Each function has the semantics of the form it replaces.
"""

from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, types

_INT64 = ir.IntType(64)


def is_flat_array(value_type: Any) -> bool:
    """Whether ``value_type`` is a contiguous one-dimensional array of numbers or booleans."""
    return (
        isinstance(value_type, types.Array)
        and (value_type.ndim, value_type.layout, value_type.aligned) == (1, "C", True)
        and isinstance(value_type.dtype, types.Number | types.Boolean)
    )


def emit_element_pointer(builder: Any, model: Any, array: Any, index: Any) -> Any:
    """Emit the address of ``array[index]``, where a negative ``index`` counts from the end."""
    position = _emit_wraparound(builder, index, model.get(builder, array, "nitems"))
    return builder.gep(model.get(builder, array, "data"), [position], inbounds=True)


def emit_slice(builder: Any, model: Any, array: Any, bounds: Any) -> Any:
    """Emit ``array[start:stop]``, for the Numba slice ``bounds``."""
    length = model.get(builder, array, "nitems")

    def emit_bound(field: int) -> Any:
        index = _emit_wraparound(builder, builder.extract_value(bounds, field), length)
        return _emit_select(builder, "<", _emit_select(builder, ">", index, _INT64(0)), length)

    start, stop = emit_bound(0), emit_bound(1)
    count = _emit_select(builder, ">", builder.sub(stop, start), _INT64(0))
    data = builder.gep(model.get(builder, array, "data"), [start], inbounds=True)
    array = model.set(builder, model.set(builder, array, data, "data"), count, "nitems")
    return builder.insert_value(array, count, [model.get_field_position("shape"), 0])


def emit_range_iterator(builder: Any, iterator_type: Any, bounds: Any) -> Any:
    """Emit Numba's iterator (next value, stop, step, remaining count) for a non-zero step."""
    start, stop, step = (builder.extract_value(bounds, field) for field in range(3))
    is_ascending = builder.icmp_signed(">", step, _INT64(0))
    distance = builder.select(is_ascending, builder.sub(stop, start), builder.sub(start, stop))
    stride = builder.select(is_ascending, step, builder.neg(step))
    count = builder.add(builder.udiv(builder.sub(distance, _INT64(1)), stride), _INT64(1))
    count = builder.select(builder.icmp_signed(">", distance, _INT64(0)), count, _INT64(0))
    next_value, remaining = (cgutils.alloca_once_value(builder, item) for item in (start, count))
    return cgutils.make_anonymous_struct(
        builder, [next_value, stop, step, remaining], iterator_type
    )


def emit_range_next(builder: Any, iterator: Any) -> Any:
    """Emit the pair (value, is valid), and advance ``iterator``."""
    next_value, step, remaining = (builder.extract_value(iterator, field) for field in (0, 2, 3))
    value, count = builder.load(next_value), builder.load(remaining)
    builder.store(builder.add(value, step, flags=["nsw"]), next_value)
    builder.store(builder.sub(count, _INT64(1), flags=["nsw"]), remaining)
    return cgutils.make_anonymous_struct(
        builder, [value, builder.icmp_signed(">", count, _INT64(0))]
    )


def emit_call(context: Any, builder: Any, callee: Any, result_type: Any, arguments: Any) -> Any:
    """Call a compiled function, whose exception goes straight to the caller's exception slot."""
    result = cgutils.alloca_once(builder, context.call_conv.get_return_type(result_type).pointee)
    code = builder.call(callee, [result, builder.function.args[1], *arguments])
    has_raised = builder.and_(
        builder.icmp_signed("!=", code, callconv.RETCODE_OK),
        builder.icmp_signed("!=", code, callconv.RETCODE_NONE),
    )
    with cgutils.if_unlikely(builder, has_raised):
        builder.ret(code)
    if result_type == types.none:
        return context.get_dummy_value()
    return context.get_returned_value(builder, result_type, builder.load(result))


def _emit_wraparound(builder: Any, index: Any, length: Any) -> Any:
    is_negative = builder.icmp_signed("<", index, _INT64(0))
    return builder.select(is_negative, builder.add(index, length), index)


def _emit_select(builder: Any, comparison: str, first: Any, second: Any) -> Any:
    """Emit the minimum, for a ``comparison`` of "<", or the maximum, for ">"."""
    return builder.select(builder.icmp_signed(comparison, first, second), first, second)
