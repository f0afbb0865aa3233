"""Nested tuples of numbers, stored in a flat array between calls and in registers during one."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from tapwise.jit import vectors
from tapwise.jit.values import ValueFormat, get_format, register_lowering


def flatten(record: Any) -> Iterator[Any]:
    """Yield the numbers of ``record`` depth first, skipping None."""
    if isinstance(record, tuple):
        for item in record:
            yield from flatten(item)
    elif record is not None:
        yield record


def unpack(array: NDArray[np.float64], like: Any, width: int) -> Any:
    """Read a record with the structure and types of ``like``, each number ``width`` lanes wide."""
    indices = count(0, width)

    def read_item(item: Any) -> Any:
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(read_item, item))
        if item is None:
            return None
        number = vectors.load(array, next(indices), width)
        return type(item)(number) if isinstance(item, int) else number

    return read_item(like)


def pack(array: NDArray[np.float64], record: Any) -> None:
    """Write ``record`` to ``array``, in the layout that `unpack` reads."""
    for index, number in enumerate(flatten(record)):
        vectors.store(array, index * np.size(number), number)


def _make_tuple_type(value_type: Any, items: list[Any]) -> Any:
    return types.BaseTuple.from_types(items, getattr(value_type, "instance_class", None))


@register_lowering(unpack)
def _lower_unpack(array: Any, like: Any, width: Any) -> Any:
    if not isinstance(width, types.IntegerLiteral):
        return None
    value_format = ValueFormat(64, width.literal_value, False)

    def widen_type(value_type: Any) -> Any:
        if isinstance(value_type, types.BaseTuple):
            return _make_tuple_type(value_type, [widen_type(item) for item in value_type])
        return (
            value_format.numba_type
            if isinstance(value_type, types.Float)
            else types.unliteral(value_type)
        )

    def emit(context: Any, builder: Any, data: Any, *_: Any) -> Any:
        indices = (
            context.get_constant(types.intp, index) for index in count(0, value_format.width)
        )

        def read_item(value_type: Any) -> Any:
            if isinstance(value_type, types.BaseTuple):
                return context.make_tuple(
                    builder, value_type, [read_item(item) for item in value_type]
                )
            if isinstance(value_type, types.NoneType):
                return context.get_dummy_value()
            number = vectors.emit_load(
                context, builder, array, data, next(indices), value_format.width
            )
            return context.cast(builder, number.value, value_format.numba_type, value_type)

        return read_item(widen_type(like))

    return widen_type(like), emit


@register_lowering(pack)
def _lower_pack(array: Any, record: Any) -> Any:
    def emit(context: Any, builder: Any, data: Any, tuple_value: Any) -> Any:
        indices = count()

        def write_item(value_type: Any, value: Any) -> None:
            if isinstance(value_type, types.BaseTuple):
                for index, item in enumerate(value_type):
                    write_item(item, builder.extract_value(value, index))
                return
            start = context.get_constant(types.intp, next(indices) * get_format(value_type).width)
            store = context.get_function(vectors.store, types.none(array, types.intp, value_type))
            store(builder, (data, start, value))

        write_item(record, tuple_value)
        return context.get_dummy_value()

    return types.none, emit
