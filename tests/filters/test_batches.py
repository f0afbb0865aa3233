"""A batch equals its members run as separate filters, in every engine."""

import inspect
import pickle
import threading
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from signals import SYSTEM, white

import tapwise as tw
from tapwise.engines import members

TAPS, LENGTH = 12, 700
# 29 members fill the lanes of two groups, one in part; 3 run one after another.
CASES = {
    "lanes": (tw.nlms(), 29),
    "members": (tw.nlms(), 3),
    "wrapped": (tw.with_dc(tw.convex(tw.nlms(), tw.rls())), 16),
}
every_engine = pytest.mark.parametrize(("algorithm", "count"), CASES.values(), ids=CASES)


def make_signals(count, dtype=float, inputs=1):
    """Return x and d at a different level, and through a different system, for each member."""
    levels = np.geomspace(0.5, 1, count)[:, None]
    x = levels[:, None] * white((count, inputs, LENGTH), dtype)
    systems = SYSTEM * white((count, len(SYSTEM)), seed=1)
    d = np.array([np.convolve(*pair)[:LENGTH] for pair in zip(x[:, 0], systems, strict=True)])
    return x if inputs > 1 else x[:, 0], d + 0.01 * white(d.shape, dtype, seed=2)


def assert_equals_separate_filters(algorithm, count, adapt=True, tolerance=1e-9, **options):
    batch = tw.Filter(algorithm, TAPS, batch=count, **options)
    x, d = make_signals(count, batch.dtype, batch.inputs)
    mask, errors = np.broadcast_to(adapt, d.shape), []
    for start, stop in pairwise([0, 0, 1, 2, 30, 600, LENGTH]):
        window = np.s_[..., start:stop]
        chunk_mask = adapt[window] if np.ndim(adapt) else adapt
        errors.append(batch.process(x[window], d[window], adapt=chunk_mask).error)
    for member in range(count):
        f = tw.Filter(algorithm, TAPS, **options)
        expected = f.process(x[member], d[member], adapt=mask[member]).error
        assert_allclose(np.hstack(errors)[member], expected, atol=tolerance)
        assert_allclose(batch.weights[member], f.weights, atol=tolerance)


def test_cases_reach_both_batch_engines():
    engines = [tw.Filter(tw.nlms(), TAPS, batch=count)._engine for count in (29, 3)]
    assert [type(engine).__name__ for engine in engines] == ["LaneEngine", "StreamEngine"]


@every_engine
@pytest.mark.parametrize("mask_shape", [(), (LENGTH,), (-1, LENGTH), (-1, 7)], ids=str)
def test_batch_equals_separate_filters_for_any_chunking_and_mask(algorithm, count, mask_shape):
    shape = [count if size < 0 else size for size in mask_shape]
    adapt = np.random.default_rng(3).random(shape) < 0.7 if shape else True
    if mask_shape == (-1, 7):
        adapt = adapt.repeat(LENGTH // 7, axis=1)
    assert_equals_separate_filters(algorithm, count, adapt)


@pytest.mark.parametrize("recipe", [tw.sparse_bayes, tw.fdaf, tw.apa, tw.cim_pnmcc])
def test_members_share_no_state_in_any_loop(recipe):
    assert_equals_separate_filters(recipe(), 3)


def test_lanes_take_several_inputs():
    assert_equals_separate_filters(tw.nlms(), 16, inputs=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, None)
            for name in tw.RECIPES
            if name.endswith(("domain", "band", "metric", "rls"))
        ),
        *((name, None) for name in ("cim_pnmcc", "vss_l0_llms", "gngd", "bs_pnmcc")),
        ("memory_polynomial", "complex128"),
        ("nlms", "float32"),
        ("widely_linear", "complex64"),
    ],
)
def test_other_recipes_and_dtypes_equal_separate_filters(name, dtype):
    recipe = tw.RECIPES[name]
    parameters = inspect.signature(recipe).parameters
    required = {"algorithm": tw.nlms(), "attraction": 1e-6}
    names = [key for key, item in parameters.items() if item.default is item.empty]
    algorithm = recipe(**{key: required[key] for key in names})
    tolerance = 1e-4 if dtype in ("float32", "complex64") else 1e-8
    adapt = (np.random.default_rng(3).random((16, 7)) < 0.8).repeat(LENGTH // 7, axis=1)
    assert_equals_separate_filters(algorithm, 16, adapt, tolerance, dtype=dtype)


@every_engine
def test_history_equals_that_of_separate_filters(algorithm, count):
    (x, d), adapt = make_signals(count), white((count, LENGTH), seed=4) > -1
    batch = tw.Filter(algorithm, TAPS, batch=count).record(x, d, every=50, adapt=adapt)
    for member in 0, count - 1:
        f = tw.Filter(algorithm, TAPS)
        expected = f.record(x[member], d[member], every=50, adapt=adapt[member])
        assert_allclose(batch.weights[member], expected.weights, atol=1e-9)
        assert_array_equal(batch.samples, expected.samples)
        if expected.mixing is not None:
            assert_allclose(batch.mixing[member], expected.mixing, atol=1e-9)


@every_engine
def test_single_samples_predictions_and_copies_continue_the_stream(algorithm, count, tmp_path):
    x, d = make_signals(count)
    expected = tw.Filter(algorithm, TAPS, batch=count).process(x, d)
    f = tw.Filter(algorithm, TAPS, batch=count)
    for n in range(20):
        assert_allclose(f.process(x[:, n], d[:, n]).error, expected.error[:, n], atol=1e-9)
    assert_allclose(f.predict(x[:, 20]), expected.output[:, 20], atol=1e-9)
    tw.save(f, tmp_path / "batch.npz")
    for clone in f.copy(), pickle.loads(pickle.dumps(f)), tw.load(tmp_path / "batch.npz"):
        assert_allclose(clone.update(d[:, 20]), expected.error[:, 20], atol=1e-9)
        assert_allclose(
            clone.process(x[:, 21:], d[:, 21:]).error, expected.error[:, 21:], atol=1e-9
        )


@every_engine
@pytest.mark.parametrize("name", ["x", "d"])
def test_non_finite_sample_names_its_member_and_is_rolled_back(algorithm, count, name):
    x, d = make_signals(count)
    f = tw.Filter(algorithm, TAPS, batch=count)
    expected = f.copy().process(x, d).error
    signals = {"x": x.copy(), "d": d.copy()}
    signals[name][count - 1, 600] = np.nan
    with pytest.raises(tw.DataError, match=f"{name} of member {count - 1} is nan at sample 600"):
        f.process(**signals)
    with pytest.raises(tw.DataError, match=f"{name} of member {count - 1} is nan at sample 0"):
        f.process(signals["x"][:, 600].copy(), signals["d"][:, 600].copy())
    assert_array_equal(f.process(x, d).error, expected)


@pytest.mark.parametrize("count", [3, 29])
def test_divergence_names_the_member_and_the_sample_of_a_single_filter(count):
    x, d = make_signals(count)
    x[count - 2, 300:] *= 1000
    f = tw.Filter(tw.lms(step=0.01), TAPS, batch=count)
    with pytest.raises(tw.DivergenceError) as expected:
        tw.Filter(f.algorithm, TAPS).process(x[-2], d[-2])
    with pytest.raises(tw.DivergenceError, match=f"member {count - 2} of the batch") as caught:
        f.process(x, d)
    assert caught.value.member == count - 2
    assert abs(caught.value.sample - expected.value.sample) <= 1
    assert not f.weights.any()


@every_engine
def test_assigned_weights_filter_each_member(algorithm, count):
    (x, _), weights = make_signals(count), white((count, TAPS), seed=5)
    f = tw.Filter(algorithm, TAPS, batch=count)
    f.weights = weights
    assert_allclose(f.weights, weights, atol=1e-12)
    expected = [np.convolve(*pair)[:LENGTH] for pair in zip(x, weights, strict=True)]
    assert_allclose(f.apply(x), expected, atol=1e-9)


def test_outputs_share_x_and_follow_the_batch_axis():
    x, d = make_signals(6)
    x, d = x[:2], d.reshape(2, 3, LENGTH)
    both = tw.Filter(tw.nlms(), TAPS, batch=2, outputs=3)
    error = both.process(x, d).error
    assert both.weights.shape == (2, 3, TAPS)
    assert_allclose(tw.Filter(tw.nlms(), TAPS, outputs=3).process(x[1], d[1]).error, error[1])
    assert_allclose(tw.Filter(tw.nlms(), TAPS).process(x[1], d[1, 2]).error, error[1, 2])
    d[1, 2, 5] = np.inf
    with pytest.raises(tw.DataError, match=r"d of member \(1, 2\) is inf at sample 5"):
        both.process(x, d)


@every_engine
def test_threads_and_slices_do_not_change_the_result(algorithm, count, monkeypatch):
    x, d = make_signals(count)
    expected = tw.Filter(algorithm, TAPS, batch=count, threads=1).process(x, d).error
    monkeypatch.setattr(members, "_MIN_THREAD_MULTIPLIES", 1)
    f = tw.Filter(algorithm, TAPS, batch=count, threads=3)
    f._slice_samples = 300
    assert_allclose(f.process(x, d).error, expected, atol=1e-12)


def test_ranges_cover_every_item_once_on_several_threads_and_report_the_first_failure():
    barrier, visited = threading.Barrier(2, timeout=30), []

    def run_range(thread_index, first, stop):
        if first < 2:
            barrier.wait()
        visited.extend(range(first, stop))
        return 0

    assert members.run_ranges(run_range, 16, 1, 2) == 0
    assert sorted(visited) == list(range(16))
    assert members.run_ranges(lambda _, first, stop: stop * (stop > 5), 16, 1, 2) == 6


@pytest.mark.parametrize(
    ("x_shape", "d_shape", "adapt_shape", "message"),
    [
        ((3, 9), (9,), (), r"d must have shape \(3, samples\)"),
        ((9, 3), (9, 3), (), "pass d.T"),
        ((9,), (3, 9), (), "use outputs="),
        ((3, 8), (3, 9), (), "x has 8 samples and d has 9"),
        ((3, 9), (3, 9), (2, 9), "adapt has shape"),
    ],
)
def test_wrong_shapes_are_refused_with_their_remedy(x_shape, d_shape, adapt_shape, message):
    with pytest.raises(tw.DataError, match=message):
        tw.Filter(tw.nlms(), 4, batch=3).process(
            np.ones(x_shape), np.ones(d_shape), adapt=np.ones(adapt_shape, bool)
        )


@pytest.mark.parametrize(
    ("algorithm", "taps", "options", "message"),
    [
        (tw.nlms(), 4, {"batch": 0}, "batch must be at least 1"),
        (tw.nlms(), 4, {"threads": 0}, "threads must be at least 1"),
        (tw.nlms(), 4, {"batch": 10**5, "outputs": 10**5}, "outputs must be at most"),
        (tw.rls(), 1024, {"batch": 2000}, "use a smaller batch"),
    ],
)
def test_impossible_batches_are_refused(algorithm, taps, options, message):
    with pytest.raises(tw.ParameterError, match=message):
        tw.Filter(algorithm, taps, **options)
