"""One period of lock: its acquisition at the resampler's position, and its timing loop."""

import math

import numpy as np

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.acquisition import SPANS, Acquirer
from tapwise.tasks.equalize.config import EqualizerConfig
from tapwise.tasks.equalize.detector import PHASOR_STEP
from tapwise.tasks.equalize.lock import LockDetector, Segments
from tapwise.tasks.equalize.resampler import Resampler
from tapwise.tasks.equalize.timing import (
    MAX_CLOCK_OFFSET,
    compute_group_delay,
    estimate_symbol_clock,
    estimate_timing_error,
)
from tapwise.tasks.equalize.tracker import Tracker
from tapwise.tasks.equalize.verification import Acquisition, create_no_signal_finding
from tapwise.tasks.equalize.window import Window
from tapwise.tasks.results import Finding

BLOCK_LENGTH = 4096  # symbols

_IMPULSE_RATIO = 16.0  # to the 90% quantile of the power; a Gaussian never gets there
_MAX_WINDOW_DRIFT = 0.005  # symbols across a window; the error that it causes is below -40 dB
_TIMING_DEAD_ZONE = 0.03  # symbols that the taps absorb before resampling starts
_TIMING_GAINS = (0.6, 0.15)  # proportional and integral, per block


def get_margin(config: EqualizerConfig) -> int:
    """Return the samples, at the equaliser's rate, that any layout reads around its symbols."""
    return (config.taps or SPANS[-1] * config.oversampling) // 2 + 8


def synchronize(resampler: Resampler, config: EqualizerConfig, symbol_count: int) -> bool:
    """Set the resampler's offset, gain, clock and passband; return whether there is any signal."""
    start = round(resampler.position)
    stop = start + round(symbol_count * config.samples_per_symbol)
    samples = resampler.get_buffered(start, stop).astype(complex)
    resampler.position, resampler.offset = float(start), samples.mean(axis=1, keepdims=True)
    samples -= resampler.offset
    peak = float(abs(samples).max())
    if peak <= 1e-12 * abs(resampler.offset).max():
        return False
    resampler.gain, resampler.spacing, resampler.center = 1 / peak, resampler.nominal_spacing, 0.0
    if config.oversampling > 1:
        clock = estimate_symbol_clock(samples / peak, config.samples_per_symbol)
        resampler.spacing = clock.samples_per_symbol / config.oversampling
        resampler.center = 0.0 if config.is_real else clock.band_center / clock.samples_per_symbol
    resampler.max_power = _IMPULSE_RATIO * (float(np.quantile(abs2(samples / peak), 0.9)) or 1)
    power = float(abs2(resampler.read(0, symbol_count * config.oversampling)).mean()) or 1.0
    resampler.gain /= math.sqrt(power)
    resampler.max_power /= power
    return True


def read_window(resampler: Resampler, config: EqualizerConfig, symbol_count: int) -> Window:
    margin = get_margin(config)
    samples = resampler.read(-margin, symbol_count * config.oversampling + margin)
    return Window(samples, margin, symbol_count, config.oversampling)


def acquire(
    resampler: Resampler,
    config: EqualizerConfig,
    symbol_count: int,
    training: Array,
    frequency: float | None,
) -> Acquisition | Finding:
    """Acquire the next ``symbol_count`` symbols, on the training's carrier ``frequency`` if known.

    The decisions measure the clock far more precisely than the spectrum does, so the fit is
    repeated if they show a drift.
    """

    def fit_window() -> Acquisition | Finding:
        center = 2 * np.pi * resampler.center * config.samples_per_symbol
        window = read_window(resampler, config, symbol_count)
        return Acquirer(
            window, config, training, center if frequency is None else frequency
        ).acquire()

    if not synchronize(resampler, config, symbol_count):
        return create_no_signal_finding(len(training))
    first = fit_window()
    if isinstance(first, Finding) or config.oversampling == 1:
        return first
    decisions = np.array([fit.decisions for fit in first.fits])
    early, late = (
        estimate_timing_error(first.segments.symbols[:, half], decisions[:, half])
        for half in (slice(symbol_count // 2), slice(symbol_count // 2, None))
    )
    drift, deviation = 2 * (late - early), 2 * math.sqrt(first.error_power / decisions.size)
    if abs(drift) < max(_MAX_WINDOW_DRIFT, 4 * deviation):
        return first
    spacing, resampler.spacing = resampler.spacing, resampler.spacing * (1 - drift / symbol_count)
    second = fit_window()
    if isinstance(second, Acquisition) and second.error_power < first.error_power:
        return second
    resampler.spacing = spacing
    return first


class Link:
    """Tracks from an ``acquisition`` until lock is lost, and steers the ``resampler``'s clock."""

    def __init__(
        self,
        resampler: Resampler,
        config: EqualizerConfig,
        acquisition: Acquisition,
        training: Array,
    ) -> None:
        self._resampler, self._training = resampler, training
        self.tracker = Tracker(config, acquisition.layout, acquisition.fits)
        self.locked_state = self.tracker.state  # after the last block that kept lock
        self.detector = LockDetector(acquisition.mean_scores)
        self.mean_spacing = resampler.spacing  # the timing loop's integrator
        self._band_center = resampler.center * config.samples_per_symbol
        self._initial_delay = self._compute_delay()
        self._is_steering = resampler.spacing != 1

    @property
    def frequency(self) -> float:
        """The carrier offset in cycles per symbol."""
        step = self.locked_state.loops[:, PHASOR_STEP].sum()
        frequency = float(np.angle(step) / (2 * np.pi))
        return frequency + round(self._band_center - frequency)

    @property
    def has_diverged(self) -> bool:
        return not abs(self.tracker.state.weights).max() < 1e6

    def track(self, symbol_count: int, is_last: bool) -> tuple[Segments, bool]:
        """Equalise the next symbols. Return those that are confirmed, and whether lock was lost."""
        layout, resampler = self.tracker.layout, self._resampler
        samples = resampler.read(*layout.get_sample_range(symbol_count))
        result = self.tracker.track(samples, self._training)
        self._training = self._training[:, symbol_count:]
        resampler.position += symbol_count * layout.oversampling * resampler.spacing
        confirmed, is_lost = self.detector.release(result.segments, is_last)
        if is_lost or self.has_diverged:
            return confirmed, True
        self.locked_state = result.state
        if layout.oversampling > 1 and not is_last:
            self._update_clock(estimate_timing_error(result.segments.symbols, result.decisions))
        return confirmed, False

    def _update_clock(self, residual_error: float) -> None:
        """Steer the clock by the timing error, of which the taps have absorbed a part."""
        error = residual_error + self._compute_delay() - self._initial_delay
        self._is_steering |= abs(error) > _TIMING_DEAD_ZONE
        if self._is_steering:
            limit = MAX_CLOCK_OFFSET / 10
            rate_error = min(max(error / BLOCK_LENGTH, -limit), limit)
            self.mean_spacing *= 1 - _TIMING_GAINS[1] * rate_error
            self._resampler.spacing = self.mean_spacing * (1 - _TIMING_GAINS[0] * rate_error)

    def _compute_delay(self) -> float:
        layout = self.tracker.layout
        weights = np.array([layout.split_weights(row)[0] for row in self.tracker.state.weights])
        # The conjugate rows see the mirrored band.
        weights[:, layout.channels :] = weights[:, layout.channels :].conj()
        return compute_group_delay(weights, self._band_center)
