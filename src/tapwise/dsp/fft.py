"""An FFT for compiled loops, for fast convolution of short blocks.

A library call spends longer on planning and allocation than on a transform of 256 samples. This
one does neither, and each stage is one SIMD loop.

It evaluates ``size`` complex samples, as a polynomial, at the roots of ``z**size == 1j``. A
product of spectra is then a right-angle circular convolution: the wrapped part is multiplied by
``1j``, and overlap-save discards it. A *frame* holds the real parts, then the imaginary parts. A
real signal of ``2 * size`` samples is such a frame without conversion, and has ``size`` bins,
evenly spaced between zero and the Nyquist frequency.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tapwise.jit.vectors import aligned_zeros, cast, get_register_width, load, make_complex, store
from tapwise.ops import Value, conj

FFT_LANES = get_register_width(np.float32)
SMALLEST_SIZE = 32  # two vectors on any processor

_LANE_STAGES = FFT_LANES.bit_length() - 1  # the first stages, whose period is shorter than a vector


class FftPlan(NamedTuple):
    twiddles: NDArray[Any]  # for each stage in turn, one period of its factors, split like frames
    order: NDArray[np.uint32]  # the index of each bin in the last stage's output
    frequencies: NDArray[Any]  # in radians per sample; signs alternate for a real signal
    work: NDArray[Any]  # two frames, which the stages write in turn
    stages: int


def allocate_aligned(*shape: int, dtype: DTypeLike) -> NDArray[Any]:
    return aligned_zeros(int(np.prod(shape)), dtype).reshape(shape)


def create_fft_plan(size: int, dtype: Any) -> FftPlan:
    """Return a plan for `size` bins, a power of two, and signals of `dtype`."""
    shared = _compute_shared_plan(size, np.dtype(dtype))
    return shared._replace(work=allocate_aligned(2, 2 * size, dtype=shared.twiddles.dtype))


@lru_cache(maxsize=8)
def _compute_shared_plan(size: int, dtype: np.dtype[Any]) -> FftPlan:
    """Compute the tables, which nothing writes, with no work array."""
    real_dtype = np.finfo(dtype).dtype
    angles, periods = np.array([np.pi / 2]), []
    while len(angles) < size:  # z^2m - c splits into z^m - sqrt(c) and z^m + sqrt(c)
        factors = np.resize(np.exp(0.5j * angles), max(len(angles), FFT_LANES)).reshape(
            -1, FFT_LANES
        )
        periods.append(np.hstack([factors.real, factors.imag]).ravel())
        halves = angles.reshape(-1, 1 if len(angles) < FFT_LANES else FFT_LANES) / 2
        angles = np.hstack([halves, halves + np.pi]).ravel()
    frequencies = np.pi - (angles + np.pi) % (2 * np.pi)
    order = np.argsort(np.abs(frequencies) if dtype == real_dtype else frequencies)
    twiddles = allocate_aligned(sum(map(len, periods)), dtype=real_dtype)
    return FftPlan(
        twiddles=np.concatenate(periods, out=twiddles),
        order=order.astype(np.uint32),
        frequencies=frequencies[order].astype(real_dtype),
        work=np.empty(0),
        stages=len(periods),
    )


def compute_fft(plan: FftPlan, frame: NDArray[Any], spectrum: NDArray[Any]) -> None:
    """Write the transform of `frame` to `spectrum`, in order of frequency."""
    size, source, stage, pass_count = len(spectrum), frame, 0, 0
    while stage < plan.stages:
        target = plan.work[pass_count & 1]
        if stage < _LANE_STAGES:
            _run_lane_stage(plan, stage, source, target.view(spectrum.dtype))
        elif (plan.stages - stage) & 1:
            _run_radix_2(plan, stage, source, target)
        else:
            _run_radix_4(plan, stage, source, target)
            stage += 1
        source, stage, pass_count = target, stage + 1, pass_count + 1
    for k in range(size):
        index = np.intp(plan.order[k])
        store(spectrum, k, make_complex(load(source, index, 1), load(source, size + index, 1)))


def compute_inverse_fft(plan: FftPlan, spectrum: NDArray[Any], frame: NDArray[Any]) -> None:
    """Write the inverse of `compute_fft` to `frame`."""
    size, source, stage, pass_count = len(spectrum), plan.work[1], plan.stages - 1, 0
    scale = cast(1 / size, frame[0])
    for k in range(size):
        index, value = np.intp(plan.order[k]), load(spectrum, k, 1)
        store(source, index, value.real * scale)
        store(source, size + index, value.imag * scale)
    while stage >= 0:
        target = plan.work[pass_count & 1] if stage else frame
        if stage < _LANE_STAGES:
            _invert_lane_stage(plan, stage, source.view(spectrum.dtype), target)
        elif stage == _LANE_STAGES:
            _invert_radix_2(plan, stage, source, target)
        else:
            stage -= 1
            _invert_radix_4(plan, stage, source, target)
        source, stage, pass_count = target, stage - 1, pass_count + 1


def _run_lane_stage(plan: FftPlan, stage: int, source: NDArray[Any], pairs: NDArray[Any]) -> None:
    """Run a stage that interleaves single lanes, by storing to `pairs`, the target as complex."""
    size, twiddle = len(pairs), _load_split(plan.twiddles, 2 * FFT_LANES * stage, FFT_LANES)
    for i in range(0, size // 2, FFT_LANES):
        plus, minus = _load_butterfly(source, i, size, twiddle)
        store(pairs, i, make_complex(plus.real, minus.real))
        store(pairs, size // 2 + i, make_complex(plus.imag, minus.imag))


def _run_radix_2(plan: FftPlan, stage: int, source: NDArray[Any], target: NDArray[Any]) -> None:
    size = len(plan.order)
    for i in range(0, size // 2, FFT_LANES):
        plus, minus = _load_butterfly(source, i, size, _load_twiddle(plan, stage, i))
        _store_split(target, 2 * i, size, plus)
        _store_split(target, 2 * i + FFT_LANES, size, minus)


def _run_radix_4(plan: FftPlan, stage: int, source: NDArray[Any], target: NDArray[Any]) -> None:
    """Run `stage` and the next in one pass over memory."""
    size = len(plan.order)
    for i in range(0, size // 4, FFT_LANES):
        twiddle = _load_twiddle(plan, stage, i)
        low_plus, low_minus = _load_butterfly(source, i, size, twiddle)
        high_plus, high_minus = _load_butterfly(source, size // 4 + i, size, twiddle)
        product = high_plus * _load_twiddle(plan, stage + 1, 2 * i)
        _store_split(target, 4 * i, size, low_plus + product)
        _store_split(target, 4 * i + FFT_LANES, size, low_plus - product)
        product = high_minus * _load_twiddle(plan, stage + 1, 2 * i + FFT_LANES)
        _store_split(target, 4 * i + 2 * FFT_LANES, size, low_minus + product)
        _store_split(target, 4 * i + 3 * FFT_LANES, size, low_minus - product)


def _invert_lane_stage(
    plan: FftPlan, stage: int, pairs: NDArray[Any], target: NDArray[Any]
) -> None:
    size, twiddle = len(pairs), _load_split(plan.twiddles, 2 * FFT_LANES * stage, FFT_LANES)
    for i in range(0, size // 2, FFT_LANES):
        reals, imags = load(pairs, i, FFT_LANES), load(pairs, size // 2 + i, FFT_LANES)
        plus, minus = make_complex(reals.real, imags.real), make_complex(reals.imag, imags.imag)
        _store_inverse_butterfly(target, i, size, plus, minus, twiddle)


def _invert_radix_2(plan: FftPlan, stage: int, source: NDArray[Any], target: NDArray[Any]) -> None:
    size = len(plan.order)
    for i in range(0, size // 2, FFT_LANES):
        plus, minus = _load_split(source, 2 * i, size), _load_split(source, 2 * i + FFT_LANES, size)
        _store_inverse_butterfly(target, i, size, plus, minus, _load_twiddle(plan, stage, i))


def _invert_radix_4(plan: FftPlan, stage: int, source: NDArray[Any], target: NDArray[Any]) -> None:
    size = len(plan.order)
    for i in range(0, size // 4, FFT_LANES):
        plus, minus = _load_split(source, 4 * i, size), _load_split(source, 4 * i + FFT_LANES, size)
        low_plus = plus + minus
        high_plus = (plus - minus) * conj(_load_twiddle(plan, stage + 1, 2 * i))
        plus = _load_split(source, 4 * i + 2 * FFT_LANES, size)
        minus = _load_split(source, 4 * i + 3 * FFT_LANES, size)
        high_minus = (plus - minus) * conj(_load_twiddle(plan, stage + 1, 2 * i + FFT_LANES))
        twiddle = _load_twiddle(plan, stage, i)
        _store_inverse_butterfly(target, i, size, low_plus, plus + minus, twiddle)
        _store_inverse_butterfly(target, size // 4 + i, size, high_plus, high_minus, twiddle)


def _load_twiddle(plan: FftPlan, stage: int, index: int) -> Value:
    """Load factors of a stage after the lane stages; their period is ``2**stage``."""
    period = 1 << stage
    offset = (_LANE_STAGES - 1) * FFT_LANES + period
    return _load_split(plan.twiddles, 2 * (offset + (index & (period - 1))), FFT_LANES)


def _load_butterfly(
    frame: NDArray[Any], index: int, size: int, twiddle: Value
) -> tuple[Value, Value]:
    low, high = _load_split(frame, index, size), _load_split(frame, size // 2 + index, size)
    product = high * twiddle
    return low + product, low - product


def _store_inverse_butterfly(
    frame: NDArray[Any], index: int, size: int, plus: Value, minus: Value, twiddle: Value
) -> None:
    _store_split(frame, index, size, plus + minus)
    _store_split(frame, size // 2 + index, size, (plus - minus) * conj(twiddle))


def _load_split(frame: NDArray[Any], index: int, size: int) -> Value:
    return make_complex(load(frame, index, FFT_LANES), load(frame, size + index, FFT_LANES))


def _store_split(frame: NDArray[Any], index: int, size: int, value: Value) -> None:
    store(frame, index, value.real)
    store(frame, size + index, value.imag)
