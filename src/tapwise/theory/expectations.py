"""Compiled quadrature for the moments of a loss's score f, in Gaussian-mixture noise.

The moments are the mean slope J = E[df/de], the power B = E[f fᵀ] and its curvature
H = E[d²(f fᵀ)/de²], for a Gaussian a priori error. Stein's lemma turns each derivative into a
polynomial weight, so only the score itself is evaluated. A complex error is a real 2-vector (x, y).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tapwise.jit import placeholder
from tapwise.parts.protocols import SampleStatistics, WeightStatistics
from tapwise.theory.results import FloatArray

# Offsets of J (2 x 2), B (upper triangle) and H (3 x 3) in an array of score moments.
SCORE_SLOPE, SCORE_POWER, SCORE_CURVATURE, MOMENT_COUNT = 0, 4, 7, 16
# Indices of the error statistics: the a priori error's covariance, then the mean and mean square
# of the kurtosis loss's exponentially weighted sum of |e|².
XX, XY, YY, SUM_MEAN, SUM_MEAN_SQUARE, STATISTIC_COUNT = range(6)
NODE, WEIGHT = range(2)  # rows of a quadrature rule

MAX_NODE_COUNT = 96
QUADRATURE_RADIUS = 6.5  # in standard deviations
HERMITE_NODES, _hermite_weights = np.polynomial.hermite_e.hermegauss(5)
HERMITE_WEIGHTS = _hermite_weights / _hermite_weights.sum()
# In standard deviations. The complex rule is coarser because its node count is squared.
REAL_RESOLUTION, COMPLEX_RESOLUTION = 0.02, 0.3
RELATIVE_RIDGE = 1e-9  # keeps the covariance of a zero-variance noise component invertible
TINY = 1e-200

IS_COMPLEX: bool = placeholder()
make_sample: Callable[[float, float], complex] = placeholder()
advance_step: Callable[..., Any] = placeholder()
score: Callable[..., Any] = placeholder()


class LossBindings(TypedDict):
    """Values of this module's placeholders."""

    IS_COMPLEX: bool
    make_sample: Callable[[float, float], complex]
    advance_step: Callable[..., Any]
    score: Callable[..., Any]


class LossParameters(NamedTuple):
    """A loss and the noise distribution, in the form that kernels take."""

    settings: Any
    is_cubic: bool  # or linear: five Gauss-Hermite nodes are then exact
    forgetting: float  # of the kurtosis loss's sum of |e|²; 0 for other losses
    has_median_scale: bool  # whether the width is a multiple of the median of |e|
    noise_components: FloatArray  # a row each: probability, mean x and y, covariance xx, xy and yy
    noise_moments: tuple[float, float, float, float]  # xx, xy, yy and E|v|⁴
    min_component_power: float


def make_real_sample(x: float, y: float) -> float:
    return x


def make_complex_sample(x: float, y: float) -> complex:
    return complex(x, y)


def fill_hermite_rule(rule: FloatArray) -> int:
    """Fill ``rule`` with Gauss-Hermite nodes and weights, exact to degree 9; return their count."""
    for index in range(len(HERMITE_NODES)):
        rule[NODE, index], rule[WEIGHT, index] = HERMITE_NODES[index], HERMITE_WEIGHTS[index]
    return len(HERMITE_NODES)


def fill_sinh_rule(rule: FloatArray, mean: float, resolution: float) -> int:
    """Fill ``rule`` to integrate a function of N(``mean``, 1) that is not smooth near zero.

    The arguments ``mean + node`` are evenly spaced in ``asinh``, to resolve features as narrow as
    ``resolution``, and symmetric about zero, so that a discontinuity there costs little accuracy.
    Returns the node count.
    """
    scale = max(resolution, abs(mean))
    spacing = min(0.28, 0.6 / scale)
    first_index = math.floor(math.asinh((mean - QUADRATURE_RADIUS) / scale) / spacing)
    node_count = math.ceil(math.asinh((mean + QUADRATURE_RADIUS) / scale) / spacing) - first_index
    if not 0 < node_count <= MAX_NODE_COUNT:  # `mean` is not finite, which the caller detects
        return fill_hermite_rule(rule)
    exponential, ratio = math.exp((first_index + 0.5) * spacing), math.exp(spacing)
    weight_sum = 0.0
    for index in range(node_count):
        node = scale * (exponential - 1 / exponential) / 2 - mean
        weight = math.exp(-node * node / 2) * (exponential + 1 / exponential)
        rule[NODE, index], rule[WEIGHT, index] = node, weight
        weight_sum += weight
        exponential *= ratio
    for index in range(node_count):
        rule[WEIGHT, index] /= weight_sum
    return node_count


def unpack_moments(moments: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Expand rows of packed ``moments`` to the tensors J, B and H, with 2, 2 and 4 more axes."""
    indices = np.array([[XX, XY], [XY, YY]])
    slope = moments[:, :SCORE_POWER].reshape(-1, 2, 2)
    curvature = moments[:, SCORE_CURVATURE + 3 * indices[:, :, None, None] + indices]
    return slope, moments[:, SCORE_POWER + indices], curvature


def compute_score_moments(
    moments: FloatArray, loss: LossParameters, statistics: FloatArray, rules: FloatArray
) -> None:
    """Fill ``moments`` with J, B and H at the error ``statistics``.

    ``rules`` is scratch memory for one quadrature rule per axis.
    """
    for index in range(MOMENT_COUNT):
        moments[index] = 0.0
    state_mean, state_deviation = statistics[SUM_MEAN], 0.0
    if loss.has_median_scale:
        state_mean = _compute_median_error(loss, statistics[XX] + statistics[YY])
    elif loss.forgetting > 0:
        state_deviation = math.sqrt(max(statistics[SUM_MEAN_SQUARE] - state_mean**2, 0.0))
    # The kurtosis score is linear in its state, so two sigma points represent that exactly.
    point_count = 2 if state_deviation > 0 else 1
    for index in range(point_count * len(loss.noise_components)):
        state = state_mean + (state_deviation if index % 2 else -state_deviation)
        component = loss.noise_components[index // point_count]
        _accumulate_component(moments, loss, statistics, component, 1 / point_count, state, rules)


def _accumulate_component(
    moments: FloatArray,
    loss: LossParameters,
    statistics: FloatArray,
    component: FloatArray,
    state_probability: float,
    loss_state: float,
    rules: FloatArray,
) -> None:
    """Add the score moments of one Gaussian noise ``component``, at one ``loss_state``."""
    mean_x, mean_y = component[1], component[2]
    xx, xy = statistics[XX] + component[3], statistics[XY] + component[4]
    yy = statistics[YY] + component[5]
    ridge = RELATIVE_RIDGE * (xx + yy + mean_x**2 + mean_y**2) + TINY
    # The error is the mean plus a Cholesky factor times two standard Gaussians.
    factor_xx = math.sqrt(max(xx, ridge))
    factor_yx = xy / factor_xx
    factor_yy = math.sqrt(max(yy - factor_yx * factor_yx, ridge))
    coupling = factor_yx / (factor_xx * factor_yy)
    precision = (1 / factor_xx**2 + coupling**2, -coupling / factor_yy, 1 / factor_yy**2)

    x_count, y_count = _fill_rule(rules[0], loss, mean_x / factor_xx), 1
    rules[1, NODE, 0], rules[1, WEIGHT, 0] = 0.0, 1.0
    if IS_COMPLEX:
        y_count = _fill_rule(rules[1], loss, mean_y / factor_yy - coupling * mean_x)
    probability = state_probability * component[0]
    for x_index in range(x_count):
        for y_index in range(y_count):
            x, y = rules[0, NODE, x_index], rules[1, NODE, y_index]
            error = make_sample(mean_x + factor_xx * x, mean_y + factor_yx * x + factor_yy * y)
            value = _evaluate_score(loss, loss_state, error)
            weight = probability * rules[0, WEIGHT, x_index] * rules[1, WEIGHT, y_index]
            stein_weight = (x / factor_xx - coupling * y, y / factor_yy)
            _accumulate_node(moments, weight, (value.real, value.imag), stein_weight, precision)


def _fill_rule(rule: FloatArray, loss: LossParameters, mean: float) -> int:
    if loss.is_cubic:
        return fill_hermite_rule(rule)
    return fill_sinh_rule(rule, mean, COMPLEX_RESOLUTION if IS_COMPLEX else REAL_RESOLUTION)


def _evaluate_score(loss: LossParameters, loss_state: float, error: Any) -> Any:
    inputs = (
        WeightStatistics(1.0, 0.0, 0.0, 0.0, 0.0),
        SampleStatistics(error, error, 0.0, 0.0, 0.0),
    )
    states = advance_step(loss.settings, ((loss_state,), ()), inputs)
    return score(loss.settings, states, inputs) * 1.0


def _accumulate_node(
    moments: FloatArray, weight: float, value: Any, stein_weight: Any, precision: Any
) -> None:
    """Add one node's terms: ``f sᵀ`` to J, ``f fᵀ`` to B, and ``f fᵀ (s sᵀ - precision)`` to H.

    Here f is the score's ``value``, and s the ``stein_weight``: precision times centred error.
    """
    power = (value[0] * value[0], value[0] * value[1], value[1] * value[1])
    stein_x, stein_y = stein_weight
    stein_outer = (stein_x * stein_x, stein_x * stein_y, stein_y * stein_y)
    for index in range(SCORE_POWER if IS_COMPLEX else 1):
        moments[index] += weight * value[index // 2] * stein_weight[index % 2]
    entry_count = 3 if IS_COMPLEX else 1
    for row in range(entry_count):
        moments[SCORE_POWER + row] += weight * power[row]
        for column in range(entry_count):
            hermite = stein_outer[column] - precision[column]
            moments[SCORE_CURVATURE + 3 * row + column] += weight * power[row] * hermite


def _compute_median_error(loss: LossParameters, emse: float) -> float:
    """The median of |e| at this ``emse``, for zero-mean components, by Newton's method."""
    components = loss.noise_components
    median = 0.5 * math.sqrt(emse + loss.min_component_power + TINY)  # below the root
    for _ in range(5):
        cdf, pdf = 0.0, TINY
        for index in range(len(components)):
            probability, power = components[index, 0], components[index, 3] + components[index, 5]
            scale = math.sqrt((emse + power + TINY) * (1 if IS_COMPLEX else 2))
            z = median / scale
            gaussian = math.exp(-z * z)
            cdf += probability * (1 - gaussian if IS_COMPLEX else math.erf(z))
            pdf += probability * 2 * gaussian / scale * (z if IS_COMPLEX else math.pi**-0.5)
        median += (0.5 - cdf) / pdf
    return median


def update_sum_moments(loss: LossParameters, statistics: FloatArray, to_fixed_point: bool) -> None:
    """Advance the moments of the kurtosis loss's sum of |e|² one sample, or to the fixed point."""
    xx, xy, yy = statistics[XX], statistics[XY], statistics[YY]
    noise_xx, noise_xy, noise_yy, fourth_moment = loss.noise_moments
    emse, noise_power = xx + yy, noise_xx + noise_yy
    fourth_moment += emse * (emse + 2 * noise_power) + 2 * (xx * xx + 2 * xy * xy + yy * yy)
    fourth_moment += 4 * (xx * noise_xx + 2 * xy * noise_xy + yy * noise_yy)
    forgetting, mse = loss.forgetting, emse + noise_power
    mean = mse / (1 - forgetting) if to_fixed_point else statistics[SUM_MEAN]
    increment = 2 * forgetting * mean * mse + fourth_moment
    square = increment / (1 - forgetting**2) if to_fixed_point else statistics[SUM_MEAN_SQUARE]
    statistics[SUM_MEAN] = forgetting * mean + mse
    statistics[SUM_MEAN_SQUARE] = forgetting**2 * square + increment
