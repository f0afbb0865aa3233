"""The methods that each role requires of a part, and the inputs that they may request by name.

Any part may keep state: ``start()`` returns a tuple of floats, ``advance(state, ...)`` returns the
next one before each update, and the part's other methods may then request ``state``. A field may
hold a *follower* in place of a number: a part whose ``value(...)`` computes it at each sample.
"""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, NamedTuple

from tapwise.errors import ParameterError
from tapwise.ops import Value
from tapwise.validation import require_integer, require_non_negative, require_positive, suggest_name

type Part = Any
type State = tuple[Value, ...]
type Setting = Any
"""A number, or a follower that computes one."""

MAX_ERROR_COUNT = 4096
MAX_TAP_STATE_ROWS = 64


class WeightStatistics(NamedTuple):
    """Statistics of the weights before the update."""

    taps: Value  # summed over all channels
    count: Value  # number of samples before this one
    peak: Value  # infinity norm
    norm1: Value
    norm2: Value


class TapArrays(NamedTuple):
    """Arrays over all taps, in order of increasing lag, with the channels interleaved."""

    weights: Value
    regressor: Value
    channels: int
    errors: Value = None  # the part's last ``error_count`` a priori errors, this one first
    tap_state: Value = None  # the part's own writable value per tap, or ``tap_state_rows`` of them


class SampleStatistics(NamedTuple):
    """The a priori error and the regressor's statistics at the current sample."""

    error: Value
    target: Value
    energy: Value  # of the regressor, weighted by the gains
    power: Value  # energy divided by the sum of the gains
    overlap: Value  # inner product of the regressor with the previous regressor
    innovation: Value = 0.0  # |x(n) - x(n - 1)|², averaged over the channels
    newest_power: Value = 0.0  # |x(n)|², averaged over the channels


class UpdateStatistics(NamedTuple):
    """The results of the loss and the step rule at the current sample."""

    score: Value
    step: Value  # the step rule's rate, before normalisation
    progress: Value  # effective normalised step: the error falls by progress * score


class Role(NamedTuple):
    methods: tuple[str, ...]  # the first is required, unless the part has ``fill``
    input_groups: tuple[Any, ...]


ROLES = frozendict(
    gain=Role(("gain", "fill"), (WeightStatistics, TapArrays)),
    loss=Role(("score", "fill"), (WeightStatistics, SampleStatistics, TapArrays)),
    step=Role(("rate", "norm"), (WeightStatistics, SampleStatistics, TapArrays)),
    penalty=Role(
        ("pull", "fill"), (WeightStatistics, SampleStatistics, UpdateStatistics, TapArrays)
    ),
)
# The first argument of these methods is positional, so it may have any name.
_METHODS_WITH_OPERAND = frozenset({"score", "gain", "fill", "pull", "advance"})


def get_requested_inputs(part: Part, method: str) -> list[str]:
    """Return the names of the inputs that ``method`` requests in its signature."""
    # Annotations stay unevaluated: they may name types that are imported only for type checkers.
    signature = inspect.signature(getattr(part, method), annotation_format=Format.FORWARDREF)
    names = list(signature.parameters)
    return names[1:] if method in _METHODS_WITH_OPERAND else names


def iter_followers(part: Part) -> Iterator[tuple[str, Part]]:
    """Yield the name and the value of each field of ``part`` that holds a follower."""
    for field in fields(part):
        if is_dataclass(value := getattr(part, field.name)):
            yield field.name, value


def collect_requested_inputs(part: Part, methods: tuple[str, ...]) -> set[str]:
    """Return the inputs requested by ``methods`` and ``advance`` of ``part`` and its followers."""
    defined = [method for method in (*methods, "advance") if hasattr(part, method)]
    requested = {name for method in defined for name in get_requested_inputs(part, method)}
    return requested.union(
        *(collect_requested_inputs(follower, ("value",)) for _, follower in iter_followers(part))
    )


def count_tap_state_rows(part: Part, role: str) -> int:
    """Count the per-tap state values that ``part`` itself keeps, without its followers."""
    names = (*ROLES[role].methods, "value", "advance")
    methods = [name for name in names if callable(getattr(part, name, None))]
    is_requested = any("tap_state" in get_requested_inputs(part, method) for method in methods)
    return getattr(part, "tap_state_rows", 1) if is_requested else 0


def resolve_setting(part: Part, name: str, default: Part, *, zero: bool = False) -> None:
    """Set field ``name`` to ``default`` if it is None; else require it positive (or ``zero``)."""
    value = getattr(part, name)
    if value is None:
        object.__setattr__(part, name, default)
    elif not is_dataclass(value):
        (require_non_negative if zero else require_positive)(**{name: value})


def validate_part(part: Part, role: str, methods: tuple[str, ...] = ()) -> None:
    """Raise `ParameterError`, naming ``part``, unless it implements ``role``."""
    methods = methods or ROLES[role].methods
    if isinstance(part, type):
        raise ParameterError(f"{part.__name__} is a class; give {part.__name__}(...) as the {role}")
    name = type(part).__name__
    if not is_dataclass(part):
        raise ParameterError(f"the {role} must be a dataclass instance, and {part!r} is not")
    required = methods[0]
    if not hasattr(part, required) and not ("fill" in methods and hasattr(part, "fill")):
        raise ParameterError(f"{name} cannot be the {role}: it needs a {required}() method")
    if hasattr(part, "start") != hasattr(part, "advance"):
        raise ParameterError(f"{name} needs both start() and advance(state) to keep a state")

    available = [field for group in ROLES[role].input_groups for field in group._fields]
    available += ["state"] * hasattr(part, "start")
    requested_inputs = set()
    for method in (method for method in (*methods, "advance") if hasattr(part, method)):
        for requested in get_requested_inputs(part, method):
            requested_inputs.add(requested)
            if requested not in available:
                raise ParameterError(
                    f"{name}.{method} requests {requested!r}, which is not an input of a {role}; "
                    + suggest_name(requested, available)
                )
    if "errors" in requested_inputs or (role == "loss" and hasattr(part, "fill")):
        if (error_count := getattr(part, "error_count", None)) is None:
            raise ParameterError(f"{name} uses past errors; give it an attribute error_count")
        require_integer(1, MAX_ERROR_COUNT, error_count=error_count)
    require_integer(1, MAX_TAP_STATE_ROWS, tap_state_rows=getattr(part, "tap_state_rows", 1))
    for field in fields(part):
        value = getattr(part, field.name)
        if is_dataclass(value):
            validate_part(value, role, ("value",))
        elif not isinstance(value, Real | None):
            raise ParameterError(f"{name}.{field.name} must be a real number, not {value!r}")
