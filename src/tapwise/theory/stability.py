"""Step-size limits: of mean-square stability, of stability in single trials, and of the models."""

import math

import numpy as np
lazy from scipy.special import chdtri

from tapwise.parts.penalties import Leak
from tapwise.theory.problem import Problem
from tapwise.theory.results import FloatArray, require_assumption

NORMALIZED_STEP_LIMIT = 2.0
MAX_BURST_AMPLIFICATION = 10.0  # of the weight error's norm; a study's threshold is 100
BURST_PROBABILITY = 1e-9  # per sample: once in 1000 trials of a million samples
# Beyond the longest, the amplification allowed per sample is within 0.3% of 1.
BURST_LENGTHS = 2 ** np.arange(11)
# Of the error and of the regressor's energy each, per sample. An expansion needs both to be large,
# and the error is at its initial level only briefly.
SUPERLINEAR_PROBABILITY = 1e-6
MAX_SUM_LENGTH = 1 << 16  # terms of the kurtosis loss's sum of |e|²
MIN_HORIZON, HORIZON_PER_TAP = 1500, 100


def compute_mean_square_limit(problem: Problem) -> float:
    """The step at which a least-squares update diverges on independent Gaussian regressors."""
    if problem.is_normalized:
        return NORMALIZED_STEP_LIMIT
    powers, fractions = problem.eigenvalues, problem.power_fractions
    kurtosis = 2 * sum(fraction**2 for fraction in fractions)
    if problem.row_count == 2:  # twice the modes, each with a real input and twice the step
        powers, kurtosis = (2 * powers[:, None] * fractions).ravel(), 2.0
    # Solve sum(step λ / (2 - kurtosis step λ)) = 1. The sum is convex, so Newton's method converges
    # from above: from the step at which one mode, or all modes to first order, would reach 1.
    step, correction = min(2 / powers.sum(), 2 / ((1 + kurtosis) * powers.max())), math.inf
    while correction > 1e-12 * step:
        denominators = 2 - kurtosis * step * powers
        residual = step * (powers / denominators).sum() - 1
        correction = residual / (2 * powers / denominators**2).sum()
        step -= correction
    return float(step)


def compute_energy_quantile(
    autocorrelation: FloatArray,
    window: FloatArray,
    fractions: tuple[float, ...],
    probability: float,
) -> float:
    """The level that ``sum(window |x|²)`` exceeds with ``probability``, for Gaussian x.

    The sum is one of chi-squared variables, weighted by eigenvalues. Its moment-generating function
    is bounded by that of a shifted chi-squared variable with the same mean and variance, scaled by
    the largest eigenvalue. ``fractions`` divides the power among independent parts of x.
    """
    size = 2 * len(window)
    correlation = autocorrelation[: len(window)]
    overlaps = np.fft.irfft(abs(np.fft.rfft(window, size)) ** 2)[: len(window)]
    square_sum = 2 * correlation**2 @ overlaps - correlation[0] ** 2 * overlaps[0]
    # The largest eigenvalue is at most the Frobenius norm, and that of a circulant embedding.
    spectral_peak = 2 * np.fft.rfft(correlation, size).real.max() - correlation[0]
    largest = max(fractions) * min(math.sqrt(square_sum), window.max() * spectral_peak)
    degrees_of_freedom = square_sum * sum(fraction**2 for fraction in fractions) / largest**2
    excess = chdtri(degrees_of_freedom, probability) - degrees_of_freedom
    return float(correlation[0] * window.sum() + largest * excess)


def compute_safe_step(problem: Problem) -> float:
    """A step at which single trials do not diverge, for a loss whose gain is bounded near zero.

    An update multiplies the norm of the weight error by at most ``max(1, step gain |u|² - 1)``,
    whatever the dependence between regressors. Over L successive expansions the product is at most
    ``(step gain Q - 1)^L``, with Q their mean energy. So the amplification stays below A unless Q
    exceeds ``(1 + A^(1/L)) / (step gain)``, which must be improbable for every L.
    """
    leak = sum(part.leak for part in problem.gradient.penalties if isinstance(part, Leak))
    if problem.is_normalized:
        require_normalizable_loss(problem)
        return compute_validity_limit(problem) / (1 + leak)
    taps, fractions = problem.scenario.taps, problem.power_fractions
    autocorrelation = problem.row_count * problem.input.compute_autocorrelation(
        taps + BURST_LENGTHS[-1]
    )
    if problem.loss.is_superlinear:  # one expansion raises the gain, so allow none
        energy = compute_energy_quantile(
            autocorrelation, np.ones(taps), fractions, SUPERLINEAR_PROBABILITY
        )
        return 2 / (_compute_gain_quantile(problem) * energy + leak)
    steps = [compute_mean_square_limit(problem) / problem.loss.max_gain]
    for length in BURST_LENGTHS:
        window = np.convolve(np.ones(taps), np.full(length, 1 / length))
        energy = compute_energy_quantile(autocorrelation, window, fractions, BURST_PROBABILITY)
        allowed_gain = 1 + MAX_BURST_AMPLIFICATION ** (1 / length)
        steps.append(allowed_gain / (problem.loss.max_gain * energy + leak))
    return float(min(steps))


def _compute_gain_quantile(problem: Problem) -> float:
    """The ``score(e) / e`` of a superlinear loss that the errors of zero weights rarely exceed.

    The error is bounded by a real Gaussian process: the output of the most powerful of the drawn
    systems, plus white noise at the power of the noise's largest component.
    """
    loss, forgetting = problem.loss, problem.loss.parameters.forgetting
    window = forgetting ** np.arange(min(math.ceil(14 / (1 - forgetting)), MAX_SUM_LENGTH))
    window = window[window > 0] / (window.sum() * (1 - forgetting))
    correlation = _compute_output_autocorrelation(problem, len(window))
    probabilities, *means, xx, _, yy = loss.parameters.noise_components.T
    correlation[0] += (xx + yy + np.square(means).sum(axis=0))[probabilities > 0].max()
    require_assumption(correlation[0] > 0, "the error is always zero", "give a system or noise")
    squared_error = compute_energy_quantile(correlation, window, (1.0,), SUPERLINEAR_PROBABILITY)
    return 3 * squared_error if loss.is_kurtosis else loss.compute_max_gain(squared_error**0.5)


def _compute_output_autocorrelation(problem: Problem, lag_count: int) -> FloatArray:
    """The real part of the autocorrelation of the output, for the draw where that is largest."""
    responses, extent = problem.responses, problem.scenario.taps + lag_count
    direct, conjugate = responses[:, 0], responses[:, 1:].sum(axis=1)
    part_responses = direct + conjugate, direct - conjugate  # to the input's two parts
    power_responses = sum(
        fraction * abs(np.fft.fft(response, 2 * extent)) ** 2
        for fraction, response in zip(problem.power_fractions, part_responses, strict=False)
    )
    spectrum = np.fft.hfft(problem.input.compute_autocorrelation(extent + 1))
    correlations = np.fft.ifft(power_responses * spectrum).real[:, :lag_count]
    return correlations[correlations[:, 0].argmax()]


def estimate_valid_step_fraction(problem: Problem) -> float:
    """The fraction of the mean-square limit above which simulations depart from the model.

    Successive regressors of a delay line are correlated, above all with coloured input, so a
    high-energy segment amplifies the error repeatedly. The constants are fitted to simulations.
    """
    powers = problem.eigenvalues
    eigenvalue_spread = (powers**2).mean() / powers.mean() ** 2
    fraction = 0.18 + 0.42 / eigenvalue_spread**2
    odds = fraction / (1 - fraction) * math.sqrt(max(1, len(powers) / 16))
    return float(odds / (1 + odds))


def compute_divergence_horizon(problem: Problem) -> int:
    """A sample count within which an unstable model diverges."""
    return max(MIN_HORIZON, HORIZON_PER_TAP * problem.scenario.taps)


def compute_validity_limit(problem: Problem) -> float:
    """The step from which `validate_problem` raises; infinite if only the recursion can tell."""
    max_gain = problem.loss.max_gain
    if max_gain == math.inf:
        return NORMALIZED_STEP_LIMIT if problem.is_normalized else math.inf
    is_textbook = problem.is_normalized or problem.is_white
    fraction = 1 if is_textbook else estimate_valid_step_fraction(problem)
    return compute_mean_square_limit(problem) / max_gain * fraction


def require_normalizable_loss(problem: Problem) -> None:
    require_assumption(
        not (problem.is_normalized and problem.loss.is_superlinear),
        "a normalised step does not stabilise a score that grows faster than the error",
    )


def validate_problem(problem: Problem) -> tuple[str, ...]:
    """Raise `NoModelError` if no model is valid for ``problem``; otherwise return its caveats."""
    problem.require_modelled_system()
    require_normalizable_loss(problem)
    limit = compute_validity_limit(problem)
    outcome = "diverges" if problem.is_white else "bursts in high-energy segments of coloured input"
    require_assumption(
        problem.step < limit,
        f"at step={problem.step:g} the error {outcome}",
        f"keep the step below {limit:.3g}, or use tw.simulate",
    )
    has_safe_step = problem.loss.is_superlinear or problem.loss.max_gain < math.inf
    if problem.is_normalized or not (has_safe_step and problem.gradient.has_uniform_gain):
        return ()
    if problem.step <= (safe_step := compute_safe_step(problem)):
        return ()
    return (
        f"step={problem.step:g} exceeds max_step={safe_step:.3g}, so single trials can have "
        "bursts or diverge, which the model omits.",
    )
