"""Residual echo suppression: band gains on a low-delay STFT of the linear output, comfort noise.

A frame is four blocks long and advances by one. The analysis window is asymmetric, and the
synthesis window covers only the last two blocks, so the added latency is one block.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tapwise.dsp.fft import (
    FFT_LANES,
    FftPlan,
    allocate_aligned,
    compute_fft,
    compute_inverse_fft,
    create_fft_plan,
)
from tapwise.dsp.spectrum_kernels import clear_row, compute_mean_power
from tapwise.jit.vectors import load, store
from tapwise.ops import Array, abs2, conj, maximum, minimum, ratio, sqrt
from tapwise.tasks.echo.config import SuppressorConfig
from tapwise.tasks.echo.features import (
    ECHO_POWER,
    ERROR_ECHO_MAGNITUDE,
    ERROR_ECHO_PRODUCT,
    ERROR_FAR_MAGNITUDE,
    ERROR_POWER,
    FAR_ACTIVE_TIME,
    FAR_POWER,
    FAR_SILENT_TIME,
    MIC_POWER,
    NOISE,
    POWER_ROW_COUNT,
    STFT_ROW_COUNT,
    BandFilters,
    FeatureTracker,
    compute_features,
    create_band_filters,
    create_feature_tracker,
    interpolate_bands,
    sum_bands,
)
from tapwise.tasks.echo.network import (
    BAND_COUNT,
    ECHO_PATH,
    FEATURE_COUNT,
    GAIN,
    LOGITS,
    NEAR_END,
    NetworkWeights,
    allocate_activations,
    compute_band_mean,
    compute_logits,
    compute_sigmoid,
    load_bands,
    load_network_weights,
)

FRAME_BLOCK_COUNT = 4
GAIN_OVERSHOOT = 1.05  # scales the sigmoid, so that the clipped gain reaches exactly 1
NEAR_END_PROBABILITY, BYPASS = 0, 1  # elements of `Suppressor.decisions`
_ERROR, _MIC, _FAR = 0, 1, 2  # rows of `Suppressor.spectra`
_NOISE_OFFSET_COUNT = 8191  # prime, so that the quadratic sequence of offsets has a long period


class Suppressor(NamedTuple):
    weights: NetworkWeights
    plan: FftPlan
    windows: Array  # analysis, synthesis
    bands: BandFilters
    block_bands: BandFilters  # the same bands on the linear stage's bins
    inverse_band_widths: Array
    noise_phasors: Array  # unit magnitude and random phase
    tracker: FeatureTracker
    activations: Array
    decisions: Array
    overlap: Array  # the second half of the previous synthesis frame
    # Scratch:
    gains: Array
    frame: Array
    spectra: Array
    bin_values: Array
    band_powers: Array
    features: Array


def create_suppressor(block_size: int, sample_rate: float) -> Suppressor:
    bin_count = FRAME_BLOCK_COUNT * block_size // 2
    bands = create_band_filters(bin_count, sample_rate)
    return Suppressor(
        weights=load_network_weights(),
        plan=create_fft_plan(bin_count, np.float32),
        windows=design_windows(block_size),
        bands=bands,
        block_bands=create_band_filters(block_size, sample_rate),
        inverse_band_widths=ratio(np.float32(1), bands.weights.sum(axis=1)).astype(np.float32),
        noise_phasors=_generate_phasors(_NOISE_OFFSET_COUNT + bin_count),
        tracker=create_feature_tracker(block_size / sample_rate),
        activations=allocate_activations(),
        decisions=np.array([0.0, 1.0]),
        overlap=allocate_aligned(block_size, dtype=np.float32),
        gains=allocate_aligned(BAND_COUNT, dtype=np.float32),
        frame=allocate_aligned(2 * bin_count, dtype=np.float32),
        spectra=allocate_aligned(3, bin_count, dtype=np.complex64),
        bin_values=allocate_aligned(STFT_ROW_COUNT, bin_count, dtype=np.float32),
        band_powers=allocate_aligned(POWER_ROW_COUNT, BAND_COUNT, dtype=np.float32),
        features=allocate_aligned(FEATURE_COUNT, BAND_COUNT, dtype=np.float32),
    )


def design_windows(block_size: int) -> Array:
    """Return analysis and synthesis windows whose product is a Hann window of two blocks."""
    time = (np.arange(FRAME_BLOCK_COUNT * block_size) + 0.5) / block_size  # in blocks
    peak = FRAME_BLOCK_COUNT - 1
    analysis = np.sin(np.pi / 2 * np.minimum(time / peak, FRAME_BLOCK_COUNT - time))
    hann = np.cos(np.pi / 2 * (time - peak)) ** 2 * (time > peak - 1)
    return np.array([analysis, hann / analysis], np.float32)


@cache
def _generate_phasors(count: int) -> Array:
    return np.exp(2j * np.pi * np.random.default_rng(0).random(count)).astype(np.complex64)


def analyze_frame(
    suppressor: Suppressor, error: Array, mic: Array, far: Array, stop: int, far_stop: int
) -> None:
    """Store the spectra and band powers of the frames that end at ``stop`` and ``far_stop``."""
    spectra, values, frame = suppressor.spectra, suppressor.bin_values, suppressor.frame
    clear_row(values[FAR_POWER])
    for index in range(_FAR + len(far)):
        signal = error if index == _ERROR else mic if index == _MIC else far[index - _FAR]
        start = (stop if index < _FAR else far_stop) - len(frame)
        for n in range(0, len(frame), FFT_LANES):
            window = load(suppressor.windows[0], n, FFT_LANES)
            store(frame, n, window * load(signal, start + n, FFT_LANES))
        compute_fft(suppressor.plan, frame, spectra[min(index, _FAR)])
        for k in range(0, spectra.shape[1] * (index >= _FAR), FFT_LANES):
            power = abs2(load(spectra[_FAR], k, FFT_LANES))
            store(values[FAR_POWER], k, load(values[FAR_POWER], k, FFT_LANES) + power)
    for k in range(0, spectra.shape[1], FFT_LANES):
        error_bin, mic_bin = load(spectra[_ERROR], k, FFT_LANES), load(spectra[_MIC], k, FFT_LANES)
        echo_bin = mic_bin - error_bin
        error_magnitude = sqrt(abs2(error_bin))
        far_magnitude = sqrt(load(values[FAR_POWER], k, FFT_LANES))
        store(values[ERROR_POWER], k, abs2(error_bin))
        store(values[MIC_POWER], k, abs2(mic_bin))
        store(values[ECHO_POWER], k, abs2(echo_bin))
        store(values[ERROR_ECHO_PRODUCT], k, (error_bin * conj(echo_bin)).real)
        store(values[ERROR_ECHO_MAGNITUDE], k, error_magnitude * sqrt(abs2(echo_bin)))
        store(values[ERROR_FAR_MAGNITUDE], k, error_magnitude * far_magnitude)
    sum_bands(suppressor.bands, values, suppressor.band_powers)


def compute_gains(
    suppressor: Suppressor, config: SuppressorConfig, far: Array, stop: int, detection: float
) -> None:
    """Run the network on the analysed frame, and update the decisions and the band gains.

    ``far[:, :stop]`` is the far end without delay. `compute_features` describes ``detection``.
    """
    tracker, decisions, frame_size = suppressor.tracker, suppressor.decisions, len(suppressor.frame)
    far_power = 0.0
    for channel in range(len(far)):
        far_power += compute_mean_power(far[channel, stop - frame_size // 2 : stop])
    far_power *= frame_size**2 / (4 * BAND_COUNT)  # Parseval's factor for the mean band power
    powers, features = suppressor.band_powers, suppressor.features
    compute_features(tracker, config.features, powers, far_power, detection, features)
    compute_logits(suppressor.weights, suppressor.activations, features)
    logits = suppressor.activations[LOGITS:]
    near_end, echo_path = load_bands(logits, NEAR_END), load_bands(logits, ECHO_PATH)
    decisions[NEAR_END_PROBABILITY] = compute_sigmoid(compute_band_mean(near_end))
    echo_probability = compute_sigmoid(compute_band_mean(echo_path))
    is_undetected = detection == 0 and tracker.levels[FAR_ACTIVE_TIME] > config.detection_time
    threshold = (
        config.min_undetected_echo_probability if is_undetected else config.min_echo_probability
    )
    is_echo_free = tracker.levels[FAR_SILENT_TIME] > config.echo_timeout or (
        detection < 1 and echo_probability < threshold
    )
    step = tracker.frame_duration / config.bypass_fade_time
    decisions[BYPASS] = min(decisions[BYPASS] + step, 1.0) if is_echo_free else 0.0
    gains = minimum(
        GAIN_OVERSHOOT * compute_sigmoid(load_bands(logits, GAIN) + config.gain_bias), 1.0
    )
    # Squaring the gains costs nothing where there is no speech to distort.
    gains *= gains + decisions[NEAR_END_PROBABILITY] * (1.0 - gains)
    store(suppressor.gains, 0, maximum(gains, config.min_gain))


def synthesize_block(
    suppressor: Suppressor, config: SuppressorConfig, block_index: int, output: Array
) -> None:
    """Apply the band gains, add comfort noise, and overlap-add one block into ``output``."""
    spectra, frame, block_size = suppressor.spectra, suppressor.frame, len(output)
    bin_gains, bin_noise = suppressor.bin_values[0], suppressor.bin_values[1]
    gains, band_noise = suppressor.gains, suppressor.band_powers[0]
    density = load_bands(suppressor.tracker.statistics, NOISE)
    density *= load(suppressor.inverse_band_widths, 0, BAND_COUNT)
    store(band_noise, 0, config.comfort_noise * (1.0 - abs2(load(gains, 0, BAND_COUNT))) * density)
    for band_values, bin_values in ((gains, bin_gains), (band_noise, bin_noise)):
        clear_row(bin_values)
        interpolate_bands(suppressor.bands, band_values, bin_values)
    bypass = suppressor.decisions[BYPASS]
    cycle, phase = divmod(block_index, _NOISE_OFFSET_COUNT)
    offset = (phase * (2731 * phase + 1237) + 4099 * cycle) % _NOISE_OFFSET_COUNT
    for k in range(0, len(bin_gains), FFT_LANES):
        phasor = load(suppressor.noise_phasors, offset + k, FFT_LANES)
        value = load(bin_gains, k, FFT_LANES) * load(spectra[_ERROR], k, FFT_LANES)
        value += sqrt(load(bin_noise, k, FFT_LANES)) * phasor
        store(spectra[_FAR], k, value + bypass * (load(spectra[_MIC], k, FFT_LANES) - value))
    compute_inverse_fft(suppressor.plan, spectra[_FAR], frame)
    window, start = suppressor.windows[1], len(frame) - 2 * block_size
    for n in range(0, block_size, FFT_LANES):
        first, second = start + n, start + block_size + n
        head = load(window, first, FFT_LANES) * load(frame, first, FFT_LANES)
        store(output, n, load(suppressor.overlap, n, FFT_LANES) + head)
        tail = load(window, second, FFT_LANES) * load(frame, second, FFT_LANES)
        store(suppressor.overlap, n, tail)
