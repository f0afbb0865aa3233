"""Copies a function and its callees, with placeholders bound, for Numba to compile.

Each copy is named after a digest of all the bytecode and constants that it reaches, so that a cache
lookup by name never finds stale code.
"""

import builtins
import dis
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import types

from tapwise.jit.arithmetic import SCALAR_BUILTINS
from tapwise.jit.pipeline import HelperCompiler, KernelCompiler
from tapwise.jit.values import LOWERED_FUNCTIONS

_LIBRARIES = {"math", "numba", "numpy", "scipy"}  # Numba implements these itself
_PLACEHOLDER = object()
_helpers: dict[str, Any] = {}  # by digest, so that kernels share what is already compiled


def placeholder() -> Any:
    """Return the value of a module-level name that is bound separately for each compilation."""
    return _PLACEHOLDER


@dataclass
class Linker:
    bindings: Mapping[str, object]
    options: Mapping[str, object]
    is_cacheable: bool = True  # false for users' code, which may read state that the digest omits

    def link(self, function: Callable[..., Any], salt: str = "") -> FunctionType:
        """Return a copy of ``function`` that calls compiled helpers; ``salt`` enters its digest."""
        self.is_cacheable &= _get_package(function) == "tapwise"
        code = function.__code__
        names = [name for block in _iter_code_objects(code) for name in block.co_names]
        scope = {"__name__": function.__module__, "__builtins__": builtins}
        namespace = function.__globals__
        if _get_package(function) == "tapwise":
            namespace = SCALAR_BUILTINS | namespace
        for name in sorted(namespace.keys() & _find_global_names(code)):
            value = namespace[name]
            if isinstance(value, LazyImportType):
                value = value.resolve()
            scope[name] = self._resolve(self.bindings[name] if value is _PLACEHOLDER else value)
        closure_values = [self._resolve(cell.cell_contents) for cell in function.__closure__ or ()]

        digest_inputs = [
            salt,
            self.options,
            function.__defaults__,
            *map(_describe_code, _iter_code_objects(code)),
        ]
        digest_inputs += [
            _describe_value(value, names) for value in (*scope.values(), *closure_values)
        ]
        digest = hashlib.sha256(repr(digest_inputs).encode()).hexdigest()[:20]
        cells = tuple(map(CellType, closure_values))
        copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
        copy.__qualname__ = f"{function.__name__.strip('<>')}_{digest}"
        return copy

    def _resolve(self, value: object) -> Any:
        """Return the dispatcher of a helper function, or any other ``value`` unchanged."""
        if (
            not isinstance(value, FunctionType)
            or value in LOWERED_FUNCTIONS
            or _get_package(value) in _LIBRARIES
        ):
            return value
        copy = self.link(value)
        if copy.__qualname__ not in _helpers:
            helper_options = {
                "forceinline": True,
                "no_cpython_wrapper": True,
                "no_cfunc_wrapper": True,
            }
            # A user's function needs machine code of its own for print().
            pipeline = HelperCompiler if _get_package(value) == "tapwise" else KernelCompiler
            options = {**self.options, **helper_options, "pipeline_class": pipeline}
            _helpers[copy.__qualname__] = numba.njit(**options)(copy)
        return _helpers[copy.__qualname__]


def clear_failures(dispatcher: Any) -> None:
    """Make ``dispatcher`` and all helpers retry the signatures that failed to compile."""
    for item in (dispatcher, *_helpers.values()):
        item._compiler._failed_cache.clear()


def _get_package(function: Callable[..., Any]) -> str:
    return (function.__module__ or "").partition(".")[0]


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _find_global_names(code: CodeType) -> set[str]:
    instructions = (
        item for block in _iter_code_objects(code) for item in dis.get_instructions(block)
    )
    return {item.argval for item in instructions if item.opname == "LOAD_GLOBAL"}


def _describe_code(code: CodeType) -> object:
    constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
    return code.co_code, code.co_argcount, code.co_names, constants


def _describe_value(value: Any, names: list[str]) -> object:
    """Return what the compiler reads from ``value``, in a form that is stable across processes."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, types.Type):
        return describe_type(value)
    if isinstance(value, ModuleType):
        attributes = (vars(value).get(name) for name in names)
        return value.__name__, [_describe_value(item, []) for item in attributes]
    if callable(value) and hasattr(value, "__qualname__"):
        if hasattr(value, "py_func") and value.__qualname__ not in _helpers:
            return id(value)  # a user's own Numba function
        defaults = getattr(value, "_field_defaults", {}).values()
        fields = getattr(value, "_fields", None), [_describe_value(item, []) for item in defaults]
        return value.__qualname__, fields
    return value


def describe_type(value_type: Any) -> object:
    """Return the name of a Numba type, with the field names of the named tuples in it."""
    if isinstance(value_type, types.BaseTuple):
        return value_type.name, getattr(value_type, "fields", ()), [*map(describe_type, value_type)]
    return value_type.name
