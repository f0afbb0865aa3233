"""Estimate a linear system from a whole recording, by model comparison.

1. `conditioning` masks sentinels and normalises the signals.
2. `alignment` estimates the period of x, clock drift and carrier offset.
3. `window` grows the range of lags while the marginal likelihood improves.
4. `fitting` alternates sample `weights`, normal `equations`, the `posterior` and the `priors`.
5. `changes` and `validation` test the result, and `long_recording` extends it past an excerpt.
"""

from tapwise.estimation.estimate import estimate_system
from tapwise.estimation.result import SystemEstimate, apply_response

__all__ = ["SystemEstimate", "apply_response", "estimate_system"]
