"""Synthetic talkers and rooms for the echo canceller's tests."""

import numpy as np
from scipy.signal import fftconvolve, lfilter

SAMPLE_RATE = 16000


def generate_babble(seed, seconds=8, rate=SAMPLE_RATE):
    """Coloured noise below 0.4 of the rate, in syllables of uneven envelope."""
    rng = np.random.default_rng(seed)
    noise = lfilter([1, 2, 1], [1, -0.6], rng.standard_normal(int(seconds * rate)))
    envelope = rng.random(int(6 * seconds) + 1) ** 2
    return (
        0.05 * noise * np.interp(6 * np.arange(len(noise)) / rate, range(len(envelope)), envelope)
    )


def simulate_echo(far, seed=0, delay=0.04, rate=SAMPLE_RATE):
    time = np.arange(int(0.06 * rate)) / rate
    response = np.random.default_rng(seed).standard_normal(len(time)) * np.exp(-time / 0.01)
    response[0] = 25
    path = np.r_[np.zeros(round(delay * rate)), response / np.linalg.norm(response)]
    return fftconvolve(far, path)[: len(far)]


def generate_speech(seed, seconds=8, rate=SAMPLE_RATE):
    """Voiced syllables: a gliding pulse train with aspiration, through three random formants."""
    rng, syllables = np.random.default_rng(seed), []
    base_pitch = rng.uniform(90, 220)
    while sum(map(len, syllables)) < seconds * rate:
        size = int(rng.uniform(0.12, 0.3) * rate)
        pitch = base_pitch * np.linspace(*rng.uniform(0.8, 1.25, 2), size)
        samples = np.diff(np.floor(np.cumsum(pitch / rate)), prepend=0)
        samples += 0.02 * rng.standard_normal(size)
        for frequency in rng.uniform([300, 900, 2200], [800, 2000, 3400]):
            pole = np.exp(2 * np.pi * (1j * frequency - 80) / rate)
            samples = lfilter([1, -0.6], np.poly([pole, pole.conj()]), samples)
        samples = (samples - samples.mean()) * np.hanning(size) ** 0.5
        syllables.append(rng.uniform(0.02, 0.08) * samples / samples.std())
    return np.concatenate(syllables)[: int(seconds * rate)]


def compute_erle_db(echo, residual, tail_size=2 * SAMPLE_RATE):
    return 10 * np.log10(np.sum(echo[-tail_size:] ** 2) / np.sum(residual[-tail_size:] ** 2))
