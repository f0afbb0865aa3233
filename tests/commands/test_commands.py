"""The commands, run in this process."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import tapwise as tw
from tapwise.cli import main

RATE = 8000
RESPONSE = np.r_[np.zeros(12), 0.8, 0, 0, -0.3]
_RNG = np.random.default_rng(0)
X = 0.1 * _RNG.standard_normal(2 * RATE)
NOISE = 1e-3 * _RNG.standard_normal(2 * RATE)
D = lfilter(RESPONSE, 1, X) + NOISE


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a command line among x.wav and d.wav, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    soundfile.write("x.wav", X, RATE, "DOUBLE")
    soundfile.write("d.wav", D, RATE, "DOUBLE")
    return lambda line, *more: (main([*line.split(), *more]), *capsys.readouterr())


def compute_power_db(signal):
    return 10 * np.log10(np.mean(np.abs(signal) ** 2))


def test_help_loads_no_numerical_library():
    script = (
        "import sys; from tapwise.cli import main; main(['--help']); main(['cancel', '--help']);"
        "sys.exit(len({'numpy', 'scipy', 'numba', 'matplotlib'} & set(sys.modules)))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, "identify" in process.stdout) == (0, True)


def test_identify_prints_one_json_object_and_writes_the_same_response(run_command):
    status, out, _ = run_command("identify x.wav d.wav --taps 20 --delay 0 --json --out fit")
    fit = json.loads(out)
    assert (status, fit["delay"], fit["peak_lag"]) == (0, 0, 12)
    assert_allclose(fit["response"], np.pad(RESPONSE, (0, 4)), atol=1e-3)
    assert_allclose(np.load("fit/response.npy"), fit["response"])
    assert_allclose(soundfile.read("fit/response.wav")[0], fit["response"], atol=1e-7)
    assert_allclose(
        np.loadtxt("fit/response.csv", delimiter=",", skiprows=1)[:, 1], fit["response"]
    )
    assert Path("fit/response.png").read_bytes().startswith(b"\x89PNG")
    assert "d.wav" in Path("fit/report.html").read_text(encoding="utf-8")


def test_summary_describes_the_inputs_and_escapes_names(run_command):
    name = "[red]<b>\x1b[2J"
    table = np.c_[np.arange(len(X)) / RATE, X, D]
    np.savetxt("t.csv", table, delimiter=",", header=f"Run\ntime,{name},out", comments="")
    _, out, _ = run_command("identify t.csv --taps 20 --delay 0")
    assert r"column '[red]<b>\x1b[2J': 16,000 samples at 8 kHz, by column 'time'" in out
    assert "skipped 1 line(s) above" in out
    assert "12 samples (1.5 ms)" in out


def test_cancel_keeps_the_length_rate_and_alignment_of_d(run_command):
    soundfile.write("short.wav", X[:-1000], RATE, "DOUBLE")
    status, out, _ = run_command("cancel short.wav d.wav --out clean.wav --report clean.html")
    cleaned, rate = soundfile.read("clean.wav")
    assert (status, len(cleaned), rate) == (0, len(D), RATE)
    assert compute_power_db((cleaned - NOISE)[RATE:-3000]) < compute_power_db(D) - 30
    assert "x was lengthened with zeros" in out
    assert "d.wav" in Path("clean.html").read_text(encoding="utf-8")


def test_hum_is_removed_from_one_file(run_command):
    np.save("hum.npy", NOISE + np.sin(2 * np.pi * 60 * np.arange(len(D)) / 1000))
    _, out, _ = run_command("cancel hum.npy --hum --rate 1000 --out clean.npy --json")
    assert json.loads(out)["hum_frequency"] == pytest.approx(60, abs=0.05)
    assert compute_power_db(np.load("clean.npy")) < -40


def test_lines_are_kept_from_one_file(run_command):
    tone = 0.1 * np.sin(0.7 * np.arange(len(X)))
    np.save("noisy.npy", X + tone)
    run_command("cancel noisy.npy --lines --out tone.npy")
    assert compute_power_db((np.load("tone.npy") - tone)[RATE:]) < compute_power_db(X) - 6


def test_echo_is_removed_and_its_delay_given(run_command):
    _, out, _ = run_command("echo x.wav d.wav --out clean.wav --report echo.png --json")
    cleaned, _ = soundfile.read("clean.wav")
    assert json.loads(out)["delay"] == 12
    assert len(cleaned) == len(D)
    assert compute_power_db(cleaned[RATE:]) < compute_power_db(D) - 15


def test_algorithms_lists_every_recipe_and_describes_one(run_command):
    listed = {line.split()[0] for line in run_command("algorithms")[1].splitlines() if line}
    assert listed >= set(tw.RECIPES)
    assert "forgetting" in run_command("algorithms rls")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("identify x.wav missing.wav", "missing.wav: No such file"),
        ("identify x.wav", "has one signal"),
        ("identify . d.wav", "is a directory"),
        ("identify x.wav d.wav --taps many", "--taps"),
        ("identify x.wav d.wav --taps 0", "taps must be"),
        ("identify x.wav d.wav --taps 99999999999", "taps must be at most"),
        ("identify x.wav d.wav --rate nan", "rate must be"),
        ("identify x.wav d.wav --algorithm nlsm", "did you mean 'nlms'"),
        ("identify x.wav d.wav --out x.wav", "x.wav"),
        ("cancel x.wav d.wav", "--out"),
        ("cancel x.wav d.wav --out d.wav --force", "is an input"),
        ("cancel x.wav d.wav --out clean.wav --report clean.pdf", ".html or .png"),
        ("cancel x.wav d.wav --hum --out clean.wav", "no reference"),
        ("cancel d.wav --hum --taps 4 --out clean.wav", "--taps is incompatible"),
        ("cancel x.wav --lines --out d.wav", "add --force"),
        ("algorithms nothing", "no algorithm"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(run_command, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run_command(line)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_ctrl_c_in_mid_output_leaves_the_earlier_file(run_command, monkeypatch):
    def interrupt_task(x, d, *, sink, **settings):
        sink(d[..., :100])
        raise KeyboardInterrupt

    Path("clean.wav").write_text("earlier")
    monkeypatch.setattr(tw, "cancel", interrupt_task)
    assert run_command("cancel x.wav d.wav --out clean.wav --force")[0] == 130
    assert Path("clean.wav").read_text() == "earlier"
    assert len(list(Path().iterdir())) == 3


def test_stereo_output_is_identified_and_cancelled(run_command):
    soundfile.write("stereo.wav", np.c_[D, 0.5 * np.roll(D, 7)], RATE, "DOUBLE")
    fit = json.loads(run_command("identify x.wav stereo.wav --json --out fit")[1])
    assert fit["peak_lag"] == [12, 19]
    assert_allclose(soundfile.read("fit/response.wav")[0].max(axis=0), [0.8, 0.4], atol=1e-3)
    assert run_command("cancel x.wav stereo.wav --out clean.wav --report clean.html")[0] == 0
    assert_allclose(soundfile.read("clean.wav")[0][100:].std(axis=0), [1e-3, 5e-4], rtol=0.03)


def test_hum_is_removed_from_every_column(run_command):
    hum = np.outer(np.sin(2 * np.pi * 50 * np.arange(4000) / 250), [1, 2, 3])
    table = np.c_[np.arange(4000) / 250, hum + X[:12_000].reshape(-1, 3)]
    np.savetxt("eeg.csv", table, delimiter=",", header="time,Fz,Cz,Pz", comments="")
    assert "50.00 Hz" in run_command("cancel eeg.csv --hum --out clean.csv")[1]
    assert Path("clean.csv").read_text().splitlines()[0] == "time,Fz,Cz,Pz"
    assert_allclose(
        np.loadtxt("clean.csv", delimiter=",", skiprows=1)[:, 1:], table[:, 1:] - hum, atol=0.03
    )
