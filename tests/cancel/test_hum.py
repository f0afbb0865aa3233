"""`remove_hum` and `enhance_lines`, which need no reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tapwise as tw
from tapwise.metrics import reduction_db


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def make_tone(frequency, rate, length):
    return np.sin(2 * np.pi * frequency / rate * np.arange(length) + 1)


def make_hum(frequency, rate, length, *, deviation=0.0, orders=(1, 2, 3, 7)):
    phase = 2 * np.pi * np.cumsum(frequency + deviation * np.sin(np.arange(length) / rate)) / rate
    return sum(np.cos(k * phase + k) / k for k in orders if k * frequency <= rate / 2)


@pytest.mark.parametrize(
    ("frequency", "rate", "seconds", "deviation"),
    [(50, 1000, 5, 0), (60.3, 44_100, 2, 0), (49.9, 1000, 70, 0.1), (50, 1000, 0.33, 0)],
)
def test_hum_is_tracked_and_removed_with_its_harmonics(frequency, rate, seconds, deviation):
    expected = 7 + 0.02 * make_noise(int(rate * seconds))
    hum = make_hum(frequency, rate, len(expected), deviation=deviation)
    result = tw.remove_hum(expected + hum, sample_rate=rate)
    assert reduction_db(hum, result.cleaned - expected) > 42
    assert result.hum_frequency == pytest.approx(frequency, abs=0.02)
    assert result.findings[0].values["orders"] == (1, 2, 3, 7)


@pytest.mark.parametrize(
    ("frequency", "rate"), [(50, 100), (49.98, 100), (50, 101), (60, 125), (60, 128), (50, 200)]
)
def test_hum_is_removed_down_to_the_nyquist_rate(frequency, rate):
    noise, hum = 0.02 * make_noise(6000), make_hum(frequency, rate, 6000)
    assert reduction_db(hum, tw.remove_hum(noise + hum, sample_rate=rate).cleaned - noise) > 30


def test_reported_interference_reduction_is_near_the_true_one_under_a_loud_signal():
    expected = 100 * make_tone(3, 1000, 20_000) + 0.05 * make_noise(20_000)
    hum = make_hum(50.02, 1000, 20_000)
    result = tw.remove_hum(expected + hum, sample_rate=1000)
    assert result.reduction_db < 0.01
    assert result.interference_reduction_db == pytest.approx(
        reduction_db(hum, result.cleaned - expected), abs=6
    )


@pytest.mark.parametrize(
    "d",
    [make_noise(8000), make_tone(1000, 8000, 8000), make_tone(100, 8000, 8000), np.zeros(8000)],
    ids=["noise", "tone", "tone on a low harmonic", "silence"],
)
def test_signal_without_hum_is_unchanged(d):
    result = tw.remove_hum(d, sample_rate=8000)
    assert_array_equal(result.cleaned, d)
    assert (result.hum_frequency, result.findings[0].code) == (None, "no_hum")


@pytest.mark.parametrize(("frequency", "period"), [(49, 2), (49, 1), (58.27, 1.5), (98, 0.5)])
def test_repeated_bass_note_is_unchanged(frequency, period):
    times = np.arange(20_000) / 2000
    partials = sum(np.sin(2 * np.pi * frequency * k * times) / k**1.5 for k in range(1, 8))
    d = partials * np.exp(-1.5 * (times % period)) + 1e-3 * make_noise(len(times))
    assert_array_equal(tw.remove_hum(d, sample_rate=2000).cleaned, d)


@pytest.mark.parametrize(("frequency", "amplitude"), [(48, 30), (51, 1), (61, 10), (151, 1)])
def test_nearby_tone_is_kept(frequency, amplitude):
    expected = amplitude * make_tone(frequency, 1000, 20_000) + 0.05 * make_noise(20_000)
    hum = make_hum(50.02, 1000, 20_000, orders=(1, 3))
    assert (
        reduction_db(hum, tw.remove_hum(expected + hum, sample_rate=1000).cleaned - expected) > 40
    )


def test_strong_tone_on_a_high_harmonic_is_kept():
    expected = make_tone(1000, 8000, 16_000) + 0.001 * make_noise(16_000)
    result = tw.remove_hum(expected + make_hum(50, 8000, 16_000), sample_rate=8000)
    assert reduction_db(expected, result.cleaned - expected) > 50
    assert result.findings[1].values["frequency"] == pytest.approx(1000, abs=0.1)


def test_loud_tone_at_100_hz_does_not_mask_hum_at_60():
    expected = 3 * make_tone(100, 2000, 8000) + 0.01 * make_noise(8000)
    result = tw.remove_hum(expected + make_hum(60, 2000, 8000), sample_rate=2000)
    assert result.hum_frequency == pytest.approx(60, abs=0.01)
    assert result.cleaned @ expected == pytest.approx(expected @ expected, rel=0.01)


def test_steep_baseline_does_not_bias_the_hum():
    expected = np.linspace(0, 1000, 5000) + 0.02 * make_noise(5000)
    hum = make_hum(50, 1000, 5000)
    assert (
        reduction_db(hum, tw.remove_hum(expected + hum, sample_rate=1000).cleaned - expected) > 50
    )


def test_sentinel_sample_is_kept_and_does_not_mask_the_hum():
    expected, hum = 0.02 * make_noise(5000), make_hum(50, 1000, 5000)
    d = expected + hum
    d[1234] = 9.9e37
    cleaned = tw.remove_hum(d, sample_rate=1000).cleaned
    assert cleaned[1234] == 9.9e37
    assert reduction_db(hum, np.delete(cleaned - expected, 1234)) > 35


def test_channels_share_the_mains_phase_so_a_weak_one_gains():
    expected = 0.1 * make_noise(3, 15_000)
    hum = [[1], [-0.5], [0.02]] * make_hum(50, 500, 15_000, deviation=0.1)
    result = tw.remove_hum(expected + hum, sample_rate=500)
    alone = tw.remove_hum(expected[2] + hum[2], sample_rate=500)
    errors = result.cleaned - expected
    assert result.reduction_db.shape == result.interference_reduction_db.shape == (3,)
    assert reduction_db(hum[0], errors[0]) > 30
    assert reduction_db(alone.cleaned - expected[2], errors[2]) > 3


@settings(max_examples=8)
@given(st.integers(-30, 30))
def test_level_changes_only_the_scale_of_the_result(decades):
    d = make_hum(60, 1000, 3000) + 0.1 * make_noise(3000)
    scaled = tw.remove_hum(d * 10.0**decades, sample_rate=1000).cleaned
    assert_allclose(scaled / 10.0**decades, tw.remove_hum(d, sample_rate=1000).cleaned, atol=1e-6)


def test_frequency_and_harmonics_select_the_comb():
    d = make_hum(400, 8000, 8000) + 0.01 * make_noise(8000)
    result = tw.remove_hum(d, sample_rate=8000, frequency=406, harmonics=2)
    assert np.var(result.cleaned) == pytest.approx((1 / 3**2 + 1 / 7**2) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("d", "rate", "message"),
    [
        (make_noise(100), 1000, "too short"),
        (make_noise(1000), 90, "too low"),
        (make_noise(1000), 2e7, "lower rate"),
        (make_noise(1000), 0, "sample_rate must be"),
        (1j * make_noise(1000), 1000, "complex"),
    ],
)
def test_recording_that_cannot_contain_hum_is_rejected(d, rate, message):
    with pytest.raises(tw.TapwiseError, match=message):
        tw.remove_hum(d, sample_rate=rate)


@pytest.mark.parametrize("noise_std", [0.1, 1])
def test_line_enhancer_reduces_noise_from_the_first_sample(noise_std):
    indices = np.arange(20_000)
    tones = 2 + np.sin(0.3 * indices) + 0.5 * np.sin(0.9 * indices)
    noise = noise_std * make_noise(len(indices))
    error = tw.enhance_lines(tones + noise).cleaned - tones
    assert reduction_db(noise, error) > 14
    assert reduction_db(noise[:200], error[:200]) > 10


def test_line_enhancer_reports_a_signal_without_tones():
    assert [finding.code for finding in tw.enhance_lines(make_noise(5000)).findings] == ["no_tones"]


def test_line_enhancer_rejects_a_delay_of_zero():
    with pytest.raises(tw.ParameterError, match="delay must be at least 1"):
        tw.enhance_lines(make_noise(100), delay=0)
