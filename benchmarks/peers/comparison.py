"""Times tapwise against peers, after checking that their results are equal."""

from statistics import geometric_mean

import numpy as np
from scipy.signal import oaconvolve

import tapwise as tw
from benchmarks.harness import Table, fastest


def make_signals(samples, taps, dtype=float, active=4):
    """Return white x, and d from a system with ``active`` nonzero taps at 40 dB SNR."""
    rng = np.random.default_rng(taps)
    x, imaginary, noise = rng.standard_normal((3, samples))
    x = (x + 1j * imaginary) / np.sqrt(2) if np.dtype(dtype).kind == "c" else x
    system = np.zeros(taps)
    system[rng.choice(taps, active, replace=False)] = active**-0.5
    return x.astype(dtype), (oaconvolve(x, system)[:samples] + 0.01 * noise).astype(dtype)


def make_output_job(algorithm, x, d, taps, **options):
    """Include the filter's construction, as the peers' jobs do."""
    return lambda: tw.Filter(algorithm, taps, dtype=d.dtype).process(x, d, **options).output


def make_weights_job(algorithm, x, d, taps):
    def run_job():
        f = tw.Filter(algorithm, taps, dtype=d.dtype)
        f.process(x, d)
        return f.weights

    return run_job


def compare_with_peers(title, sizes, make_jobs, note=""):
    """``make_jobs(taps)`` returns the sample count, and each peer's job with the tapwise job."""
    rows, ratios = [], []
    for taps in sizes:
        samples, pairs = make_jobs(taps)
        row, best_peer_time = [], np.inf
        for peer_job, tapwise_job in pairs.values():
            expected = tapwise_job()
            relative_error = np.linalg.norm(peer_job() - expected) / np.linalg.norm(expected)
            if not relative_error < (2e-3 if np.finfo(expected.dtype).bits == 32 else 1e-8):
                row.append("different result")
                continue
            peer_time, tapwise_time = (
                1e9 * time / samples for time in fastest(peer_job, tapwise_job)
            )
            row.append(peer_time)
            if peer_time < best_peer_time:
                best_peer_time, paired_time = peer_time, tapwise_time
        if best_peer_time < np.inf:
            ratios.append(best_peer_time / paired_time)
        rows.append(
            [taps, *row, *((paired_time, ratios[-1]) if best_peer_time < np.inf else ("", ""))]
        )
    summary = f"Nanoseconds a sample. Geometric mean of the ratios: {geometric_mean(ratios):.2f}."
    return Table(
        title, ["taps", *pairs, "tapwise", "times faster"], rows, f"{summary} {note}".strip()
    )
