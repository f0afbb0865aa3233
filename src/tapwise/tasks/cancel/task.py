"""`cancel`: remove from d whatever the references explain."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tapwise import limits
from tapwise.algorithms.base import LINEAR, Algorithm, require_algorithm
from tapwise.dsp.source import (
    ComputedSource,
    ProgressCallback,
    SignalLike,
    SignalSource,
    Sink,
    as_source,
    count_channels,
    is_complex,
    iter_block_ranges,
    read_centered,
    scale_progress,
    select_channel,
)
from tapwise.dsp.statistics import SignalStatistics
from tapwise.errors import DataError, ParameterError
from tapwise.estimation import SystemEstimate, estimate_system
from tapwise.estimation.estimate import MAX_CHANGE_COUNT, MIN_SAMPLE_COUNT
from tapwise.ops import Array, abs2
from tapwise.tasks.cancel.paths import AdaptivePath, FittedPath, extend_lags
from tapwise.tasks.cancel.result import Cancellation, Subtractor
from tapwise.tasks.results import Finding, compute_power_ratio_db
from tapwise.validation import require_integer

_ESTIMATION_PROGRESS = 0.5  # the fraction of the progress that the estimator takes
_SECTION_BYTES = 1 << 24  # of samples; their spectra take several times as much
_WORK_ROW_COUNT = 3  # d and its residuals, beside the references
_MIN_SECTION_SAMPLES_PER_TAP = 32
_ALGORITHM_LAG_MARGIN = 4  # a nonlinear basis may reach lags that the linear estimate does not
_MIN_REPORTED_FRACTION = 0.01  # of the interference; the nearest taps compensate for less
_MIN_REPORTED_DB = 0.5
_MAX_TAPS_PER_SAMPLE = 0.2  # a fit then removes a fifth of the signal of interest


def cancel(
    x: SignalLike,
    d: SignalLike,
    *,
    taps: int | None = None,
    delay: int | None = None,
    algorithm: Algorithm | None = None,
    progress: ProgressCallback | None = None,
    sink: Sink | None = None,
) -> Cancellation:
    """Remove from ``d`` whatever the references ``x`` explain, and its offset.

    The default starts from the estimate of `identify`. Where that lowers the expected error, it
    refits on the times and frequencies at which the signal of interest is weak, or lets the filter
    vary over time. If x explains nothing, d is returned unchanged.

    Parameters
    ----------
    x
        One reference, or a row for each; real or complex. It may be shorter or longer than d.
    d
        The signal of interest plus the interference, or a row for each of several outputs.
    taps, delay
        The filter covers lags ``delay`` to ``delay + taps - 1`` of x. Each is estimated if omitted.
    algorithm
        An adaptive algorithm to run instead, such as ``tw.memory_polynomial(tw.rls())``. It is
        pretrained on the start of the recording, so that the output has no convergence transient.
    progress
        Called with the fraction done.
    sink
        Called with each block of the output, which ``cleaned`` then does not hold.
    """
    references, primary = as_source("x", x), as_source("d", d)
    _validate_settings(count_channels(references), taps, delay, algorithm)
    x_statistics = SignalStatistics.scan("x", references)
    d_statistics = SignalStatistics.scan("d", primary)
    output_count, length = count_channels(primary), primary.shape[-1]
    with threadpool_limits(1, "blas"):  # the matrices are small, so more threads only wait
        outputs = []
        for index in range(output_count):
            stage = _ESTIMATION_PROGRESS * np.array([index, index + 1]) / output_count
            is_constant = x_statistics.is_constant or not d_statistics.peak_deviation[index].any()
            output = _Output(select_channel(primary, index), d_statistics.mean[index].item())
            if not is_constant:
                output.fit(references, taps, delay, algorithm, scale_progress(progress, *stage))
            outputs.append(output)

        dtype = np.dtype(complex if is_complex(references, primary) else float)
        row_count = count_channels(references) + _WORK_ROW_COUNT + output_count // 2
        longest = max(len(output.lags) for output in outputs)
        size = max(
            _SECTION_BYTES // (row_count * dtype.itemsize), _MIN_SECTION_SAMPLES_PER_TAP * longest
        )
        size = -(-length // -(-length // size))  # equal sections
        means = np.array([[output.mean] for output in outputs])
        offsets = means * [[output.removes_offset] for output in outputs]
        subtractor = Subtractor(primary, dtype, sink, means, offsets)
        report_progress = scale_progress(progress, _ESTIMATION_PROGRESS, 1)
        for blocks in zip(*(output.iter_blocks(size) for output in outputs), strict=True):
            interference, masked_d = np.stack(blocks, axis=1)
            subtractor.subtract(interference, masked_d - means)
            report_progress(subtractor.meter.sample_count / length)

    findings = list(_describe_references(references, length, x_statistics.is_constant))
    for number, (output, reduction_db) in enumerate(
        zip(outputs, np.ravel(subtractor.meter.compute_reduction_db()).tolist(), strict=True), 1
    ):
        for finding in output.describe(reduction_db) if not x_statistics.is_constant else ():
            prefix = f"Output {number}: " * (output_count > 1)
            findings.append(Finding(finding.code, prefix + finding, **finding.values))
    fields = _collect_fields(outputs, references, has_output_axis=len(primary.shape) == 2)
    return subtractor.build_result(d, findings=tuple(findings), **fields)


@dataclass(eq=False)
class _Output:
    """One channel of d, and the model of its interference. Without a ``path`` it is unchanged."""

    d: SignalSource
    mean: Any
    lags: range = range(0)
    path: FittedPath | AdaptivePath | None = None
    estimate: SystemEstimate | None = None  # the latest in which x and d are related
    unconstrained: SystemEstimate | None = None  # the same, on every lag that has a response

    def fit(
        self,
        x: SignalSource,
        taps: int | None,
        delay: int | None,
        algorithm: Algorithm | None,
        progress: ProgressCallback,
    ) -> None:
        """Estimate the path from ``x``, and choose the lags."""
        _reject_copy(x, self.d)
        if min(x.shape[-1], self.d.shape[-1]) < MIN_SAMPLE_COUNT:
            return
        # Only an algorithm admits more references than the estimator, which then finds the lags.
        inputs = _slice_source(x, x.shape[-1], limits.MAX_FIT_INPUTS)
        latest = estimate_system(inputs, self.d, taps=taps, delay=delay, progress=progress)
        estimates = [latest, *(_estimate_earlier(inputs, self.d, latest) if taps is None else ())]
        related = [each for each in estimates if each.is_related]
        self.estimate = self.unconstrained = related[0] if related else None
        if {*latest.extent} - {*latest.lags} and (taps or delay is not None):
            self.unconstrained = estimate_system(inputs, self.d)
        margin = _ALGORITHM_LAG_MARGIN * (algorithm is not None and taps is None)
        is_extensible = algorithm is None and taps is None
        spans = [extend_lags(each) if is_extensible else each.lags for each in related]
        spans = spans or [latest.lags]
        start = min(span.start for span in spans) - margin if delay is None else delay
        self.lags = range(start, max(start + 1, *(span.stop + margin for span in spans)))
        if len(self.lags) * count_channels(inputs) > limits.MAX_CANCELLED_TAPS:
            self.lags = spans[0]
        self.mean = latest.recording.d.statistics.mean.item()  # without sentinels
        if algorithm is None:
            self.path = FittedPath(latest, self.lags) if related or latest.is_time_varying else None
            return
        is_aligned = algorithm.basis == LINEAR and (latest.drift_ppm or latest.frequency_offset)
        if inputs is x:
            x = latest.aligned_x if is_aligned else latest.recording.x.masked_source
        d = select_channel(latest.recording.d.masked_source, 0)
        self.path = AdaptivePath(
            algorithm, x, d, self.lags, self.mean, latest if is_aligned else None
        )

    @property
    def removes_offset(self) -> bool:
        return self.path is not None

    @property
    def peak_lag(self) -> int | None:
        estimate = self.unconstrained
        return estimate.lags[_compute_power_profile(estimate).argmax()] if estimate else None

    def iter_blocks(self, size: int) -> Iterator[Array]:
        """Yield the interference, stacked on d with its sentinels masked, ``size`` at a time."""
        if self.path is not None:
            yield from map(np.array, self.path.iter_blocks(size))
            return
        for start, stop in iter_block_ranges(0, self.d.shape[-1], size):
            d = read_centered("d", self.d, start, stop, 0)[0]
            yield np.array([np.zeros_like(d), d])

    def describe(self, reduction_db: float) -> Iterator[Finding]:
        """Report what limits the cancellation."""
        if self.unconstrained is not None:
            yield from _describe_lags(self.unconstrained, self.lags, reduction_db)
        elif reduction_db < _MIN_REPORTED_DB:
            yield Finding(
                "unrelated",
                "The reference explains nothing of d. Check that it is the right signal;"
                " if the relation is not linear, name an algorithm such as memory_polynomial.",
            )
        length = self.d.shape[-1]
        if self.path is not None and self.path.response.size > _MAX_TAPS_PER_SAMPLE * length:
            yield Finding(
                "few_samples",
                f"{length} samples are few for {self.path.response.size} taps, which may remove"
                " some of the signal of interest or fail to converge."
                " Use fewer taps or a longer recording.",
                tap_count=self.path.response.size,
            )
        if isinstance(self.path, FittedPath) and self.path.is_time_varying:
            yield Finding("time_varying", "The path changes over time, and the filter tracked it.")
        if reduction_db < -_MIN_REPORTED_DB:
            yield Finding(
                "amplified",
                f"The output is {-reduction_db:.1f} dB louder than d. The algorithm adds more noise"
                " than it removes: lower its step, or omit the algorithm.",
                gain_db=-reduction_db,
            )


def _validate_settings(
    reference_count: int, taps: int | None, delay: int | None, algorithm: Algorithm | None
) -> None:
    if taps is not None:
        require_integer(1, limits.MAX_TAPS, taps=taps)
    if delay is not None:
        require_integer(-limits.MAX_DELAY, limits.MAX_DELAY, delay=delay)
    if algorithm is not None:
        require_algorithm(algorithm)
    elif (
        reference_count > limits.MAX_FIT_INPUTS
        or reference_count * (taps or 1) > limits.MAX_CANCELLED_TAPS
    ):
        raise ParameterError(
            f"the default canceller takes at most {limits.MAX_FIT_INPUTS} references and"
            f" {limits.MAX_CANCELLED_TAPS} taps in all, not {reference_count} x {taps or 1};"
            " use fewer, or name an algorithm such as fdaf"
        )


def _reject_copy(x: SignalSource, d: SignalSource) -> None:
    """Raise if a reference equals d, apart from a constant."""
    is_copy = np.full(count_channels(x), True)
    for start, stop in iter_block_ranges(0, d.shape[-1]):
        difference = read_centered("x", x, start, stop) - read_centered("d", d, start, stop)
        is_copy &= ~difference.any(axis=-1)
        if not is_copy.any():
            return
    raise DataError(
        "the reference is the signal itself, so cancelling would erase it. With no separate"
        " reference, use enhance_lines (--lines) for tones in noise or remove_hum (--hum) for hum"
    )


def _estimate_earlier(
    x: SignalSource, d: SignalSource, estimate: SystemEstimate
) -> Iterator[SystemEstimate]:
    """Estimate the systems before each change, whose lags the filter must cover too."""
    for _ in range(MAX_CHANGE_COUNT):
        if estimate.changed_at is None or estimate.changed_at < MIN_SAMPLE_COUNT:
            return
        earlier_d = _slice_source(d, estimate.changed_at, 1)
        if SignalStatistics.scan("d", earlier_d).is_constant:
            return
        yield (estimate := estimate_system(x, earlier_d))


def _slice_source(source: SignalSource, length: int, channel_count: int) -> SignalSource:
    """The first ``length`` samples of the first ``channel_count`` channels."""
    if length == source.shape[-1] and channel_count >= count_channels(source):
        return source
    shape = *(min(each, channel_count) for each in source.shape[:-1]), length
    index = tuple(map(slice, shape[:-1]))
    gaps = tuple(getattr(source, "gaps", ()))
    return ComputedSource(lambda a, b: source[..., a:b][index], shape, source.dtype, gaps)


def _compute_power_profile(estimate: SystemEstimate) -> Array:
    """The power that the response passes at each lag, if the references were white."""
    return estimate.recording.x.statistics.block_std.mean(axis=-1) ** 2 @ abs2(estimate.response)


def _describe_references(x: SignalSource, d_length: int, is_constant: bool) -> Iterator[Finding]:
    if difference := x.shape[-1] - d_length:
        action = "its end was not used" if difference > 0 else "it was padded with silence"
        comparison = "longer" if difference > 0 else "shorter"
        message = f"x is {abs(difference)} samples {comparison} than d, so {action}."
        yield Finding("unequal_lengths", message, difference=difference)
    if is_constant:
        yield Finding("silent_reference", "The reference is silent, so nothing was removed.")


def _describe_lags(estimate: SystemEstimate, lags: range, reduction_db: float) -> Iterator[Finding]:
    """Report a response that precedes the reference, or that lies outside ``lags``."""
    profile, found = _compute_power_profile(estimate), np.array(estimate.lags)
    profile /= profile.sum() or 1.0
    peak_lag = int(found[profile.argmax()])
    if profile[found < 0].sum() > 0.9:
        yield Finding(
            "d_leads",
            f"d leads the reference by {-peak_lag} samples. That is no obstacle in a recording,"
            " but a live canceller would have to delay d by as much.",
            lead=-peak_lag,
        )
    missed = float(profile[(found < lags.start) | (found >= lags.stop)].sum())
    if missed > max(_MIN_REPORTED_FRACTION, 0.1 * 10 ** (-reduction_db / 10)):
        yield Finding(
            "lags_missed",
            f"The interference spans lags {found[0]} to {found[-1]} and is strongest at"
            f" {peak_lag}, but the filter has lags {lags[0]} to {lags[-1]}, which miss"
            f" {100 * missed:.3g}% of it. Omit taps and delay, or widen them.",
            fraction=missed,
            peak_lag=peak_lag,
        )


def _collect_fields(
    outputs: list[_Output], x: SignalSource, *, has_output_axis: bool
) -> dict[str, Any]:
    """The fields of `Cancellation` that describe the filters, on the lags that any output uses."""
    spans = [output.lags for output in outputs if output.lags] or [range(1)]
    lags = range(min(span.start for span in spans), max(span.stop for span in spans))
    paths = [output.path for output in outputs]
    row_count = max((len(path.response) for path in paths if path), default=count_channels(x))
    responses = np.array([
        np.pad(path.response, [(0, 0), (path.lags.start - lags.start, lags.stop - path.lags.stop)])
        if path else np.zeros((row_count, len(lags)))
        for path in paths
    ])  # fmt: skip
    values: dict[str, Any] = {
        "response": responses[:, 0] if row_count == 1 == len(x.shape) else responses,
        "offset": np.array([output.mean * output.removes_offset for output in outputs]),
        "peak_lag": tuple(output.peak_lag for output in outputs),
        "drift_ppm": tuple(path and path.drift_ppm for path in paths),
        "frequency_offset": tuple(path and path.frequency_offset for path in paths),
        "interference_reduction_db": tuple(map(_estimate_interference_reduction, outputs)),
        "_predictors": tuple(path and path.create_predictor() for path in paths),
    }
    if not has_output_axis:
        values = {name: each if name == "_predictors" else each[0] for name, each in values.items()}
        values["offset"] = np.asarray(values["offset"]).item()
    return values | {"delay": lags.start, "taps": len(lags)}


def _estimate_interference_reduction(output: _Output) -> float | None:
    """Known only where the error is that of estimation: for a complete, time-invariant filter."""
    path = output.path
    if not isinstance(path, FittedPath) or path.is_time_varying or not path.removed_energy:
        return None
    if output.unconstrained is not output.estimate:
        return None
    return compute_power_ratio_db(path.removed_energy, path.error_energy)
