"""Transform-domain adaptation: a gradient loop on the power-normalised DCT of the regressor.

The stream's weights are the DCT of the impulse response, one channel after another. They are
multiplied by each bin's scale only around an update, so a change of scale never changes the output.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.fft import dct, idct

from tapwise.algorithms.wrappers import TransformDomain
from tapwise.engines.gradient import builder
from tapwise.engines.plan import (
    PADDING,
    FilterLayout,
    Plan,
    SampleBlock,
    WeightHistory,
    get_regressor_offset,
    record_weights,
    update_target_peak,
)
from tapwise.engines.wrappers import EngineWrapper
from tapwise.jit import placeholder
from tapwise.jit.vectors import aligned_zeros, load, reduce_sum, store, widen, zero_like
from tapwise.ops import Array, abs2, ratio, sqrt, where

inner_loop: Callable[..., None] = placeholder()

_WIDTH = 8
# A bin decorrelates in about one filter length, so its power is averaged over several.
_POWER_WINDOW_LENGTHS = 4
_MIN_POWER_WINDOW = 64
# The sliding DCT accumulates rounding errors; it is recomputed once in this many filter lengths.
_RESTART_LENGTHS = 8


class _Transform(NamedTuple):
    """Constants and scratch arrays. Rows are padded with zeros to whole vectors."""

    taps: int
    forgetting: float
    floor: float
    tables: Array  # cos θ, sin θ, a cos(θ/2), a sin(θ/2) and (-1)^k, for θ = πk/taps and norm a
    inverse_scales: Array  # (channels, padded taps)
    scaled_weights: Array


def build_plan(algorithm: TransformDomain, layout: FilterLayout) -> Plan:
    taps, channels, dtype = layout
    inner = builder.build_plan(algorithm.inner, FilterLayout(1, layout.size, dtype))
    padded_taps, bins = -(-taps // _WIDTH) * _WIDTH, np.arange(taps)
    angles, norms = np.pi * bins / taps, np.sqrt(np.where(bins, 2, 1) / taps)
    tables = np.zeros((5, padded_taps))
    tables[:2, :taps] = np.cos(angles), np.sin(angles)
    tables[2:, :taps] = norms * np.cos(angles / 2), norms * np.sin(angles / 2), (-1.0) ** bins
    transform = _Transform(
        taps=taps,
        forgetting=1 - 1 / max(_POWER_WINDOW_LENGTHS * taps, _MIN_POWER_WINDOW),
        floor=float(algorithm.floor),
        tables=tables,
        inverse_scales=np.zeros((channels, padded_taps)),
        scaled_weights=aligned_zeros(layout.size + PADDING, dtype),
    )
    # The next regressor, which the loop reads and ignores, the current one, and the earlier ones.
    regressor_count = 2 + (1 if algorithm.inner.is_elementwise else inner.lookback)
    state = {
        "sums": np.zeros((channels, 4, padded_taps), np.promote_types(dtype, float)),
        "powers": np.zeros((channels, padded_taps)),
        "regressors": np.zeros(regressor_count * layout.size + PADDING, dtype),
    }
    return wrap_plan(inner, _run_transform_loop, state, transform, lookback=1, passes=10)


def wrap_plan(
    inner: Plan, loop: Any, state: dict[str, Array], config: Any, *, lookback: int, passes: int
) -> Plan:
    """Return a plan for ``loop(block, weights, *state, *inner_arguments, config)``.

    ``loop`` calls the placeholder ``inner_loop``, which is the sample loop of ``inner``.
    """
    return replace(
        inner,
        loop=loop,
        block=None,
        state={**state, **inner.state},
        extras=(*inner.extras, config),
        bindings={**inner.bindings, "inner_loop": inner.loop},
        lookback=lookback,
        passes=inner.passes + passes,
        fallback=inner.fallback
        and wrap_plan(inner.fallback, loop, state, config, lookback=lookback, passes=passes),
    )


def _run_transform_loop(
    block: SampleBlock, weights: Array, sums: Array, powers: Array, regressors: Array, *rest: Any
) -> None:
    inner_arguments, transform, size = rest[:-1], rest[-1], block.size
    scaled_weights = transform.scaled_weights
    for n in range(len(block.target)):
        record_weights(block, n, weights)
        for index in range(
            (len(regressors) - PADDING - 2 * size - 1) // _WIDTH * _WIDTH, -1, -_WIDTH
        ):
            store(regressors, 2 * size + index, load(regressors, size + index, _WIDTH))
        mean_power = _update_transform(block, n, sums, powers, transform) / size
        _normalize(sums, powers, mean_power, weights, regressors[size:], transform)
        sample = SampleBlock(
            regressors, size, size, size, block.sample_count + n, block.target[n : n + 1],
            block.adapt[n : n + 1], block.output[n : n + 1], (block.history[0], 0, 0), block.meters,
        )  # fmt: skip
        inner_loop(sample, scaled_weights, *inner_arguments)
        update_target_peak(sample, 1, 1)
        if block.adapt[n]:
            for channel in range(len(powers)):
                for k in range(0, transform.taps, _WIDTH):
                    index = channel * transform.taps + k
                    inverse_scale = load(transform.inverse_scales[channel], k, _WIDTH)
                    store(
                        weights, index, widen(load(scaled_weights, index, _WIDTH)) * inverse_scale
                    )


def _update_transform(
    block: SampleBlock, n: int, sums: Array, powers: Array, transform: _Transform
) -> float:
    """Slide the DCT to sample ``n``, update each bin's power, and return the total power.

    Rows 0 and 1 of a channel's ``sums`` are its DCT and DST; rows 2 and 3 rebuild them from zero.
    """
    taps, offset = transform.taps, get_regressor_offset(block, n)
    until_restart = _RESTART_LENGTHS * taps - (block.sample_count + n) % (_RESTART_LENGTHS * taps)
    total = zero_like(load(powers[0], 0, _WIDTH))
    for channel in range(len(powers)):
        newest = widen(load(block.delay_line, offset + channel, 1))
        dropped = widen(load(block.delay_line, offset + block.size + channel, 1))
        rows = sums[channel]
        for row in range(0, 4 if until_restart <= taps else 2, 2):
            _rotate(rows[row], rows[row + 1], newest, dropped * (row == 0), transform.tables)
        for k in range(0, taps, _WIDTH):
            if until_restart == 1:
                for row in range(2):
                    rebuilt = load(rows[row + 2], k, _WIDTH)
                    store(rows[row], k, rebuilt)
                    store(rows[row + 2], k, zero_like(rebuilt))
            power = transform.forgetting * load(powers[channel], k, _WIDTH)
            power += abs2(load(rows[0], k, _WIDTH))
            store(powers[channel], k, where(power > 1e-290, power, 0.0))  # no denormals
            total += power
    return reduce_sum(total)


def _rotate(cosines: Array, sines: Array, newest: Any, dropped: Any, tables: Array) -> None:
    """Advance ``B = Σ x(n - m) a exp(jθ(m + ½))`` by one sample, as cosine and sine sums."""
    for k in range(0, len(cosines), _WIDTH):
        cosine, sine = load(tables[0], k, _WIDTH), load(tables[1], k, _WIDTH)
        real, imaginary = load(cosines, k, _WIDTH), load(sines, k, _WIDTH)
        change = newest - load(tables[4], k, _WIDTH) * dropped
        store(cosines, k, cosine * real - sine * imaginary + load(tables[2], k, _WIDTH) * change)
        store(sines, k, sine * real + cosine * imaginary + load(tables[3], k, _WIDTH) * change)


def _normalize(
    sums: Array,
    powers: Array,
    mean_power: float,
    weights: Array,
    regressor: Array,
    transform: _Transform,
) -> None:
    """Divide each bin of the regressor by its scale, and multiply its weight by it.

    The squared scale is ``(power / mean_power + floor) / (1 + floor)``, so white input keeps its
    level. A last vector overruns into what the next channel then writes, or into the padding.
    """
    floor, taps = transform.floor, transform.taps
    slope, size = ratio(1 / (1 + floor), mean_power), len(powers) * taps
    previous_regressor = load(regressor, size, _WIDTH)
    for channel in range(len(powers)):
        for k in range(0, taps, _WIDTH):
            index = channel * taps + k
            scale = sqrt(slope * load(powers[channel], k, _WIDTH) + floor / (1 + floor))
            inverse_scale = 1 / scale
            store(transform.inverse_scales[channel], k, inverse_scale)
            store(regressor, index, load(sums[channel, 0], k, _WIDTH) * inverse_scale)
            store(transform.scaled_weights, index, widen(load(weights, index, _WIDTH)) * scale)
    store(regressor, size, previous_regressor)


def transform_weights(weights: Array) -> Array:
    """Return the stream's weights, in the same shape, for impulse responses (..., taps, rows)."""
    if not weights.any():  # spares the import of SciPy
        return weights
    return dct(weights.mT, norm="ortho").reshape(weights.shape)


def _restore_weights(weights: Array) -> Array:
    """Invert `transform_weights`."""
    return idct(weights.reshape(weights.mT.shape), norm="ortho").mT


class TimeDomainView(EngineWrapper):
    """Presents the weights of a stream that runs `build_plan` as impulse responses."""

    def run(
        self, x: Array, d: Array, adapt: Array, output: Array, error: Array, every: int
    ) -> WeightHistory | None:
        history = self._inner.run(x, d, adapt, output, error, every)
        return history and WeightHistory(_restore_weights(history.weights))

    def get_weights(self) -> Array:
        return _restore_weights(self._inner.get_weights())

    def set_weights(self, weights: Array) -> None:
        self._inner.set_weights(transform_weights(weights))
