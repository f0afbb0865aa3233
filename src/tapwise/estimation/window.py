"""Choose the lags to fit: start at the strongest path, and grow while the evidence improves."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.convolution import ConvolutionOperator
from tapwise.dsp.delay import MAX_SEARCH_LAG, DelayEstimate, estimate_delay
from tapwise.dsp.source import ComputedSource
from tapwise.estimation.conditioning import Extension, Extensions, SignalPair
from tapwise.estimation.equations import MAX_DENSE_SIZE
from tapwise.estimation.fitting import (
    CONVERGED_COST_PER_DOF,
    MAX_ITERATIONS,
    Fit,
    build_problem,
    fit_prior,
    has_converged,
    reweight,
    update_baseline,
    widen_prior,
)
from tapwise.estimation.model import Model
from tapwise.estimation.priors import DECISIVE_EVIDENCE, STRONG_EVIDENCE
from tapwise.estimation.weights import WeightingMode, estimate_weights
from tapwise.ops import Array

INITIAL_WIDTH = 256
LOOKAHEAD_RATIO = 6
MAX_GROWN_SIZE = 1 << 16  # taps over all channels, unless `taps` asks for more
MAX_DELAY = 1 << 23  # searched only if nothing is found within `MAX_SEARCH_LAG`


@dataclass(frozen=True)
class LagRequest:
    """The tap count and the delay that the caller fixed, if any."""

    taps: int | None = None
    delay: int | None = None

    def compute_max_width(self, fit: Fit) -> int:
        """Return `compute_width_limit`, but at most half the rows for a persistent x.

        With more, the unknown history of x would reach most rows, and the edge test would be void.
        """
        recording, rows = fit.problem.recording, fit.problem.rows
        limit = self.compute_width_limit(recording, rows)
        if self.taps or fit.problem.weights.is_single_shot or recording.x.length < len(rows) // 2:
            return limit
        return min(limit, len(rows) // 2)

    def compute_width_limit(self, recording: SignalPair, rows: range) -> int:
        """Return the widest window to search. It exceeds ``taps``, to detect a longer response."""
        width = min(MAX_GROWN_SIZE, len(rows)) // recording.channel_count
        if len(recording.gaps):  # a row is valid only if the whole window lies in its run
            runs = np.diff([0, *recording.gaps, recording.d.length])
            median_run = int(np.quantile(runs, 0.5, weights=runs, method="inverted_cdf"))
            width = min(width, median_run // 2)
        if self.taps is None:
            return max(width, 2)
        return max(self.taps, min(width, self.taps + max(INITIAL_WIDTH, self.taps // 4)))


def fit_window(recording: SignalPair, rows: range, lags: range) -> Fit:
    """Fit the decaying prior on ``lags`` from no knowledge, with uniform weights.

    The extensions of x compete on evidence, with the noise whitened: a false step at the start of x
    would excite every band, and let a long response fit coloured noise.
    """

    def fit_rows(rows: range, extensions: Extensions, whitener: Array | None = None) -> Fit:
        model = replace(Model.create_empty(recording, lags), extensions=extensions)
        weights, model = estimate_weights(recording, model, rows, WeightingMode.UNIFORM)
        weights = weights if whitener is None else replace(weights, whitener=whitener)
        problem = build_problem(recording, model, rows, weights)
        return fit_prior(problem, widen_prior(problem, model))

    before, after = recording.guess_extensions()
    if recording.x.length >= recording.d.length:  # x was cut off with d, and has not ended
        after = Extension.CONTINUATION
    if rows.start - lags[-1] < recording.x_rows.start:
        head = rows[: max(lags[-1] - rows.start, 0) + 16 * INITIAL_WIDTH]
        steady = update_baseline(fit_rows(head, (Extension.CONTINUATION, after)))
        weights = estimate_weights(recording, steady.model, head, WeightingMode.WHITENED)[0]
        candidates = [*Extension]
        if weights.is_single_shot and not recording.period:
            candidates.remove(Extension.CONTINUATION)
        if weights.event_count >= 2:  # a false step would stand in for a lone true one
            costs = {e: fit_rows(head, (e, after), weights.whitener).cost for e in candidates}
            costs[before] -= STRONG_EVIDENCE
            before = min(costs, key=costs.__getitem__)
    return update_baseline(fit_rows(rows, (before, after)))


def create_window(
    recording: SignalPair, rows: range, request: LagRequest, lag: int | None
) -> range:
    """Return a first window that holds ``lag``: from the requested delay, or 0, if possible."""
    channels = recording.channel_count
    width = max(min(INITIAL_WIDTH, MAX_DENSE_SIZE // channels, len(rows) // (3 * channels)), 2)
    width = min(width, request.compute_width_limit(recording, rows))
    start = request.delay or 0
    if lag is not None and not start <= lag < start + width:
        start = lag - width // 4
    return range(start, start + width)


def fit_initial_window(recording: SignalPair, rows: range, request: LagRequest, lag: int) -> Fit:
    """Fit the causal window, or the one around ``lag`` if its evidence is decisively greater."""
    causal, shifted = (create_window(recording, rows, request, each) for each in (None, lag))
    fit = fit_window(recording, rows, causal)
    is_close = fit.posterior.residual_energy < 0.01 * fit.problem.equations.residual_energy
    if shifted == causal or (is_close and fit.is_narrowband):
        return fit
    shifted_fit = fit_window(recording, rows, shifted)
    search_cost = 2 * np.log(len(rows))  # of having chosen one lag among about so many
    return shifted_fit if shifted_fit.cost + search_cost + DECISIVE_EVIDENCE < fit.cost else fit


def grow_window(fit: Fit, mode: WeightingMode, max_width: int) -> Fit:
    """Reweight under ``mode`` until convergence, extending the window while that pays.

    An end whose extension was rejected is tried again only once the noise has halved.
    """
    rejection_noise = {True: np.inf, False: np.inf}  # by whether the end is the later one
    for _ in range(MAX_ITERATIONS):
        previous = fit
        fit = reweight(fit.problem.recording, fit.model, fit.problem.rows, mode)
        is_converged = has_converged(previous, fit)
        for is_later in True, False:  # with a periodic x, earlier lags could alias the tail
            while not fit.is_exact and fit.noise < rejection_noise[is_later] / 2:
                if _propose_window(fit, max_width, is_later=is_later) == fit.model.lags:
                    break
                if wider := _extend_window(fit, max_width, is_later=is_later):
                    fit, is_converged = wider, False
                else:
                    rejection_noise[is_later] = fit.noise
        if is_converged:
            break
    return fit


def add_distant_paths(fit: Fit, mode: WeightingMode, max_width: int) -> tuple[Fit, int | None]:
    """Extend the window to each lag at which x still correlates with the residual.

    Also returns such a lag that ``max_width`` excludes, if there is one.
    """
    for _ in range(MAX_ITERATIONS):
        if fit.is_exact:
            break
        path = _find_residual_path(fit)
        window, lag = fit.model.lags, path.lag
        if period := fit.problem.recording.period:
            lag = window.start + (lag - window.start) % period
        support = fit.model.support
        is_negligible = path.confidence**2 < CONVERGED_COST_PER_DOF * fit.model.dof
        if not path.found or is_negligible or lag in support:
            break
        radius = min(len(window), INITIAL_WIDTH) // 4
        path_lags = range(lag - radius, lag + radius + 1)
        kept = window if support else path_lags
        lags = range(min(kept.start, path_lags.start), max(kept.stop, path_lags.stop))
        if len(lags) > max_width:
            return fit, lag if lag not in window else None
        sparse = replace(fit.model, prior=replace(fit.model.prior, is_sparse=True))
        wider, is_better = _fit_extension(fit, sparse.move_window(lags), path_lags)
        if not is_better:
            break
        fit = grow_window(wider, mode, max_width)
    return fit, None


def find_strongest_path(recording: SignalPair, rows: range, center: int = 0) -> DelayEstimate:
    """Cross-correlate x with d over the lags within `MAX_SEARCH_LAG` of ``center``."""
    return _correlate(recording, recording.read_d(rows), rows, range(center, center + 1))


def find_distant_delay(recording: SignalPair, rows: range) -> DelayEstimate:
    """Cross-correlate the loudest part of d with x at every lag up to `MAX_DELAY`."""
    rows = recording.d.statistics.find_loudest_segment(2 * MAX_SEARCH_LAG, rows)
    earliest = max(rows.start - recording.x_rows.stop, -MAX_DELAY)
    latest = min(rows.stop - recording.x_rows.start, MAX_DELAY)
    target, step = recording.read_d(rows), 4 * MAX_SEARCH_LAG
    paths = (
        _correlate(recording, target, rows, range(start, min(start + step, latest)))
        for start in range(earliest, latest, step)
    )
    return max(paths, key=lambda path: path.confidence, default=DelayEstimate(0, 0.0))


def trim_window(fit: Fit) -> range:
    """Return the lags of the response, without outer taps whose output chance could explain.

    The bound is twice `DECISIVE_EVIDENCE` noise variances, as a search of many lags finds about so
    much. A run of non-negligible taps is never cut.
    """
    taps, lags, equations = fit.model.taps, fit.model.lags, fit.problem.equations
    bound = 2 * DECISIVE_EVIDENCE * fit.noise
    is_negligible = (np.abs(taps) ** 2 * equations.diagonal).sum(axis=0) < fit.noise / 4
    indices, weights = np.arange(len(lags)), fit.problem.weights
    operator = ConvolutionOperator(
        fit.model.read_inputs(fit.problem.recording, weights.rows), len(lags)
    )
    raw_bound = 2 * DECISIVE_EVIDENCE * weights.typical_variance / len(weights.rows)

    def is_significant(mask: NDArray[np.bool_]) -> bool:
        if np.vdot(taps * mask, equations.multiply(taps * mask)).real > bound:
            return True
        # A whitener hides the output in the bands where the noise is strong.
        return (
            len(weights.whitener) > 1 and float(np.var(operator.convolve(taps * mask))) > raw_bound
        )

    start = _bisect(lambda index: is_significant(indices <= index), len(lags))
    stop = _bisect(lambda index: not is_significant(indices >= index), len(lags))
    if start >= stop:  # the response is barely significant as a whole
        return fit.model.support
    while start > 0 and not is_negligible[start - 1]:
        start -= 1
    while stop < len(lags) and not is_negligible[stop]:
        stop += 1
    return lags[start:stop]


def choose_lags(model: Model, extent: range, request: LagRequest) -> range:
    """Return the lags to report: ``extent``, as far as ``request`` leaves them open."""
    taps, delay = request.taps, request.delay
    if delay is not None:
        return range(delay, delay + taps if taps else max(extent.stop, delay + 1))
    if taps is None:
        return extent
    if extent.start >= 0 and extent.stop <= taps:
        start = 0
    elif len(extent) <= taps:
        start = extent.start
    else:
        energy = np.cumsum((np.abs(model.move_window(extent).taps) ** 2).sum(axis=0))
        start = extent[int((energy[taps - 1 :] - np.r_[0, energy[:-taps]]).argmax())]
    return range(start, start + taps)


def _bisect(predicate: Callable[[int], bool], count: int) -> int:
    return bisect.bisect_left(range(count), True, key=predicate)


def _propose_window(fit: Fit, max_width: int, *, is_later: bool) -> range:
    """Return the window, extended at one end if the response comes close to it."""
    lags, support = fit.model.lags, fit.model.support
    size, room = len(support), max(max_width + INITIAL_WIDTH * (not is_later) - len(lags), 0)

    if is_later and lags.stop - support.stop < size / 4:
        growth = min(2 * support.stop - lags.start + 1 - lags.stop, room)
        dense_room = MAX_DENSE_SIZE // len(fit.model.taps) - len(lags)
        return range(
            lags.start, lags.stop + (dense_room if size / 4 < dense_room < growth else growth)
        )
    if not is_later and support.start - lags.start < min(size, INITIAL_WIDTH) / 16:
        growth = max(fit.model.peak_lag - lags.start, min(size, INITIAL_WIDTH) // 4 + 1)
        # Until the invalid edges are excluded, a narrowband x would only trade one for the other.
        if fit.is_narrowband and fit.problem.weights.mode is WeightingMode.UNIFORM:
            room = min(room, max(lags.start, 0))
        return range(lags.start - min(growth, room), lags.stop)
    return lags


def _extend_window(fit: Fit, max_width: int, *, is_later: bool) -> Fit | None:
    """Extend the window at one end; return the new fit if its evidence is decisively greater.

    A long unfitted tail passes for coloured noise, whose inflation hides the gain of one doubling.
    So if the tail fills the new window, a window `LOOKAHEAD_RATIO` times as long is fitted as if
    the noise were white. As in an F-test, the noise that this larger model leaves then decides.
    """
    lags, support = _propose_window(fit, max_width, is_later=is_later), fit.model.support
    new_lags = range(support.stop, lags.stop) if is_later else range(lags.start, support.start)
    candidate, is_better = _fit_extension(fit, fit.model.move_window(lags), new_lags)
    weights = candidate.problem.weights
    is_filled = candidate.model.support.stop > lags.stop - len(new_lags) // 4
    is_hidden = weights.mode is WeightingMode.UNIFORM and weights.inflation > 2
    if is_later and is_filled and is_hidden and not is_better and len(lags) < max_width:
        lags = range(lags.start, lags.start + min(LOOKAHEAD_RATIO * len(fit.model.lags), max_width))
        new_lags = range(support.stop, lags.stop)
        model = candidate.model.move_window(lags)
        recording, rows = fit.problem.recording, fit.problem.rows
        problem = build_problem(recording, model, rows, replace(weights, inflation=1.0))
        white = fit_prior(problem, widen_prior(problem, model, new_lags))
        candidate, is_better = _fit_extension(fit, update_baseline(white).model, new_lags)
    return candidate if is_better else None


def _fit_extension(incumbent: Fit, model: Model, new_lags: range) -> tuple[Fit, bool]:
    """Fit ``model`` with ``new_lags`` free; also return whether that beats ``incumbent``.

    Both are scored under the weights from the residual of ``model``.
    """
    recording, rows = incumbent.problem.recording, incumbent.problem.rows
    weights, model = estimate_weights(recording, model, rows, incumbent.problem.weights.mode)
    problem = build_problem(recording, model, rows, weights)
    padded = replace(incumbent.model.move_window(model.lags), extensions=model.extensions)
    tolerance = CONVERGED_COST_PER_DOF * model.dof / 2
    max_cost = fit_prior(problem, padded, max_updates=0).cost - max(DECISIVE_EVIDENCE, tolerance)
    # From zero variance the updates need fewer steps, but miss taps that x aliases with others.
    if problem.equations.is_dense or model.prior.is_sparse:
        model = widen_prior(problem, model, new_lags)
    fit = update_baseline(fit_prior(problem, model, cost_to_beat=max_cost))
    support = fit.model.support
    has_grown = support.start < new_lags.stop and support.stop > new_lags.start
    return fit, bool(support and has_grown and fit.cost < max_cost)


def _find_residual_path(fit: Fit) -> DelayEstimate:
    recording, weights = fit.problem.recording, fit.problem.weights
    residual = fit.model.compute_residual(recording, weights.rows)
    magnitude = np.abs(residual)
    # Limited to one magnitude, neither an impulse nor a burst can pass for a path.
    limited = residual / np.maximum(magnitude, np.median(magnitude) + np.finfo(float).tiny)
    return _correlate(recording, limited, weights.rows, fit.model.lags)


def _correlate(recording: SignalPair, target: Array, rows: range, lags: range) -> DelayEstimate:
    """Find the lag of ``target``, which covers ``rows``, within half its length of ``lags``."""
    radius = min(MAX_SEARCH_LAG, len(rows) // 2)
    earliest, latest = lags[0] - radius, lags[-1] + radius
    start = max(rows.start - latest, recording.x_rows.start)
    stop = min(rows.stop - earliest, recording.x_rows.stop)
    if start >= stop:
        return DelayEstimate(lag=lags.start, confidence=0.0)
    x = ComputedSource(
        lambda first, last: recording.read_x(start + first, start + last),
        (recording.channel_count, stop - start),
        recording.dtype,
    )
    lead = rows.start - start
    path = estimate_delay(x, target, earliest=earliest - lead, latest=latest - lead)
    return replace(path, lag=path.lag + lead)
