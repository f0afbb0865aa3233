"""A faster loop for plain LMS and NLMS, which equals the gradient engine's.

It alternates between the outputs, so one's filter runs while another waits for its decision, and
it keeps real and imaginary parts in separate planes, so complex products need no shuffles.
"""

from typing import Any, NamedTuple

import numpy as np

from tapwise.algorithms import Gradient
from tapwise.jit import Kernel
from tapwise.jit.vectors import (
    cast,
    get_register_width,
    keep_first_lanes,
    load,
    reduce_sum,
    store,
    zero_like,
)
from tapwise.ops import Array, Value
from tapwise.parts.losses import Squared
from tapwise.parts.steps import Constant, Normalized
from tapwise.tasks.equalize.detector import Detector, detect_symbol

_WIDTH = get_register_width(np.float32)


class LmsStep(NamedTuple):
    """The step ``size / (eps + |u|²)``, or ``size`` if it is not normalised."""

    size: float
    is_normalized: bool
    eps: float


def get_lms_step(algorithm: Gradient) -> LmsStep | None:
    """Return the step of plain LMS or NLMS with fixed settings, and None for any other."""
    step: Any = algorithm.step
    if type(algorithm.loss) is not Squared or not algorithm.has_uniform_gain or algorithm.penalties:
        return None
    if type(step) is Constant:
        return LmsStep(float(step.size), False, 0.0)
    if type(step) is Normalized and isinstance(step.eps, int | float) and step.eps > 0:
        return LmsStep(float(step.size), True, float(step.eps))
    return None


def _run_butterfly(
    line: Array,
    start: int,
    stride: int,
    size: int,
    weights: Array,
    step: LmsStep,
    filtered: Array,
    detector: Detector,
) -> None:
    """Adapt every output on one planar delay ``line``, whose first regressor is at ``start``.

    ``weights`` holds a real and an imaginary plane for each output, each padded to whole vectors.
    ``filtered`` is scratch, for each output's next value.
    """
    output_count, plane = len(filtered), len(line) // 2
    length, last = len(weights) // (2 * output_count), (size - 1) // _WIDTH * _WIDTH
    zero = zero_like(load(line, 0, _WIDTH))
    # The pass before the first symbol updates nothing, and only computes the first outputs.
    for n in range(-1, detector.symbols.shape[1]):
        offset, rate = start - n * stride, step.size
        if step.is_normalized:
            energy = zero
            for tap in range(0, size, _WIDTH):
                real, imag = _load_planar(line, offset + tap, plane)
                energy += keep_first_lanes(real * real + imag * imag, size - tap)
            rate /= step.eps + reduce_sum(energy)
        for row in range(output_count):
            error = detect_symbol(detector, row, n, filtered[row])[0] if n >= 0 else 0j
            coefficient = cast(rate * error.real, zero), cast(rate * error.imag, zero)
            context = line, offset, stride, plane, weights, 2 * row * length, length
            sums = zero, zero
            for tap in range(0, last, _WIDTH):
                sums = _update_vector(sums, tap, coefficient, context)
            masked = (
                keep_first_lanes(coefficient[0], size - last),
                keep_first_lanes(coefficient[1], size - last),
            )
            sums = _update_vector(sums, last, masked, context)
            filtered[row] = complex(reduce_sum(sums[0]), reduce_sum(sums[1]))


def _load_planar(array: Array, index: int, plane: int) -> tuple[Value, Value]:
    return load(array, index, _WIDTH), load(array, index + plane, _WIDTH)


def _update_vector(sums: Any, tap: int, coefficient: Any, context: Any) -> tuple[Value, Value]:
    """Add ``coefficient * conj(u)`` to a vector of weights, and accumulate the next output."""
    line, offset, stride, plane, weights, first, length = context
    real, imag = _load_planar(weights, first + tap, length)
    input_real, input_imag = _load_planar(line, offset + tap, plane)
    real = real + coefficient[0] * input_real + coefficient[1] * input_imag
    imag = imag + coefficient[1] * input_real - coefficient[0] * input_imag
    store(weights, first + tap, real)
    store(weights, first + length + tap, imag)
    next_real, next_imag = _load_planar(line, offset - stride + tap, plane)
    return (
        sums[0] + (real * next_real - imag * next_imag),
        sums[1] + (real * next_imag + imag * next_real),
    )


run_butterfly = Kernel(_run_butterfly, allocates=False)
