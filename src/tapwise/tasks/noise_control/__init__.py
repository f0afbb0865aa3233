"""Feedforward active noise control, live and simulated."""

from tapwise.tasks.noise_control.controller import NoiseController
from tapwise.tasks.noise_control.simulation import NoiseControlResult, simulate_noise_control

__all__ = ["NoiseControlResult", "NoiseController", "simulate_noise_control"]
