"""Priors on the taps, each learnt by raising the marginal likelihood (empirical Bayes).

- The decaying prior gives the taps a variance that rises to one peak and then falls. It has no
  other shape, so it suits a resonance, a room with several decay rates, and pre-ringing. With a
  ``denominator``, it applies to the innovations of an autoregression along the lags, which makes
  it a correlated prior.
- The sparse prior is a hidden Markov chain along the lags that is either off or at one of a
  ladder of variances. Its transition rates are learnt, so it suits isolated taps and clusters.

Costs are -2 log likelihoods, so a difference of costs is twice the log of a Bayes factor.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from tapwise.jit import kernel
from tapwise.ops import Array

# Kass and Raftery (1995) call a cost difference of 6 strong evidence, and of 10 very strong.
STRONG_EVIDENCE = 6.0
DECISIVE_EVIDENCE = 10.0
STEP_COST = 4.0  # Akaike's 2 each for the position and the level of a step of the envelope

LADDER_RATIO = 4.0  # of neighbouring variances of the chain
BAUM_WELCH_ITERATIONS = 3
JUMP_PROBABILITY = 0.003  # from one variance straight to any other
INITIAL_OFF_RATE, INITIAL_STEP_RATE = 0.1, 0.05  # each has the weight of one observation
MAX_VARIANCE_DECREASE = 6.0  # as a ratio, in one update
MIN_TAP_DOF = 0.01  # a tap that keeps less of its estimate than this leaves the solve
_NEIGHBOR_KERNEL = np.hanning(17) / 4  # spreads an undetermined tap's variance over nearby lags


@dataclass(frozen=True, kw_only=True, eq=False)
class Prior:
    """Independent zero-mean Gaussians on the taps filtered by ``denominator``."""

    variances: NDArray[np.float64]  # zero removes a tap from the solve
    is_sparse: bool = False
    denominator: Array = field(default_factory=lambda: np.ones(1))
    cost: float = 0.0  # of having chosen these variances from the data


@dataclass(frozen=True, eq=False)
class Cavity:
    """What the data say of each tap without its own prior, but with the priors of the others."""

    estimate: Array
    variance: NDArray[np.float64]
    min_variance: NDArray[np.float64]  # if all other taps were known
    bandwidth: NDArray[np.float64]  # of each channel of x, as a fraction

    @property
    def parts_per_tap(self) -> int:
        return 2 if np.iscomplexobj(self.estimate) else 1


def update_decaying_prior(cavity: Cavity, prior: Prior, *, quantize: bool) -> Prior:
    """Take a Fisher scoring step on the variances, projected on unimodal sequences.

    Isotonic regression pools neighbouring taps, so a tail is found where each of its taps lies
    below the noise. ``quantize`` rounds the variances to octaves, so that sections of a long
    response share their factorisations.
    """
    variances = prior.variances
    total = variances + cavity.variance
    power_ratio = np.abs(cavity.estimate) ** 2 / total  # 1 on average at the maximum
    # A coloured x determines fewer combinations of taps, each with this noise variance.
    mode_noise = cavity.bandwidth * np.where(variances > 0, cavity.min_variance, cavity.variance)
    targets = variances * power_ratio + (power_ratio - 1) * mode_noise
    information = (mode_noise.max() / total) * (mode_noise.max() / (variances + mode_noise))
    peaks = (power_ratio * (variances + mode_noise) * variances / total).argmax(axis=1)
    peaks = np.where(variances.any(axis=1), peaks, targets.argmax(axis=1))

    updated = np.zeros_like(variances)
    for row, target, weight, peak in zip(updated, targets, information, peaks, strict=True):
        weight = np.maximum(weight, np.finfo(float).tiny)
        row[peak:] = isotonic_regression(target[peak:], weights=weight[peak:], increasing=False).x
        if peak:
            row[:peak] = isotonic_regression(target[:peak], weights=weight[:peak]).x
    snr = np.maximum(updated, 0) / mode_noise
    mode_count = (mode_noise + updated.clip(0)) / (cavity.variance + updated.clip(0))
    gains = cavity.parts_per_tap * mode_count * (snr - np.log1p(snr))
    step_count = sum(map(_prune_outer_steps, updated, gains, strict=True))
    np.maximum(updated, _spread_undetermined_power(cavity, prior), out=updated, where=updated > 0)
    if quantize:
        is_active = updated > 0
        updated[is_active] = 2 ** np.round(np.log2(updated[is_active]))
    cost = STEP_COST * (step_count + cavity.parts_per_tap * (len(prior.denominator) - 1) / 2)
    return Prior(variances=updated, denominator=prior.denominator, cost=cost)


def _prune_outer_steps(variances: NDArray[np.float64], gains: NDArray[np.float64]) -> int:
    """Zero the outer steps of ``variances`` that lack strong evidence; count those that remain.

    ``gains`` is each tap's reduction of the cost. A step is a run within one octave, and those
    kept are the sequence of greatest net gain.
    """
    np.maximum(variances, 0, out=variances)
    octaves = np.where(variances > 0, np.frexp(variances / (variances.max() or 1) * 0.99)[1], 1)
    edges = np.flatnonzero(np.diff(octaves, prepend=2, append=2))
    # The cap keeps the weak steps visible beside gains of 1e13.
    step_gains = np.minimum(np.add.reduceat(gains, edges[:-1]), 1e9) - STRONG_EVIDENCE
    totals = np.concatenate([[0], np.cumsum(step_gains)])
    stop = int((totals - np.minimum.accumulate(totals)).argmax())
    start = int(totals[: stop + 1].argmin())
    variances[: edges[start]] = variances[edges[stop] :] = 0
    return stop - start


def update_sparse_prior(cavity: Cavity, prior: Prior) -> tuple[Prior, NDArray[np.float64]]:
    """Infer the chain's states; return the Gaussian prior that shrinks each tap as it does.

    Its cost is the correction that expectation propagation adds to the Gaussian marginal
    likelihood of ``prior``. Also returns each tap's posterior variance under the chain.
    """
    variance, power = cavity.variance, np.abs(cavity.estimate) ** 2
    ladder = _build_ladder(cavity.min_variance.min(), (power - variance).max())
    total = variance[..., None] + ladder
    costs = cavity.parts_per_tap * (np.log(total) + power[..., None] / total)
    min_costs = costs.min(axis=-1, keepdims=True)
    likelihood = np.exp((min_costs - costs) / 2).reshape(-1, len(ladder))
    probabilities, log_likelihood = _infer_states(likelihood)
    probabilities = probabilities.reshape(costs.shape)

    shrinkage = variance[..., None] / total
    mean_shrinkage = np.vecdot(probabilities, shrinkage)
    mean_dof = np.vecdot(probabilities, ladder / total)
    # The chain judges each tap alone, so it could drop all of a set of collinear taps at once.
    floor = np.minimum(prior.variances, variance) / MAX_VARIANCE_DECREASE
    floor = np.maximum(floor, _spread_undetermined_power(cavity, prior))
    updated = np.maximum(variance * mean_dof / mean_shrinkage, floor)
    updated[updated / variance < MIN_TAP_DOF * min((updated / variance).max(), 1)] = 0
    spread = np.vecdot(probabilities, (shrinkage - mean_shrinkage[..., None]) ** 2) * power

    site_total = variance + prior.variances
    site_costs = cavity.parts_per_tap * (np.log(site_total) + power / site_total)
    cost = (min_costs[..., 0] - site_costs).sum() - 2 * log_likelihood
    return Prior(variances=updated, is_sparse=True, cost=cost), mean_dof * variance + spread


def _spread_undetermined_power(cavity: Cavity, prior: Prior) -> NDArray[np.float64]:
    """Share with its neighbours the part of each tap's power that they could replace.

    This is a floor on the variances. Without it, a band-limited x would let the response
    concentrate in a few huge taps.
    """
    variance, previous = cavity.variance, prior.variances
    power = np.abs(cavity.estimate * previous / (previous + variance)) ** 2
    collinearity = np.maximum(1 - cavity.min_variance / variance, 0)
    undetermined = power * collinearity * variance / (previous + variance)
    half = len(_NEIGHBOR_KERNEL) // 2
    shared = [np.convolve(row, _NEIGHBOR_KERNEL)[half:][: len(row)] for row in undetermined]
    return np.array(shared)


def _build_ladder(min_detectable: float, max_power: float) -> NDArray[np.float64]:
    """Return zero, then variances from just below ``min_detectable`` up to ``max_power``."""
    lowest = min_detectable / LADDER_RATIO
    count = max(np.log(max(max_power, lowest) / lowest) / np.log(LADDER_RATIO), 3) + 1
    return np.concatenate([[0], lowest * LADDER_RATIO ** np.arange(count)])


def _infer_states(likelihood: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """Run Baum-Welch; return each tap's state probabilities, and the chain's log likelihood."""
    tap_count, state_count = likelihood.shape
    reversed_likelihood = np.ascontiguousarray(likelihood[::-1])
    counts = np.zeros((state_count, state_count))
    for _ in range(BAUM_WELCH_ITERATIONS):
        transition, initial = _estimate_transitions(counts, tap_count)
        forward = _predict_states(likelihood, transition, initial) * likelihood
        backward = _predict_states(
            reversed_likelihood, np.ascontiguousarray(transition.T), np.ones(state_count)
        )[::-1]
        future = (backward * likelihood)[1:]
        totals = np.vecdot(forward[:-1] @ transition, future)
        counts = transition * ((forward[:-1] / totals[:, None]).T @ future)
    probabilities = forward * backward
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities, float(np.log(forward.sum(axis=1)).sum())


def _estimate_transitions(
    counts: NDArray[np.float64], tap_count: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Estimate the transition matrix and initial distribution from ``counts``. State 0 is off."""
    level_count = len(counts) - 1
    neighbors = np.eye(level_count, k=1) + np.eye(level_count, k=-1)
    entry = counts[0, 1:] + 2 / level_count
    entry /= entry.sum()
    off_count = counts[0].sum() if counts.any() else tap_count / 2
    on_rate = (counts[0, 1:].sum() + 0.5) / (off_count + 1)
    off_rate = (counts[1:, 0].sum() + INITIAL_OFF_RATE) / (counts[1:].sum() + 1)
    step_count = (counts[1:, 1:] * neighbors).sum()
    step_rate = (step_count + INITIAL_STEP_RATE) / (counts[1:, 1:].sum() + 1)

    steps = step_rate / 2 * neighbors
    steps += np.diag(1 - steps.sum(axis=1))
    transition = np.empty_like(counts)
    transition[0] = np.r_[1 - on_rate, on_rate * entry]
    transition[1:, 0] = off_rate
    transition[1:, 1:] = (1 - off_rate) * (
        (1 - JUMP_PROBABILITY) * steps + JUMP_PROBABILITY / level_count
    )
    return transition, np.r_[0.5, 0.5 * entry]


@kernel
def _predict_states(
    likelihood: NDArray[np.float64], transition: NDArray[np.float64], initial: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Run the forward recursion: the weight of each state at each tap, given the taps before."""
    tap_count, state_count = likelihood.shape
    weights = np.zeros((tap_count, state_count))
    for state in range(state_count):
        weights[0, state] = initial[state]
    for tap in range(tap_count - 1):
        total = 0.0
        for state in range(state_count):
            total += weights[tap, state] * likelihood[tap, state]
        for state in range(state_count):
            probability = weights[tap, state] * likelihood[tap, state] / total
            for next_state in range(state_count):
                weights[tap + 1, next_state] += probability * transition[state, next_state]
    return weights
