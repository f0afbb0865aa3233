"""The control loop over a stream: buffers, adaptation and supervision, window by window."""

import math

import numpy as np

from tapwise.errors import DivergenceError
from tapwise.metrics import decibels
from tapwise.ops import Array
from tapwise.tasks.noise_control.adaptation import EngineAdaptation, allocate_link
from tapwise.tasks.noise_control.arguments import ControllerSettings
from tapwise.tasks.noise_control.kernels import (
    FIR_WIDTH,
    GENERATE_OUTPUT,
    RUN_LOOP,
    STATUS,
    LoopConfig,
    LoopState,
    WindowMeters,
)
from tapwise.tasks.noise_control.supervisor import (
    BACK_OFF_LEVELS,
    BackOffLevel,
    Supervisor,
    WindowPowers,
)
from tapwise.tasks.results import Finding
lazy from tapwise.tasks.noise_control.least_squares import BlockLeastSquares

MIN_WINDOW_LENGTH = 512  # samples over which the supervisor averages a power
SETTLED_ENERGY = 0.99  # fraction of the model's energy that one window covers
FADE_SAMPLES = 64  # to mute the output for a baseline, and to restore it
# Weights that fit only sensor noise would amplify a reference that starts suddenly. So a sample
# this far above the recent peak, which decays per window, mutes the output until a new baseline.
LEVEL_JUMP_RATIO, PEAK_DECAY = 8.0, 0.97
_NO_LINK = allocate_link()


class ControlLoop:
    """The state of a controller. With a ``plant``, it also simulates that secondary path."""

    def __init__(
        self, model: Array, settings: ControllerSettings, plant: Array | None = None
    ) -> None:
        mics, speakers, _ = model.shape
        settings.require_size(mics, speakers)
        taps, references = int(settings.taps), int(settings.references)
        plant = model[..., :0] if plant is None else plant
        interval = settings.resolve_update_interval()
        energy = np.square(model / np.abs(model).max()).sum(axis=(0, 1)).cumsum()
        settling_length = int(np.searchsorted(energy, SETTLED_ENERGY * energy[-1]))
        self._window_length = -(-max(MIN_WINDOW_LENGTH, settling_length) // interval) * interval
        self._index = history_length = max(taps, model.shape[2], plant.shape[2])
        self._config = config = LoopConfig(
            history_length, interval, bool(settings.modified), settings.algorithm is None,
            float(settings.output_limit or math.inf), model[..., ::-1].copy(),
            plant[..., ::-1].copy(),
        )  # fmt: skip

        channels = speakers * references
        row_counts = references, speakers, mics, mics, mics * channels
        self._buffer = np.zeros((sum(row_counts), history_length + self._window_length + FIR_WIDTH))
        reference, output, error, target, filtered = np.split(
            self._buffer, np.cumsum(row_counts)[:-1]
        )
        status = np.zeros(1, STATUS)
        self._state = state = LoopState(
            np.zeros((channels, taps)), reference, output, error, target,
            filtered.reshape(mics, channels, -1), np.zeros(mics), status.view(float),
        )  # fmt: skip
        self._status = status[0]
        self._status["limiter_gain"] = 1
        self._status["reference_bound"] = self._status["baseline_power"] = math.inf
        self._status["gain"] = self._status["target_gain"] = not settings.back_off
        self._supervisor = Supervisor() if settings.back_off else None
        self._adaptation = (
            BlockLeastSquares(config, state)
            if settings.algorithm is None
            else EngineAdaptation(settings.algorithm, config, state)
        )
        self._link = getattr(self._adaptation, "link", _NO_LINK)
        self._run_kernel = RUN_LOOP.bind(config, state, self._link, 0, 0, False)
        self._settings, self._reference_peak = settings, 0.0
        self.sample_count = 0
        self.findings: dict[str, Finding] = {}  # the latest of each code

    @property
    def weights(self) -> Array:
        """A copy of the impulse responses, shaped (loudspeakers, references, taps)."""
        state = self._state
        return state.weights[:, ::-1].reshape(len(state.output), len(state.reference), -1).copy()

    @property
    def level(self) -> BackOffLevel:
        return BACK_OFF_LEVELS[self._supervisor.level if self._supervisor else 0]

    def generate_output(self, reference: Array) -> Array:
        """Return the output for the next samples with the current weights, to be given to `run`."""
        start, length = self._config.history_length, reference.shape[1]
        history = self._state.reference[:, self._index - start : self._index]
        padded = np.concatenate([history, reference, np.zeros((len(history), FIR_WIDTH))], axis=1)
        output = np.zeros((len(self._state.output), padded.shape[1]))
        GENERATE_OUTPUT(self._config, self._state, padded, output, start, start + length)
        return output[:, start : start + length]

    def run(
        self, reference: Array, error: Array, played: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the output and the residual. With a plant, ``error`` is the disturbance.

        ``played`` is the output, if `generate_output` has already computed it.
        """
        state, config, length = self._state, self._config, reference.shape[1]
        output, residual = np.empty((len(state.output), length)), np.empty(error.shape)
        window_end, first = config.history_length + self._window_length, 0
        while first < length:
            start, is_compiled = self._index, bool(self._link.addresses[0])
            boundary = window_end
            if not is_compiled:
                boundary = start + 1 + (window_end - start - 1) % config.update_interval
            stop = min(boundary, start + length - first)
            block, segment = np.s_[:, first : first + stop - start], np.s_[:, start:stop]
            state.reference[segment], state.error[segment] = reference[block], error[block]
            if played is not None:
                state.output[segment] = played[block]
            self._index = self._run_kernel(
                config, state, self._link, start, stop, played is not None
            )
            output[block], residual[block] = state.output[segment], state.error[segment]
            first += self._index - start
            self.sample_count += self._index - start
            try:
                if self._link.code[0]:
                    raise DivergenceError("")
                if stop == boundary and not is_compiled:
                    self._adaptation.adapt(
                        stop - config.update_interval, stop, self.level.min_effort_weight
                    )
            except DivergenceError:
                raise DivergenceError(
                    f"the controller diverged by sample {first - 1}; use a smaller step, a"
                    " normalised algorithm such as tw.nlms(), or the default algorithm",
                    first - 1,
                ) from None
            if stop == window_end:
                self._finish_window()
        return output, residual

    def _finish_window(self) -> None:
        """Supervise the window that has ended, and move its end to the history."""
        self._index, length = self._config.history_length, self._window_length
        self._buffer[:, : self._index] = self._buffer[:, length : length + self._index]
        self._buffer[:, self._index :] = 0
        values = self._state.status[-len(WindowMeters._fields) :]
        meters, values[:] = WindowMeters(*values.tolist()), 0
        if meters.limited_count > length / 2:
            limit = self._settings.output_limit
            self.findings["output_limited"] = Finding(
                "output_limited",
                f"output_limit={limit:g} held the output down, last near sample"
                f" {self.sample_count}, which limits the reduction. Raise it if the loudspeaker"
                " allows.",
                output_limit=limit,
                sample=self.sample_count,
            )
        if self._supervisor:
            self._supervise(self._supervisor, meters)

    def _supervise(self, supervisor: Supervisor, meters: WindowMeters) -> None:
        status, length = self._status, self._window_length
        powers = WindowPowers(*[energy / length for energy in meters[-len(WindowPowers._fields) :]])
        flags = bool(meters.has_level_jump), bool(meters.has_overload)
        if amplification := supervisor.advance(powers, *flags):
            self.findings["backed_off"] = self._describe_back_off(float(decibels(amplification)))
            self._adaptation.restart()
            self._link = getattr(self._adaptation, "link", _NO_LINK)
            self._state.weights[:] = 0
        self._reference_peak = max(meters.reference_peak, PEAK_DECAY * self._reference_peak)
        status["reference_bound"] = LEVEL_JUMP_RATIO * self._reference_peak
        status["baseline_power"] = supervisor.baseline_power
        status["target_gain"] = gain = supervisor.gain
        ramp_step = abs(gain - status["gain"]) / length
        status["gain_step"] = ramp_step if supervisor.is_ramping else 1 / FADE_SAMPLES

    def _describe_back_off(self, change_db: float) -> Finding:
        gain = self.level.gain
        action = f"cut its gain to {gain:g}" if gain else "muted its output"
        step_advice = ", or use a smaller step" * (self._settings.algorithm is not None)
        return Finding(
            "backed_off",
            f"Control changed the noise by {change_db:+.1f} dB near sample {self.sample_count},"
            f" against the model's prediction, so the controller {action}. The model of the"
            " secondary path is probably wrong in sign, delay or gain: measure it again with"
            f" tw.identify{step_advice}.",
            change_db=change_db,
            gain=gain,
            sample=self.sample_count,
        )
