"""The peers in C: Intel IPP, CMSIS-DSP, liquid-dsp, and a plain C baseline."""

import ctypes
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cmsisdsp
import numpy as np

_C_FLAGS = "-O3", "-march=native", "-ffast-math"


def _get_pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


@cache
def _build_library(name, *libraries):
    with TemporaryDirectory() as directory:
        source, library_path = Path(__file__).with_name(f"{name}.c"), f"{directory}/{name}.so"
        # Linked separately: with -ffast-math, some linkers make the whole process flush denormals.
        subprocess.run(
            ["cc", *_C_FLAGS, "-w", "-fPIC", "-c", source, "-o", f"{library_path}.o"], check=True
        )
        subprocess.run(
            ["cc", "-shared", f"{library_path}.o", "-o", library_path, *libraries], check=True
        )
        return ctypes.CDLL(library_path)


def _make_c_job(function, x, d, taps, *settings):
    def run_job():
        y = np.zeros_like(d)
        sizes = ctypes.c_long(len(d)), ctypes.c_long(taps)
        function(*map(_get_pointer, (x, d, y)), *sizes, *map(ctypes.c_double, settings))
        return y

    return run_job


def make_c_cim_pnmcc_job(x, d, taps, *, step, width, attraction, attraction_width, eps):
    function, padded = _build_library("cim_pnmcc", "-lm").cim_pnmcc, np.pad(x, (taps - 1, 0))
    return _make_c_job(function, padded, d, taps, step, width, attraction, attraction_width, eps)


def make_liquid_nlms_job(x, d, taps, *, step):
    """liquid-dsp has no regularisation, and does not adapt until its delay line is full."""
    return _make_c_job(_build_library("liquid", "-lliquid").complex_nlms, x, d, taps, step)


def make_liquid_rls_job(x, d, taps, *, forgetting):
    """liquid-dsp starts from eps = 0.1."""
    return _make_c_job(_build_library("liquid", "-lliquid").real_rls, x, d, taps, forgetting)


def make_cmsis_nlms_job(x, d, taps, *, step):
    """CMSIS-DSP's regularisation is float32's epsilon."""

    def run_job():
        state, delay_line = (
            cmsisdsp.arm_lms_norm_instance_f32(),
            np.zeros(taps + len(x), np.float32),
        )
        cmsisdsp.arm_lms_norm_init_f32(state, taps, np.zeros(taps, np.float32), delay_line, step)
        return cmsisdsp.arm_lms_norm_f32(state, x, d, np.zeros_like(d))

    return run_job


@cache
def _load_ipp():
    directory = Path(sys.prefix) / "lib"
    for part in directory.glob("libipps??.so.12"):
        # The wheel lacks the names under which IPP looks for its processor-specific parts.
        if not (link := part.with_name(f"{part.name}.1")).exists():
            link.symlink_to(part.name)
    ctypes.CDLL(directory / "libippcore.so.12", ctypes.RTLD_GLOBAL).ippInit()
    library = ctypes.CDLL(directory / "libipps.so.12")
    library.ippsMalloc_8u.restype = ctypes.c_void_p
    library.ippsGetLibVersion.restype = ctypes.c_void_p
    return library


def get_ipp_code_path():
    """Return IPP's processor code, such as k0 for AVX-512."""
    return ctypes.string_at(_load_ipp().ippsGetLibVersion() + 16, 4).rstrip(b"\0").decode()


def make_ipp_lms_job(x, d, taps, *, step):
    ipp, size = _load_ipp(), ctypes.c_int()
    ipp.ippsFIRLMSGetStateSize_32f(taps, 0, ctypes.byref(size))
    half_step = ctypes.c_float(step / 2)  # IPP doubles the step

    def run_job():
        state, buffer = ctypes.c_void_p(), ctypes.c_void_p(ipp.ippsMalloc_8u(size))
        zeros, y = np.zeros(2 * taps, np.float32), np.zeros_like(d)
        ipp.ippsFIRLMSInit_32f(
            ctypes.byref(state), _get_pointer(zeros), taps, _get_pointer(zeros), 0, buffer
        )
        ipp.ippsFIRLMS_32f(*map(_get_pointer, (x, d, y)), len(d), half_step, state)
        ipp.ippsFree(buffer)
        return y

    return run_job
