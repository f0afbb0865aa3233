"""Gradient recipes with no arguments neither stall nor burst, and still reject impulses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter, sawtooth
from signals import errors_in_pieces, misalignment_db, through, white

import tapwise as tw

LENGTH = 40_000
TIME = np.arange(LENGTH)
SPARSE = np.zeros(28)
SPARSE[[10, 11, 12, 20]] = 0.8, -0.4, 0.2, 0.3
UNIFORM = np.random.default_rng(3).random(LENGTH)
JUMP_INPUTS = {
    "square": np.where(TIME % 200 < 100, 1.0, -1.0),
    "pulses": 1.0 * (TIME % 1000 == 100),
    "pulses on a tone": (TIME % 1000 == 100) + 0.1 * np.sin(0.3 * TIME),
    "held binary": np.repeat(np.sign(white(LENGTH // 16)), 16),
    "sawtooth": sawtooth(TIME / 20),
    "rare spikes": white(LENGTH) * (UNIFORM < 0.01),
    "frequent spikes": white(LENGTH) * (UNIFORM < 0.3),
    "bursts": white(LENGTH) * (TIME % 1000 < 8),
}
VARIABLE_STEP_RECIPES = ["gngd", "vss_lms", "za_vss_lms", "vss_l0_llms"]
RECIPES = [*VARIABLE_STEP_RECIPES, "pnlms", "ipnlms", "mpnlms", "sc_pnlms", "sc_mpnlms"]
RECIPES += ["nmcc", "pnmcc", "bs_pnmcc", "cim_pnmcc"]


def measure_misalignment_db(algorithm, x, system, noise=None):
    """Adapt on the output of ``system``, by default with Gaussian noise at 40 dB SNR."""
    output = through(system, x)
    noise = 0.01 * white(len(x), seed=7) if noise is None else noise
    f = tw.Filter(algorithm, len(system))
    f.process(x, output + output.std() * noise)
    return misalignment_db(f, system)


def make_impulsive_noise(fraction):
    return white(LENGTH, seed=7) * np.where(
        np.random.default_rng(8).random(LENGTH) < fraction, 3, 0.01
    )


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("excitation", JUMP_INPUTS)
def test_converges_like_nlms_on_inputs_with_jumps(name, excitation):
    nlms_db, actual_db = (
        measure_misalignment_db(algorithm, 1e-3 * JUMP_INPUTS[excitation], 50 * SPARSE)
        for algorithm in (tw.nlms(), tw.RECIPES[name]())
    )
    # Once the error is mostly noise, a variable step falls to about half that of NLMS.
    margin_db = -0.4 * nlms_db if name in VARIABLE_STEP_RECIPES else 6
    # SC-PNLMS has the lowest gain floor on sparse weights, so its inactive taps converge last.
    assert actual_db < nlms_db + (10 if name == "sc_pnlms" else margin_db)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "cim_pnmcc")) for name in RECIPES],
)
def test_converges_on_a_dense_decaying_system(name):
    system = white(256, seed=2) * 0.985 ** np.arange(256)
    assert measure_misalignment_db(tw.RECIPES[name](), white(6000), system) < -38


@pytest.mark.parametrize("fraction", [0.05, 0.2])
@pytest.mark.parametrize(
    "x",
    [
        white(LENGTH),
        np.sign(white(LENGTH)),
        1.0 * (UNIFORM < 0.5),
        lfilter([1], [1, -0.9], white(LENGTH)),
    ],
    ids=["gaussian", "binary", "unipolar binary", "autoregressive"],
)
def test_impulses_cost_under_6_db_on_inputs_without_jumps(x, fraction):
    clean_db = measure_misalignment_db(tw.nmcc(), x, SPARSE)
    assert (
        measure_misalignment_db(tw.nmcc(), x, SPARSE, make_impulsive_noise(fraction)) < clean_db + 6
    )


@pytest.mark.parametrize("excitation", ["square", "pulses on a tone", "sawtooth"])
def test_jumps_are_not_rejected_without_noise(excitation):
    assert measure_misalignment_db(tw.nmcc(), JUMP_INPUTS[excitation], SPARSE, noise=0) < -80


@pytest.mark.parametrize("seed", range(3))
def test_impulses_are_rejected_during_a_gradual_onset(seed):
    """The input rises by 40 dB in 60 samples, as speech does, and the system delays it by 100."""
    x = white(1100, seed=seed) * 10 ** np.interp(np.arange(1100), [1000, 1060], [-2, 0])
    system = np.eye(256)[100]
    d = through(system, x) + 1e-4 * white(1100, seed=7)
    d[1005:1100:10] += 10
    f = tw.Filter(tw.nmcc(), 256)
    f.process(x, d)
    assert misalignment_db(f, system) < -3


def make_quiet_start():
    x = white(3000) * np.where(np.arange(3000) < 700, 1e-5, 1)
    return x, through(SPARSE, x) + 0.01 * white(3000, seed=7)


@pytest.mark.parametrize("name", ["nlms", *RECIPES])
def test_quiet_start_outputs_at_most_twice_the_peak_of_d_for_any_chunking(name):
    x, d = make_quiet_start()
    f = tw.Filter(tw.RECIPES[name](), 28)
    output, error = f.copy().process(x, d)
    assert (abs(output) <= 2 * np.maximum.accumulate(abs(d))).all()
    assert np.std(error[-500:]) < 0.015
    if not name.startswith("sc_"):  # these amplify rounding differences
        assert_allclose(errors_in_pieces(f, x, d, [5, 699, 701, 702, 1500]), error, atol=1e-6)


def test_overshoot_resets_the_weights_at_that_sample():
    x, d = make_quiet_start()
    run = tw.Filter(tw.nlms(), 28).record(x, d)
    assert abs(run.weights[:, 699]).max() > 100
    assert not run.weights[:, 700].any()


@pytest.mark.slow
def test_fft_lookahead_resets_at_the_same_samples_as_the_sample_loop():
    x, d = white(20_000), np.sign(white(20_000, seed=1))
    f = tw.Filter(tw.nlms(step=1.5), 1536)
    expected = f.copy().record(x, d, every=len(d)).output
    assert np.count_nonzero(expected[2000:] == 0) > 5
    assert_allclose(f.process(x, d).output, expected, atol=1e-9)


def test_frozen_and_given_weights_are_not_reset():
    x, d = make_quiet_start()
    f = tw.Filter(tw.nlms(), 28)
    f.process(x[:700], d[:700])
    expected = through(f.weights, x)[700:]
    assert_allclose(f.process(x[700:], d[700:], adapt=False).output, expected, rtol=1e-9)

    f = tw.Filter(tw.nlms(step=1e-9), 28, weights=SPARSE)
    assert_allclose(f.process(x, 0 * d).output, through(SPARSE, x), atol=1e-5)


def test_given_eps_never_resets():
    x, d = make_quiet_start()
    assert abs(tw.Filter(tw.nlms(eps=0), 28).process(x, d).output).max() > 100 * abs(d).max()


def measure_steady_state_db(algorithm, system):
    f = tw.Filter(algorithm, len(system))
    x = white(LENGTH)
    weights = f.record(x, through(system, x) + 10 * make_impulsive_noise(0.05), every=7).weights
    return 10 * np.log10(np.mean((weights.T[2000:] - system) ** 2))


@pytest.mark.parametrize("taps", [12, pytest.param(256, marks=pytest.mark.slow)])
def test_refresh_interval_8_is_within_half_a_db_of_the_exact_filter(taps):
    system = np.zeros(taps)
    system[[3, 9]] = 0.8, -0.6
    exact_db, refreshed_db = (
        measure_steady_state_db(tw.cim_pnmcc(refresh_interval=interval), system)
        for interval in (1, 8)
    )
    assert refreshed_db < exact_db + 0.5


def test_symmetric_gains_3_db_on_a_linear_phase_system():
    system = np.r_[SPARSE, SPARSE[::-1]]
    free_db = measure_steady_state_db(tw.nmcc(), system)
    assert measure_steady_state_db(tw.symmetric(tw.nmcc()), system) < free_db - 3
