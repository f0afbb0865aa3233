"""Default settings on laboratory excitations, against an oracle that is told the truth.

Each case draws an excitation, a system and a disturbance from its seed. The oracle is ridge
regression given the lags of the response, the noise variance, the outliers and the trend.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import linalg, signal

import tapwise as tw
from benchmarks.harness import Table

SAMPLE_COUNT = 12_000
HISTORY_COUNT = 3000  # samples of x before the recording; zeros if the system starts at rest
MAX_TAPS = 600
ORACLE_MARGIN_DB = 3
NEGLIGIBLE_DB = 15  # an error this far below the noise passes, whatever the oracle reaches

type Generator = Callable[[np.random.Generator, int], np.ndarray]
type Excitations = Mapping[str, tuple[Generator, bool]]  # and whether it starts in steady state


def generate_prbs(rng, count):
    return np.resize(2.0 * signal.max_len_seq(int(rng.integers(10, 13)))[0] - 1, count)


def generate_held_binary(rng, count):
    return np.sign(rng.standard_normal(count))[np.arange(count) // rng.integers(6, 20)]


def generate_multisine(rng, count):
    phases = rng.uniform(0, 2 * np.pi, rng.integers(500, 900))
    return np.resize(np.fft.irfft(np.exp(1j * phases)), count)


def generate_log_sweep(rng, count):
    length = count - 2 * MAX_TAPS
    frequencies = np.geomspace(rng.uniform(5e-4, 2e-3), 0.45, length)
    return np.pad(np.sin(2 * np.pi * np.cumsum(frequencies)), (0, count - length))


def generate_impacts(rng, count):
    x, pulse = np.zeros(count), signal.windows.hann(rng.integers(5, 12))
    for start in range(rng.integers(50, 300), count - 2 * MAX_TAPS, count // rng.integers(3, 5)):
        x[start : start + len(pulse)] = rng.uniform(0.5, 1.5) * pulse
    return x


def generate_square_wave(rng, count):
    return 1.0 - 2 * (np.arange(count) // rng.integers(150, 1200) % 2)


def generate_tones(rng, count):
    frequencies, phases = rng.uniform([[0.003], [0]], [[0.2], [1]], (2, rng.integers(1, 4)))
    return np.cos(2 * np.pi * (np.outer(np.arange(count), frequencies) + phases)).sum(axis=1)


def generate_oversampled_noise(rng, count):
    return signal.resample_poly(rng.standard_normal(count), rng.integers(3, 7), 1)[:count]


def generate_syllables(rng, count):
    """Resonant noise with a strongly varying level, like speech."""
    envelope = np.maximum(signal.resample(rng.standard_normal(count // 400), count), 0.01)
    return envelope * signal.lfilter([1], [1, -1.5, 0.8], rng.standard_normal(count))


def generate_fade_in(rng, count):
    gain_db = np.interp(np.arange(count), [0, rng.integers(200, 1500)], [-100, 0])
    return 10 ** (gain_db / 20) * rng.standard_normal(count)


def generate_stepped_sine(rng, count):
    frequencies = np.geomspace(0.004, 0.4, rng.integers(8, 20))
    return np.sin(2 * np.pi * np.cumsum(frequencies[np.arange(count) * len(frequencies) // count]))


def generate_burst_noise(rng, count):
    period = rng.integers(1500, 3000)
    return rng.standard_normal(count) * (np.arange(count) % period < period // 4)


def generate_staircase(rng, count):
    """Set-point steps of random size and duration."""
    is_step = rng.random(count) < 1 / rng.integers(200, 600)
    is_step[100] = True
    return np.append(0, rng.uniform(-1, 1, count))[np.cumsum(is_step)]


def generate_sawtooth(rng, count):
    return signal.sawtooth(2 * np.pi * np.arange(count) / rng.uniform(150, 900))


def generate_pulse_shaped_symbols(rng, count):
    samples_per_symbol = rng.integers(4, 9)
    pulse = signal.firwin(12 * samples_per_symbol + 1, 1 / samples_per_symbol)
    return signal.upfirdn(pulse, rng.choice([-3.0, -1, 1, 3], count), samples_per_symbol)[:count]


EXCITATIONS: Excitations = {
    "white noise": (lambda rng, count: rng.standard_normal(count), False),
    "PRBS": (generate_prbs, False),
    "held binary": (generate_held_binary, True),
    "multisine": (generate_multisine, True),
    "log sweep": (generate_log_sweep, False),
    "impacts": (generate_impacts, False),
    "square wave": (generate_square_wave, False),
    "tones": (generate_tones, True),
    "oversampled noise": (generate_oversampled_noise, True),
    "syllables": (generate_syllables, True),
    "fade-in": (generate_fade_in, False),
}
# The estimator was not developed on these.
HELD_OUT_EXCITATIONS: Excitations = {
    "stepped sine": (generate_stepped_sine, False),
    "burst noise": (generate_burst_noise, True),
    "staircase": (generate_staircase, False),
    "sawtooth": (generate_sawtooth, True),
    "pulse-shaped symbols": (generate_pulse_shaped_symbols, True),
}
BROADBAND = "white noise", "PRBS", "multisine", "fade-in", "burst noise"


def generate_sparse_response(rng):
    response = np.zeros(40)
    response[[0, *rng.choice(range(1, 40), 3, replace=False)]] = 1, -0.5, 0.3, 0.1
    return response


def generate_resonator_response(rng):
    pole = np.exp(2 * np.pi * rng.uniform(0.06, 0.1) * (1j - 1 / 30))
    return (pole ** np.arange(MAX_TAPS)).imag


def generate_room_response(rng):
    return rng.standard_normal(MAX_TAPS) * np.exp(-np.arange(MAX_TAPS) / rng.uniform(50, 100))


SYSTEMS = {
    "sparse": generate_sparse_response,
    "resonator": generate_resonator_response,
    "slow pole": lambda rng: rng.uniform(0.98, 0.988) ** np.arange(MAX_TAPS),
    "room": generate_room_response,
}
SNR_DB = {"SNR 15": 15, "SNR 40": 40, "SNR 70": 70, "impulses": 35, "trend": 35}


@dataclass(frozen=True, eq=False)
class Case:
    full_x: np.ndarray  # with `HISTORY_COUNT` samples before the recording
    response: np.ndarray
    delay: int
    noise: np.ndarray  # the outliers and the trend included
    trend: np.ndarray
    is_outlier: np.ndarray
    snr_db: float

    @property
    def x(self):
        return self.full_x[HISTORY_COUNT:]

    @property
    def d(self):
        return self.output + self.noise

    @cached_property
    def output(self):
        return filter_input(self.full_x, self.response, self.delay)

    def measure_error_db(self, error):
        return tw.metrics.decibels(np.mean(error**2) / np.mean(self.output**2), floor=1e-30)

    def measure_model_error_db(self, response, delay):
        """The error of a model's output, without the end, where negative lags would lack x."""
        error = filter_input(self.full_x, response, delay) - self.output
        return self.measure_error_db(error[:-200])

    @cached_property
    def limit_db(self):
        """The largest output error that passes."""
        start, count = HISTORY_COUNT - self.delay, len(self.response)
        matrix = linalg.toeplitz(self.full_x[start:][: len(self.x)], self.full_x[start::-1][:count])
        matrix, target = matrix[~self.is_outlier], (self.d - self.trend)[~self.is_outlier]
        ridge = np.mean(self.output**2) / 10 ** (self.snr_db / 10) / np.mean(self.response**2)
        oracle = np.linalg.solve(matrix.T @ matrix + ridge * np.eye(count), matrix.T @ target)
        oracle_db = self.measure_model_error_db(oracle, self.delay)
        return max(oracle_db + ORACLE_MARGIN_DB, -self.snr_db - NEGLIGIBLE_DB)


def filter_input(full_x, response, delay):
    """Compute the output during the recording of a response whose first lag is ``delay``."""
    output = signal.fftconvolve(np.pad(full_x, len(full_x)), response)
    return output[len(full_x) + HISTORY_COUNT - delay :][: len(full_x) - HISTORY_COUNT]


def create_case(excitation, system, disturbance, seed, sample_count=SAMPLE_COUNT):
    rng = np.random.default_rng([seed, *f"{excitation}{system}".encode()])
    generate, is_steady = {**EXCITATIONS, **HELD_OUT_EXCITATIONS}[excitation]
    x = generate(rng, sample_count + HISTORY_COUNT * is_steady)
    full_x = np.pad(x, (0 if is_steady else HISTORY_COUNT, 0))
    response, delay = SYSTEMS[system](rng), int(rng.integers(60))
    level = np.sqrt(np.mean(filter_input(full_x, response, delay) ** 2))
    is_outlier = rng.random(sample_count) < 0.02 * (disturbance == "impulses")
    noise_std = np.where(is_outlier, 3, 10 ** (-SNR_DB[disturbance] / 20))
    trend = level * np.linspace(4, 7, sample_count) * (disturbance == "trend")
    noise = level * noise_std * rng.standard_normal(sample_count) + trend
    return Case(full_x, response, delay, noise, trend, is_outlier, SNR_DB[disturbance])


def iter_cases(excitations: Excitations, seeds: range) -> Iterator[tuple[str, Case]]:
    """Yield each excitation through each system; the disturbances rotate with the seed."""
    disturbances = list(SNR_DB)
    for seed, (index, (excitation, system)) in product(
        seeds, enumerate(product(excitations, SYSTEMS))
    ):
        disturbance = disturbances[(index + seed) % len(disturbances)]
        yield excitation, create_case(excitation, system, disturbance, seed)


def measure_identify_margin_db(case, fit):
    """By how much the fit passes. A periodic x must not add whole periods to the delay."""
    if abs(fit.peak_lag) > MAX_TAPS * 2 // 3:
        return -np.inf
    return case.limit_db - case.measure_model_error_db(fit.response, fit.delay)


def measure_cancel_margin_db(case):
    """By how much `cancel` passes; it has twice the margin, and may skip the unknown history."""
    error = tw.cancel(case.x, case.d).cleaned - case.noise
    start = (case.delay + len(case.response)) * case.full_x[:HISTORY_COUNT].any()
    return case.limit_db + ORACLE_MARGIN_DB - case.measure_error_db(signal.detrend(error[start:]))


def check_streams(case):
    """Whether no default filter overshoots 4 times, and the robust ones keep up with NLMS."""
    errors_db, d = {}, case.d - case.trend
    for name in "nlms", "sparse_bayes", "cim_pnmcc", "apa", "fdaf":
        adaptive_filter = tw.Filter(tw.RECIPES[name](), taps=case.delay + len(case.response))
        output = adaptive_filter.process(case.x, d).output
        if np.abs(output).max() > 4 * np.abs(d).max():
            return False
        errors_db[name] = case.measure_error_db((output - case.output)[len(d) // 2 :])
    return all(
        errors_db[name] <= max(errors_db["nlms"] + margin_db, -case.snr_db)
        for name, margin_db in [("sparse_bayes", 3), ("cim_pnmcc", 10)]
    )


def list_covered_taps(case, fit):
    """For each fitted lag with a non-zero true tap, whether it lies within two standard errors."""
    true_lags = case.delay + np.arange(len(case.response))
    expected = np.interp(fit.lags, true_lags, case.response, left=0, right=0)
    return (np.abs(fit.response - expected) <= 2 * fit.std)[expected != 0]


def tabulate(title: str, excitations: Excitations, seeds: range) -> Table:
    results = {name: [] for name in excitations}
    covered = {name: [] for name in excitations}
    for name, case in iter_cases(excitations, seeds):
        fit = tw.identify(case.x, case.d)
        margins = measure_identify_margin_db(case, fit), measure_cancel_margin_db(case)
        results[name].append([*np.greater_equal(margins, 0), check_streams(case)])
        covered[name].extend(list_covered_taps(case, fit))
    rows = [
        [
            name,
            len(passes),
            *np.sum(passes, axis=0).tolist(),
            100 * np.mean(covered[name]) if name in BROADBAND else "",
        ]
        for name, passes in results.items()
    ]
    rows.append(["all", *np.sum([row[1:5] for row in rows], axis=0).tolist(), ""])
    return Table(
        f"{title}: cases that pass",
        ["excitation", "cases", "identify", "cancel", "streams", "within 2σ, %"],
        rows,
        f"identify passes with an output error within {ORACLE_MARGIN_DB} dB of the oracle's, or"
        f" {NEGLIGIBLE_DB} dB below the noise.",
    )


def run() -> Iterator[Table]:
    yield tabulate("Laboratory excitations", EXCITATIONS, range(5))
    yield tabulate("Held-out excitations", HELD_OUT_EXCITATIONS, range(5))
