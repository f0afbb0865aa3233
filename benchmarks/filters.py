"""Throughput of the time-domain filters on whole signals, against each peer."""

from functools import partial

import numpy as np

import tapwise as tw
from benchmarks.peers import compiled, python
from benchmarks.peers.comparison import (
    compare_with_peers,
    make_output_job,
    make_signals,
    make_weights_job,
)

CIM_SETTINGS = {
    "step": 0.3,
    "width": 1.0,
    "attraction": 5e-5,
    "attraction_width": 0.02,
    "eps": 0.01,
}


def get_sample_count(taps):
    return min(400_000, 100_000_000 // taps)


def make_lms_jobs(taps):
    x, d = make_signals(get_sample_count(taps), taps, np.float32)
    tapwise_job = make_output_job(tw.lms(step=0.2 / taps), x, d, taps)
    return len(d), {
        "Intel IPP": (compiled.make_ipp_lms_job(x, d, taps, step=0.2 / taps), tapwise_job)
    }


def make_nlms_jobs(taps):
    x, d = make_signals(get_sample_count(taps), taps, np.float32)
    tapwise_job = make_output_job(
        tw.nlms(step=0.5, eps=float(np.finfo(np.float32).eps)), x, d, taps
    )
    return len(d), {"CMSIS-DSP": (compiled.make_cmsis_nlms_job(x, d, taps, step=0.5), tapwise_job)}


def make_cim_pnmcc_jobs(taps, dense=False):
    x, d = make_signals(get_sample_count(taps) // 4, taps, active=taps if dense else 4)
    tapwise_job = make_output_job(tw.cim_pnmcc(**CIM_SETTINGS), x, d, taps)
    return len(d), {
        "plain C": (compiled.make_c_cim_pnmcc_job(x, d, taps, **CIM_SETTINGS), tapwise_job)
    }


def make_python_nlms_jobs(taps):
    x, d = make_signals(50_000, taps)
    return len(d), {
        "padasip": (
            python.make_padasip_job("NLMS", x, d, taps, mu=0.5, eps=0.01),
            make_output_job(tw.nlms(step=0.5, eps=0.01), x, d, taps),
        ),
        "pyroomacoustics": (
            python.make_pyroomacoustics_job("NLMS", x, d, taps, mu=0.5),
            make_weights_job(tw.nlms(step=0.5, eps=0), x, d, taps),
        ),
    }


def make_complex_nlms_jobs(taps):
    x, d = make_signals(get_sample_count(taps) // 4, taps, np.complex64)
    tapwise_job = make_output_job(
        tw.nlms(step=0.5, eps=0), x, d, taps, adapt=np.arange(len(d)) >= taps - 1
    )
    return len(d), {
        "liquid-dsp": (compiled.make_liquid_nlms_job(x, d, taps, step=0.5), tapwise_job)
    }


def make_rls_jobs(taps):
    x, d = make_signals(80_000 // taps, taps)
    float32_signals, algorithm = (
        (x.astype(np.float32), d.astype(np.float32)),
        tw.rls(forgetting=1, eps=0.1),
    )
    pairs = {
        "liquid-dsp": (
            compiled.make_liquid_rls_job(*float32_signals, taps, forgetting=1),
            make_output_job(algorithm, *float32_signals, taps),
        ),
        "pyroomacoustics": (
            python.make_pyroomacoustics_job("RLS", *float32_signals, taps, lmbd=1, delta=0.1),
            make_weights_job(algorithm, *float32_signals, taps),
        ),
        "adafilt": (
            python.make_adafilt_rls_job(x, d, taps, eps=0.1),
            make_weights_job(algorithm, x, d, taps),
        ),
        "padasip": (
            python.make_padasip_job("RLS", x, d, taps, mu=1, eps=0.1),
            make_output_job(algorithm, x, d, taps),
        ),
    }
    return len(d), pairs


def make_apa_jobs(taps):
    x, d = make_signals(10_000, taps)
    peer_job = python.make_padasip_job("AP", x, d, taps, mu=0.5, order=4, ifc=0.01)
    return len(d), {"padasip": (peer_job, make_output_job(tw.apa(order=4, eps=0.01), x, d, taps))}


def run():
    sizes = 24, 25, 37, 65, 100, 256, 501, 1024, 2047, 4096, 16384
    yield compare_with_peers(
        "float32 LMS", sizes, make_lms_jobs, f"IPP ran its {compiled.get_ipp_code_path()} code."
    )
    yield compare_with_peers("float32 NLMS", (24, 100, 256, 1024, 4096), make_nlms_jobs)
    yield compare_with_peers("float64 CIM-PNMCC", (16, 20, 32, 64, 256, 1024), make_cim_pnmcc_jobs)
    yield compare_with_peers(
        "The same on a dense system", (16, 64, 256, 1024), partial(make_cim_pnmcc_jobs, dense=True)
    )
    yield compare_with_peers("float64 NLMS", (16, 256), make_python_nlms_jobs)
    yield compare_with_peers("complex64 NLMS", (16, 64, 256, 1024), make_complex_nlms_jobs)
    yield compare_with_peers(
        "RLS", (16, 64, 256), make_rls_jobs, "liquid-dsp and pyroomacoustics work in float32."
    )
    yield compare_with_peers("float64 affine projection, order 4", (16, 256, 1024), make_apa_jobs)
