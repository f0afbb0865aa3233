import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tapwise as tw
from tapwise.studies import DivergenceWarning

SCENARIO = tw.Scenario(tw.systems.Dense(taps=8), samples=1000)


def build_scaled_lms(*, step, factor):
    return tw.lms(step=step * factor)


def test_sweep_equals_simulation_of_each_point():
    with pytest.warns(DivergenceWarning):
        result = tw.sweep(
            build_scaled_lms,
            {"step": np.array([0.01, 0.05, 1]), "factor": [1, 2]},
            SCENARIO,
            trials=20,
        )
    expected = tw.simulate({"a": tw.lms(step=0.1)}, SCENARIO, trials=20)["a"]
    assert_array_equal(result["step=0.05, factor=2"].msd, expected.msd)
    assert result.at(step=0.05, factor=2).steady_state_db() == result.scores()[1, 1]
    assert_array_equal(np.isinf(result.scores()), [[0, 0], [0, 0], [1, 1]])
    assert result.best() == {"step": 0.01, "factor": 1}


def test_tune_matches_a_fine_grid_and_scores_on_validation_trials():
    tuned = tw.tune(tw.lms, {"step": (1e-4, 1)}, SCENARIO, trials=32, seed=5)
    grid = tw.sweep(tw.lms, {"step": np.geomspace(0.002, 0.1, 60)}, SCENARIO, trials=32, seed=5)
    assert tuned.search_score < grid.scores("average").min() + 0.05
    validation_curve = tw.simulate({"a": tuned.algorithm}, SCENARIO, trials=32, seed=6)["a"]
    assert tuned.score == validation_curve.average_db() != tuned.search_score
    assert tuned.findings == ()


def test_tune_accepts_choices_and_callable_objectives_and_reports_boundaries():
    space = {"step": (1e-3, 5e-3), "factor": [0.5, 4, 1]}
    tuned = tw.tune(
        build_scaled_lms, space, SCENARIO, objective=lambda c: c.samples_to(-20), trials=16
    )
    assert tuned.settings == {"step": pytest.approx(5e-3, rel=0.03), "factor": 4}
    assert "step is at the high end" in tuned.findings[0]
    listed = tw.tune(tw.lms, {"step": [1e-3, 0.02]}, SCENARIO, trials=16)
    assert listed.settings == {"step": 0.02}


def test_floor_db_selects_the_converged_step():
    tuned = tw.tune(tw.lms, {"step": (1e-4, 1)}, SCENARIO, floor_db=-28, trials=64)
    floor = 10**-2.8
    assert tuned.settings["step"] == pytest.approx(2 * floor / (0.08 + 10 * floor), rel=0.05)
    assert tuned.score == pytest.approx(-28, abs=0.3)


@pytest.mark.parametrize(
    ("search", "settings", "options", "message"),
    [
        (tw.sweep, {"stpe": [1]}, {}, "did you mean 'step'"),
        (tw.sweep, {"step": []}, {}, "at least 1"),
        (tw.sweep, {"step": [0.1, 0.1]}, {}, "twice"),
        (tw.sweep, {"step": range(1, 10**12)}, {}, "at most"),
        (tw.tune, {"step": (1, 0.1)}, {}, "high end of step"),
        (tw.tune, {"step": (1, 2)}, {}, "every setting"),
        (tw.tune, {"step": (0.01, 0.1)}, {"floor_db": -80}, "widen the range"),
        (tw.tune, {"step": [0.1]}, {"floor_db": -20}, "just one range"),
        (tw.tune, {"step": [0.1]}, {"objective": "avrage"}, "did you mean 'average'"),
    ],
)
def test_invalid_search_is_rejected(search, settings, options, message):
    with pytest.raises(tw.ParameterError, match=message):
        search(tw.lms, settings, SCENARIO, trials=16, **options)


@pytest.mark.parametrize(
    ("steps", "objective", "expected"),
    [
        ((1e-6, 1.1e-6), "average", "step is at the high end"),  # the score is nearly flat
        ([0.05, 0.03, 0.1], "steady_state", "step is at the low end"),
        ((1e-5, 1e-4), "steady_state", "has not converged"),
        ((0.01, 1), lambda curve: -curve.average_db(), "near the stability boundary"),
    ],
)
def test_tune_reports_a_result_on_a_boundary(steps, objective, expected):
    tuned = tw.tune(tw.lms, {"step": steps}, SCENARIO, objective=objective, trials=16)
    assert expected in repr(tuned)
