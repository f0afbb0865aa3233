"""Recovery from delay jumps, by matched filtering with the last converged echo path.

A stall or a lost frame shifts the echo but leaves the room unchanged. So the path is checkpointed
while the ERLE is high, and after a mismatch its echo estimate is compared with the microphone at
every shift. That gives the jump to a fraction of a sample, and no weight has to be relearned.
The search has a decimated and a full-rate stage, which run in different calls of a live stream.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from tapwise.dsp.convolution import compute_moving_sum
from tapwise.dsp.fft import FftPlan
from tapwise.dsp.spectrum_kernels import copy_row
from tapwise.jit import Kernel
from tapwise.ops import Array
from tapwise.tasks.echo.alignment import FilterWindow, decimate_boxcar
from tapwise.tasks.echo.combiner import MAIN
from tapwise.tasks.echo.config import RealignmentConfig
from tapwise.tasks.echo.kalman import compute_taps
from tapwise.tasks.echo.loop import ECHO_ENERGY, MAIN_ERROR_ENERGY, MIC_ENERGY, CancellerState

_PREEMPHASIS = 0.9  # flattens speech, whose low frequencies would match at every pitch period


@dataclass
class RealignmentStatus:
    has_candidate: bool = False  # a snapshot that the next segment must validate
    has_checkpoint: bool = False
    checkpoint_age: int = 0  # in segments
    checkpoint_energy: float = 0.0  # of the microphone
    remaining_attempts: int = 0
    has_coarse_lag: bool = False  # `refine_jump` is due
    coarse_lag: int = 0


class PathCheckpoint:
    """A copy of the converged filters, and the search for the shift at which they fit again."""

    def __init__(
        self,
        config: RealignmentConfig,
        sample_rate: float,
        state: CancellerState,
        window: FilterWindow,
        segment_size: int,
    ) -> None:
        self._config, self._state, self._segment_size = config, state, segment_size
        self._frame_size = round(config.frame_duration * sample_rate)
        self._max_jump = round(config.max_jump * sample_rate)
        self._decimation = max(round(sample_rate / config.coarse_sample_rate), 1)
        self._refinement_radius = round(config.refinement_radius * sample_rate)
        tracker = state.tracker
        self.live = {
            "lag": tracker.lag,
            "drift": tracker.drift,
            "mean_drift": tracker.mean_drift,
            "delay_estimate": state.delay_estimate,
            "peak_position": window.peak_position,
            "error_ratios": state.combiner.error_ratios,
            **state.prior._asdict(),
            **{
                f"{name}_{index}": getattr(kalman, name)
                for index, kalman in enumerate(state.filters)
                for name in ("weights", "variances", "prior_variances")
            },
        }
        self.candidate = {name: np.zeros_like(array) for name, array in self.live.items()}
        self.saved = {name: np.zeros_like(array) for name, array in self.live.items()}
        self.status = RealignmentStatus()
        # Bound now, so that the first jump of a live call does not wait for the compiler.
        self._taps = np.zeros(state.filters[MAIN].variances.shape, np.float32)
        self._compute_path = compute_path.bind(
            state.plan, state.far_spectra, state.spectrum, state.frame, self._taps
        )

    def check_segment(self) -> bool:
        """Checkpoint the filters if they are converged; return whether to search for a jump."""
        config, status, energies = self._config, self.status, self._state.segment_energies
        mic, error, echo = energies[MIC_ENERGY], energies[MAIN_ERROR_ENERGY], energies[ECHO_ENERGY]
        status.checkpoint_age += 1
        if error < config.converged_error_ratio * mic:
            if status.has_candidate:  # the jump may have begun late in the candidate's segment
                self.saved, self.candidate = self.candidate, self.saved
                status.has_checkpoint, status.checkpoint_age = True, 1
                status.checkpoint_energy, status.remaining_attempts = float(mic), 0
            for name, array in self.live.items():
                self.candidate[name][...] = array
            status.has_candidate = True
            return False
        status.has_candidate = False
        if not status.has_checkpoint or mic <= config.min_level_ratio * status.checkpoint_energy:
            return False
        if status.remaining_attempts:
            status.remaining_attempts -= 1
            status.has_checkpoint = status.remaining_attempts > 0  # else the room has changed
        elif error + echo > config.mismatch_ratio * mic:
            status.remaining_attempts = config.attempt_count
        return status.remaining_attempts > 0

    def search_coarse_lag(self, queued: Array) -> None:
        """Store in `status` the lag at which the checkpoint best predicts the decimated echo.

        The buffers must be full. ``queued`` holds the far-end samples that follow them.
        """
        status, saved = self.status, self.saved
        drift = saved["mean_drift"][0] * status.checkpoint_age * self._segment_size
        center = int(saved["lag"][0] + drift)
        failure_count = self._config.attempt_count - status.remaining_attempts
        if queued.shape[1] > self._max_jump and failure_count > 1 and failure_count % 2 == 0:
            center -= queued.shape[1]  # as many microphone samples may have been lost
        if lags := self._select_lags(center, self._max_jump, queued):
            errors = self._compute_errors(lags, queued, len(self._state.mic), self._decimation)
            status.coarse_lag = lags[self._decimation * int(errors.argmin())]
            status.has_coarse_lag = True

    def refine_jump(self, queued: Array, stop: int) -> float | None:
        """Return the increase of the delay if the checkpoint fits near `coarse_lag`, else None.

        The buffers end at index ``stop``. ``queued`` holds the far-end samples that follow them.
        """
        state, status, frame_size = self._state, self.status, self._frame_size
        status.has_coarse_lag = False
        lags = self._select_lags(status.coarse_lag, self._refinement_radius, queued)
        if len(lags) < 3:
            return None
        errors = self._compute_errors(lags, queued, stop, 1)
        index = int(errors[1:-1].argmin()) + 1
        before, minimum, after = errors[index - 1 : index + 2]
        if not minimum < min(self._config.matched_error_ratio, before, after):
            return None
        status.remaining_attempts = 0
        mic = _preemphasize(state.mic[:stop][-frame_size:])
        linear_error = _preemphasize(state.linear_output[: stop - state.lookahead][-frame_size:])
        if linear_error @ linear_error < minimum * (mic @ mic):
            return None  # the live filters already do better
        vertex = lags[index] - (before - after) / (2 * (before - 2 * minimum + after))
        return float(vertex - self.saved["lag"][0])

    def _select_lags(self, center: int, radius: int, queued: Array) -> range:
        """Return the lags within ``radius`` of ``center`` that the samples cover, descending."""
        # The precursor taps are nearly zero, so they may reach past the newest sample.
        precursor_size = max(int(self.saved["delay_estimate"][0] - self.saved["lag"][0]), 0)
        min_lag = max(center - radius, -queued.shape[1] - precursor_size)
        return range(min(center + radius, int(self._state.tracker.max_lag)), min_lag - 1, -1)

    def _compute_errors(self, lags: range, queued: Array, stop: int, decimation: int) -> Array:
        """Return the checkpoint's relative error power at each of ``lags[::decimation]``.

        It is measured on the pre-emphasised microphone frame that ends at index ``stop``.
        """
        state, weights = self._state, self.saved[f"weights_{MAIN}"]
        self._compute_path(state.plan, weights, state.spectrum, state.frame, self._taps)
        partitions = self._taps.reshape(-1, len(state.far), self._taps.shape[1])
        path = partitions.swapaxes(0, 1).reshape(len(state.far), -1)
        mic = state.mic[stop - self._frame_size : stop]
        start = stop - len(mic) - lags[0] - path.shape[1]
        future = queued[:, max(start - stop, 0) : max(-lags[-1], 0)]
        far = np.hstack([state.far[:, start : stop - max(lags[-1], 0)], future], dtype=np.float32)
        if decimation > 1:
            far, path, mic = (decimate_boxcar(signal, decimation) for signal in (far, path, mic))
        echo_stop = path.shape[1] + len(lags[::decimation]) - 1 + len(mic)
        size = fft.next_fast_len(echo_stop, real=True)
        spectrum = (fft.rfft(far, size) * fft.rfft(path, size)).sum(axis=0)
        echo = fft.irfft(spectrum, size)[path.shape[1] : echo_stop]
        return _compute_shifted_errors(_preemphasize(mic), _preemphasize(echo))

    def restore_filters(self, jump: float) -> None:
        """Restore the checkpoint, with its lag and its delay increased by ``jump`` samples."""
        self.saved["lag"] += jump
        self.saved["delay_estimate"][0] += jump
        for name, array in self.live.items():
            array[...] = self.saved[name]
        self._state.spectra_are_stale[0] = True
        self.status.checkpoint_age = 0


def _compute_path(
    plan: FftPlan, weights: Array, spectrum: Array, frame: Array, taps: Array
) -> None:
    """Store in ``taps`` the impulse response of each row of ``weights``."""
    for row in range(len(weights)):
        compute_taps(plan, weights[row], spectrum, frame)
        copy_row(frame, taps[row])


compute_path = Kernel(_compute_path, allocates=False)


def _preemphasize(samples: Array) -> Array:
    return samples[1:] - _PREEMPHASIS * samples[:-1]


def _compute_shifted_errors(mic: Array, echo: Array) -> Array:
    """Return ``|mic - echo[i : i + len(mic)]|² / |mic|²`` for each offset ``i``."""
    norm, size = np.linalg.norm(mic) or 1.0, fft.next_fast_len(len(echo), real=True)
    mic, echo = mic / norm, echo / norm
    correlations = fft.irfft(fft.rfft(echo, size) * fft.rfft(mic, size).conj(), size)
    energies = compute_moving_sum(np.square(echo, dtype=float), len(mic))
    return 1 + energies - 2 * correlations[: len(energies)]
