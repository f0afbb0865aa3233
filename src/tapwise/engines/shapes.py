"""The shapes of a filter's signals and weights, and their conversion to the engines' layout."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tapwise.errors import DataError, ParameterError
from tapwise.labels import unwrap_labels
from tapwise.ops import Array
from tapwise.validation import convert_samples, require_finite


class Signals(NamedTuple):
    x: Array  # (members, channels, samples)
    d: Array  # (members, samples)
    adapt: Array  # (), (samples,) or (members, samples)
    shape: tuple[int, ...]  # of the output


@dataclass(frozen=True)
class FilterShapes:
    """The axes of one filter or a batch. An axis that the filter lacks is an empty tuple."""

    batch: tuple[int, ...]  # leads x, d and the weights
    outputs: tuple[int, ...]  # follows it in d and the weights
    channels: int  # of x: the inputs, or the taps of explicit regressors
    weights: tuple[int, ...]  # of one member
    regressors: bool
    dtype: np.dtype[Any]

    @property
    def members(self) -> tuple[int, ...]:
        return self.batch + self.outputs

    @property
    def member_count(self) -> int:
        return math.prod(self.members)

    def convert_weights(self, weights: ArrayLike) -> Array:
        """Validate ``weights``, which a batch may share, and return a copy of the full shape."""
        array, shape = convert_samples("weights", weights, self.dtype), self.members + self.weights
        if array.shape not in (shape, self.weights):
            raise ParameterError(f"weights must have shape {shape}, not {array.shape}")
        require_finite("weights", array)
        return np.broadcast_to(array, shape).copy()

    def flatten_weights(self, weights: Array) -> Array:
        """Reshape the user's ``weights`` for an engine: (taps, rows), after any member axis."""
        members = (self.member_count,) if self.members else ()
        weights = weights.reshape(*members, -1, self.weights[-1])
        return weights if self.regressors else weights.mT

    def unflatten_weights(self, weights: Array, *trailing: int) -> Array:
        """Invert `flatten_weights`; a ``trailing`` axis is the one before (taps, rows)."""
        weights = weights if self.regressors else weights.mT
        weights = np.moveaxis(weights, -3, -1) if trailing else weights
        return weights.reshape(*self.members, *self.weights, *trailing)

    def convert_signals(self, x: ArrayLike, d: ArrayLike, adapt: ArrayLike) -> Signals:
        """Validate the arguments of a call. A d with no time axis is one sample."""
        d = unwrap_labels(d)
        target = convert_samples("d", d, self.dtype)
        shape = target.shape if np.ndim(d) else ()
        if self.members not in (shape, shape[:-1]):
            if not self.members:
                raise DataError(
                    f"d must be one signal, not shaped {shape}; "
                    "make the filter with outputs= for several d, or batch= for several filters"
                )
            remedy = "; time is the last axis, so pass d.T" * (shape[:0:-1] == self.members)
            expected = _format_shape(self.members)
            raise DataError(f"d must have shape {expected}, not {shape}{remedy}")
        target = target.reshape(self.member_count, -1)
        inputs, _ = self.convert_input(x, target.shape[1])
        return Signals(inputs, target, self._convert_mask(adapt, shape), shape)

    def convert_input(
        self, x: ArrayLike, length: int | None = None
    ) -> tuple[Array, tuple[int, ...]]:
        """Return x shaped (members, channels, samples), and the shape of its output.

        ``length`` is that of d, if there is one. An x with no time axis is one sample.
        """
        x = unwrap_labels(x)
        array = convert_samples("x", x, self.dtype)
        shape = array.shape if np.ndim(x) else ()
        leading = self.batch + (self.channels,) * (self.channels > 1)
        if shape == leading and length in (None, 1):
            time_axis: tuple[int, ...] = ()
        elif shape and shape[:-1] in (leading, (*self.batch, self.channels)):
            time_axis = shape[-1:]
        elif not shape and not leading:
            time_axis = (1,)
        else:
            remedy = "make the filter with inputs=, or regressors=True for a matrix of regressors"
            if shape[:0:-1] == (leading or (1,)):
                remedy = "time is the last axis, so pass x.T"
            elif self.batch:
                remedy = "each member has its own x; for one x and several d use outputs="
            raise DataError(f"x must have shape {_format_shape(leading)}, not {shape}; {remedy}")
        sample_count = math.prod(time_axis)
        if length not in (None, sample_count):
            lengths = f"x has {sample_count} samples and d has {length}"
            raise DataError(f"{lengths}; cut or pad them to the same length")
        array = array.reshape(math.prod(self.batch), self.channels, sample_count)
        if self.outputs:
            array = array.repeat(self.outputs[0], axis=0)
        return array, self.members + time_axis

    def get_member_index(self, flat_index: int) -> int | tuple[int, ...]:
        """Return a member's index as the user writes it."""
        index = tuple(map(int, np.unravel_index(flat_index, self.members)))
        return index[0] if len(index) == 1 else index

    def require_finite(self, x: Array, d: Array) -> None:
        """Name the member and the first sample at which x or d, as in `Signals`, is not finite."""
        for name, signal in ("x", x), ("d", d[:, None]):
            member = int(np.isfinite(signal).all(axis=(1, 2)).argmin())
            if self.members and (name == "d" or self.batch):
                name += f" of member {self.get_member_index(member)}"
            require_finite(name, signal[member, 0] if signal.shape[1] == 1 else signal[member])

    def _convert_mask(self, adapt: ArrayLike, shape: tuple[int, ...]) -> Array:
        """Validate ``adapt`` for a d of ``shape``, and return it as in `Signals`."""
        mask = np.asarray(unwrap_labels(adapt))
        if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
            raise DataError("adapt must be True, False, or one of them for each sample")
        length = 1 if shape == self.members else shape[-1]
        if self.members and mask.shape in (shape, (*self.members, 1)):
            mask = mask.reshape(self.member_count, -1)
            return np.broadcast_to(mask, (len(mask), length)).astype(bool, order="C")
        if mask.shape not in ((), (length,)):
            expected = f"; give one value for each sample, or the shape of d, {shape}"
            raise DataError(
                f"adapt has shape {mask.shape}, but there are {length} samples"
                + expected * bool(self.members)
            )
        return np.asarray(mask, bool, order="C")


def _format_shape(leading: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, leading))}, samples)" if leading else "(samples,)"
