"""Descriptions and recipes of algorithms that wrap other algorithms."""

from dataclasses import KW_ONLY, dataclass, replace

from tapwise import limits
from tapwise.algorithms.base import LINEAR, Algorithm, Term, require_algorithm
from tapwise.algorithms.gradient import Gradient
from tapwise.errors import ParameterError
from tapwise.validation import require_in_range, require_integer, require_positive


def _validate_depth(algorithm: Algorithm) -> None:
    if algorithm.depth > limits.MAX_NESTING_DEPTH:
        raise ParameterError(f"algorithms may be nested at most {limits.MAX_NESTING_DEPTH} deep")


@dataclass(frozen=True)
class Expanded(Algorithm):
    """``inner``, run on one channel for each of ``terms``; with ``dc``, offsets are learnt too."""

    inner: Algorithm
    terms: tuple[Term, ...] = LINEAR
    dc: bool = False

    def __post_init__(self) -> None:
        require_algorithm(self.inner)
        _validate_depth(self)
        for order, _ in self.terms:
            require_integer(1, limits.MAX_POLYNOMIAL_ORDER, order=order)
        if not self.terms or len(set(self.terms)) < len(self.terms):
            raise ParameterError(
                "each term may appear once; is the algorithm widely linear already?"
            )
        if self.terms != LINEAR and self.inner.basis != LINEAR:
            raise ParameterError(
                f"the {type(self.inner).__name__} inside has a basis already; "
                "put widely_linear or memory_polynomial either inside or outside, not both"
            )

    @property
    def basis(self) -> tuple[Term, ...]:
        return self.inner.basis if self.terms == LINEAR else self.terms

    @property
    def depth(self) -> int:
        return 1 + self.inner.depth


@dataclass(frozen=True)
class Convex(Algorithm):
    """See `tapwise.convex`."""

    first: Algorithm
    second: Algorithm
    _: KW_ONLY
    step: float = 0.1
    normalized: bool = True

    def __post_init__(self) -> None:
        require_algorithm(self.first)
        require_algorithm(self.second)
        _validate_depth(self)
        require_positive(step=self.step)

    @property
    def basis(self) -> tuple[Term, ...]:
        terms = {*self.first.basis, *self.second.basis}
        return tuple(sorted(terms, key=lambda term: term[::-1]))

    @property
    def depth(self) -> int:
        return 1 + max(self.first.depth, self.second.depth)


@dataclass(frozen=True)
class _Decorrelating(Algorithm):
    """A gradient algorithm on an input that is split into bands of equal power."""

    inner: Gradient
    _: KW_ONLY
    floor: float

    def __post_init__(self) -> None:
        require_algorithm(self.inner)
        if not isinstance(self.inner, Gradient):
            raise ParameterError(
                "subband and transform_domain wrap a gradient algorithm such as tw.nlms(), not "
                f"{type(self.inner).__name__}; other wrappers, such as widely_linear, go outside"
            )
        require_in_range(1e-12, 1e12, floor=self.floor)

    @property
    def depth(self) -> int:
        return 2


@dataclass(frozen=True)
class TransformDomain(_Decorrelating):
    """See `tapwise.transform_domain`."""


@dataclass(frozen=True, kw_only=True)
class Subband(_Decorrelating):
    """See `tapwise.subband`."""

    bands: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer(2, limits.MAX_SUBBANDS, bands=self.bands)


def transform_domain(algorithm: Gradient, *, floor: float = 0.01) -> TransformDomain:
    """A gradient algorithm on the DCT of the regressor: for coloured input.

    Each bin is scaled to the mean power of all bins, which nearly whitens the input and keeps its
    level. Gains and penalties act on the scaled transform
    coefficients; ``weights`` is the impulse response.

    Parameters
    ----------
    floor
        Added to each bin's power, as a fraction of the mean. A smaller one converges faster in
        weak bins, and lets noise move their weights further.
    """
    return TransformDomain(algorithm, floor=floor)


def subband(algorithm: Gradient, *, bands: int = 8, floor: float = 0.03) -> Subband:
    """A gradient algorithm that adapts in frequency bands: for coloured input.

    The bands of x and d are scaled to equal energy, and update the full-band weights in turn, so
    the output has no delay. With `tapwise.nlms` this is a sequential form of the normalised
    subband adaptive filter. Gains and penalties act on the impulse response.

    Parameters
    ----------
    bands
        More bands whiten better, and cost ``8 * bands**2`` multiplications a sample.
    floor
        A band with this fraction of the mean energy adapts at half the step, and weaker ones at
        less, so that the noise in an empty band does not move the weights.
    """
    return Subband(algorithm, bands=bands, floor=floor)


def convex(
    first: Algorithm, second: Algorithm, *, step: float = 0.1, normalized: bool = True
) -> Convex:
    """Two algorithms side by side, mixed to follow the better one.

    Each adapts on its own error, and the output is ``m y₁ + (1 - m) y₂``, where the mixing weight
    ``m = 1 / (1 + exp(-a))`` descends the squared error (Das, Chakraborty and Banerjee, 2011).

    Parameters
    ----------
    step
        The step of ``a`` (μ_a), which is kept within ±4.
    normalized
        Divide that step by the power of ``y₁ - y₂``, so that it suits any level.
    """
    return Convex(first, second, step=step, normalized=normalized)


def widely_linear(algorithm: Algorithm) -> Expanded:
    """Any algorithm on x and its conjugate: for I/Q imbalance and noncircular signals.

    The weights have two rows: h, which multiplies x, then g, which multiplies ``conj(x)``.
    """
    linear = _ensure_expanded(algorithm)
    return replace(linear, terms=linear.terms + tuple((order, True) for order, _ in linear.terms))


def memory_polynomial(algorithm: Algorithm, *, order: int = 3, conjugate: bool = False) -> Expanded:
    """Any algorithm on odd powers of x: for amplifiers that distort.

    The weights have a row for each of ``x, x|x|², ..., x|x|^(order - 1)``, and with ``conjugate``
    a last one for ``conj(x)``. These are strongly correlated, so prefer `tapwise.rls`.
    """
    require_integer(1, limits.MAX_POLYNOMIAL_ORDER, order=order)
    if order % 2 == 0:
        raise ParameterError(f"order must be odd, such as {order - 1} or {order + 1}, not {order}")
    inner = _ensure_expanded(algorithm)
    if any(power > 1 for power, _ in inner.terms):
        raise ParameterError(
            "the algorithm is a memory_polynomial already; raise its order instead"
        )
    powers = tuple((power, False) for power in range(1, order + 1, 2))
    return replace(inner, terms=powers + ((1, True),) * (conjugate or inner.terms != LINEAR))


def with_dc(algorithm: Algorithm) -> Expanded:
    """Any algorithm with a DC term: for signals with offsets.

    The algorithm sees every channel and d less their running means, and the output gets d's back.
    """
    return replace(_ensure_expanded(algorithm), dc=True)


def _ensure_expanded(algorithm: Algorithm) -> Expanded:
    return algorithm if isinstance(algorithm, Expanded) else Expanded(algorithm)
