"""Binary formats, and pairs of files that differ in rate or length."""

import pickle
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from itertools import pairwise
from pathlib import Path

import edfio
import nptdms
import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat, wavfile

from tapwise.errors import DataError, TapwiseError
from tapwise.io.options import ReadOptions
from tapwise.io.readers import matlab, open_signal_file
from tapwise.io.signals import read_pair, read_signal

X, D = np.random.default_rng(0).integers(-128, 128, (2, 500)) / 128


@pytest.fixture(autouse=True)
def load_mat_in_process(request, monkeypatch):
    """Starting the reader's child process is slow, so only the tests of it do."""
    if "child_process" not in request.node.name:
        monkeypatch.setattr(matlab, "_load_in_subprocess", matlab._load_workspace)


def read_all(signals):
    return [signal[..., :] for signal in signals]


@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        *(("WAV", s) for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        ("RF64", "PCM_16"),
        ("FLAC", "PCM_24"),
    ],
)
def test_integer_and_float_audio_give_equal_samples(tmp_path, container, subtype):
    path = tmp_path / f"sound.{container}"
    soundfile.write(path, np.c_[X, D], 8000, subtype, format=container)
    assert_array_equal(read_all(read_pair(path)), [X, D])


ARRAY_WRITERS = {
    "columns.npy": lambda path: np.save(path, np.c_[X, D]),
    "rows.npy": lambda path: np.save(path, np.array([X, D], ">f4")),
    "timed.npy": lambda path: np.save(path, np.c_[np.arange(500) / 100, X, D]),
    "fields.npy": lambda path: np.save(path, np.rec.fromarrays([D, X], names="d,x")),
    "named.npz": lambda path: np.savez_compressed(path, d=D, x=X, fs=100, about={"by": "me"}),
    "fields.npz": lambda path: np.savez(path, np.rec.fromarrays([D, X], names="d,x"), fs=100),
    "fortran.npz": lambda path: np.savez(path, np.asfortranarray(np.c_[X, D]), rate=0.1, fs=100),
    "dates.npz": lambda path: np.savez(
        path, when=np.arange(0, 5000, 10).astype("M8[ms]"), a=X, b=D
    ),
    "cells.mat": lambda path: savemat(path, {"c": np.array([X, D, "text"], object), "srate": 100}),
    "records.mat": lambda path: savemat(
        path, {"log": np.rec.fromarrays([X, D], names="a,b"), "dt": 0.01}
    ),
    "vectors.mat": lambda path: savemat(path, {"y": D[:, None], "u": X, "Ts": 0.01, "by": "me"}),
    "struct.mat": lambda path: savemat(path, {"run": {"a": X, "b": D, "fs": 100}}),
}


@pytest.mark.parametrize("name", ARRAY_WRITERS)
def test_array_files_give_x_and_d_in_any_orientation(tmp_path, name):
    ARRAY_WRITERS[name](tmp_path / name)
    x, d = read_pair(tmp_path / name)
    assert_array_equal(read_all([x, d]), [X, D])
    assert d.rate == (None if name in ("columns.npy", "rows.npy", "fields.npy") else 100)


@pytest.mark.parametrize(
    ("raw", "dtype", "scale", "zero"),
    [
        ("cf32", "<f4", 1, 0),
        ("ci16_be", ">i2", 32768, 0),
        ("cs8", "i1", 128, 0),
        ("cu8", "u1", 128, 128),
    ],
)
def test_raw_iq_requires_sample_type_and_is_scaled(tmp_path, raw, dtype, scale, zero):
    (np.c_[X, D] * scale + zero).astype(dtype).tofile(path := tmp_path / "capture.iq")
    assert_array_equal(read_signal(path, options=ReadOptions(raw=raw))[..., 7:], (X + 1j * D)[7:])
    with pytest.raises(TapwiseError, match="--raw"):
        read_signal(path)


@pytest.mark.parametrize(("x_rate", "d_rate"), [(44100, 16000), (8000, 48000)])
def test_resampling_has_no_delay_and_is_independent_of_block_size(tmp_path, x_rate, d_rate):
    for name, rate in ("x.wav", x_rate), ("d.wav", d_rate):
        soundfile.write(tmp_path / name, np.sin(5000 * np.arange(rate) / rate), rate, "DOUBLE")
    x, d = read_pair(tmp_path / "x.wav", tmp_path / "d.wav")
    blocks = [x[..., a:b] for a, b in pairwise([0, 1, 1, 777, 9001, d_rate])]
    assert_allclose(np.concatenate(blocks), x[..., :], atol=1e-7)
    assert_allclose(x[..., 1000:-1000], d[..., 1000:-1000], atol=1e-6)
    assert "resampled" in x.notes[0]


def test_x_is_resized_to_d_and_d_is_never_cut(tmp_path):
    np.save(short := tmp_path / "x.npy", X[:300])
    np.save(long := tmp_path / "d.npy", D)
    x, d = read_pair(short, long)
    assert_array_equal(read_all([x, d]), [np.pad(X[:300], (0, 200)), D])
    assert_array_equal(x[..., 400:450], np.zeros(50))
    x, d = read_pair(long, short)
    assert_array_equal(read_all([x, d]), [D[:300], X[:300]])
    assert x.notes == ("the lengths differ, so x was cut from 500 to 300 samples",)


def test_audio_read_memory_is_bounded_by_block_size(tmp_path):
    soundfile.write(path := tmp_path / "long.wav", np.zeros((2_000_000, 2), "i2"), 48000)
    tracemalloc.start()
    total_bytes = sum(signal[..., -1000:].itemsize * signal.length for signal in read_pair(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < total_bytes / 50


def test_nonfinite_sample_error_names_file_and_index(tmp_path):
    np.save(path := tmp_path / "d.npy", np.r_[D, np.nan])
    with pytest.raises(DataError, match=r"d.npy, channel 1, is nan at sample 500"):
        read_signal(path)[..., 400:]


@pytest.mark.parametrize(
    "extension", ["wav", "npy", "npz", "mat", "xlsx", "sigmf-meta", "sigmf", "edf"]
)
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 and no more", pickle.dumps([1.0, 2.0])])
def test_corrupt_file_error_names_file(tmp_path, extension, content):
    (path := tmp_path / f"broken.{extension}").write_bytes(content)
    with pytest.raises(DataError, match="broken"):
        read_signal(path)


def test_mat_that_crashes_the_child_process_is_refused(tmp_path):
    savemat(path := tmp_path / "broken.mat", {"x": X})
    content = bytearray(path.read_bytes())
    content[-X.nbytes - 8] = 0  # the type in the tag before the samples, which crashes SciPy
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"broken\.mat"):
        read_signal(path)


def test_oversized_files_are_refused_before_allocation(tmp_path):
    with (path := tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(archive := tmp_path / "huge.npz", "w") as zipped:
        zipped.write(path, "x.npy")
    (wide := tmp_path / "wide.csv").write_text(("1," * 2000 + "\n") * 20)
    for refused, message in (path, "huge.npy"), (archive, "limit"), (wide, "limit"):
        with pytest.raises(DataError, match=message):
            read_signal(refused)


def test_real_recordings_open_without_options(recordings):
    def read_channels(name):
        return open_signal_file(recordings / name, ReadOptions()).signals

    assert len(read_channels("records/foetal_ecg.dat")) == 8
    assert read_signal(recordings / "records/foetal_ecg.dat", "2").rate == 500
    assert read_signal(recordings / "records/ecg50hz.dat").length == 10001
    assert read_pair(recordings / "records/exchanger.dat")[1][..., :1] == 98.6281
    assert read_pair(recordings / "records/robotArm.mat")[1].length == 1024
    assert read_signal(recordings / "amplifier/test_input.csv").dtype == complex
    reference = read_signal(recordings / "fullduplex/fdTestbedData20MHz10dBm.mat", "txsamples")
    for name in "tx.npy", "tx.sigmf-meta", "tx.sigmf-data":
        assert_allclose(
            *read_all([read_signal(recordings / "fullduplex" / name), reference]), atol=1e-6
        )


def test_wav_sample_widths_match_scipy_or_are_refused(recordings):
    for path in sorted((recordings / "wav_formats").glob("*[!w].wav")):  # SciPy reads no mu-law
        with warnings.catch_warnings(action="ignore"):
            _, stored = wavfile.read(path)
        if stored.dtype == np.int64:
            with pytest.raises(DataError, match=f"{path.name}.*32-bit integer"):
                read_signal(path)
            continue
        kind, bits = stored.dtype.kind, 8 * stored.itemsize
        expected = stored if kind == "f" else stored / 2 ** (bits - 1) - (kind == "u")
        channels = open_signal_file(path, ReadOptions()).signals
        read = [channel.fetch(0, channel.length) for channel in channels]
        assert_array_equal(read, np.atleast_2d(expected.T), path.name)


def test_simulink_log_gives_labelled_signals(tmp_path):
    signals = np.zeros((1, 2), [("values", "O"), ("label", "O"), ("dimensions", "O")])
    signals[0, 0], signals[0, 1] = (D[:, None], "y", 1), (X[:, None], "u", 1)
    savemat(path := tmp_path / "a.mat", {"log": {"time": np.arange(500) / 50, "signals": signals}})
    x, d = read_pair(path)
    assert_array_equal([x, d], [X, D])
    assert (x.names, d.rate) == (("log.signals.u",), 50)


@pytest.mark.parametrize("has_data_file", [False, True])
def test_eeglab_dataset_gives_labels_rate_and_boundaries(tmp_path, has_data_file):
    np.c_[X, D].astype("<f4").tofile(tmp_path / "a.fdt")
    eeg = {
        "nbchan": 2,
        "srate": 256,
        "pnts": 500,
        "times": np.arange(500) / 0.256,
        "data": "a.fdt" if has_data_file else np.array([X, D]),
        "chanlocs": np.array([("Fz",), ("Cz",)], [("labels", "O")]),
        "event": np.array([("boundary", 200.5), ("go", 9)], [("type", "O"), ("latency", "O")]),
    }
    savemat(path := tmp_path / "a.set", eeg if has_data_file else {"EEG": eeg}, appendmat=False)
    signal = read_signal(path)
    assert_array_equal(signal, [X, D])
    assert (signal.names, signal.rate, signal.gaps) == (("Fz", "Cz"), 256, (200,))


def test_version_7_3_mat_gives_structs_and_cells():
    # Written by hdf5storage.savemat, with X and D in the variables that are asserted below.
    path = Path(__file__).with_name("version_7_3.mat")
    signal = read_signal(path, "run.u,y")
    assert_array_equal(signal, [X, D])
    assert signal.rate == 100
    assert_array_equal(read_signal(path, "trials(1)"), X + 1j * D)


@pytest.mark.parametrize("extension", ["mat", "npz"])
def test_unusable_variables_are_named_and_do_not_block_the_rest(tmp_path, monkeypatch, extension):
    variables = {"x": X, "d": D, "video": np.zeros((3, 4, 5)), "large": np.zeros(10_000)}
    monkeypatch.setattr("tapwise.limits.MAX_LOADED_BYTES", 50_000)
    path = tmp_path / f"a.{extension}"
    savemat(path, variables) if extension == "mat" else np.savez_compressed(path, **variables)
    x, d = read_pair(path)
    assert_array_equal([x, d], [X, D])
    assert "video (3 dimensions)" in d.notes[0]
    assert "large (over the limit" in d.notes[0]


def test_rate_option_overrides_the_header(tmp_path):
    soundfile.write(x_path := tmp_path / "x.wav", X, 8000)
    soundfile.write(d_path := tmp_path / "d.wav", D, 8000)
    x, d = read_pair(x_path, d_path, options=ReadOptions(rate=1000))
    assert_array_equal([x, d], [X, D])
    assert (x.rate, d.rate) == (1000, 1000)
    np.save(d_path := tmp_path / "d.npy", np.tile(D, 2))
    x, d = read_pair(x_path, d_path, options=ReadOptions(rate=16000))
    assert x.notes == (f"{x_path} was resampled from 8 kHz to 16 kHz",)


def test_parquet_gives_numeric_columns_and_the_rate_of_its_index(tmp_path):
    index = pd.date_range("2024-03-01", periods=500, freq="4ms", tz="UTC")
    pd.DataFrame({"note": "ok", "a": X, "b": D}, index).to_parquet(path := tmp_path / "a.parquet")
    x, d = read_pair(path)
    assert_array_equal([x, d], [X, D])
    assert (d.rate, d.notes) == (250, (f"{path}: skipped note (not numbers)",))


def test_tdms_channels_keep_their_own_rates(tmp_path):
    with nptdms.TdmsWriter(path := tmp_path / "a.tdms") as writer:
        rows = ("a", X, 1e-3), ("b", D, 1e-3), ("slow", X[:50], 1e-2)
        writer.write_segment(
            [nptdms.ChannelObject("run", n, v, {"wf_increment": t}) for n, v, t in rows]
        )
    x, d = read_pair(path, x="a", d="b")
    assert_array_equal([x, d], [X, D])
    assert (d.rate, read_signal(path, "slow").rate) == (1000, 100)
    with pytest.raises(DataError, match="different sample rates"):
        read_signal(path)


def test_edf_gives_physical_values_and_discontinuities(tmp_path):
    signals = [
        edfio.EdfSignal(v, 100, label=n, physical_range=(-1, 1)) for n, v in (("Fz", X), ("Cz", D))
    ]
    content = edfio.Edf(signals, annotations=()).to_bytes()
    (path := tmp_path / "a.edf").write_bytes(
        content.replace(b"EDF+C", b"EDF+D").replace(b"+4\x14", b"+9\x14")
    )
    signal = read_signal(path)
    assert_allclose(signal[..., 130:], [X[130:], D[130:]], atol=2**-15)
    assert (signal.names, signal.rate, signal.gaps) == (("Fz", "Cz"), 100, (400,))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.wfm", "oscilloscope.*CSV"),
        ("a.m4a", "convert it to WAV"),
        ("a.tdms", r"tapwise\[tdms\]"),
    ],
)
def test_unreadable_format_is_named_with_its_remedy(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr("tapwise.io.decoding.find_spec", lambda _: None)
    (path := tmp_path / name).write_bytes(bytes(100))
    with pytest.raises(DataError, match=message):
        read_signal(path)


def test_read_signal_behaves_as_an_array(tmp_path):
    np.save(path := tmp_path / "a.npy", np.c_[X, D])
    x, d = signal = read_signal(str(path), rate=8)
    assert_array_equal([x, d, signal[1], read_signal(path, 2)[:]], [X, D, D, D])
    assert (signal.shape, signal.rate, signal[0, 3]) == ((2, 500), 8, X[3])


def test_child_process_does_not_run_the_calling_script_again(tmp_path):
    savemat(tmp_path / "a.mat", {"x": [1, 7, 2]})
    script = "from tapwise.io.signals import read_signal; print(read_signal('a.mat')[:])"
    (tmp_path / "script.py").write_text(script)
    assert (
        subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path).strip()
        == b"[1. 7. 2.]"
    )
