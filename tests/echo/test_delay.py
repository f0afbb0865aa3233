import numpy as np
import pytest
from scipy.signal import lfilter

from tapwise.dsp.delay import estimate_delay


def generate_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def create_delayed_pair(signal, lag, margin=3000):
    return signal[..., margin:-margin], signal[..., margin - lag : -margin - lag]


@pytest.mark.parametrize("lag", [-2000, -5, 0, 1, 700])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_lag_is_found_in_coloured_noise_with_offsets_at_any_scale(lag, scale):
    x, d = create_delayed_pair(lfilter([1], [1, -0.95], generate_noise(0, 16000)), lag)
    delay = estimate_delay(scale * (x + 500), scale * (generate_noise(1, len(d)) - 0.5 * d - 90))
    assert (delay.lag, delay.found) == (lag, True)


def test_weak_complex_channel_is_detected_beside_a_strong_unrelated_one():
    x, d = create_delayed_pair(generate_noise(0, 9000) + 1j * generate_noise(1, 9000), 11)
    delay = estimate_delay(np.stack([1e6 * generate_noise(2, len(x)), x]), 1j * d)
    assert (delay.lag, delay.found) == (11, True)


def test_long_signals_are_searched_by_frames_within_the_lag_range():
    x, d = create_delayed_pair(generate_noise(0, 80000), 300)
    d = d + 3 * np.roll(x, 2000)
    assert estimate_delay(x, d).lag == 2000
    assert estimate_delay(x, d, earliest=0, latest=1000).lag == 300


def test_periodic_input_gives_the_smallest_causal_delay():
    x, d = create_delayed_pair(np.tile(generate_noise(0, 500), 100), 320)
    assert estimate_delay(x, d + generate_noise(1, len(d))).lag == 320


@pytest.mark.parametrize("length", [1, 50, 5000])
def test_unrelated_and_silent_signals_give_no_delay(length):
    assert not estimate_delay(generate_noise(0, length), generate_noise(1, length)).found
    assert estimate_delay(np.zeros(length), generate_noise(1, length)).confidence == 0


@pytest.mark.parametrize("length", [1, 800])
def test_short_burst_gives_a_delay_only_if_d_contains_it(length):
    for seed in range(10):
        x, noise = np.zeros(96000), generate_noise(seed, 96000)
        x[20000 : 20000 + length] = 1 + generate_noise(seed + 10, length) ** 3
        assert not estimate_delay(x, noise, earliest=-40000, latest=40000).found
        delay = estimate_delay(x, np.roll(x, 900) + 1e-3 * noise, earliest=-40000, latest=40000)
        assert (delay.lag, delay.found) == (900, True)


def test_signals_without_overlap_give_no_delay():
    x, d = generate_noise(0, 100000), generate_noise(1, 100000)
    x[10000:] = d[:90000] = 0
    assert estimate_delay(x, d, earliest=0, latest=100).confidence == 0
