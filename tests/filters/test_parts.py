"""Built-in parts combine pairwise, and user-defined parts compile into the same loops."""

import math
from dataclasses import dataclass
from itertools import combinations, product
from typing import TYPE_CHECKING
lazy from colorsys import rgb_to_yiq

import equations as eq
import numpy as np
import pytest
from numpy.testing import assert_allclose
from signals import experiment

import tapwise as tw
from tapwise import gains, losses, penalties, steps

if TYPE_CHECKING:
    from tapwise.ops import Value

FACTORS = [
    [
        (losses.Squared(), lambda: None),
        (losses.Correntropy(width=1.0), lambda: eq.make_correntropy_score(1.0)),
        (losses.Kurtosis(forgetting=0.2), lambda: eq.make_kurtosis_score(0.2)),
    ],
    [
        (gains.Uniform(), lambda: None),
        (gains.Proportionate(least_peak=0.01), eq.make_proportionate_gains),
        (gains.LargestInputs(active=7), lambda: eq.make_mmax_gains(7)),
    ],
    [(0.01, None), (steps.Normalized(size=0.01, eps=0.5), 0.5)],
    [
        ((), None),
        ((penalties.L0(attraction=1e-5),), eq.make_l0_attractor(1e-5)),
        (
            (penalties.L1(attraction=1e-5), penalties.CorrentropyMetric(attraction=1e-6)),
            lambda w: eq.make_l1_attractor(1e-5)(w) + eq.make_cim_attractor(1e-6, 0.02)(w),
        ),
    ],
    [float, complex],
]


def generate_pairwise_cover():
    """Greedily select one level per factor until every pair of levels is covered."""
    pairs = {
        choice: set(combinations(enumerate(choice), 2))
        for choice in product(*(range(len(factor)) for factor in FACTORS))
    }
    missing = set().union(*pairs.values())
    while missing:
        best = max(pairs, key=lambda choice: len(pairs[choice] & missing))
        missing -= pairs[best]
        yield best


def assert_matches_update(algorithm, update, dtype=float):
    x, d = experiment(200, dtype, noise=0.05)
    error = tw.Filter(algorithm, 11, dtype=dtype).process(x, d).error
    assert_allclose(error, eq.run_recursion(update, x, d, 11)[0], atol=1e-11)


@pytest.mark.parametrize("choice", list(generate_pairwise_cover()), ids=str)
def test_each_pair_of_parts_matches_the_equations(choice):
    loss, gain, step, penalty, dtype = (
        factor[index] for factor, index in zip(FACTORS, choice, strict=True)
    )
    algorithm = tw.Gradient(loss=loss[0], gain=gain[0], step=step[0], penalties=penalty[0])
    assert_matches_update(
        algorithm, eq.make_gradient_update(0.01, loss[1](), gain[1](), step[1], penalty[1]), dtype
    )


def saturate(value, scale):
    return value / math.sqrt(1 + (value / scale) ** 2)


@dataclass(frozen=True)
class PseudoHuber:
    scale: float = 1

    def score(self, e):
        return saturate(e, self.scale)


@dataclass(frozen=True)
class DeadZone:
    threshold: float

    def pull(self, w):
        if abs(w) < self.threshold:
            return 0.1 * w
        return 0.0


@dataclass(frozen=True)
class Annealed:
    def start(self):
        return (0,)

    def advance(self, state):
        return (state[0] + 1,)

    def rate(self, state):
        return 0.1 / math.sqrt(state[0])


def test_user_parts_may_call_helpers_branch_and_keep_state():
    counts = iter(range(1, 201))

    def update(w, u, e):
        return w + 0.1 / np.sqrt(next(counts)) * saturate(e, 0.2) * u - 0.1 * w * (abs(w) < 0.01)

    assert_matches_update(
        tw.Gradient(loss=PseudoHuber(0.2), step=Annealed(), penalties=DeadZone(0.01)), update
    )


def test_redefined_part_class_is_recompiled():
    for factor in (0.5, 2.0):

        @dataclass(frozen=True)
        class Scaled:
            def score(self, error):
                return factor * error  # noqa: B023

        assert_matches_update(
            tw.Gradient(loss=Scaled(), step=0.01), eq.make_gradient_update(0.01 * factor)
        )


@dataclass(frozen=True)
class LazyImportLoss:
    def score(self, error):
        return rgb_to_yiq(error, 0.0, 0.0)[0]  # 0.3 * error


@dataclass(frozen=True)
class TypingOnlyAnnotationLoss:
    scale: Value = 0.3

    def score(self, error: Value) -> Value:
        return self.scale * error


@pytest.mark.parametrize("loss", [LazyImportLoss(), TypingOnlyAnnotationLoss()])
def test_user_parts_may_use_lazy_imports_and_typing_only_annotations(loss):
    assert_matches_update(tw.Gradient(loss=loss, step=0.01), eq.make_gradient_update(0.003))


@dataclass(frozen=True)
class AdaGradGain:
    def fill(self, gains, regressor, errors, tap_state):
        for tap in range(len(gains)):
            tap_state[tap] += (errors[0] * regressor[tap]) ** 2
            gains[tap] = 1 / math.sqrt(1 + tap_state[tap])

    error_count = 1


@dataclass(frozen=True)
class AveragedErrorLoss:
    error_count: int

    def score(self, error, errors, regressor):
        return (errors[0] + errors[-1]) / (2 + regressor[1] ** 2)


@dataclass(frozen=True)
class LaggedWeightPenalty:
    """Pulls each weight towards its value of two updates before."""

    strength: float
    tap_state_rows = 2

    def fill(self, pulls, weights, tap_state):
        for tap in range(len(pulls)):
            pulls[tap] = self.strength * (weights[tap] - tap_state[1, tap])
            tap_state[1, tap], tap_state[0, tap] = tap_state[0, tap], weights[tap]


def test_user_parts_may_use_arrays_past_errors_and_per_tap_state(tmp_path):
    squared_gradients, errors, past_weights = 0, [0, 0], [0, 0]

    def update(w, u, e):
        nonlocal squared_gradients
        squared_gradients += (e * u) ** 2
        errors.append(e)
        past_weights.append(w)
        increment = 0.05 * (e + errors[-3]) / (2 + u[1] ** 2) * u / np.sqrt(1 + squared_gradients)
        return w + increment - 0.3 * (w - past_weights[-3]) - 1e-4 * np.sign(w)

    algorithm = tw.Gradient(
        loss=AveragedErrorLoss(3),
        gain=AdaGradGain(),
        step=0.05,
        penalties=(
            LaggedWeightPenalty(0.1),
            penalties.L1(attraction=1e-4),
            LaggedWeightPenalty(0.2),
        ),
    )
    x, d = experiment(200, noise=0.05)
    f = tw.Filter(algorithm, 11)
    head = f.process(x[:77], d[:77]).error
    tw.save(f, tmp_path / "f.npz")
    f = tw.load(tmp_path / "f.npz", parts=[AveragedErrorLoss, AdaGradGain, LaggedWeightPenalty])
    actual = np.r_[head, f.process(x[77:], d[77:]).error]
    assert_allclose(actual, eq.run_recursion(update, x, d, 11)[0], atol=1e-11)


def test_attractor_warning_names_the_callers_file():
    with pytest.warns(UserWarning, match="keep it below 0.00016") as caught:
        tw.Filter(tw.cim_pnmcc(attraction=1e-2), 8)
    assert caught[0].filename == __file__


def test_loading_a_user_part_requires_its_class(tmp_path):
    f = tw.Filter(tw.Gradient(loss=PseudoHuber(0.2), step=0.01), 11)
    tw.save(f, tmp_path / "f.npz")
    with pytest.raises(tw.DataError, match=r"parts=\[PseudoHuber\]"):
        tw.load(tmp_path / "f.npz")
    assert tw.load(tmp_path / "f.npz", parts=[PseudoHuber]).algorithm == f.algorithm


@dataclass(frozen=True)
class FileOpeningLoss:
    def score(self, error):
        return open("log.txt")  # noqa: PTH123


@dataclass(frozen=True)
class MisspelledInputLoss:
    def score(self, error, enegry):
        return error


@dataclass(frozen=True)
class UnsizedHistoryLoss:
    def score(self, error, errors):
        return errors[1]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": FileOpeningLoss()}, "FileOpeningLoss cannot be compiled as the loss"),
        (
            {"loss": MisspelledInputLoss()},
            "MisspelledInputLoss.score requests 'enegry'.*did you mean 'energy'",
        ),
        ({"loss": PseudoHuber}, "PseudoHuber is a class"),
        ({"loss": PseudoHuber("wide")}, "PseudoHuber.scale must be a real number"),
        ({"loss": UnsizedHistoryLoss()}, "UnsizedHistoryLoss uses past errors.*error_count"),
        ({"refresh_interval": 0}, "refresh_interval must be at least 1"),
        ({"step": steps.SelfRegularized(), "refresh_interval": 2}, "needs refresh_interval=1"),
        ({"loss": abs}, "must be a dataclass"),
        ({"gain": PseudoHuber()}, "PseudoHuber cannot be the gain"),
        ({"gain": gains.Blended(), "step": steps.SelfRegularized()}, "Blended.*SelfRegularized"),
    ],
)
def test_invalid_part_is_rejected_by_name(parts, message):
    with pytest.raises(tw.ParameterError, match=message):
        tw.Filter(tw.Gradient(**parts), 8)
