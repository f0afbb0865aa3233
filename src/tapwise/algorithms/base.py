"""The base class of algorithm descriptions."""

import copy
from typing import Self

from tapwise.errors import ParameterError

type Term = tuple[int, bool]
"""``(order, conjugated)``: the channel ``x |x|^(order - 1)``, or its conjugate."""

LINEAR: tuple[Term, ...] = ((1, False),)


class Algorithm:
    """An adaptive algorithm and its settings, with no state.

    Subclass it for an algorithm that is not made of parts; it then runs as plain Python. Define
    ``update``, and optionally ``start`` and ``output``. Each receives the inputs that its
    parameters name: ``weights``, ``regressor`` and ``count`` (the sample index), and in ``update``
    also ``output``, ``target`` and ``error``. ``update`` changes ``weights`` in place or returns
    new ones. Each filter runs its own copy of the object, so attributes may hold state.
    """

    def freeze(self) -> Self:
        """Return an equal algorithm that later changes to this one do not affect."""
        return copy.deepcopy(self) if self.is_mutable else self

    @property
    def is_mutable(self) -> bool:
        """Whether this is, or wraps, a user's class."""
        if not type(self).__module__.startswith("tapwise."):
            return True
        return any(item.is_mutable for item in vars(self).values() if isinstance(item, Algorithm))

    @property
    def basis(self) -> tuple[Term, ...]:
        """The terms that expand each input; the weights have one row per term and input."""
        return LINEAR

    @property
    def needs_complex(self) -> bool:
        return any(conjugated for _, conjugated in self.basis)

    @property
    def depth(self) -> int:
        """The nesting depth of wrapped algorithms; 1 for a plain one."""
        return 1


def require_algorithm(value: object) -> None:
    """Raise `ParameterError` unless ``value`` is an `Algorithm` instance."""
    if not isinstance(value, Algorithm):
        if hasattr(value, "update") and not isinstance(value, type | dict | set):
            name = type(value).__name__
            raise ParameterError(f"{name} must be a subclass of tw.Algorithm to run as one")
        if isinstance(value, type):
            raise ParameterError(f"{value.__name__} is a class; pass {value.__name__}(...)")
        if callable(value):
            name = getattr(value, "__name__", "recipe")
            raise ParameterError(f"{name} makes an algorithm; call it, as in tw.{name}(...)")
        raise ParameterError(f"expected an algorithm such as tw.nlms(), not {value!r}")
