"""Two analyses specific to ACLMK: its closed-form steady state, and an earlier mean-step model."""

import numpy as np
lazy from scipy.linalg import toeplitz

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.ops import Array
from tapwise.scenarios import Scenario
from tapwise.theory.problem import ASSUMPTIONS, Problem, build_problem
from tapwise.theory.recursion import DIVERGED_MSD
from tapwise.theory.results import ErrorPowers, FloatArray, SteadyState, require_assumption
from tapwise.theory.stability import validate_problem

MAX_MISADJUSTMENT = 0.15  # the closed form omits terms in its square
CLOSED_FORM_ASSUMPTIONS = (
    "The noise is Gaussian.",
    "One unitary transform diagonalises the input's covariance and complementary covariance.",
)
MEAN_STEP_ASSUMPTIONS = (
    "Reconstruction: the factor 3 theta + 2|e|² is replaced by its mean, independent of the error.",
)


def _build_aclmk_problem(algorithm: Algorithm, scenario: Scenario) -> Problem:
    problem = build_problem(algorithm, scenario)
    require_assumption(
        problem.row_count == 2 and problem.loss.is_kurtosis and problem.is_isotropic,
        "this analysis is of tw.aclmk only",
        "use steady_state or learning_curve",
    )
    require_assumption(
        not problem.is_tracking,
        "this analysis is of a time-invariant system",
        "use steady_state or learning_curve",
    )
    return problem


def compute_uncorrelated_powers(covariance: Array, complementary: Array) -> FloatArray:
    """The augmented covariance's eigenvalues λ ± p, by the approximate uncorrelating transform.

    The Takagi factorisation ``complementary = Q diag(p) Qᵀ`` gives Q and p, and λ is the diagonal
    of ``Qᴴ covariance Q``. The result is exact if that product is diagonal.
    """
    size = len(covariance)
    if np.linalg.norm(complementary) <= 1e-9 * np.linalg.norm(covariance):  # Q is arbitrary
        return np.tile(np.linalg.eigvalsh(covariance), 2)
    real, imaginary = complementary.real, complementary.imag
    values, vectors = np.linalg.eigh(np.block([[real, imaginary], [imaginary, -real]]))
    transform = vectors[:size, size:] + 1j * vectors[size:, size:]
    powers = (transform.conj() * (covariance @ transform)).sum(axis=0).real
    return np.concatenate([powers + values[size:], powers - values[size:]])


def _compute_kurtosis_moments(
    variances: FloatArray, forgetting: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """J, B and H of ``(3 theta + 2|e|²) e``, for Gaussian parts of e with these two ``variances``.

    J and B have an entry for each part, and ``H[k, j]`` is ``2 dB[k] / d variances[j]``.
    """
    own, other, mse = variances, variances[::-1], variances.sum()
    mean = forgetting * mse / (1 - forgetting)  # of theta, as is the mean square
    mean_square = mean**2 + 2 * forgetting**2 * (own @ own) / (1 - forgetting**2)
    slope = 3 * mean + 2 * mse + 4 * own
    power = own * (9 * mean_square + 12 * mean * (3 * own + other))
    power += 4 * own * (15 * own**2 + 6 * own * other + 3 * other**2)
    by_own = 9 * mean_square + 12 * mean * (6 * own + other)
    by_own += 12 * (15 * own**2 + 4 * own * other + other**2)
    by_other = 12 * own * (mean + 2 * mse)
    return slope, power, 2 * (np.diag(by_own) + np.diag(by_other)[:, ::-1])


def predict_aclmk_steady_state(algorithm: Algorithm, scenario: Scenario) -> SteadyState:
    """The steady state of ACLMK in closed form, for coloured and noncircular Gaussian signals.

    Each power ``L = λ ± p`` of the approximate uncorrelating transform contributes the deviations
    ``k = step (2 J - step L H)⁻¹ B`` of the error's real and imaginary parts: the MSD is ``sum(k)``
    and the EMSE is ``sum(L k)``. J, B and H are evaluated at the small-step MSE, so the result is
    exact to second order in the step.
    """
    problem = _build_aclmk_problem(algorithm, scenario)
    caveats, taps, noise = validate_problem(problem), scenario.taps, problem.loss.parameters
    require_assumption(
        scenario.noise.is_gaussian, "the closed form is for Gaussian noise", "use steady_state"
    )
    require_assumption(
        all(problem.power_fractions) and problem.noise_power > 0,
        "the closed form needs noise, and input power in both the real and the imaginary part",
        "use steady_state",
    )
    max_taps = limits.MAX_MATRIX_TAPS // 2
    require_assumption(taps <= max_taps, f"the closed form allows at most {max_taps} taps")
    pseudo = problem.input.compute_pseudo_autocorrelation(taps)
    powers = compute_uncorrelated_powers(
        toeplitz(problem.input.compute_autocorrelation(taps)), toeplitz(pseudo, pseudo)
    )
    step, forgetting = problem.step, noise.forgetting
    noise_variances = np.array(noise.noise_moments[:3:2])

    mode_powers, energies, _ = problem.augmented_modes
    initial_variances = noise_variances + mode_powers @ energies / 2
    initial_slope = _compute_kurtosis_moments(initial_variances, forgetting)[0].max()
    slope, power, _ = _compute_kurtosis_moments(noise_variances, forgetting)
    small_step_emse = step * powers.sum() * power / (2 * slope)
    require_assumption(
        step * initial_slope * powers.sum() < 2
        and small_step_emse.sum() < MAX_MISADJUSTMENT * noise_variances.sum(),
        f"step={step:g} is too large for the closed form",
        "keep it below tw.theory.max_step(algorithm, scenario)",
    )
    slope, power, curvature = _compute_kurtosis_moments(
        noise_variances + small_step_emse, forgetting
    )
    matrices = 2 * np.diag(slope) - step * powers[:, None, None] * curvature
    deviations = step * np.linalg.solve(matrices, power).sum(axis=1)
    msd, emse = float(deviations.sum()), float(powers @ deviations)
    assumptions = ASSUMPTIONS + CLOSED_FORM_ASSUMPTIONS
    return SteadyState(msd, emse, emse + problem.noise_power, assumptions, caveats)


def reconstruct_earlier_aclmk_curve(
    algorithm: Algorithm, scenario: Scenario
) -> ErrorPowers[FloatArray]:
    """A reconstruction of the analysis that the ACLMK paper improves on, from its description.

    ACLMK is treated as ACLMS whose step is the mean of ``step (3 theta + 2|e|²)``, independent of
    the error. It is for comparison only: `learning_curve` is more accurate.
    """
    problem = _build_aclmk_problem(algorithm, scenario)
    caveats, forgetting = validate_problem(problem), problem.loss.parameters.forgetting
    powers, deviations, _ = problem.augmented_modes
    (msd, emse), noise_power, theta = np.empty((2, scenario.samples)), problem.noise_power, 0.0
    for sample in range(scenario.samples):
        msd[sample], emse[sample] = deviations.sum(), powers @ deviations
        if msd[sample] > DIVERGED_MSD**0.25:  # the next iteration would overflow
            require_assumption(False, f"the MSD diverges at step={problem.step:g}", "lower it")
        mse = emse[sample] + noise_power
        step = problem.step * (3 * theta + 2 * mse)
        rates = step * powers
        deviations = deviations * (1 - 2 * rates * (1 - rates)) + step * mse * rates
        theta = forgetting * (theta + mse)
    return ErrorPowers(msd, emse, emse + noise_power, ASSUMPTIONS + MEAN_STEP_ASSUMPTIONS, caveats)
