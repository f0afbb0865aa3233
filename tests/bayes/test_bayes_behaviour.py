"""Properties of `sparse_bayes` beyond those that the shared suite checks for every recipe."""

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import toeplitz
from scipy.signal import firwin, lfilter, sawtooth
from signals import SYSTEM, errors_in_pieces, experiment, misalignment_db, through, white

import tapwise as tw

TIME = np.arange(30_000)
STRESS_INPUTS = {
    "silence": 0 * TIME,
    "tone": np.sin(0.3 * TIME),
    "dc": 1 + 0 * TIME,
    "clipping": np.clip(lfilter([1], [1, -1.3, 0.6], white(len(TIME))) * 100, -1, 1),
    "120 dB up": 1e6 * white(len(TIME)),
    "120 dB down": 1e-6 * white(len(TIME)),
    "fade": white(len(TIME)) * 0.99**TIME,
}


def create_filter(taps=16, **options):
    return tw.Filter(tw.sparse_bayes(), taps, **options)


def draw_impulsive_noise(samples, seed=1):
    is_impulse = np.random.default_rng(seed).random(samples) < 0.05
    return white(samples, seed=seed + 1) * np.where(is_impulse, np.sqrt(20), 0.1)


def draw_colored_noise(samples, seed=0):
    return lfilter([1], [1, -1.3, 0.6], white(samples, seed=seed))


def test_msd_is_within_3_db_of_oracle_least_squares():
    system, errors = np.eye(16)[3] * 0.8 - np.eye(16)[9] * 0.6, []
    for seed in range(0, 120, 3):
        f, x = create_filter(), white(2000, seed=seed)
        f.process(x, through(system, x) + draw_impulsive_noise(2000, seed + 1))
        errors.append(np.sum((f.weights - system) ** 2))
    assert np.mean(errors) < 2 * (2 * 0.01 / 1900)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("training_length", [0, 1000])
@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("input_name", STRESS_INPUTS)
def test_filter_converges_to_a_new_path_after_stress_input(
    input_name, noise, training_length, dtype
):
    f, x = create_filter(dtype=dtype), np.append(white(training_length), STRESS_INPUTS[input_name])
    d = through(SYSTEM, x) + noise * white(len(x), seed=1)
    assert abs(f.process(x, d).output).max() <= 4 * abs(d).max()
    f.process(np.zeros(16), np.zeros(16), adapt=False)
    x, d = experiment(2000, noise=0.01)
    f.process(x, -d)
    assert misalignment_db(f, -SYSTEM) < -40


@pytest.mark.parametrize("gain", [0, 1e-6, 1e6])
def test_filter_tracks_a_jump_in_path_gain(gain):
    f, (x, d) = create_filter(), experiment(8000, noise=0.01)
    f.process(x, np.where(np.arange(8000) < 4000, gain, 1) * d)
    assert misalignment_db(f) < -40


def test_filter_does_not_fit_noise_during_weak_input():
    f, x = create_filter(), white(1300) * np.where(np.arange(1300) < 1000, 1e-3, 1)
    history = f.record(x, through(SYSTEM, x) + draw_impulsive_noise(1300)).weights
    assert np.sum(history**2, axis=0).max() < 2 * SYSTEM @ SYSTEM
    assert misalignment_db(f) < -20


@pytest.mark.parametrize("drift", [1e-6, 1e-4])
def test_tracking_msd_is_within_3_db_of_an_oracle_kalman_filter(drift):
    rng, x = np.random.default_rng(3), white(20_000)
    system = np.zeros((16, len(x)))
    system[::4] = 0.5 + np.cumsum(rng.normal(0, np.sqrt(drift), (4, len(x))), axis=1)
    d = np.sum(toeplitz(x, np.zeros(16)).T * system, axis=0) + 0.1 * white(len(x), seed=1)
    errors = np.sum((create_filter().record(x, d).weights - system) ** 2, axis=0)
    kalman_msd = 4 * np.sqrt(drift * 0.01)
    assert errors[5000:].mean() < 2 * kalman_msd


@pytest.mark.parametrize("task", ["prediction", "too few taps"])
def test_error_approaches_the_wiener_filter_under_model_mismatch(task):
    x = draw_colored_noise(6000)
    d = np.roll(x, -1) if task == "prediction" else through(white(40, seed=1), x)
    regressors = toeplitz(x, np.zeros(16))
    least_squares_error = d - regressors @ np.linalg.lstsq(regressors, d)[0]
    assert (
        tw.metrics.reduction_db(
            create_filter().process(x, d).error[3000:], least_squares_error[3000:]
        )
        < 0.5
    )


def test_noise_burst_is_not_detected_as_a_path_change():
    f, (x, d) = create_filter(), experiment(5000, noise=0.01)
    f.process(x, d + 3 * white(5000, seed=5) * (np.arange(5000) > 3000))
    assert misalignment_db(f) < -45


def test_inputs_may_differ_in_scale_and_start_time():
    x, system = (
        np.array([draw_colored_noise(5000, seed) for seed in range(3)]),
        white((3, 7), seed=4),
    )
    x[0, :2000] = 0
    d = sum(map(through, system, x, strict=False)) + 0.05 * white(5000, seed=5)
    f, units = create_filter(7, inputs=3), np.array([[1.0], [1e-4], [1e3]])
    f.process(x * units, d)
    assert tw.metrics.misalignment_db(f.weights * units, system) < -45


def test_initial_weights_are_kept_if_correct_and_replaced_if_wrong():
    x, d = experiment(2000)
    assert abs(create_filter(8, weights=SYSTEM).process(x, d).error).max() < 0.01
    f = create_filter(8, weights=-1e4 * SYSTEM)
    f.process(x, d)
    assert misalignment_db(f) < -50


@given(st.lists(st.integers(0, 500), max_size=8), st.integers(2, 9), st.integers(1, 70))
def test_masked_samples_change_no_weight_for_any_chunking(boundaries, period, taps):
    (x, d), adapt = experiment(500), np.arange(500) % period > 0
    unchunked = create_filter(taps).record(x, d, adapt=adapt)
    assert_array_equal(np.diff(unchunked.weights)[:, ~adapt[:-1]], 0)
    products = toeplitz(x, np.zeros(taps)).T * unchunked.weights
    assert_allclose(unchunked.output, products.sum(axis=0), atol=1e-12)
    assert_allclose(
        errors_in_pieces(create_filter(taps), x, d, boundaries, adapt), unchunked.error, atol=1e-10
    )


def test_filter_converges_when_every_block_ends_on_a_masked_sample():
    f, (x, d) = create_filter(), experiment(2000)
    f.process(x, d, adapt=np.arange(2000) % 2 == 0)
    assert misalignment_db(f) < -50


@pytest.mark.parametrize("model", ["D.2", "D.5", "D.8"])
def test_filter_identifies_a_line_echo_path_from_speech(recordings, model):
    x = soundfile.read(recordings / "speech" / "codec2_big_dog.wav")[0]
    f, path = create_filter(512), tw.systems.G168(model, delay=100, taps=512).weights
    echo = through(path, x)
    f.process(x, echo + 0.3 * echo.std() * draw_impulsive_noise(len(x)))
    assert misalignment_db(f, path) < -15


EDGE_INPUTS = {
    "square": np.where(TIME % 900 < 450, 1.0, -1.0),
    "pulses": 1.0 * (TIME % 700 == 50),
    "held binary": np.repeat(np.sign(white(1500)), 20),
    "sawtooth": sawtooth(0.01 * TIME),
    "bursts": white(len(TIME)) * (TIME % 4000 < 100),
}


@pytest.mark.parametrize("level", [1e-6, 1e3])
@pytest.mark.parametrize("input_name", EDGE_INPUTS)
def test_filter_converges_like_nlms_on_input_made_of_edges(input_name, level):
    x = level * EDGE_INPUTS[input_name]
    clean = through(np.pad(SYSTEM, (20, 0)), x)
    d = clean + 0.01 * clean.std() * white(len(x), seed=1)
    bayes, nlms = (
        (tw.Filter(algorithm, 40).process(x, d).output - clean)[15_000:]
        for algorithm in (tw.sparse_bayes(), tw.nlms())
    )
    assert tw.metrics.reduction_db(bayes, nlms) < 3


@pytest.mark.parametrize("half_period", [100, 300])
def test_weights_converge_on_a_square_wave(half_period):
    f, x = create_filter(), np.resize(np.repeat([1.0, -1.0], half_period), 100_000)
    f.process(x, through(SYSTEM, x) + 0.005 * white(len(x)))
    assert misalignment_db(f) < -40


@pytest.mark.parametrize(("taps", "bandwidth"), [(16, 0.25), (64, 0.5), (48, 0.1)])
def test_error_reaches_the_noise_on_band_limited_input_with_impulses(taps, bandwidth):
    x = through(firwin(101, bandwidth), white(30_000))
    clean = through(white(taps, seed=2) * 0.9 ** np.arange(taps), x)
    d = clean + 1e-4 * clean.std() * white(len(x), seed=1)
    d[1000::700] += clean.std()
    output = create_filter(taps).process(x, d).output
    assert tw.metrics.reduction_db(clean[-4000:], (output - clean)[-4000:]) > 80


@pytest.mark.parametrize("scale", [1, 1e3])
def test_error_reaches_the_noise_on_two_band_limited_inputs(scale):
    x = np.array([through(firwin(101, 0.25), white(40_000, seed=seed)) for seed in (3, 4)])
    clean = through(white(16, seed=5), x[0]) + through(white(16, seed=6), x[1])
    d = clean + 1e-4 * clean.std() * white(len(clean), seed=1)
    output = tw.Filter(tw.sparse_bayes(), 16, inputs=2).process(x * [[scale], [1]], d).output
    assert tw.metrics.reduction_db(clean[-4000:], (output - clean)[-4000:]) > 80


@given(st.lists(st.integers(0, 3000), max_size=6))
def test_refinement_does_not_depend_on_chunking_or_masked_targets(boundaries):
    x, adapt = through(firwin(101, 0.25), white(3000)), np.arange(3000) % 50 > 0
    d = through(SYSTEM, x) + 1e-5 * white(3000, seed=1)
    expected = create_filter().process(x, d, adapt=adapt).error[adapt]
    errors = errors_in_pieces(create_filter(), x, np.where(adapt, d, 9), boundaries, adapt)
    assert_allclose(errors[adapt], expected, atol=1e-9)
    assert expected[-500:].std() < 3e-5
