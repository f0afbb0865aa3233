import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz

import tapwise as tw
from tapwise.papers.experiments import measure_model_error
from tapwise.scenarios.signals import Gaussian, Impulsive
from tapwise.scenarios.systems import Drifting, WidelyLinear

PLANT = np.array([0.6, 0, -0.5, 0.4, 0, 0.3, -0.2, 0.1])
COVARIANCE = toeplitz(0.8 ** np.arange(8))
COLOURED, NONCIRCULAR = Gaussian(correlation=0.8), Gaussian(correlation=0.5, noncircularity=0.6)
WIDELY_LINEAR = WidelyLinear([0.8, 0.3j, 0.1], [0.2j, 0, 0.4])


def test_lms_tracking_follows_the_textbook_matrix_recursion():
    step, process_noise = 0.005, 1e-5 * np.diag(PLANT != 0)
    second_moment, msd = np.outer(PLANT, PLANT), []
    for _ in range(10_000):
        msd.append(np.trace(second_moment))
        drift = COVARIANCE @ second_moment
        gradient_noise = 2 * drift @ COVARIANCE + COVARIANCE * (np.trace(drift) + 0.01)
        second_moment += step**2 * gradient_noise + process_noise - step * (drift + drift.T)

    scenario = tw.Scenario(Drifting(PLANT, variance=1e-5), input=COLOURED, samples=10_000)
    case = tw.lms(step=step), scenario
    assert_allclose(tw.theory.learning_curve(*case).msd, msd, rtol=1e-4)
    assert tw.theory.steady_state(*case).msd == pytest.approx(msd[-1], rel=1e-3)
    expected_emse = step * 0.01 * 8 / 2 + np.trace(process_noise) / (2 * step)
    assert tw.theory.steady_state(*case, small_step=True).emse == pytest.approx(expected_emse)


def test_rls_with_a_long_memory_has_the_textbook_steady_state():
    rate, process_noise = 1e-4, 1e-10 * np.diag(PLANT != 0)
    scenario = tw.Scenario(Drifting(PLANT, variance=1e-10), input=COLOURED, samples=1)
    actual = tw.theory.steady_state(tw.rls(forgetting=1 - rate, eps=1), scenario)

    msd = rate / 2 * 0.01 * np.trace(np.linalg.inv(COVARIANCE)) + process_noise.sum() / (2 * rate)
    emse = rate / 2 * 0.01 * 8 + np.trace(COVARIANCE @ process_noise) / (2 * rate)
    assert [actual.msd, actual.emse] == pytest.approx([msd, emse], rel=0.005)


def test_rls_without_forgetting_has_the_error_of_least_squares():
    scenario = tw.Scenario(PLANT, input=COLOURED, samples=2000)
    model = tw.theory.learning_curve(tw.rls(forgetting=1, eps=1e-6), scenario)
    samples = np.array([20, 100, 1999])
    assert_allclose(model.emse[samples], 0.01 * 8 / (samples - 8), rtol=0.005)
    assert model.msd[0] == pytest.approx(PLANT @ PLANT)


def test_mean_weights_of_rls_are_those_of_ridge_regression():
    scenario = tw.Scenario(WIDELY_LINEAR, input=NONCIRCULAR, samples=1001)
    model = tw.theory.learning_curve(tw.widely_linear(tw.rls(forgetting=1, eps=1000)), scenario)
    correlation = np.kron([[1, 0.6], [0.6, 1]], toeplitz(0.5 ** np.arange(3)))
    system = np.concatenate([WIDELY_LINEAR.h, WIDELY_LINEAR.g])
    expected = np.linalg.solve(correlation + np.eye(6), correlation @ system)
    assert_allclose(model.mean_weights[..., -1].ravel(), expected, atol=2e-3)


def assert_steady_state_matches_simulation(algorithm, scenario):
    model = tw.theory.learning_curve(algorithm, scenario)
    curve = tw.simulate({"": algorithm}, scenario, trials=128)[""]
    assert abs(measure_model_error(model.msd, curve.msd).steady_state_db) < 0.5
    assert abs(measure_model_error(model.emse, curve.emse).steady_state_db) < 0.5


@pytest.mark.parametrize("signal", [Gaussian(), COLOURED], ids=["white", "coloured"])
@pytest.mark.parametrize("variance", [0, 1e-5])
@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(tw.lms(step=0.01), id="lms"),
        pytest.param(tw.nlms(step=0.5, eps=0.01), id="nlms"),
        pytest.param(tw.rls(), id="rls", marks=pytest.mark.slow),
        pytest.param(tw.rls(forgetting=0.94, eps=0.1), id="short memory", marks=pytest.mark.slow),
    ],
)
def test_tracking_is_within_half_a_decibel_of_simulation(algorithm, variance, signal):
    scenario = tw.Scenario(Drifting(PLANT, variance=variance), input=signal, samples=4000)
    assert_steady_state_matches_simulation(algorithm, scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "system", "signal", "noise"),
    [
        (tw.aclms(step=0.02), WIDELY_LINEAR, NONCIRCULAR, Gaussian(variance=0.01)),
        (tw.widely_linear(tw.rls(forgetting=0.98, eps=1)), WIDELY_LINEAR, NONCIRCULAR, Impulsive()),
        (tw.lms(step=0.02), PLANT, NONCIRCULAR, Gaussian(variance=0.01, noncircularity=0)),
        (tw.mcc(step=0.02, width=1), PLANT, Gaussian(), Impulsive()),
    ],
)
def test_complex_and_robust_tracking_match_simulation(algorithm, system, signal, noise):
    scenario = tw.Scenario(Drifting(system, variance=1e-5), input=signal, noise=noise, samples=3000)
    assert_steady_state_matches_simulation(algorithm, scenario)
