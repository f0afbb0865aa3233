"""Online estimates of the sparse Bayesian filter's noise variance, prior and process noise.

Every constant is dimensionless, so that no result depends on the scale of the signals. NIS is the
normalised innovation squared: the squared error divided by its predicted variance.
"""

import math
from typing import Any

from tapwise.engines.bayes.posterior import FilterOutputs, PosteriorSums
from tapwise.engines.bayes.state import BayesState
from tapwise.jit import placeholder
from tapwise.ops import Value, abs2, conj, exp, ratio

IS_COMPLEX: bool = placeholder()

INITIAL_DENSITY = 0.5
INITIAL_LOG_ODDS, INITIAL_TRACKER_LOG_ODDS = -7.0, -8.0
MAX_LOG_ODDS = 20.0  # from here on the output gain stays 1
WARMUP_SAMPLES = 4  # only measure the signal levels

OUTLIER_NIS = 11.0  # the inlier probability is 1/2 here
EDGE_NIS = 6.0  # at an edge of x, the predicted variance is widened until the NIS is this
SPEECH_CREST = 1e3  # up to here the regressor's variance explains the errors, with no widening
CLIPPING_NIS = 2.25  # for the path-change test and the tracker
MAX_TARGET_POWER_RATIO = 9.0  # one sample's contribution to the level of d

LEVEL_MEMORY_SAMPLES = 8192.0
NOISE_RATE, PRIOR_RATE = 0.07, 0.03  # per sample
MIN_NOISE_FRACTION = 0.1  # of the output variance, below which noise is unobservable
MIN_RELATIVE_NOISE = 1e-16  # of the power of d

CUSUM_SLACK, CUSUM_THRESHOLD = 0.2, 20.0
MAX_CHANGE_POWER_RATIO = 4.0  # to the system's power; evidence for a larger change is discounted
JUMP_VARIANCE_GAIN = 3.0  # relative to the variance that explains the error
MAX_PAUSE_ATTENUATION = 30.0  # of the jump while x is weak and the error is mostly noise

PROCESS_NOISE_GAIN, PROCESS_NOISE_DECAY = 2.0, 3.5  # nepers per time constant of the taps
PROCESS_NOISE_DAMPING = 2.5  # of both, under persistent drift
DRIFT_PERSISTENCE_RATE = 0.3
MIN_PROCESS_NOISE, MAX_PROCESS_NOISE = 0.01, 3.0  # relative to a block's variance reduction


def initialize_scalars(scalars: Any, mean_square: float) -> None:
    """Set the nonzero initial values. `mean_square` is that of the initial weights."""
    scalars.density, scalars.slab_variance = INITIAL_DENSITY, mean_square
    scalars.tracker_log_odds = INITIAL_TRACKER_LOG_ODDS
    scalars.log_odds = MAX_LOG_ODDS if mean_square else INITIAL_LOG_ODDS
    scalars.output_gain = 1.0 if mean_square else 0.0


def update_signal_levels(scalars: Any, outputs: FilterOutputs, target: Value) -> None:
    """Count a sample, and update the long-term energy of the regressor and power of d."""
    scalars.sample_count += 1
    scalars.pending_count += 1
    scalars.regressor_energy = outputs.energy
    power, rate = abs2(target), 1 / min(scalars.sample_count, LEVEL_MEMORY_SAMPLES)
    if scalars.noise_variance > 0:
        expected_power = abs2(mix_outputs(scalars, outputs)) + scalars.error_power
        power = min(power, MAX_TARGET_POWER_RATIO * max(scalars.target_level, expected_power))
    scalars.input_level += rate * (outputs.energy - scalars.input_level)
    scalars.target_level += rate * (power - scalars.target_level)


def finish_warmup(state: BayesState) -> bool:
    """Initialise the noise variance once the levels are measured; return whether they are."""
    scalars = state.scalars
    if scalars.noise_variance == 0 and scalars.sample_count >= WARMUP_SAMPLES:
        scalars.error_power = max(scalars.target_level, state.config.min_power)
        scalars.noise_variance = MIN_NOISE_FRACTION * scalars.target_level
    return scalars.noise_variance > 0


def update_innovation(
    state: BayesState, index: int, outputs: FilterOutputs, target: Value, crest: float
) -> float:
    """Store the weighted error of a whitened `target` at `index`; return its inlier probability."""
    scalars, min_power = state.scalars, state.config.min_power
    error, output_variance = (
        target - outputs.whitened,
        min(outputs.variance, state.config.max_power),
    )
    resolution = MIN_RELATIVE_NOISE * abs2(target) + min_power
    noise = max(scalars.noise_variance, MIN_NOISE_FRACTION * output_variance, resolution)
    precision = 1 / (noise + output_variance)
    nis = abs2(error) * precision
    count = scalars.sample_count + 1
    noise_rate = NOISE_RATE if count * NOISE_RATE > 1 else 1 / count
    scalars.noise_variance = update_robust_power(noise, nis, noise_rate)
    if crest > SPEECH_CREST and nis > EDGE_NIS:
        widening = min(crest * (1 / SPEECH_CREST), nis * (1 / EDGE_NIS))
        precision, nis = precision / widening, nis / widening
    inlier_probability = 1 / (1 + (nis * (1 / OUTLIER_NIS)) ** 4)

    clipped_error = error * math.sqrt(precision * compute_clipping_gain(nis))
    state.pending_steps[0] = state.scaled_errors[index] = error * (inlier_probability * precision)
    state.error_precisions[index] = inlier_probability * precision
    state.clipped_errors[index] = clipped_error
    correlation = (conj(clipped_error) * outputs.error_forecast).real
    scalars.forecast_correlation += correlation
    scalars.forecast_correlation_power += correlation * correlation
    return inlier_probability


def compute_mixing_weights(scalars: Any) -> tuple[float, float, float]:
    """Return the factors of the posterior mean, averaged tracker and tracker in the weights."""
    gain = scalars.output_gain * (1 - scalars.uses_raw_tracker)
    averaged_gain = gain * scalars.uses_averaged_tracker
    return gain - averaged_gain, averaged_gain, scalars.uses_raw_tracker


def mix_outputs(scalars: Any, outputs: FilterOutputs) -> Value:
    if scalars.uses_raw_tracker:
        return outputs.tracker
    selected = outputs.averaged_tracker if scalars.uses_averaged_tracker else outputs.posterior
    return scalars.output_gain * selected


def limit_initial_slab(scalars: Any) -> None:
    """Until the weights predict better than zero, take the slab variance from the levels."""
    if scalars.log_odds <= 0:
        max_variance = MAX_CHANGE_POWER_RATIO * _estimate_misalignment_variance(scalars)
        scalars.slab_variance = min(_estimate_dense_variance(scalars), max_variance)


def detect_path_change(scalars: Any) -> float:
    """Run the CUSUM test on this block; return the variance of each tap's jump, or 0.

    After a path change, past gradients forecast the error. In a burst of noise they do not.
    """
    misalignment, count = _estimate_misalignment_variance(scalars), scalars.pending_count
    system_variance = max(_estimate_dense_variance(scalars), scalars.mean_square)
    plausibility = min(1.0, MAX_CHANGE_POWER_RATIO * system_variance / misalignment)
    deviation = math.sqrt(scalars.forecast_correlation_power / count)
    score = ratio(scalars.forecast_correlation, deviation)
    scalars.forecast_correlation = scalars.forecast_correlation_power = 0.0
    scalars.cusum += plausibility * score - CUSUM_SLACK * count
    scalars.cusum_age += count
    jump_variance = 0.0
    if scalars.cusum > CUSUM_THRESHOLD:
        explained_fraction = min(1.0, CUSUM_SLACK + scalars.cusum / scalars.cusum_age)
        level_ratio = scalars.input_level / scalars.regressor_energy
        attenuation = min(max(level_ratio, 1.0), MAX_PAUSE_ATTENUATION)
        jump_variance = JUMP_VARIANCE_GAIN * explained_fraction * misalignment / attenuation
        scalars.slab_variance = scalars.mean_square / scalars.density + jump_variance
        scalars.density = max(scalars.density, INITIAL_DENSITY)
    if jump_variance or scalars.cusum <= 0:
        scalars.cusum = scalars.cusum_age = 0.0
    return jump_variance


def update_shared_prior(state: BayesState, sums: PosteriorSums) -> None:
    """Take a damped expectation-maximisation step for the density and the slab variance."""
    scalars, rate = state.scalars, PRIOR_RATE * state.config.block_length
    scalars.density += rate * ((sums.activity + 0.5) / (state.size + 1) - scalars.density)
    scalars.mean_square = sums.second_moment / state.size
    excess = sums.second_moment - sums.activity * scalars.slab_variance
    variance = scalars.slab_variance + rate * excess / (sums.activity + 1e-3)
    scalars.slab_variance = max(variance, state.config.min_power)


def update_process_noise(scalars: Any, sums: PosteriorSums) -> None:
    """Raise the process noise while successive tap updates correlate positively, else lower it."""
    per_active_tap = 1 / (sums.activity + 0.01)
    rate = sums.convergence_rate * per_active_tap
    reduction = sums.variance_reduction * per_active_tap
    score = sums.trend_correlation * math.sqrt(ratio(rate, sums.trend_correlation_variance))
    damping = PROCESS_NOISE_DAMPING * scalars.drift_persistence
    decay = PROCESS_NOISE_DECAY * rate * max(0.0, 1 - damping)
    noise = scalars.process_noise * exp(PROCESS_NOISE_GAIN * score / (1 + damping) - decay)
    noise = min(max(noise, MIN_PROCESS_NOISE * reduction), MAX_PROCESS_NOISE * reduction)
    scalars.process_noise = noise
    deviation = min(1.0, ratio(noise, reduction)) - scalars.drift_persistence
    scalars.drift_persistence += DRIFT_PERSISTENCE_RATE * rate * deviation


def _estimate_dense_variance(scalars: Any) -> float:
    """Return the tap variance at which equal, independent taps explain all the power of d."""
    return scalars.target_level / scalars.input_level


def _estimate_misalignment_variance(scalars: Any) -> float:
    """Return the variance of each tap's error that would explain all the recent error power."""
    return scalars.error_power / scalars.regressor_energy


def update_robust_power(power: float, nis: float, rate: float) -> float:
    """Update a running `power` with `nis` clipped at 2. The constants are its Gaussian means."""
    return power * (1 + rate * (min(nis, 2.0) - (0.865 if IS_COMPLEX else 0.742)))


def compute_clipping_gain(nis: float) -> float:
    """Return the power gain that limits `nis` to CLIPPING_NIS."""
    return CLIPPING_NIS / max(nis, CLIPPING_NIS)
