import numpy as np
import pytest
from echo_signals import SAMPLE_RATE, compute_erle_db, generate_speech, simulate_echo
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import tapwise as tw
from tapwise.tasks.echo import network
from tapwise.tasks.echo.stream import EchoStream


def simulate_distorted_echo(far, rate=SAMPLE_RATE):
    noise = 3e-5 * np.random.default_rng(9).standard_normal(len(far))
    return simulate_echo(0.08 * np.tanh(far / 0.08), rate=rate) + noise


def cancel_echo(far, mic, rate=SAMPLE_RATE, **options):
    return tw.cancel_echo(far, mic, sample_rate=rate, highpass=False, **options).cleaned


def test_the_compiled_network_follows_its_equations():
    weights, states = network.load_network_weights(), np.zeros((2, 16, 32))

    def apply_dense(layer, *inputs):
        return layer[:, :-32] @ np.vstack(inputs) + layer[:, -32:]

    def update_state(state, layer, inputs):
        gate, candidate = np.split(apply_dense(layer, inputs), 2)
        state += expit(gate) * (candidate - state)

    far = generate_speech(1, 0.4)
    mic = simulate_echo(far) + generate_speech(2, 0.4)
    stream = EchoStream(SAMPLE_RATE, 1, highpass=True, suppress=True)
    suppressor = stream.state.suppressor
    for blocks in zip(far.reshape(-1, 128), mic.reshape(-1, 128), strict=True):
        stream.process_samples(*blocks, np.empty(128))
        inputs = apply_dense(weights.input, suppressor.features).clip(0)
        update_state(states[0], weights.first_recurrent, inputs)
        mixed = states[0].reshape(2, 8, 32) @ weights.band_mixing
        hidden = apply_dense(weights.hidden, inputs, states[0], *mixed).clip(0)
        update_state(states[1], weights.second_recurrent, hidden)
        means = states[1].mean(axis=1, keepdims=True).repeat(32, axis=1)
        head = apply_dense(weights.head, hidden, states[1], means).clip(0)
        logits = apply_dense(weights.output, head)
        assert_allclose(suppressor.activations[network.LOGITS :], logits, atol=2e-3)
        assert stream.near_end_probability == pytest.approx(expit(logits[1].mean()), abs=1e-4)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_nonlinear_echo_is_suppressed_within_20_ms_of_latency(rate):
    far = generate_speech(1, 5, rate)
    mic = simulate_distorted_echo(far, rate)
    linear_db, suppressed_db = (
        compute_erle_db(mic, cancel_echo(far, mic, rate, suppress=suppress), 3 * rate)
        for suppress in (False, True)
    )
    assert suppressed_db > linear_db + 15
    assert tw.EchoCanceller(sample_rate=rate).latency <= 0.02 * rate


def test_near_end_speech_passes_during_double_talk():
    far, near = generate_speech(1), generate_speech(2)
    near[: 5 * SAMPLE_RATE] = 0
    output = cancel_echo(far, simulate_distorted_echo(far) + near)
    assert compute_erle_db(near, output - near) > 10


@pytest.mark.parametrize(("far_scale", "mic_scale"), [(1e-5, 1), (1, 1e-5), (2**31, 2**31)])
def test_levels_change_only_the_scale_of_the_output(far_scale, mic_scale):
    far = generate_speech(1, 3)
    mic = simulate_distorted_echo(far) + generate_speech(2, 3)
    scaled = cancel_echo(far_scale * far, mic_scale * mic) / mic_scale
    assert tw.metrics.reduction_db(mic, scaled - cancel_echo(far, mic)) > 30


def test_the_microphone_passes_unchanged_while_there_is_no_echo():
    far, near = generate_speech(1), generate_speech(2)
    assert_allclose(cancel_echo(0 * far, near), near, atol=1e-6)
    last = slice(-3 * SAMPLE_RATE, None)
    assert_allclose(cancel_echo(far, near)[last], near[last], atol=1e-6)


def test_an_unconfirmed_delay_is_withdrawn_and_the_microphone_passes_unchanged():
    far, near = generate_speech(1, 10), generate_speech(2, 10)
    near[:SAMPLE_RATE] += 0.5 * simulate_echo(far)[:SAMPLE_RATE]  # a peak, but no lasting ERLE
    last = slice(-2 * SAMPLE_RATE, None)
    assert_allclose(cancel_echo(far, near)[last], near[last], atol=1e-6)


def test_an_unconfirmed_delay_is_kept_while_the_microphone_is_gated():
    far, near = generate_speech(1, 10), generate_speech(2, 10)
    mic = near + 0.5 * simulate_echo(far)
    mic[SAMPLE_RATE:] = 1e-3 * near[SAMPLE_RATE:]
    stream = EchoStream(SAMPLE_RATE, 1, highpass=False, suppress=True)
    stream.process_samples(far, mic, np.empty(len(mic)))
    assert stream.delay is None
    assert stream.peak_lag == pytest.approx(640, abs=4)


@pytest.mark.parametrize("suppress", [False, True])
@pytest.mark.parametrize("length", [52222, 53333, 55555, 58888])
def test_the_erle_holds_to_the_last_sample_of_a_recording(length, suppress):
    far = generate_speech(1, 4)
    mic = simulate_echo(far) + 2e-5 * np.random.default_rng(9).standard_normal(len(far))
    expected = cancel_echo(far, mic, suppress=suppress)[length - 320 : length]
    output = cancel_echo(far[:length], mic[:length], suppress=suppress)[-320:]
    assert tw.metrics.reduction_db(output, expected) == pytest.approx(0, abs=1.5)


def test_comfort_noise_stays_just_below_the_background_noise():
    far = generate_speech(1)
    far[: 2 * SAMPLE_RATE] = 0
    noise = 1e-3 * np.random.default_rng(2).standard_normal(len(far))
    output = cancel_echo(far, simulate_distorted_echo(far) + noise)
    levels_db = tw.metrics.decibels(np.mean(output[-32000:].reshape(-1, 1600) ** 2, axis=1) / 1e-6)
    assert levels_db.min() > -15
    assert np.median(levels_db) < 0


def test_digital_silence_stays_silent():
    far = generate_speech(1, 1)
    assert_array_equal(abs(cancel_echo(far, 0 * far)) < 1e-12, True)
