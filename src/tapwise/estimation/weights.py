"""Sample weights from a model's residual: invalid edges, outliers, bursts and noise colour."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tapwise.dsp.convolution import ConvolutionOperator, compute_moving_sum
from tapwise.dsp.linear_prediction import apply_fir, compute_autocorrelation, fit_autoregression
from tapwise.dsp.spectra import estimate_psd
from tapwise.estimation.conditioning import Extension, SignalPair
from tapwise.estimation.equations import ROUNDING
from tapwise.estimation.model import Model
from tapwise.estimation.priors import DECISIVE_EVIDENCE, STRONG_EVIDENCE
from tapwise.ops import Array

SEGMENT_SIZE = 256  # samples that share one noise variance, which is then known to 15%
BURST_VARIANCE_RATIO = 2.5  # a segment loses weight beyond this multiple of the typical variance
WHITENER_ORDERS = (1, 2, 4, 8, 16)
WHITENER_FLOOR = 1e-3  # added to the noise spectrum, so that no band gets unlimited weight
MIN_WHITENING_GAIN = 0.03  # per order, in log power
MIN_EVENT_COUNT = 5
STUDENT_DOF = 4  # of the likelihood that tests the edges, so that an impulse cannot decide

# Of |noise|² / variance for Gaussian noise, by dtype kind: the median, and the 99.95% quantile.
_MEDIAN_POWER = frozendict(f=0.4549, c=0.6931)
_OUTLIER_POWER = frozendict(f=12.25, c=7.67)


class WeightingMode(Enum):
    """Each mode follows the previous one, or it would treat the unfitted response as noise."""

    UNIFORM = auto()
    ROBUST = auto()  # invalid edges, outliers and bursts lose weight
    WHITENED = auto()  # and so do the bands in which the noise is strong


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleWeights:
    """The arrays have one element for each of ``rows``."""

    mode: WeightingMode
    rows: range
    values: NDArray[np.float64]  # from 0 to 1
    is_outlier: NDArray[np.bool_]
    leverage: NDArray[np.float64]
    event_count: float  # the effective number of segments in which x varies
    typical_variance: float  # of the residual, where the leverage is
    whitener: Array = field(default_factory=lambda: np.ones(1))
    # The factor by which noise that coincides with x, in time or frequency, raises the variance of
    # the taps above that of white, stationary noise (a scalar sandwich estimator).
    inflation: float = 1.0

    @property
    def is_single_shot(self) -> bool:
        """Whether x acts in so few events, such as a step or an impact, that each one matters."""
        return self.event_count < MIN_EVENT_COUNT

    def compute_whitened_values(self) -> NDArray[np.float64]:
        """Return the weights of the whitened rows; the whitener spreads each excluded sample."""
        size = len(self.whitener)
        if size == 1:
            return self.values
        return self.values[size - 1 :] * (compute_moving_sum(self.values == 0, size) == 0)


def estimate_weights(
    recording: SignalPair, model: Model, rows: range, mode: WeightingMode, *, inflate: bool = True
) -> tuple[SampleWeights, Model]:
    """Weight ``rows`` by the residual of ``model``; also return it with updated extensions."""
    recording.count_rows(len(rows))
    desired, prediction = recording.read_d(rows), model.predict(recording, rows)
    residual = desired - prediction - model.compute_baseline(rows)
    inputs = model.read_inputs(recording, rows)
    leverage = estimate_leverage(inputs, model)
    floor = ROUNDING * max(np.var(desired) * len(rows), ROUNDING)
    variances, typical = measure_variances(residual, leverage, floor)
    is_sentinel = recording.d.find_sentinels(rows)
    spans_gap = find_gap_rows(recording, model.lags, rows)
    is_valid = ~is_sentinel & ~spans_gap
    event_count = _count_events(inputs)
    whitener = (
        _fit_whitener_before_event(inputs, residual, model.lags, floor) if event_count < 2 else None
    )

    if mode is WeightingMode.UNIFORM:
        weights = SampleWeights(
            mode=mode,
            rows=rows,
            values=is_valid.astype(float),
            is_outlier=is_sentinel,
            leverage=leverage,
            event_count=event_count,
            whitener=np.ones(1) if whitener is None else whitener,
            typical_variance=typical,
        )
        return add_inflation(weights, model, inputs, residual) if inflate else weights, model

    quantization = _estimate_quantization_variance(desired)
    is_muted = _find_constant_runs(desired)
    is_muted &= _expand(_split(prediction).var(axis=1) > floor + 12 * quantization, len(rows))
    if is_muted.any() and not is_muted.all():
        is_valid &= ~is_muted
        typical = measure_variances(residual[~is_muted], leverage[~is_muted], floor)[1]
    variances = np.maximum(variances, typical)
    model, valid_rows = _test_edges(recording, model, rows, residual, np.var(prediction), variances)
    # Most residuals of a coarsely quantised d can be zero, which does not make the rest outliers.
    variances, typical = np.maximum(variances, quantization), max(typical, quantization)
    is_outlier = find_outliers(residual, variances, leverage)
    is_outlier |= recording.d.find_clipped(rows) & (
        np.abs(residual) ** 2 > floor + 12 * quantization
    )
    if event_count < 2:  # no other rows can stand in for those of a lone event
        is_outlier &= leverage < 1 / 4
    is_outlier |= is_sentinel
    is_outlier &= ~spans_gap  # `select_weighting` may restore outliers, but never these rows
    values = np.minimum(1, BURST_VARIANCE_RATIO * typical / variances) * (is_valid & ~is_outlier)

    if event_count < MIN_EVENT_COUNT:  # a single shot starts at rest
        valid_rows = range(rows.start, valid_rows.stop)
    kept = slice(valid_rows.start - rows.start, valid_rows.stop - rows.start)
    if leverage[kept].sum() < leverage.sum() / 3:  # the model is at fault there, not the edge
        valid_rows, kept = rows, slice(0, len(rows))
    weights = SampleWeights(
        mode=mode,
        rows=valid_rows,
        values=values[kept],
        is_outlier=is_outlier[kept],
        leverage=leverage[kept],
        event_count=event_count,
        typical_variance=typical,
    )
    if whitener is not None:
        weights = replace(weights, whitener=whitener)
    elif mode is WeightingMode.WHITENED and typical > floor:
        weights = replace(weights, whitener=_fit_whitener(residual[kept], weights))
        weights = _exclude_whitened_tail(
            weights, residual[kept], recording.x_rows.stop + model.support.start
        )
    inputs = inputs[:, kept.start : kept.stop + len(model.lags) - 1]
    return add_inflation(weights, model, inputs, residual[kept]) if inflate else weights, model


def measure_variances(
    residual: Array, leverage: NDArray[np.float64], floor: float
) -> tuple[NDArray[np.float64], float]:
    """Return a robust local variance for each sample, and the typical one, at least ``floor``.

    The typical variance is the median weighted by ``leverage``. That of the pauses in x would make
    every imperfectly modelled peak an outlier.
    """
    power = _split(np.abs(residual) ** 2)
    middle = power.shape[1] // 2
    variances = np.partition(power, middle, axis=1)[:, middle] / _MEDIAN_POWER[residual.dtype.kind]
    segment_leverage = _split(leverage).sum(axis=1) + ROUNDING
    weighted_median = np.quantile(variances, 0.5, weights=segment_leverage, method="inverted_cdf")
    # Where the leverage is near 1, the fit has absorbed the noise.
    typical = max(weighted_median, np.quantile(variances, 0.25), floor)
    return _expand(variances, len(residual)), float(typical)


def find_outliers(
    residual: Array, variances: NDArray[np.float64], leverage: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Mark the residuals that are improbable given their time and their leverage.

    Model errors show most at rows of high leverage, such as an edge or an impact. So a row is also
    compared with the rows in the same octave of leverage, and allowed the predictive variance.
    """
    power, kind = np.abs(residual) ** 2, residual.dtype.kind
    variances = variances.copy()
    influential = np.flatnonzero(leverage > 2 * leverage.mean())
    octaves = np.frexp(leverage[influential])[1]
    for octave in np.unique(octaves):
        members = influential[octaves == octave]
        group_variance = np.median(power[members]) / _MEDIAN_POWER[kind]
        variances[members] = np.maximum(variances[members], group_variance)
    return power * (1 - np.minimum(leverage, 1)) > _OUTLIER_POWER[kind] * variances


def _split(signal: Array) -> Array:
    """Cut ``signal`` into segments. The last one overlaps the one before, to have full size."""
    size = min(SEGMENT_SIZE, len(signal))
    starts = np.minimum(np.arange(0, len(signal), SEGMENT_SIZE), len(signal) - size)
    return sliding_window_view(signal, size)[starts]


def _expand(segment_values: Array, length: int) -> Array:
    return np.repeat(segment_values, SEGMENT_SIZE)[:length]


def estimate_leverage(inputs: Array, model: Model) -> NDArray[np.float64]:
    """Approximate the hat matrix's diagonal by the power of whitened x at the determined taps."""
    power = np.zeros(inputs.shape)
    for row, samples in zip(power, inputs, strict=True):
        autocorrelation = compute_autocorrelation(samples, 2)
        autocorrelation[0] *= 1 + WHITENER_FLOOR
        whitener = fit_autoregression(autocorrelation, (2,), 0.0)
        row[len(whitener) - 1 :] = np.abs(np.convolve(samples, whitener, "valid")) ** 2
        row /= row.sum() or 1
    tap_dof = model.tap_dof if model.dof else np.ones(model.taps.shape)
    leverage = np.maximum(ConvolutionOperator(power, len(model.lags)).convolve(tap_dof), 0)
    return leverage * (max(model.dof, 1) / (leverage.sum() or 1))


def _estimate_quantization_variance(signal: Array) -> float:
    """Return ``step² / 12`` for the smallest step between the values of a sample of ``signal``."""
    steps = np.diff(np.unique(signal[:: len(signal) // (16 * SEGMENT_SIZE) + 1].real))
    return float(steps.min() ** 2 / 12) if len(steps) else 0.0


def _find_constant_runs(signal: Array) -> NDArray[np.bool_]:
    """Mark the runs of equal samples that last a quarter of a segment or more."""
    lengths = np.diff(np.flatnonzero(np.diff(signal)) + 1, prepend=0, append=len(signal))
    return np.repeat(lengths >= SEGMENT_SIZE // 4, lengths)


def _count_events(inputs: Array) -> float:
    """Compute the participation ratio of the differences of x over 32 equal segments."""
    power = (np.abs(np.diff(inputs)) ** 2).sum(axis=0)
    starts = np.unique(np.arange(32) * len(power) // 32)
    energy = np.add.reduceat(power, starts)
    return float(energy.sum() ** 2 / (energy @ energy)) if energy.any() else 0.0


def find_gap_rows(recording: SignalPair, lags: range, rows: range) -> NDArray[np.bool_]:
    """Mark the rows whose regressor, or its distance to the row itself, spans a gap."""
    is_spanning = np.zeros(len(rows), bool)
    for gap in recording.gaps - rows.start:
        is_spanning[max(gap + min(lags[0], 0), 0) : max(gap + max(lags[-1], 0), 0)] = True
    return is_spanning


def _test_edges(
    recording: SignalPair,
    model: Model,
    rows: range,
    residual: Array,
    output_power: float,
    variances: NDArray[np.float64],
) -> tuple[Model, range]:
    """Choose, at each end, the extension of x under which ``residual`` is most likely.

    The alternative to all of them is an unknown x, which adds noise in proportion to the energy of
    the taps that reach it, and makes those rows invalid. ``residual`` is updated in place.
    """
    energy = (np.abs(model.taps) ** 2).sum(axis=0)
    support, x_rows, valid = model.support, recording.x_rows, [rows.start, rows.stop]
    if not support:
        return model, rows
    head = range(rows.start, min(x_rows.start + support[-1], rows.stop))
    tail = range(max(x_rows.stop + support[0], rows.start), rows.stop)
    for end, edge in enumerate((head, tail)):
        if not edge:
            continue
        # The noise is that of the nearest segment that the edge leaves alone.
        nearest = edge.start - SEGMENT_SIZE if end else edge.stop + SEGMENT_SIZE
        noise = variances[nearest - rows.start] if nearest in rows else variances.min()
        indices = np.arange(edge.start, edge.stop)
        # The index of the innermost tap that reaches outside, counted from the outermost.
        reach = (
            indices - x_rows.stop - model.lags[0]
            if end
            else x_rows.start + model.lags[-1] - 1 - indices
        )
        missing_energy = np.cumsum(energy if end else energy[::-1]).take(reach, mode="clip")
        missing_power = missing_energy * output_power / energy.sum()
        before, after = model.extensions
        candidates = [
            replace(model, extensions=(before, each) if end else (each, after))
            for each in Extension
        ]
        errors = residual[edge.start - rows.start : edge.stop - rows.start]
        alternatives = [candidate.compute_residual(recording, edge) for candidate in candidates]
        costs = [_compute_student_cost(each, noise) for each in alternatives]
        best = int(np.argmin(costs))
        if costs[best] + STRONG_EVIDENCE < _compute_student_cost(errors, noise):
            model, errors[:] = candidates[best], alternatives[best]
        scales = np.logspace(0, -6, 7)
        unknown_costs = [_compute_student_cost(errors, noise + s * missing_power) for s in scales]
        if min(unknown_costs) + DECISIVE_EVIDENCE < costs[best]:
            # The fit has absorbed part of the error, so the next scale up decides the rows.
            scale = scales[max(int(np.argmin(unknown_costs)) - 1, 0)]
            count = int(np.count_nonzero(scale * missing_power > noise))
            valid[end] += -count if end else count
    valid_rows = range(*valid)
    return model, valid_rows if len(valid_rows) > model.dof + 2 else rows


def _compute_student_cost(errors: Array, variances: Any) -> float:
    """Compute -2 log likelihood of ``errors`` under Student's t distribution, up to a constant."""
    parts = 2 if np.iscomplexobj(errors) else 1
    ratios = parts * np.abs(errors) ** 2 / (STUDENT_DOF * variances)
    return float(np.sum(parts * np.log(variances) + (STUDENT_DOF + parts) * np.log1p(ratios)))


def _exclude_whitened_tail(weights: SampleWeights, residual: Array, x_stop: int) -> SampleWeights:
    """Exclude the rows from ``x_stop`` on, where x is missing, if whitening shows them to be wrong.

    Strong coloured noise, such as a tone, hides their error from the edge test.
    """
    count = weights.rows.stop - x_stop
    power = np.abs(apply_fir(weights.whitener, residual[None], "valid")[0]) ** 2
    if not 0 < count < len(power) // 2:
        return weights
    if power[-count:].mean() < _OUTLIER_POWER[residual.dtype.kind] * power[:-count].mean():
        return weights
    return replace(weights, values=weights.values * (np.arange(len(residual))[::-1] >= count))


def _smooth(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average over a segment, and taper to zero at both ends."""
    size = max(min(SEGMENT_SIZE, len(values) // 8), 1)
    inner = values[size // 2 :][: len(values) - size + 1]
    return compute_moving_sum(np.pad(inner, size - 1), size)[: len(values)]


def _fit_whitener(residual: Array, weights: SampleWeights) -> Array:
    """Fit a prediction-error filter to the noise, with its order chosen by twice the BIC penalty.

    Each order also costs the rows over which it spreads the outliers.
    """
    amplitude = _expand(np.sqrt(_split(weights.leverage).sum(axis=1)), len(residual))
    # Steps in the weighting, or at the ends, would leak a strong baseline into every band.
    amplitude = _smooth(amplitude * np.where(weights.is_outlier, 1, weights.values))
    weighted = amplitude * residual * (weights.values > 0)
    autocorrelation = compute_autocorrelation(weighted, WHITENER_ORDERS[-1])
    autocorrelation[0] *= 1 + WHITENER_FLOOR**2
    count = len(residual)
    cost = max(2 * np.log(count) / count, MIN_WHITENING_GAIN) + weights.is_outlier.mean()
    return fit_autoregression(autocorrelation, WHITENER_ORDERS, cost)


def _fit_whitener_before_event(
    inputs: Array, residual: Array, lags: range, floor: float
) -> Array | None:
    """Fit a whitener to the rows before the only event in x, if there are enough of them.

    After the event, coloured noise cannot be told from a long response. Before it, d is all noise.
    """
    power = (np.abs(np.diff(inputs)) ** 2).sum(axis=0)
    onset = int(np.argmax(power > power.max() / 100)) + 1 - lags[-1]
    noise = residual[: max(onset, 0)]
    if len(noise) < SEGMENT_SIZE // 4 or np.var(noise) <= floor:
        return None
    autocorrelation = compute_autocorrelation(noise - noise.mean(), WHITENER_ORDERS[-1])
    autocorrelation[0] *= 1 + WHITENER_FLOOR
    return fit_autoregression(autocorrelation, WHITENER_ORDERS, 2 * np.log(len(noise)) / len(noise))


def add_inflation(
    weights: SampleWeights, model: Model, inputs: Array, residual: Array
) -> SampleWeights:
    """Set ``inflation`` to the noise power where x is, in time and in frequency, over its mean."""
    values = weights.compute_whitened_values()
    noise = apply_fir(weights.whitener, residual[None], "valid")[0] * np.sqrt(values)
    # Without a model the residual is d, and after a single shot it may be the unfitted response.
    is_unfitted = weights.mode is WeightingMode.UNIFORM and weights.is_single_shot
    if is_unfitted or not model.dof or not noise.any():
        return weights
    power, leverage = np.abs(noise) ** 2, weights.leverage[-len(values) :] * values + ROUNDING
    mean_power = power.sum() / np.count_nonzero(values)
    inflation = max(float(np.average(power, weights=leverage) / mean_power), 1.0)
    # With this resolution, at least as many effective samples remain as a segment has.
    frame_size = 1 << int(np.log2(np.clip(2 * len(noise) / SEGMENT_SIZE, 1, SEGMENT_SIZE)))
    if frame_size > 2:
        inputs = apply_fir(weights.whitener, inputs, "valid")
        input_psd = estimate_psd(inputs - inputs.mean(axis=1, keepdims=True), frame_size)[1]
        noise_psd = estimate_psd(noise, frame_size)[1]
        input_psd /= input_psd.sum(axis=1, keepdims=True) + np.finfo(float).tiny
        channel_dof = model.tap_dof.sum(axis=1) / model.dof
        inflation *= max(float(channel_dof @ input_psd @ noise_psd / (noise_psd.mean() or 1)), 1.0)
    return replace(weights, inflation=float(inflation))
