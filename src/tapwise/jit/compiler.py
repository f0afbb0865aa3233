"""Compiles kernels, one signature at a time, and caches the machine code on disk."""

import gc
import hashlib
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba._dispatcher import compute_fingerprint
from numba.core import serialize, types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from tapwise.errors import ParameterError
from tapwise.jit import cache
from tapwise.jit.linker import Linker, clear_failures, describe_type
from tapwise.jit.pipeline import KernelCompiler, UnrollingCompiler
from tapwise.jit.values import register_lowering

# This package generates code, so its source is part of every kernel's digest.
_GENERATOR_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()
_TOOLCHAIN = _GENERATOR_DIGEST, numba.__version__, llvmlite.__version__, sys.version
_results: dict[str, Any] = {}  # by kernel name; machine code lives as long as its result


class CompileError(ParameterError):
    """Numba cannot compile a function."""


class Kernel[**Arguments, Result]:
    """A function that is compiled for its argument types, and that releases the GIL.

    With ``allocates=False`` it cannot create arrays, and slicing needs no reference counting. LLVM
    unrolls its loops only with ``unrolls``, with the binding ``UNROLL_LOOPS=True``, or if it
    includes a user's code.
    """

    def __init__(
        self,
        function: Callable[Arguments, Result],
        *,
        allocates: bool = True,
        unrolls: bool = False,
    ) -> None:
        self.function, self._unrolls = function, unrolls
        self._options = {
            # The other flags would hide NaN from our checks.
            "fastmath": {"contract": True, "reassoc": True},
            "error_model": "numpy",
            "_nrt": allocates,
        }
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.bind(*args)(*args, **kwargs)

    def bind(self, *examples: Any, **bindings: Hashable) -> Callable[Arguments, Result]:
        """Return the compiled function for the types of ``examples`` and the given placeholders.

        It does not check its arguments: pass only the types and layouts of ``examples``. A read-
        only example also admits writable arrays.
        """
        return self._get_compiled(examples, bindings, from_python=True)

    def address(self, *examples: Any, **bindings: Hashable) -> int:
        """Like `bind`, but return an address for `call_at`; no Python wrapper is compiled."""
        return self._get_compiled(examples, bindings, from_python=False)

    def _get_compiled(
        self, examples: tuple[Any, ...], bindings: dict[str, Any], from_python: bool
    ) -> Any:
        if numba.config.DISABLE_JIT:
            return Linker(bindings, self._options).link(self.function, "")
        key = (compute_fingerprint(examples), from_python, *bindings.items())
        if key in self._compiled:
            return self._compiled[key]
        with global_compiler_lock:
            linker = Linker(bindings, self._options)
            signature = tuple(map(numba.typeof, examples))
            unrolls = self._unrolls or bool(bindings.get("UNROLL_LOOPS"))
            target = cpu_target.target_context.codegen().magic_tuple(), int(numba.config.OPT)
            salt = _TOOLCHAIN, target, [*map(describe_type, signature)], from_python, unrolls
            function = linker.link(self.function, repr(salt))
            name = function.__qualname__
            if name not in _results:
                _results[name] = (linker.is_cacheable and _load_result(name)) or self._compile(
                    function, signature, from_python, linker.is_cacheable, unrolls
                )
            result = _results[name]
            compiled = result.entry_point
            if not from_python:
                compiled = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
            if linker.is_cacheable:  # a user's code is linked again, since a notebook may edit it
                self._compiled[key] = compiled
            return compiled

    def _compile(
        self, function: Any, signature: Any, from_python: bool, is_cacheable: bool, unrolls: bool
    ) -> Any:
        """Compile the linked ``function``, store it in the cache, and return Numba's result."""
        wrappers = {"no_cpython_wrapper": not from_python, "no_cfunc_wrapper": True}
        pipeline = UnrollingCompiler if unrolls or not is_cacheable else KernelCompiler
        options = {**self._options, **wrappers, "pipeline_class": pipeline}
        dispatcher: Any = numba.njit(nogil=True, **options)(function)
        try:
            with _suspend_garbage_collection():
                _compile_signature(dispatcher, signature)
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise CompileError(str(error)) from error
        result = dispatcher.overloads[signature]._replace(type_annotation=None)
        # Dynamic globals are addresses in this process.
        if is_cacheable and not result.library.has_dynamic_globals:
            payload = serialize.dumps(result._reduce())
            cache.write_entry(function.__qualname__, payload, cache.get_cache_directories())
        return result


def _compile_signature(dispatcher: Any, signature: Any) -> None:
    """Compile with Numba's core implementations, or with all of them if those do not suffice."""
    try:
        dispatcher.compile(signature)
    except NumbaError, NotImplementedError:
        cpu_target.target_context.refresh()
        clear_failures(dispatcher)
        dispatcher.compile(signature)


def _load_result(name: str) -> Any:
    """Return the cached compile result of the kernel ``name``, or None."""
    if (payload := cache.read_entry(name)) is None:
        return None
    try:
        fields = pickle.loads(payload)
    except AttributeError, ImportError:  # written by a version whose argument classes have moved
        return None
    # Numba's own loader first imports everything that it can compile, which is much slower.
    rtsys.initialize(cpu_target.target_context)
    return CompileResult._rebuild(cpu_target.target_context, *fields)


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector, which would rescan the compiler's many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # promote them to the oldest generation without a scan
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def install_kernels() -> tuple[int, Path | None]:
    """Copy every kernel used so far to the most widely readable cache directory that is writable.

    Return their count, and that directory or None.
    """
    directories = cache.get_cache_directories()[::-1]
    payloads = {name: payload for name in _results if (payload := cache.read_entry(name))}
    written = [cache.write_entry(name, payload, directories) for name, payload in payloads.items()]
    return len(written), written[0] if written and all(written) else None


def call_at(address: Any, *arguments: Any) -> None:
    """In compiled code, call the function at a `Kernel.address`, which must return None."""
    address(*arguments)


@register_lowering(call_at)
def _lower_call_at(_: Any, *argument_types: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any, *values: Any) -> Any:
        convention = context.call_conv
        callee = builder.inttoptr(
            address, convention.get_function_type(types.none, argument_types).as_pointer()
        )
        status, _ = convention.call_function(builder, callee, types.none, argument_types, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none, emit


def kernel[**Arguments, Result](function: Callable[Arguments, Result]) -> Kernel[Arguments, Result]:
    """Compile ``function`` when it is first called. Pass all its arguments, by position."""
    return Kernel(function, unrolls=True)
