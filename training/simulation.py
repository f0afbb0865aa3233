"""Random simulated calls: talkers, loudspeakers, rooms and microphones. No recording is used."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, signal

SAMPLE_RATE = 16000


class Call(NamedTuple):
    far: np.ndarray
    mic: np.ndarray
    speech: np.ndarray  # the near-end talker's part of `mic`
    noise: np.ndarray
    echo: np.ndarray
    has_echo_path: np.ndarray  # per sample


class CallGenerator:
    """Draws one call of ``sample_count`` samples from ``utterances`` of unit power.

    ``is_severe`` adds defects that leave a linear canceller with only a few decibels of ERLE.
    """

    def __init__(self, rng, utterances, sample_count, *, is_severe=False):
        self.is_severe = is_severe
        self.rng, self.utterances, self.sample_count = rng, utterances, sample_count
        self.time = np.arange(sample_count) / SAMPLE_RATE

    def generate_call(self):
        rng, size = self.rng, self.sample_count
        kind = rng.choice(["single talk", "double talk", "headset"], p=[0.3, 0.54, 0.16])
        far = self.generate_far_end()
        has_echo_path = np.full(size, kind != "headset")
        if self.draw_flag(0.07):  # a headset is plugged in or out
            has_echo_path ^= self.time > rng.uniform(0.2, 0.7) * self.time[-1]
        echo = self.generate_echo(far)
        echo = (self.degrade_echo(echo) if self.is_severe else echo) * has_echo_path
        speech = np.zeros(size)
        if kind != "single talk":
            start = rng.uniform(0, 1.5 if kind == "headset" or self.draw_flag(0.4) else 8)
            speech = self.generate_talker(start, max_gap=rng.choice([0.4, 1.5, 4]))
            if self.draw_flag(0.75):
                speech = self.convolve(speech, self.generate_room(rng.uniform(0, 20), 0.7))
            speech *= self.draw_gain(-16, 14) * (10 if self.draw_flag(0.07) else 1)
        if self.draw_flag(0.25):  # clicks, breaths and short words
            start, length = int(rng.integers(size - 8000)), int(rng.integers(300, 8000))
            burst = self.generate_talker(0, 0.1)[:length] * signal.windows.tukey(length)
            speech[start : start + length] += self.draw_gain(-20, 0) * burst
        level = np.sqrt(np.mean(echo**2 + speech**2)) or 1.0
        noise = level * self.draw_gain(-55, -6) * self.generate_noise()
        speech, noise, echo = parts = self.apply_capture_processing(speech, noise, echo)
        mic = np.sum(parts, axis=0)
        if self.draw_flag(0.08):
            limit = np.quantile(abs(mic), rng.uniform(0.99, 0.9999))
            mic = mic.clip(-limit, limit)
        return Call(far, mic, speech, noise, echo, has_echo_path)

    def draw_flag(self, probability):
        return self.rng.random() < probability

    def draw_gain(self, low_db, high_db):
        return 10 ** (self.rng.uniform(low_db, high_db) / 20)

    def draw_log_uniform(self, low, high):
        return np.exp(self.rng.uniform(np.log(low), np.log(high)))

    def generate_curve(self, period):
        """Return a piecewise linear Gaussian process with a knot every ``period`` seconds."""
        knots = self.rng.standard_normal(int(self.time[-1] / period) + 2)
        return np.interp(self.time / period, np.arange(len(knots)), knots)

    def convolve(self, samples, response):
        size = fft.next_fast_len(len(samples) + len(response), real=True)
        spectra = (fft.rfft(np.float32(each), size) for each in (samples, response))
        return fft.irfft(next(spectra) * next(spectra), size)[: len(samples)]

    def equalize(self, samples, std_db, tilt_db=0.0, highpass=20.0, lowpass=1e5):
        """Apply a random smooth causal frequency response; ``tilt_db`` is per octave."""
        frequencies = np.maximum(fft.rfftfreq(512, 1 / SAMPLE_RATE), 15)
        octaves = np.log2(frequencies / 1000)
        gains_db = np.interp(octaves, np.linspace(-4, 3, 12), self.rng.normal(0, std_db, 12))
        log_gains = (gains_db + tilt_db * octaves) * np.log(10) / 20
        log_gains -= np.log1p((highpass / frequencies) ** 4 + (frequencies / lowpass) ** 24) / 2
        cepstrum = fft.irfft(log_gains)  # folding it gives the minimum phase
        cepstrum[1:256] *= 2
        cepstrum[257:] = 0
        return normalize_power(self.convolve(samples, fft.irfft(np.exp(fft.rfft(cepstrum)))))

    def generate_talker(self, start, max_gap):
        """Return utterances with pauses; resampling changes their pitch and formants."""
        rng, samples = self.rng, np.zeros(self.sample_count)
        first_index, speed = rng.integers(len(self.utterances)), rng.integers(14, 26)
        index = int(start * SAMPLE_RATE)
        while index < len(samples):
            utterance = self.utterances[(first_index + rng.integers(15)) % len(self.utterances)]
            utterance = signal.resample_poly(np.float32(utterance), 20, speed)
            if self.draw_flag(0.3):
                utterance = utterance[int(rng.uniform(0, 0.8) * len(utterance)) :]
            utterance = utterance[: len(samples) - index]
            samples[index : index + len(utterance)] = self.draw_gain(-4, 4) * utterance
            index += len(utterance) + int(rng.uniform(0, max_gap) * SAMPLE_RATE)
        if self.draw_flag(0.06):  # whispering and other noise-like sounds
            envelope = np.sqrt(abs(ndimage.uniform_filter1d(samples**2, rng.integers(300, 3000))))
            samples = envelope * self.generate_noise()
        samples *= 10 ** (rng.uniform(0, 0.25) * self.generate_curve(0.25))
        lowpass = rng.uniform(3400, 7500) if self.draw_flag(0.25) else 1e5
        return self.equalize(samples, 4, rng.uniform(-3, 3), rng.uniform(30, 200), lowpass)

    def generate_noise(self):
        rng = self.rng
        noise = self.equalize(rng.standard_normal(self.sample_count), 4, rng.uniform(-7, 1))
        if self.draw_flag(0.2):
            frequency = self.draw_log_uniform(50, 1000)
            noise += rng.uniform(0, 2) * np.sin(2 * np.pi * frequency * self.time)
        if self.draw_flag(0.4):
            noise *= 10 ** (rng.uniform(0, 0.2) * self.generate_curve(rng.uniform(0.1, 2)))
        return noise

    def generate_music(self):
        rng, samples = self.rng, 0.05 * self.generate_noise()
        for _ in range(rng.integers(20, 60)):
            start = rng.integers(self.sample_count)
            time = self.time[: min(rng.integers(2000, 24000), self.sample_count - start)]
            phase = 2 * np.pi * self.draw_log_uniform(80, 1200) * time
            note = sum(rng.random() / order * np.sin(order * phase) for order in range(1, 6))
            samples[start : start + len(time)] += note * np.exp(-rng.uniform(1, 8) * time)
        return normalize_power(samples)

    def generate_far_end(self):
        rng = self.rng
        if self.draw_flag(0.06):
            return self.generate_music() if self.draw_flag(0.6) else self.generate_noise()
        start = rng.uniform(0, 1.5 if self.draw_flag(0.85) else 9)
        far = self.generate_talker(start, max_gap=rng.choice([0.3, 1.0, 1.5, 4]))
        if self.draw_flag(0.5):
            far = normalize_power(self.convolve(far, self.generate_room(rng.uniform(3, 20), 0.6)))
        if self.draw_flag(0.2):
            far = normalize_power(self.compress(far))
        if self.draw_flag(0.85):
            far = far + self.draw_gain(-60, -12) * self.generate_noise()
        if self.draw_flag(0.08):  # packet loss
            far = far * (self.generate_curve(0.3) < 1.5)
        return far

    def compress(self, samples):
        """Apply a dynamic range compressor with a random threshold, ratio and time constant."""
        gain = self.compute_compressor_gain(samples)
        return gain * samples

    def compute_compressor_gain(self, samples):
        rate = 1 / (self.draw_log_uniform(0.005, 0.4) * SAMPLE_RATE)
        power = signal.lfilter([rate], [1, rate - 1], normalize_power(samples) ** 2)
        return (1 + power / self.draw_gain(-15, 5) ** 2) ** -self.rng.uniform(0.1, 0.5)

    def generate_room(self, direct_ratio_db, max_reverberation_time):
        """Return a direct path, early reflections and a tail whose high frequencies die first."""
        rng = self.rng
        reverberation_time = self.draw_log_uniform(0.12, max_reverberation_time)
        time = self.time[: int(reverberation_time * SAMPLE_RATE)]
        decay = 10 ** (-3 * time / reverberation_time)
        low = signal.lfilter([0.3], [1, -0.7], rng.standard_normal(len(time)))
        response = 2 * low * decay + rng.standard_normal(len(time)) * decay ** rng.uniform(1, 2)
        response[rng.integers(8, 600, 8)] += rng.normal(0, 8, 8)
        response /= np.linalg.norm(response)
        response[0] = 10 ** (direct_ratio_db / 20)
        return response / np.linalg.norm(response)

    def apply_loudspeaker(self, far):
        """Return the sound of a small loudspeaker: limiter, saturation, rattle and resonances."""
        rng, sound = self.rng, far
        if self.draw_flag(0.35):
            sound = self.equalize(sound, 4, highpass=rng.uniform(50, 500))
            sound = normalize_power(self.compress(sound))
        if self.draw_flag(0.15):  # a multiband compressor
            low = signal.lfilter(*signal.butter(2, rng.uniform(0.05, 0.3)), sound)
            sound = normalize_power(self.compress(low) + self.compress(sound - low))
        if self.draw_flag(0.55):
            limit, bias = self.draw_log_uniform(0.8, 10), rng.uniform(-0.5, 0.5)
            if self.draw_flag(0.3):
                sound = sound.clip(-limit, limit * (1 + bias))
            else:
                sound = np.tanh(sound / limit + bias) - np.tanh(bias)
            sound = normalize_power(sound)
        if self.draw_flag(0.3):
            excursion = abs(self.equalize(far, 6, -3)) ** rng.uniform(1, 2)
            sound = sound + self.draw_gain(-35, -10) * normalize_power(
                excursion * rng.standard_normal(len(far))
            )
        highpass = self.draw_log_uniform(60, 900)
        return self.equalize(sound, rng.uniform(2, 7), rng.uniform(-2, 2), highpass)

    def generate_echo(self, far):
        """Return the echo of ``far`` at unit power, through a path that may change in many ways."""
        rng, time = self.rng, self.time
        sound = self.apply_loudspeaker(far)
        direct_ratio_db = rng.uniform(-10, 20)
        max_time = 2.0 if self.draw_flag(0.15) else 0.8
        echo = self.convolve(sound, self.generate_room(direct_ratio_db, max_time))
        if self.draw_flag(0.5):  # movement
            for _ in range(2):
                reflection = self.convolve(sound, self.generate_room(-10, 0.5))
                curve = self.generate_curve(self.draw_log_uniform(0.15, 3))
                echo = echo + self.draw_gain(-32, -4) * curve * reflection
        if self.draw_flag(0.15):  # an abrupt path change
            response = np.pad(self.generate_room(direct_ratio_db, 0.8), (rng.integers(60), 0))
            changed = self.draw_gain(-8, 8) * self.convolve(sound, response)
            echo = np.where(time > rng.uniform(0.2, 0.8) * time[-1], changed, echo)
        if self.draw_flag(0.15):  # a volume step
            echo = echo * np.where(time > rng.uniform(1, time[-1]), self.draw_gain(-22, 22), 1)
        delay = np.full(len(time), rng.uniform(0.002, 0.15 if self.draw_flag(0.85) else 0.45))
        for _ in range(rng.choice([0, 1, 3], p=[0.8, 0.14, 0.06])):
            jump = rng.choice([-1, 1]) * self.draw_log_uniform(0.002, 0.25)
            delay[rng.integers(len(time)) :] += jump
        positions = np.arange(len(time)) - np.round(abs(delay) * SAMPLE_RATE)
        if self.draw_flag(0.35):  # clock drift, and the wander of a moving device or a resampler
            positions += rng.normal(0, 8e-5) * SAMPLE_RATE * time
            if self.draw_flag(0.5):
                positions += self.draw_log_uniform(0.1, 8) * self.generate_curve(
                    rng.uniform(0.3, 2)
                )
            echo = ndimage.map_coordinates(echo, [positions], order=3)
        else:
            echo = echo[positions.clip(0).astype(int)] * (positions >= 0)
        if self.draw_flag(0.15):  # the device's own echo suppressor
            (echo,) = apply_spectral_gain([echo], self.draw_random_mask)
        return normalize_power(echo)

    def degrade_echo(self, echo):
        """Apply one or two severe defects to ``echo``."""
        rng, time = self.rng, self.time
        for defect in rng.choice(["hall", "mask", "gate", "volume", "wander"], rng.integers(1, 3)):
            if defect == "hall":
                decay = 10 ** (-3 * time[:56000] / rng.uniform(0.8, 3.5))
                tail = normalize_power(self.convolve(echo, decay * rng.standard_normal(len(decay))))
                echo = echo + self.draw_gain(-10, 10) * tail
            elif defect == "mask":
                (echo,) = apply_spectral_gain([echo], self.draw_random_mask)
            elif defect == "gate":
                curve = self.generate_curve(self.draw_log_uniform(0.05, 2))
                echo = echo * 10 ** (rng.uniform(0.4, 1.5) * np.tanh(2 * curve))
            elif defect == "volume":
                echo = echo * np.where(time > rng.uniform(1, time[-1]), self.draw_gain(-20, 45), 1)
            else:
                wander = self.draw_log_uniform(2, 40) * self.generate_curve(rng.uniform(0.1, 1))
                echo = ndimage.map_coordinates(echo, [np.arange(len(time)) + wander], order=3)
            echo = normalize_power(echo)
        return echo

    def draw_random_mask(self, power):
        rng = self.rng
        widths = rng.uniform(1, 20), self.draw_log_uniform(1, 20)
        field = ndimage.gaussian_filter(rng.standard_normal(power.shape), widths, truncate=2)
        return np.minimum(10 ** (rng.uniform(0.1, 0.6) * normalize_power(field)), 2)

    def apply_capture_processing(self, *parts):
        """Apply a device's noise suppressor and automatic gain control to all ``parts`` alike."""
        rng = self.rng
        if self.draw_flag(0.25):
            floor, threshold = self.draw_gain(-40, -8), self.draw_gain(0, 12) ** 2

            def compute_wiener_gain(power):
                power = ndimage.uniform_filter(power, 3).clip(1e-20)
                noise = threshold * np.quantile(power[:, ::4], 0.15, axis=1, keepdims=True)
                return np.maximum(1 - noise / power, floor)

            parts = apply_spectral_gain(parts, compute_wiener_gain)
        gain = np.ones(self.sample_count)
        if self.draw_flag(0.2):
            gain = self.compute_compressor_gain(sum(parts))
        if self.draw_flag(0.15):  # muted at the start
            gain = gain * np.where(self.time > rng.uniform(0, 0.8), 1, self.draw_gain(-80, -20))
        return [gain * part for part in parts]


def normalize_power(samples):
    return samples / (np.sqrt(np.mean(np.square(samples))) or 1.0)


def apply_spectral_gain(parts, compute_gain):
    """Filter each of ``parts`` by the STFT gain that ``compute_gain`` gives for their sum."""
    spectra = signal.stft(np.float32(parts), nperseg=320)[2]
    gain = np.float32(compute_gain(abs(spectra.sum(axis=0)) ** 2))
    return signal.istft(gain * spectra)[1][:, : len(parts[0])]
