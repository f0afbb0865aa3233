"""``tapwise equalize``."""

import json

import numpy as np
import pytest
from links import create_noise, create_qam, measure_snr, simulate_link
from numpy.testing import assert_allclose

import tapwise as tw
from tapwise.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["equalize", *line.split()]), *capsys.readouterr())


def test_sigmf_polarisations_give_symbols_and_a_report(run_command, tmp_path):
    link = simulate_link(create_qam(16), 5000, channels=2, samples_per_symbol=4)
    link.received.T.astype("<c8").tofile("in.sigmf-data")
    fields = {"core:datatype": "cf32_le", "core:sample_rate": 4e6, "core:num_channels": 2}
    (tmp_path / "in.sigmf-meta").write_text(json.dumps({"global": fields}))
    status, output, _ = run_command(
        "in.sigmf-meta --constellation 16qam --symbol-rate 1e6 --out out.sigmf-data"
        " --report report.html --json"
    )
    data, symbols = json.loads(output), tw.read_signal("out.sigmf-meta")
    assert (status, data["locked_ranges"], symbols.rate) == (0, [[0, 5000]], 1e6)
    ratios, sources = zip(*(measure_snr(y, link.symbols) for y in np.asarray(symbols)), strict=True)
    assert sorted(sources) == [0, 1]
    assert_allclose([*ratios, *data["snr_db"]], 23.4, atol=0.4)
    assert "yes, for 5,000 of 5,000 symbols" in (tmp_path / "report.html").read_text()


def test_raw_samples_with_points_and_training_from_files(run_command):
    link = simulate_link(create_qam(4), 2000)
    np.rint(2000 * link.received[0].view(float)).astype("<i2").tofile("in.ci16")
    np.save("points.npy", create_qam(4))
    np.save("training.npy", link.symbols[0, :64])
    status, _, _ = run_command(
        "in.ci16 --constellation points.npy --sps 2 --training training.npy --out out.npy"
    )
    assert status == 0
    assert_allclose(np.load("out.npy")[8:1990], link.symbols[0, 8:1990], atol=0.3)


def test_noise_fails_and_keeps_the_existing_symbol_file(run_command, tmp_path):
    create_noise(np.random.default_rng(0), 1000).astype("<c8").tofile("in.cf32")
    (tmp_path / "out.cf32").write_bytes(b"earlier")
    status, output, _ = run_command(
        "in.cf32 --constellation qpsk --sps 2 --out out.cf32 --report report.png --force"
    )
    assert status == 1
    assert "No signal with this constellation was found" in output
    assert (tmp_path / "out.cf32").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.cf32", "out.cf32", "report.png"]


def test_symbol_period_is_required(run_command):
    status, _, error = run_command("in.cf32 --constellation qpsk")
    assert (status, error) == (1, "tapwise: give either --samples-per-symbol or --symbol-rate\n")
