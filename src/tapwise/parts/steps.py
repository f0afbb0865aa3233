"""Step rules. An update is scaled by ``rate()``, and divided by ``norm()`` if there is one."""

import math
from dataclasses import dataclass

from tapwise.ops import Value, abs2, conj, maximum, minimum, otherwise, ratio, where
from tapwise.parts.followers import InputLevel, RelativeRate
from tapwise.parts.protocols import Setting, State, resolve_setting
from tapwise.validation import require_in_range, require_positive


@dataclass(frozen=True, kw_only=True)
class Constant:
    """A fixed step. For LMS it must stay below ``2 / ((taps + 2) * input power)``."""

    size: float

    def __post_init__(self) -> None:
        require_positive(step=self.size)

    def rate(self) -> Value:
        return self.size


@dataclass(frozen=True, kw_only=True)
class Normalized:
    """The NLMS step: ``size`` divided by the regressor's energy plus ``eps``.

    Parameters
    ----------
    size
        The fraction of the error that one update removes, between 0 and 2. Near 1 converges
        fastest; smaller values give a lower steady-state error.
    eps
        The regularisation, which limits noise amplification at low input levels. By default it is
        estimated from the input level.
    """

    size: float = 0.5
    eps: Setting = None

    def __post_init__(self) -> None:
        require_in_range(0, 2, "()", step=self.size)
        resolve_setting(self, "eps", InputLevel(), zero=True)

    def rate(self) -> Value:
        return self.size

    def norm(self, energy: Value) -> Value:
        return energy + self.eps


@dataclass(frozen=True, kw_only=True)
class SelfRegularized(Normalized):
    """A normalised step whose regularisation adapts by gradient descent (GNGD).

    It starts from ``eps`` and moves at the rate ``adaptation``, never below a tenth of ``eps``.
    By default both are estimated from the signals.

    ``max_increase`` limits its growth per sample, in multiples of ``eps``. The gradient falls with
    the square of the regularisation, so one large increase at an onset would stall the filter.
    """

    adaptation: Setting = None
    max_increase: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_setting(self, "adaptation", RelativeRate(), zero=True)
        resolve_setting(self, "max_increase", None)

    def start(self) -> State:
        return 1.0, 0.0, 0.0, 0.0

    def advance(self, state: State, error: Value, energy: Value, overlap: Value) -> State:
        eps_factor, previous_real, previous_imag, previous_energy = state
        product = conj(error) * overlap
        correlation = product.real * previous_real - product.imag * previous_imag
        gradient = ratio(self.size * correlation, (previous_energy + eps_factor * self.eps) ** 2)
        increase = -ratio(self.adaptation * gradient, self.eps)
        increase = minimum(increase, otherwise(self.max_increase, increase))
        eps_factor = maximum(eps_factor + increase, 0.1)
        return eps_factor, error.real, error.imag, energy

    def norm(self, energy: Value, state: State) -> Value:  # type: ignore[override]
        return energy + state[0] * self.eps


@dataclass(frozen=True, kw_only=True)
class ErrorControlled:
    """A variable step that starts at ``size`` and converges near ``gain / (window * (1 - decay))``.

    ``step <- min(size, decay * step + gain * |e|² / (P * min(n + 1, window)))``, where P is the
    error power, averaged with ``smoothing``. This is our reconstruction of the function-controlled
    rule, which the paper on the l0 leaky LMS uses but does not print.
    """

    size: float = 0.02
    decay: float = 0.99
    gain: float = 0.004
    smoothing: float = 0.99
    window: float = 200.0

    def __post_init__(self) -> None:
        require_positive(step=self.size, gain=self.gain, window=self.window)
        require_in_range(0, 1, "[)", decay=self.decay, smoothing=self.smoothing)

    def start(self) -> State:
        return self.size, self.size, 0.0, 0.0

    def advance(self, state: State, error: Value) -> State:
        _, step, power, count = state
        error_power = abs2(error)
        power = where(
            count > 0, self.smoothing * power + (1 - self.smoothing) * error_power, error_power
        )
        count = minimum(count + 1, self.window)
        next_step = self.decay * step + ratio(self.gain * error_power, count * power)
        return step, minimum(next_step, self.size), power, count

    def rate(self, state: State) -> Value:
        return state[0]


@dataclass(frozen=True, kw_only=True)
class Bounded(ErrorControlled):
    """`ErrorControlled`, limited to ``1 / energy`` so that no update overshoots the error."""

    def norm(self, energy: Value, state: State) -> Value:
        return maximum(1.0, state[0] * energy)


@dataclass(frozen=True, kw_only=True)
class NormalizedErrorControlled(Normalized):
    """The rule of `ErrorControlled` on a normalised step, which falls from ``size`` to ``final``.

    ``step <- min(size, step + (final * |e|² / P - step) / (memory * taps))``. The time constant
    scales with the number of taps, as the convergence time does.
    """

    size: float = 1.0
    final: float = 0.25
    memory: float = 8.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range(0, self.size, "(]", final=self.final)
        require_in_range(1, math.inf, "[)", memory=self.memory)

    def start(self) -> State:
        return self.size, self.size, 0.0

    def advance(self, state: State, error: Value, energy: Value, taps: Value) -> State:
        _, step, power = state
        power = 0.99 * power + 0.01 * (abs2(error) + 1e-200)
        target_step = self.final * (abs2(error) + 1e-200) / power
        rate = ratio(energy, (energy + self.eps) * (self.memory * taps))  # 0 during pauses
        next_step = step + (target_step - step) * rate
        return step, minimum(next_step, self.size), power

    def rate(self, state: State) -> Value:  # type: ignore[override]
        return state[0]
