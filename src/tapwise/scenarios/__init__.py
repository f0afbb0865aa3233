"""System identification experiments as plain data: a system, its input and its output noise."""

from tapwise.scenarios import signals, systems
from tapwise.scenarios.scenario import BLOCK_SAMPLES, Scenario, Trial, TrialBlock

__all__ = ["BLOCK_SAMPLES", "Scenario", "Trial", "TrialBlock", "signals", "systems"]
