"""Play a prompt and record at the same time, without the prompt's echo. Talk over it to barge in.

pip install sounddevice
python examples/live/full_duplex.py prompt.wav recording.wav
"""

import sys
from threading import Event

import numpy as np
import sounddevice
import soundfile

import tapwise as tw

BARGE_IN_PROBABILITY = 0.9


def play_and_record(prompt_path, recording_path):
    prompt, sample_rate = soundfile.read(prompt_path, dtype="float32", always_2d=True)
    prompt = prompt.mean(axis=1)
    block_size = sample_rate // 100
    prompt_blocks = np.pad(prompt, (0, -len(prompt) % block_size)).reshape(-1, block_size)
    canceller = tw.EchoCanceller(sample_rate=sample_rate)
    recorded_blocks, finished = [], Event()

    def process_block(mic, loudspeaker, frame_count, time, flags):
        loudspeaker[:, 0] = prompt_blocks[len(recorded_blocks)]
        canceller.push_far(loudspeaker[:, 0])
        recorded_blocks.append(canceller.process_mic(mic[:, 0]))
        if len(recorded_blocks) == len(prompt_blocks):
            raise sounddevice.CallbackStop

    with sounddevice.Stream(
        samplerate=sample_rate,
        blocksize=block_size,
        channels=1,
        dtype="float32",
        callback=process_block,
        finished_callback=finished.set,
    ):
        while not finished.wait(0.1):
            status = canceller.status
            is_barge_in = status.is_converged and status.near_end_probability > BARGE_IN_PROBABILITY
            print(f"ERLE {status.erle_db:4.1f} dB {'barge-in' * is_barge_in:8}", end="\r")
    recording = np.concatenate(recorded_blocks)[canceller.latency :]
    soundfile.write(recording_path, recording, sample_rate)


if __name__ == "__main__":
    play_and_record(*sys.argv[1:])
