"""The paper's filters, and its experiments on sparse systems of 16 taps."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from tapwise import theory
from tapwise.algorithms import Gradient
from tapwise.algorithms.recipes import (
    cim_pnmcc,
    mcc,
    nlms,
    nmcc,
    pnlms,
    pnmcc,
    rza_mcc,
    za_mcc,
)
from tapwise.ops import Value, exp
from tapwise.papers.experiments import (
    SIGNIFICANT_TIME_RATIO,
    Claim,
    ExperimentResult,
    ExperimentRunner,
    compare_with_best,
    format_counts,
    format_values,
    measure_convergence_times,
    measure_model_error,
    measure_steady_states,
    plot_studies,
    tabulate_studies,
)
from tapwise.parts.steps import Normalized
from tapwise.plot.style import create_figure
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Gaussian, Impulsive, Signal
from tapwise.scenarios.systems import Sparse, TapDistribution
from tapwise.studies import Study

TAPS, SAMPLES, TRIALS = 16, 3000, 200
KERNEL_WIDTH, PRINTED_KERNEL_WIDTH, ATTRACTION_WIDTH, EPS = 1.0, 1000.0, 0.02, 0.01
IMPULSIVE_NOISE = Impulsive(variance=0.01, impulse_variance=20.0, probability=0.05)
CIM = "CIM-PNMCC"
ACTIVE_COUNTS = (1, 2, 4, 8)
CLAIMED_MSD_DB = -40.0
TOLERANCE_DB, TRANSIENT_TOLERANCE_DB = 2.0, 3.0
LEVEL_DB = -20
SIGNIFICANT_DIFFERENCE_DB = 1.0
ATTRACTIONS = (9e-4, 2e-4, 5e-5, 2e-5, 5e-6, 5e-7)
ATTRACTION_WIDTHS = (0.003, 0.005, 0.01, ATTRACTION_WIDTH, 0.05, 0.1)


class FilterSettings(NamedTuple):
    """Each filter's step and, if it has one, its attraction."""

    mcc: float
    nmcc: float
    za_mcc: tuple[float, float]
    rza_mcc: tuple[float, float]
    pnlms: float
    pnmcc: float
    cim_pnmcc: tuple[float, float]


EQUAL_MSD_SETTINGS = FilterSettings(
    0.0052, 0.085, (0.01, 3e-5), (0.015, 7e-5), 0.072, 0.088, (0.4, 2e-5)
)
EQUAL_SPEED_SETTINGS = FilterSettings(
    0.03, 0.4, (0.03, 8e-5), (0.03, 2e-4), 0.27, 0.24, (0.3, 5e-5)
)
ECHO_SETTINGS = FilterSettings(0.0055, 1.3, (0.0055, 4e-6), (0.0055, 1e-5), 1.0, 0.9, (0.8, 6e-8))


def build_cim_pnmcc(
    step: float = 0.3,
    attraction: float = 5e-5,
    *,
    width: float = KERNEL_WIDTH,
    attraction_width: float = ATTRACTION_WIDTH,
    taps: int = TAPS,
) -> Gradient:
    return cim_pnmcc(
        step=step,
        width=width,
        attraction=attraction,
        attraction_width=attraction_width,
        eps=1 / taps,
    )


def build_filters(
    settings: FilterSettings, *, width: float = KERNEL_WIDTH, taps: int = TAPS
) -> dict[str, Gradient]:
    """The seven filters that the paper compares, by label."""
    return {
        "MCC": mcc(step=settings.mcc, width=width),
        "NMCC": nmcc(step=settings.nmcc, width=width, eps=EPS),
        "ZA-MCC": za_mcc(step=settings.za_mcc[0], attraction=settings.za_mcc[1], width=width),
        "RZA-MCC": rza_mcc(step=settings.rza_mcc[0], attraction=settings.rza_mcc[1], width=width),
        "PNLMS": pnlms(step=settings.pnlms, eps=EPS),
        "PNMCC": pnmcc(step=settings.pnmcc, width=width, eps=EPS),
        CIM: build_cim_pnmcc(*settings.cim_pnmcc, width=width, taps=taps),
    }


def build_sparse_scenario(
    active: int = 1, values: TapDistribution = "signs", noise: Signal = IMPULSIVE_NOISE
) -> Scenario:
    return Scenario(Sparse(taps=TAPS, active=active, values=values), noise=noise, samples=SAMPLES)


def vary_sparsity(runner: ExperimentRunner) -> ExperimentResult:
    filters = build_filters(EQUAL_SPEED_SETTINGS)
    equal = {
        f"{active} active": runner.run_study(filters, build_sparse_scenario(active), TRIALS)
        for active in ACTIVE_COUNTS
    }
    unequal = runner.run_study(filters, build_sparse_scenario(8, "gaussian"), TRIALS)
    as_deviations = replace(IMPULSIVE_NOISE, variance=0.01**2, impulse_variance=20.0**2)
    low_noise = runner.run_study(filters, build_sparse_scenario(8, noise=as_deviations), TRIALS)

    comparisons = [compare_with_best(measure_steady_states(study), CIM) for study in equal.values()]
    ours = [level for level, _ in comparisons]
    unequal_level, baseline = compare_with_best(measure_steady_states(unequal), CIM)
    claims = [
        Claim(
            "CIM-PNMCC has the lowest steady-state MSD at every sparsity, rising with the active "
            "taps.",
            f"{format_values(ours)} dB with {format_counts(*ACTIVE_COUNTS)} taps of equal size; "
            f"the next best have {format_values(other for _, other in comparisons)}.",
            all(level < other for level, other in [*comparisons, *pairwise(ours)]),
        ),
        Claim(
            "It still has the lowest steady-state MSD when 8 active taps differ in size (ours).",
            f"{unequal_level:.1f} dB, against {baseline:.1f} for the best of the others.",
            unequal_level < baseline,
        ),
        Claim(
            "CIM-PNMCC reaches an MSD of 1e-4 (-40 dB) with 8 active taps.",
            f"{ours[-1]:.1f} dB; or {measure_steady_states(low_noise)[CIM]:.1f} dB, if the "
            "noise's figures are standard deviations.",
            ours[-1] <= CLAIMED_MSD_DB,
        ),
        *_build_model_claims(list(equal.values())),
    ]
    others = {"8 active, Gaussian sizes": unequal, "8 active, noise as deviations": low_noise}
    setup = f"The paper's steps for equal initial speed; {TAPS} taps, impulsive noise."
    return ExperimentResult(
        "Sparsity", setup, tabulate_studies(equal | others, -20), claims, plot_studies(equal)
    )


def _build_model_claims(studies: list[Study]) -> list[Claim]:
    errors = [
        measure_model_error(theory.learning_curve(curve.algorithm, study.scenario).msd, curve.msd)
        for study in studies
        for curve in (study["PNMCC"], study[CIM])
    ]
    steady_state_error = max(abs(error.steady_state_db) for error in errors)
    max_error = max(error.max_db for error in errors)
    return [
        Claim(
            "A mean-square analysis describes the steady-state MSDs of PNMCC and CIM-PNMCC.",
            f"Our per-tap model is within {steady_state_error:.2f} dB of all {len(errors)}.",
            steady_state_error < TOLERANCE_DB,
        ),
        Claim(
            "A model also describes their transients (ours).",
            f"Our diffusion model is within {max_error:.1f} dB along all {len(errors)} curves.",
            max_error < TRANSIENT_TOLERANCE_DB,
        ),
    ]


def compare_convergence_times(runner: ExperimentRunner) -> ExperimentResult:
    ours = runner.run_study(build_filters(EQUAL_MSD_SETTINGS), build_sparse_scenario(), TRIALS)
    printed = runner.run_study(
        build_filters(EQUAL_MSD_SETTINGS, width=PRINTED_KERNEL_WIDTH),
        build_sparse_scenario(),
        TRIALS,
    )
    times, levels = measure_convergence_times(ours, -25), measure_steady_states(printed)
    our_levels = measure_steady_states(ours)
    claims = [
        Claim(
            "At equal steady-state MSDs CIM-PNMCC settles sooner than RZA-MCC (200 samples "
            "against over 400).",
            f"{format_counts(times[CIM])} samples to -25 dB against "
            f"{format_counts(times['RZA-MCC'])}, at steady-state MSDs of {our_levels[CIM]:.1f} "
            f"and {our_levels['RZA-MCC']:.1f} dB.",
            times[CIM] < SIGNIFICANT_TIME_RATIO * times["RZA-MCC"],
        ),
        Claim(
            "The comparisons come out as described with the printed kernel width of 1000.",
            f"CIM-PNMCC's steady-state MSD is then {levels[CIM]:.1f} dB, rank "
            f"{sorted(levels, key=levels.__getitem__).index(CIM) + 1} of {len(levels)}; "
            f"the best is {min(levels.values()):.1f}.",
            levels[CIM] < min(levels.values()) + TOLERANCE_DB,
        ),
    ]
    studies = {"Kernel width 1 (ours)": ours, "Kernel width 1000 (printed)": printed}
    setup = "The paper's steps for equal steady-state MSDs; one active tap."
    return ExperimentResult(
        "Convergence", setup, tabulate_studies(studies, -25), claims, plot_studies(studies)
    )


@dataclass(frozen=True, kw_only=True)
class WholeVectorAttractor:
    """The attractor as printed, with the norm of all the weights in its exponent."""

    attraction: float
    width: float

    def pull(self, weight: Value, taps: Value, norm2: Value) -> Value:
        shrinkage = self.attraction / (taps * self.width**3 * math.sqrt(2 * math.pi))
        return shrinkage * weight * exp(norm2 * norm2 * (-0.5 / self.width**2))


@dataclass(frozen=True, kw_only=True)
class UncheckedNormalizedStep(Normalized):
    """A normalised step that may be 2 or more, to show what happens then."""

    def __post_init__(self) -> None:
        """Skip the range check of `Normalized`."""


def vary_kernel_width(runner: ExperimentRunner) -> ExperimentResult:
    widths = (PRINTED_KERNEL_WIDTH, 5.0, 2.0, KERNEL_WIDTH, 0.5, 0.25)
    studies = {
        f"Width {width:g}": runner.run_study(
            build_filters(EQUAL_SPEED_SETTINGS, width=width), build_sparse_scenario(), TRIALS
        )
        for width in widths
    }
    printed, ours = (
        measure_steady_states(studies[f"Width {width:g}"])
        for width in (PRINTED_KERNEL_WIDTH, KERNEL_WIDTH)
    )
    improvements_db = [levels["PNLMS"] - levels["PNMCC"] for levels in (printed, ours)]
    claim = Claim(
        "PNMCC is slightly better than PNLMS.",
        f"By {improvements_db[0]:.1f} dB at the printed width, where only their steps differ; "
        f"by {improvements_db[1]:.1f} dB at ours.",
        min(improvements_db) > 0,
    )
    setup = (
        "The steps for equal speed, and one active tap. Too wide a kernel does not reject "
        "impulses, and too narrow a kernel slows the initial convergence."
    )
    return ExperimentResult("The kernel width", setup, tabulate_studies(studies, LEVEL_DB), [claim])


def compare_attractor_forms(runner: ExperimentRunner) -> ExperimentResult:
    whole_vector = WholeVectorAttractor(attraction=5e-5, width=ATTRACTION_WIDTH)
    variants = {
        "No attractor": replace(build_cim_pnmcc(), penalties=()),
        "Whole vector (printed)": replace(build_cim_pnmcc(), penalties=(whole_vector,)),
        "Tap by tap (ours)": build_cim_pnmcc(),
    }
    study = runner.run_study(variants, build_sparse_scenario(), TRIALS)
    without, printed, ours = measure_steady_states(study).values()
    claim = Claim(
        "The attractor, as printed, lowers the steady-state MSD.",
        f"{printed:.1f} dB with it and {without:.1f} without; taken tap by tap, {ours:.1f}.",
        printed < without - SIGNIFICANT_DIFFERENCE_DB,
    )
    studies = {"One active tap": study}
    setup = "CIM-PNMCC with a step of 0.3 and an attraction of 5e-5."
    return ExperimentResult(
        "The attractor", setup, tabulate_studies(studies, LEVEL_DB), [claim], plot_studies(studies)
    )


def exceed_step_bound(runner: ExperimentRunner) -> ExperimentResult:
    scenario = build_sparse_scenario(noise=Gaussian(variance=0.01))
    filters = {"NLMS": nlms(eps=EPS), "PNLMS": pnlms(eps=EPS)}
    studies = {}
    for size in (1.0, 1.9, 2.1, 2.5, 3.0):
        step = UncheckedNormalizedStep(size=size, eps=EPS)
        variants = {label: replace(entry, step=step) for label, entry in filters.items()}
        studies[size] = runner.run_study(variants, scenario, 50)
    bound = 2 * TAPS**2 / (TAPS + 2)
    unstable_steps = [
        size for size, study in studies.items() if measure_steady_states(study)["PNLMS"] > 0
    ]
    claim = Claim(
        f"The proportionate update is stable below the paper's bound, here a step of {bound:.0f}.",
        "The MSD ends above its initial value at steps of "
        f"{format_values(unstable_steps) or 'none of these'}. The safe bound is "
        f"{theory.max_step(build_cim_pnmcc(), scenario):g}.",
        not unstable_steps,
    )
    table = tabulate_studies({f"Step {size:g}": study for size, study in studies.items()}, -5)
    setup = "Gaussian noise and 50 trials. At the printed kernel width PNMCC is PNLMS."
    return ExperimentResult("The step bound", setup, table, [claim])


def vary_step(runner: ExperimentRunner) -> ExperimentResult:
    sizes = (0.2, 0.3, 0.5, 0.7, 1.0)
    families = {
        "PNMCC": {
            f"Step {size:g}": pnmcc(step=size, width=KERNEL_WIDTH, eps=EPS) for size in sizes
        },
        CIM: {f"Step {size:g}": build_cim_pnmcc(size) for size in sizes},
    }
    studies = {
        name: runner.run_study(filters, build_sparse_scenario(), TRIALS)
        for name, filters in families.items()
    }
    levels = [list(measure_steady_states(study).values()) for study in studies.values()]
    times = [list(measure_convergence_times(study, -15).values()) for study in studies.values()]
    is_msd_increasing = all(low < high for entry in levels for low, high in pairwise(entry))
    is_time_decreasing = all(
        slower > faster for entry in times for slower, faster in pairwise(entry[:3])
    )
    claim = Claim(
        "A larger step is faster, with a higher steady-state MSD.",
        f"At steps of {format_values(sizes)}, PNMCC takes {format_counts(*times[0])} samples to "
        f"-15 dB, with steady-state MSDs of {format_values(levels[0])} dB.",
        is_msd_increasing and is_time_decreasing,
    )
    figure = plot_studies(studies)
    for ax in figure.axes:
        ax.set_xlim(0, 600)
    setup = "One active tap. The gain in speed is judged up to a step of 0.5."
    return ExperimentResult("The step", setup, tabulate_studies(studies, -15), [claim], figure)


def vary_attraction(runner: ExperimentRunner) -> ExperimentResult:
    studies = {
        width: runner.run_study(
            {
                f"{entry:g}": build_cim_pnmcc(attraction=entry, attraction_width=width)
                for entry in ATTRACTIONS
            },
            build_sparse_scenario(),
            TRIALS,
        )
        for width in ATTRACTION_WIDTHS
    }
    figure, (ax,) = create_figure()
    best = {}
    for width, marker in {0.01: "o", ATTRACTION_WIDTH: "s"}.items():
        levels = list(measure_steady_states(studies[width]).values())
        best[width] = ATTRACTIONS[levels.index(min(levels))]
        ax.semilogx(ATTRACTIONS, levels, marker=marker, label=f"Attraction width {width:g}")
    ax.set(xlabel="Attraction", ylabel="Steady-state MSD (dB)")
    ax.legend(frameon=False)
    claim = Claim(
        "The best attraction lies inside the range tried (the paper finds 5e-5).",
        " ".join(f"It is {value:g} at a width of {width:g}." for width, value in best.items()),
        all(value in ATTRACTIONS[1:-1] for value in best.values()),
    )
    table = tabulate_studies({f"Width {width:g}": study for width, study in studies.items()}, -20)
    setup = "One active tap; a row for each attraction width, and a column for each attraction."
    return ExperimentResult("The attraction", setup, table, [claim], figure)
