import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import j0
from scipy.stats import kstest

from tapwise import DataError, ParameterError
from tapwise.scenarios import Scenario, signals, systems

SILENCE = signals.Gaussian(variance=0)


def draw_samples(signal, trials=100, samples=2000):
    return signal.draw(np.random.default_rng(1), trials, range(samples))


@pytest.mark.parametrize(
    "signal",
    [
        signals.Gaussian(variance=2, correlation=0.8),
        signals.Gaussian(correlation=-0.5, noncircularity=0.6),
        signals.Autoregressive(coefficients=[0.9, -0.5, 0.2], variance=3),
        signals.SpeechLike(),
        signals.Uniform(variance=0.1, noncircularity=0),
        signals.Binary(variance=4),
        signals.Impulsive(noncircularity=0.9),
        signals.AlphaStable(alpha=2, scale=0.5),
        signals.Recording(np.exp(0.3j * np.arange(500) ** 1.1) + 0.5, variance=2),
        signals.CallableSignal(lambda rng, length: np.diff(rng.laplace(size=length + 1)), gain=2),
    ],
    ids=lambda signal: type(signal).__name__,
)
def test_signal_samples_match_their_autocorrelation(signal):
    x = draw_samples(signal)
    tolerance = 0.04 * signal.compute_autocorrelation(1)[0].real
    for lag in range(6):
        late, early = x[:, lag:], x[:, : x.shape[1] - lag]
        assert (
            abs(np.mean(late * early.conj()) - signal.compute_autocorrelation(6)[lag]) < tolerance
        )
        assert (
            abs(np.mean(late * early) - signal.compute_pseudo_autocorrelation(6)[lag]) < tolerance
        )


def test_autoregressive_signal_is_stationary_from_the_first_sample():
    x = draw_samples(signals.Autoregressive(coefficients=[1.3, -0.6]), trials=20000, samples=4)
    assert_allclose(x.var(axis=0), 1, atol=0.04)


@pytest.mark.parametrize("noncircularity", [None, 0.5])
@pytest.mark.parametrize(
    "kind", [signals.Gaussian, signals.Uniform, signals.Binary, signals.Impulsive]
)
def test_gaussian_mixture_matches_the_fourth_moment(kind, noncircularity):
    signal = kind(variance=0.5, noncircularity=noncircularity)
    mixture = signal.build_gaussian_mixture()
    means, variances = mixture.means[:, 0], mixture.covariances[:, 0, 0]
    expected = mixture.weights @ (means**4 + 6 * means**2 * variances + 3 * variances**2)
    assert np.mean(draw_samples(signal).real ** 4) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("alpha", [0.7, 1.0, 1.5])
def test_alpha_stable_matches_its_characteristic_function(alpha):
    real = draw_samples(signals.AlphaStable(alpha=alpha, scale=0.3))
    circular = draw_samples(signals.AlphaStable(alpha=alpha, scale=0.3 * 2**0.5, noncircularity=0))
    for x in (real, circular.real, (circular * np.exp(0.25j * np.pi)).real):
        assert np.mean(np.cos(2 * x)) == pytest.approx(np.exp(-(0.6**alpha)), abs=0.01)


def test_burst_scales_only_its_sample_range():
    burst = signals.Burst(signals.Binary(), start=3, stop=5, gain=20)
    assert_array_equal(abs(Scenario([1, 2], input=burst, samples=6).draw().x), [1, 1, 1, 20, 20, 1])


def test_output_includes_the_input_history():
    h, g = np.array([1, 2j, 0.5]), np.array([0.3, 0, -1j])
    source = signals.Gaussian(noncircularity=0.3)
    trial = Scenario(systems.WidelyLinear(h, g), input=source, samples=5000).draw(seed=3)
    x = np.concatenate([trial.history, trial.x])
    expected = np.convolve(x, h, "valid") + np.convolve(x.conj(), g, "valid") + trial.noise
    assert_allclose(trial.d, expected, atol=1e-12)
    assert_array_equal(trial.response, [h, g])
    assert trial.history.all()


def test_random_systems_have_unit_energy_and_the_active_tap_count():
    rng = np.random.default_rng(2)
    sparse = systems.Sparse(taps=16, active=4).draw(rng, 2000)[:, 0]
    assert set(np.unique(sparse)) == {-0.5, 0, 0.5}
    assert_allclose(np.mean(sparse != 0, axis=0), 0.25, atol=0.04)
    blocks = systems.BlockSparse(taps=12, blocks=2, length=5).draw(rng, 50)[:, 0]
    assert_array_equal(np.count_nonzero(blocks, axis=1), 10)
    for responses in (sparse, blocks, systems.Dense(taps=7).draw(rng, 5)[:, 0]):
        assert_allclose(np.linalg.norm(responses, axis=1), 1)


def test_echo_paths_match_published_values():
    for path, sparseness in [
        (systems.DecayingEcho(), 0.8222),
        (systems.DecayingEcho(delay=96, decay=16.1), 0.7362),
    ]:
        assert (1 - abs(path.weights).sum() / 16) * 256 / 240 == pytest.approx(sparseness, abs=2e-4)
    line = systems.G168("D.2", delay=100, taps=512).weights
    assert (len(line), *np.flatnonzero(line)[[0, -1]]) == (512, 100, 163)
    assert line[100] == pytest.approx(-436 * 1.39e-5)


def test_switching_changes_at_its_index_and_pads_the_shorter_system():
    trial = Scenario(systems.Switching([[2], [0, 3]], at=[10]), noise=SILENCE, samples=20).draw()
    assert_allclose(trial.d, np.concatenate([2 * trial.x[:10], 3 * trial.x[9:-1]]))


def test_drifting_moves_only_active_taps():
    system = systems.Drifting([1.0, 0.0, -1.0], variance=1e-4)
    blocks = list(Scenario(system, samples=5000).draw_blocks(seed=0, trials=50))
    path = np.concatenate([block.response[:, 0] for block in blocks], axis=-1)
    assert_allclose(np.diff(path).var(axis=(0, 2)), [1e-4, 0, 1e-4], rtol=0.02)
    last = blocks[-1]
    assert_allclose(last.clean[:, -1], np.sum(path[..., -1] * last.x[:, :-4:-1], axis=1))


@pytest.mark.parametrize(
    ("system", "source"),
    [
        (systems.Sparse(taps=8, active=3, values="ones"), signals.Gaussian(correlation=0.7)),
        (systems.WidelyLinear([1, 1j], [0.5j, 1]), signals.Gaussian(noncircularity=0.8)),
    ],
)
def test_snr_db_scales_the_noise(system, source):
    scenario = Scenario(system, input=source, samples=300, snr_db=20)
    (block,) = scenario.draw_blocks(seed=0, trials=1000)
    assert block.clean.var() / block.noise.var() == pytest.approx(100, rel=0.04)


def test_scenario_is_hashable_and_picklable():
    scenario = Scenario(np.arange(3), input=signals.Recording(np.ones(4, "int16")), samples=9)
    assert {scenario} == {pickle.loads(pickle.dumps(scenario))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: systems.Sparse(taps=4, active=5), "active must be at most 4"),
        (lambda: systems.Dense(taps=4, values="gausian"), "did you mean 'gaussian'"),
        (lambda: systems.G168("D.1"), "choose from D.2"),
        (lambda: systems.WidelyLinear([1], [1, 2]), "pad the shorter"),
        (lambda: systems.Switching([[1], [2]], at=[]), "one sample for each"),
        (lambda: signals.Autoregressive(coefficients=[1.5]), "pole of radius 1.5"),
        (lambda: signals.Recording([0, 0]), "silent"),
        (lambda: Scenario([1, np.nan], samples=5), "nan at sample 1"),
        (lambda: Scenario([1], noise=0.1, samples=5), "noise must be something like"),
        (lambda: Scenario([1], samples=10**12), "samples must be at most"),
        (lambda: Scenario([1], samples=5, filter_taps=0), "filter_taps must be at least 1"),
        (lambda: Scenario([1], input=signals.Gaussian, samples=5), "Gaussian is a class"),
        (lambda: Scenario([1], input=lambda n: n, samples=5), r"arguments \(rng, length\)"),
        (lambda: Scenario([1], input=lambda rng, n: [1, 2], samples=5).draw(), "return 5 numbers"),
        (lambda: Scenario(lambda rng: [np.inf], samples=5), r"system\(rng\) is inf"),
        (lambda: systems.Fading([1], doppler=100), "doppler must be"),
        (lambda: Scenario([0], samples=5, snr_db=3), "snr_db needs"),
        (lambda: Scenario(systems.Switching([[1], [2]], at=[5]), samples=5), "after the last"),
    ],
)
def test_invalid_scenario_is_rejected(build, message):
    with pytest.raises((ParameterError, DataError), match=message):
        build()


def test_gaussian_samples_are_normal_and_independent():
    x = draw_samples(signals.Gaussian(variance=4), trials=2, samples=200_001) / 2
    assert kstest(x.ravel(), "norm").pvalue > 0.01
    assert np.mean(x**4) == pytest.approx(3, abs=0.05)
    assert abs(np.corrcoef([*x, *x**2]) - np.eye(4)).max() < 0.015  # the rows are drawn in pairs


def test_default_noise_is_circular_if_input_or_system_is_complex():
    real, circular = Scenario([1], samples=9), signals.Gaussian(noncircularity=0)
    expected = signals.Gaussian(variance=0.01, noncircularity=0)
    assert Scenario([1j], samples=9).noise == replace(real, input=circular).noise == expected
    assert Scenario([1], input=circular, samples=9, snr_db=10).noise.noncircularity == 0
    given = signals.Gaussian(variance=0.01)
    assert Scenario([1], input=circular, noise=given, samples=9).noise == real.noise == given


@pytest.mark.parametrize(("values", "energy"), [("signs", 1), ("gaussian", 1), ("ones", 3)])
def test_complex_random_systems_are_circular(values, energy):
    system = systems.Sparse(taps=8, active=3, values=values, is_complex=True)
    responses = system.draw(np.random.default_rng(0), 4000)[:, 0]
    assert_array_equal(np.count_nonzero(responses, axis=1), 3)
    assert_allclose(np.sum(abs(responses) ** 2, axis=1), energy)
    assert abs(np.sum(responses**2, axis=1).mean()) < 0.04 * energy


@pytest.mark.parametrize("k_factor", [0, 3])
def test_fading_taps_have_the_clarke_autocorrelation(k_factor):
    system = systems.Fading([2, 0, 1], doppler=0.01, k_factor=k_factor)
    blocks = Scenario(system, samples=700).draw_blocks(seed=0, trials=400)
    taps = np.concatenate([block.response[:, 0] for block in blocks], axis=-1)
    assert not taps[:, 1].any()
    for lag in (0, 20, 38, 61, 450):  # the last spans two blocks
        expected = (k_factor + j0(2 * np.pi * 0.01 * lag)) / (k_factor + 1)
        measured = np.mean(taps[..., lag:] * taps[..., : 700 - lag].conj(), axis=(0, 2))
        assert_allclose(measured[::2] / [4, 1], expected, atol=0.05)
    assert np.mean(taps[:, 0] * taps[:, 2].conj()) == pytest.approx(
        2 * k_factor / (k_factor + 1), abs=0.06
    )
    if not k_factor:
        assert kstest(abs(taps[:, 2, 350]) ** 2, "expon").pvalue > 0.01


def test_input_noise_changes_only_the_observed_input():
    scenario = Scenario([1, 2], samples=5000)
    clean, noisy = scenario.draw(), replace(scenario, input_noise=signals.Binary()).draw()
    assert_array_equal(noisy.d, clean.d)
    assert_allclose(abs(noisy.x - clean.x), 1)
    assert_allclose(abs(noisy.history - clean.history), 1)


def test_functions_serve_as_system_input_and_noise():
    trial = Scenario(
        lambda rng: [0, 2j],
        input=lambda rng, length: np.arange(length),
        noise=lambda rng, length: rng.choice([-1, 1], length),
        samples=4,
    ).draw()
    assert_array_equal(trial.x, [1, 2, 3, 4])
    assert_array_equal(trial.d - trial.noise, [0, 2j, 4j, 6j])
    assert_array_equal(abs(trial.noise), 1)
    scaled = Scenario([3], noise=lambda rng, length: np.ones(length), samples=4, snr_db=20)
    assert_allclose(scaled.draw().noise, 0.3)
