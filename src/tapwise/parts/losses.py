"""Losses. ``score(e)`` is the derivative of the loss with respect to the error."""

from dataclasses import dataclass

from tapwise.ops import Value, abs2, exp, minimum, sign
from tapwise.parts.followers import ErrorScale
from tapwise.parts.protocols import MAX_ERROR_COUNT, Setting, State, resolve_setting
from tapwise.validation import require_in_range, require_integer


@dataclass(frozen=True)
class Squared:
    """Least squares, the optimal loss in Gaussian noise: ``score(e) = e``."""

    def score(self, error: Value) -> Value:
        return error


@dataclass(frozen=True)
class Absolute:
    """Least absolute deviation: ``score(e) = e / |e|``."""

    def score(self, error: Value) -> Value:
        return sign(error)


@dataclass(frozen=True)
class Fourth:
    """Least mean fourth, for sub-Gaussian noise such as uniform: ``score(e) = |e|² e``."""

    def score(self, error: Value) -> Value:
        return abs2(error) * error

    def steepness(self, error: float) -> float:
        """Return ``score(e) / e`` for errors of about the magnitude ``error``."""
        return error**2


@dataclass(frozen=True, kw_only=True)
class Kurtosis:
    """Negated kurtosis: ``score(e) = (3 s - |e|²) e``, with ``s <- forgetting s + |e|²``."""

    forgetting: float = 0.9

    def __post_init__(self) -> None:
        require_in_range(0, 1, "[)", forgetting=self.forgetting)

    def start(self) -> State:
        return (0.0,)

    def advance(self, state: State, error: Value) -> State:
        return (self.forgetting * state[0] + abs2(error),)

    def score(self, error: Value, state: State) -> Value:
        return (3 * state[0] - abs2(error)) * error

    def steepness(self, error: float) -> float:
        return (2 + self.forgetting / (1 - self.forgetting)) * error**2


@dataclass(frozen=True, kw_only=True)
class Correntropy:
    """Maximum correntropy, which rejects outliers: ``score(e) = e exp(-|e|² / (2 width²))``.

    Parameters
    ----------
    width
        Kernel width, in the units of d. Errors above about three widths are rejected, so too
        small a value stalls initial convergence. By default it is estimated from the error.
    """

    width: Setting = None

    def __post_init__(self) -> None:
        resolve_setting(self, "width", ErrorScale())

    def score(self, error: Value) -> Value:
        return error * exp(abs2(error) * (-0.5 / self.width**2))


@dataclass(frozen=True, kw_only=True)
class GeneralizedCorrentropy:
    """Correntropy with a kernel of any shape: ``score(e) = e r^(shape - 2) exp(-r^shape / 2)``.

    Here ``r = |e| / width``. A ``shape`` of 2 is `Correntropy`; larger ones suit lighter tails.
    """

    shape: float = 2.0
    width: Setting = None

    def __post_init__(self) -> None:
        require_in_range(1, 16, shape=self.shape)
        resolve_setting(self, "width", ErrorScale())

    def score(self, error: Value) -> Value:
        magnitude = minimum(abs(error) / self.width, 1e6)
        slope = magnitude ** (self.shape - 1)
        return sign(error) * (self.width * slope * exp(-0.5 * slope * magnitude))


@dataclass(frozen=True, kw_only=True)
class Huber:
    """Huber's loss: the score is the error, clipped to ``width`` (in the units of d)."""

    width: Setting = None

    def __post_init__(self) -> None:
        resolve_setting(self, "width", ErrorScale(multiple=2.0))

    def score(self, error: Value) -> Value:
        return sign(error) * minimum(abs(error), self.width)


@dataclass(frozen=True, kw_only=True)
class LogCosh:
    """A smooth `Huber`: ``score(e) = width tanh(|e| / width) e / |e|``."""

    width: Setting = None

    def __post_init__(self) -> None:
        resolve_setting(self, "width", ErrorScale(multiple=2.0))

    def score(self, error: Value) -> Value:
        decay = exp(abs(error) * (-2 / self.width))
        return sign(error) * (self.width * (1 - decay) / (1 + decay))


@dataclass(frozen=True, kw_only=True)
class ErrorEntropy:
    """Minimum error entropy: correntropy on the differences from the last ``window`` errors.

    The gradient is the mean over i of ``k(Δe) Δe conj(Δu) / 2``, with ``Δe = e(n) - e(n - i)``,
    ``Δu = u(n) - u(n - i)`` and ``k(Δe) = exp(-|Δe|² / (2 width²))``. It is independent of the mean
    of the noise. By default ``width`` is estimated from the error.
    """

    window: int = 10
    width: Setting = None

    def __post_init__(self) -> None:
        require_integer(1, MAX_ERROR_COUNT - 1, window=self.window)
        resolve_setting(self, "width", ErrorScale())

    @property
    def error_count(self) -> int:
        return self.window + 1

    def fill(self, scores: Value, errors: Value) -> None:
        scores[0] = 0
        for age in range(1, len(errors)):
            difference = errors[0] - errors[age]
            kernel = exp(abs2(difference) * (-0.5 / self.width**2))
            scores[age] = difference * kernel * (-0.5 / self.window)
            scores[0] -= scores[age]
