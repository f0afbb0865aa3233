"""Choose the filters for a segment: a given one, a refitted one, a ramp, or several in sequence.

Every parameter also cancels a little of the signal of interest, so models compete on Akaike's
criterion, which estimates their cost on held-out samples.
"""

from dataclasses import dataclass, replace

import numpy as np

from tapwise.ops import Array, abs2
from tapwise.tasks.cancel.whittle import Segment, WhittleFit, compute_whittle_cost, fit_whittle

_AIC_PARAMETER_PENALTY = 2.0  # a needless parameter gains 1 in sample and loses 1 out of sample
_FILTER_PENALTY = 16.0  # a further 4 sigma for each filter, which matters when it has few taps
_MAX_PIECE_COUNT = 256  # bounds the work on a path that never stops changing
_MIN_BLOCKS_PER_PIECE = 2
_MIN_SPLIT_FRACTION = 1 / 8  # of the segment, which bounds the recursion depth
# Neighbouring blocks correlate while a note lasts, so the tests use this many groups of blocks.
# With fewer blocks they have no power, and only a trial split shows a change.
_GROUP_COUNT = 32
_MIN_LAG_ONE_COSINE = 0.25  # between neighbouring gradients, from which tracking starts to gain
_Z_SCORE = 3.0
_INITIAL_PADDING_DIVISOR = 32  # so many needless taps add 0.13 dB to the error
_TAIL_FRACTION = 0.01  # of a response's energy, on each side of its main taps
_MIN_LONG_TAP_COUNT = 512
_TINY = np.finfo(float).tiny


@dataclass(frozen=True, eq=False)
class PiecewiseFit:
    """The residual and the AIC penalty of a segment's filters, and the responses at its ends."""

    residual: Array
    penalty: float
    first_response: Array
    last_response: Array
    is_time_invariant: bool = True


@dataclass(frozen=True, eq=False)
class _Node:
    """The best unsplit fit of a segment, and the sample at which a split is worth a trial."""

    segment: Segment
    fit: PiecewiseFit
    split_index: int | None = None
    is_time_varying: bool = False  # if so, recursion continues past a split that gains nothing


def fit_piecewise(
    segment: Segment, priors: list[Array], *, is_pooling: bool = False
) -> tuple[PiecewiseFit, WhittleFit]:
    """Return the best model of ``segment``, and its time-invariant Whittle fit.

    ``priors`` are responses estimated elsewhere, which carry no penalty. With ``is_pooling``, the
    last is a Whittle fit of earlier segments, and is averaged with this one even without a
    significant gain.
    """
    min_block_count = max(
        _MIN_BLOCKS_PER_PIECE, len(segment.d) // segment.block_size // _MAX_PIECE_COUNT
    )
    candidates = [_evaluate_response(segment, response, 0.0) for response in priors]
    prior = _select_best(segment, *candidates)
    whittle = fit_whittle(segment, prior.last_response)
    node = _create_node(segment, whittle, [prior], min_block_count, tries_ramp=False)
    fit = _split_recursively(node, min_block_count)
    if fit.last_response is whittle.response or (is_pooling and fit is candidates[-1]):
        # James-Stein shrinkage: of the gain over the prior, one per parameter is noise.
        costs = [compute_whittle_cost(segment, each.residual) for each in (prior, whittle)]
        fraction = 1 - whittle.response.size / max(costs[0] - costs[1], whittle.response.size)
        response = prior.last_response + fraction * (whittle.response - prior.last_response)
        residual = prior.residual + fraction * (whittle.residual - prior.residual)
        if fit.is_time_invariant:
            fit = PiecewiseFit(residual, fit.penalty, response, response)
    return fit, whittle


def fit_main_taps(segment: Segment, response: Array) -> tuple[PiecewiseFit, WhittleFit] | None:
    """Let only the strongest taps of a long ``response`` vary over time, and keep its tail.

    Fewer taps can be tracked in shorter pieces. Returns None if they do not vary, or if the tail is
    strong enough, beside the residual, for its own variation to matter.
    """
    energy = np.cumsum(abs2(response).sum(axis=0))
    start, last = np.searchsorted(
        energy, energy[-1] * np.array([_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    )
    stop, tap_count = last + 1, response.shape[-1]
    if not energy[-1] or tap_count < max(2 * (stop - start), _MIN_LONG_TAP_COUNT):
        return None
    tail = response.copy()
    tail[:, start:stop] = 0
    d = segment.compute_residual(tail)
    main = Segment(segment.x[:, tap_count - stop : segment.x.shape[-1] - start], d)
    fit, whittle = fit_piecewise(main, [response[:, start:stop]])
    if fit.is_time_invariant or abs2(fit.residual).sum() < abs2(segment.d - d).sum() / 10:
        return None
    first, final = (
        tail + np.pad(taps, [(0, 0), (start, tap_count - stop)])
        for taps in (fit.first_response, fit.last_response)
    )
    return replace(fit, first_response=first, last_response=final), whittle


def select_padding(segment: Segment, response: Array, max_padding: int) -> tuple[int, int]:
    """How many taps to add before and after ``response``, up to ``max_padding`` on each side.

    ``segment`` has that many extra taps on each side. Where the Whittle fit is more precise than
    ``response``, it also resolves weaker taps. Each side grows in doubling steps while AIC falls.
    """

    def evaluate(taps: Array, before: int, after: int) -> tuple[PiecewiseFit, PiecewiseFit]:
        stop = segment.x.shape[-1] - (max_padding - before)
        window = Segment(segment.x[:, max_padding - after : stop], segment.d)
        fit = fit_whittle(window, taps)
        penalty = _compute_penalty(window, fit.response)
        refitted = PiecewiseFit(fit.residual, penalty, fit.response, fit.response)
        return _evaluate_response(window, taps, 0.0), refitted

    padding = np.zeros(2, int)
    given, best = evaluate(response, 0, 0)
    if _select_best(segment, given, best) is given:
        return 0, 0
    for side in np.eye(2, dtype=int)[::-1]:
        step = response.shape[-1] // _INITIAL_PADDING_DIVISOR + 1
        while (trial := padding + step * side).max() <= max_padding:
            candidate = evaluate(np.pad(best.last_response, [(0, 0), step * side]), *trial)[1]
            if _select_best(segment, best, candidate) is best:
                break
            best, padding, step = candidate, trial, 2 * step
    return int(padding[0]), int(padding[1])


def _evaluate_response(segment: Segment, response: Array, penalty: float) -> PiecewiseFit:
    return PiecewiseFit(segment.compute_residual(response), penalty, response, response)


def _create_child(segment: Segment, parent: PiecewiseFit, min_block_count: int) -> _Node:
    """Fit a segment that was split from ``parent``, whose own filter also competes."""
    whittle = fit_whittle(segment, (parent.first_response + parent.last_response) / 2)
    inherited = []
    if parent.is_time_invariant:
        penalty = parent.penalty * len(segment.d) / len(parent.residual) + _FILTER_PENALTY
        inherited.append(_evaluate_response(segment, parent.first_response, penalty))
    return _create_node(segment, whittle, inherited, min_block_count, tries_ramp=True)


def _create_node(
    segment: Segment,
    whittle: WhittleFit,
    alternatives: list[PiecewiseFit],
    min_block_count: int,
    *,
    tries_ramp: bool,
) -> _Node:
    """Choose among no filter, ``alternatives``, ``whittle`` and a ramp, and propose a split."""
    response, gradients = whittle.response, whittle.block_gradients
    candidates = [
        _evaluate_response(segment, np.zeros_like(response), 0.0),
        *alternatives,
        PiecewiseFit(whittle.residual, _compute_penalty(segment, response), response, response),
    ]
    margin = max(min_block_count, int(_MIN_SPLIT_FRACTION * len(gradients)))
    can_split = len(gradients) > 2 * margin
    is_time_varying = can_split and _detect_variation(gradients)
    if is_time_varying or tries_ramp:
        candidates.append(_fit_ramp(segment, response))
    best = _select_best(segment, *candidates)
    is_final = best.is_time_invariant and not is_time_varying and len(gradients) >= _GROUP_COUNT
    if is_final or not can_split:
        return _Node(segment, best)
    block = margin + int(_compute_split_scores(gradients)[margin - 1 : -margin].argmax())
    return _Node(segment, best, block * segment.block_size, is_time_varying)


def _split_recursively(node: _Node, min_block_count: int) -> PiecewiseFit:
    """Binary segmentation: keep splitting while the halves beat the whole."""
    segment, unsplit, index = node.segment, node.fit, node.split_index
    if index is None:
        return unsplit
    halves = segment.slice_rows(0, index), segment.slice_rows(index, len(segment.d))
    early, late = (_create_child(half, unsplit, min_block_count) for half in halves)
    joined = _concatenate_fits(segment, early.fit, late.fit)
    if _select_best(segment, unsplit, joined) is unsplit and not (
        node.is_time_varying and unsplit.is_time_invariant
    ):
        return unsplit
    refined = (_split_recursively(child, min_block_count) for child in (early, late))
    return _select_best(segment, unsplit, _concatenate_fits(segment, *refined))


def _fit_ramp(segment: Segment, response: Array) -> PiecewiseFit:
    """Fit a response that is linear in time, which is time-invariant in x and ``ramp * x``."""
    ramp = np.linspace(-1, 1, segment.x.shape[-1])
    augmented = Segment(np.vstack([segment.x, ramp * segment.x]), segment.d)
    fit = fit_whittle(augmented, np.vstack([response, np.zeros_like(response)]))
    center, slope = np.split(fit.response, 2)
    penalty = _compute_penalty(segment, fit.response) + _FILTER_PENALTY  # as for two filters
    return PiecewiseFit(fit.residual, penalty, center - slope, center + slope, False)


def _concatenate_fits(segment: Segment, early: PiecewiseFit, late: PiecewiseFit) -> PiecewiseFit:
    """Join two fits at the sample, within two blocks of their boundary, of least residual."""
    residual = np.concatenate([early.residual, late.residual])
    boundary, radius = len(early.residual), 2 * segment.block_size
    start, stop = max(boundary - radius, 0), min(boundary + radius, len(residual))
    extended_early = segment.slice_rows(boundary, stop).compute_residual(early.last_response)
    extended_late = segment.slice_rows(start, boundary).compute_residual(late.first_response)
    before = np.concatenate([residual[start:boundary], extended_early])
    after = np.concatenate([extended_late, residual[boundary:stop]])
    change_point = int(np.cumsum(np.r_[0, abs2(before) - abs2(after)]).argmin())
    residual[start:stop] = np.concatenate([before[:change_point], after[change_point:]])
    return replace(
        late,
        residual=residual,
        penalty=early.penalty + late.penalty,
        first_response=early.first_response,
        is_time_invariant=False,
    )


def _compute_penalty(segment: Segment, response: Array) -> float:
    """The corrected AIC penalty, which diverges as the tap count nears the sample count."""
    free_fraction = 1 - response.size / len(segment.d)
    if free_fraction <= 0:
        return np.inf
    return _AIC_PARAMETER_PENALTY * response.size / free_fraction + _FILTER_PENALTY


def _select_best(segment: Segment, *fits: PiecewiseFit) -> PiecewiseFit:
    if len(fits) == 1:
        return fits[0]
    return min(fits, key=lambda fit: compute_whittle_cost(segment, fit.residual) + fit.penalty)


def _detect_variation(gradients: Array) -> bool:
    """Score tests on per-block gradients: for a step in the path, and for an oscillation."""
    coarse, fine = (
        np.add.reduceat(gradients, np.arange(0, len(gradients), -(-len(gradients) // count)))
        for count in (_GROUP_COUNT, 4 * _GROUP_COUNT)
    )
    products = (coarse @ coarse.conj().T).real
    null_std = 2 * np.linalg.norm(np.triu(products, 1)) / (products.trace() + _TINY)  # random signs
    has_step = _compute_split_scores(coarse).max() > _AIC_PARAMETER_PENALTY + _Z_SCORE * null_std
    return has_step or _is_serially_correlated(coarse) or _is_serially_correlated(fine)


def _compute_split_scores(gradients: Array) -> Array:
    """For a split after each row but the last, the gain per parameter; about 1 by chance."""

    def compute_cusum_ratios(rows: Array) -> Array:
        return abs2(rows.cumsum(axis=0)).sum(axis=1) / (abs2(rows).sum(axis=1).cumsum() + _TINY)

    before, after = compute_cusum_ratios(gradients), compute_cusum_ratios(gradients[::-1])[::-1]
    return before[:-1] + after[1:] - before[-1]


def _is_serially_correlated(gradients: Array) -> bool:
    directions = gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + _TINY)
    cosines = (directions[1:] * directions[:-1].conj()).real.sum(axis=1)
    is_significant = cosines.sum() > _Z_SCORE * np.linalg.norm(cosines)
    return bool(cosines.mean() > _MIN_LAG_ONE_COSINE and is_significant)
