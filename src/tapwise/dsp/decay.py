"""Energy decay and reverberation time of an impulse response, after ISO 3382."""

import numpy as np

from tapwise.ops import Array, abs2

_FIT_START_DB, _FIT_STOP_DB = -5.0, -25.0  # the range of T20
_MIN_DYNAMIC_RANGE_DB = 35.0  # ISO 3382 requires the noise 10 dB below the end of that range
_ENVELOPE_SEGMENT_COUNT = 20
_MIN_FIT_SECONDS = 0.02  # a faster decay is a loudspeaker's or a filter's, not a room's


def compute_energy_decay_db(response: Array) -> Array:
    """Schroeder's backward integral of the squared ``response``, relative to its total."""
    remaining = np.cumsum(abs2(response)[::-1])[::-1] + np.finfo(float).tiny
    return 10 * (np.log10(remaining) - np.log10(remaining[0]))


def estimate_reverberation_time(response: Array, sample_rate: float) -> float | None:
    """The seconds for a 60 dB decay, extrapolated from -5 to -25 dB (T20).

    None if ``response`` has no such decay clear of its noise, or only a few discrete echoes.
    """
    decay_db = compute_energy_decay_db(response)
    (indices,) = np.nonzero((decay_db <= _FIT_START_DB) & (decay_db >= _FIT_STOP_DB))
    if len(indices) < max(_MIN_FIT_SECONDS * sample_rate, _ENVELOPE_SEGMENT_COUNT):
        return None
    envelope = [each.mean() for each in np.array_split(abs2(response), _ENVELOPE_SEGMENT_COUNT)]
    has_range = envelope[-1] < max(envelope) * 10 ** (-_MIN_DYNAMIC_RANGE_DB / 10)
    # A reverberant tail falls in small steps; one tap that removes half the rest is an echo.
    if not has_range or np.diff(decay_db[indices[0] : indices[-1] + 2]).min() < -3:
        return None
    return float(-60 / np.polyfit(indices / sample_rate, decay_db[indices], 1)[0])
