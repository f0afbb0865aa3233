"""Kernels shared by the partitioned filters. Row lengths are multiples of FFT_LANES."""

from typing import Any

from numpy.typing import NDArray

from tapwise.dsp.fft import FFT_LANES
from tapwise.jit.vectors import load, reduce_sum, store, widen, zero_like
from tapwise.ops import abs2


def copy_row(source: NDArray[Any], target: NDArray[Any]) -> None:
    for k in range(0, len(target), FFT_LANES):
        store(target, k, load(source, k, FFT_LANES))


def clear_row(row: NDArray[Any]) -> None:
    for k in range(0, len(row), FFT_LANES):
        store(row, k, zero_like(load(row, k, FFT_LANES)))


def compute_mean_power(row: NDArray[Any]) -> float:
    energy = zero_like(load(row, 0, FFT_LANES).real)
    for k in range(0, len(row), FFT_LANES):
        energy += abs2(load(row, k, FFT_LANES))
    return widen(reduce_sum(energy)) / len(row)


def smooth_spectrum(power: NDArray[Any], smoothed: NDArray[Any]) -> None:
    """Convolve `power` with [1/4, 1/2, 1/4], which models a block's spectral leakage."""
    last = len(power) - 1
    for start in range(1, last, FFT_LANES):
        k = min(start, last - FFT_LANES)
        adjacent = load(power, k - 1, FFT_LANES) + load(power, k + 1, FFT_LANES)
        store(smoothed, k, 0.5 * load(power, k, FFT_LANES) + 0.25 * adjacent)
    smoothed[0] = 0.75 * power[0] + 0.25 * power[1]
    smoothed[last] = 0.75 * power[last] + 0.25 * power[last - 1]


def update_path_gain(
    sums: NDArray[Any], input_power: float, output_power: float, forgetting: float
) -> float:
    """Return a path's power gain, by recursive regression of `output_power` on `input_power` > 0.

    Noise biases it upwards only. A weak block removes no more from `sums` than it adds, so the
    estimate persists through a pause.
    """
    cross_sum, square_sum = sums[0], sums[1]
    decay = 1 - min(forgetting, input_power * input_power / square_sum) if square_sum else 0.0
    sums[0], sums[1] = (
        decay * cross_sum + input_power * output_power,
        decay * square_sum + input_power * input_power,
    )
    return sums[0] / sums[1]
