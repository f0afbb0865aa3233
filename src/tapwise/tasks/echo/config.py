"""The tuning of the echo canceller, as one immutable value that compiled code can read.

A ``rate`` is the coefficient ``a`` of an exponential average ``mean += a * (value - mean)`` that
is updated once per block, unless its comment says otherwise.
"""

from typing import NamedTuple


class KalmanConfig(NamedTuple):
    """The process and observation noise models of one Kalman filter."""

    process_noise: float  # variance added per block, relative to the weight's squared magnitude
    prior_process_noise: float  # the same, relative to the prior, so that zero weights can adapt
    max_variance: float  # relative to the prior; without a limit it would diverge in silence
    variance_reduction: float  # multiplies the textbook decrease of the variance
    noise_rate: float  # of the observation noise (near-end) power
    noise_weight: float  # multiplies that power in the innovation variance
    step_scale: float = 1.5  # half of each error frame is zero padding, which shrinks the step


class PriorConfig(NamedTuple):
    gain_margin: float = 1.5  # multiplies the estimated power gain of the echo path
    measured_fraction: float = 0.35  # of the power-delay profile; the remainder is the model's
    forgetting_rate: float = 1e-3  # in a block with the far end at its usual level
    tolerance: float = 1.5  # a row's prior is replaced when it is off by this factor
    measurement_interval: int = 8  # blocks between measurements of a row's weight power


class CombinerConfig(NamedTuple):
    bin_power_rate: float = 0.6  # about two blocks
    total_power_rate: float = 0.05  # about one syllable
    error_ratio_rate: float = 0.03
    error_ratio_exponent: float = 2.5
    min_error_ratio: float = 0.2  # these two limit the influence of a single block
    max_error_ratio: float = 4.0
    shadow_penalty: float = 2.0  # the shadow filter adapts fast enough to fit some near-end speech
    divergence_ratio: float = 4.0  # error over microphone power that ends a filter's preference
    gain_rate: float = 0.7
    gain_regularization: float = 0.01  # the error ratio at which the regularisation doubles
    min_error_ratio_rise: float = 1.005  # 2.7 dB/s


class DriftConfig(NamedTuple):
    """A second-order delay-locked loop."""

    lag_gain: float = 0.05  # fraction of the timing error that is added to the lag
    drift_gain: float = 0.003  # and, per block, to the lag's rate of change
    timing_error_std: float = 1e-3  # prior, in blocks; less precise measurements are attenuated
    max_drift: float = 1e-3  # samples per sample
    mean_rate: float = 0.005
    min_reliability: float = 0.01  # of a timing error; below it the far end counts as paused
    min_drift: float = 1e-5  # the loop's own noise: in a pause, a smaller mean drift counts as 0


class FeatureConfig(NamedTuple):
    """Time constants in seconds. The network must be retrained after any change here."""

    smoothing_time: float = 0.04
    hold_time: float = 0.04  # decays by 60 dB in 0.55 s, like a reverberant room
    delay_hold_time: float = 0.2
    mean_time: float = 2.0
    peak_time: float = 20.0
    noise_rise_time: float = 1.5  # 3 dB/s
    masked_noise_rise_time: float = 10.0  # while the echo estimate exceeds the error
    settling_time: float = 0.12
    activity_range: float = 100.0  # the far end is active within this power ratio of its peak
    max_active_time: float = 3.0
    coupling_rise: float = 0.25  # the rate of increase of a coupling, over that of decrease


class SuppressorConfig(NamedTuple):
    features: FeatureConfig = FeatureConfig()
    gain_bias: float = -0.8  # on the logit: trades some near-end level for less residual echo
    min_gain: float = 1e-3
    comfort_noise: float = 0.15  # power relative to the noise floor; overlap-add halves it again
    min_echo_probability: float = 0.15  # below it, and with no confirmed delay, there is no echo
    # The same, once the delay search has had `detection_time` of far-end speech and found no peak.
    min_undetected_echo_probability: float = 0.75
    detection_time: float = 2.0
    echo_timeout: float = 1.5  # seconds of far-end silence: the longest delay plus reverberation
    max_anticipation: float = 0.45  # seconds by which the undelayed far end may precede its echo
    bypass_fade_time: float = (
        0.25  # into the bypass; it ends at once, or an echo's onset would pass
    )


class LoopConfig(NamedTuple):
    """The part of the tuning that the compiled block loop reads."""

    # Assumes a static path, and stops adapting as soon as the near end speaks.
    main: KalmanConfig = KalmanConfig(
        process_noise=2e-5,
        prior_process_noise=7e-6,
        max_variance=30.0,
        variance_reduction=0.66,
        noise_rate=0.45,
        noise_weight=0.7,
    )
    # Assumes a path that decorrelates in 0.2 s, and is slow to attribute error to the near end.
    shadow: KalmanConfig = KalmanConfig(
        process_noise=0.05,
        prior_process_noise=3e-4,
        max_variance=300.0,
        variance_reduction=1.0,
        noise_rate=0.003,
        noise_weight=5.0,
    )
    prior: PriorConfig = PriorConfig()
    combiner: CombinerConfig = CombinerConfig()
    drift: DriftConfig = DriftConfig()
    suppressor: SuppressorConfig = SuppressorConfig()
    mute_power_ratio: float = 1e-7  # microphone over predicted echo power that stops adaptation
    constraint_interval: int = 8  # blocks in which every row is constrained once
    weak_constraint_interval: int = 32  # the same for weak rows, whose aliasing is small too
    weak_row_ratio: float = 0.3  # of a weak row's weight power to the mean over the rows
    transfer_error_ratio: float = 1.7  # main over shadow error power that indicates a path change
    transfer_interval: int = 4  # blocks between weight transfers from the shadow filter
    transfer_fraction: float = 0.12
    transfer_variance_gain: float = 1.2


class DelaySearchConfig(NamedTuple):
    max_delay: float = 0.576  # seconds: 0.5 in the audio system, plus propagation across a room
    long_delay_offset: float = 0.55  # a second search covers delays that are this much longer
    max_lead: float = 0.024  # seconds by which the echo may precede the far end and be detected
    sample_rate: float = 4000.0  # resolves a partition, and most speech energy is below 2 kHz
    fft_size: int = 4096
    replacement_confidence: float = 10.0  # after a detection: every search risks a false alarm
    forgetting: float = 0.93  # per segment
    lag_tolerance: float = 0.008  # seconds between two peaks that count as the same
    # Segments between searches. A search costs as much as filtering one segment.
    urgent_interval: int = 2  # for the first `urgent_search_count` failures
    urgent_search_count: int = 12
    undetected_interval: int = 5
    detected_interval: int = 12
    backlog_step: float = 0.125  # seconds; resolution of the search among queued far-end samples
    # A CUSUM of the main filter's log ERLE per segment confirms that a peak is an echo.
    confirmation_slack: float = 0.1
    confirmation_step: float = 1.0  # the largest increment
    confirmation_threshold: float = 2.0
    # An unconfirmed delay is withdrawn after this many segments with no peak: about the memory of
    # the search. A microphone 20 dB below its earlier level, as when gated, does not count.
    max_miss_count: int = 16
    min_miss_level_ratio: float = 0.01


class RealignmentConfig(NamedTuple):
    """Recovery from delay jumps. Ratios are of segment energies to the microphone's."""

    converged_error_ratio: float = 0.25  # an ERLE of 6 dB
    # For a correct echo estimate, error and estimate sum to 1, in double talk too; for a
    # misaligned one they sum to 3.
    mismatch_ratio: float = 1.5
    matched_error_ratio: float = 0.5
    attempt_count: int = 9  # segments with a signal that are searched after a mismatch
    min_level_ratio: float = 0.01  # to the checkpoint's microphone energy, for such a segment
    frame_duration: float = 0.16  # seconds of the microphone signal that are matched
    max_jump: float = 0.5  # seconds, in either direction
    coarse_sample_rate: float = 8000.0  # of the search over all jumps
    refinement_radius: float = 0.012  # seconds searched at the full rate: a low voice's period
    max_jitter: float = 0.1  # seconds; later far-end samples mean that playback had stopped
    min_queued_delay: float = 0.002  # seconds; below it, queued far-end samples are consumed
    queued_delay: float = 0.03  # until the delay is this long


class WindowConfig(NamedTuple):
    """The position and power-delay profile of the filters. Lengths are in partitions."""

    precursor_length: int = 7  # ahead of the strongest tap, which need not be the first
    peak_tolerance: int = 2  # the strongest tap may move this far before the filters are shifted
    initial_decay_db: float = 0.8  # per partition before a detection: short delays are likelier
    rise_db: float = 10.0
    decay_db: float = 1.3  # a reverberation time of 0.37 s
    profile_floor: float = 0.004  # relative to the peak
    ineffective_error_ratio: float = 0.95  # error over microphone power that counts as no ERLE


class ErleConfig(NamedTuple):
    """The ERLE that `EchoStatus` reports."""

    rate: float = 0.2  # per segment
    min_echo_ratio: float = 0.1  # echo estimate over microphone energy, for a segment to count
    converged_db: float = 6.0


class RecordingConfig(NamedTuple):
    """`cancel_echo`'s alignment and the thresholds of its findings. Durations are in seconds."""

    chunk_duration: float = 2.0
    buffered_chunk_count: int = 15  # withheld, in case they show no echo and `far` must be shifted
    max_offset: float = 5.0  # between the two signals, in either direction
    aligned_delay: float = 0.05  # the echo delay after such a shift
    min_level_duration: float = 0.05  # of a segment of the level history
    far_activity_range: float = 1e3  # the far end is active within this power ratio of its peak
    low_reduction_db: float = 6.0
    min_reported_highpass_db: float = 1.0
    min_reported_drift_ppm: float = 20.0
    min_reported_jump: float = 0.03  # the strongest reflection of a room can move by less
    clipped_fraction: float = 1e-3  # of samples at the peak value; unclipped audio has a few


class EchoConfig(NamedTuple):
    max_block_duration: float = 0.008  # seconds; a block is a power of two of samples
    path_duration: float = 0.256
    segment_block_count: int = 16  # blocks between two runs of the alignment logic
    deferred_block_count: int = 3  # then its second stage runs: over 12 ms later, in another call
    loop: LoopConfig = LoopConfig()
    delay_search: DelaySearchConfig = DelaySearchConfig()
    window: WindowConfig = WindowConfig()
    realignment: RealignmentConfig = RealignmentConfig()
    erle: ErleConfig = ErleConfig()
    recording: RecordingConfig = RecordingConfig()

    @property
    def max_delay(self) -> float:
        """The longest echo delay that a live canceller finds, in seconds."""
        return self.delay_search.max_delay + self.delay_search.long_delay_offset


DEFAULT_CONFIG = EchoConfig()
