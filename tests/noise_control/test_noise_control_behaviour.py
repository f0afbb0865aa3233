"""The default controller's accuracy, safeguards and errors."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import toeplitz
from scipy.signal import hilbert, lfilter

import tapwise as tw
from tapwise.metrics import reduction_db

LENGTH, TAPS = 24_000, 32
TIME = np.arange(LENGTH)
LATE = np.s_[..., 8000:]
PRIMARY = np.r_[np.zeros(16), 1.0, -0.6, 0.4, 0.2]
SECONDARY = np.r_[np.zeros(8), 0.5, 1.0, -0.3]  # with a zero outside the unit circle
WHITE, SENSOR_NOISE, OTHER = np.random.default_rng(0).standard_normal((3, LENGTH))
TONES = np.sin(0.4 * TIME) + 0.5 * np.sin(1.1 * TIME)
COLORED = lfilter([1, 0, -1], [1, -1.2, 0.7], WHITE)


def make_disturbance(x):
    d = lfilter(PRIMARY, 1, x)
    return d + 0.03 * d.std() * SENSOR_NOISE


def simulate(x, d=None, path=SECONDARY, **options):
    d = make_disturbance(x) if d is None else d
    result = tw.simulate_noise_control(x, d, path, **{"taps": TAPS, **options})
    return result, reduction_db(d[LATE], result.residual[LATE])


def rotate_phase(degrees):
    analytic = hilbert(np.pad(SECONDARY, 512))[512:544]
    return (analytic * np.exp(1j * np.radians(degrees))).real


def compute_optimal_reduction_db(x):
    d, rows = make_disturbance(x)[LATE], toeplitz(lfilter(SECONDARY, 1, x), np.zeros(TAPS))[8000:]
    return reduction_db(d, d - rows @ np.linalg.lstsq(rows, d)[0])


@pytest.mark.parametrize("x", [WHITE, COLORED, TONES], ids=["white", "colored", "tones"])
def test_default_is_within_half_a_decibel_of_the_wiener_filter(x):
    d, impulses = make_disturbance(x), 50 * x.std() * OTHER * (TIME % 397 == 0)
    exact, exact_db = simulate(x)
    _, rotated_db = simulate(x, model=rotate_phase(20))
    impulsive, _ = simulate(x, d + impulses)
    impulsive_db = reduction_db(d[LATE], (impulsive.residual - impulses)[LATE])

    assert min(exact_db, rotated_db, impulsive_db) > compute_optimal_reduction_db(x) - 0.5
    assert_allclose(exact.residual, d - lfilter(SECONDARY, 1, exact.output), atol=1e-10)
    assert exact.findings == impulsive.findings == ()


@pytest.mark.parametrize("scales", [(1e-9, 1e-9, 1), (3e4, 1e-3, 1e5), (1e-20, 1e20, 1e-20)])
def test_default_is_independent_of_units(scales):
    x_scale, d_scale, path_scale = scales
    scaled, _ = simulate(x_scale * WHITE, d_scale * make_disturbance(WHITE), path_scale * SECONDARY)

    assert_allclose(scaled.residual / d_scale, simulate(WHITE)[0].residual, atol=1e-8)


@pytest.mark.parametrize("sensor_level", [0, 1e-6])
def test_sudden_onset_is_cancelled_and_never_amplified(sensor_level):
    x = WHITE * (TIME > 4000)
    d = lfilter(PRIMARY, 1, x) + 3e4 * sensor_level * SENSOR_NOISE
    result, late_db = simulate(x + sensor_level * OTHER, d)

    assert late_db > 27
    assert np.abs(result.residual).max() <= np.abs(d).max()
    assert result.findings == ()


def test_impacts_in_the_reference_are_not_taken_for_outliers():
    assert simulate(WHITE * np.exp(-(TIME % 1500) / 20))[1] > 27


def test_unrelated_reference_adds_no_noise():
    result, late_db = simulate(WHITE, OTHER)

    assert abs(late_db) < 0.02
    assert result.findings == ()


@pytest.mark.parametrize("event", ["burst", "primary path", "level"])
def test_a_change_in_the_noise_is_not_blamed_on_the_model(event):
    x = WHITE * np.where((TIME > 8000) & (event == "level"), 30, 1)
    d = make_disturbance(x) * np.where((TIME > 8000) & (event == "primary path"), -3, 1)
    result, _ = simulate(x, d + 5 * OTHER * (abs(TIME - 8000) < 1000) * (event == "burst"))

    assert (result.findings, result.gain) == ((), 1)
    assert result.final_reduction_db > 27


@pytest.mark.parametrize("x", [COLORED, TONES], ids=["colored", "tones"])
@pytest.mark.parametrize("degrees", [60, -60, 90, -90, 180])
def test_wrong_model_adds_no_noise(x, degrees):
    assert simulate(x, model=rotate_phase(degrees))[1] >= 0


@pytest.mark.parametrize("algorithm", [None, tw.nlms(step=0.2, eps=1e-3)])
def test_inverted_model_is_muted_with_a_finding(algorithm):
    options = {"model": -SECONDARY, "algorithm": algorithm, "update_interval": 16}
    result, late_db = simulate(WHITE, **options)

    (finding,) = result.findings
    assert (finding.code, finding.values["gain"], result.gain, late_db) == ("backed_off", 0, 0, 0)
    assert finding.values["change_db"] > 0
    assert "secondary path is probably wrong" in finding
    assert np.abs(result.residual).max() < 10 * np.abs(make_disturbance(WHITE)).max()


def test_full_gain_returns_after_the_path_is_right_again():
    x = np.tile(WHITE[:512], 1000)
    controller, output = tw.NoiseController([1.0], taps=2, update_interval=512), []
    for index, block in enumerate(x.reshape(-1, 512)):
        output = controller.predict(block)
        controller.update(block - (-0.3 * output if index < 5 else output))
        if index == 5:
            assert controller.gain == 0.5

    assert controller.gain == 1
    assert reduction_db(block, block - output) > 60


@pytest.mark.parametrize("algorithm", [None, tw.nlms(step=0.2, eps=1e-3)])
def test_limited_tone_is_cancelled_as_far_as_the_limit_allows(algorithm):
    x = np.sin(0.4 * TIME)
    limit = np.abs(simulate(x)[0].output[LATE]).max() / 2
    result, late_db = simulate(x, output_limit=limit, algorithm=algorithm, update_interval=16)

    assert np.abs(result.output).max() <= limit
    assert late_db == pytest.approx(6, abs=0.3)  # half the amplitude, with no harmonics
    assert [finding.code for finding in result.findings] == ["output_limited"]


def test_default_controls_coupled_channels():
    x, path = np.array([WHITE, OTHER]), np.random.default_rng(3).standard_normal((3, 2, 4))
    expected = np.random.default_rng(4).standard_normal((2, 2, 8))
    y = [sum(lfilter(taps, 1, row) for taps, row in zip(rows, x, strict=True)) for rows in expected]
    d = np.array([sum(lfilter(h, 1, row) for h, row in zip(rows, y, strict=True)) for rows in path])

    result, _ = simulate(x, d, path, taps=8)

    assert_allclose(result.weights, expected, atol=1e-4)
    assert result.final_reduction_db.shape == (3,)
    assert result.final_reduction_db.min() > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        tw.lattice_rls(),
        tw.rls(),
        tw.apa(step=0.1),
        tw.ipnlms(),
        tw.fdaf(),
        tw.convex(tw.nlms(), tw.rls()),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_every_engine_cancels(algorithm):
    assert simulate(WHITE, algorithm=algorithm)[1] > compute_optimal_reduction_db(WHITE) - 3


@pytest.mark.slow
def test_identified_path_keeps_its_delay():
    fit = tw.identify(OTHER, lfilter(SECONDARY, 1, OTHER) + 0.01 * SENSOR_NOISE)

    assert simulate(WHITE, model=fit)[1] == pytest.approx(simulate(WHITE)[1], abs=0.1)
    with pytest.raises(tw.DataError, match="responds before its input, from lag -20"):
        tw.NoiseController(replace(fit, delay=-20))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ([0.0, 0.0], {}, "secondary_path is empty or zero"),
        ([], {}, "secondary_path is empty or zero"),
        ([1, np.nan], {}, "secondary_path is nan at sample 1"),
        ([1j], {}, "secondary_path is complex"),
        (np.ones((2, 5)), {}, r"for one loudspeaker pass secondary_path\[:, None\]"),
        ([1], {"taps": 0}, "taps must be at least 1"),
        ([1], {"taps": 9000}, "default algorithm takes at most 8192"),
        ([1], {"output_limit": 0}, "output_limit must be a finite number above 0"),
        ([1], {"algorithm": tw.nlms}, "call it"),
        ([1], {"algorithm": tw.memory_polynomial(tw.nlms(), order=3)}, "use a linear algorithm"),
        (np.ones((2, 2, 1)), {"algorithm": tw.lattice_rls()}, "2 filters on 2 error microphones"),
    ],
)
def test_invalid_settings_are_refused(path, options, message):
    with pytest.raises(tw.TapwiseError, match=message):
        tw.NoiseController(path, **options)


def test_invalid_calls_leave_the_state_unchanged():
    expected, _ = simulate(WHITE)
    controller = tw.NoiseController(SECONDARY, taps=TAPS)
    controller.process(WHITE[:2000], expected.residual[:2000])
    for reference, error, message in [
        ([1, 2], [1, np.inf], "error is inf at sample 1"),
        ([1, 2], [1, 2, 3], "reference has 2 samples and error has 3"),
        (np.ones((5, 2)), np.ones(5), r"reference must have shape \(1, samples\)"),
        (1e200, 0, "reference reaches 1e\\+200"),
    ]:
        with pytest.raises(tw.DataError, match=message):
            controller.process(reference, error)
    with pytest.raises(tw.ParameterError, match="update needs a predict"):
        controller.update(0.0)

    output = controller.process(WHITE[2000:], expected.residual[2000:])
    assert_allclose(output, expected.output[2000:], atol=1e-9)


class UnstableLms(tw.Algorithm):
    def update(self, weights, regressor, error):
        return weights + 10 * error * regressor


@pytest.mark.parametrize(
    "algorithm", [UnstableLms(), pytest.param(tw.lms(step=10.0), marks=pytest.mark.slow)]
)
def test_divergence_raises_and_resets_the_controller(algorithm):
    controller = tw.NoiseController([1.0], taps=4, algorithm=algorithm)
    with pytest.raises(tw.DivergenceError, match="the controller diverged by sample"):
        controller.process(WHITE, OTHER)

    assert_array_equal(controller.weights, np.zeros(4))
