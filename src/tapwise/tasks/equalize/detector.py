"""The equaliser's error and its phase-locked loop, which run inside a gradient engine's loop.

The engine calls `write_target` after it computes each output and before it reads the target, so
any loss, gain, step rule and penalty adapts on ``target - output``. Its arguments are passed as the
block's ``history``.
"""

from typing import NamedTuple

import numpy as np

from tapwise.engines.plan import SampleBlock, get_regressor_offset
from tapwise.jit import Kernel
from tapwise.jit.vectors import make_complex
from tapwise.ops import Array, Value, abs2, conj
from tapwise.tasks.equalize.constellation import Slicer, slice_symbol

DD, CMA, RDE, MMA = range(4)  # indices into `config.METHODS`
PHASOR, PHASOR_STEP, BIAS = range(3)  # indices into `Detector.state`

BIAS_STEP = 1e-3  # cancels a drifting DC offset, at 0.002 dB of misadjustment
INTEGRAL_GAIN_RATIO = 1 / 8  # to the squared proportional gain: a damping factor of 1.4


class Detector(NamedTuple):
    """The settings, state and output arrays of `detect_symbol`."""

    method: int
    slicer: Slicer
    radii: Array
    modulus: float  # E|a|⁴ / E|a|²
    axis_moduli: tuple[float, float]  # the same for the real and the imaginary part
    loop_gain: float  # the proportional gain of the phase-locked loop
    # The others have a row per output.
    known: Array  # the training symbols of this block
    state: Array
    symbols: Array  # receives the outputs, without the carrier
    decisions: Array


def write_target(block: SampleBlock, sample: int, _: Array) -> None:
    """Write the target that gives the detector's error, and the decision if it is fed back."""
    (detector, row, has_feedback), n = block.history, np.uintp(sample)
    error, feedback = detect_symbol(detector, row, sample, block.output[n])
    block.target[n] = block.output[n] + error
    if has_feedback:
        block.delay_line[get_regressor_offset(block, sample + 1)] = feedback


def detect_symbol(
    detector: Detector, row: int, sample: int, filtered: Value
) -> tuple[Value, Value]:
    """Decide one symbol and advance the PLL. Return the error, and the decision on its carrier."""
    index, state = (np.uintp(row), np.uintp(sample)), detector.state[np.uintp(row)]
    phasor, output = state[PHASOR], filtered + state[BIAS]
    symbol = output * conj(phasor)
    is_known = sample < detector.known.shape[1]
    decision = detector.known[index] if is_known else slice_symbol(detector.slicer, symbol)
    if is_known or detector.method == DD:
        error = decision * phasor - output
    elif detector.method == CMA:
        error = _scale(output, detector.modulus - abs2(output))
    elif detector.method == RDE:
        error = _scale(output, _find_squared_radius(detector.radii, output) - abs2(output))
    else:
        real = symbol.real * (detector.axis_moduli[0] - symbol.real * symbol.real)
        imag = symbol.imag * (detector.axis_moduli[1] - symbol.imag * symbol.imag)
        error = make_complex(real, imag) * phasor
    detector.symbols[index], detector.decisions[index] = symbol, decision

    state[BIAS] += _scale(error, BIAS_STEP)
    if detector.loop_gain:
        correction = detector.loop_gain * _compute_phase_error(symbol, decision)
        state[PHASOR] = phasor * state[PHASOR_STEP] * _compute_phasor(correction)
        state[PHASOR_STEP] *= _compute_phasor(INTEGRAL_GAIN_RATIO * detector.loop_gain * correction)
    return error, decision * phasor


def _scale(value: Value, factor: float) -> Value:
    return make_complex(value.real * factor, value.imag * factor)


def _compute_phase_error(symbol: Value, decision: Value) -> Value:
    """Compute ``Im(symbol conj(decision))``, limited so that an impulse causes no cycle slip."""
    return max(min(symbol.imag * decision.real - symbol.real * decision.imag, 0.75), -0.75)


def _compute_phasor(angle: float) -> Value:
    """Compute ``exp(j angle)`` to second order."""
    return make_complex(1 - 0.5 * angle * angle, angle)


def _find_squared_radius(radii: Array, output: Value) -> float:
    """Return the square of the ring radius that is nearest to ``|output|``."""
    power, index = 4 * abs2(output), 0
    for ring in range(1, len(radii)):
        threshold = radii[ring - 1] + radii[ring]
        index += power > threshold * threshold
    return radii[index] * radii[index]


def _smooth_phase(symbols: Array, decisions: Array, loop_gain: float) -> None:
    """Rotate each symbol to the mean of the PLL's phase and that of the same loop run backwards.

    Neither estimate uses the symbol itself, so their errors are independent and the mean halves
    the variance.
    """
    lead = 0.0  # of the backward estimate over the PLL's phase
    for index in range(len(symbols) - 1, -1, -1):
        n = np.uintp(index)
        correction = loop_gain * _compute_phase_error(symbols[n], decisions[n])
        lead += correction
        symbols[n] *= _compute_phasor(-0.5 * lead)
        lead = lead * (1 - loop_gain * abs2(decisions[n])) + correction


smooth_phase = Kernel(_smooth_phase, allocates=False)
