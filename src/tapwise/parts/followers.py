"""Settings estimated from the signals, so that scaling x or d only scales the result."""

from dataclasses import dataclass

from tapwise.ops import Value, abs2, exp, maximum, minimum, ratio, sqrt, where
from tapwise.parts.protocols import State
from tapwise.validation import require_non_negative, require_positive

# The gain of an inactive tap relative to the largest gain, times the number of taps.
INACTIVE_GAIN_FLOOR = 5.0

_MEDIAN_GROWTH = 1.03  # 60 dB in 230 samples
_INITIAL_MEDIAN_GROWTH = 1.25  # 60 dB in 31 samples
# At 8 medians the default correntropy kernel has fallen to a quarter; a Gaussian never gets there.
_JUMP_POWER_RATIO = 8.0**2
_JUMP_LEVEL_GROWTH = _MEDIAN_GROWTH**2
_JUMP_LEVEL_DECAY = _JUMP_LEVEL_GROWTH ** (-0.4 / 0.6)  # in equilibrium, 40% of samples are above
_JUMP_WARMUP_SAMPLES = 8.0  # their peak initialises the quantile
_JUMP_AVERAGING_RATE = 1 / 4000
_JUMP_LEVEL_FLOOR = 1e-4  # of the mean power: the quantile recovers from silence in 160 samples
_WIDENING_GROWTH = 1.01  # 9 dB during the 100 samples of a speech onset; 86 dB in 1000
_MAX_WIDENING = 1e50
_LEVEL_DECAY_RATE = 1 / 16000
_LOW_LEVEL_RATIO = 0.01  # below this fraction of its peak, the input is paused or attenuated
_LOW_LEVEL_TIMEOUT_SAMPLES = 4000.0

INITIAL_LEVEL_STATE = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, kw_only=True)
class ErrorScale:
    """A robust error scale: ``multiple`` times the running median of ``|e|``.

    The median grows geometrically while errors stay large, so a path change causes no stall.

    The median bounds the errors that misalignment causes only if they are the majority. If most of
    the power of x, or of its first difference, lies in isolated jumps (pulses, edges, bursts),
    those errors are as rare as impulses. The scale is then widened while a jump is in the
    regressor, and robust at all other samples.

    The widening factor starts at the jump's power relative to the detection threshold, so the
    gradual onset of a sustained signal, such as speech, admits no impulses. It grows for as long as
    jumps dominate, because the median says nothing of the modes that only the jumps excite.
    """

    multiple: float = 5.0

    def __post_init__(self) -> None:
        require_positive(multiple=self.multiple)

    def start(self) -> State:
        return 0.0, -_JUMP_WARMUP_SAMPLES, 0.0, 0.0, 0.0, 0.0, 1.0

    def advance(
        self,
        state: State,
        error: Value,
        energy: Value,
        innovation: Value,
        newest_power: Value,
        taps: Value,
        count: Value,
    ) -> State:
        median, countdown = state[0], state[1]
        # While the delay line fills, the error rises abruptly at the system's first active tap.
        is_filling = (count > 0) & (count < taps)
        growth = where(is_filling, _INITIAL_MEDIAN_GROWTH, _MEDIAN_GROWTH)
        decay = where(is_filling, 1 / _INITIAL_MEDIAN_GROWTH, 1 / _MEDIAN_GROWTH)
        magnitude = abs(error)
        updated = where(median > 0, median * where(magnitude > median, growth, decay), magnitude)
        # Errors during zero input do not predict the errors that follow it.
        median = where(minimum(magnitude, energy) > 0, updated, median)
        edge, edge_level, edge_excess = _measure_jump(state[2], state[3], innovation, countdown)
        pulse, pulse_level, pulse_excess = _measure_jump(
            state[4], state[5], newest_power, countdown
        )
        jump = maximum(edge, pulse)
        widening = minimum(maximum(state[6] * _WIDENING_GROWTH, jump), _MAX_WIDENING)
        widening = where(maximum(edge_excess, pulse_excess) > 0, widening, 1.0)
        # The countdown runs up to 0 during the warm-up, and down to 0 after each jump.
        countdown = maximum(countdown - 1, minimum(countdown + 1, 0.0))
        countdown = where(jump > 0, taps, countdown)
        return median, countdown, edge_level, edge_excess, pulse_level, pulse_excess, widening

    def value(self, state: State) -> Value:
        return maximum(state[0] * (self.multiple * where(state[1] > 0, state[6], 1.0)), 1e-100)


def _measure_jump(level: Value, excess: Value, power: Value, countdown: Value) -> State:
    """Return the ratio of ``power`` to the jump threshold, and the new state.

    The ratio is 0 unless ``power`` is a jump in a signal that is dominated by jumps.
    ``level`` tracks the 60% quantile of ``power``, which is nonzero for a random binary signal, at
    the rate of `ErrorScale`. ``excess`` is the mean power in jumps minus that in other samples.
    """
    threshold = _JUMP_POWER_RATIO * level
    is_jump = (power > threshold) & (countdown >= 0)
    excess = excess + (where(is_jump, power, -power - 1e-200) - excess) * _JUMP_AVERAGING_RATE
    rate = where(power > level, _JUMP_LEVEL_GROWTH, _JUMP_LEVEL_DECAY)
    floor = where(countdown < 0, power, _JUMP_LEVEL_FLOOR * abs(excess))
    jump = where(is_jump & (excess > 0), power / (threshold + 1e-200), 0.0)
    return jump, maximum(level * rate, floor), excess


def update_input_level(state: State, energy: Value, target: Value) -> State:
    """Track the peak of the regressor's ``energy``, which is the first item of ``state``.

    The peak decays only while the power of ``target`` has fallen in proportion to ``energy``. Low
    input with a high target power is a pause, during which the target contains only noise.
    """
    energy_peak, target_peak, target_power, low_level_count = state
    target_power = target_power + (abs2(target) + 1e-200 - target_power) / 32
    explained_fraction = minimum(1.0, ratio(2 * energy * target_peak, target_power * energy_peak))
    decay_weight = explained_fraction * explained_fraction
    is_low = energy < _LOW_LEVEL_RATIO * energy_peak
    low_level_count = where(is_low, low_level_count + decay_weight, 0.0)
    has_timed_out = low_level_count > _LOW_LEVEL_TIMEOUT_SAMPLES
    decay = where(has_timed_out, 0.0, 1 - decay_weight * _LEVEL_DECAY_RATE)
    energy_peak = maximum(energy_peak * decay, energy)
    target_peak = maximum(target_peak * decay, where(energy > 0.1 * energy_peak, target_power, 0.0))
    return energy_peak, target_peak, target_power, low_level_count


@dataclass(frozen=True, kw_only=True)
class InputLevel:
    """The fraction ``share`` of the regressor's peak energy, held during pauses of the input."""

    share: float = 0.01

    def __post_init__(self) -> None:
        require_positive(share=self.share)

    def start(self) -> State:
        return INITIAL_LEVEL_STATE

    def advance(self, state: State, energy: Value, target: Value) -> State:
        return update_input_level(state, energy, target)

    def value(self, state: State) -> Value:
        return self.share * state[0]


@dataclass(frozen=True, kw_only=True)
class TapNoise:
    """``multiple`` times the standard deviation that gradient noise gives an inactive weight."""

    multiple: float = 1.5

    def __post_init__(self) -> None:
        require_positive(multiple=self.multiple)

    def start(self) -> State:
        return (0.0,)

    def advance(
        self, state: State, score: Value, progress: Value, power: Value, taps: Value
    ) -> State:
        # The variance grows by one weight's squared update, and decays at its convergence rate.
        update_variance = abs2(score) * ratio(progress * progress, power * taps * taps)
        return (state[0] * maximum(0.0, 1 - progress * (2 / taps)) + update_variance,)

    def value(self, state: State) -> Value:
        return maximum(self.multiple * sqrt(state[0]), 1e-18)


@dataclass(frozen=True, kw_only=True)
class RelativeRate:
    """GNGD's adaptation rate, equal to ``rate`` at unit error power and unit regressor energy."""

    rate: float = 0.1

    def __post_init__(self) -> None:
        require_non_negative(adaptation=self.rate)

    def start(self) -> State:
        return (0.0,)

    def advance(self, state: State, error: Value) -> State:
        return (0.9 * state[0] + 0.1 * abs2(error) + 1e-200,)

    def value(self, state: State, energy: Value) -> Value:
        return self.rate * energy * (energy / state[0])


@dataclass(frozen=True, kw_only=True)
class PerPeak:
    """``number`` divided by the largest weight magnitude."""

    number: float

    def value(self, peak: Value) -> Value:
        return ratio(self.number, peak)


def compute_sparseness(taps: Value, norm1: Value, norm2: Value) -> Value:
    """Compute Hoyer's sparseness: 1 for a single nonzero weight, 0 for equal magnitudes."""
    return (sqrt(taps) - ratio(norm1, norm2)) * ratio(1.0, sqrt(taps) - 1)


@dataclass(frozen=True, kw_only=True)
class SparsenessFloor:
    """The relative gain of an inactive tap in SC-PNLMS: ``exp(-6 sparseness)``."""

    def start(self) -> State:
        return (0.0,)

    def advance(self, state: State) -> State:
        return (state[0] + 1,)

    def value(self, state: State, taps: Value, norm1: Value, norm2: Value) -> Value:
        floor = exp(-6 * compute_sparseness(taps, norm1, norm2))
        return where((state[0] > taps) & (norm2 > 0), floor, INACTIVE_GAIN_FLOOR / taps)
