"""Audio files whose headers are wrong, and codecs that cannot seek exactly."""

import os
import struct
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from tapwise.errors import DataError
from tapwise.io.channels import TRUNCATION_NOTE
from tapwise.io.signals import read_signal

SAMPLES = np.random.default_rng(0).integers(-3000, 3000, (40_000, 2)) / 2**15
CONTAINERS = ["wav", "rf64", "w64", "aiff", "au", "caf", "flac", "ogg", "mp3", "voc", "nist"]


@pytest.mark.parametrize("extension", CONTAINERS)
def test_only_a_truncated_file_is_noted_and_its_samples_are_kept(tmp_path, extension):
    soundfile.write(path := tmp_path / f"a.{extension}", SAMPLES, 16000)
    complete = read_signal(path)
    assert (complete.length, complete.notes) == (40_000, ())
    expected = complete[..., :]
    os.truncate(path, path.stat().st_size * 3 // 4)
    truncated = read_signal(path)
    assert truncated.notes == (f"{path}: {TRUNCATION_NOTE}",)
    assert 15_000 < truncated.length < 31_000
    assert_array_equal(truncated, expected[:, : truncated.length])


@pytest.mark.parametrize("data_size", [0, 4000, 2**32 - 1])
@pytest.mark.parametrize("samples", [SAMPLES, np.pad(SAMPLES, [(5000, 0), (0, 0)])])
def test_wav_with_stale_length_gives_every_sample(tmp_path, data_size, samples):
    soundfile.write(path := tmp_path / "a.wav", samples, 16000)
    content = bytearray(path.read_bytes())
    content[4:8] = struct.pack("<I", min(data_size + 36, 2**32 - 1))
    content[40:44] = struct.pack("<I", data_size)
    path.write_bytes(content)
    assert_array_equal(read_signal(path)[..., 7:], samples.T[:, 7:])


@pytest.mark.parametrize("trailer", [b"LIST\4\0\0\0INFO", b"TAG" + bytes(125), bytes(512)])
def test_chunks_and_tags_after_the_data_are_not_samples(tmp_path, trailer):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 16000)
    path.write_bytes(path.read_bytes() + trailer)
    assert_array_equal(read_signal(path), SAMPLES.T)


def test_au_with_stale_length_is_refused_naming_the_header(tmp_path):
    soundfile.write(path := tmp_path / "a.au", SAMPLES, 16000)
    content = path.read_bytes()
    path.write_bytes(content[:8] + struct.pack(">I", 4000) + content[12:])
    with pytest.raises(DataError, match="1,000 samples that its header declares"):
        read_signal(path)


def test_mp3_without_length_frame_gives_every_sample(tmp_path):
    path = tmp_path / "a.mp3"
    samples = SAMPLES[:, 0] * (np.arange(40_000) < 4000)  # the first frames are the largest
    soundfile.write(path, samples, 44100, bitrate_mode="VARIABLE", compression_level=0.2)
    content = path.read_bytes()
    path.write_bytes(content[content.index(content[:2], 200) :])
    signal = read_signal(path)
    assert soundfile.info(path).frames < 40_000 <= signal.length < 43_000
    assert signal.notes == ()


@pytest.mark.parametrize("extension", ["mp3", "ogg"])
def test_joined_files_are_refused_naming_the_header(tmp_path, extension):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.{extension}", SAMPLES, 16000)
    path = tmp_path / f"a.{extension}"
    path.write_bytes(path.read_bytes() + path.with_stem("b").read_bytes())
    with pytest.raises(DataError, match="40,000 samples that its header"):
        read_signal(path)


@pytest.mark.parametrize(
    ("extension", "subtype"), [("ogg", "VORBIS"), ("ogg", "OPUS"), ("mp3", None), ("wav", "GSM610")]
)
def test_compressed_samples_do_not_depend_on_the_read_order(tmp_path, extension, subtype):
    soundfile.write(path := tmp_path / f"a.{extension}", SAMPLES[:, 0], 16000, subtype)
    with soundfile.SoundFile(path) as audio:
        expected = audio.read(audio.frames, "float32")
    signal = read_signal(path)
    for start, stop in reversed(list(pairwise([0, 1, 777, 20_001, 39_000, len(expected)]))):
        assert_array_equal(signal[start:stop], expected[start:stop])


def test_complete_rf64_with_wrong_frame_count_is_not_noted(tmp_path):
    soundfile.write(path := tmp_path / "a.rf64", np.zeros(100), 8000)
    content = bytearray(path.read_bytes())
    content[36:44] = (999).to_bytes(8, "little")  # the sample count of the ds64 chunk
    path.write_bytes(content)
    signal = read_signal(path)
    assert (signal.length, signal.notes) == (100, ())
