"""Experiments on the filters that the paper mentions or leaves open, but does not evaluate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tapwise.algorithms import Algorithm
from tapwise.algorithms.recipes import (
    l0_lms,
    leaky_lms,
    lms,
    mcc,
    mee,
    mmax_lms,
    pmee,
    pnmcc,
    rza_lms,
    symmetric,
    za_lms,
)
from tapwise.filter import Filter
from tapwise.papers.cim_pnmcc.echo_paths import ECHO_TAPS, ECHO_TRIALS, SPARSE_PATH
from tapwise.papers.cim_pnmcc.sparse_systems import (
    CIM,
    ECHO_SETTINGS,
    EPS,
    IMPULSIVE_NOISE,
    KERNEL_WIDTH,
    LEVEL_DB,
    SAMPLES,
    TAPS,
    TRIALS,
    build_cim_pnmcc,
    build_sparse_scenario,
)
from tapwise.papers.experiments import (
    SIGNIFICANT_TIME_RATIO,
    Claim,
    ExperimentResult,
    ExperimentRunner,
    format_counts,
    format_values,
    measure_convergence_times,
    measure_steady_states,
    plot_studies,
    tabulate_studies,
)
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Gaussian

EQUIVALENCE_MARGIN_DB = 0.5  # a smaller difference counts as none
REFRESH_INTERVALS, TESTED_INTERVAL = (1, 4, 8, 32), 8
ENTROPY_WINDOW, ENTROPY_TRIALS = 10, 64


def vary_refresh_interval(runner: ExperimentRunner) -> ExperimentResult:
    echo_scenario = Scenario(SPARSE_PATH, noise=IMPULSIVE_NOISE, samples=8000)
    echo_filter = build_cim_pnmcc(*ECHO_SETTINGS.cim_pnmcc, taps=ECHO_TAPS)
    cases = {
        f"{TAPS} taps, 1 active": (build_cim_pnmcc(), build_sparse_scenario(1), TRIALS),
        f"{TAPS} taps, 4 active": (build_cim_pnmcc(), build_sparse_scenario(4), TRIALS),
        f"Echo path, {ECHO_TAPS} taps": (echo_filter, echo_scenario, ECHO_TRIALS),
    }
    studies = {}
    for name, (algorithm, scenario, trials) in cases.items():
        filters = {f"Every {n}": replace(algorithm, refresh_interval=n) for n in REFRESH_INTERVALS}
        studies[name] = runner.run_study(filters, scenario, trials)
    exact, reduced = "Every 1", f"Every {TESTED_INTERVAL}"
    levels = [measure_steady_states(study) for study in studies.values()]
    times = [measure_convergence_times(study, -15) for study in studies.values()]
    increases_db = [level[reduced] - level[exact] for level in levels]
    time_ratios = [time[reduced] / time[exact] for time in times]
    claim = Claim(
        f"The gains and the attractor can be evaluated only every {TESTED_INTERVAL} samples "
        "(ours).",
        f"The steady-state MSD changes by {format_values(increases_db, 2)} dB, and the samples to "
        f"-15 dB by factors of {format_values(time_ratios, 2)}.",
        max(increases_db) < EQUIVALENCE_MARGIN_DB and max(time_ratios) * SIGNIFICANT_TIME_RATIO < 1,
    )
    setup = "The paper leaves a reduced-complexity form open. Ours is refresh_interval."
    return ExperimentResult("Reduced complexity", setup, tabulate_studies(studies, -15), [claim])


def constrain_linear_phase(runner: ExperimentRunner) -> ExperimentResult:
    half = np.array([0, 0, 0.3, 0, 0, 0, -0.64, 0])
    scenario = Scenario(np.r_[half, half[::-1]], noise=IMPULSIVE_NOISE, samples=SAMPLES)
    # The attraction is divided by the tap count, so half of it shrinks each weight as before.
    constrained = symmetric(build_cim_pnmcc(attraction=2.5e-5))
    study = runner.run_study({CIM: build_cim_pnmcc(), "Symmetric": constrained}, scenario, TRIALS)
    free_db, constrained_db = measure_steady_states(study).values()
    free_time, constrained_time = measure_convergence_times(study, LEVEL_DB).values()

    trial, adaptive_filter = scenario.draw(runner.seed), Filter(constrained, taps=TAPS)
    adaptive_filter.process(trial.x, trial.d)
    asymmetry = float(abs(adaptive_filter.weights - adaptive_filter.weights[::-1]).max())
    claim = Claim(
        "A linear-phase constraint gives symmetric weights with no loss of accuracy.",
        f"The largest asymmetry is {asymmetry:g}. The steady-state MSD is {constrained_db:.1f} dB "
        f"against {free_db:.1f}, and the samples to {LEVEL_DB} dB "
        f"{format_counts(constrained_time)} against {format_counts(free_time)}.",
        asymmetry == 0
        and constrained_db < free_db
        and constrained_time * SIGNIFICANT_TIME_RATIO < free_time,
    )
    setup = (
        "The abstract mentions this constraint, which the paper does not develop. The system is "
        "symmetric, with 4 active taps; the constrained filter adapts half the taps."
    )
    studies = {"A linear-phase system": study}
    table = tabulate_studies(studies, LEVEL_DB)
    return ExperimentResult("Linear phase", setup, table, [claim], plot_studies(studies))


def compare_with_error_entropy(runner: ExperimentRunner) -> ExperimentResult:
    recipes: dict[str, Callable[[float], Algorithm]] = {
        "MCC": lambda step: mcc(step=step / TAPS, width=KERNEL_WIDTH),
        "MEE": lambda step: mee(step=step / TAPS, window=ENTROPY_WINDOW, width=KERNEL_WIDTH),
        "PNMCC": lambda step: pnmcc(step=step, width=KERNEL_WIDTH, eps=EPS),
        "PMEE": lambda step: pmee(step=step, window=ENTROPY_WINDOW, width=KERNEL_WIDTH),
    }
    scenario, steps = replace(build_sparse_scenario(2), samples=2000), 0.025 * 2 ** np.arange(6)
    best_filters = {}
    for label, recipe in recipes.items():
        sweep = runner.run_study({f"{s:g}": recipe(s) for s in steps}, scenario, ENTROPY_TRIALS)
        best_filters[label] = min(sweep.values(), key=lambda curve: curve.average_db()).algorithm
    study = runner.run_study(best_filters, scenario, TRIALS)
    averages = {label: curve.average_db() for label, curve in study.items()}
    excess_db = averages["MCC"] - averages["MEE"], averages["PNMCC"] - averages["PMEE"]
    claim = Claim(
        "Correntropy is as accurate as minimum error entropy, which costs more.",
        f"Its time-averaged MSD minus that of entropy: {format_values(excess_db)} dB, plain and "
        f"proportionate, with 1 kernel evaluation per sample against {ENTROPY_WINDOW}.",
        max(excess_db) < EQUIVALENCE_MARGIN_DB,
    )
    studies = {"2 active taps": study}
    table = tabulate_studies(studies, LEVEL_DB)
    table.append(["Time-averaged MSD, dB", *map("{:.1f}".format, averages.values())])
    setup = (
        f"Impulsive noise; entropy over the last {ENTROPY_WINDOW} errors. Each filter has the best "
        f"of {len(steps)} steps, a factor of 2 apart, for the time average of its MSD in dB."
    )
    return ExperimentResult("Error entropy", setup, table, [claim], plot_studies(studies))


def compare_lms_family(runner: ExperimentRunner) -> ExperimentResult:
    filters = {
        "LMS": lms(step=0.01),
        "Leaky": leaky_lms(step=0.01, leak=0.01),
        "ZA": za_lms(step=0.01, attraction=1e-4),
        "RZA": rza_lms(step=0.01, attraction=2e-4),
        "l0": l0_lms(step=0.01, attraction=2e-4),
        "M-max, 8": mmax_lms(step=0.01, active=8),
        "M-max, 4": mmax_lms(step=0.01, active=4),
    }
    study = runner.run_study(
        filters, build_sparse_scenario(2, "gaussian", Gaussian(variance=0.01)), TRIALS
    )
    setup = "Our addition: the LMS filters that the paper builds on, all with a step of 0.01."
    return ExperimentResult(
        "The LMS family", setup, tabulate_studies({"2 active, Gaussian noise": study}, -20)
    )
