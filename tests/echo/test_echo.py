import pickle
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr
from echo_signals import SAMPLE_RATE, compute_erle_db, generate_babble, simulate_echo
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import tapwise as tw


def cancel_linear(far, mic, rate=SAMPLE_RATE):
    return tw.cancel_echo(far, mic, sample_rate=rate, highpass=False, suppress=False)


def get_codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(
    ("rate", "delay"),
    [(8000, 0.5), (16000, 0), (16000, 0.3), (16000, 1.0), (22050, 0.04), (48000, 0.5)],
)
def test_the_echo_is_found_and_removed_at_any_rate_and_delay(rate, delay):
    far = generate_babble(1, rate=rate)
    mic = simulate_echo(far, delay=delay, rate=rate)
    result = cancel_linear(far, mic, rate)
    assert compute_erle_db(mic, result.cleaned, 2 * rate) > 30
    assert result.delay / rate == pytest.approx(delay, abs=5e-4)
    assert result.reduction_db == pytest.approx(
        compute_erle_db(mic, result.cleaned, len(mic)), abs=0.01
    )
    assert result.findings == ()


@pytest.mark.parametrize(("far_scale", "mic_scale"), [(1e-6, 1), (1, 1e-6), (2**31, 2**31)])
def test_levels_change_only_the_scale_of_the_result(far_scale, mic_scale):
    far = generate_babble(1, 3)
    mic = simulate_echo(far) + 0.1 * generate_babble(2, 3)
    scaled = cancel_linear(far_scale * far, mic_scale * mic).cleaned / mic_scale
    assert np.linalg.norm(scaled - cancel_linear(far, mic).cleaned) < 0.01 * np.linalg.norm(mic)


def test_the_near_end_is_kept_through_double_talk():
    far, near = (
        generate_babble(1),
        generate_babble(2) * (np.arange(8 * SAMPLE_RATE) > 4 * SAMPLE_RATE),
    )
    echo = simulate_echo(far)
    assert compute_erle_db(echo, cancel_linear(far, echo + near).cleaned - near) > 20


def test_an_unrelated_far_end_leaves_the_microphone_alone_and_is_reported():
    near = generate_babble(2)
    result = cancel_linear(generate_babble(1), near)
    assert compute_erle_db(near, result.cleaned - near, len(near)) > 20
    assert (result.delay, result.drift_ppm) == (None, None)
    assert get_codes(result) == ["no_echo"]


@pytest.mark.parametrize("delay", [0.04, 0.4])
def test_a_new_room_is_learned_again(delay):
    far = generate_babble(1, 12)
    mic = np.r_[
        simulate_echo(far)[: 4 * SAMPLE_RATE],
        simulate_echo(far, seed=5, delay=delay)[4 * SAMPLE_RATE :],
    ]
    result = cancel_linear(far, mic)
    assert compute_erle_db(mic, result.cleaned) > 20
    assert ("delay_jump" in get_codes(result)) == (delay > 0.04)


@pytest.mark.parametrize("ppm", [-250, 150])
def test_clock_drift_is_followed_and_reported(ppm):
    far = generate_babble(1, 12)
    mic = soxr.resample(simulate_echo(far), SAMPLE_RATE, SAMPLE_RATE * (1 + ppm * 1e-6), "VHQ")
    result = cancel_linear(far, mic)
    assert compute_erle_db(mic, result.cleaned) > 25
    assert result.drift_ppm == pytest.approx(ppm, abs=10)
    assert result.findings[0].values == {"drift_ppm": result.drift_ppm}


def test_a_muted_microphone_stays_silent_and_the_room_is_remembered():
    far = generate_babble(1)
    mic = simulate_echo(far)
    mic[:SAMPLE_RATE] = mic[5 * SAMPLE_RATE : 15 * SAMPLE_RATE // 2] = 0
    cleaned = cancel_linear(far, mic).cleaned
    assert np.abs(cleaned[5 * SAMPLE_RATE + 500 : 15 * SAMPLE_RATE // 2 - 500]).max() < 1e-6
    assert compute_erle_db(mic, cleaned, SAMPLE_RATE // 2 - 500) > 20


def test_talk_over_a_hissing_far_end_does_not_spoil_what_follows():
    far, near = generate_babble(1), generate_babble(2)
    far[: 3 * SAMPLE_RATE] *= 1e-4
    near[3 * SAMPLE_RATE :] = 0
    echo = simulate_echo(far)
    assert compute_erle_db(echo, cancel_linear(far, echo + near).cleaned - near) > 25


def test_both_channels_of_a_stereo_far_end_are_cancelled():
    far = np.stack([generate_babble(1), 0.5 * generate_babble(1) + generate_babble(3)])
    mic = simulate_echo(far[0]) + simulate_echo(far[1], seed=1, delay=0.045)
    assert compute_erle_db(mic, cancel_linear(far, mic).cleaned) > 25


@pytest.mark.parametrize("shift", [-SAMPLE_RATE // 4, 2 * SAMPLE_RATE])
def test_recordings_that_did_not_start_together_are_aligned(shift):
    far = generate_babble(1, 10)
    mic = np.roll(simulate_echo(far, delay=0), shift)[:-SAMPLE_RATE]
    result = cancel_linear(far, mic)
    assert result.delay == pytest.approx(shift, abs=4)
    assert compute_erle_db(mic, result.cleaned) > 25
    assert result.findings[0].values == {"delay_seconds": result.delay / SAMPLE_RATE}


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, SAMPLE_RATE), max_size=6))
def test_streaming_in_any_chunks_with_pickling_gives_the_whole_result_late(cuts):
    far = generate_babble(1, 1)
    mic = simulate_echo(far, delay=0.1)
    canceller, chunks = tw.EchoCanceller(sample_rate=SAMPLE_RATE), []
    for a, b in pairwise([0, *sorted(cuts), SAMPLE_RATE]):
        chunks.append(canceller.process(far[a:b], mic[a:b]))
        canceller = pickle.loads(pickle.dumps(canceller))
    whole = tw.cancel_echo(far, mic, sample_rate=SAMPLE_RATE)
    latency = canceller.latency
    assert_allclose(np.concatenate(chunks)[latency:], whole.cleaned[:-latency], atol=1e-5)
    assert canceller.delay == whole.delay


def test_the_high_pass_is_as_published_and_is_not_counted_as_echo():
    mic, r = generate_babble(2, 2) + 0.3, 0.982
    result = tw.cancel_echo(np.zeros(9), mic, sample_rate=SAMPLE_RATE)
    expected = lfilter([r, -2 * r, r], [1, -2 * r, r**2 + 0.7 * (1 - r) ** 2], mic)
    assert_allclose(result.cleaned, expected, atol=1e-6)
    assert result.reduction_db == pytest.approx(0, abs=1e-3)
    assert get_codes(result) == ["silent_far", "highpass_attenuation"]


def test_clipping_is_reported():
    far = generate_babble(1, 4)
    mic = simulate_echo(far).clip(-0.1, 0.1)
    assert cancel_linear(far, mic).findings[0].values == {"fraction": np.mean(abs(mic) == 0.1)}


@pytest.mark.parametrize("length", [1, 100, 40000])
def test_a_sink_gets_the_whole_output_and_progress_ends_at_one(length):
    far = generate_babble(1, 3)
    mic, chunks, fractions = simulate_echo(far, delay=0)[:length], [], []
    result = tw.cancel_echo(
        far,
        mic,
        sample_rate=SAMPLE_RATE,
        highpass=False,
        suppress=False,
        sink=chunks.append,
        progress=fractions.append,
    )
    assert_array_equal(np.concatenate(chunks), cancel_linear(far, mic).cleaned)
    assert (len(result.cleaned), sum(map(len, chunks)), fractions[-1]) == (0, length, 1)


@pytest.mark.parametrize(
    ("far", "mic", "message"),
    [
        ([0, 0], [0, np.nan], "mic is nan at sample 1"),
        (bytearray(4), bytearray(4), "pass 16-bit PCM to push_far"),
        (np.array([0, np.inf]), np.zeros(2), "far is inf at sample 1"),
        ([1j], [0], "far is complex"),
        ([1e30], [0], "scale it"),
        ([0, 0], [0], "as many of each"),
        (np.zeros((99, 2)), np.zeros(99), "time is the last axis"),
        (np.zeros(9), np.zeros((2, 9)), "mic has 2 channels but had 1"),
        (np.zeros((2, 9)), np.zeros(9), "had 1 before"),
    ],
)
def test_bad_signals_are_refused_and_change_nothing(far, mic, message):
    canceller = tw.EchoCanceller(sample_rate=SAMPLE_RATE)
    canceller.process(generate_babble(1, 0.1), generate_babble(2, 0.1))
    before = pickle.dumps(canceller)
    with pytest.raises(tw.DataError, match=message):
        canceller.process(far, mic)
    assert pickle.dumps(canceller) == before


@pytest.mark.parametrize("rate", [16, 1e9, None])
def test_an_impossible_rate_is_refused(rate):
    with pytest.raises(tw.ParameterError, match="sample_rate"):
        tw.EchoCanceller(sample_rate=rate)


def test_unrelated_real_speech_gets_no_delay(recordings):
    mic = soundfile.read(recordings / "echo_real/nst01_mic.wav")[0]
    fars = [soundfile.read(path)[0] for path in recordings.glob("echo_real/fst*_far.wav")]
    assert {cancel_linear(far, mic).delay for far in fars} == {None}


def test_a_real_device_with_drifting_clocks_loses_its_echo(recordings):
    far, mic = (soundfile.read(recordings / f"echo_real/fst11_{s}.wav")[0] for s in ("far", "mic"))
    result = tw.cancel_echo(far, mic, sample_rate=SAMPLE_RATE, suppress=False)
    assert compute_erle_db(mic, result.cleaned, len(mic) // 2) > 22
    assert result.drift_ppm == pytest.approx(-126, abs=10)


def test_an_echo_that_appears_after_loud_playing_without_one_is_learned():
    far = generate_babble(1, 14)
    far[3 * SAMPLE_RATE :] *= 0.03
    echo = simulate_echo(far) * (np.arange(len(far)) > 4 * SAMPLE_RATE)
    noise = 1e-6 * np.random.default_rng(2).standard_normal(len(far))
    assert compute_erle_db(echo, cancel_linear(far, echo + noise).cleaned) > 20


@pytest.mark.parametrize("lead", [32, 300])
def test_a_microphone_that_leads_by_milliseconds_is_aligned(lead):
    far = generate_babble(1, 5)
    mic = simulate_echo(far, delay=0)[lead:]
    result = cancel_linear(far, mic)
    assert result.delay == pytest.approx(-lead, abs=2)
    assert compute_erle_db(mic[:-lead], result.cleaned[:-lead]) > 30


def test_the_path_survives_a_pause_of_two_minutes_with_near_end_speech():
    prompt, pause_size = generate_babble(1, 6), 120 * SAMPLE_RATE
    far = np.r_[prompt, np.zeros(pause_size), prompt[:SAMPLE_RATE]]
    mic = simulate_echo(far) + 1e-4 * np.random.default_rng(3).standard_normal(len(far))
    mic[7 * SAMPLE_RATE :][: 118 * SAMPLE_RATE] += generate_babble(2, 118)
    assert compute_erle_db(mic, cancel_linear(far, mic).cleaned, SAMPLE_RATE) > 25


def test_a_fast_gain_modulation_of_the_echo_is_tracked():
    far = generate_babble(1, 6)
    gain = 1 + 0.5 * np.sin(2 * np.pi * 3 * np.arange(len(far)) / SAMPLE_RATE)
    mic = gain * simulate_echo(far)
    static_erle_db = 10 * np.log10(1.125 / 0.125)  # of the best time-invariant filter
    assert compute_erle_db(mic, cancel_linear(far, mic).cleaned) > static_erle_db + 8


def test_each_of_several_microphones_equals_its_own_run():
    far = generate_babble(1, 3)
    mics = np.stack([simulate_echo(far), generate_babble(2, 3)])
    result = tw.cancel_echo(far, mics, sample_rate=SAMPLE_RATE)
    singles = [tw.cancel_echo(far, mic, sample_rate=SAMPLE_RATE) for mic in mics]
    assert_array_equal(result.cleaned, [single.cleaned for single in singles])
    assert_allclose(result.reduction_db, [single.reduction_db for single in singles])
    assert result.delay == (640, None)
    assert [(each.code, each.values) for each in result.findings] == [("no_echo", {"channel": 1})]
    assert dict(result.summarize())["Delay"] == "640 samples (40 ms), no echo detected"


def test_the_summary_gives_the_far_end_level():
    far = 0.1 * np.sign(generate_babble(1, 2)) * (np.arange(2 * SAMPLE_RATE) < SAMPLE_RATE)
    result = cancel_linear(far, simulate_echo(far))
    assert result.to_dict()["far_level_db"] == pytest.approx(-23.01, abs=0.01)
    assert dict(result.summarize())["Far-end level"] == "-23.0 dBFS, active 50% of the time"
