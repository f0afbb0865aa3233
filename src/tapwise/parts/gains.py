"""Gains: the per-tap multipliers of the step size.

``gain(weight)`` returns one tap's gain; ``fill(gains)`` writes all gains, if they depend on one
another. With ``shares = True`` the engine normalises them to sum to 1.
"""

from dataclasses import dataclass
from typing import ClassVar

from numpy import uintp  # an unsigned index needs no wraparound check

from tapwise.ops import Value, abs2, log1p, maximum, minimum, otherwise, ratio, sqrt, where
from tapwise.parts.followers import INACTIVE_GAIN_FLOOR, PerPeak
from tapwise.parts.protocols import Setting, State, resolve_setting
from tapwise.validation import require_in_range, require_integer, require_non_negative

# Up to this ratio of 1-norm to peak, the published floor already gives the inactive taps about 40%
# of the total gain: 5 / (5 + 8).
_SPARSE_TAP_COUNT = 8.0


@dataclass(frozen=True)
class Uniform:
    """A gain of 1 on every tap."""

    def gain(self, weight: Value) -> Value:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class Proportionate:
    """PNLMS gains: proportional to ``|w|``, with a floor, so large weights converge faster.

    Parameters
    ----------
    floor
        Gain of an inactive tap relative to the largest. By default ``5 / taps``.
    least_peak
        Lower bound on the largest weight magnitude (δ_p). The papers use 0.01, which suits only
        systems with a gain near 1.
    mean_floor
        If given, every gain is also at least ``mean_floor * (norm1 - 8 peak) / taps``. That leaves
        sparse systems alone; on a dense one every tap converges at nearly the rate of NLMS.
    """

    shares: ClassVar[bool] = True
    floor: Setting = None
    least_peak: float = 0.0
    mean_floor: float | None = None

    def __post_init__(self) -> None:
        resolve_setting(self, "floor", None)
        resolve_setting(self, "mean_floor", None)
        require_non_negative(least_peak=self.least_peak)

    def gain(self, weight: Value, peak: Value, norm1: Value, taps: Value) -> Value:
        return maximum(abs(weight), _compute_min_gain(self, peak, norm1 * (1 / taps), taps))


def _compute_min_gain(part: Value, peak: Value, mean: Value, taps: Value) -> Value:
    """Compute an inactive tap's gain from the ``peak`` and ``mean`` of the unfloored gains."""
    largest = maximum(peak, part.least_peak)
    floor = otherwise(part.floor, INACTIVE_GAIN_FLOOR / taps) * where(largest > 0, largest, 1.0)
    return _apply_mean_floor(floor, part.mean_floor, mean - peak * (_SPARSE_TAP_COUNT / taps))


def _apply_mean_floor(floor: Value, multiple: Value | None, mean: Value) -> Value:
    if multiple is None:  # resolved at compile time, so that ``mean`` is then not computed
        return floor
    return maximum(floor, multiple * mean)


@dataclass(frozen=True, kw_only=True)
class MuLaw(Proportionate):
    """MPNLMS gains: proportional to ``log(1 + compression |w|)``, which speeds up small weights.

    By default ``compression`` is 1000 divided by the largest weight magnitude.
    """

    compression: Setting = None

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_setting(self, "compression", PerPeak(number=1000.0))

    def gain(self, weight: Value, peak: Value, norm1: Value, taps: Value) -> Value:
        largest, mean = log1p(self.compression * peak), log1p(self.compression * norm1 * (1 / taps))
        min_gain = _compute_min_gain(self, largest, mean, taps)
        return maximum(log1p(self.compression * abs(weight)), min_gain)


@dataclass(frozen=True, kw_only=True)
class BlockProportionate(Proportionate):
    """Gains proportional to the 2-norm of each ``block`` of taps, for block-sparse systems."""

    constants: ClassVar[tuple[str, ...]] = ("block",)
    block: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer(1, block=self.block)

    def fill(self, gains: Value, weights: Value, channels: int, taps: Value) -> None:
        if channels == 1:  # with a constant stride and block, LLVM vectorises the loop
            _fill_block_norms(gains, weights, self.block, 1)
        else:
            _fill_block_norms(gains, weights, self.block, channels)
        peak = total = 0.0
        for tap in range(len(gains)):
            peak, total = maximum(peak, gains[tap]), total + gains[tap]
        min_gain = _compute_min_gain(self, peak, total / taps, taps)
        for tap in range(len(gains)):
            gains[tap] = maximum(gains[tap], min_gain)


def _fill_block_norms(norms: Value, weights: Value, block: int, channels: int) -> None:
    """Write to each tap of ``norms`` the 2-norm of its channel's block of ``weights``."""
    block_count, remainder = divmod(len(weights) // channels, block)
    for channel in range(channels):
        for index in range(block_count):
            _fill_block_norm(norms, weights, index * block * channels + channel, block, channels)
        _fill_block_norm(
            norms, weights, block_count * block * channels + channel, remainder, channels
        )


def _fill_block_norm(norms: Value, weights: Value, start: int, length: int, stride: int) -> None:
    energy = 0.0
    for lag in range(length):
        energy += abs2(weights[uintp(start + lag * stride)])
    for lag in range(length):
        norms[uintp(start + lag * stride)] = sqrt(energy)


@dataclass(frozen=True, kw_only=True)
class Blended:
    """IPNLMS gains, from uniform at ``balance = -1`` towards proportionate at 1."""

    balance: float = -0.5

    def __post_init__(self) -> None:
        require_in_range(-1, 1, "[)", balance=self.balance)

    def gain(self, weight: Value, norm1: Value, taps: Value) -> Value:
        return (1 - self.balance) / (2 * taps) + abs(weight) * ratio(1 + self.balance, 2 * norm1)


@dataclass(frozen=True, kw_only=True)
class LargestInputs:
    """M-max: update the ``active`` taps with the largest inputs. Ties go to the lowest lag."""

    active: int

    def __post_init__(self) -> None:
        require_integer(1, active=self.active)

    def start(self) -> State:
        return (0.0,)

    def advance(self, state: State, regressor: Value) -> State:
        """Find the ``active``-th largest input power, which a sample moves by one rank at most."""
        threshold, rank = state[0], min(self.active, len(regressor))
        while True:
            above_count, at_least_count, next_higher, next_lower = 0, 0, 1e300, -1.0
            for tap in range(len(regressor)):
                power = abs2(regressor[tap])
                above_count += power > threshold
                at_least_count += power >= threshold
                next_higher = minimum(next_higher, where(power > threshold, power, 1e300))
                next_lower = maximum(next_lower, where(power < threshold, power, -1.0))
            candidate = next_lower if at_least_count < rank else threshold
            candidate = next_higher if above_count >= rank else candidate
            if candidate == threshold or (above_count <= rank <= at_least_count + 1):
                return (candidate,)
            threshold = candidate

    def fill(self, gains: Value, regressor: Value, state: State) -> None:
        threshold, excess_count = state[0], -self.active
        for tap in range(len(regressor)):
            is_selected = abs2(regressor[tap]) >= threshold
            gains[tap], excess_count = is_selected, excess_count + is_selected
        tap = len(regressor)
        while excess_count > 0 and tap > 0:
            tap -= 1
            if abs2(regressor[tap]) == threshold:
                gains[tap], excess_count = 0, excess_count - 1


@dataclass(frozen=True, kw_only=True)
class Sequential:
    """Sequential partial updates: at sample n, the lags equal to n modulo ``period`` adapt."""

    period: int

    def __post_init__(self) -> None:
        require_integer(1, 1 << 31, period=self.period)

    def fill(self, gains: Value, channels: int, count: Value) -> None:
        for tap in range(len(gains)):
            gains[tap] = 0
        for lag in range(int(count) % self.period, len(gains) // channels, self.period):
            for channel in range(channels):
                gains[lag * channels + channel] = 1
