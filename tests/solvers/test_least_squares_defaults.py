"""Accuracy and robustness of RLS, the lattice and affine projection with default settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat
from scipy.linalg import toeplitz
from scipy.signal import lfilter, resample_poly

import tapwise as tw
from tapwise.engines.ud_factor import pack_factor
from tapwise.io.migrations.solvers import factor_inverse_correlation
from tapwise.metrics import misalignment_db, reduction_db

TAPS = 32
SYSTEM = np.random.default_rng(0).standard_normal(TAPS) * 0.85 ** np.arange(TAPS)

both_least_squares = pytest.mark.parametrize("recipe", [tw.rls, tw.lattice_rls])


def draw_white(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count)


def apply_system(x, snr_db):
    """Return the system's noiseless output, and d."""
    clean = lfilter(SYSTEM, 1, x)
    return clean, clean + clean.std() * 10 ** (-snr_db / 20) * draw_white(len(x), seed=99)


@pytest.mark.parametrize(
    ("recipe", "dtype"), [(tw.rls, float), (tw.rls, np.float32), (tw.lattice_rls, float)]
)
def test_oversampled_input_after_a_fade_in_gives_bounded_weights(recipe, dtype):
    x = resample_poly(draw_white(5000), 6, 1) * np.minimum(1, np.geomspace(1e-8, 1e80, 30_000))
    clean, d = apply_system(x, snr_db=40)
    f = tw.Filter(recipe(), TAPS, dtype=dtype)
    output = f.process(x, d).output
    assert abs(output).max() < 2 * abs(d).max()
    assert reduction_db(clean[10_000:], (output - clean)[10_000:]) > 50
    assert misalignment_db(f.weights, SYSTEM) < 3


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_rls_keeps_its_weights_through_a_long_tone_and_silence(dtype):
    x = np.r_[draw_white(3000), np.sin(0.3 * np.arange(60_000)), np.zeros(20_000)]
    f = tw.Filter(tw.rls(), TAPS, dtype=dtype)
    f.process(x, apply_system(x, snr_db=20)[1])
    assert misalignment_db(f.weights, SYSTEM) < -20


def test_lattice_is_stable_through_a_million_samples_of_speech_tone_and_silence():
    speech = tw.Scenario(SYSTEM, input=tw.signals.SpeechLike(), samples=100_000).draw(0).x
    x = np.r_[speech, np.sin(0.3 * np.arange(450_000)), np.zeros(440_000), speech[:10_000]]
    clean, d = apply_system(x, snr_db=30)
    f = tw.Filter(tw.lattice_rls(), TAPS)
    output = f.process(x, d).output
    assert abs(output).max() < 2 * abs(d).max()
    assert reduction_db(clean, output - clean) > 40
    assert misalignment_db(f.weights, SYSTEM) < -25


@both_least_squares
def test_weights_are_kept_while_the_input_is_below_the_noise(recipe):
    x = draw_white(30_000) * np.where(np.arange(30_000) < 3000, 1, 1e-2)
    f = tw.Filter(recipe(), TAPS)
    f.process(x, apply_system(x, snr_db=20)[1])
    assert misalignment_db(f.weights, SYSTEM) < -35


@both_least_squares
@pytest.mark.parametrize("snr_db", [10, 40])
def test_default_tracks_a_path_change_as_fast_as_the_textbook_recursion(recipe, snr_db):
    x = lfilter([1], [1, -0.9], draw_white(9000))
    clean, d = np.where(np.arange(9000) < 4000, 1, -1) * apply_system(x, snr_db)
    default, textbook = (
        (tw.Filter(recipe(eps=eps), TAPS).process(x, d).output - clean)[6000:]
        for eps in (None, 1e-3)
    )
    assert reduction_db(default, textbook) < 0.5


def test_lattice_is_unbiased_after_a_masked_start():
    x = lfilter([1], [1, -0.9], draw_white(3000))
    d, adapt = apply_system(x, snr_db=70)[1], np.arange(3000) >= 100
    lattice, rls = (tw.Filter(recipe(), TAPS) for recipe in (tw.lattice_rls, tw.rls))
    for f in (lattice, rls):
        f.process(x, d, adapt=adapt)
    assert misalignment_db(lattice.weights, SYSTEM) < misalignment_db(rls.weights, SYSTEM) + 3


@pytest.mark.parametrize("recipe", [tw.rls, tw.lattice_rls, tw.apa, tw.fdaf, tw.sparse_bayes])
def test_assigned_weights_filter_exactly_and_adaptation_resumes_from_them(recipe):
    x = draw_white(4000)
    clean, f = lfilter(SYSTEM, 1, x), tw.Filter(recipe(), TAPS)
    f.process(x[:1003], -clean[:1003])
    f.weights = SYSTEM
    assert_allclose(f.process(x[1003:1200], clean[1003:1200], adapt=False).error, 0, atol=1e-12)
    assert_allclose(f.process(x[1200:], clean[1200:]).error, 0, atol=1e-3)


def test_rls_without_forgetting_equals_least_squares_on_an_ill_conditioned_problem():
    x = lfilter([1], np.poly([0.9] * 3), draw_white(800))
    regressors, d = toeplitz(x, np.zeros(8)), lfilter(SYSTEM[:8], 1, x) + 1e-3 * draw_white(800, 1)
    f = tw.Filter(tw.rls(forgetting=1), 8)
    f.process(x, d)
    assert_allclose(f.weights, np.linalg.lstsq(regressors, d)[0], atol=1e-6)


def test_rls_matches_least_squares_on_a_robot_arm(recordings):
    u, y = loadmat(recordings / "records/robotArm.mat")["robotArm"].T
    x, is_training = np.array([u, np.r_[0, y[:-1]]]), np.isin(np.arange(len(y)), range(8, 800))
    regressors = np.hstack([toeplitz(row, np.zeros(8)) for row in x])
    expected = y - regressors @ np.linalg.lstsq(regressors[is_training], y[is_training])[0]
    error = tw.Filter(tw.rls(forgetting=1), 8, inputs=2).process(x, y, adapt=is_training).error
    assert reduction_db(error[800:], expected[800:]) < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_polynomial_rls_does_not_burst_from_a_cold_start(seed):
    source, noise = draw_white((2, 1500, 2), seed) @ [1, 1j]
    x = lfilter([0.1, 0.2, 0.1], 1, source)
    d = lfilter([1, 0.3j], 1, x - 0.1 * x * abs(x) ** 2) + 1e-3 * noise
    f = tw.Filter(tw.memory_polynomial(tw.rls(), order=7), 5, dtype=complex)
    output, error = f.process(x, d)
    assert abs(output).max() < 2 * abs(d).max()
    assert reduction_db(error[500:], 1e-3 * noise[500:]) < 1.5


@pytest.mark.parametrize("recipe", [tw.rls, tw.apa])
def test_correntropy_loss_gains_15_db_in_impulsive_noise(recipe):
    x = lfilter([1], [1, -0.9], draw_white(6000))
    is_impulse = np.random.default_rng(1).random(6000) < 0.05
    d = lfilter(SYSTEM, 1, x) + draw_white(6000, seed=2) * np.where(is_impulse, 20**0.5, 0.1)
    plain, robust = (
        tw.Filter(algorithm, TAPS).record(x, d, every=50).weights.T[80:] - SYSTEM
        for algorithm in (recipe(), recipe(loss=tw.losses.Correntropy()))
    )
    assert reduction_db(plain.ravel(), robust.ravel()) > 15


def test_migration_factors_an_inverse_correlation_with_a_silent_channel():
    values = draw_white((9, 9, 2)) @ [1, 1j] * (np.arange(9) % 3 > 0)[:, None]
    inverse = values @ values.conj().T
    factor, diagonal = factor_inverse_correlation(inverse)
    assert_allclose(factor * diagonal @ factor.conj().T, inverse, atol=1e-12)
    assert_allclose(pack_factor(9, factor.dtype, np.eye(9)), pack_factor(9, factor.dtype))


@pytest.mark.parametrize("noise_gain", [1, 0.01])
def test_rls_tracks_a_path_change_after_the_level_drops(noise_gain):
    rng, is_early = np.random.default_rng(0), np.arange(20_000) < 3000
    x = rng.standard_normal(20_000) * np.where(is_early, 1, 0.01)
    system = np.array([0.5, -0.3, 0.2, 0.1])
    d = np.convolve(x, system)[:20_000] * np.where(np.arange(20_000) < 16_000, 1, -1)
    d += 1e-3 * rng.standard_normal(20_000) * np.where(is_early, 1, noise_gain)
    f = tw.Filter(tw.rls(), 4)
    f.process(x, d)
    assert tw.metrics.misalignment_db(f.weights, -system) < -25
