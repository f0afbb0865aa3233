"""A loudspeaker in a duct cancels a fan's noise, with a measured model of the secondary path.

The loudspeaker is then wired in reverse, so that control would add noise. Run with a file name to
save the figure.
"""

import sys

import numpy as np
from scipy.signal import butter, lfilter

import tapwise as tw
lazy from tapwise.plot.style import create_figure

rng = np.random.default_rng(0)
SAMPLE_RATE, SAMPLE_COUNT = 16_000, 32_000

time = np.arange(SAMPLE_COUNT) / SAMPLE_RATE
rumble = lfilter(
    *butter(2, [100, 2000], "bandpass", fs=SAMPLE_RATE), rng.standard_normal(len(time))
)
reference = rumble + 0.3 * np.sin(2 * np.pi * 240 * time)
primary_path = np.r_[np.zeros(40), rng.standard_normal(40) * 0.85 ** np.arange(40)]
secondary_path = np.r_[np.zeros(12), 0.6, 1.0, -0.3, 0.1]
disturbance = lfilter(primary_path, 1, reference) + 0.02 * rng.standard_normal(len(time))

probe = rng.standard_normal(4000)  # played with the fan off
model = tw.identify(probe, lfilter(secondary_path, 1, probe) + 0.02 * rng.standard_normal(4000))

runs = {
    "Default": (secondary_path, {}),
    "Filtered-x NLMS": (secondary_path, {"algorithm": tw.nlms(step=0.1), "modified": False}),
    "Default, loudspeaker reversed": (-secondary_path, {}),
}
results = {
    name: tw.simulate_noise_control(reference, disturbance, path, model=model, taps=128, **options)
    for name, (path, options) in runs.items()
}
for name, result in results.items():
    print(f"{name}: {result.final_reduction_db:.1f} dB at the end", *result.findings, sep="\n  ")

if __name__ == "__main__" and len(sys.argv) > 1:
    figure, (ax,) = create_figure(height=3.6)
    for name, result in results.items():
        levels = result.levels
        change_db = tw.metrics.decibels(levels.residual / levels.desired)
        ax.plot(levels.sample / SAMPLE_RATE, change_db, label=name)
    ax.set(xlabel="Time (s)", ylabel="Residual over uncontrolled noise (dB)", xlim=(0, 2))
    ax.legend(frameon=False, loc=(0.62, 0.38))
    figure.savefig(sys.argv[1])

default, nlms, reversed_loudspeaker = results.values()
assert default.final_reduction_db > max(nlms.final_reduction_db, 30)
assert reversed_loudspeaker.final_reduction_db == 0
assert [finding.code for finding in reversed_loudspeaker.findings] == ["backed_off"]
