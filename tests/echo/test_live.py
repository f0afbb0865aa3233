import pickle
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Semaphore
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from echo_signals import SAMPLE_RATE, compute_erle_db, generate_speech, simulate_echo
from numpy.testing import assert_allclose, assert_array_equal

import tapwise as tw

BLOCK_SIZE = 160
EVENT_BLOCK = 500  # five seconds into the call


def create_canceller(**options):
    return tw.EchoCanceller(sample_rate=SAMPLE_RATE, **options)


def simulate_mic(played, **options):
    noise = 2e-5 * np.random.default_rng(9).standard_normal(len(played))
    return simulate_echo(played, **options) + noise


def run_call(canceller, far, mic, pushed_counts):
    """Process ``mic`` in blocks; before block i, ``pushed_counts[i]`` far samples are pushed."""
    outputs, pushed_count = [], 0
    for block, count in zip(mic.reshape(-1, BLOCK_SIZE), pushed_counts, strict=False):
        if count > pushed_count:
            canceller.push_far(far[pushed_count:count])
            pushed_count = count
        outputs.append(canceller.process_mic(block))
    return np.concatenate(outputs)[canceller.latency :]


def simulate_fault(kind, size):
    """Return (far, mic, pushed_counts) with a fault of ``size`` samples at `EVENT_BLOCK`."""
    far, index = generate_speech(1, 9), EVENT_BLOCK * BLOCK_SIZE
    counts = BLOCK_SIZE * np.arange(1, 751)
    mic = simulate_mic(far)
    if kind in ("playback stall", "delay jump"):
        mic = simulate_mic(np.insert(far, index, np.zeros(size)))
    if kind == "playback stall":
        counts[EVENT_BLOCK:] = np.maximum(counts[EVENT_BLOCK:] - size, index)
    elif kind == "late far thread":
        counts[EVENT_BLOCK:][: size // BLOCK_SIZE] = index
    elif kind == "lost far frames":
        far = np.delete(far, slice(index, index + size))
        counts[EVENT_BLOCK:] = np.maximum(counts[EVENT_BLOCK:] - size, index)
    elif kind == "lost mic frames":
        mic = np.delete(mic, slice(index, index + size))
        counts[EVENT_BLOCK:] += size
    return far, mic[: len(counts) * BLOCK_SIZE], counts


@pytest.mark.parametrize("suppress", [False, True])
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("playback stall", 3200),
        ("playback stall", 1000),
        ("delay jump", 37),
        ("delay jump", 4801),
        ("late far thread", 1920),
        ("late far thread", 3200),
        ("lost far frames", 160),
        ("lost mic frames", 160),
        ("lost mic frames", 3200),
        ("lost mic frames", 16000),
    ],
)
def test_the_echo_is_30_db_down_within_a_second_of_a_timing_fault(kind, size, suppress):
    far, mic, counts = simulate_fault(kind, size)
    canceller = create_canceller(suppress=suppress)
    output = run_call(canceller, far, mic, counts)
    window = slice(6 * SAMPLE_RATE + 3200, 7 * SAMPLE_RATE)
    assert tw.metrics.reduction_db(mic[window], output[window]) > (30 if suppress else 20)
    assert canceller.status.is_converged


@pytest.mark.parametrize("rate", [8000, 48000])
def test_realignment_stages_run_in_different_calls_and_resume_after_pickling(rate):
    far, frame_size, jump = generate_speech(1, 4, rate), rate // 100, rate // 7
    mic = simulate_mic(np.insert(far, 3 * rate, np.zeros(jump)), rate=rate)[: len(far)]
    canceller, outputs, pending_count = tw.EchoCanceller(sample_rate=rate), [], 0
    for frames in zip(far.reshape(-1, frame_size), mic.reshape(-1, frame_size), strict=True):
        outputs.append(canceller.process(*frames))
        if canceller._streams[0].checkpoint.status.has_coarse_lag:
            canceller, pending_count = pickle.loads(pickle.dumps(canceller)), pending_count + 1
    assert pending_count > 0
    assert canceller.delay == pytest.approx(0.04 * rate + jump, abs=rate / 4000)
    expected = tw.EchoCanceller(sample_rate=rate).process(far, mic)
    assert_array_equal(np.concatenate(outputs), expected)


@pytest.mark.parametrize("backlog", [0.3, 2.0])
def test_a_microphone_that_starts_late_is_aligned(backlog):
    far, size = generate_speech(1, 8 + backlog), int(backlog * SAMPLE_RATE)
    mic = simulate_mic(far)[size:]
    output = run_call(create_canceller(suppress=False), far, mic, size + 160 * np.arange(1, 801))
    assert compute_erle_db(mic[: len(output)], output) > 25


def test_jitter_and_queueing_ahead_leave_the_delay_and_the_erle_unchanged():
    far = generate_speech(1, 5)
    mic, counts = simulate_mic(far, delay=0.06), BLOCK_SIZE * np.arange(1, 501)
    expected = run_call(create_canceller(suppress=False), far, mic, counts)
    assert_array_equal(
        run_call(create_canceller(suppress=False), far, mic, [len(far)] * 500), expected
    )
    jitter = np.r_[0, np.random.default_rng(0).integers(-3, 4, 499)]
    canceller = create_canceller(suppress=False)
    output = run_call(canceller, far, mic, counts + BLOCK_SIZE * jitter)
    assert compute_erle_db(mic, output) > compute_erle_db(mic, expected) - 3
    assert canceller.delay == pytest.approx(960, abs=4)


def test_separate_threads_give_the_output_of_one():
    far = generate_speech(1, 1)
    mic, canceller, pushed = simulate_mic(far), create_canceller(), Semaphore(0)

    def push_blocks():
        for block in far.reshape(-1, BLOCK_SIZE):
            canceller.push_far(block)
            pushed.release()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(push_blocks)
        outputs = []
        for block in mic.reshape(-1, BLOCK_SIZE):
            assert pushed.acquire(timeout=30)
            outputs.append(canceller.process_mic(block))
    assert_array_equal(np.concatenate(outputs), create_canceller().process(far, mic))


@pytest.mark.parametrize("convert", [bytes, bytearray])
def test_interleaved_pcm_bytes_give_bytes(convert):
    far = np.stack([generate_speech(1, 0.5), generate_speech(3, 0.5)])
    mic = np.stack([simulate_mic(far[0]), simulate_mic(far[1]) + generate_speech(2, 0.5)])
    far, mic = (np.rint(32768 * each).astype("<i2") for each in (far, mic))
    canceller = create_canceller(far_channels=2, mic_channels=2)
    canceller.push_far(convert(far.T.tobytes()))
    output = canceller.process_mic(convert(mic.T.tobytes()))
    assert type(output) is convert
    expected = [32768 * create_canceller().process(far / 32768, row / 32768) for row in mic]
    assert_allclose(np.frombuffer(output, "<i2").reshape(-1, 2).T, expected, atol=0.5)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32])
def test_arrays_keep_their_dtype_and_integers_saturate(dtype):
    mic = np.repeat([32767, -32768], 800).astype(dtype)  # the high-pass doubles this step
    expected = create_canceller().process(0 * mic, mic)
    output = create_canceller().process_mic(mic)
    assert output.dtype == dtype
    assert_allclose(
        output, expected.clip(-32768, 32767) if dtype is np.int16 else expected, atol=0.5
    )


@pytest.mark.parametrize(
    ("method", "block", "message"),
    [
        ("push_far", bytes(3), "3 bytes, which is not a multiple of 2"),
        ("push_far", [np.inf], "far is inf at sample 0"),
        ("push_far", np.zeros((2, 9)), "far has 2 channels but had 1"),
        ("push_far", np.zeros(600 * 4000 + 1), "over 600 s of the far end would be queued"),
        ("process_mic", memoryview(np.zeros(4, np.float32)), "format 'f', not 16-bit PCM"),
        ("process_mic", np.zeros(4, np.uint8), "audio is signed"),
        ("process_mic", np.zeros((160, 2)), "time is the last axis"),
    ],
)
def test_bad_blocks_are_refused_and_change_nothing(method, block, message):
    canceller = tw.EchoCanceller(sample_rate=4000)
    canceller.push_far(np.ones(500))
    canceller.process_mic(np.ones(200))
    before = pickle.dumps(canceller)
    with pytest.raises(tw.DataError, match=message):
        getattr(canceller, method)(block)
    assert pickle.dumps(canceller) == before


def test_status_separates_echo_from_barge_in():
    far, near = generate_speech(1, 7), generate_speech(2, 7)
    near[: 5 * SAMPLE_RATE] = 0
    canceller, statuses = create_canceller(), []
    assert (canceller.status.is_converged, canceller.status.delay) == (False, None)
    for blocks in zip(
        far.reshape(-1, 800), (simulate_mic(far) + near).reshape(-1, 800), strict=True
    ):
        canceller.process(*blocks)
        statuses.append(canceller.status)
    probabilities = np.array([status.near_end_probability for status in statuses])
    assert probabilities[40:100].max() < 0.3
    assert np.mean(probabilities[102:] > 0.5) > 0.85
    for status in statuses[99], statuses[-1]:
        assert status.is_converged
        assert status.erle_db > 15
        assert status.delay == pytest.approx(640, abs=4)
        assert status.drift_ppm == pytest.approx(0, abs=10)


def test_a_saved_canceller_resumes_exactly(tmp_path):
    far, mic, _ = simulate_fault("delay jump", 800)
    split = EVENT_BLOCK * BLOCK_SIZE + 1234  # the checkpoint is about to be used
    mics, canceller = np.stack([mic, mic[::-1]]), create_canceller()
    canceller.push_far(far[: split + 500])
    canceller.process_mic(mics[:, :split])
    canceller.push_far(far[split + 500 :])
    tw.save(canceller, tmp_path / "call.npz")
    loaded = tw.load(tmp_path / "call.npz")
    assert_array_equal(loaded.process_mic(mics[:, split:]), canceller.process_mic(mics[:, split:]))
    assert loaded.status == canceller.status
    assert loaded.delay == (pytest.approx(1440, abs=4), None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("live.lag", [1e9]), ("saved.drift", [1.0]), ("block_count", [-1]), ("mic", [0.0])],
)
def test_a_damaged_state_is_refused(name, value):
    canceller = create_canceller()
    canceller.process_mic(np.zeros(9))
    settings, arrays = canceller.__getstate__()
    arrays[f"0.{name}"] = np.array(value)
    with pytest.raises(tw.DataError, match=f"{name.split('.')[-1]} is invalid"):
        create_canceller().__setstate__((settings, arrays))


@pytest.mark.slow
def test_an_hour_with_drifting_clocks_neither_degrades_nor_grows():
    minute = generate_speech(1, 60)
    echo = simulate_echo(np.tile(minute, 2))[len(minute) :]
    mic = soxr.resample(echo, len(minute), len(minute) - 96, "VHQ")  # the far clock is 100 ppm fast
    mic += 2e-5 * np.random.default_rng(9).standard_normal(len(mic))
    canceller, erles_db, sizes = create_canceller(), [], []
    for _ in range(60):
        outputs = []
        for far_block, mic_block in zip(
            *(np.array_split(x, 600) for x in (minute, mic)), strict=True
        ):
            canceller.push_far(far_block)
            outputs.append(canceller.process_mic(mic_block))
        erles_db.append(tw.metrics.reduction_db(mic, np.concatenate(outputs)))
        sizes.append(len(pickle.dumps(canceller)))
    assert min(erles_db[1:]) > 40
    assert max(sizes) < sizes[0] + 4000


def test_the_full_duplex_example_records_without_the_echo(tmp_path, monkeypatch):
    prompt = generate_speech(1, 4)
    soundfile.write(tmp_path / "prompt.wav", prompt, SAMPLE_RATE)
    mic = simulate_mic(prompt).astype(np.float32)

    def open_fake_stream(*, samplerate, blocksize, channels, dtype, callback, finished_callback):
        played = np.zeros((len(mic), channels), dtype)
        for start in range(0, len(mic), blocksize):
            block = slice(start, start + blocksize)
            try:
                callback(mic[block, None], played[block], blocksize, None, None)
            except StopIteration:
                break
        assert samplerate == SAMPLE_RATE
        assert_allclose(played[:, 0], prompt, atol=1e-4)
        finished_callback()
        return nullcontext()

    fake = SimpleNamespace(Stream=open_fake_stream, CallbackStop=StopIteration)
    monkeypatch.setitem(sys.modules, "sounddevice", fake)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/live/full_duplex.py"))
    example["play_and_record"](tmp_path / "prompt.wav", tmp_path / "recording.wav")
    assert compute_erle_db(mic, soundfile.read(tmp_path / "recording.wav")[0]) > 40
