"""``tapwise compile``."""

from typing import Literal

import numpy as np

import tapwise as tw
from tapwise.cli import terminal
from tapwise.errors import TapwiseError
from tapwise.io.algorithm_text import parse_algorithm
from tapwise.jit import install_kernels

_DEFAULT_ALGORITHMS = "nlms", "cim_pnmcc", "rls", "sparse_bayes"
_TAP_COUNTS = 16, 256  # short and long filters use different vector widths
_SAMPLE_RATE = 16_000


def compile(
    *algorithms: str,
    dtype: Literal["float32", "float64", "complex64", "complex128"] | None = None,
    taps: int | None = None,
) -> None:
    """Compile ahead of time, so that the first run is fast: in a container image, for example.

    Parameters
    ----------
    algorithms
        Filters to compile, such as nlms or rls:forgetting=0.99. By default the most common ones,
        and identify, cancel and echo.
    dtype
        The filters' sample type. By default float64, or complex128 if an algorithm needs it.
    taps
        The filters' length. By default both a short and a long filter.
    """
    texts = algorithms or _DEFAULT_ALGORITHMS
    filters = [
        (text, tw.Filter(parse_algorithm(text), tap_count, dtype=dtype))
        for text in texts
        for tap_count in (_TAP_COUNTS if taps is None else (taps,))
    ]
    for text, f in filters:
        terminal.print_note(f"compiling {text}: {f.taps} taps, {f.dtype}")
        for signal in 0.0, np.zeros(2), np.zeros(1024):  # each kind of call has its own kernel
            f.process(signal, signal)
    if not algorithms:
        terminal.print_note("compiling identify, cancel and echo")
        _run_tasks()
    kernel_count, directory = install_kernels()
    if directory is None:
        raise TapwiseError("no cache directory is writable; set NUMBA_CACHE_DIR to one that is")
    terminal.print_line(f"{kernel_count} kernels are in {directory}")


def _run_tasks() -> None:
    """Run each recording task on one second of noise through a short path."""
    x, noise = 0.1 * np.random.default_rng(0).standard_normal((2, _SAMPLE_RATE))
    d = 0.5 * np.roll(x, 20) + 0.01 * noise
    tw.identify(x, d)
    tw.cancel(x, d)
    tw.cancel_echo(x, d, sample_rate=_SAMPLE_RATE)
