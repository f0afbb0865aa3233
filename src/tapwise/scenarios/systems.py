"""Unknown systems: deterministic, drawn for each trial, or time-varying."""

import math
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from tapwise import limits
from tapwise.errors import ParameterError
from tapwise.scenarios.constraints import (
    convert_vector,
    freeze_vector,
    require_arguments,
    require_power,
    stack_trials,
)
from tapwise.scenarios.kernels import draw_gaussian
from tapwise.validation import (
    convert_samples,
    require_in_range,
    require_integer,
    require_type,
    suggest_name,
)

type ResponseBlocks = Iterator[tuple[int, NDArray[Any]]]
type SystemLike = System | ArrayLike | Callable[[Generator], ArrayLike]
TapDistribution = Literal["signs", "gaussian", "ones"]

MAX_BLOCK_COEFFICIENTS = 1 << 19  # of a time-varying system, in memory at once
FADING_SINUSOIDS = 32  # per tap; E|h|⁴ is then within 1/64 of a Rayleigh channel's


class System(ABC):
    """An impulse response to identify. A second row, if present, filters ``conj(x)``."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of taps."""

    @property
    def is_complex(self) -> bool:
        return False

    @abstractmethod
    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        """Draw each trial's initial response, shaped ``(trials, rows, taps)``."""

    @abstractmethod
    def iter_responses(self, rng: Generator, trials: int, samples: int) -> ResponseBlocks:
        """Yield consecutive ``(length, responses)``, shaped (trials, rows, taps, 1 or length)."""


class TimeInvariantSystem(System):
    """A system that is constant within a trial."""

    def iter_responses(self, rng: Generator, trials: int, samples: int) -> ResponseBlocks:
        yield samples, self.draw(rng, trials)[..., np.newaxis]


class DeterministicSystem(TimeInvariantSystem):
    """A system that is the same in every trial."""

    @abstractmethod
    def _build_weights(self) -> ArrayLike: ...

    @cached_property
    def weights(self) -> NDArray[Any]:
        """The optimal ``Filter.weights``: one row of taps, or two if widely linear."""
        weights = np.array(self._build_weights())
        weights.flags.writeable = False
        return weights

    @property
    def shape(self) -> tuple[int, int]:
        rows, taps = np.atleast_2d(self.weights).shape
        return rows, taps

    @property
    def is_complex(self) -> bool:
        return self.weights.ndim == 2 or np.iscomplexobj(self.weights)

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return np.tile(self.weights, (trials, 1, 1))


@dataclass(frozen=True)
class Fixed(DeterministicSystem):
    """A given impulse response. An array is accepted in its place wherever a system is."""

    response: Sequence[complex] | NDArray[Any]

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "response", freeze_vector("system", self.response, limits.MAX_TAPS)
        )

    def _build_weights(self) -> ArrayLike:
        return self.response


def convert_system(system: SystemLike) -> System:
    """Return ``system``, wrapped in `Fixed` or `CallableSystem` if an array or a function."""
    if isinstance(system, System):
        return system
    if callable(system):
        return CallableSystem(system)
    return Fixed(convert_samples("system", system))


@dataclass(frozen=True)
class WidelyLinear(DeterministicSystem):
    """``d = h * x + g * conj(x)``, where ``h`` and ``g`` are impulse responses, unconjugated."""

    h: Sequence[complex] | NDArray[Any]
    g: Sequence[complex] | NDArray[Any]

    def __post_init__(self) -> None:
        for name in ("h", "g"):
            object.__setattr__(
                self, name, freeze_vector(name, getattr(self, name), limits.MAX_TAPS)
            )
        if len(self.h) != len(self.g):
            raise ParameterError(
                f"h has {len(self.h)} taps but g has {len(self.g)}; pad the shorter with zeros"
            )

    def _build_weights(self) -> ArrayLike:
        return np.array([self.h, self.g], complex)


@cache
def _load_g168_responses() -> dict[str, NDArray[np.float64]]:
    """Read the impulse responses of G.168 Annex D, by model name."""
    table = tomllib.loads(files("tapwise.scenarios").joinpath("g168.toml").read_text("utf-8"))
    return {model: path["gain"] * np.array(path["integers"]) for model, path in table.items()}


@dataclass(frozen=True)
class G168(DeterministicSystem):
    """A line echo path of ITU-T Recommendation G.168, Annex D, sampled at 8 kHz.

    Parameters
    ----------
    model
        From ``"D.2"`` to ``"D.9"``; they have 64 to 128 taps.
    delay, taps
        Zeros before the path, and the length with zeros after it; by default there are none.
    """

    model: str = "D.2"
    delay: int = field(default=0, kw_only=True)
    taps: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.model not in list(_load_g168_responses()):
            models = ", ".join(_load_g168_responses())
            raise ParameterError(f"G.168 has no model {self.model!r}; choose from {models}")
        length = len(_load_g168_responses()[self.model])
        require_integer(0, limits.MAX_TAPS - length, delay=self.delay)
        if self.taps is not None:
            require_integer(self.delay + length, limits.MAX_TAPS, taps=self.taps)

    def _build_weights(self) -> ArrayLike:
        response = _load_g168_responses()[self.model]
        return np.pad(
            response, (self.delay, self.taps - self.delay - len(response) if self.taps else 0)
        )


@dataclass(frozen=True, kw_only=True)
class DecayingEcho(DeterministicSystem):
    """``exp(-k / decay) cos(frequency k)`` for ``length`` taps after ``delay``, of unit energy."""

    taps: int = 256
    delay: int = 32
    decay: float = 8.61
    length: int = 64
    frequency: float = 1.1

    def __post_init__(self) -> None:
        require_integer(0, delay=self.delay)
        require_integer(1, length=self.length)
        require_integer(self.delay + self.length, limits.MAX_TAPS, taps=self.taps)
        require_in_range(0.01, np.inf, decay=self.decay)
        require_in_range(0, np.pi, frequency=self.frequency)

    def _build_weights(self) -> ArrayLike:
        lags = np.arange(self.length)
        response = np.exp(-lags / self.decay) * np.cos(self.frequency * lags)
        trailing_zeros = self.taps - self.delay - self.length
        return np.pad(response / np.linalg.norm(response), (self.delay, trailing_zeros))


@dataclass(frozen=True, kw_only=True)
class _RandomSystem(TimeInvariantSystem):
    """A system whose active taps are drawn for each trial."""

    taps: int
    values: TapDistribution = "gaussian"
    is_complex: bool = False

    def __post_init__(self) -> None:
        require_type(bool, "True or False", is_complex=self.is_complex)
        require_integer(1, limits.MAX_TAPS, taps=self.taps)
        if self.values not in get_args(TapDistribution):
            suggestion = suggest_name(str(self.values), get_args(TapDistribution))
            raise ParameterError(f"values cannot be {self.values!r}; {suggestion}")

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.taps

    def _draw_blocks(
        self, rng: Generator, trials: int, block_count: int, length: int
    ) -> NDArray[Any]:
        """Draw responses with ``block_count`` disjoint blocks of ``length`` active taps."""
        slot_count = self.taps - block_count * (length - 1)  # each block counted as one tap
        slot_indices = np.sort(rng.random((trials, slot_count)).argsort()[:, :block_count])
        starts = slot_indices + (length - 1) * np.arange(block_count)
        tap_indices = (starts[..., np.newaxis] + np.arange(length)).reshape(trials, -1)
        responses = np.zeros((trials, self.taps), complex if self.is_complex else float)
        np.put_along_axis(responses, tap_indices, self._draw_values(rng, tap_indices.shape), axis=1)
        return responses[:, np.newaxis]

    def _draw_values(self, rng: Generator, shape: tuple[int, ...]) -> NDArray[Any]:
        """Draw active tap values from the distribution ``values``, one response per last axis."""
        if self.values == "ones":
            return np.exp(2j * np.pi * rng.random(shape)) if self.is_complex else np.ones(shape)
        values = rng.standard_normal((*shape[:-1], shape[-1] * (1 + self.is_complex)))
        if self.values == "signs":
            values = np.copysign(1 / math.sqrt(values.shape[-1]), values)
        else:
            values /= np.linalg.norm(values, axis=-1, keepdims=True)
        return values.view(complex) if self.is_complex else values


@dataclass(frozen=True, kw_only=True)
class Sparse(_RandomSystem):
    """A system with ``active`` nonzero taps at random indices.

    Parameters
    ----------
    values
        ``"signs"``: each is ±1/√active. ``"gaussian"``: Gaussian, scaled to unit total energy.
        ``"ones"``: each is 1.
    is_complex
        Makes the taps circular with the same magnitudes: QPSK, complex Gaussian or random phase.
    """

    active: int
    values: TapDistribution = "signs"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer(1, self.taps, active=self.active)

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return self._draw_blocks(rng, trials, self.active, 1)


@dataclass(frozen=True, kw_only=True)
class BlockSparse(_RandomSystem):
    """``blocks`` blocks of ``length`` active taps at random indices; otherwise as `Sparse`."""

    blocks: int = 1
    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer(1, self.taps, length=self.length)
        require_integer(1, self.taps // self.length, blocks=self.blocks)

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return self._draw_blocks(rng, trials, self.blocks, self.length)


@dataclass(frozen=True, kw_only=True)
class Dense(_RandomSystem):
    """Every tap active; otherwise as `Sparse`."""

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return self._draw_values(rng, (trials, 1, self.taps))


@dataclass(frozen=True)
class Switching(System):
    """A sequence of ``systems`` that changes at the sample indices ``at``.

    Random systems are redrawn, so listing one twice gives a new path. Short ones are zero-padded.
    """

    systems: Sequence[System]
    at: Sequence[int] = field(kw_only=True)

    def __post_init__(self) -> None:
        require_type(Sequence, "[first, second]", systems=self.systems)
        object.__setattr__(self, "systems", tuple(map(convert_system, self.systems)))
        object.__setattr__(self, "at", tuple(self.at if np.iterable(self.at) else [self.at]))
        if len(self.at) != len(self.systems) - 1:
            raise ParameterError(
                f"there are {len(self.systems)} systems and {len(self.at)} samples in at; "
                "give one sample for each system after the first"
            )
        if any(isinstance(system, Switching) for system in self.systems):
            raise ParameterError("Switching systems cannot be nested; list all systems in one")
        for previous, index in pairwise([0, *self.at]):
            require_integer(previous + 1, at=index)

    @property
    def shape(self) -> tuple[int, int]:
        rows, taps = zip(*(system.shape for system in self.systems), strict=True)
        return max(rows), max(taps)

    @property
    def is_complex(self) -> bool:
        return any(system.is_complex for system in self.systems)

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return self._pad_responses(self.systems[0].draw(rng, trials))

    def iter_responses(self, rng: Generator, trials: int, samples: int) -> ResponseBlocks:
        spans = pairwise([0, *self.at, samples])
        for system, (start, stop) in zip(self.systems, spans, strict=True):
            for length, responses in system.iter_responses(rng, trials, stop - start):
                yield length, self._pad_responses(responses)

    def _pad_responses(self, responses: NDArray[Any]) -> NDArray[Any]:
        """Zero-pad the rows and taps of ``responses`` to ``self.shape``."""
        trials, rows, taps, *time_axis = responses.shape
        padded = np.zeros((trials, *self.shape, *time_axis), responses.dtype)
        padded[:, :rows, :taps] = responses
        return padded


@dataclass(frozen=True)
class Drifting(System):
    """A random walk: each active tap gains a Gaussian increment of ``variance`` per sample."""

    system: System
    variance: float = field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "system", convert_system(self.system))
        require_type(TimeInvariantSystem, "an array or tw.systems.Sparse(...)", system=self.system)
        require_power(variance=self.variance)

    @property
    def shape(self) -> tuple[int, int]:
        return self.system.shape

    @property
    def is_complex(self) -> bool:
        return self.system.is_complex

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        return self.system.draw(rng, trials)

    def iter_responses(self, rng: Generator, trials: int, samples: int) -> ResponseBlocks:
        initial = self.draw(rng, trials)
        active = initial != 0
        current = initial[active]
        max_length = max(1, MAX_BLOCK_COEFFICIENTS // initial.size)
        for start in range(0, samples, max_length):
            length = min(max_length, samples - start)
            walks = np.column_stack(
                [current, self._draw_increments(rng, len(current), length)]
            ).cumsum(axis=1)
            responses = np.zeros((*initial.shape, length), initial.dtype)
            responses[active], current = walks[:, :-1], walks[:, -1]
            yield length, responses

    def _draw_increments(self, rng: Generator, taps: int, length: int) -> NDArray[Any]:
        if self.is_complex:
            return draw_gaussian(rng, self.variance / 2, (taps, 2 * length)).view(complex)
        return draw_gaussian(rng, self.variance, (taps, length))


@dataclass(frozen=True)
class Fading(System):
    """A mobile radio channel: each active tap of ``system`` fades independently (Clarke's model).

    A tap ``h`` becomes ``h (√K + g(n)) / √(K + 1)``, of the same mean power. The scattered part
    ``g`` is circular, with the autocorrelation ``J₀(2π doppler lag)``.

    Parameters
    ----------
    doppler
        The maximum Doppler shift, in cycles per sample.
    k_factor
        The power ratio K of the line-of-sight part to the scattered part: 0 is Rayleigh fading.
    """

    system: System
    doppler: float = field(kw_only=True)
    k_factor: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "system", convert_system(self.system))
        require_type(TimeInvariantSystem, "an array or tw.systems.Sparse(...)", system=self.system)
        require_in_range(0, 0.5, doppler=self.doppler)
        require_power(k_factor=self.k_factor)

    @property
    def shape(self) -> tuple[int, int]:
        return self.system.shape

    @property
    def is_complex(self) -> bool:
        return True

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        profile = self.system.draw(rng, trials)
        scattered = draw_gaussian(rng, 0.5, (*profile.shape, 2)).view(complex)[..., 0]
        return profile * self._add_line_of_sight(scattered)

    def iter_responses(self, rng: Generator, trials: int, samples: int) -> ResponseBlocks:
        profile = self.system.draw(rng, trials)
        active = profile != 0
        shape = np.count_nonzero(active), 1, FADING_SINUSOIDS
        # One angle of arrival in each sector, so that every trial covers the Doppler spectrum.
        angles = np.pi / FADING_SINUSOIDS * (np.arange(FADING_SINUSOIDS) + rng.random(shape))
        frequencies, phases = self.doppler * np.cos(angles), rng.random(shape)
        # With n = row * side + column, the sum of sinusoids is a product of two small matrices.
        side = math.isqrt(max(1, min(samples, MAX_BLOCK_COEFFICIENTS // profile.size)))
        offsets = np.arange(side)[:, np.newaxis]
        column_phasors = np.exp(2j * np.pi * frequencies * offsets).mT / math.sqrt(FADING_SINUSOIDS)
        for start in range(0, samples, side**2):
            length = min(side**2, samples - start)
            row_phasors = np.exp(2j * np.pi * (phases + frequencies * (start + side * offsets)))
            scattered = (row_phasors @ column_phasors).reshape(-1, side**2)[:, :length]
            responses = np.zeros((*profile.shape, length), complex)
            responses[active] = profile[active][:, np.newaxis] * self._add_line_of_sight(scattered)
            yield length, responses

    def _add_line_of_sight(self, scattered: NDArray[Any]) -> NDArray[Any]:
        return (math.sqrt(self.k_factor) + scattered) / math.sqrt(self.k_factor + 1)


@dataclass(frozen=True)
class CallableSystem(TimeInvariantSystem):
    """The impulse response that ``function(rng)`` returns for each trial.

    A bare function is accepted in its place wherever a system is.
    """

    function: Callable[[Generator], ArrayLike]

    def __post_init__(self) -> None:
        require_arguments(self.function, "system", "rng")

    @cached_property
    def _example(self) -> NDArray[Any]:
        return convert_vector("system(rng)", self.function(np.random.default_rng(0)))

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self._example)

    @property
    def is_complex(self) -> bool:
        return np.iscomplexobj(self._example)

    def draw(self, rng: Generator, trials: int) -> NDArray[Any]:
        rows = (self.function(rng) for _ in range(trials))
        return stack_trials("system(rng)", rows, self.shape[1], self.is_complex)[:, np.newaxis]


KINDS: dict[str, type[System]] = {
    "fixed": Fixed,
    "widely_linear": WidelyLinear,
    "g168": G168,
    "decaying_echo": DecayingEcho,
    "sparse": Sparse,
    "block_sparse": BlockSparse,
    "dense": Dense,
    "switching": Switching,
    "drifting": Drifting,
    "fading": Fading,
}

__all__ = [
    "G168",
    "KINDS",
    "BlockSparse",
    "CallableSystem",
    "DecayingEcho",
    "Dense",
    "DeterministicSystem",
    "Drifting",
    "Fading",
    "Fixed",
    "Sparse",
    "Switching",
    "System",
    "TapDistribution",
    "TimeInvariantSystem",
    "WidelyLinear",
]
