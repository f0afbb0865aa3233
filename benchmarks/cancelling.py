"""How much `cancel` and `remove_hum` remove from real recordings, and how little they distort."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import soundfile
from scipy.signal import fftconvolve, filtfilt, find_peaks, iirnotch, periodogram

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table
from tapwise.metrics import decibels, reduction_db

STREAMED_SECONDS, STREAMED_RATE, STREAMED_TAPS = 120, 48_000, 1024


def run() -> Iterator[Table]:
    yield measure_streaming()
    if RECORDINGS.is_dir():
        yield from (measure_radio(), measure_speech(), measure_hum(), measure_foetal_ecg())


def measure_radio() -> Table:
    tx, rx = (np.load(RECORDINGS / f"fullduplex/{name}.npy") for name in ("tx", "rx"))
    x, d = (
        np.loadtxt(RECORDINGS / f"amplifier/test_{name}.csv", delimiter=",", skiprows=1) @ [1, 1j]
        for name in ("input", "output")
    )
    models = {
        "default (linear)": None,
        "memory_polynomial(rls(), order=7)": tw.memory_polynomial(tw.rls(), order=7),
        "the same, conjugate=True": tw.memory_polynomial(tw.rls(), order=7, conjugate=True),
    }
    rows = []
    for name, model in models.items():
        duplex, amplifier = (
            tw.cancel(tx, rx, algorithm=model),
            tw.cancel(x, d, algorithm=model),
        )
        figures = duplex.final_reduction_db, -amplifier.reduction_db, -amplifier.final_reduction_db
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    columns = "Model", "Full duplex, last tenth", "Amplifier error", "Amplifier, last tenth"
    return Table("Radio, dB", columns, rows, "Taps, delay and offset are found, not given.")


def measure_speech() -> Table:
    """Speech under interference of the same power, beside NLMS at its best step."""
    rng = np.random.default_rng(0)
    speech, talker = (_read_speech(name) for name in ("codec2_all", "codec2_vk5qi"))
    noise, ramp = rng.standard_normal(len(speech)), np.linspace(0, 1, len(speech))
    first, second = rng.standard_normal((2, 200)) * np.exp(-np.arange(200) / 40)

    def apply_path(path, signal):
        return fftconvolve(signal, path)[: len(signal)]

    cases = {
        "Noise": (noise, apply_path(first, noise)),
        "Another talker": (talker, apply_path(first, talker)),
        "Noise, the path jumps": (
            noise,
            np.where(ramp < 0.4, *(apply_path(p, noise) for p in (first, second))),
        ),
        "Noise, the level oscillates": (
            noise,
            apply_path(first, noise) * (1 + 0.3 * np.sin(12 * ramp)),
        ),
    }
    rows = []
    for name, (x, interference) in cases.items():
        d = speech + interference / interference.std()
        baselines = (
            tw.cancel(x, d, taps=200, delay=0, algorithm=tw.nlms(step=step))
            for step in (0.003, 0.01, 0.03, 0.1, 0.3)
        )
        best = max(reduction_db(speech, baseline.cleaned - speech) for baseline in baselines)
        ours = reduction_db(speech, tw.cancel(x, d).cleaned - speech)
        rows.append([name, f"{ours:.1f}", f"{best:.1f}"])
    columns = "Interference", "Default", "NLMS, given the lags, best of five steps"
    return Table("Speech over all that differs from it, dB (0 before)", columns, rows)


def measure_hum() -> Table:
    ecg, rate = np.loadtxt(RECORDINGS / "records/ecg50hz.dat"), 1000
    notched = filtfilt(*iirnotch(49.95, 30, rate), ecg)
    frequencies, before = periodogram(ecg, rate, "hann")
    near, heart = np.abs(frequencies - 50) < 0.5, frequencies < 40
    rows = []
    for name, cleaned in (
        ("remove_hum", tw.remove_hum(ecg, sample_rate=rate).cleaned),
        ("Notch, Q 30", notched),
    ):
        after, change = (periodogram(part, rate, "hann")[1] for part in (cleaned, cleaned - ecg))
        reduction = decibels(before[near].sum() / after[near].sum())
        rows.append(
            [name, f"{reduction:.1f}", f"{decibels(change[heart].sum() / before[heart].sum()):.1f}"]
        )
    return Table(
        "ECG with hum, dB", ["Method", "Reduction, 49.5 to 50.5 Hz", "Change below 40 Hz"], rows
    )


def measure_foetal_ecg() -> Table:
    leads = np.array((RECORDINGS / "records/foetal_ecg.dat").read_text().split(), float)
    _, abdomen, *_, chest_1, chest_2, chest_3 = leads.reshape(-1, 9).T
    cleaned = tw.cancel([chest_1, chest_2, chest_3], abdomen).cleaned
    mother = _find_beats(chest_3)
    rows = [
        [name, len(_find_beats(signal)), f"{np.median(np.abs(signal[mother])):.1f}"]
        for name, signal in (("Abdominal lead 1", abdomen), ("Cleaned", cleaned))
    ]
    columns = "Signal", "Beats", "Median magnitude at the mother's beats"
    return Table("Foetal ECG", columns, rows, f"The chest shows {len(mother)} beats.")


def measure_streaming() -> Table:
    """In a process of its own, so that the peak of memory is this job's."""
    start = time.perf_counter()
    command = "from benchmarks.cancelling import stream_recording; print(*stream_recording())"
    process = subprocess.run([sys.executable, "-c", command], capture_output=True, check=True)
    time_ratio = (time.perf_counter() - start) / STREAMED_SECONDS
    removed_db, peak_mb = map(float, process.stdout.split())
    title = f"{STREAMED_SECONDS} s at {STREAMED_RATE} Hz with {STREAMED_TAPS} taps, streamed"
    row = [f"{removed_db:.1f}", f"{peak_mb:.0f}", f"{time_ratio:.3f}"]
    return Table(title, ["Reduction, dB", "Peak memory, MB", "Time over duration"], [row])


class PeriodicSource:
    """A source that repeats some samples, to stand for a long file."""

    def __init__(self, samples: np.ndarray, length: int) -> None:
        self._samples, self.shape, self.dtype = samples, (length,), samples.dtype

    def __getitem__(self, index: tuple[object, slice]) -> np.ndarray:
        return self._samples.take(np.arange(*index[-1].indices(*self.shape)), mode="wrap")


def stream_recording(seconds: int = STREAMED_SECONDS) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 10 * STREAMED_RATE))
    path = rng.standard_normal(STREAMED_TAPS) * np.exp(-np.arange(STREAMED_TAPS) / 300) / 12
    d = np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(path, len(x))) + 0.01 * noise
    x, d = (PeriodicSource(samples, seconds * STREAMED_RATE) for samples in (x, d))
    result = tw.cancel(x, d, taps=STREAMED_TAPS, sink=lambda block: None)
    return result.reduction_db, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _read_speech(name: str) -> np.ndarray:
    samples = soundfile.read(RECORDINGS / f"speech/{name}.wav", frames=80_000)[0]
    return (samples - samples.mean()) / samples.std()


def _find_beats(lead: np.ndarray) -> np.ndarray:
    magnitude = np.abs(lead)
    return find_peaks(magnitude, height=0.6 * magnitude.max(), distance=50)[0]
