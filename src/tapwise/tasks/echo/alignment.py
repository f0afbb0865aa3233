"""Online estimation of the echo delay, and the positioning of the filters' lag window on it."""

import math
from dataclasses import dataclass

import numpy as np

from tapwise.dsp.delay import PEAK_TO_RMS_THRESHOLD, CrossCorrelator
from tapwise.ops import Array
from tapwise.tasks.echo.combiner import MAIN
from tapwise.tasks.echo.config import DelaySearchConfig, WindowConfig
from tapwise.tasks.echo.loop import CancellerState

_CORRELATOR_SUMS = "cross_spectrum", "x_power", "d_power", "overlap_power", "stationary_power"


@dataclass
class SearchSchedule:
    interval: int  # segments between searches
    elapsed_segments: int = 0
    failure_count: int = 0
    has_peak: bool = False  # the previous search had a peak above the chance level
    has_candidate: bool = False  # and that peak was high enough to set or replace the estimate
    lag: int = 0  # of that peak


class DelaySearch:
    """Generalised cross-correlation of the decimated signals, accumulated over segments."""

    def __init__(self, config: DelaySearchConfig, sample_rate: float, channel_count: int) -> None:
        self._config, self._channel_count = config, channel_count
        self._decimation = math.ceil(sample_rate / config.sample_rate)
        self._max_lag = round(config.max_delay * sample_rate / self._decimation)
        self._max_lead = round(config.max_lead * sample_rate / self._decimation)
        self._frame_size = config.fft_size - self._max_lag - self._max_lead
        self._lag_tolerance = config.lag_tolerance * sample_rate
        self.history_size = config.fft_size * self._decimation
        self.reset(is_detected=False)

    def reset(self, *, is_detected: bool) -> None:
        """Discard the accumulated correlation, which is void after the far end has shifted."""
        self._correlator = CrossCorrelator(
            earliest=-self._max_lead, latest=self._max_lag, frame=self._frame_size
        )
        interval = self._config.detected_interval if is_detected else 1
        self.schedule = SearchSchedule(interval=interval)

    def get_sums(self) -> dict[str, Array]:
        """Return views of the accumulated spectra."""
        far = np.zeros((self._channel_count, self._config.fft_size))
        self._correlator.add(far, np.zeros(self._frame_size))  # allocates them, and adds nothing
        return {name: getattr(self._correlator, f"_{name}") for name in _CORRELATOR_SUMS}

    def update_estimate(self, far: Array, mic: Array, *, is_detected: bool) -> int | None:
        """Return the lag of the strongest echo, if this search and the previous one agree on it.

        Call it once per segment with at least `history_size` samples; only some calls search.
        ``is_detected`` says that there is an estimate, which takes more evidence to replace.
        """
        config, schedule = self._config, self.schedule
        schedule.elapsed_segments += 1
        if schedule.elapsed_segments < schedule.interval:
            return None
        elapsed_segments, schedule.elapsed_segments = schedule.elapsed_segments, 0
        far_frame = self._decimate_tail(far, config.fft_size)
        if not far_frame.any():
            return None
        mic_frame = self._decimate_tail(mic, self._frame_size + self._max_lead)[: self._frame_size]
        mic_frame /= np.linalg.norm(mic_frame) or 1  # or loud near-end frames would dominate
        self._correlator.add(far_frame, mic_frame, keep=config.forgetting**elapsed_segments)
        estimate = self._correlator.delay()
        lag = estimate.lag * self._decimation
        is_repeated = schedule.has_candidate and abs(lag - schedule.lag) <= self._lag_tolerance
        schedule.has_peak = bool(estimate.confidence >= PEAK_TO_RMS_THRESHOLD)
        threshold = config.replacement_confidence if is_detected else PEAK_TO_RMS_THRESHOLD
        schedule.has_candidate, schedule.lag = estimate.confidence >= threshold, lag
        if not schedule.has_candidate:
            schedule.failure_count += 1
            is_urgent = not is_detected and schedule.failure_count < config.urgent_search_count
            schedule.interval = config.urgent_interval if is_urgent else config.undetected_interval
            return None
        schedule.interval = config.detected_interval if is_repeated else 1
        return lag if is_repeated else None

    def _decimate_tail(self, signal: Array, count: int) -> Array:
        """Return the last ``count`` samples of ``signal`` after boxcar decimation."""
        tail = signal[..., -count * self._decimation :]
        return decimate_boxcar(tail, self._decimation).astype(float)


def decimate_boxcar(signal: Array, factor: int) -> Array:
    """Return the sum of each whole group of ``factor`` samples along the last axis."""
    count = signal.shape[-1] // factor
    groups = signal[..., : count * factor].reshape(*signal.shape[:-1], count, factor)
    return groups @ np.ones(factor, signal.dtype)


class FilterWindow:
    """Shifts the filters' range of lags by whole partitions, preserving the overlapping weights."""

    def __init__(self, config: WindowConfig, state: CancellerState) -> None:
        self._config, self._state = config, state
        self._block_size, self._channel_count = len(state.spectrum), len(state.far)
        self._row_partitions = np.arange(len(state.far_spectra)) // self._channel_count
        self.peak_position = np.zeros(1)  # in partitions from the first tap
        self._set_profile(10 ** (-config.initial_decay_db * self._row_partitions / 10))

    def align_to_peak(self, lag: int, *, is_first: bool) -> None:
        """Position the window and its power-delay profile for a strongest tap at ``lag``."""
        config, state, tracker = self._config, self._state, self._state.tracker
        position = (lag - tracker.lag[0]) / self._block_size
        if is_first:
            tracker.drift[0] = tracker.mean_drift[0] = 0  # it was estimated without an echo
        elif abs(position - self.peak_position[0]) <= config.peak_tolerance:
            return
        self.peak_position[0] = position
        if state.combiner.error_ratios[MAIN] > config.ineffective_error_ratio:
            state.prior.regression_sums[:] = 0  # the path gain was estimated without an echo
        max_advance = int((tracker.lag[0] - tracker.min_lag) // self._block_size)
        self.shift_partitions(max(round(position - config.precursor_length), -max_advance))

    def restore_drift_margin(self) -> None:
        """Drop the first partition when the lag nears its minimum, unless the peak is there."""
        tracker, position = self._state.tracker, self.peak_position[0]
        is_at_limit = tracker.lag[0] < 0.9 * tracker.min_lag
        if is_at_limit and position > self._config.peak_tolerance:
            self.shift_partitions(1)

    def shift_partitions(self, count: int) -> None:
        """Delay the window by ``count`` partitions; the rows that enter it start from zero."""
        config, state, tracker = self._config, self._state, self._state.tracker
        count = min(count, int((tracker.max_lag - tracker.lag[0]) // self._block_size))
        self.peak_position[0] -= count
        tracker.lag[0] += count * self._block_size
        state.spectra_are_stale[0] = True
        source_rows = np.arange(len(self._row_partitions)) + count * self._channel_count
        clipped_rows = source_rows.clip(0, len(source_rows) - 1)
        for statistic in state.prior:
            statistic[:] = statistic[clipped_rows]
        for kalman in state.filters:
            for rows in (kalman.weights, kalman.variances, kalman.prior_variances):
                rows[:] = rows[clipped_rows]
                rows[source_rows != clipped_rows] = 0
        offsets = self._row_partitions + 1 - self.peak_position[0]
        attenuation_db = np.maximum(-config.rise_db * offsets, config.decay_db * offsets)
        self._set_profile(10 ** (-attenuation_db / 10) + config.profile_floor)

    def _set_profile(self, powers: Array) -> None:
        self._state.prior.profile[:] = powers / powers.sum()
