"""The compiled loops follow the published equations, on real and complex data in uneven blocks."""

import equations as eq
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from signals import errors_in_pieces, experiment, through, white

import tapwise as tw

TAPS = 19  # full vectors and a partial one
MU, RHO = 0.01, 1e-4
NORMALIZED = {"step": 0.3, "eps": 0.01}
ROBUST = NORMALIZED | {"width": 2.0}


def make_lms_reference(**parts):
    return lambda: eq.make_gradient_update(MU, **parts)


def make_nlms_reference(gains=lambda: None, **parts):
    return lambda: eq.make_gradient_update(0.3, eps=0.01, gains=gains(), **parts)


CORRENTROPY_SCORE = eq.make_correntropy_score(2.0)
CASES = {
    "lms": (tw.lms(step=MU), make_lms_reference()),
    "nlms": (tw.nlms(**NORMALIZED), make_nlms_reference()),
    "gngd": (tw.gngd(step=0.3, eps=0.5), lambda: eq.make_gngd_update(0.3, 0.5, 0.1)),
    "sign_lms": (tw.sign_lms(step=MU), make_lms_reference(score=np.sign)),
    "huber_lms": (
        tw.huber_lms(step=MU, width=0.3),
        make_lms_reference(score=lambda e: e * min(1, 0.3 / abs(e))),
    ),
    "log_cosh_lms": (
        tw.log_cosh_lms(step=MU, width=0.3),
        make_lms_reference(score=lambda e: 0.3 * np.tanh(abs(e) / 0.3) * np.sign(e)),
    ),
    "mmax_lms": (tw.mmax_lms(step=MU, active=5), make_lms_reference(gains=eq.make_mmax_gains(5))),
    "leaky_lms": (tw.leaky_lms(step=MU, leak=0.1), make_lms_reference(leak=0.1)),
    "za_lms": (
        tw.za_lms(step=MU, attraction=RHO),
        make_lms_reference(attractor=eq.make_l1_attractor(RHO)),
    ),
    "rza_lms": (
        tw.rza_lms(step=MU, attraction=RHO),
        make_lms_reference(attractor=eq.make_log_sum_attractor(RHO)),
    ),
    "l0_lms": (
        tw.l0_lms(step=MU, attraction=RHO),
        make_lms_reference(attractor=eq.make_l0_attractor(RHO)),
    ),
    "za_llms": (
        tw.za_llms(step=MU, leak=0.1, attraction=RHO),
        make_lms_reference(leak=0.1, attractor=eq.make_log_sum_attractor(RHO)),
    ),
    "vss_l0_llms": (tw.vss_l0_llms(step=0.02), eq.make_vss_l0_llms_update),
    "vss_l0_llms scaled": (
        tw.vss_l0_llms(attraction_at_step=0.02),
        lambda: eq.make_vss_l0_llms_update(0.02),
    ),
    "vss_lms": (tw.vss_lms(step=0.02), eq.make_vss_lms_update),
    "za_vss_lms": (
        tw.za_vss_lms(step=0.02, attraction=RHO, sharpness=10),
        lambda: eq.make_vss_lms_update(lambda _: eq.make_log_sum_attractor(RHO)),
    ),
    "sequential_lms": (
        tw.sequential_lms(step=MU, period=3),
        lambda: eq.make_gradient_update(MU, gains=eq.make_sequential_gains(3)),
    ),
    "mee": (tw.mee(step=MU, width=2.0), lambda: eq.make_mee_update(MU, 10, 2.0)),
    "pmee": (
        tw.pmee(step=0.1, width=2.0),
        lambda: eq.make_mee_update(0.1, 10, 2.0, eq.make_proportionate_gains(least_peak=1e-300)),
    ),
    "cim_pnmcc refreshed": (
        tw.cim_pnmcc(**ROBUST, attraction=5e-5, refresh_interval=6),
        lambda: eq.make_refreshed_update(
            6,
            0.3,
            0.01,
            eq.make_proportionate_gains(),
            CORRENTROPY_SCORE,
            eq.make_cim_attractor(5e-5, 0.02),
        ),
    ),
    "pnlms": (tw.pnlms(**NORMALIZED), make_nlms_reference(eq.make_proportionate_gains)),
    "ipnlms": (tw.ipnlms(**NORMALIZED), make_nlms_reference(lambda: eq.compute_ipnlms_gains)),
    "mpnlms": (
        tw.mpnlms(**NORMALIZED),
        make_nlms_reference(lambda: eq.make_proportionate_gains(eq.compute_mu_law)),
    ),
    "sc_pnlms": (
        tw.sc_pnlms(**NORMALIZED),
        make_nlms_reference(lambda: eq.make_proportionate_gains(is_sparseness_controlled=True)),
    ),
    "sc_mpnlms": (
        tw.sc_mpnlms(**NORMALIZED),
        make_nlms_reference(
            lambda: eq.make_proportionate_gains(eq.compute_mu_law, is_sparseness_controlled=True)
        ),
    ),
    "mcc": (tw.mcc(step=MU, width=2.0), make_lms_reference(score=CORRENTROPY_SCORE)),
    "gmcc": (
        tw.gmcc(step=MU, shape=3, width=2.0),
        make_lms_reference(score=lambda e: e * abs(e / 2) * np.exp(-(abs(e / 2) ** 3) / 2)),
    ),
    "za_mcc": (
        tw.za_mcc(step=MU, width=2.0, attraction=RHO),
        make_lms_reference(score=CORRENTROPY_SCORE, attractor=eq.make_l1_attractor(RHO)),
    ),
    "rza_mcc": (
        tw.rza_mcc(step=MU, width=2.0, attraction=RHO),
        make_lms_reference(score=CORRENTROPY_SCORE, attractor=eq.make_log_sum_attractor(RHO)),
    ),
    "nmcc": (tw.nmcc(**ROBUST), make_nlms_reference(score=CORRENTROPY_SCORE)),
    "pnmcc": (
        tw.pnmcc(**ROBUST),
        make_nlms_reference(eq.make_proportionate_gains, score=CORRENTROPY_SCORE),
    ),
    "bs_pnmcc": (
        tw.bs_pnmcc(**ROBUST, block=4),
        make_nlms_reference(
            lambda: eq.make_proportionate_gains(eq.make_block_norms(4)), score=CORRENTROPY_SCORE
        ),
    ),
    "cim_pnmcc": (
        tw.cim_pnmcc(**ROBUST, attraction=5e-5),
        make_nlms_reference(
            eq.make_proportionate_gains,
            score=CORRENTROPY_SCORE,
            attractor=eq.make_cim_attractor(5e-5, 0.02),
        ),
    ),
    "lmf": (
        tw.lmf(step=1e-3),
        lambda: eq.make_gradient_update(1e-3, score=lambda e: abs(e) ** 2 * e),
    ),
    "lmk": (
        tw.lmk(step=1e-4),
        lambda: eq.make_gradient_update(1e-4, score=eq.make_kurtosis_score(0.9)),
    ),
    "rls": (tw.rls(forgetting=0.98, eps=0.1), lambda: eq.make_rls_update(0.98, 0.1)),
    "apa": (tw.apa(step=0.3, order=3, eps=0.01), lambda: eq.make_apa_update(0.3, 3, 0.01)),
}
# These cover every part whose complex form differs from its real form.
COMPLEX_CASES = [
    "nlms",
    "gngd",
    "log_cosh_lms",
    "mmax_lms",
    "za_llms",
    "sc_mpnlms",
    "bs_pnmcc",
    "cim_pnmcc",
    "lmk",
    "rls",
    "apa",
]


def assert_matches_equations(name, x, d, taps, boundaries, dtype, tolerance=1e-9, adapt=None):
    algorithm, update = CASES[name]
    expected, weights = eq.run_recursion(update(), x, d, taps, adapt)
    f = tw.Filter(algorithm, taps, dtype=dtype, inputs=len(np.atleast_2d(x)))
    assert_allclose(errors_in_pieces(f, x, d, boundaries, adapt), expected, atol=tolerance)
    assert_allclose(f.weights.ravel(), weights, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, float) for name in CASES), *((name, complex) for name in COMPLEX_CASES)],
)
def test_each_recipe_matches_its_equations(name, dtype):
    x, d = experiment(600, dtype, noise=0.05)
    d[40::50] += 3  # outliers, on which the losses differ
    assert_matches_equations(name, x, d, TAPS, [1, 1, 130, 135], dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cim_pnmcc refreshed", "pmee", "sequential_lms"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(complex, 1e-9), (np.float32, 2e-5)])
def test_multipass_loop_matches_the_equations_in_other_dtypes(name, dtype, tolerance):
    assert_matches_equations(name, *experiment(600, dtype), TAPS, [1, 130], dtype, tolerance)


@pytest.mark.parametrize("name", ["nlms", "cim_pnmcc", "rls"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_single_precision_matches_the_equations(name, dtype):
    assert_matches_equations(name, *experiment(600, dtype), TAPS, [1, 130], dtype, tolerance=2e-5)


@pytest.mark.parametrize("name", ["nlms", "pnlms", "rls", "apa"])
def test_multiple_inputs_match_a_stacked_regressor(name):
    x = white((3, 300))
    assert_matches_equations(name, x, x[0] - through([0, 0.5], x[2]), 5, [7, 100], float)


@pytest.mark.parametrize("dtype", [np.float32, float, np.complex64, complex])
@pytest.mark.parametrize("taps", [256, 267, 700])
def test_polyphase_layout_matches_the_equations(taps, dtype):
    adapt = np.random.default_rng(taps).random(1300) < 0.9
    tolerance = 2e-5 if np.finfo(dtype).bits == 32 else 1e-9
    assert_matches_equations(
        "nlms", *experiment(1300, dtype), taps, [3, 70, 1025], dtype, tolerance, adapt
    )


def test_long_refreshed_filter_compounds_the_attractor():
    assert_matches_equations("cim_pnmcc refreshed", *experiment(300), 100, [1, 130], float)


def test_mmax_selection_handles_ties_and_frozen_samples():
    x, d = experiment(400)
    assert_matches_equations(
        "mmax_lms", np.round(2 * x), d, TAPS, [50], float, adapt=np.arange(400) % 40 < 25
    )


def test_block_gains_are_computed_per_input():
    x = white((2, 300))
    assert_matches_equations("bs_pnmcc", x, through([0.5, 0, 0, 0, 0, 0.3], x[1]), 8, [7], float)


@given(
    name=st.sampled_from(["nlms", "lmk", "cim_pnmcc", "cim_pnmcc refreshed", "rls"]),
    taps=st.integers(4, 150),
    boundaries=st.lists(st.integers(0, 200), max_size=4),
    seed=st.integers(0, 1000),
)
def test_any_length_chunking_and_mask_match_the_equations(name, taps, boundaries, seed):
    adapt = np.random.default_rng(seed).random(200) < 0.8
    taps = min(taps, 30) if name == "rls" else taps
    assert_matches_equations(
        name, *experiment(200, seed=seed), taps, boundaries, float, adapt=adapt
    )


def test_mmax_resolves_ties_to_the_lowest_lag():
    x = np.round(2 * white(300))
    assert_matches_equations("mmax_lms", x, through([0.5, -0.2], x), TAPS, [], float)


def test_lookahead_is_exact_after_a_high_level_passage():
    x = white(400) * np.where(np.arange(400) < 150, 1e6, 1)
    d = through([0.5, -0.2], x) + 0.1 * white(400, seed=1)
    assert_matches_equations("nlms", x, d, TAPS, [], float, tolerance=1e-8)


@pytest.mark.parametrize(
    ("wrap", "channels"),
    [
        (tw.widely_linear, lambda x: [x, x.conj()]),
        (
            lambda a: tw.memory_polynomial(a, order=5, conjugate=True),
            lambda x: [x, x * abs(x) ** 2, x * abs(x) ** 4, x.conj()],
        ),
    ],
)
def test_basis_expansion_matches_the_inner_algorithm_on_expanded_channels(wrap, channels):
    x, d = experiment(300, complex)
    algorithm, update = CASES["nlms"]
    expected, weights = eq.run_recursion(update(), channels(x), d, 5)
    f = tw.Filter(wrap(algorithm), 5)
    assert_allclose(errors_in_pieces(f, x, d, [1, 90]), expected, atol=1e-10)
    assert_allclose(f.weights, weights.reshape(-1, 5), atol=1e-10)


def test_convex_combination_mixes_independently_adapted_filters():
    x, d = experiment(400, complex, noise=0.1)
    slow, fast = (eq.run_recursion(CASES[name][1](), x, d, TAPS) for name in ("lmk", "nlms"))
    logit, power, expected = 0, 0, []
    for first, second in zip(slow[0], fast[0], strict=True):
        mixing = 1 / (1 + np.exp(-logit))
        expected.append(mixing * first + (1 - mixing) * second)
        power = 0.9 * power + 0.1 * abs(second - first) ** 2
        gradient = (expected[-1] * np.conj(second - first)).real * mixing * (1 - mixing)
        logit = np.clip(logit + 0.1 * gradient / (power + 1e-300), -4, 4)

    f = tw.Filter(tw.convex(CASES["lmk"][0], CASES["nlms"][0]), TAPS, dtype=complex)
    assert_allclose(errors_in_pieces(f, x, d, [1, 90]), expected, atol=1e-10)
    mixing = 1 / (1 + np.exp(-logit))
    assert_allclose(f.weights, mixing * slow[1] + (1 - mixing) * fast[1], atol=1e-10)


@pytest.mark.parametrize("name", ["nlms", "rls"])
@pytest.mark.parametrize(("taps", "inputs"), [(1, 1), (8, 1), (9, 2), (600, 1)])
def test_symmetric_matches_the_algorithm_on_the_folded_regressor(name, taps, inputs):
    name = "nlms" if taps > 100 else name  # 600 taps are folded in several chunks
    x, d = white((inputs, 300)), white(300, seed=1)
    rows, half = eq.regressors(x, taps).reshape(300, inputs, taps), (taps + 1) // 2
    lags = np.arange(taps)
    mirror = np.minimum(lags, lags[::-1])[:, None] == np.arange(half)
    folded = (rows @ mirror).reshape(300, -1)
    update = eq.make_gradient_update(0.3 / 2, eps=0.01) if name == "nlms" else CASES[name][1]()
    expected, weights = eq.run_recursion(update, folded.T, d, 1)

    f = tw.Filter(tw.symmetric(CASES[name][0]), taps, inputs=inputs)
    assert_allclose(errors_in_pieces(f, x, d, [1, 1, 40]), expected, atol=1e-9)
    assert_allclose(np.atleast_2d(f.weights), weights.reshape(inputs, half) @ mirror.T, atol=1e-9)
    assert_array_equal(f.weights, f.weights[..., ::-1])


def test_symmetric_rejects_asymmetric_weights_and_regressors():
    with pytest.raises(tw.ParameterError, match="needs symmetric weights"):
        tw.Filter(tw.symmetric(tw.nlms()), 3, weights=[1, 0, 0])
    with pytest.raises(tw.ParameterError, match="not regressors=True"):
        tw.Filter(tw.symmetric(tw.nlms()), 3, regressors=True)


def test_symmetric_is_applied_inside_a_basis_expansion():
    inner = tw.nlms()
    assert tw.symmetric(tw.widely_linear(inner)) == tw.widely_linear(tw.symmetric(inner))


@pytest.mark.parametrize(
    ("taps", "dtype"),
    [(1536, float), (2100, float), pytest.param(2100, np.float32, marks=pytest.mark.slow)],
)
def test_fft_lookahead_matches_the_equations(taps, dtype):
    x, d = experiment(4200)
    x[2500:2520] *= 100  # the blocks in which this burst enters or leaves avoid the FFT
    adapt = np.random.default_rng(taps).random(4200) < 0.9
    tolerance = 1e-9 if dtype is float else 2e-4
    boundaries = [3, 1800, 2001, 3400, 3410]
    assert_matches_equations("nlms", x, d, taps, boundaries, dtype, tolerance, adapt)
