"""`transform_domain`, `subband` and plain classes against their equations."""

import pickle
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.fft import dct
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from signals import white

import tapwise as tw
from tapwise.engines.subband import design_analysis_filters

TAPS, STEP, EPS = 13, 0.4, 0.05
NLMS = tw.nlms(step=STEP, eps=EPS)
signal_types = pytest.mark.parametrize(
    ("dtype", "inputs"), [(float, 1), (float, 2), pytest.param(complex, 2, marks=pytest.mark.slow)]
)


def make_signals(dtype=float, inputs=1, length=400):
    """Return coloured x, d, a mask, and regressors shaped (samples, inputs, taps)."""
    x = lfilter([1], [1, -0.8], white((inputs, length), dtype))
    d = lfilter([0.5, -0.3, 0.2], 1, x.sum(axis=0)) + 0.01 * white(length, dtype, seed=1)
    return x, d, np.arange(length) % 50 < 45, build_regressors(x)


def build_regressors(x):
    return np.stack([toeplitz(channel, np.zeros(TAPS)) for channel in x], axis=1)


def assert_matches(algorithm, x, d, adapt, errors, weights):
    f = tw.Filter(algorithm, TAPS, inputs=len(x), dtype=x.dtype)
    chunks = np.s_[:1], np.s_[1:150], np.s_[150:]
    actual = [f.process(x[:, chunk], d[chunk], adapt=adapt[chunk]).error for chunk in chunks]
    assert_allclose(np.concatenate(actual), errors, atol=1e-10)
    assert_allclose(f.weights, weights.squeeze(), atol=1e-10)


@signal_types
def test_transform_domain_nlms_follows_its_equations(dtype, inputs):
    x, d, adapt, regressors = make_signals(dtype, inputs)
    basis = dct(np.eye(TAPS), norm="ortho")
    weights, power, errors = np.zeros((inputs, TAPS), dtype), np.zeros((inputs, TAPS)), []
    for u, target, is_adapting in zip(regressors, d, adapt, strict=True):
        z = u @ basis
        power = (1 - 1 / 64) * power + abs(z) ** 2
        gains = 1.01 / (power / power.mean() + 0.01)
        errors.append(target - (weights * u).sum())
        norm = (gains * abs(z) ** 2).sum() + EPS
        weights += is_adapting * STEP * errors[-1] * (gains * z.conj()) @ basis.T / norm
    assert_matches(tw.transform_domain(NLMS), x, d, adapt, errors, weights)


@signal_types
def test_subband_nlms_follows_its_equations(dtype, inputs):
    x, d, adapt, regressors = make_signals(dtype, inputs)
    filters = design_analysis_filters(4)
    band_regressors = [build_regressors(lfilter(response, 1, x)) for response in filters]
    weights, energies, targets, errors = np.zeros((inputs, TAPS), dtype), np.zeros(4), [], []
    for n, u in enumerate(regressors):
        errors.append(d[n] - (weights * u).sum())
        targets.append(d[n] if adapt[n] else d[n] - errors[-1])
        band = n % 4
        u = band_regressors[band][n]
        energies[band] = (abs(u) ** 2).sum()
        fraction = energies[band] / energies.mean()
        gain, step = 1 / (fraction + 1e-6), STEP * fraction / (fraction + 0.03)
        band_error = np.convolve(targets, filters[band])[n] - (weights * u).sum()
        weights += adapt[n] * step * gain * band_error * u.conj() / (gain * energies[band] + EPS)
    assert_matches(tw.subband(NLMS, bands=4), x, d, adapt, errors, weights)


@pytest.mark.parametrize("bands", [2, 8, 64])
def test_analysis_filters_cover_the_spectrum_evenly(bands):
    power = (abs(np.fft.rfft(design_analysis_filters(bands), 4096)) ** 2).mean(axis=0)
    assert abs(10 * np.log10(power)).max() < 0.5


@pytest.mark.parametrize("wrapper", [tw.transform_domain, tw.subband])
@pytest.mark.parametrize("seed", range(3))
def test_wrappers_are_8_db_below_nlms_on_coloured_input(wrapper, seed):
    x, system = lfilter([1], [1, -0.95], white(4000, seed=seed)), white(200, seed=seed + 10)
    clean = lfilter(system, 1, x)
    d = clean + 0.01 * clean.std() * white(4000, seed=seed + 20)
    filters = tw.Filter(tw.nlms(), 200), tw.Filter(wrapper(tw.nlms()), 200)
    for f in filters:
        f.process(x, d)
    plain, wrapped = (tw.metrics.misalignment_db(f.weights, system) for f in filters)
    assert wrapped < plain - 8


@pytest.mark.parametrize("frequency", [0.02, 0.2, 1.0])
def test_robust_subband_filter_converges_on_narrowband_input(frequency):
    time = np.arange(8000)
    x = np.sin(frequency * time + 3 * np.sin(time / 500))
    clean = lfilter(white(40, seed=1), 1, x)
    d = clean + 0.003 * clean.std() * white(8000, seed=2)
    error = tw.Filter(tw.subband(tw.nmcc()), 40).process(x, d).error
    assert error[-2000:].std() < 0.03 * clean.std()


def test_sliding_transform_forgets_a_loud_passage():
    f = tw.Filter(tw.transform_domain(NLMS), TAPS, weights=np.eye(TAPS)[2])
    x = white(600) * np.repeat([1e12, 1], 300)
    assert_allclose(f.apply(x)[-100:], x[-102:-2], atol=1e-12)


@pytest.mark.parametrize("wrapper", [tw.transform_domain, tw.subband])
def test_wrappers_refuse_other_than_gradient_algorithms(wrapper):
    with pytest.raises(tw.ParameterError, match="wrap a gradient algorithm"):
        wrapper(tw.rls())


@dataclass
class PlainRls(tw.Algorithm):
    forgetting: float = 0.99

    def start(self, weights):
        self.inverse = np.eye(weights.size) / EPS
        self.update_count, self.min_error = 0, np.inf

    def update(self, weights, regressor, error):
        u = regressor.ravel()
        gain = self.inverse @ u / (self.forgetting + u @ self.inverse @ u)
        self.inverse = (self.inverse - np.outer(gain, u @ self.inverse)) / self.forgetting
        self.update_count += 1
        weights += (gain * error).reshape(weights.shape)


class DelayedLms(tw.Algorithm):
    """Not a dataclass, with state that is not an array, and an `update` that returns."""

    def __init__(self):
        self.queue = deque([0, 0])

    def output(self, weights, regressor):
        return 2 * weights @ regressor

    def update(self, weights, regressor, target, output):
        self.queue.append(0.002 * (target - output) * regressor)
        return weights + self.queue.popleft()


RLS = tw.rls(forgetting=0.99, eps=EPS)


@pytest.mark.parametrize("inputs", [1, 2])
def test_plain_class_equals_the_compiled_algorithm(inputs):
    x, d, adapt, _ = make_signals(inputs=inputs)
    actual, expected = (
        tw.Filter(algorithm, TAPS, inputs=inputs).record(x, d, every=30, adapt=adapt)
        for algorithm in (PlainRls(), RLS)
    )
    assert_allclose(actual.error, expected.error, atol=1e-7)
    assert_allclose(actual.weights, expected.weights, atol=1e-7)


def test_plain_class_runs_in_a_study_and_in_a_batch():
    scenario = tw.Scenario(np.array([0.5, -0.3, 0.2]), samples=100, snr_db=30)
    study = tw.simulate({"plain": PlainRls(), "compiled": RLS}, scenario, trials=3)
    assert_allclose(study["plain"].msd, study["compiled"].msd, rtol=1e-6)
    x, d = white((2, 2, 60))
    plain, compiled = (tw.Filter(algorithm, 3, batch=2) for algorithm in (PlainRls(), RLS))
    plain.process(x[:, :30], d[:, :30])
    expected = compiled.process(x, d).error[:, 30:]
    assert_allclose(plain.copy().process(x[:, 30:], d[:, 30:]).error, expected, atol=1e-9)


def test_plain_class_state_is_private_rolled_back_and_saved(tmp_path):
    (x,), d, _, _ = make_signals()
    algorithm = PlainRls()
    f = tw.Filter(algorithm, TAPS)
    algorithm.forgetting = f.algorithm.forgetting = 0.1
    f.process(x[:100], d[:100])
    with pytest.raises(tw.DivergenceError, match=r"check PlainRls\.update"):
        f.process([1, 1e300], [1e300, 0])
    tw.save(f, tmp_path / "f.npz")
    expected = tw.Filter(RLS, TAPS).process(x, d).error[100:]
    for clone in tw.load(tmp_path / "f.npz", parts=[PlainRls]), f:
        assert_allclose(clone.process(x[100:], d[100:]).error, expected, atol=1e-7)
    assert vars(algorithm) == {"forgetting": 0.1}


def test_plain_class_divergence_is_detected_before_overflow():
    class Unstable(tw.Algorithm):
        def update(self, weights, regressor, error):
            weights += 11 * error * regressor  # multiplies the error by -10 for x = 1

    f, x = tw.Filter(Unstable(), 1, batch=2), np.outer([0.1, 1], np.ones(20))
    with pytest.raises(tw.DivergenceError) as failure:
        f.process(x, x)
    assert (failure.value.member, failure.value.sample) == (1, 13)
    assert not f.weights.any()
    f.weights = [1e20]
    assert_allclose(f.process(x[:, 0], x[:, 0]).output, [1e19, 1e20])


def test_plain_class_with_object_state_pickles_but_is_not_saved(tmp_path):
    (x,), d, _, regressors = make_signals()
    weights, steps, expected = np.zeros(TAPS), [0, 0], []
    for u, target in zip(regressors[:, 0], d, strict=True):
        expected.append(target - 2 * weights @ u)
        steps.append(0.002 * expected[-1] * u)
        weights = weights + steps[-3]
    f = tw.Filter(DelayedLms(), TAPS)
    assert_allclose(f.process(x[:100], d[:100]).error, expected[:100], atol=1e-12)
    clone = pickle.loads(pickle.dumps(f))
    assert_array_equal(clone.weights, f.weights)
    assert_allclose(clone.process(x[100:], d[100:]).error, expected[100:], atol=1e-12)
    with pytest.raises(tw.ParameterError, match="'queue' cannot be saved"):
        tw.save(f, tmp_path / "f.npz")


@pytest.mark.parametrize(
    ("bases", "methods", "message"),
    [
        ((), {"update": lambda self: None}, "must be a subclass of tw.Algorithm"),
        ((tw.Algorithm,), {}, "needs a method update"),
        ((tw.Algorithm,), {"update": lambda self, eror: None}, "did you mean 'error'"),
        ((tw.Algorithm,), {"update": lambda self, error: error}, r"must return .* shape \(4,\)"),
    ],
)
def test_malformed_class_is_refused_with_its_cause(bases, methods, message):
    with pytest.raises(tw.ParameterError, match=message):
        tw.Filter(type("Mine", bases, methods)(), 4).process(1, 1)
