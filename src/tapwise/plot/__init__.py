"""Figures. Each function draws on ``ax=``, or else on a new figure, and returns the axes."""

# The imports are lazy because Matplotlib is slow to load.
lazy from tapwise.plot.curves import learning_curves, sweep
lazy from tapwise.plot.responses import (
    coherence,
    energy_decay,
    frequency_response,
    phase_response,
    residual,
    response,
)

__all__ = [
    "coherence",
    "energy_decay",
    "frequency_response",
    "learning_curves",
    "phase_response",
    "residual",
    "response",
    "sweep",
]
