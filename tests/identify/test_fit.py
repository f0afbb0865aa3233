from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.signal import butter, chirp, lfilter
from signals import SYSTEM, experiment, through, white

import tapwise as tw
from tapwise.dsp.source import ComputedSource

G168_PATH = tw.systems.G168("D.2").weights.ravel()


def delay_response(system, lag):
    return np.pad(system, (lag, 0))


def compute_misalignment_db(fit, system):
    """Misalignment over the lags of both, from 0."""
    first, stop = min(fit.delay, 0), max(fit.lags[-1] + 1, system.shape[-1])
    error = np.zeros((*system.shape[:-1], stop - first), complex)
    error[..., fit.lags - first] = fit.response
    error[..., -first : system.shape[-1] - first] -= system
    return -tw.metrics.reduction_db(system, error)


def compute_least_squares_db(x, d, system):
    weights = np.linalg.lstsq(toeplitz(x, np.zeros(len(system))), d)[0]
    return tw.metrics.misalignment_db(weights, system)


@pytest.mark.parametrize("samples", [30, 100, 3000])
@pytest.mark.parametrize("dtype", [float, complex])
def test_noiseless_data_give_the_exact_response_and_length(samples, dtype):
    system = white(6, dtype, seed=1)
    x = white(samples, dtype)
    fit = tw.identify(x, through(delay_response(system, 2), x))
    assert fit.delay == 2
    assert_allclose(fit.response, system, atol=1e-8)
    assert fit.explained == pytest.approx(1)
    assert fit.findings == ()


@pytest.mark.parametrize("lag", [-300, 0, 1500])
def test_positive_and_negative_delays_are_estimated(lag):
    x, d = experiment(8000)
    fit = tw.identify(x[2000:6000], d[2000 - lag : 6000 - lag])
    assert fit.delay == lag
    assert_allclose(fit.response, SYSTEM, atol=1e-4)


def test_dense_responses_match_least_squares_with_calibrated_errors():
    losses, covered = [], []
    for seed in range(6):
        x, system = white(1500, seed=seed), white(64, seed=seed + 10)
        d = through(system, x) + white(1500, seed=seed + 20)
        fit = tw.identify(x, d, taps=64)
        losses.append(compute_misalignment_db(fit, system) - compute_least_squares_db(x, d, system))
        covered.append(np.abs(fit.response - system) < 2 * fit.std)
    assert np.mean(losses) < 0.5
    assert 0.9 < np.mean(covered) < 0.99


def test_distant_isolated_taps_are_found_and_beat_least_squares():
    system = np.zeros(3000)
    system[[40, 900, 2999]] = 1, -0.4, 0.2
    x = white(12_000)
    fit = tw.identify(x, through(system, x) + 0.1 * white(12_000, seed=1))
    assert [fit.lags[index] for _, index in fit.main_taps()] == [40, 900, 2999]
    assert compute_misalignment_db(fit, system) < -45  # least squares would have -25


def test_long_response_is_solved_in_sections():
    system = white(1500, seed=1) * np.exp(-np.arange(1500) / 400)
    x = lfilter([1], [1, -0.8], white(12_000))
    assert compute_misalignment_db(tw.identify(x, through(system, x)), system) < -100


def test_inputs_of_different_scales_each_get_a_row():
    x = white((3, 2000)) * [[1], [1e-4], [1e3]]
    systems = white((3, 10), seed=1) / [[1], [1e-4], [1e3]]
    fit = tw.identify(x, sum(map(through, systems, x, strict=False)))
    assert_allclose(fit.response, systems, rtol=1e-6)
    assert fit.std.shape == (3, 10)


@settings(max_examples=4)
@given(st.integers(-100, 100), st.integers(-100, 100))
def test_result_is_equivariant_to_scaling(x_power, d_power):
    x, d = experiment(100, noise=0.01)
    fit = tw.identify(x * 10.0**x_power, d * 10.0**d_power, taps=8)
    assert_allclose(fit.response * 10.0 ** (x_power - d_power), SYSTEM, atol=0.005)
    assert fit.noise_std / 10.0**d_power == pytest.approx(0.01, rel=0.2)


def test_offsets_are_removed_from_a_steady_state_record():
    x = 1000 + white(700)
    d = through(SYSTEM, x) - 77
    fit = tw.identify(x[500:], d[500:])
    assert_allclose(fit.response, SYSTEM, atol=1e-8)
    assert fit.offset == pytest.approx(-77)


@pytest.mark.parametrize(("fraction", "amplitude"), [(0.05, 5), (0.3, 5), (0.001, 1e12)])
def test_impulses_are_counted_and_excluded(fraction, amplitude):
    x, d = experiment(4000, noise=0.01)
    is_impulse = np.random.default_rng(3).random(4000) < fraction
    fit = tw.identify(x, d + amplitude * is_impulse * white(4000, seed=4))
    assert compute_misalignment_db(fit, SYSTEM) < -55
    assert fit.outliers == pytest.approx(is_impulse.mean(), abs=0.005)
    assert fit.noise_std == pytest.approx(0.01, rel=0.1)


def test_noise_burst_is_downweighted_and_is_no_change():
    x, d = experiment(6000, noise=0.01)
    d[4000:] += 3 * white(2000, seed=5)
    fit = tw.identify(x, d)
    assert compute_misalignment_db(fit, SYSTEM) < -55
    assert fit.changed_at is None


def test_coloured_noise_is_whitened():
    x, system = white(4000), white(30, seed=1)
    d = through(system, x) + lfilter([1], [1, -0.98], white(4000, seed=2))
    assert (
        compute_misalignment_db(tw.identify(x, d), system)
        < compute_least_squares_db(x, d, system) - 4
    )


@pytest.mark.slow
def test_smooth_tail_is_fitted_and_not_treated_as_coloured_noise():
    x, system = white(4000), 0.99 ** np.arange(1000)
    fit = tw.identify(x, through(system, x) + 0.1 * white(4000, seed=1))
    assert compute_misalignment_db(fit, system) < -40


def test_unexcited_band_is_regularised():
    x = lfilter(*butter(8, 0.3), white(6000))
    fit = tw.identify(x, through(delay_response(G168_PATH, 20), x) + 0.005 * white(6000, seed=1))
    assert compute_misalignment_db(fit, delay_response(G168_PATH, 20)) < -3
    assert fit.explained > 0.999


@pytest.mark.parametrize(
    "x",
    [
        np.eye(1, 500)[0],
        np.arange(500.0) >= 100,
        np.pad(chirp(np.arange(3000), 0.001, 3000, 0.5, "logarithmic"), (0, 200)),
        np.sign(white(500)),
    ],
    ids=["click", "step", "sweep", "symbols"],
)
def test_standard_excitations_give_the_response(x):
    fit = tw.identify(x, through(G168_PATH, x) + 1e-4 * white(len(x), seed=1))
    assert compute_misalignment_db(fit, G168_PATH) < -40


def test_explained_is_measured_on_held_out_samples():
    x, system = white(300), white(100, seed=1)
    d = through(system, x) + 5 * white(300, seed=2)
    fit = tw.identify(x, d, taps=100, delay=0)
    fitted = 1 - np.var(d - through(fit.response, x)) / np.var(d)
    assert 0.5 < fit.explained < fitted - 0.05


@pytest.mark.parametrize(
    ("options", "lags"),
    [
        ({"taps": 256}, (0, 255)),
        ({"taps": 64}, (100, 163)),
        ({"delay": 90}, (90, 163)),
        ({"taps": 80, "delay": 95}, (95, 174)),
    ],
)
def test_taps_and_delay_fix_the_lags(options, lags):
    x = white(2000)
    fit = tw.identify(x, through(delay_response(G168_PATH, 100), x), **options)
    assert (fit.lags[0], fit.lags[-1]) == lags
    assert compute_misalignment_db(fit, delay_response(G168_PATH, 100)) < -100


def test_adaptive_result_equals_the_filter_run_alone():
    x, d = experiment(3000, noise=0.01)
    alone = tw.Filter(tw.nlms(), taps=8)
    alone.process(x, d)
    fit = tw.identify(x, d, taps=8, delay=0, algorithm=tw.nlms())
    assert_allclose(fit.response, alone.weights, atol=1e-12)
    assert fit.std is None
    assert fit.explained > 0.99


def test_adaptive_filter_gets_aligned_and_centred_signals():
    x, d = experiment(3000)
    fit = tw.identify(x[:-40] + 5, d[40:] + 2, algorithm=tw.nlms())
    assert fit.delay == -40
    assert compute_misalignment_db(replace(fit, delay=0), SYSTEM) < -40
    assert fit.offset == pytest.approx(2 - 5 * SYSTEM.sum(), abs=0.1)


def test_long_source_is_read_in_blocks_with_monotonic_progress(monkeypatch):
    monkeypatch.setattr("tapwise.estimation.conditioning.MAX_CACHED_VALUES", 1 << 17)
    reads, fractions = [], []

    class LoggingSource:
        def __init__(self, samples):
            self.samples, self.shape, self.dtype = samples, samples.shape, samples.dtype

        def __getitem__(self, index):
            reads.append(self.samples[index].size)
            return self.samples[index]

    x, d = experiment(200_000, noise=0.01)
    d[::50] += 5
    fit = tw.identify(LoggingSource(x), LoggingSource(d), progress=fractions.append)
    assert compute_misalignment_db(fit, SYSTEM) < -75  # the excerpt alone would give -71
    assert max(reads) < len(x)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize(
    ("x", "d", "options", "message"),
    [
        (white((50, 2)), white(50), {}, "x.T"),
        (np.ones(50), white(50), {}, "x never changes"),
        (white(50), np.r_[white(49), np.nan], {}, "nan at sample 49"),
        ([1, 2], [3, 4], {}, "too few"),
        (["a"] * 50, white(50), {}, "numbers"),
        (white(50), white(50), {"taps": 0}, "at least 1"),
        (white(50), white(50), {"taps": 10**9}, "at most"),
        (white(50), white(50), {"taps": 100_000}, "ask for fewer"),
        (white(50), white(50), {"delay": 50}, "at most 49"),
        (white(50), white(50), {"algorithm": "nlms"}, "algorithm"),
    ],
)
def test_invalid_arguments_raise_with_their_cause(x, d, options, message):
    with pytest.raises(tw.TapwiseError, match=message):
        tw.identify(x, d, **options)


def test_one_tone_costs_no_more_taps_than_the_true_response():
    x = np.sin(0.1 * np.arange(4000))
    fit = tw.identify(x, through(SYSTEM, x))
    assert len(fit.lags) < 40
    expected = np.exp(-0.1j * np.arange(8)) @ SYSTEM
    assert fit.frequency_response(0.1 / (2 * np.pi)).gain == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("x_length", "d_length"), [(1000, 3000), (3000, 1000)])
def test_either_signal_may_be_cut_short(x_length, d_length):
    x, d = experiment(3000, noise=0.01)
    assert compute_misalignment_db(tw.identify(x[:x_length], d[:d_length]), SYSTEM) < -55


def test_response_is_read_from_d_after_x_has_ended():
    x, system = white(100), white(150, seed=1)
    fit = tw.identify(x, np.pad(np.convolve(x, system), (200, 300)))
    assert compute_misalignment_db(fit, delay_response(system, 200)) < -80


def test_delay_beyond_half_the_recording_is_found():
    x, d = experiment(3000, noise=0.01)
    assert tw.identify(x, np.pad(d, (2200, 0))[:3000]).peak_lag == 2200


def test_rows_that_span_a_gap_are_excluded():
    x, system = white(4000), white(60, seed=1)
    is_kept = np.arange(4000) % 200 < 100
    gaps = tuple(range(100, 2000, 100))
    x, d = (
        ComputedSource(lambda a, b, kept=each[is_kept]: kept[a:b], (2000,), each.dtype, gaps)
        for each in (x, through(system, x))
    )
    assert compute_misalignment_db(tw.identify(x, d, taps=60, delay=0), system) < -80


def test_step_response_is_not_mistaken_for_a_trend():
    x, system = 5.0 + (np.arange(300) >= 30), 0.05 * 0.975 ** np.arange(300)
    fit = tw.identify(x, 20 + through(system, x - 5) + 0.01 * white(300))
    assert fit.trend == 0
    assert fit.response.sum() == pytest.approx(2, rel=0.02)


@pytest.mark.slow
def test_hammer_impact_with_sensor_offsets_gives_the_resonance():
    force = np.pad(np.hanning(9), (40, 975))
    system = 0.03 * np.exp(-np.arange(1024) / 150) * np.sin(2 * np.pi * np.arange(1024) / 32)
    x, d = force + 0.05 + 1e-4 * white(1024), through(system, force) + 1e-3 * white(1024, seed=1)
    gain = tw.identify(x, d + 0.2).frequency_response(1 / 32).gain
    assert gain == pytest.approx(np.fft.fft(system)[32], rel=0.01)


def test_predict_reproduces_d_for_a_new_input():
    x, new_x = white((2, 1000)), white((2, 300), seed=1)

    def simulate(x):
        return 3 + through(delay_response(SYSTEM, 5), x[0]) - x[1]

    fit = tw.identify(x, simulate(x))
    assert_allclose(fit.predict(new_x), simulate(new_x), atol=1e-8)
    with pytest.raises(tw.DataError, match="x has 1 channels but the response has 2"):
        fit.predict(new_x[0])


def test_frequency_response_takes_hertz_and_has_the_least_squares_error():
    x, system = lfilter([1], [1, -0.8], white(2000)), white(20, seed=1)
    fit = tw.identify(x, through(system, x) + 0.1 * white(2000, seed=2), sample_rate=100)
    frequencies = np.array([0, 10, 25, 45])
    basis = np.exp(-2j * np.pi * np.outer(frequencies / 100, np.arange(20)))
    matrix = toeplitz(x, np.zeros(20))
    variance = np.diag(basis @ np.linalg.inv(matrix.T @ matrix) @ basis.conj().T).real
    gain, std = fit.frequency_response(frequencies)
    assert_allclose(std[1:], 0.1 * np.sqrt(variance[1:]), rtol=0.1)
    assert (
        1 < std[0] / (0.1 * np.sqrt(variance[0])) < 1.3
    )  # the trimmed taps show at the least error
    assert (np.abs(gain - basis @ system) < 3 * std).all()


def test_several_outputs_share_their_lags_and_gain_a_leading_axis():
    x = white(1000)
    d = np.array(
        [through([0, 0, 1, 0.5], x), through([0, 0, 0, 0, -2], x) + 1, white(1000, seed=1)]
    )
    fit = tw.identify(x, d)
    assert fit.delay == 2
    assert_allclose(fit.response, [[1, 0.5, 0], [0, 0, -2], [0, 0, 0]], atol=1e-8)
    assert_allclose(fit.explained, [1, 1, 0], atol=1e-8)
    assert_allclose(fit.predict(x)[:2], d[:2], atol=1e-8)
    assert_allclose(fit.frequency_response([0]).gain, [[1.5], [-2], [0]], atol=1e-8)
    assert [(each.code, each.values["output"]) for each in fit.findings] == [("unrelated", 2)]


def test_polynomial_model_is_fitted_to_x_with_its_mean():
    x = 0.5 + 0.3 * white(2000)
    algorithm = tw.memory_polynomial(tw.rls(), order=3)
    fit = tw.identify(x, x - 0.2 * x**3, taps=1, delay=0, algorithm=algorithm)
    assert_allclose(fit.predict([0.0, 1.0]), [0, 0.8], atol=1e-3)


def test_gaps_closer_than_the_first_window_narrow_it():
    x, system = white(3200), white(16, seed=1)
    is_kept, gaps = np.arange(3200) % 160 < 80, tuple(range(80, 1600, 80))
    x, d = (
        ComputedSource(lambda a, b, kept=each[is_kept]: kept[a:b], (1600,), each.dtype, gaps)
        for each in (x, through(system, x) + 1e-3 * white(3200, seed=2))
    )
    fit = tw.identify(x, d)
    assert fit.noise_std == pytest.approx(1e-3, rel=0.1)
    assert fit.findings == ()


def test_coarsely_quantised_output_has_no_outliers():
    x = white(2000)
    fit = tw.identify(x, np.round(through(0.6 * SYSTEM, x)))
    assert compute_misalignment_db(fit, 0.6 * SYSTEM) < -12
    assert fit.outliers < 0.005


def test_zero_padding_of_d_is_no_change():
    x, d = experiment(2000, noise=0.01)
    fit = tw.identify(x, np.pad(d[:1600], (0, 400)))
    assert fit.changed_at is None
    assert compute_misalignment_db(fit, SYSTEM) < -50
