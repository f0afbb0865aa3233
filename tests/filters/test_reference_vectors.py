"""Final weights on a fixed signal, from an independent implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapwise as tw

N = np.arange(300.0)
SYSTEM = np.array([0, 0.8, 0, 0, -0.3, 0, 0, 0])
X, NOISE = np.sin(N**2), 0.05 * np.cos(3 * N**2 + 1)
D = np.convolve(X, SYSTEM)[:300] + NOISE

UNNORMALIZED, NORMALIZED = {"step": 0.05}, {"step": 0.3, "eps": 0.01}
ZERO_ATTRACTING = {"step": 0.05, "attraction": 1e-4}
VECTORS = [
    (tw.lms, UNNORMALIZED, -1.04264248e-03, 0.80779988),
    (tw.leaky_lms, UNNORMALIZED | {"leak": 0.01}, 4.79654029e-04, 0.79378317),
    (tw.za_lms, ZERO_ATTRACTING, -1.18533295e-03, 0.80424417),
    (tw.rza_lms, ZERO_ATTRACTING, -1.61882156e-03, 0.80738450),
    (tw.l0_lms, ZERO_ATTRACTING, -1.75219948e-03, 0.80774564),
    (tw.za_llms, ZERO_ATTRACTING | {"leak": 0.01}, 2.13664733e-04, 0.79317150),
    (tw.mmax_lms, UNNORMALIZED | {"active": 4}, 1.45057168e-02, 0.80640759),
    (tw.lmf, UNNORMALIZED, -1.40620334e-02, 0.55001226),
    (tw.lmk, {"step": 0.005}, -2.78963724e-02, 0.62970319),
    (tw.mcc, UNNORMALIZED | {"width": 1}, -1.04862398e-03, 0.80775387),
    (tw.za_mcc, ZERO_ATTRACTING | {"width": 1}, -1.19108466e-03, 0.80417967),
    (tw.rza_mcc, ZERO_ATTRACTING | {"width": 1}, -1.66232884e-03, 0.80732844),
    (tw.nlms, NORMALIZED, -2.10847949e-03, 0.80803556),
    (tw.nmcc, NORMALIZED | {"width": 1}, -2.10300469e-03, 0.80804438),
    (tw.pnlms, NORMALIZED, -2.18166501e-03, 0.80586455),
    (tw.ipnlms, NORMALIZED, -1.88619773e-03, 0.80144061),
    (tw.mpnlms, NORMALIZED, -1.96728490e-03, 0.80570280),
    (tw.sc_pnlms, NORMALIZED, -9.96679220e-03, 0.77934447),
    (tw.sc_mpnlms, NORMALIZED, -2.24122897e-04, 0.78793690),
    (tw.pnmcc, NORMALIZED | {"width": 1}, -2.18024966e-03, 0.80588383),
    (tw.bs_pnmcc, NORMALIZED | {"width": 1, "block": 2}, -4.72405800e-03, 0.80626416),
    (
        tw.cim_pnmcc,
        NORMALIZED | {"width": 1, "attraction": 5e-5, "attraction_width": 0.02},
        -4.16067599e-03,
        0.80575206,
    ),
    (
        tw.vss_l0_llms,
        {"leak": 0.01, "attraction": 1e-4, "sharpness": 10},
        -3.33606124e-03,
        0.6348961,
    ),
]


@pytest.mark.parametrize(("recipe", "options", "expected_w0", "expected_w1"), VECTORS)
def test_real_filters_reach_the_reference_weights(recipe, options, expected_w0, expected_w1):
    f = tw.Filter(recipe(**options), taps=8)
    f.process(X, D)
    assert_allclose(f.weights[:2], [expected_w0, expected_w1], rtol=2e-8)


@pytest.mark.parametrize(
    ("options", "logit"), [({"step": 100, "normalized": False}, -0.45654250), ({}, -3.73055309)]
)
def test_convex_combination_reaches_the_reference_mixing_weight(options, logit):
    f = tw.Filter(
        tw.convex(tw.za_lms(**ZERO_ATTRACTING), tw.lms(**UNNORMALIZED), **options), taps=8
    )
    f.process(X, D)
    assert_allclose(f.record([0], [0]).mixing, 1 / (1 + np.exp(-logit)), rtol=2e-8)


@pytest.mark.parametrize(
    ("algorithm", "expected_w1"),
    [
        (tw.lms(step=0.05), 0.77603604 + 1.04406553j),
        (tw.aclms(step=0.05), 0.79976130 + 0.79831478j),
        (tw.lmk(step=0.001), 0.66120910 + 0.84449514j),
        (tw.aclmk(step=0.001), 0.50473029 + 0.60096865j),
    ],
)
def test_complex_filters_reach_the_reference_weights(algorithm, expected_w1):
    # The papers write y = wᴴu, so their plants and weights are the conjugates of ours.
    x = X + 0.5j * np.cos(2 * N**2)
    d = np.convolve((1 - 1j) * x - 0.5j * x.conj(), SYSTEM)[:300] + NOISE
    f = tw.Filter(algorithm, taps=8, dtype=complex)
    f.process(x, d)
    assert_allclose(f.weights.flat[1], np.conj(expected_w1), rtol=2e-8)
