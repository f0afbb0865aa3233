"""Compiled forms of `tapwise.ops`, and of Python's operators on SIMD vectors."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.imputils import lower_getattr_generic
from numba.core.registry import cpu_target
from numba.core.typing import signature
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numpy.polynomial import Chebyshev, Polynomial

from tapwise import ops
from tapwise.jit.values import (
    ComplexValue,
    RealValue,
    ValueFormat,
    VectorType,
    decode_value,
    get_format,
    register_lowering,
)

_TYPING = cpu_target.typing_context
_SCALARS = (types.Number, types.Boolean)

# exp and log1p are polynomials, accurate to a few ulp, because libm's do not vectorise.
# Each table is keyed by the bits of a real number.
_FRACTION_BITS = {32: 23, 64: 52}
_EXPONENT_BIAS = {32: 127, 64: 1023}
_EXP_RANGE = {32: 86.0, 64: 707.0}  # beyond it the result would not be a normal number
_EXP_DEGREE = {32: 5, 64: 10}
_NEAR_ZERO_RADIUS = {32: 1 / 8, 64: 1 / 40}
_NEAR_ZERO_DEGREE = {32: 3, 64: 5}
_MAX_HORNER_TERMS = 6
_LOG_DEGREE = {32: 2, 64: 6}


def _register_all(
    functions: list[Any], body: Any, arity: int = 1, *, real: bool = False, **result: Any
) -> None:
    """Lower each of ``functions`` to ``body``; ``result`` overrides fields of the result format."""
    for function in functions:
        _register_elementwise(function, body, arity, real, result)


def _register_elementwise(
    function: Any, body: Any, arity: int, real: bool, result: dict[str, Any]
) -> None:
    """Lower ``function`` to ``body`` on promoted operands; ``real`` excludes complex ones."""
    # Numba lowers the other functions for scalars itself.
    is_tapwise_op = getattr(function, "__module__", None) == ops.__name__
    patterns = [
        item
        for item in product((VectorType, *_SCALARS), repeat=arity)
        if is_tapwise_op or VectorType in item
    ]

    @register_lowering(function, *patterns)
    def definition(*value_types: Any) -> Any:
        if len(value_types) != arity or not any(
            all(map(isinstance, value_types, item, strict=False)) for item in patterns
        ):
            return None
        common = get_format(*value_types)
        if real and common.complex:
            return None

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            numbers = map(
                partial(common.decode, context, builder), value_types, values, strict=False
            )
            return replace(common, **result).encode(body(*numbers))

        return replace(common, **result).numba_type, emit


def _emit_sign(x: Any) -> Any:
    if isinstance(x, ComplexValue):
        return _emit_ratio(x, abs(x))
    return x.compare("!=", 0).select(x.make_constant(1).call_intrinsic("copysign", x), 0)


def _emit_ratio(numerator: Any, denominator: RealValue) -> Any:
    """Emit ``numerator / denominator``, or 0 where the denominator is not positive."""
    return denominator.compare(">", 0).select(
        numerator.map(lambda component: component / denominator), 0
    )


def _make_extremum(intrinsic: str, on_vectors: Any) -> Callable[[RealValue, RealValue], RealValue]:
    """Return an emitter that uses ``intrinsic`` on scalars and ``on_vectors`` on vectors."""
    # LLVM vectorises a scalar loop's running maximum only as the intrinsic, with these flags.
    flags = "nnan", "nsz"
    return lambda a, b: (
        a.call_intrinsic(intrinsic, b, flags=flags) if a.width == 1 else on_vectors(a, b)
    )


def _make_logical_op(instruction: str) -> Callable[..., RealValue]:
    return lambda *masks: RealValue(
        masks[0].builder, getattr(masks[0].builder, instruction)(*(mask.value for mask in masks))
    )


def _make_comparison(symbol: str) -> Callable[[RealValue, RealValue], RealValue]:
    return lambda left, right: left.compare(symbol, right)


def _emit_exp_near_zero(x: RealValue) -> RealValue:
    """Emit ``exp(x)``, with a low-degree polynomial if every lane is in [-radius, 0]."""
    if x.width == 1:
        return _emit_exp(x)
    builder, radius = x.builder, _NEAR_ZERO_RADIUS[x.bits]
    in_range = abs(x + radius / 2).compare("<=", radius / 2).value
    lanes = builder.bitcast(in_range, ir.IntType(x.width))
    all_in_range = builder.icmp_signed("==", lanes, lanes.type(-1))
    with builder.if_else(all_in_range) as (fast_branch, full_branch):
        with fast_branch:
            fast, fast_block = (
                _emit_exp_polynomial(x, -radius, 0, _NEAR_ZERO_DEGREE[x.bits]),
                builder.block,
            )
        with full_branch:
            full, full_block = _emit_exp(x), builder.block
    result = builder.phi(x.value.type)
    result.add_incoming(fast.value, fast_block)
    result.add_incoming(full.value, full_block)
    return RealValue(builder, result)


def _emit_exp_polynomial(x: RealValue, low: float, high: float, degree: int) -> RealValue:
    """Emit a polynomial of ``degree`` that approximates ``exp(x)`` on [low, high]."""
    return _evaluate_polynomial(
        [1.0, *_fit_polynomial(lambda t: np.expm1(t) / t, low, high, degree - 1)], x
    )


def _emit_exp(x: RealValue) -> RealValue:
    """Emit ``exp(x) = 2**n exp(r)``, n integer: 0 below `_EXP_RANGE`, saturated above it."""
    limit, builder = _EXP_RANGE[x.bits], x.builder
    # Adding this rounds to n and leaves it, with the exponent bias, in the low mantissa bits.
    rounding_offset = 1.5 * 2 ** _FRACTION_BITS[x.bits] + _EXPONENT_BIAS[x.bits]
    bounded = x.minimum_with(limit)
    shifted = bounded * (1 / math.log(2)) + rounding_offset
    n = shifted - rounding_offset
    r = bounded.add_product(n, n.make_constant(-math.log(2)))  # as exact as x itself is
    mantissa = _emit_exp_polynomial(r, -0.3466, 0.3467, _EXP_DEGREE[x.bits])
    power = _bitcast_to_float(
        x,
        builder.shl(
            _bitcast_to_integer(shifted), _make_integer_constant(x, _FRACTION_BITS[x.bits])
        ),
    )
    return x.compare(">", -limit).select(mantissa * power, 0)


def _emit_log1p(x: RealValue) -> RealValue:
    """Emit ``log1p(x) = n log 2 + 2 atanh(s)``, where ``1 + x = 2**n m`` and s = (m-1)/(m+1)."""
    builder, shift = x.builder, _make_integer_constant(x, _FRACTION_BITS[x.bits])
    argument = _bitcast_to_integer(x + 1)
    power = builder.ashr(
        builder.sub(argument, _bitcast_to_integer(x.make_constant(math.sqrt(0.5)))), shift
    )
    mantissa = _bitcast_to_float(x, builder.sub(argument, builder.shl(power, shift)))
    n = RealValue(builder, builder.sitofp(power, x.value.type))
    fraction = n.compare("==", 0).select(x, mantissa - 1)  # x has the digits that 1 + x lost
    s = fraction / (fraction + 2)
    tail = _fit_polynomial(
        lambda z: sum(2 * z**k / (2 * k + 3) for k in range(14)), 0, 0.0295, _LOG_DEGREE[x.bits]
    )
    return s * _evaluate_polynomial([2.0, *tail], s * s) + n * math.log(2)


def _fit_polynomial(
    function: Callable[[Any], Any], low: float, high: float, degree: int
) -> list[float]:
    """Return power-series coefficients of the Chebyshev interpolant of ``function``."""
    fitted = Chebyshev.interpolate(function, degree, domain=[low, high])
    return list(fitted.convert(kind=Polynomial).coef)


def _evaluate_polynomial(coefficients: list[float], x: RealValue) -> RealValue:
    """Emit Horner's scheme; split long polynomials into even and odd powers to halve latency."""
    if len(coefficients) > (_MAX_HORNER_TERMS if x.width > 1 else 2):  # scalars are latency-bound
        even, odd = (_evaluate_polynomial(coefficients[start::2], x * x) for start in (0, 1))
        return even.add_product(odd, x)
    terms = map(x.make_constant, reversed(coefficients))
    return reduce(lambda higher, term: term.add_product(higher, x), terms)


def _make_integer_constant(like: RealValue, number: int) -> Any:
    integer = ir.IntType(like.bits)
    if like.width == 1:
        return integer(number)
    return ir.Constant(ir.VectorType(integer, like.width), [number] * like.width)


def _bitcast_to_integer(x: RealValue) -> Any:
    return x.builder.bitcast(x.value, _make_integer_constant(x, 0).type)


def _bitcast_to_float(like: RealValue, bits: Any) -> RealValue:
    return RealValue(like.builder, like.builder.bitcast(bits, like.value.type))


_register_all([operator.add, operator.iadd], operator.add, 2)
_register_all([operator.sub, operator.isub], operator.sub, 2)
_register_all([operator.mul, operator.imul], operator.mul, 2)
_register_all([operator.pow], lambda base, power: base.call_intrinsic("pow", power), 2, real=True)
_register_all([operator.neg], operator.neg)
_register_all([abs], abs, complex=False)
_register_all([ops.abs2], lambda x: x.abs2(), complex=False)
_register_all([ops.conj], lambda x: x.conjugate())
_register_all([ops.ratio], _emit_ratio, 2)
_register_all([ops.sign, np.sign], _emit_sign)
_register_all(
    [ops.maximum, np.maximum, max], _make_extremum("maxnum", RealValue.maximum_with), 2, real=True
)
_register_all(
    [ops.minimum, np.minimum, min], _make_extremum("minnum", RealValue.minimum_with), 2, real=True
)
_register_all([ops.exp, math.exp, np.exp], _emit_exp, real=True)
_register_all([ops.exp_near_zero], _emit_exp_near_zero, real=True)
_register_all([ops.log1p, math.log1p, np.log1p], _emit_log1p, real=True)
_register_all([ops.sqrt, math.sqrt, np.sqrt], lambda x: x.call_intrinsic("sqrt"), real=True)
_register_all([math.log, np.log], lambda x: x.call_intrinsic("log"), real=True)
_register_all([operator.and_], _make_logical_op("and_"), 2)
_register_all([operator.or_], _make_logical_op("or_"), 2)
_register_all([operator.invert], _make_logical_op("not_"))
for _name, _symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():  # noqa: C408
    _register_all([getattr(operator, _name)], _make_comparison(_symbol), 2, real=True, bits=1)


def _lower_divide(numerator_type: Any, denominator_type: Any) -> Any:
    """Lower division by a real value, where at least one operand is a vector."""
    if (
        VectorType not in (type(numerator_type), type(denominator_type))
        or get_format(denominator_type).complex
    ):
        return None
    common = get_format(numerator_type, denominator_type)

    def emit(context: Any, builder: Any, numerator: Any, denominator: Any) -> Any:
        numerator = common.decode(context, builder, numerator_type, numerator)
        if isinstance(denominator_type, VectorType):
            divisor = common.decode(context, builder, denominator_type, denominator)
            return common.encode(numerator.map(lambda component: component / divisor))
        # LLVM hoists the scalar reciprocal out of the loop, which leaves only a multiplication.
        divisor = ValueFormat(64, 1, False).decode(context, builder, denominator_type, denominator)
        reciprocal = (divisor.make_constant(1) / divisor).value
        return common.encode(numerator * common.decode(context, builder, types.float64, reciprocal))

    return common.numba_type, emit


for _function in (operator.truediv, operator.itruediv):
    register_lowering(
        _function, (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    )(_lower_divide)


@register_lowering(ops.where)
def _lower_where(condition: Any, *choices: Any) -> Any:
    common = get_format(*choices)
    common = replace(common, width=max(common.width, get_format(condition).width))

    def emit(context: Any, builder: Any, mask: Any, *values: Any) -> Any:
        numbers = map(partial(common.decode, context, builder), choices, values, strict=False)
        return common.encode(RealValue(builder, mask).select(*numbers))

    return (common.numba_type, emit) if get_format(condition).bits == 1 else None


@register_lowering(ops.otherwise)
def _lower_otherwise(*value_types: Any) -> Any:
    chosen = int(isinstance(value_types[0], types.NoneType))
    return value_types[chosen], lambda context, builder, *values: values[chosen]


@infer_getattr
class _ComponentAttributes(AttributeTemplate):
    key = VectorType

    def generic_resolve(self, vector: VectorType, name: str) -> Any:
        return (
            replace(get_format(vector), complex=False).numba_type
            if name in ("real", "imag")
            else None
        )


@lower_getattr_generic(VectorType)
def _lower_component(
    context: Any, builder: Any, value_type: VectorType, value: Any, name: str
) -> Any:
    return getattr(decode_value(context, builder, value_type, value), name).value


def _min(*values: Any) -> Any:
    return reduce(np.minimum, values) if any(map(np.ndim, values)) else min(*values)


def _max(*values: Any) -> Any:
    return reduce(np.maximum, values) if any(map(np.ndim, values)) else max(*values)


def _int(value: Any) -> Any:
    return int(value)


def _wrap_builtin(wrapper: Any, function: Any, lower_scalars: Any) -> Any:
    """Lower ``wrapper`` with ``lower_scalars`` for scalar arguments, or else as ``function``."""

    @register_lowering(wrapper)
    def lower(*value_types: Any) -> Any:
        if all(isinstance(item, _SCALARS) for item in value_types):
            return lower_scalars(*map(types.unliteral, value_types))
        function_type = _TYPING.resolve_value_type(function)
        call = _TYPING.resolve_function_type(function_type, value_types, {})

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            return context.get_function(function_type, call)(builder, values)

        return call.return_type, emit

    return wrapper


def _lower_scalar_extremum(comparison: Any, *value_types: Any) -> Any:
    """Lower Python's ``min`` or ``max``: a value that wins ``comparison`` replaces the result."""
    common = _TYPING.unify_types(*value_types)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        compare = context.get_function(comparison, signature(types.boolean, common, common))
        pairs = zip(values, value_types, strict=True)
        return reduce(
            lambda best, value: builder.select(compare(builder, (value, best)), value, best),
            (context.cast(builder, *pair, common) for pair in pairs),
        )

    return common, emit


def _lower_int(value_type: Any) -> Any:
    result = value_type if isinstance(value_type, types.Integer) else types.intp
    return result, lambda context, builder, value: context.cast(builder, value, value_type, result)


# Numba writes these in Python, and compiles them to machine code for each combination of types.
SCALAR_BUILTINS: dict[str, Any] = {
    "min": _wrap_builtin(_min, min, partial(_lower_scalar_extremum, operator.lt)),
    "max": _wrap_builtin(_max, max, partial(_lower_scalar_extremum, operator.gt)),
    "int": _wrap_builtin(_int, int, _lower_int),
}
