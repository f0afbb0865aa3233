import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.signal import butter, lfilter
from signals import SYSTEM, experiment, white

import tapwise as tw
from tapwise.dsp.decay import estimate_reverberation_time
from tapwise.plot import responses, style
from tapwise.report.identification import report, summarize_fit


def make_room_response(reverberation_time, rate, length):
    return white(length, seed=3) * 10 ** (-3 * np.arange(length) / (reverberation_time * rate))


def test_page_shows_findings_and_figures_and_escapes_text():
    x, d = experiment(500)
    fit = tw.identify(x[:-9], d[9:])
    page = report(fit, sample_rate=1000, subtitle="<script>x.wav")
    assert fit.findings[0] in page
    assert "-9 samples (-9 ms)" in page
    assert page.count("data:image/png") == 3
    assert "<script" not in page
    assert "http:" not in page


def test_magnitude_and_phase_are_drawn_in_hertz_on_the_given_axes():
    fit, ax = tw.identify(*experiment(500)), Figure().subplots()
    assert tw.plot.frequency_response(fit, sample_rate=100, ax=ax) is ax
    frequencies, gains_db = ax.lines[0].get_data()
    gains = np.exp(-2j * np.pi * np.outer(frequencies / 100, np.arange(8))) @ SYSTEM
    assert_allclose(gains_db, 20 * np.log10(np.abs(gains)), atol=0.05)
    degrees = responses.phase_response(fit).lines[0].get_ydata()
    assert_allclose(degrees, np.angle(gains, deg=True), atol=0.5)


def test_audio_has_a_logarithmic_axis_and_unexcited_bands_are_grey():
    x = lfilter(*butter(12, 0.25), white(4000))
    fit = tw.identify(x, 0.5 * x + 1e-3 * white(4000, seed=1), sample_rate=16_000)
    ax = responses.coherence(fit)
    frequencies, coherence = ax.lines[0].get_data()
    assert (ax.get_xscale(), ax.get_xlim()[1]) == ("log", 8000)
    assert coherence[(frequencies > 0) & (frequencies < 1500)].min() > 0.99
    grey = ax.collections[0].get_paths()[0]
    assert [grey.contains_point((f, 0.5)) for f in (1000, 6000)] == [False, True]


@pytest.mark.parametrize("taps", [8, 200])
def test_every_input_of_a_complex_system_is_drawn(taps):
    x = white((2, 800), complex)
    fit = tw.identify(x, x[0] - 1j * x[1], taps=taps)
    impulse, spectrum = responses.draw_panels(
        fit, responses.response, responses.frequency_response
    ).axes
    assert [text.get_text() for text in impulse.get_legend().texts] == ["Input 1", "Input 2"]
    assert spectrum.get_xlim() == (-0.5, 0.5)


@pytest.mark.parametrize("seconds", [0.2, 1.5])
def test_reverberation_time_of_an_exponential_decay(seconds):
    response = make_room_response(seconds, 8000, int(8000 * seconds))
    assert estimate_reverberation_time(response, 8000) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize(
    "response",
    [white(4000), make_room_response(2, 8000, 4000), np.kron(0.3 ** np.arange(9), np.eye(500)[0])],
    ids=["no decay", "truncated", "discrete echoes"],
)
def test_response_without_a_clear_decay_has_no_reverberation_time(response):
    assert estimate_reverberation_time(response, 8000) is None


def test_summary_of_a_room_gives_its_reverberation_time():
    x = white(8000)
    d = lfilter(make_room_response(0.1, 8000, 800), 1, x) + 1e-3 * white(8000, seed=1)
    summary = dict(summarize_fit(tw.identify(x, d), 8000))
    assert float(summary["Reverberation"].split()[0]) == pytest.approx(0.1, abs=0.015)


def test_label_is_drawn_literally():
    figure, (ax,) = style.create_figure()
    ax.plot([1], label=style.escape_label("_costs $\\nonsense$"))
    legend = ax.legend()
    figure.draw_without_rendering()
    assert legend.texts[0].get_text() == " _costs \\$\\nonsense\\$"
