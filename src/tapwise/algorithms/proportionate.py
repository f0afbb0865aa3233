"""Proportionate NLMS, in which large weights converge faster, for sparse systems.

``step`` and ``eps`` are as in `tapwise.nlms`, but the gains sum to 1, so ``eps`` compares with the
input power. ``floor`` is an inactive tap's gain relative to the largest, by default ``5 / taps``.
Giving ``eps`` also selects the papers' absolute constants, which suit systems of unit gain.
With neither, the floor also rises with the density of the weights, so dense systems converge too.
``refresh_interval`` is the number of updates for which the gains are held; 8 costs little accuracy.
"""

from numbers import Real
from typing import Any

from tapwise.algorithms.gradient import Gradient
from tapwise.parts.followers import SparsenessFloor
from tapwise.parts.gains import Blended, MuLaw, Proportionate
from tapwise.parts.protocols import Part, Setting
from tapwise.parts.steps import Normalized


def get_least_peak(eps: float | None) -> float:
    """Return the papers' δ_p if ``eps`` is given, and otherwise 0, which is scale-invariant."""
    return 0.0 if eps is None else 0.01


def make_proportionate_gain[Gain: Proportionate](
    gain_class: type[Gain], floor: Setting, eps: float | None, **fields: Any
) -> Gain:
    """Make the published gains if ``eps`` is given, and otherwise scale-invariant ones."""
    if eps is not None:
        return gain_class(floor=floor, least_peak=get_least_peak(eps), **fields)
    # The published floor alone leaves the small weights of a dense system almost without updates.
    return gain_class(floor=floor, mean_floor=None if isinstance(floor, Real) else 2.0, **fields)


def _make_mu_law_gain(floor: Setting, eps: float | None) -> MuLaw:
    if eps is None:
        return MuLaw(floor=floor)  # the compression already gives small weights large gains
    return make_proportionate_gain(MuLaw, floor, eps, compression=1000.0)


def _make_normalized(gain: Part, step: float, eps: float | None, refresh_interval: int) -> Gradient:
    step_rule = Normalized(size=step, eps=eps)
    return Gradient(gain=gain, step=step_rule, refresh_interval=refresh_interval)


def pnlms(
    *,
    step: float = 0.5,
    floor: float | None = None,
    eps: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """Proportionate NLMS: fast initial convergence on sparse systems.

    ``w += step * e * G conj(u) / (uᴴ G u + eps)``, with G proportional to ``|w|``
    (Duttweiler, 2000).
    """
    gain = make_proportionate_gain(Proportionate, floor, eps)
    return _make_normalized(gain, step, eps, refresh_interval)


def ipnlms(
    *, step: float = 0.5, balance: float = -0.5, eps: float | None = None, refresh_interval: int = 1
) -> Gradient:
    """Improved PNLMS: for both sparse and dense systems.

    ``balance`` (α) runs from -1, which is NLMS, towards 1 (Benesty and Gay, 2002).
    """
    return _make_normalized(Blended(balance=balance), step, eps, refresh_interval)


def mpnlms(
    *,
    step: float = 0.5,
    floor: float | None = None,
    eps: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """Mu-law PNLMS: also converges fast on the small weights.

    G is proportional to ``log(1 + 1000 |w|)`` (Deng and Doroslovački, 2005).
    """
    return _make_normalized(_make_mu_law_gain(floor, eps), step, eps, refresh_interval)


def sc_pnlms(*, step: float = 0.5, eps: float | None = None, refresh_interval: int = 1) -> Gradient:
    """Sparseness-controlled PNLMS: more proportionate for sparser weights.

    The floor is ``exp(-6 sparseness)`` (Loganathan, Khong and Naylor, 2009).
    """
    gain = make_proportionate_gain(Proportionate, SparsenessFloor(), eps)
    return _make_normalized(gain, step, eps, refresh_interval)


def sc_mpnlms(
    *, step: float = 0.5, eps: float | None = None, refresh_interval: int = 1
) -> Gradient:
    """Sparseness-controlled mu-law PNLMS.

    `tapwise.mpnlms` with the floor of `tapwise.sc_pnlms` (Loganathan, Khong and Naylor, 2009).
    """
    return Gradient(
        gain=_make_mu_law_gain(SparsenessFloor(), eps), step=Normalized(size=step, eps=eps)
    )
