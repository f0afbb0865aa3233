"""Compiled forward and backward passes of `tapwise.tasks.echo.network` over a run of frames."""

import numpy as np

from tapwise.dsp.spectrum_kernels import copy_row
from tapwise.jit import Kernel
from tapwise.jit.vectors import load, store, zero_like
from tapwise.ops import where
from tapwise.tasks.echo.network import (
    BAND_COUNT,
    BAND_MEANS,
    FIRST_GATES,
    FIRST_STATE,
    HEAD,
    HIDDEN,
    INPUT,
    INPUT_WIDTH,
    MIXED,
    SECOND_GATES,
    SECOND_STATE,
    WIDTH,
    compute_band_mean,
    compute_logits,
    load_bands,
    multiply_matrices,
)

LANES = 8  # partial sums per weight in the gradient's accumulators


def _run_forward(weights, features, activations):
    """Fill ``activations[1:]``, one matrix per frame, from the states in ``activations[0]``."""
    for frame in range(len(features)):
        for channel in range(WIDTH):
            for row in (FIRST_STATE + channel, SECOND_STATE + channel):
                copy_row(activations[frame, row], activations[frame + 1, row])
        compute_logits(weights, activations[frame + 1], features[frame])


def _run_backward(transposed, features, activations, logit_gradients, sums, deltas, scratch):
    """Add the gradient of the weights to ``sums``, by backpropagation through time.

    ``transposed`` holds the layers' transposed weights, without biases. A row of ``sums`` has
    `LANES` partial sums per weight, then the bias. ``deltas`` must be zero; it holds the gradient
    of the current frame's activations.
    """
    half = WIDTH // 2
    for frame in range(len(features) - 1, -1, -1):
        rows, previous = activations[frame + 1], activations[frame]
        # The rows of the two states carry their gradient over from the next frame.
        for start, stop in ((INPUT, FIRST_STATE), (MIXED, SECOND_STATE), (BAND_MEANS, FIRST_GATES)):
            for row in range(start, stop):
                store(deltas[row], 0, zero_like(load_bands(deltas, row)))
        logits = logit_gradients[frame]
        propagate_dense(transposed.output, sums.output, logits, rows, deltas, HEAD, scratch)
        mask_inactive(rows[HEAD:], deltas[HEAD:], WIDTH)
        propagate_dense(transposed.head, sums.head, deltas[HEAD:], rows, deltas, HIDDEN, scratch)
        for channel in range(WIDTH):
            mean = compute_band_mean(load_bands(deltas, BAND_MEANS + channel))
            row = SECOND_STATE + channel
            store(deltas[row], 0, load_bands(deltas, row) + mean)
        propagate_gates(rows, previous, deltas, SECOND_STATE, SECOND_GATES)
        layer, layer_sums = transposed.second_recurrent, sums.second_recurrent
        propagate_dense(layer, layer_sums, deltas[SECOND_GATES:], rows, deltas, HIDDEN, scratch)
        mask_inactive(rows[HIDDEN:], deltas[HIDDEN:], WIDTH)
        layer, layer_sums = transposed.hidden, sums.hidden
        propagate_dense(layer, layer_sums, deltas[HIDDEN:], rows, deltas, INPUT, scratch)
        for index in range(2):
            mixed, start = deltas[MIXED + index * half :][:half], FIRST_STATE + index * half
            multiply_matrices(mixed, transposed.band_mixing[index], scratch, BAND_COUNT, -np.inf)
            add_rows(scratch, deltas[start:], half)
            for band in range(BAND_COUNT):
                total = load_bands(sums.band_mixing[index], band)
                for channel in range(half):
                    total = total + rows[start + channel, band] * load_bands(mixed, channel)
                store(sums.band_mixing[index, band], 0, total)
        propagate_gates(rows, previous, deltas, FIRST_STATE, FIRST_GATES)
        layer, layer_sums = transposed.first_recurrent, sums.first_recurrent
        propagate_dense(layer, layer_sums, deltas[FIRST_GATES:], rows, deltas, INPUT, scratch)
        mask_inactive(rows[INPUT:], deltas[INPUT:], INPUT_WIDTH)
        accumulate_gradient(sums.input, deltas[INPUT:], features[frame])


run_forward = Kernel(_run_forward, allocates=False)
run_backward = Kernel(_run_backward, allocates=False)


def propagate_dense(transposed, sums, output_deltas, rows, deltas, input_row, scratch):
    """Add to the gradients of a layer and of its inputs, which start at ``input_row``."""
    accumulate_gradient(sums, output_deltas, rows[input_row:])
    multiply_matrices(transposed, output_deltas, scratch, transposed.shape[1], -np.inf)
    add_rows(scratch, deltas[input_row:], len(transposed))


def accumulate_gradient(sums, output_deltas, inputs):
    bias_start = sums.shape[1] - BAND_COUNT
    for output in range(len(sums)):
        row, delta = sums[output], output_deltas[output]
        store(row, bias_start, load(row, bias_start, BAND_COUNT) + load(delta, 0, BAND_COUNT))
        first, second = load(delta, 0, LANES), load(delta, LANES, LANES)
        third, fourth = load(delta, 2 * LANES, LANES), load(delta, 3 * LANES, LANES)
        for index in range(bias_start // LANES):
            values, total = inputs[index], load(row, LANES * index, LANES)
            total = total + first * load(values, 0, LANES) + second * load(values, LANES, LANES)
            total = total + third * load(values, 2 * LANES, LANES)
            store(row, LANES * index, total + fourth * load(values, 3 * LANES, LANES))


def propagate_gates(rows, previous, deltas, state_row, gate_row):
    """Split the states' gradient among the gate logits, the candidates and the previous states."""
    for channel in range(WIDTH):
        state, gate, candidate = state_row + channel, gate_row + channel, gate_row + WIDTH + channel
        delta, opening = load_bands(deltas, state), load_bands(rows, gate)
        change = load_bands(rows, candidate) - load_bands(previous, state)
        store(deltas[gate], 0, delta * change * opening * (1.0 - opening))
        store(deltas[candidate], 0, delta * opening)
        store(deltas[state], 0, delta * (1.0 - opening))


def mask_inactive(rows, deltas, count):
    for row in range(count):
        delta = load_bands(deltas, row)
        store(deltas[row], 0, where(load_bands(rows, row) > 0.0, delta, zero_like(delta)))


def add_rows(source, target, count):
    for row in range(count):
        store(target[row], 0, load_bands(target, row) + load_bands(source, row))
