"""Arguments that are encoded once and then passed to kernels by address.

Unboxing a dozen arrays costs more than filtering a sample, and a kernel that only forwards an
address need not be compiled for each type of argument behind it.
"""

import struct
from array import array as packed_array
from itertools import count
from typing import Any

import numba
import numpy as np
from numba._dispatcher import compute_fingerprint
from numba.core import types
from numba.np.arrayobj import populate_array
from numpy.lib.stride_tricks import as_strided

from tapwise.jit.values import register_lowering
from tapwise.ops import Array

_types: dict[bytes, Any] = {}  # by fingerprint, which is far quicker to compute


class BoundArguments:
    """A nested tuple of arrays, numbers and None, for `load_arguments`.

    The arrays are not copied. Those that are views of ``member_memory`` can be loaded at a byte
    offset, which selects the same array of another member of a batch.
    """

    address: Any
    type: Any

    def __init__(self, values: tuple[Any, ...], member_memory: Array | None = None) -> None:
        self.values, self._member_memory = values, member_memory
        self.type, self.address = None, self  # uncompiled kernels read ``values``
        if not numba.config.DISABLE_JIT:
            self._words = packed_array("q", self._encode(values, []))
            self.address = self._words.buffer_info()[0]
            fingerprint = compute_fingerprint(values)
            if fingerprint not in _types:
                _types[fingerprint] = numba.typeof(values)
            self.type = _types[fingerprint]

    def _is_per_member(self, array: Array) -> bool:
        return self._member_memory is not None and np.may_share_memory(array, self._member_memory)

    def _encode(self, values: tuple[Any, ...], words: list[Any]) -> list[Any]:
        """Append the 64-bit words of ``values``: two for a number, more for an array."""
        for value in values:
            if type(value) is int:
                words += value, 0
            elif isinstance(value, np.ndarray):
                words += value.ctypes.data, self._is_per_member(value), *value.shape, *value.strides
            elif isinstance(value, tuple):
                self._encode(value, words)
            elif value is not None:
                words += struct.unpack("2q", np.asarray(value).tobytes().ljust(16, b"\0"))
        return words

    def _relocate(self, value: Any, offset: int) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(self._relocate(item, offset) for item in value)
        if isinstance(value, np.ndarray) and self._is_per_member(value):
            return as_strided(value, (2, *value.shape), (offset, *value.strides))[1]
        return value


def load_arguments(address: Any, value_type: Any, offset: int) -> Any:
    """Return the values of the `BoundArguments` with this ``address`` and ``type``.

    ``value_type`` is a placeholder. Per-member arrays are displaced by ``offset`` bytes.
    """
    return address._relocate(address.values, offset)


@register_lowering(load_arguments)
def _lower_load_arguments(_: Any, type_reference: Any, offset_type: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any, _: Any, offset: Any) -> Any:
        word_type = context.get_value_type(types.int64)
        words = builder.inttoptr(address, word_type.as_pointer())
        pointers = (builder.gep(words, [word_type(index)]) for index in count())

        def load_words(word_count: int) -> list[Any]:
            return [builder.load(next(pointers)) for _ in range(word_count)]

        def load_value(value_type: Any) -> Any:
            if isinstance(value_type, types.BaseTuple):
                return context.make_tuple(builder, value_type, [*map(load_value, value_type)])
            if isinstance(value_type, types.NoneType):
                return context.get_dummy_value()
            if not isinstance(value_type, types.Array):
                pointer, _ = next(pointers), next(pointers)
                pointer = builder.bitcast(pointer, context.get_data_type(value_type).as_pointer())
                return context.unpack_value(builder, value_type, pointer, align=8)
            data, is_per_member = load_words(2)
            data = builder.add(data, builder.mul(is_per_member, offset))
            array = context.make_array(value_type)(context, builder)
            populate_array(
                array,
                data=builder.inttoptr(data, array.data.type),
                shape=load_words(value_type.ndim),
                strides=load_words(value_type.ndim),
                itemsize=context.get_abi_sizeof(context.get_data_type(value_type.dtype)),
                meminfo=None,
            )
            return array._getvalue()

        return load_value(type_reference.instance_type)

    return type_reference.instance_type, emit
