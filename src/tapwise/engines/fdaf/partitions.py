"""Uniformly partitioned overlap-save convolution of a delay line with its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapwise import limits
from tapwise.dsp.fft import (
    FFT_LANES,
    SMALLEST_SIZE,
    FftPlan,
    allocate_aligned,
    compute_fft,
    compute_inverse_fft,
    create_fft_plan,
)
from tapwise.dsp.spectrum_kernels import clear_row
from tapwise.engines.plan import FilterLayout, SampleBlock, get_regressor_offset
from tapwise.errors import ParameterError
from tapwise.jit import placeholder
from tapwise.jit.vectors import load, multiply_add, store, zero_like
from tapwise.ops import Array

type SampleReader = Callable[[Array, Array, int], Any]
read_sample: SampleReader = placeholder()  # `read_real_sample` or `read_complex_sample`


class Partitions(NamedTuple):
    """The partitioning of a filter. An array of spectra has a row per partition and channel."""

    length: int  # taps per partition
    partition_count: int
    frame_length: int  # at least two partitions
    window_length: int  # the newest input samples in a frame; the older ones are zeroed
    fft: FftPlan
    frame: Array  # scratch
    spectrum: Array  # scratch


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def create_partitions(layout: FilterLayout, length: int) -> Partitions:
    """Plan the transforms for partitions of `length` taps."""
    count = -(-layout.taps // length)
    frame_length = 2 * max(round_up_to_power_of_two(length), SMALLEST_SIZE)
    bin_count = frame_length if layout.dtype.kind == "c" else frame_length // 2
    if count * layout.channels * bin_count > limits.MAX_FREQUENCY_BINS:
        raise ParameterError(
            f"fdaf needs over {limits.MAX_FREQUENCY_BINS} bins for {layout.size} weights with"
            f" block={length}; choose a block nearer to the number of taps, or use nlms"
        )
    fft = create_fft_plan(bin_count, layout.dtype)
    frame = allocate_aligned(2 * bin_count, dtype=fft.work.dtype)
    spectrum = allocate_aligned(bin_count, dtype=np.result_type(frame, 1j))
    return Partitions(length, count, frame_length, frame_length, fft, frame, spectrum)


def allocate_spectra(partitions: Partitions, channels: int) -> Array:
    spectrum = partitions.spectrum
    return np.zeros((partitions.partition_count * channels, len(spectrum)), spectrum.dtype)


def read_real_sample(reals: Array, _: Array, index: int) -> Any:
    return reals[index]


def read_complex_sample(reals: Array, imaginaries: Array, index: int) -> Any:
    return complex(reals[index], imaginaries[index])


def write_frame(partitions: Partitions, start: int, values: Array) -> None:
    """Write `values` into the scratch frame from `start`, and zero the rest of it."""
    frame = partitions.frame
    clear_row(frame)
    reals, imaginaries = frame[start:], frame[partitions.frame_length + start :]
    for n in range(len(values)):
        reals[n] = values[n].real
    if len(imaginaries):
        for n in range(len(values)):
            imaginaries[n] = values[n].imag


def read_frame(partitions: Partitions, start: int, values: Array) -> None:
    """Copy the scratch frame from `start` into `values`."""
    frame = partitions.frame
    reals, imaginaries = frame[start:], frame[partitions.frame_length + start :]
    for n in range(len(values)):
        values[n] = read_sample(reals, imaginaries, n)


def get_input_row(partitions: Partitions, block: SampleBlock, sample: int, row: int) -> int:
    """Return the row, in the ring buffer of input spectra, that multiplies weight row `row`."""
    partition, channel = divmod(row, block.stride)
    newest = (block.sample_count + sample) // partitions.length
    return (newest - partition) % partitions.partition_count * block.stride + channel


def get_weight_slice(partitions: Partitions, block: SampleBlock, row: int) -> slice:
    """Return the indices of the weights of one partition and channel."""
    partition, channel = divmod(row, block.stride)
    start = partition * partitions.length * block.stride + channel
    return slice(start, min(start + partitions.length * block.stride, block.size), block.stride)


def transform_input(
    partitions: Partitions, block: SampleBlock, sample: int, input_spectra: Array
) -> None:
    """Transform the input frame up to `sample`, zero-padded to the end of its partition."""
    length = partitions.window_length - (-(block.sample_count + sample + 1) % partitions.length)
    offset = get_regressor_offset(block, sample)
    start = partitions.frame_length - partitions.window_length
    for channel in range(block.stride):
        newest_first = block.delay_line[offset + channel :: block.stride][:length]
        write_frame(partitions, start, newest_first[::-1])
        spectrum = input_spectra[get_input_row(partitions, block, sample, channel)]
        compute_fft(partitions.fft, partitions.frame, spectrum)


def transform_weights(
    partitions: Partitions, block: SampleBlock, weights: Array, weight_spectra: Array
) -> None:
    for row in range(len(weight_spectra)):
        write_frame(partitions, 0, weights[get_weight_slice(partitions, block, row)])
        compute_fft(partitions.fft, partitions.frame, weight_spectra[row])


def convolve_spectra(
    partitions: Partitions,
    block: SampleBlock,
    start: int,
    stop: int,
    input_spectra: Array,
    weight_spectra: Array,
) -> None:
    """Write ``block.output[start:stop]``, which must lie within one partition of the stream."""
    total, row_count = partitions.spectrum, len(weight_spectra)
    newest_row = get_input_row(partitions, block, start, 0)
    for k in range(0, len(total), FFT_LANES):
        sums, first_row = zero_like(load(total, k, FFT_LANES)), newest_row
        for partition_row in range(0, row_count, block.stride):
            for channel in range(block.stride):
                weights = load(weight_spectra[np.uintp(partition_row + channel)], k, FFT_LANES)
                inputs = load(input_spectra[np.uintp(first_row + channel)], k, FFT_LANES)
                sums = multiply_add(sums, weights, inputs)
            first_row = (first_row if first_row else row_count) - block.stride
        store(total, k, sums)
    compute_inverse_fft(partitions.fft, total, partitions.frame)
    phase = (block.sample_count + start) % partitions.length
    first = partitions.frame_length - partitions.length + phase
    read_frame(partitions, first, block.output[start:stop])
