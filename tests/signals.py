"""Seeded signals and small helpers that many tests share."""

from itertools import pairwise

import numpy as np

import tapwise as tw

SYSTEM = np.array([0.5, -0.3, 0.2, 0.1, -0.05, 0.03, 0.02, -0.01])


def white(shape, dtype=float, seed=0):
    """Unit power; complex draws are far from circular."""
    real, other = np.random.default_rng(seed).standard_normal((2, *np.atleast_1d(shape)))
    return 0.9 * real + 0.3j * (real + other) if np.dtype(dtype).kind == "c" else real


def through(system, x):
    return np.convolve(x, system)[: len(x)]


def experiment(samples, dtype=float, noise=1e-3, seed=0):
    x = white(samples, dtype, seed)
    return x, through(SYSTEM, x) + noise * white(samples, dtype, seed + 1000)


def errors_in_pieces(f, x, d, cuts, adapt=None):
    pieces = [slice(*ends) for ends in pairwise([0, *sorted(cuts), len(d)])]
    masks = [True if adapt is None else adapt[piece] for piece in pieces]
    results = [f.process(x[..., at], d[at], adapt=m) for at, m in zip(pieces, masks, strict=True)]
    return np.concatenate([result.error for result in results])


def misalignment_db(f, system=SYSTEM):
    """Of a filter's first row of weights, which may be longer than the system."""
    weights = np.atleast_2d(f.weights)[0]
    return tw.metrics.misalignment_db(weights, np.pad(system, (0, len(weights) - len(system))))
