"""What `identify` returns."""

from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tapwise.dsp.source import SignalLike, as_source, iter_block_ranges
from tapwise.estimation import apply_response
from tapwise.filter import Filter
from tapwise.labels import copy_labels
from tapwise.ops import Array
from tapwise.tasks.adaptive import run_filter
from tapwise.tasks.identify.spectra import Spectra
from tapwise.tasks.results import Finding, Levels
from tapwise.validation import convert_samples, require_finite

_DTFT_BLOCK_SIZE = 256


class FrequencyResponse(NamedTuple):
    """The complex gain, and its standard error (None if an adaptive filter made the fit)."""

    gain: Array
    std: NDArray[np.float64] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Identification:
    """The system from x to d: ``d[n] = offset + trend * n + sum(response[k] * x[n - delay - k])``.

    With several outputs, ``delay`` and ``findings`` are common, and each other attribute has a
    leading axis (a tuple, where a value can be None).

    Attributes
    ----------
    response
        The impulse response, with a row per input if x has rows.
    delay
        The lag of ``response[0]``, in samples. It is negative where d leads x.
    std
        The standard error of each tap, or None if an adaptive filter made the fit.
    offset, trend
        The constant in d, and its slope per sample, that x does not account for.
    drift_ppm
        By how much the clock of d is faster than that of x, or None. The model then reads x at
        ``n / (1 + drift_ppm / 1e6)``, and ``delay`` holds at the start of the recording.
    frequency_offset
        The carrier of d less that of x, in cycles per sample, or None. The model's sum is then
        multiplied by ``exp(2j * pi * frequency_offset * n)``.
    explained
        The fraction of the power of d, without offset, trend and outliers, that is predicted on
        held-out samples. It is 1 for a perfect model, and 0 if x tells nothing about d.
    noise_std
        The standard deviation of the residual without outliers, in the units of d.
    outliers
        The fraction of samples that were excluded as impulses, clipped samples or sentinels.
    changed_at
        The sample at which the system last changed, or None. The result describes what follows.
    findings
        Diagnostic messages, each with a ``code`` and ``values``.
    levels
        The power of d and of the residual against time.
    spectra
        Their spectra, the coherence, and the bands that x excites.
    """

    response: Array = field(repr=False)
    delay: int
    std: NDArray[np.float64] | None = field(repr=False)
    offset: Any
    trend: Any = 0.0
    drift_ppm: Any = None
    frequency_offset: Any = None
    explained: Any
    noise_std: Any
    outliers: Any
    changed_at: Any = None
    sample_rate: float | None = None
    findings: tuple[Finding, ...] = ()
    levels: Levels = field(repr=False)
    spectra: Spectra = field(repr=False)
    # Each input's scale, and the sums along the diagonals of its scaled taps' covariance matrix.
    _covariance: tuple[Array, Array] | None = field(default=None, repr=False)
    _nonlinear_filter: Filter | None = field(default=None, repr=False)  # if `response` expands x
    _outputs: tuple[Identification, ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> tuple[Identification, ...]:
        """The result for each output, on the common lags."""
        return self._outputs or (self,)

    @property
    def lags(self) -> NDArray[np.int_]:
        """The lag of each tap, in samples."""
        return self.delay + np.arange(self.response.shape[-1])

    @property
    def peak_lag(self) -> Any:
        """The lag of the largest tap."""
        if self._outputs:
            return np.array([output.peak_lag for output in self._outputs])
        return int(self.lags[np.abs(np.atleast_2d(self.response)).max(axis=0).argmax()])

    def main_taps(self, count: int = 5) -> list[tuple[int, int]]:
        """List ``(row, index)`` of the largest taps that exceed two standard errors.

        With several outputs, the rows are those of ``response.reshape(-1, len(lags))``.
        """
        magnitudes = np.abs(self.response)
        if self.std is not None:
            magnitudes = np.where(magnitudes > 2 * self.std, magnitudes, 0)
        largest = np.argsort(-magnitudes, axis=None)[:count]
        return [divmod(int(i), len(self.lags)) for i in largest if magnitudes.flat[i] > 0]

    def predict(self, x: SignalLike) -> Any:
        """Compute the d that ``x`` would give from rest, with as many samples as ``x``.

        It includes the offset, the clock drift and the carrier offset. The trend belongs to the
        recording that was fitted, and is left out.
        """
        source = as_source("x", x)
        if self._outputs:
            return copy_labels(np.array([each.predict(source) for each in self._outputs]), x)
        if self._nonlinear_filter is not None:
            lags, rows = range(self.delay, self.lags[-1] + 1), range(source.shape[-1])
            blocks = run_filter(
                self._nonlinear_filter.copy(),
                source,
                np.zeros(len(rows)),
                lags=lags,
                rows=rows,
                adapt_rows=range(0),
            )
            return copy_labels(self.offset + np.concatenate([y for _, y, _ in blocks]), x)
        taps = self.response
        if self.frequency_offset is not None:
            taps = taps * np.exp(2j * np.pi * self.frequency_offset * self.lags)
        output = apply_response(
            source,
            taps,
            self.delay,
            drift_ppm=self.drift_ppm,
            frequency_offset=self.frequency_offset,
        )
        return copy_labels(self.offset + output, x)

    def frequency_response(self, frequencies: ArrayLike) -> FrequencyResponse:
        """Evaluate the complex gain, delay included, and its standard error.

        ``frequencies`` are in hertz if ``sample_rate`` is set, and otherwise in cycles per sample.
        Their shape replaces the last axis of ``response``.
        """
        if self._outputs:
            gains, stds = zip(
                *(each.frequency_response(frequencies) for each in self._outputs), strict=True
            )
            return FrequencyResponse(np.array(gains), None if self.std is None else np.array(stds))
        normalized = convert_samples("frequencies", frequencies, float).ravel() / (
            self.sample_rate or 1
        )
        require_finite("frequencies", normalized)
        shape = self.response.shape[:-1] + np.shape(frequencies)
        gain = _evaluate_dtft(np.atleast_2d(self.response), normalized)
        gain = (gain * np.exp(-2j * np.pi * normalized * self.delay)).reshape(shape)[()]
        if self._covariance is None:
            return FrequencyResponse(gain, None)
        scale, sums = self._covariance
        variance = 2 * _evaluate_dtft(sums, normalized).real - sums[:, :1].real
        return FrequencyResponse(gain, (scale * np.sqrt(np.abs(variance))).reshape(shape)[()])

    def drop_input_axis(self) -> Self:
        """Return the result of a single input with one-dimensional taps."""
        std = None if self.std is None else self.std[0]
        return replace(self, response=self.response[0], std=std)


def stack_outputs(fits: list[Identification], lags: range) -> Identification:
    """Combine single-output results, each zero-padded to ``lags``."""

    def pad(values: Array, delay: int) -> Array:
        indices = np.array(lags) - delay
        is_inside = (indices >= 0) & (indices < values.shape[-1])
        return values.take(indices, axis=-1, mode="clip") * is_inside

    def stack(parts: list[Any], shared: str) -> Any:
        names = [each.name for each in fields(parts[0]) if each.name != shared]
        return replace(
            parts[0], **{name: np.array([getattr(p, name) for p in parts]) for name in names}
        )

    def pad_output(fit: Identification) -> Identification:
        std = None if fit.std is None else pad(fit.std, fit.delay)
        padded = replace(fit, response=pad(fit.response, fit.delay), std=std, delay=lags.start)
        if fit._nonlinear_filter is None:
            return padded
        algorithm, dtype, inputs = attrgetter("algorithm", "dtype", "inputs")(fit._nonlinear_filter)
        wider = Filter(algorithm, len(lags), dtype=dtype, inputs=inputs, weights=padded.response)
        return replace(padded, _nonlinear_filter=wider)

    outputs = [pad_output(fit) for fit in fits]
    arrays = "response", "offset", "trend", "explained", "noise_std", "outliers"
    optionals = "drift_ppm", "frequency_offset", "changed_at"
    values: dict[str, Any] = {
        name: np.array([getattr(o, name) for o in outputs]) for name in arrays
    }
    values |= {name: tuple(getattr(each, name) for each in outputs) for name in optionals}
    return Identification(
        **values,
        delay=lags.start,
        std=None if fits[0].std is None else np.array([each.std for each in outputs]),
        sample_rate=fits[0].sample_rate,
        findings=_merge_findings(outputs),
        levels=stack([each.levels for each in outputs], "sample"),
        spectra=stack([each.spectra for each in outputs], "frequencies"),
        _outputs=tuple(outputs),
    )


def _merge_findings(outputs: list[Identification]) -> tuple[Finding, ...]:
    """List once what holds for every output, and prefix the rest with the output's number."""
    common = [f for f in outputs[0].findings if all(f in each.findings for each in outputs)]
    specific = [
        Finding(finding.code, f"Output {index + 1}: {finding}", **finding.values, output=index)
        for index, output in enumerate(outputs)
        for finding in output.findings
        if finding not in common
    ]
    return (*common, *specific)


def _evaluate_dtft(rows: Array, frequencies: Array) -> Array:
    """Compute ``sum(rows[:, k] * exp(-2πi f k))`` by Horner's rule over blocks of taps."""
    size = min(rows.shape[1], _DTFT_BLOCK_SIZE)
    result = np.zeros((len(rows), len(frequencies)), complex)
    for first, last in iter_block_ranges(0, len(frequencies), 16 * _DTFT_BLOCK_SIZE):
        powers = np.exp(-2j * np.pi * np.outer(np.arange(size + 1), frequencies[first:last]))
        for start in reversed(range(0, rows.shape[1], size)):
            block = rows[:, start : start + size]
            result[:, first:last] = (
                result[:, first:last] * powers[-1] + block @ powers[: block.shape[1]]
            )
    return result
