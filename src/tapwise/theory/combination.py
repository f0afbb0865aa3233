"""The closed-form steady state of the convex combination of ZA-LMS and LMS."""

import math

import numpy as np
lazy from scipy.optimize import brentq

from tapwise.algorithms import Convex
from tapwise.parts.losses import Squared
from tapwise.parts.penalties import L1
from tapwise.scenarios import Scenario
from tapwise.theory.problem import ASSUMPTIONS, Problem, build_problem
from tapwise.theory.results import Combination, Regime, require_assumption
from tapwise.theory.stability import validate_problem

COMBINATION_ASSUMPTIONS = (
    "The input is white, and the weights of inactive taps are Gaussian.",
    "Each active tap is too large for the attractor to change its sign.",
    "The mixing weight converges to its optimum.",
)
SIGN_MARGIN = 2.0  # standard deviations between an active weight and zero


def predict_combination(algorithm: Convex, scenario: Scenario) -> Combination:
    """The EMSE of each filter, their cross-EMSE, and the mixing weight that minimises the EMSE."""
    pair = [build_problem(algorithm.first, scenario), build_problem(algorithm.second, scenario)]
    lms, za_lms = sorted(pair, key=lambda problem: len(problem.gradient.penalties))
    _require_supported_pair(lms, za_lms)
    caveats = validate_problem(lms)

    taps, power, noise_power = scenario.taps, float(lms.autocorrelation[0]), lms.noise_power
    rate, attraction = lms.step * power, za_lms.gradient.penalties[0].attraction
    min_magnitude = attraction / rate + SIGN_MARGIN * math.sqrt(lms.step * noise_power / 2)
    active_count = _count_active_taps(lms, min_magnitude)
    lms_emse = taps * rate * noise_power / (2 - (taps + 2) * rate)
    za_emse, cross_emse = _solve_za_lms_emse(
        taps, active_count, rate, attraction * math.sqrt(power), noise_power
    )

    optimum = (lms_emse - cross_emse) / (za_emse + lms_emse - 2 * cross_emse)
    mixing = min(max(optimum, 0.0), 1.0) if active_count < taps else 0.0
    regime: Regime = "dense" if mixing == 0 else "sparse" if mixing == 1 else "semi-sparse"
    emse = mixing**2 * za_emse + (1 - mixing) * ((1 - mixing) * lms_emse + 2 * mixing * cross_emse)
    first_emse, second_emse = za_emse, lms_emse
    if pair[0] is lms:
        first_emse, second_emse, mixing = lms_emse, za_emse, 1 - mixing
    errors = emse / power, emse, emse + noise_power
    notes = ASSUMPTIONS + COMBINATION_ASSUMPTIONS, caveats
    return Combination(*errors, *notes, first_emse, second_emse, cross_emse, mixing, regime)


def _require_supported_pair(lms: Problem, za_lms: Problem) -> None:
    penalties = za_lms.gradient.penalties
    require_assumption(
        lms.is_isotropic
        and za_lms.gradient.has_uniform_gain
        and lms.gradient.loss == za_lms.gradient.loss == Squared()
        and lms.gradient.step == za_lms.gradient.step
        and not lms.is_normalized
        and list(map(type, penalties)) == [L1]
        and penalties[0].attraction > 0,
        "the only combination modelled is of ZA-LMS and LMS with the same step",
    )
    require_assumption(
        lms.is_white and not (lms.is_complex or za_lms.is_complex or lms.is_tracking),
        "the combination is modelled for a time-invariant system and real white input only",
    )


def _count_active_taps(problem: Problem, min_magnitude: float) -> int:
    magnitudes = abs(problem.responses)
    require_assumption(
        (magnitudes[magnitudes > 0] > min_magnitude).all(),
        f"the attractor can hold active taps below {min_magnitude:.2g} at zero",
    )
    return int(np.count_nonzero(magnitudes[0]))


def _solve_za_lms_emse(
    taps: int, active_count: int, rate: float, attraction: float, noise_power: float
) -> tuple[float, float]:
    """The EMSE of ZA-LMS and its cross-EMSE with LMS, for unit input power and a step ``rate``."""
    inactive_count, decay = taps - active_count, 2 * rate * (1 - rate)
    shrinkage = attraction * (1 - rate) * math.sqrt(2 / math.pi)

    def compute_inactive_deviation(emse: float) -> float:
        update_variance = rate**2 * (noise_power + emse) + attraction**2
        return update_variance / (shrinkage + math.sqrt(shrinkage**2 + decay * update_variance))

    def compute_residual(emse: float) -> float:
        active_msd = (rate**2 * (noise_power + emse) + attraction**2 * (2 - rate) / rate) / decay
        inactive_msd = compute_inactive_deviation(emse) ** 2
        return inactive_count * inactive_msd + active_count * active_msd - emse

    # An active tap has the largest MSD, which bounds the root.
    upper_bound = rate * noise_power + attraction**2 * (2 - rate) / rate**2
    upper_bound *= 2 * taps / (2 - (taps + 2) * rate)
    emse = brentq(compute_residual, 0, upper_bound, xtol=1e-300)
    inactive_decay = decay + shrinkage / compute_inactive_deviation(emse)
    loop_gain = rate**2 * (active_count / decay + inactive_count / inactive_decay)
    return emse, loop_gain * noise_power / (1 - loop_gain)
