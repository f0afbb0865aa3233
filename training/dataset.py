"""Run simulated calls through the canceller, and store the suppressor's features and targets.

``python -m training.dataset speech.npz dataset_directory FIRST_SEED STOP_SEED``
"""

import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal

from tapwise.tasks.echo.config import DEFAULT_CONFIG
from tapwise.tasks.echo.features import compute_band_weights
from tapwise.tasks.echo.loop import compute_block_size
from tapwise.tasks.echo.network import BAND_COUNT, FEATURE_COUNT
from tapwise.tasks.echo.stream import EchoStream
from tapwise.tasks.echo.suppressor import design_windows
from training.simulation import SAMPLE_RATE, CallGenerator

FRAME_COUNT = 1536
# The frames at 24 kHz last as long as those at 48 kHz, and those at 16 kHz as those at 32 kHz.
SAMPLE_RATE_PROBABILITIES = {8000: 0.1, 16000: 0.75, 24000: 0.15}
FIRST_SEVERE_SEED = 900
MASKED_NOISE_GAIN = 0.05  # while there is echo, comfort noise replaces the background noise
ECHO_HOLD_TIME = 0.8  # seconds


def create_example(seed, utterances):
    """Return the features (frame, feature, band), band powers and frame labels of one call.

    The band powers are those of the linear output, of its product with the target, of the target,
    and of the near-end speech. The labels mark near-end speech, an echo path and audible echo.
    """
    rng = np.random.default_rng(seed)
    rates, probabilities = zip(*SAMPLE_RATE_PROBABILITIES.items(), strict=True)
    sample_rate = int(rng.choice(rates, p=probabilities))
    block_size = compute_block_size(DEFAULT_CONFIG, sample_rate)
    sample_count = (FRAME_COUNT + 2) * block_size
    source_count = -(-sample_count * SAMPLE_RATE // sample_rate)
    generator = CallGenerator(rng, utterances, source_count, is_severe=seed >= FIRST_SEVERE_SEED)
    *signals, has_echo_path = generator.generate_call()
    signals = signal.resample_poly(np.float32(signals), sample_rate, SAMPLE_RATE, axis=1)
    far, mic, *parts = signals[:, :sample_count]

    highpass = bool(rng.random() < 0.85)
    stream = EchoStream(sample_rate, 1, highpass=highpass, suppress=False, detect=True)
    features = np.empty((FRAME_COUNT + 2, FEATURE_COUNT, BAND_COUNT), np.float32)
    output = np.empty(sample_count)
    for index, blocks in enumerate(
        zip(*(each.reshape(-1, block_size) for each in (far, mic, output)), strict=True)
    ):
        stream.process_samples(*blocks)
        features[index] = stream.state.suppressor.features

    biquad, lookahead = stream.state.highpass, stream.state.lookahead
    parts = signal.lfilter([1, *biquad.numerator], [1, *biquad.denominator], parts) * biquad.gain
    aligned = [output[block_size:], *np.pad(parts, ((0, 0), (lookahead, 0)))]
    error, speech, noise, echo = (compute_stft(each, block_size) for each in aligned)
    frequencies = fft.rfftfreq(4 * block_size, 1 / sample_rate)
    weights = compute_band_weights(frequencies, sample_rate).T

    def sum_bands(first, second):
        return (first.real * second.real + first.imag * second.imag) @ weights

    speech_power, noise_power, echo_power = (sum_bands(x, x) for x in (speech, noise, echo))
    has_speech = detect_activity(speech_power, noise_power)
    hold_count = int(ECHO_HOLD_TIME * sample_rate / block_size) // 2
    is_audible = detect_activity(echo_power, noise_power)
    has_echo = ndimage.maximum_filter1d(is_audible, 2 * hold_count + 1, origin=hold_count)
    target = speech + np.float32(np.where(has_echo, MASKED_NOISE_GAIN, 1))[:, None] * noise
    powers = np.stack(
        [
            sum_bands(error, error),
            sum_bands(error, target),
            sum_bands(target, target),
            speech_power,
        ],
        axis=1,
    )
    powers /= (speech_power + noise_power + echo_power).mean()
    has_echo_path = has_echo_path[np.arange(FRAME_COUNT) * block_size * SAMPLE_RATE // sample_rate]
    return features[:FRAME_COUNT], powers, np.column_stack([has_speech, has_echo_path, has_echo])


def compute_stft(samples, block_size):
    """Return the suppressor's analysis frames, of which the first ends after one block."""
    padded = np.pad(np.float32(samples), (3 * block_size, 0))
    frames = sliding_window_view(padded, 4 * block_size)[::block_size][:FRAME_COUNT]
    return fft.rfft(frames * design_windows(block_size)[0])


def detect_activity(power, noise_power):
    """Return the frames within 30 dB of the mean power that exceed the noise in several bands."""
    totals = power.sum(axis=1)
    return (totals > 1e-3 * totals.mean()) & ((power > 2 * noise_power).sum(axis=1) > 3)


def write_examples(speech_path, directory, seeds):
    with np.load(speech_path) as archive:
        utterances = list(archive.values())
    examples = zip(*(create_example(seed, utterances) for seed in seeds), strict=True)
    features, powers, labels = examples
    path = Path(directory) / f"{seeds[0]:06d}.npz"
    np.savez(path, features=np.float16(features), powers=np.float32(powers), labels=labels)


def main(speech_path, directory, first_seed, stop_seed):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for seed in range(int(first_seed), int(stop_seed), 20):
        write_examples(speech_path, directory, range(seed, seed + 20))


if __name__ == "__main__":
    main(*sys.argv[1:])
