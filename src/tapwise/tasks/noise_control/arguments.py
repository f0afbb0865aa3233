"""Validates the paths, signals and settings of a noise controller."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tapwise import limits
from tapwise.algorithms import Algorithm, LatticeLeastSquares
from tapwise.algorithms.base import LINEAR, require_algorithm
from tapwise.errors import DataError, ParameterError
from tapwise.labels import unwrap_labels
from tapwise.ops import Array
from tapwise.validation import convert_samples, require_finite, require_integer, require_positive
lazy from tapwise.tasks.identify.result import Identification

type PathLike = ArrayLike | Identification

DEFAULT_TAPS = 256
_ENGINE_UPDATE_INTERVAL = 32  # from here the engines' block loops and vectorised filters apply
_MIN_SOLVER_UPDATE_INTERVAL = 128
_MAX_NONCAUSAL_ENERGY = 0.01  # fraction of an identified path; less is estimation noise


@dataclass(frozen=True, kw_only=True)
class ControllerSettings:
    """The options of `tapwise.NoiseController`."""

    taps: int
    references: int
    algorithm: Algorithm | None
    modified: bool
    output_limit: float | None
    update_interval: int | None
    back_off: bool

    def __post_init__(self) -> None:
        require_integer(1, limits.MAX_CONTROL_TAPS, taps=self.taps)
        require_integer(1, limits.MAX_CONTROL_CHANNELS, references=self.references)
        if self.output_limit is not None:
            require_positive(output_limit=self.output_limit)
        if self.update_interval is not None:
            require_integer(1, limits.MAX_CONTROL_TAPS, update_interval=self.update_interval)
        if self.algorithm is not None:
            require_algorithm(self.algorithm)
            if self.algorithm.basis != LINEAR:
                raise ParameterError(
                    "algorithm expands its input, which does not commute with the secondary path;"
                    " use a linear algorithm, and pass each term as a row of the reference"
                )

    def resolve_update_interval(self) -> int:
        """Return the interval, by default one that amortises the computation of the weights."""
        if self.update_interval is not None:
            return int(self.update_interval)
        if self.algorithm is None:
            return max(int(self.taps), _MIN_SOLVER_UPDATE_INTERVAL)
        is_lattice = isinstance(self.algorithm, LatticeLeastSquares)
        return max(int(self.taps) // 4 * is_lattice, _ENGINE_UPDATE_INTERVAL)

    def require_size(self, mics: int, speakers: int) -> None:
        """Refuse a controller whose equations or buffers would exceed the limits."""
        size = speakers * self.references * self.taps
        if self.algorithm is None and size > limits.MAX_MATRIX_TAPS:
            raise ParameterError(
                f"loudspeakers * references * taps is {size}, and the default algorithm takes at"
                f" most {limits.MAX_MATRIX_TAPS}; use fewer taps, or algorithm=tw.nlms()"
            )
        interval = self.resolve_update_interval()
        regressor_count = interval if self.algorithm is not None and mics > 1 else 1
        count = mics * max(size * regressor_count, size // self.taps * interval)
        if count > limits.MAX_CONTROL_ELEMENTS:
            raise ParameterError(
                f"one update needs {count} filtered samples (limit {limits.MAX_CONTROL_ELEMENTS});"
                " use fewer taps or channels, or a shorter update_interval"
            )


def convert_path(name: str, path: PathLike) -> Array:
    """Return ``path`` as impulse responses from lag 0, shaped (microphones, loudspeakers, lags)."""
    is_fit = hasattr(path, "response") and isinstance(path, Identification)
    array = _expand_fit(name, path) if is_fit else _convert_real(name, path)  # type: ignore[arg-type]
    if array.ndim not in (1, 3) and array.shape[:-1] != (1,):
        raise DataError(
            f"{name} must have shape (lags,) or (microphones, loudspeakers, lags), not"
            f" {array.shape}; for one loudspeaker pass {name}[:, None], and for one microphone"
            f" {name}[None]"
        )
    array = np.array(array, ndmin=3)
    if (
        max(array.shape[:2]) > limits.MAX_CONTROL_CHANNELS
        or array.shape[2] > limits.MAX_CONTROL_TAPS
    ):
        raise DataError(
            f"{name} has shape {array.shape}, over the limits of {limits.MAX_CONTROL_CHANNELS}"
            f" channels and {limits.MAX_CONTROL_TAPS} lags; lags are the last axis"
        )
    if not array.any():
        raise DataError(f"{name} is empty or zero; measure it, as with tw.identify(output, error)")
    _require_bounded(name, array.reshape(-1, array.shape[2]))
    return array


def _expand_fit(name: str, fit: Identification) -> Array:
    """Return the response of ``fit`` from lag 0."""
    response = _convert_real(name, fit.response)
    response = response.reshape(len(fit.outputs), -1, response.shape[-1])
    energies = np.square(response).sum(axis=(0, 1))
    if energies[fit.lags < 0].sum() > _MAX_NONCAUSAL_ENERGY * energies.sum():
        raise DataError(
            f"{name} responds before its input, from lag {fit.delay}; identify it from the"
            " loudspeaker signal to the error signal, recorded from the same instant"
        )
    require_integer(-np.inf, limits.MAX_CONTROL_TAPS, **{f"the delay of {name}": fit.delay})
    return np.pad(response, [(0, 0), (0, 0), (max(fit.delay, 0), 0)])[..., max(-fit.delay, 0) :]


def convert_signal(name: str, values: ArrayLike, rows: int | None, source: str) -> Array:
    """Return ``values`` shaped (rows, samples). ``source`` says what sets the number of rows.

    With several rows, a vector of that length is one sample.
    """
    array = _convert_real(name, values)
    signal = array
    if array.ndim == 1:
        signal = array[:, None] if rows == len(array) else array[None]
    if signal.ndim != 2 or len(signal) != (rows or min(len(signal), limits.MAX_CONTROL_CHANNELS)):
        raise DataError(
            f"{name} must have shape ({rows or 'channels'}, samples), not {array.shape};"
            f" time is the last axis, and {source}"
        )
    _require_bounded(name, signal)
    return signal


def _convert_real(name: str, values: object) -> Array:
    array = convert_samples(name, unwrap_labels(values))
    if array.dtype.kind == "c":
        raise DataError(f"{name} is complex, but noise control takes real signals and paths")
    return array


def _require_bounded(name: str, rows: Array) -> None:
    if not (peak := np.abs(rows).max(initial=0)) <= limits.MAX_CONTROL_AMPLITUDE:
        require_finite(name, rows[0] if len(rows) == 1 else rows)
        raise DataError(
            f"{name} reaches {peak:g} (limit {limits.MAX_CONTROL_AMPLITUDE:g}); scale it down"
        )
