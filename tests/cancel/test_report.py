import re
import runpy
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import soundfile

import tapwise as tw
from tapwise.cli import main
from tapwise.plot.cancellation import overview, spectrograms
from tapwise.report.cancellation import report

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_meets_its_own_assertions(example):
    assert "assert " in example.read_text()
    runpy.run_path(str(example))


def test_demo_ranks_the_filters_and_runs_twice(tmp_path, capsys):
    for _ in range(2):
        assert main(["demo", "--out", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " dB  " in line]
    floors = {row[0]: float(row[row.index("dB") - 1]) for row in rows}
    assert floors["Sparse"] + 10 < floors["CIM-PNMCC"] < min(floors["NLMS"], floors["PNLMS"]) - 10
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert "data:image/png" in (tmp_path / "demo.html").read_text("utf-8")


def test_demo_does_not_replace_another_file(tmp_path, capsys):
    (tmp_path / "demo.html").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) != 0
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "demo.html").read_text() == "mine"


@pytest.fixture(scope="module")
def result():
    x, expected = np.random.default_rng(0).standard_normal((2, 4000))
    return tw.cancel(x[3:], 0.1 * expected + x)


def test_figure_shows_the_output_and_spectra_that_add_up_to_its_power(result):
    _, after, _, spectra = overview(result, sample_rate=1000).axes
    seconds, samples = after.lines[0].get_data()
    assert np.array_equal(samples, result.cleaned[np.rint(1000 * seconds).astype(int)])
    frequencies, density_db = spectra.lines[1].get_data()
    total = np.trapezoid(10 ** (density_db / 10), frequencies)
    assert total == pytest.approx(np.var(result.cleaned), rel=0.05)


def test_report_shows_the_summary_and_escapes_text(result):
    page = report(result, sample_rate=1000, subtitle="<b>.wav")
    assert f"{result.reduction_db:.1f} dB overall" in page
    assert f"{result.interference_reduction_db:.1f} dB removed" in page
    assert "3 samples (3 ms)" in page
    assert "3 samples shorter" in page
    assert "&lt;b&gt;.wav" in page
    assert "<audio" not in page


def test_players_hold_the_audio_before_and_after_at_one_gain(result):
    encoded = re.findall(r"audio/flac;base64,([^\"]+)", report(result, sample_rate=8000))
    before, after = (soundfile.read(BytesIO(b64decode(each)))[0] for each in encoded)
    assert np.corrcoef(after, result.cleaned)[0, 1] > 0.9999
    assert tw.metrics.reduction_db(before, after) == pytest.approx(result.reduction_db, abs=0.05)


def test_spectrograms_share_a_scale_and_show_the_reduction(result):
    before, after = (ax.images[0] for ax in spectrograms(result).axes[:2])
    assert before.get_clim() == after.get_clim()
    assert np.mean(before.get_array() - after.get_array()) == pytest.approx(20, abs=1)
