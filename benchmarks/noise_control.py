"""Noise control: reduction on measured paths and recorded noise, and speed beside adafilt."""

from functools import partial
from itertools import product

import numpy as np
import soundfile
from scipy.io import loadmat
from scipy.linalg import solve
from scipy.signal import fftconvolve, hilbert, lfilter, resample_poly
lazy import adafilt

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table, fastest

DIRECTORY = RECORDINGS / "noise_control"
SAMPLE_RATE, SAMPLE_COUNT, TAPS = 16_000, 128_000, 256
INTERVALS = np.s_[8000:16_000], np.s_[16_000:64_000], np.s_[64_000:]
NLMS_STEPS = 0.003, 0.01, 0.03, 0.1, 0.3


def apply_path(path, signal):
    return fftconvolve(signal, path)[: len(signal)]


def rotate_phase(path, degrees):
    """Return the causal part of ``path`` with the same phase error at every frequency."""
    analytic = hilbert(np.pad(path, 2048))[2048:-2048]
    return (analytic * np.exp(1j * np.radians(degrees))).real


def load_cases():
    """Yield the name, reference, disturbance and secondary path of each pair of paths and noise."""
    rng, duct = np.random.default_rng(0), loadmat(DIRECTORY / "duct_TF.mat")
    impulse = np.eye(1, 256)[0]
    paths = {
        "measured": [loadmat(DIRECTORY / f"{key}.mat")[key].ravel() for key in ("P1", "S11")],
        "duct": [lfilter(duct[f"{k}_z"].ravel(), duct[f"{k}_p"].ravel(), impulse) for k in "PS"],
    }
    noises = {"SEC13R": loadmat(DIRECTORY / "SEC13R.mat")["SEC13R"].ravel().astype(float)}
    for name in "aircraft", "cleaner":
        samples, rate = soundfile.read(DIRECTORY / f"{name}.wav")
        noises[name] = resample_poly(samples, SAMPLE_RATE, rate)
    noises["white"] = rng.standard_normal(SAMPLE_COUNT)
    for (path_name, (primary, secondary)), (name, noise) in product(paths.items(), noises.items()):
        x = noise[:SAMPLE_COUNT] - noise[:SAMPLE_COUNT].mean()
        x /= x.std()
        d = apply_path(primary, x)
        yield f"{path_name}, {name}", x, d + 0.01 * d.std() * rng.standard_normal(len(d)), secondary


def compute_wiener_residual(x, d, secondary):
    """Return the residual of the best fixed causal filter for the whole recording."""
    filtered = apply_path(secondary, x)
    rows = np.lib.stride_tricks.sliding_window_view(np.pad(filtered, (TAPS - 1, 0)), TAPS)[:, ::-1]
    gram = sum(block.T @ block for block in map(np.copy, np.array_split(rows, 32)))
    gram += 1e-10 * gram[0, 0] * np.eye(TAPS)
    return d - apply_path(solve(gram, d @ rows), filtered)


def measure_reductions(d, residual, intervals=INTERVALS):
    return np.array([tw.metrics.reduction_db(d[each], residual[each]) for each in intervals])


def measure_case(x, d, secondary):
    """Return the reduction in each of INTERVALS, and in the worst half second, by condition."""
    rng = np.random.default_rng(1)
    impulses = 30 * d.std() * rng.standard_normal(len(d)) * (rng.random(len(d)) < 0.002)
    simulate = partial(tw.simulate_noise_control, x, secondary_path=secondary, taps=TAPS)
    plain = partial(simulate, d, modified=False, update_interval=1, back_off=False)
    candidates = []
    for step in NLMS_STEPS:
        try:
            candidates.append(plain(algorithm=tw.nlms(step=step)).residual)
        except tw.DivergenceError:
            break
    residuals = {
        "Causal Wiener filter": compute_wiener_residual(x, d, secondary),
        "Filtered-x NLMS, best step": min(candidates, key=lambda e: np.linalg.norm(e[8000:])),
        "`lattice_rls`": simulate(d, algorithm=tw.lattice_rls()).residual,
        "Default": simulate(d).residual,
        "Default, impulses": simulate(d + impulses).residual - impulses,
    }
    for degrees in 20, -20, 60, -60, 90, -90, 180:
        model = rotate_phase(secondary, degrees)
        residuals[f"Default, {degrees:+}°"] = simulate(d, model=model).residual
    halves = [np.s_[start : start + 8000] for start in range(8000, len(d), 8000)]
    return {
        name: (measure_reductions(d, residual), measure_reductions(d, residual, halves).min())
        for name, residual in residuals.items()
    }


def measure_accuracy():
    cases = [measure_case(*signals) for _, *signals in load_cases()]
    optimum = np.array([case["Causal Wiener filter"][0] for case in cases])
    rows = []
    for name in cases[0]:
        reductions, minima = map(np.array, zip(*(case[name] for case in cases), strict=True))
        values = *reductions.mean(axis=0), (optimum - reductions).max(), minima.min()
        rows.append([name, *(f"{value:z.1f}" for value in values)])
    return Table(
        "Noise reduction in dB, 256 taps",
        ["Controller", "0.5-1 s", "1-4 s", "4-8 s", "Largest gap to Wiener", "Worst half second"],
        rows,
        f"Means over {len(cases)} cases; the last two columns are the worst case from 0.5 s on.",
    )


def run_adafilt(x, d, path, block_length):
    if block_length == 1:
        adaptive_filter = adafilt.LMSFilter(TAPS, stepsize=0.05)
    else:
        adaptive_filter = adafilt.FastBlockLMSFilter(TAPS, block_length, stepsize=0.01)
    return adaptive_filter(x, d, sec_path_coeff=path, sec_path_est=path)


def measure_speed():
    rng, rows = np.random.default_rng(0), []
    path = rng.standard_normal(256) * 0.9 ** np.arange(256)
    x = rng.standard_normal(32_768)
    d = apply_path(np.r_[np.zeros(64), path], x)
    simulate = partial(tw.simulate_noise_control, x, d, path, taps=TAPS)
    for interval in 1, 32, 64:
        length = min(len(x), 1024 * interval)
        own, peer = fastest(
            partial(
                simulate, algorithm=tw.nlms(step=0.05), modified=False, update_interval=interval
            ),
            partial(run_adafilt, x[:length], d[:length], path, interval),
        )
        own, peer = 1e9 * own / len(x), 1e9 * peer / length
        rows.append(["Filtered-x NLMS", interval, own, peer, peer / own])
    times = fastest(partial(simulate, algorithm=tw.lattice_rls()), simulate)
    for name, interval, seconds in zip(("`lattice_rls`", "Default"), (64, 256), times, strict=True):
        rows.append([name, interval, 1e9 * seconds / len(x), "", ""])
    return Table(
        "Simulated noise control, ns per sample, 256 taps and 256 lags",
        ["Controller", "Update interval", "tapwise", "adafilt", "Ratio"],
        rows,
        "adafilt runs LMSFilter at an interval of 1, and FastBlockLMSFilter at the others.",
    )


def run():
    if DIRECTORY.is_dir():
        yield measure_accuracy()
    yield measure_speed()
