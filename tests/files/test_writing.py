"""Output is complete or absent, and never clipped."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

from tapwise.cli.outputs import stage_outputs
from tapwise.errors import TapwiseError
from tapwise.io.atomic import write_atomically
from tapwise.io.signals import read_signal
from tapwise.io.writers import SignalHeader, list_output_files, open_signal_writer

SAMPLES = 100 * np.random.default_rng(0).standard_normal(300)


def write_signal(path, samples, rate=8000.0):
    header = SignalHeader(length=len(samples), is_complex=np.iscomplexobj(samples), rate=rate)
    with (
        stage_outputs(list_output_files(path), force=True) as staged_paths,
        open_signal_writer(staged_paths, header) as append,
    ):
        append(samples[:100])
        append(samples[100:])


@pytest.mark.parametrize("extension", ["wav", "npy", "csv", "cf32", "sigmf-data"])
@pytest.mark.parametrize(
    "samples", [SAMPLES, SAMPLES + 1j * SAMPLES[::-1]], ids=["real", "complex"]
)
def test_written_signal_round_trips_unclipped(tmp_path, extension, samples):
    write_signal(path := tmp_path / f"out.{extension}", samples)
    result = read_signal(path, "1+2j" if extension == "wav" and samples.imag.any() else None)
    assert_allclose(result[..., :], samples, rtol=1e-6)
    assert result.rate == (None if extension in ("npy", "cf32") else 8000)


@pytest.mark.parametrize(
    ("name", "rate", "message"),
    [
        ("out.flac", 8000, "would clip"),
        ("out.wav", None, "--rate"),
        ("out.doc", 8000, "must end in"),
    ],
)
def test_unrepresentable_output_is_refused_and_leaves_no_file(tmp_path, name, rate, message):
    with pytest.raises(TapwiseError, match=message):
        write_signal(tmp_path / "new" / "directory" / name, SAMPLES, rate)
    assert not list(tmp_path.iterdir())


def test_interrupt_preserves_existing_file(tmp_path):
    (path := tmp_path / "kept").write_text("old")

    def interrupt_write():
        with write_atomically(path) as staged_path:
            staged_path.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_disk_full_on_last_file_preserves_all_files(tmp_path, monkeypatch):
    paths = [tmp_path / "first", tmp_path / "last"]
    remaining_syncs = [None]

    def fake_fsync(descriptor):
        if not remaining_syncs:
            raise OSError(28, "No space left on device")
        remaining_syncs.pop()

    def write_both(text):
        with stage_outputs(paths, force=True) as staged_paths:
            for staged_path in staged_paths:
                staged_path.write_text(text)

    write_both("old")
    monkeypatch.setattr("os.fsync", fake_fsync)
    with pytest.raises(OSError, match="No space"):
        write_both("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old", "old"]


def test_symlink_and_permissions_are_preserved(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with write_atomically(link) as staged_path:
        staged_path.write_text("new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_input_is_not_overwritten_through_hard_link(tmp_path):
    (source := tmp_path / "input").write_text("data")
    (alias := tmp_path / "alias").hardlink_to(source)
    with pytest.raises(TapwiseError, match="is an input"):
        stage_outputs([alias], force=True, inputs=[source]).__enter__()


def copy_signal(source, destination):
    source_signal = read_signal(source)
    with open_signal_writer(
        list_output_files(destination), SignalHeader.from_signal(source_signal)
    ) as sink:
        sink(source_signal[..., :2])
        sink(source_signal[..., 2:])


@pytest.mark.parametrize(
    "text",
    [
        "Time (ms),Fz,Cz\n0,1.5,2.5\n4,0.5,-1.0\n8,3.0,0.0\n100,1.0,1.0\n104,2.0,0.5\n",
        "Date,Time,flow\n13/1/24,11:59 PM,1.5\n14/1/24,12:00 AM,0.5\n14/1/24,12:01 AM,2.0\n",
        "a_I,a_Q,b_I,b_Q\n1.0,2.0,3.0,4.0\n0.0,1.0,0.0,1.0\n5.0,5.0,5.0,0.0\n",
    ],
)
def test_csv_output_keeps_timestamps_and_column_names(tmp_path, text):
    (source := tmp_path / "in.csv").write_text(text)
    copy_signal(source, destination := tmp_path / "out.csv")
    assert destination.read_text() == text


def test_column_name_cannot_become_a_formula(tmp_path):
    (source := tmp_path / "in.csv").write_text("=A1,b\n1,2\n0,5\n3,1\n")
    copy_signal(source, destination := tmp_path / "out.csv")
    assert destination.read_text().splitlines()[0] == "'=A1,b"


@pytest.mark.parametrize("extension", ["wav", "npy", "csv", "sigmf-data"])
def test_multichannel_blocks_round_trip(tmp_path, extension):
    soundfile.write(source := tmp_path / "in.wav", SAMPLES.reshape(-1, 3), 8000, "DOUBLE")
    copy_signal(source, destination := tmp_path / f"out.{extension}")
    assert_allclose(read_signal(destination), SAMPLES.reshape(-1, 3).T, rtol=1e-6)


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="the platform has no SIGHUP")
@pytest.mark.parametrize(("disposition", "expected"), [("SIG_DFL", []), ("SIG_IGN", ["out"])])
def test_sighup_leaves_no_staging_directory_and_respects_nohup(tmp_path, disposition, expected):
    script = f"""
import pathlib, signal
from tapwise.cli.outputs import stage_outputs
signal.signal(signal.SIGHUP, signal.{disposition})
with stage_outputs([pathlib.Path("out")], force=False) as (path,):
    path.touch()
    signal.raise_signal(signal.SIGHUP)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (b"KeyboardInterrupt" in result.stderr) == (not expected)
    assert [path.name for path in tmp_path.iterdir()] == expected
