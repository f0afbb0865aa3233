"""Runs a user's subclass of `Algorithm` in plain Python, one sample at a time."""

import copy
import inspect
import math
from annotationlib import Format
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from tapwise.algorithms import Algorithm
from tapwise.engines.block_driver import compute_divergence_limit
from tapwise.engines.members import copy_state
from tapwise.engines.plan import (
    METERS,
    PEAK_D,
    PEAK_X,
    SAMPLE_COUNT,
    START_GAIN,
    FilterLayout,
    Plan,
    WeightHistory,
)
from tapwise.engines.stream import compute_gain_bound
from tapwise.errors import DivergenceError, ParameterError
from tapwise.ops import Array
from tapwise.validation import suggest_name

# The inputs that each method may request by parameter name.
_INPUTS = {
    "start": ("weights",),
    "output": ("weights", "regressor", "count"),
    "update": ("weights", "regressor", "count", "output", "target", "error"),
}
ATTRIBUTE_PREFIX = "attribute:"
_INTERPRETER_MULTIPLIES = 1 << 15  # the cost of a few NumPy calls, in compiled multiplications


class InterpretedEngine:
    """An `Engine` whose state is the weights, the delay line, and a copy of the user's object."""

    def __init__(self, algorithm: Algorithm, layout: FilterLayout, weights: Array) -> None:
        self._algorithm, self._layout = algorithm, layout
        self._instance: Any = copy.deepcopy(algorithm)
        self._requests = {name: _get_requests(algorithm, name) for name in _INPUTS}
        # Shaped like `Filter.weights`: (taps,), or (channels, taps).
        self._shape = (layout.size,) if 1 in layout[:2] else (layout.channels, layout.taps)
        self._state = {
            "weights": np.zeros((layout.channels, layout.taps), layout.dtype),
            "line": np.zeros((layout.channels, layout.taps - 1), layout.dtype),  # oldest first
            "meters": np.zeros(METERS),
        }
        self.set_weights(weights)
        self.cost_per_sample = layout.size + _INTERPRETER_MULTIPLIES
        if hasattr(algorithm, "start"):
            self._call("start", weights=self._state["weights"].reshape(self._shape))

    @property
    def sample_count(self) -> int:
        return int(self._state["meters"][SAMPLE_COUNT])

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        taps, channels, dtype = self._layout
        if not (np.isfinite(x).all() and np.isfinite(d).all()):
            raise DivergenceError("scale x and d nearer to 1")
        line = np.concatenate([self._state["line"], x.reshape(channels, len(d))], axis=1)
        first_count, history = self.sample_count, []
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            limit = self._update_output_limit(x, d)
            for n, target in enumerate(d):
                if every and (first_count + n) % every == 0:
                    history.append(self.get_weights().copy())
                regressor = line[:, n : n + taps][:, ::-1].copy().reshape(self._shape)
                output[n] = self._process_sample(regressor, target, adapt[n], first_count + n)
                is_finite = np.isfinite(output[n]) and np.isfinite(self._state["weights"]).all()
                if not is_finite or (adapt[n] and float(abs(output[n])) > limit):
                    name = type(self._algorithm).__name__
                    raise DivergenceError(f"use a smaller step, or check {name}.update", n)
        np.subtract(d, output, out=error)
        self._state["line"][...] = line[:, len(d) :]
        self._state["meters"][SAMPLE_COUNT] += len(d)
        return (
            WeightHistory(np.array(history, dtype).reshape(-1, taps, channels)) if every else None
        )

    def get_weights(self) -> Array:
        return self._state["weights"].T

    def set_weights(self, weights: Array) -> None:
        self._state["weights"][...] = weights.T
        self._state["meters"][START_GAIN] = compute_gain_bound(weights.ravel())

    def get_state_arrays(self) -> dict[str, Array]:
        """Numeric attributes are arrays; other ones are boxed, so they pickle but do not save."""
        arrays = dict(self._state)
        settings = vars(self._algorithm)
        for name, value in vars(self._instance).items():
            if isinstance(value, Number | np.ndarray | np.generic):
                arrays[ATTRIBUTE_PREFIX + name] = np.array(value)
            elif name not in settings or not _is_unchanged(value, settings[name]):
                arrays[ATTRIBUTE_PREFIX + name] = box = np.empty((), object)
                box[()] = copy.deepcopy(value)
        return arrays

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        copy_state(self._state, arrays)
        attributes = vars(self._instance)
        for key, array in arrays.items():
            if key.startswith(ATTRIBUTE_PREFIX):
                name = key.removeprefix(ATTRIBUTE_PREFIX)
                is_array = array.ndim or isinstance(attributes.get(name), np.ndarray)
                value = array if is_array else array[()]
                if type(attributes.get(name)) in (bool, int, float, complex) and not is_array:
                    value = array.item()
                attributes[name] = copy.deepcopy(value)

    def snapshot(self) -> object:
        return copy.deepcopy((self._state, self._instance))

    def restore(self, snapshot: Any) -> None:
        self._state, self._instance = copy.deepcopy(snapshot)

    def _update_output_limit(self, x: Array, d: Array) -> float:
        """Update the peak meters, and return the output magnitude that counts as divergence."""
        meters = self._state["meters"]
        for index, signal in ((PEAK_X, x), (PEAK_D, d)):
            meters[index] = max(meters[index], np.float64(np.abs(signal).max(initial=0)) ** 2)
        # There is no limit while both signals are zero: a custom output may have an offset.
        return math.sqrt(compute_divergence_limit(meters, Plan.tolerance)) or math.inf

    def _process_sample(self, regressor: Array, target: Any, is_adapting: bool, count: int) -> Any:
        """Return the a priori output, and call ``update`` if ``is_adapting``."""
        weights = self._state["weights"].reshape(self._shape)
        inputs = {"weights": weights, "regressor": regressor, "count": count}
        if hasattr(self._instance, "output"):
            output = self._call("output", **inputs)
            self._require_result("output", output, ())
        else:
            output = weights.ravel() @ regressor.ravel()
        if is_adapting:
            result = self._call(
                "update", **inputs, output=output, target=target, error=target - output
            )
            if result is not None:
                self._require_result("update", result, self._shape)
                weights[...] = result
        return output

    def _call(self, method: str, **inputs: Any) -> Any:
        requested = {name: inputs[name] for name in self._requests[method]}
        return getattr(self._instance, method)(**requested)

    def _require_result(self, method: str, result: Any, shape: tuple[int, ...]) -> None:
        array = np.asarray(result)
        if array.shape != shape or not np.can_cast(array.dtype, self._layout.dtype, "same_kind"):
            raise ParameterError(
                f"{type(self._algorithm).__name__}.{method} must return {self._layout.dtype} "
                f"values of shape {shape}, not {array.dtype} values of shape {array.shape}"
            )


def _get_requests(algorithm: Algorithm, method: str) -> list[str]:
    """Return the parameter names of an optional ``method``, which must be among its inputs."""
    name = type(algorithm).__name__
    if not hasattr(algorithm, method):
        if method == "update":
            raise ParameterError(f"{name} needs a method update(self, weights, regressor, error)")
        return []
    signature = inspect.signature(getattr(algorithm, method), annotation_format=Format.FORWARDREF)
    for parameter in signature.parameters:
        if parameter not in _INPUTS[method]:
            raise ParameterError(
                f"{name}.{method} asks for {parameter!r}, which it is not given; "
                + suggest_name(parameter, _INPUTS[method])
            )
    return list(signature.parameters)


def _is_unchanged(value: object, setting: object) -> bool:
    try:
        return bool(value is setting or value == setting)
    except ValueError:  # a container of arrays
        return False
