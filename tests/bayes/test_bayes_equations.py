"""The compiled sparse Bayesian filter against the method of docs/sparse-bayes.md in plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter
from signals import errors_in_pieces, white

import tapwise as tw

BLOCK_LENGTH, REFIT_INTERVAL = 4, 32  # for at most 32 taps


def abs2(value):
    return np.abs(value) ** 2


def clip_error(error, variance):
    return error / np.sqrt(max(1, abs2(error) / variance / 2.25))


def average_neighbors(values):
    return np.convolve(values, [0.5, 0, 0.5], "same")


class ReferenceFilter:
    """One input, adaptation at every sample, and no refinement or guards against overflow."""

    def __init__(self, taps, is_complex):
        self.taps, self.order, self.is_complex = taps, taps // 16 + 2, is_complex
        self.mean = self.variance = self.gradient = self.tracker = self.averaged = np.zeros(taps)
        self.precision = self.information = self.trend = np.zeros(taps)
        self.activity = self.moment = self.prior_variance = np.zeros(taps)
        self.correlation, self.whitener = np.zeros(self.order + 1), np.eye(self.order + 1)[0]
        self.count = self.input_level = self.target_level = self.noise = self.error_power = 0
        self.cusum = self.cusum_age = self.process_noise = self.drift_persistence = 0
        self.clustering = self.slab_variance = self.mean_square = self.output_gain = (
            self.change_count
        ) = 0
        self.density, self.log_odds, self.tracker_log_odds, self.uses_average = 0.5, -7, -8, False
        self.peak = self.difference_level = self.uses_tracker = self.tracker_count = 0
        self.differences, self.error_energies = [], np.zeros(2)

    @property
    def weights(self):
        if self.uses_tracker:
            return self.tracker
        return self.output_gain * (self.averaged if self.uses_average else self.mean)

    def run(self, x, d):
        lags = np.arange(self.order + 1)
        padded, clean_targets = np.pad(x, (100, 0)), np.zeros(100 + len(d), d.dtype)
        errors, block = [], []
        for time, target in enumerate(d, 100):
            if self.count and self.count % REFIT_INTERVAL == 0:
                self.fit_whitener(
                    [
                        np.vdot(
                            padded[time - REFIT_INTERVAL - k : time - k],
                            padded[time - REFIT_INTERVAL : time],
                        )
                        for k in lags
                    ]
                )
            rows = padded[time - lags[:, None] - np.arange(self.taps)]
            if abs(self.tracker @ rows[0]) > 2 * abs(d[: time - 99]).max():
                self.tracker = 0 * self.tracker
            self.update_crest(abs2(padded[time] - padded[time - 1]))
            errors.append(target - self.weights @ rows[0])
            clean_targets[time], expected, tracker = target, self.mean @ rows[0], self.tracker
            self.update_levels(rows[0], target)
            if self.noise:
                self.update_tracker(rows[0], target)
                inlier, *sums = self.update_innovation(
                    self.whitener @ rows, self.whitener @ clean_targets[time - lags]
                )
                clean_targets[time] = inlier * target + (1 - inlier) * expected
                block.append(sums)
            if self.count % BLOCK_LENGTH == 0:
                self.averaged = self.averaged + self.compute_averaging_rate() * (
                    tracker - self.averaged
                )
                self.finish_block(
                    *(map(np.array, zip(*block, strict=True)) if block else np.zeros((4, 1)))
                )
                block = []
        return errors

    def compute_averaging_rate(self):
        return min(1, BLOCK_LENGTH / min(30 * self.taps, self.count / 3))

    def fit_whitener(self, products):
        self.correlation = self.correlation * 700 / (700 + REFIT_INTERVAL) + products
        column = self.correlation.copy()
        column[0] *= 1.025 + (12 * self.order / (self.count + 1)) ** 2
        self.whitener = np.append(1, -solve_toeplitz(column[:-1], column[1:]))

    def update_levels(self, inputs, target):
        self.count += 1
        self.energy, level = abs2(inputs).sum(), abs2(target)
        if self.noise:
            expected = abs2(self.weights @ inputs) + self.error_power
            level = min(level, 9 * max(self.target_level, expected))
        self.input_level += (self.energy - self.input_level) / self.count
        self.target_level += (level - self.target_level) / self.count

    def update_robust_power(self, scale, nis, rate):
        return scale * (1 + rate * (min(nis, 2) - (0.865 if self.is_complex else 0.742)))

    def update_crest(self, difference):
        self.differences.append(difference)
        self.peak = max(difference, self.peak * np.exp(-1 / self.taps))
        level = max(self.difference_level, 1e-12 * self.peak) if self.count > 4 else self.peak
        self.difference_level = level + 0.07 * (min(difference, 2 * level) - 0.6 * level)
        self.crest = max(1, self.peak / (16 * level))

    def update_tracker(self, inputs, target):
        def compute_loss(weights):
            return min(abs2(target - weights @ inputs) / self.error_power, 6) / 2

        selected = self.averaged if self.uses_average else self.mean
        self.tracker_log_odds += compute_loss(self.mean) - compute_loss(self.averaged) - 0.02
        if self.log_odds < 20:
            self.log_odds += compute_loss(0 * inputs) - compute_loss(selected)
        error, scale = target - self.tracker @ inputs, self.crest * self.error_power
        powers = np.array([abs2(target - self.output_gain * selected @ inputs), abs2(error)])
        self.error_energies = self.error_energies + powers / max(1, min(powers) / scale / 2.25)
        nis = abs2(target - self.weights @ inputs) / self.error_power
        self.error_power = self.update_robust_power(self.error_power, nis, 0.2)
        step = self.tracker_step / (self.energy + 0.03 * self.input_level)
        error = clip_error(error, max(scale, self.tracker_scale))
        self.tracker = self.tracker + step * error * inputs.conj()

    def select_raw_tracker(self):
        selected, tracker = self.error_energies
        self.uses_tracker = selected > 1.4 * tracker + 8 * self.error_power
        self.tracker_count += self.uses_tracker
        is_steady = np.mean(self.differences) <= 1000 * self.difference_level
        self.tracker_step = 0.2 if self.uses_average and selected < tracker and is_steady else 0.5
        self.tracker_scale = 3 * tracker / (self.taps + 32) or np.inf
        elapsed = sum(self.differences[-BLOCK_LENGTH:]) / np.mean(self.differences)
        self.error_energies = self.error_energies * max(0.7, 1 - elapsed / (self.taps + 32))

    def update_innovation(self, inputs, target):
        error, output_variance = target - self.mean @ inputs, self.variance @ abs2(inputs)
        noise = max(self.noise, 0.1 * output_variance)
        error_variance = noise + output_variance
        nis = abs2(error) / error_variance
        self.noise = self.update_robust_power(noise, nis, max(0.07, 1 / (self.count + 1)))
        error_variance *= max(1, min(self.crest / 1000, nis / 6))
        inlier = 1 / (1 + (abs2(error) / error_variance / 11) ** 4)
        gradient, clipped_error = (
            inlier * error / error_variance * inputs.conj(),
            clip_error(error, error_variance) / error_variance**0.5,
        )
        self.mean = self.mean + self.variance * gradient
        forecast_product = (clipped_error.conjugate() * (self.gradient @ inputs)).real
        return (
            inlier,
            inlier / error_variance * abs2(inputs),
            gradient,
            clipped_error * inputs.conj(),
            forecast_product,
        )

    def finish_block(self, added_precision, gradient, clipped_gradients, forecast_products):
        if not self.noise:
            self.noise, self.error_power = 0.1 * self.target_level, self.target_level
        dense, misalignment = self.target_level / self.input_level, self.error_power / self.energy
        jump = self.detect_path_change(
            forecast_products, max(dense, self.mean_square), misalignment
        )
        self.tracker_log_odds, self.log_odds = (
            np.clip(self.tracker_log_odds, -100, 100),
            max(self.log_odds, -10),
        )
        self.uses_average = self.tracker_log_odds > 0
        self.output_gain = 1 / (1 + np.exp(-self.log_odds)) if self.log_odds < 20 else 1
        self.select_raw_tracker()
        if self.log_odds <= 0:
            self.slab_variance = min(dense, 4 * misalignment)

        added_precision, gradient = added_precision.sum(axis=0), gradient.sum(axis=0)
        forgetting = 1 / (1 + (self.process_noise + jump) * (self.precision + added_precision))
        self.precision = (self.precision + added_precision) * forgetting
        self.information = (self.information + gradient + added_precision * self.mean) * forgetting
        start, trend_decay = (
            self.mean - self.variance * gradient,
            np.maximum(0, 1 - 3 * self.variance * added_precision),
        )
        self.update_process_noise(
            added_precision, gradient, self.apply_spike_and_slab(self.update_tap_priors())
        )
        self.trend = (self.trend * trend_decay + self.mean - start) * (jump == 0)
        leak = np.exp(-BLOCK_LENGTH / (2 * self.taps + 8))
        self.gradient = (self.gradient * leak + clipped_gradients.sum(axis=0)) * (jump == 0)

    def detect_path_change(self, forecast_products, system, misalignment):
        score = (
            forecast_products.sum() / np.sqrt(abs2(forecast_products).mean())
            if forecast_products.any()
            else 0
        )
        self.cusum += min(1, 4 * system / misalignment) * score - 0.2 * BLOCK_LENGTH
        self.cusum_age += BLOCK_LENGTH
        jump = 0
        if self.cusum > 20:
            jump = 3 * min(1, 0.2 + self.cusum / self.cusum_age) * misalignment
            jump /= np.clip(self.input_level / self.energy, 1, 30)
            self.slab_variance, self.density = (
                self.mean_square / self.density + jump,
                max(self.density, 0.5),
            )
            self.change_count += 1
        if jump or self.cusum <= 0:
            self.cusum = self.cusum_age = 0
        return jump

    def update_tap_priors(self):
        activity, coupling = self.activity, 0.9 * self.clustering
        prior_variance, shared_weight = (
            np.full(self.taps, self.slab_variance),
            0.01 + 3 * (1 - self.clustering) ** 6,
        )
        if self.log_odds > 0:
            moments = (
                2 * (average_neighbors(self.moment) + self.moment) + shared_weight * prior_variance
            )
            prior_variance = moments / (
                2 * (average_neighbors(activity) + activity) + shared_weight
            )
        max_variance = (
            np.exp(5 * BLOCK_LENGTH / self.taps) * self.prior_variance + 0.003 * prior_variance
        )
        self.prior_variance = (
            np.minimum(prior_variance, max_variance)
            if self.prior_variance.any()
            else prior_variance
        )
        null_term = activity.sum() ** 2 / self.taps
        covariance, variance = (
            activity @ average_neighbors(activity) - null_term,
            activity @ activity - null_term,
        )
        self.clustering = np.clip((covariance + 0.25) / (variance + 0.5), 0, 1)
        return (1 - coupling) * self.density + coupling * average_neighbors(activity)

    def apply_spike_and_slab(self, prior):
        variance = 1 / (1 / self.prior_variance + self.precision)
        mean = variance * self.information
        log_factor = abs2(mean) / variance + np.log(variance / self.prior_variance)
        spike_bayes_factor = np.exp(-log_factor / (1 if self.is_complex else 2))
        self.activity = prior / (prior + (1 - prior) * spike_bayes_factor)
        self.mean, self.moment = self.activity * mean, self.activity * (variance + abs2(mean))
        self.variance = self.moment - abs2(self.mean)
        active, self.mean_square = self.activity.sum(), self.moment.mean()
        self.density += 0.03 * BLOCK_LENGTH * ((active + 0.5) / (self.taps + 1) - self.density)
        self.slab_variance += (
            0.03
            * BLOCK_LENGTH
            * (self.moment.sum() - active * self.slab_variance)
            / (active + 0.001)
        )
        return variance

    def update_process_noise(self, added_precision, gradient, variance):
        tap_rates = self.activity * variance * added_precision / (self.activity.sum() + 0.01)
        rate, reduction = tap_rates.sum(), tap_rates @ variance
        if not reduction:
            return
        null_term = abs2(self.trend) @ added_precision
        score = np.vdot(self.trend, gradient).real * np.sqrt(rate / null_term) if null_term else 0
        damping = 2.5 * self.drift_persistence
        growth = 2 * score / (1 + damping) - 3.5 * rate * max(0, 1 - damping)
        self.process_noise = np.clip(
            self.process_noise * np.exp(growth), 0.01 * reduction, 3 * reduction
        )
        self.drift_persistence += (
            0.3 * rate * (min(1, self.process_noise / reduction) - self.drift_persistence)
        )


def assert_matches_reference(x, d, taps):
    reference, f = (
        ReferenceFilter(taps, np.iscomplexobj(x)),
        tw.Filter(tw.sparse_bayes(), taps, dtype=x.dtype),
    )
    expected = reference.run(x, d)
    assert_allclose(errors_in_pieces(f, x, d, [1, 2, 3, 31, 32, 33, 250]), expected, atol=1e-7)
    assert_allclose(f.weights, reference.weights, atol=1e-7)
    return reference


@pytest.mark.parametrize(("dtype", "pole"), [(float, 0.7), (complex, 0.5 + 0.5j)])
def test_filter_matches_its_equations_through_impulses_and_a_path_change(dtype, pole):
    x = lfilter([1], [1, -pole], white(900, dtype))
    first, second = lfilter([0, 0.9, pole, 0, -0.3], 1, x), lfilter(-np.eye(19)[17], 1, x)
    d = np.append(first[:450], second[450:]) + 0.05 * white(900, dtype, seed=1)
    d[20::45] += 30
    assert assert_matches_reference(x, d, 19).change_count > 0


def test_filter_matches_its_equations_when_the_tracker_is_selected():
    signal = lfilter([1], [1, -1.3, 0.6], white(1201))
    assert assert_matches_reference(signal[:-1], signal[1:], 5).uses_average


def test_filter_matches_its_equations_at_the_edges_of_a_square_wave():
    x = np.resize(np.repeat([1.0, -1.0], 150), 1000)
    d = lfilter([0, 0.9, 0, 0, -0.3], 1, x) + 0.01 * white(1000)
    assert assert_matches_reference(x, d, 19).tracker_count > 0
