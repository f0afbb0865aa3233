"""Fit a model in a fixed window: reweight the samples, learn the prior, and compare priors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.dsp.linear_prediction import (
    apply_all_pole,
    apply_fir,
    compute_autocorrelation,
    fit_autoregression,
)
from tapwise.estimation.conditioning import SignalPair
from tapwise.estimation.equations import (
    NormalEquations,
    build_equations,
)
from tapwise.estimation.model import Model
from tapwise.estimation.posterior import Posterior, solve_posterior
from tapwise.estimation.priors import (
    DECISIVE_EVIDENCE,
    Cavity,
    Prior,
    update_decaying_prior,
    update_sparse_prior,
)
from tapwise.estimation.weights import (
    WHITENER_ORDERS,
    SampleWeights,
    WeightingMode,
    estimate_weights,
)

MAX_ITERATIONS = 12  # of reweighting, and of prior updates between two reweightings
CONVERGED_COST_PER_DOF = 0.1  # an iteration that gains less moves the error by under 0.5 dB
CONVERGED_LOG_NOISE = 0.15
MIN_EXCITATION = 0.01  # of a tap, relative to the best excited one of its channel
MIN_RESOLVED_POSITIONS = 16
_MAX_CONDITION_NUMBER = 1e14


@dataclass(frozen=True, eq=False)
class WeightedProblem:
    """The rows of a recording, their weights, and the normal equations in a window of lags."""

    recording: SignalPair
    rows: range
    weights: SampleWeights
    equations: NormalEquations


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A model with the problem that it solves, and its cost: -2 log marginal likelihood."""

    problem: WeightedProblem
    model: Model
    posterior: Posterior  # of the innovations, if the prior has a denominator
    noise: float  # the variance of the whitened noise, times the inflation
    cost: float

    @property
    def evidence(self) -> float:
        """By how much the cost is below that of no response at all."""
        equations, taps = self.problem.equations, self.problem.equations.reference_taps
        change = np.vdot(taps, 2 * equations.gradient + equations.multiply(taps)).real
        null_cost = _compute_data_cost(self.problem, equations.residual_energy + change)
        return null_cost - self.cost

    @property
    def is_related(self) -> bool:
        """Whether the evidence is decisive, given that the delay was searched for."""
        search_cost = 2 * np.log(len(self.problem.rows))
        return bool(self.model.support and self.evidence > DECISIVE_EVIDENCE + search_cost)

    @property
    def is_narrowband(self) -> bool:
        """Whether x resolves so few positions in the window that an earlier one could fit too."""
        resolution = self.problem.equations.bandwidth.max() * len(self.model.lags)
        return bool(resolution < MIN_RESOLVED_POSITIONS)

    @property
    def is_exact(self) -> bool:
        """Whether the residual is down to rounding errors."""
        equations = self.problem.equations
        return self.posterior.residual_energy <= equations.min_noise * max(self.model.dof, 1)


def build_problem(
    recording: SignalPair,
    model: Model,
    rows: range,
    weights: SampleWeights,
    is_held_out: NDArray[np.bool_] | None = None,
) -> WeightedProblem:
    """Form the normal equations for the window of ``model``, around its taps."""
    inputs = apply_fir(weights.whitener, model.read_inputs(recording, weights.rows), "valid")
    target = apply_fir(weights.whitener, recording.read_d(weights.rows)[None], "valid")[0]
    values = weights.compute_whitened_values()
    if is_held_out is not None:
        values = values * ~is_held_out[-len(values) :]
    equations = build_equations(inputs, target, values, model.taps, model.nuisance_count)
    return WeightedProblem(recording, rows, weights, equations)


def reweight(
    recording: SignalPair,
    model: Model,
    rows: range,
    mode: WeightingMode,
    max_updates: int = MAX_ITERATIONS,
) -> Fit:
    """Run one iteration: weight ``rows`` by the residual of ``model``, then fit again."""
    weights, model = estimate_weights(recording, model, rows, mode)
    problem = build_problem(recording, model, rows, weights)
    return update_baseline(fit_prior(problem, model, max_updates))


def fit_until_converged(fit: Fit, mode: WeightingMode) -> Fit:
    """Reweight under ``mode`` until the noise variance and the taps stop changing."""
    for _ in range(MAX_ITERATIONS):
        previous = fit
        fit = reweight(fit.problem.recording, fit.model, fit.problem.rows, mode)
        if has_converged(previous, fit):
            break
    return fit


def has_converged(previous: Fit, fit: Fit) -> bool:
    """Whether the noise is unchanged, and the taps moved by less than their standard errors."""
    equations = fit.problem.equations
    step = fit.model.taps - equations.reference_taps
    distance = np.vdot(step, equations.multiply(step)).real / fit.noise
    is_steady = abs(np.log(fit.noise / previous.noise)) < CONVERGED_LOG_NOISE
    return bool(is_steady and distance < max(fit.model.dof, 1) / 2)


def update_baseline(fit: Fit) -> Fit:
    """Refit the offset and trend, which the normal equations eliminate, to the raw residual."""
    model, weights = fit.model, fit.problem.weights
    residual = model.compute_residual(fit.problem.recording, weights.rows)
    indices = np.arange(weights.rows.start, weights.rows.stop)
    return replace(fit, model=model.add_baseline(indices, residual, weights.values))


def widen_prior(problem: WeightedProblem, model: Model, lags: range | None = None) -> Model:
    """Give each tap in ``lags`` enough variance that together they could explain the residual.

    The updates then approach the optimum from above, which they do reliably for any input.
    """
    equations = problem.equations
    indices = np.arange(model.lags.start, model.lags.stop)
    is_selected = (indices >= (lags or model.lags).start) & (indices < (lags or model.lags).stop)
    column_energy = equations.diagonal.max(axis=1, keepdims=True)
    is_varying = problem.recording.x.statistics.peak_deviation > 0
    tap_count = len(model.taps) * max(int(is_selected.sum()), 1)
    level = is_varying * equations.residual_energy / (tap_count * column_energy)
    variances = np.maximum(model.prior.variances, level * is_selected)

    return replace(model, prior=replace(model.prior, variances=variances))


def fit_prior(
    problem: WeightedProblem,
    model: Model,
    max_updates: int = MAX_ITERATIONS,
    *,
    cost_to_beat: float = np.inf,
) -> Fit:
    """Solve for the taps while updating the prior and the noise, starting from ``model``.

    The updates stop when the cost converges, or falls too slowly to reach ``cost_to_beat``.
    """
    prior, equations = model.prior, problem.equations
    if len(prior.denominator) > 1:
        equations = equations.transform(prior.denominator)
    taps = apply_fir(prior.denominator, model.taps)[:, : len(model.lags)]
    noise = _estimate_noise(problem, equations.residual_energy, model.dof)
    # The recording ends before a single shot reaches the last lags of a long window.
    is_observed = equations.diagonal > MIN_EXCITATION * equations.diagonal.max(1, keepdims=True)
    best: Fit | None = None
    previous_dof = model.dof
    for update in range(max_updates + 1):
        condition_number = np.vdot(prior.variances, equations.diagonal) / noise
        variances = prior.variances / max(condition_number / _MAX_CONDITION_NUMBER, 1)
        variances *= variances * equations.diagonal > noise / np.sqrt(_MAX_CONDITION_NUMBER)
        variances *= is_observed
        posterior = solve_posterior(equations, variances, noise, taps)
        taps, dof = posterior.taps, posterior.tap_dof.sum()
        solved_noise, noise = noise, _estimate_noise(problem, posterior.residual_energy, dof)

        prior = next_prior = replace(prior, variances=variances)
        if max_updates:
            cavity = compute_cavity(equations, posterior, variances, solved_noise, noise)
            if prior.is_sparse:
                next_prior = update_sparse_prior(cavity, prior)[0]
                prior = replace(prior, cost=next_prior.cost)
            else:
                next_prior = update_decaying_prior(cavity, prior, quantize=not equations.is_dense)
        cost = prior.cost + _compute_gaussian_cost(problem, posterior)
        gain = np.inf if best is None else best.cost - cost
        if best is not None and gain < 0 and not prior.is_sparse:  # more steps are no overshoot
            gain = min(gain + max(prior.cost - best.model.prior.cost, 0), 0)
        tolerance = CONVERGED_COST_PER_DOF * (dof + 1)
        # The sparse prior's cost is an approximation, which its updates need not lower.
        if best is None or prior.is_sparse or gain > -max(tolerance, DECISIVE_EVIDENCE):
            fitted_taps = apply_all_pole(prior.denominator, taps)
            fitted = replace(model, taps=fitted_taps, prior=prior, tap_dof=posterior.tap_dof)
            best = Fit(problem=problem, model=fitted, posterior=posterior, noise=noise, cost=cost)
        else:  # the step overshot
            shortened = (best.model.prior.variances + variances) / 2
            next_prior = replace(prior, variances=shortened)
        is_converged = (
            abs(gain) < tolerance and abs(np.log(noise / solved_noise)) < CONVERGED_LOG_NOISE
        )
        if prior.is_sparse:  # its surplus taps fade out gradually, at little cost
            is_converged &= abs(dof - previous_dof) < CONVERGED_COST_PER_DOF / 4 * (dof + 1)
        previous_dof = dof
        is_hopeless = update > 1 and best.cost - abs(gain) * (max_updates - update) > cost_to_beat
        if is_converged or is_hopeless:
            break
        prior = next_prior
    assert best is not None
    return best


def compute_cavity(
    equations: NormalEquations,
    posterior: Posterior,
    variances: NDArray[np.float64],
    solved_noise: float,
    noise: float,
) -> Cavity:
    """Remove each tap's own prior from ``posterior``, which was solved with ``solved_noise``."""
    energy = posterior.factorization.partial_energy
    # At the solution an active tap's gradient equals its penalty, which has less rounding error.
    gradient = np.divide(
        solved_noise * posterior.taps, variances, out=posterior.gradient.copy(), where=variances > 0
    )
    return Cavity(
        estimate=posterior.taps + gradient / energy,
        variance=noise / energy,
        min_variance=noise / np.maximum(equations.diagonal, energy),
        bandwidth=equations.bandwidth,
    )


def select_prior(fit: Fit) -> Fit:
    """Let the sparse and the correlated prior compete with that of ``fit`` on evidence.

    The decaying prior's cost is a lower bound, whereas the sparse prior's is marginalised over its
    states. So against it, that cost counts twice.
    """
    problem, model = fit.problem, fit.model
    best = fit
    if problem.equations.is_dense and model.support:
        correlated = _create_correlated_prior(model)
        if len(correlated.denominator) > 1:
            max_cost = fit.cost - DECISIVE_EVIDENCE  # the order and the poles were searched for
            candidate = fit_prior(problem, replace(model, prior=correlated), cost_to_beat=max_cost)
            best = candidate if candidate.cost < max_cost else fit
    if not model.prior.is_sparse:
        max_cost = best.cost + model.prior.cost * (best is fit)
        candidate_model = replace(model, prior=replace(model.prior, is_sparse=True))
        candidate = fit_prior(problem, candidate_model, cost_to_beat=max_cost)
        best = candidate if candidate.cost < max_cost else best
    return best if best is fit else update_baseline(best)


def remove_trend(fit: Fit, model: Model) -> Fit:
    """Fit ``model`` without a trend, under the weights of ``fit``."""
    problem = fit.problem
    center = (problem.weights.rows.start + problem.weights.rows.stop) / 2
    model = replace(model, has_trend=False, offset=model.offset + model.slope * center, slope=0.0)
    flat = build_problem(problem.recording, model, problem.rows, problem.weights)
    # Both costs must count the same rows.
    flat = replace(flat, equations=replace(flat.equations, row_count=problem.equations.row_count))
    return update_baseline(fit_prior(flat, model, max_updates=0))


def _create_correlated_prior(model: Model) -> Prior:
    """Fit an autoregression to the taps (order by BIC), and a first envelope to its innovations."""
    dof = max(model.dof, 2)
    autocorrelation: Any = sum(
        compute_autocorrelation(row, WHITENER_ORDERS[-1]) for row in model.taps
    )
    denominator = fit_autoregression(autocorrelation, WHITENER_ORDERS, np.log(dof) / dof)
    innovations = np.abs(apply_fir(denominator, model.taps)[:, : len(model.lags)]) ** 2
    rising = np.maximum.accumulate(innovations, axis=1)
    falling = np.maximum.accumulate(innovations[:, ::-1], axis=1)[:, ::-1]
    # This envelope follows the noise too, so it may start the updates but not end them.
    return Prior(variances=np.minimum(rising, falling), denominator=denominator, cost=np.inf)


def _estimate_noise(problem: WeightedProblem, residual_energy: float, dof: float) -> float:
    equations = problem.equations
    variance = residual_energy / max(equations.row_count - dof, 1)
    return max(problem.weights.inflation * variance, equations.min_noise)


def _compute_gaussian_cost(problem: WeightedProblem, posterior: Posterior) -> float:
    parts = 2 if problem.recording.dtype.kind == "c" else 1
    data_cost = _compute_data_cost(problem, posterior.residual_energy, posterior.penalty_energy)
    return data_cost + parts * posterior.factorization.log_determinant


def _compute_data_cost(problem: WeightedProblem, residual: float, penalty: float = 0.0) -> float:
    """Compute -2 log likelihood of the ``residual`` and ``penalty`` energies, at the best variance.

    The likelihood is tempered by the inflation, as if there were so many times fewer rows.
    """
    count, inflation = problem.equations.row_count, problem.weights.inflation
    variance = (
        max(residual + penalty / inflation, count * problem.equations.min_noise / inflation) / count
    )
    parts = 2 if problem.recording.dtype.kind == "c" else 1
    return float(parts * ((residual + penalty) / variance + count * np.log(variance)) / inflation)
