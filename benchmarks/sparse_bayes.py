"""`sparse_bayes` against CIM-PNMCC, on other seeds than those that chose its constants."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import soundfile
import soxr
from scipy.linalg import toeplitz
from scipy.signal import firwin, lfilter

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table, fastest

SEED = 2027
SEARCH_WORK = 1 << 21  # taps times samples, over the trials of each setting that is tried
SPEECH = "codec2_hts2a", "codec2_big_dog", "codec2_speech_orig_16k"
SPEECH += tuple(f"cmu_arctic_us_aew_a000{number}" for number in (1, 2, 3))
SEARCH = {
    "step": (0.02, 1.5),
    "width": (0.2, 30.0),
    "attraction_width": (0.001, 0.1),
    "shrinkage": (1e-5, 1.0),
}

signals, systems = tw.signals, tw.systems


def run() -> Iterator[Table]:
    yield compare_with_tuned()
    if RECORDINGS.is_dir():
        yield measure_speech()
    yield measure_model_mismatch()
    yield measure_band_limited()
    yield measure_cost()


def create_scenarios() -> dict[str, tw.Scenario]:
    def create_sparse_system(active: int) -> systems.System:
        return systems.Sparse(taps=16, active=active, values="gaussian")

    def create_scenario(system=None, samples=2000, noise=None, **options) -> tw.Scenario:
        noise = noise or signals.Impulsive()
        return tw.Scenario(
            system or create_sparse_system(4), samples=samples, noise=noise, **options
        )

    echo, weak_noise = systems.DecayingEcho(), signals.Gaussian(variance=0.01)
    switch = systems.Switching([echo, systems.DecayingEcho(delay=96, decay=16.1)], at=[8000])
    coloured = signals.Gaussian(correlation=0.9)
    return {
        **{
            f"{active} of 16 taps": create_scenario(create_sparse_system(active))
            for active in (1, 2, 4, 8)
        },
        "2 of 16, new path": create_scenario(
            systems.Switching([create_sparse_system(2)] * 2, at=[2000]), 4000
        ),
        "echo switch": create_scenario(switch, 16000),
        "AR(0.9) input": create_scenario(samples=4000, input=coloured),
        "echo switch, AR(0.9)": create_scenario(switch, 16000, input=coloured),
        "echo switch, speech-like": create_scenario(switch, 16000, input=signals.SpeechLike()),
        "Gaussian noise, 0.01": create_scenario(noise=weak_noise),
        "64 of 64 taps": create_scenario(systems.Dense(taps=64), 4000),
        "Gaussian noise, 1": create_scenario(noise=signals.Gaussian()),
        "Cauchy noise": create_scenario(noise=signals.AlphaStable(alpha=1, scale=0.1)),
        "20% impulses": create_scenario(noise=signals.Impulsive(probability=0.2)),
        "echo, noise burst": create_scenario(
            echo, 8000, signals.Burst(weak_noise, start=4000, stop=6000, gain=20)
        ),
        "200 samples": create_scenario(samples=200),
        "drift of 1e-6": create_scenario(
            systems.Drifting(create_sparse_system(4), variance=1e-6), 4000
        ),
        "drift of 1e-4": create_scenario(
            systems.Drifting(create_sparse_system(4), variance=1e-4), 4000
        ),
    }


def create_cim_pnmcc(
    taps: int, *, step: float, width: float, attraction_width: float, shrinkage: float
):
    """CIM-PNMCC as in its paper. A small tap loses the fraction `shrinkage` per sample."""
    attraction = shrinkage * taps * attraction_width**3 * math.sqrt(2 * math.pi)
    return tw.cim_pnmcc(
        step=step, width=width, attraction=attraction, attraction_width=attraction_width,
        eps=1 / taps,
    )  # fmt: skip


def compare_with_tuned() -> Table:
    rows = []
    for name, scenario in create_scenarios().items():
        trials = max(4, SEARCH_WORK // (scenario.samples * scenario.taps))
        recipe = partial(create_cim_pnmcc, scenario.taps)
        tuned = tw.tune(recipe, SEARCH, scenario, trials=trials, seed=SEED).algorithm
        pair = {"bayes": tw.sparse_bayes(), "tuned": tuned}
        curves = tw.simulate(pair, scenario, trials=4 * trials, seed=SEED + 1)
        bayes, baseline = curves["bayes"], curves["tuned"]
        averages = bayes.average_db(), baseline.average_db()
        means = bayes.mean_power_db(), baseline.mean_power_db()
        rows.append([name, *averages, averages[1] - averages[0], *means])
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0)])
    columns = "scenario", "avg", "avg, tuned", "gain", "lin", "lin, tuned"
    note = "avg is the time average of the MSD in dB; lin is the dB of its linear time average."
    return Table("MSD against CIM-PNMCC tuned for each scenario's avg, dB", columns, rows, note)


def measure_speech() -> Table:
    rng, rows = np.random.default_rng(SEED), []
    for name in SPEECH:
        x, rate = soundfile.read(RECORDINGS / "speech" / f"{name}.wav")
        x, misalignments = soxr.resample(x, rate, 8000), []
        for model in range(2, 10):
            path = systems.G168(f"D.{model}", delay=100, taps=512).weights
            echo = lfilter(path, 1, x)
            noise = rng.normal(0, np.where(rng.random(len(x)) < 0.05, math.sqrt(20), 0.1))
            d = echo + 0.3 * echo.std() * noise
            pair = tw.sparse_bayes(), tw.cim_pnmcc()
            misalignments.append(
                [measure_misalignment_db(algorithm, x, d, path) for algorithm in pair]
            )
        bayes, baseline = np.moveaxis(misalignments, 1, 0)
        rows.append(
            [name, bayes[:, 0].mean(), baseline[:, 0].mean(), *(baseline - bayes).min(axis=0)]
        )
    columns = "speech", "final", "final, cim_pnmcc()", "least gain, final", "least gain, avg"
    note = "Over the eight G.168 paths at lag 100 of 512 taps, with impulsive noise."
    return Table("Misalignment on real speech, dB", columns, rows, note)


def measure_misalignment_db(algorithm, x, d, path) -> tuple[float, float]:
    """Return the final misalignment and its time average."""
    adaptive = tw.Filter(algorithm, taps=len(path))
    history = adaptive.record(x, d, every=200).weights.T
    curve = [tw.metrics.misalignment_db(weights, path) for weights in history]
    return tw.metrics.misalignment_db(adaptive.weights, path), np.mean(curve)


def measure_model_mismatch() -> Table:
    rng, samples, taps = np.random.default_rng(SEED), 8000, 16
    white = partial(rng.standard_normal, samples)
    mild, sharp = (lfilter([1], poles, white()) for poles in ([1, -1.3, 0.6], [1, -1.6, 0.8]))
    lines = np.sin(np.outer([0.4, 1.1], np.arange(samples))).sum(axis=0) + 0.3 * white()
    coloured = lfilter([1], [1, -0.9], white())
    long_echo = lfilter(rng.standard_normal(48) * np.exp(-np.arange(48) / 16), 1, coloured)
    symbols = np.sign(white())
    received = lfilter([0.3, 0.9, 0.3], 1, symbols) + 0.03 * white()
    cases = {
        "predict AR(2)": (mild[:-1], mild[1:]),
        "predict a sharper AR(2)": (sharp[:-1], sharp[1:]),
        "enhance two lines": (lines[:-1], lines[1:]),
        "fit 48 taps with 16": (coloured, long_echo + 0.1 * white()),
        "equalise a channel": (received[8:], symbols[:-8]),
    }
    rows, second_half = [], slice(samples // 2, None)
    for name, (x, d) in cases.items():
        regressors = toeplitz(x, np.zeros(taps))
        least_squares_error = d - regressors @ np.linalg.lstsq(regressors, d)[0]
        pair = tw.sparse_bayes(), tw.nlms()
        errors = (tw.Filter(algorithm, taps=taps).process(x, d).error for algorithm in pair)
        rows.append(
            [
                name,
                *(
                    tw.metrics.reduction_db(error[second_half], least_squares_error[second_half])
                    for error in errors
                ),
            ]
        )
    return Table("Error above least squares, dB", ("task", "sparse_bayes()", "nlms()"), rows)


def measure_band_limited() -> Table:
    rng, rows, samples, late = np.random.default_rng(SEED), [], 40_000, slice(-4000, None)
    for taps, bandwidth in (16, 0.25), (64, 0.5), (256, 0.25):
        x = lfilter(firwin(101, bandwidth), 1, rng.standard_normal(samples))
        clean = lfilter(rng.standard_normal(taps) * np.exp(-4 * np.arange(taps) / taps), 1, x)
        d = clean + 1e-4 * clean.std() * rng.standard_normal(samples)
        filters = (tw.Filter(algorithm, taps) for algorithm in (tw.sparse_bayes(), tw.nlms()))
        errors = (f.process(x, d).error[late] for f in filters)
        rows.append([taps, bandwidth, *(tw.metrics.reduction_db(d[late], e) for e in errors)])
    columns = "taps", "bandwidth", "sparse_bayes()", "nlms()"
    return Table("Error reduction on band-limited input at an SNR of 80 dB", columns, rows)


def measure_cost() -> Table:
    rng, rows, samples = np.random.default_rng(SEED), [], 8000
    for dtype in ("float64", "float32"):
        for taps in (16, 64, 256, 1024):
            x, noise = rng.standard_normal((2, samples))
            d = lfilter(rng.standard_normal(taps) * (rng.random(taps) < 0.2), 1, x) + 0.1 * noise
            baseline_algorithm = create_cim_pnmcc(
                taps, step=0.3, width=1.0, attraction_width=0.02, shrinkage=0.01
            )
            filters = (
                tw.Filter(each, taps=taps, dtype=dtype)
                for each in (tw.sparse_bayes(), baseline_algorithm)
            )
            jobs = (partial(each.process, x.astype(dtype), d.astype(dtype)) for each in filters)
            bayes, baseline = np.array(fastest(*jobs)) * 1e9 / samples
            rows.append([dtype, taps, bayes, baseline, bayes / baseline])
    return Table("Cost, ns a sample", ("dtype", "taps", "sparse_bayes", "CIM-PNMCC", "ratio"), rows)
