import numpy as np
import pytest

import tapwise as tw
from tapwise.scenarios.signals import AlphaStable, Gaussian, SpeechLike
from tapwise.scenarios.systems import Drifting, Fading, Sparse, Switching, WidelyLinear

LMS, SYSTEM = tw.lms(step=0.01), np.ones(16) / 4
COLOURED = Gaussian(correlation=0.8)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "reason"),
    [
        (tw.rmc(), {}, "the loss of RecursiveLeastSquares is not modelled"),
        (tw.lattice_rls(), {}, "start-up of a lattice"),
        (tw.pnlms(refresh_interval=8), {}, "refresh_interval of Gradient is not modelled"),
        (tw.symmetric(LMS), {}, "Symmetric is not a gradient filter"),
        (tw.mee(step=0.01, width=1), {}, "more than the current error"),
        (tw.sequential_lms(step=0.01), {}, "more than the magnitude of each weight"),
        (tw.apa(), {}, "not a gradient filter"),
        (tw.rls(forgetting=0.9), {}, "use a forgetting factor of at least 0.96875"),
        (
            tw.rls(),
            {"input": Gaussian(correlation=0.99999)},
            "limits its forgetting",
        ),
        (
            tw.rls(),
            {"system": WidelyLinear(SYSTEM, SYSTEM)},
            "cannot represent this widely linear system",
        ),
        (tw.rls(), {"system": Fading(SYSTEM, doppler=1e-3)}, "not a random walk"),
        (tw.widely_linear(tw.rls()), {}, "is singular"),
        (tw.convex(LMS, LMS), {}, "use steady_state"),
        (tw.memory_polynomial(LMS), {}, "polynomial terms"),
        (tw.with_dc(LMS), {}, "DC term"),
        (tw.vss_l0_llms(), {}, "is time-varying"),
        (tw.mmax_lms(step=0.01, active=4), {}, "more than the magnitude of each weight"),
        (tw.cim_pnmcc(), {}, "is time-varying"),
        (tw.cim_pnmcc(step=0.3, attraction=9e-4), {}, "past zero"),
        (
            tw.cim_pnmcc(step=0.3, width=1, attraction=5e-5, eps=1 / 16),
            {"system": np.eye(16)[0] + 0.1},
            "can hold active taps",
        ),
        (tw.pnlms(), {"input": COLOURED}, "white input only"),
        (tw.lms(step=0.12), {}, "diverges; keep the step below 0.111"),
        (tw.lms(step=0.04), {"input": COLOURED}, "bursts"),
        (tw.aclmk(step=0.1), {}, "diverges"),
        (tw.nlms(eps=0), {"system": [1, 1]}, "give eps above zero"),
        (LMS, {"input": SpeechLike()}, "not stationary and Gaussian"),
        (LMS, {"input": Gaussian(variance=0)}, "input has a power of 0"),
        (LMS, {"noise": AlphaStable()}, "finite moments"),
        (LMS, {"noise": COLOURED}, "not white"),
        (LMS, {"system": Switching([SYSTEM, -SYSTEM], at=[9])}, "not a random walk"),
        (LMS, {"system": Fading(SYSTEM, doppler=1e-3)}, "not a random walk"),
        (LMS, {"input_noise": Gaussian(variance=0.1)}, "input_noise of Scenario is not modelled"),
        (LMS, {"filter_taps": 8}, "the filter has 8 taps and the system has 16"),
        (tw.pnlms(), {"system": Drifting(SYSTEM, variance=1e-6)}, "time-invariant systems only"),
    ],
)
def test_error_names_the_violated_assumption(algorithm, overrides, reason):
    scenario = tw.Scenario(**{"system": SYSTEM, "samples": 500, **overrides})
    with pytest.raises(tw.theory.NoModelError, match=reason):
        tw.theory.learning_curve(algorithm, scenario)


def test_only_za_lms_with_lms_has_a_combination_model():
    with pytest.raises(tw.theory.NoModelError, match="ZA-LMS and LMS with the same step"):
        tw.theory.steady_state(tw.convex(LMS, tw.lms(step=0.02)), tw.Scenario(SYSTEM, samples=1))


@pytest.mark.parametrize(
    ("function", "algorithm", "reason"),
    [
        (tw.theory.find_best_step, LMS, "give a tw.systems.Drifting system"),
        (tw.theory.find_best_forgetting, LMS, "use find_best_step"),
        (tw.theory.predict_aclmk_steady_state, tw.aclms(step=0.01), "of tw.aclmk only"),
        (
            tw.theory.predict_aclmk_steady_state,
            tw.aclmk(step=0.01),
            "too large for the closed form",
        ),
        (tw.theory.reconstruct_earlier_aclmk_curve, tw.aclmk(step=0.1), "diverges at step=0.1"),
    ],
)
def test_specialised_functions_reject_other_problems(function, algorithm, reason):
    scenario = tw.Scenario(SYSTEM, input=Gaussian(noncircularity=0.5), samples=500)
    with pytest.raises(tw.ParameterError, match=reason):
        function(algorithm, scenario)


def test_random_system_has_no_mean_weights():
    model = tw.theory.learning_curve(LMS, tw.Scenario(Sparse(taps=16, active=2), samples=10))
    with pytest.raises(tw.theory.NoModelError, match="differs between trials"):
        _ = model.mean_weights


def test_step_above_max_step_carries_a_caveat():
    model = tw.theory.learning_curve(tw.lms(step=0.1), tw.Scenario(SYSTEM, samples=10))
    (caveat,) = model.caveats
    assert caveat == (
        "step=0.1 exceeds max_step=0.0309, so single trials can have bursts or diverge, "
        "which the model omits."
    )
    assert repr(model).splitlines()[1:] == [caveat]
