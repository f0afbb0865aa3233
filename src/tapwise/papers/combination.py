"""Das, Chakraborty and Banerjee (2011): ZA-LMS and LMS, mixed to suit any sparsity."""

import math
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tapwise import theory
from tapwise.algorithms import Algorithm
from tapwise.algorithms.recipes import convex, lms, rza_lms, sc_mpnlms, sc_pnlms, za_lms
from tapwise.filter import Filter
from tapwise.metrics import decibels
from tapwise.papers.experiments import (
    Claim,
    ExperimentResult,
    ExperimentRunner,
    Paper,
    format_counts,
    format_values,
    measure_convergence_times,
)
from tapwise.parts.gains import Sequential
from tapwise.plot.curves import learning_curves
from tapwise.plot.style import create_figure
from tapwise.scenarios import Scenario
from tapwise.scenarios.systems import Sparse, Switching
from tapwise.studies import Study
from tapwise.theory.results import FloatArray

TAPS, STEP, SAMPLES = 64, 0.005, 20_000
STEADY_STATE_SPAN = slice(SAMPLES // 2, None)
EQUIVALENCE_MARGIN_DB = 0.5  # a smaller difference counts as none
MIXING_BOUNDARY_MARGIN = 0.05  # from 0 or 1; the filter keeps its mixing weight 0.018 away
CASES = ((2e-5, 1), (2e-5, 32), (2e-5, 64), (1e-4, 1), (1e-4, 4), (1e-4, 64))
TIMING_REPEATS = 5
COMBINATION, PARTIAL = "Combination", "Partial updates"
PARTIAL_PERIOD, PARTIAL_TRIALS = 2, 20


class OperationCount(NamedTuple):
    """Arithmetic per sample. Comparisons count as additions; signs and magnitudes are free."""

    multiplications: int
    additions: int
    divisions: int
    functions: int  # exponentials, logarithms and square roots


def count_operations(taps: int) -> dict[str, OperationCount]:
    """The operations of each filter's equations, with scalar factors applied once per sample."""
    # Each array is an `OperationCount`. A multiply-accumulate per tap is the unit of most terms.
    per_tap, error_and_step = np.array([taps, taps, 0, 0]), np.array([1, 0, 0, 0])
    lms_cost = 2 * per_tap + error_and_step  # output and update
    attractor = np.array([0, taps, 0, 0])
    # The sigmoid, the mixed output and error, the power of y1 - y2, and the clipped update.
    mixing = np.array([8, 9, 2, 1])
    combination = 2 * lms_cost + attractor + mixing
    skipped_updates = 2 * (per_tap - per_tap // PARTIAL_PERIOD)
    reweighting = np.array([taps, taps, taps, 0])  # attraction / (1 + sharpness |w|)
    # Per tap: both norms, the peak, the floor, the sum of the gains, G u and uᵀ G u.
    gains = np.array([3 * taps, 6 * taps, 0, 0])
    sparseness_and_normalization = np.array([4, 3, 2, 2])
    sc_pnlms_cost = lms_cost + gains + sparseness_and_normalization
    counts = {
        COMBINATION: combination,
        PARTIAL: combination - skipped_updates,
        "RZA-LMS": lms_cost + attractor + reweighting,
        "SC-PNLMS": sc_pnlms_cost,
        "SC-MPNLMS": sc_pnlms_cost + np.array([taps, taps, 0, taps]),  # log(1 + 1000 |w|)
    }
    return {label: OperationCount(*count.tolist()) for label, count in counts.items()}


def _build_filters(attraction: float) -> dict[str, Algorithm]:
    sparse_filter, dense_filter = za_lms(step=STEP, attraction=attraction), lms(step=STEP)
    return {
        "ZA-LMS": sparse_filter,
        "LMS": dense_filter,
        COMBINATION: convex(sparse_filter, dense_filter),
    }


def vary_sparsity_over_time(runner: ExperimentRunner) -> ExperimentResult:
    filters, active_counts = _build_filters(1e-4), (1, 16, 64)
    pair = filters["ZA-LMS"], filters["LMS"]
    variants = {
        f"Plain, {step:g}": convex(*pair, step=step, normalized=False) for step in (100, 1e4)
    }
    variants["Normalised, 1"] = convex(*pair, step=1)
    systems = [Sparse(taps=TAPS, active=active) for active in active_counts]
    scenario = Scenario(Switching(systems, at=[SAMPLES, 2 * SAMPLES]), samples=3 * SAMPLES)
    study = runner.run_study(filters | variants, scenario, 30)

    levels = [
        {label: curve.steady_state_db(measure="emse", span=span) for label, curve in study.items()}
        for span in scenario.segments
    ]
    table = [["EMSE, dB, with active taps", *study]]
    for active, level in zip(active_counts, levels, strict=True):
        table.append([str(active), *(f"{value:.1f}" for value in level.values())])
    differences_db = [level[COMBINATION] - min(level["ZA-LMS"], level["LMS"]) for level in levels]
    claim = Claim(
        "The combination matches the better filter as the sparsity changes.",
        f"Its EMSE minus the better one's: {format_values(differences_db)} dB with "
        f"{format_counts(*active_counts)} active taps.",
        max(differences_db) < EQUIVALENCE_MARGIN_DB,
    )

    figure, (errors, mixing) = create_figure(2, height=5, sharex=True)
    learning_curves({label: study[label] for label in filters}, measure="emse", ax=errors)
    errors.set(xlabel="", title="1, then 16, then 64 active taps")
    mixing.plot(_get_mixing(study), linewidth=1)
    mixing.set(xlabel="Sample", ylabel="Weight on ZA-LMS", ylim=(0, 1))
    setup = (
        f"{TAPS} taps, attraction 1e-4, {SAMPLES} samples for each system, 30 trials. The last "
        "three columns try other mixing rules and steps; ours is normalised, with a step of 0.1."
    )
    return ExperimentResult("Changing sparsity", setup, table, [claim], figure)


def compare_regimes(runner: ExperimentRunner) -> ExperimentResult:
    table = [["Attraction, active taps", "ZA-LMS", "LMS", "Cross", COMBINATION, "Mixing", "Regime"]]
    levels_by_regime: dict[str, list[dict[str, float]]] = {
        "sparse": [],
        "semi-sparse": [],
        "dense": [],
    }
    agreement_count = 0
    for attraction, active in CASES:
        filters = _build_filters(attraction)
        scenario = Scenario(Sparse(taps=TAPS, active=active), samples=SAMPLES)
        model = theory.steady_state(filters[COMBINATION], scenario)
        assert isinstance(model, theory.Combination)
        # An equal mix has the EMSE (J1 + J2 + 2 J12) / 4, from which the cross-EMSE J12 follows.
        equal_mix = convex(filters["ZA-LMS"], filters["LMS"], step=1e-300)
        levels, mixing = _measure_combination(
            runner.run_study(filters | {"Equal mix": equal_mix}, scenario, 50)
        )
        regime = "dense" if mixing < MIXING_BOUNDARY_MARGIN else "semi-sparse"
        regime = "sparse" if mixing > 1 - MIXING_BOUNDARY_MARGIN else regime
        levels_by_regime[regime].append(levels)
        agreement_count += regime == model.regime
        predicted = decibels([model.first_emse, model.second_emse, model.cross_emse, model.emse])
        pairs = zip([*predicted, model.mixing], [*levels.values(), mixing], strict=True)
        cells = [*(format_values(pair, 2) for pair in pairs), f"{model.regime}, {regime}"]
        table.append([f"{attraction:g}, {active}", *cells])

    agreement = Claim(
        "There are three regimes, and the analysis predicts which applies (ours).",
        f"The simulation shows {sum(map(bool, levels_by_regime.values()))} regimes, and agrees "
        f"with the model in {agreement_count} of {len(CASES)} cases.",
        all(levels_by_regime.values()) and agreement_count == len(CASES),
    )
    setup = "EMSE in dB over the last half of 50 trials. Each cell is model, then simulation."
    return ExperimentResult(
        "Three regimes", setup, table, [*_build_regime_claims(levels_by_regime), agreement]
    )


def _measure_combination(study: Study) -> tuple[dict[str, float], float]:
    """Each steady-state EMSE in decibels, and the mean mixing weight."""
    za_emse, lms_emse, combined_emse, equal_mix_emse = (
        curve.emse[STEADY_STATE_SPAN].mean() for curve in study.values()
    )
    cross = 2 * equal_mix_emse - (za_emse + lms_emse) / 2
    levels = {"ZA-LMS": za_emse, "LMS": lms_emse, "Cross": cross, COMBINATION: combined_emse}
    levels_db = {name: float(decibels(level)) for name, level in levels.items()}
    return levels_db, float(_get_mixing(study)[STEADY_STATE_SPAN].mean())


def _get_mixing(study: Study) -> FloatArray:
    return np.asarray(study[COMBINATION].mixing)


def _build_regime_claims(levels_by_regime: Mapping[str, list[dict[str, float]]]) -> list[Claim]:
    def build_claim(
        regime: str, outcome: str, baselines: tuple[str, ...], max_difference_db: float
    ) -> Claim:
        differences_db = [
            case[COMBINATION] - min(case[baseline] for baseline in baselines)
            for case in levels_by_regime[regime]
        ]
        return Claim(
            f"On a {regime} system the combination {outcome}.",
            f"Its EMSE minus that of {' or '.join(baselines)}: {format_values(differences_db, 2)} "
            "dB."
            if differences_db
            else "No case fell in this regime.",
            max(differences_db, default=math.inf) < max_difference_db,
        )

    return [
        build_claim("dense", "follows LMS", ("LMS",), EQUIVALENCE_MARGIN_DB),
        build_claim("sparse", "follows ZA-LMS", ("ZA-LMS",), EQUIVALENCE_MARGIN_DB),
        build_claim("semi-sparse", "beats both", ("ZA-LMS", "LMS"), 0.0),
    ]


def _build_partial_update_filters(attraction: float) -> dict[str, Algorithm]:
    """`_build_filters` with sequential partial updates.

    The attractor acts on every tap at every sample, so it is weakened in proportion to the updates.
    """
    gain = Sequential(period=PARTIAL_PERIOD)
    sparse_filter = replace(za_lms(step=STEP, attraction=attraction / PARTIAL_PERIOD), gain=gain)
    dense_filter = replace(lms(step=STEP), gain=gain)
    return {
        "ZA-LMS": sparse_filter,
        "LMS": dense_filter,
        PARTIAL: convex(sparse_filter, dense_filter),
    }


def compare_partial_updates(runner: ExperimentRunner) -> ExperimentResult:
    filters = _build_partial_update_filters(1e-4) | {COMBINATION: _build_filters(1e-4)[COMBINATION]}
    table = [["EMSE, dB / samples to an MSD of -20 dB, with active taps", *filters]]
    differences_db, time_ratios = [], []
    for active in (1, 16, 64):
        scenario = Scenario(Sparse(taps=TAPS, active=active), samples=SAMPLES)
        study = runner.run_study(filters, scenario, PARTIAL_TRIALS)
        levels = {label: curve.steady_state_db(measure="emse") for label, curve in study.items()}
        times = measure_convergence_times(study, -20)
        table.append(
            [str(active), *(f"{levels[n]:.1f} / {format_counts(times[n])}" for n in study)]
        )
        differences_db.append(levels[PARTIAL] - levels[COMBINATION])
        time_ratios.append(times[PARTIAL] / times[COMBINATION])
    claim = Claim(
        "With sequential partial updates the combination keeps its steady-state EMSE.",
        f"It changes by {format_values(differences_db, 2)} dB with 1, 16 and 64 active taps; "
        f"convergence takes {format_values(time_ratios)} times as long.",
        max(differences_db) < EQUIVALENCE_MARGIN_DB,
    )
    setup = (
        f"The first three filters update one tap in {PARTIAL_PERIOD} per sample, with the "
        f"attraction divided by {PARTIAL_PERIOD}; the last updates all. {PARTIAL_TRIALS} trials."
    )
    return ExperimentResult("Partial updates", setup, table, [claim])


def compare_costs(runner: ExperimentRunner) -> ExperimentResult:
    baselines = {
        "RZA-LMS": rza_lms(step=STEP, attraction=1e-4),
        "SC-PNLMS": sc_pnlms(eps=0.01),
        "SC-MPNLMS": sc_mpnlms(eps=0.01),
    }
    algorithms = {
        COMBINATION: _build_filters(1e-4)[COMBINATION],
        PARTIAL: _build_partial_update_filters(1e-4)[PARTIAL],
        **baselines,
    }
    times = {taps: _measure_nanoseconds(algorithms, taps, runner.seed) for taps in (TAPS, 256)}
    counts = count_operations(TAPS)
    totals = {label: sum(count) for label, count in counts.items()}
    table = [["Per sample", *algorithms]]
    for name, *row in zip(OperationCount._fields, *counts.values(), strict=True):
        table.append([f"{name.capitalize()} at {TAPS} taps", *map(str, row)])
    table += [[f"ns at {n} taps", *map("{:.0f}".format, row.values())] for n, row in times.items()]
    claims = [
        Claim(
            f"The combination needs fewer operations than {baseline}.",
            f"{totals[COMBINATION]} against {totals[baseline]} at {TAPS} taps, of which "
            f"{counts[COMBINATION].divisions} and {counts[baseline].divisions} are divisions; "
            f"{times[TAPS][COMBINATION]:.0f} ns against {times[TAPS][baseline]:.0f} on this "
            "machine.",
            totals[COMBINATION] < totals[baseline],
        )
        for baseline in baselines
    ]
    claims.append(
        Claim(
            "With partial updates it needs fewer operations than all three.",
            f"{totals[PARTIAL]} against {format_counts(*map(totals.__getitem__, baselines))}.",
            all(totals[PARTIAL] < totals[baseline] for baseline in baselines),
        )
    )
    setup = (
        "Operations are counted from the equations, each as one. Times are the best of "
        f"{TIMING_REPEATS} runs in float64, and belong to this machine and to an implementation "
        "that is vectorised over taps, in which partial updates take longer."
    )
    return ExperimentResult("Cost", setup, table, claims)


def _measure_nanoseconds(
    algorithms: Mapping[str, Algorithm], taps: int, seed: int
) -> dict[str, float]:
    """The minimum processing time per sample of each algorithm."""
    trial = Scenario(Sparse(taps=taps, active=4), samples=2 * SAMPLES).draw(seed)
    min_times = dict.fromkeys(algorithms, math.inf)
    for _ in range(1 + TIMING_REPEATS):  # the first run compiles
        for label, algorithm in algorithms.items():
            adaptive_filter = Filter(algorithm, taps=taps)
            start = perf_counter()
            adaptive_filter.process(trial.x, trial.d)
            min_times[label] = min(min_times[label], 1e9 * (perf_counter() - start) / len(trial.x))
    return min_times


PAPER = Paper(
    title="Adaptive Identification of Sparse Systems with Variable Sparsity",
    source="Das, Chakraborty and Banerjee (2011)",
    availability="Only the first page was available.",
    our_choices=(
        f"Every parameter: {TAPS} taps, active ones of equal size at random indices, a step of "
        f"{STEP}, white input, and Gaussian noise of variance 0.01.",
        "The update of the mixing weight, which is the usual one in the literature, normalised.",
        "The steady-state analysis.",
    ),
    errata=(),
    experiments=(vary_sparsity_over_time, compare_regimes, compare_partial_updates, compare_costs),
)
