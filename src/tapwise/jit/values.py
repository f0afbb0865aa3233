"""Scalar and SIMD values whose operators emit LLVM instructions, and their Numba types."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import impl_ret_borrowed, lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global, signature

_FMA_FLAGS = ("contract",)  # no reassociation: `exp` relies on the order of its roundings


class VectorType(types.Type):
    """Numba type of ``width`` numbers in registers; a complex one is two real vectors."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_default(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, get_format(vector).llvm_type)


@dataclass(frozen=True)
class ValueFormat:
    """Precision (``bits``: 32, 64, or 1 for a mask), lane count (1 is scalar) and complexity."""

    bits: int
    width: int
    complex: bool

    @property
    def numba_type(self) -> Any:
        name = f"complex{2 * self.bits}" if self.complex else f"float{self.bits}"
        number = types.boolean if self.bits == 1 else getattr(types, name)
        return number if self.width == 1 else VectorType(number, self.width)

    @property
    def llvm_type(self) -> Any:
        real = {1: ir.IntType(1), 32: ir.FloatType(), 64: ir.DoubleType()}[self.bits]
        component = real if self.width == 1 else ir.VectorType(real, self.width)
        return ir.LiteralStructType([component, component]) if self.complex else component

    def decode(self, context: Any, builder: Any, value_type: Any, value: Any) -> Any:
        """Convert the Numba ``value`` to a `RealValue` or `ComplexValue` in this format."""
        if isinstance(getattr(value_type, "dtype", value_type), types.Complex):
            component = ValueFormat(
                get_format(value_type).bits,
                get_format(value_type).width,
                False,
            ).numba_type
            components = (builder.extract_value(value, index) for index in (0, 1))
            return ComplexValue(
                *(self.decode(context, builder, component, item) for item in components)
            )
        if not isinstance(value_type, VectorType):
            value = context.cast(
                builder, value, value_type, ValueFormat(self.bits, 1, False).numba_type
            )
            return RealValue(builder, value).broadcast(self.width)
        expected_type = ValueFormat(self.bits, value_type.width, False).llvm_type
        if value.type != expected_type:
            convert = builder.fpext if self.bits == 64 else builder.fptrunc
            value = (builder.uitofp if value_type.dtype == types.boolean else convert)(
                value, expected_type
            )
        return RealValue(builder, value)

    def encode(self, number: RealValue | ComplexValue) -> Any:
        """Convert ``number`` to a Numba value in this format."""
        if not self.complex:
            return number.real.value
        components = [number.real.value, number.imag.value]
        return cgutils.make_anonymous_struct(number.real.builder, components)


def get_format(*value_types: Any) -> ValueFormat:
    """Return the promoted format of ``value_types``. A scalar never widens a vector."""
    vectors = [value_type for value_type in value_types if isinstance(value_type, VectorType)]
    scalars = [getattr(value_type, "dtype", value_type) for value_type in value_types]
    precision_sources = [vector.dtype for vector in vectors] or scalars
    reals = {getattr(number, "underlying_float", number) for number in precision_sources}
    is_single = types.float32 in reals and types.float64 not in reals
    return ValueFormat(
        bits=1 if reals == {types.boolean} else 32 if is_single else 64,
        width=vectors[0].width if vectors else 1,
        complex=any(isinstance(number, types.Complex) for number in scalars),
    )


def decode_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Wrap the Numba ``value`` as a `RealValue` or `ComplexValue` without converting it."""
    return get_format(value_type).decode(context, builder, value_type, value)


def make_index_vector(scalars: Sequence[int], bits: int = 32) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(bits), len(scalars)), list(scalars))


@dataclass(frozen=True)
class RealValue:
    """A real LLVM scalar or vector. Each operation emits instructions through ``builder``."""

    builder: Any
    value: Any

    @property
    def real(self) -> RealValue:
        return self

    @property
    def imag(self) -> RealValue:
        return self.make_constant(0)

    @property
    def width(self) -> int:
        return getattr(self.value.type, "count", 1)

    @property
    def bits(self) -> int:
        return 32 if getattr(self.value.type, "element", self.value.type) == ir.FloatType() else 64

    def map(self, function: Any, *others: RealValue) -> RealValue:
        """Apply ``function`` to each real component, together with those of ``others``."""
        return function(self, *others)

    def make_constant(self, number: Any) -> RealValue:
        """Return ``number`` as a constant of this value's type."""
        if isinstance(number, RealValue):
            return number
        lanes = float(number) if self.width == 1 else [float(number)] * self.width
        return RealValue(self.builder, ir.Constant(self.value.type, lanes))

    def broadcast(self, width: int) -> RealValue:
        """Return this scalar repeated in ``width`` lanes."""
        if width == 1:
            return self
        empty = ir.Constant(ir.VectorType(self.value.type, 1), ir.Undefined)
        one_lane = self.builder.insert_element(empty, self.value, ir.IntType(32)(0))
        return RealValue(
            self.builder,
            self.builder.shuffle_vector(one_lane, empty, make_index_vector([0] * width)),
        )

    def shuffle(self, lanes: Sequence[int], second: RealValue | None = None) -> RealValue:
        """Select ``lanes`` of this vector concatenated with ``second``; one lane is a scalar."""
        other = (second or self).value
        shuffled = self.builder.shuffle_vector(self.value, other, make_index_vector(lanes))
        if len(lanes) == 1:
            shuffled = self.builder.extract_element(shuffled, ir.IntType(32)(0))
        return RealValue(self.builder, shuffled)

    def call_intrinsic(
        self, intrinsic: str, *others: RealValue, flags: tuple[str, ...] = _FMA_FLAGS
    ) -> RealValue:
        """Call ``llvm.<intrinsic>`` on this value and ``others``."""
        operands = [self.value, *(other.value for other in others)]
        suffix = f"f{self.bits}" if self.width == 1 else f"v{self.width}f{self.bits}"
        function_type = ir.FunctionType(self.value.type, [operand.type for operand in operands])
        name = f"llvm.{intrinsic}.{suffix}"
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return RealValue(self.builder, self.builder.call(function, operands, fastmath=flags))

    def compare(self, symbol: str, other: Any) -> RealValue:
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return RealValue(
            self.builder,
            compare(symbol, self.value, self.make_constant(other).value, flags=_FMA_FLAGS),
        )

    def select(self, if_true: Any, if_false: Any) -> Any:
        """Choose per lane by this mask. ``if_false`` may be a Python number."""
        if isinstance(if_true, ComplexValue) or isinstance(if_false, ComplexValue):
            real = self.select(if_true.real, if_false.real)
            return ComplexValue(real, self.select(if_true.imag, if_false.imag))
        other = if_true.make_constant(if_false).value
        return RealValue(self.builder, self.builder.select(self.value, if_true.value, other))

    def maximum_with(self, other: Any) -> RealValue:
        return self.compare(">", other).select(self, other)

    def minimum_with(self, other: Any) -> RealValue:
        return self.compare("<", other).select(self, other)

    def _emit_binary(self, instruction: str, other: Any) -> Any:
        if isinstance(other, ComplexValue):
            return NotImplemented
        emit = getattr(self.builder, instruction)
        return RealValue(
            self.builder, emit(self.value, self.make_constant(other).value, flags=_FMA_FLAGS)
        )

    def __add__(self, other: Any) -> RealValue:
        return self._emit_binary("fadd", other)

    def __sub__(self, other: Any) -> RealValue:
        return self._emit_binary("fsub", other)

    def __mul__(self, other: Any) -> RealValue:
        return self._emit_binary("fmul", other)

    def __truediv__(self, other: Any) -> RealValue:
        return self._emit_binary("fdiv", other)

    def __neg__(self) -> RealValue:
        return RealValue(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> RealValue:
        return self.call_intrinsic("fabs")

    def conjugate(self) -> RealValue:
        return self

    def abs2(self) -> RealValue:
        return self * self

    def add_product(self, first: RealValue, second: RealValue) -> RealValue:
        """Return ``self + first * second``, using only fused multiply-adds."""
        return first.call_intrinsic("fmuladd", second, self)


@dataclass(frozen=True)
class ComplexValue:
    """A complex scalar or vector, as separate real and imaginary components."""

    real: RealValue
    imag: RealValue

    def map(self, function: Any, *others: ComplexValue) -> ComplexValue:
        """Apply ``function`` to each real component, together with those of ``others``."""
        reals, imags = [other.real for other in others], [other.imag for other in others]
        return ComplexValue(function(self.real, *reals), function(self.imag, *imags))

    def __add__(self, other: RealValue | ComplexValue) -> ComplexValue:
        imag = self.imag if isinstance(other, RealValue) else self.imag + other.imag
        return ComplexValue(self.real + other.real, imag)

    def __mul__(self, other: RealValue | ComplexValue) -> ComplexValue:
        if isinstance(other, RealValue):
            return ComplexValue(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return ComplexValue(real, self.real * other.imag + self.imag * other.real)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: RealValue | ComplexValue) -> ComplexValue:
        return self + -other

    def __rsub__(self, other: RealValue) -> ComplexValue:
        return -self + other

    def __neg__(self) -> ComplexValue:
        return ComplexValue(-self.real, -self.imag)

    def __abs__(self) -> RealValue:
        return self.abs2().call_intrinsic("sqrt")

    def conjugate(self) -> ComplexValue:
        return ComplexValue(self.real, -self.imag)

    def abs2(self) -> RealValue:
        return self.real * self.real + self.imag * self.imag

    def add_product(self, first: ComplexValue, second: ComplexValue) -> ComplexValue:
        """Return ``self + first * second``, using only fused multiply-adds."""
        real = self.real.add_product(first.real, second.real)
        imag = self.imag.add_product(first.real, second.imag)
        return ComplexValue(
            real.add_product(-first.imag, second.imag), imag.add_product(first.imag, second.real)
        )


type Emitter = Callable[..., Any]
"""``emit(context, builder, *values)`` emits LLVM instructions and returns their result."""

type Definition = Callable[..., tuple[Any, Emitter] | None]
"""Maps argument types to the result type and an `Emitter`, or to None if they are unsupported."""

LOWERED_FUNCTIONS: set[Callable[..., Any]] = set()
CPU_FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", codegen.get_host_cpu_features())


def register_lowering(
    function: Callable[..., Any], *patterns: tuple[Any, ...]
) -> Callable[[Definition], Definition]:
    """Register a compiled form of ``function``, for the argument types in ``patterns`` or any."""

    def register(definition: Definition) -> Definition:
        class Template(AbstractTemplate):
            prefer_literal = True

            def generic(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
                lowering = None if keywords else definition(*args)
                return signature(lowering[0], *args) if lowering else None

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            lowering = definition(*call.args)
            assert lowering
            result, emit = lowering
            return impl_ret_borrowed(context, builder, result, emit(context, builder, *values))

        infer_global(function)(Template)
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        LOWERED_FUNCTIONS.add(function)
        return definition

    return register
