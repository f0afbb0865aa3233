"""Inference of the residual echo suppressor's recurrent network.

Every activation is a matrix with one row per channel and one column per frequency band. All bands
share the layers' weights, and two learned mixing matrices connect the bands. The recurrent layers
are minimal gated units: ``state += sigmoid(gate) * (candidate - state)``, where the gate and the
candidate depend on the input alone. ``training/train.py`` trains it.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import allocate_aligned
from tapwise.jit.vectors import load, reduce_sum, store, zero_like
from tapwise.ops import Array, Value, exp, maximum

BAND_COUNT = 32
FEATURE_COUNT = 26
INPUT_WIDTH, WIDTH = 24, 16  # channels of the first layer, and of each later one
GAIN, NEAR_END, ECHO_PATH = 0, 1, 2  # rows of the logits

# First rows of the layers' outputs in the activations. A layer's inputs are adjacent rows.
INPUT = 0
FIRST_STATE = INPUT + INPUT_WIDTH
MIXED = FIRST_STATE + WIDTH
HIDDEN = MIXED + WIDTH
SECOND_STATE = HIDDEN + WIDTH
BAND_MEANS = SECOND_STATE + WIDTH
HEAD = BAND_MEANS + WIDTH
FIRST_GATES = HEAD + WIDTH  # followed by the candidates, as is the next
SECOND_GATES = FIRST_GATES + 2 * WIDTH
LOGITS = SECOND_GATES + 2 * WIDTH
ROW_COUNT = LOGITS + 4  # rows are computed in pairs, so the last is padding


class NetworkWeights(NamedTuple):
    """A layer has a row per output: its weights, then its bias for each band."""

    input: Array
    first_recurrent: Array
    band_mixing: Array  # two square matrices, each for half of the channels
    hidden: Array
    second_recurrent: Array
    head: Array
    output: Array


@cache
def load_network_weights() -> NetworkWeights:
    with files(__package__).joinpath("network.npz").open("rb") as file, np.load(file) as archive:
        return NetworkWeights(*(archive[name] for name in NetworkWeights._fields))


def allocate_activations() -> Array:
    return allocate_aligned(ROW_COUNT, BAND_COUNT, dtype=np.float32)


def compute_logits(weights: NetworkWeights, activations: Array, features: Array) -> None:
    """Advance the network by one frame of ``features``. The output starts at row `LOGITS`."""
    rows, half = activations, WIDTH // 2
    _apply_dense(weights.input, features, rows[INPUT:], 0.0)
    _apply_recurrent(weights.first_recurrent, rows[INPUT:], rows[FIRST_STATE:], rows[FIRST_GATES:])
    for index in range(2):
        state = rows[FIRST_STATE + index * half :][:half]
        mixed = rows[MIXED + index * half :]
        multiply_matrices(state, weights.band_mixing[index], mixed, BAND_COUNT, -np.inf)
    _apply_dense(weights.hidden, rows[INPUT:], rows[HIDDEN:], 0.0)
    _apply_recurrent(
        weights.second_recurrent, rows[HIDDEN:], rows[SECOND_STATE:], rows[SECOND_GATES:]
    )
    for channel in range(WIDTH):
        values = load_bands(rows, SECOND_STATE + channel)
        store(rows[BAND_MEANS + channel], 0, zero_like(values) + compute_band_mean(values))
    _apply_dense(weights.head, rows[HIDDEN:], rows[HEAD:], 0.0)
    _apply_dense(weights.output, rows[HEAD:], rows[LOGITS:], -np.inf)


def load_bands(rows: Array, index: int) -> Value:
    return load(rows[index], 0, BAND_COUNT)


def compute_band_mean(values: Value) -> float:
    return reduce_sum(values) / BAND_COUNT


def compute_sigmoid(logit: Value) -> Value:
    return 1.0 / (1.0 + exp(-maximum(logit, -30.0)))


def _apply_dense(layer: Array, inputs: Array, outputs: Array, floor: float) -> None:
    """Apply an affine ``layer`` to the first rows of ``inputs``. A ``floor`` of 0 is a ReLU."""
    multiply_matrices(layer, inputs, outputs, layer.shape[1] - BAND_COUNT, floor)


def _apply_recurrent(layer: Array, inputs: Array, states: Array, gates: Array) -> None:
    """Update the first `WIDTH` rows of ``states``; ``layer`` yields gates, then candidates."""
    _apply_dense(layer, inputs, gates, -np.inf)
    for channel in range(WIDTH):
        state, gate = load_bands(states, channel), compute_sigmoid(load_bands(gates, channel))
        store(gates[channel], 0, gate)  # for backpropagation
        store(states[channel], 0, state + gate * (load_bands(gates, WIDTH + channel) - state))


def multiply_matrices(left: Array, right: Array, product: Array, size: int, floor: float) -> None:
    """Store ``max(left[:, :size] @ right[:size] + left[:, size:], floor)``; the bias is optional.

    Two rows are computed at once, to hide the latency of the multiply-add.
    """
    for row in range(0, len(left), 2):
        first, second = left[row], left[row + 1]
        first_sum = second_sum = zero_like(load_bands(right, 0))
        if len(first) > size:
            first_sum, second_sum = load(first, size, BAND_COUNT), load(second, size, BAND_COUNT)
        for index in range(size):
            values = load_bands(right, index)
            first_sum = first_sum + load(first, index, 1) * values
            second_sum = second_sum + load(second, index, 1) * values
        store(product[row], 0, maximum(first_sum, floor))
        store(product[row + 1], 0, maximum(second_sum, floor))
