"""Signal sources, read in blocks so that a recording need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tapwise import limits
from tapwise.errors import DataError
from tapwise.labels import unwrap_labels
from tapwise.validation import convert_samples, require_finite

BLOCK_SIZE = 1 << 16  # samples per read

type ProgressCallback = Callable[[float], None]  # receives the completed fraction
type Sink = Callable[[NDArray[Any]], None]  # receives an output signal, block by block


@runtime_checkable
class SignalSource(Protocol):
    """Samples with random access as ``source[..., start:stop]``, like an array's.

    An optional attribute ``gaps`` lists the sample indices at which a new contiguous run starts.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: Any, /) -> NDArray[Any]: ...


type SignalLike = ArrayLike | SignalSource


@dataclass(frozen=True, eq=False)
class ComputedSource:
    """A `SignalSource` whose samples ``start:stop`` are computed by ``read(start, stop)``."""

    read: Callable[[int, int], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    gaps: tuple[int, ...] = ()

    def __getitem__(self, index: tuple[Any, slice], /) -> NDArray[Any]:
        start, stop, _ = index[-1].indices(self.shape[-1])
        return self.read(start, stop)


def as_source(name: str, values: SignalLike) -> SignalSource:
    """Validate ``values`` as a source of shape ``(samples,)`` or ``(channels, samples)``.

    Arrays and sources are not copied. Lists and objects with ``__array__`` are converted.
    ``name`` identifies the argument in error messages.
    """
    values = unwrap_labels(values)
    sliceable = (
        isinstance(values, np.ndarray)
        or hasattr(values, "gaps")
        or not hasattr(values, "__array__")
    )
    source = (
        values if sliceable and isinstance(values, SignalSource) else convert_samples(name, values)
    )
    shape = source.shape
    if len(shape) not in (1, 2):
        raise DataError(f"{name} must have shape (samples,) or (channels, samples), not {shape}")
    if 0 in shape:
        raise DataError(f"{name} is empty; it needs samples")
    if len(shape) == 2 and shape[0] > min(shape[1], limits.MAX_CHANNELS):
        raise DataError(
            f"{name} has {shape[0]} channels of {shape[1]} samples; time is the last axis,"
            f" so pass {name}.T, with at most {limits.MAX_CHANNELS} channels"
        )
    convert_samples(name, source[..., :1])  # rejects non-numeric dtypes
    return source


def select_channel(source: SignalSource, index: int) -> SignalSource:
    """Return channel ``index`` of ``source`` as a source of shape ``(samples,)``."""
    if len(source.shape) == 1:
        return source
    if isinstance(source, np.ndarray):
        return source[index]
    return ComputedSource(
        lambda start, stop: source[..., start:stop][index],
        source.shape[1:],
        source.dtype,
        tuple(getattr(source, "gaps", ())),
    )


def count_channels(source: SignalSource) -> int:
    return source.shape[0] if len(source.shape) == 2 else 1


def read_block(name: str, source: SignalSource, start: int, stop: int) -> NDArray[Any]:
    """Copy samples ``start:stop`` as float64 or complex128; raise if any is not finite.

    The range may extend past either end of ``source``, which is then zero-padded.
    """
    block = np.zeros((*source.shape[:-1], stop - start), complex if is_complex(source) else float)
    first, last = max(start, 0), min(stop, source.shape[-1])
    if first < last:
        samples = convert_samples(name, source[..., first:last])
        require_finite(name, samples, first)
        block[..., first - start : last - start] = samples
    return block


def read_centered(
    name: str, source: SignalSource, start: int, stop: int, offset: ArrayLike | None = None
) -> NDArray[Any]:
    """Read ``start:stop`` as ``(channels, samples)`` and subtract ``offset``.

    ``offset`` defaults to each channel's mean over the range. The zero padding past either end of
    ``source`` stays zero; otherwise the offset would become a step.
    """
    block = np.atleast_2d(read_block(name, source, start, stop))
    recorded = block[:, max(-start, 0) : max(source.shape[-1] - start, 0)]
    if recorded.size:
        recorded -= recorded.mean(axis=-1, keepdims=True) if offset is None else offset
    return block


def is_complex(*sources: SignalSource) -> bool:
    return any(source.dtype.kind == "c" for source in sources)


def iter_block_ranges(start: int, stop: int, size: int = BLOCK_SIZE) -> Iterator[tuple[int, int]]:
    """Yield consecutive ranges of at most ``size`` samples that cover ``start:stop``."""
    for first in range(start, stop, size):
        yield first, min(first + size, stop)


def scale_progress(
    progress: ProgressCallback | None, start: float, stop: float
) -> ProgressCallback:
    """Return a callback that maps a stage's 0 to 1 onto ``start`` to ``stop`` of ``progress``."""

    def report_progress(fraction: float) -> None:
        if progress is not None:
            progress(start + (stop - start) * fraction)

    return report_progress
