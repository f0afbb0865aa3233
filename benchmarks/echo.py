"""The echo canceller beside SpeexDSP (libspeexdsp1) and WebRTC's AEC3 (livekit), on recordings."""

import ctypes
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from livekit import rtc
from scipy.signal import lfilter

import tapwise as tw
from benchmarks.harness import RECORDINGS, Table, fastest

SAMPLE_RATE = 16000
SPEEX_FRAME_SIZE, SPEEX_TAIL_SIZE = 64, 3072  # its best setting on these clips
SPEEX_GET_FRAME_SIZE, SPEEX_SET_SAMPLING_RATE = 3, 24
AEC3_FRAME_SIZE, AEC3_LATENCY = SAMPLE_RATE // 100, 128
ATTENUATION = 10 ** (-30 / 20)
EXTRA_DELAY = int(0.3 * SAMPLE_RATE)


class Clip(NamedTuple):
    far: np.ndarray
    mic: np.ndarray
    near: np.ndarray | None  # the ideal output, where it is known


def read_part(far_path, part):
    return soundfile.read(far_path.with_name(far_path.name.replace("_far", f"_{part}")))[0]


def create_clip(far, mic, near=None):
    sample_count = min(len(far), len(mic))
    return Clip(*(None if each is None else each[:sample_count] for each in (far, mic, near)))


def load_clips(prefix, read_near=lambda path: None):
    paths = sorted(RECORDINGS.glob(f"{prefix}*_far.*"))
    return [create_clip(read_part(p, "far"), read_part(p, "mic"), read_near(p)) for p in paths]


def load_clip_sets():
    single_talk = load_clips("echo_real/fst")
    (talker,) = load_clips("echo_real/nst")
    return {
        "single talk": single_talk,
        "single talk, blind set": load_clips("echo_blind/fst"),
        "double talk": load_clips(
            "echo_truth/syn", lambda path: read_part(path, "mic") - read_part(path, "echo")
        ),
        "path change": load_clips("echo_truth/epc", lambda path: read_part(path, "near")),
        "unrelated far end": [
            create_clip(each.far, talker.mic, talker.mic) for each in single_talk
        ],
    }


def apply_highpass(signal, r=0.982):
    return lfilter([r, -2 * r, r], [1, -2 * r, r**2 + 0.7 * (1 - r) ** 2], signal)


def compute_erle_db(clip, output, prefilter):
    """Over the whole clip and its second half. Near-end distortion counts as residual echo."""
    if clip.near is None:
        before, after = clip.mic, output
    else:
        echo = clip.mic - clip.near
        before, after = prefilter(echo if echo.any() else clip.mic), output - prefilter(clip.near)
    return [tw.metrics.reduction_db(before[n:], after[n:]) for n in (0, len(after) // 2)]


def score_canceller(clip_sets, cancel, prefilter=apply_highpass, transform=lambda clip: clip):
    for clips in clip_sets.values():
        erles_db = [
            compute_erle_db(clip, cancel(clip.far, clip.mic), prefilter)
            for clip in map(transform, clips)
        ]
        yield "{:.1f} / {:.1f}".format(*np.mean(erles_db, axis=0))


def run_tapwise(far, mic, **options):
    return tw.cancel_echo(far, mic, sample_rate=SAMPLE_RATE, **options).cleaned


def run_tapwise_live(far, mic, **options):
    canceller, size = tw.EchoCanceller(sample_rate=SAMPLE_RATE, **options), AEC3_FRAME_SIZE
    for start in range(0, len(mic), size):
        canceller.process(far[start : start + size], mic[start : start + size])


def split_pcm_frames(signal, frame_size):
    samples = np.round(32768 * np.pad(signal, (0, -len(signal) % frame_size)))
    return samples.clip(-32768, 32767).astype(np.int16).reshape(-1, frame_size)


def run_speex(far, mic, overhead_only=False):
    """With ``overhead_only`` every call is a no-op, which measures the cost of ctypes."""
    library, pointer = ctypes.CDLL("libspeexdsp.so.1"), ctypes.c_void_p
    library.speex_echo_state_init.restype = pointer
    state = pointer(library.speex_echo_state_init(SPEEX_FRAME_SIZE, SPEEX_TAIL_SIZE))
    library.speex_echo_ctl(state, SPEEX_SET_SAMPLING_RATE, ctypes.byref(ctypes.c_int(SAMPLE_RATE)))
    mic_frames, far_frames = (split_pcm_frames(each, SPEEX_FRAME_SIZE) for each in (mic, far))
    output = np.empty_like(mic_frames)
    addresses = (
        map(pointer, range(array.ctypes.data, array.ctypes.data + array.nbytes, array.strides[0]))
        for array in (mic_frames, far_frames, output)
    )
    for mic_frame, far_frame, output_frame in zip(*addresses, strict=True):
        if overhead_only:
            library.speex_echo_ctl(state, SPEEX_GET_FRAME_SIZE, output_frame)
        else:
            library.speex_echo_cancellation(state, mic_frame, far_frame, output_frame)
    library.speex_echo_state_destroy(state)
    return output.ravel()[: len(mic)] / 32768


def run_aec3(far, mic):
    module, output = rtc.AudioProcessingModule(echo_cancellation=True), []
    frames = (split_pcm_frames(np.pad(x, (0, AEC3_LATENCY)), AEC3_FRAME_SIZE) for x in (far, mic))
    for pair in zip(*frames, strict=True):
        far_frame, mic_frame = (
            rtc.AudioFrame(bytearray(each), SAMPLE_RATE, 1, AEC3_FRAME_SIZE) for each in pair
        )
        module.process_reverse_stream(far_frame)
        module.process_stream(mic_frame)
        output.append(np.array(mic_frame.data))
    return np.concatenate(output)[AEC3_LATENCY:][: len(mic)] / 32768


def attenuate_far(clip):
    return clip._replace(far=ATTENUATION * clip.far)


def attenuate_mic(clip):
    near = None if clip.near is None else ATTENUATION * clip.near
    return Clip(clip.far, ATTENUATION * clip.mic, near)


def delay_mic(clip):
    delay = partial(np.pad, pad_width=(EXTRA_DELAY, 0))
    near = None if clip.near is None else delay(clip.near)
    return Clip(np.pad(clip.far, (0, EXTRA_DELAY)), delay(clip.mic), near)


def measure_erle(clip_sets):
    score, run_linear = partial(score_canceller, clip_sets), partial(run_tapwise, suppress=False)
    single_talk = {name: clips for name, clips in clip_sets.items() if clips[0].near is None}
    rows = [
        ("tapwise", *score(run_tapwise)),
        ("tapwise, far end 30 dB lower", *score(run_tapwise, transform=attenuate_far)),
        ("tapwise, microphone 30 dB lower", *score(run_tapwise, transform=attenuate_mic)),
        ("tapwise, 300 ms more delay", *score(run_tapwise, transform=delay_mic)),
        ("AEC3", *score_canceller(single_talk, run_aec3), "", "", ""),
        ("tapwise, linear", *score(run_linear)),
        ("tapwise, linear, no high-pass", *score(partial(run_linear, highpass=False), np.asarray)),
        ("tapwise, linear, 300 ms more delay", *score(run_linear, transform=delay_mic)),
        ("SpeexDSP", *score(run_speex)),
        ("SpeexDSP, 300 ms more delay", *score(run_speex, transform=delay_mic)),
    ]
    note = "AEC3 shifts the phase of the near end, so its waveform error is not comparable."
    return Table("ERLE, dB: whole clip / second half", ["", *clip_sets], rows, note)


def measure_speed(clips):
    def process_clips(cancel, **options):
        return [cancel(clip.far, clip.mic, **options) for clip in clips]

    live, aec3, linear, live_linear, speex, overhead = fastest(
        partial(process_clips, run_tapwise_live),
        partial(process_clips, run_aec3),
        partial(process_clips, run_tapwise, suppress=False),
        partial(process_clips, run_tapwise_live, suppress=False),
        partial(process_clips, run_speex),
        partial(process_clips, run_speex, overhead_only=True),
    )
    scale = 1e3 * SAMPLE_RATE / sum(len(clip.mic) for clip in clips)
    comparisons = [
        ("EchoCanceller, calls of 10 ms", live, "AEC3", aec3),
        ("cancel_echo, linear", linear, "SpeexDSP, without ctypes", speex - overhead),
        ("EchoCanceller, linear", live_linear, "SpeexDSP, without ctypes", speex - overhead),
    ]
    rows = [
        (name, scale * duration, peer, scale * peer_duration, peer_duration / duration)
        for name, duration, peer, peer_duration in comparisons
    ]
    return Table("Echo cancellation speed", ["", "ms per s", "peer", "ms per s", "ratio"], rows)


def measure_call_durations(clip):
    """Time each 10 ms call, with a delay jump; the minimum of three runs excludes preemption."""
    rows = []
    for sample_rate in (8000, 16000, 48000):
        far, mic = (soxr.resample(each, SAMPLE_RATE, sample_rate) for each in clip[:2])
        mic = np.insert(mic, len(mic) // 2, np.zeros(sample_rate // 5))[: len(far)]
        far_frames, mic_frames = (split_pcm_frames(x, sample_rate // 100) for x in (far, mic))
        durations = np.empty((3, len(mic_frames)))
        for run_durations in durations:
            canceller = tw.EchoCanceller(sample_rate=sample_rate)
            for index, frames in enumerate(zip(far_frames, mic_frames, strict=True)):
                start = time.perf_counter()
                canceller.push_far(frames[0].tobytes())
                canceller.process_mic(frames[1].tobytes())
                run_durations[index] = 1e3 * (time.perf_counter() - start)
        rows.append((sample_rate, *np.quantile(durations.min(axis=0), [0.5, 1])))
    return Table("Duration of a 10 ms call, ms", ["sample rate", "median", "maximum"], rows)


def run() -> Iterator[Table]:
    if RECORDINGS.is_dir():
        clip_sets = load_clip_sets()
        yield measure_erle(clip_sets)
        yield measure_speed(clip_sets["single talk"])
        yield measure_call_durations(clip_sets["single talk"][1])
