"""`estimate_system`: condition, align, choose the window, fit and validate."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tapwise import limits
from tapwise.dsp.delay import STRICT_PEAK_TO_RMS_THRESHOLD
from tapwise.dsp.source import ProgressCallback, SignalSource, count_channels
from tapwise.errors import DataError, ParameterError
from tapwise.estimation import window
from tapwise.estimation.alignment import find_period, refine_alignment, search_alignment
from tapwise.estimation.changes import detect_change, locate_change
from tapwise.estimation.conditioning import ConditionedSignal, SignalPair
from tapwise.estimation.equations import MAX_DENSE_SIZE
from tapwise.estimation.fitting import (
    Fit,
    build_problem,
    fit_prior,
    fit_until_converged,
    remove_trend,
    reweight,
    select_prior,
    update_baseline,
    widen_prior,
)
from tapwise.estimation.long_recording import fit_all_rows
from tapwise.estimation.model import Model
from tapwise.estimation.priors import DECISIVE_EVIDENCE, Prior
from tapwise.estimation.result import SystemEstimate
from tapwise.estimation.validation import estimate_uncertainty, measure_explained, select_weighting
from tapwise.estimation.weights import WeightingMode, estimate_weights
from tapwise.estimation.window import LagRequest
from tapwise.validation import require_integer

MIN_SAMPLE_COUNT = 4
MAX_CHANGE_COUNT = 4  # so many changes are a time-varying system
_EXPECTED_PASSES = 12  # over an excerpt; only the progress depends on it


@dataclass(frozen=True)
class _SearchResult:
    fit: Fit
    excluded_lag: int | None  # of a path that the window could not reach


def estimate_system(
    x: SignalSource,
    d: SignalSource,
    *,
    taps: int | None = None,
    delay: int | None = None,
    detect_changes: bool = True,
    progress: ProgressCallback | None = None,
) -> SystemEstimate:
    """Estimate the linear system from ``x``, with any number of channels, to a one-channel ``d``.

    ``taps`` and ``delay`` fix the length and the first lag of the response. With
    ``detect_changes``, only the rows after the last change of the system are fitted.
    """
    request = validate_request(x, d, taps, delay)
    recording = condition_recording(x, d, request, progress)
    recording = recording.assume_period(find_period(recording))
    rows, is_time_varying = recording.rows, False
    search = _search_response(recording, rows, request)
    for count in range(1, MAX_CHANGE_COUNT * detect_changes + 1):
        is_whitened = search.fit.problem.weights.mode is WeightingMode.WHITENED
        change = None if is_whitened else detect_change(search.fit, rows)
        if change is None:
            break
        earlier_rows, rows = rows, range(change.index, rows.stop)
        previous_alignment = search.fit.problem.recording.alignment
        search = _search_response(recording, rows, request)
        if is_time_varying := not change.is_sudden or count == MAX_CHANGE_COUNT:
            break
        if (
            search.fit.problem.recording.alignment == previous_alignment
            and rows == search.fit.problem.rows
        ):
            latest = search.fit.model
            index = locate_change(
                search.fit.problem.recording, change.earlier_model, latest, earlier_rows
            )
            if abs(index - rows.start) < len(rows) // 8:  # the new model locates it better
                rows = range(index, rows.stop)
                fit = reweight(search.fit.problem.recording, latest, rows, WeightingMode.ROBUST)
                search = replace(search, fit=fit)

    max_width = request.compute_max_width(search.fit)
    fit = _select_model(search.fit, max_width)
    is_related = fit.is_related
    extent = window.trim_window(fit) if is_related else range(0)
    lags = window.choose_lags(fit.model, extent or range(1), request)
    trimmed_taps = fit.model.taps * ~np.isin(fit.model.lags, extent) * is_related
    fit = _fit_lags(fit, lags, extent)
    explained, weights = measure_explained(fit), fit.problem.weights
    inlier_residual = fit.model.compute_residual(fit.problem.recording, weights.rows)[
        weights.values > 0
    ]
    noise_dof = max(len(inlier_residual) - fit.model.dof - fit.model.nuisance_count, 1)
    fitted_rows = weights.rows if fit.problem.rows == rows else rows
    if fit.problem.rows != rows and is_related:
        fit = fit_all_rows(fit, rows)
    return SystemEstimate(
        recording=fit.problem.recording,
        model=fit.model,
        uncertainty=estimate_uncertainty(fit, trimmed_taps),
        weights=weights,
        rows=fitted_rows,
        extent=extent,
        excluded_lag=search.excluded_lag,
        changed_at=rows.start or None,
        is_time_varying=is_time_varying,
        is_related=is_related,
        explained=explained,
        noise_variance=float(np.linalg.norm(inlier_residual) ** 2 / noise_dof),
    )


def validate_request(
    x: SignalSource, d: SignalSource, taps: int | None, delay: int | None
) -> LagRequest:
    """Check the sizes of the signals and the requested lags against each other and the limits."""
    x_length, d_length, channels = x.shape[-1], d.shape[-1], count_channels(x)
    if (count := min(x_length, d_length)) < MIN_SAMPLE_COUNT:
        raise DataError(f"{count} samples are too few to identify a system; record more")
    require_integer(1, limits.MAX_FIT_INPUTS, **{"the number of inputs": channels})
    if taps is not None:
        require_integer(1, limits.MAX_FIT_TAPS // channels, taps=taps)
        if taps > max(2 * d_length, 1024):
            raise ParameterError(f"{d_length} samples cannot determine {taps} taps; ask for fewer")
    if delay is not None:
        require_integer(1 - x_length, d_length - 1, delay=delay)
    return LagRequest(None if taps is None else int(taps), None if delay is None else int(delay))


def condition_recording(
    x: SignalSource, d: SignalSource, request: LagRequest, progress: ProgressCallback | None
) -> SignalPair:
    """Scan both signals, and decide by evidence whether their extreme samples are sentinels.

    A click in x, or its response in d, is as isolated as a sentinel. If x predicts d without its
    extremes, they are masked unless they give the same response. If not, the reading with the
    greatest evidence is chosen.
    """
    signals = ConditionedSignal.scan("x", x), ConditionedSignal.scan("d", d)
    gaps = np.unique([int(gap) for source in (x, d) for gap in getattr(source, "gaps", ())])
    length, processed_count = d.shape[-1], 0
    expected_count = length + _EXPECTED_PASSES * min(length, 1 << 19)

    def count_rows(count: int) -> None:
        nonlocal processed_count
        processed_count += count
        if progress is not None:
            progress(float(np.tanh(processed_count / expected_count)))

    variants = [dict.fromkeys([signal, signal.unmask()]) for signal in signals]
    for options in variants:
        if all(signal.statistics.is_constant for signal in options):
            name = next(iter(options)).name
            raise DataError(
                f"{name} never changes, so it shows nothing of the system;"
                " check that the right signal was chosen"
            )
    recordings = [
        SignalPair(x_variant, d_variant, gaps.astype(int), count_rows)
        for x_variant, d_variant in product(*variants)
        if not (x_variant.statistics.is_constant or d_variant.statistics.is_constant)
    ]
    if len(recordings) == 1:
        return recordings[0]
    fits, paths = [], []
    for recording in recordings:
        rows = recording.select_excerpt(recording.rows)
        paths.append(window.find_strongest_path(recording, rows))
        fits.append(window.fit_initial_window(recording, rows, request, paths[-1].lag))
    masked, unmasked = fits[0], fits[-1]
    if recordings[0].x.sentinel_count and masked.is_related and paths[0].found:
        return recordings[-1 if _is_consistent(masked, unmasked) else 0]
    return max(fits, key=lambda fit: fit.evidence * fit.is_related).problem.recording


def _is_consistent(fit: Fit, other: Fit) -> bool:
    """Whether the taps of ``other``, after rescaling, lie within the error of ``fit``."""
    gain = other.problem.recording.gain / fit.problem.recording.gain
    difference = gain * other.model.move_window(fit.model.lags).taps - fit.model.taps
    distance = np.vdot(difference, fit.problem.equations.multiply(difference)).real / fit.noise
    return bool(distance < 2 * (fit.model.dof + DECISIVE_EVIDENCE))


def _search_response(recording: SignalPair, all_rows: range, request: LagRequest) -> _SearchResult:
    """Find the alignment and the window on an excerpt of ``all_rows``, with robust weights."""
    rows = recording.select_excerpt(all_rows, request.delay or 0)
    period = recording.period
    path = window.find_strongest_path(recording, rows, request.delay or 0)
    lag = path.lag % period if period and request.delay is None else path.lag
    fit = window.fit_initial_window(recording, rows, request, lag)
    if not fit.is_exact and (proposal := search_alignment(recording, rows, lag)):
        alignment, lag = proposal
        candidate = window.fit_initial_window(recording.realign(alignment), rows, request, lag)
        if _is_alignment_better(fit, candidate):
            fit, path = candidate, replace(path, confidence=np.inf)
    if path.confidence < STRICT_PEAK_TO_RMS_THRESHOLD and not period:
        path = window.find_distant_delay(recording, all_rows)
        if path.confidence > STRICT_PEAK_TO_RMS_THRESHOLD and path.lag not in fit.model.lags:
            far_rows = recording.select_excerpt(all_rows, path.lag)
            candidate = window.fit_initial_window(recording, far_rows, request, path.lag)
            fit = max(fit, candidate, key=lambda each: each.evidence)

    max_width = request.compute_max_width(fit)
    if _is_spurious(fit):
        empty = Model.create_empty(recording, fit.model.lags)
        fit = reweight(recording, empty, rows, WeightingMode.WHITENED, max_updates=0)
        return _SearchResult(fit_until_converged(fit, WeightingMode.WHITENED), None)
    initial, fit = fit, window.grow_window(fit, WeightingMode.UNIFORM, max_width)
    fit = window.grow_window(fit, WeightingMode.ROBUST, max_width)
    aligned = refine_alignment(fit, all_rows)
    is_quieter = aligned.noise < fit.noise / 2  # so more of the tail can be determined
    fit = window.grow_window(aligned, WeightingMode.ROBUST, max_width) if is_quieter else aligned
    fit, excluded_lag = window.add_distant_paths(fit, WeightingMode.ROBUST, max_width)
    return _SearchResult(_select_trend(fit, initial, max_width), excluded_lag)


def _select_model(fit: Fit, max_width: int) -> Fit:
    """Whiten the noise; choose the weighting on held-out rows, and the prior on evidence."""
    recording, rows = fit.problem.recording, fit.problem.rows
    weights = estimate_weights(recording, fit.model, rows, WeightingMode.WHITENED)[0]
    if len(weights.whitener) > 1:
        fit = window.grow_window(fit, WeightingMode.WHITENED, max_width)
    if fit.is_related:
        fit = select_weighting(fit)
    return _select_prior_and_window(fit, max_width)


def _select_prior_and_window(fit: Fit, max_width: int) -> Fit:
    """Select the prior. A correlated one determines more of the tail, so it gets more lags."""
    fit = select_prior(fit)
    problem, lags = fit.problem, fit.model.lags
    width = min(2 * len(lags), max_width, MAX_DENSE_SIZE // problem.recording.channel_count)
    is_cut = len(fit.model.prior.denominator) > 1 and fit.model.support.stop == lags.stop
    if not is_cut or width <= len(lags) or len(problem.recording.gaps):
        return fit
    model = fit.model.move_window(range(lags.start, lags.start + width))
    problem = build_problem(problem.recording, model, problem.rows, problem.weights)
    return min(fit, update_baseline(fit_prior(problem, model)), key=lambda each: each.cost)


def _select_trend(fit: Fit, initial: Fit, max_width: int) -> Fit:
    """Drop the trend unless it reduces the residual decisively, with the BIC penalty.

    After a step in x, a slow response can pass for a trend. It is then the likelier cause, so the
    window grows again from ``initial`` without the trend, and its complexity is not counted.
    """
    margin = np.log(len(fit.problem.rows)) + DECISIVE_EVIDENCE
    flat = remove_trend(fit, fit.model)
    if flat.cost < fit.cost + margin:
        return flat
    is_realigned = fit.problem.recording is not initial.problem.recording
    is_step = fit.problem.weights.is_single_shot and fit.problem.recording.has_net_step
    if is_realigned or not (fit.is_related and is_step):
        return fit
    flat = remove_trend(initial, initial.model)
    for mode in WeightingMode.UNIFORM, WeightingMode.ROBUST:
        flat = window.grow_window(flat, mode, max_width)
    energy = remove_trend(fit, flat.model).posterior.residual_energy
    max_energy = fit.posterior.residual_energy + (margin + fit.model.dof) * fit.noise
    return flat if energy < max_energy else fit


def _is_spurious(fit: Fit) -> bool:
    """Whether the relation vanishes once d is whitened (Box and Jenkins's prewhitening).

    A long window would fit two unrelated random walks to each other. The test does not apply to a
    single-shot x, whose unfitted response looks like coloured noise.
    """
    recording, rows, mode = fit.problem.recording, fit.problem.rows, WeightingMode.WHITENED
    if not fit.is_related or fit.problem.weights.is_single_shot:
        return False
    matrix, channels = fit.problem.equations.matrix, recording.channel_count
    autocorrelation = matrix[0, ::channels].real / matrix[0, 0].real
    has_rebound = np.any(autocorrelation[np.minimum.accumulate(autocorrelation) < 0] > 1 / 4)
    model = fit.model
    if not (recording.period or has_rebound):  # the whitener of d would remove a related tone
        empty = replace(Model.create_empty(recording, model.lags), extensions=model.extensions)
        model = reweight(recording, empty, rows, WeightingMode.UNIFORM, max_updates=0).model
    weights, model = estimate_weights(recording, model, rows, mode)
    if len(weights.whitener) == 1:
        return False
    problem = build_problem(recording, model, rows, weights)
    return not fit_prior(problem, widen_prior(problem, model), max_updates=2).is_related


def _is_alignment_better(fit: Fit, aligned: Fit) -> bool:
    """Whether ``aligned`` has decisively more evidence, and is not worse in either half.

    A sudden change of the system can pass for a drift, which the other half then contradicts.
    """
    rows = fit.problem.rows
    if aligned.cost + 4 * np.log(len(rows)) + DECISIVE_EVIDENCE > fit.cost:  # two searches
        return False
    for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
        cost, aligned_cost = (
            window.fit_window(each.problem.recording, half, aligned.model.lags).cost
            for each in (fit, aligned)
        )
        if aligned_cost > cost + DECISIVE_EVIDENCE:
            return False
    return True


def _fit_lags(fit: Fit, lags: range, extent: range) -> Fit:
    """Refit on ``lags``, given the ``extent`` of the response of ``fit``."""
    recording, rows, weights = fit.problem.recording, fit.problem.rows, fit.problem.weights
    model = fit.model.move_window(extent or range(1)).move_window(lags)
    is_truncated = extent.start < lags.start or extent.stop > lags.stop
    is_too_long = model.taps.size > MAX_DENSE_SIZE and len(model.prior.denominator) > 1
    if not extent:
        model = Model.create_empty(recording, lags)
        model = replace(model, has_trend=fit.model.has_trend)
    elif is_truncated or is_too_long:
        model = replace(model, prior=Prior(variances=np.abs(model.taps) ** 2))
        fit = reweight(recording, model, rows, WeightingMode.UNIFORM)
        return fit_until_converged(fit, WeightingMode.ROBUST)
    elif len(recording.gaps) and weights.mode is not WeightingMode.UNIFORM:  # the lags decide those
        weights, model = estimate_weights(recording, model, rows, weights.mode)
    problem = build_problem(recording, model, rows, weights)
    return update_baseline(fit_prior(problem, model, max_updates=0))
