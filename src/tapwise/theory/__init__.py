"""Mean-square analysis: predicts learning curves and step-size bounds without running a filter.

Every function takes an algorithm and a scenario, as ``tw.simulate`` does. A result lists its
``assumptions``; where one is violated, `NoModelError` names it.
"""

from tapwise.theory.aclmk import predict_aclmk_steady_state, reconstruct_earlier_aclmk_curve
from tapwise.theory.prediction import Prediction, learning_curve, steady_state
from tapwise.theory.results import Combination, ErrorMoments, NoModelError, SteadyState
from tapwise.theory.step_size import (
    compute_mean_square_bound,
    find_best_forgetting,
    find_best_step,
    max_step,
    step_for_floor,
)

__all__ = [
    "Combination",
    "ErrorMoments",
    "NoModelError",
    "Prediction",
    "SteadyState",
    "compute_mean_square_bound",
    "find_best_forgetting",
    "find_best_step",
    "learning_curve",
    "max_step",
    "predict_aclmk_steady_state",
    "reconstruct_earlier_aclmk_curve",
    "steady_state",
    "step_for_floor",
]
