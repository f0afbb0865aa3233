"""The state of the echo canceller and the compiled loop that processes each block."""

import math
from typing import NamedTuple

import numpy as np

from tapwise import limits
from tapwise.dsp.fft import (
    FFT_LANES,
    FftPlan,
    allocate_aligned,
    compute_fft,
    compute_inverse_fft,
    create_fft_plan,
)
from tapwise.dsp.spectrum_kernels import clear_row, compute_mean_power, copy_row
from tapwise.jit import Kernel
from tapwise.jit.vectors import load, store
from tapwise.ops import Array
from tapwise.tasks.echo.combiner import (
    CANDIDATE_COUNT,
    MAIN,
    MIC,
    SHADOW,
    OutputCombiner,
    combine_errors,
    correct_echo_gain,
    create_combiner,
    update_error_power,
    update_error_ratios,
)
from tapwise.tasks.echo.config import EchoConfig, LoopConfig
from tapwise.tasks.echo.drift import (
    INTERPOLATOR_RADIUS,
    DriftTracker,
    advance_lag,
    create_drift_tracker,
    estimate_timing_error,
    read_delayed_frame,
    update_drift_estimate,
)
from tapwise.tasks.echo.features import MAIN_ERROR, POWER_ROW_COUNT, sum_bands
from tapwise.tasks.echo.kalman import (
    KalmanFilter,
    PathPrior,
    blend_weights,
    constrain_weights,
    convert_to_planar,
    create_kalman_filter,
    create_path_prior,
    predict_echo,
    sum_weight_powers,
    update_path_prior,
    update_weights,
)
from tapwise.tasks.echo.suppressor import (
    Suppressor,
    analyze_frame,
    compute_gains,
    create_suppressor,
    synthesize_block,
)

MIC_ENERGY, MAIN_ERROR_ENERGY, ECHO_ENERGY, LINEAR_ENERGY = range(4)  # of `segment_energies`
DELAY, DETECTION = range(2)  # of `delay_estimate`
_FLUSH_THRESHOLD = 1e-15  # the high-pass's tail is zeroed here, before it becomes subnormal


class HighpassFilter(NamedTuple):
    """A biquad in transposed direct form II."""

    gain: float
    numerator: tuple[float, float]  # the coefficients of 1/z and 1/z²
    denominator: tuple[float, float]
    delay_elements: Array  # two per signal


class CancellerState(NamedTuple):
    """All that the loop reads and writes. The signal buffers share one time axis."""

    config: LoopConfig
    far: Array  # one row per channel
    mic: Array
    linear_output: Array
    suppressed_output: Array  # one block later than the linear output
    lookahead: int  # samples that must follow a block for the far end to be interpolated
    highpass: HighpassFilter
    tracker: DriftTracker
    plan: FftPlan
    far_spectra: Array  # one planar row per filter row
    spectra_are_stale: Array  # one flag: the lag has jumped, so all rows must be recomputed
    block_count: Array  # one element
    mic_length: float  # of a recording, after which `mic` is padding; infinite for a live stream
    prior: PathPrior
    filters: tuple[KalmanFilter, KalmanFilter]  # main, shadow
    combiner: OutputCombiner
    runs_suppressor: bool
    suppresses: bool  # the output is the suppressor's
    suppressor: Suppressor
    delay_estimate: Array  # the lag of the strongest echo; the `detection` of `compute_features`
    segment_energies: Array  # sums of block powers, which the alignment logic reads and clears
    block_powers: Array  # scratch: the rows of the suppressor's band powers from `MAIN_ERROR` on
    frame: Array  # scratch, two blocks long
    spectrum: Array  # scratch


def compute_block_size(config: EchoConfig, sample_rate: float) -> int:
    return 1 << int(math.log2(config.max_block_duration * sample_rate))


def compute_latency(block_size: int) -> int:
    """Return one block, plus a quarter as a margin for drift, plus the interpolator's radius."""
    return block_size + block_size // 4 + INTERPOLATOR_RADIUS


def create_state(
    config: EchoConfig,
    sample_rate: float,
    channel_count: int,
    history_size: int,
    *,
    highpass: bool,
    runs_suppressor: bool,
    suppresses: bool,
    mic_length: float,
) -> CancellerState:
    """Allocate a state whose signal buffers hold ``history_size`` samples and one segment."""
    block_size = compute_block_size(config, sample_rate)
    buffer_size = history_size + config.segment_block_count * block_size
    row_count = channel_count * round(config.path_duration * sample_rate / block_size)
    lookahead = compute_latency(block_size) - block_size
    max_lag = config.max_delay * sample_rate
    main, shadow = (create_kalman_filter(row_count, block_size) for _ in range(2))
    return CancellerState(
        config=config.loop,
        far=allocate_aligned(channel_count, buffer_size, dtype=np.float32),
        mic=allocate_aligned(buffer_size, dtype=np.float32),
        linear_output=allocate_aligned(buffer_size, dtype=np.float32),
        suppressed_output=allocate_aligned(buffer_size, dtype=np.float32),
        lookahead=lookahead,
        highpass=_design_highpass(sample_rate, channel_count + 1, enabled=highpass),
        tracker=create_drift_tracker(float(INTERPOLATOR_RADIUS - lookahead), max_lag),
        plan=create_fft_plan(block_size, np.float32),
        far_spectra=allocate_aligned(row_count, 2 * block_size, dtype=np.float32),
        spectra_are_stale=np.zeros(1, np.bool_),
        block_count=np.zeros(1, np.int64),
        mic_length=float(mic_length),
        prior=create_path_prior(row_count),
        filters=(main, shadow),
        combiner=create_combiner(block_size),
        runs_suppressor=runs_suppressor,
        suppresses=suppresses,
        suppressor=create_suppressor(block_size, sample_rate),
        delay_estimate=np.zeros(2),
        segment_energies=np.zeros(4),
        block_powers=allocate_aligned(POWER_ROW_COUNT - MAIN_ERROR, block_size, dtype=np.float32),
        frame=allocate_aligned(2 * block_size, dtype=np.float32),
        spectrum=allocate_aligned(block_size, dtype=np.complex64),
    )


def _design_highpass(sample_rate: float, signal_count: int, *, enabled: bool) -> HighpassFilter:
    """Return SpeexDSP's DC notch at its 16 kHz corner frequency, or else the identity filter."""
    delay_elements = np.zeros((signal_count, 2))
    if not enabled:
        return HighpassFilter(1.0, (0.0, 0.0), (0.0, 0.0), delay_elements)
    radius = 0.982 ** (16000 / sample_rate)
    # The last term moves the poles off the real axis, which steepens the corner.
    denominator = (-2 * radius, radius**2 + 0.7 * (1 - radius) ** 2)
    return HighpassFilter(radius, (-2.0, 1.0), denominator, delay_elements)


def _apply_highpass(highpass: HighpassFilter, signal_index: int, samples: Array) -> None:
    """Filter the next ``samples`` of signal ``signal_index`` in place."""
    delay_elements = highpass.delay_elements[signal_index]
    first, second = delay_elements[0], delay_elements[1]
    for n in range(len(samples)):
        sample = highpass.gain * samples[n]
        output = sample + first
        first = second + highpass.numerator[0] * sample - highpass.denominator[0] * output
        second = highpass.numerator[1] * sample - highpass.denominator[1] * output
        samples[n] = output if abs(output) > _FLUSH_THRESHOLD else 0.0
    if abs(first) + abs(second) < _FLUSH_THRESHOLD:
        first = second = 0.0
    delay_elements[0], delay_elements[1] = first, second


def _process_samples(
    state: CancellerState,
    far: Array,
    mic: Array,
    output: Array,
    start: int,
    far_start: int,
    far_stop: int,
) -> bool:
    """Append ``mic`` at index ``start``, process the blocks that it completes, and fill ``output``.

    The new far-end samples are ``state.far[:, far_start:far_stop]``; ``far``, unless it is empty,
    is copied to channel 0 first. Return False, with no change, if a sample is NaN or too large.
    """
    for samples in (far, mic):
        for sample in samples:
            if not abs(sample) <= limits.MAX_ECHO_AMPLITUDE:
                return False
    channel_count, block_size, stop = len(state.far), len(state.spectrum), start + len(mic)
    _copy_samples(far, state.far[0, far_start:])
    _copy_samples(mic, state.mic[start:])
    for index in range(channel_count + 1):
        new = (
            state.mic[start:stop]
            if index == channel_count
            else state.far[index, far_start:far_stop]
        )
        _apply_highpass(state.highpass, index, new)
    for boundary in range(start - start % block_size + block_size, stop + 1, block_size):
        _process_block(state, boundary - state.lookahead, far_stop)
    source = state.suppressed_output if state.suppresses else state.linear_output
    latency = state.lookahead + block_size * (1 + state.suppresses)
    _copy_samples(source[start - latency : stop - latency], output)
    return True


def _copy_samples(source: Array, target: Array) -> None:
    for n in range(len(source)):
        target[n] = source[n]


process_samples = Kernel(_process_samples, allocates=False)


def _process_block(state: CancellerState, stop: int, far_stop: int) -> None:
    """Cancel the echo in the microphone block that ends at index ``stop``, and adapt."""
    config, combiner, block_size = state.config, state.combiner, len(state.spectrum)
    mic = state.mic[stop - block_size : stop]
    _update_far_spectra(state, stop)
    mic_power = compute_mean_power(mic)
    update_path_prior(state.prior, config.prior, state.filters, mic_power, state.block_count[0])
    for candidate in range(CANDIDATE_COUNT):
        _compute_error_spectrum(state, candidate, mic)
    combine_errors(combiner, config.combiner, state.spectrum)
    correct_echo_gain(combiner, config.combiner, state.plan.frequencies, state.spectrum)
    compute_inverse_fft(state.plan, state.spectrum, state.frame)
    copy_row(state.frame[block_size:], state.linear_output[stop - block_size : stop])
    energies = state.segment_energies
    energies[MIC_ENERGY] += mic_power
    energies[LINEAR_ENERGY] += compute_mean_power(state.frame[block_size:])
    if state.runs_suppressor:
        _suppress_residual_echo(state, stop, min(stop, far_stop))
    if combiner.total_powers[MIC] > config.mute_power_ratio * combiner.total_powers[MAIN]:
        update_error_ratios(combiner, config.combiner)
        _adapt_filters(state)
    advance_lag(state.tracker, block_size)
    state.block_count[0] += 1


def _suppress_residual_echo(state: CancellerState, stop: int, far_stop: int) -> None:
    """Run the suppressor on the frame that ends at ``stop``, which completes the previous block.

    The far end has arrived up to ``far_stop``.
    """
    suppressor, config, block_size = state.suppressor, state.config.suppressor, len(state.spectrum)
    aligned_stop = stop - int(min(max(state.delay_estimate[DELAY], 0.0), state.tracker.max_lag))
    analyze_frame(suppressor, state.linear_output, state.mic, state.far, stop, aligned_stop)
    for row in range(len(state.block_powers)):
        if row < CANDIDATE_COUNT:
            copy_row(state.combiner.powers[row], state.block_powers[row])
        else:
            copy_row(state.filters[row - CANDIDATE_COUNT].residual_power, state.block_powers[row])
    sum_bands(suppressor.block_bands, state.block_powers, suppressor.band_powers[MAIN_ERROR:])
    anticipation = int(config.max_anticipation / suppressor.tracker.frame_duration) * block_size
    newest_stop = min(far_stop, aligned_stop + anticipation)
    compute_gains(suppressor, config, state.far, newest_stop, state.delay_estimate[DETECTION])
    output = state.suppressed_output[stop - 2 * block_size : stop - block_size]
    synthesize_block(suppressor, config, state.block_count[0], output)


def _update_far_spectra(state: CancellerState, stop: int) -> None:
    """Shift the far-end spectra by one partition, and transform the frame ending at ``stop``."""
    channel_count, block_size = len(state.far), len(state.spectrum)
    spectra, powers = state.far_spectra, state.prior.far_powers
    for row in range(len(powers) - 1, channel_count - 1, -1):
        copy_row(spectra[row - channel_count], spectra[row])
        powers[row] = powers[row - channel_count]
    for row in range(len(spectra) if state.spectra_are_stale[0] else channel_count):
        partition, channel = divmod(row, channel_count)
        frame_stop = stop - partition * block_size
        read_delayed_frame(state.tracker, state.far[channel], frame_stop, state.frame)
        powers[row] = compute_mean_power(state.frame)
        compute_fft(state.plan, state.frame, state.spectrum)
        convert_to_planar(state.spectrum, spectra[row])
    state.spectra_are_stale[0] = False


def _compute_error_spectrum(state: CancellerState, candidate: int, mic: Array) -> None:
    """Store the spectrum and power of the block ``mic`` minus the echo estimate of a candidate."""
    frame, block_size = state.frame, len(mic)
    if candidate == MIC:
        clear_row(frame)
    else:
        kalman = state.filters[candidate]
        predict_echo(kalman, state.far_spectra, state.spectrum, frame[:block_size])
        compute_inverse_fft(state.plan, state.spectrum, frame)
        clear_row(frame[:block_size])
    if candidate == MAIN:
        state.segment_energies[ECHO_ENERGY] += compute_mean_power(frame[block_size:])
        _fill_mic_padding(state, frame[block_size:], mic)
    for n in range(0, block_size, FFT_LANES):
        echo = load(frame, block_size + n, FFT_LANES)
        store(frame, block_size + n, load(mic, n, FFT_LANES) - echo)
    if candidate == MAIN:
        state.segment_energies[MAIN_ERROR_ENERGY] += compute_mean_power(frame[block_size:])
    compute_fft(state.plan, frame, state.combiner.errors[candidate])
    update_error_power(state.combiner, state.config.combiner, candidate, frame[:block_size])


def _fill_mic_padding(state: CancellerState, echo: Array, mic: Array) -> None:
    """Overwrite the samples of the block ``mic`` that follow `mic_length` with the ``echo``.

    Zero padding would make the echo estimate an error, and the combiner would then select the
    microphone signal for the whole block.
    """
    valid_count = state.mic_length + state.lookahead - state.block_count[0] * len(mic)
    if valid_count < len(mic):
        start = int(max(valid_count, 0.0))
        _copy_samples(echo[start:], mic[start:])


def _adapt_filters(state: CancellerState) -> None:
    """Update both filters and the drift estimate from the newest error spectra."""
    config, combiner, block_index = state.config, state.combiner, state.block_count[0]
    total_power = sum_weight_powers(state.prior)
    for index in range(len(state.filters)):
        kalman = state.filters[index]
        # After a path change, the shadow filter must not take its own error for near-end speech.
        near_power = combiner.powers[MAIN] if index == MAIN else combiner.min_power
        kalman_config = config.main if index == MAIN else config.shadow
        update_weights(kalman, kalman_config, state.far_spectra, combiner.errors[index], near_power)
        interval, row_count = config.constraint_interval, len(kalman.weights)
        for row in range(block_index % interval, row_count, interval):
            is_weak = (
                row_count * state.prior.weight_powers[row] < config.weak_row_ratio * total_power
            )
            if not is_weak or (block_index - row) % config.weak_constraint_interval == 0:
                constrain_weights(state.plan, kalman.weights[row], state.spectrum, state.frame)
    main, shadow = state.filters
    error_powers = combiner.smoothed_total_powers
    path_changed = error_powers[MAIN] > config.transfer_error_ratio * error_powers[SHADOW]
    if path_changed and block_index % config.transfer_interval == 0:
        blend_weights(main, shadow, config)
    mic, error = combiner.errors[MIC], combiner.errors[MAIN]
    timing_error, reliability = estimate_timing_error(
        config.drift, state.plan.frequencies, mic, error, main.noise_power
    )
    update_drift_estimate(state.tracker, config.drift, timing_error, reliability, len(mic))
