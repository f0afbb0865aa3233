"""Numba compiler pipelines that do each step once: one LLVM optimisation for each kernel.

Numba would optimise every helper three times and generate machine code for it, then inline it and
repeat that in the kernel. It would also pass each tuple of arrays as dozens of scalars, and keep
most variables in stack slots that LLVM must remove again.
"""

import copy
import operator
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property, reduce, wraps
from importlib import import_module
from types import CodeType, SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core import config, ir, typed_passes, types, untyped_passes
from numba.core.analysis import compute_cfg_from_blocks, compute_use_defs
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.imputils import builtin_registry, user_function
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from tapwise.jit import primitives
from tapwise.jit.values import VectorType

# These passes serve language features that tapwise's own kernels do not use.
_UNUSED_PASSES = frozenset({
    untyped_passes.IRProcessing, untyped_passes.WithLifting, untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls, untyped_passes.LiteralUnroll,
    untyped_passes.InlineClosureLikes, untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.LiteralPropagationSubPipelinePass,
})  # fmt: skip
# These fuse array expressions and release arrays, which only allocating kernels need.
_ALLOCATION_PASSES = frozenset({typed_passes.NopythonRewrites, typed_passes.IRLegalization})
_CORE_MODULES = (
    "cpython.builtins", "cpython.iterators", "cpython.numbers", "cpython.rangeobj",
    "cpython.slicing", "cpython.tupleobj", "core.optional", "np.arrayobj",
)  # fmt: skip


class _KernelLibrary(JITCodeLibrary):
    """Links each reachable helper once, inlines them, and runs LLVM's pipeline once."""

    unrolls_loops = False  # explicitly vectorised loops gain nothing, and compile half as fast
    _linking_libraries: list[Any]

    def add_llvm_module(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._link_dependencies(self._final_module)
        self._linking_libraries = []
        super().finalize()

    def _link_dependencies(self, module: Any) -> None:
        # Callers come before callees, since the linker drops definitions that nothing uses yet.
        for library in reversed(list(self._iter_dependencies(set()))):
            is_helper = isinstance(library, _HelperLibrary)
            source = library.own_module if is_helper else library._get_module_for_linking()
            module.link_in(source, preserve=True)

    def _iter_dependencies(self, visited: set[Any]) -> Iterator[Any]:
        """Yield the libraries that this one reaches and ``visited`` lacks, callees first."""
        for library in self._linking_libraries:
            if library not in visited:
                visited.add(library)
                if isinstance(library, _HelperLibrary):
                    yield from library._iter_dependencies(visited)
                yield library

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(int(config.OPT))
        options.loop_vectorization = True
        options.loop_unrolling = self.unrolls_loops
        builder = binding.create_pass_builder(self._codegen._tm, options)
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)
        builder.getModulePassManager().run(self._final_module, builder)


class _UnrollingLibrary(_KernelLibrary):
    unrolls_loops = True


class _HelperLibrary(_KernelLibrary):
    """The LLVM IR of one helper, with no optimisation and no machine code."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def add_ir_module(self, module: Any) -> None:
        # LLVM would turn ``x * (1 / constant)`` into a division, which takes four times as long.
        for block in (block for function in module.functions for block in function.blocks):
            for instruction in block.instructions:
                if instruction.opname == "fdiv":
                    instruction.flags.clear()
        self.add_llvm_module(binding.parse_assembly(str(module)))

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @cached_property
    def own_module(self) -> Any:
        """This helper without its callees, in a form that may be linked more than once."""
        return super()._get_module_for_linking()

    def _get_module_for_linking(self) -> Any:
        """Return this helper with its callees, for a library that Numba itself links."""
        module = self._final_module.clone()
        self._link_dependencies(module)
        for function in module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


class _RegisterLowering(Lower):
    """Uses `primitives`, and keeps single-assignment variables in registers across blocks."""

    def init(self) -> None:
        def is_counted(name: str) -> bool:
            model = self.context.data_model_manager[self.typeof(name)]
            return self.context.enable_nrt and model.contains_nrt_meminfo()

        for block in self.blocks.values():
            block.body = [
                statement
                for statement in block.body
                if not isinstance(statement, ir.Del) or is_counted(statement.value)
            ]
        super().init()
        assignments = [
            (statement.target.name, label)
            for label, block in self.blocks.items()
            for statement in block.find_insts(ir.Assign)
        ]
        counts = Counter(name for name, _ in assignments)
        definitions = {
            name: label for name, label in assignments if counts[name] == 1 and not is_counted(name)
        }
        dominators = compute_cfg_from_blocks(self.blocks).dominators()
        for label, names in compute_use_defs(self.blocks).usemap.items():
            for name in names & definitions.keys():
                # Blocks are lowered in the order of their labels.
                if definitions[name] >= label or definitions[name] not in dominators.get(label, ()):
                    del definitions[name]
        self._singly_assigned_vars |= definitions.keys()

    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        """Lower arithmetic with a memoised signature; Numba would resolve it up to four times."""
        call, operands = self.fndesc.calltypes[expression], (expression.lhs, expression.rhs)
        if not all(isinstance(item, types.Number | VectorType) for item in call.args):
            return super().lower_binop(result_type, expression, operation)
        values = [self._cast_var(*pair) for pair in zip(operands, call.args, strict=True)]
        function_type = self.context.typing_context.resolve_value_type(operation)
        exponent = getattr(self.typeof(expression.rhs.name), "literal_value", None)
        is_real = call.args[0] == call.return_type in types.real_domain
        if operation is operator.pow and is_real and exponent in (2, 3, 4):
            value = reduce(self.builder.fmul, values[:1] * exponent)  # Numba would compile a loop
        else:
            call = _get_memoizing_typing().resolve_function_type(function_type, call.args, {})
            value = self.context.get_function(function_type, call)(self.builder, values)
        return self.context.cast(self.builder, value, call.return_type, result_type)

    def lower_getitem(self, result_type: Any, *operands: Any) -> Any:
        _, array, index, call = operands
        array_type, index_type = self.typeof(array.name), call.args[1]
        if not primitives.is_flat_array(array_type) or index_type not in (
            types.intp,
            types.slice2_type,
        ):
            return super().lower_getitem(result_type, *operands)
        model = self.context.data_model_manager[array_type]
        values = self.loadvar(array.name), self._cast_var(index, index_type)
        if index_type == types.intp:
            pointer = primitives.emit_element_pointer(self.builder, model, *values)
            result = self.context.unpack_value(self.builder, array_type.dtype, pointer)
        else:
            result = primitives.emit_slice(self.builder, model, *values)
            self.incref(call.return_type, result)
        return self.context.cast(self.builder, result, call.return_type, result_type)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        # The short range does not test for a zero step, which only a user's code could pass.
        if expression.op in ("getiter", "iternext") and self.fndesc.modname.startswith("tapwise."):
            value_type, name = self.typeof(expression.value.name), expression.value.name
            if value_type == types.range_state64_type:
                iterator_type = self.context.get_value_type(result_type)
                return primitives.emit_range_iterator(
                    self.builder, iterator_type, self.loadvar(name)
                )
            if value_type == types.range_iter64_type and expression.op == "iternext":
                return primitives.emit_range_next(self.builder, self.loadvar(name))
        return super().lower_expr(result_type, expression)


def _with_aggregate_arguments(context: Any) -> Any:
    """Return a copy of the target ``context`` that passes each argument as one LLVM value."""

    def make_packer(argument_types: Any) -> Any:
        return SimpleNamespace(
            argument_types=tuple(map(context.get_value_type, argument_types)),
            as_arguments=lambda builder, values: values,
            from_arguments=lambda builder, values: values,
            assign_names=lambda values, names: None,
        )

    return context.subtarget(get_arg_packer=make_packer)


class _HelperLowering(_RegisterLowering):
    """Declares the function with aggregate arguments."""

    context: Any

    def setup_function(self, descriptor: Any) -> None:
        context, self.context = self.context, _with_aggregate_arguments(self.context)
        super().setup_function(descriptor)
        self.context = context

    def extract_function_arguments(self) -> None:
        self.fnargs = self.call_conv.get_arguments(self.function)


@register_pass(mutates_CFG=True, analysis_only=False)
class _KernelLoweringPass(typed_passes.BaseNativeLowering):
    _name = "tapwise_kernel_lowering"
    lowering_class = _RegisterLowering


@register_pass(mutates_CFG=True, analysis_only=False)
class _HelperLoweringPass(typed_passes.BaseNativeLowering):
    """Lowers a helper, and makes its callers pass aggregate arguments."""

    _name = "tapwise_helper_lowering"
    lowering_class = _HelperLowering

    def run_pass(self, state: Any) -> bool:
        super().run_pass(state)
        descriptor = state.cr.fndesc
        emit_call = user_function(descriptor, [state.library])

        @wraps(emit_call)
        def emit(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
            context = _with_aggregate_arguments(context)
            if isinstance(call.return_type, types.Optional) or hasattr(builder, "_in_try_block"):
                return emit_call(context, builder, call, arguments)
            callee = context.declare_function(builder.module, descriptor)
            return primitives.emit_call(context, builder, callee, call.return_type, arguments)

        state.targetctx.remove_user_function(state.cr.cfunc)
        state.targetctx._defns[state.cr.cfunc].append(emit, emit_call.signature)
        return True


@cache
def _load_core_lowerings() -> None:
    """Import Numba's scalar, tuple and array support. The rest, with SciPy, takes much longer."""
    target = cpu_target.target_context
    rtsys.initialize(target)
    for name in _CORE_MODULES:
        import_module(f"numba.{name}")
    target.install_registry(import_module("numba.cpython.mathimpl").registry)
    target.install_registry(builtin_registry)


@cache
def _get_memoizing_typing() -> Any:
    """Return Numba's typing context, with the signatures of primitive operations memoised."""
    typing = cpu_target.typing_context
    signatures: dict[Any, Any] = {}

    def resolve_function_type(function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not isinstance(function, types.Function):
            return typing.resolve_function_type(function, arguments, keywords)
        key = function, *arguments
        if (call := signatures.get(key)) is None:
            call = typing.resolve_function_type(function, arguments, keywords)
            # An overload written in Python is compiled for the caller's flags, so it is not kept.
            if call is not None and function.get_impl_key(call) == function.typing_key:
                signatures[key] = call
        return call

    memoizing = copy.copy(typing)
    memoizing.resolve_function_type = resolve_function_type
    return memoizing


class KernelCompiler(Compiler):
    """Compiler pipeline for a function that gets machine code of its own."""

    library_class: type = _KernelLibrary
    lowering_pass: type = _KernelLoweringPass

    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        library = self.library_class(target.codegen(), "tapwise")
        library.enable_object_caching()
        _load_core_lowerings()
        target = target.subtarget(refresh=lambda: None)
        # Registering the type of any new intrinsic would import all of Numba's implementations.
        cpu_target.target_context.load_additional_registries = lambda: None
        try:
            super().__init__(typing, target, library, *others)
        finally:
            vars(cpu_target.target_context).pop("load_additional_registries", None)
        self.state.typingctx = _get_memoizing_typing()

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        skipped: frozenset[type] = frozenset()
        function = self.state.func_id
        has_closures = any(isinstance(item, CodeType) for item in function.code.co_consts)
        if function.modname.startswith("tapwise.") and not has_closures:
            skipped = (
                _UNUSED_PASSES if self.state.flags.nrt else _UNUSED_PASSES | _ALLOCATION_PASSES
            )
        pipeline.passes = [
            (self.lowering_pass if step is typed_passes.NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in skipped
        ]
        pipeline.finalize()
        return [pipeline]


class UnrollingCompiler(KernelCompiler):
    """`KernelCompiler` for scalar loops, which LLVM unrolls before it vectorises them."""

    library_class = _UnrollingLibrary


class HelperCompiler(KernelCompiler):
    """Compiler pipeline for a function that is only inlined into other compiled functions."""

    library_class, lowering_pass = _HelperLibrary, _HelperLoweringPass
