"""The filters that compete with the posterior mean, and the selection of the output among them.

An NLMS *tracker* runs on the unwhitened signals. Its time average gives the weights where
whitening biases the posterior, as in prediction. The tracker itself gives them wherever it is
clearly better than both, so the filter converges on any input on which NLMS does.
"""

import math
from typing import Any

from tapwise.engines.bayes.hyperparameters import (
    CLIPPING_NIS,
    LEVEL_MEMORY_SAMPLES,
    MAX_LOG_ODDS,
    NOISE_RATE,
    WARMUP_SAMPLES,
    compute_clipping_gain,
    mix_outputs,
    update_robust_power,
)
from tapwise.engines.bayes.posterior import FilterOutputs
from tapwise.engines.bayes.state import BayesState
from tapwise.jit.vectors import widen
from tapwise.ops import Array, Value, abs2, exp, ratio

TRACKER_STEP = 0.5  # that of `tapwise.nlms`
AVERAGED_TRACKER_STEP = 0.2  # once its average is the best filter, whose bias grows with the step
TRACKER_CLIPPING_RATIO = 3.0  # to CLIPPING_NIS; tighter clipping would slow its convergence
TRACKER_REGULARIZATION = 0.03  # of the regressor's long-term energy
AVERAGING_FILTER_LENGTHS = 30.0
ERROR_POWER_RATE = 0.2  # per sample

MAX_LOSS_NIS = 6.0  # in the log odds
MIN_LOG_ODDS, MAX_TRACKER_LOG_ODDS = -10.0, 100.0
TRACKER_PENALTY = 0.02  # nats per sample: a smaller advantage may come from fitting the noise

# The tracker's own error is 4/3 of the noise, so at this ratio it has at most half the excess.
RAW_TRACKER_ERROR_RATIO = 1.4
RAW_TRACKER_MARGIN = 8.0  # in error powers, against chance
COMPARISON_EXTRA_SAMPLES = 32  # the comparison remembers a filter length and this many
MIN_COMPARISON_DECAY = 0.7  # per block, so that one edge does not erase the previous edges

# Of the peak of a Gaussian's power over a filter length to its clipped mean; about 2 ln(taps).
GAUSSIAN_CREST = 16.0
MAX_CREST = 1e12
INTERMITTENT_POWER_RATIO = 1e3
# The level of a random binary signal stays positive if this is below 1, and that of a signal
# which changes at under 30% of its samples decays.
DIFFERENCE_LEVEL_DECAY = 0.6


def update_input_crest(state: BayesState, line: Array, offset: int, time: int) -> float:
    """Return the factor by which an edge or a pulse in the regressor widens the error's scale.

    Misalignment then causes errors that are as rare and as large as impulses. The factor is the
    crest of the first difference of x, relative to that of Gaussian input, and at least 1.
    """
    scalars, power = state.scalars, 0.0
    for channel in range(state.stride):
        difference = widen(line[offset + channel] - line[offset + state.stride + channel])
        power += state.prior_scale[channel] * abs2(difference)
    scalars.pending_difference += power
    peak = max(power, scalars.difference_peak * state.config.peak_decay, state.config.min_power)
    level = max(scalars.difference_level, peak * (1 / MAX_CREST)) if time > WARMUP_SAMPLES else peak
    change = min(power, 2 * level) - DIFFERENCE_LEVEL_DECAY * level
    scalars.difference_peak, scalars.difference_level = peak, level + NOISE_RATE * change
    return peak / (GAUSSIAN_CREST * level) if peak > GAUSSIAN_CREST * level else 1.0


def is_input_intermittent(scalars: Any) -> bool:
    """Whether x now changes far less than it does on average: between edges, or in a pause."""
    return scalars.difference_mean > INTERMITTENT_POWER_RATIO * scalars.difference_level


def update_tracker(state: BayesState, outputs: FilterOutputs, target: Value, crest: float) -> None:
    """Compute the tracker's step, score each filter's error, and update the error power."""
    scalars, min_power = state.scalars, state.config.min_power
    precision, error = 1 / scalars.error_power, target - outputs.tracker
    widened_precision = precision / crest if crest > 1 else precision
    if abs2(error) > min_power:  # otherwise the tracker decays into denormals, which are slow
        energy = outputs.energy + TRACKER_REGULARIZATION * scalars.input_level
        nis = abs2(error) * min(widened_precision, scalars.tracker_precision)
        step = scalars.tracker_step / energy
        if nis > CLIPPING_NIS:
            step *= math.sqrt(CLIPPING_NIS / nis)
        state.pending_steps[1] = error * step

    posterior_loss = _compute_clipped_loss(target - outputs.posterior, precision)
    averaged_loss = _compute_clipped_loss(target - outputs.averaged_tracker, precision)
    scalars.tracker_log_odds += posterior_loss - averaged_loss - TRACKER_PENALTY
    if scalars.log_odds < MAX_LOG_ODDS:
        selected_loss = averaged_loss if scalars.uses_averaged_tracker else posterior_loss
        scalars.log_odds += _compute_clipped_loss(target, precision) - selected_loss

    # An impulse makes both errors large, so only the smaller one decides the clipping.
    selected = outputs.averaged_tracker if scalars.uses_averaged_tracker else outputs.posterior
    selected_power = abs2(target - scalars.output_gain * selected)
    weight = compute_clipping_gain(min(selected_power, abs2(error)) * widened_precision)
    scalars.selected_error_energy += weight * selected_power
    scalars.tracker_error_energy += weight * abs2(error)

    nis = abs2(target - mix_outputs(scalars, outputs)) * precision
    error_power = update_robust_power(scalars.error_power, nis, ERROR_POWER_RATE)
    scalars.error_power = max(error_power, min_power)


def select_output_filter(state: BayesState) -> None:
    """Choose the filter that gives the weights in the next block, and the output gain."""
    scalars, limit = state.scalars, MAX_TRACKER_LOG_ODDS
    scalars.tracker_log_odds = min(max(scalars.tracker_log_odds, -limit), limit)
    scalars.uses_averaged_tracker = scalars.tracker_log_odds > 0
    scalars.log_odds = log_odds = max(scalars.log_odds, MIN_LOG_ODDS)
    scalars.output_gain = 1 / (1 + exp(-log_odds)) if log_odds < MAX_LOG_ODDS else 1.0

    selected, tracker = scalars.selected_error_energy, scalars.tracker_error_energy
    margin = RAW_TRACKER_MARGIN * scalars.error_power
    scalars.uses_raw_tracker = selected > RAW_TRACKER_ERROR_RATIO * tracker + margin
    is_average_best = scalars.uses_averaged_tracker > 0 and selected < tracker
    is_steady = is_average_best and not is_input_intermittent(scalars)
    scalars.tracker_step = AVERAGED_TRACKER_STEP if is_steady else TRACKER_STEP
    memory = state.size + COMPARISON_EXTRA_SAMPLES
    scalars.tracker_precision = ratio(memory, TRACKER_CLIPPING_RATIO * tracker)
    _decay_error_energies(scalars, state.size)


def compute_averaging_rate(state: BayesState) -> float:
    """Return the fraction by which the averaged tracker approaches the tracker in this block."""
    window = min(AVERAGING_FILTER_LENGTHS * state.size, state.scalars.sample_count / 3)
    return min(1.0, state.scalars.pending_count / window)


def _decay_error_energies(scalars: Any, size: int) -> None:
    """Forget in proportion to the change in x, so that the comparison lasts from edge to edge."""
    count, difference = scalars.pending_count, scalars.pending_difference
    rate = 1 / min(scalars.sample_count, LEVEL_MEMORY_SAMPLES)
    scalars.difference_mean += rate * (difference - count * scalars.difference_mean)
    elapsed = ratio(difference, scalars.difference_mean)
    decay = max(MIN_COMPARISON_DECAY, 1 - elapsed / (size + COMPARISON_EXTRA_SAMPLES))
    scalars.selected_error_energy *= decay
    scalars.tracker_error_energy *= decay
    scalars.pending_difference = 0.0


def _compute_clipped_loss(error: Value, precision: float) -> float:
    """Return the Gaussian negative log-likelihood of `error`, limited for outliers."""
    return min(abs2(error) * precision, MAX_LOSS_NIS) / 2
