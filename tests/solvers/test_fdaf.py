from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import tapwise as tw


def draw_noise(seed, *shape, dtype=float):
    values = np.random.default_rng(seed).standard_normal((2, *shape))
    return values[0] + 1j * values[1] if dtype is complex else values[0]


def apply_responses(responses, x):
    pairs = zip(np.atleast_2d(responses), np.atleast_2d(x), strict=True)
    return sum(lfilter(response, 1, channel) for response, channel in pairs)


def compute_misalignment_db(estimate, system):
    return 20 * np.log10(np.linalg.norm(estimate - system) / np.linalg.norm(system))


def run_multidelay_filter(x, d, taps, block, step, eps):
    """The recursion for a real signal, on a plain DFT matrix of bins half a step off the grid."""
    frame_length, partitions = 2 * block, -(-taps // block)
    dft = np.exp(-1j * np.outer(np.pi * (np.arange(block) + 0.5) / block, np.arange(frame_length)))
    padded = np.r_[np.zeros(partitions * block + block), x]
    w, output, mean_power = np.zeros(taps), np.zeros(len(d)), 0
    for stop in range(block, len(d) + 1, block):
        current = slice(stop - block, stop)
        output[current] = lfilter(w, 1, x[:stop])[current]
        error = dft @ np.r_[np.zeros(block), d[current] - output[current]]
        starts = stop + (partitions - 1 - np.arange(partitions)) * block
        spectra = np.array([dft @ padded[start : start + frame_length] for start in starts])
        power = np.mean(abs(spectra) ** 2, axis=0) / frame_length
        power = np.convolve(np.pad(power, 1, "edge"), [0.25, 0.5, 0.25], "valid")
        mean_power = mean_power + block / (taps + block) / 2 * (power - mean_power)
        gradients = spectra.conj() * error / ((taps + block) * np.maximum(mean_power, power) + eps)
        w += step * ((gradients @ dft.conj()).real[:, :block] / block).ravel()[:taps]
    return output, w


def test_fdaf_matches_its_equations():
    x = lfilter([1], [1, -0.8], draw_noise(0, 1920))
    d = apply_responses(draw_noise(1, 300), x) + draw_noise(2, 1920)
    output, weights = run_multidelay_filter(x, d, taps=300, block=64, step=0.7, eps=5.0)

    f = tw.Filter(tw.fdaf(step=0.7, block=64, eps=5.0), taps=300)

    assert_allclose(f.process(x, d).output, output, atol=1e-10)
    assert_allclose(f.weights, weights, atol=1e-12)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("taps", "block"), [(1, None), (700, None), (300, 100), (1500, 1024)])
def test_frozen_fdaf_equals_convolution(dtype, taps, block):
    weights, x = draw_noise(0, 2, taps, dtype=dtype), draw_noise(1, 2, 3001, dtype=dtype)
    f = tw.Filter(tw.fdaf(block=block), taps, inputs=2, weights=weights)
    output = f.process(x, np.zeros(3001), adapt=False).output
    assert_allclose(output, apply_responses(weights, x), atol=1e-10)
    assert_array_equal(f.weights, weights)


@given(
    boundaries=st.lists(st.integers(0, 2500), max_size=8), block=st.sampled_from([7, 100, 128, 600])
)
def test_fdaf_is_invariant_to_chunking_and_copying(boundaries, block):
    x, adapt = draw_noise(0, 2, 2500), draw_noise(1, 2500) > -1
    d = apply_responses(draw_noise(2, 2, 200), x)
    unchunked, f = (tw.Filter(tw.fdaf(block=block), taps=400, inputs=2) for _ in range(2))
    expected, errors = unchunked.process(x, d, adapt=adapt).error, []
    for a, b in pairwise([0, *sorted(boundaries), 2500]):
        errors.append(f.process(x[:, a:b], d[a:b], adapt=adapt[a:b]).error)
        f = f.copy()
    assert_allclose(np.concatenate(errors), expected, atol=1e-9)
    assert_allclose(f.weights, unchunked.weights, atol=1e-10)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("x_scale", "d_scale"), [(1, 1), (1e-6, 1e6), (1e6, 1e-6)])
def test_fdaf_identifies_two_colored_inputs_at_any_scale(dtype, x_scale, d_scale):
    system = draw_noise(0, 2, 200, dtype=dtype)
    x = lfilter([1], [1, -0.9], draw_noise(1, 2, 20000, dtype=dtype))
    f = tw.Filter(tw.fdaf(), taps=200, inputs=2, dtype=dtype)
    f.process(x_scale * x, d_scale * apply_responses(system, x))
    assert compute_misalignment_db(f.weights * x_scale / d_scale, system) < -50


@pytest.mark.parametrize("pause_gain", [0, 1e-4, 1e-3])
def test_fdaf_does_not_fit_noise_during_weak_input(pause_gain):
    system, x = draw_noise(0, 128) / 10, draw_noise(1, 30000)
    x[:8000] *= pause_gain
    x[16000:] *= pause_gain
    f = tw.Filter(tw.fdaf(), taps=128)
    f.process(x, apply_responses(system, x) + 0.03 * draw_noise(2, 30000))
    assert compute_misalignment_db(f.weights, system) < -30


def test_fdaf_cancels_a_tone_with_bounded_weights():
    x = np.sin(0.3 * np.arange(50000))
    f = tw.Filter(tw.fdaf(), taps=512)
    error = f.process(x, np.roll(x, 3) + 0.01 * draw_noise(0, 50000)).error
    assert error[-5000:].std() < 0.015
    assert np.linalg.norm(f.weights) < 1


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("taps", [11, 49, 70, 300])
def test_fdaf_is_stable_on_tones_of_any_frequency(dtype, taps):
    system, time = draw_noise(0, taps, dtype=dtype), np.arange(10_000)
    for frequency in np.linspace(0.2, 3.1, 60):
        x = np.exp(1j * frequency * time) if dtype is complex else np.cos(frequency * time)
        d = apply_responses(system, x)
        error = tw.Filter(tw.fdaf(), taps, dtype=dtype).process(x, d).error
        assert error[-1000:].std() < 0.01 * d.std(), frequency


def test_default_fdaf_converges_as_fast_as_nlms_on_white_input():
    system, x = draw_noise(0, 800), draw_noise(1, 10_000)
    filters = tw.Filter(tw.fdaf(), taps=800), tw.Filter(tw.nlms(), taps=800)
    for f in filters:
        f.process(x, apply_responses(system, x))
    fdaf_db, nlms_db = (compute_misalignment_db(f.weights, system) for f in filters)
    assert fdaf_db < nlms_db + 4


def test_fdaf_converges_on_a_sharp_resonance():
    lags, x = np.arange(400), draw_noise(0, 12000)
    system = 0.985**lags * np.sin(0.4 * lags)
    f = tw.Filter(tw.fdaf(), taps=400)
    f.process(x, apply_responses(system, x))
    assert compute_misalignment_db(f.weights, system) < -40


@given(boundaries=st.lists(st.integers(0, 4000), max_size=6))
def test_fdaf_does_not_burst_after_a_quiet_start_for_any_chunking(boundaries):
    x = draw_noise(0, 4000) * np.where(np.arange(4000) < 2100, 1e-5, 1)
    d = apply_responses(draw_noise(1, 256) / 16, x) + 0.01 * draw_noise(2, 4000)
    expected, f = tw.Filter(tw.fdaf(), taps=256).process(x, d).output, tw.Filter(tw.fdaf(), 256)
    chunks = pairwise([0, *sorted(boundaries), 4000])
    assert_allclose(
        np.hstack([f.process(x[a:b], d[a:b]).output for a, b in chunks]), expected, atol=1e-9
    )
    assert abs(expected).max() < 2 * abs(d).max()


def test_masked_block_end_postpones_the_update():
    system, x = draw_noise(0, 32), draw_noise(1, 6000)
    adapt = np.arange(6000) % 2 == 0
    f = tw.Filter(tw.fdaf(block=32), taps=32)
    history = f.record(x, np.where(adapt, apply_responses(system, x), 1e3), adapt=adapt).weights
    assert not np.diff(history)[:, ~adapt[:-1]].any()
    assert compute_misalignment_db(f.weights, system) < -40


@pytest.mark.parametrize("settings", [{"step": 2}, {"block": 0}, {"block": 2.5}, {"eps": -1}])
def test_invalid_parameter_is_named_in_the_error(settings):
    with pytest.raises(tw.ParameterError, match=next(iter(settings))):
        tw.fdaf(**settings)


def test_oversized_spectra_are_refused():
    with pytest.raises(tw.ParameterError, match="block nearer to the number of taps"):
        tw.Filter(tw.fdaf(block=1), taps=1 << 20)
