"""Generates, from a set of parts, the plain functions that a compiled loop calls.

Each function takes ``(settings, states, inputs)`` and then its operands, such as one weight. It
passes to every method only the inputs that the method requests.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

from tapwise.ops import Array
from tapwise.parts.protocols import (
    ROLES,
    Part,
    count_tap_state_rows,
    get_requested_inputs,
    iter_followers,
)

type PartFunction = Callable[..., Any]

# By annotation; every other field is converted to float.
_INTEGRAL_TYPES = {int: int, "int": int, bool: bool, "bool": bool}


class PartBindings(TypedDict):
    """The generated functions, and zero-valued records that give the loop the arguments' types."""

    SETTINGS: tuple[Any, ...]
    STATES: tuple[Any, ...]
    advance_gain: PartFunction
    fill: PartFunction
    gain: PartFunction
    advance_step: PartFunction
    score: PartFunction
    fill_scores: PartFunction
    rate: PartFunction
    norm: PartFunction
    advance_penalties: PartFunction
    fill_pulls: PartFunction
    penalize: PartFunction


class PartSignature(NamedTuple):
    """The properties of a part or a follower that determine the generated code.

    Field values are not among them, except those named in the part's ``constants``.
    """

    role: str
    part_class: type
    # Each name with a type, None, a constant's source text, or the index of a follower.
    fields: tuple[tuple[str, Any], ...]
    state_size: int
    error_count: int
    tap_state_rows: int


@dataclass(frozen=True)
class ComposedParts:
    """The field values and initial states of some parts, with their generated functions."""

    settings: tuple[Any, ...]
    states: tuple[Any, ...]
    signatures: tuple[PartSignature, ...]
    root_indices: tuple[int, ...]  # of the parts that are not followers

    @property
    def bindings(self) -> PartBindings:
        return _generate_bindings(self.signatures, self.root_indices)

    @property
    def error_count(self) -> int:
        """The length of the error history that the parts need."""
        return max(signature.error_count for signature in self.signatures)

    @property
    def tap_state_rows(self) -> int:
        """The number of state values per tap, over all parts."""
        return sum(signature.tap_state_rows for signature in self.signatures)


def compose_parts(*parts_by_role: tuple[str, Part]) -> ComposedParts:
    """Flatten ``(role, part)`` pairs into records. Each follower precedes the part that has it."""
    signatures: list[PartSignature] = []
    settings, states = [], []

    def register_part(role: str, part: Part) -> int:
        followers = {name: register_part(role, follower) for name, follower in iter_followers(part)}
        values = dict(_iter_field_values(part))
        constants = {name: repr(values[name]) for name in getattr(part, "constants", ())}
        values |= dict.fromkeys(constants)
        state = tuple(map(float, part.start())) if hasattr(part, "start") else ()
        types = {name: None if value is None else type(value) for name, value in values.items()}
        field_types = tuple((types | constants | followers).items())
        sizes = len(state), int(getattr(part, "error_count", 0)), count_tap_state_rows(part, role)
        signatures.append(PartSignature(role, type(part), field_types, *sizes))
        settings.append(tuple(values.values()))
        states.append(state)
        return len(signatures) - 1

    root_indices = tuple(register_part(role, part) for role, part in parts_by_role)
    return ComposedParts(tuple(settings), tuple(states), tuple(signatures), root_indices)


def _iter_field_values(part: Part) -> Iterator[tuple[str, Any]]:
    """Yield each field's name and its value as a Python number, or None for a follower."""
    for field in fields(part):
        value = getattr(part, field.name)
        if value is None or is_dataclass(value):
            yield field.name, None
        else:
            is_integral = isinstance(value, Integral)
            convert = _INTEGRAL_TYPES.get(field.type, float) if is_integral else float
            yield field.name, convert(value)


def _transfer_pulls(pulls: Array, totals: Array) -> None:
    """Add one penalty's ``pulls`` to ``totals``, and zero them for the next penalty."""
    for tap in range(len(pulls)):
        totals[tap] += pulls[tap]
        pulls[tap] = 0


@cache
def _create_record_type(name: str, field_names: tuple[str, ...]) -> Any:
    return namedtuple(name, field_names or ("unused",))  # Numba has no empty named tuple


@cache
def _generate_bindings(
    signatures: tuple[PartSignature, ...], root_indices: tuple[int, ...]
) -> PartBindings:
    """Write the source of each function in `PartBindings`, and execute it."""
    scope: dict[str, Any] = {"__name__": __name__, "transfer_pulls": _transfer_pulls}

    def format_self(index: int) -> str:
        _, part_class, part_fields, *_ = signatures[index]
        scope[f"part{index}"] = _create_record_type(part_class.__name__, tuple(dict(part_fields)))
        values = [format_field(index, *item) for item in enumerate(dict(part_fields).values())]
        return f"part{index}({', '.join(values or ['None'])})"

    def format_field(index: int, field_index: int, field_type: Any) -> str:
        if isinstance(field_type, int):
            return format_call(field_type, "value")
        return field_type if isinstance(field_type, str) else f"settings[{index}][{field_index}]"

    def format_call(index: int, method: str, *operands: str) -> str:
        role, part_class, _, _, error_count, row_count = signatures[index]
        sources = {
            name: f"inputs[{group_index}].{name}"
            for group_index, group in enumerate(ROLES[role].input_groups)
            for name in group._fields
        }
        sources["state"] = f"states[{index}]"
        sources["errors"] += f"[:{error_count}]"
        row = sum(signature.tap_state_rows for signature in signatures[:index])
        sources["tap_state"] += f"[{row}:{row + row_count}]" if row_count > 1 else f"[{row}]"
        scope[f"{method}{index}"] = getattr(part_class, method)
        instance: Any = object.__new__(part_class)
        is_static = isinstance(inspect.getattr_static(part_class, method), staticmethod)
        arguments = [] if is_static else [format_self(index)]
        arguments += [*operands, *map(sources.__getitem__, get_requested_inputs(instance, method))]
        return f"{method}{index}({', '.join(arguments)})"

    def format_calls(role: str, method: str, *operands: str) -> list[str]:
        """Call ``method`` of each part of ``role``. A part's ``fill`` replaces its other method."""
        return [
            format_call(index, method, *operands)
            for index in root_indices
            if signatures[index].role == role
            and hasattr(signatures[index].part_class, method)
            and (
                method == "fill"
                or role == "step"
                or not hasattr(signatures[index].part_class, "fill")
            )
        ]

    def format_advance(*roles: str) -> str:
        # The assignments are sequential, so that a part reads its followers' new states.
        statements = []
        for index, signature in enumerate(signatures):
            if signature.role in roles and signature.state_size:
                items = [f"states[{other}]" for other in range(len(signatures))]
                items[index] = format_call(index, "advance", items[index])
                statements.append(f"states = ({', '.join(items)},)")
        return "; ".join([*statements, "return states"])

    def format_return(terms: list[str], default: str) -> str:
        return f"return {' + '.join(terms) or default}"

    def define_function(name: str, body: str, *operands: str) -> PartFunction:
        exec(f"def {name}({', '.join(['settings, states, inputs', *operands])}): {body}", scope)
        return scope[name]

    fill = format_calls("gain", "fill", "gains")
    gain = format_calls("gain", "gain", "weight")
    score = format_calls("loss", "score", "inputs[1].error")
    fill_scores = format_calls("loss", "fill", "scores")
    fill_pulls = [
        f"{call}; transfer_pulls(pulls, totals)"
        for call in format_calls("penalty", "fill", "pulls")
    ]
    penalized = " - ".join(["updated", *format_calls("penalty", "pull", "weight")])
    return PartBindings(
        SETTINGS=tuple(
            tuple(kind() if isinstance(kind, type) else None for _, kind in signature.fields)
            for signature in signatures
        ),
        STATES=tuple((0.0,) * signature.state_size for signature in signatures),
        advance_gain=define_function("advance_gain", format_advance("gain")),
        fill=define_function("fill", format_return(fill, "None"), "gains"),
        gain=define_function("gain", format_return(gain, "filled"), "weight", "filled"),
        advance_step=define_function("advance_step", format_advance("loss", "step")),
        score=define_function("score", format_return(score, "inputs[1].error")),
        fill_scores=define_function("fill_scores", format_return(fill_scores, "None"), "scores"),
        rate=define_function("rate", format_return(format_calls("step", "rate"), "None")),
        norm=define_function("norm", format_return(format_calls("step", "norm"), "1.0")),
        advance_penalties=define_function("advance_penalties", format_advance("penalty")),
        fill_pulls=define_function(
            "fill_pulls", "; ".join([*fill_pulls, "pass"]), "pulls", "totals"
        ),
        penalize=define_function("penalize", f"return {penalized}", "weight", "updated"),
    )
