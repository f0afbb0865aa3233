"""The recursion of the a priori least-squares lattice with error feedback.

These functions use no placeholder, so any kernel can call them. Allocate with `allocate_stages`
and `allocate_signals`, call `start_stages` once, then for each run of samples `write_sample` and
`update_stages`. `compute_lattice_weights` converts the state to an impulse response.

The recursion is exact only if every stage solves the same least-squares problem. A floor on one
stage's energy breaks that, by tens of decibels on band-limited input. To regularise, add white
noise to x.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapwise.jit.vectors import CACHE_LINE, get_register_width, load, multiply_add, store
from tapwise.ops import Array, Value, abs2, conj

STAGE_LANES = get_register_width(np.float64)
TILE_STAGES = 256  # per wavefront, so that its 12 arrays fit a 32 kB L1 cache
MIN_ENERGY = 1e-280  # added at each sample, against division by zero in silence
MAX_INITIAL_ENERGY_RATIO = 1e50  # of the last stage to the first, against overflow


class LatticeStages(NamedTuple):
    """One element per stage, in double precision."""

    taps: int
    forward_reflection: Array
    backward_reflection: Array
    ladder: Array
    backward_error: Array  # of the previous sample, as are the next two
    gain: Array  # conversion * conj(backward error) / backward energy
    conversion: Array  # a posteriori over a priori error
    forward_energy: Array
    backward_energy: Array


class LatticeSignals(NamedTuple):
    """One element per sample, newest first. Each stage overwrites its inputs with its outputs."""

    forward: Array
    backward: Array
    error: Array
    conversion: Array


def allocate_stages(taps: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the zeroed coefficients and energies that `unpack_stages` takes."""
    per_line = CACHE_LINE // 8
    length = (-(-taps // per_line) | 1) * per_line  # an odd count of lines spreads the cache sets
    return np.zeros((5, length), np.promote_types(dtype, float)), np.zeros((3, length))


def unpack_stages(taps: int, coefficients: Array, energies: Array) -> LatticeStages:
    return LatticeStages(
        taps, coefficients[0], coefficients[1], coefficients[2], coefficients[3], coefficients[4],
        energies[0], energies[1], energies[2],
    )  # fmt: skip


def allocate_signals(max_samples: int, dtype: np.dtype[Any]) -> LatticeSignals:
    errors = (np.zeros(max_samples, np.promote_types(dtype, float)) for _ in range(3))
    return LatticeSignals(*errors, np.zeros(max_samples))  # type: ignore[call-arg]


def start_stages(stages: LatticeStages, eps: float, forgetting: float) -> None:
    """Start zeroed `stages` from the correlation ``eps * diag(forgetting ** -lag)``."""
    energy = eps
    for stage in range(stages.taps):
        stages.conversion[stage] = 1.0
        stages.forward_energy[stage], stages.backward_energy[stage] = eps, energy
        energy = min(energy / forgetting, MAX_INITIAL_ENERGY_RATIO * eps)


def write_sample(signals: LatticeSignals, age: int, x: Value, d: Value) -> None:
    """Set the input of the first stage for the sample that is `age` older than the newest."""
    signals.forward[age] = signals.backward[age] = x
    signals.error[age], signals.conversion[age] = d, 1.0


def generate_dither_sign(time: int) -> float:
    """Return a pseudorandom ±1 that depends only on `time`, by two rounds of xorshift-multiply."""
    bits = time & 0x7FFFFFFF
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return 1.0 - 2.0 * (bits >> 31)


def _make_stage_update(width: int) -> Callable[..., None]:
    def update_stage(
        stages: LatticeStages, signals: LatticeSignals, stage: int, age: int, forgetting: float
    ) -> None:
        """Update `width` stages from `stage`, each with the sample one older than the last."""
        forward, backward = load(signals.forward, age, width), load(signals.backward, age, width)
        delayed = load(stages.backward_error, stage, width)
        forward_reflection = load(stages.forward_reflection, stage, width)
        backward_reflection = load(stages.backward_reflection, stage, width)
        next_forward = multiply_add(forward, -forward_reflection, delayed)
        next_backward = multiply_add(delayed, -backward_reflection, forward)
        store(signals.forward, age, next_forward)
        store(signals.backward, age, next_backward)
        store(stages.backward_error, stage, backward)

        conversion = load(stages.conversion, stage, width)
        energy = load(stages.forward_energy, stage, width) * forgetting + MIN_ENERGY
        energy = energy + conversion * abs2(forward)
        store(stages.forward_energy, stage, energy)
        gain, forward_gain = load(stages.gain, stage, width), conj(forward) * (conversion / energy)
        store(
            stages.forward_reflection, stage, multiply_add(forward_reflection, gain, next_forward)
        )
        backward_reflection = multiply_add(backward_reflection, forward_gain, next_backward)
        store(stages.backward_reflection, stage, backward_reflection)

        conversion = load(signals.conversion, age, width)
        energy = load(stages.backward_energy, stage, width) * forgetting + MIN_ENERGY
        added_energy = conversion * abs2(backward)
        scale = conversion / (energy + added_energy)
        store(stages.backward_energy, stage, energy + added_energy)
        store(stages.conversion, stage, conversion)
        store(signals.conversion, age, scale * energy)

        ladder, gain = load(stages.ladder, stage, width), conj(backward) * scale
        error = multiply_add(load(signals.error, age, width), -ladder, backward)
        store(signals.error, age, error)
        store(stages.ladder, stage, multiply_add(ladder, gain, error))
        store(stages.gain, stage, gain)

    return update_stage


_update_one_stage, _update_stage_vector = _make_stage_update(1), _make_stage_update(STAGE_LANES)


def update_stages(
    stages: LatticeStages, signals: LatticeSignals, count: int, forgetting: float
) -> None:
    """Adapt on `count` samples, leaving their a priori errors in ``signals.error``.

    At step t, stage m processes sample t - m. The stages of one step are independent, so they
    vectorise. This wavefront fills and drains within the call, and adds no latency.
    """
    for first in range(0, stages.taps, TILE_STAGES):
        _run_wavefront(stages, signals, count, forgetting, first)


def _run_wavefront(
    stages: LatticeStages, signals: LatticeSignals, count: int, forgetting: float, first: int
) -> None:
    end = min(first + TILE_STAGES, stages.taps)
    for step in range(first, end + count - 1):
        offset = count - 1 - step  # from a stage to the age of its sample
        stage, stop = max(first, -offset), min(end, step + 1)
        while stage < stop:
            if stage % STAGE_LANES == 0:
                while stage + STAGE_LANES <= stop:
                    _update_stage_vector(stages, signals, stage, stage + offset, forgetting)
                    stage += STAGE_LANES
            if stage < stop:
                _update_one_stage(stages, signals, stage, stage + offset, forgetting)
                stage += 1


def predict_output(stages: LatticeStages, x: Value) -> Value:
    """Return the a priori output for the next input sample `x`, without changing `stages`."""
    forward = backward = x
    output = 0 * x
    for stage in range(stages.taps):
        output += stages.ladder[stage] * backward
        delayed = stages.backward_error[stage]
        backward = delayed - stages.backward_reflection[stage] * forward
        forward -= stages.forward_reflection[stage] * delayed
    return output


def allocate_weight_scratch(taps: int, dtype: np.dtype[Any]) -> Array:
    return np.zeros((5, taps + 1), np.promote_types(dtype, float))


def compute_lattice_weights(stages: LatticeStages, scratch: Array) -> float:
    """Write the transversal weights to ``scratch[0]``, in about 2.5 taps² operations.

    Levinson's recursion needs each backward predictor as it was one sample earlier, which differs
    from the current one by the Kalman gain of that order times the backward error. Return the mean
    of the inverse autoregressive spectrum, which approximates a diagonal entry of R⁻¹.
    """
    scratch[:] = 0
    weights, kalman_gain, forward_predictor = scratch[0], scratch[1], scratch[2]
    backward_predictor, delayed_predictor, shifted = scratch[3], scratch[4], scratch[4, 1:]
    forward_predictor[0] = backward_predictor[0] = 1
    for stage in range(stages.taps):
        ladder, error, gain = stages.ladder[stage], stages.backward_error[stage], stages.gain[stage]
        for lag in range(stage + 1):
            coefficient = backward_predictor[lag]
            weights[lag] += ladder * coefficient
            shifted[lag] = coefficient + error * kalman_gain[lag]
            kalman_gain[lag] += gain * coefficient
        forward_reflection = stages.forward_reflection[stage]
        backward_reflection = stages.backward_reflection[stage]
        for lag in range(stage + 2):
            delayed, forward = delayed_predictor[lag], forward_predictor[lag]
            backward_predictor[lag] = delayed - backward_reflection * forward
            forward_predictor[lag] = forward - forward_reflection * delayed
    predictor_energy = 0.0
    for lag in range(stages.taps + 1):
        predictor_energy += abs2(forward_predictor[lag])
    return predictor_energy / stages.forward_energy[stages.taps - 1]
