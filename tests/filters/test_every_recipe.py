"""Properties of every filter, tested for each recipe in `tw.RECIPES`."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from signals import SYSTEM, errors_in_pieces, experiment, misalignment_db, through, white

import tapwise as tw

TAPS = 12
REQUIRED = {
    "step": 0.01,
    "leak": 1e-4,
    "attraction": 1e-6,
    "active": 4,
    "algorithm": tw.rls(),
    "first": tw.nlms(),
    "second": tw.rls(),
}
CUBIC_STEPS = {"lmf": 0.02, "lmk": 0.002, "aclmk": 0.001}


def get_required_parameters(name):
    parameters = inspect.signature(tw.RECIPES[name]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def create_filter(name, **options):
    values = REQUIRED | ({"step": CUBIC_STEPS[name]} if name in CUBIC_STEPS else {})
    values |= {"algorithm": tw.nlms()} if name in ("transform_domain", "subband") else {}
    return tw.Filter(
        tw.RECIPES[name](**{key: values[key] for key in get_required_parameters(name)}),
        TAPS,
        **options,
    )


def get_system(name):
    """Return a system that the recipe can represent."""
    padded = np.pad(SYSTEM, (0, TAPS - len(SYSTEM)))
    return (padded + padded[::-1]) / 2 if name == "symmetric" else padded


def start_filter(name):
    """Return a filter 333 samples into a stream, and the remaining x and d."""
    f = create_filter(name)
    x, d = experiment(900, f.dtype, noise=0.01)
    f.process(x[:333], d[:333])
    return f, x[333:], d[333:]


every_recipe = pytest.mark.parametrize("name", tw.RECIPES)
SELF_SCALING = [name for name in tw.RECIPES if "step" not in get_required_parameters(name)]
self_scaling = pytest.mark.parametrize("name", SELF_SCALING)


@every_recipe
def test_algorithm_is_immutable_hashable_and_documented(name):
    algorithm = create_filter(name).algorithm
    assert {algorithm: 1}[pickle.loads(pickle.dumps(algorithm))] == 1
    assert tw.RECIPES[name].__doc__.splitlines()[0].endswith(".")
    with pytest.raises(AttributeError):
        algorithm.step = 1


@every_recipe
def test_filter_converges_from_zero_weights(name):
    f = create_filter(name)
    x, system = white(6000, f.dtype), get_system(name)
    d = through(system, x) + 1e-3 * white(6000, f.dtype, seed=1000)
    assert not f.weights.any()
    output, error = f.process(x, d)
    assert_allclose(output + error, d, atol=1e-12)
    assert misalignment_db(f, system) < (-8 if name in CUBIC_STEPS else -20)


@every_recipe
def test_chunking_does_not_change_the_result(name):
    f, x, d = start_filter(name)
    chunked = errors_in_pieces(f.copy(), x, d, [0, 1, 2, 30, 179, 180, 400])
    assert_allclose(chunked, f.process(x, d).error, atol=1e-10)


@every_recipe
def test_copy_pickle_and_saved_file_resume_identically(name, tmp_path):
    f, x, d = start_filter(name)
    tw.save(f, tmp_path / "f.npz")
    clones = f.copy(), pickle.loads(pickle.dumps(f)), tw.load(tmp_path / "f.npz")
    expected = f.process(x, d).error
    for clone in clones:
        assert clone.algorithm == f.algorithm
        assert_array_equal(clone.process(x, d).error, expected)


@every_recipe
@pytest.mark.parametrize("signal", ["x", "d"])
def test_non_finite_sample_is_reported_and_rolled_back(name, signal):
    f, x, d = start_filter(name)
    expected = f.copy().process(x, d).error
    for value, adapt in [(np.nan, True), (np.inf, False)]:
        corrupted = {"x": x.copy(), "d": d.copy()}
        corrupted[signal][500] = value
        with pytest.raises(tw.DataError, match=f"{signal} is .* at sample 500"):
            f.process(**corrupted, adapt=adapt)
    assert_array_equal(f.process(x, d).error, expected)


@every_recipe
def test_frozen_weights_are_unchanged(name):
    f, x, d = start_filter(name)
    before = f.weights
    f.process(x, d, adapt=False)
    assert_array_equal(f.weights, before)


@every_recipe
def test_nan_target_at_frozen_samples_only_makes_their_error_nan(name):
    f, x, d = start_filter(name)
    adapt = np.arange(len(d)) % 100 < 80
    expected = f.copy().process(x, d, adapt=adapt)
    output, error = f.process(x, np.where(adapt, d, np.nan), adapt=adapt)
    assert_allclose(output, expected.output, atol=1e-10)
    assert_allclose(error, np.where(adapt, expected.error, np.nan), atol=1e-10)


@every_recipe
def test_assigned_weights_replace_the_current_ones_in_mid_stream(name):
    f, x, _ = start_filter(name)
    f.weights = weights = -f.weights
    assert_allclose(f.weights, weights, atol=1e-10)
    # Adaptation continues from the inverted response, not from the earlier weights.
    output = f.copy().apply(x)
    error = f.process(x[:110], output[:110], adapt=np.arange(110) >= 100).error
    assert_allclose(error[:101], 0, atol=1e-10)
    assert np.linalg.norm(f.weights - weights) < 0.3 * np.linalg.norm(weights)


@every_recipe
def test_the_history_holds_the_weights_before_each_recorded_sample(name):
    f, x, d = start_filter(name)
    clone = f.copy()
    recording = f.record(x, d, every=100)
    assert recording.samples.tolist() == [67, 167, 267, 367, 467]
    clone.process(x[:267], d[:267])
    assert_allclose(recording.weights[..., 2], clone.weights, atol=1e-10)


@every_recipe
def test_predict_and_update_equal_process(name):
    f, x, d = start_filter(name)
    expected = f.copy().process(x[:40], d[:40])
    steps = [
        (f.predict(sample), f.update(target)) for sample, target in zip(x, d[:40], strict=False)
    ]
    assert_allclose(np.transpose(steps), expected, atol=1e-10)


@self_scaling
@pytest.mark.parametrize(("x_scale", "d_scale"), [(2.0**-20, 2.0**20), (1e6, 1e-6)])
def test_defaults_are_scale_invariant(name, x_scale, d_scale):
    f, scaled = create_filter(name), create_filter(name)
    x, d = experiment(300, f.dtype, noise=0.01)
    error = scaled.process(x * x_scale, d * d_scale).error
    assert_allclose(error / d_scale, f.process(x, d).error, atol=1e-6)


STRESS_SIGNALS = {
    "silence": lambda n: np.zeros(n),
    "tone": lambda n: np.sin(0.3 * np.arange(n)),
    "dc": lambda n: np.ones(n),
    "clipped": lambda n: np.clip(9 * through(np.ones(30), white(n)), -1, 1),
    "jumps": lambda n: white(n) * np.where(np.arange(n) // 9000 % 2, 1e6, 1),
    "fading": lambda n: white(n) * 0.99 ** np.arange(n),
}


@pytest.mark.parametrize(
    "name", [name for name in SELF_SCALING if not get_required_parameters(name)]
)
@pytest.mark.parametrize("signal_name", STRESS_SIGNALS)
def test_defaults_reconverge_after_stress_signal(name, signal_name):
    f, stress = create_filter(name), STRESS_SIGNALS[signal_name](90_000)
    f.process(*experiment(1000))
    error = f.process(stress, through(SYSTEM, stress) + 1e-3 * white(90_000, seed=2)).error
    assert np.isfinite(error).all()
    x, d = experiment(15_000, seed=3)
    f.process(x, -d)
    assert misalignment_db(f, -SYSTEM) < -35


@self_scaling
def test_defaults_hold_weights_through_input_pause(name):
    f = create_filter(name)
    x = white(30_000, f.dtype) * np.where(np.arange(30_000) < 3000, 1, 1e-6)
    f.process(x, through(get_system(name), x) + 1e-3 * white(30_000, seed=2))
    assert misalignment_db(f, get_system(name)) < -35
