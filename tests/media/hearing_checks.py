"""What the tests of small and of larger Whisper models share."""

import numpy as np

from tests import reference
from tests.reference.speech import samples


def first_window(engine, clip, **options):
    """A request for it, and the task that will hold its tokens."""
    seconds = engine.model.tower.modality.window_samples / 16_000
    transcription = engine.prepare_transcribe(samples(clip, seconds), **options)
    transcription.advance()
    return transcription.request, transcription.request.unfinished[0]


def check_against_transformers(engine, case, clip, options):
    request, task = first_window(engine, clip, **options)
    engine.complete([request])
    expected = reference.load("speech")[case]
    assert task.output == expected["tokens"]
    error = np.abs(np.subtract(task.logprobs, expected["logprobs"])).max()
    print(case, error)
    assert error < 0.005
