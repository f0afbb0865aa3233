"""Train the residual echo suppressor's network, with Adam and truncated backpropagation.

``python -m training.train dataset_directory network.npz STEP_COUNT [initial.npz]``
"""

import sys
from pathlib import Path

import numpy as np
from scipy.special import expit

from tapwise.dsp.fft import allocate_aligned
from tapwise.tasks.echo.network import (
    BAND_COUNT,
    ECHO_PATH,
    FEATURE_COUNT,
    GAIN,
    INPUT_WIDTH,
    LOGITS,
    NEAR_END,
    ROW_COUNT,
    WIDTH,
    NetworkWeights,
)
from tapwise.tasks.echo.suppressor import GAIN_OVERSHOOT
from training.backpropagation import LANES, run_backward, run_forward

BATCH_SIZE = 16  # calls that are in progress at once
CHUNK_SIZE = 128  # frames of each per step
LEARNING_RATE = 0.005
SPEECH_WEIGHT = 1.5  # multiplies the magnitude errors that attenuate the target
LOSS_WEIGHTS = {"magnitude": 50, "waveform": 0.8, "leakage": 0.4, "near_end": 0.3, "echo_path": 0.5}
LAYER_SHAPES = {  # outputs, inputs
    "input": (INPUT_WIDTH, FEATURE_COUNT),
    "first_recurrent": (2 * WIDTH, INPUT_WIDTH),
    "hidden": (WIDTH, INPUT_WIDTH + 2 * WIDTH),
    "second_recurrent": (2 * WIDTH, WIDTH),
    "head": (WIDTH, 3 * WIDTH),
    "output": (ROW_COUNT - LOGITS, WIDTH),
}
BAND_SPECIFIC_BIASES = "input", "hidden"  # the other layers have one bias for all bands


def initialize_weights(rng):
    arrays = {}
    for name, shape in LAYER_SHAPES.items():
        bias = np.zeros((shape[0], BAND_COUNT))
        if name.endswith("recurrent"):  # time constants from one frame to a second
            bias[:WIDTH] = rng.permutation(np.linspace(-5, 2, WIDTH))[:, None]
        arrays[name] = np.hstack([rng.normal(0, 0.8 / shape[1] ** 0.5, shape), bias])
    distances = np.subtract.outer(np.arange(BAND_COUNT), np.arange(BAND_COUNT))
    kernels = np.array([np.exp(-((distances / width) ** 2)) for width in (2, 12)])
    arrays["band_mixing"] = kernels / kernels.sum(axis=1, keepdims=True)
    return NetworkWeights(**{name: np.float32(array) for name, array in arrays.items()})


def compute_loss(logits, powers, labels, call_distortion):
    """Return the loss terms of a chunk, the gradient of their weighted sum, and its distortion.

    Powers are relative to the microphone's mean. ``call_distortion`` is the call's mean waveform
    error in the previous epoch, plus a floor.
    """
    error, product, target, _ = powers.swapaxes(0, 1)
    has_speech, has_echo_path, has_echo = np.float32(labels.T)
    sigmoid = expit(logits[:, GAIN])
    gain = np.minimum(GAIN_OVERSHOOT * sigmoid, 1)
    output, output_slope = gain**2 * error + 1e-7, 2 * gain * error
    # Square roots of magnitudes approximate loudness.
    loudness = np.sqrt(np.sqrt(output))
    difference = loudness - np.sqrt(np.sqrt(target + 1e-7))
    weighted = np.where(difference < 0, SPEECH_WEIGHT * difference, difference)
    terms = {"magnitude": np.mean(weighted * difference)}
    slope = LOSS_WEIGHTS["magnitude"] * weighted * loudness / (2 * output) * output_slope
    # The call's waveform error in bels: minus its ERLE or its signal-to-distortion ratio.
    distortion = max(float(np.mean(gain**2 * error - 2 * gain * product + target)), 0.0)
    terms["waveform"] = 4 * np.log10(call_distortion + distortion / 4) - 3 * np.log10(
        call_distortion
    )
    scale = LOSS_WEIGHTS["waveform"] / np.log(10) / (call_distortion + distortion / 4)
    slope += scale * (output_slope - 2 * product)
    # Echo with no speech to mask it is audible, and can be transcribed, at a very low level.
    is_unmasked, level = has_echo * (1 - has_speech), output.mean(axis=1) + 1e-5
    terms["leakage"] = np.mean(is_unmasked * np.log(level / 1e-5))
    slope += LOSS_WEIGHTS["leakage"] * (is_unmasked / level)[:, None] * output_slope
    gradient = np.zeros_like(logits)
    # A clipped gain still receives the gradient that would lower it.
    is_free = (gain < 1) | (slope > 0)
    gradient[:, GAIN] = is_free * slope * GAIN_OVERSHOOT * sigmoid * (1 - sigmoid)
    for name, row, label in (
        ("near_end", NEAR_END, has_speech),
        ("echo_path", ECHO_PATH, has_echo_path),
    ):
        logit = logits[:, row].mean(axis=1)
        terms[name] = np.mean(np.logaddexp(0, logit) - label * logit)
        gradient[:, row] = LOSS_WEIGHTS[name] * (expit(logit) - label)[:, None]
    return terms, gradient / np.float32(gain.size), distortion


def iter_chunks(rng, dataset, first_frame_count):
    """Yield (call, frame slice) through random calls; the first call is cut short."""
    frame_count = first_frame_count
    while True:
        call = rng.integers(len(dataset))
        for start in range(0, frame_count, CHUNK_SIZE):
            yield call, slice(start, start + CHUNK_SIZE)
        frame_count = len(dataset[call][0])


class GradientEstimator:
    """Advances `BATCH_SIZE` calls by one chunk per step, carrying their recurrent states."""

    def __init__(self, rng, dataset):
        self.dataset = dataset
        self.chunk_count = len(dataset[0][0]) // CHUNK_SIZE
        # Different first lengths spread the batch evenly over the stages of a call.
        lengths = CHUNK_SIZE * (1 + np.arange(BATCH_SIZE) % self.chunk_count)
        self.iterators = [iter_chunks(rng, dataset, length) for length in lengths]
        self.states = np.zeros((BATCH_SIZE, ROW_COUNT, BAND_COUNT), np.float32)
        self.distortions = np.full((len(dataset), self.chunk_count), 0.01)
        self.floors = [1e-4 + 1e-3 * powers[:, 3].mean() for _, powers, _ in dataset]
        self.activations = allocate_aligned(CHUNK_SIZE + 1, ROW_COUNT, BAND_COUNT, dtype=np.float32)
        self.deltas, self.scratch = allocate_aligned(2, ROW_COUNT, BAND_COUNT, dtype=np.float32)
        self.forward = self.backward = None  # bound once: linking costs more than a step

    def estimate_gradient(self, weights):
        """Return the gradient of each array of ``weights``, and the loss terms of each chunk."""
        transposed = {"band_mixing": weights.band_mixing.swapaxes(1, 2).copy()}
        sums = {"band_mixing": np.zeros_like(weights.band_mixing)}
        for name, (output_count, input_count) in LAYER_SHAPES.items():
            transposed[name] = getattr(weights, name)[:, :input_count].T.copy()
            width = LANES * input_count + BAND_COUNT
            sums[name] = allocate_aligned(output_count, width, dtype=np.float32)
        transposed, totals = NetworkWeights(**transposed), NetworkWeights(**sums)
        activations, losses = self.activations, []
        for state, iterator in zip(self.states, self.iterators, strict=True):
            call, frames = next(iterator)
            features, powers, labels = (array[frames] for array in self.dataset[call])
            features = features.astype(np.float32)
            activations[0] = state if frames.start else 0
            forward_arguments = weights, features, activations
            self.forward = self.forward or run_forward.bind(*forward_arguments)
            self.forward(*forward_arguments)
            state[:] = activations[-1]
            call_distortion = float(self.distortions[call].mean() + self.floors[call])
            terms, gradient, self.distortions[call, frames.start // CHUNK_SIZE] = compute_loss(
                activations[1:, LOGITS:].copy(), powers, labels, call_distortion
            )
            losses.append(list(terms.values()))
            self.deltas[:] = 0
            arguments = (
                transposed,
                features,
                activations,
                gradient,
                totals,
                self.deltas,
                self.scratch,
            )
            self.backward = self.backward or run_backward.bind(*arguments)
            self.backward(*arguments)
        for name, (output_count, _) in LAYER_SHAPES.items():
            partial_sums, bias = np.split(sums[name], [-BAND_COUNT], axis=1)
            if name not in BAND_SPECIFIC_BIASES:
                bias[:] = bias.mean(axis=1, keepdims=True)
            sums[name] = np.hstack(
                [partial_sums.reshape(output_count, -1, LANES).sum(axis=2), bias]
            )
        return [array / BATCH_SIZE for array in NetworkWeights(**sums)], losses


def train_network(dataset, step_count, weights=None):
    rng = np.random.default_rng(0)
    weights, estimator = weights or initialize_weights(rng), GradientEstimator(rng, dataset)
    means, variances = ([np.zeros_like(array) for array in weights] for _ in range(2))
    mean_norm, history = np.inf, []
    for step in range(1, step_count + 1):
        gradients, losses = estimator.estimate_gradient(weights)
        norm = np.sqrt(sum(np.vdot(gradient, gradient) for gradient in gradients))
        clipped_norm = min(norm, 1.5 * mean_norm)
        mean_norm = clipped_norm if step == 1 else 0.98 * mean_norm + 0.02 * clipped_norm
        rate = LEARNING_RATE * min(step / 100, 1, 1.5 * (1 - step / (step_count + 1)))
        for array, gradient, mean, variance in zip(
            weights, gradients, means, variances, strict=True
        ):
            gradient *= clipped_norm / norm
            mean += 0.1 * (gradient - mean)
            variance += 0.01 * (gradient**2 - variance)
            array -= rate * mean / (np.sqrt(variance / (1 - 0.99**step)) + 1e-9)
        history += losses
        if step % 500 == 0:
            print(
                step,
                dict(zip(LOSS_WEIGHTS, np.mean(history, axis=0).round(4).tolist(), strict=True)),
                flush=True,
            )
            history = []
    return weights


def load_dataset(directory):
    """Return (features, powers, labels) for each call."""
    dataset = []
    for path in sorted(Path(directory).glob("*.npz")):
        with np.load(path) as archive:
            dataset += zip(archive["features"], archive["powers"], archive["labels"], strict=True)
    return dataset


def main(directory, output_path, step_count, initial_path=None):
    weights = initial_path and NetworkWeights(**np.load(initial_path))
    weights = train_network(load_dataset(directory), int(step_count), weights)
    np.savez_compressed(output_path, **weights._asdict())


if __name__ == "__main__":
    main(*sys.argv[1:])
