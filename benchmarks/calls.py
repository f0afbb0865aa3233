"""The cost of a call: one sample at a time, and short blocks."""

import numpy as np

import tapwise as tw
from benchmarks.harness import Table, fastest
from benchmarks.peers import python
from benchmarks.peers.comparison import compare_with_peers, make_signals

NLMS = tw.nlms(step=0.5, eps=0)


def make_single_sample_cases(style):
    def build_cases(taps):
        x, d = make_signals(20_000, taps)
        samples = list(zip(x.tolist(), d.tolist(), strict=True))
        if style == "arrays":
            samples = list(zip(x[:, None], d[:, None], strict=True))

        def run_tapwise():
            f = tw.Filter(NLMS, taps)
            if style == "predict":
                for sample, target in samples:
                    f.predict(sample)
                    f.update(target)
            else:
                for sample, target in samples:
                    f.process(sample, target)
            return f.weights

        padasip = python.make_padasip_stepwise_job(
            x, d, taps, predict=style == "predict", mu=0.5, eps=0
        )
        pyroom = python.make_pyroomacoustics_job("NLMS", x, d, taps, mu=0.5)
        return len(d), {"padasip": (padasip, run_tapwise), "pyroomacoustics": (pyroom, run_tapwise)}

    return build_cases


def measure_block_overhead():
    rows = []
    for name, algorithm in {"nlms": tw.nlms(), "cim_pnmcc": tw.cim_pnmcc()}.items():
        for dtype in ("float32", "float64"):
            x, d = make_signals(1 << 16, 256, dtype)
            f = tw.Filter(algorithm, 256, dtype=dtype)
            chunks = list(zip(np.split(x, 256), np.split(d, 256), strict=True))
            whole, split = fastest(
                lambda f=f, x=x, d=d: f.process(x, d),
                lambda f=f, chunks=chunks: [f.process(*chunk) for chunk in chunks],
            )
            rows.append([name, dtype, 1e9 * whole / len(d), 1e9 * split / len(d), split / whole])
    columns = "recipe", "dtype", "whole signal", "in blocks", "ratio"
    return Table("Blocks of 256 samples, 256 taps", columns, rows, "Nanoseconds a sample.")


def run():
    yield compare_with_peers(
        "One sample a call, as numbers", (16, 256), make_single_sample_cases("numbers")
    )
    yield compare_with_peers(
        "One sample a call, as arrays", (16, 256), make_single_sample_cases("arrays")
    )
    note = "pyroomacoustics only updates, and padasip is handed its regressors."
    yield compare_with_peers(
        "predict, then update", (16, 256), make_single_sample_cases("predict"), note
    )
    yield measure_block_overhead()
