"""The clips that transformers has transcribed. They are `bench.voices.speak(language, 14)`."""

from pathlib import Path

import av
import numpy as np

CLIPS = Path(__file__).with_name("clips")
TINY, ENGLISH_ONLY = "openai/whisper-tiny", "openai/whisper-tiny.en"
# The model, the clip, and the options of `Engine.transcribe`.
CASES = {
    "English": (TINY, "en", {"language": "en"}),
    "detected": (TINY, "de", {}),
    "translated": (TINY, "de", {"language": "de", "translate": True}),
    "prompted": (TINY, "en", {"language": "en", "prompt": "Dr. Okafor, THE TEACHER"}),
    "English only": (ENGLISH_ONLY, "en", {}),
    "turbo's form": (None, "en", {}),
}
LARGER_CASES = {size: (f"openai/whisper-{size}", "en", {"language": "en"}) for size in ("base", "small")}


def samples(clip, seconds=30):
    with av.open(str(CLIPS / f"{clip}.flac")) as container:
        whole = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return (whole / np.float32(32_768))[: int(seconds * 16_000)]
