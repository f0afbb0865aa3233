"""The LMS family: normalised, robust, partial-update, zero-attracting and higher-order variants.

``attraction`` (ρ) is in the units of the weights. The stable step of a filter that is cubic in the
error depends on the level of both signals: see `tapwise.theory.max_step`.
"""

from dataclasses import replace

from tapwise.algorithms.gradient import Gradient
from tapwise.algorithms.wrappers import Expanded, widely_linear
from tapwise.ops import otherwise
from tapwise.parts.followers import RelativeRate
from tapwise.parts.gains import LargestInputs, Sequential
from tapwise.parts.losses import Absolute, Fourth, Huber, Kurtosis, LogCosh
from tapwise.parts.penalties import L0, L1, Leak, LogSum, PacedL0, PacedMetric
from tapwise.parts.steps import (
    Bounded,
    Constant,
    ErrorControlled,
    Normalized,
    NormalizedErrorControlled,
    SelfRegularized,
)
from tapwise.validation import require_non_negative


def lms(*, step: float) -> Gradient:
    """Least mean squares: the simplest and cheapest filter.

    ``w += step * e * conj(u)`` (Widrow and Hoff, 1960). ``step`` (μ) must stay below
    ``2 / ((taps + 2) * input power)``.
    """
    return Gradient(step=Constant(size=step))


def nlms(*, step: float = 0.5, eps: float | None = None) -> Gradient:
    """Normalised LMS: independent of the input level.

    ``w += step * e * conj(u) / (|u|² + eps)`` (Nagumo and Noda, 1967).

    Parameters
    ----------
    step
        Between 0 and 2. Near 1 converges fastest; smaller values give a lower steady-state error.
    eps
        The regularisation (δ). By default it tracks the input level, and is held during pauses.
    """
    return Gradient(step=Normalized(size=step, eps=eps))


def gngd(*, step: float = 0.5, eps: float | None = None, adaptation: float = 0.1) -> Gradient:
    """Generalised normalised gradient descent: NLMS with an adaptive regularisation.

    The regularisation starts at ``eps`` and adapts by gradient descent at the rate ``adaptation``
    (ρ; Mandic, 2004). If ``eps`` is omitted, both are relative to the signals' levels.
    """
    require_non_negative(adaptation=adaptation)
    if eps is None:
        # The rule shrinks the step during convergence too. At a tenth of the rate, that takes about
        # a hundred time constants, by which time the filter has converged.
        rate = RelativeRate(rate=adaptation / 10)
        return Gradient(step=SelfRegularized(size=step, adaptation=rate, max_increase=0.5))
    return Gradient(step=SelfRegularized(size=step, eps=eps, adaptation=adaptation))


def sign_lms(*, step: float) -> Gradient:
    """Sign-error LMS: converges slowly, but is robust to impulses.

    ``w += step * sign(e) * conj(u)``.
    """
    return Gradient(loss=Absolute(), step=Constant(size=step))


def huber_lms(*, step: float, width: float | None = None) -> Gradient:
    """LMS with Huber's loss: large errors are clipped.

    Errors are clipped to ``width``, in the units of d. By default it is estimated from the error.
    """
    return Gradient(loss=Huber(width=width), step=Constant(size=step))


def log_cosh_lms(*, step: float, width: float | None = None) -> Gradient:
    """LMS with the log-cosh loss: large errors are clipped smoothly.

    ``w += step * width * tanh(e / width) * conj(u)``. By default ``width`` tracks the error.
    """
    return Gradient(loss=LogCosh(width=width), step=Constant(size=step))


def mmax_lms(*, step: float, active: int) -> Gradient:
    """M-max LMS: updates only the taps with the largest inputs.

    ``active`` (M) is the number of taps updated per sample (Aboulnasr and Mayyas, 1999).
    """
    return Gradient(gain=LargestInputs(active=active), step=Constant(size=step))


def sequential_lms(*, step: float, period: int = 2) -> Gradient:
    """Sequential partial-update LMS: updates every ``period``-th tap, in rotation.

    At sample n, the lags equal to n modulo ``period`` are updated (Douglas, 1997). It converges
    ``period`` times more slowly than LMS, to the same steady-state error.
    """
    return Gradient(gain=Sequential(period=period), step=Constant(size=step))


def leaky_lms(*, step: float, leak: float) -> Gradient:
    """Leaky LMS: keeps the weights bounded under poor excitation.

    ``w <- (1 - step * leak) w + step * e * conj(u)``.
    """
    return Gradient(step=Constant(size=step), penalties=(Leak(leak=leak),))


def za_lms(*, step: float, attraction: float) -> Gradient:
    """Zero-attracting LMS: for very sparse systems.

    LMS, minus ``attraction * sign(w)`` (Chen, Gu and Hero, 2009).
    """
    return Gradient(step=Constant(size=step), penalties=(L1(attraction=attraction),))


def rza_lms(*, step: float, attraction: float, sharpness: float = 10.0) -> Gradient:
    """Reweighted zero-attracting LMS: less bias on large weights.

    LMS, minus ``attraction * sign(w) / (1 + sharpness |w|)`` (Chen, Gu and Hero, 2009).
    """
    penalty = LogSum(attraction=attraction, sharpness=sharpness)
    return Gradient(step=Constant(size=step), penalties=(penalty,))


def l0_lms(*, step: float, attraction: float, sharpness: float = 10.0) -> Gradient:
    """LMS with an l0 penalty: attracts only small weights.

    LMS, minus ``attraction * sign(w) * exp(-sharpness |w|)`` (Gu, Jin and Mei, 2009).
    """
    penalty = L0(attraction=attraction, sharpness=sharpness)
    return Gradient(step=Constant(size=step), penalties=(penalty,))


def za_llms(*, step: float, leak: float, attraction: float, sharpness: float = 10.0) -> Gradient:
    """Zero-attracting leaky LMS.

    Despite its name it has the reweighted attractor, as in Turan, Suliyev and Amirgaliyev (2016).
    """
    penalties = Leak(leak=leak), LogSum(attraction=attraction, sharpness=sharpness)
    return Gradient(step=Constant(size=step), penalties=penalties)


def vss_lms(*, step: float | None = None) -> Gradient:
    """Variable-step LMS: fast convergence with a low steady-state error.

    LMS with the step rule `tapwise.steps.ErrorControlled`, which is our reconstruction of the
    function-controlled rule of Turan and Salman.

    Parameters
    ----------
    step
        The initial and maximum step. It converges near 0.002, which suits signals of unit power.
        By default the step is normalised as in `tapwise.nlms`, and falls from 1 to about 0.25.
    """
    return Gradient(
        step=NormalizedErrorControlled() if step is None else ErrorControlled(size=step)
    )


def za_vss_lms(
    *, step: float | None = None, attraction: float | None = None, sharpness: float | None = None
) -> Gradient:
    """Zero-attracting variable-step LMS: for sparse systems.

    `tapwise.vss_lms` with the attractor of `tapwise.rza_lms`; our reconstruction of the ZAFC-VSSLMS
    filter, on which `tapwise.vss_l0_llms` builds. If any option is given, the others default to
    ``step=0.02, attraction=5e-4, sharpness=30``. With none, the step is normalised and the
    attractor is `tapwise.penalties.PacedMetric`, so the result is independent of the level.
    """
    if step is attraction is sharpness is None:
        return replace(vss_lms(), penalties=(PacedMetric(),))
    attractor = LogSum(attraction=otherwise(attraction, 5e-4), sharpness=otherwise(sharpness, 30.0))
    return Gradient(step=_make_variable_step(step), penalties=(attractor,))


def vss_l0_llms(
    *,
    step: float | None = None,
    leak: float | None = None,
    attraction: float | None = None,
    sharpness: float | None = None,
    attraction_at_step: float | None = None,
) -> Gradient:
    """Variable-step l0 leaky LMS: fast convergence on sparse systems.

    From Turan, Suliyev and Amirgaliyev (2016), who do not print their step rule: ours is a
    reconstruction (`tapwise.steps.ErrorControlled`). If any option is given this is their filter,
    and the others default to ``leak=0.001, attraction=5e-4, sharpness=8``, which suit signals and
    systems of unit power. With none, the step is normalised, the attractor tracks the gradient
    noise (`tapwise.penalties.PacedL0`) and there is no leak, so it is unbiased at any level.

    Parameters
    ----------
    step
        The initial and maximum step, which converges near 0.002. If only other options are given it
        is 0.02, limited where a high input level or many taps would make the filter diverge.
    attraction_at_step
        If given, the attraction scales with the step, as the paper derives it, and equals
        ``attraction`` at this step.
    """
    if step is leak is attraction is sharpness is attraction_at_step is None:
        return replace(vss_lms(), penalties=(PacedL0(),))
    attractor = L0(
        attraction=otherwise(attraction, 5e-4),
        sharpness=otherwise(sharpness, 8.0),
        at_step=attraction_at_step,
    )
    penalties = Leak(leak=otherwise(leak, 0.001)), attractor
    return Gradient(step=_make_variable_step(step), penalties=penalties)


def _make_variable_step(step: float | None) -> ErrorControlled:
    return Bounded() if step is None else ErrorControlled(size=step)


def lmf(*, step: float) -> Gradient:
    """Least mean fourth: outperforms LMS in sub-Gaussian noise.

    ``w += step * |e|² e * conj(u)`` (Walach and Widrow, 1984).
    """
    return Gradient(loss=Fourth(), step=Constant(size=step))


def lmk(*, step: float, forgetting: float = 0.9) -> Gradient:
    """Least mean kurtosis: faster than LMS, in Gaussian noise too.

    ``w += step * (3 s - |e|²) e * conj(u)``, with ``s <- forgetting * s + |e|²``
    (Tanrikulu and Constantinides, 1994).
    """
    return Gradient(loss=Kurtosis(forgetting=forgetting), step=Constant(size=step))


def aclms(*, step: float) -> Expanded:
    """Augmented complex LMS: for widely linear systems.

    `tapwise.lms` on x and its conjugate (Javidi et al., 2008).
    """
    return widely_linear(lms(step=step))


def aclmk(*, step: float, forgetting: float = 0.9) -> Expanded:
    """Augmented complex least mean kurtosis: widely linear, and faster than ACLMS.

    `tapwise.lmk` on x and its conjugate (Signal Processing 203, 108792, 2023).
    """
    return widely_linear(lmk(step=step, forgetting=forgetting))
