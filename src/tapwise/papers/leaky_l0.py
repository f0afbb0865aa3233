"""Turan, Suliyev and Amirgaliyev (2016): a leaky LMS with an l0 attractor and a variable step."""

from dataclasses import replace
from itertools import product

import numpy as np

from tapwise.algorithms.recipes import (
    leaky_lms,
    subband,
    transform_domain,
    vss_l0_llms,
    vss_lms,
    za_llms,
    za_vss_lms,
)
from tapwise.ops import Array
from tapwise.papers.experiments import (
    SIGNIFICANT_TIME_RATIO,
    Claim,
    ExperimentResult,
    ExperimentRunner,
    Paper,
    compare_with_best,
    format_counts,
    format_values,
    measure_convergence_times,
    measure_steady_states,
    plot_studies,
    tabulate_segments,
    tabulate_studies,
)
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Gaussian
from tapwise.scenarios.systems import Drifting, Sparse, Switching

TAPS, SAMPLES, TRIALS, LEVEL_DB = 20, 5000, 200, -15
NOISE = Gaussian(variance=0.1)
PROPOSED, FIXED_STEP = "New filter", "New filter, fixed step"
TRANSFORMED, TRANSFORM_TRIALS, TRANSFORM_LEVEL_DB = "Transform domain", 64, -10
SUBBAND, TAP_SPARSE, DCT_SPARSE = "Subband", "sparse in its taps", "sparse in its DCT"
DRIFT_VARIANCES = (1e-7, 1e-6, 1e-5)
FILTERS = {
    "Leaky LMS": leaky_lms(step=0.002, leak=0.001),
    "ZA-LLMS": za_llms(step=0.002, leak=0.001, attraction=5e-4, sharpness=30),
    PROPOSED: vss_l0_llms(step=0.02),
}


def _build_system(active: int) -> Sparse:
    return Sparse(taps=TAPS, active=active, values="ones")


def _build_scenario(active: int, correlation: float = 0.0) -> Scenario:
    signal = Gaussian(correlation=correlation)
    return Scenario(_build_system(active), input=signal, noise=NOISE, samples=SAMPLES)


def compare_with_baselines(runner: ExperimentRunner) -> ExperimentResult:
    filters = FILTERS | {FIXED_STEP: replace(vss_l0_llms(step=0.02), step=0.002)}
    studies = {}
    for (name, correlation), active in product({"White": 0.0, "AR(0.4)": 0.4}.items(), (2, 10)):
        scenario = _build_scenario(active, correlation)
        studies[f"{name} input, {active} active taps"] = runner.run_study(filters, scenario, TRIALS)

    def compare_with_best_baseline(values: dict[str, float]) -> tuple[float, float]:
        return compare_with_best({label: values[label] for label in FILTERS}, PROPOSED)

    levels = [
        compare_with_best_baseline(measure_steady_states(study)) for study in studies.values()
    ]
    times = [
        compare_with_best_baseline(measure_convergence_times(study, LEVEL_DB))
        for study in studies.values()
    ]
    proposed_times, baseline_times = zip(*times, strict=True)
    fixed_step_times = [
        measure_convergence_times(study, LEVEL_DB)[FIXED_STEP] for study in studies.values()
    ]
    claims = [
        Claim(
            "The new filter has the lowest steady-state MSD in all four cases.",
            "Below the better baseline by "
            f"{format_values(baseline - proposed for proposed, baseline in levels)} dB.",
            all(proposed < baseline for proposed, baseline in levels),
        ),
        Claim(
            "The new filter converges fastest in all four cases (with our step rule).",
            f"{format_counts(*proposed_times)} samples to {LEVEL_DB} dB, against "
            f"{format_counts(*baseline_times)}; with a fixed step, "
            f"{format_counts(*fixed_step_times)}.",
            all(proposed < SIGNIFICANT_TIME_RATIO * baseline for proposed, baseline in times),
        ),
    ]
    setup = f"{TAPS} taps, of which 2 or 10 are 1; {SAMPLES} samples, {TRIALS} trials."
    return ExperimentResult(
        "Four cases", setup, tabulate_studies(studies, LEVEL_DB), claims, plot_studies(studies)
    )


def compare_variable_step_filters(runner: ExperimentRunner) -> ExperimentResult:
    filters = {
        "VSS-LMS": vss_lms(step=0.02),
        "ZA-VSS-LMS": za_vss_lms(step=0.02, attraction=5e-4, sharpness=30),
        PROPOSED: FILTERS[PROPOSED],
    }
    studies = {
        f"{active} active taps": runner.run_study(filters, _build_scenario(active), TRIALS)
        for active in (2, 10)
    }
    levels = [compare_with_best(measure_steady_states(s), PROPOSED) for s in studies.values()]
    improvements_db = [baseline - proposed for proposed, baseline in levels]
    claim = Claim(
        "It has a lower steady-state MSD than the variable-step filters that it builds on (ours).",
        f"Below the better of them by {format_values(improvements_db)} dB with 2 and 10 active "
        "taps.",
        min(improvements_db) > 0,
    )
    setup = "White input. All three filters have the same step rule, so only the penalty differs."
    table = tabulate_studies(studies, LEVEL_DB)
    return ExperimentResult("Variable-step filters", setup, table, [claim])


def switch_system(runner: ExperimentRunner) -> ExperimentResult:
    system = Switching([_build_system(2), _build_system(2)], at=[SAMPLES])
    scenario = Scenario(system, noise=NOISE, samples=2 * SAMPLES)
    study = runner.run_study(FILTERS, scenario, TRIALS)
    initial, after_change = (
        compare_with_best(measure_convergence_times(study, LEVEL_DB, span), PROPOSED)
        for span in scenario.segments
    )
    claim = Claim(
        "It keeps its lead in speed after an abrupt change of system (future work in the paper).",
        f"{format_counts(after_change[0])} samples to {LEVEL_DB} dB against "
        f"{format_counts(after_change[1])} for the better baseline; from the start, "
        f"{format_counts(initial[0])} against {format_counts(initial[1])}.",
        after_change[0] / after_change[1] < initial[0] / initial[1] / SIGNIFICANT_TIME_RATIO,
    )
    table = tabulate_segments(study, ["From the start", "After the change"], LEVEL_DB)
    setup = (
        f"White input, 2 active taps, and a new system at sample {SAMPLES}. "
        "It shows how much of the speed comes from starting with a large step."
    )
    figure = plot_studies({"Two systems": study})
    return ExperimentResult("A change of system", setup, table, [claim], figure)


def track_drifting_system(runner: ExperimentRunner) -> ExperimentResult:
    studies = {}
    for variance in DRIFT_VARIANCES:
        system = Drifting(_build_system(2), variance=variance)
        scenario = Scenario(system, noise=NOISE, samples=SAMPLES)
        studies[f"Drift variance {variance:g}"] = runner.run_study(FILTERS, scenario, TRIALS)
    levels = [compare_with_best(measure_steady_states(s), PROPOSED) for s in studies.values()]
    improvements_db = [baseline - proposed for proposed, baseline in levels]
    claim = Claim(
        "It has the lowest MSD on systems that drift (future work in the paper).",
        f"Below the better baseline by {format_values(improvements_db)} dB at drift variances of "
        f"{', '.join(map('{:g}'.format, DRIFT_VARIANCES))}.",
        min(improvements_db) > 0,
    )
    setup = "White input; each of 2 active taps takes a Gaussian step at every sample."
    table = tabulate_studies(studies, LEVEL_DB)
    return ExperimentResult("A drifting system", setup, table, [claim])


def compare_transform_domain(runner: ExperimentRunner) -> ExperimentResult:
    filters = {
        PROPOSED: FILTERS[PROPOSED],
        TRANSFORMED: transform_domain(FILTERS[PROPOSED]),
        SUBBAND: subband(FILTERS[PROPOSED], bands=4, floor=0.03),
    }
    cosines = np.sqrt(2 / TAPS) * np.cos(np.pi / TAPS * np.outer([3, 11], np.arange(TAPS) + 0.5))
    systems: dict[str, Sparse | Array] = {
        TAP_SPARSE: _build_system(2),
        DCT_SPARSE: cosines.sum(axis=0),
    }
    signal, studies = Gaussian(correlation=0.9), {}
    for name, system in systems.items():
        scenario = Scenario(system, input=signal, noise=NOISE, samples=SAMPLES)
        studies[name] = runner.run_study(filters, scenario, TRANSFORM_TRIALS)

    def build_claim(label: str, system: str) -> Claim:
        times = measure_convergence_times(studies[system], TRANSFORM_LEVEL_DB)
        levels = measure_steady_states(studies[system])
        return Claim(
            f"A {label.lower().replace(' ', '-')} form is better on coloured input, for a system "
            f"{system} (ours).",
            f"Samples to {TRANSFORM_LEVEL_DB} dB: {format_counts(times[label])} against "
            f"{format_counts(times[PROPOSED])}; a final MSD of {levels[label]:.1f} dB against "
            f"{levels[PROPOSED]:.1f}.",
            times[label] < SIGNIFICANT_TIME_RATIO * times[PROPOSED]
            and levels[label] < levels[PROPOSED],
        )

    cases = (TRANSFORMED, TAP_SPARSE), (TRANSFORMED, DCT_SPARSE), (SUBBAND, TAP_SPARSE)
    claims = [build_claim(*case) for case in cases]
    studies = {f"System {name}": study for name, study in studies.items()}
    setup = (
        f"AR(0.9) input, {TRANSFORM_TRIALS} trials, 2 active coefficients and equal settings. In "
        "the transform domain the attractor acts on the DCT coefficients, and in the subband "
        "form on the taps."
    )
    table = tabulate_studies(studies, TRANSFORM_LEVEL_DB)
    return ExperimentResult("Transform domain", setup, table, claims, plot_studies(studies))


PAPER = Paper(
    title="A Modified Sparse Leaky-LMS Algorithm for System Identification",
    source="Turan, Suliyev and Amirgaliyev (2016)",
    availability="The text was available, but not its plots, nor the paper with its step rule.",
    our_choices=(
        "The step rule is our reconstruction, so the speed found here does not confirm the "
        "paper's own. The steady-state MSD comes from the attractor, and does not depend on that "
        "rule.",
        "Active taps lie at random indices, and the new filter's leak is 0.001, like the others'.",
        "The SNR of 10 dB is read as input over noise power: a noise variance of 0.1.",
    ),
    errata=(
        "The printed leaky update omits the regressor, and its gradient has the wrong sign.",
        "Its cost would give twice the leak that it uses; we use the leak as given.",
        "The log-sum penalty lacks its logarithm, and the l0 exponent must be taken tap by tap.",
        "The derivation scales the attraction with the step, but the experiments list one "
        "constant. We keep it constant.",
    ),
    experiments=(
        compare_with_baselines,
        compare_variable_step_filters,
        switch_system,
        track_drifting_system,
        compare_transform_domain,
    ),
)
