"""RLS, the lattice and affine projection against their equations in plain NumPy."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import tapwise as tw

TAPS = 11


def draw_signals(count, dtype=float, seed=0, impulse=0.0):
    """Return coloured x, and d from a sparse system with noise and periodic impulses."""
    values = np.random.default_rng(seed).standard_normal((2, count, 2))
    source, noise = values @ [1, 1j] if dtype is complex else values[..., 0]
    x = lfilter([1], [1, -0.7], source)
    d = lfilter([0, 0.9, 0, 0, -0.3], 1, x) + 0.05 * noise
    d[40::50] += impulse
    return x, d


def get_regressors(x, taps):
    return toeplitz(x, np.zeros(taps))


def process_chunks(f, x, d, boundaries, adapt=None):
    adapt = np.ones(len(d), bool) if adapt is None else adapt
    chunks = [slice(*ends) for ends in pairwise([0, *sorted(boundaries), len(d)])]
    return np.concatenate([f.process(x[at], d[at], adapt=adapt[at]).error for at in chunks])


def assert_filter_matches(algorithm, x, d, expected, boundaries=(1, 2, 130), adapt=None):
    errors, weights = expected
    f = tw.Filter(algorithm, len(weights), dtype=x.dtype)
    assert_allclose(process_chunks(f, x, d, boundaries, adapt), errors, atol=1e-9)
    assert_allclose(f.weights, weights, atol=1e-9)


def compute_correntropy_score(error):
    return error * np.exp(-(abs(error) ** 2) / (2 * 1.5**2))


def run_rls(x, d, correlation, forgetting, score=None, penalty=None, weights=0, adapt=None):
    """Solve the normal equations at each sample. A masked sample has an error of zero."""
    w, errors = weights + np.zeros(len(correlation), x.dtype), []
    for n, u in enumerate(get_regressors(x, len(w))):
        errors.append(error := d[n] - w @ u)
        sample_weight = (score(error) / error).real if score else 1
        correlation = forgetting * correlation + sample_weight * np.outer(u.conj(), u)
        step = np.linalg.solve(correlation, u.conj() * sample_weight * error)
        w = w + step * (adapt is None or adapt[n]) - (penalty(w, correlation) if penalty else 0)
    return errors, w


def run_apa(x, d, update, order=3):
    w, errors = np.zeros(TAPS, x.dtype), []
    regressors, targets = get_regressors(np.pad(x, (order, 0)), TAPS), np.pad(d, (order, 0))
    for n in range(len(d)):
        rows = regressors[n + 1 : n + 1 + order]
        recent_errors = targets[n + 1 : n + 1 + order] - rows @ w
        errors.append(recent_errors[-1])
        w = w + update(w, rows, recent_errors)
    return errors, w


def project(w, rows, errors, floor=0.1):
    """The proportionate projection, with eps = 0.01."""
    gains = np.maximum(abs(w), floor * max(0.01, *abs(w)))
    weighted = rows.conj().T * (gains / gains.sum())[:, None]
    return weighted @ np.linalg.solve(rows @ weighted + 0.01 * np.eye(len(rows)), errors)


def test_rmc_matches_its_equations():
    x, d = draw_signals(300, impulse=5)
    expected = run_rls(x, d, 0.1 * np.eye(TAPS), 0.98, compute_correntropy_score)
    assert_filter_matches(tw.rmc(forgetting=0.98, width=1.5, eps=0.1), x, d, expected)


@pytest.mark.parametrize("dtype", [float, pytest.param(complex, marks=pytest.mark.slow)])
def test_rls_penalties_match_their_equations(dtype):
    x, d = draw_signals(300, dtype)
    initial = 0.1 * np.eye(TAPS)
    expected = run_rls(x, d, initial, 0.98, penalty=lambda w, _: 1e-3 * np.sign(w))
    algorithm = tw.rls(forgetting=0.98, eps=0.1, penalties=[tw.penalties.L1(attraction=1e-3)])
    assert_filter_matches(algorithm, x, d, expected)

    def compute_l1_step(w, correlation):
        return 0.5 * (1 - 0.98) * np.linalg.solve(correlation, np.sign(w))

    expected = run_rls(x, d, initial, 0.98, penalty=compute_l1_step)
    assert_filter_matches(tw.l1_rls(attraction=0.5, forgetting=0.98, eps=0.1), x, d, expected)


def test_papa_matches_its_equations():
    x, d = draw_signals(300)
    expected = run_apa(x, d, lambda *arguments: 0.3 * project(*arguments))
    assert_filter_matches(tw.papa(step=0.3, order=3, floor=0.1, eps=0.01), x, d, expected)


@pytest.mark.parametrize("dtype", [float, pytest.param(complex, marks=pytest.mark.slow)])
def test_apsa_matches_its_equations(dtype):
    def update(w, rows, errors):
        direction = rows.conj().T @ np.sign(errors)
        return 0.02 * direction / np.sqrt(np.vdot(direction, direction).real + 0.01)

    x, d = draw_signals(300, dtype, impulse=5)
    assert_filter_matches(tw.apsa(step=0.02, order=3, eps=0.01), x, d, run_apa(x, d, update))


def test_complex_apa_with_a_loss_a_gain_and_a_penalty_matches_its_equations():
    def update(w, rows, errors):
        return 0.3 * project(w, rows, compute_correntropy_score(errors)) - 1e-4 * np.sign(w)

    algorithm = tw.apa(
        step=0.3,
        order=3,
        eps=0.01,
        loss=tw.losses.Correntropy(width=1.5),
        gain=tw.gains.Proportionate(floor=0.1, least_peak=0.01),
        penalties=tw.penalties.L1(attraction=1e-4),
    )
    x, d = draw_signals(300, complex, impulse=5)
    assert_filter_matches(algorithm, x, d, run_apa(x, d, update))


@pytest.mark.parametrize("dtype", [float, complex])
@given(taps=st.integers(1, 40), boundaries=st.lists(st.integers(0, 600), max_size=5))
def test_lattice_solves_the_normal_equations_for_any_length_and_chunking(dtype, taps, boundaries):
    x, d = draw_signals(600, dtype, seed=taps)
    expected = run_rls(x, d, np.diag(0.1 * 0.99 ** -np.arange(taps)), 0.99)
    assert_filter_matches(tw.lattice_rls(forgetting=0.99, eps=0.1), x, d, expected, boundaries)


@given(seed=st.integers(0, 99), boundaries=st.lists(st.integers(0, 300), max_size=5))
def test_lattice_takes_masked_samples_as_zero_errors_from_initial_weights(seed, boundaries):
    (x, d), rng = draw_signals(300), np.random.default_rng(seed)
    adapt, weights = np.r_[True, rng.random(299) < 0.6], rng.standard_normal(TAPS)
    initial = np.diag(0.1 * 0.99 ** -np.arange(TAPS))
    errors, final_weights = run_rls(x, d, initial, 0.99, weights=weights, adapt=adapt)

    f = tw.Filter(tw.lattice_rls(forgetting=0.99, eps=0.1), TAPS, weights=weights)
    run = f.copy().record(x, d, adapt=adapt)

    assert_allclose(process_chunks(f, x, d, boundaries, adapt), errors, atol=1e-9)
    assert_allclose(f.weights, final_weights, atol=1e-9)
    assert_allclose(run.output, np.sum(get_regressors(x, TAPS).T * run.weights, 0), atol=1e-9)
    assert_array_equal(np.diff(run.weights)[:, ~adapt[:-1]], 0)


@pytest.mark.parametrize("dtype", [float, complex])
def test_default_regularization_leaves_the_textbook_errors_after_start_up(dtype):
    x, d = draw_signals(6000, dtype)
    textbook = tw.rls(forgetting=0.997, eps=1e-3)
    expected, *errors = (
        tw.Filter(algorithm, 32, dtype=dtype).process(x, d).error[4000:]
        for algorithm in (textbook, tw.rls(forgetting=0.997), tw.lattice_rls(forgetting=0.997))
    )
    assert_allclose(errors, [expected, expected], atol=1e-6)


def test_lattice_refuses_several_inputs():
    with pytest.raises(tw.ParameterError, match="one input, not 2 channels or regressors; use rls"):
        tw.Filter(tw.lattice_rls(), 8, inputs=2)


def test_a_part_that_needs_the_gradient_engine_is_refused_by_name():
    @dataclass(frozen=True)
    class OverlapLoss:
        def score(self, error, overlap):
            return error * overlap

    with pytest.raises(tw.ParameterError, match="rls cannot use OverlapLoss as its loss"):
        tw.rls(loss=OverlapLoss())
    with pytest.raises(tw.ParameterError, match="Squared cannot be the gain"):
        tw.apa(gain=tw.losses.Squared())
