"""Batches against a loop over single filters, against vectorised NumPy, and on two threads."""

import numpy as np

import tapwise as tw
from benchmarks.harness import Table, fastest

MEMBER_COUNT = 64
ALGORITHMS = {"nlms": tw.nlms(), "cim_pnmcc": tw.cim_pnmcc(), "rls": tw.rls()}


def make_signals(member_count, length, dtype="float64"):
    x, noise = np.random.default_rng(0).standard_normal((2, member_count, length)).astype(dtype)
    return x, 0.5 * np.roll(x, 1, axis=1) + 0.01 * noise


def compare_with_loop(name, taps, dtype="float64", member_count=MEMBER_COUNT):
    x, d = make_signals(member_count, 2000, dtype)
    batch = tw.Filter(ALGORITHMS[name], taps, dtype=dtype, batch=member_count, threads=1)
    filters = [tw.Filter(ALGORITHMS[name], taps, dtype=dtype) for _ in x]
    batched, looped = fastest(
        lambda: batch.process(x, d),
        lambda: [f.process(*pair) for f, *pair in zip(filters, x, d, strict=True)],
    )
    times = 1e9 * batched / d.size, 1e9 * looped / d.size
    return [name, dtype, taps, member_count, *times, looped / batched]


def compare_with_numpy(taps, member_count=1000, step=0.5, eps=1e-6):
    x, d = (signal.T.copy() for signal in make_signals(member_count, 100))

    def run_tapwise():
        for samples, targets in zip(x, d, strict=True):
            batch.process(samples, targets)

    def run_numpy():
        for samples, targets in zip(x, d, strict=True):
            line[1:], line[0] = line[:-1], samples
            error = targets - np.einsum("ij,ij->j", weights, line)
            weights[...] += step * error / (np.einsum("ij,ij->j", line, line) + eps) * line

    def run_numpy_by_rows():
        for samples, targets in zip(x, d, strict=True):
            rows[:, 1:], rows[:, 0] = rows[:, :-1], samples
            error = targets - np.vecdot(row_weights, rows)
            row_weights[...] += (step * error / (np.vecdot(rows, rows) + eps))[:, None] * rows

    batch = tw.Filter(tw.nlms(step=step, eps=eps), taps, batch=member_count, threads=1)
    weights, line = np.zeros((2, taps, member_count))
    row_weights, rows = np.zeros((2, member_count, taps))
    run_tapwise(), run_numpy(), run_numpy_by_rows()
    np.testing.assert_allclose([weights.T, row_weights], [batch.weights] * 2, atol=1e-9)
    times = [1e6 * time / len(x) for time in fastest(run_tapwise, run_numpy, run_numpy_by_rows)]
    return [taps, *times, min(times[1:]) / times[0]]


def compare_threads(name, taps):
    x, d = make_signals(256, 16_000 * 16 // taps)
    one, two = (tw.Filter(ALGORITHMS[name], taps, batch=len(x), threads=n) for n in (1, 2))
    serial, parallel = fastest(lambda: one.process(x, d), lambda: two.process(x, d))
    return [name, taps, 1e9 * serial / d.size, 1e9 * parallel / d.size, serial / parallel]


def run():
    cases = [(name, taps) for name in ("nlms", "cim_pnmcc") for taps in (4, 16, 64, 256, 1024)]
    cases += [("nlms", 16, "float32"), ("nlms", 16, "float64", 4), ("rls", 16)]
    columns = "recipe", "dtype", "taps", "members", "batch", "loop", "ratio"
    rows = [compare_with_loop(*case) for case in cases]
    yield Table("A batch against a loop over filters", columns, rows, "Nanoseconds a sample.")
    rows = [compare_with_numpy(taps) for taps in (4, 16, 64)]
    columns = (
        "taps",
        "tapwise",
        "NumPy, members last",
        "NumPy, members first",
        "ratio to the faster",
    )
    yield Table("1000 NLMS filters, one sample a call", columns, rows, "Microseconds a call.")
    rows = [compare_threads(*case) for case in (("nlms", 16), ("cim_pnmcc", 16), ("nlms", 256))]
    columns = "recipe", "taps", "one thread", "two threads", "ratio"
    yield Table("256 filters on two threads", columns, rows, "Nanoseconds a sample.")
