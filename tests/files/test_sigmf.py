"""SigMF recordings and archives, by version 1.2 of the specification."""

import json
import shutil

import numpy as np
import pytest
import sigmf
from numpy.testing import assert_array_equal

from tapwise.errors import DataError
from tapwise.io.signals import read_pair, read_signal
from tapwise.io.writers import SignalHeader, list_output_files, open_signal_writer

SAMPLES = np.random.default_rng(0).standard_normal(600) + 1e7


def write_recording(stem, content=SAMPLES, captures=({"sample_start": 0},), **fields):
    def add_namespace(mapping):
        return {f"core:{key}": value for key, value in mapping.items()}

    metadata = {
        "global": add_namespace(
            {"datatype": "rf64_le", "version": "1.2.0", "sample_rate": 1000} | fields
        ),
        "captures": list(map(add_namespace, captures)),
        "annotations": [{"core:sample_start": 5, "core:label": "burst"}],
    }
    stem.parent.mkdir(exist_ok=True)
    stem.with_name(fields.get("dataset", f"{stem.name}.sigmf-data")).write_bytes(bytes(content))
    (path := stem.with_suffix(".sigmf-meta")).write_text(json.dumps(metadata))
    return path


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize("name", ["f64", "f32", "i32", "u32", "i16", "u16", "i8", "u8"])
def test_every_type_gives_exact_interleaved_samples(tmp_path, name, order):
    bits = int(name[1:])
    dtype = np.dtype(f"{order}{name[0]}{bits // 8}")
    if dtype.kind == "f":
        expected = stored = SAMPLES.astype(dtype)
    else:
        integers = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 600)
        stored = (integers + (dtype.kind == "u") * 2 ** (bits - 1)).astype(dtype)
        expected = integers / 2 ** (bits - 1)
    datatype = f"c{name}" + {"<": "_le", ">": "_be"}[order] * (bits > 8)
    path = write_recording(tmp_path / "a", stored.tobytes(), datatype=datatype, num_channels=3)
    assert_array_equal(read_signal(path), expected.astype(float).view(complex).reshape(-1, 3).T)


def test_header_and_trailing_bytes_are_skipped(tmp_path):
    content = b"head" + bytes(SAMPLES[:100]) + b"second" + bytes(SAMPLES[100:]) + b"the footer"
    captures = {"sample_start": 0, "header_bytes": 4}, {"sample_start": 100, "header_bytes": 6}
    path = write_recording(tmp_path / "a", content, captures, dataset="a.dat", trailing_bytes=10)
    assert_array_equal(read_signal(path)[50:], SAMPLES[50:])


@pytest.mark.parametrize(
    ("first", "second", "gaps"),
    [
        ({"global_index": 10}, {"global_index": 210}, ()),
        ({"global_index": 10}, {"global_index": 211}, (200,)),
        ({"frequency": 915e6}, {"frequency": 915e6}, ()),
        ({"frequency": 915e6}, {"frequency": 916e6}, (200,)),
        ({"datetime": "2024-03-01T10:00:00.000Z"}, {"datetime": "2024-03-01T10:00:00.200Z"}, ()),
        (
            {"datetime": "2024-03-01T10:00:00.000Z"},
            {"datetime": "2024-03-01T10:00:00.205Z"},
            (200,),
        ),
    ],
)
def test_lost_samples_and_retuning_start_a_new_run(tmp_path, first, second, gaps):
    captures = {"sample_start": 7000, **first}, {"sample_start": 7200, **second}
    assert read_signal(write_recording(tmp_path / "a", captures=captures, offset=7000)).gaps == gaps


def test_x_skips_the_samples_that_d_lost(tmp_path):
    captures = {"sample_start": 0}, {"sample_start": 200, "global_index": 250}
    d_path = write_recording(tmp_path / "d", np.delete(SAMPLES, np.s_[200:250]), captures)
    x, d = read_pair(write_recording(tmp_path / "x"), d_path)
    assert_array_equal(x, d)
    assert x.gaps == (200,)


@pytest.mark.parametrize(("kind", "suffix"), [("tar", ""), ("gztar", ".gz"), ("zip", ".zip")])
def test_archived_recordings_keep_their_own_metadata(tmp_path, kind, suffix):
    write_recording(tmp_path / "content" / "first")
    write_recording(tmp_path / "content" / "second", SAMPLES[:99], sample_rate=2000)
    archive = shutil.make_archive(tmp_path / "archive", kind, tmp_path, "content")
    path = shutil.move(archive, tmp_path / f"a.sigmf{suffix}")
    first, second = read_signal(path, "first"), read_signal(path, "second")
    assert (list(first), first.rate) == (list(SAMPLES), 1000)
    assert (list(second), second.rate) == (list(SAMPLES[:99]), 2000)
    with pytest.raises(DataError, match=r"say which is x with --x.*second"):
        read_pair(path, tmp_path / "content" / "first.sigmf-meta")


def test_output_keeps_precision_and_metadata_and_is_valid(tmp_path):
    captures = [{"sample_start": 0, "frequency": 915e6}]
    signal = read_signal(
        write_recording(tmp_path / "d", captures=captures, hw="SDR", sha512="0" * 128)
    )
    path = tmp_path / "out.sigmf-meta"
    with open_signal_writer(list_output_files(path), SignalHeader.from_signal(signal)) as sink:
        sink(SAMPLES + 1)
    assert_array_equal(read_signal(path), SAMPLES + 1)
    recording = sigmf.fromfile(path)
    recording.validate()
    assert recording.get_global_field("core:hw") == "SDR"
    assert recording.get_captures() == [{"core:sample_start": 0, "core:frequency": 915e6}]
    assert recording.get_annotations() == [{"core:sample_start": 5, "core:label": "burst"}]
