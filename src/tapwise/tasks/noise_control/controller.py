"""`NoiseController`: live feedforward active noise control."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tapwise.algorithms import Algorithm
from tapwise.errors import DataError, DivergenceError, ParameterError
from tapwise.ops import Array
from tapwise.tasks.noise_control.arguments import (
    DEFAULT_TAPS,
    ControllerSettings,
    PathLike,
    convert_path,
    convert_signal,
)
from tapwise.tasks.noise_control.loop import ControlLoop
from tapwise.tasks.results import Finding


class NoiseController:
    """Computes the loudspeaker signal that cancels noise at the error microphones.

    The convention is ``error = disturbance - secondary_path * output``, so play ``-output``.
    Signals are shaped (samples,) for one channel, and (channels, samples) for several. Invalid
    input leaves the state unchanged; a `DivergenceError` resets it.

    Parameters
    ----------
    secondary_path
        The model of the path from the output to the error signal, with all latency: an impulse
        response, an array shaped (microphones, loudspeakers, lags), or a result of `identify`.
    taps
        The length of each control filter.
    algorithm
        Any linear algorithm, such as ``tw.nlms(step=0.1)``. The default is regularised block least
        squares that ignores impulses in the error.
    references
        The number of reference signals.
    modified
        Adapt on the disturbance as reconstructed through the model (modified filtered-x), which
        allows large steps. False adapts on the measured error (plain filtered-x).
    output_limit
        The largest magnitude of an output sample. A limiter lowers the gain to keep within it.
    update_interval
        Samples between updates of the control filter; 1 gives the textbook recursions. By default
        32, a quarter of ``taps`` for `lattice_rls`, and ``taps`` for the default algorithm.
    back_off
        Measure the uncontrolled noise at the start, and lower the gain if control adds noise.
    """

    _prediction: tuple[Array, Array] | None  # the reference and the output that await `update`

    def __init__(
        self,
        secondary_path: PathLike,
        *,
        taps: int = DEFAULT_TAPS,
        algorithm: Algorithm | None = None,
        references: int = 1,
        modified: bool = True,
        output_limit: float | None = None,
        update_interval: int | None = None,
        back_off: bool = True,
    ) -> None:
        self._model = convert_path("secondary_path", secondary_path)
        self._settings = ControllerSettings(
            taps=taps, references=references, algorithm=algorithm, modified=modified,
            output_limit=output_limit, update_interval=update_interval, back_off=back_off,
        )  # fmt: skip
        self.reset()

    @property
    def weights(self) -> Array:
        """The control filters, shaped (loudspeakers, references, taps), or (taps,) for one."""
        return squeeze_weights(self._loop.weights)

    @property
    def gain(self) -> float:
        """The factor on the output: 1, or less while the controller is backed off."""
        return self._loop.level.gain

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The latest diagnostic message of each ``code``."""
        return tuple(self._loop.findings.values())

    def process(self, reference: ArrayLike, error: ArrayLike) -> Any:
        """Return the output for reference and error samples that were recorded at the same time.

        The result does not depend on how the stream is divided into calls. Scalars give a scalar.
        """
        self._require_no_prediction("process")
        signal = self._convert_reference(reference)
        return self._shape_output(self._run(signal, error, None), reference)

    def predict(self, reference: ArrayLike) -> Any:
        """Return the output, for a loop in which the error depends on it; then call `update`."""
        self._require_no_prediction("predict")
        signal = self._convert_reference(reference).copy()
        self._prediction = signal, self._loop.generate_output(signal)
        return self._shape_output(self._prediction[1].copy(), reference)

    def update(self, error: ArrayLike) -> None:
        """Adapt on the error samples that belong to the last `predict`."""
        if self._prediction is None:
            raise ParameterError("update needs a predict before it; or use process")
        self._run(self._prediction[0], error, self._prediction[1])
        self._prediction = None

    def reset(self) -> None:
        """Return to the state at construction."""
        self._loop = ControlLoop(self._model, self._settings)
        self._prediction = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The buffers are views of one array, and the loop holds addresses in this process.
        raise TypeError("a NoiseController cannot be copied or pickled; construct another")

    def _require_no_prediction(self, method: str) -> None:
        if self._prediction is not None:
            raise ParameterError(f"call update(error) for the last predict before {method}")

    def _convert_reference(self, reference: ArrayLike) -> Array:
        rows = self._settings.references
        return convert_signal("reference", reference, rows, "references= sets the row count")

    def _run(self, reference: Array, error: ArrayLike, played: Array | None) -> Array:
        signal = convert_signal("error", error, len(self._model), "each microphone has a row")
        require_equal_length(reference, "error", signal)
        try:
            return self._loop.run(reference, signal, played)[0]
        except DivergenceError:
            self.reset()
            raise

    def _shape_output(self, output: Array, reference: ArrayLike) -> Any:
        """Drop the axis of a single loudspeaker, and the time axis if ``reference`` has none."""
        if output.shape[1] == 1 and np.ndim(reference) == int(self._settings.references > 1):
            output = output[:, 0]
        return output[0] if len(output) == 1 else output


def squeeze_weights(weights: Array) -> Array:
    return weights[0, 0] if weights.shape[:2] == (1, 1) else weights


def require_equal_length(reference: Array, name: str, signal: Array) -> None:
    if reference.shape[1] != signal.shape[1]:
        raise DataError(
            f"reference has {reference.shape[1]} samples and {name} has {signal.shape[1]};"
            " cut or pad them to the same length"
        )
