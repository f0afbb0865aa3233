import os
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapwise as tw
from tapwise.studies import DivergenceWarning
from tapwise.studies.experiment import count_workers

SPARSE = tw.systems.Sparse(taps=8, active=2)
SCENARIO = tw.Scenario(SPARSE, samples=300)
LMS = tw.lms(step=0.05)


def compute_reference_lms(scenario, step, trials, seed=0):
    """Each trial's squared deviation, excess error and error, shaped (3, trials, samples)."""
    w, errors = np.zeros((trials, scenario.taps), scenario.dtype), []
    for block in scenario.draw_blocks(seed, trials=trials):
        for n in range(block.noise.shape[1]):
            u = block.x[:, n : n + scenario.taps][:, ::-1]
            system = block.response[..., n % block.response.shape[-1]]
            excess = block.clean[:, n] - np.sum(w * u, axis=1)
            e = excess + block.noise[:, n]
            weight_error = system.reshape(trials, -1).copy()
            weight_error[:, : scenario.taps] -= w
            errors.append(
                np.array([np.linalg.norm(weight_error, axis=1), abs(excess), abs(e)]) ** 2
            )
            w = w + step * e[:, None] * u.conj()
    return np.stack(errors, axis=-1)


@pytest.mark.parametrize(
    "scenario",
    [
        tw.Scenario(SPARSE, input=tw.signals.Gaussian(correlation=0.5), samples=4200),
        tw.Scenario(tw.systems.Switching([SPARSE, [1, 2]], at=[70]), samples=150),
        tw.Scenario(tw.systems.Drifting(SPARSE, variance=1e-3), samples=150),
        tw.Scenario(
            tw.systems.WidelyLinear([1, 1j], [0.5, 0]),
            input=tw.signals.Gaussian(noncircularity=0.5),
            samples=150,
        ),
        tw.Scenario(SPARSE, samples=150, filter_taps=5, input_noise=tw.signals.Uniform()),
        tw.Scenario(tw.systems.Fading(SPARSE, doppler=0.01), samples=150, filter_taps=11),
    ],
    ids=["long", "switching", "drifting", "widely linear", "short filter", "long filter"],
)
def test_lane_and_sequential_runners_match_the_lms_equations(scenario):
    algorithms = {"in lanes": LMS, "one by one": tw.convex(LMS, LMS)}
    expected = compute_reference_lms(scenario, 0.05, trials=5, seed=4)
    for curve in tw.simulate(algorithms, scenario, trials=5, seed=4).values():
        assert_allclose([curve.msd, curve.emse, curve.mse], expected.mean(axis=1), rtol=1e-8)
        standard_errors = [curve.msd_stderr, curve.emse_stderr, curve.mse_stderr]
        assert_allclose(
            standard_errors, expected.std(axis=1, ddof=1) / 5**0.5, rtol=1e-6, atol=1e-7
        )


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_diverged_trials_are_counted_and_excluded_from_the_means(scale):
    noise = tw.signals.Gaussian(variance=0.01 * scale**2)
    scenario = tw.Scenario(np.full(4, scale / 2), noise=noise, samples=5000)
    msd = compute_reference_lms(scenario, 0.31, trials=16)[0]
    stable = msd.max(axis=1) < 1e4 * scale**2
    assert 0 < stable.sum() < 16
    marginal, unstable = tw.lms(step=0.31), tw.lms(step=2)
    algorithms = {
        "a": marginal,
        "b": tw.convex(marginal, marginal),
        "c": unstable,
        "d": tw.convex(unstable, LMS),
    }
    with pytest.warns(DivergenceWarning, match="16 of 'c'"):
        study = tw.simulate(algorithms, scenario, trials=16)
    for label in "ab":
        assert study[label].diverged == 16 - stable.sum()
        assert_allclose(study[label].msd, msd[stable].mean(axis=0), rtol=1e-6)
        assert study[label].steady_state_db() == study[label].average_db() == np.inf
        assert study[label].samples_to(100) is study[label].settling_time() is None
        survivors_db = 10 * np.log10(msd[stable, 4000:].mean())
        assert study[label].exclude_diverged().steady_state_db() == pytest.approx(survivors_db)
    assert study.table()[1] == ["a", "-", "-", "-", "diverged", str(16 - stable.sum())]
    for label in "cd":
        assert (study[label].diverged, study[label].steady_state_db()) == (16, np.inf)


def test_curves_are_independent_of_workers_and_other_algorithms():
    expected = tw.simulate({"a": LMS}, SCENARIO, trials=150, workers=1)["a"]
    others = {"x": tw.lms(step=0.01), "a": LMS}
    with ThreadPoolExecutor(2) as pool:
        for options in ({"workers": 2}, {"workers": 25}, {"executor": pool}):
            assert_array_equal(
                tw.simulate(others, SCENARIO, trials=150, **options)["a"].msd, expected.msd
            )
    assert tw.simulate(others, SCENARIO, trials=150, seed=1)["a"].msd[-1] != expected.msd[-1]


def test_peak_memory_is_independent_of_the_trial_count():
    peaks = []
    for trials in (16, 1024, 8192):
        tracemalloc.start()
        tw.simulate({"a": LMS}, SCENARIO, trials=trials, progress=lambda _: None, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000  # each trial's curves would take 50 MB


def test_keyboard_interrupt_cancels_remaining_jobs():
    def interrupt(fraction):
        raise KeyboardInterrupt(fraction)

    with pytest.raises(KeyboardInterrupt) as stopped:
        tw.simulate({"a": LMS}, SCENARIO, trials=1 << 24, workers=2, progress=interrupt)
    assert 0 < stopped.value.args[0] < 0.01


def test_user_part_with_a_branch_matches_lms():
    @dataclass(frozen=True)
    class Clipped:
        limit: float

        def score(self, error):
            return error if abs(error) < self.limit else 0.0

    study = tw.simulate(
        {"mine": tw.Gradient(loss=Clipped(1e9), step=0.05), "LMS": LMS}, SCENARIO, trials=20
    )
    assert_allclose(study["mine"].msd, study["LMS"].msd)


def test_convex_mixing_moves_to_the_better_filter():
    study = tw.simulate(
        {"mix": tw.convex(LMS, tw.lms(step=1e-4)), "LMS": LMS},
        replace(SCENARIO, samples=2000),
        trials=20,
    )
    assert study["mix"].mixing[0] == 0.5
    assert study["mix"].mixing[-1] > 0.9
    assert study["LMS"].mixing is None


def test_summary_statistics_use_the_given_span():
    scenario = tw.Scenario(tw.systems.Switching([[1.0], [-1.0]], at=[200]), samples=500)
    study = tw.simulate({"<b>": LMS}, scenario, trials=20)
    curve, later = study["<b>"], scenario.segments[1]
    assert curve.steady_state_db(span=later) == pytest.approx(10 * np.log10(curve.msd[440:].mean()))
    settling_time = curve.samples_to(-10, span=later)
    assert curve.msd_db[200 + settling_time] < -10 <= curve.msd_db[200 : 200 + settling_time].min()
    assert curve.samples_to(-200) is None
    assert [study.table(level_db=-10)[2][column] for column in (-1, -3)] == [
        "200",
        str(settling_time),
    ]
    assert "<td>&lt;b&gt;</td>" in study._repr_html_()


def test_cim_pnmcc_matches_reference_steady_state_and_settling_time():
    algorithm = tw.cim_pnmcc(step=0.3, width=1, attraction=5e-5, attraction_width=0.02, eps=1 / 16)
    scenario = tw.Scenario(
        tw.systems.Sparse(taps=16, active=1), noise=tw.signals.Impulsive(), samples=3000
    )
    curve = tw.simulate({"CIM": algorithm}, scenario, trials=200)["CIM"]
    assert curve.steady_state_db() == pytest.approx(-32.4, abs=0.5)
    assert curve.samples_to(-20) == pytest.approx(83, rel=0.15)


@pytest.mark.parametrize(
    ("algorithms", "options", "message"),
    [
        (LMS, {}, "must be something like"),
        ({}, {}, "number of algorithms"),
        ({"a": tw.nlms}, {}, "call it"),
        ({"a": tw.aclms(step=0.1)}, {}, "needs a complex scenario"),
        ({"a": LMS}, {"trials": 10**9}, "trials must be at most"),
        ({"a": LMS}, {"executor": ThreadPoolExecutor}, "must be an instance"),
        ({"a": LMS}, {"seed": -1}, "seed must be at least"),
        ({"a": LMS}, {"executor": "tcp://host"}, "executor must be"),
        (dict.fromkeys("abcdefgh", LMS), {}, "run fewer at a time"),
    ],
)
def test_invalid_study_is_rejected_before_running(algorithms, options, message):
    with pytest.raises(tw.ParameterError, match=message):
        tw.simulate(algorithms, replace(SCENARIO, samples=10**7), **options)


def test_short_filter_converges_to_the_leading_taps():
    scenario = tw.Scenario([1, 1, 0.5], filter_taps=2, samples=3000)
    curve = tw.simulate({"a": tw.lms(step=0.01)}, scenario, trials=32)["a"]
    misadjustment = 0.01 * 2 * (0.25 + 0.01) / 2  # the last tap acts as noise
    assert curve.msd[2000:].mean() == pytest.approx(0.25 + misadjustment, abs=5e-4)


@pytest.mark.parametrize("trials", [4, 100])
@pytest.mark.parametrize("correlation", [0, 0.6])
def test_curve_that_is_still_falling_has_no_settling_time(trials, correlation):
    scenario = tw.Scenario(SPARSE, input=tw.signals.Gaussian(correlation=correlation), samples=2000)
    steps = [1e-6, 2e-4, 1e-3, 0.02, 0.03]
    result = tw.sweep(tw.lms, {"step": steps}, scenario, trials=trials)
    assert [curve.has_converged() for curve in result.values()] == [0, 0, 0, 1, 1]
    curve = result.at(step=0.03)
    settling_time = np.argmax(curve.msd_db < curve.steady_state_db() + 3)
    assert [row[4] for row in result.table()[1::4]] == ["not converged", str(settling_time)]
    assert result.table(level_db=-3)[3][4].endswith(" (not converged)")


def test_worker_count_follows_cpu_affinity_and_executor_size(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    with ThreadPoolExecutor(7) as pool:
        assert (count_workers(None), count_workers(pool)) == (3, 7)


def test_executor_failure_is_distinguished_from_an_error_in_a_job():
    def draw_input(rng, length):
        return np.ones(length) if length > 1000 else {}["missing"]

    scenario = replace(SCENARIO, input=draw_input)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError, match="missing"):
        tw.simulate({"a": LMS}, scenario, trials=1, executor=pool)
    with pytest.raises(tw.ParameterError, match=r"cannot run the study .*after shutdown"):
        tw.simulate({"a": LMS}, SCENARIO, trials=1, executor=pool)
    with ProcessPoolExecutor(1) as pool, pytest.raises(tw.ParameterError, match="draw_input"):
        tw.simulate({"a": LMS}, scenario, trials=1, executor=pool)


def test_dataframe_holds_the_statistics_and_the_curves():
    result = tw.sweep(tw.lms, {"step": [1e-4, 0.08]}, SCENARIO, trials=32)
    curve = result.at(step=0.08)
    summary = result.to_dataframe().set_index("step")
    assert summary.loc[0.08, "emse_db"] == curve.steady_state_db(measure="emse")
    assert_array_equal(summary["settling_time"], [np.nan, curve.settling_time()])
    curves = result.to_dataframe(curves=True).query("step == 0.08")
    assert_array_equal(curves[["sample", "mse_stderr"]].T, [range(300), curve.mse_stderr])


def test_latex_table_escapes_labels():
    study = tw.simulate({"[a_1] 5% & \\x{}\n": LMS}, SCENARIO, trials=32)
    msd, emse, mse, settling_time, _ = (cell.lstrip("-") for cell in study.table()[1][1:])
    assert study.to_latex().splitlines()[3:9] == [
        r"\begin{tabular}{lrrrrr}",
        r"\toprule",
        r"  Algorithm & MSD & EMSE & MSE & Settled at & Diverged \\",
        r"\midrule",
        r"  {[}a\_1] 5\% \& \textbackslash{}x\{\}  & "
        rf"$-${msd} & $-${emse} & $-${mse} & {settling_time} & 0 \\",
        r"\bottomrule",
    ]


def test_lanes_carry_the_delay_line_and_the_states_across_blocks():
    scenario = tw.Scenario([1.0], noise=tw.signals.Impulsive(), samples=4200)
    trial, algorithm = scenario.draw(), tw.cim_pnmcc()
    error = tw.Filter(algorithm, taps=1).process(trial.x, trial.d).error
    assert_allclose(tw.simulate({"a": algorithm}, scenario, trials=1)["a"].mse, error**2, atol=1e-9)


def test_plain_class_algorithm_matches_lms():
    class PlainLms(tw.Algorithm):
        __hash__ = None

        def update(self, weights, regressor, error):
            weights += 0.05 * error * regressor

    study = tw.simulate({"plain": PlainLms(), "LMS": LMS}, SCENARIO, trials=3)
    assert_allclose(study["plain"].msd, study["LMS"].msd, rtol=1e-9)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_fitting_noise_under_a_quiet_input_is_not_divergence(is_recorded):
    signal = tw.signals.Burst(tw.signals.Gaussian(), start=0, stop=128, gain=1e-5)
    if is_recorded:
        samples = signal.draw(np.random.default_rng(0), 1, range(640))[0]
        signal = tw.signals.Recording([*samples, *np.zeros(64)], random_start=False)
    scenario = replace(SCENARIO, input=signal, samples=600)
    curve = tw.simulate({"a": tw.cim_pnmcc()}, scenario, trials=16)["a"]
    assert curve.msd.max() > 1e4
    assert curve.steady_state_db() < -20
