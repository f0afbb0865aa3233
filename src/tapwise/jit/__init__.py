"""The only package that imports Numba.

`kernel` decorates a function that Python calls. It is compiled on first use, together with every
plain function that it calls by name, and cached on disk under a digest of that code. A module-level
`placeholder` stands for a function or constant that is bound at compile time. `tapwise.jit.vectors`
has explicit SIMD, which the operators and `tapwise.ops` support.
"""

from tapwise.jit import arithmetic as arithmetic  # registers `tapwise.ops` with the compiler
from tapwise.jit.compiler import CompileError, Kernel, call_at, install_kernels, kernel
from tapwise.jit.linker import placeholder

__all__ = ["CompileError", "Kernel", "call_at", "install_kernels", "kernel", "placeholder"]
