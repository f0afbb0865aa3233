"""`Filter`: conventions, argument handling, error reporting and rollback."""

import _thread
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import equations
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from signals import SYSTEM, errors_in_pieces, experiment, misalignment_db, through, white

import tapwise as tw

EXACT = tw.nlms(step=1, eps=0)


@pytest.mark.parametrize(
    ("algorithm", "x", "d", "errors", "weights"),
    [
        (EXACT, [1, 2, 3, 4], [1, 3, 5, 7], [1, 1, 0.4, 0.246154], [1.531692, 0.291077]),
        (EXACT, [1, 0, 0], [1, 2, 3], [1, 2, 3], [1, 2, 3]),
        (EXACT, np.int16([30000, 30000]), np.int16([15000, 15000]), [15000, 0], [0.5]),
        (EXACT, [0, 0, 0], [1, 1, 1], [1, 1, 1], [0]),
        (EXACT, [0j, 0, 0], [1, 1, 1], [1, 1, 1], [0]),
        (EXACT, [1j, 1], [-2 + 1j, 1 + 2j], [-2 + 1j, 0], [1 + 2j]),
        (tw.rls(forgetting=1, eps=1), [1, 2, 3], [1, 3, 5], [1, 2, 1], [28 / 26, 19 / 26]),
    ],
)
def test_small_cases_match_closed_form_results(algorithm, x, d, errors, weights):
    for cuts in ([], [2]):
        f = tw.Filter(algorithm, len(weights), dtype=complex if np.iscomplexobj(x) else float)
        assert_allclose(errors_in_pieces(f, np.array(x), np.array(d), cuts), errors, atol=1e-6)
        assert_allclose(f.weights, weights, atol=1e-6)


def test_frozen_weights_filter_across_calls_and_reset_returns_to_them():
    f = tw.Filter(EXACT, 2, weights=[0, 1])
    assert [f.process(sample, 0, adapt=False).output for sample in (1, 2, 3)] == [0, 1, 2]
    f.process(1.0, 9.0)
    f.reset()
    assert (f.weights.tolist(), f.process(5, 0).output) == ([0, 1], 0)


def test_the_error_is_the_cleaned_signal():
    x, sine = white(20_000), np.sin(0.05 * np.arange(20_000))
    error = tw.Filter(tw.nlms(step=0.01), 8).process(x, sine + through([0.8, -0.4], x)).error
    assert tw.metrics.reduction_db(sine[10_000:], (error - sine)[10_000:]) > 20


def test_an_equaliser_needs_a_delayed_target_on_a_non_minimum_phase_channel():
    symbols = np.sign(white(8000))
    received = through([0.5, 1], symbols)
    errors = [
        tw.Filter(tw.nlms(step=0.1), 16).process(received, np.roll(symbols, delay)).error[-500:]
        for delay in (0, 12)
    ]
    assert errors[0].std() > 0.5
    assert errors[1].std() < 1e-3


@pytest.mark.parametrize("recipe", [tw.nlms, tw.cim_pnmcc])
def test_low_input_level_does_not_fit_measurement_noise(recipe):
    x, f = white(4000) * np.repeat([1, 1e-6], 2000), tw.Filter(recipe(), 8)
    f.process(x, through(SYSTEM, x) + 1e-3 * white(4000, seed=2))
    assert misalignment_db(f) < -45


def test_a_mask_protects_the_weights_from_double_talk():
    x, d = experiment(6000)
    double_talk = np.arange(6000) >= 5000
    f = tw.Filter(tw.nlms(), 8)
    f.process(x, d + double_talk * white(6000, seed=5), adapt=~double_talk)
    assert misalignment_db(f) < -50


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda a: a.astype(np.int16),
        lambda a: a.astype(np.float16),
        lambda a: np.repeat(a, 2)[::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.frombuffer(a.tobytes()),
        lambda a: np.frombuffer(a.astype(">f8").tobytes(), ">f8"),
        lambda a: np.frombuffer(b"." + a.tobytes(), offset=1),
        np.ma.array,
    ],
)
def test_array_type_and_layout_do_not_change_the_result(convert):
    x, d = (np.round(100 * signal) for signal in experiment(100))
    expected = tw.Filter(tw.nlms(), 8).process(x, d).error
    assert_array_equal(tw.Filter(tw.nlms(), 8).process(convert(x), convert(d)).error, expected)


@pytest.mark.parametrize(
    ("x", "d", "options", "message"),
    [
        (np.ones(90), np.ones(100), {}, "x has 90 samples and d has 100"),
        (np.ones(3) * 1j, np.ones(3), {}, "x is complex but the filter is real"),
        (1.0, 1j, {}, "d is complex"),
        (float("nan"), 1.0, {}, "x is nan at sample 0"),
        (np.ones((2, 3)), np.ones(3), {}, "inputs="),
        (np.ones((3, 1)), np.ones(3), {}, "x.T"),
        (np.ones(3), np.ones((2, 3)), {}, "d must be one signal"),
        (["a"], [1], {}, "must hold numbers"),
        (10**400, 1, {}, "x .*too large"),
        (1, -(10**400), {}, "d .*too large"),
        (bytearray(3), np.ones(3), {}, "x is raw bytes"),
        (np.ones(2), [1, np.nan], {"adapt": [False, True]}, "d is nan at sample 1"),
        (np.ones(2), [1, np.inf], {"adapt": False}, "d is inf at sample 1"),
        (np.ma.masked_equal([1, 2], 2), [1, 2], {}, "masked"),
        (np.ones(3), np.ones(3), {"adapt": [True]}, "adapt has shape"),
        (np.ones(3), np.ones(3), {"adapt": [0, 1, 2]}, "adapt must be"),
    ],
)
def test_bad_signals_are_refused_with_their_cause(x, d, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.Filter(tw.nlms(), 4).process(x, d, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tw.nlms(step=2.5), "step must be .* below 2"),
        (lambda: tw.lms(step=float("nan")), "step must be a finite"),
        (lambda: tw.lms(step="0.1"), "step must be a real number"),
        (lambda: tw.rls(forgetting=1.5), "forgetting"),
        (lambda: tw.mcc(step=0.1, width=0), "width"),
        (lambda: tw.memory_polynomial(tw.rls(), order=4), "odd"),
        (lambda: tw.widely_linear(tw.aclms(step=0.1)), "widely linear already"),
        (lambda: tw.Filter(tw.nlms, 8), "call it"),
        (lambda: tw.Filter(tw.nlms(), 0), "taps must be at least 1"),
        (lambda: tw.Filter(tw.nlms(), 10**12), "taps must be at most"),
        (lambda: tw.Filter(tw.rls(), 100_000), "rls takes at most"),
        (lambda: tw.Filter(tw.nlms(), 8, dtype=int), "dtype must be"),
        (lambda: tw.Filter(tw.aclms(step=0.1), 8, dtype=float), "needs a complex dtype"),
        (lambda: tw.Filter(tw.nlms(), 8, weights=[1, 2]), r"shape \(8,\)"),
        (lambda: tw.Filter(tw.nlms(), 8).update(1), "needs a predict"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(build, message):
    with pytest.raises(tw.ParameterError, match=message):
        build()


def test_overshooting_attractor_warns():
    with pytest.warns(UserWarning, match="past zero"):
        tw.Filter(tw.cim_pnmcc(attraction=9e-4), 16)


@pytest.mark.parametrize("recipe", [tw.lms, tw.lmf, tw.lmk])
def test_divergence_names_the_sample_and_a_step_that_works(recipe):
    x, d = (6000 * signal for signal in experiment(3000))
    f = tw.Filter(recipe(step=0.1), 8)
    with pytest.raises(tw.DivergenceError, match=r"diverged at sample [12],") as caught:
        f.process(x, d)
    assert not f.weights.any()
    assert np.isfinite(f.process(x / 1e5, d / 1e5).error).all()

    step = float(str(caught.value).partition("step=")[2].split()[0])
    f = tw.Filter(recipe(step=step), 8)
    f.process(x, d)
    assert misalignment_db(f) < -3


@pytest.mark.parametrize(("taps", "level"), [(8, 1e6), (400, 1)])
def test_the_variable_step_filter_does_not_diverge_by_default(taps, level):
    x, d = experiment(8000)
    f = tw.Filter(tw.vss_l0_llms(), taps)
    f.process(level * x, level * d)
    assert misalignment_db(f) < -8


def test_slow_divergence_raises():
    with pytest.raises(tw.DivergenceError):
        tw.Filter(tw.lms(step=0.3), 8).process(*experiment(2000))


def test_rls_is_stable_and_tracks_on_tonal_input():
    f, tone = tw.Filter(tw.rls(forgetting=0.99), 8), np.sin(0.3 * np.arange(100_000))
    d = through(SYSTEM, tone) + 1e-3 * white(100_000)
    d[50_000:] *= -1
    error = abs(f.process(tone, d).error)
    assert max(error[100:50_000].max(), error[51_000:].max()) < 0.01


def test_textbook_rls_divergence_in_silence_names_the_remedy():
    with pytest.raises(tw.DivergenceError, match="leave eps out"):
        tw.Filter(tw.rls(forgetting=0.9, eps=1), 8).process(np.zeros(10_000), np.zeros(10_000))


@pytest.mark.parametrize("recipe", [tw.nlms, tw.apa, tw.rls])
def test_weights_fitted_to_noise_at_low_input_level_are_reset(recipe):
    x = through(0.95 ** np.arange(99), white(4000)) * np.where(np.arange(4000) < 2000, 1e-6, 1)
    f = tw.Filter(recipe(), 64)
    f.process(x, through(SYSTEM, x) + 0.01 * white(4000, seed=1))
    assert misalignment_db(f) < -5


def test_explicit_regressors_match_the_delay_line():
    x, d = experiment(200)
    line, explicit = tw.Filter(tw.nlms(), 8), tw.Filter(tw.nlms(), 8, regressors=True)
    expected = line.record(x, d)
    assert_allclose(explicit.record(equations.regressors(x, 8).T, d).weights, expected.weights)
    assert_allclose(explicit.weights, line.weights)


@pytest.mark.parametrize("inputs", [1, 3])
def test_single_sample_calls_match_one_block_call(inputs):
    x, d, adapt = white((inputs, 60)), white(60, seed=1), np.arange(60) % 3 > 0
    expected = tw.Filter(tw.nlms(), 5, inputs=inputs).process(x, d, adapt=adapt).error
    for columns, targets in (x.T, d), (x.T.tolist(), d), (x.T, d[:, None]):
        f = tw.Filter(tw.nlms(), 5, inputs=inputs)
        calls = zip(columns, targets, adapt.tolist(), strict=True)
        errors = [
            f.process(column, target, adapt=is_adapting).error
            for column, target, is_adapting in calls
        ]
        assert_allclose(np.ravel(errors), expected, atol=1e-12)


def test_with_dc_removes_large_offsets():
    x, d = experiment(5000)
    f = tw.Filter(tw.with_dc(tw.rls()), 8)
    assert f.process(x + 300, d - 1e4).error[-1000:].std() < 2e-3
    assert misalignment_db(f) < -55


def test_a_combination_of_linear_and_widely_linear_filters_finds_the_conjugate_path():
    x = white(3000, complex)
    f = tw.Filter(tw.convex(tw.nlms(), tw.convex(tw.aclms(step=0.02), tw.nlms())), 2)
    recording = f.record(x, x + 0.5j * x.conj(), every=1000)
    assert recording.mixing[0] == 0.5
    assert recording.mixing[-1] < 0.05
    assert_allclose(f.weights, [[1, 0], [0.5j, 0]], atol=0.05)


def test_prediction_without_update_advances_the_delay_line_and_survives_copy():
    f = tw.Filter(EXACT, 2, weights=[0, 1])
    assert [f.predict(1), f.predict(2)] == [0, 1]
    assert f.copy().update(1) == 0
    assert f.process([3], [2]).output == [2]


@pytest.mark.parametrize("name", ["algorithm", "taps", "inputs", "dtype", "regressors", "batch"])
def test_description_cannot_be_reassigned(name):
    f = tw.Filter(EXACT, 2)
    with pytest.raises(AttributeError, match=name):
        setattr(f, name, getattr(f, name))


def test_missing_target_in_a_frozen_single_sample_call_gives_a_nan_error():
    f = tw.Filter(EXACT, 2, weights=[0, 1])
    f.process(3.0, np.nan, adapt=False)
    assert_array_equal(f.process(1.0, np.nan, adapt=False), (3, np.nan))


def test_apply_filters_in_blocks_with_the_current_weights():
    x, f = white((2, 50)), tw.Filter(tw.nlms(), 8, inputs=2, weights=[SYSTEM, -SYSTEM])
    output = np.hstack([f.apply(x[:, :30]), f.apply(x[:, 30]), f.apply(x[:, 31:])])
    assert_allclose(output, through(SYSTEM, x[0] - x[1]), atol=1e-12)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(3), "must have shape"),
        ([[1, np.nan]] * 2, "weights is .*nan"),
        ([[1, 1]] * 2, "zero"),
    ],
)
def test_invalid_weights_are_refused_and_change_nothing(weights, message):
    f = tw.Filter(tw.convex(tw.aclms(step=0.02), tw.convex(tw.nlms(), tw.aclms(step=0.02))), 2)
    with pytest.raises(ValueError, match=message):
        f.weights = weights
    assert not f.weights.any()


def test_failed_prediction_keeps_the_pending_sample():
    f = tw.Filter(EXACT, 1)
    f.predict(2.0)
    with pytest.raises(tw.DataError, match="x is nan"):
        f.predict(np.nan)
    with pytest.raises(tw.DataError, match="d is nan"):
        f.update(np.nan)
    assert (f.update(1), f.weights) == (1, [0.5])


def test_pandas_index_returns_on_the_output():
    pandas = pytest.importorskip("pandas")
    index = pandas.date_range("2020-01-01", periods=40)
    x, d = (
        pandas.Series(white(40), index),
        pandas.DataFrame(white((40, 2), seed=1), index, ["a", "b"]),
    )
    f = tw.Filter(tw.nlms(), 4, outputs=2)
    expected = f.copy().process(x.to_numpy(), d.to_numpy().T).error.T
    pandas.testing.assert_frame_equal(
        f.process(x, d).error, pandas.DataFrame(expected, index, d.columns)
    )
    assert f.apply(x).index.equals(index)


def test_memory_does_not_grow_with_the_stream():
    x, f = white(2_000_000), tw.Filter(tw.nlms(), 256)
    f.process(x[:100], x[:100])
    tracemalloc.start()
    f.process(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes + 100_000


def test_ctrl_c_stops_a_long_call_and_undoes_it():
    x, f = white(3_000_000), tw.Filter(tw.rls(), 256)  # many seconds of work
    f.process(x[:100], x[:100])
    initial_weights = f.weights
    # A background job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        f.process(x, -x)
    signal.signal(signal.SIGINT, previous_handler)
    assert_array_equal(f.weights, initial_weights)


def test_separate_filters_run_in_separate_threads():
    def run_filter(seed):
        return tw.Filter(tw.cim_pnmcc(), 12).process(*experiment(20_000, seed=seed)).error

    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(run_filter, range(8))), list(map(run_filter, range(8))))
