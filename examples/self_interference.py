"""A full-duplex radio receives its own transmitter 50 dB above the desired signal.

The interference has passed through an unbalanced mixer and a compressing amplifier, which limits a
linear canceller. Given a polynomial model, `cancel` estimates the delay, the taps and the offset.
"""

import numpy as np
from scipy.signal import lfilter

import tapwise as tw

rng = np.random.default_rng(0)
SAMPLES = 20_000


def draw_baseband_noise(power):
    return np.sqrt(power / 2) * (rng.standard_normal(SAMPLES) + 1j * rng.standard_normal(SAMPLES))


transmitted = draw_baseband_noise(1.0)
mixed = transmitted + 0.02j * transmitted.conj()
amplified = mixed * (1 - 0.02 * np.abs(transmitted) ** 2)
interference = lfilter([0, 0, 0, 0, 0, 0.9, 0.3 - 0.3j, 0.1j], 1, amplified)
desired = draw_baseband_noise(1e-5)
received = interference + desired + (0.1 - 0.2j)

models = {"linear": None, "polynomial": tw.memory_polynomial(tw.rls(), order=3, conjugate=True)}
cancellation_db = {}
for name, model in models.items():
    result = tw.cancel(transmitted, received, algorithm=model)
    cancellation_db[name] = tw.metrics.reduction_db(interference, result.cleaned - desired)
    print(f"{name:>10}: cancellation {cancellation_db[name]:.1f} dB, peak at lag {result.peak_lag}")

assert cancellation_db["linear"] < 35
assert cancellation_db["polynomial"] > 55  # the residual is below the desired signal
