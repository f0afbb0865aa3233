"""Saved filters of every released format load completely, and invalid files are refused."""

import json
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from signals import experiment

import tapwise as tw
from tapwise.io import descriptions

FIXTURES = Path(__file__).with_name("saved")
# Each was saved 300 samples into `experiment(340)`, with the errors that then followed.
SAVED = sorted(FIXTURES.glob("version*/*.npz"))
# One file per recipe, saved 600 samples into `make_recipe_signals`.
RECIPE_FILES = sorted(FIXTURES.glob("version1/recipes/*.npz"))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_released_file_resumes_with_the_recorded_errors(path):
    f = tw.load(path)
    x, d = experiment(340, f.dtype, noise=0.05)
    errors, tolerance = np.load(path.with_suffix(".npy")), 1e4 * np.finfo(f.dtype).eps
    actual = f.process(x[300:], d[300:]).error
    if path.stem == "fdaf":  # its default regularisation has changed since format 1
        assert_allclose(actual[:4], errors[:4], atol=1e-9)  # before the first update
        tolerance = 0.005  # a tenth of the noise
    assert_allclose(actual, errors, atol=max(tolerance, 1e-9))


def make_recipe_signals(dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(700) + (1j * rng.standard_normal(700) if dtype.kind == "c" else 0)
    return x, np.convolve(x, [0, 0.5, 0, -0.3, 0.1])[:700] + 0.05 * rng.standard_normal(700)


@pytest.fixture(scope="module")
def expected():
    """For each of `RECIPE_FILES`, the weights and next 40 errors that its release gave."""
    with np.load(FIXTURES / "version1-expected.npz") as archive:
        return dict(archive)


def assert_contains(actual, stored):
    """Require every value of the JSON ``stored`` at the same position in ``actual``."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_contains(actual[name], value)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_contains(*pair)
    else:
        assert actual == stored


@pytest.mark.parametrize("path", RECIPE_FILES, ids=lambda path: path.stem)
def test_format_1_file_of_each_recipe_loads_completely(path, expected):
    f = tw.load(path)
    settings, arrays = f.__getstate__()
    with np.load(path) as archive:
        stored = dict(archive)
    header = json.loads(stored.pop("header").item())
    assert_allclose(f.weights, expected[f"{path.stem}.weights"], rtol=1e-12)
    for name, value in header["settings"].items():
        assert_contains(descriptions.serialize(settings[name]), value)
    for key, array in stored.items():
        if key.split(".")[-1] in ("start", "weights", "line", "means", "mixer"):
            length = min(len(array), len(arrays[key]))
            assert_array_equal(arrays[key][:length], array[:length])


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version1/recipes/*_published.npz")))
def test_format_1_file_with_explicit_settings_resumes_exactly(path, expected):
    f = tw.load(path)
    x, d = make_recipe_signals(f.dtype)
    error = f.process(x[600:640], d[600:640]).error
    assert_allclose(error, expected[f"{path.stem}.error"], atol=1e-9)


def test_format_1_tags_and_field_names_are_still_accepted():
    """`bind` raises if a stored field was renamed, or if a new field has no default."""
    for tag, names in json.loads((FIXTURES / "version1-tags.json").read_text()).items():
        signature(descriptions._CLASSES_BY_TAG[tag]).bind(**dict.fromkeys(names))


@given(
    algorithm=st.sampled_from([tw.nlms(), tw.rls(), tw.with_dc(tw.convex(tw.apa(), tw.nlms()))]),
    taps=st.integers(1, 40),
    cut=st.integers(0, 600),
    predicted=st.booleans(),
)
def test_saving_at_any_point_changes_nothing(tmp_path_factory, algorithm, taps, cut, predicted):
    path, (x, d) = tmp_path_factory.mktemp("saved") / "no suffix", experiment(700)
    f = tw.Filter(algorithm, taps, weights=np.full(taps, 0.1))
    f.process(x[:cut], d[:cut])
    if predicted:
        f.predict(1.0)
    tw.save(f, path)
    loaded = tw.load(path)
    assert_array_equal(loaded.process(x[cut:], d[cut:]).error, f.process(x[cut:], d[cut:]).error)
    loaded.reset()
    assert_array_equal(loaded.weights, 0.1)


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "f.npz"
    tw.save(tw.Filter(tw.nlms(), 8), path)
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 99', "upgrade tapwise"),
        ("tapwise filter", "photo", "not a saved filter"),
        ("losses.Squared", "os.system", "knows no 'os.system'"),
        ('"taps": 8', '"taps": 1000000000000', "taps must be at most"),
        ('"taps": 8', '"taps": 9', "shape"),
        ('"size": 0.5', '"size": 7', "step must be"),
    ],
)
def test_invalid_header_is_refused(saved_path, tmp_path, old, new, message):
    with np.load(saved_path) as archive:
        arrays = dict(archive)
    header = arrays.pop("header").item().decode().replace(old, new)
    np.savez(tmp_path / "bad.npz", header=json.dumps(json.loads(header)), **arrays)
    with pytest.raises(tw.DataError, match=message):
        tw.load(tmp_path / "bad.npz")


def test_an_impossible_count_of_samples_is_refused(saved_path, tmp_path):
    with np.load(saved_path) as archive:
        np.savez(tmp_path / "bad.npz", **dict(archive) | {"meters": archive["meters"] + 1e300})
    with pytest.raises(tw.DataError, match="state is damaged"):
        tw.load(tmp_path / "bad.npz")


def test_pickled_array_is_refused(tmp_path):
    np.savez(tmp_path / "f.npz", header=np.array([{}], dtype=object))
    with pytest.raises(tw.DataError, match="allow_pickle"):
        tw.load(tmp_path / "f.npz")


@given(position=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), cut=st.booleans())
def test_corrupt_file_is_refused_or_loads_unchanged(saved_path, position, byte, cut):
    data = bytearray(saved_path.read_bytes())
    index = int(position * len(data))
    data[index : None if cut else index + 1] = [byte]
    damaged = saved_path.with_name("damaged.npz")
    damaged.write_bytes(data)
    try:
        f = tw.load(damaged)
    except tw.DataError:
        return
    assert repr(f) == repr(tw.load(saved_path))
