"""The partitioned frequency-domain adaptive filter.

The weights stay in the time domain and are updated once per block. Between updates the output is
a plain convolution, computed by dot products for few samples and by FFTs for many. It therefore
has no latency, and does not depend on the lengths of the calls.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from tapwise.algorithms import FrequencyDomain
from tapwise.dsp.fft import FFT_LANES, SMALLEST_SIZE, compute_fft, compute_inverse_fft
from tapwise.dsp.spectrum_kernels import (
    clear_row,
    compute_mean_power,
    copy_row,
    smooth_spectrum,
    update_path_gain,
)
from tapwise.engines.block_driver import MAINTENANCE_PERIOD
from tapwise.engines.fdaf.partitions import (
    Partitions,
    SampleReader,
    allocate_spectra,
    convolve_spectra,
    create_partitions,
    get_input_row,
    get_weight_slice,
    read_complex_sample,
    read_frame,
    read_real_sample,
    round_up_to_power_of_two,
    transform_input,
    transform_weights,
    write_frame,
)
from tapwise.engines.plan import (
    FilterLayout,
    Plan,
    SampleBlock,
    detect_overshoot,
    get_regressor_offset,
    record_weights,
)
from tapwise.engines.vector_algebra import compute_dot
from tapwise.jit.vectors import cast, get_register_width, load, store, widen
from tapwise.ops import Array, abs2, conj, maximum, minimum

DEFAULT_PARTITION_COUNT = 2
MIN_POWER_BY_DTYPE = {"float32": 1e-30, "float64": 1e-140}  # powers are squared, in float64
FFT_COST_PER_SAMPLE = 40  # in multiplications of a dot product
SPECTRAL_PRODUCT_COST = 8  # per weight, likewise

POWER_MEMORY, PATH_GAIN_MEMORY = 2, 8  # in units of taps + block samples
NOISE_REGULARIZATION = 0.3  # times the input power that would explain a bin's error
MAX_ERROR_PEAK_RATIO = 2.0  # of that error to the mean over the bins
PAUSE_REGULARIZATION = 0.03  # times the long-term input power
# A block's sidelobes at k bins average 1 / (π k²) of a tone's power, or twice that of its peak bin.
LEAKAGE_RATIO = 2 / math.pi

# Indices of the scalar state. The energy is summed over the block's adapted samples.
_SPECTRA_STALE, _UPDATE_PENDING, _ADAPTED_COUNT, _TARGET_ENERGY, _SCALAR_COUNT = range(5)


class _FdafBindings(TypedDict):
    WIDTH: int
    read_sample: SampleReader


class _ConvolutionConfig(NamedTuple):
    partitions: Partitions  # no longer than a `SampleBlock`, whatever the update block
    min_fft_samples: int  # from which FFTs are faster than dot products


class _UpdateConfig(NamedTuple):
    partitions: Partitions
    step: float
    eps: float
    has_adaptive_eps: bool
    min_power: float  # added to powers, against division by zero and denormals in silence
    error_spectrum: Array  # scratch, as are the next three
    raw_power: Array
    smoothed_power: Array
    peak_power: Array  # two rows, each with a spectrum's length of padding at both ends


class _UpdateState(NamedTuple):
    input_spectra: Array
    errors: Array  # of this block; zero where adaptation is masked
    mean_power: Array  # of the input per bin and sample, averaged over time
    path_gain_sums: Array
    weight_update: Array


def build_plan(algorithm: FrequencyDomain, layout: FilterLayout) -> Plan:
    default_length = max(layout.taps // DEFAULT_PARTITION_COUNT, min(layout.taps, SMALLEST_SIZE))
    length = int(algorithm.block or round_up_to_power_of_two(default_length))
    partitions = create_partitions(layout, length)
    if algorithm.eps is None:
        # Older samples have no part in the exact gradient, but normalisation would mix them in.
        partitions = partitions._replace(window_length=length + min(length, layout.taps))
    bin_count, real_dtype = len(partitions.spectrum), partitions.frame.dtype
    config = _UpdateConfig(
        partitions=partitions,
        step=float(algorithm.step),
        eps=float(algorithm.eps or 0),
        has_adaptive_eps=algorithm.eps is None,
        min_power=MIN_POWER_BY_DTYPE[real_dtype.name],
        error_spectrum=np.zeros_like(partitions.spectrum),
        raw_power=np.zeros(bin_count, real_dtype),
        smoothed_power=np.zeros(bin_count, real_dtype),
        peak_power=np.zeros((2, 3 * bin_count), real_dtype),
    )
    output_length = min(max(round_up_to_power_of_two(length), SMALLEST_SIZE), MAINTENANCE_PERIOD)
    output_partitions = create_partitions(layout, output_length)
    fft_cost = FFT_COST_PER_SAMPLE * (layout.channels + 1) * output_length
    min_fft_samples = SPECTRAL_PRODUCT_COST + fft_cost // layout.size
    return Plan(
        loop=_run_fdaf,
        state={
            "tallies": np.eye(_SCALAR_COUNT)[_SPECTRA_STALE],
            "recent": allocate_spectra(output_partitions, layout.channels),
            "responses": allocate_spectra(output_partitions, layout.channels),
            "inputs": allocate_spectra(partitions, layout.channels),
            "errors": np.zeros(length, layout.dtype),
            "power": np.zeros(bin_count, real_dtype),
            "gain_sums": np.zeros(2),
            "change": np.zeros(layout.size, layout.dtype),
        },
        extras=(config, _ConvolutionConfig(output_partitions, min_fft_samples)),
        bindings=_FdafBindings(
            WIDTH=2 * get_register_width(layout.dtype),
            read_sample=read_complex_sample if layout.dtype.kind == "c" else read_real_sample,
        ),
        lookback=max(1, partitions.frame_length - layout.taps),
        passes=1 + 2 * FFT_COST_PER_SAMPLE * partitions.frame_length // length**2,
        advice=lambda *_: "use a smaller step, or a larger eps, or leave eps out",
        resets_on_overshoot=algorithm.eps is None,
        adopt_weights=_discard_pending_update,
    )


def _discard_pending_update(state: Mapping[str, Array]) -> None:
    """Drop the errors, update and spectra that belong to the previous weights."""
    state["errors"][...] = 0
    state["tallies"][[_UPDATE_PENDING, _SPECTRA_STALE]] = False, True


def _run_fdaf(
    block: SampleBlock, weights: Array, scalars: Array, recent_spectra: Array,
    weight_spectra: Array, input_spectra: Array, errors: Array, mean_power: Array,
    path_gain_sums: Array, weight_update: Array, config: _UpdateConfig,
    convolution: _ConvolutionConfig,
) -> None:  # fmt: skip
    """Filter and adapt over `block`, in segments within which the weights are constant."""
    state = _UpdateState(input_spectra, errors, mean_power, path_gain_sums, weight_update)
    partitions, update_length = convolution.partitions, config.partitions.length
    start = int(np.intp(0))  # a literal 0 would compile the helpers twice
    may_use_fft = convolution.min_fft_samples <= min(update_length, partitions.length)
    while start < len(block.target):
        is_pending = scalars[_UPDATE_PENDING] != 0
        stop = _find_segment_end(block, start, update_length, partitions.length, is_pending)
        uses_fft = stop - start >= convolution.min_fft_samples
        if uses_fft or (may_use_fft and (block.sample_count + stop) % partitions.length == 0):
            transform_input(partitions, block, stop - 1, recent_spectra)
        if uses_fft:
            if scalars[_SPECTRA_STALE]:
                transform_weights(partitions, block, weights, weight_spectra)
                scalars[_SPECTRA_STALE] = False
            convolve_spectra(partitions, block, start, stop, recent_spectra, weight_spectra)
        else:
            for n in range(start, stop):
                regressor = block.delay_line[get_regressor_offset(block, n) :]
                block.output[n] = compute_dot(weights, regressor, block.size)
        if config.has_adaptive_eps:
            stop = _find_overshoot(block, start, stop)
            if stop == start:
                weights[: block.size] = errors[:] = 0
                scalars[_UPDATE_PENDING], scalars[_SPECTRA_STALE] = False, True
                continue
        _accumulate_errors(block, start, stop, weights, errors, scalars)
        if (block.sample_count + stop) % update_length == 0:
            _finish_update_block(config, state, block, stop - 1, scalars)
        if scalars[_UPDATE_PENDING] and block.adapt[stop - 1]:
            for tap in range(block.size):
                weights[tap] += weight_update[tap]
            scalars[_UPDATE_PENDING], scalars[_SPECTRA_STALE] = False, True
        start = stop


def _find_segment_end(
    block: SampleBlock, start: int, update_length: int, output_length: int, is_pending: bool
) -> int:
    """Return the next boundary of either length, or the first point for a postponed update."""
    time = block.sample_count + start
    remaining = min(update_length - time % update_length, output_length - time % output_length)
    stop = min(len(block.target), start + remaining)
    if is_pending:
        for n in range(start, stop):
            if block.adapt[n]:
                return n + 1
    return stop


def _find_overshoot(block: SampleBlock, start: int, stop: int) -> int:
    """Return the first sample of ``start:stop`` whose output overshoots, or `stop`."""
    for n in range(start, stop):
        if detect_overshoot(block, n, block.output[np.uintp(n)], 1):
            return n
    return stop


def _accumulate_errors(
    block: SampleBlock, start: int, stop: int, weights: Array, errors: Array, scalars: Array
) -> None:
    """Store the masked errors of samples ``start:stop``, and sum the energy of d."""
    target, output = block.target[start:stop], block.output[start:stop]
    adapt, stored = block.adapt[start:stop], errors[(block.sample_count + start) % len(errors) :]
    adapted_count = target_energy = 0.0
    for n in range(len(target)):
        stored[n] = (target[n] - output[n]) * adapt[n]
        adapted_count += adapt[n]
        target_energy += abs2(widen(target[n])) * adapt[n]
    scalars[_ADAPTED_COUNT] += adapted_count
    scalars[_TARGET_ENERGY] += target_energy
    if block.history[1]:
        for n in range(start, stop):
            record_weights(block, n, weights)


def _finish_update_block(
    config: _UpdateConfig, state: _UpdateState, block: SampleBlock, sample: int, scalars: Array
) -> None:
    """Compute the update for the block that ends at `sample`."""
    transform_input(config.partitions, block, sample, state.input_spectra)
    if scalars[_ADAPTED_COUNT]:
        target_power = scalars[_TARGET_ENERGY] / scalars[_ADAPTED_COUNT]
        _compute_weight_update(config, state, block, sample, target_power)
        scalars[_UPDATE_PENDING] = True
        scalars[_ADAPTED_COUNT] = scalars[_TARGET_ENERGY] = 0


def _compute_weight_update(
    config: _UpdateConfig, state: _UpdateState, block: SampleBlock, sample: int, target_power: float
) -> None:
    """Write the constrained, normalised gradient of each partition to `state.weight_update`."""
    partitions, error_spectrum = config.partitions, config.error_spectrum
    write_frame(partitions, partitions.frame_length - partitions.length, state.errors)
    compute_fft(partitions.fft, partitions.frame, error_spectrum)
    _normalize_error_spectrum(config, state, block, target_power)
    for row in range(len(state.input_spectra)):
        spectrum = state.input_spectra[get_input_row(partitions, block, sample, row)]
        for k in range(0, len(spectrum), FFT_LANES):
            gradient = conj(load(spectrum, k, FFT_LANES)) * load(error_spectrum, k, FFT_LANES)
            store(partitions.spectrum, k, gradient)
        compute_inverse_fft(partitions.fft, partitions.spectrum, partitions.frame)
        read_frame(partitions, 0, state.weight_update[get_weight_slice(partitions, block, row)])


def _normalize_error_spectrum(
    config: _UpdateConfig, state: _UpdateState, block: SampleBlock, target_power: float
) -> None:
    """Multiply the error spectrum by the step, divided by each bin's regularised input energy."""
    length, spectrum = config.partitions.length, config.error_spectrum
    rate = length / (block.size // block.stride + length)
    input_power = _estimate_input_psd(config, state.input_spectra)
    if input_power <= config.min_power:  # too near underflow to normalise by
        clear_row(spectrum)
        return
    floor = error_weight = max_error_power = 0.0
    if config.has_adaptive_eps and target_power > config.min_power:
        forgetting = rate / PATH_GAIN_MEMORY
        path_gain = update_path_gain(state.path_gain_sums, input_power, target_power, forgetting)
        error_weight = NOISE_REGULARIZATION / (path_gain * length)
        # Above this, a bin's error is more likely a resonance of the system than noise.
        max_error_power = MAX_ERROR_PEAK_RATIO * compute_mean_power(spectrum)
        _apply_leakage_floor(config)
        # Spectral leakage spreads the error into weak bins, the more so in a short block.
        floor = input_power * config.partitions.frame_length / length**2
        # If d is stronger than the input explains, the input has paused and d is only noise.
        long_term_power = math.sqrt(forgetting * state.path_gain_sums[1])
        unexplained_fraction = max(0.0, 1 - path_gain * input_power / target_power)
        floor += PAUSE_REGULARIZATION * long_term_power * unexplained_fraction
    for k in range(0, len(spectrum), FFT_LANES):
        power = load(config.smoothed_power, k, FFT_LANES) + config.min_power
        mean_power, error = load(state.mean_power, k, FFT_LANES), load(spectrum, k, FFT_LANES)
        mean_power += rate / POWER_MEMORY * (power - mean_power)
        store(state.mean_power, k, mean_power)
        # The mean alone would be too low at an onset, and the step too large.
        noise = error_weight * minimum(abs2(error), max_error_power)
        level = maximum(mean_power, power) + floor + noise
        store(spectrum, k, error * config.step / (level * (block.size + length) + config.eps))


def _apply_leakage_floor(config: _UpdateConfig) -> None:
    """Raise `config.smoothed_power` to the envelope of the sidelobes of its peaks.

    A tone near a bin's centre has no sidelobes in the input's frame, but has them in the error's
    shorter block. Normalising those by a power near zero can reverse the constrained gradient.
    """
    power, partitions = config.smoothed_power, config.partitions
    bin_count, source, target = len(power), config.peak_power[0], config.peak_power[1]
    is_periodic = bin_count == partitions.frame_length  # a complex signal's spectrum
    squared_width = (partitions.frame_length / partitions.window_length) ** 2  # of a peak, in bins
    copy_row(power, source[bin_count : 2 * bin_count])
    distance = 1
    while distance < bin_count // 2:  # each pass triples the span of the running maximum
        if is_periodic:
            copy_row(source[bin_count:], source[:bin_count])
            copy_row(source[bin_count:], source[2 * bin_count :])
        ratio = LEAKAGE_RATIO * squared_width / (squared_width + distance**2)
        for k in range(0, bin_count, FFT_LANES):
            index = bin_count + k
            below = load(source, index - distance, FFT_LANES)
            above = load(source, index + distance, FFT_LANES)
            peak = maximum(load(source, index, FFT_LANES), maximum(below, above))
            store(target, index, peak)
            store(power, k, maximum(load(power, k, FFT_LANES), cast(ratio, peak) * peak))
        source, target, distance = target, source, 3 * distance


def _estimate_input_psd(config: _UpdateConfig, input_spectra: Array) -> float:
    """Write each bin's power per sample to `config.smoothed_power`, and return their mean."""
    raw_power, scale = config.raw_power, 1 / (len(input_spectra) * config.partitions.window_length)
    clear_row(raw_power)
    for row in range(len(input_spectra)):
        for k in range(0, len(raw_power), FFT_LANES):
            power = scale * abs2(load(input_spectra[row], k, FFT_LANES))
            store(raw_power, k, load(raw_power, k, FFT_LANES) + power)
    smooth_spectrum(raw_power, config.smoothed_power)
    total = 0.0
    for k in range(len(raw_power)):
        total += widen(raw_power[k])
    return total / len(raw_power)
