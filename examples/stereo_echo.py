"""Two loudspeakers play a far talker into one microphone, and a near talker joins in.

Both channels carry the same voice, so the two paths are not identifiable. Their summed echo
can still be cancelled, here live, in the 10 ms blocks that a sound card would deliver.
"""

import numpy as np
from scipy.signal import fftconvolve, lfilter

import tapwise as tw

rng = np.random.default_rng(0)
SAMPLE_RATE, BLOCK_SIZE = 16_000, 160
time = np.arange(8 * SAMPLE_RATE) / SAMPLE_RATE


def generate_voice(syllables_per_second):
    envelope = np.sin(np.pi * syllables_per_second * time) ** 2
    return 0.02 * envelope * lfilter([1], [1, -1.2, 0.6], rng.standard_normal(len(time)))


def apply_room(samples, *, delay):
    tail = rng.standard_normal(800) * np.exp(-np.arange(800) / 120)
    return fftconvolve(samples, np.r_[np.zeros(delay), 0.6, 0.05 * tail])[: len(samples)]


far_talker = generate_voice(3.1)
far = np.array([apply_room(far_talker, delay=0), apply_room(far_talker, delay=9)])
echo = apply_room(far[0], delay=400) + apply_room(far[1], delay=430)
near = generate_voice(2.3) * (time > 6) + 1e-4 * rng.standard_normal(len(time))
mic = echo + near

canceller = tw.EchoCanceller(sample_rate=SAMPLE_RATE, highpass=False, suppress=False)
blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(mic), BLOCK_SIZE)]
output = np.concatenate([canceller.process(far[:, block], mic[block]) for block in blocks])
aligned = output[canceller.latency :]
residual = aligned - near[: len(aligned)]  # echo, and any distortion of the near end

for name, start, min_erle_db in ("far end alone", 4, 20), ("double talk", 6, 15):
    span = slice(start * SAMPLE_RATE, (start + 2) * SAMPLE_RATE)
    erle_db = tw.metrics.reduction_db(echo[span], residual[span])
    print(f"{name:>13}: ERLE {erle_db:.1f} dB")
    assert erle_db > min_erle_db
