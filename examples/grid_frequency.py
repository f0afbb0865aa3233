"""Estimate the frequency of a three-phase supply whose phases have sagged unequally.

Clarke's transform makes one complex voltage of the three. On a balanced supply it traces a circle,
and ``v[n] = h v[n-1]`` gives the frequency as the angle of h. Unbalance makes it an ellipse, which
takes ``v[n] = h v[n-1] + g conj(v[n-1])``; then ``sin(2 pi f / rate)² = Im(h)² - |g|²``.
"""

import numpy as np

import tapwise as tw

rng = np.random.default_rng(0)
RATE, FREQUENCY, SAMPLES = 1000, 50.3, 10_000
amplitudes = np.array([1.0, 0.7, 0.5])

shifts = 2 * np.pi / 3 * np.arange(3)
angles = 2 * np.pi * FREQUENCY / RATE * np.arange(SAMPLES) - shifts[:, None]
phases = amplitudes[:, None] * np.cos(angles) + 0.005 * rng.standard_normal((3, SAMPLES))
voltage = np.sqrt(2 / 3) * np.exp(1j * shifts) @ phases


def train_predictor(algorithm, initial_weights):
    """The one-step predictor's weights over the last second, a row for each weight."""
    predictor = tw.Filter(algorithm, taps=1, weights=initial_weights)
    weights = predictor.record(voltage[:-1], voltage[1:]).weights
    return weights.reshape(-1, SAMPLES - 1)[:, -RATE:]


# A kurtosis filter's effective step falls with the error power. Starting from a balanced supply at
# the nominal frequency keeps the first errors small, which allows a large step.
nominal = np.exp(2j * np.pi * 50 / RATE)
(h,) = train_predictor(tw.lmk(step=1.0), [nominal])
linear = np.angle(h)
h, g = train_predictor(tw.aclmk(step=1.0), [[nominal], [0]])
widely_linear = np.arcsin(np.sqrt(h.imag**2 - np.abs(g) ** 2))

max_errors = {}
for name, angular_frequency in {"CLMK": linear, "ACLMK": widely_linear}.items():
    estimates = angular_frequency * RATE / (2 * np.pi)
    max_errors[name] = np.abs(estimates - FREQUENCY).max()
    print(f"{name:>5}: mean {estimates.mean():.3f} Hz, maximum error {max_errors[name]:.3f} Hz")

assert max_errors["CLMK"] > 1
assert max_errors["ACLMK"] < 0.05
