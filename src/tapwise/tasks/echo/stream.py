"""The echo canceller of one microphone: buffering, and the alignment logic between segments."""

import math
from dataclasses import dataclass

import numpy as np

from tapwise.ops import Array
from tapwise.tasks.echo.alignment import DelaySearch, FilterWindow
from tapwise.tasks.echo.config import DEFAULT_CONFIG, EchoConfig
from tapwise.tasks.echo.loop import (
    DELAY,
    DETECTION,
    ECHO_ENERGY,
    LINEAR_ENERGY,
    MAIN_ERROR_ENERGY,
    MIC_ENERGY,
    compute_block_size,
    compute_latency,
    create_state,
    process_samples,
)
from tapwise.tasks.echo.realignment import PathCheckpoint
from tapwise.tasks.echo.suppressor import NEAR_END_PROBABILITY

_UNDETECTED, _UNCONFIRMED, _CONFIRMED = 0.0, 0.5, 1.0  # values of the `DETECTION` element
_NO_SAMPLES = np.frombuffer(b"")  # read-only, so that the kernel accepts read-only input too


class SampleQueue:
    """A FIFO of multichannel samples, with amortised constant cost per sample."""

    def __init__(self, channel_count: int) -> None:
        self._buffer = np.zeros((channel_count, 0), np.float32)
        self._start = self.size = 0

    @property
    def samples(self) -> Array:
        return self._buffer[:, self._start : self._start + self.size]

    def append(self, block: Array) -> None:
        new_size = self.size + block.shape[-1]
        if self._start + new_size > self._buffer.shape[1]:
            buffer = np.empty((len(self._buffer), 4 * new_size), np.float32)
            buffer[:, : self.size] = self.samples
            self._buffer, self._start = buffer, 0
        self._buffer[:, self._start + self.size : self._start + new_size] = block
        self.size = new_size

    def pop(self, max_count: int) -> Array:
        """Remove at most ``max_count`` samples, and return a view of them."""
        count, start = min(max_count, self.size), self._start
        self._start, self.size = start + count, self.size - count
        return self._buffer[:, start : start + count]


@dataclass
class StreamStatus:
    mic_index: int  # where the next microphone sample is written
    far_deficit: int = 0  # samples by which the far end is behind; they are filled in on arrival
    is_playing: bool = False  # otherwise the next far-end sample is simultaneous with the mic's
    backlog_lead: int = 0  # queued samples that the backlog search looks ahead
    echo_evidence: float = 0.0  # the CUSUM that confirms a delay
    detection_energy: float = 0.0  # of the loudest microphone segment before a delay estimate
    miss_count: int = 0  # segments with a microphone signal since a search last had a peak
    mic_energy: float = 0.0  # this and the next are averages over segments of far-end single talk
    linear_energy: float = 0.0


class EchoStream:
    """Runs the compiled loop on validated signals, and aligns the far end between segments.

    ``suppress`` selects the output. ``detect`` runs the suppressor even if its output is not used,
    for the sake of `near_end_probability`. Microphone samples after the first ``mic_length`` are
    padding that flushes the latency, and their values are ignored.
    """

    def __init__(
        self,
        sample_rate: float,
        channel_count: int,
        *,
        highpass: bool,
        suppress: bool,
        detect: bool = False,
        mic_length: float = math.inf,
        config: EchoConfig = DEFAULT_CONFIG,
    ) -> None:
        self._config, self._sample_rate = config, sample_rate
        self.search, self.long_delay_search, self.backlog_search = (
            DelaySearch(config.delay_search, sample_rate, channel_count) for _ in range(3)
        )
        block_size = compute_block_size(config, sample_rate)
        offset = config.delay_search.long_delay_offset * sample_rate
        self._long_delay_offset = round(offset / block_size) * block_size
        self.history_size = self.search.history_size + self._long_delay_offset
        self.state = state = create_state(
            config,
            sample_rate,
            channel_count,
            self.history_size,
            highpass=highpass,
            runs_suppressor=bool(suppress or detect),
            suppresses=bool(suppress),
            mic_length=mic_length,
        )
        self.window = FilterWindow(config.window, state)
        segment_size = len(state.mic) - self.history_size
        self.checkpoint = PathCheckpoint(
            config.realignment, sample_rate, state, self.window, segment_size
        )
        self._deferred_index = self.history_size + config.deferred_block_count * block_size
        self.queue = SampleQueue(channel_count)
        self.status = StreamStatus(self.history_size)
        self.latency = compute_stream_latency(sample_rate, suppress=suppress)
        self.max_deficit = config.realignment.max_jitter * sample_rate
        # Bound once, since matching the state's types costs as much as processing a block.
        self._kernel = process_samples.bind(state, _NO_SAMPLES, _NO_SAMPLES, np.zeros(0), 0, 0, 0)

    @property
    def delay(self) -> int | None:
        """The lag of the strongest echo, once the filter has confirmed it."""
        estimate = self.state.delay_estimate
        return round(estimate[DELAY]) if estimate[DETECTION] == _CONFIRMED else None

    @property
    def peak_lag(self) -> int | None:
        """The lag of the cross-correlation's peak, confirmed or not."""
        estimate = self.state.delay_estimate
        return round(estimate[DELAY]) if estimate[DETECTION] else None

    @property
    def drift_ppm(self) -> float | None:
        return None if self.delay is None else 1e6 * float(self.state.tracker.mean_drift[0])

    @property
    def near_end_probability(self) -> float:
        return float(self.state.suppressor.decisions[NEAR_END_PROBABILITY])

    def process_samples(
        self, far: Array | None, mic: Array, output: Array, highpassed: Array | None = None
    ) -> None:
        """Fill ``output``, and ``highpassed`` with the high-passed ``mic``, `latency` samples late.

        ``far`` is as long as ``mic``. If it is None, the far end is taken from `queue`. ``output``
        is contiguous float64.
        """
        state, status, offset = self.state, self.status, 0
        mic = np.ascontiguousarray(mic, float)
        if far is not None and (self.queue.size or status.far_deficit):
            self.queue.append(far)
            far = None
        while offset < len(mic):
            start = status.mic_index
            stop = status.mic_index = min(start + len(mic) - offset, self._get_next_boundary())
            chunk = slice(offset, offset := offset + stop - start)
            if far is None:
                far_range = self._dequeue_far(start, stop)
            else:
                state.far[:, start:stop], far_range = far[..., chunk], (start, stop)
            self._kernel(state, _NO_SAMPLES, mic[chunk], output[chunk], start, *far_range)
            if highpassed is not None:
                highpassed[chunk] = state.mic[start - self.latency : stop - self.latency]
            if stop == len(state.mic):
                self._finish_segment()
            elif stop == self._deferred_index:
                self._run_deferred_search()

    def _get_next_boundary(self) -> int:
        """Return the next buffer index at which the alignment logic has work."""
        has_work = self.checkpoint.status.has_coarse_lag or self.queue.size
        if has_work and self.status.mic_index < self._deferred_index:
            return self._deferred_index
        return len(self.state.mic)

    def try_direct_call(self, far: Array, mic: Array, output: Array) -> bool:
        """Do `process_samples` in one kernel call if possible, and return whether it was done.

        The arguments are contiguous float64 vectors of one length, whose values are not validated.
        Python's overhead would otherwise be a third of the cost of a 10 ms block.
        """
        status = self.status
        start, stop = status.mic_index, status.mic_index + len(mic)
        if (
            stop >= len(self.state.mic)
            or self.queue.size
            or status.far_deficit
            or self.checkpoint.status.has_coarse_lag
            or len(self.state.far) > 1
        ):
            return False
        if is_done := self._kernel(self.state, far, mic, output, start, start, stop):
            status.mic_index = stop
        return is_done

    def _dequeue_far(self, start: int, stop: int) -> tuple[int, int]:
        """Fill the far-end buffer up to ``stop`` from the queue; return the range that is new.

        Missing samples are zero until they arrive. Then they overwrite those zeros, so jitter
        does not change the delay. After a longer gap, playback counts as having stopped.
        """
        state, status = self.state, self.status
        far_start = start - status.far_deficit
        samples = self.queue.pop(stop - far_start)
        far_stop = far_start + samples.shape[1]
        state.far[:, far_start:far_stop] = samples
        state.far[:, far_stop:stop] = 0
        if samples.size:
            status.is_playing = True
            state.spectra_are_stale[0] |= status.far_deficit > 0
        status.is_playing &= stop - far_stop <= self.max_deficit
        status.far_deficit = stop - far_stop if status.is_playing else 0
        return (far_start, far_stop) if samples.size or status.is_playing else (stop, stop)

    def _finish_segment(self) -> None:
        """Update the alignment, and move the newest samples to the start of the buffers."""
        state = self.state
        segment_size = len(state.mic) - self.history_size
        if state.delay_estimate[DETECTION]:
            state.delay_estimate[DELAY] += segment_size * state.tracker.drift[0]
        self._update_echo_statistics()
        if self.checkpoint.check_segment():  # one search at a time bounds a call's duration
            self.checkpoint.search_coarse_lag(self.queue.samples)
        else:
            self._search_delay()
        if state.delay_estimate[DETECTION]:
            self.window.restore_drift_margin()
        state.segment_energies[:] = 0
        self.status.mic_index = self.history_size
        for signal in (*state.far, state.mic):
            signal[: self.history_size] = signal[segment_size:]
        # Only the last 0.25 s of the outputs is read again.
        start = self.history_size - self.search.history_size // 4
        for signal in (state.linear_output, state.suppressed_output):
            signal[start : self.history_size] = signal[start + segment_size :]

    def _run_deferred_search(self) -> None:
        """Run the search that would make the call at the end of the segment too long."""
        if self.checkpoint.status.has_coarse_lag:
            self._recover_from_jump()
        else:
            self._search_backlog()

    def _update_echo_statistics(self) -> None:
        """Confirm the delay estimate once the main filter removes power, and average the ERLE."""
        config, status, estimate = self._config, self.status, self.state.delay_estimate
        energies = self.state.segment_energies.tolist()
        mic, error = energies[MIC_ENERGY], energies[MAIN_ERROR_ENERGY]
        if estimate[DETECTION] != _CONFIRMED and mic and error:
            search = config.delay_search
            step = min(math.log(mic / error), search.confirmation_step) - search.confirmation_slack
            evidence = max(status.echo_evidence + step, 0.0)
            status.echo_evidence = min(evidence, 2 * search.confirmation_threshold)
            if estimate[DETECTION] and evidence > search.confirmation_threshold:
                estimate[DETECTION] = _CONFIRMED
        is_single_talk = self.near_end_probability < 0.5
        if is_single_talk and energies[ECHO_ENERGY] > config.erle.min_echo_ratio * mic:
            status.mic_energy += config.erle.rate * (mic - status.mic_energy)
            linear_energy = energies[LINEAR_ENERGY]
            status.linear_energy += config.erle.rate * (linear_energy - status.linear_energy)

    def _recover_from_jump(self) -> None:
        """Restore the checkpointed path at the shift where it matches the microphone, if any."""
        state, checkpoint = self.state, self.checkpoint
        jump = checkpoint.refine_jump(self.queue.samples, self.status.mic_index)
        if jump is None:
            return
        delay = checkpoint.saved["delay_estimate"][DELAY] + jump
        jump += self._consume_backlog(delay)
        checkpoint.restore_filters(jump)
        state.segment_energies[:] = 0  # they are of the misaligned filters
        state.tracker.lag[0] = min(state.tracker.lag[0], state.tracker.max_lag)
        shortfall = state.tracker.min_lag - state.tracker.lag[0]
        if shortfall > 0:
            self.window.shift_partitions(math.ceil(shortfall / len(state.spectrum)))
        if abs(jump) > len(state.spectrum):
            self._reset_searches()

    def _search_delay(self) -> None:
        state, estimate = self.state, self.state.delay_estimate
        is_detected = bool(estimate[DETECTION])
        if not (is_detected and self.checkpoint.status.has_candidate):  # else the filter fits
            lag = self.search.update_estimate(state.far, state.mic, is_detected=is_detected)
            offset = self._long_delay_offset
            if self.search.schedule.elapsed_segments and self._may_have_long_delay():
                far = state.far[:, :-offset]
                lag = self.long_delay_search.update_estimate(far, state.mic, is_detected=True)
                lag = None if lag is None else lag + offset
            if lag is not None:
                self._set_delay(lag)
            self._withdraw_spurious_delay()
        if estimate[DETECTION] and (count := self._consume_backlog(estimate[DELAY])):
            estimate[DELAY] += count
            state.tracker.lag[0] = min(state.tracker.lag[0] + count, state.tracker.max_lag)

    def _withdraw_spurious_delay(self) -> None:
        """Discard a delay estimate that neither the filter nor the later searches support.

        Unrelated tonal signals correlate by chance, and an estimate keeps the suppressor active.
        """
        config, status, estimate = self._config.delay_search, self.status, self.state.delay_estimate
        energy = float(self.state.segment_energies[MIC_ENERGY])
        is_long = estimate[DELAY] >= self._long_delay_offset
        search = self.long_delay_search if is_long else self.search
        if estimate[DETECTION] == _UNDETECTED:
            status.detection_energy = max(status.detection_energy, energy)
        if estimate[DETECTION] != _UNCONFIRMED or search.schedule.has_peak:
            status.miss_count = 0
        elif energy > config.min_miss_level_ratio * status.detection_energy:
            status.miss_count += 1
            if status.miss_count >= config.max_miss_count and not status.echo_evidence:
                estimate[:] = 0, _UNDETECTED

    def _may_have_long_delay(self) -> bool:
        """Whether the first search keeps failing, or the delay is beyond its range already."""
        schedule = self.search.schedule
        is_failing = schedule.failure_count > 4 and not schedule.has_candidate
        is_explained = self.delay is not None and self.delay < self._long_delay_offset
        return is_failing and not is_explained

    def _search_backlog(self) -> None:
        """Search for an echo of samples that are still queued, as when the mic started late."""
        config, status, state = self._config.delay_search, self.status, self.state
        if (
            self.queue.size < config.max_lead * self._sample_rate
            or self.checkpoint.status.has_candidate
        ):
            return
        step = round(config.backlog_step * self._sample_rate)
        if not -step / 2 <= status.backlog_lead - self.queue.size <= 2 * step:
            status.backlog_lead = self.queue.size + step // 2
            self.backlog_search.reset(is_detected=False)
            return  # a backlog that keeps changing is audio that was queued ahead of playback
        lead, size = status.backlog_lead, self.search.history_size
        queued = self.queue.samples[:, max(lead - size, 0) : lead]
        far = np.zeros((len(queued), size), np.float32)
        history_count = max(size - lead, 0)
        far[:, :history_count] = state.far[:, status.mic_index - history_count : status.mic_index]
        far[:, history_count:][:, : queued.shape[1]] = queued
        lag = self.backlog_search.update_estimate(
            far, state.mic[: status.mic_index], is_detected=self.delay is not None
        )
        if lag is not None and -self.queue.size <= lag - lead < 0:
            self._set_delay(lag - lead + self._consume_backlog(lag - lead))

    def _reset_searches(self) -> None:
        for search in (self.search, self.long_delay_search):
            search.reset(is_detected=self.delay is not None)

    def _set_delay(self, lag: int) -> None:
        estimate = self.state.delay_estimate
        self.window.align_to_peak(lag, is_first=estimate[DETECTION] == _UNDETECTED)
        estimate[:] = lag, max(estimate[DETECTION], _UNCONFIRMED)

    def _consume_backlog(self, delay: float) -> int:
        """Advance the far end if an echo at ``delay`` would precede it; return by how much."""
        config, far = self._config.realignment, self.state.far[:, : self.status.mic_index]
        if not self.queue.size or delay >= config.min_queued_delay * self._sample_rate:
            return 0
        samples = self.queue.pop(round(config.queued_delay * self._sample_rate - delay))
        buffer_size = far.shape[1]
        kept_count = max(buffer_size - samples.shape[1], 0)
        far[:] = np.hstack([far, samples[:, -buffer_size:]])[:, -buffer_size:]
        empty = np.zeros(0)  # with no microphone samples, the kernel only applies the high-pass
        self._kernel(self.state, empty, empty, empty, buffer_size, kept_count, buffer_size)
        self.state.spectra_are_stale[0] = True
        self._reset_searches()
        return samples.shape[1]


def compute_stream_latency(sample_rate: float, *, suppress: bool) -> int:
    block_size = compute_block_size(DEFAULT_CONFIG, sample_rate)
    return compute_latency(block_size) + bool(suppress) * block_size
