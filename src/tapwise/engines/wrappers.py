"""Engines that wrap others: basis expansion, mean removal and convex combination.

Each serves one filter or a batch: ``member_shape`` is () or (members,).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tapwise.algorithms import Convex, Term
from tapwise.engines.members import copy_state
from tapwise.engines.plan import Engine, WeightHistory, get_recorded_indices
from tapwise.errors import DivergenceError, ParameterError
from tapwise.jit import Kernel
from tapwise.jit.vectors import widen
from tapwise.ops import Array, abs2, conj, exp, ratio

_MEAN_WINDOW_SAMPLES = 1 << 14  # trades estimation noise against tracking of offset drift
_LOGIT, _POWER = range(2)  # indices in a combination's state
_MAX_LOGIT = 4.0  # keeps the mixing weight from 0 and 1, where its gradient vanishes


def expand_basis(x: Array, terms: tuple[Term, ...], axis: int = 0) -> Array:
    """Apply each of ``terms`` to x and concatenate the results along ``axis``."""
    channels = []
    with np.errstate(over="ignore", invalid="ignore"):  # the engine reports what is not finite
        for order, conjugated in terms:
            channel = x if order == 1 else x * abs2(x) ** (order // 2)
            channels.append(channel.conj() if conjugated else channel)
    return np.concatenate(channels, axis)


def _add_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def _select_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _broadcast_mask(adapt: Array, member_count: int, length: int) -> Array:
    """Return a writable copy of ``adapt``, shaped (members, length)."""
    mask = np.empty((member_count, length), bool)
    mask[...] = adapt[..., :length]
    return mask


class EngineWrapper:
    """Forwards every method of `Engine` to ``inner``."""

    def __init__(self, inner: Engine) -> None:
        self._inner, self.cost_per_sample = inner, inner.cost_per_sample

    @property
    def sample_count(self) -> int:
        return self._inner.sample_count

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        return self._inner.run(x, d, adapt, output, error, every)

    def get_weights(self) -> Array:
        return self._inner.get_weights()

    def set_weights(self, weights: Array) -> None:
        self._inner.set_weights(weights)

    def get_state_arrays(self) -> dict[str, Array]:
        return self._inner.get_state_arrays()

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        self._inner.set_state_arrays(arrays)

    def snapshot(self) -> object:
        return self._inner.snapshot()

    def restore(self, snapshot: object) -> None:
        self._inner.restore(snapshot)


class Expansion(EngineWrapper):
    """Runs ``inner`` on the basis expansion of x."""

    def __init__(
        self, inner: Engine, terms: tuple[Term, ...], member_shape: tuple[int, ...]
    ) -> None:
        super().__init__(inner)
        self._terms, self._member_count = terms, math.prod(member_shape)

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        expanded = expand_basis(x.reshape(self._member_count, -1), self._terms, axis=1)
        return self._inner.run(expanded.ravel(), d, adapt, output, error, every)


class Centring(EngineWrapper):
    """Subtracts the running mean from each channel of x and from d.

    The same high-pass filter on both sides leaves the system unchanged. Unlike a constant input
    channel, it works at any signal level and with any engine.
    """

    def __init__(
        self, inner: Engine, channels: int, dtype: np.dtype[Any], member_shape: tuple[int, ...]
    ) -> None:
        super().__init__(inner)
        # The means of x's channels and of d, then the number of samples in them.
        self._means = np.zeros((*member_shape, channels + 2), np.promote_types(dtype, float))

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        means = np.atleast_2d(self._means)
        mask = _broadcast_mask(adapt, len(means), len(d) // len(means))
        centred_x, centred_d, offset = x.copy(), d.copy(), np.empty_like(d)
        _CENTRE(centred_x, centred_d, mask, offset, means)
        history = self._inner.run(centred_x, centred_d, adapt, output, error, every)
        if not (is_finite := np.isfinite(means).all(axis=1)).all():
            member = int(is_finite.argmin()) if self._means.ndim == 2 else None
            raise DivergenceError("scale x and d nearer to 1", 0, member)
        output += offset
        np.subtract(d, output, out=error)
        return history

    def get_state_arrays(self) -> dict[str, Array]:
        return {"means": self._means} | _add_prefix("centred.", self._inner.get_state_arrays())

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        copy_state({"means": self._means}, arrays)
        self._inner.set_state_arrays(_select_prefix("centred.", arrays))

    def snapshot(self) -> object:
        return self._means.copy(), self._inner.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._means[:] = snapshot[0]
        self._inner.restore(snapshot[1])


def _subtract_running_means(x: Array, d: Array, adapt: Array, offset: Array, means: Array) -> None:
    """Centre x and d in place, update ``means``, and write the mean of d to ``offset``."""
    member_count, length = adapt.shape
    channels = means.shape[1] - 2
    for member in range(member_count):
        count = means[member, -1].real
        for n in range(length):
            offset[member * length + n] = means[member, channels]
            rate = 0.0
            if adapt[member, n]:
                count = min(count + 1, _MEAN_WINDOW_SAMPLES)
                rate = 1 / count
            for channel in range(channels + 1):
                signal = x if channel < channels else d
                index = (member * channels + channel if channel < channels else member) * length + n
                centred = signal[index] - means[member, channel]
                means[member, channel] += rate * centred
                signal[index] = 0 if rate == 1 else centred  # the first sample is all offset
        means[member, -1] = count


class ConvexMixer:
    """Convex combination of two engines; ``rows`` maps each one's weight rows to the result's."""

    def __init__(
        self,
        algorithm: Convex,
        engines: list[Engine],
        rows: list[list[int]],
        member_shape: tuple[int, ...],
    ) -> None:
        self._engines, self._rows = engines, rows
        self._settings = float(algorithm.step), bool(algorithm.normalized)
        self._state = np.zeros((*member_shape, 2))
        self.cost_per_sample = sum(engine.cost_per_sample for engine in engines)

    @property
    def sample_count(self) -> int:
        return self._engines[0].sample_count

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        state, sample_count, second = (
            np.atleast_2d(self._state),
            self.sample_count,
            np.empty_like(d),
        )
        histories = [
            engine.run(x, d, adapt, engine_output, error, every)
            for engine, engine_output in zip(self._engines, (output, second), strict=True)
        ]
        length, mixing = len(d) // len(state), np.empty(len(d))
        error[:] = d
        mask = _broadcast_mask(adapt, len(state), length)
        _MIX(output, second, error, mask, mixing, state, *self._settings)
        if not every:
            return None
        mixing = mixing.reshape(*self._state.shape[:-1], length)
        mixing = mixing[..., get_recorded_indices(sample_count, length, every)]
        weights = [history.weights for history in histories if history]
        return WeightHistory(self._blend_weights(weights, mixing), mixing)

    def get_weights(self) -> Array:
        mixing = np.asarray(_compute_sigmoid(self._state[..., _LOGIT]))
        return self._blend_weights([engine.get_weights() for engine in self._engines], mixing)

    def set_weights(self, weights: Array) -> None:
        for engine, part in zip(self._engines, split_weights(weights, self._rows), strict=True):
            engine.set_weights(part)

    def get_state_arrays(self) -> dict[str, Array]:
        first, second = (engine.get_state_arrays() for engine in self._engines)
        return (
            {"mixer": self._state} | _add_prefix("first.", first) | _add_prefix("second.", second)
        )

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        copy_state({"mixer": self._state}, arrays)
        for prefix, engine in zip(("first.", "second."), self._engines, strict=True):
            engine.set_state_arrays(_select_prefix(prefix, arrays))

    def snapshot(self) -> object:
        return self._state.copy(), self._engines[0].snapshot(), self._engines[1].snapshot()

    def restore(self, snapshot: Any) -> None:
        self._state[:] = snapshot[0]
        for engine, engine_snapshot in zip(self._engines, snapshot[1:], strict=True):
            engine.restore(engine_snapshot)

    def _blend_weights(self, weights: list[Array], mixing: Array) -> Array:
        """Return ``mixing * weights[0] + (1 - mixing) * weights[1]``, with rows aligned."""
        (first, second), mixing = weights, mixing[..., None, None]
        if self._rows[0] == self._rows[1]:
            return (second + mixing * (first - second)).astype(first.dtype, copy=False)
        blend = np.zeros((*first.shape[:-1], len({*self._rows[0], *self._rows[1]})), first.dtype)
        blend[..., self._rows[0]] += mixing * first
        blend[..., self._rows[1]] += (1 - mixing) * second
        return blend


def split_weights(weights: Array, rows: list[list[int]]) -> list[Array]:
    """Return the weights of each of a combination's two engines, which have these ``rows``."""
    if weights[..., sorted({*rows[0]} ^ {*rows[1]})].any():
        raise ParameterError("weights must be zero in rows that only one of the two filters has")
    return [weights[..., engine_rows] for engine_rows in rows]


def _compute_sigmoid(logit: Any) -> Any:
    return 1 / (1 + exp(-logit))


def _mix_outputs(
    output: Array,
    second: Array,
    error: Array,
    adapt: Array,
    mixing: Array,
    state: Array,
    step: float,
    normalized: bool,
) -> None:
    """Mix ``second`` into ``output`` and adapt the mixing logit; ``error`` holds d on entry."""
    member_count, length = adapt.shape
    for member in range(member_count):
        logit, power = state[member, _LOGIT], state[member, _POWER]
        for sample in range(length):
            n = member * length + sample
            mixing[n] = fraction = _compute_sigmoid(logit)
            difference = widen(output[n]) - second[n]
            output[n] = second[n] + fraction * difference
            error[n] -= output[n]
            if adapt[member, sample]:
                power = 0.9 * power + 0.1 * abs2(difference)
                scale = ratio(step, power + 1e-300) if normalized else step
                logit += (conj(difference) * error[n]).real * scale * (fraction * (1 - fraction))
                logit = min(max(logit, -_MAX_LOGIT), _MAX_LOGIT)
        state[member, _LOGIT], state[member, _POWER] = logit, power


_CENTRE = Kernel(_subtract_running_means, allocates=False)
_MIX = Kernel(_mix_outputs, allocates=False)
