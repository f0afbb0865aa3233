"""The default adaptation: block least squares over all microphones, with an effort penalty.

Each update interval adds its exact normal equations to exponentially weighted sums, which are then
solved. Unlike a recursion, that admits several microphones and a regularisation that never decays.
"""

import math

import numpy as np
from scipy.linalg.blas import dsymv
from scipy.linalg.lapack import dposv

from tapwise.jit import Kernel
from tapwise.ops import Array, ratio
from tapwise.tasks.noise_control.kernels import (
    FIR_WIDTH,
    STATUS,
    LoopConfig,
    LoopState,
    add_correlation,
)

MEMORY_SAMPLES_PER_WEIGHT, MIN_MEMORY_SAMPLES = 16, 2048  # the misadjustment is 1/32, or 0.13 dB
# Until then the memory is this fraction of the time since the start. A wrong model biases the early
# targets most, and that bias then decays with the third power of time and not the first.
STARTUP_MEMORY_FRACTION, MIN_STARTUP_SAMPLES_PER_WEIGHT = 0.5, 2
RELATIVE_RIDGE = 1e-7  # of the mean diagonal; it decides the weights that a tone does not excite
# The effort weight is relative to the model's mean power gain. It makes the penalty this
# fraction of the residual, which bounds the loss, and leaves out weak bands that would gain little.
EFFORT_TO_RESIDUAL_RATIO = 0.05
INITIAL_EFFORT_WEIGHT, MAX_EFFORT_WEIGHT = 1e-4, 1e-2
LIMIT_WEIGHT_RANGE, LIMIT_WEIGHT_FACTOR_RANGE = (1e-6, 1e3), (0.8, 2.0)  # the latter per update


class BlockLeastSquares:
    """Minimises the power of the modelled residual plus a multiple of the output's power."""

    def __init__(self, config: LoopConfig, state: LoopState) -> None:
        self._config, self._state = config, state
        size = state.weights.size
        self._min_memory = MIN_STARTUP_SAMPLES_PER_WEIGHT * size
        self._max_memory = max(MEMORY_SAMPLES_PER_WEIGHT * size, MIN_MEMORY_SAMPLES)
        self._model_gain = float(np.square(config.model).sum()) / len(state.output)
        # The first regressors lack the reference from before the start, which the error includes.
        self._skipped_count = state.weights.shape[1] + config.model.shape[2]
        # Upper triangles of the Gram matrices of the filtered reference and of the reference.
        self._matrices, self._vector = np.zeros((2, size, size)), np.zeros(size)
        self._scratch, self._system = np.zeros((4, size + FIR_WIDTH)), np.zeros((size, size))
        self._level_energies = np.zeros(2)  # of the reference and the target, with skipped samples
        self.restart()

    def restart(self) -> None:
        """Forget all samples."""
        self._matrices[:] = self._vector[:] = self._target_energy = self._row_count = 0.0
        self._effort_weight, self._limit_weight = INITIAL_EFFORT_WEIGHT, 0.0
        self._sample_count = 0
        self._residual_ratio = 1.0  # to the target's energy

    def adapt(self, start: int, stop: int, min_effort_weight: float) -> None:
        """Include the samples from ``start`` to ``stop``, and replace the controller's weights."""
        state = self._state
        self._skipped_count -= stop - start
        if not state.reference[:, start + 1 - self._config.history_length : stop].any():
            return  # digital silence carries no information, so nothing is forgotten
        self._sample_count += stop - start
        memory = max(STARTUP_MEMORY_FRACTION * self._sample_count, self._min_memory)
        forgetting = math.exp((start - stop) / min(memory, self._max_memory))
        signals = state.reference[:, start:stop], state.target[:, start:stop]
        self._level_energies *= forgetting
        self._level_energies += [np.vdot(signal, signal) for signal in signals]
        if (start := max(start, stop + self._skipped_count)) >= stop:
            return
        target = state.target[:, start:stop]
        self._matrices *= forgetting
        self._vector *= forgetting
        self._target_energy = forgetting * self._target_energy + np.vdot(target, target)
        self._row_count = forgetting * self._row_count + target.size
        _ACCUMULATE(state, self._matrices, self._vector, self._scratch, start, stop)
        if self._config.output_limit < np.inf:
            self._update_limit_weight(np.abs(state.output[:, start:stop]).max())
        effort_weight = max(self._effort_weight, self._limit_weight, min_effort_weight)
        if self._row_count > len(self._vector):
            self._solve(effort_weight * self._model_gain)

    def _update_limit_weight(self, output_peak: float) -> None:
        """Move the effort weight to where the peaks meet the limit, which beats a lower gain."""
        limit = self._config.output_limit * self._state.status.view(STATUS)["limiter_gain"][0]
        factor = np.clip(output_peak / limit, *LIMIT_WEIGHT_FACTOR_RANGE)
        weight = max(self._limit_weight, self._effort_weight * (factor > 1))
        self._limit_weight = np.clip(factor * weight, *LIMIT_WEIGHT_RANGE)

    def _estimate_ridge(self) -> float:
        """Return the noise variance over a weight's prior variance.

        The prior lets any one weight produce the whole disturbance, so it binds only the weights
        that the samples so far have hardly excited.
        """
        noise_variance = self._residual_ratio * self._target_energy / self._row_count
        return noise_variance * self._model_gain * ratio(*self._level_energies)

    def _solve(self, penalty: float) -> None:
        """Set the weights, shrunk towards zero if they explain little more than chance would."""
        (filtered_gram, reference_gram), size = self._matrices, len(self._vector)
        system = np.multiply(reference_gram, penalty, out=self._system)
        system += filtered_gram
        system.flat[:: size + 1] += RELATIVE_RIDGE * system.trace() / size + self._estimate_ridge()
        _, weights, failure = dposv(system.T, self._vector, lower=True, overwrite_a=True)
        if failure or (explained := weights @ self._vector) <= 0:
            return
        output_energy = weights @ dsymv(1.0, reference_gram.T, weights, lower=True)
        residual = max(self._target_energy - explained - penalty * output_energy, 0)
        weight = EFFORT_TO_RESIDUAL_RATIO * ratio(residual, self._model_gain * output_energy)
        self._effort_weight = min(weight, MAX_EFFORT_WEIGHT)
        self._residual_ratio = ratio(residual, self._target_energy)
        chance = residual * size / (self._row_count - size)
        weights *= 1 - min(chance / explained, 1) ** 2
        self._state.weights[:] = weights.reshape(-1, len(self._state.weights))[::-1].T


def _accumulate_equations(
    state: LoopState, matrices: Array, vector: Array, scratch: Array, start: int, stop: int
) -> None:
    """Add the samples from ``start`` to ``stop``. Unknowns are ordered by lag, then by channel."""
    (channels, taps), zero = state.weights.shape, int(np.intp(0))  # a literal would compile twice
    for mic in range(len(state.error)):
        _correlate_lags(state.target[mic], state.filtered[mic], taps, scratch, start, stop)
        for index in range(len(vector)):
            vector[index] += scratch[0, index]
        _add_gram_matrix(matrices[0], state.filtered[mic], zero, channels, scratch, start, stop)
    for first in range(0, channels, len(state.reference)):
        _add_gram_matrix(matrices[1], state.reference, first, channels, scratch, start, stop)


def _correlate_lags(
    signal: Array, inputs: Array, taps: int, scratch: Array, start: int, stop: int
) -> None:
    """``scratch[0, lag * len(inputs) + c] = sum(signal[n] * inputs[c, n - lag])``."""
    for channel in range(len(inputs)):
        sums = scratch[1]
        for index in range(taps):
            sums[index] = 0.0
        add_correlation(sums, taps, signal[start:stop], inputs[channel][start + 1 - taps :], 1.0)
        for lag in range(taps):
            scratch[0, lag * len(inputs) + channel] = sums[taps - 1 - lag]


def _add_gram_matrix(
    matrix: Array, inputs: Array, first: int, channels: int, scratch: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add the Gram matrix of the delayed ``inputs``, the channels from ``first``.

    One more lag on both sides moves the window of the sum by a sample, so each row follows from the
    one a lag above it by adding one product and removing another.
    """
    count, taps = len(inputs), len(matrix) // channels
    row, entering, leaving = scratch[0], scratch[2], scratch[3]
    for index in range(count * taps):
        entering[index] = inputs[index % count, start - 1 - index // count]
        leaving[index] = inputs[index % count, stop - 1 - index // count]
    for channel in range(count):
        _correlate_lags(inputs[channel], inputs, taps, scratch, start, stop)
        for lag in range(taps):
            length, offset = (taps - lag) * count, lag * count
            destination = matrix[lag * channels + first + channel][lag * channels + first :]
            if count == channels:
                for index in range(length):
                    destination[index] += row[index]
            else:
                for index in range(length):
                    destination[index // count * channels + index % count] += row[index]
            added, removed = entering[offset + channel], leaving[offset + channel]
            later_entering, later_leaving = entering[offset:], leaving[offset:]
            for index in range(length):
                row[index] += added * later_entering[index] - removed * later_leaving[index]


_ACCUMULATE = Kernel(_accumulate_equations, allocates=False)
