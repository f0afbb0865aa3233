"""`enhance_lines`: the adaptive line enhancer, which keeps the tones of a signal."""

import numpy as np

from tapwise import limits
from tapwise.algorithms.base import Algorithm, require_algorithm
from tapwise.algorithms.recipes import convex, nlms
from tapwise.dsp.source import (
    ProgressCallback,
    SignalLike,
    SignalSource,
    Sink,
    as_source,
    count_channels,
    read_centered,
)
from tapwise.dsp.statistics import SignalStatistics
from tapwise.errors import DataError
from tapwise.ops import Array
from tapwise.tasks.cancel.paths import AdaptivePath
from tapwise.tasks.cancel.result import Cancellation, Subtractor
from tapwise.tasks.results import Finding
from tapwise.validation import require_integer

_MAX_DEFAULT_TAPS, _MIN_SAMPLES_PER_TAP = 256, 32
_TAPS_PER_DELAY_SAMPLE, _BACKWARD_SAMPLES_PER_TAP = 8, 64
_FAST_STEP, _SLOW_STEP = 0.1, 0.01  # to track gliding tones; for low misadjustment on steady ones
_NO_TONES_REDUCTION_DB = 13.0  # the output has under 5% of the power


def enhance_lines(
    d: SignalLike,
    *,
    taps: int | None = None,
    delay: int | None = None,
    algorithm: Algorithm | None = None,
    progress: ProgressCallback | None = None,
    sink: Sink | None = None,
) -> Cancellation:
    """Keep the tones in ``d`` and remove the noise around them: an adaptive line enhancer.

    ``cleaned`` is the prediction of d from its own past (Widrow and others, 1975). Where the tones
    are the interference, ``d - cleaned`` is the signal without them.

    Parameters
    ----------
    taps
        More taps resolve closer tones and pass less noise. By default up to 256.
    delay
        The prediction distance. Whatever stays correlated for longer counts as a tone. By default
        an eighth of the taps.
    algorithm
        By default a convex combination of a fast and a slow NLMS.
    progress, sink
        As in `cancel`.
    """
    source = as_source("d", d)
    if count_channels(source) > 1:
        raise DataError(
            f"d has {count_channels(source)} channels; pass one at a time, such as d[0]"
        )
    length = source.shape[-1]
    taps = min(_MAX_DEFAULT_TAPS, length // _MIN_SAMPLES_PER_TAP + 2) if taps is None else taps
    require_integer(1, limits.MAX_TAPS, taps=taps)
    delay = taps // _TAPS_PER_DELAY_SAMPLE + 1 if delay is None else delay
    require_integer(1, limits.MAX_DELAY, delay=delay)
    if algorithm is None:
        algorithm = convex(nlms(step=_FAST_STEP), nlms(step=_SLOW_STEP))
    require_algorithm(algorithm)
    lags, mean = range(delay, delay + taps), SignalStatistics.scan("d", source).mean
    head = _predict_backward(algorithm, source, lags, mean)
    subtractor = Subtractor(source, mean.dtype, sink, mean)
    for tones, block in AdaptivePath(algorithm, source, source, lags, mean).iter_blocks():
        start = subtractor.meter.sample_count
        known = head[start : start + len(tones)]
        tones[: len(known)] = known
        subtractor.subtract(block - mean - tones)
        if progress is not None:
            progress(subtractor.meter.sample_count / length)
    findings = []
    if subtractor.meter.compute_reduction_db() > _NO_TONES_REDUCTION_DB:
        message = "Little is left: the signal has few steady tones, or only weak ones."
        findings.append(Finding("no_tones", message))
    return subtractor.build_result(d, delay=delay, taps=taps, findings=tuple(findings))


def _predict_backward(algorithm: Algorithm, d: SignalSource, lags: range, mean: Array) -> Array:
    """The tones in the first samples, which have no past and are predicted from their future."""
    length = min(lags.stop + _BACKWARD_SAMPLES_PER_TAP * len(lags), d.shape[-1])
    reverse = read_centered("d", d, 0, length, mean)[0, ::-1]
    blocks = AdaptivePath(algorithm, reverse, reverse, lags, 0.0).iter_blocks()
    return np.concatenate([tones for tones, _ in blocks])[::-1][: min(lags.stop, length // 2)]
