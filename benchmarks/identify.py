"""`identify` against least squares, Huber, an oracle, and the same fit written plainly."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import soundfile
from scipy.linalg import toeplitz
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table, fastest
from tapwise.tasks.identify import Identification

PATHS = [f"D.{number}" for number in range(2, 10)]
SPEECH = {  # the file, and the samples taken from it
    "codec2_hts2a": slice(None),
    "codec2_big_dog": slice(None),
    "codec2_all": slice(320_000, 400_000),
}
TAPS = 512


def run() -> Iterator[Table]:
    yield measure_synthetic_accuracy()
    if RECORDINGS.is_dir():
        yield measure_speech_accuracy()
        yield time_against_dense_fit()
        yield time_real_echo()
    yield time_against_length()
    yield time_tone_against_noise()


def time_tone_against_noise() -> Table:
    inputs = np.sin(0.1 * np.arange(50_000)), np.random.default_rng(2031).standard_normal(50_000)
    jobs = [partial(tw.identify, x, lfilter([0.5, -0.3, 0.2], 1, x)) for x in inputs]
    rows = list(zip(["one tone", "white noise"], fastest(*jobs), strict=True))
    return Table("50,000 noiseless samples", ["input", "seconds"], rows)


def measure_speech_accuracy() -> Table:
    rng = np.random.default_rng(2027)
    rows = []
    for name in SPEECH:
        x = read_speech(name)
        matrix = build_data_matrix(x, TAPS)
        gram = matrix.T @ matrix
        scores, covered = [], []
        for path in PATHS:
            system = tw.systems.G168(path, delay=int(rng.integers(20, 380)), taps=TAPS).weights
            system = system.ravel()
            d, is_impulse = add_impulses(matrix @ system, rng)
            fit = tw.identify(x, d)
            span = np.arange(np.flatnonzero(system)[0], np.flatnonzero(system)[-1] + 1)
            baselines = (
                solve_on_lags(matrix[~is_impulse], d[~is_impulse], span),
                solve_huber(matrix, gram, d),
                np.linalg.solve(gram, matrix.T @ d),
            )
            baseline_scores = [tw.metrics.misalignment_db(weights, system) for weights in baselines]
            scores.append([compute_misalignment_db(fit, system), *baseline_scores])
            covered.extend(list_covered_taps(fit, system))
        rows.append([name, len(x) / 8000, *np.mean(scores, axis=0), 100 * np.mean(covered)])
    rows.append(["mean", "", *np.mean([row[2:] for row in rows], axis=0)])
    return Table(
        "Speech through the eight G.168 paths, 5% impulses: misalignment in dB",
        ["speech", "seconds", "identify", "oracle", "Huber", "least squares", "within 2σ, %"],
        rows,
        "identify is told nothing. Huber and least squares are told 512 taps. The oracle is least"
        " squares told the path's span and the impulses' times.",
    )


def measure_synthetic_accuracy() -> Table:
    rng = np.random.default_rng(2028)
    rows = []
    for samples, taps, active, correlation, snr_db in [
        (40, 8, 8, 0.0, 20),
        (200, 16, 16, 0.0, 20),
        (2000, 64, 64, 0.0, 20),
        (2000, 64, 64, 0.0, 0),
        (4000, 64, 64, 0.9, 20),
        (8000, 512, 512, 0.0, 20),
        (4000, 256, 4, 0.0, 20),
        (4000, 256, 4, 0.9, 20),
    ]:
        scores, covered = [], []
        for _ in range(4 if active > 100 else 20):
            system = np.zeros(taps)
            system[rng.choice(taps, active, replace=False)] = rng.standard_normal(active)
            x = lfilter([1], [1, -correlation], rng.standard_normal(samples))
            matrix = build_data_matrix(x, taps)
            clean = matrix @ system
            d = clean + 10 ** (-snr_db / 20) * clean.std() * rng.standard_normal(samples)
            fit = tw.identify(x, d)
            baselines = (
                solve_on_lags(matrix, d, np.arange(taps)),
                solve_on_lags(matrix, d, np.flatnonzero(system)),
            )
            baseline_scores = [tw.metrics.misalignment_db(weights, system) for weights in baselines]
            scores.append([compute_misalignment_db(fit, system), *baseline_scores])
            covered.extend(list_covered_taps(fit, system))
        setting = [samples, f"{active} of {taps}", correlation, snr_db]
        rows.append([*setting, *np.mean(scores, axis=0), 100 * np.mean(covered)])
    settings = ["samples", "taps", "AR(1) input", "SNR, dB"]
    return Table(
        "Random paths in Gaussian noise: misalignment in dB",
        [*settings, "identify", "least squares", "told the taps", "within 2σ, %"],
        rows,
        "identify is told nothing. Least squares is told the length, and then which taps are used.",
    )


def time_against_dense_fit() -> Table:
    x = read_speech("codec2_hts2a")
    system = tw.systems.G168("D.5", delay=100, taps=TAPS).weights.ravel()
    d, _ = add_impulses(lfilter(system, 1, x), np.random.default_rng(2029))
    ours, plain = (
        partial(tw.identify, x, d, taps=TAPS, delay=0),
        partial(solve_dense_bayes, x, d, TAPS),
    )
    seconds = fastest(ours, plain)
    errors = compute_misalignment_db(ours(), system), tw.metrics.misalignment_db(plain(), system)
    return Table(
        "512 taps from 3 s of speech",
        ["fit", "seconds", "misalignment, dB", "times faster"],
        [
            ["identify", seconds[0], errors[0], seconds[1] / seconds[0]],
            ["plain form", seconds[1], errors[1], ""],
        ],
    )


def time_real_echo() -> Table:
    (x, rate), (d, _) = (
        soundfile.read(RECORDINGS / "echo_real" / f"fst03_{side}.wav") for side in ("far", "mic")
    )
    job = partial(tw.identify, x, d)
    tracemalloc.start()
    fit = job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Table(
        "A real echo",
        ["recording, s", "fit, s", "peak arrays, MB", "echo, ms", "explained, %"],
        [
            [
                len(x) / rate,
                *fastest(job),
                peak / 1e6,
                1e3 * fit.peak_lag / rate,
                100 * fit.explained,
            ]
        ],
    )


def time_against_length() -> Table:
    rng = np.random.default_rng(2030)
    x = rng.standard_normal(2_000_000)
    d, _ = add_impulses(lfilter(tw.systems.G168("D.2", delay=100).weights.ravel(), 1, x), rng)
    lengths = 20_000, 200_000, 2_000_000
    seconds = fastest(*(partial(tw.identify, x[:length], d[:length]) for length in lengths))
    ratios = ["", *np.divide(seconds[1:], seconds[:-1])]
    return Table(
        "Time against length",
        ["samples", "seconds", "times the row above"],
        list(zip(lengths, seconds, ratios, strict=True)),
    )


def read_speech(name: str) -> np.ndarray:
    return soundfile.read(RECORDINGS / "speech" / f"{name}.wav")[0][SPEECH[name]]


def add_impulses(echo: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    is_impulse = rng.random(len(echo)) < 0.05
    noise = rng.standard_normal(len(echo)) * np.sqrt(np.where(is_impulse, 20, 0.01))
    return echo + 0.3 * echo.std() * noise, is_impulse


def build_data_matrix(x: np.ndarray, taps: int) -> np.ndarray:
    return toeplitz(x, np.zeros(taps))


def solve_on_lags(matrix: np.ndarray, d: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Least squares on ``lags`` alone."""
    weights, columns = np.zeros(matrix.shape[1]), matrix[:, lags]
    weights[lags] = np.linalg.solve(columns.T @ columns, columns.T @ d)
    return weights


def solve_huber(matrix: np.ndarray, gram: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Least squares reweighted eight times, with the corner at 1.345 robust deviations."""
    weights = np.linalg.solve(gram, matrix.T @ d)
    for _ in range(8):
        magnitude = np.abs(d - matrix @ weights)
        sample_weights = np.minimum(1, 1.345 * 1.48 * np.median(magnitude) / magnitude)
        removed = matrix[sample_weights < 1] * np.sqrt(1 - sample_weights[sample_weights < 1, None])
        weights = np.linalg.solve(gram - removed.T @ removed, matrix.T @ (sample_weights * d))
    return weights


def solve_dense_bayes(x: np.ndarray, d: np.ndarray, taps: int) -> np.ndarray:
    """A smooth learnt prior and a weight for each sample, with the whole matrix in memory."""
    matrix, sample_weights = build_data_matrix(x, taps), np.ones(len(x))
    prior, noise = np.full(taps, d.var() / (taps * x.var())), d.var()
    for _ in range(7):
        weighted = matrix.T * sample_weights
        gram, target = weighted @ matrix, weighted @ d
        for _ in range(6):
            covariance = np.linalg.inv(gram / noise + np.diag(1 / prior))
            weights = covariance @ target / noise
            tap_dof = uniform_filter1d(1 - covariance.diagonal() / prior, 9)
            prior = uniform_filter1d(weights**2, 9) / np.maximum(tap_dof, 1e-12)
            prior = np.maximum(prior, 1e-12 * prior.max())
        residual = d - matrix @ weights
        noise = (1.48 * np.median(np.abs(residual))) ** 2
        normalized_power = np.minimum(residual**2 / noise, 400)
        sample_weights = 1 / (1 + 0.02 * np.exp(normalized_power / 2) / (1 + normalized_power))
    return weights


def sample_true_taps(fit: Identification, system: np.ndarray) -> np.ndarray:
    """Return the true taps at the lags of ``fit``."""
    return np.interp(fit.lags, np.arange(len(system)), system, left=0, right=0)


def compute_misalignment_db(fit: Identification, system: np.ndarray) -> float:
    expected = sample_true_taps(fit, system)
    missed = np.delete(system, fit.lags[(fit.lags >= 0) & (fit.lags < len(system))])
    return -tw.metrics.reduction_db(system, np.r_[fit.response - expected, missed])


def list_covered_taps(fit: Identification, system: np.ndarray) -> np.ndarray:
    """For each fitted lag with a non-zero true tap, whether it is within two standard errors."""
    expected = sample_true_taps(fit, system)
    return (np.abs(fit.response - expected) <= 2 * fit.std)[expected != 0]
