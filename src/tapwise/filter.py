"""`Filter`: the state of an adaptive algorithm over a stream."""

import copy
import os
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.algorithms.base import require_algorithm
from tapwise.engines.factory import create_engine
from tapwise.engines.members import MAX_TASK_MULTIPLIES, copy_state
from tapwise.engines.plan import FilterLayout, WeightHistory, get_recorded_indices
from tapwise.engines.shapes import FilterShapes, Signals
from tapwise.engines.stream import ADAPT, FREEZE, PREDICT, Step, make_generic_step
from tapwise.errors import DataError, DivergenceError, ParameterError
from tapwise.labels import copy_labels
from tapwise.ops import Array
from tapwise.validation import convert_samples, require_integer

_DTYPES = ("float32", "float64", "complex64", "complex128")
_MAX_SLICE_SAMPLES = 1 << 16  # of one filter; bounds the temporary arrays of wrappers
_ALWAYS, _NEVER = np.ones(_MAX_SLICE_SAMPLES, bool), np.zeros(_MAX_SLICE_SAMPLES, bool)
_REALS = frozenset({int, float, np.float32, np.float64})
_COMPLEXES = frozenset({complex, np.complex64, np.complex128})
_ndarray, _empty, _new_tuple = np.ndarray, np.empty, tuple.__new__  # lookups count in short calls


class Processed(NamedTuple):
    """``output + error == d``, both from the weights as they were before each sample."""

    output: Any
    error: Any


@dataclass(frozen=True)
class RecordedRun:
    """`Processed`, with the weights from before the update at each of ``samples``."""

    output: Array
    error: Array
    samples: Array
    weights: Array  # shaped like `Filter.weights`, with time as one more, last, axis
    mixing: Array | None  # a combination's weight on its first algorithm


class Filter:
    """An adaptive filter, or a batch of them, that keeps its state from call to call.

    A call that fails or is interrupted leaves that state as it was. Use a filter from one thread
    at a time; separate filters run in parallel.

    Parameters
    ----------
    algorithm
        What to run, such as ``tw.nlms()``.
    taps
        The length of the impulse response.
    dtype
        float64 by default, or complex128 for a widely linear algorithm or complex ``weights``.
        float32 and complex64 are about twice as fast.
    inputs
        With several, x is shaped (inputs, samples) and the weights (inputs, taps).
    weights
        The initial weights, shaped like `weights` or like one member's. By default zero.
    regressors
        Take x as explicit regressors shaped (taps, samples), in place of a delay line.
    batch
        Run this many independent filters: x, d and the weights gain a leading axis.
    outputs
        Run this many filters on the same x: d and the weights gain an axis, after the batch's.
    threads
        The most threads that a long call of a batch uses. By default one for each usable core.
    """

    _is_pending: bool  # whether `predict` has seen ``_x``, and the engine has not

    def __init__(
        self,
        algorithm: Algorithm,
        taps: int,
        *,
        dtype: DTypeLike | None = None,
        inputs: int = 1,
        weights: ArrayLike | None = None,
        regressors: bool = False,
        batch: int | None = None,
        outputs: int | None = None,
        threads: int | None = None,
    ) -> None:
        require_algorithm(algorithm)
        require_integer(1, 1 if regressors else limits.MAX_CHANNELS, inputs=inputs)
        rows = int(inputs) * len(algorithm.basis)
        require_integer(1, limits.MAX_TAPS // rows, taps=taps)
        options = {"batch": batch, "outputs": outputs, "threads": threads}
        given = {name: value for name, value in options.items() if value is not None}
        require_integer(1, limits.MAX_BATCH_MEMBERS, **given)
        self._options = {name: int(value) for name, value in given.items()}
        self._algorithm, self._taps, self._inputs = algorithm.freeze(), int(taps), int(inputs)
        self._dtype = _resolve_dtype(dtype, algorithm, weights)
        self._shapes = shapes = FilterShapes(
            batch=() if batch is None else (int(batch),),
            outputs=() if outputs is None else (int(outputs),),
            channels=self._taps if regressors else self._inputs,
            weights=(rows, self._taps) if rows > 1 else (self._taps,),
            regressors=bool(regressors),
            dtype=self._dtype,
        )
        count = shapes.member_count
        max_count = limits.MAX_BATCH_BYTES // (rows * self._taps * self._dtype.itemsize)
        if count > (max_count := min(max_count, limits.MAX_BATCH_MEMBERS)):
            raise ParameterError(f"batch * outputs must be at most {max_count}, not {count}")
        self._initial_weights = np.zeros(shapes.members + shapes.weights, self._dtype)
        if weights is not None:
            self._initial_weights = shapes.convert_weights(weights)
        self.reset()
        max_samples = MAX_TASK_MULTIPLIES // self._engine.cost_per_sample
        self._slice_samples = max(1, max_samples if count > 1 else min(max_samples, len(_ALWAYS)))

        # Short calls skip conversion when their arguments are already what the engine takes.
        scalars = _REALS | _COMPLEXES if self._dtype.kind == "c" else _REALS
        self._d_scalars = frozenset() if shapes.members else scalars
        self._x_scalars = self._d_scalars if shapes.channels == 1 else frozenset()
        self._strides = (self._dtype.itemsize,) if self._x_scalars else None
        self._x = np.zeros(
            shapes.members + (shapes.channels,) * (shapes.channels > 1) or 1, self._dtype
        )
        self._d, self._output, self._error = np.zeros((3, *(shapes.members or (1,))), self._dtype)

    @property
    def algorithm(self) -> Algorithm:
        return self._algorithm.freeze()

    @property
    def taps(self) -> int:
        return self._taps

    @property
    def inputs(self) -> int:
        return self._inputs

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def regressors(self) -> bool:
        return self._shapes.regressors

    @property
    def batch(self) -> int | None:
        return self._options.get("batch")

    @property
    def outputs(self) -> int | None:
        return self._options.get("outputs")

    @property
    def weights(self) -> Array:
        """A copy of the impulse response: ``weights[0]`` multiplies the newest sample.

        Assigning to it replaces the weights, and keeps the delay line and the adaptation state.
        """
        return self._shapes.unflatten_weights(self._engine.get_weights()).copy()

    @weights.setter
    def weights(self, weights: ArrayLike) -> None:
        converted = self._shapes.flatten_weights(self._shapes.convert_weights(weights))
        snapshot = self._engine.snapshot()
        try:
            self._engine.set_weights(converted)
        except BaseException:
            self._engine.restore(snapshot)
            raise

    def process(self, x: ArrayLike, d: ArrayLike, *, adapt: ArrayLike = True) -> Processed:
        """Filter x, and adapt so that the output matches d. Scalars in give scalars out.

        ``adapt`` is False to freeze the weights, or a mask with a value for each sample. Where it
        is false, d may be NaN, and so is the error.
        """
        if type(adapt) is bool and not self._is_pending:
            mode = ADAPT if adapt else FREEZE
            if type(d) in self._d_scalars:
                if self._load_sample(x, d) and not (self._step or self._compile_step())(mode):
                    return _new_tuple(Processed, (self._output[0], self._error[0]))
            elif type(x) is _ndarray and type(d) is _ndarray and x.dtype is self._dtype is d.dtype:
                if (
                    x.strides == self._strides == d.strides
                    and len(x) == len(d) <= self._slice_samples
                ):
                    engine = self._engine
                    output, error = _empty(len(d), d.dtype), _empty(len(d), d.dtype)
                    snapshot = engine.snapshot()
                    try:
                        engine.run(x, d, _ALWAYS if adapt else _NEVER, output, error, 0)
                        return _new_tuple(Processed, (output, error))
                    except BaseException as failure:
                        engine.restore(snapshot)
                        if not isinstance(failure, DivergenceError):
                            raise
                elif d.shape == self._d.shape and x.shape == self._x.shape and not self.outputs:
                    self._x[...], self._d[...] = x, d
                    if not (self._step or self._compile_step())(mode):
                        return Processed(self._output.copy(), self._error.copy())
        # A short call that has failed is repeated here, where its error is diagnosed.
        output, error, _ = self._run_in_slices(self._shapes.convert_signals(x, d, adapt), 0)
        return Processed(copy_labels(output[()], d), copy_labels(error[()], d))

    def apply(self, x: ArrayLike) -> Any:
        """Return x filtered with frozen weights: the output of ``process(x, d, adapt=False)``.

        x continues the stream, so a signal may be applied in blocks.
        """
        inputs, shape = self._shapes.convert_input(x)
        target = np.zeros((len(inputs), inputs.shape[-1]), self._dtype)
        output, _, _ = self._run_in_slices(Signals(inputs, target, np.array(False), shape), 0)
        return copy_labels(output[()], x)

    def record(
        self, x: ArrayLike, d: ArrayLike, *, every: int = 1, adapt: ArrayLike = True
    ) -> RecordedRun:
        """Like `process`, and record the weights at stream indices divisible by ``every``."""
        require_integer(1, 1 << 62, every=every)
        signals = self._shapes.convert_signals(x, d, adapt)
        length, record_bytes = signals.d.shape[1], self._initial_weights.nbytes
        if (byte_count := length // every * record_bytes) > limits.MAX_HISTORY_BYTES:
            raise ParameterError(
                f"every={every} requires {byte_count} bytes of weight history "
                f"(limit {limits.MAX_HISTORY_BYTES}); "
                f"use every>={length * record_bytes // limits.MAX_HISTORY_BYTES + 1}"
            )
        members = self._shapes.members
        output, error, histories = self._run_in_slices(
            signals._replace(shape=(*members, length)), int(every)
        )
        samples = get_recorded_indices(self._engine.sample_count - length, length, every)
        weights = np.concatenate([history.weights for history in histories], axis=-3)
        mixings = [history.mixing for history in histories if history.mixing is not None]
        return RecordedRun(
            copy_labels(output, d),
            copy_labels(error, d),
            np.array(samples, int),
            self._shapes.unflatten_weights(weights, len(samples)),
            np.concatenate(mixings, -1).reshape(*members, len(samples)) if mixings else None,
        )

    def predict(self, sample: ArrayLike) -> Any:
        """Return the output for one new sample (one per input), for when d depends on it.

        Follow it with `update`; otherwise the sample passes without adaptation.
        """
        if self._is_pending:
            inputs = self._shapes.convert_input(sample, 1)[0]  # fails before the last sample passes
            self._shapes.require_finite(inputs, np.zeros((len(inputs), 1)))
            self._run_in_slices(self._get_sample_signals(0, adapt=False), 0)
        if not self._load_sample(sample, 0):
            self._x.flat, self._d[...] = self._shapes.convert_input(sample, 1)[0], 0
        if (self._step or self._compile_step())(PREDICT):
            self._raise_step_failure(adapt=False)
        self._is_pending = True
        return self._output[0] if self._d_scalars else self._output.copy()

    def update(self, target: ArrayLike) -> Any:
        """Adapt on the d that belongs to the last `predict`, and return the error."""
        if not self._is_pending:
            raise ParameterError("update needs a predict before it; or use process(x, d)")
        if type(target) is not int and type(target) in self._d_scalars:
            self._d[0] = target
        else:
            converted = convert_samples("d", target, self._dtype)
            if converted.size != self._d.size:
                raise DataError(
                    f"update takes one sample of d: {self._d.size} values, not {converted.size}; "
                    "use process for more"
                )
            self._d.flat = converted
        if (self._step or self._compile_step())(ADAPT):
            self._raise_step_failure(adapt=True)
        self._is_pending = False
        return self._error[0] if self._d_scalars else self._error.copy()

    def reset(self) -> None:
        """Return to the state at construction."""
        weights = self._shapes.flatten_weights(self._initial_weights)
        layout = FilterLayout(weights.shape[-2], self._shapes.channels, self._dtype)
        threads = 1
        if self._shapes.members:
            threads = self._options.get("threads") or os.process_cpu_count() or 1
        self._engine = create_engine(self._algorithm, layout, weights, threads)
        self._is_pending = False
        self._step: Step | None = None

    def copy(self) -> Filter:
        """Return an independent filter that continues exactly as this one would."""
        return copy.copy(self)

    def __repr__(self) -> str:
        options = {"inputs": self._inputs} if self._inputs > 1 else {}
        options |= {"regressors": True} if self.regressors else {}
        text = "".join(f", {name}={value}" for name, value in (options | self._options).items())
        return f"Filter({self._algorithm!r}, taps={self._taps}, dtype={self._dtype.name!r}{text})"

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the constructor's arguments and the named arrays: all that is pickled or saved."""
        names = "algorithm", "taps", "inputs", "regressors"
        settings = {name: getattr(self, name) for name in names} | {"dtype": self._dtype.name}
        arrays = {"start": self._initial_weights, **self._engine.get_state_arrays()}
        if self._is_pending:
            arrays["pending"] = self._x.ravel()
        return settings | self._options, arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Array]]) -> None:
        settings, arrays = state
        Filter.__init__(self, **settings, weights=arrays["start"])
        self._engine.set_state_arrays(arrays)
        if "pending" in arrays:
            copy_state({"pending": self._x.ravel()}, arrays)
            self._is_pending = True

    def _compile_step(self) -> Step:
        buffers = self._x, self._d, self._output, self._error
        bind = getattr(self._engine, "bind_step", partial(make_generic_step, self._engine))
        self._step = bind(*(buffer.ravel() for buffer in buffers))
        return self._step

    def _load_sample(self, x: Any, d: Any) -> bool:
        """Copy a single filter's x and d to the step's buffers, if they need no conversion."""
        try:
            if type(x) in self._x_scalars:
                self._x[0] = x
            elif type(x) is _ndarray and x.shape == self._x.shape and x.dtype is self._dtype:
                if not self._d_scalars:
                    return False
                self._x[:] = x
            else:
                return False
            self._d[0] = d
        except OverflowError:  # a huge integer, which `convert_samples` reports
            return False
        return True

    def _get_sample_signals(self, length: int, *, adapt: bool) -> Signals:
        """Return the step's buffers as `Signals`, cut to a ``length`` of 0 or 1."""
        d = self._d.reshape(-1, 1)[:, :length]
        return Signals(self._x.reshape(len(d), -1, 1)[..., :length], d, np.array(adapt), d.shape)

    def _raise_step_failure(self, *, adapt: bool) -> None:
        """Repeat a step that has failed on the general path, which raises the cause."""
        is_pending, self._is_pending = self._is_pending, False
        try:
            self._run_in_slices(self._get_sample_signals(1, adapt=adapt), 0)
        finally:
            self._is_pending = is_pending

    def _run_in_slices(
        self, signals: Signals, every: int
    ) -> tuple[Array, Array, list[WeightHistory]]:
        """Run a call of any length atomically; return the output, error and weight histories."""
        x, d, mask, shape = signals
        is_missing = None if mask.all() else np.isnan(d) & ~mask
        if is_missing is not None and is_missing.any():
            d = np.where(is_missing, 0, d)
        # The allocator reuses one large block, but returns two to the system after each call.
        output, error = (
            np.empty((2, *d.shape), d.dtype) if len(d) > 1 else (np.empty_like(d), np.empty_like(d))
        )
        histories, first, length = [], 0, d.shape[1]
        if not mask.ndim:
            slice_length = min(length, self._slice_samples)
            constant = _ALWAYS if mask else _NEVER
            constant = constant if slice_length <= len(constant) else np.full(slice_length, mask)
        snapshot, is_pending = self._engine.snapshot(), self._is_pending
        try:
            if is_pending:
                self._d[...] = 0
                (self._step or self._compile_step())(FREEZE)  # cannot fail: `predict` has run it
                self._is_pending = False
            for first in range(0, max(length, 1), self._slice_samples):
                window = np.s_[..., first : first + self._slice_samples]
                adapt = np.ascontiguousarray(mask[window]) if mask.ndim else constant
                views = output[window], error[window]
                outputs, errors = (view.ravel() for view in views)
                inputs, targets = x[window].ravel(), d[window].ravel()
                if history := self._engine.run(inputs, targets, adapt, outputs, errors, every):
                    histories.append(history)
                if not views[0].flags.c_contiguous:  # part of each member's signal, so a copy
                    for view, values in zip(views, (outputs, errors), strict=True):
                        view[...] = values.reshape(view.shape)
        except BaseException as failure:
            self._engine.restore(snapshot)
            self._is_pending = is_pending
            raise self._diagnose(failure, signals._replace(d=d), first) from None
        if is_missing is not None:
            error[is_missing] = np.nan
        return output.reshape(shape), error.reshape(shape), histories

    def _diagnose(self, failure: BaseException, signals: Signals, first: int) -> BaseException:
        """Return the error to raise: engines fail alike on non-finite input and on divergence."""
        if not isinstance(failure, DivergenceError):
            return failure
        try:
            self._shapes.require_finite(signals.x, signals.d)
        except DataError as error:
            return error
        sample, member, subject = first + failure.sample, None, "the filter"
        if isinstance(failure.member, int):
            member = self._shapes.get_member_index(failure.member)
            subject = f"member {member} of the batch"
        message = f"{subject} diverged at sample {sample}, so this call was undone; {failure}"
        return DivergenceError(message, sample, member)


def _resolve_dtype(
    dtype: DTypeLike | None, algorithm: Algorithm, weights: ArrayLike | None
) -> np.dtype[Any]:
    """Validate ``dtype``, or infer it from the algorithm and the initial weights."""
    if dtype is None:
        is_complex = algorithm.needs_complex or (weights is not None and np.iscomplexobj(weights))
        return np.dtype(complex if is_complex else float)
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES:
        raise ParameterError(f"dtype must be one of {', '.join(_DTYPES)}, not {name}")
    if algorithm.needs_complex and "complex" not in name:
        raise ParameterError(f"a widely linear algorithm needs a complex dtype, not {name}")
    return np.dtype(name)
