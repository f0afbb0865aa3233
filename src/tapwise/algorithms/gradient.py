"""The description of a stochastic gradient filter as a composition of parts."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from tapwise.algorithms.base import Algorithm
from tapwise.errors import ParameterError
from tapwise.parts import protocols
from tapwise.parts.followers import InputLevel
from tapwise.parts.gains import Uniform
from tapwise.parts.losses import Squared
from tapwise.parts.protocols import Part
from tapwise.parts.steps import Constant, Normalized
from tapwise.validation import require_integer

_SQUARED, _UNIFORM, _NORMALIZED = Squared(), Uniform(), Normalized()


@dataclass(frozen=True, kw_only=True)
class Gradient(Algorithm):
    """``w += step * gain(w) * score(e) * conj(u) / norm - sum of penalties(w)``.

    The parts come from `tapwise.losses`, `gains`, `steps` and `penalties`, or are your own
    dataclasses. A plain number as ``step`` is a constant step. With no parts given this is NLMS.

    With a ``refresh_interval`` M above 1, the gains and the penalties are evaluated at every M-th
    update only. The gains are held in between, as is the factor by which the penalties shrink each
    weight. From ``16 M`` taps, that factor is raised to the power M and applied once.
    """

    loss: Part = _SQUARED
    gain: Part = _UNIFORM
    step: Part = _NORMALIZED
    penalties: tuple[Part, ...] = ()
    refresh_interval: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.step, Real):
            object.__setattr__(self, "step", Constant(size=float(self.step)))
        penalties = self.penalties if isinstance(self.penalties, Iterable) else [self.penalties]
        object.__setattr__(self, "penalties", tuple(penalties))
        require_integer(1, 1 << 16, refresh_interval=self.refresh_interval)
        for role, part in self.parts_by_role:
            protocols.validate_part(part, role)
        if "overlap" in self.requested_inputs and self.refresh_interval > 1:
            raise ParameterError("a part that requests 'overlap' needs refresh_interval=1")
        if "overlap" in self.requested_inputs and not self.has_uniform_gain:
            raise ParameterError(
                f"{type(self.gain).__name__} is incompatible with a part that requests 'overlap' "
                f"(the step is {type(self.step).__name__}), which is defined only for Uniform gains"
            )

    @property
    def parts_by_role(self) -> tuple[tuple[str, Part], ...]:
        """Each part, with its role."""
        penalties = (("penalty", part) for part in self.penalties)
        return ("gain", self.gain), ("loss", self.loss), ("step", self.step), *penalties

    @property
    def has_uniform_gain(self) -> bool:
        return type(self.gain) is Uniform

    @property
    def is_elementwise(self) -> bool:
        """Whether every part is evaluated at each sample, on scalars and not on whole arrays."""
        has_fill = any(hasattr(part, "fill") for _, part in self.parts_by_role)
        uses_arrays = has_fill or self.requested_inputs & set(protocols.TapArrays._fields)
        return not uses_arrays and self.refresh_interval == 1

    @property
    def resets_on_overshoot(self) -> bool:
        """Whether the weights are zeroed if the output far exceeds d: only with the default eps."""
        return isinstance(getattr(self.step, "eps", None), InputLevel)

    @property
    def requested_inputs(self) -> set[str]:
        """The names of the inputs that the parts request."""
        requested = (
            protocols.collect_requested_inputs(part, protocols.ROLES[role].methods)
            for role, part in self.parts_by_role
        )
        return set().union(*requested)
