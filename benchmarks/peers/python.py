"""The peers in Python. padasip's regressor matrix is built outside the timed job."""

import adafilt
import numpy as np
import padasip
import pyroomacoustics
from numpy.lib.stride_tricks import sliding_window_view


def build_regressors(x, taps):
    return sliding_window_view(np.pad(x, (taps - 1, 0)), taps).copy()


def make_padasip_job(name, x, d, taps, **options):
    filter_class, rows = getattr(padasip.filters, f"Filter{name}"), build_regressors(x, taps)
    return lambda: filter_class(taps, w="zeros", **options).run(d, rows)[0]


def make_padasip_stepwise_job(x, d, taps, *, predict, **options):
    samples = list(zip(d.tolist(), build_regressors(x, taps), strict=True))

    def run_job():
        f = padasip.filters.FilterNLMS(taps, w="zeros", **options)
        for target, row in samples:
            if predict:
                f.predict(row)
            f.adapt(target, row)
        return f.w[::-1]

    return run_job


def make_pyroomacoustics_job(name, x, d, taps, **options):
    """pyroomacoustics returns no output, so the job returns the final weights."""
    samples = list(zip(x.tolist(), d.tolist(), strict=True))

    def run_job():
        f = getattr(pyroomacoustics.adaptive, name)(taps, **options)
        for sample, target in samples:
            f.update(sample, target)
        return f.w

    return run_job


def make_adafilt_rls_job(x, d, taps, *, eps):
    """adafilt's Kalman filter equals RLS with a forgetting factor of 1."""

    def run_job():
        options = {"initial_covariance": 1 / eps, "meas_noise_var": 1, "proc_noise_var": 0}
        f = adafilt.RLSFilter(taps, alpha=1, **options)
        for sample, target in zip(x[:, None], d[:, None], strict=True):
            f.adapt(sample, target - f.filt(sample))
        return f.w

    return run_job
