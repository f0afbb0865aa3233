"""Other libraries compute the same results, once their conventions are matched."""

import equations
import numpy as np
import pytest
from numpy.testing import assert_allclose
from signals import experiment

import tapwise as tw

X, D = experiment(400, noise=0.05)


@pytest.mark.parametrize(
    ("name", "options", "algorithm"),
    [
        ("LMS", {"mu": 0.02}, tw.lms(step=0.02)),
        ("NLMS", {"mu": 0.5, "eps": 0.01}, tw.nlms(step=0.5, eps=0.01)),
        ("LMF", {"mu": 0.01}, tw.lmf(step=0.01)),
        ("RLS", {"mu": 0.99, "eps": 0.1}, tw.rls(forgetting=0.99, eps=0.1)),
        ("AP", {"mu": 0.5, "order": 3, "ifc": 0.01}, tw.apa(step=0.5, order=3, eps=0.01)),
    ],
)
def test_errors_match_padasip(name, options, algorithm):
    peer = getattr(pytest.importorskip("padasip").filters, f"Filter{name}")(8, w="zeros", **options)
    _, expected, _ = peer.run(D, equations.regressors(X, 8))
    assert_allclose(tw.Filter(algorithm, 8).process(X, D).error, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "options", "algorithm"),
    [
        ("NLMS", {"mu": 0.5}, tw.nlms(step=0.5, eps=0)),
        (
            "RLS",
            {"lmbd": 0.99, "delta": 0.1, "dtype": np.float64},
            tw.rls(forgetting=0.99, eps=0.1),
        ),
    ],
)
def test_weights_match_pyroomacoustics(name, options, algorithm):
    peer = getattr(pytest.importorskip("pyroomacoustics").adaptive, name)(8, **options)
    for weights, *sample in zip(tw.Filter(algorithm, 8).record(X, D).weights.T, X, D, strict=True):
        assert_allclose(weights, peer.w, rtol=0, atol=1e-9)
        peer.update(*sample)
