"""Synthesise the training speech: ``python -m training.speech speech.npz``.

Needs piper-tts, huggingface-hub and the espeak-ng program. README.md lists the Piper voices'
datasets and their licences. The text is random, and so has no author.
"""

import io
import subprocess
import sys

import numpy as np
import onnxruntime
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice, SynthesisConfig

SAMPLE_RATE = 16000
PIPER_UTTERANCE_COUNTS = {
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium": 50,
    "en/en_US/john/medium/en_US-john-medium": 60,
    "en/en_GB/cori/high/en_GB-cori-high": 14,
}
ESPEAK_UTTERANCE_COUNT = 30
ESPEAK_LANGUAGES = ["en-us", "de", "es", "fr", "hi"]
ESPEAK_VARIANTS = ["m1", "m3", "m7", "f2", "f4", "klatt", "klatt2", "croak"]
FUNCTION_WORDS = "the a and of to in is you that it was for on are with they we yes no so well I"
ONSETS = "b ch d f g h j k l m n p r s sh t th v w y z st br pl gr sk"
VOWELS = "a e i o u ee oo ay ow ar or er oy"
CODAS = "n m ng s t d k l sh ve ze p"


def generate_sentence(rng):
    """Return 3 to 12 words: English function words among pronounceable random ones."""

    def generate_word():
        if rng.random() < 0.45:
            return rng.choice(FUNCTION_WORDS.split())
        syllables = (
            rng.choice(ONSETS.split()) + rng.choice(VOWELS.split())
            for _ in range(rng.integers(1, 3))
        )
        return "".join(syllables) + rng.choice(["", rng.choice(CODAS.split())])

    words = (generate_word() + "," * (rng.random() < 0.1) for _ in range(rng.integers(3, 13)))
    return " ".join(words).rstrip(",") + rng.choice([".", ".", "?", "!"])


def synthesize_piper(rng):
    for name, utterance_count in PIPER_UTTERANCE_COUNTS.items():
        model_path, config_path = (
            hf_hub_download("rhasspy/piper-voices", f"{name}.onnx{suffix}")
            for suffix in ("", ".json")
        )
        voice = PiperVoice.load(model_path, config_path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        voice.session = onnxruntime.InferenceSession(model_path, options)
        for _ in range(utterance_count):
            config = SynthesisConfig(length_scale=rng.uniform(0.8, 1.3))
            for chunk in voice.synthesize(generate_sentence(rng), config):
                yield chunk.audio_float_array, chunk.sample_rate


def synthesize_espeak(rng):
    for _ in range(ESPEAK_UTTERANCE_COUNT):
        voice = f"{rng.choice(ESPEAK_LANGUAGES)}+{rng.choice(ESPEAK_VARIANTS)}"
        options = "-v", voice, "-s", str(rng.integers(130, 200)), "-p", str(rng.integers(25, 75))
        wav = subprocess.check_output(["espeak-ng", "--stdout", *options, generate_sentence(rng)])
        yield soundfile.read(io.BytesIO(wav))


def main(output_path):
    rng = np.random.default_rng(0)
    onnxruntime.set_seed(0)
    utterances = [
        soxr.resample(samples, sample_rate, SAMPLE_RATE)
        for synthesize in (synthesize_piper, synthesize_espeak)
        for samples, sample_rate in synthesize(rng)
    ]
    np.savez(output_path, *(np.float16(each / each.std()) for each in utterances))


if __name__ == "__main__":
    main(*sys.argv[1:])
