"""The frequency-domain filter beside the block filters of adafilt and pyroomacoustics."""

from collections.abc import Iterator

import numpy as np
from adafilt import FastBlockLMSFilter
from pyroomacoustics.adaptive import BlockLMS
from scipy.signal import fftconvolve

import tapwise as tw
from benchmarks.harness import Table, fastest

SAMPLES = 1 << 17
BLOCK_LMS_SAMPLES = 1 << 13  # it takes a call for each sample
NOISE = 0.01


def run_fdaf(x, d, taps, block):
    f = tw.Filter(tw.fdaf(block=block), taps)
    f.process(x, d)
    return f.weights


def run_adafilt(x, d, taps):
    """One partition, updated once for each length of it: its fastest setting."""
    f = FastBlockLMSFilter(length=taps, blocklength=taps, stepsize=0.5)
    for inputs, targets in zip(x.reshape(-1, taps), d.reshape(-1, taps), strict=True):
        f.adapt(inputs, targets - f.filt(inputs))
    return f.w


def run_block_lms(x, d, taps):
    f = BlockLMS(taps, mu=0.5, L=64, nlms=True)
    for sample, target in zip(x[:BLOCK_LMS_SAMPLES], d[:BLOCK_LMS_SAMPLES], strict=True):
        f.update(sample, target)
    return f.w


def measure_row(taps):
    rng = np.random.default_rng(taps)
    x, system = rng.standard_normal(SAMPLES), rng.standard_normal(taps) / np.sqrt(taps)
    d = fftconvolve(x, system)[:SAMPLES] + NOISE * rng.standard_normal(SAMPLES)
    jobs = (
        lambda: run_fdaf(x, d, taps, None),
        lambda: run_fdaf(x, d, taps, taps),
        lambda: run_adafilt(x, d, taps),
        lambda: run_block_lms(x, d, taps),
    )
    times = 1e9 * np.divide(fastest(*jobs), [SAMPLES, SAMPLES, SAMPLES, BLOCK_LMS_SAMPLES])
    errors_db = (20 * np.log10(np.linalg.norm(job() - system)) for job in jobs[:3])
    ratios = times[2:].min() / times[:2]
    return taps, *times, *ratios, " / ".join(f"{error:.0f}" for error in errors_db)


def run() -> Iterator[Table]:
    yield Table(
        "Frequency-domain filters, float64, ns per sample",
        [
            "taps",
            "fdaf",
            "fdaf, block = taps",
            "adafilt",
            "pyroomacoustics",
            "speed-up",
            "speed-up, block = taps",
            "weight error, dB",
        ],
        [measure_row(taps) for taps in (256, 1024, 4096)],
        "The filters normalise differently, so the weight errors of the first three are given in"
        " place of a check that outputs agree. pyroomacoustics runs its time-domain `BlockLMS`:"
        " its `SubbandLMS` takes spectra, and is no linear convolution.",
    )
