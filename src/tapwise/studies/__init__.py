"""Monte Carlo studies: compare algorithms, sweep their settings, or optimise them."""

from tapwise.studies.results import MEASURES, Curve, Measure, Study, Sweep
from tapwise.studies.simulation import DivergenceWarning, simulate, sweep
from tapwise.studies.tuning import Tuned, tune

__all__ = [
    "MEASURES",
    "Curve",
    "DivergenceWarning",
    "Measure",
    "Study",
    "Sweep",
    "Tuned",
    "simulate",
    "sweep",
    "tune",
]
