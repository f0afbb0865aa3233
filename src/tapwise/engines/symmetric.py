"""The linear-phase constraint: an engine that adapts half the taps on a folded regressor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapwise.engines.members import copy_state
from tapwise.engines.plan import Engine, FilterLayout, WeightHistory
from tapwise.engines.wrappers import EngineWrapper
from tapwise.errors import DivergenceError, ParameterError
from tapwise.ops import Array

_MAX_FOLDED_ELEMENTS = 1 << 15  # per call of the inner engine, so that they stay in the cache


def fold_layout(layout: FilterLayout) -> FilterLayout:
    """Return the inner engine's layout: a channel per pair of mirrored lags, and no delay line."""
    if layout.taps == 1 and layout.channels > 1:
        raise ParameterError("symmetric needs a delay line of 2 or more taps, not regressors=True")
    return FilterLayout(1, (layout.taps + 1) // 2 * layout.channels, layout.dtype)


def fold_weights(weights: Array) -> Array:
    """Return the first half of symmetric ``weights`` (taps, rows), in the inner engine's shape."""
    tolerance = 100 * np.finfo(weights.dtype).eps * np.abs(weights).max()
    if np.abs(weights - weights[::-1]).max() > tolerance:
        raise ParameterError("symmetric needs symmetric weights; use (w + w[..., ::-1]) / 2")
    return weights[: (len(weights) + 1) // 2].reshape(1, -1)


class FoldingEngine(EngineWrapper):
    """Runs ``inner`` on ``u[k] + u[taps - 1 - k]``, and mirrors its weights."""

    def __init__(self, inner: Engine, layout: FilterLayout) -> None:
        super().__init__(inner)
        self._layout = layout
        self._past_inputs = np.zeros((layout.channels, layout.taps - 1), layout.dtype)
        self.cost_per_sample += layout.size

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        taps, channels, _ = self._layout
        inputs = np.concatenate([self._past_inputs, x.reshape(channels, len(d))], axis=1)
        delayed = sliding_window_view(inputs, len(d), axis=1).swapaxes(0, 1)[::-1]  # by lag
        half, histories = (taps + 1) // 2, []
        chunk_length = max(1, _MAX_FOLDED_ELEMENTS // (half * channels))
        for start in range(0, max(len(d), 1), chunk_length):
            chunk = slice(start, start + chunk_length)
            with np.errstate(over="ignore", invalid="ignore"):  # the inner engine reports these
                folded = np.add(delayed[:half, :, chunk], delayed[::-1][:half, :, chunk], order="C")
            if taps % 2:
                folded[-1] = delayed[half - 1, :, chunk]  # the centre tap has no mirror image
            signals = folded.ravel(), d[chunk], adapt[chunk], output[chunk], error[chunk]
            try:
                if history := self._inner.run(*signals, every):
                    histories.append(history)
            except DivergenceError as divergence:
                raise DivergenceError(str(divergence), start + divergence.sample) from None
        self._past_inputs[...] = inputs[:, len(d) :]
        if not every:
            return None
        weights = self._mirror_weights(np.concatenate([history.weights for history in histories]))
        return WeightHistory(weights)

    def get_weights(self) -> Array:
        return self._mirror_weights(self._inner.get_weights())

    def set_weights(self, weights: Array) -> None:
        self._inner.set_weights(fold_weights(weights))

    def get_state_arrays(self) -> dict[str, Array]:
        inner = {f"folded.{name}": array for name, array in self._inner.get_state_arrays().items()}
        return {"past_inputs": self._past_inputs, **inner}

    def set_state_arrays(self, arrays: Mapping[str, Array]) -> None:
        copy_state({"past_inputs": self._past_inputs}, arrays)
        self._inner.set_state_arrays(
            {name.removeprefix("folded."): arrays[name] for name in arrays}
        )

    def snapshot(self) -> object:
        return self._past_inputs.copy(), self._inner.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._past_inputs[...] = snapshot[0]
        self._inner.restore(snapshot[1])

    def _mirror_weights(self, folded: Array) -> Array:
        """Expand the inner engine's weights, shaped (..., 1, size), to (..., taps, rows)."""
        taps, channels, _ = self._layout
        lags = np.arange(taps)
        half = folded.reshape(*folded.shape[:-2], (taps + 1) // 2, channels)
        return half[..., np.minimum(lags, lags[::-1]), :]
