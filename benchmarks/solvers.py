"""The cost of the least-squares engines, and their accuracy on long and impulsive signals."""

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
from scipy.signal import lfilter

import tapwise as tw
from benchmarks.harness import Table, fastest

SEED = 2027
DTYPES = "float64", "float32", "complex128", "complex64"


def run() -> Iterator[Table]:
    yield measure_rls_cost()
    yield measure_lattice_cost()
    yield measure_impulse_rejection()
    yield measure_endurance()


def draw_signals(taps: int, count: int, dtype: str = "float64"):
    rng = np.random.default_rng(SEED)
    x, noise = rng.standard_normal((2, count, 2)) @ [1, 1j if "complex" in dtype else 0]
    d = lfilter(rng.standard_normal(taps) / np.sqrt(taps), 1, x) + 0.01 * noise
    return tuple((each if "complex" in dtype else each.real).astype(dtype) for each in (x, d))


def create_job(algorithm, taps: int, count: int, dtype: str = "float64"):
    """Return a call that processes `count` samples with a filter that is past its start-up."""
    f = tw.Filter(algorithm, taps, dtype=dtype)
    f.process(*draw_signals(taps, 5 * taps, dtype))
    x, d = draw_signals(taps, max(count, 5 * taps), dtype)
    return partial(f.process, x[:count], d[:count])


def measure_rls_cost() -> Table:
    rows = []
    for taps in (16, 64, 256):
        count = (1 << 19) // taps
        jobs = (create_job(tw.rls(), taps, count, dtype) for dtype in DTYPES)
        times = np.array(fastest(*jobs)) * 1e9 / count
        rows.append([taps, *times, times[0] / times[1], times[2] / times[0]])
    columns = "taps", *DTYPES, "float64 / float32", "complex128 / float64"
    return Table("rls, ns per sample", columns, rows)


@numba.njit(fastmath=True)
def run_conventional_rls(x, d, weights, inverse, forgetting):
    """The textbook recursion on the full inverse correlation matrix."""
    taps, gain = len(weights), np.empty(len(weights))
    for n in range(len(x) - taps):
        regressor, error, variance = x[n : n + taps], d[n], forgetting
        for row in range(taps):
            total = 0.0
            for column in range(taps):
                total += inverse[row, column] * regressor[column]
            gain[row] = total
            variance += total * regressor[row]
            error -= weights[row] * regressor[row]
        for row in range(taps):
            scale = gain[row] / variance
            weights[row] += scale * error
            for column in range(taps):
                inverse[row, column] = (inverse[row, column] - scale * gain[column]) / forgetting


def measure_lattice_cost() -> Table:
    rows, long_count = [], 1 << 15
    for taps in (32, 256, 1024):
        count = (1 << 18) // taps
        state = np.zeros(taps), np.eye(taps), 1.0
        jobs = (
            partial(run_conventional_rls, *draw_signals(taps, count + taps), *state),
            create_job(tw.rls(), taps, count),
            create_job(tw.lattice_rls(), taps, long_count),
        )
        times = np.array(fastest(*jobs)) * 1e9 / [count, count, long_count]
        rows.append([taps, *times, *(times[:2] / times[2])])
    columns = "taps", "conventional RLS", "rls", "lattice_rls", "speed-up", "speed-up over rls"
    note = "Conventional RLS is the textbook recursion on the full matrix, compiled with Numba."
    return Table("Least squares in float64, ns per sample", columns, rows, note)


def measure_impulse_rejection() -> Table:
    scenario = tw.Scenario(
        tw.systems.Sparse(taps=32, active=4, values="gaussian"),
        input=tw.signals.Gaussian(correlation=0.9),
        noise=tw.signals.Impulsive(),
        samples=8000,
    )
    algorithms = {
        "rls()": tw.rls(),
        "rmc()": tw.rmc(),
        "apa()": tw.apa(),
        "apa(loss=Correntropy())": tw.apa(loss=tw.losses.Correntropy()),
        "apsa(step=0.005)": tw.apsa(step=0.005),
    }
    curves = tw.simulate(algorithms, scenario, trials=40, seed=SEED)
    rows = [[name, 10 * np.log10(curves[name].msd[-2000:].mean())] for name in algorithms]
    note = "4 of 32 taps active, AR(0.9) input, 5% impulses; the last 2000 of 8000 samples."
    return Table("Steady-state MSD in impulsive noise, dB", ("algorithm", "MSD"), rows, note)


def measure_endurance() -> Table:
    rng, taps = np.random.default_rng(SEED), 256
    system = rng.standard_normal(taps) * np.exp(-np.arange(taps) / 60)
    speech = tw.Scenario(system, input=tw.signals.SpeechLike(), samples=300_000).draw(0).x
    parts = speech, np.sin(0.3 * np.arange(400_000)), np.zeros(280_000), speech[:20_000]
    x = np.concatenate(parts)
    clean = lfilter(system, 1, x)
    d = clean + clean.std() * 10 ** (-30 / 20) * rng.standard_normal(len(x))
    boundaries, rows = np.cumsum([len(part) for part in parts[:-1]]), []
    for name in ("rls", "lattice_rls", "nlms"):
        f, outputs, misalignments = tw.Filter(tw.RECIPES[name](), taps), [], []
        for chunk in np.split(np.array([x, d]), boundaries, axis=1):
            outputs.append(f.process(*chunk).output)
            misalignments.append(tw.metrics.misalignment_db(f.weights, system))
        output_error_db = -tw.metrics.reduction_db(clean, np.concatenate(outputs) - clean)
        rows.append([name, *misalignments, output_error_db])
    columns = "recipe", "speech", "tone", "silence", "speech again", "output error"
    note = "Misalignment after each part, and the error against the noiseless d; SNR 30 dB."
    return Table("A million samples through 256 taps, dB", columns, rows, note)
