"""Information-theoretic filters, which reject impulses: correntropy and error entropy.

``width`` (σ) is the kernel width, in the units of d; by default it is estimated from the error.
The other options are those of the matching LMS recipes.
"""

from dataclasses import replace

from tapwise.algorithms.gradient import Gradient
from tapwise.algorithms.proportionate import make_proportionate_gain
from tapwise.parts.gains import BlockProportionate, Proportionate
from tapwise.parts.losses import Correntropy, ErrorEntropy, GeneralizedCorrentropy
from tapwise.parts.penalties import L1, CorrentropyMetric, LogSum, PacedMetric
from tapwise.parts.steps import Constant, Normalized


def mcc(*, step: float, width: float | None = None) -> Gradient:
    """Maximum correntropy: LMS that rejects impulses.

    ``w += step * exp(-|e|² / (2 width²)) * e * conj(u)`` (Singh and Príncipe, 2009).
    """
    return Gradient(loss=Correntropy(width=width), step=Constant(size=step))


def gmcc(*, step: float, shape: float = 2.0, width: float | None = None) -> Gradient:
    """Generalised maximum correntropy: a kernel of any shape.

    ``shape`` (α) is the kernel's exponent, and 2 gives `tapwise.mcc` (Chen et al., 2016).
    """
    return Gradient(loss=GeneralizedCorrentropy(shape=shape, width=width), step=Constant(size=step))


def za_mcc(*, step: float, attraction: float, width: float | None = None) -> Gradient:
    """Zero-attracting MCC: very sparse systems in impulsive noise.

    `tapwise.mcc` with the attractor of `tapwise.za_lms` (Ma et al., 2015).
    """
    return replace(mcc(step=step, width=width), penalties=(L1(attraction=attraction),))


def rza_mcc(
    *, step: float, attraction: float, sharpness: float = 10.0, width: float | None = None
) -> Gradient:
    """Reweighted zero-attracting MCC: less bias on large weights.

    `tapwise.mcc` with the attractor of `tapwise.rza_lms` (Ma et al., 2015).
    """
    penalty = LogSum(attraction=attraction, sharpness=sharpness)
    return replace(mcc(step=step, width=width), penalties=(penalty,))


def nmcc(*, step: float = 0.5, width: float | None = None, eps: float | None = None) -> Gradient:
    """Normalised MCC: NLMS that rejects impulses."""
    return Gradient(loss=Correntropy(width=width), step=Normalized(size=step, eps=eps))


def pnmcc(
    *,
    step: float = 0.5,
    width: float | None = None,
    floor: float | None = None,
    eps: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """Proportionate normalised MCC: sparse systems in impulsive noise.

    ``w += step * score(e) * G conj(u) / (uᴴ G u + eps)``, with the gains of `tapwise.pnlms`
    (Li et al., 2018).
    """
    gain = make_proportionate_gain(Proportionate, floor, eps)
    return replace(
        nmcc(step=step, width=width, eps=eps), gain=gain, refresh_interval=refresh_interval
    )


def bs_pnmcc(
    *,
    step: float = 0.5,
    block: int = 4,
    width: float | None = None,
    floor: float | None = None,
    eps: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """Block-sparse PNMCC: for systems whose active taps are clustered.

    Each ``block`` (B) of adjacent taps has one gain, proportional to its 2-norm. Li et al.
    (2018) leave this filter as future work; the form is ours.
    """
    gain = make_proportionate_gain(BlockProportionate, floor, eps, block=block)
    return replace(
        nmcc(step=step, width=width, eps=eps), gain=gain, refresh_interval=refresh_interval
    )


def cim_pnmcc(
    *,
    step: float = 0.5,
    width: float | None = None,
    attraction: float | None = None,
    attraction_width: float | None = None,
    floor: float | None = None,
    eps: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """PNMCC with a CIM zero attractor: a few isolated taps in impulsive noise.

    `tapwise.pnmcc`, minus ``c w exp(-|w|² / (2 attraction_width²))`` on each tap, where
    ``c = attraction / (taps attraction_width³ √(2π))`` (Li et al., 2018).

    Parameters
    ----------
    attraction
        Strength of the penalty (ρ). Keep c below 1. By default it tracks the convergence rate.
    attraction_width
        Weights within about twice this of zero are attracted (σ₁). By default it is 0.02 if
        ``attraction`` is given, and is otherwise estimated from the gradient noise.
    refresh_interval
        Evaluate the gains and the attractor at every so many updates only. With 8, a long filter
        is several times faster and about as accurate.
    """
    penalty: CorrentropyMetric | PacedMetric
    if attraction is None:
        penalty = PacedMetric(width=attraction_width)
    elif attraction_width is None:
        penalty = CorrentropyMetric(attraction=attraction)
    else:
        penalty = CorrentropyMetric(attraction=attraction, width=attraction_width)
    unpenalized = pnmcc(
        step=step, width=width, floor=floor, eps=eps, refresh_interval=refresh_interval
    )
    return replace(unpenalized, penalties=(penalty,))


def mee(*, step: float, window: int = 10, width: float | None = None) -> Gradient:
    """Minimum error entropy: robust to impulses and to noise with a nonzero mean.

    The stochastic information gradient (Erdogmus, Hild and Príncipe, 2003) over the last ``window``
    errors: see `tapwise.losses.ErrorEntropy`. ``step`` is comparable to that of `tapwise.lms`, and
    a sample costs ``window + 1`` passes over the taps.
    """
    return Gradient(loss=ErrorEntropy(window=window, width=width), step=Constant(size=step))


def pmee(
    *,
    step: float,
    window: int = 10,
    width: float | None = None,
    floor: float | None = None,
    refresh_interval: int = 1,
) -> Gradient:
    """Proportionate minimum error entropy: sparse systems in impulsive noise.

    `tapwise.mee` with the gains of `tapwise.pnlms` (Wu et al., 2015). They sum to 1, so ``step``
    must stay below about ``1 / input power``.
    """
    uniform = mee(step=step, window=window, width=width)
    return replace(uniform, gain=Proportionate(floor=floor), refresh_interval=refresh_interval)
