"""Detect a change of the system within a recording.

A change, unlike a burst of noise, leaves a residual that x predicts. A score test finds the most
likely split. It is a change if the joint model is then materially worse than a model of one side.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.linear_prediction import apply_fir
from tapwise.dsp.source import iter_block_ranges
from tapwise.estimation.conditioning import SignalPair
from tapwise.estimation.fitting import (
    Fit,
    WeightedProblem,
    build_problem,
    fit_prior,
    fit_until_converged,
    update_baseline,
    widen_prior,
)
from tapwise.estimation.model import Model
from tapwise.estimation.priors import DECISIVE_EVIDENCE
from tapwise.estimation.weights import WeightingMode, estimate_leverage, estimate_weights
from tapwise.ops import Array

SPLIT_COUNT = 64
_LAG_MARGIN = 8
MIN_ROWS_PER_PARAMETER = 3  # on each side
# An excess error is material if it is above one of these multiples of the noise and of the signal,
MATERIAL_NOISE_RATIO, MATERIAL_SIGNAL_RATIO = 2.0, 0.4
MIN_SIGNAL_RATIO = 0.002  # and above this one: a gain change of 0.4 dB


@dataclass(frozen=True)
class ChangePoint:
    index: int  # of the first row after the change
    is_sudden: bool
    earlier_model: Model


def detect_change(fit: Fit, all_rows: range) -> ChangePoint | None:
    """Find a change in ``all_rows``, given a robust ``fit`` to them or to an excerpt of them."""
    recording, rows = fit.problem.recording, fit.problem.rows
    if fit.is_exact and rows == all_rows and (fit.problem.weights.values == 1).all():
        return None
    if fit.problem.weights.event_count < 2 and rows == all_rows:  # there is nothing to compare
        return None
    splits = [(rows[:index], rows[index:]) for index in _find_split(fit)]
    if rows.stop < all_rows.stop:
        splits.append((rows, all_rows[-len(rows) :]))
    if rows.start > all_rows.start:
        splits.append((all_rows[: len(rows)], rows))
    for sides in splits:
        if not _could_differ(fit, min((side for side in sides if side != rows), key=len)):
            continue
        fits = [_fit_side(fit, side) for side in sides]
        if not any(each.is_related for each in fits):
            continue
        if not _has_material_error(fit, fits):
            continue
        old, new = fits
        span = range(sides[0].start, sides[1].stop)
        index = locate_change(recording, old.model, new.model, span)
        dof = min(old.model.dof, new.model.dof) + DECISIVE_EVIDENCE
        if min(index - all_rows.start, all_rows.stop - index) < MIN_ROWS_PER_PARAMETER * dof:
            continue
        is_sudden = _is_sudden(recording, old.model, new.model, span, index)
        return ChangePoint(index, is_sudden, old.model)
    return None


def locate_change(recording: SignalPair, old: Model, new: Model, rows: range) -> int:
    """Return the row at which the CUSUM of the two models' relative errors turns to ``new``."""
    total, max_total, index = 0.0, 0.0, rows.start
    for start, stop in iter_block_ranges(rows.start, rows.stop):
        old_error, new_error = (
            np.abs(model.compute_residual(recording, range(start, stop))) ** 2
            for model in (old, new)
        )
        noise = 4 * np.median(np.minimum(old_error, new_error)) + np.finfo(float).tiny
        # No term exceeds 1, so impulses have little influence.
        totals = total + np.cumsum((new_error - old_error) / (new_error + old_error + noise))
        total, peak = totals[-1], int(totals.argmax())
        if totals[peak] > max_total:
            max_total, index = totals[peak], start + peak + 1
    return index


def _find_split(fit: Fit) -> list[int]:
    """List the split with the greatest score statistic (Andrews's sup-LM test), if significant."""
    recording, weights, model = fit.problem.recording, fit.problem.weights, fit.model
    rows = weights.rows
    if len(rows) < SPLIT_COUNT:
        return []
    wide = fit_prior(fit.problem, _widen_prior(fit, fit.problem, model), max_updates=0)
    model = wide.model
    residual = weights.values * model.compute_residual(recording, rows)
    inputs = model.read_inputs(recording, rows)
    information = np.cumsum(weights.values * estimate_leverage(inputs, model))
    information /= information[-1] or 1
    edges = np.arange(SPLIT_COUNT) * len(rows) // SPLIT_COUNT
    total_score = wide.posterior.gradient
    score, statistics = np.zeros_like(model.taps), {}
    for start, stop in pairwise(edges):
        block = inputs[:, start : stop + len(model.lags) - 1]
        score += ConvolutionOperator(block, len(model.lags)).correlate(residual[start:stop])
        fraction = information[stop - 1]
        bridge = score - fraction * total_score
        energy = np.vdot(bridge, wide.posterior.factorization.solve(bridge)).real
        statistics[int(stop)] = energy / max(fraction * (1 - fraction), 1e-9)
    index = max(statistics, key=statistics.__getitem__)
    # The statistic is chi-squared with the model's degrees of freedom if nothing changed.
    is_significant = (
        statistics[index] > (model.dof + 4 * np.sqrt(2 * model.dof) + DECISIVE_EVIDENCE) * fit.noise
    )
    return [index + rows.start - fit.problem.rows.start] * bool(is_significant)


def _widen_prior(fit: Fit, problem: WeightedProblem, model: Model) -> Model:
    """Free the taps near the response too: those with opposite signs on the two sides cancel."""
    support = model.support if fit.is_related else model.lags
    return widen_prior(
        problem, model, range(support.start - _LAG_MARGIN, support.stop + _LAG_MARGIN)
    )


def _could_differ(fit: Fit, rows: range) -> bool:
    """Whether one linear step on ``rows`` removes at least half of a material error."""
    recording = fit.problem.recording
    weights, model = estimate_weights(recording, fit.model, rows, WeightingMode.ROBUST)
    problem = build_problem(recording, model, rows, weights)
    side = fit_prior(problem, _widen_prior(fit, problem, model), max_updates=0)
    excess, noise, signal = _compare(model, update_baseline(side))
    return _is_material(2 * excess, noise, signal)


def _fit_side(fit: Fit, rows: range) -> Fit:
    if rows == fit.problem.rows:
        return fit
    recording = fit.problem.recording
    weights, model = estimate_weights(recording, fit.model, rows, WeightingMode.ROBUST)
    problem = build_problem(recording, model, rows, replace(weights, inflation=1.0))
    side = update_baseline(fit_prior(problem, widen_prior(problem, model)))
    return fit_until_converged(side, WeightingMode.ROBUST)


def _has_material_error(joint: Fit, sides: list[Fit]) -> bool:
    """Whether ``joint`` is materially worse than one of ``sides``, also with the noise whitened.

    Strong coloured noise, such as a curved baseline, makes unwhitened fits disagree by itself.
    """
    failing = [side for side in sides if _is_material(*_compare(joint.model, side))]
    if not failing:
        return False
    joint, *failing = (
        fit_until_converged(fit, WeightingMode.WHITENED) for fit in (joint, *failing)
    )
    return any(_is_material(*_compare(joint.model, side)) for side in failing)


def _compare(model: Model, side: Fit) -> tuple[float, float, float]:
    """Return the excess error of ``model`` on the rows of ``side``, their noise, and the signal.

    The noise is that expected on new rows. Each model gets its own offset, which is no change.
    """
    recording, weights = side.problem.recording, side.problem.weights
    # Whitened, a wandering baseline does not outweigh the signal.
    whitener = estimate_weights(recording, side.model, weights.rows, WeightingMode.WHITENED)[
        0
    ].whitener
    values = replace(weights, whitener=whitener).compute_whitened_values() + np.finfo(float).tiny

    def compute_variance(signal: Array) -> float:
        whitened = apply_fir(whitener, signal[None], "valid")[0]
        centered = whitened - np.average(whitened, weights=values)
        return float(np.average(np.abs(centered) ** 2, weights=values))

    models = model, side.model
    error, noise = (compute_variance(m.compute_residual(recording, weights.rows)) for m in models)

    fitted_fraction = weights.inflation * side.model.dof / side.problem.equations.row_count
    noise /= max(1 - fitted_fraction, 0.1) ** 2
    chance = DECISIVE_EVIDENCE * weights.inflation * noise / np.sqrt(len(weights.rows))
    # A baseline that no line fits raises the error too, but leaves the taps as they are.
    outputs = [each.predict(recording, weights.rows) for each in models]
    excess = min(error - noise - chance, 2 * compute_variance(outputs[0] - outputs[1]))
    return excess, noise, max(map(compute_variance, outputs))


def _is_material(excess: float, noise: float, signal: float) -> bool:
    bound = min(MATERIAL_NOISE_RATIO * noise, MATERIAL_SIGNAL_RATIO * signal)
    return excess > max(bound, MIN_SIGNAL_RATIO * signal)


def _is_sudden(recording: SignalPair, old: Model, new: Model, rows: range, index: int) -> bool:
    """Whether each model is as much better next to ``index`` as the two differ there.

    Under a gradual change, the two models do equally well where they meet.
    """
    size = min(max(min(index - rows.start, rows.stop - index) // 8, SPLIT_COUNT), 1 << 16)
    advantage = difference = 0.0
    for sign, side in (1, range(index - size, index)), (-1, range(index, index + size)):
        old_error, new_error = (model.compute_residual(recording, side) for model in (old, new))
        is_kept = np.abs(old_error + new_error) <= np.quantile(np.abs(old_error + new_error), 0.9)
        advantage += sign * (np.abs(new_error) ** 2 - np.abs(old_error) ** 2)[is_kept].sum()
        difference += (np.abs(new_error - old_error) ** 2)[is_kept].sum()
    return advantage > difference / 2
