"""The streaming equaliser: alternates between searching for a signal and tracking it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tapwise import limits
from tapwise.algorithms import Gradient
from tapwise.errors import DataError, ParameterError
from tapwise.ops import Array
from tapwise.tasks.equalize import link
from tapwise.tasks.equalize.config import (
    MIN_ACQUISITION_SYMBOLS,
    EqualizerConfig,
    Method,
    convert_training,
)
from tapwise.tasks.equalize.constellation import resolve_constellation
from tapwise.tasks.equalize.link import BLOCK_LENGTH, Link
from tapwise.tasks.equalize.lock import SEGMENT_LENGTH, count_leading_noise
from tapwise.tasks.equalize.resampler import KERNEL_RADIUS, Resampler
from tapwise.tasks.equalize.timing import estimate_symbol_clock, find_power_step
from tapwise.tasks.equalize.training import SEARCH_SYMBOLS, find_training
from tapwise.tasks.equalize.verification import Acquisition, create_no_training_finding
from tapwise.tasks.results import Finding
from tapwise.validation import convert_samples, require_finite

_RETRY_DIVISOR = 4  # a failed window is retried at this fraction, for a fast-varying channel
_HOP_DIVISOR = 4  # acquisition tolerates this fraction of noise at the start of a window
_CONSECUTIVE_ATTEMPTS = 4  # after the signal changes; later windows are tried at intervals
_ATTEMPT_INTERVAL = 32
_CLOCK_MARGIN = 1.02  # the input that a window needs, relative to the nominal clock


@dataclass(frozen=True, kw_only=True, eq=False)
class EqualizerStatus:
    """The state of the latest lock.

    Attributes
    ----------
    weights
        The impulse responses, shaped (outputs, rows, taps), for the input at unit power. The rows
        are the channels, followed by their conjugates if ``widely_linear``.
    feedback_weights
        The weights of past decisions, latest first, shaped (outputs, symbols).
    frequency_offset
        The carrier offset in cycles per input sample.
    drift_ppm
        How much the samples per symbol exceed the nominal value; None at one sample per symbol.
    """

    weights: Array
    feedback_weights: Array
    widely_linear: bool
    frequency_offset: float
    drift_ppm: float | None


class Equalizer:
    """Recovers symbols from a stream of received samples. See `equalize` for whole recordings.

    `process` returns the symbols that are ready, and `flush` the rest; they do not depend on how
    the input is divided. Symbols have unit power and no carrier. Those received without lock are
    returned as exactly zero.

    Parameters
    ----------
    constellation
        ``"bpsk"``, ``"qpsk"``, a name such as ``"8psk"``, ``"16qam"`` or ``"pam4"``, or the points.
    samples_per_symbol
        At least 1, and not necessarily whole. Above 1 the input is resampled to 2.
    taps
        The length of each filter, at 1 or 2 taps per symbol. By default it is estimated.
    training
        The first transmitted symbols, at any scale, with a row per output. The output then starts
        at the first of them, and has no ambiguity of phase or order.
    method
        The error that tracks the channel after acquisition and training: decision-directed
        (``"dd"``), constant-modulus (``"cma"``), radius-directed (``"rde"``) or multi-modulus
        (``"mma"``).
    algorithm
        The gradient algorithm that adapts on that error, for an input of unit power. By default
        NLMS with a step that is tuned continually.
    widely_linear
        Whether to filter the conjugate too, against I/Q imbalance and skew. By default, if it
        reduces the error.
    decision_feedback
        Whether to filter past decisions too, for channels with spectral nulls.
    carrier_recovery
        Whether to track the carrier's frequency and phase.
    outputs
        The number of transmitted streams. By default one per channel.
    """

    def __init__(
        self,
        constellation: str | ArrayLike = "qpsk",
        samples_per_symbol: float = 2,
        *,
        taps: int | None = None,
        training: ArrayLike | None = None,
        method: Method = "dd",
        algorithm: Gradient | None = None,
        widely_linear: bool | None = None,
        decision_feedback: bool = False,
        carrier_recovery: bool = True,
        outputs: int | None = None,
    ) -> None:
        resolved = resolve_constellation(constellation)
        self._config = EqualizerConfig(
            constellation=resolved,
            samples_per_symbol=samples_per_symbol,
            taps=taps,
            training=None if training is None else convert_training(training, resolved),
            method=method,
            algorithm=algorithm,
            widely_linear=widely_linear,
            decision_feedback=bool(decision_feedback),
            carrier_recovery=bool(carrier_recovery),
            outputs=outputs,
        )
        self._channel_shape: tuple[int, ...] | None = None
        self._link: Link | None = None
        self._is_tracking = self._is_flushed = self._had_clock = False
        self._awaits_training = training is not None
        self._ready: list[Array] = []
        self._failure_count = self._link_symbol_count = 0
        self._failures: dict[str, Finding] = {}

    @property
    def constellation(self) -> Array:
        """The points, at unit power."""
        return self._config.constellation.points

    @property
    def locked(self) -> bool:
        """Whether the equaliser is tracking a signal."""
        return self._is_tracking

    @property
    def failures(self) -> tuple[Finding, ...]:
        """The reasons why acquisitions have failed, the most specific first."""
        return tuple(sorted(self._failures.values(), key=lambda each: each.code == "no_signal"))

    @property
    def status(self) -> EqualizerStatus | None:
        """The weights, carrier and clock of the latest lock, or None before the first."""
        if self._link is None:
            return None
        layout, config = self._link.tracker.layout, self._config
        pairs = [layout.split_weights(row) for row in self._link.locked_state.weights]
        spacing = self._link.mean_spacing
        drift = spacing * config.oversampling / config.samples_per_symbol - 1
        return EqualizerStatus(
            weights=np.array([forward for forward, _ in pairs]),
            feedback_weights=np.array([feedback for _, feedback in pairs]),
            widely_linear=layout.is_widely_linear,
            frequency_offset=self._link.frequency / (spacing * config.oversampling),
            drift_ppm=1e6 * drift if config.oversampling > 1 else None,
        )

    def process(self, received: ArrayLike) -> Array:
        """Take samples shaped (samples,) or (channels, samples); return the symbols now ready."""
        if self._is_flushed:
            raise ParameterError("flush() ended this stream; create a new Equalizer")
        is_single = getattr(received, "dtype", None) == np.complex64
        block = convert_samples("received", received, np.dtype(np.complex64) if is_single else None)
        if not np.isfinite(block.view(block.real.dtype)).all():
            is_first = self._channel_shape is None
            require_finite("received", block, 0 if is_first else self._resampler.length)
        if self._channel_shape is None:
            self._start_stream(block)
        if block.shape[:-1] != self._channel_shape:
            raise DataError(
                f"received has shape {block.shape}, but earlier blocks had"
                f" {(*(self._channel_shape or ()), 'samples')}; keep the same channels"
            )
        if self._config.is_real and block.dtype.kind == "c":
            raise DataError("received is complex, but the first block was real; use one type")
        self._resampler.append(np.atleast_2d(block))
        return self._drain_input()

    def flush(self) -> Array:
        """End the stream, and return the remaining symbols."""
        if self._channel_shape is None:
            return np.zeros(0, np.complex64)
        self._is_flushed = True
        return self._drain_input()

    def _start_stream(self, block: Array) -> None:
        channels, config = math.prod(block.shape[:-1]), self._config
        if block.ndim > 2 or not 1 <= channels <= limits.MAX_EQUALIZER_CHANNELS:
            raise DataError(
                "received must have shape (samples,) or (channels, samples), with at most"
                f" {limits.MAX_EQUALIZER_CHANNELS} channels, not {block.shape}"
            )
        is_real, output_count = block.dtype.kind != "c", config.count_outputs(channels)
        if is_real and not config.constellation.is_real:
            raise DataError(
                "received is real but the constellation is complex; pass I + 1j * Q, or in a"
                " command select the two columns, as in --column 1+2j"
            )
        if output_count > channels:
            raise ParameterError(
                f"{output_count} outputs need as many channels, but received has {channels}"
            )
        self._config, self._channel_shape = replace(config, is_real=is_real), block.shape[:-1]
        self._no_training = np.zeros((output_count, 0), np.complex64)
        self._resampler = Resampler(channels, config.samples_per_symbol / config.oversampling)
        spacing = max(self._resampler.spacing, 1) * _CLOCK_MARGIN
        self._margin = math.ceil((link.get_margin(config) + KERNEL_RADIUS + 8) * spacing)

    def _drain_input(self) -> Array:
        """Run every step whose input has arrived, and return the resulting symbols."""
        resampler, config = self._resampler, self._config
        while True:
            period = config.oversampling * resampler.spacing
            length = BLOCK_LENGTH if self._is_tracking else config.window_length
            remaining = resampler.length - resampler.position
            if not self._is_flushed and remaining < length * period * _CLOCK_MARGIN + self._margin:
                break
            available = math.ceil(remaining / period - 1e-6)
            if available <= 0:
                break
            if self._is_tracking:
                self._track(min(length, available), available <= length)
            else:
                self._search(min(length, available))
            pending = self._link.detector.pending_count if self._link and self._is_tracking else 0
            resampler.discard_before(
                int(resampler.position - pending * period * _CLOCK_MARGIN) - self._margin
            )
        symbols: Any = np.hstack([self._no_training, *self._ready])
        self._ready.clear()
        symbols = symbols.real.copy() if config.is_real else symbols
        return symbols[0] if len(symbols) == 1 else symbols

    def _track(self, symbol_count: int, is_last: bool) -> None:
        assert self._link is not None
        confirmed, is_lost = self._link.track(symbol_count, is_last)
        self._link_symbol_count += confirmed.symbols.shape[1]
        pending_count = self._link.detector.pending_count
        is_false_lock = is_lost and self._link_symbol_count < MIN_ACQUISITION_SYMBOLS
        if is_false_lock:
            pending_count += confirmed.symbols.shape[1]
        elif confirmed.symbols.size:
            self._ready.append(confirmed.symbols)
            self._awaits_training, self._failure_count = False, 0
        if not is_lost and not (is_last and pending_count):
            return
        period = self._config.oversampling * self._resampler.spacing
        self._resampler.position -= pending_count * period
        self._is_tracking = False
        if self._link.has_diverged:
            message = "The weights diverged. Use a smaller step, or the default algorithm."
            self._failures["diverged"] = Finding("diverged", message)
            self._skip_symbols(pending_count)
        elif self._link_symbol_count < MIN_ACQUISITION_SYMBOLS:  # or acquisition would repeat
            self._skip_symbols(min(pending_count, 2 * MIN_ACQUISITION_SYMBOLS))

    def _search(self, symbol_count: int) -> None:
        """Start tracking at the current position, or advance it by at most ``symbol_count``."""
        resampler, config = self._resampler, self._config
        resampler.spacing = resampler.nominal_spacing
        if self._awaits_training:
            return self._search_training(symbol_count)
        if symbol_count < MIN_ACQUISITION_SYMBOLS:
            return self._skip_symbols(symbol_count)
        start = round(resampler.position)
        samples = resampler.get_buffered(
            start, start + round(symbol_count * config.samples_per_symbol)
        )
        samples = samples / (abs(samples).max() or 1)
        step = find_power_step(samples, config.samples_per_symbol)
        if step:
            self._failure_count = 0
        count = step or symbol_count
        is_due = count >= MIN_ACQUISITION_SYMBOLS and self._schedule_attempt(samples)
        if not (is_due and self._acquire_blindly(count)):
            self._skip_symbols(step or count // _HOP_DIVISOR)
        return None

    def _schedule_attempt(self, samples: Array) -> bool:
        """Return whether to try this window. A symbol clock that appears restarts the schedule."""
        if self._failure_count and self._config.oversampling > 1:
            has_clock = estimate_symbol_clock(samples, self._config.samples_per_symbol).is_detected
            if has_clock and not self._had_clock:
                self._failure_count = 0
            self._had_clock = has_clock
        self._failure_count += 1
        count = self._failure_count
        return count <= _CONSECUTIVE_ATTEMPTS or count % _ATTEMPT_INTERVAL == 0

    def _acquire_blindly(self, symbol_count: int) -> bool:
        """Start tracking, or skip towards a later signal; return whether either was done."""
        acquisition = self._acquire(symbol_count, self._no_training, None)
        if acquisition is None:
            return False
        start = count_leading_noise(acquisition.segments.scores)
        if start:
            self._skip_symbols(start)
        else:
            self._start_link(acquisition, self._no_training)
        return True

    def _search_training(self, symbol_count: int) -> None:
        resampler, config = self._resampler, self._config
        assert config.training is not None
        match = None
        if symbol_count >= MIN_ACQUISITION_SYMBOLS and link.synchronize(
            resampler, config, symbol_count
        ):
            rows = link.read_window(resampler, config, symbol_count).get_symbol_spaced()
            match = find_training(rows, config.training[0])
        if match is None:
            self._failures.setdefault("no_training", create_no_training_finding())
            is_whole = symbol_count == config.window_length
            self._skip_symbols(symbol_count - SEARCH_SYMBOLS * is_whole)
        elif match.delay:
            self._skip_symbols(match.delay)
        elif acquisition := self._acquire(symbol_count, config.training, match.frequency):
            self._start_link(acquisition, config.training)
        else:
            self._skip_symbols(min(symbol_count, SEARCH_SYMBOLS))

    def _acquire(
        self, symbol_count: int, training: Array, frequency: float | None
    ) -> Acquisition | None:
        """Fit the window, or else its start. If the signal ends inside it, fit only the signal."""

        def fit_start(count: int) -> Acquisition | Finding:
            return link.acquire(self._resampler, self._config, count, training, frequency)

        acquisition = fit_start(symbol_count)
        while isinstance(acquisition, Finding):
            self._failures.setdefault(acquisition.code, acquisition)
            symbol_count //= _RETRY_DIVISOR
            if acquisition.code != "no_signal" or symbol_count < 2 * MIN_ACQUISITION_SYMBOLS:
                return None
            acquisition = fit_start(symbol_count)
        tail = count_leading_noise(acquisition.segments.scores[:, ::-1])
        if tail > SEGMENT_LENGTH and symbol_count - tail >= MIN_ACQUISITION_SYMBOLS:
            acquisition = fit_start(symbol_count - tail)
            if isinstance(acquisition, Finding):  # the refit restores the resampler's settings
                acquisition = fit_start(symbol_count)
        return None if isinstance(acquisition, Finding) else acquisition

    def _start_link(self, acquisition: Acquisition, training: Array) -> None:
        self._link = Link(self._resampler, self._config, acquisition, training)
        self._is_tracking, self._link_symbol_count = True, 0

    def _skip_symbols(self, count: int) -> None:
        """Advance by ``count`` symbols, which are output as zeros unless training is awaited."""
        self._resampler.position += count * self._config.oversampling * self._resampler.spacing
        if not self._awaits_training:
            self._ready.append(np.zeros((len(self._no_training), count), np.complex64))
