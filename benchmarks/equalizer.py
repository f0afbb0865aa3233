"""The equaliser: its speed beside OptiCommPy, and its SNR beside trained least squares."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from optic.dsp.equalization import mimoAdaptEqualizer
from optic.utils import parameters
from scipy.io import loadmat

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table, fastest
from tapwise.jit.vectors import aligned_zeros
from tapwise.tasks.equalize.butterfly import LmsStep, run_butterfly
from tapwise.tasks.equalize.constellation import resolve_constellation
from tapwise.tasks.equalize.detector import CMA, Detector
from tapwise.tasks.equalize.layout import TapLayout
from tests.links import compute_trained_snr, create_qam, measure_snr, simulate_link

_SPEED_SYMBOLS = 1 << 18
_STEP = 1e-4
_CHANNEL_COUNT = 400
_simulate_optical_link = partial(
    simulate_link, channels=2, rolloff=0.1, paths=[(0, 1)], linewidth=6e-6
)


def _run_peer(received: np.ndarray, taps: int, domain: str) -> np.ndarray:
    settings = parameters()
    settings.nTaps, settings.mu, settings.alg, settings.M = taps, [_STEP], ["cma"], 4
    settings.SpS, settings.domain, settings.prgsBar = 2, domain, False
    return mimoAdaptEqualizer(received.T, settings)


def _run_cma_loop(received: np.ndarray, taps: int) -> np.ndarray:
    """Run what the peer does: CMA from centre taps, with no acquisition, PLL or lock test."""
    layout, qpsk = TapLayout(taps, 2, 2), resolve_constellation("qpsk")
    count = received.shape[1] // 2 - layout.frame_count
    weights = aligned_zeros(4 * 64, np.float32)
    weights[taps - 1] = weights[2 * 64 + taps] = 1
    symbols, decisions = np.empty((2, 2, count), np.complex64)
    detector = Detector(
        CMA, qpsk.slicer, qpsk.radii, 1.0, (0.5, 0.5), 0.0, np.zeros((2, 0), np.complex64),
        np.array([[1, 1, 0j]] * 2), symbols, decisions,
    )  # fmt: skip
    run_butterfly(
        layout.build_planar_line(received), layout.get_first_offset(count), layout.stride,
        layout.size, weights, LmsStep(_STEP, False, 0.0), np.zeros(2, complex), detector,
    )  # fmt: skip
    return symbols


def measure_speed(symbol_count: int = _SPEED_SYMBOLS) -> Table:
    received = _simulate_optical_link(create_qam(4), symbol_count).received.astype(np.complex64)
    rows = []
    for taps in (15, 31):
        seconds = fastest(
            partial(_run_peer, received, taps, "time"),
            partial(_run_peer, received, taps, "freq"),
            partial(_run_cma_loop, received, taps),
            partial(tw.equalize, received, "qpsk", 2, taps=taps),
        )
        times = [1e9 * each / symbol_count for each in seconds]
        rows.append([taps, *times, times[0] / times[2], times[0] / times[3]])
    return Table(
        "2×2 butterfly, ns per pair of symbols",
        [
            "Taps", "OptiCommPy CMA", "Its block CMA", "tapwise CMA loop", "tw.equalize",
            "Speed-up, loop", "Speed-up, whole call",
        ],
        rows,
        "The loop runs OptiCommPy's per-symbol update, and also slices and cancels DC. The call"
        " also acquires, recovers the carrier and the clock, tunes its steps and tests the lock.",
    )  # fmt: skip


def measure_links(channel_count: int = _CHANNEL_COUNT) -> Table:
    rows = []
    for order, snr_db in ((4, 12), (16, 18)):
        losses, unlocked_count, singular_count = [], 0, 0
        for seed in range(channel_count):
            dgd = np.random.default_rng(seed).uniform(0, 2)
            link = _simulate_optical_link(
                create_qam(order), 16384, seed=seed, snr_db=snr_db, dgd=dgd
            )
            result = tw.equalize(link.received, f"{order}qam", 2)
            if result.locked_ranges != ((0, result.symbol_count),):
                unlocked_count += 1
                continue
            ratios, sources = zip(
                *(measure_snr(y, link.symbols) for y in result.symbols), strict=True
            )
            singular_count += sources[0] == sources[1]
            losses.append(compute_trained_snr(link, 31) - np.mean(ratios))
        counts = channel_count, unlocked_count, singular_count
        rows.append([f"{order}-QAM at {snr_db} dB", *counts, np.mean(losses), np.max(losses)])
    return Table(
        "Blind default on random dual-polarisation links",
        ["Signal", "Links", "Not locked throughout", "One source twice", "Mean loss, dB", "Worst"],
        rows,
        "The loss is to 31-tap least squares that is given every symbol and the true carrier.",
    )


def measure_recording() -> Table:
    received, sent = loadmat(RECORDINGS / "equalizer" / "arof_16qam.mat")["dataToSave"].T
    rows = []
    for name, training in (("Blind", None), ("1000 training symbols", sent[:1000])):
        symbols = tw.equalize(received, "16qam", 1, training=training).symbols
        rails = (measure_snr(rail, [sent.real, sent.imag]) for rail in (symbols.real, symbols.imag))
        rows.append([name, *(ratio for ratio, _ in rails)])
    return Table("16-QAM radio over fibre, SNR in dB", ["Start", "I", "Q"], rows)


def run() -> Iterator[Table]:
    yield measure_speed()
    yield measure_links()
    if RECORDINGS.is_dir():
        yield measure_recording()
