"""Ramps up the output, detects control that adds noise, and backs off.

The controller's estimate of the disturbance relies on the model, so it cannot expose a wrong one.
The supervisor compares the error with a baseline measured while the output is muted. The noise may
have changed since, so it backs off only after a new baseline confirms it; once control has reduced
the noise, only after a sequence of on, off and on again.
"""

import math
from collections import deque
from enum import Enum, auto
from typing import NamedTuple


class BackOffLevel(NamedTuple):
    # On the output. A gain g acts as a leakage of 1 / g - 1, which keeps the adaptation stable up
    # to a phase error of arccos(1 - 1 / g): 90 degrees at 1, 104 at 0.8 and 180 at 0.5.
    gain: float
    # The default algorithm gives up bands where the model's power gain, over its mean, is lower.
    min_effort_weight: float


BACK_OFF_LEVELS = (
    BackOffLevel(1.0, 1e-6),
    BackOffLevel(1.0, 3e-3),
    BackOffLevel(0.8, 1e-2),
    BackOffLevel(0.5, 3e-2),
    BackOffLevel(0.0, 3e-2),
)
REDUCED_LEVEL, SAFE_LEVEL, MUTED_LEVEL = 2, 3, 4  # the safe one adds no noise up to 120 degrees
RELAX_WINDOWS = 48  # from the safe level to the reduced one, unless that has failed
RETRY_WINDOWS = 256  # until any other relaxation by one level; it doubles with each
MIN_RELAXED_REDUCTION = 1.6  # 2 dB; with less, the reduced level returns to the safe one
# Gain increments per window. A quick start makes a wrong model evident within a few windows.
START_RAMP, SAFE_RAMP, RELAX_RAMP = 1 / 2, 1 / 4, 1 / 32

MIN_REDUCTION = 1.25  # 1 dB; control that achieves this is never harmful
MODEL_TOLERANCE = 2.0  # of the disturbance's power that the model implies over the measured one
MIN_ANTI_NOISE_RATIO = 1e-3  # to the error; a weaker output did not cause that error
MAX_EXTRAPOLATION = 2.0  # of a baseline, to a stronger reference
BASELINE_COUNT = 8
# A voice or a bang at the microphone also raises the error. If the error exceeds the disturbance,
# the anti-noise is at most twice the error. So a window with more suspends the test for a while.
MAX_HARMFUL_ANTI_NOISE_RATIO, HOLDOFF_WINDOWS = 4.0, 8
SEVERE_AMPLIFICATION = 4.0  # 6 dB, the most that a phase error causes at first; it mutes at once
# A band that diverges raises both the error and the output, by these factors over the best window.
DIVERGENCE_ERROR_GROWTH, DIVERGENCE_OUTPUT_GROWTH = 8.0, 4.0
BEST_ERROR_GROWTH = 1.01  # per window, so that an old best window is replaced


class WindowPowers(NamedTuple):
    """Mean powers over one window, each summed over its channels."""

    reference: float
    output: float
    error: float
    anti_noise: float  # at the microphones, according to the model


class Phase(Enum):
    SETTLE = auto()  # muted, while the anti-noise decays
    MEASURE = auto()  # muted, for a baseline
    CONFIRM = auto()  # on again, after a baseline that was quieter than control
    CONTROL = auto()


class Supervisor:
    """A state machine that advances once per window, and selects the output's gain."""

    _gain: float  # where the ramp has arrived; it applies while the output is on
    _holdoff_windows: int
    _has_reduced_noise: bool
    _best_error: float  # over the baseline
    _best_output: float  # over the reference, in the same window

    def __init__(self) -> None:
        self.phase, self.level = Phase.MEASURE, 0
        self.is_ramping = False  # whether `gain` is to be approached over a whole window
        self._baselines: deque[WindowPowers] = deque(maxlen=BASELINE_COUNT)
        self._suspect: WindowPowers | None = None
        self._has_overload, self._previous_reference = False, 0.0
        self._failed_level, self._retry_windows, self._harmless_windows = 0, RETRY_WINDOWS, 0
        self._restart_ramp(Phase.MEASURE)

    @property
    def gain(self) -> float:
        return self._gain if self.phase in (Phase.CONFIRM, Phase.CONTROL) else 0.0

    @property
    def baseline_power(self) -> float:
        """The power of the loudest recent baseline; infinite while muted."""
        return max(each.error for each in self._baselines) if self.gain else math.inf

    def advance(self, powers: WindowPowers, has_level_jump: bool, has_overload: bool) -> float:
        """Take one window. On backing off, return the error's power over the baseline; else 0."""
        previous_reference, self._previous_reference = self._previous_reference, powers.reference
        if self.phase is not Phase.MEASURE:  # the disturbance may stem from the previous window
            powers = powers._replace(reference=max(powers.reference, previous_reference))
        self.is_ramping = False
        if has_level_jump:
            self._restart_ramp(Phase.SETTLE if powers.output else Phase.MEASURE)
        elif self.phase is Phase.SETTLE:
            self.phase = Phase.MEASURE
        elif self.phase is Phase.MEASURE:
            self._baselines.append(powers)
            suspect, self._suspect, self.phase = self._suspect, None, Phase.CONTROL
            if not self._gain:
                self._raise_gain()
            elif suspect and self._is_harmful(suspect):
                if self._has_overload or not self._has_reduced_noise:
                    return self._back_off(suspect)
                self.phase = Phase.CONFIRM
        elif self.phase is Phase.CONFIRM and self._is_harmful(powers):
            return self._back_off(powers)
        else:
            self._supervise_control(powers, has_overload)
        return 0.0

    def _supervise_control(self, powers: WindowPowers, has_overload: bool) -> None:
        """Start a baseline if control may be harmful; otherwise continue towards full gain."""
        baseline = self._predict_baseline(powers.reference)
        self._holdoff_windows -= 1
        self._has_reduced_noise |= MIN_RELAXED_REDUCTION * powers.error < baseline
        is_harmless = powers.anti_noise > MAX_HARMFUL_ANTI_NOISE_RATIO * powers.error
        if is_harmless and self._has_reduced_noise:
            self._holdoff_windows = HOLDOFF_WINDOWS
        if is_diverging := self._detect_divergence(powers, baseline):
            self._holdoff_windows = self._harmless_windows = 0
            self.level = max(self.level, 1)
        is_suspect = self._holdoff_windows <= 0 and self._compute_min_baseline(powers) > baseline
        if has_overload or is_suspect:
            self.phase, self._suspect, self._has_overload = Phase.SETTLE, powers, has_overload
            return
        self.phase = Phase.CONTROL
        is_effective = MIN_RELAXED_REDUCTION * powers.error <= baseline or not powers.output
        self._update_level(is_effective and not is_diverging)
        if powers.output or not self._gain:
            self._raise_gain()
        else:  # the ramp waits for weights
            self.is_ramping = True

    def _detect_divergence(self, powers: WindowPowers, baseline: float) -> bool:
        """Track the best window at full gain; return whether error and output have outgrown it."""
        if not baseline or not powers.output or self._gain < BACK_OFF_LEVELS[self.level].gain:
            return False
        error, output = powers.error / baseline, powers.output / powers.reference
        self._best_error *= BEST_ERROR_GROWTH
        if error < self._best_error:
            self._best_error, self._best_output = error, output
        has_grown = error > DIVERGENCE_ERROR_GROWTH * self._best_error
        return has_grown and output > DIVERGENCE_OUTPUT_GROWTH * self._best_output

    def _compute_min_baseline(self, powers: WindowPowers) -> float:
        """Return the least uncontrolled power at which a window counts as harmless.

        An optimal residual is orthogonal to the anti-noise, so their powers sum to the disturbance.
        At the safe level the model is not trusted, and control must reduce the noise.
        """
        if powers.anti_noise <= MIN_ANTI_NOISE_RATIO * powers.error:
            return 0.0
        implied = (powers.error + powers.anti_noise) / MODEL_TOLERANCE
        if self.level == SAFE_LEVEL and self._harmless_windows >= HOLDOFF_WINDOWS:
            implied = max(implied, powers.error)
        return min(implied, MIN_REDUCTION * powers.error)

    def _predict_baseline(self, reference: float) -> float:
        """Return the highest uncontrolled power that the baselines predict for ``reference``."""
        predictions = [
            each.error * min(reference / each.reference, MAX_EXTRAPOLATION)
            for each in self._baselines
            if each.reference
        ]
        return max(predictions, default=0.0)

    def _is_harmful(self, powers: WindowPowers) -> bool:
        """Whether ``powers`` exceed the last baseline, also after scaling by the reference."""
        baseline = self._baselines[-1]
        if not baseline.reference or not baseline.error:
            return False
        scale = max(powers.reference / baseline.reference, 1.0)
        return self._compute_min_baseline(powers) > scale * baseline.error

    def _raise_gain(self) -> None:
        is_relaxed = self._gain >= BACK_OFF_LEVELS[SAFE_LEVEL].gain
        increment = (RELAX_RAMP if is_relaxed else SAFE_RAMP) if self.level else START_RAMP
        self._gain = min(self._gain + increment, BACK_OFF_LEVELS[self.level].gain)
        self.is_ramping = True

    def _restart_ramp(self, phase: Phase) -> None:
        self.phase, self._gain, self._suspect, self._holdoff_windows = phase, 0.0, None, 0
        self._best_error = self._best_output = math.inf
        self._has_reduced_noise = False

    def _back_off(self, powers: WindowPowers) -> float:
        self._failed_level, self._harmless_windows = self.level, 0
        amplification = powers.error / self._baselines[-1].error
        is_severe = self.level >= SAFE_LEVEL or amplification > SEVERE_AMPLIFICATION
        self.level = MUTED_LEVEL if is_severe else SAFE_LEVEL
        self._restart_ramp(Phase.SETTLE)
        return amplification

    def _update_level(self, is_effective: bool) -> None:
        """Relax the level when that is due, or undo a relaxation that does not reduce the noise."""
        self._harmless_windows += 1
        is_retry = self.level != SAFE_LEVEL or self._failed_level >= REDUCED_LEVEL
        if self.level == REDUCED_LEVEL and not is_effective:
            self._failed_level, self.level, self._harmless_windows = self.level, SAFE_LEVEL, 0
        elif self._harmless_windows >= (self._retry_windows if is_retry else RELAX_WINDOWS):
            self._retry_windows = (
                self._retry_windows * (1 + is_retry) if self.level else RETRY_WINDOWS
            )
            self.level, self._harmless_windows = max(self.level - 1, 0), 0
            self._best_error = math.inf
