"""Recovery of each default recipe after ten million samples of ill-conditioned input."""

import inspect
import tracemalloc

import numpy as np
from scipy.signal import lfilter

import tapwise as tw
from benchmarks.harness import Table

SAMPLES, RECOVERY_SAMPLES, TAPS = 10_000_000, 30_000, 32
SYSTEM = np.pad([0.5, -0.3, 0.2, 0.1, -0.05, 0.03], (0, TAPS - 6))
NOISE_DEVIATION = 1e-3


def make_stress_inputs(rng):
    time, trials = np.arange(SAMPLES), SAMPLES // 100_000
    speech = tw.Scenario(
        tw.systems.Dense(taps=1), input=tw.signals.SpeechLike(), samples=SAMPLES // trials
    )
    return {
        "silence": np.zeros(SAMPLES),
        "tone": np.sin(0.3 * time),
        "DC": np.ones(SAMPLES),
        "clipped speech": np.clip(9 * np.hstack([speech.draw(n).x for n in range(trials)]), -1, 1),
        "120 dB jumps": rng.standard_normal(SAMPLES) * np.where(time // 250_000 % 2, 1e6, 1),
    }


def measure_recovery_db(algorithm, dtype, stress, nominal):
    """Return the final misalignment; a non-finite value raises `DivergenceError`."""
    f = tw.Filter(algorithm, TAPS, dtype=dtype)
    try:
        for x, d in nominal, stress, (nominal[0], -nominal[1]):
            f.process(x, d)
    except tw.DivergenceError:
        return "diverged"
    return tw.metrics.misalignment_db(f.weights, -SYSTEM)


def measure_recovery():
    rng = np.random.default_rng(0)

    def add_target(x):
        return x, lfilter(SYSTEM, 1, x) + NOISE_DEVIATION * rng.standard_normal(len(x))

    nominal = add_target(rng.standard_normal(RECOVERY_SAMPLES))
    stress_signals = {name: add_target(x) for name, x in make_stress_inputs(rng).items()}
    rows = []
    for name, recipe in tw.RECIPES.items():
        if all(
            each.default is not each.empty for each in inspect.signature(recipe).parameters.values()
        ):
            for dtype in "float64", "float32":
                results = (
                    measure_recovery_db(recipe(), dtype, each, nominal)
                    for each in stress_signals.values()
                )
                rows.append([name, dtype, *results])
    note = f"Misalignment in dB, {RECOVERY_SAMPLES} samples after a path change."
    return Table(
        "Recovery from ten million samples", ["recipe", "dtype", *stress_signals], rows, note
    )


def measure_memory():
    x, f = np.random.default_rng(0).standard_normal(SAMPLES), tw.Filter(tw.cim_pnmcc(), 256)
    f.process(x[:99], x[:99])
    tracemalloc.start()
    result = f.process(x, x)
    extra = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in result)
    tracemalloc.stop()
    return Table("Ten million samples through 256 taps", ["kB beyond the signals"], [[extra / 1e3]])


def run():
    yield measure_recovery()
    yield measure_memory()
