"""Classifies a loss by sampling its score, and converts it and the noise to kernel parameters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from tapwise.parts.codegen import ComposedParts, compose_parts
from tapwise.parts.followers import ErrorScale
from tapwise.parts.losses import Kurtosis
from tapwise.parts.protocols import Part, State, get_requested_inputs, iter_followers
from tapwise.scenarios.signals import GaussianMixture, Signal, Uniform
from tapwise.theory.expectations import (
    LossBindings,
    LossParameters,
    make_complex_sample,
    make_real_sample,
)
from tapwise.theory.results import FloatArray, require_assumption

RELATIVE_TEST_ERRORS = np.logspace(-5, 3, 17)  # relative to the initial RMS error
UNIFORM_COMPONENT_COUNTS = frozendict({1: 24, 2: 8})  # per axis, by the number of axes
COMPONENT_DEVIATION = 0.55  # relative to the components' spacing: enough for a flat density


@dataclass(frozen=True, kw_only=True)
class _ModelledErrorScale:
    """Replaces `ErrorScale` in kernels: its state is the median of |e| that the model computes."""

    multiple: float

    def start(self) -> State:
        return (0.0,)

    def advance(self, state: State) -> State:
        return state

    def value(self, state: State) -> float:
        return max(self.multiple * state[0], 1e-100)


@dataclass(frozen=True)
class LossModel:
    """A loss ``part`` under a ``noise``. Its *gain* at an error e is ``score(e) / e``."""

    part: Part
    noise: Signal
    is_complex: bool
    output_power: float

    def __post_init__(self) -> None:
        name = type(self.part).__name__
        is_stateful = hasattr(self.part, "start") or hasattr(self.part, "fill")
        is_stateful = is_stateful or bool(get_requested_inputs(self.part, "score"))
        require_assumption(
            self.is_kurtosis or not is_stateful, f"{name} depends on more than the current error"
        )
        follower_types = [type(follower) for _, follower in iter_followers(self.part)]
        require_assumption(
            follower_types in ([], [ErrorScale]),
            f"a setting of {name} is time-varying",
            "give it as a number",
        )

    @property
    def is_kurtosis(self) -> bool:
        return type(self.part) is Kurtosis

    @cached_property
    def _sampled_gains(self) -> tuple[FloatArray, FloatArray]:
        """Test errors, a row for each sign, and the gain at each."""
        scale = math.sqrt(self.output_power + self.noise.nominal_power) or 1.0
        errors = scale * np.outer([1, -1], RELATIVE_TEST_ERRORS)
        if self.is_kurtosis:
            return errors, errors**2
        part = replace(self.part, **{name: scale for name, _ in iter_followers(self.part)})
        try:
            with np.errstate(all="ignore"):
                scores = [[part.score(error) for error in row] for row in errors.tolist()]
        except OverflowError:
            scores = [[math.nan]]
        require_assumption(
            np.isfinite(scores).all(), f"the score of {type(part).__name__} overflows"
        )
        return errors, np.real(scores) / errors

    @property
    def is_cubic(self) -> bool:
        """Whether the score is ``a e + b e³``."""
        errors, gains = self._sampled_gains
        cubic_term = (gains[0, -1] - gains[0, 0]) / errors[0, -1] ** 2
        fitted = gains[0, 0] + cubic_term * (errors**2 - errors[0, 0] ** 2)
        return bool((abs(fitted - gains) <= 1e-9 * abs(gains)).all())

    @property
    def is_superlinear(self) -> bool:
        """Whether the gain grows with the error, so that a large error destabilises any step."""
        gains = self._sampled_gains[1].max(axis=0)
        return bool(gains[-1] > 1.01 * abs(gains[-2]))

    @property
    def initial_gain(self) -> float:
        """`max_gain` if that is finite, otherwise the gain at the initial RMS error."""
        if self.max_gain < math.inf:
            return self.max_gain
        return float(self._sampled_gains[1][0, RELATIVE_TEST_ERRORS <= 1][-1])

    @property
    def max_gain(self) -> float:
        """The supremum of the gain: 1 for least squares and correntropy."""
        gains = self._sampled_gains[1].max(axis=0)
        if self.is_superlinear or gains[0] > 1.01 * abs(gains[1]):
            return math.inf
        require_assumption(
            gains.max() > 0, f"the score of {type(self.part).__name__} never has the error's sign"
        )
        return float(f"{gains.max():.6g}")  # rounded, since the smallest test error is not zero

    def compute_max_gain(self, max_error: float) -> float:
        """The largest gain of a memoryless loss at errors up to ``max_error``."""
        errors, gains = self._sampled_gains
        log_gains = np.log(np.maximum(gains.max(axis=0), 1e-300))
        at_limit = np.interp(math.log(max_error), np.log(errors[0]), log_gains)
        return math.exp(log_gains[errors[0] <= max_error].max(initial=at_limit))

    @cached_property
    def _composed_loss(self) -> ComposedParts:
        scales = {
            name: _ModelledErrorScale(multiple=follower.multiple)
            for name, follower in iter_followers(self.part)
        }
        return compose_parts(("loss", replace(self.part, **scales)))

    @property
    def bindings(self) -> LossBindings:
        return LossBindings(
            IS_COMPLEX=self.is_complex,
            make_sample=make_complex_sample if self.is_complex else make_real_sample,
            advance_step=self._composed_loss.bindings["advance_step"],
            score=self._composed_loss.bindings["score"],
        )

    @cached_property
    def parameters(self) -> LossParameters:
        mixture = self._build_noise_mixture()
        weights, axis_count = mixture.weights, mixture.means.shape[1]
        means, covariances = np.zeros((len(weights), 2)), np.zeros((len(weights), 2, 2))
        means[:, :axis_count] = mixture.means
        covariances[:, :axis_count, :axis_count] = mixture.covariances
        has_median_scale = any(iter_followers(self.part))
        require_assumption(
            not (has_median_scale and means.any()),
            f"an adaptive width is not modelled in {type(self.noise).__name__} noise",
            "give width as a number",
        )
        second_moments = covariances + means[:, :, None] * means[:, None]
        powers = np.einsum("caa->c", second_moments)
        power_variances = 2 * ((second_moments**2).sum(axis=(1, 2)) - (means**2).sum(axis=1) ** 2)
        xx, xy, _, yy = (weights @ second_moments.reshape(-1, 4)).tolist()
        return LossParameters(
            self._composed_loss.settings,
            self.is_cubic,
            float(self.part.forgetting) if self.is_kurtosis else 0.0,
            has_median_scale,
            np.column_stack([weights, means, covariances[:, 0], covariances[:, 1, 1]]),
            (xx, xy, yy, float(weights @ (powers**2 + power_variances))),
            float(powers[weights > 0].min()),
        )

    def _build_noise_mixture(self) -> GaussianMixture:
        if isinstance(self.noise, Uniform) and not self.is_cubic:
            return _approximate_uniform_noise(self.noise)
        mixture = self.noise.build_gaussian_mixture()
        require_assumption(
            mixture is not None,
            f"this {type(self.noise).__name__} noise is not white and stationary "
            "with finite moments",
        )
        assert mixture is not None
        return mixture


def _approximate_uniform_noise(noise: Uniform) -> GaussianMixture:
    """Uniform noise as overlapping Gaussians. Point masses would miss a score's discontinuities."""
    axis_count = len(noise.power_fractions)
    component_count = UNIFORM_COMPONENT_COUNTS[axis_count]
    centers = np.arange(component_count) - (component_count - 1) / 2
    variances = noise.variance * noise.power_fractions / (centers.var() + COMPONENT_DEVIATION**2)
    means = np.array(list(product(centers, repeat=axis_count))) * np.sqrt(variances)
    covariances = np.tile(np.diag(COMPONENT_DEVIATION**2 * variances), (len(means), 1, 1))
    return GaussianMixture(np.full(len(means), 1 / len(means)), means, covariances)
