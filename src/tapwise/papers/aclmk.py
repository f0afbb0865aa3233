"""The performance analysis of the augmented complex least mean kurtosis algorithm (2023)."""

import numpy as np

from tapwise import theory
from tapwise.algorithms import Algorithm
from tapwise.algorithms.recipes import aclmk, aclms, lmf, lmk, lms
from tapwise.ops import Array
from tapwise.papers.experiments import (
    MODEL_ERROR_BLOCK_LENGTH,
    SIGNIFICANT_TIME_RATIO,
    Claim,
    ExperimentResult,
    ExperimentRunner,
    Paper,
    format_values,
    measure_convergence_times,
    measure_model_error,
    measure_steady_states,
    plot_studies,
    tabulate_studies,
)
from tapwise.scenarios import Scenario
from tapwise.scenarios.signals import Binary, Gaussian, Signal, Uniform
from tapwise.scenarios.systems import WidelyLinear

LEVEL_DB, EQUIVALENCE_MARGIN_DB = -25, 1.0
MODEL_TRIALS, ACLMS_CASE = 400, "ACLMS, AR(0.5) input"
STEADY_STATE_TOLERANCE_DB, TRANSIENT_TOLERANCE_DB = 0.3, 0.6


def _normalize(taps: Array) -> Array:
    return taps / np.linalg.norm(taps)


_LAGS = np.arange(5)
PLANT = WidelyLinear(
    _normalize(np.exp(-1j * _LAGS) / (1 + _LAGS)), _normalize(np.exp(2j * _LAGS) / (5 - _LAGS))
)
REAL_PLANT = _normalize(np.cos(np.arange(8) + 1))
LONG_MEMORY_ACLMK, SHORT_MEMORY_ACLMK = aclmk(step=3e-4), aclmk(step=1e-3, forgetting=0.3)


def _build_noise(noncircularity: float) -> Gaussian:
    return Gaussian(variance=0.1, noncircularity=noncircularity)


def _build_scenario(
    noise: Signal, samples: int = 16000, *, correlation: float = 0.0, noncircularity: float = 0.6
) -> Scenario:
    signal = Gaussian(correlation=correlation, noncircularity=noncircularity)
    return Scenario(PLANT, input=signal, noise=noise, samples=samples)


MODEL_CASES: dict[str, tuple[Algorithm, Scenario]] = {
    "Circular noise": (LONG_MEMORY_ACLMK, _build_scenario(_build_noise(0))),
    "Noncircular noise": (LONG_MEMORY_ACLMK, _build_scenario(_build_noise(0.9))),
    "Noncircular noise, AR(0.5) input": (
        LONG_MEMORY_ACLMK,
        _build_scenario(_build_noise(0.9), correlation=0.5),
    ),
    "Noncircular noise, forgetting 0.3": (
        SHORT_MEMORY_ACLMK,
        _build_scenario(_build_noise(0.9), 20000),
    ),
    "Binary noise": (LONG_MEMORY_ACLMK, _build_scenario(Binary(variance=0.1, noncircularity=0))),
    "Circular noise and input": (
        LONG_MEMORY_ACLMK,
        _build_scenario(_build_noise(0), noncircularity=0),
    ),
    ACLMS_CASE: (
        aclms(step=0.005),
        _build_scenario(_build_noise(0.8), 6000, correlation=0.5),
    ),
}


def compare_model_with_simulation(runner: ExperimentRunner) -> ExperimentResult:
    table = [["Case", "MSD, dB", "Our model", "EMSE of our model", "Reconstruction", "Diverged"]]
    studies, models, msd_errors, error_pairs = {}, {}, [], []
    for name, (algorithm, scenario) in MODEL_CASES.items():
        studies[name] = runner.run_study({"ACLMK": algorithm}, scenario, MODEL_TRIALS)
        models[name] = {"ACLMK": theory.learning_curve(algorithm, scenario)}
        model, curve = models[name]["ACLMK"], studies[name]["ACLMK"].exclude_diverged()
        errors = [measure_model_error(model.msd, curve.msd)]
        errors.append(measure_model_error(model.emse, curve.emse))
        if name != ACLMS_CASE:
            earlier = theory.reconstruct_earlier_aclmk_curve(algorithm, scenario)
            errors.append(measure_model_error(earlier.msd, curve.msd))
            error_pairs.append((errors[0].max_db, errors[2].max_db))
        cells = [*(format_values(error, 2) for error in errors), "-"][:3]
        diverged = str(studies[name]["ACLMK"].diverged)
        table.append([name, f"{curve.steady_state_db():.2f}", *cells, diverged])
        msd_errors.append(errors[0])
    steady_state_error, max_error = np.abs(msd_errors).max(axis=0)
    our_errors, earlier_errors = zip(*error_pairs, strict=True)
    claims = [
        Claim(
            "A moment model predicts ACLMK's transient and its steady-state MSD.",
            f"In {len(msd_errors)} cases ours is within {steady_state_error:.2f} dB in steady "
            f"state, and {max_error:.2f} dB along the curve.",
            bool(
                steady_state_error < STEADY_STATE_TOLERANCE_DB
                and max_error < TRANSIENT_TOLERANCE_DB
            ),
        ),
        Claim(
            "That model is more accurate than an earlier analysis (our reconstruction of it).",
            f"The maximum errors along the curve are {format_values(our_errors, 2)} dB, against "
            f"{format_values(earlier_errors, 2)} for the reconstruction.",
            all(ours < earlier for ours, earlier in error_pairs),
        ),
    ]
    setup = (
        f"{MODEL_TRIALS} trials, where the paper has 100, to reduce the sampling error. Each cell "
        "is a model minus the simulation, in dB: in steady state, then at most along the curve, "
        f"between means over {MODEL_ERROR_BLOCK_LENGTH} samples."
    )
    figure = plot_studies(dict(list(studies.items())[:4]), models)
    return ExperimentResult("Model against simulation", setup, table, claims, figure)


def compare_closed_form_with_simulation(runner: ExperimentRunner) -> ExperimentResult:
    table = [["Input correlation, noncircularity", "MSD, dB", "Error", "EMSE, dB", "Error"]]
    errors_db = []
    for correlation, noncircularity in ((0.0, 0.0), (0.0, 0.5), (0.3, 0.0), (0.3, 0.5)):
        scenario = _build_scenario(
            _build_noise(0.9), 40000, correlation=correlation, noncircularity=noncircularity
        )
        model = theory.predict_aclmk_steady_state(LONG_MEMORY_ACLMK, scenario)
        curve = runner.run_study({"": LONG_MEMORY_ACLMK}, scenario, 200)[""].exclude_diverged()
        msd_db, emse_db = curve.steady_state_db(), curve.steady_state_db(measure="emse")
        errors_db += [model.msd_db - msd_db, model.emse_db - emse_db]
        values = msd_db, errors_db[-2], emse_db, errors_db[-1]
        table.append([f"{correlation:g}, {noncircularity:g}", *map("{:.2f}".format, values)])
    max_error_db = max(map(abs, errors_db))
    claim = Claim(
        "The approximate uncorrelating transform gives the steady state in closed form.",
        f"Our closed form is within {max_error_db:.2f} dB of the MSD and EMSE, for white, "
        "coloured, circular and noncircular input.",
        max_error_db < STEADY_STATE_TOLERANCE_DB,
    )
    setup = "Simulated steady states over 200 trials, and the closed form minus each."
    return ExperimentResult("The closed form", setup, table, [claim])


def vary_noise_noncircularity(runner: ExperimentRunner) -> ExperimentResult:
    table = [["MSD, dB: model, closed form", "Circular noise", "Noncircularity 0.9"]]
    increases_db = []
    for name, algorithm in {
        "Forgetting 0.9": LONG_MEMORY_ACLMK,
        "Forgetting 0.3": SHORT_MEMORY_ACLMK,
    }.items():
        circular, noncircular = (
            [
                theory.steady_state(algorithm, _build_scenario(noise), small_step=small_step).msd_db
                for small_step in (False, True)
            ]
            for noise in (_build_noise(0), _build_noise(0.9))
        )
        table.append([name, format_values(circular, 2), format_values(noncircular, 2)])
        increases_db.append(noncircular[0] - circular[0])
    claim = Claim(
        "The noise's noncircularity matters.",
        f"It raises the model's steady-state MSD by {format_values(increases_db)} dB, at "
        "forgetting 0.9 and 0.3.",
        min(increases_db) > STEADY_STATE_TOLERANCE_DB,
    )
    return ExperimentResult(
        "Noncircular noise", "The steady-state MSD of ACLMK under white input.", table, [claim]
    )


def compare_augmented_with_strictly_linear(runner: ExperimentRunner) -> ExperimentResult:
    filters = {"CLMS": lms(step=1e-3), "CLMK": lmk(step=3e-4)}
    augmented: dict[str, Algorithm] = {"ACLMS": aclms(step=1e-3), "ACLMK": LONG_MEMORY_ACLMK}
    study = runner.run_study({**filters, **augmented}, _build_scenario(_build_noise(0), 12000), 200)
    errors = {label: curve.steady_state_db(measure="mse") for label, curve in study.items()}
    levels, times = measure_steady_states(study), measure_convergence_times(study, LEVEL_DB)
    claims = [
        Claim(
            "A widely linear system needs an augmented filter.",
            f"The MSE is {format_values(errors.values())} dB for {', '.join(errors)}.",
            max(map(errors.__getitem__, augmented)) + EQUIVALENCE_MARGIN_DB
            < min(errors["CLMS"], errors["CLMK"]),
        ),
        Claim(
            "ACLMK beats ACLMS.",
            f"A steady-state MSD of {levels['ACLMK']:.1f} dB against {levels['ACLMS']:.1f}, and "
            f"{times['ACLMK']:.0f} samples to {LEVEL_DB} dB against {times['ACLMS']:.0f}.",
            levels["ACLMK"] < levels["ACLMS"]
            and times["ACLMK"] < SIGNIFICANT_TIME_RATIO * times["ACLMS"],
        ),
    ]
    table = [
        *tabulate_studies({"MSD": study}, LEVEL_DB),
        ["MSE", *map("{:.1f}".format, errors.values())],
    ]
    setup = "Steps of 1e-3 for least squares and 3e-4 for kurtosis; circular noise; 200 trials."
    figure = plot_studies({"A widely linear system": study})
    return ExperimentResult("Augmented or strictly linear", setup, table, claims, figure)


def compare_noise_distributions(runner: ExperimentRunner) -> ExperimentResult:
    filters = {"LMS": lms(step=1e-3), "LMF": lmf(step=2e-3), "LMK": lmk(step=3e-4)}
    studies = {}
    for distribution in (Gaussian, Uniform, Binary):
        scenario = Scenario(REAL_PLANT, noise=distribution(variance=0.1), samples=16000)
        studies[f"{distribution.__name__} noise"] = runner.run_study(filters, scenario, 200)
    levels = [measure_steady_states(study) for study in studies.values()]
    times = measure_convergence_times(studies["Gaussian noise"], LEVEL_DB)
    improvements_db = [level["LMS"] - level["LMF"] for level in levels]
    claims = [
        Claim(
            "LMK can beat LMS even in Gaussian noise.",
            f"In speed: {times['LMK']:.0f} samples to {LEVEL_DB} dB against {times['LMS']:.0f}, "
            f"at steady-state MSDs of {levels[0]['LMK']:.1f} and {levels[0]['LMS']:.1f} dB.",
            times["LMK"] < SIGNIFICANT_TIME_RATIO * times["LMS"]
            and levels[0]["LMK"] < levels[0]["LMS"] + EQUIVALENCE_MARGIN_DB,
        ),
        Claim(
            "LMF beats LMS only in noise with tails lighter than Gaussian.",
            f"Its steady-state MSD is lower by {format_values(improvements_db)} dB in Gaussian, "
            "uniform and binary noise.",
            improvements_db[0] < EQUIVALENCE_MARGIN_DB < min(improvements_db[1:])
            and times["LMF"] > SIGNIFICANT_TIME_RATIO * times["LMS"],
        ),
    ]
    setup = "Real filters of 8 taps, with steps of 1e-3, 2e-3 and 3e-4; 200 trials."
    figure = plot_studies({name: studies[name] for name in ("Gaussian noise", "Binary noise")})
    return ExperimentResult(
        "Three noise distributions", setup, tabulate_studies(studies, LEVEL_DB), claims, figure
    )


PAPER = Paper(
    title="Performance analysis of the augmented complex-valued least mean kurtosis algorithm",
    source="Signal Processing 203 (2023) 108792",
    availability="Only excerpts were available, so the model tested is ours, not the paper's own.",
    our_choices=(
        "The paper gives 5 taps, responses of unit norm, a start from zero and noncircular input.",
        "The responses themselves, an input noncircularity of 0.6, a noise variance of 0.1, the "
        "steps, and a forgetting factor of 0.9 are ours; so are the experiments on real filters.",
        "The earlier analysis is a reconstruction from the paper's description of it: ACLMS whose "
        "step is the mean of step (3 theta + 2|e|²), taken as independent of the error.",
    ),
    errata=(
        "The excerpts had lost their signs and the defining equation. The update is rebuilt from "
        "the identities that survive, which agree with it.",
        "The factor 3 belongs to the kurtosis of a real signal, where a circular complex one has "
        "2. We keep the 3.",
    ),
    experiments=(
        compare_model_with_simulation,
        compare_closed_form_with_simulation,
        vary_noise_noncircularity,
        compare_augmented_with_strictly_linear,
        compare_noise_distributions,
    ),
)
