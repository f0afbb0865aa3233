"""The least-squares and affine projection algorithms, which solve for several samples at once."""

from dataclasses import dataclass

from tapwise import limits
from tapwise.algorithms.base import Algorithm
from tapwise.algorithms.gradient import Gradient
from tapwise.algorithms.proportionate import make_proportionate_gain
from tapwise.errors import ParameterError
from tapwise.parts.gains import Proportionate, Uniform
from tapwise.parts.losses import Absolute, Correntropy, Squared
from tapwise.parts.penalties import L1
from tapwise.parts.protocols import Part
from tapwise.validation import (
    require_in_range,
    require_integer,
    require_non_negative,
    require_positive,
)

_SQUARED, _UNIFORM = Squared(), Uniform()

MEMORY_SAMPLES_PER_WEIGHT, MIN_MEMORY_SAMPLES = 32, 256  # the misadjustment is 1/64 at most


@dataclass(frozen=True, kw_only=True)
class ExponentialLeastSquares(Algorithm):
    """The parameters that `tapwise.rls` and `tapwise.lattice_rls` share."""

    forgetting: float | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        if self.forgetting is not None:
            require_in_range(0, 1, "(]", forgetting=self.forgetting)
        if self.eps is not None:
            require_positive(eps=self.eps)

    def get_forgetting(self, weight_count: int) -> float:
        """Return the forgetting factor, or its default for `weight_count` weights."""
        memory = max(MEMORY_SAMPLES_PER_WEIGHT * weight_count, MIN_MEMORY_SAMPLES)
        return float(self.forgetting or 1 - 1 / memory)


@dataclass(frozen=True, kw_only=True)
class LatticeLeastSquares(ExponentialLeastSquares):
    """See `tapwise.lattice_rls`."""


@dataclass(frozen=True, kw_only=True)
class RecursiveLeastSquares(ExponentialLeastSquares):
    """See `tapwise.rls`. With `precondition_penalties`, see `tapwise.l1_rls`."""

    loss: Part = _SQUARED
    penalties: tuple[Part, ...] = ()
    precondition_penalties: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "penalties", _validate_parts("rls", self.parts).penalties)

    @property
    def parts(self) -> Gradient:
        """The loss and the penalties, with a step of 1."""
        return Gradient(loss=self.loss, step=1.0, penalties=self.penalties)


@dataclass(frozen=True, kw_only=True)
class AffineProjection(Algorithm):
    """See `tapwise.apa`. With `normalize_direction`, see `tapwise.apsa`."""

    step: float = 0.5
    order: int = 4
    eps: float | None = None
    loss: Part = _SQUARED
    gain: Part = _UNIFORM
    penalties: tuple[Part, ...] = ()
    normalize_direction: bool = False

    def __post_init__(self) -> None:
        if self.normalize_direction:
            require_positive(step=self.step)
        else:
            require_in_range(0, 2, "()", step=self.step)
        require_integer(1, limits.MAX_PROJECTION_ORDER, order=self.order)
        if self.eps is not None:
            require_non_negative(eps=self.eps)
        object.__setattr__(self, "penalties", _validate_parts("apa", self.parts).penalties)

    @property
    def parts(self) -> Gradient:
        """The loss, the gain and the penalties, with the step as a constant."""
        return Gradient(loss=self.loss, gain=self.gain, step=self.step, penalties=self.penalties)


def _validate_parts(recipe: str, parts: Gradient) -> Gradient:
    """Return `parts`, unless one of them needs inputs that only the gradient engine provides."""
    for role, part in parts.parts_by_role:
        if role == "step" or (role == "gain" and type(part).__module__ == Uniform.__module__):
            continue
        alone = Gradient(**{"penalties" if role == "penalty" else role: part}, step=1.0)
        if not alone.is_elementwise or "overlap" in alone.requested_inputs:
            raise ParameterError(
                f"{recipe} cannot use {type(part).__name__} as its {role}, because that part needs"
                " whole arrays or 'overlap'; use it in tw.Gradient"
            )
    return parts


def rls(
    *,
    forgetting: float | None = None,
    eps: float | None = None,
    loss: Part = _SQUARED,
    penalties: tuple[Part, ...] = (),
) -> RecursiveLeastSquares:
    """Recursive least squares: the fastest convergence, at taps² operations per sample.

    ``R = forgetting R + φ conj(u) uᵀ`` and ``w += R⁻¹ conj(u) φ e - sum of penalties(w)``, where
    the sample weight ``φ = score(e) / e`` is 1 for the squared loss.

    Parameters
    ----------
    forgetting
        Forgetting factor (λ); 1 forgets nothing. By default the memory is 32 samples per weight,
        and at least 256.
    eps
        Regularisation: R starts as ``eps I``. Giving it selects the textbook recursion, which
        diverges in silence or on a pure tone. By default the regularisation follows the measured
        signal-to-noise ratio, and directions that the input does not excite are not forgotten.
    loss, penalties
        Parts from `tapwise.losses` and `tapwise.penalties`, or your own.
    """
    return RecursiveLeastSquares(forgetting=forgetting, eps=eps, loss=loss, penalties=penalties)


def lattice_rls(
    *, forgetting: float | None = None, eps: float | None = None
) -> LatticeLeastSquares:
    """Least-squares lattice: the errors of `rls` for one input, at O(taps) operations per sample.

    This is the a priori form with error feedback (Ling, Manolakis and Proakis, 1986). Reading the
    weights costs taps² operations. `forgetting` and `eps` are as in `tapwise.rls`; with `eps`, the
    correlation starts as ``eps * diag(forgetting ** -lag)``.
    """
    return LatticeLeastSquares(forgetting=forgetting, eps=eps)


def rmc(
    *, forgetting: float | None = None, width: float | None = None, eps: float | None = None
) -> RecursiveLeastSquares:
    """Recursive maximum correntropy: least squares that rejects impulses in d.

    `tapwise.rls` with each sample weighted by ``exp(-|e|² / (2 width²))``. `width` is in the units
    of d, and by default follows the error.
    """
    return RecursiveLeastSquares(forgetting=forgetting, eps=eps, loss=Correntropy(width=width))


def l1_rls(
    *, attraction: float, forgetting: float | None = None, eps: float | None = None
) -> RecursiveLeastSquares:
    """RLS with an l1 penalty in its cost, for sparse systems.

    After the update of `tapwise.rls`, ``w -= attraction (1 - forgetting) R⁻¹ sign(w)``, with the
    signs from before it (Eksioglu and Tanc, 2011). `attraction` (γ) multiplies ``‖w‖₁`` in a cost
    whose other term is half the exponentially weighted sum of squared errors.
    """
    penalties = (L1(attraction=attraction),)
    return RecursiveLeastSquares(
        forgetting=forgetting, eps=eps, penalties=penalties, precondition_penalties=True
    )


def apa(
    *,
    step: float = 0.5,
    order: int = 4,
    eps: float | None = None,
    loss: Part = _SQUARED,
    gain: Part = _UNIFORM,
    penalties: tuple[Part, ...] = (),
) -> AffineProjection:
    """Affine projection: between NLMS and RLS, for coloured input such as speech.

    ``w += step * G Uᴴ (U G Uᴴ + eps I)⁻¹ score(e) - sum of penalties(w)`` over the last `order`
    regressors U and their errors e (Ozeki and Umeda, 1984). `step` and `eps` are as in
    `tapwise.nlms`; `loss`, `gain` (G) and `penalties` are as in `tapwise.Gradient`.
    """
    return AffineProjection(
        step=step, order=order, eps=eps, loss=loss, gain=gain, penalties=penalties
    )


def papa(
    *, step: float = 0.5, order: int = 4, floor: float | None = None, eps: float | None = None
) -> AffineProjection:
    """Proportionate affine projection: sparse systems with coloured input.

    `tapwise.apa` with the gains of `tapwise.pnlms` (Gänsler et al., 2000). `floor` is the gain of
    an inactive tap relative to the largest, by default ``5 / taps``.
    """
    gain = make_proportionate_gain(Proportionate, floor, eps)
    return AffineProjection(step=step, order=order, eps=eps, gain=gain)


def apsa(*, step: float, order: int = 4, eps: float | None = None) -> AffineProjection:
    """Affine projection sign algorithm: robust to impulses, with no matrix inverse.

    ``w += step * v / sqrt(‖v‖² + eps)`` with ``v = Uᴴ sign(e)`` (Shao, Zheng and Benesty, 2010).
    `step` is the length of each update, in the units of the weights.
    """
    return AffineProjection(
        step=step, order=order, eps=eps, loss=Absolute(), normalize_direction=True
    )
