"""Three antennas pick one BPSK user out of five, trained on that user's known symbols.

A linear beamformer with three antennas can null two interferers. BPSK is noncircular, so the
conjugate of each antenna is as good as another antenna, and a widely linear one nulls all four.
"""

import numpy as np

import tapwise as tw

rng = np.random.default_rng(0)
ANTENNAS, TRAINING, PAYLOAD = 3, 300, 5000
bearings = np.radians([10, -50, -15, 30, 65])  # the desired user comes first
carrier_phases = np.array([0.0, 2.1, 0.9, 2.6, 1.2])

steering = np.exp(1j * (np.pi * np.outer(range(ANTENNAS), np.sin(bearings)) + carrier_phases))
symbols = rng.choice([-1.0, 1.0], (len(bearings), TRAINING + PAYLOAD))
noise = rng.standard_normal((ANTENNAS, 2 * (TRAINING + PAYLOAD))).view(complex)
antennas = steering @ symbols + 0.03 * noise
desired = symbols[0]

sinr_db = {}
for name, algorithm in {"linear": tw.rls(), "widely linear": tw.widely_linear(tw.rls())}.items():
    beamformer = tw.Filter(algorithm, taps=1, inputs=ANTENNAS, dtype=complex)
    beamformer.process(antennas[:, :TRAINING], desired[:TRAINING])
    _, error = beamformer.process(antennas[:, TRAINING:], desired[TRAINING:], adapt=False)
    sinr_db[name] = tw.metrics.reduction_db(desired[TRAINING:], error)
    print(f"{name:>13}: signal over interference and noise {sinr_db[name]:.1f} dB")

assert sinr_db["linear"] < 10
assert sinr_db["widely linear"] > 20
