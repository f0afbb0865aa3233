import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import butter, chirp, lfilter, max_len_seq, resample
from signals import SYSTEM, experiment, through, white

import tapwise as tw


def get_findings(fit):
    """Map each finding's code to its values."""
    return {finding.code: dict(finding.values) for finding in fit.findings}


@pytest.mark.parametrize("x", [white(2000), np.sign(white(2000))], ids=["noise", "binary"])
def test_clean_recording_has_no_findings(x):
    assert tw.identify(x, through(SYSTEM, x) + 0.05 * white(2000, seed=1)).findings == ()


@pytest.mark.parametrize(("pole", "slope"), [(0, 0), (0.9, 0), (1, 0), (0, 0.01)])
def test_independent_signals_are_unrelated_whatever_their_colour_or_trend(pole, slope):
    x, d = lfilter([1], [1, -pole], white((2, 3000))) + slope * np.arange(3000)
    fit = tw.identify(x, d)
    assert "unrelated" in get_findings(fit)
    assert (fit.explained, fit.main_taps()) == (0, [])


def test_swapped_signals_are_noncausal():
    x = white(3000)
    fit = tw.identify(through([0] * 20 + [1, 0.3], x), x)
    assert get_findings(fit) == {"noncausal": {"peak_lag": -20}}


def test_unexcited_band_is_reported_in_hertz_and_has_no_coherence():
    x = lfilter(*butter(8, 0.3), white(4000))
    fit = tw.identify(x, through(SYSTEM, x) + 0.01 * white(4000, seed=1), sample_rate=8000)
    ((low, high),) = get_findings(fit)["unexcited_bands"]["bands"]
    assert (low, high) == pytest.approx((0.24, 0.5), abs=0.02)
    assert "to 4000 Hz" in fit.findings[0]
    spectra = fit.spectra
    assert_allclose(spectra.is_excited[0], spectra.frequencies < low)
    assert spectra.coherence[spectra.frequencies < 0.1].min() > 0.99
    assert spectra.coherence[spectra.frequencies > 0.4].max() < 0.05


def test_sweep_excites_every_band():
    x = np.pad(chirp(np.arange(6000), 0.001, 6000, 0.5, "logarithmic", phi=-90), (0, 500))
    assert tw.identify(x, through(SYSTEM, x) + 1e-3 * white(6500)).findings == ()


@pytest.mark.parametrize("system", [np.ones(12), np.eye(1, 900, 899)[0]])
def test_response_beyond_the_requested_taps_is_located(system):
    x = white(4000)
    fit = tw.identify(x, through(system, x) + x, taps=10, delay=0)
    assert get_findings(fit)["response_truncated"]["last_lag"] == len(system) - 1


def test_clipping_in_d_is_reported_and_does_not_shrink_the_taps():
    x, d = experiment(4000)
    fit = tw.identify(x, np.clip(d, -0.9, 0.9))
    assert get_findings(fit)["clipping"] == {"signal": "d", "fraction": np.mean(np.abs(d) > 0.9)}
    assert_allclose(fit.response[:8], SYSTEM, atol=2e-4)


def test_collinear_and_constant_inputs_are_named():
    x, d = experiment(1000)
    fit = tw.identify([x, 2 * x, np.ones(1000)], d)
    expected = {"collinear_inputs": {"inputs": (0, 1)}, "constant_input": {"input": 2}}
    assert get_findings(fit) == expected
    assert not fit.response[2].any()


def test_sentinels_in_both_signals_are_masked():
    x, d = experiment(2000, noise=0.01)
    x[500], d[900:905] = -9999, 9.9e37
    fit = tw.identify(x, d)
    counts = {f.values["signal"]: f.values["count"] for f in fit.findings if f.code == "sentinels"}
    assert counts == {"x": 1, "d": 5}
    assert_allclose(fit.response[:8], SYSTEM, atol=1e-3)


def test_click_is_no_sentinel():
    x = 1e-4 * white(1000) + np.eye(1, 1000, 100)[0]
    fit = tw.identify(x, through([0, 0, 1, 0.01], x) + 1e-4 * white(1000, seed=1))
    assert set(get_findings(fit)) <= {"unvalidated"}
    assert_allclose(fit.response, [1, 0.01], atol=5e-4)


def test_trend_is_reported_and_is_not_part_of_explained():
    x, d = experiment(2000, noise=0.2)
    fit = tw.identify(x, d + 0.01 * np.arange(2000))
    assert get_findings(fit) == {"trend": {"trend": pytest.approx(0.01, rel=0.01)}}
    assert fit.explained == pytest.approx(1 - 0.04 / np.var(d), abs=0.02)


def test_periodic_input_gives_the_smallest_causal_delay():
    x = np.resize(2.0 * max_len_seq(9)[0] - 1, 5000)
    d = through(np.pad(SYSTEM, (450, 0)), x) + 0.01 * white(5000)
    fit = tw.identify(x[1000:], d[1000:])
    assert fit.peak_lag == 450
    assert get_findings(fit) == {"periodic_input": {"period": 511}}


def test_distorted_sine_keeps_its_gain_and_reports_the_harmonic():
    angle = 2 * np.pi * np.arange(1500) / 100.3
    x = np.sin(angle) + 0.01 * white(1500)
    d = 0.5 * np.sin(angle + 2) + 0.05 * np.sin(3 * angle) + 0.005 * white(1500, seed=1)
    fit = tw.identify(x, d)
    assert fit.frequency_response(1 / 100.3).gain == pytest.approx(0.5 * np.exp(2j), rel=0.02)
    assert get_findings(fit)["harmonic_distortion"]["level_db"] == pytest.approx(-20, abs=1.5)


def test_integrator_is_named():
    x = np.repeat(np.sign(white(40)), 10)
    findings = get_findings(tw.identify(x, 0.1 * np.cumsum(x) + 0.01 * white(400, seed=1)))
    assert "integrating" in findings
    assert "unrelated" not in findings


@pytest.mark.parametrize("extra_samples", [-1, 6])
def test_clock_drift_is_estimated_and_compensated(extra_samples):
    x = resample(white(10_000), 20_000)
    d = resample(through(np.pad(SYSTEM, (30, 0)), x), 20_000 + extra_samples)[:16_000]
    fit = tw.identify(x[:16_000], d + 0.01 * white(16_000, seed=1))
    assert get_findings(fit)["clock_drift"]["drift_ppm"] == fit.drift_ppm
    assert fit.drift_ppm == pytest.approx(50 * extra_samples, abs=0.2)
    assert tw.metrics.reduction_db(d[100:], (fit.predict(x)[:16_000] - d)[100:]) > 45


@pytest.mark.parametrize("offset", [-0.031, 5e-6])
def test_carrier_offset_is_estimated_and_compensated(offset):
    x = 1 + white(4000, complex)
    d = through([0, 0, 0, 1, 0.4j], x) * np.exp(2j * np.pi * offset * np.arange(4000))
    fit = tw.identify(x, d + 0.01 * white(8000, seed=1).view(complex))
    assert get_findings(fit) == {"frequency_offset": {"frequency_offset": fit.frequency_offset}}
    assert fit.frequency_offset == pytest.approx(offset, abs=1e-7)
    assert_allclose(fit.response[3 - fit.delay :][:2], [1, 0.4j], atol=2e-3)
    assert_allclose(fit.predict(x), d, atol=0.01)


@pytest.mark.parametrize(
    ("samples", "index", "noise", "lag"),
    [(200, 100, 0.01, 0), (4000, 400, 0.05, 0), (4000, 3700, 0.05, 0), (4000, 2800, 0, 600)],
)
def test_sudden_change_gives_the_latest_response_and_its_index(samples, index, noise, lag):
    x, d = experiment(samples, noise=noise)
    latest = np.array([-0.4, 0.2, 0.6])
    d[index:] += (through(np.pad(latest, (lag, 0)), x) - through(SYSTEM, x))[index:]
    fit = tw.identify(x, d)
    assert fit.changed_at == pytest.approx(index, abs=4)
    assert get_findings(fit) == {"sudden_change": {"sample": fit.changed_at}}
    assert fit.delay == lag
    assert_allclose(fit.response, latest, atol=0.01)


@pytest.mark.parametrize("gains", [[1, -1, 0.5], [1, -1]])
@pytest.mark.slow
def test_last_gain_change_counts_and_is_no_drift(gains):
    x = white(6000)
    fit = tw.identify(x, x * np.repeat(gains, 6000 // len(gains)) + 0.01 * white(6000, seed=1))
    assert fit.changed_at == pytest.approx(6000 - 6000 // len(gains), abs=4)
    assert fit.drift_ppm is None
    assert_allclose(fit.response, gains[-1:], atol=0.002)


def test_gain_ramp_is_a_gradual_change():
    x = white(8000)
    fit = tw.identify(x, x * np.linspace(1, 2, 8000) + 0.01 * white(8000, seed=1))
    assert "gradual_change" in get_findings(fit)
    assert fit.response.max() > 1.7


def test_drifting_output_is_unrelated_to_a_lone_step():
    fit = tw.identify(1.0 * (np.arange(2000) > 800), lfilter([1], [1, -0.995], white(2000)))
    assert set(get_findings(fit)) - {"unexcited_bands"} == {"unrelated"}


def test_curved_baseline_is_no_change():
    x, d = experiment(3000, noise=0.01)
    fit = tw.identify(x, d + 30 * np.exp(-np.arange(3000) / 700))
    assert fit.changed_at is None
    assert_allclose(fit.response[:8], SYSTEM, atol=0.005)
