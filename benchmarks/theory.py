"""The models against simulation: accuracy, time, and the verdicts on the papers."""

import time
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

import tapwise as tw
from benchmarks.harness import Table, fastest
from tapwise import papers
from tapwise.papers.aclmk import MODEL_CASES, PLANT, REAL_PLANT
from tapwise.papers.cim_pnmcc.sparse_systems import (
    EQUAL_SPEED_SETTINGS,
    build_filters,
    build_sparse_scenario,
)
from tapwise.papers.experiments import ExperimentRunner, measure_model_error
from tapwise.scenarios.signals import Autoregressive, Binary, Gaussian, Impulsive, Uniform
from tapwise.scenarios.systems import Dense, Drifting

Cases = Mapping[str, tuple[tw.Algorithm, tw.Scenario]]

TRIALS = 400
LOW_NOISE, HIGH_NOISE, IMPULSIVE_NOISE = (
    Gaussian(variance=0.01),
    Gaussian(variance=0.1),
    Impulsive(),
)


def build_real_scenario(
    noise: tw.signals.Signal, samples: int, correlation: float = 0.0
) -> tw.Scenario:
    signal = Gaussian(correlation=correlation)
    return tw.Scenario(REAL_PLANT, input=signal, noise=noise, samples=samples)


def build_complex_scenario(correlation: float) -> tw.Scenario:
    signal = Gaussian(correlation=correlation, noncircularity=0.6)
    noise = Gaussian(variance=0.1, noncircularity=0.5)
    return tw.Scenario(PLANT.h, input=signal, noise=noise, samples=6000)


REAL_CASES: Cases = {
    "LMS": (tw.lms(step=0.01), build_real_scenario(LOW_NOISE, 2000)),
    "LMS, AR(0.8)": (tw.lms(step=0.01), build_real_scenario(LOW_NOISE, 6000, 0.8)),
    "LMS, step 0.1": (tw.lms(step=0.1), build_real_scenario(LOW_NOISE, 500)),
    "LMF, uniform": (tw.lmf(step=0.002), build_real_scenario(Uniform(variance=0.1), 12000)),
    "LMF, AR(0.5)": (tw.lmf(step=0.002), build_real_scenario(HIGH_NOISE, 16000, 0.5)),
    "LMK": (tw.lmk(step=3e-4), build_real_scenario(HIGH_NOISE, 8000)),
    "LMK, binary": (
        tw.lmk(step=1e-3, forgetting=0.5),
        build_real_scenario(Binary(variance=0.1), 16000, 0.5),
    ),
    "MCC": (tw.mcc(step=0.01, width=1), build_real_scenario(IMPULSIVE_NOISE, 2000)),
    "MCC, AR(0.8)": (tw.mcc(step=0.01, width=1), build_real_scenario(IMPULSIVE_NOISE, 6000, 0.8)),
}
PER_TAP_CASES: Cases = {
    f"{label}, {active} active": (
        build_filters(EQUAL_SPEED_SETTINGS)[label],
        build_sparse_scenario(active),
    )
    for label in ("PNMCC", "CIM-PNMCC", "ZA-MCC")
    for active in (1, 2, 4, 8)
}

DEFAULT_CASES: Cases = {
    f"{recipe.__name__}, {active} active": (recipe(), build_sparse_scenario(active, noise=noise))
    for recipe, noise in [
        (tw.nlms, LOW_NOISE),
        (tw.pnlms, LOW_NOISE),
        (tw.ipnlms, LOW_NOISE),
        (tw.nmcc, IMPULSIVE_NOISE),
        (tw.pnmcc, IMPULSIVE_NOISE),
    ]
    for active in (1, 4)
}


def build_large_step_cases() -> Cases:
    cases = {}
    for correlation in (0.0, 0.8):
        families = {
            "NLMS": (partial(tw.nlms, eps=0.01), build_real_scenario(LOW_NOISE, 4000, correlation)),
            "NMCC": (
                partial(tw.nmcc, width=1, eps=0.01),
                build_real_scenario(IMPULSIVE_NOISE, 4000, correlation),
            ),
            "CLMS": (tw.lms, build_complex_scenario(correlation)),
            "CLMK": (tw.lmk, build_complex_scenario(correlation)),
        }
        for name, (recipe, scenario) in families.items():
            bound = tw.theory.max_step(recipe(step=1), scenario)
            for fraction in (0.1, 0.5 if bound == 2 else 0.9):
                label = f"{name}, AR({correlation:g}), {fraction:g} of max_step"
                cases[label] = recipe(step=fraction * bound), scenario
    return cases


def build_tracking_cases() -> Cases:
    cases = {}
    for correlation, variance in product((0.0, 0.8), (1e-7, 1e-5)):
        signal = Gaussian(correlation=correlation)
        scenario = tw.Scenario(Drifting(REAL_PLANT, variance=variance), input=signal, samples=8000)
        for name, recipe in {"LMS": tw.lms, "NLMS": tw.nlms}.items():
            step = tw.theory.find_best_step(recipe(step=1), scenario)
            cases[f"{name}, AR({correlation:g}), drift {variance:g}"] = recipe(step=step), scenario
    return cases


def build_rls_cases() -> Cases:
    cases = {}
    for correlation, variance in product((0.0, 0.8, 0.95), (0, 1e-5)):
        signal = Gaussian(correlation=correlation)
        scenario = tw.Scenario(Drifting(REAL_PLANT, variance=variance), input=signal, samples=2500)
        for name, algorithm in {
            "default": tw.rls(),
            "0.95": tw.rls(forgetting=0.95, eps=0.1),
        }.items():
            cases[f"{name}, AR({correlation:g}), drift {variance:g}"] = algorithm, scenario
    return cases


def measure_step_safety() -> Table:
    inputs = {f"AR({value:g})": Gaussian(correlation=value) for value in (0, 0.9, 0.999)}
    inputs["resonant"] = Autoregressive(coefficients=[1.4, -0.98])
    rows, multiples = [], (0.9, 2, 4, 10)
    filters = (tw.lms, 2), (tw.lms, 16), (tw.lms, 64), (tw.lmf, 8), (tw.lmk, 8)
    for (recipe, taps), (name, signal) in product(filters, inputs.items()):
        case = recipe(step=1), tw.Scenario(Dense(taps=taps), input=signal, samples=2000)
        step = tw.theory.max_step(*case)
        algorithms = {str(multiple): recipe(step=multiple * step) for multiple in multiples}
        counts = [
            curve.diverged for curve in tw.simulate(algorithms, case[1], trials=1000).values()
        ]
        fraction = step / tw.theory.compute_mean_square_bound(*case)
        rows.append([f"{recipe.__name__}, {taps} taps, {name}", f"{fraction:.3f}", *counts])
    columns = ["Case", "max_step / mean-square bound", *map("At {:g}".format, multiples)]
    return Table("Diverged trials of 1000, at multiples of max_step", columns, rows)


def measure_accuracy(title: str, cases: Cases) -> Table:
    rows = []
    for name, (algorithm, scenario) in cases.items():
        model = tw.theory.learning_curve(algorithm, scenario)
        curve = tw.simulate({name: algorithm}, scenario, trials=TRIALS)[name]
        curve = curve.exclude_diverged()
        errors = (
            measure_model_error(model.msd, curve.msd),
            measure_model_error(model.emse, curve.emse),
        )
        values = curve.steady_state_db(), *errors[0], *errors[1]
        rows.append([name, *(f"{value:.2f}" for value in values), curve.diverged])
    columns = [
        "Case",
        "MSD",
        "MSD error: steady",
        "curve",
        "EMSE error: steady",
        "curve",
        "Diverged",
    ]
    note = (
        f"Model minus simulation of {TRIALS} trials, in dB; along the curve, the maximum magnitude."
    )
    return Table(title, columns, rows, note)


def measure_speed() -> Table:
    rows = []
    for name, (algorithm, scenario) in {**REAL_CASES, **MODEL_CASES, **PER_TAP_CASES}.items():
        if name in ("LMS", "LMS, step 0.1", "MCC", "Noncircular noise", "CIM-PNMCC, 2 active"):
            model, simulation = fastest(
                partial(tw.theory.learning_curve, algorithm, scenario),
                partial(tw.simulate, {name: algorithm}, scenario, trials=100),
            )
            rows.append([name, f"{1e3 * model:.2f}", f"{1e3 * simulation:.2f}"])
    return Table("Time for a curve", ["Case", "Model, ms", "100 trials, ms"], rows)


def measure_reproductions() -> Table:
    rows = []
    for name in papers.PAPERS:
        start = time.perf_counter()
        (result,) = papers.reproduce_papers([name], ExperimentRunner())
        marks = "".join("+" if claim.holds else "-" for claim in result.claims)
        rows.append([name, marks, f"{time.perf_counter() - start:.1f}"])
    note = "+ holds, - does not. A first run includes compiling."
    return Table("The papers", ["Paper", "Claims", "Seconds"], rows, note)


def run() -> Iterator[Table]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # counted in the tables
        yield measure_accuracy("Real filters", REAL_CASES)
        yield measure_accuracy("ACLMK and ACLMS", MODEL_CASES)
        yield measure_accuracy("Normalised and strictly linear filters", build_large_step_cases())
        yield measure_accuracy("Gains and penalties", PER_TAP_CASES)
        yield measure_accuracy("Default recipes", DEFAULT_CASES)
        yield measure_accuracy("Tracking at the best step", build_tracking_cases())
        yield measure_accuracy("RLS", build_rls_cases())
        yield measure_step_safety()
    yield measure_speed()
    yield measure_reproductions()
