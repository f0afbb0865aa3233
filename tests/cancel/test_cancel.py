import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import tapwise as tw
from tapwise.dsp.source import ComputedSource
from tapwise.metrics import reduction_db
from tapwise.tasks.cancel import task

PATH = [0.5, -0.3, 0.2, 0.1, -0.05, 0.03, 0.02, -0.01]
INDICES = np.arange(10_000)
TONE = np.sin(0.05 * INDICES)


def make_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or len(INDICES))


def apply_path(path, x):
    return lfilter(path, 1, x)


def delay_signal(x, lag):
    return np.roll(np.r_[x, np.zeros_like(x)], lag)[: len(x)]


def compute_snr_db(expected, result):
    return reduction_db(expected, result.cleaned - expected)


def get_findings(result):
    return {finding.code: finding.values for finding in result.findings}


def test_cleaned_is_the_signal_of_interest():
    x = make_noise(0)
    assert compute_snr_db(TONE, tw.cancel(x, TONE + apply_path([0.8, -0.4], x))) > 40


def test_algorithm_settles_to_the_error_of_its_filter_and_starts_better():
    x, algorithm = make_noise(0), tw.nlms(step=0.01)
    d = TONE + apply_path([0.8, -0.4], x)
    plain = tw.Filter(algorithm, taps=8).process(x, d).error
    cleaned = tw.cancel(x, d, taps=8, delay=0, algorithm=algorithm).cleaned
    assert_allclose(cleaned[-2000:], plain[-2000:], atol=0.02)
    assert reduction_db(TONE, cleaned - TONE) > reduction_db(TONE, plain - TONE) + 5


def test_signal_with_pauses_is_10_db_cleaner_than_with_least_squares():
    x, expected = make_noise(0), make_noise(1) * np.where(INDICES % 2000 < 1000, 1, 1e-3)
    d = expected + apply_path(make_noise(2, 40) / 6, x)
    regressors = np.array([delay_signal(x, lag) for lag in range(40)]).T
    plain = d - regressors @ np.linalg.lstsq(regressors, d)[0]
    assert compute_snr_db(expected, tw.cancel(x, d)) > reduction_db(expected, plain - expected) + 10


@pytest.mark.parametrize("x", [np.zeros(len(INDICES)), np.full(len(INDICES), 0.1), make_noise(0)])
def test_reference_that_explains_nothing_changes_nothing(x):
    d = 3 + TONE + 0.1 * make_noise(1)
    result = tw.cancel(x, d)
    assert_array_equal(result.cleaned, d)
    assert get_findings(result).keys() in ({"unrelated"}, {"silent_reference"})
    assert (result.reduction_db, result.peak_lag) == (0, None)


def test_signal_as_its_own_reference_is_rejected_with_the_remedy():
    with pytest.raises(tw.DataError, match=r"would erase it.*enhance_lines"):
        tw.cancel([make_noise(0), TONE], TONE)


@pytest.mark.parametrize("algorithm", [None, tw.nlms(step=0.3)])
def test_short_filter_reports_the_missed_fraction_and_a_long_one_cancels(algorithm):
    x = make_noise(0)
    d = 0.5 * x + 0.5 * delay_signal(x, 100)
    short, long = (tw.cancel(x, d, taps=taps, algorithm=algorithm) for taps in (16, 128))
    assert 2 < short.reduction_db < 3.5
    assert get_findings(short)["lags_missed"]["fraction"] == pytest.approx(0.5, abs=0.01)
    assert long.final_reduction_db > 55


@pytest.mark.parametrize("algorithm", [None, tw.nlms(step=0.3)])
@pytest.mark.parametrize("lag", [-5, 5, 200])
def test_lag_is_found_and_reported(lag, algorithm):
    x = make_noise(0)
    result = tw.cancel(
        x, 0.5 * delay_signal(x, lag) + 1e-3 * make_noise(1), taps=32, algorithm=algorithm
    )
    assert result.peak_lag == lag
    assert result.reduction_db > 45
    assert ("d_leads" in get_findings(result)) == (lag < 0)


def test_wrong_delay_is_obeyed_and_explained():
    x = make_noise(0)
    result = tw.cancel(x, 0.5 * delay_signal(x, 200), taps=32, delay=0)
    assert (result.delay, result.taps, result.reduction_db) == (0, 32, 0)
    assert get_findings(result)["lags_missed"]["peak_lag"] == 200


@pytest.mark.parametrize("surplus", [-10, 7])
def test_unequal_lengths_give_the_length_of_d_and_a_finding(surplus):
    x = make_noise(0, len(INDICES) + 7)
    result = tw.cancel(x[: len(INDICES) + surplus], TONE + apply_path(PATH, x)[: len(INDICES)])
    assert get_findings(result)["unequal_lengths"]["difference"] == surplus
    assert reduction_db(TONE[:-20], (result.cleaned - TONE)[:-20]) > 35


def test_several_complex_references_with_offsets_and_unlike_levels():
    x = make_noise(0, 3, len(INDICES)) + 1j * make_noise(1, 3, len(INDICES))
    x[1] += 3 * x[0]
    d = TONE + apply_path(PATH, x[0]) + apply_path([0, 1j, 0.4], x[1]) + delay_signal(x[2], 20)
    result = tw.cancel(x * [[1], [1e4], [1e-4]] + [[5], [0], [2j]], d + 40 - 7j)
    assert compute_snr_db(TONE, result) > 30
    assert result.offset == pytest.approx(40 - 7j, abs=0.2)


def test_reference_of_tones_needs_no_delay_and_cancels_from_the_first_period():
    def make_hum(first, third):
        return np.sin(0.04 * INDICES + first) + 0.4 * np.sin(0.12 * INDICES + third)

    expected = 0.1 * make_noise(0)
    assert compute_snr_db(expected, tw.cancel(make_hum(0, 0), expected + make_hum(1, 2.5))) > 10


@pytest.mark.parametrize(
    "gain",
    [np.where(INDICES < 4321, 1, -1), 1 + 0.5 * np.sin(INDICES / 1500)],
    ids=["jump", "oscillation"],
)
def test_changing_path_is_followed_and_reported(gain):
    x, expected = make_noise(0), 0.03 * make_noise(1)
    result = tw.cancel(x, expected + gain * apply_path(PATH, x))
    assert compute_snr_db(expected, result) > 12
    assert "time_varying" in get_findings(result)


def test_steady_path_is_not_reported_as_time_varying():
    for seed in range(5):
        x = apply_path([1, 0.9, 0.5], make_noise(seed))
        assert tw.cancel(x, make_noise(seed + 10) + apply_path(PATH, x)).findings == ()


def test_more_taps_than_samples_erase_nothing():
    x, expected = make_noise(0, 300), make_noise(1, 300)
    result = tw.cancel(x, expected + x, taps=400)
    assert compute_snr_db(expected, result) > 12
    assert get_findings(result)["few_samples"]["tap_count"] == 400


def test_algorithm_that_adds_noise_is_reported():
    x = make_noise(0)
    result = tw.cancel(x, make_noise(1) + 0.2 * x, algorithm=tw.nlms(step=1.5))
    assert get_findings(result)["amplified"]["gain_db"] == -result.reduction_db > 3


@settings(max_examples=3)
@given(st.integers(-12, 12), st.integers(-12, 12))
def test_levels_change_only_the_scale_of_the_result(x_decades, d_decades):
    x = make_noise(0, 600)
    d = apply_path(PATH, x) + 0.1 * make_noise(1, 600)
    scaled = tw.cancel(x * 10.0**x_decades, d * 10.0**d_decades).cleaned
    assert_allclose(scaled / 10.0**d_decades, tw.cancel(x, d).cleaned, atol=1e-6)


@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_shortest_signals_keep_their_length_and_gain_no_power(x_length, d_length, seed):
    cleaned = tw.cancel(make_noise(seed, x_length), make_noise(seed + 100, d_length)).cleaned
    assert cleaned.shape == (d_length,)
    assert cleaned.var() <= make_noise(seed + 100, d_length).var() + 1e-12


@pytest.fixture
def short_sections(monkeypatch):
    monkeypatch.setattr(task, "_SECTION_BYTES", 1 << 19)


@pytest.mark.usefixtures("short_sections")
def test_long_recording_streams_to_the_sink_with_the_accuracy_of_all_its_samples():
    x, expected = make_noise(0, 2, 200_000)
    blocks, fractions = [], []
    d = expected + apply_path(PATH, x)
    result = tw.cancel(x, d, taps=16, sink=blocks.append, progress=fractions.append)
    assert (len(blocks), len(result.cleaned)) == (13, 0)
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)
    assert np.var(np.concatenate(blocks) - expected) < 2 * 16 / len(d)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length():
    x = make_noise(0, 1 << 16)
    noise = 0.1 * make_noise(1, 600_011)  # with the period of x, a long filter would explain it

    def read_d(start, stop):
        return read_periodic(noise, start, stop) + 0.5 * read_periodic(x, start - 3, stop - 3)

    def measure_peak_bytes(length):
        reads = partial(read_periodic, x), read_d
        sources = (ComputedSource(read, (length,), x.dtype) for read in reads)
        tracemalloc.start()
        tw.cancel(*sources, sink=lambda block: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def read_periodic(signal, start, stop):
        return signal.take(np.arange(start, stop), mode="wrap")

    assert measure_peak_bytes(9 << 20) < 1.2 * measure_peak_bytes(3 << 20)


@pytest.mark.usefixtures("short_sections")
def test_interference_that_starts_late_is_found():
    x = make_noise(0, 60_000) * np.linspace(2, 1, 60_000)
    d = 0.01 * make_noise(1, 60_000) + delay_signal(x, 30) * (np.arange(60_000) > 40_000)
    assert tw.cancel(x, d).final_reduction_db > 35


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"taps": 0}, "taps must be at least 1"),
        ({"taps": 10**6}, "65536 taps in all"),
        ({"delay": 1.5}, "delay must be a whole number"),
        ({"algorithm": tw.nlms}, "call it"),
        ({"d": np.where(INDICES == 9000, np.nan, TONE)}, "d is nan at sample 9000"),
        ({"d": 1e200 * TONE}, "scale it down"),
        ({"x": []}, "x is empty"),
    ],
)
def test_bad_input_is_refused_before_any_output(arguments, message):
    blocks = []
    with pytest.raises(tw.TapwiseError, match=message):
        tw.cancel(**{"x": make_noise(0), "d": TONE, **arguments}, sink=blocks.append)
    assert blocks == []


def test_response_and_predict_reproduce_the_interference_on_new_references():
    x, new_x = make_noise(0), make_noise(5)
    result = tw.cancel(x, 3 + apply_path(PATH, delay_signal(x, 30)) + 1e-3 * make_noise(1))
    assert_allclose(result.response[30 - result.delay :][:8], PATH, atol=1e-4)
    expected = 3 + apply_path(PATH, delay_signal(new_x, 30))
    assert_allclose(result.predict(new_x), expected, atol=2e-3)


def test_each_output_equals_a_separate_call():
    x = make_noise(0)
    d = np.array([apply_path(PATH, x), delay_signal(x, 50), 0 * x]) + 0.1 * make_noise(1, 3, len(x))
    result = tw.cancel(x, d)
    assert_allclose(result.cleaned, [tw.cancel(x, row).cleaned for row in d], atol=1e-9)
    assert result.peak_lag == (0, 50, None)
    assert result.response.shape == (3, result.taps)
    assert result.response[1, 50 - result.delay] == pytest.approx(1, abs=0.01)
    assert result.predict(x).shape == d.shape


@pytest.mark.parametrize(("row", "value"), [(0, -9999), (1, 9.9e37)])
def test_sentinel_sample_affects_only_its_neighbourhood(row, value):
    x, expected = make_noise(0), 0.01 * make_noise(1)
    signals = np.array([x, expected + apply_path(PATH, x)])
    signals[row, 5000] = value
    error = tw.cancel(*signals).cleaned - expected
    assert np.delete(error, np.s_[4990:5020]).std() < 1e-3


def test_carrier_offset_is_compensated():
    x = np.exp(0.5j * np.pi * np.random.default_rng(0).integers(0, 4, len(INDICES)))
    d = apply_path([0, 1, 0.4j], x) * np.exp(0.02j * INDICES) + 0.01 * make_noise(1)
    result = tw.cancel(x, d)
    assert result.frequency_offset == pytest.approx(0.02 / (2 * np.pi), rel=1e-4)
    assert result.reduction_db > 40


def test_polynomial_basis_is_expanded_before_the_mean_is_removed():
    x = 0.5 + 0.3 * make_noise(0)
    d = 2 + x - 0.2 * x**3 + 1e-4 * make_noise(1)
    assert tw.cancel(x, d, algorithm=tw.memory_polynomial(tw.rls())).final_reduction_db > 60


@pytest.mark.parametrize("pause_gain", [1, 0.01])
def test_reported_interference_reduction_is_near_the_true_one(pause_gain):
    x, expected = make_noise(0), make_noise(1) * np.where(INDICES % 2000 < 1000, 1, pause_gain)
    interference = apply_path(make_noise(2, 40), x)
    result = tw.cancel(x, expected + interference)
    error = result.cleaned - expected
    true_db = reduction_db(interference, error - error.mean())
    assert result.interference_reduction_db == pytest.approx(true_db, abs=5)


def test_gaps_are_not_fitted_across():
    x, noise, path = make_noise(0, 6000), 1e-3 * make_noise(1, 6000), make_noise(2, 16)
    is_kept, gaps = np.arange(6000) % 500 < 250, tuple(range(250, 3000, 250))
    x, d = (
        ComputedSource(lambda a, b, kept=each[is_kept]: kept[a:b], (3000,), each.dtype, gaps)
        for each in (x, noise + apply_path(path, x))
    )
    result = tw.cancel(x, d)
    error = (result.cleaned - noise[is_kept])[np.arange(3000) % 250 >= 16]
    assert error.std() < 2e-4
    assert result.findings == ()
