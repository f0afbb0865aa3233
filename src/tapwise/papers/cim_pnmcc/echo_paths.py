"""The seven filters on echo paths of 256 taps."""

from dataclasses import replace

from tapwise.algorithms.recipes import bs_pnmcc, ipnlms, mpnlms, nlms, pnlms, sc_mpnlms, sc_pnlms
from tapwise.papers.cim_pnmcc.sparse_systems import (
    CIM,
    ECHO_SETTINGS,
    EPS,
    IMPULSIVE_NOISE,
    KERNEL_WIDTH,
    build_filters,
)
from tapwise.papers.experiments import (
    SIGNIFICANT_TIME_RATIO,
    Claim,
    ExperimentResult,
    ExperimentRunner,
    TableRows,
    compare_with_best,
    format_counts,
    format_values,
    measure_convergence_times,
    measure_steady_states,
    plot_studies,
    tabulate_segments,
    tabulate_studies,
)
from tapwise.parts.losses import Correntropy, Squared
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Gaussian, SpeechLike
from tapwise.scenarios.systems import DecayingEcho, Switching

ECHO_TAPS, ECHO_SAMPLES, ECHO_TRIALS = 256, 16000, 20
SPARSE_PATH = DecayingEcho(taps=ECHO_TAPS, delay=32, decay=8.61)
DISPERSIVE_PATH = DecayingEcho(taps=ECHO_TAPS, delay=96, decay=16.1)
SWITCHING_PATH = Switching([SPARSE_PATH, DISPERSIVE_PATH], at=[ECHO_SAMPLES // 2])
PATH_NAMES = ("First path", "Second path")
SIGNIFICANT_DIFFERENCE_DB = 0.3


def compare_on_echo_paths(runner: ExperimentRunner) -> ExperimentResult:
    filters = build_filters(ECHO_SETTINGS, taps=ECHO_TAPS)
    scenario = Scenario(SWITCHING_PATH, noise=IMPULSIVE_NOISE, samples=ECHO_SAMPLES)
    study = runner.run_study(filters, scenario, ECHO_TRIALS)
    unpenalized = runner.run_study(
        {CIM: replace(filters[CIM], penalties=())}, scenario, ECHO_TRIALS
    )
    levels = [
        compare_with_best(measure_steady_states(study, span), CIM) for span in scenario.segments
    ]
    times = [
        compare_with_best(measure_convergence_times(study, -15, span), CIM)
        for span in scenario.segments
    ]
    increases_db = [
        measure_steady_states(unpenalized, span)[CIM] - measure_steady_states(study, span)[CIM]
        for span in scenario.segments
    ]
    claims = [
        Claim(
            "On echo paths CIM-PNMCC has the lowest steady-state MSD.",
            "Below the next best by "
            f"{format_values(baseline - ours for ours, baseline in levels)} dB.",
            all(ours < baseline for ours, baseline in levels),
        ),
        Claim(
            "On echo paths it owes that lead to its attractor (ours).",
            "Without the attractor the steady-state MSDs are higher by "
            f"{format_values(increases_db, 2)} dB.",
            min(increases_db) > SIGNIFICANT_DIFFERENCE_DB,
        ),
        Claim(
            "On echo paths CIM-PNMCC is the fastest.",
            f"{format_counts(*(ours for ours, _ in times))} samples to -15 dB, against "
            f"{format_counts(*(baseline for _, baseline in times))} for the best of the others.",
            all(ours < SIGNIFICANT_TIME_RATIO * baseline for ours, baseline in times),
        ),
    ]
    setup = f"The path changes halfway, to a less sparse one; {ECHO_TRIALS} trials."
    figure = plot_studies({"Two echo paths": study})
    return ExperimentResult(
        "Echo paths", setup, tabulate_segments(study, PATH_NAMES, -15), claims, figure
    )


def compare_on_speech(runner: ExperimentRunner) -> ExperimentResult:
    name = "Speech-like noise" if runner.speech is None else "Your recording"
    signal = runner.speech or SpeechLike()
    scenario = Scenario(SPARSE_PATH, input=signal, noise=IMPULSIVE_NOISE, samples=ECHO_SAMPLES)
    study = runner.run_study(build_filters(ECHO_SETTINGS, taps=ECHO_TAPS), scenario, ECHO_TRIALS)
    level, min_level = compare_with_best(measure_steady_states(study), CIM)
    time, min_time = compare_with_best(measure_convergence_times(study, -5), CIM)
    claim = Claim(
        "With speech as input CIM-PNMCC is the fastest, and has the lowest steady-state MSD.",
        f"{name}: a steady-state MSD of {level:.1f} dB against {min_level:.1f} for the best of "
        f"the others; samples to -5 dB, {format_counts(time)} against {format_counts(min_time)}.",
        level < min_level and time < SIGNIFICANT_TIME_RATIO * min_time,
    )
    setup = f"The first echo path, with 2 s of input at 8 kHz and unit power; {ECHO_TRIALS} trials."
    return ExperimentResult(
        "Speech", setup, tabulate_studies({name: study}, -5), [claim], plot_studies({name: study})
    )


def compare_gain_rules(runner: ExperimentRunner) -> ExperimentResult:
    recipes = {"Uniform": nlms, "PNLMS": pnlms, "IPNLMS": ipnlms, "MPNLMS": mpnlms}
    recipes |= {"SC-PNLMS": sc_pnlms, "SC-MPNLMS": sc_mpnlms}
    rules = {label: recipe(step=0.5, eps=EPS) for label, recipe in recipes.items()}
    rules |= {f"Blocks of {size}": bs_pnmcc(step=0.5, block=size, eps=EPS) for size in (4, 16)}
    table: TableRows = []
    for suffix, loss, noise, level_db in (
        (", Gaussian noise, to -25 dB", Squared(), Gaussian(variance=0.001), -25),
        (", impulses, to -15 dB", Correntropy(width=KERNEL_WIDTH), IMPULSIVE_NOISE, -15),
    ):
        filters = {label: replace(rule, loss=loss) for label, rule in rules.items()}
        study = runner.run_study(
            filters, Scenario(SWITCHING_PATH, noise=noise, samples=ECHO_SAMPLES), ECHO_TRIALS
        )
        table += tabulate_segments(study, [name + suffix for name in PATH_NAMES], level_db)[1:]
    setup = (
        "Our addition: other gain rules on the two echo paths, at a step of 0.5, with least "
        "squares in Gaussian noise and correntropy in impulsive noise. The paper names blocks as "
        "future work."
    )
    return ExperimentResult(
        "Other gain rules", setup, [["Steady-state MSD, dB / samples", *rules], *table]
    )
