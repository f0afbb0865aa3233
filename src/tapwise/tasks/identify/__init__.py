"""`identify`: run the estimator or an adaptive filter on each output, and report the result."""

from tapwise.tasks.identify.result import Identification
from tapwise.tasks.identify.task import identify

__all__ = ["Identification", "identify"]
