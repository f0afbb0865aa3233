"""Constellations at unit power, and their minimum-distance slicer."""

import re
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from tapwise import limits
from tapwise.errors import ParameterError
from tapwise.jit import Kernel
from tapwise.ops import Array, Value, abs2, where
from tapwise.validation import convert_samples, require_finite

_ALIASES = frozendict(bpsk="2psk", qpsk="4qam")
_TABLE_RADIUS = 128  # cells from the origin to the edge of a slicer's table, at most
_TOLERANCE = 0.02  # of the minimum distance: points may be typed with three digits


class Slicer(NamedTuple):
    """The nearest point to each cell of a square grid that is centred on the origin."""

    table: Array  # (side, side), indexed by the real part first
    cells_per_unit: float


def slice_symbol(slicer: Slicer, symbol: Value) -> Value:
    """Return the point nearest to one ``symbol``. NaN maps to a corner of the table."""
    side = len(slicer.table)
    row = _get_cell_index(symbol.real * slicer.cells_per_unit + side / 2, side)
    column = _get_cell_index(symbol.imag * slicer.cells_per_unit + side / 2, side)
    return slicer.table[row, column]


def _get_cell_index(coordinate: float, side: int) -> Value:
    coordinate = where(coordinate > 0, coordinate, 0.0)
    return np.uintp(np.intp(where(coordinate < side - 1.0, coordinate, side - 1.0)))


def _slice_symbols(slicer: Slicer, symbols: Array) -> None:
    for n in range(len(symbols)):
        symbols[n] = slice_symbol(slicer, symbols[n])


_slice_in_place = Kernel(_slice_symbols, allocates=False)


class Constellation:
    """Equiprobable ``points``, scaled to unit mean power.

    Attributes
    ----------
    half_distance
        Half of the minimum distance between points.
    open_eye_error
        The power of Gaussian noise that gives a symbol error rate of about 1%.
    symmetry
        The number of rotations that map the constellation onto itself.
    kurtosis
        ``E|a|⁴``, which is also the dispersion constant of the constant-modulus algorithm.
    is_separable
        Whether the real and imaginary parts are independent, as in square QAM.
    """

    def __init__(self, points: Array) -> None:
        points = points / abs(points).max()
        self.points = points = points / np.sqrt(np.mean(abs2(points)))
        points.flags.writeable = False
        self._tree = KDTree(_split_parts(points))
        self.half_distance = float(self._tree.query(self._tree.data, 2)[0][:, 1].min() / 2)
        self.open_eye_error = self.half_distance**2 / 4
        self.is_real = bool(abs(points.imag).max() < 1e-9)
        self.kurtosis = float(np.mean(abs2(points) ** 2))
        self.radii = np.unique(abs(points).round(6))
        ring_size = np.count_nonzero(abs(points) > self.radii[-1] - _TOLERANCE * self.half_distance)
        self.symmetry = next(
            order
            for order in range(ring_size, 0, -1)
            if ring_size % order == 0 and self.contains(points * np.exp(2j * np.pi / order))
        )
        level_counts = [len(np.unique(part.round(6))) for part in (points.real, points.imag)]
        self.is_separable = level_counts[0] == level_counts[1] == len(points) ** 0.5
        self.slicer = self._build_slicer()

    def contains(self, symbols: Array) -> bool:
        """Whether all ``symbols`` are points of the constellation."""
        distances = self._tree.query(_split_parts(symbols))[0]
        return bool(distances.max() < 2 * _TOLERANCE * self.half_distance)

    def measure_boundary_density(self, symbols: Array) -> float:
        """Return the density of ``symbols`` midway between neighbours over that at the points."""
        pairs = self._tree.query_pairs(2.1 * self.half_distance, output_type="ndarray")
        tree = KDTree(_split_parts(symbols))
        at_midpoints, at_points = (
            tree.query_ball_point(centers, self.half_distance / 2, return_length=True).mean()
            for centers in (self._tree.data[pairs].mean(axis=1), self._tree.data[pairs.ravel()])
        )
        return float(at_midpoints / (at_points + 1e-9))

    def decide(self, symbols: Array) -> Array:
        """Return the nearest point to each of ``symbols``."""
        decisions = np.array(symbols, np.complex64, order="C")
        _slice_in_place(self.slicer, decisions.reshape(-1))
        return decisions

    def _build_slicer(self) -> Slicer:
        """Tabulate the decisions: exactly for square QAM and PAM, otherwise to 1% of the peak."""
        coordinates = self._tree.data[:, : 1 if self.is_real else 2] / self.half_distance
        peak = self.radii[-1]
        if np.allclose(coordinates % 2, 1) and peak < _TABLE_RADIUS * self.half_distance:
            # Cell edges lie on the decision boundaries, except in the missing corners of a cross.
            extent = round(abs(coordinates).max()) + 4
            divisor = 1 if self.is_separable or self.is_real else max(_TABLE_RADIUS // extent, 1)
            cell_size, radius = self.half_distance / divisor, extent * divisor
        else:
            cell_size, radius = 1.5 * peak / _TABLE_RADIUS, _TABLE_RADIUS
        centers = (np.arange(-radius, radius) + 0.5) * cell_size
        indices = self._tree.query(_split_parts(centers[:, None] + 1j * centers))[1]
        return Slicer(self.points[indices].astype(np.complex64), 1 / cell_size)


def _split_parts(values: Array) -> Array:
    return np.stack([values.real, values.imag], axis=-1)


def resolve_constellation(constellation: str | ArrayLike) -> Constellation:
    """Return the constellation with a name such as ``"16qam"``, or with the given points."""
    if isinstance(constellation, str):
        return _create_named(re.sub(r"[-_ ]", "", constellation.lower()))
    points = convert_samples("constellation", constellation, complex).ravel()
    require_finite("constellation", points)
    _require_order(len(points))
    if len(np.unique(points)) < len(points):
        raise ParameterError("constellation has duplicate points; list each point once")
    scaled = points / abs(points).max()
    if abs(scaled.mean()) > 0.05 * scaled.std():
        raise ParameterError(
            f"constellation has the mean {points.mean():.3g}, which cannot be distinguished from"
            " a DC offset; subtract it from the points"
        )
    return Constellation(points)


@lru_cache(maxsize=16)
def _create_named(name: str) -> Constellation:
    match = re.fullmatch(r"(\d{0,9})(psk|qam|pam)(\d{0,9})", _ALIASES.get(name, name))
    if match is None or bool(match[1]) == bool(match[3]):
        raise ParameterError(
            f"unknown constellation {name!r}; use bpsk, qpsk, a name such as 8psk, 16qam or pam4,"
            " or an array of points"
        )
    order, family = int(match[1] or match[3]), match[2]
    _require_order(order)
    if family == "pam" or (family, order) == ("psk", 2):
        return Constellation(np.arange(1 - order, order, 2) + 0j)
    if family == "psk":
        return Constellation(np.exp(2j * np.pi * np.arange(order) / order))
    if order.bit_count() != 1 or order in (2, 8):
        raise ParameterError(
            f"{name} has no standard layout; use an order of 4, 16, 32, 64 or a higher power of"
            " two, or pass the points"
        )
    # A cross constellation is a square of 9/8 as many points without its corners.
    is_square = isqrt(order) ** 2 == order
    side = isqrt(order if is_square else order * 9 // 8)
    levels = np.arange(1 - side, side, 2)
    points = (levels[:, None] + 1j * levels).ravel()
    is_corner = np.minimum(abs(points.real), abs(points.imag)) > 2 * side / 3
    return Constellation(points if is_square else points[~is_corner])


def _require_order(order: int) -> None:
    if not 2 <= order <= limits.MAX_CONSTELLATION_POINTS:
        raise ParameterError(
            f"constellation must have 2 to {limits.MAX_CONSTELLATION_POINTS} points, not {order}"
        )
