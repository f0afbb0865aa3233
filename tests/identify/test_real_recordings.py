import numpy as np
import pytest
import soundfile
from signals import through

import tapwise as tw


@pytest.mark.slow
def test_speech_through_a_line_echo_path_with_impulses(recordings):
    x = soundfile.read(recordings / "speech" / "codec2_hts1a.wav")[0]
    system = tw.systems.G168("D.8", delay=100, taps=512).weights.ravel()
    rng = np.random.default_rng(0)
    echo = through(system, x)
    noise_std = np.where(rng.random(len(x)) < 0.05, np.sqrt(20), 0.1)
    fit = tw.identify(x, echo + 0.3 * echo.std() * noise_std * rng.standard_normal(len(x)))
    response = np.zeros(512)
    response[fit.lags] = fit.response
    assert tw.metrics.misalignment_db(response, system) < -30
    assert fit.changed_at is None


@pytest.mark.slow
def test_real_echo_peaks_near_38_ms(recordings):
    x, d = (soundfile.read(recordings / f"echo_real/fst03_{end}.wav")[0] for end in ("far", "mic"))
    fit = tw.identify(x[:48_000], d[:48_000], taps=2048)
    assert fit.peak_lag / 16 == pytest.approx(38, abs=1)
    assert fit.explained > 0.9


def test_heat_exchanger_has_a_negative_static_gain(recordings):
    _, flow, temperature = np.loadtxt(recordings / "records" / "exchanger.dat", delimiter=";").T
    fit = tw.identify(flow, temperature)
    assert fit.delay == 0
    assert fit.response.sum() < -10
    assert fit.explained > 0.85


def test_full_duplex_radio_has_a_short_complex_path(recordings):
    x, d = (np.load(recordings / "fullduplex" / f"{end}.npy").ravel() for end in ("tx", "rx"))
    fit = tw.identify(x, d)
    residual = d - fit.offset - through(np.pad(fit.response, (fit.delay, 0)), x)
    assert tw.metrics.reduction_db((d - d.mean())[100:], residual[100:]) > 37
