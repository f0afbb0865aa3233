from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import toeplitz
from scipy.stats import chi2

import tapwise as tw
from tapwise.scenarios.signals import Autoregressive, Gaussian, Impulsive, SpeechLike
from tapwise.scenarios.systems import Dense, Drifting, WidelyLinear
from tapwise.theory.stability import compute_energy_quantile

PLANT = np.cos(np.arange(8) + 1) / 2
INPUTS = {
    "white": Gaussian(),
    "AR(0.9)": Gaussian(correlation=0.9),
    "AR(0.999)": Gaussian(correlation=0.999, variance=100),
    "resonant": Autoregressive(coefficients=[1.4, -0.98]),
}


def count_diverged_trials(recipe, scenario, fraction):
    step = fraction * tw.theory.max_step(recipe(step=1), scenario)
    return tw.simulate({"": recipe(step=step)}, scenario, trials=1000)[""].diverged


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", INPUTS)
def test_lms_is_stable_below_max_step_and_diverges_at_five_times_it(name):
    scenario = tw.Scenario(Dense(taps=16), input=INPUTS[name], samples=1000)
    assert count_diverged_trials(tw.lms, scenario, 0.9) == 0
    assert count_diverged_trials(tw.lms, scenario, 5) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("taps", [1, 8])
@pytest.mark.parametrize("recipe", [tw.lms, tw.lmf, tw.lmk, tw.aclms, tw.aclmk])
def test_no_trial_diverges_below_max_step(recipe, taps, name):
    is_complex = recipe in (tw.aclms, tw.aclmk)
    signal = replace(INPUTS[name], noncircularity=0.6 if is_complex else None)
    for noise in (Gaussian(variance=0.1), Impulsive()):
        scenario = tw.Scenario(Dense(taps=taps), input=signal, noise=noise, samples=600)
        assert count_diverged_trials(recipe, scenario, 0.9) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("recipe", [tw.nlms, tw.pnlms, tw.cim_pnmcc])
def test_no_normalized_trial_diverges_below_max_step(recipe, name):
    scenario = tw.Scenario(Dense(taps=8), input=INPUTS[name], samples=1000)
    assert count_diverged_trials(recipe, scenario, 0.9) == 0


def test_max_step_allows_for_the_leak():
    def build_leaky_lms(step):
        return tw.leaky_lms(step=step, leak=500)

    scenario = tw.Scenario(PLANT, samples=1)
    assert 1.5 < 500 * tw.theory.max_step(build_leaky_lms(1e-3), scenario) < 2


@pytest.mark.parametrize("length", [1, 16, 300])
def test_energy_quantile_of_white_input_is_that_of_chi_squared(length):
    actual = compute_energy_quantile(np.eye(length)[0], np.ones(length), (1.0,), 1e-9)
    assert actual == pytest.approx(chi2.isf(1e-9, length))


@given(st.floats(-0.99, 0.99), st.integers(1, 24), st.floats(0.5, 1))
def test_energy_quantile_bounds_sampled_energies(correlation, length, real_fraction):
    autocorrelation, window = correlation ** np.arange(length), np.linspace(1, 0.3, length)
    fractions = (real_fraction, 1 - real_fraction)
    matrix = np.sqrt(np.outer(window, window)) * toeplitz(autocorrelation)
    eigenvalues = np.outer(fractions, np.linalg.eigvalsh(matrix)).ravel()
    energies = np.random.default_rng(0).standard_normal((5000, 2 * length)) ** 2 @ eigenvalues

    bound = compute_energy_quantile(autocorrelation, window, fractions, 0.01)
    assert 0.9 < bound / np.quantile(energies, 0.99) < 1.4


def test_mean_square_bound_solves_the_stability_condition():
    scenario = tw.Scenario(PLANT, input=Gaussian(correlation=0.8), samples=10)
    bound = tw.theory.compute_mean_square_bound(tw.lms(step=1), scenario)
    rates = bound * np.linalg.eigvalsh(toeplitz(0.8 ** np.arange(8)))
    assert (rates / (2 * (1 - rates))).sum() == pytest.approx(1)


def test_each_family_has_its_own_bound():
    white = tw.Scenario(PLANT, noise=Impulsive(), samples=10)
    speech = tw.Scenario(PLANT, input=SpeechLike(), samples=10)
    bound = tw.theory.compute_mean_square_bound
    assert bound(tw.mcc(step=1, width=1), white) == pytest.approx(2 / (8 + 2))
    assert tw.theory.max_step(tw.cim_pnmcc(), speech) == bound(tw.cim_pnmcc(), speech) == 2

    lags = np.arange(5)
    rows = np.exp(-1j * lags) / (1 + lags), np.exp(2j * lags) / (5 - lags)
    system = WidelyLinear(*(row / np.linalg.norm(row) for row in rows))
    signal, noise = Gaussian(noncircularity=0.6), Gaussian(variance=0.1, noncircularity=0)
    scenario = tw.Scenario(system, input=signal, noise=noise, samples=1)
    assert bound(tw.aclmk(step=1), scenario) == pytest.approx(3.23e-3, rel=0.01)


def test_step_for_floor_inverts_steady_state():
    scenario = tw.Scenario(PLANT, input=Gaussian(correlation=0.5), samples=10)
    step = tw.theory.step_for_floor(tw.nlms(eps=0.01), scenario, -35, measure="emse")
    steady_state = tw.theory.steady_state(tw.nlms(step=step, eps=0.01), scenario)
    assert steady_state.emse_db == pytest.approx(-35, abs=0.01)
    with pytest.raises(tw.ParameterError, match="the largest usable, settles at"):
        tw.theory.step_for_floor(tw.lms(step=1), scenario, 10)


def test_step_for_floor_reaches_the_tracking_optimum_and_no_lower():
    scenario, lms = tw.Scenario(Drifting(PLANT, variance=1e-7), samples=1), tw.lms(step=1)
    best_step = tw.theory.find_best_step(lms, scenario)
    best_db = tw.theory.steady_state(tw.lms(step=best_step), scenario).msd_db
    assert 1 < tw.theory.step_for_floor(lms, scenario, best_db + 0.01) / best_step < 1.1
    with pytest.raises(tw.ParameterError, match=f"no step settles much below {best_db:.1f} dB"):
        tw.theory.step_for_floor(lms, scenario, best_db - 0.1)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_best_step_and_forgetting_approach_the_textbook_optima(correlation):
    variance, noise_power = 1e-10, 0.01
    signal = Gaussian(correlation=correlation)
    scenario = tw.Scenario(Drifting(PLANT, variance=variance), input=signal, samples=1)
    expected = np.sqrt(variance / noise_power)  # tr Q = 8 variance and tr R = 8, for both filters

    step = tw.theory.find_best_step(tw.lms(step=1), scenario, measure="emse")
    forgetting = tw.theory.find_best_forgetting(tw.rls(), scenario, measure="emse")
    assert [step, 1 - forgetting] == pytest.approx([expected, expected], rel=0.01)


def test_best_step_does_not_exceed_max_step():
    scenario = tw.Scenario(Drifting(PLANT, variance=1e-2), samples=1)
    ratio = tw.theory.find_best_step(tw.lms(step=1), scenario)
    ratio /= tw.theory.max_step(tw.lms(step=1), scenario)
    assert ratio == pytest.approx(0.99, abs=0.005)
