import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz

import tapwise as tw
from tapwise.papers.experiments import measure_model_error
from tapwise.scenarios.signals import Gaussian, Impulsive, Uniform
from tapwise.scenarios.systems import Sparse, WidelyLinear
from tapwise.theory.aclmk import compute_uncorrelated_powers

LAGS = np.arange(5)
H, G = np.exp(-1j * LAGS) / (1 + LAGS), np.exp(2j * LAGS) / (5 - LAGS)
H, G = H / np.linalg.norm(H), G / np.linalg.norm(G)
PLANT = np.cos(np.arange(8) + 1) / 2
CIM_PNMCC = tw.cim_pnmcc(step=0.3, width=1, attraction=5e-5, eps=1 / 16)


def build_widely_linear_scenario(noise_noncircularity=0.9, samples=40000, correlation=0.0):
    signal = Gaussian(noncircularity=0.6, correlation=correlation)
    noise = Gaussian(variance=0.1, noncircularity=noise_noncircularity)
    return tw.Scenario(WidelyLinear(H, G), input=signal, noise=noise, samples=samples)


def measure_steady_state_errors_db(algorithm, scenario, trials=60):
    model = tw.theory.learning_curve(algorithm, scenario)
    curve = tw.simulate({"": algorithm}, scenario, trials=trials)[""]
    last_fifth = slice(-scenario.samples // 5, None)
    pairs = (model.msd, curve.msd), (model.emse, curve.emse)
    return np.abs(
        [
            10 * np.log10(predicted[last_fifth].mean() / actual[last_fifth].mean())
            for predicted, actual in pairs
        ]
    )


def test_lms_follows_the_textbook_matrix_recursion_with_coloured_input():
    step, covariance = 0.01, toeplitz(0.8 ** np.arange(8))
    mean, second_moment, msd, emse, weights = PLANT, np.outer(PLANT, PLANT), [], [], []
    for _ in range(600):
        msd.append(np.trace(second_moment))
        emse.append(np.trace(covariance @ second_moment))
        weights.append(PLANT - mean)
        drift = covariance @ second_moment
        gradient_noise = 2 * drift @ covariance + covariance * (emse[-1] + 0.01)
        second_moment = second_moment - step * (drift + drift.T) + step**2 * gradient_noise
        mean = mean - step * covariance @ mean

    scenario = tw.Scenario(PLANT, input=Gaussian(correlation=0.8), samples=600)
    model = tw.theory.learning_curve(tw.lms(step=step), scenario)

    assert_allclose(model.msd, msd, rtol=1e-4)
    assert_allclose(model.emse, emse, rtol=1e-4)
    assert_allclose(model.mse, model.emse + 0.01)
    assert_allclose(model.mean_weights, np.transpose(weights), atol=1e-9)


def test_aclmk_matches_an_independent_evaluation_of_the_recursion():
    model = tw.theory.learning_curve(tw.aclmk(step=3e-4), build_widely_linear_scenario())
    samples = [0, 100, 1000, 4000, 39999]
    assert_allclose(
        model.msd_db[samples], [3.0103, -2.6342, -9.5227, -20.4074, -32.6973], atol=1e-3
    )
    assert_allclose(
        model.emse_db[samples], [3.4143, -4.7125, -13.3803, -23.9883, -32.695], atol=1e-3
    )


@pytest.mark.parametrize(("step", "forgetting"), [(3e-4, 0.9), (1e-3, 0.3)])
@pytest.mark.parametrize("noncircularity", [0.0, 0.9])
def test_small_step_steady_state_of_aclmk_is_its_closed_form(step, forgetting, noncircularity):
    variances = 0.1 * np.array([1 + noncircularity, 1 - noncircularity]) / 2
    other_variances, mean = variances[::-1], forgetting * 0.1 / (1 - forgetting)
    second_moment = mean**2 + (0.1 * forgetting) ** 2 * (1 + noncircularity**2) / (
        1 - forgetting**2
    )
    power = 9 * second_moment * variances + 12 * mean * (
        3 * variances**2 + variances * other_variances
    )
    power += 4 * (
        15 * variances**3 + 6 * variances**2 * other_variances + 3 * variances * other_variances**2
    )
    expected = step * 5 * (power / (3 * mean + 0.2 + 4 * variances)).sum()

    case = tw.aclmk(step=step, forgetting=forgetting), build_widely_linear_scenario(noncircularity)
    closed_form = tw.theory.steady_state(*case, small_step=True)

    assert closed_form.msd == pytest.approx(expected, rel=1e-6)
    assert tw.theory.steady_state(*case).msd_db == pytest.approx(closed_form.msd_db, abs=0.07)


def test_moments_of_a_widely_linear_weight_error_match_independent_trials():
    rng, trials, step = np.random.default_rng(0), 20000, 0.03
    errors = np.tile(np.concatenate([H, G]), (trials, 1))
    cholesky_factor = np.linalg.cholesky(toeplitz(0.3**LAGS))
    for _ in range(60):
        x = (
            rng.standard_normal((trials, 5, 2))
            @ [math.sqrt(0.8), 1j * math.sqrt(0.2)]
            @ cholesky_factor.T
        )
        noise = rng.standard_normal((trials, 2)) @ [math.sqrt(0.095), 1j * math.sqrt(0.005)]
        u = np.hstack([x, x.conj()])
        errors -= step * ((errors * u).sum(axis=1) + noise)[:, None] * u.conj()

    model = tw.theory.learning_curve(
        tw.aclms(step=step), build_widely_linear_scenario(0.9, 61, 0.3)
    )
    moments = model.error_moments()

    assert_allclose(moments.covariance, errors.T @ errors.conj() / trials, atol=1.5e-3)
    assert_allclose(moments.complementary, errors.T @ errors / trials, atol=1.5e-3)
    assert np.trace(moments.covariance) == pytest.approx(model.msd[-1])
    assert_allclose([H, G] - model.mean_weights[..., -1], errors.mean(0).reshape(2, 5), atol=3e-3)


@pytest.mark.parametrize("system", [H, WidelyLinear(H, G)], ids=["linear", "widely linear"])
def test_strictly_linear_clms_is_within_1_db_near_max_step(system):
    signal, noise = Gaussian(noncircularity=0.6, correlation=0.5), Gaussian(noncircularity=0.5)
    scenario = tw.Scenario(system, input=signal, noise=noise, samples=1500)
    step = tw.theory.max_step(tw.lms(step=1), scenario) * 0.9
    assert measure_steady_state_errors_db(tw.lms(step=step), scenario).max() < 1


@pytest.mark.parametrize("correlation", [0.0, 0.9])
@pytest.mark.parametrize("step", [0.2, 1.0])
def test_nlms_is_within_1_db_up_to_half_its_bound(correlation, step):
    scenario = tw.Scenario(PLANT, input=Gaussian(correlation=correlation), samples=3000)
    assert measure_steady_state_errors_db(tw.nlms(step=step, eps=0.01), scenario).max() < 1


def test_users_loss_gets_a_model_from_its_score_alone():
    @dataclass(frozen=True)
    class Sign:
        size: float = 2.0

        def score(self, error):
            return math.copysign(self.size, error)

    # A discontinuous score, which point-mass noise would miss. Its slope is twice the density.
    scenario = tw.Scenario(PLANT, noise=Uniform(variance=0.1), samples=10)
    steady_state = tw.theory.steady_state(tw.Gradient(loss=Sign(), step=1e-4), scenario)
    assert steady_state.msd == pytest.approx(1e-4 * 8 * 2**2 / (2 * 2 / math.sqrt(0.3)), rel=0.02)


@pytest.mark.parametrize("active", [1, 2, 8])
def test_model_of_cim_pnmcc_is_within_3_db_along_the_curve(active):
    scenario = tw.Scenario(Sparse(taps=16, active=active), noise=Impulsive(), samples=1200)
    model = tw.theory.learning_curve(CIM_PNMCC, scenario)
    curve = tw.simulate({"": CIM_PNMCC}, scenario, trials=400)[""]
    error = measure_model_error(model.msd, curve.msd)
    assert abs(error.steady_state_db) < 0.5
    assert error.max_db < 3
    assert model.msd[-1] == pytest.approx(tw.theory.steady_state(CIM_PNMCC, scenario).msd, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [tw.nlms, tw.nmcc, tw.pnlms, tw.pnmcc])
def test_models_of_default_recipes_match_simulation(recipe):
    noise = Impulsive() if recipe in (tw.nmcc, tw.pnmcc) else Gaussian(variance=0.01)
    scenario = tw.Scenario(Sparse(taps=16, active=2), noise=noise, samples=1200)
    curve = tw.simulate({"": recipe()}, scenario, trials=400)[""]
    error = measure_model_error(tw.theory.learning_curve(recipe(), scenario).msd, curve.msd)
    assert abs(error.steady_state_db) < 0.5
    assert error.max_db < 3


@pytest.mark.slow
def test_mean_weights_of_cim_pnmcc_match_simulated_filters():
    scenario = tw.Scenario(np.eye(16)[3] * 0.8 - np.eye(16)[9] * 0.5, samples=61)
    final_weights = []
    for seed in range(200):
        trial, adaptive_filter = scenario.draw(seed), tw.Filter(CIM_PNMCC, taps=16)
        adaptive_filter.process(trial.history, np.zeros(15), adapt=False)
        adaptive_filter.process(trial.x[:60], trial.d[:60])
        final_weights.append(adaptive_filter.weights)
    actual = tw.theory.learning_curve(CIM_PNMCC, scenario).mean_weights[:, -1]
    assert_allclose(actual, np.mean(final_weights, axis=0), atol=0.03)


@given(st.floats(1e-7, 0.9), st.integers(1, 40), st.floats(-8, 8))
def test_steady_state_of_lms_is_exact_at_any_step_length_and_level(step_fraction, taps, exponent):
    power = 10**exponent
    scenario = tw.Scenario(np.ones(taps), input=Gaussian(variance=power), samples=1)
    step = step_fraction * 2 / ((taps + 2) * power)
    expected = step * taps * 0.01 / (2 - (taps + 2) * step * power)
    assert tw.theory.steady_state(tw.lms(step=step), scenario).msd == pytest.approx(expected, 1e-5)


def test_long_curve_ends_at_the_steady_state_and_survives_pickling():
    scenario = tw.Scenario(PLANT, samples=600_000)
    model = pickle.loads(pickle.dumps(tw.theory.learning_curve(tw.lms(step=2e-5), scenario)))
    steady_state = tw.theory.steady_state(tw.lms(step=2e-5), scenario)
    assert model.msd[-1] == pytest.approx(steady_state.msd, rel=1e-3)
    assert (np.diff(model.msd) <= 0).all()
    assert "The a priori error is Gaussian." in model.assumptions
    assert not model.caveats


@pytest.mark.parametrize(
    ("attraction", "active", "za_lms_db", "cross_db", "combined_db", "mixing", "regime"),
    [
        (2e-5, 1, -29.99, -28.87, -29.99, 1.0, "sparse"),
        (2e-5, 32, -26.93, -27.94, -27.48, 0.42, "semi-sparse"),
        (1e-4, 4, -27.20, -34.14, -29.40, 0.50, "semi-sparse"),
        (1e-4, 64, -14.88, -27.18, -27.18, 0.0, "dense"),
    ],
)
def test_combination_has_three_regimes_in_either_order(
    attraction, active, za_lms_db, cross_db, combined_db, mixing, regime
):
    pair = tw.za_lms(step=0.005, attraction=attraction), tw.lms(step=0.005)
    scenario = tw.Scenario(Sparse(taps=64, active=active), samples=10)
    actual = tw.theory.steady_state(tw.convex(*pair), scenario)
    swapped = tw.theory.steady_state(tw.convex(*pair[::-1]), scenario)

    levels = 10 * np.log10([actual.first_emse, actual.second_emse, actual.cross_emse, actual.emse])
    assert_allclose(levels, [za_lms_db, -27.18, cross_db, combined_db], atol=0.01)
    assert (actual.mixing, actual.regime) == (pytest.approx(mixing, abs=0.01), regime)
    assert (swapped.mixing, swapped.first_emse) == (1 - actual.mixing, actual.second_emse)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
@pytest.mark.parametrize(("step", "forgetting"), [(3e-4, 0.9), (1e-3, 0.3)])
def test_closed_form_of_aclmk_equals_the_fixed_point_of_its_recursion(
    step, forgetting, correlation
):
    scenario = build_widely_linear_scenario(correlation=correlation)
    case = tw.aclmk(step=step, forgetting=forgetting), scenario
    actual, expected = tw.theory.predict_aclmk_steady_state(*case), tw.theory.steady_state(*case)
    # The small-step formula is 1.2% low in these cases.
    assert [actual.msd, actual.emse] == pytest.approx([expected.msd, expected.emse], rel=5e-4)


def test_uncorrelating_transform_finds_the_augmented_eigenvalues():
    rng = np.random.default_rng(0)
    unitary = np.linalg.qr(rng.standard_normal((4, 8)).view(complex))[0]
    powers, pseudo_powers = np.array([1, 2, 3, 4]), np.array([0.9, 0.1, 2.5, 0.7])
    covariance = unitary * powers @ unitary.conj().T
    complementary = unitary * pseudo_powers @ unitary.T
    augmented = np.block([[covariance, complementary], [complementary.conj(), covariance.conj()]])

    actual = np.sort(compute_uncorrelated_powers(covariance, complementary))
    assert_allclose(actual, np.linalg.eigvalsh(augmented))


def test_reconstructed_analysis_is_aclms_with_the_mean_step():
    covariance = np.kron([[1, 0.6], [0.6, 1]], toeplitz(0.5**LAGS))
    second_moment, theta, expected = np.outer([*H, *G], np.conj([*H, *G])), 0.0, []
    for _ in range(300):
        expected.append(np.trace(second_moment).real)
        drift = covariance @ second_moment
        mse = np.trace(drift).real + 0.1
        step, theta = 3e-4 * (3 * theta + 2 * mse), 0.9 * (theta + mse)
        gradient_noise = 2 * drift @ covariance + covariance * mse
        second_moment += step**2 * gradient_noise - step * (drift + drift.conj().T)

    scenario = build_widely_linear_scenario(samples=300, correlation=0.5)
    actual = tw.theory.reconstruct_earlier_aclmk_curve(tw.aclmk(step=3e-4), scenario)
    assert_allclose(actual.msd, expected)


def test_longer_filter_is_modelled_as_a_padded_system():
    longer = tw.Scenario(PLANT, filter_taps=12, input=Gaussian(correlation=0.5), samples=200)
    padded = tw.Scenario(np.pad(PLANT, (0, 4)), input=longer.input, samples=200)
    actual, expected = (tw.theory.learning_curve(tw.lms(step=0.01), s) for s in (longer, padded))
    assert_allclose(actual.msd, expected.msd)
