"""Blind equalisation of 16-QAM through multipath, with a carrier offset and leading noise.

The pulses are rectangular, and the receiver has no matched filter and no timing recovery.
"""

import numpy as np
from scipy.signal import correlate, lfilter

import tapwise as tw

rng = np.random.default_rng(0)
SYMBOL_COUNT, SAMPLES_PER_SYMBOL, CARRIER_OFFSET = 10_000, 4, 0.005

levels = np.array([-3, -1, 1, 3]) / np.sqrt(10)
transmitted = rng.choice(levels, SYMBOL_COUNT) + 1j * rng.choice(levels, SYMBOL_COUNT)
channel = [1, 0, 0, 0, 0, 0.4j, 0, 0, 0, -0.2]
signal = lfilter(channel, 1, np.repeat(transmitted, SAMPLES_PER_SYMBOL))
signal = np.r_[np.zeros(3000), signal]
received = signal * np.exp(2j * np.pi * CARRIER_OFFSET * np.arange(len(signal)))
received += 0.07 * rng.standard_normal(2 * len(signal)).view(complex)

result = tw.equalize(received, constellation="16qam", samples_per_symbol=SAMPLES_PER_SYMBOL)
for label, value in result.summarize():
    print(f"{label:>14}: {value}")

# A blind receiver cannot know the delay, or the phase to better than a quarter turn.
correlation = correlate(result.symbols, transmitted)
peak = abs(correlation).argmax()
rotation = 1j ** np.rint(np.angle(correlation[peak]) / (np.pi / 2))
decisions = result.decisions[peak - SYMBOL_COUNT + 1 :][20 : SYMBOL_COUNT - 20] / rotation
error_rate = np.mean(abs(decisions - transmitted[20:-20]) > 0.1)
print(f"{'Symbol errors':>14}: {error_rate:.2%}")

assert result.locked
assert error_rate < 0.001
