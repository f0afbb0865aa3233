"""Runs any `Algorithm` on the filtered reference and the estimated disturbance."""

import numpy as np

from tapwise.algorithms import Algorithm
from tapwise.engines.factory import create_engine
from tapwise.engines.plan import FilterLayout
from tapwise.engines.stream import StreamEngine
from tapwise.errors import ParameterError
from tapwise.tasks.noise_control.kernels import EngineLink, LoopConfig, LoopState


def allocate_link(input_count: int = 0, length: int = 0) -> EngineLink:
    """Return the buffers for ``length`` samples of ``input_count`` inputs, with no addresses."""
    x, (d, output, error) = np.zeros(input_count * length), np.zeros((3, length))
    adapt, code = np.ones(length, bool), np.zeros(1, np.int64)
    return EngineLink((0, 0, 0), np.zeros(0), x, d, adapt, output, error, code)


class EngineAdaptation:
    """An engine, which the compiled loop calls through ``link`` if it can, and `adapt` if not."""

    def __init__(self, algorithm: Algorithm, config: LoopConfig, state: LoopState) -> None:
        self._algorithm, self._state = algorithm.freeze(), state
        (channels, taps), mics = state.weights.shape, len(state.error)
        # The microphones share the weights but not a delay line, so several need regressors.
        shape = (taps, channels) if mics == 1 else (1, taps * channels)
        self._layout = FilterLayout(shape[0], shape[1], np.dtype(float))
        self._length = config.update_interval * mics
        try:
            self.restart()
        except ParameterError as error:
            raise ParameterError(
                f"{error} (the controller adapts {channels} filters on {mics} error microphones;"
                " the default algorithm takes any number)"
            ) from error

    def restart(self) -> None:
        """Replace the engine with a new one."""
        weights = np.zeros(self._layout[:2])
        self._engine = engine = create_engine(self._algorithm, self._layout, weights)
        self.link = allocate_link(self._layout.channels, self._length)
        if isinstance(engine, StreamEngine) and (addresses := engine.bind_driver(self._length)):
            weights = engine.get_state_arrays()["weights"]
            self.link = self.link._replace(addresses=addresses, weights=weights)

    def adapt(self, start: int, stop: int, min_effort_weight: float) -> None:
        """Adapt on the samples in ``link``, and replace the controller's weights."""
        link, weights = self.link, self._state.weights
        self._engine.run(link.x, link.d, link.adapt, link.output, link.error, 0)
        weights[:] = self._engine.get_weights().reshape(-1, len(weights))[::-1].T
